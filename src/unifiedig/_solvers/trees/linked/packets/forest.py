"""Send a packet down every tree of a forest, and add each leaf to the events at which a path enters and leaves it.

Each lane carries an `_Interval`. All lanes are processed at every node that any of them may reach, so there is no
gather and no partition.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    WIDE_LANES,
    Vector,
    allocate_aligned,
    count_trailing_zeros,
    load_wide,
    pack_mask,
    store,
    where,
)
from unifiedig._solvers.trees.linked.packets.crossings import (
    PACKET_SIZE,
    Crossings,
    Endpoints,
    fill_conditions,
    rank_crossings,
)
from unifiedig._solvers.trees.linked.packets.events import (
    LANE_BITS,
    NEVER_CROSSED,
    EventSums,
    append_term,
    clear_event_sums,
    load_crossing,
    unpack_lane_mask,
)
from unifiedig._solvers.trees.linked.packets.preorder import LEAF, PreorderForest
from unifiedig._solvers.trees.linked.packets.splits import SplitTable

#: A player's code is its bit in a *player mask*.
FOREST_PLAYER_CODES = LANE_BITS
_PLAYER_MASK = (1 << len(FOREST_PLAYER_CODES)) - 1
#: A node's lane masks: the box between the path's endpoints intersects it; the baseline goes left; the row goes to
#: the other child.
_MASK_COUNT = 3
_MAY_REACH, _STARTS_LEFT, _CROSSES = range(_MASK_COUNT)
#: The fields of an `_Interval`.
_FIELD_COUNT = 4
_START, _PRESENT, _END, _ABSENT = range(_FIELD_COUNT)
_FRAME_SIZE = _FIELD_COUNT * PACKET_SIZE


class ForestWorkspace(NamedTuple):
    node_masks: Array  # (nodes, _MASK_COUNT)
    frames: Array  # (frames + 1, _FIELD_COUNT, lanes) int16: the stack of intervals, and last those of every root


class _Interval(NamedTuple):
    """When the lanes are in a node: from the rank `start`, once all its players `present` have crossed, until any of
    the players `absent` crosses at the rank `end`.
    """

    start: Vector
    present: Vector
    end: Vector
    absent: Vector


def allocate_forest_workspace(forest: PreorderForest) -> ForestWorkspace:
    return ForestWorkspace(
        np.empty((len(forest.nodes), _MASK_COUNT), np.int64),
        allocate_aligned((forest.frame_count + 1, _FIELD_COUNT, PACKET_SIZE), np.int16),
    )


@kernel(_nrt=False)
def sum_forest(
    forest: PreorderForest,
    workspace: ForestWorkspace,
    splits: SplitTable,
    endpoints: Endpoints,
    first_path: int,
    crossings: Crossings,
    sums: EventSums,
) -> None:
    """Fill `crossings` and `sums` for the packet that starts at `first_path`."""
    node_masks, frames = workspace
    lane_count = min(PACKET_SIZE, len(endpoints.indices) - first_path)
    fill_conditions(splits, endpoints, first_path, crossings)
    _find_crossed_tests(forest, crossings, node_masks)
    rank_crossings(splits, endpoints, first_path, crossings)
    clear_event_sums(crossings, sums)

    root_frame = len(frames) - 1
    for lane in range(PACKET_SIZE):
        frames[root_frame, _START, lane] = 0 if lane < lane_count else NEVER_CROSSED
        frames[root_frame, _END, lane] = crossings.lanes[lane].crossing_count + 1
        frames[root_frame, _PRESENT, lane] = frames[root_frame, _ABSENT, lane] = 1
    for tree in range(len(forest.roots)):
        for i in range(0, _FRAME_SIZE, WIDE_LANES):
            store(frames, i, load_wide(frames, root_frame * _FRAME_SIZE + i))
        index = forest.roots[tree]
        tree_end = forest.nodes[index].subtree_end
        while index < tree_end:
            node = forest.nodes[index]
            if not node_masks[index, _MAY_REACH]:
                index = node.subtree_end
                continue
            if node.test == LEAF:
                _add_leaf(forest.value, index, forest.output[tree], frames[node.frame], sums)
            else:
                starts_left = node_masks[index, _STARTS_LEFT]
                _split_lanes(
                    crossings, frames[node.frame], np.int64(node.test), starts_left, node_masks[index, _CROSSES]
                )
            index = np.uint32(index + 1)


@inline
def _find_crossed_tests(forest: PreorderForest, crossings: Crossings, node_masks: Array) -> None:
    """Fill `node_masks` and `crossings.is_crossed`. This takes one bit per path, and leaves fewer crossings to rank."""
    for tree in range(len(forest.roots)):
        node_masks[forest.roots[tree], _MAY_REACH] = -1
    for i in range(len(forest.splits)):
        split = forest.splits[i]
        starts_left = ends_left = np.int64(0)
        for j in range(split.first_condition, split.last_condition):
            starts_left |= crossings.conditions.flat[2 * np.int64(forest.conditions[j])]
            ends_left |= crossings.conditions.flat[2 * np.int64(forest.conditions[j]) + 1]
        starts_left ^= -np.int64(split.is_inverted)
        ends_left ^= -np.int64(split.is_inverted)
        may_reach = node_masks[split.node, _MAY_REACH]
        node_masks[split.node, _STARTS_LEFT] = starts_left
        node_masks[split.node, _CROSSES] = starts_left ^ ends_left
        node_masks[split.node + 1, _MAY_REACH] = may_reach & (starts_left | ends_left)
        node_masks[split.right, _MAY_REACH] = may_reach & ~(starts_left & ends_left)
        crossings.is_crossed[split.test] |= may_reach & (starts_left ^ ends_left)


@inline
def _split_lanes(crossings: Crossings, frame: Array, test: int, starts_left: int, crosses: int) -> None:
    """Replace the intervals in `frame` by the right child's, and write the left child's to the next frame.

    An undefined rank is harmless, since the lane's interval is already empty, and intervals only shrink.
    """
    for lane in range(0, PACKET_SIZE, WIDE_LANES):
        start, present, end, absent = _load_interval(frame, lane)
        rank, player = load_crossing(crossings, test, crosses, lane)
        near_absent = where(rank < end, 0, absent) | where(rank > end, 0, player)
        far_present = where(rank > start, 0, present) | where(rank < start, 0, player)
        near = _Interval(start, present, where(rank < end, rank, end), near_absent)
        far = _Interval(where(rank > start, rank, start), far_present, end, absent)
        near_is_left = unpack_lane_mask(starts_left, lane)
        for field in range(_FIELD_COUNT):
            store(frame, field * PACKET_SIZE + lane, where(near_is_left, far[field], near[field]))
            store(frame, _FRAME_SIZE + field * PACKET_SIZE + lane, where(near_is_left, near[field], far[field]))


@inline
def _load_interval(frame: Array, lane: int) -> _Interval:
    return _Interval(
        load_wide(frame, _START * PACKET_SIZE + lane),
        load_wide(frame, _PRESENT * PACKET_SIZE + lane),
        load_wide(frame, _END * PACKET_SIZE + lane),
        load_wide(frame, _ABSENT * PACKET_SIZE + lane),
    )


@inline
def _add_leaf(values: Array, leaf: int, first_output: int, frame: Array, sums: EventSums) -> None:
    """Add ``values[leaf]`` to `sums` for the lanes whose interval in `frame` is not empty."""
    reached = untied = 0
    for i in range(0, PACKET_SIZE, WIDE_LANES):
        start, present, end, absent = _load_interval(frame, i)
        has_single_players = (present & present - 1) | (absent & absent - 1) == 0
        reached |= pack_mask((start < end) | ((start == end) & (present & absent == 0))) << i
        untied |= pack_mask((start < end) & has_single_players) << i

    for k in range(values.shape[1]):
        value = values[leaf, k]
        amounts = sums.amounts[np.uint64(first_output + k)]
        lanes = untied
        while lanes:
            lane = np.uint64(count_trailing_zeros(lanes))
            lanes &= lanes - 1
            amounts[lane, np.uint64(frame[_START, lane] + count_trailing_zeros(frame[_PRESENT, lane]))] += value
            amounts[lane, np.uint64(frame[_END, lane] + count_trailing_zeros(frame[_ABSENT, lane]))] -= value
        lanes = reached ^ untied
        while lanes:
            _add_tied_leaf(value, first_output + k, frame, np.uint64(count_trailing_zeros(lanes)), sums)
            lanes &= lanes - 1


@inline
def _add_term(sums: EventSums, lane: int, rank: int, present: int, absent: int, output: int, amount: float) -> None:
    append_term(sums, lane, rank, present, absent, output, amount)
    offset = np.int64(lane) * sums.is_in_term.shape[1] + rank
    store(sums.is_in_term, offset, load_wide(sums.is_in_term, offset) | load_wide(LANE_BITS, 0) & (present | absent))


@inline
def _add_tied_leaf(value: float, output: int, frame: Array, lane: int, sums: EventSums) -> None:
    """Add a leaf that depends on several players of the event at which `lane` enters it, or leaves it."""
    start = np.int64(frame[_START, lane])
    end = np.int64(frame[_END, lane])
    present = frame[_PRESENT, lane] & _PLAYER_MASK
    absent = frame[_ABSENT, lane] & _PLAYER_MASK
    if start == end or present & present - 1:
        _add_term(sums, lane, start, present, absent if start == end else 0, output, value)
    else:
        sums.amounts[np.uint64(output), lane, np.uint64(start + count_trailing_zeros(present))] += value
    if start == end:
        return
    if absent & absent - 1:
        _add_term(sums, lane, end, np.int64(0), absent, output, value)
    else:
        sums.amounts[np.uint64(output), lane, np.uint64(end + count_trailing_zeros(absent))] -= value
