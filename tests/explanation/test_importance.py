import numpy as np
import pandas as pd
import pytest

import unifiedig as uig
from tests.cases.records import LAYOUTS, create_example

EXPLANATION = uig.Explanation(values=pd.DataFrame({"a": [1, -3, 5], "b": [0, 8, -4]}, list("xyz")), base_values=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_integer_weights_equal_repeated_rows(layout):
    explanation = create_example(layout)
    actual = explanation.importance(weights=[1, 3, 2]).sort_index()
    np.testing.assert_allclose(actual, explanation[[0, 1, 1, 1, 2, 2]].importance().sort_index())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cohorts_equal_row_selections(layout):
    explanation = create_example(layout)
    expected = explanation[[0, 2]].importance()
    np.testing.assert_allclose(explanation.importance(by=list("pqp"))["p"].loc[expected.index], expected)


def test_series_are_matched_by_label_and_missing_labels_form_a_cohort():
    weights = pd.Series({"z": 3, "y": 1, "x": 1})
    actual = EXPLANATION.importance(weights, by=pd.Series({"y": None, "z": "p", "x": "p"}))
    np.testing.assert_allclose(actual.loc[["a", "b"]], [[4, 3], [3, 8]])


@pytest.mark.parametrize("weights", [[1, 2], [0, 0, 0], [1, -1, 1], [1, np.nan, 1], list("abc"), pd.Series([1, 1, 1])])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(ValueError, match=r"^weights"):
        EXPLANATION.importance(weights)
