"""Sum the accumulators of blocks of paths, by row or by path."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline
from unifiedig._numba.simd import BLOCK_LANES, LANES, allocate_aligned, load, store
from unifiedig._solvers.trees.dense.crossings import EndpointPairs


class Totals(NamedTuple):
    """A stride is 0 to sum over those endpoints, and otherwise 1."""

    accumulators: Array  # (outputs, accumulators * BLOCK_LANES) for the current block; zero between blocks
    values: Array  # (outputs, accumulators, fixed endpoints or 1, padded varying endpoints or LANES)
    fixed_stride: int
    varying_stride: int


def allocate_totals(output_count: int, accumulator_count: int, pairs: EndpointPairs, per_path: bool) -> Totals:
    keeps_fixed = per_path or pairs.is_row_fixed
    keeps_varying = per_path or not pairs.is_row_fixed
    endpoint_shape = pairs.fixed.size if keeps_fixed else 1, len(pairs.varying.weights) if keeps_varying else LANES
    accumulators = allocate_aligned((output_count, accumulator_count * BLOCK_LANES), float)
    accumulators[:] = 0
    values = np.zeros((output_count, accumulator_count, *endpoint_shape))
    return Totals(accumulators, values, int(keeps_fixed), int(keeps_varying))


@inline
def flush_accumulators(totals: Totals, pairs: EndpointPairs, index: int, block: int) -> None:
    """Move the weighted accumulators of a block of the fixed endpoint `index` to `totals.values`."""
    fixed_weight = pairs.fixed.weights[index]
    for output in range(totals.values.shape[0]):
        accumulators = totals.accumulators[output]
        for accumulator in range(totals.values.shape[1]):
            destination = totals.values[output, accumulator, np.uint64(index * totals.fixed_stride)]
            for lane in range(0, BLOCK_LANES, LANES):
                endpoint = block * BLOCK_LANES + lane
                weights = load(pairs.varying.weights, endpoint) * fixed_weight
                amounts = load(accumulators, accumulator * BLOCK_LANES + lane) * weights
                offset = endpoint * totals.varying_stride
                store(destination, offset, load(destination, offset) + amounts)
                store(accumulators, accumulator * BLOCK_LANES + lane, 0.0)


def reduce_totals(totals: Totals, pairs: EndpointPairs) -> Array:
    """Return `totals.values` with shape (outputs, accumulators, rows or paths)."""
    values = totals.values[..., : pairs.varying.size] if totals.varying_stride else totals.values.sum(-1, keepdims=True)
    by_row = values if pairs.is_row_fixed else values.swapaxes(-1, -2)
    return by_row.reshape(*values.shape[:2], -1)
