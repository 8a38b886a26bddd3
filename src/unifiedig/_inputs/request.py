"""Requests to explain the rows of a table."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.active_columns import select_active_columns
from unifiedig._inputs.columns import (
    get_dtypes,
    take_rows,
)
from unifiedig._inputs.mixing import TableMixer, create_table_mixer
from unifiedig._inputs.offsets import OffsetModel
from unifiedig._inputs.pairing import Pairs
from unifiedig._inputs.stacking import stack_dense, stack_sparse
from unifiedig._ir import (
    EPS32,
    Array,
    AssembledResult,
    Batch,
    ColumnError,
    Outputs,
    Paths,
    Points,
    ResultChunk,
    Table,
    iter_chunks,
)
from unifiedig._ir.arrays import has_single_precision
from unifiedig._ir.deletion import DeletionGroup, DeletionPoints
from unifiedig._ir.functions.differences import adapt_step_sizes
from unifiedig._ir.memory import BATCH_ELEMENTS, compute_batch_size

if TYPE_CHECKING:
    from unifiedig._inputs.bound_model import BoundTableModel

#: Rows are encoded and predicted this many at a time, and fewer when they are wide.
_MAX_BATCH_ROWS = 8192
_MIN_BATCH_ROWS = 64
#: Each batch pays a fixed cost for calling the library, so batches are larger than the default.
_TABLE_ELEMENTS = 2 * BATCH_ELEMENTS
#: Under an offset each row has its own outputs at the baselines, and several arrays of that size are alive at once.
_OFFSET_ELEMENTS = BATCH_ELEMENTS // 4


class TableRequest:
    """The rows of one call, aligned with the model's columns and split into batches."""

    def __init__(
        self,
        bound_model: "BoundTableModel",
        user_table: Table,
        labels: pd.Index | None,
        offset_model: OffsetModel | None,
        X: Any = None,
    ) -> None:
        """Align and preprocess `user_table`, which was converted from the user's object `X`."""
        self._row_labels = labels
        self._offset_model = offset_model
        self.bound_model = bound_model
        self.index = user_table.index if isinstance(user_table, pd.DataFrame) else None
        table, order = bound_model.align_columns(user_table, "X", X)
        input_names = (
            bound_model.names
            if bound_model.model.takes_documents
            else bound_model.match_columns(user_table, "X").names or bound_model.names
        )
        names = input_names if order is None or input_names is None else tuple(input_names[j] for j in order)
        with add_column_context("X", names):
            self.table = bound_model.preprocess(table)
        bound_model.public_call_check.verify(X, table, order, "X")
        self.model_names = bound_model.get_feature_names(names)
        self.names = bound_model.get_feature_names(input_names)
        self.result_data = self.table if bound_model.model.preprocess else user_table
        # Mapping encoded columns directly to their indices in X gives the result in X's column order.
        source = bound_model.model.encoding.source
        self.column_order = None if bound_model.model.preprocess else order
        self.source = source if self.column_order is None else self.column_order[source]
        self.n_rows = user_table.shape[0]
        self.is_sparse = sparse.issparse(self.result_data)
        self.n_values = self._estimate_entry_count() if self.is_sparse else self.n_rows * bound_model.n_features
        self.outputs = adjust_precision(bound_model.outputs or bound_model.model.outputs, self.table)
        #: The encoding of `table`, if it was a single batch. Copies of this request share the list.
        self._cached_points: list[Points] = []

    def replace_background(self, bound_model: "BoundTableModel", offset_model: OffsetModel | None) -> Self:
        """Return the request of the same rows against `bound_model`, which must have the same encoding."""
        request = copy(self)
        request.bound_model = bound_model
        request._offset_model = offset_model
        return request

    def _estimate_entry_count(self) -> int:
        """Estimate the entry count of a sparse result from the nonzeros of the rows and of the baselines."""
        if self.bound_model.pairing:
            return self.result_data.nnz + self.bound_model.points.values.size
        baseline_feature_count = len(np.unique(self.source[self.bound_model.points.values.nonzero()[1]]))
        return min(self.result_data.nnz + self.n_rows * baseline_feature_count, self.n_rows * len(self.source))

    def _select_batch_size(self) -> int:
        points = self.bound_model.points
        is_sparse = sparse.issparse(self.table)
        stays_sparse = (is_sparse or sparse.issparse(points.values)) and not self.bound_model.function.has_steps
        elements_per_row = max(
            1 if is_sparse else self.table.shape[1],
            points.peak_elements_per_row,
            1 if stays_sparse and points.missing is None else len(self.source),
        )
        size = min(_MAX_BATCH_ROWS, max(_MIN_BATCH_ROWS, compute_batch_size(elements_per_row, _TABLE_ELEMENTS)))
        if self._offset_model is None or self.bound_model.pairing:
            return size
        offset_size = compute_batch_size(self.bound_model.baseline_outputs.size, _OFFSET_ELEMENTS)
        return min(size, max(_MIN_BATCH_ROWS, offset_size))

    def iter_batches(self) -> Iterator[Batch]:
        for row_ids, pairs in self._iter_batch_rows(self._select_batch_size()):
            table = self.table if len(row_ids) == self.n_rows else take_rows(self.table, to_slice(row_ids))
            yield from self.iter_table_batches(table, row_ids, pairs)

    def iter_table_batches(self, table: Table, row_ids: Array, pairs: Pairs | None) -> Iterator[Batch]:
        """Yield the batches of `table`, which stands for the rows `row_ids` of `self.table`."""
        bound_model = self.bound_model
        is_identity = np.array_equal(self.source, np.arange(bound_model.n_features))
        with add_column_context("X", self.model_names):
            points = bound_model.mark_missing_codes(self._encode_table(table), table)
        paths = Paths(
            points.values,
            bound_model.points.values,
            bound_model.weights,
            row_ids,
            None if is_identity else self.source,
            bound_model.n_features,
            points.missing,
            bound_model.points.missing,
            bound_model.binary_feature_finder.find_binary_entries(table),
            bound_model.binary_feature_finder.background_mask,
        )
        paths, baseline_outputs = bound_model.select_paired_baselines(pairs, paths)
        full_batch = Batch(bound_model.function, paths, partial(self._predict, table, points), baseline_outputs)
        if offset_model := self._offset_model:
            baseline_outputs = offset_model.compute_baseline_outputs(
                row_ids, None if pairs is None else pairs.baselines
            )
            full_batch = Batch(
                offset_model.function, paths, partial(offset_model.predict, table, row_ids), baseline_outputs
            )
        if bound_model.opaque_steps_binding:
            paired_indices = None if pairs is None else pairs.baselines
            yield bound_model.opaque_steps_binding.wrap_batch(
                full_batch, table, paired_indices, self.column_order, self.model_names
            )
            return
        for batch in select_active_columns(full_batch, self.is_sparse):
            function = adapt_step_sizes(batch.function, batch.paths)
            yield batch if function is batch.function else replace(batch, function=function)

    def _encode_table(self, table: Table) -> Points:
        encoding = self.bound_model.model.encoding
        if table is not self.table:
            return encoding.apply(table)
        if not self._cached_points:
            self._cached_points.append(encoding.apply(table))
        return self._cached_points[0]

    def list_paired_baselines(self) -> dict[int, Array] | None:
        """Return the background indices of each row's baselines; None if the rows share the background."""
        if self.bound_model.pairing is None:
            return None
        indices: dict[int, Array] = {}
        for pairs in self.bound_model.pairing.iter_batches(self._row_labels, self.n_rows, _MAX_BATCH_ROWS):
            indices.update(zip(pairs.row_ids.tolist(), pairs.baselines.reshape(len(pairs.row_ids), -1), strict=True))
        return indices

    def _iter_batch_rows(self, size: int) -> Iterator[tuple[Array, Pairs | None]]:
        if self.bound_model.pairing is None:
            return ((np.arange(rows.start, rows.stop), None) for rows in iter_chunks(self.n_rows, size))
        return (
            (pairs.row_ids, pairs)
            for pairs in self.bound_model.pairing.iter_batches(self._row_labels, self.n_rows, size)
        )

    def _predict(self, table: Table, points: Points) -> Array:
        with add_column_context("X", self.model_names):
            return self.bound_model.model.verifier.predict_encoded(table, points)

    def iter_deletion_groups(self) -> Iterator[DeletionGroup]:
        bound_model = self.bound_model
        size = self._select_batch_size()
        for row_ids, pairs in self._iter_batch_rows(size):
            baselines = bound_model.baseline_table
            weights = bound_model.weights
            if pairs is not None:
                baselines = take_rows(baselines, pairs.baselines)
                weights = pairs.weights.reshape(len(row_ids), -1)
            mix_table = create_table_mixer(
                take_rows(self.table, row_ids),
                baselines,
                self.column_order,
                keeps_zeros=bound_model.function.has_steps,
            )
            evaluate = partial(self._evaluate_deletions, mix_table, row_ids)
            yield DeletionGroup(row_ids, weights, evaluate, size, bound_model.n_features)

    def _evaluate_deletions(self, mix_table: TableMixer, row_ids: Array, points: DeletionPoints) -> Array:
        with add_column_context("X", self.model_names):
            return self._predict_table(mix_table(points), row_ids[points.rows])

    def _predict_table(self, table: Table, row_ids: Array) -> Array:
        """Return the library's raw outputs for `table`, each row with the offset of its entry in `row_ids`."""
        if self._offset_model is None:
            return self.bound_model.model.verifier.predict(table)
        return self._offset_model.predict(table, row_ids)

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        shape = (self.n_rows, self.bound_model.n_features, *output_shape)
        values = (stack_sparse if self.is_sparse else stack_dense)(chunks, shape)
        return AssembledResult(values, self.result_data, None if self.names is None else list(self.names), self.index)


@contextmanager
def add_column_context(argument: str, names: tuple[str, ...] | None) -> Iterator[None]:
    """Convert a `ColumnError` to a `ValueError` that names `argument` and the column."""
    try:
        yield
    except ColumnError as error:
        column = error.column_index if names is None else repr(names[error.column_index])
        raise ValueError(f"Column {column} of {argument} {error.problem}") from None


def to_slice(indices: Array) -> slice | Array:
    """Return consecutive `indices` as a slice, which avoids a copy; otherwise return them unchanged."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def adjust_precision(outputs: Outputs, table: Table) -> Outputs:
    """Raise `outputs.eps` to that of float32 if `table` has such columns: preprocessing keeps their precision."""
    if outputs.eps < EPS32 and has_single_precision(get_dtypes(table)):
        return replace(outputs, eps=EPS32)
    return outputs
