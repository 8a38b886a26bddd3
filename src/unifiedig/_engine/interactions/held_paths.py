"""Paths on which one feature stays at the baseline's value.

Such a path ends at a different point for each baseline, so each becomes a row of its own, paired with one baseline of
weight one. It keeps the index in X of its row, by which functions and scales select a target or an offset.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import take_columns, take_rows
from unifiedig._inputs.mixing import create_table_mixer
from unifiedig._inputs.pairing import Pairs
from unifiedig._inputs.request import TableRequest
from unifiedig._inputs.steps.opaque import OpaqueStepsFunction, OpaqueTable
from unifiedig._ir import Array, Batch, Paths, Table
from unifiedig._ir.deletion import DeletionPoints


class HeldPaths(Protocol):
    """A block of paths, of which any feature can be held."""

    def find_moving_paths(self, feature: int) -> Array:
        """Return the indices of the paths on which `feature` may differ between the endpoints."""

    def iter_batches(self, path_indices: Array, feature: int | None) -> Iterator[Batch]:
        """Yield the paths `path_indices` in order, with `feature` held unless it is None."""


class HeldTablePaths:
    """Holds a column of the user's table, so that every pipeline step and the library's prediction see it held.

    `row_ids` and `baseline_indices`, of shape (paths,), index X and the background.
    """

    def __init__(self, request: TableRequest, row_ids: Array, baseline_indices: Array) -> None:
        self._request = request
        self._row_ids = row_ids
        self._baseline_indices = baseline_indices
        bound_model = request.bound_model
        self._features = np.arange(bound_model.n_features)
        self._mix_table = create_table_mixer(
            take_rows(request.table, row_ids),
            take_rows(bound_model.baseline_table, baseline_indices),
            request.column_order,
            keeps_zeros=bound_model.function.has_steps,
        )
        all_paths = np.arange(len(row_ids))
        self._endpoints = [self._build_table(all_paths, np.full(len(self._features), held)) for held in (True, False)]

    def find_moving_paths(self, feature: int) -> Array:
        columns = [take_columns(table, [self._get_column_index(feature)]) for table in self._endpoints]
        if sparse.issparse(columns[0]):  # A stored zero may differ from an absent value.
            return np.union1d(*(column.tocoo().row for column in columns))
        codes, _ = pd.factorize(np.concatenate([np.asarray(column)[:, 0] for column in columns]))
        start_codes, end_codes = np.split(codes, 2)
        # None and NaN share the code -1, but scikit-learn distinguishes them.
        return np.flatnonzero((start_codes != end_codes) | (start_codes < 0))

    def iter_batches(self, path_indices: Array, feature: int | None) -> Iterator[Batch]:
        table = self._build_table(path_indices, self._features == feature)
        pairs = Pairs(self._row_ids[path_indices], self._baseline_indices[path_indices], np.ones(len(path_indices)))
        for batch in self._request.iter_table_batches(table, pairs.row_ids, pairs):
            function = batch.function
            if isinstance(function, OpaqueStepsFunction):
                function = replace(function, build_table=partial(_PairedOpaqueTable.from_function, function))
            yield replace(batch, function=function, paths=replace(batch.paths, baseline_offset=0))

    def _build_table(self, path_indices: Array, is_held: Array) -> Table:
        """Return the rows of `path_indices` with the baseline's value of each feature in the mask `is_held`."""
        ranks = np.where(is_held, 0, 1)[None]
        zeros = np.zeros_like(path_indices)
        return self._mix_table(DeletionPoints(path_indices, path_indices, ranks, rankings=zeros, counts=zeros + 1))

    def _get_column_index(self, feature: int) -> int:
        """Return the index in the model's column order of the `feature`-th column of X."""
        order = self._request.column_order
        return feature if order is None else int(np.flatnonzero(order == feature)[0])


class _PairedOpaqueTable(OpaqueTable):
    """A table whose k-th row belongs to its k-th baseline. Its `row_ids` repeat, so they do not identify a row."""

    @classmethod
    def from_function(cls, function: OpaqueStepsFunction) -> OpaqueTable:
        return cls(**vars(function.build_table()))

    def find_endpoints(self, paths: Paths) -> tuple[Array, Array]:
        assert paths.baseline_ids is not None
        return paths.baseline_ids, len(self.row_ids) + paths.baseline_ids


class HeldColumnPaths:
    """Holds the columns of a network's attribution points that belong to a feature, such as the embedding of an id.

    `path_indices` selects the block from the paths of `batch`.
    """

    def __init__(self, batch: Batch, path_indices: Array) -> None:
        paths = batch.paths
        row_indices, baseline_indices = paths.get_endpoint_indices(path_indices)
        self._batch = batch
        self._source = np.arange(paths.rows.shape[1]) if paths.source is None else paths.source
        expanded = replace(paths, paired=False).select_block(row_indices, baseline_indices)
        self._paths = replace(expanded, weights=np.ones(len(path_indices)), paired=True)
        outputs = np.broadcast_to(batch.baseline_outputs, (paths.n_rows, *batch.baseline_outputs.shape[1:]))
        self._baseline_outputs = outputs[row_indices, path_indices % paths.baselines_per_row, None]

    def find_moving_paths(self, feature: int) -> Array:
        columns = self._source == feature
        return np.flatnonzero((self._paths.rows[:, columns] != self._paths.baselines[:, columns]).any(axis=1))

    def iter_batches(self, path_indices: Array, feature: int | None) -> Iterator[Batch]:
        paths = self._paths.select_block(path_indices)
        if feature is not None:
            is_held = self._source == feature
            paths = replace(paths, rows=np.where(is_held, paths.baselines, paths.rows))
            if paths.rows_missing is not None and paths.baselines_missing is not None:
                paths = replace(paths, rows_missing=np.where(is_held, paths.baselines_missing, paths.rows_missing))
        function = self._batch.function
        predict = partial(function, paths.rows, paths.row_ids)
        yield Batch(function, paths, predict, self._baseline_outputs[path_indices], is_translated=False)
