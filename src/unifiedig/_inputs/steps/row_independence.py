"""Verifies that opaque code transforms each row independently, and that its results are repeatable."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from math import prod

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import take_columns
from unifiedig._inputs.steps.rows import (
    Rows,
    concatenate_rows,
    count_rows,
    match_rows,
    sample_rows,
    select_rows,
    split_numeric_columns,
)
from unifiedig._ir import Array

#: Raises if the rows that it is called with fail a validation.
type RowCheck = Callable[[Rows], None]

#: With fewer rows than this, the check adds extrapolated rows.
_MIN_VARIED_ROWS = 32


class RowDependenceError(ValueError):
    """Code gives a row a result that depends on the other rows."""


@dataclass(frozen=True)
class RowIndependenceCheck:
    """Compares the results of `step` for the same rows in different batches."""

    step: Callable[[Rows], Rows]
    #: Names the step at the start of an error message.
    subject: str
    #: The fix for row dependence.
    hint: str
    #: The step's number of output columns in training, if known.
    column_count: int | None = None
    _: KW_ONLY
    #: Whether the step may be called on numbers outside the range of the tables.
    may_extrapolate: bool = False

    def bind(self, background: Rows) -> RowCheck:
        """Return the check of a table, which is batched together with a sample of `background`."""
        baselines = sample_rows(background)
        return partial(self._check_table, baselines, self._run_step(baselines))

    def _run_step(self, table: Rows) -> Rows:
        """Return the step's results, after validating their shape."""
        results = self.step(table)
        row_count, *row_shape = np.shape(results)
        if row_count != count_rows(table) or self.column_count not in (None, prod(row_shape)):
            raise self.build_error()
        return results

    def _check_table(self, baselines: Rows, baseline_results: Rows, table: Rows) -> None:
        combined = concatenate_rows(baselines, sample_rows(table))
        batch_results = self._run_step(combined)

        baseline_indices = np.arange(count_rows(baselines))
        if not match_rows(baseline_results, batch_results, baseline_indices):
            if not match_rows(baseline_results, self.step(baselines), baseline_indices):
                raise RuntimeError(
                    f"{self.subject} gives other results for the background than it did before. If it was refitted "
                    "or changed after this explainer was built, build a new explainer. If it is random, make it "
                    "repeatable."
                )
            # Stacking may have changed the dtypes, which is no fault of the step.
            self._require_same_results(combined, batch_results, baseline_indices)
        for row in _select_test_rows(combined, batch_results):
            # Twice, since code that squeezes its result fails on one row.
            self._require_same_results(combined, batch_results, np.array([row, row]))
        if self.may_extrapolate and count_rows(combined) < _MIN_VARIED_ROWS:
            self._check_with_extrapolated_rows(combined, batch_results)

    def _check_with_extrapolated_rows(self, table: Rows, batch_results: Rows) -> None:
        """A few rows may agree in a column, where a statistic such as its maximum then looks like a constant."""
        indices = np.arange(count_rows(table))
        for direction in (1, -1):
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    extended = self.step(concatenate_rows(table, _extrapolate_numbers(table, direction)))
                results = select_rows(extended, indices)
            except Exception:  # These rows are not the user's, so the step need not accept them.
                continue
            if not match_rows(results, batch_results, indices):
                raise self.build_error(_format_mismatched_column(results, batch_results, indices))

    def _require_same_results(self, table: Rows, batch_results: Rows, indices: Array) -> None:
        subset_results = self.step(select_rows(table, indices))
        if not match_rows(subset_results, batch_results, indices):
            raise self.build_error(_format_mismatched_column(subset_results, batch_results, indices))

    def build_error(self, location: str = "") -> RowDependenceError:
        """Return the error for row dependence. `location` is a phrase that names the column, if it is known."""
        return RowDependenceError(
            f"{self.subject} gives a row a result that depends on the other rows{location}, so the row has no "
            f"prediction of its own to explain. {self.hint}"
        )


def _extrapolate_numbers(table: Rows, direction: int) -> Rows:
    """Return `table` in its own dtypes, with its numbers moved away from zero if `direction` is 1, else toward it."""
    if isinstance(table, pd.DataFrame):
        columns = [_extrapolate_numbers(column, direction) for _, column in table.items()]
        return pd.concat(columns, axis=1).set_axis(table.columns, axis=1)
    if isinstance(table, list) or table.dtype.kind not in "iuf":
        return table
    if direction > 0:
        return table * 2 if sparse.issparse(table) else table * 2 + 1
    return (table / 2 if table.dtype.kind == "f" else table // 2).astype(table.dtype)


def _format_mismatched_column(subset: Rows, full_table: Rows, indices: Array) -> str:
    """Return a phrase that names the first column in which `subset` differs from the rows `indices` of `full_table`."""
    if isinstance(full_table, list) or np.ndim(full_table) != 2 or np.shape(subset)[1:] != full_table.shape[1:]:
        return ""
    labels = getattr(full_table, "columns", range(full_table.shape[1]))
    for index, label in enumerate(labels):
        if not match_rows(take_columns(subset, [index]), take_columns(full_table, [index]), indices):
            return f" in its column {label!r}" if len(labels) > 1 or isinstance(label, str) else ""
    return ""


def _select_test_rows(table: Rows, results: Rows) -> list[int]:
    """Return the rows most likely to change when evaluated alone: two with extreme results, and one with a NaN."""
    if sparse.issparse(results):
        return [count_rows(results) - 1]
    numbers, objects, _ = split_numeric_columns(results)
    numbers = np.where(np.isfinite(numbers), numbers, 0)
    # A row alone is its batch's minimum, mean and maximum. At most one of two distinct rows is that in the table too.
    scores = np.abs(numbers).sum(axis=1) + (objects.astype(str) != objects[:1].astype(str)).sum(axis=1)
    rows = sorted({int(scores.argmax()), int(scores.argmin())})
    if not sparse.issparse(table):
        has_missing = pd.isna(np.asarray(table)).reshape(len(numbers), -1).any(axis=1)
        rows += np.flatnonzero(has_missing)[:1].tolist()
    return rows
