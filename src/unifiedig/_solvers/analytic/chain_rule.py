"""Shared by the closed-form solvers: the conversion of each path's mean derivatives to attributions."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Matrix, Paths, to_dense
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.memory import BATCH_ELEMENTS, compute_batch_size

#: The minimum number of paths in a block, and the target number of multiplications in one.
_MIN_BLOCK_PATHS = 16
BLOCK_MULTIPLICATIONS = 1 << 27


class ActiveColumns(NamedTuple):
    """The columns in which some path may have a nonzero displacement, as dense arrays."""

    columns: Array | slice
    rows: Array  # (n, columns)
    baselines: Array


def select_active_columns(paths: Paths) -> ActiveColumns:
    columns: Array | slice = slice(None)
    if sparse.issparse(paths.rows) or sparse.issparse(paths.baselines):
        columns = np.union1d(paths.rows.nonzero()[1], paths.baselines.nonzero()[1])
    return ActiveColumns(
        columns, *(to_contiguous(endpoints[:, columns]) for endpoints in (paths.rows, paths.baselines))
    )


def to_contiguous(matrix: Matrix) -> Array:
    """Convert to a writable C-contiguous float64 array, the only layout that the kernels are compiled for."""
    return np.require(to_dense(matrix), float, ["C", "W"])


def compute_attributions(slopes: Array, first: Affine, paths: Paths) -> Array:
    """Return attributions (rows, outputs, columns) by the chain rule.

    Parameters
    ----------
    slopes : (rows, baselines, outputs, first.n_outputs)
        Each path's mean derivatives with respect to the outputs of `first`. It may be overwritten.
    first
        The affine map that the function starts with.
    paths
        The paths, in the input space of `first`.
    """
    columns, rows, baselines = select_active_columns(paths)
    if isinstance(first, Identity):
        gradients = slopes[..., columns]
    else:
        transposed_weights = first.weights[columns].T
        gradients = (slopes.reshape(-1, first.n_outputs) @ transposed_weights).reshape(*slopes.shape[:3], rows.shape[1])
    gradients *= (rows[:, None] - paths.group_by_row(baselines))[:, :, None]
    reduced = paths.reduce(gradients.reshape(paths.path_count, *gradients.shape[2:]))
    values = np.zeros((*reduced.shape[:2], first.n_inputs))
    values[..., columns] = reduced
    return values


def compute_block_size(element_count: int) -> int:
    """Return the number of paths in one block if each needs `element_count` elements of memory."""
    return max(_MIN_BLOCK_PATHS, compute_batch_size(element_count, BATCH_ELEMENTS // 2))
