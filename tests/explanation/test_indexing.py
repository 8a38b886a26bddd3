import numpy as np
import pandas as pd
import pytest

import unifiedig as uig
from tests.cases.explanations import ROWS, fit_classifier

VALUES = pd.DataFrame({"a": [10.0, 20, 30, 40]}, index=[2, 0, 3, 1])
LABELED = uig.Explanation(values=VALUES, base_values=0)
UNLABELED = uig.Explanation(values=VALUES.to_numpy(), base_values=0)


@pytest.mark.parametrize(
    ("key", "indices"), [(1, [1]), (-1, [4]), (slice(3, None), [3, 4]), ([2, 0], [2, 0]), (np.arange(5) > 3, [4])]
)
def test_positional_keys_preserve_the_sample_axis_and_index(key, indices):
    result = fit_classifier([0, 1, 2])[1](ROWS)
    np.testing.assert_array_equal(result[key].values, result.values[indices])
    pd.testing.assert_frame_equal(result[key].to_frame(), result.to_frame().iloc[indices])
    assert len(result[key]) == len(indices)


@pytest.mark.parametrize(
    "key",
    [
        pd.Series([True, False, True, False]),
        pd.Series([True, False, True, False], dtype=object),
        pd.Series([True, None, True, False], dtype="boolean"),
        pd.Series([True, False, True, False, True]),
        pd.Index([1, 2]),
        pd.Index([True, False, False, False]),
    ],
)
def test_pandas_keys_select_the_rows_of_loc(key):
    pd.testing.assert_frame_equal(LABELED[key].to_frame()[["a"]], VALUES.loc[key])


def test_unlabeled_result_accepts_keys_from_to_frame():
    selected = UNLABELED[[3, 1]]
    assert selected[selected.to_frame()["x0"] > 30].values.tolist() == [[40]]
    assert UNLABELED[pd.Series([3, 0])].values.tolist() == [[40], [10]]


@pytest.mark.parametrize(
    ("explanation", "key", "message"),
    [
        (LABELED, pd.Series(True, [0, 1, 2, 7]), "The mask is missing the index labels 3"),
        (LABELED, pd.Index([0, 7]), "no rows with the index labels 7"),
        (LABELED, pd.Series([0, 1]), "could hold labels or positions"),
        (UNLABELED, VALUES["a"] > 15, r"X had none.*mask.to_numpy\(\)"),
    ],
)
def test_unmatched_pandas_keys_raise(explanation, key, message):
    with pytest.raises(ValueError, match=message):
        explanation[key]


@pytest.mark.parametrize("key", ["a", (0, 0), VALUES > 15])
def test_column_keys_raise(key):
    with pytest.raises(IndexError, match="indexed by row only"):
        LABELED[key]
