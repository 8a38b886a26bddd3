import numpy as np
import pandas as pd
import pytest

from unifiedig._inputs.alignment import align_rows

SERIES = pd.Series([10, 20, 30], index=list("abc"))


@pytest.mark.parametrize("labels", ["abc", "cab", "b", "aab"])
def test_align_rows_matches_pandas_loc(labels):
    expected = SERIES.loc[list(labels)]
    pd.testing.assert_series_equal(align_rows(SERIES, expected.index, "y", "X"), expected)


def test_equal_indexes_may_have_duplicates():
    series = SERIES.set_axis(list("aab"))
    pd.testing.assert_series_equal(align_rows(series, series.index.copy(), "y", "X"), series)


def test_multiindex_levels_are_matched_by_name():
    series = pd.Series(range(4), pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["year", "id"]))
    expected_index = series.index.set_names(["id", "year"])
    assert align_rows(series, expected_index, "y", "X").tolist() == [0, 2, 1, 3]


def test_unlabeled_values_are_unchanged():
    array = np.arange(3)
    assert align_rows(array, SERIES.index[::-1], "y", "X") is array
    assert align_rows(SERIES, None, "y", "X") is SERIES


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (list("abd"), "y is missing the index labels 'c' of X"),
        (list("aab"), "y has the duplicate index labels 'a'"),
        (pd.MultiIndex.from_product([list("abc"), [0]]), "y has 2 index levels; expected 1"),
    ],
)
def test_unmatched_labels_raise(index, message):
    with pytest.raises(ValueError, match=message):
        align_rows(SERIES.set_axis(index), SERIES.index, "y", "X")
