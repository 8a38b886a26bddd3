import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import unifiedig as uig
from tests.cases.explanations import FRAME, draw_values


@pytest.mark.parametrize("class_count", [2, 3])
def test_sparse_and_dense_results_agree(class_count):
    rows = FRAME.to_numpy()[:40] + 0.01
    model = LogisticRegression().fit(rows, np.arange(40) % class_count)
    sparse_result, dense_result = (uig.Explainer(model, 0)(X) for X in (sparse.csr_array(rows), rows))
    assert_allclose(sparse_result.importance(), dense_result.importance())
    assert_allclose(sparse_result.top(2)["attribution"], dense_result.top(2)["attribution"])

    values = dense_result.values
    groups = {"first_and_last": [3, 0]}
    expected = np.stack([values[:, 1], values[:, 2], values[:, 0] + values[:, 3]], axis=1)
    assert_allclose(sparse_result.group(groups).values.toarray(), expected)
    assert_allclose(dense_result.group(groups).values, expected)
    assert_allclose((sparse_result + sparse_result * 2).values.toarray(), 3 * values)
    assert_allclose((sparse_result + dense_result).values, 2 * values)
    assert "<table" in sparse_result._repr_html_()


def test_importance_counts_unstored_entries_as_zero():
    explanation = uig.Explanation(values=sparse.csr_array([[4.0, 0, 0], [0, 0, -1]]), base_values=0)
    assert explanation.importance().to_dict() == {0: 2.0, 2: 0.5}
    assert explanation.to_frame()["data"].isna().all()


def test_addition_matches_features_by_name():
    values = draw_values((3,))
    first, second = (
        uig.Explanation(
            values=sparse.coo_array(array),
            base_values=np.zeros((3, 3)),
            feature_names=list(names),
            output_scale="margin",
        )
        for array, names in ((values, "abcd"), (values[:, [1, 2, 3, 0]], "bcda"))
    )
    assert_allclose((first + second).values.toarray(), 2 * values)
