"""The accuracy that a row needs, and the paths on which a single missed pair of jumps would exceed it."""

import numpy as np

from unifiedig._ir import TINY, Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock

#: A row is accepted once its estimated L1 error is below this fraction of the L1 norm of its values.
RTOL = 0.03
#: Where the values of the paths cancel, the norm is at least this fraction of their mean norm.
_MIN_NORM_FRACTION = 0.1
#: The *impact* of a path is the relative error of its row if it misses one pair of jumps. Above this impact, a path
#: is *sensitive*.
_SENSITIVE_IMPACT = 0.06
#: A row is *sparse* if less than this fraction of its moves change the output. Between rare jumps there are too few
#: discrepancies to indicate the misses, so its paths are sensitive from a smaller impact on.
SPARSE_FRACTION = 0.25
_SPARSE_SENSITIVE_IMPACT = 0.02
#: The lower bound of the reported error is this fraction of such a miss, up to this fraction of the tolerance.
_MISSED_JUMP_FRACTION = 1 / 3
_MAX_FLOOR = 0.7


def compute_tolerance(block: PathBlock, values: Array) -> Array:
    """Return the accepted L1 error of each row, (rows,), given the `values` (paths, features, outputs)."""
    by_row = values.reshape(*block.weights.shape, -1) * block.weights[..., None]
    norm = np.maximum(np.abs(by_row.sum(axis=1)).sum(axis=1), _MIN_NORM_FRACTION * np.abs(by_row).sum(axis=(1, 2)))
    # The errors of the blocks of one background add in squares.
    return RTOL * norm / np.sqrt(block.background_fraction) + TINY


def compute_impacts(block: PathBlock, largest_jump: Array, tolerance: Array) -> Array:
    """Return the impacts (rows, baselines) of regions as high as `largest_jump`. Both arguments have shape (rows,)."""
    # In a row without any change, a missed jump would be all of the values.
    relative_jump = np.where(tolerance > TINY, RTOL * largest_jump / tolerance, 1)
    return 2 * relative_jump[:, None] * block.weights


def find_sensitive_paths(impacts: Array, is_sparse: Array) -> Array:
    """Return the mask (rows, baselines), given the mask `is_sparse`, (rows,)."""
    return impacts > np.where(is_sparse, _SPARSE_SENSITIVE_IMPACT, _SENSITIVE_IMPACT)[:, None]


def compute_min_error(block: PathBlock, largest_jump: Array, tolerance: Array) -> Array:
    """Return the lower bound of each row's reported error: no finite search excludes a narrow region."""
    missed_jump_error = 2 * largest_jump * block.weights.max(axis=1)
    return np.minimum(_MISSED_JUMP_FRACTION * missed_jump_error, _MAX_FLOOR * tolerance)
