"""Verifies the formula traced from a custom step, which may treat a real table differently from the proxy."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from unifiedig._adapters.sklearn.preprocessing.lineage import Lineage, Node, NodeCache
from unifiedig._adapters.sklearn.preprocessing.parsers import format_parse_mismatch
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, to_step_table
from unifiedig._inputs.columns import apply_column_names
from unifiedig._inputs.steps.row_paths import EncodedRows, RowPaths
from unifiedig._inputs.steps.rows import (
    Rows,
    concatenate_rows,
    count_rows,
    sample_rows,
    split_numeric_columns,
)
from unifiedig._ir import Array, UnsupportedModelError, to_dense
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size

#: Limits on the points tested on the paths in one call. A table with more columns gets fewer.
_MAX_POINTS = 2048
_MIN_POINTS = 64
#: Tolerances, relative to a value's magnitude plus its column's mean magnitude.
_FLOAT64_RTOL = 1e-8
_FLOAT32_RTOL = 1e-5


class FormulaCheck:
    """Compares the `traced` formula with the step `leaf`, whose input is `before` and whose result is `step_output`."""

    def __init__(self, leaf: Leaf, before: Lineage, traced: Lineage, step_output: Node) -> None:
        self._leaf = leaf
        self._before = before
        self._traced = traced
        self._step_output = step_output
        point_count = compute_batch_size(len(before.columns), CACHE_ELEMENTS)
        self._point_count = int(np.clip(point_count, _MIN_POINTS, _MAX_POINTS))

    def bind(self, background: NodeCache) -> Callable[[NodeCache], None]:
        """Return the check of a table's rows, and of paths to them from a sample of `background`."""
        return partial(self._check_table, sample_rows(background[self._before.node]))

    def _check_table(self, baselines: Rows, cache: NodeCache) -> None:
        rows = sample_rows(cache[self._before.node])
        if not (self._matches_at_endpoints(cache) and self._matches_on_paths(baselines, rows)):
            reason = "treats real rows differently from the tracing proxy, as a type check would"
            hint = " If it was changed after this explainer was built, build a new explainer."
            raise UnsupportedModelError(format_parse_mismatch(self._leaf, reason) + hint)

    def fails_on_random_rows(self) -> bool:
        """Return whether the formula is wrong on random numbers. A step that rejects them, as for text, passes."""
        shape = self._point_count, len(self._before.columns)
        points = apply_column_names(np.random.default_rng(0).normal(size=shape), self._before.names)
        try:
            with warnings.catch_warnings(action="ignore"):
                actual, expected = self._compute_outputs(NodeCache({self._before.node: points}))
        except Exception:
            return False
        return not _match_values(actual, expected, _FLOAT32_RTOL)

    def _matches_at_endpoints(self, cache: NodeCache) -> bool:
        if _match_values(*self._compute_outputs(cache), _FLOAT32_RTOL):
            return True
        # Cancellation in float32 can exceed the tolerance, so retry in float64.
        float64_rows = _to_float64(cache[self._before.node])
        return _match_values(*self._compute_outputs(NodeCache({self._before.node: float64_rows})), _FLOAT32_RTOL)

    def _matches_on_paths(self, baselines: Rows, rows: Rows) -> bool:
        endpoints = _to_float64(concatenate_rows(baselines, rows))
        baseline_count = count_rows(baselines)
        point_count = self._point_count
        pair = np.random.default_rng(0).permutation(max(point_count, baseline_count * count_rows(rows)))[:point_count]
        start = pair % baseline_count
        end = baseline_count + pair // baseline_count % count_rows(rows)
        times = (np.arange(point_count) + 0.5) / point_count

        # The endpoints come first, as paths of zero length.
        endpoint_indices = np.arange(count_rows(endpoints))
        times = np.r_[np.zeros(len(endpoint_indices)), times]
        start = np.r_[endpoint_indices, start]
        end = np.r_[endpoint_indices, end]
        lines = RowPaths(EncodedRows(endpoints), start, end, self._before.columns["categorical"])
        points = lines.build_rows(np.arange(len(end)), times[:, None])
        try:
            actual, expected = self._compute_outputs(NodeCache({self._before.node: points}))
        except Exception:
            return False
        if actual.shape != expected.shape:
            return False
        becomes_missing = (
            np.isnan(expected) & np.isfinite(actual) & np.isfinite(expected[start]) & np.isfinite(expected[end])
        )
        rtol = _FLOAT32_RTOL if self._traced.is_float32 else _FLOAT64_RTOL
        return not becomes_missing.any() and _match_values(actual, expected, rtol)

    def _compute_outputs(self, cache: NodeCache) -> tuple[Array, Array]:
        """Return the formula's output and the step's, in the columns where both are numeric."""
        with np.errstate(all="ignore"):
            actual, _, actual_is_numeric = split_numeric_columns(to_dense(to_step_table(cache[self._traced.node])))
            expected, _, expected_is_numeric = split_numeric_columns(to_dense(to_step_table(cache[self._step_output])))
        if len(actual_is_numeric) != len(expected_is_numeric):
            return np.empty((0, len(actual_is_numeric))), np.empty((0, len(expected_is_numeric)))
        return actual[:, expected_is_numeric[actual_is_numeric]], expected[:, actual_is_numeric[expected_is_numeric]]


def _match_values(actual: Array, expected: Array, rtol: float) -> bool:
    if actual.shape != expected.shape:
        return False
    is_number = np.isfinite(expected)
    expected = np.where(is_number, expected, 0)
    magnitude = np.abs(expected)
    is_close = np.abs(actual - expected) <= rtol * (magnitude + magnitude.mean(axis=0))
    return bool((is_close | ~is_number).all())


def _to_float64(table: Rows) -> Rows:
    if isinstance(table, pd.DataFrame):
        return table.astype({name: float for name, dtype in table.dtypes.items() if dtype == np.float32})
    return table.astype(float) if getattr(table, "dtype", None) == np.float32 else table
