"""Compares the outputs of the same rows in different dtypes."""

import numpy as np

from unifiedig._inputs.columns import get_dtypes
from unifiedig._ir import (
    Array,
    Table,
)
from unifiedig._ir.arrays import has_single_precision

#: Relative tolerance for the outputs of the same rows in two dtypes, without and with a column narrower than float64.
_DTYPE_RTOL = 1e-6
_NARROW_DTYPE_RTOL = 1e-4


def select_dtype_rtol(*tables: Table) -> float:
    """Return the relative tolerance for the outputs of the same rows in the dtypes of `tables` and as floats."""
    is_narrow = any(has_single_precision(get_dtypes(table)) for table in tables)
    return _NARROW_DTYPE_RTOL if is_narrow else _DTYPE_RTOL


def compare_outputs(actual: Array, expected: Array, rtol: float, min_magnitude: float) -> Array:
    """Return (rows,) bool: whether `actual` and `expected`, both (rows, outputs), agree.

    The tolerance is `rtol` times the row's largest output or `min_magnitude`, since outputs may cancel to near zero.
    """
    magnitude = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis=1, keepdims=True)
    tolerance = rtol * np.maximum(magnitude, min_magnitude)
    return np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True).all(axis=1)


def compute_magnitude(outputs: Array) -> float:
    """Return the largest finite absolute value in `outputs`."""
    return float(np.abs(outputs[np.isfinite(outputs)].astype(float)).max(initial=0))
