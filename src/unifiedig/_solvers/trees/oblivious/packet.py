"""The data layout of the oblivious tree kernels, which process a *packet* of paths, one per SIMD lane.

A tree's *slots* are the tests that it depends on, each with one bit. The levels that are plain tests come first,
with their bits in the leaf index, followed by the remaining members of the tree's combinations. A set of crossed
slots is a bitmask. A level that reads a combination is a *lookup*.
"""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir.arrays import Array
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANE_NUMBERS, LANES, Vector, gather, load, store, truncate, where
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.endpoints import PathEndpoints, get_endpoint_indices
from unifiedig._solvers.trees.oblivious.hashes import Statistics, find_bin_offset, precompute_bin_offsets

#: The maximum number of bits in one tree's bitmask.
MAX_TREE_BITS = 31
QUEUE_CAPACITY = 1000
#: The time index of a test that has the same result at both endpoints.
NO_CROSSING_TIME = np.int32(TIME_STEPS + 1)
#: The time index of an idle lane: no test crosses at or before it.
IDLE_TIME = -1


class PackedTrees(NamedTuple):
    tests: Array  # records: effective_threshold, threshold, column, missing_left, is_hash
    trees: Array  # records: first_leaf, leaf_bits, first_slot, n_slots, first_lookup, n_lookups
    slots: Array  # records: test, bit, feature_mask (the bits of the tree's slots on the same feature)
    lookups: Array  # records: combination, statistic, rank, bit, first_member
    member_bits: Array  # for each lookup, the bits of its combination's tests
    statistics: Statistics
    value: Array  # (leaves, outputs)
    shapley_weights: Array  # `compute_shapley_weights`


class Packet(NamedTuple):
    """Scratch buffers. The last axis is the SIMD lane."""

    endpoints: Array  # (2, columns): the baseline and the row
    is_discrete: Array  # (columns,)
    results: Array  # (2, tests)
    crossing_times: Array  # (tests,)
    slot_state: Array  # (slots, 2): the current tree's time indices and bits
    bin_offsets: Array  # (subsets,)
    accumulator_indices: Array  # (tests,) without lanes: each test's index in `accumulators`
    accumulators: Array  # (tests or columns, outputs)
    queue: Array  # (3, QUEUE_CAPACITY) without lanes: each pending jump's two leaves and accumulator offset
    tree_values: Array  # (outputs,) the current tree's value
    player_indices: Array  # (slots,) the player that each slot represents at the current time, or -1
    player_masks: Array  # (players,) the bitmask of each tied feature's crossing slots
    shapley_values: Array  # (players, outputs)


def allocate_packet(packed: PackedTrees, n_columns: int, by_column: bool = False) -> Packet:
    """Allocate a packet with one accumulator per test, or one per column if `by_column` is true."""
    n_tests = len(packed.tests)
    output_count = packed.value.shape[1]
    return Packet(
        np.empty((2, n_columns, LANES)),
        np.zeros((n_columns, LANES), np.int32),
        np.empty((2, n_tests, LANES), np.int32),
        np.empty((n_tests, LANES), np.int32),
        np.empty((MAX_TREE_BITS, 2, LANES), np.int32),
        np.empty((packed.statistics.n_subsets, LANES), np.int32),
        packed.tests["column"].copy() if by_column else np.arange(n_tests, dtype=np.int32),
        np.empty((n_columns if by_column else n_tests, output_count, LANES)),
        np.empty((3, QUEUE_CAPACITY), np.int32),
        np.empty((output_count, LANES)),
        np.empty((MAX_TREE_BITS, LANES), np.int32),
        np.empty((MAX_TREE_BITS, LANES), np.int32),
        np.empty((MAX_TREE_BITS, output_count, LANES)),
    )


@inline
def _evaluate_test(test: Record, x: Vector) -> Vector:
    if test.is_hash:
        return truncate(x)
    if test.missing_left:
        return where(x > test.effective_threshold, np.int32(1), 0)
    return where(x <= test.effective_threshold, np.int32(0), 1)


@kernel(_nrt=False)
def compute_crossing_times(packed: PackedTrees, packet: Packet) -> None:
    """Fill the packet's `results`, `crossing_times` and `bin_offsets` from its `endpoints`."""
    n_columns = len(packet.is_discrete)
    n_tests = len(packed.tests)
    for i in range(n_tests):
        test = packed.tests[i]
        offset = test.column * LANES
        start_value = load(packet.endpoints, offset)
        start = _evaluate_test(test, start_value)
        end_value = load(packet.endpoints, n_columns * LANES + offset)
        end = _evaluate_test(test, end_value)
        time_index = compute_crossing_time(test.threshold, start_value, end_value)
        store(
            packet.crossing_times,
            i * LANES,
            where(start == end, NO_CROSSING_TIME, where(load(packet.is_discrete, offset) > 0, MIDPOINT, time_index)),
        )
        store(packet.results, i * LANES, start)
        store(packet.results, (n_tests + i) * LANES, end)
    precompute_bin_offsets(packed.statistics, packet.results, packet.bin_offsets)


@inline
def compute_leaf_index(packed: PackedTrees, packet: Packet, tree: Record, start: Vector, crossed: Vector) -> Vector:
    """Return the leaf index after the slots in `crossed` have crossed. `start` is the result of `load_tree`.

    `crossed` must contain only slots that cross on the path, since only their bin offsets are precomputed.
    """
    leaf = (start ^ crossed) & tree.leaf_bits
    statistics = packed.statistics
    for i in range(tree.first_lookup, tree.first_lookup + tree.n_lookups):
        lookup = packed.lookups[i]
        combination = statistics.combinations[lookup.combination]
        subset = crossed & 0
        for j in range(combination.size):
            subset = subset | where((crossed & packed.member_bits[lookup.first_member + j]) != 0, np.int32(1 << j), 0)
        if combination.first_subset:
            bin_offsets = gather(
                packet.bin_offsets, (subset + combination.first_subset) * LANES + load(LANE_NUMBERS, 0)
            )
        else:
            store(packet.bin_offsets, 0, subset)
            for lane in range(LANES):
                packet.bin_offsets[0, lane] = find_bin_offset(
                    statistics, lookup.combination, packet.results, lane, packet.bin_offsets[0, lane]
                )
            bin_offsets = load(packet.bin_offsets, 0)
        leaf = leaf | where(gather(statistics.bins, bin_offsets + lookup.statistic) > lookup.rank, lookup.bit, 0)
    return leaf + tree.first_leaf


@inline
def load_tree(packed: PackedTrees, packet: Packet, tree: Record, n_slots: int) -> Vector:
    """Fill `packet.slot_state`, and return the bitmask of the slots whose result is 1 at the baseline."""
    start = where(False, np.int32(0), 0)
    for slot_index in range(n_slots):
        slot = packed.slots[np.uint32(tree.first_slot + slot_index)]
        store(packet.slot_state, 2 * slot_index * LANES, load(packet.crossing_times, slot.test * LANES))
        store(packet.slot_state, (2 * slot_index + 1) * LANES, slot.bit)
        start = start | where(load(packet.results, slot.test * LANES) != 0, slot.bit, 0)
    return start


@inline
def get_slot_time(packet: Packet, slot: int) -> Vector:
    return load(packet.slot_state, 2 * slot * LANES)


@inline
def compute_crossing_masks(packet: Packet, n_slots: int, time_index: Vector) -> tuple[Vector, Vector]:
    """Return the bitmasks of the slots that cross before `time_index`, and at `time_index`."""
    before = crossing_mask = where(False, time_index, 0)
    for slot_index in range(n_slots):
        bit = load(packet.slot_state, (2 * slot_index + 1) * LANES)
        before = before | where(get_slot_time(packet, slot_index) < time_index, bit, 0)
        crossing_mask = crossing_mask | where(get_slot_time(packet, slot_index) == time_index, bit, 0)
    return before, crossing_mask


@inline
def assign_players(packed: PackedTrees, packet: Packet, tree: Record, time_index: Vector) -> tuple[Vector, Vector]:
    """Fill `packet.player_indices`. Return the bitmask of the slots that cross at `time_index`, and the player
    count.
    """
    crossing_mask = player_counts = where(False, time_index, 0)
    for slot_index in range(tree.n_slots):
        slot = packed.slots[np.uint32(tree.first_slot + slot_index)]
        crosses = get_slot_time(packet, slot_index) == time_index
        is_new_player = crosses & ((crossing_mask & slot.feature_mask) == 0)
        store(packet.player_indices, slot_index * LANES, where(is_new_player, player_counts, -1))
        crossing_mask = where(crosses, crossing_mask | slot.bit, crossing_mask)
        player_counts = where(is_new_player, player_counts + 1, player_counts)
    return crossing_mask, player_counts


@inline
def fill_player_masks(packed: PackedTrees, packet: Packet, tree: Record, crossing_mask: Vector, n_players: int) -> None:
    """Fill the first `n_players` rows of `packet.player_masks`."""
    for player in range(n_players):
        player_mask = crossing_mask & 0
        for slot_index in range(tree.n_slots):
            player_mask = player_mask | where(
                load(packet.player_indices, slot_index * LANES) == player,
                crossing_mask & packed.slots[tree.first_slot + slot_index].feature_mask,
                0,
            )
        store(packet.player_masks, player * LANES, player_mask)


@inline
def load_path(packet: Packet, lane: int, endpoints: PathEndpoints, path: int) -> None:
    row, baseline = get_endpoint_indices(endpoints, path)
    for j in range(endpoints.rows.shape[1]):
        packet.endpoints[0, j, lane] = endpoints.baselines[baseline, j]
        packet.endpoints[1, j, lane] = endpoints.rows[row, j]
        packet.is_discrete[j, lane] = is_midpoint_switch(
            endpoints.baseline_switch_codes[baseline, j], endpoints.row_switch_codes[row, j]
        )
