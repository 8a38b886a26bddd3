"""Add the attributions of the visits to a segment's leaves to the accumulators.

If `a` features cross at the start of a visit and `b` at its end, each of the `a` gets value / a and each of the `b`
gets -value / b. If start and end coincide, they get their Shapley weights in the game "all of a and none of b". A visit
is *simple* if it has a duration and, at either end, no feature or one whose position is in `TreeGroup.offset_tables`.
Simple visits are processed one vector at a time, and the others one by one.

Updates go through a queue: a processor cannot overlap updates whose addresses take long to compute.
"""

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline
from unifiedig._numba.simd import (
    BLOCK_LANES,
    LANES,
    Vector,
    count_bits,
    count_lanes,
    count_trailing_zeros,
    load,
    load_block,
    pack_mask,
    permute_lanes,
    store,
    store_compressed,
    store_lane_indices,
    to_float32_bits,
)
from unifiedig._solvers.trees.dense.packed_time import FEATURE_SHIFT, LOW_BITS, OVERFLOW_BITS, TIME_SHIFT
from unifiedig._solvers.trees.dense.packing import OFFSET_BITS, TreeGroup
from unifiedig._solvers.trees.dense.workspace import QUEUED_TIE_FEATURES, VECTORS_PER_BLOCK, Workspace

_ALL_LANES = (1 << LANES) - 1
_OFFSET_MASK = (1 << OFFSET_BITS) - 1
#: Each lane's index, in both halves of an int32.
_LANE_OFFSETS = (np.arange(BLOCK_LANES) * (1 + (1 << OFFSET_BITS))).astype(np.int32)
#: The low bits of a packed time whose positions are not in `TreeGroup.offset_tables`.
_UNTABULATED_BITS = LOW_BITS ^ (1 << LANES - 1) - 1 << FEATURE_SHIFT
#: A single feature bit has no mantissa as a float32, and its biased exponent is its position plus one, modulo `LANES`.
_MANTISSA_BITS = 23
_SIGN_AND_EXPONENT_BITS = 9


@inline
def list_visited_vectors(workspace: Workspace, first_tree: int, last_tree: int, leaf_count: int) -> int:
    """Fill `workspace.empty_lanes` and `workspace.vectors`, and return the length of the latter."""
    empty_lanes = workspace.empty_lanes
    for leaf in range(leaf_count):
        for part in range(VECTORS_PER_BLOCK):
            vector = np.uint64(leaf * VECTORS_PER_BLOCK + part)
            empty_lanes[vector] = pack_mask(
                load(workspace.starts, vector * LANES) > load(workspace.ends, vector * LANES)
            )
    for tree in range(first_tree, last_tree):
        for part in range(VECTORS_PER_BLOCK):
            empty_lanes[workspace.fixed_leaves[tree] * VECTORS_PER_BLOCK + part] = _ALL_LANES
    for offset in range(0, BLOCK_LANES, LANES):
        store(empty_lanes, leaf_count * VECTORS_PER_BLOCK + offset, _ALL_LANES)

    vector_count = 0
    for first in range(0, leaf_count * VECTORS_PER_BLOCK, BLOCK_LANES):
        bits = pack_mask(load_block(empty_lanes, first) != _ALL_LANES)
        for shift in range(0, BLOCK_LANES, LANES):
            vector_count = store_lane_indices(
                workspace.vectors, vector_count, bits >> shift & _ALL_LANES, first + shift
            )
    return vector_count


@inline
def _classify_visits(start: Vector, end: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the mask of the simple visits, and the indices in their offset table of their starts and of their ends."""
    entering = start & LOW_BITS
    leaving = end & LOW_BITS ^ LOW_BITS
    entering_float = to_float32_bits(entering)
    leaving_float = to_float32_bits(leaving)
    mantissas = (entering_float | leaving_float) << _SIGN_AND_EXPONENT_BITS
    is_simple = (mantissas | (entering | leaving) & _UNTABULATED_BITS == 0) & (start | LOW_BITS < end)
    return is_simple, entering_float >> _MANTISSA_BITS, leaving_float >> _MANTISSA_BITS


@inline
def add_simple_visits(
    group: TreeGroup, workspace: Workspace, first_leaf: int, vector_count: int, output: int, accumulators: Array
) -> np.int64:
    """Accumulate the simple visits. Fill `workspace.tied_vectors`, and return its length."""
    leaf_values = workspace.leaf_values[output, np.uint64(first_leaf) :]
    offset_tables = group.offset_tables[np.uint64(first_leaf) :]
    update_count = 0
    tied_count = np.uint64(0)
    for index in range(vector_count):
        vector = np.uint32(workspace.vectors[index])
        leaf = np.uint32(vector // VECTORS_PER_BLOCK)
        start = load(workspace.starts, vector * LANES)
        is_simple, entering, leaving = _classify_visits(start, load(workspace.ends, vector * LANES))
        table = load(offset_tables, leaf * LANES)
        offsets = permute_lanes(table, entering) | permute_lanes(table, leaving) << OFFSET_BITS
        lanes = load(_LANE_OFFSETS, vector % VECTORS_PER_BLOCK * LANES)
        store_compressed(workspace.update_offsets, update_count, offsets + lanes, is_simple)
        store(workspace.update_amounts, update_count, leaf_values[leaf])
        update_count += count_lanes(is_simple)
        untied_lanes = np.uint8(pack_mask(is_simple) | workspace.empty_lanes[vector])
        workspace.tied_vectors[tied_count] = vector << LANES | untied_lanes
        tied_count += np.uint64(untied_lanes != _ALL_LANES)

    for index in range(update_count):
        offsets = np.uint32(workspace.update_offsets[index])
        amount = workspace.update_amounts[index]
        accumulators[np.uint32(offsets & _OFFSET_MASK)] += amount
        accumulators[np.uint32(offsets >> OFFSET_BITS)] -= amount
    return np.int64(tied_count)


@inline
def _list_tied_visits(workspace: Workspace, vector_count: int) -> int:
    """Fill `workspace.tied_visits` from `workspace.tied_vectors`, and return its length."""
    visit_count = 0
    for index in range(vector_count):
        entry = workspace.tied_vectors[index]
        offset = (entry >> LANES) * LANES
        start = load(workspace.starts, offset)
        end = load(workspace.ends, offset)
        # All splits of a feature at one time index are crossed together, so it cannot both start and end a visit then.
        is_visited = start & (end & LOW_BITS ^ -1) <= end & ~LOW_BITS
        visit_count = store_lane_indices(workspace.tied_visits, visit_count, pack_mask(is_visited) & ~entry, offset)
    return visit_count


@inline
def _find_tied_positions(
    group: TreeGroup, workspace: Workspace, leaf: int, lane: int, start: int, end: int
) -> tuple[int, int]:
    """Return the bitmasks of the positions that cross at `start` and at `end`, from the ancestors of `leaf`."""
    entering = leaving = 0
    node = np.uint32(len(group.splits) + leaf)
    while group.parents[node] >= 0:
        parent = np.uint32(group.parents[node])
        step = workspace.steps[parent]
        time = workspace.crossings.times[step.time + lane]
        bit = 1 << group.splits[parent].position
        if workspace.interval_offsets[node, 0] == step.start:
            leaving |= bit * (time == end & ~LOW_BITS)
        else:
            entering |= bit * (time == start & ~LOW_BITS)
        node = parent
    return entering, leaving


@inline
def _add_to_positions(
    workspace: Workspace, accumulators: Array, offsets: Array, lane: int, bits: int, amount: float, update_count: int
) -> int:
    """Add `amount` for each position in the bitmask `bits`, and return the new length of the queue.

    The first positions are queued without a branch, which would often be mispredicted.
    """
    last_position = 1 << len(offsets) - 1
    for _ in range(QUEUED_TIE_FEATURES):
        position = np.uint64(count_trailing_zeros(bits | last_position))
        workspace.update_offsets[np.uint64(update_count)] = offsets[position] + lane
        workspace.update_amounts[np.uint64(update_count)] = amount
        update_count += bits != 0
        bits &= bits - 1
    while bits:
        accumulators[offsets[count_trailing_zeros(bits)] + lane] += amount
        bits &= bits - 1
    return update_count


@inline
def add_tied_visits(
    group: TreeGroup, workspace: Workspace, first_leaf: int, vector_count: int, output: int, accumulators: Array
) -> None:
    """Accumulate the visits in the first `vector_count` of `workspace.tied_vectors` that are not simple."""
    leaf_values = workspace.leaf_values[output]
    update_count = np.int64(0)
    for index in range(_list_tied_visits(workspace, vector_count)):
        visit = np.uint32(workspace.tied_visits[index])
        leaf = np.uint32(first_leaf + visit // BLOCK_LANES)
        lane = np.uint32(visit % BLOCK_LANES)
        start = workspace.starts[visit]
        end = workspace.ends[visit]
        is_instant = (start ^ end) >> TIME_SHIFT == 0
        entering = (start & LOW_BITS) >> FEATURE_SHIFT
        leaving = (~end & LOW_BITS) >> FEATURE_SHIFT
        if (start | ~end) & OVERFLOW_BITS:
            entering, leaving = _find_tied_positions(group, workspace, leaf, lane, start, end)
            if is_instant and entering & leaving:
                continue
        entering_count = np.uint32(count_bits(entering))
        leaving_count = np.uint32(count_bits(leaving))
        gain = leaf_values[leaf] * group.shapley_weights[entering_count, np.uint32(leaving_count * is_instant)]
        loss = leaf_values[leaf] * group.shapley_weights[leaving_count, np.uint32(entering_count * is_instant)]
        offsets = group.leaf_offsets[leaf]
        update_count = _add_to_positions(workspace, accumulators, offsets, lane, entering, gain, update_count)
        update_count = _add_to_positions(workspace, accumulators, offsets, lane, leaving, -loss, update_count)
    for index in range(update_count):
        accumulators[np.uint32(workspace.update_offsets[index])] += workspace.update_amounts[index]
