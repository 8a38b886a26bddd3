"""Assembles chunks of attributions (rows, outputs, features) into a result (rows, features[, outputs])."""

from collections.abc import Iterable
from math import prod

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Matrix, ResultChunk


def stack_dense(chunks: Iterable[ResultChunk], shape: tuple[int, ...]) -> Array:
    result = np.empty(shape)
    for row_ids, values, _ in chunks:
        result[row_ids] = values.transpose(0, 2, 1).reshape(-1, *shape[1:])
    return result


def stack_sparse(chunks: Iterable[ResultChunk], shape: tuple[int, ...]) -> Matrix:
    """Return the chunks as a CSR array, or as COO if `shape` has an output axis, since CSR is 2-D."""
    column_count = prod(shape[1:])
    n_outputs = prod(shape[2:])
    data = np.empty(0)
    indices = np.empty(0, np.int32)
    nonzero_counts = [np.zeros(1, int)]
    row_id_chunks = []
    for row_ids, values, features in chunks:
        row_id_chunks.append(row_ids)
        flat = values.transpose(0, 2, 1).reshape(len(values), -1)
        columns = np.arange(column_count) if features is None else features[:, None] * n_outputs + np.arange(n_outputs)
        is_nonzero = flat != 0
        start = len(data)
        nonzero_counts.append(np.count_nonzero(is_nonzero, axis=1))
        # Resizing in place avoids a second copy of the result in memory.
        data.resize(start + nonzero_counts[-1].sum(), refcheck=False)
        indices.resize(len(data), refcheck=False)
        data[start:] = flat[is_nonzero]
        indices[start:] = np.broadcast_to(columns.ravel(), flat.shape)[is_nonzero]
    indptr = np.concatenate(nonzero_counts).cumsum(dtype=np.int32 if len(data) < 2**31 else np.int64)
    result = sparse.csr_array((data, indices, indptr), shape=(shape[0], column_count))
    row_ids = np.concatenate(row_id_chunks)
    if (np.diff(row_ids) < 0).any():
        result = result[np.argsort(row_ids)]
    return result if len(shape) == 2 else result.tocoo().reshape(shape)
