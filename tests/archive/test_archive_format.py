import json
import os
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from scipy import sparse

from tests.cases.records import assert_identical
from unifiedig._archive import read_archive, write_archive

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.timezones()),
    st.timedeltas(),
    st.decimals(),
    st.fractions(),
    st.uuids(),
    st.complex_numbers(),
)
ARRAYS = numpy_strategies.arrays(
    numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes(),
    numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
)
VALUES = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(np.transpose),
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.text() | st.integers(), items),
    max_leaves=6,
)
DAYS = pd.date_range("2024-10-27", periods=3, freq="h", tz="Europe/Paris", unit="ns")
INDEXES = [
    DAYS,
    DAYS.tz_convert("UTC"),
    DAYS.tz_localize(None),
    DAYS - DAYS[0],
    pd.RangeIndex(9, 0, -3, name=("a", 1)),
    pd.period_range("2024", periods=3, freq="Q"),
    pd.interval_range(0, 3),
    pd.CategoricalIndex(pd.cut([1, 5, np.nan], [0, 2, 6])),
    pd.Index(["a", "b", "a"], dtype=object),
    pd.Index([("a", 1), None, np.int8(3)], dtype=object, tupleize_cols=False),
    pd.Index([DAYS[2], pd.Period("2024-01"), pd.Timedelta(1)], dtype=object),
    pd.Index([pd.NA, pd.NaT, pd.Interval(0, 1)], dtype=object),
    pd.MultiIndex.from_arrays([DAYS, ["a", None, "a"]], names=["day", 0]),
    *(pd.Index([1, None, 0], dtype=dtype) for dtype in ["UInt64", "Float32", "boolean", "int64[pyarrow]", "float32"]),
    *(pd.Index(["é", None, ""], dtype=dtype) for dtype in ["str", "string", "string[python]", "utf8[pyarrow]"]),
    pd.Index(pd.arrays.SparseArray([0.0, 1.0, 0.0], fill_value=0.0)),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("archive") / "value.uig"


def read_value(path):
    return read_archive(path, "value", lambda content: content)


def write_members(path, content, arrays=b"", compression=zipfile.ZIP_STORED, **header):
    manifest = {"format": "unifiedig", "version": 1, "kind": "value", "content": content} | header
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("arrays.bin", arrays)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(value=VALUES)
def test_values_round_trip(path, value):
    write_archive(path, "value", value)
    assert_identical(read_value(path), value)


@pytest.mark.parametrize("row_count", [0, 3])
@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_dtypes_round_trip_as_index_column_and_column_labels(path, index, row_count):
    index = index[:row_count]
    frame = pd.DataFrame({0: pd.Series(index.to_flat_index(), dtype=index.dtype)}).set_axis(index)
    value = [index, frame, pd.DataFrame(np.eye(row_count), columns=index)]
    write_archive(path, "value", value)
    assert_identical(read_value(path), value)


def test_truncation_and_corruption_never_give_another_value(path):
    value = {"a": np.arange(4.0)}
    write_archive(path, "value", value)
    original = path.read_bytes()
    for offset in range(len(original)):
        path.write_bytes(original[:offset])
        with pytest.raises(ValueError, match="truncated"):
            read_value(path)
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        try:
            actual = read_value(path)
        except ValueError:
            continue
        assert_identical(actual, value)  # The byte was ZIP metadata, such as a date.


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {"version": 2}, "format version 2, from a later version"),
        ({"heat_map": []}, {}, "'heat_map', from a later version"),
        (None, {"format": "other"}, "its format is 'other'"),
        (None, {"kind": "explainer"}, "its kind is 'explainer'"),
        (None, {"compression": zipfile.ZIP_DEFLATED}, "is compressed"),
        (None, {"arrays": b"x"}, "1 unused bytes"),
        ({"array": [[10**8], "<f8"]}, {}, "declares 800000000 bytes"),
        ({"array": [[1], "|O"]}, {"arrays": bytes(8)}, "invalid shape"),
        ({"objects": [[10**8], []]}, {}, "damaged"),
    ],
)
def test_invalid_archives_are_rejected_without_allocating(path, content, options, message):
    write_members(path, content, **options)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_value(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_sparse_indices_are_checked(path):
    matrix = sparse.csr_array(np.eye(2))
    matrix.indices[1] = 99
    write_archive(path, "value", matrix)
    with pytest.raises(ValueError, match="damaged"):
        read_value(path)


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("disk full")

    path = tmp_path / "value.uig"
    write_archive(path, "value", "old")
    with pytest.raises(TypeError, match=r"builtins\.object is not supported"):
        write_archive(path, "value", [object()])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        write_archive(path, "value", "new")
    assert read_value(path) == "old"
    assert list(tmp_path.iterdir()) == [path]
