"""Implements `Explanation.to_dict`. It runs for each request of a service, so common types come first."""

import datetime as dt
from math import isfinite, isnan
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._explanation.record import ExplanationRecord
from unifiedig._inputs.columns import iterate_columns

_JSON_TYPES = frozenset({type(None), bool, int, str})


def build_dict(record: ExplanationRecord) -> dict[str, Any]:
    layout = record.layout
    return {
        "output_scale": record.output_scale,
        "feature_names": _convert_value(layout.to_public(layout.feature_names)),
        "output_names": _convert_value(record.output_names),
        "base_values": _convert_value(record.base_values),
        "values": _convert_value(layout.to_public(layout.values)),
        "data": _convert_value(layout.to_public(layout.data)),
    }


def _convert_value(value: Any) -> Any:
    """Convert `value` to lists, dicts and scalars that strict JSON can represent."""
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, float | np.floating):
        if isfinite(value):
            return float(value)
        return None if isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, np.integer | np.bool_) and not isinstance(value, np.timedelta64):
        return value.item()
    if isinstance(value, list | tuple):
        return [item if type(item) in _JSON_TYPES else _convert_value(item) for item in value]
    if isinstance(value, np.ndarray):
        return _convert_array(value)
    if isinstance(value, pd.DataFrame):
        return _convert_frame(value)
    if isinstance(value, dict):
        return {str(key): _convert_value(item) for key, item in value.items()}
    if sparse.issparse(value):
        stored = value.tocoo()
        return _convert_value({"shape": stored.shape, "coords": stored.coords, "data": stored.data})
    return _convert_scalar(value)


def _convert_frame(frame: pd.DataFrame) -> Any:
    if len(frame) == 1:  # Several times faster than `to_numpy`.
        return [[_convert_value(column[0]) for column in iterate_columns(frame)]]
    return _convert_value(frame.to_numpy(object).tolist())


def _convert_array(array: np.ndarray) -> Any:
    kind = array.dtype.kind
    if kind in "biuU" or (kind == "f" and np.can_cast(array.dtype, float) and np.isfinite(array).all()):
        return array.tolist()
    # `tolist` would convert dates with nanosecond resolution to integers.
    return _convert_value(list(array) if kind in "mM" else array.tolist())


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif isinstance(value, np.timedelta64 | dt.timedelta):
        value = pd.Timedelta(value)
    if value is pd.NA or value is pd.NaT:
        return None
    return value.isoformat() if isinstance(value, dt.date | dt.time | pd.Timedelta) else str(value)
