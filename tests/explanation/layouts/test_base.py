"""The contract that every layout meets, against NumPy on the same values."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cases.explanations import FEATURE_NAMES, INDEX, LAYOUTS, build_explanation, draw_values, to_array
from unifiedig._explanation import unwrap_explanation
from unifiedig._explanation.frame import build_frame

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(params=[(), (3,)], ids=["single_output", "three_outputs"])
def values(request):
    return draw_values(request.param)


def test_row_selection(layout, values):
    selected = build_explanation(layout, values)[[2, 0]]
    assert_array_equal(to_array(selected.values), values[[2, 0]])
    assert_array_equal(to_array(selected.standard_error), np.abs(values[[2, 0]]) / 10)
    assert selected.to_frame().index.unique().tolist() == [1, 2]
    assert selected.background_error == 0.1


def test_linear_combination_matches_rows_by_label(layout, values):
    other_values = draw_values(values.shape[2:], seed=1)
    scaled = -2 * build_explanation(layout, values)
    result = scaled - build_explanation(layout, other_values)[::-1]
    expected = -2 * values - other_values
    assert_allclose(to_array(scaled.standard_error), np.abs(values) / 5)
    assert_allclose(to_array(result.values), expected)
    assert (result.standard_error, result.background_error) == (None, None)

    norms = [np.abs(array).reshape(3, -1).sum(axis=1) for array in (2 * values, other_values, expected)]
    assert_allclose(result.integration_error, np.array([0.01, 0.02, 0.03]) * (norms[0] + norms[1]) / norms[2])


def test_addition_matches_outputs_by_name(layout):
    values = draw_values((3,))
    first = build_explanation(layout, values)
    result = first + build_explanation(layout, values[..., [1, 2, 0]], output_names=("y", "z", "x"))
    assert_allclose(to_array(result.values), 2 * values)
    assert_allclose(result.base_values, 2 * first.base_values)
    assert result.output_names == ["x", "y", "z"]


def test_contrast(layout):
    values = draw_values((3,))
    result = build_explanation(layout, values).contrast("z", "x")
    assert_allclose(to_array(result.values), values[..., 2] - values[..., 0])
    assert result.background_error == 0.1
    assert len(result.top(1)) == 3


def test_importance(layout, values):
    assert_allclose(build_explanation(layout, values).importance().loc[FEATURE_NAMES], np.abs(values).mean(axis=0))


@pytest.mark.parametrize("by", ["size", "increase", "decrease"])
@pytest.mark.parametrize("k", [2, 9])
def test_top_matches_sorting_each_row(layout, values, by, k):
    score = {"size": abs, "increase": float, "decrease": np.negative}[by]
    expected = []
    for label, row in zip(INDEX, values.reshape(3, 4, -1), strict=True):
        for output_values in row.T:
            ranked = sorted(zip(FEATURE_NAMES, output_values, strict=True), key=lambda pair: -score(pair[1]))
            expected += [(label, rank + 1, *pair) for rank, pair in enumerate(ranked[:k]) if score(pair[1]) > 0]
    top = build_explanation(layout, values).top(k, by=by)
    assert top[["rank", "feature", "attribution"]].to_records().tolist() == expected


def test_grouping(layout, values):
    result = build_explanation(layout, values).group("words" if layout == "ragged" else {"ab": ["a", "b"]})
    assert_allclose(to_array(result.values), np.add.reduceat(values, [0, 2, 3], axis=1))
    assert set(result.importance().index) == {"ab", "c", "d"}
    assert result.background_error == 0.1


def test_frame_has_values_and_standard_errors(layout, values):
    record = unwrap_explanation(build_explanation(layout, values))
    frame = build_frame(record, include_data=False, include_standard_error=True, include_integration_error=True)
    attributions = frame.filter(regex=r"^(attribution|[a-d])(\[.\])?$")
    errors = frame[[f"standard_error[{column}]" for column in attributions]]
    assert_array_equal(attributions.to_numpy().ravel(), values.ravel())
    assert_array_equal(errors.to_numpy().ravel(), np.abs(values).ravel() / 10)
    assert frame["integration_error"].groupby(level=0).first().to_dict() == {2: 0.01, 0: 0.02, 1: 0.03}


def test_frames_round_trip_through_parquet(layout, values):
    explanation = build_explanation(layout, values)
    for frame in (explanation.top(2), explanation.to_frame()):
        pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(frame.to_parquet())), frame)


def test_pickle_round_trip(layout, values):
    explanation = build_explanation(layout, values)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(explanation)).to_frame(), explanation.to_frame())


@pytest.mark.parametrize("key", [slice(0), [], np.zeros(3, bool)])
def test_empty_selection(layout, values, key):
    explanation = build_explanation(layout, values)
    empty = explanation[key]
    assert len(empty.group("words" if layout == "ragged" else {"ab": ["a", "b"]})) == len(empty + empty) == 0
    assert empty.top(1).shape == (0, explanation.top(1).shape[1])
    assert empty.to_frame().shape == (0, explanation.to_frame().shape[1])
    assert "0 of 0 rows" in empty._repr_html_()
    with pytest.raises(ValueError, match=r"importance\(\) needs at least one row"):
        empty.importance()
