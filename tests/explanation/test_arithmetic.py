import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

import unifiedig as uig
from tests.cases.explanations import DELTAS, FRAME, ROWS, Y, fit_classifier


@pytest.mark.parametrize(
    ("class_labels", "first", "second"),
    [([1, 2, 3], 1, 2), (["a", "b", "c"], "a", "b"), (["a", "b", "c"], 0, 1), ([1.0, 2.0, 3.0], 1, 2)],
)
def test_contrast_prefers_labels_to_positions(class_labels, first, second):
    model, explainer = fit_classifier(class_labels)
    result = explainer(ROWS).contrast(first, second)
    assert_allclose(result.values, DELTAS * (model.coef_[0] - model.coef_[1]), atol=1e-12)
    assert_allclose(result.base_values + result.values.sum(axis=1), model.decision_function(ROWS) @ [1, -1, 0])
    assert result.output_scale == "margin"


def test_contrast_rejects_unknown_and_equal_classes():
    result = fit_classifier([1, 2, 3])[1](ROWS)
    with pytest.raises(ValueError, match="use one of 1, 2, 3"):
        result.contrast(0, 1)
    with pytest.raises(ValueError, match="two different"):
        result.contrast(1, 1)


def test_binary_contrast_is_the_signed_margin():
    model, explainer = fit_classifier(["no", "yes"])
    assert_allclose(explainer(ROWS).contrast("no", "yes").values, -DELTAS * model.coef_, atol=1e-12)


def test_binary_contrast_of_probabilities_is_their_difference():
    model = LogisticRegression().fit(FRAME, Y > 0)
    result = uig.Explainer(model, FRAME, output_scale="probability")(ROWS).contrast(False, True)
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict_proba(ROWS) @ [1, -1])


def test_difference_matches_rows_and_features_by_label():
    first, second = (Ridge(alpha).fit(FRAME, Y) for alpha in (1, 500))
    difference = uig.Explainer(first, FRAME)(ROWS) - uig.Explainer(second, FRAME)(ROWS.iloc[::-1, ::-1])
    assert_allclose(difference.values, DELTAS * (first.coef_ - second.coef_))
    assert_allclose((np.float64(2) * difference).base_values, 0, atol=1e-12)
    assert difference.output_names == ["prediction"]


def test_combination_of_different_targets_names_both():
    explainer = fit_classifier(["a", "b", "c"])[1]
    a, b, c = (explainer(ROWS, target=label) for label in "abc")
    assert (a - c).output_names == ["a - c"]
    assert (a + b).output_names == ["a + b"]
    assert (a - (b - c)).output_names == ["a - (b - c)"]
    per_row = explainer(ROWS, target=list("abcbc"))[::-1]
    assert (a - per_row).to_frame()["target"].tolist() == ["a", "a - b", "a - c", "a - b", "a - c"]


def build_single_feature(index, output_scale="prediction", **options):
    values = np.arange(3.0)[:, None] if index is None else pd.DataFrame(np.arange(len(index), dtype=float), index)
    return uig.Explanation(values=values, base_values=0, output_scale=output_scale, **options)


def test_multiindex_levels_are_matched_by_name():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["year", "id"])
    total = build_single_feature(index) + build_single_feature(index.set_names(["id", "year"]))
    assert total.values.ravel().tolist() == [0, 3, 3, 6]


@pytest.mark.parametrize(
    ("first_index", "second_index", "message"),
    [
        ([0, 1, 2], [1, 2, 3], "different rows.*0, 3"),
        ([0, 1], [0, 1, 2], "different rows"),
        ([2, 0, 1], None, "only one has index labels"),
        ([0, 0, 1], [1, 0, 0], "duplicate index labels"),
        ([0, 0, 1], [0, 1, 2], "duplicate index labels"),
    ],
)
def test_unmatched_rows_raise(first_index, second_index, message):
    with pytest.raises(ValueError, match=message):
        build_single_feature(first_index) + build_single_feature(second_index)


def test_different_scales_raise():
    with pytest.raises(ValueError, match="output_scale 'prediction' and 'margin'"):
        build_single_feature(None) + build_single_feature(None, output_scale="margin")
