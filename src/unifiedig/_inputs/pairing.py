"""Matches each row of X with its paired baselines."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unifiedig._inputs.background import normalize_weights
from unifiedig._inputs.columns import apply_column_names, take_columns
from unifiedig._inputs.containers import get_input_shape
from unifiedig._inputs.frames import get_column_names, match_columns, to_table
from unifiedig._ir import Array, format_names, iter_chunks

_PANDAS_TYPES = pd.DataFrame, pd.Series


class Pairs(NamedTuple):
    """Rows of X that have equally many baselines."""

    row_ids: Array  # (n,) ascending
    baselines: Array  # (n * m,) indices in the background, in row-major order
    weights: Array  # (n * m,) normalized to sum to one for each row


def get_row_labels(data: object) -> pd.Index | None:
    """Return the index of a pandas object, or of the first one among a network's inputs; otherwise None."""
    if isinstance(data, Mapping | tuple):
        parts = data.values() if isinstance(data, Mapping) else data
        return next((part.index for part in parts if isinstance(part, _PANDAS_TYPES)), None)
    if isinstance(data, pd.Series):  # One row of a frame.
        return None if data.name is None else pd.Index([data.name])
    return data.index if isinstance(data, pd.DataFrame) else None


def flatten_paired_background(background: Any) -> tuple[Any, int]:
    """Return a paired `background` as one table, and the baseline count per row for matching by position."""
    if isinstance(background, np.ndarray) and background.ndim == 3:
        return background.reshape(-1, background.shape[2]), background.shape[1]
    if not (isinstance(background, list) and len(get_input_shape(background)) == 3):
        return background, 1
    tables = [to_table(entry, "background") for entry in background]
    if len({table.shape for table in tables}) > 1:
        raise ValueError(
            "With paired=True, the entries of background have different shapes. Give every row equally many baselines, "
            "or pass one pandas frame in which a row's index label is repeated for each of its baselines."
        )
    names = get_column_names(tables[0])
    if names is None:
        return np.concatenate(tables), len(tables[0])
    orders = [
        match_columns(get_column_names(table) or names, names, "an entry of background", "the first's")
        for table in tables
    ]
    frames = [
        apply_column_names(take_columns(table, order), names) for table, order in zip(tables, orders, strict=True)
    ]
    return pd.concat(frames, ignore_index=True), len(tables[0])


class _LabelGroups:
    """Baseline indices grouped by index label: each group is a range of `order`, given by `starts` and `sizes`."""

    def __init__(self, labels: pd.Index) -> None:
        self.labels = labels
        self.order = None
        self.sizes = np.ones(len(labels), int)
        if not labels.is_unique:
            codes, self.labels = labels.factorize(use_na_sentinel=False)
            self.order = np.argsort(codes, kind="stable")
            self.sizes = np.bincount(codes)
        self.starts = self.sizes.cumsum() - self.sizes


class Pairing:
    """Matches rows with baselines by index label or, without labels, `baselines_per_row` consecutive ones each."""

    def __init__(
        self, labels: pd.Index | None, baseline_count: int, baselines_per_row: int, weights: Array | None
    ) -> None:
        self._baseline_count = baseline_count
        self._baselines_per_row = baselines_per_row
        if weights is not None and weights.shape == (baseline_count // baselines_per_row, baselines_per_row):
            weights = weights.ravel()
        self._weights = normalize_weights(weights, baseline_count)
        self._labels = labels
        self._groups = None if labels is None else _LabelGroups(labels)

    def iter_batches(self, labels: pd.Index | None, n_rows: int, max_paths: int) -> Iterator[Pairs]:
        """Validate the rows eagerly, and return an iterator over batches of about `max_paths` paths."""
        starts, sizes, order = self._find_baseline_ranges(labels, n_rows)

        def build_pairs(row_ids: Array, size: int) -> Pairs:
            sorted_indices = starts[row_ids, None] + np.arange(size)
            baselines = sorted_indices if order is None else order[sorted_indices]
            weights = self._weights[baselines]
            totals = weights.sum(axis=1, keepdims=True)
            if not totals.all():
                raise ValueError(
                    f"The baselines of row {row_ids[totals.argmin()]} of X all have weight zero; give one a positive "
                    "weight in baseline_weights."
                )
            return Pairs(row_ids, baselines.ravel(), (weights / totals).ravel())

        groups = ((np.flatnonzero(sizes == size), size) for size in np.flatnonzero(np.bincount(sizes)).tolist())
        return (
            build_pairs(rows[part], size)
            for rows, size in groups
            for part in iter_chunks(len(rows), max(1, max_paths // size))
        )

    def _find_baseline_ranges(self, labels: pd.Index | None, n_rows: int) -> tuple[Array, Array, Array | None]:
        """Return each row's first baseline and baseline count, and the background permutation they index, if any."""
        if labels is None or self._labels is None or self._groups is None:
            if n_rows * self._baselines_per_row != self._baseline_count:
                raise ValueError(
                    f"With paired=True, X has {n_rows} rows but background has baselines for "
                    f"{self._baseline_count // self._baselines_per_row}. Give one for each row, in the same order, "
                    "or pass both as pandas objects to match them by index label."
                )
            return np.arange(n_rows) * self._baselines_per_row, np.full(n_rows, self._baselines_per_row), None
        groups = self._groups
        if levels := _find_shared_levels(labels, self._labels):
            labels = _select_levels(labels, levels)
            groups = _LabelGroups(_select_levels(self._labels, levels))
        codes = groups.labels.get_indexer(labels)
        if (codes < 0).any():
            raise ValueError(
                f"With paired=True, background has no row for these index labels of X: "
                f"{format_names(labels[codes < 0].unique().tolist())}. Add their baselines or drop those rows, or "
                "pass X as "
                "an array to match by position."
            )
        return groups.starts[codes], groups.sizes[codes], groups.order


def _find_shared_levels(rows: pd.Index, baselines: pd.Index) -> list[Hashable]:
    """Return the named levels to match on, if one index has a superset or a permutation of the other's."""
    shorter_names, longer_names = sorted([list(rows.names), list(baselines.names)], key=len)
    is_named = None not in shorter_names and all(longer_names.count(name) == 1 for name in shorter_names)
    return shorter_names if is_named and shorter_names != longer_names else []


def _select_levels(labels: pd.Index, levels: list[Hashable]) -> pd.Index:
    level_values = [labels.get_level_values(level) for level in levels]
    return level_values[0] if len(level_values) == 1 else pd.MultiIndex.from_arrays(level_values)
