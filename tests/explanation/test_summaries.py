import io

import numpy as np
import pandas as pd
import pytest

import unifiedig as uig
from tests.cases.explanations import build_stored_explanation


def test_importance_and_top_rank_features():
    explanation = build_stored_explanation()
    assert explanation.importance().to_dict() == {"age": 2.5, "<b>town</b>": 1.75, "debt": 1.5}
    assert explanation.top(2).to_records().tolist() == [
        ("ann", 1, "<b>town</b>", "Ash", -3.0),
        ("ann", 2, "debt", "7", 2.0),
        ("bob", 1, "age", "40", -4.0),
        ("bob", 2, "debt", "8", 1.0),
    ]


def test_top_by_sign_omits_zeros_and_the_opposite_sign():
    explanation = uig.Explanation(values=[[1, 0, -2, 3], [-1, 0, 0, -4]], base_values=0)
    assert explanation.top(4, by="increase")["attribution"].reset_index().to_numpy().tolist() == [[0, 3], [0, 1]]
    assert explanation.top(4, by="decrease")["attribution"].tolist() == [-2, -4, -1]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([True], [1.5, 1.0]),
        (pd.array([None], "Int64"), [1.5, np.nan]),
        (pd.Categorical(["low"]), ["1.5", "low"]),
        (pd.Series([None], dtype=object), ["1.5", np.nan]),
        (pd.to_datetime(["2020-01-02"]), ["1.5", "2020-01-02"]),
    ],
)
def test_top_of_mixed_dtypes_round_trips_through_parquet(column, expected):
    top = uig.Explanation(values=[[2, 1]], base_values=0, data=pd.DataFrame({"a": [1.5], "b": column})).top(2)
    restored = pd.read_parquet(io.BytesIO(top.to_parquet()))
    pd.testing.assert_series_equal(restored["data"], pd.Series(expected, [0, 0], name="data"))


@pytest.mark.parametrize(("arguments", "message"), [((0,), "k must be"), ((1, "sign"), "by must be")])
def test_invalid_top_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_stored_explanation().top(*arguments)
