"""`TableSchema` decodes what it encodes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from unifiedig._inputs.schema import TableSchema

FRAME = pd.DataFrame({
    "number": np.array([0.5, np.nan, 2], np.float32),
    "count": np.array([1, 2, 3], np.int8),
    "text": pd.Series(["a", None, np.nan], dtype=object),
    "grade": pd.Categorical(["low", None, "high"], ["low", "high"], ordered=True),
    "day": pd.to_datetime(["2024-01-05", None, "2024-01-05"]),
    "is_new": [True, False, True],
})  # fmt: skip


def test_frame_round_trip_keeps_values_and_dtypes():
    schema = TableSchema.from_table(FRAME)
    points = schema.encode(FRAME)
    decoded = schema.round_columns(schema.is_integer).decode(points)
    pd.testing.assert_frame_equal(decoded, FRAME)
    assert decoded.text[1] is None
    assert np.isnan(decoded.text[2])
    assert schema.decode(points)["count"].dtype == float


def test_extend_keeps_existing_codes():
    schema = TableSchema.from_table(FRAME[:1])
    extended = schema.extend(FRAME[::-1])
    assert_array_equal(extended.encode(FRAME[:1]), schema.encode(FRAME[:1]))


@pytest.mark.parametrize("make_value", [np.array, list, lambda values: {"values": values}])
def test_equal_unhashable_values_share_a_code(make_value):
    values = [make_value([1, 2]), make_value([3, 4]), make_value([1, 2])]
    series = pd.Series(values, dtype=object, name="vector")
    schema = TableSchema.from_table(series)
    assert_array_equal(schema.encode(series), [[0], [1], [0]])
    assert schema.decode(np.array([[1.0]]))[0] is values[1]
