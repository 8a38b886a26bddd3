"""Evaluations that reveal the narrow regions which the discrepancy of an interval cannot."""

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, draw_uniform
from unifiedig._solvers.opaque.coordinate_paths.intervals import Crossings, Intervals, compute_orders, select_entries

#: Probes in the box between an interval's endpoints: half inside it and half at its corners.
REGION_PROBE_COUNT = 8
#: A probed corner advances the features whose rank in the order is in the first half of a period, after a phase shift.
_CORNER_PERIODS = np.array([[2], [2], [4], [4]])
_CORNER_PHASES = np.array([[0], [1], [1], [3]])


def measure_excursions(block: PathBlock, intervals: Intervals, crossings: Crossings) -> Array:
    """Return (intervals,): the L1 distance by which the probed outputs leave the range that the moves account for.

    A path that enters and leaves a narrow region within one interval shows no discrepancy, since both orders pass
    around the region.
    """
    # A Latin hypercube meets narrow bands of one feature.
    half_count = REGION_PROBE_COUNT // 2
    strata = draw_uniform(np.arange(half_count)[:, None], np.arange(block.feature_count)).argsort(axis=0)
    outputs = np.empty((len(intervals.path), REGION_PROBE_COUNT, block.output_count))
    for batch in iter_chunks(len(outputs), max(1, block.call_size // REGION_PROBE_COUNT)):
        part = select_entries(intervals, batch)
        start, end = part.start[:, None, None], part.end[:, None, None]
        interior = start + (strata + 0.5) / half_count * (end - start)
        # Corners that neither order visits meet the regions that three or more features bound.
        ranks = compute_orders(part.seed, block.feature_count).argsort(axis=1)
        has_advanced = (ranks[:, None] + _CORNER_PHASES) % _CORNER_PERIODS < _CORNER_PERIODS // 2
        times = np.concatenate([interior, np.where(has_advanced, end, start)], axis=1)
        probed = block.evaluate(part.path.repeat(REGION_PROBE_COUNT), times.reshape(-1, block.feature_count))
        outputs[batch] = probed.reshape(-1, *outputs.shape[1:])
    center = crossings.start_outputs + crossings.values.sum(axis=1) / 2
    radius = np.abs(crossings.values).sum(axis=1) / 2 + np.abs(crossings.discrepancy).sum(axis=1)
    return np.maximum(np.abs(outputs - center[:, None]).max(axis=1) - radius, 0).sum(axis=1)
