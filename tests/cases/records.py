"""Deterministic explanations in every layout, and a comparison of everything that they hold.

The files in tests/explanation/fixtures/version_1 were saved from these examples. Change neither.
"""

from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._explanation import ExplanationRecord, create_layout, wrap_record
from unifiedig._ir.request import TOKEN_SPAN_DTYPE, AssembledResult, InputInfo

LAYOUTS = ["dense", "sparse", "sparse_classes", "image", "text", "per_token", "tuple", "dict"]
ROW_COUNT = 3


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if is_dataclass(expected):
        for field in fields(expected):
            assert_identical(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, pd.DataFrame):
        assert_identical(actual.axes, expected.axes)
        assert actual.dtypes.tolist() == expected.dtypes.tolist()
        assert_identical(actual.to_numpy(object), expected.to_numpy(object))
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(actual, expected, exact=True)
        assert getattr(actual, "freq", None) == getattr(expected, "freq", None)
    elif sparse.issparse(expected):
        assert_identical(actual.toarray(), expected.toarray())
    elif isinstance(expected, np.ndarray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype == object:
            assert_identical(list(actual.flat), list(expected.flat))
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert repr(actual) == repr(expected)


def create_values(*shape):
    return (np.arange(np.prod(shape)) % 5 - 2.0).reshape(shape) / 4


def pack_rows(rows):
    return np.fromiter(rows, object)


def create_example(name):
    values = errors = create_values(ROW_COUNT, 4)
    output_shape = ()
    options = {"output_names": ["bad"], "output_labels": (np.str_("good"), np.str_("bad"))}
    base_values = create_values(ROW_COUNT)
    if name == "dense":
        index = pd.MultiIndex.from_arrays(
            [pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"), [7, 8, 9]], names=["day", "id"]
        )
        columns = {
            "job": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
            "age": pd.array([30, None, 50], "Int16"),
            "city": pd.array(["Zürich", None, ""], pd.StringDtype("python")),
            "income": np.array([1.5, np.nan, np.inf], np.float32),
        }
        features = AssembledResult(values, pd.DataFrame(columns), list(columns))
        options |= {"index": index, "background_error": 0.125}
    elif name.startswith("sparse"):
        data = errors = sparse.csr_array(values)
        if name == "sparse_classes":
            output_shape = (3,)
            errors = sparse.coo_array(create_values(ROW_COUNT, 4, 3))
            base_values = create_values(ROW_COUNT, 3)
            options = {"output_names": ["1", "2", "3"], "output_labels": (1, 2, 3)}
        features = AssembledResult(errors, data, list("abcd"))
    elif name == "image":
        errors = create_values(ROW_COUNT, 1, 2, 2)
        features = AssembledResult(errors, errors.astype(np.float32), None)
        options |= {"attribute_after": "stem"}
    elif name in ("text", "per_token"):
        tokens = [["a"], ["b", "a"], ["c", "a", "a"]]
        errors = pack_rows(create_values(len(row)) for row in tokens)
        if name == "per_token":
            output_shape = (3,)
            errors = pack_rows(create_values(len(row), len(row)) for row in tokens)
            base_values = pack_rows(create_values(len(row)) for row in tokens)
            options = {"output_names": tokens, "has_row_targets": True, "is_per_token": True}
        spans = pack_rows(np.array([(0, k, k + 1, k) for k in range(len(row))], TOKEN_SPAN_DTYPE) for row in tokens)
        features = AssembledResult(errors, pack_rows(np.array(row, object) for row in tokens), tokens, spans=spans)
    else:
        errors = values, create_values(ROW_COUNT, 2)
        parts = InputInfo("x0", False, tuple("abcd")), InputInfo("x1", True)
        keys = range(2) if name == "tuple" else ["table", "mask"]
        errors = errors if name == "tuple" else dict(zip(keys, errors, strict=True))
        features = AssembledResult(errors, errors, None, inputs=dict(zip(keys, parts, strict=True)))
        options |= {"held_inputs": ("x1",)}
    record = ExplanationRecord(
        layout=create_layout(features, output_shape, errors),
        base_values=base_values,
        completeness_error=base_values / 1024,
        integration_error=np.arange(ROW_COUNT) / 1024,
        output_scale="margin",
        method="quadrature",
        **options,
    )
    return wrap_record(record)
