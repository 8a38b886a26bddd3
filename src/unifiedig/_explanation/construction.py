"""Validates the arguments of the public `Explanation` constructor."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._explanation.layouts import create_layout
from unifiedig._explanation.layouts.dense import convert_frame_to_array
from unifiedig._explanation.record import UNKNOWN_SCALE, ExplanationRecord
from unifiedig._inputs.alignment import align_rows
from unifiedig._inputs.frames import match_columns
from unifiedig._ir import Array, Matrix, Table, to_dense
from unifiedig._ir.labels import format_output_name
from unifiedig._ir.request import AssembledResult

#: How `str` formats an integer, or a float with an integer value.
_INTEGER_NAME = re.compile(r"(0|-?[1-9][0-9]*)(\.0)?")


def build_record(
    values: Any,
    base_values: Any,
    data: Any,
    feature_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    output_scale: str | None,
) -> ExplanationRecord:
    """Copy the arguments of `Explanation` into a record. pandas objects are matched by label on both axes."""
    labels = None if output_names is None else (output_names,) if isinstance(output_names, str) else (*output_names,)
    names = _find_feature_names(feature_names, values, data)
    attributions = _copy_values(_order_columns(values, names, "values", "feature_names"))
    has_output_axis = attributions.ndim > 2 and labels is not None and len(labels) > 1

    if isinstance(base_values, pd.Series) and has_output_axis:  # It has one value for each output.
        base_values = _order_columns(base_values.to_frame().T, labels, "base_values", "output_names").to_numpy()[0]
    elif isinstance(base_values, pd.DataFrame):
        labels = labels or _get_column_names(base_values, "base_values")
        base_values = _order_columns(base_values, labels, "base_values", "output_names")

    index, owner = _find_index(values=values, data=data, base_values=base_values)
    base_values = np.array(align_rows(base_values, index, "base_values", owner), float)
    base_values = _broadcast_base_values(base_values, attributions.shape, has_output_axis)
    output_shape = base_values.shape[1:]

    data_shape = attributions.shape[: attributions.ndim - len(output_shape)]
    if names is not None and (len(names),) != data_shape[1:]:
        raise ValueError(f"feature_names has {len(names)} names, but a row of values has shape {data_shape[1:]}.")
    data = _order_columns(align_rows(data, index, "data", owner), names, "data", "the feature names")
    data = _copy_data(data, attributions, data_shape)

    labels = _check_output_labels(labels, output_shape)
    return ExplanationRecord(
        layout=create_layout(AssembledResult(attributions, data, names and list(names)), output_shape),
        base_values=base_values,
        completeness_error=np.full(base_values.shape, np.nan),
        integration_error=np.full(len(base_values), np.nan),
        output_names=[str(label) for label in labels],
        output_labels=_restore_integer_labels(labels),
        output_scale=UNKNOWN_SCALE if output_scale is None else output_scale,
        method="stored",
        index=index,
    )


def _find_index(**arguments: Any) -> tuple[pd.Index | None, str]:
    """Return the index of the first pandas object among `arguments`, and the name of that argument."""
    for name, value in arguments.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.index, name
    return None, ""


def _find_feature_names(feature_names: Sequence[str] | None, values: Any, data: Any) -> tuple[str, ...] | None:
    """Return `feature_names`, or else the column names of `values` or `data`. Default column numbers come last."""
    if feature_names is not None:
        return tuple(map(str, feature_names))
    frames = {name: table for name, table in (("values", values), ("data", data)) if isinstance(table, pd.DataFrame)}
    for argument, frame in frames.items():
        if names := _get_column_names(frame, argument):
            return names
    return next((tuple(map(str, frame.columns)) for frame in frames.values()), None)


def _get_column_names(frame: pd.DataFrame, argument: str) -> tuple[str, ...] | None:
    """Return the column names without the prefix that `to_frame` adds; None for pandas' default column numbers."""
    if isinstance(frame.columns, pd.RangeIndex) and frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return None
    names = tuple(map(str, frame.columns))
    prefix = {"data": "data[", "base_values": "base_value["}.get(argument)
    if prefix is None:
        return names
    return tuple(name[len(prefix) : -1] if name.startswith(prefix) and name.endswith("]") else name for name in names)


def _order_columns(table: Any, expected: Sequence[Any] | None, argument: str, owner: str) -> Any:
    """Put the columns of a DataFrame in the order of the names `expected`. Other tables are matched by position."""
    if expected is None or not isinstance(table, pd.DataFrame):
        return table
    expected_names = tuple(map(str, expected))
    names = _get_column_names(table, argument)
    if names is None:
        names = tuple(map(str, table.columns))
        if set(names) != set(expected_names):
            return table
    return table if names == expected_names else table.iloc[:, match_columns(names, expected_names, argument, owner)]


def _copy_values(values: Any) -> Matrix:
    if sparse.issparse(values):
        array_type = sparse.coo_array if values.ndim > 2 else sparse.csr_array
        array = array_type(values, dtype=float, copy=True)
        array.sum_duplicates()
    else:
        array = np.array(values, float)
    if array.ndim < 2:
        raise ValueError(f"values has shape {array.shape}; expected a row axis and at least one feature axis.")
    return array


def _copy_data(data: Any, values: Matrix, shape: tuple[int, ...]) -> Table:
    """Copy `data` in a type that the layout of `values` supports, and check that it has `shape`. None gives NaN."""
    is_sparse = sparse.issparse(values)
    if data is None and not is_sparse:
        return np.full(shape, np.nan)
    if data is None:
        rows, features, *_ = values.tocoo().coords
        return sparse.csr_array((np.full(len(rows), np.nan), (rows, features)), shape=shape)

    if isinstance(data, pd.DataFrame):
        table = convert_frame_to_array(data) if is_sparse else data.copy()
    elif sparse.issparse(data):
        table = sparse.csr_array(data, copy=True) if is_sparse else to_dense(data)
    else:
        table = np.array(data)
        if table.dtype.kind in "US":  # NumPy has converted any numbers to strings.
            table = np.array(data, object)
    if table.shape != shape:
        raise ValueError(f"data has shape {table.shape}; expected {shape}, from the shapes of values and base_values.")
    return table


def _broadcast_base_values(base_values: Array, value_shape: tuple[int, ...], has_output_axis: bool) -> Array:
    """Broadcast `base_values` to (rows, *outputs).

    Its axes after the first are the output axes of `value_shape`. If it has fewer than two axes, `has_output_axis`
    says whether the last axis of `value_shape` is one.
    """
    output_ndim = min(max(base_values.ndim - 1, has_output_axis), len(value_shape) - 2)
    expected = (value_shape[0], *value_shape[len(value_shape) - output_ndim :])
    if base_values.shape not in ((), expected, expected[1:]):
        raise ValueError(
            f"base_values has shape {base_values.shape}; expected {expected} for values of shape {value_shape}."
        )
    return np.broadcast_to(base_values, expected).copy()


def _check_output_labels(labels: tuple[Any, ...] | None, output_shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return `labels` if there is one for each output, or default names if it is None."""
    if labels is None:
        return tuple(map(format_output_name, np.ndindex(output_shape))) if output_shape else ("prediction",)
    if len(labels) != prod(output_shape):
        raise ValueError(f"output_names has {len(labels)} names; expected {prod(output_shape)}, one for each output.")
    return labels


def _restore_integer_labels(labels: tuple[Any, ...]) -> tuple[Any, ...]:
    """Parse output names that are all integers, so that ``contrast(1, 2)`` means the classes "1" and "2"."""
    if not all(isinstance(label, str) and _INTEGER_NAME.fullmatch(label) for label in labels):
        return labels
    return tuple(float(label) if "." in label else int(label) for label in labels)
