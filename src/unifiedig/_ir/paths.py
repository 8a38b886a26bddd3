"""Integration paths: how rows are paired with baselines, and how per-path values are reduced."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from unifiedig._ir.arrays import Array, Matrix, to_dense
from unifiedig._ir.memory import CACHE_ELEMENTS

#: The number of time indices on a path; crossings at one index are tied. It is lcm(1..16), so times that are simple
#: fractions fall in the middle of a time step and rounding cannot separate a true tie.
TIME_STEPS = 720720
#: The time index at which categories and missing values switch.
MIDPOINT = TIME_STEPS // 2

#: Each endpoint has a switch code per column. A column switches at the midpoint if the two codes sum to at least
#: `SWITCH_CODE`: a category or missing value at one endpoint suffices, but a binary feature needs both.
BINARY_CODE = 1
SWITCH_CODE = 2


@dataclass(frozen=True)
class Paths:
    """Straight lines to each of n rows from m baselines, in a function's input columns.

    Path ``row * m + k`` starts at the row's k-th baseline. A solver builds per-path arrays with `expand_baselines`
    and `expand_rows`, and its result with `reduce`. It may use a fast path if neither `paired` nor `per_path` is set.
    """

    rows: Matrix  # (n, columns)
    baselines: Matrix  # (m, columns), or (n * m, columns) if paired
    weights: Array  # one for each of `baselines`; in a block of the background, a row's sum to less than one
    row_ids: Array  # (n,) indices in X, ascending, for functions that differ from row to row
    source: Array | None = (
        None  # (columns,) the feature that each column is attributed to; None means the column itself
    )
    n_features: int = 0  # the number of features that `source` points into
    rows_missing: Array | None = None  # like `rows`: True where a code or imputed value stands for a missing one
    baselines_missing: Array | None = None
    rows_binary: Array | None = None  # like `rows`: True where the value is 0 or 1 in the user's units
    baselines_binary: Array | None = None
    #: Each row has separate baselines; otherwise all rows share them.
    paired: bool = False
    #: Solvers return unweighted per-path values; otherwise they return each row's weighted sum.
    per_path: bool = False
    #: In a block of the background, how many of a row's baselines come before these.
    baseline_offset: int = 0
    #: One for each of `baselines`: its index in the batch, for a solver that reads the untransformed table.
    baseline_ids: Array | None = None
    #: A step function sees every column switch at the midpoint, so that all crossings of a path are tied.
    is_instantaneous: bool = False

    @property
    def n_rows(self) -> int:
        return len(self.row_ids)

    @property
    def baselines_per_row(self) -> int:
        """The number of baselines of each row, m."""
        return len(self.weights) // self.n_rows if self.paired else len(self.weights)

    @property
    def path_count(self) -> int:
        return self.n_rows * self.baselines_per_row

    @property
    def stride(self) -> int:
        """For kernels: a row's k-th baseline is at ``row * stride + k``."""
        return self.baselines_per_row if self.paired else 0

    @property
    def n_sources(self) -> int:
        """The number of features that the columns are attributed to."""
        return self.rows.shape[1] if self.source is None else self.n_features

    @property
    def result_ids(self) -> Array:
        """The row index in X of each entry that `reduce` returns."""
        return self.expand_rows(self.row_ids) if self.per_path else self.row_ids

    def get_endpoint_indices(self, paths: Array) -> tuple[Array, Array]:
        """Return the indices into `rows` and into `baselines` for the path indices `paths`."""
        row, baseline_indices = np.divmod(paths, self.baselines_per_row)
        return row, paths if self.paired else baseline_indices

    def expand_baselines(self, by_baseline: Array) -> Array:
        """Expand an array with one entry per baseline to one entry per path."""
        return by_baseline if self.paired else np.tile(by_baseline, (self.n_rows, *[1] * (by_baseline.ndim - 1)))

    def expand_rows(self, by_row: Array) -> Array:
        """Expand an array with one entry per row to one entry per path."""
        return by_row.repeat(self.baselines_per_row, axis=0)

    def group_by_row(self, by_baseline: Array) -> Array:
        """Return a view of an array with one entry per baseline that broadcasts against (n, m, ...)."""
        return by_baseline.reshape(self.n_rows if self.paired else 1, self.baselines_per_row, *by_baseline.shape[1:])

    def compute_displacements(self) -> Array:
        """Return each path's end minus its start, of shape (paths, columns)."""
        return (to_dense(self.rows)[:, None] - self.group_by_row(to_dense(self.baselines))).reshape(self.path_count, -1)

    def sum_weighted(self, by_path: Array, power: int = 1) -> Array:
        """Sum `by_path` over each row's paths, with the weights raised to `power`."""
        flat = by_path.reshape(self.n_rows, self.baselines_per_row, -1)
        weights = self.weights**power
        if self.baselines_per_row == 1:
            sums = flat[:, 0] * weights[:, None]
        else:
            sums = self.group_by_row(weights)[:, None] @ flat if self.paired else weights @ flat
        return sums.reshape(self.n_rows, *by_path.shape[1:])

    def reduce(self, by_path: Array, power: int = 1) -> Array:
        """Convert `by_path` to a solver's result: unchanged if `per_path`, else summed. Variances use ``power=2``."""
        return by_path if self.per_path else self.sum_weighted(by_path, power)

    def sum_by_source(self, values: Array) -> Array:
        """Sum `values` (n, outputs, columns) over the columns of each feature, to (n, outputs, `n_sources`)."""
        if self.source is None:
            return values
        if np.bincount(self.source).max() == 1:
            result = np.zeros((*values.shape[:2], self.n_features))
            result[..., self.source] = values
            return result
        count = len(self.source)
        if values.size <= CACHE_ELEMENTS:  # Building a sparse matrix would take longer than the sums.
            starts = self.n_features * np.arange(values.size // count)
            sums = np.bincount(np.add.outer(starts, self.source).ravel(), values.ravel(), len(starts) * self.n_features)
            return sums.reshape(*values.shape[:2], self.n_features)
        indicator = sparse.csr_array((np.ones(count), self.source, np.arange(count + 1)), (count, self.n_features))
        return (values.reshape(-1, count) @ indicator).reshape(*values.shape[:2], -1)

    def select_block(self, rows: slice | Array = slice(None), baselines: slice | Array = slice(None)) -> Self:
        """Return the paths of the selected `rows`, each with the selected ones of its m `baselines`."""
        selected = self._select_paired_baselines(rows, baselines) if self.paired else baselines
        baseline_offset = self.baseline_offset + (baselines.start or 0) if isinstance(baselines, slice) else 0
        return self._take_endpoints(rows, selected, baseline_offset)

    def select_paths(self, indices: Array) -> Self:
        """Return the paths with the ascending `indices`, each as a row with one paired baseline."""
        return replace(self._take_endpoints(*self.get_endpoint_indices(indices), 0), paired=True)

    def _take_endpoints(self, rows: slice | Array, baselines: slice | Array, baseline_offset: int) -> Self:
        """Index every per-row field with `rows` and every per-baseline field with `baselines`."""
        return replace(
            self,
            rows=self.rows[rows],
            baselines=self.baselines[baselines],
            weights=self.weights[baselines],
            row_ids=self.row_ids[rows],
            baseline_offset=baseline_offset,
            baseline_ids=_index_optional(self.baseline_ids, baselines),
            rows_missing=_index_optional(self.rows_missing, rows),
            baselines_missing=_index_optional(self.baselines_missing, baselines),
            rows_binary=_index_optional(self.rows_binary, rows),
            baselines_binary=_index_optional(self.baselines_binary, baselines),
        )

    def _select_paired_baselines(self, rows: slice | Array, baselines: slice | Array) -> slice | Array:
        per_row = self.baselines_per_row
        baseline_indices = np.arange(per_row)[baselines]
        if isinstance(rows, slice) and len(baseline_indices) == per_row:
            start, stop, _ = rows.indices(self.n_rows)
            return slice(start * per_row, stop * per_row)
        return np.add.outer(np.arange(self.n_rows)[rows] * per_row, baseline_indices).ravel()

    def compute_switch_codes(self, categorical: Array, split_once: Array) -> tuple[Array, Array]:
        """Return `SWITCH_CODE`, `BINARY_CODE` or zero for each element of the rows and of the baselines.

        `categorical` and `split_once` are column masks; the latter marks columns that have only one threshold.
        """
        categorical = categorical | self.is_instantaneous

        def compute_codes(values: Array, missing: Array | None, is_binary: Array | None) -> Array:
            codes = np.zeros(values.shape, np.int8)
            if is_binary is not None:
                codes[is_binary & split_once] = BINARY_CODE
            codes[np.isnan(values) | (categorical if missing is None else categorical | missing)] = SWITCH_CODE
            return codes

        return (
            compute_codes(self.rows, self.rows_missing, self.rows_binary),
            compute_codes(self.baselines, self.baselines_missing, self.baselines_binary),
        )

    def select_columns(self, selected: slice) -> Self:
        """Return the paths restricted to the `selected` columns, for one part of a `Concat`."""
        column_count = self.rows.shape[1]
        return replace(
            self,
            rows=self.rows[:, selected],
            baselines=self.baselines[:, selected],
            source=(np.arange(column_count) if self.source is None else self.source)[selected],
            n_features=column_count if self.source is None else self.n_features,
            rows_missing=_index_optional(self.rows_missing, np.s_[:, selected]),
            baselines_missing=_index_optional(self.baselines_missing, np.s_[:, selected]),
            rows_binary=_index_optional(self.rows_binary, np.s_[:, selected]),
            baselines_binary=_index_optional(self.baselines_binary, np.s_[:, selected]),
        )


def _index_optional(mask: Array | None, index: slice | Array | tuple[slice, slice]) -> Array | None:
    return None if mask is None else mask[index]
