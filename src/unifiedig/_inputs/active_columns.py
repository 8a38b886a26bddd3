"""Restricts a sparse batch to its nonzero columns, so that its cost is proportional to its stored entries."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Batch, Function, Matrix, Paths, iter_chunks
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import Concat, chain, concat, get_stages
from unifiedig._ir.memory import BATCH_ELEMENTS

#: Tables with at most this many columns are not restricted, since that saves no time.
_MAX_NARROW_COLUMNS = 256
#: Approximate element count of a block of rows after its all-zero columns are dropped.
_BLOCK_ELEMENTS = BATCH_ELEMENTS // 4
_MIN_BLOCK_ROWS = 32


def select_active_columns(batch: Batch, sparse_result: bool) -> Iterator[Batch]:
    """Yield `batch` in blocks of rows. If `sparse_result`, `feature_indices` lists each block's features."""
    if not (sparse_result or sparse.issparse(batch.paths.rows)):
        yield batch
        return

    paths = batch.paths
    predict = cache(batch.predict)
    n_rows, column_count = paths.rows.shape
    block_size = n_rows
    background_columns = None
    if column_count > _MAX_NARROW_COLUMNS and sparse.issparse(paths.rows):
        block_size = max(_MIN_BLOCK_ROWS, int((_BLOCK_ELEMENTS * n_rows / max(paths.rows.nnz, n_rows)) ** 0.5))
        paths = replace(paths, baselines=sparse.csr_array(paths.baselines))
        background_columns = np.empty(0, int) if paths.paired else np.unique(paths.baselines.indices)
    for rows in iter_chunks(n_rows, block_size):
        function = batch.function
        block = paths.select_block(rows) if block_size < n_rows else paths
        features = None
        if background_columns is not None:
            baseline_columns = block.baselines.indices if paths.paired else background_columns
            function, columns = _restrict_function(function, np.union1d(baseline_columns, block.rows.indices))
            block = _restrict_paths(block, columns)
        if sparse_result and block.source is not None:
            features, source = np.unique(block.source, return_inverse=True)
            is_identity = np.array_equal(features, block.source)
            block = replace(block, source=None if is_identity else source, n_features=len(features))
        outputs = batch.baseline_outputs[rows] if len(batch.baseline_outputs) > 1 else batch.baseline_outputs
        yield replace(
            batch,
            function=function,
            paths=block,
            predict=partial(_predict_rows, predict, rows),
            baseline_outputs=outputs,
            feature_indices=features,
        )


def _predict_rows(predict: Callable[[], Array], rows: slice) -> Array:
    return predict()[rows]


def _restrict_function(function: Function, columns: Array) -> tuple[Function, Array]:
    """Return `function` restricted to inputs that are zero outside `columns`, and the input indices it keeps."""
    first, *rest = get_stages(function)
    if isinstance(first, Affine):
        columns = columns if len(columns) else np.zeros(1, int)
        return chain(Affine(first.weights[columns], first.bias), *rest), columns
    if not isinstance(first, Concat):
        return function, np.arange(function.n_inputs)
    parts = []
    kept_columns = []
    for part, span in zip(first.parts, first.input_slices, strict=True):
        restricted_part, part_columns = _restrict_function(
            part, columns[(span.start <= columns) & (columns < span.stop)] - span.start
        )
        parts.append(restricted_part)
        kept_columns.append(part_columns + span.start)
    return chain(concat(parts), *rest), np.concatenate(kept_columns)


def _restrict_paths(paths: Paths, columns: Array) -> Paths:
    """Return sparse `paths` on the sorted `columns`, which must include every column with a stored entry."""

    def select_columns(points: Matrix) -> Matrix:
        indices = columns.searchsorted(points.indices)
        return sparse.csr_array((points.data, indices, points.indptr), shape=(points.shape[0], len(columns)))

    source = columns if paths.source is None else paths.source[columns]
    n_features = paths.rows.shape[1] if paths.source is None else paths.n_features
    return replace(
        paths,
        rows=select_columns(paths.rows),
        baselines=select_columns(paths.baselines),
        source=source,
        n_features=n_features,
        rows_missing=None if paths.rows_missing is None else paths.rows_missing[:, columns],
        baselines_missing=None if paths.baselines_missing is None else paths.baselines_missing[:, columns],
    )
