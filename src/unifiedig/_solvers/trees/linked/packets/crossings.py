"""Rank the crossings of a *packet* of paths, one per SIMD lane, by time.

Each (time, feature) at which a path crosses a test gets a *slot*, in ascending order of time. The slots of one time
form an *event*, whose *rank* is its first slot and whose *players* are their features. Slot 0 is the baseline.
A *test* is a distinct threshold of a column, as defined in `splits`.
"""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array, Paths
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANES, WIDE_LANES, allocate_aligned, count_lanes, count_trailing_zeros, load, store
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.linked.packets.splits import SplitTable

#: The paths in a packet. A *lane mask* is an int64 with one bit for each.
PACKET_SIZE = 64
#: Ranks are int16, and the largest two are reserved for the end of the path and for a test that is not crossed.
MAX_TEST_COUNT = np.iinfo(np.int16).max - 2
#: Crossings are grouped into buckets of ``2 ** _BUCKET_BITS`` time indices, and compared within a bucket.
_BUCKET_BITS = 12
_BUCKET_COUNT = (TIME_STEPS >> _BUCKET_BITS) + 1

_LANE_DTYPE = np.dtype(
    [("start_value", "f8"), ("end_value", "f8"), ("crossing_count", "u4"), ("is_switch", "?"), ("has_overflow", "?")],
    align=True,
)
_CROSSING_DTYPE = np.dtype([("time_index", "u4"), ("test", "u4")])
_SLOT_DTYPE = np.dtype([("rank", "u2"), ("test", "u2")])
#: A player's feature is packed above its index in the event.
_FEATURE_SHIFT = 16
_PLAYER_INDEX_MASK = (1 << _FEATURE_SHIFT) - 1


class Endpoints(NamedTuple):
    """The rows followed by the baselines."""

    values: Array  # (columns, endpoints)
    switch_codes: Array  # (columns, endpoints), from `Paths.compute_switch_codes`
    bins: Array  # (columns, endpoints) the first test with ``x <= threshold``, or the column's last test
    indices: Array  # (paths, 2) uint32: the baseline and the row


class Crossings(NamedTuple):
    """The buffers for one packet."""

    conditions: Array  # (conditions, 2) lane masks: the condition holds at the baseline, and at the row
    #: (tests,) Lane masks, which the caller fills: the path crosses the test at a split that it may reach.
    is_crossed: Array
    #: (tests, vectors, 2, WIDE_LANES) int16: the rank and the player's code, where `is_crossed`.
    ranks: Array
    #: int16, by a player's index in its event. The length is a power of two. A lane with a larger event `has_overflow`.
    player_codes: Array
    lanes: Array  # (lanes,) records of `_LANE_DTYPE`; a lane's last slot is its `crossing_count`
    slots: Array  # (lanes, tests + 1) records of `_SLOT_DTYPE`; crossings that share a slot leave others undefined
    unsorted: Array  # (lanes, tests + 1) records of `_CROSSING_DTYPE`
    # Scratch buffers for one lane.
    lane_ranks: Array  # (tests,) in the order of `unsorted`
    lane_players: Array  # (tests,)
    last_players: Array  # (tests + LANES,) by rank: the feature and index of the event's last player, or -1
    bucket_bounds: Array  # (buckets + 2,)
    bucketed_times: Array  # (tests + LANES,)


def build_endpoints(splits: SplitTable, paths: Paths, categorical: Array, has_single_split: Array) -> Endpoints:
    columns = splits.columns["index"]
    values = np.concatenate([paths.rows, paths.baselines], dtype=float).T.take(columns, axis=0)
    switch_codes = np.concatenate(paths.compute_switch_codes(categorical, has_single_split)).T.take(columns, axis=0)
    bins = np.empty(values.shape, np.uint32)
    _fill_bins(splits, values, bins)
    row, baseline = paths.get_endpoint_indices(np.arange(paths.path_count, dtype=np.uint32))
    return Endpoints(values, switch_codes, bins, np.column_stack([baseline + paths.n_rows, row]))


@kernel(_nrt=False)
def _fill_bins(splits: SplitTable, values: Array, bins: Array) -> None:
    for j in range(len(values)):
        for i in range(values.shape[1]):
            first = splits.columns[j].first_test
            last = splits.columns[j].last_test
            while first < last:
                middle = (first + last) >> 1
                is_left = values[j, i] <= splits.effective_threshold[middle]
                first = first if is_left else middle + 1
                last = middle if is_left else last
            bins[j, i] = first


def allocate_crossings(splits: SplitTable, player_codes: Array) -> Crossings:
    test_count = len(splits.threshold)
    return Crossings(
        np.empty((splits.condition_count, 2), np.int64),
        np.empty(test_count, np.int64),
        allocate_aligned((test_count, PACKET_SIZE // WIDE_LANES, 2, WIDE_LANES), np.int16),
        player_codes,
        np.empty(PACKET_SIZE, _LANE_DTYPE),
        np.empty((PACKET_SIZE, test_count + 1), _SLOT_DTYPE),
        np.empty((PACKET_SIZE, test_count + 1), _CROSSING_DTYPE),
        np.empty(test_count, np.uint32),
        np.empty(test_count, np.uint32),
        np.empty(test_count + LANES, np.int64),
        np.empty(_BUCKET_COUNT + 2, np.uint32),
        np.empty(test_count + LANES, np.int32),
    )


@inline
def fill_conditions(splits: SplitTable, endpoints: Endpoints, first_path: int, crossings: Crossings) -> None:
    """Fill `crossings.conditions` for the packet that starts at `first_path`, and clear `crossings.is_crossed`."""
    conditions = crossings.conditions
    for test in range(len(crossings.is_crossed)):
        crossings.is_crossed[test] = 0
    for i in range(conditions.size):
        conditions.flat[i] = 0
    for j in range(len(splits.columns)):
        column = splits.columns[j]
        for side in range(2):
            for lane in range(min(PACKET_SIZE, len(endpoints.indices) - first_path)):
                endpoint = endpoints.indices[np.uint64(first_path + lane), side]
                x = endpoints.values[j, endpoint]
                conditions[endpoints.bins[j, endpoint], side] |= 1 << lane
                if x != x:
                    conditions[column.missing_condition, side] |= 1 << lane
                elif column.category_count:
                    code = np.int64(x) if 0 <= x < column.category_count else column.category_count
                    conditions[column.missing_condition + 1 + code, side] |= 1 << lane
            lanes = 0
            for test in range(np.uint64(column.first_test), np.uint64(column.last_test)):
                lanes |= conditions[test, side]
                conditions[test, side] = lanes


@inline
def rank_crossings(splits: SplitTable, endpoints: Endpoints, first_path: int, crossings: Crossings) -> None:
    """Fill the `ranks`, `lanes` and `slots` of `crossings` for the packet that starts at `first_path`."""
    lane_count = min(PACKET_SIZE, len(endpoints.indices) - first_path)
    for lane in range(PACKET_SIZE):
        crossings.lanes[lane].crossing_count = 0
    for j in range(len(splits.columns)):
        for lane in range(lane_count):
            state = crossings.lanes[lane]
            baseline = endpoints.indices[np.uint64(first_path + lane), 0]
            row = endpoints.indices[np.uint64(first_path + lane), 1]
            state.start_value = endpoints.values[j, baseline]
            state.end_value = endpoints.values[j, row]
            state.is_switch = is_midpoint_switch(endpoints.switch_codes[j, baseline], endpoints.switch_codes[j, row])
        _list_column_crossings(splits, splits.columns[j], crossings)
    for lane in range(lane_count):
        _group_times(crossings, lane)
        _count_earlier_times(crossings, lane)
        _index_players(splits, crossings, lane)
        _assign_slots(crossings, lane)


@inline
def _list_column_crossings(splits: SplitTable, column: Record, crossings: Crossings) -> None:
    """Append the crossings of the tests of `column` to `crossings.unsorted`."""
    for test in range(np.uint64(column.first_test), np.uint64(column.last_test + 1)):
        threshold = splits.threshold[test]
        lanes = crossings.is_crossed[test]
        while lanes:
            lane = np.uint64(count_trailing_zeros(lanes))
            lanes &= lanes - 1
            state = crossings.lanes[lane]
            crossing = crossings.unsorted[lane, state.crossing_count]
            state.crossing_count += 1
            time_index = compute_crossing_time(threshold, state.start_value, state.end_value)
            crossing.time_index = MIDPOINT if state.is_switch else time_index
            crossing.test = test


@inline
def _group_times(crossings: Crossings, lane: int) -> None:
    """Fill `bucketed_times` with the lane's time indices. Bucket b is ``bucket_bounds[b]:bucket_bounds[b + 1]``."""
    bounds = crossings.bucket_bounds
    crossing_count = np.int64(crossings.lanes[lane].crossing_count)
    for bucket in range(len(bounds)):
        bounds[bucket] = 0
    for i in range(crossing_count):
        bounds[(crossings.unsorted[lane, i].time_index >> _BUCKET_BITS) + 2] += 1
    total = 0
    for bucket in range(len(bounds)):
        total += bounds[bucket]
        bounds[bucket] = total
    for i in range(crossing_count):
        time_index = crossings.unsorted[lane, i].time_index
        write_index = bounds[(time_index >> _BUCKET_BITS) + 1]
        bounds[(time_index >> _BUCKET_BITS) + 1] = write_index + 1
        crossings.bucketed_times[write_index] = time_index
    store(crossings.bucketed_times, crossing_count, TIME_STEPS)


@inline
def _count_earlier_times(crossings: Crossings, lane: int) -> None:
    """Fill `lane_ranks` with the rank of each of the lane's crossings, which is one plus the number of earlier ones."""
    for i in range(np.int64(crossings.lanes[lane].crossing_count)):
        time_index = crossings.unsorted[lane, i].time_index
        first = np.int64(crossings.bucket_bounds[time_index >> _BUCKET_BITS])
        last = np.int64(crossings.bucket_bounds[(time_index >> _BUCKET_BITS) + 1])
        rank = first + 1
        while True:
            rank += count_lanes(load(crossings.bucketed_times, first) < time_index)
            first += LANES
            if first >= last:
                break
        crossings.lane_ranks[i] = rank


@inline
def _index_players(splits: SplitTable, crossings: Crossings, lane: int) -> None:
    """Fill `lane_players` with the index of each crossing's feature in its event. They are in order of feature."""
    crossing_count = np.int64(crossings.lanes[lane].crossing_count)
    for i in range(0, crossing_count + 1, LANES):
        store(crossings.last_players, i, -1)
    for i in range(crossing_count):
        rank = crossings.lane_ranks[i]
        feature = np.int64(splits.feature[crossings.unsorted[lane, i].test])
        last_player = crossings.last_players[rank]
        player = last_player + (last_player >> _FEATURE_SHIFT != feature) & _PLAYER_INDEX_MASK
        crossings.last_players[rank] = feature << _FEATURE_SHIFT | player
        crossings.lane_players[i] = player


@inline
def _assign_slots(crossings: Crossings, lane: int) -> None:
    """Fill the lane's `slots` and `ranks`. In the loop of `_index_players`, these stores would stall its loads."""
    state = crossings.lanes[lane]
    all_players = 0
    max_player = len(crossings.player_codes) - 1
    lane_offset = lane + (lane & -WIDE_LANES)
    for i in range(np.int64(state.crossing_count)):
        test = crossings.unsorted[lane, i].test
        rank = crossings.lane_ranks[i]
        player = crossings.lane_players[i]
        all_players |= player
        slot = crossings.slots[lane, rank + player]
        slot.rank = rank
        slot.test = test
        offset = 2 * PACKET_SIZE * np.int64(test) + lane_offset
        crossings.ranks.flat[offset] = rank
        crossings.ranks.flat[offset + WIDE_LANES] = crossings.player_codes[np.uint64(player & max_player)]
    state.has_overflow = all_players > max_player
