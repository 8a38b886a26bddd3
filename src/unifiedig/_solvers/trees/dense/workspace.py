"""The buffers of the dense kernel."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.simd import BLOCK_LANES, LANES, allocate_aligned
from unifiedig._solvers.trees.dense.crossings import Crossings, allocate_crossings
from unifiedig._solvers.trees.dense.packing import TreeGroup

VECTORS_PER_BLOCK = BLOCK_LANES // LANES
#: A tied visit queues at most this many updates for its start, and as many for its end.
QUEUED_TIE_FEATURES = 2


class Workspace(NamedTuple):
    """A *vector* is `LANES` consecutive elements of `starts` and `ends`, and a *visit* is one element."""

    # For the current fixed endpoint.
    steps: Array  # records of `STEP_DTYPE`
    interval_offsets: Array  # (nodes, 2) the offsets of the node's start and end
    fixed_leaves: Array  # (trees,) the leaf that holds the fixed endpoint, as an index in its segment
    leaf_values: Array  # (leaf outputs, leaves) minus the value of that leaf
    # For the current block.
    crossings: Crossings
    # For the current segment.
    starts: Array  # (leaves * BLOCK_LANES,) packed
    ends: Array
    empty_lanes: Array  # (vectors,) a bit for each lane whose start is after its end
    vectors: Array  # the vectors with another lane
    tied_vectors: Array  # those with a visit that is not simple, each above a bit for each lane that has none
    tied_visits: Array
    update_offsets: Array  # a queue of updates to the accumulators
    update_amounts: Array


def allocate_workspace(group: TreeGroup) -> Workspace:
    # Vector operations read and write past the end of a list.
    vector_capacity = group.max_segment_leaves * VECTORS_PER_BLOCK + BLOCK_LANES
    visit_capacity = vector_capacity * LANES
    update_capacity = 2 * QUEUED_TIE_FEATURES * visit_capacity
    starts, ends, vectors, tied_vectors, tied_visits = allocate_aligned((5, visit_capacity), np.int32)
    return Workspace(
        group.steps.view(np.uint8).copy().view(group.steps.dtype),  # NumPy copies records one field at a time.
        group.interval_offsets.copy(),
        np.empty(len(group.roots), np.uint32),
        np.empty_like(group.leaf_values),
        allocate_crossings(group.tests),
        starts,
        ends,
        np.empty(vector_capacity, np.int8),
        vectors,
        tied_vectors,
        tied_visits,
        np.empty(update_capacity, np.int32),
        np.empty(update_capacity),
    )
