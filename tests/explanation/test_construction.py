import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import unifiedig as uig
from tests.cases.data import NAMES
from tests.cases.explanations import FRAME, ROWS, Y, fit_classifier

VALUES = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}, index=[10, 11, 12])
BASE_VALUES = pd.Series([100.0, 200, 300], VALUES.index)
DATA = -VALUES


def test_to_frame_round_trip():
    result = uig.Explainer(Ridge().fit(FRAME, Y), FRAME)(ROWS)
    frame = result.to_frame()
    restored = uig.Explanation(values=frame[NAMES], base_values=frame["base_value"], data=frame.filter(like="data["))
    pd.testing.assert_frame_equal(restored.top(3), result.top(3))


@pytest.mark.parametrize(
    "arguments",
    [
        {"base_values": BASE_VALUES[::-1]},
        {"data": DATA.iloc[::-1, ::-1]},
        {"values": VALUES[["b", "a"]], "feature_names": ["a", "b"]},
        {"values": VALUES.to_numpy(), "data": DATA[["b", "a"]], "feature_names": ["a", "b"]},
        {"values": VALUES.to_numpy(), "base_values": BASE_VALUES[::-1]},
        {"values": pd.DataFrame(VALUES.to_numpy(), VALUES.index), "feature_names": VALUES.columns},
    ],
)
def test_pandas_arguments_are_matched_by_label(arguments):
    frame = uig.Explanation(**{"values": VALUES, "base_values": BASE_VALUES, "data": DATA} | arguments).to_frame()
    expected = VALUES.assign(base_value=BASE_VALUES, **{"data[a]": DATA["a"], "data[b]": DATA["b"]})
    pd.testing.assert_frame_equal(frame.drop(columns="completeness_error"), expected)


def test_base_values_are_matched_to_output_names():
    result = fit_classifier(["a", "b", "c"])[1](ROWS)
    stored_columns = result.to_frame().filter(like="base_value")
    for base_values in (stored_columns.iloc[:, ::-1], pd.Series(result.base_values[0], ["a", "b", "c"])[::-1]):
        restored = uig.Explanation(values=result.values, base_values=base_values, output_names=result.output_names)
        assert_array_equal(restored.base_values, result.base_values)
    assert uig.Explanation(values=result.values, base_values=stored_columns).output_names == ["a", "b", "c"]


@pytest.mark.parametrize("class_labels", [[1, 2, 3], [1.0, 2.0, 3.0]])
def test_contrast_of_stored_result_uses_integer_class_labels(class_labels):
    result = fit_classifier(class_labels)[1](ROWS)
    restored = uig.Explanation(values=result.values, base_values=result.base_values, output_names=result.output_names)
    assert_allclose(restored.contrast(1, 2).values, result.values[..., 0] - result.values[..., 1])
    assert restored.output_names == result.output_names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"base_values": [1, 2]}, r"base_values has shape \(2,\); expected \(3,\)"),
        ({"base_values": BASE_VALUES.reset_index(drop=True)}, "base_values is missing the index labels 10, 11, 12"),
        ({"data": DATA[:2]}, "data is missing the index labels 12"),
        ({"data": DATA.rename(columns={"b": "c"})}, "missing: 'b'; extra: 'c'"),
        ({"data": np.zeros((3, 3))}, r"data has shape \(3, 3\); expected \(3, 2\)"),
        ({"feature_names": ["a", "c"]}, "missing: 'c'; extra: 'b'"),
        ({"values": [1, 2, 3]}, "expected a row axis and at least one feature axis"),
        ({"output_names": ["x", "y"]}, "output_names has 2 names; expected 1"),
    ],
)
def test_inconsistent_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        uig.Explanation(**{"values": VALUES, "base_values": 0} | arguments)
