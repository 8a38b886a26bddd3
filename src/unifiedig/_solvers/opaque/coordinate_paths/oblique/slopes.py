"""Integrates the gradient between the jumps of a path, as of distance-weighted nearest neighbors."""

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, enumerate_repeats, sum_groups

#: The step of the finite differences, as a fraction of the path. It far exceeds the rounding of float32.
_DIFFERENCE_STEP = 2e-4
#: Nodes are further than that step from the endpoints and the midpoint.
MAX_NODE_PAIRS = 512


def integrate_slopes(block: PathBlock, pair_counts: Array) -> tuple[Array, Array]:
    """Apply the midpoint rule with twice `pair_counts`, (paths,), nodes.

    Return the values (paths, features, outputs) and their estimated L1 errors (paths,).
    """
    path, rank = enumerate_repeats(2 * pair_counts)
    node_weights = 1 / (2 * pair_counts[path])
    node, feature = np.nonzero(block.is_interpolated[path])
    # The sums over the even and the odd nodes are two coarser rules.
    sums = np.zeros((len(pair_counts), 2, block.feature_count, block.output_count))
    center_times = (rank + 0.5) * node_weights
    center_outputs = block.evaluate(path, center_times)
    for batch in iter_chunks(len(node), block.call_size):
        index = node[batch]
        slopes = _measure_slopes(block, path[index], feature[batch], center_times[index], center_outputs[index])
        group = np.ravel_multi_index((path[index], rank[index] % 2, feature[batch]), sums.shape[:3])
        sums += sum_groups(slopes * node_weights[index, None], group, sums[..., 0].size).reshape(sums.shape)
    return sums.sum(axis=1), np.abs(sums[:, 0] - sums[:, 1]).sum(axis=(1, 2))


def _measure_slopes(block: PathBlock, path: Array, feature: Array, times: Array, outputs: Array) -> Array:
    """Return the smaller of the forward and the backward difference quotient, since one of them may contain a jump."""
    is_moved = np.arange(block.feature_count) == feature[:, None]
    forward, backward = (
        (block.evaluate(path, times[:, None] + step * is_moved) - outputs) / step
        for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP)
    )
    is_forward = np.abs(forward).sum(axis=1) < np.abs(backward).sum(axis=1)
    return np.where(is_forward[:, None], forward, backward)
