"""Chooses between passes and subdivision before the function is called.

Subdivision needs fewer evaluations where it can assume that features vary independently between baselines and where
ties are rare. It can only bound the bias that correlated features share between paths, and it solves every tie in full.
"""

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock
from unifiedig._solvers.opaque.coordinate_paths.discrepancies import measure_correlations
from unifiedig._solvers.opaque.coordinate_paths.outcome import Method
from unifiedig._solvers.opaque.coordinate_paths.ties import find_tie_candidates

#: Passes rely on errors that average out, so no baseline may weigh more than this.
_MAX_AVERAGED_WEIGHT = 0.26
#: From this `n_steps` on, subdivision is the more accurate.
_MIN_SUBDIVIDED_STEPS = 96
#: Ties are common if they are likely on this fraction of a row's paths.
_MIN_TIED_FRACTION = 0.25
#: Features count as independent up to this correlation between baselines.
_MAX_CORRELATION = 0.6


def select_first_methods(block: PathBlock, n_steps: int | None) -> Array:
    """Return the `Method` with which each row starts, (rows,)."""
    is_averaged = (block.weights.max(axis=1) <= _MAX_AVERAGED_WEIGHT) & (block.interpolated_counts > 0)
    if not is_averaged.any() or (n_steps is not None and n_steps >= _MIN_SUBDIVIDED_STEPS):
        return np.full(block.row_count, Method.SUBDIVISION)
    is_tied = (find_tie_candidates(block).sum(axis=2) > 1).any(axis=1).reshape(block.weights.shape)
    needs_passes = (is_tied.mean(axis=1) > _MIN_TIED_FRACTION) | (measure_correlations(block) > _MAX_CORRELATION).any(
        axis=1
    )
    return np.where(is_averaged & needs_passes, Method.PASSES, Method.SUBDIVISION)
