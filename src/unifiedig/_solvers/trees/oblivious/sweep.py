"""The kernel for oblivious trees. A crossing's jump is the difference between the leaves just after and before it."""

import numpy as np
from numba.types import Record

from unifiedig._ir.arrays import Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANE_NUMBERS, LANES, Vector, count_lanes, gather, load, store, store_compressed, where
from unifiedig._solvers.trees.endpoints import PathEndpoints
from unifiedig._solvers.trees.oblivious.packet import (
    IDLE_TIME,
    MAX_TREE_BITS,
    NO_CROSSING_TIME,
    QUEUE_CAPACITY,
    PackedTrees,
    Packet,
    allocate_packet,
    assign_players,
    compute_crossing_masks,
    compute_crossing_times,
    compute_leaf_index,
    fill_player_masks,
    get_slot_time,
    load_path,
    load_tree,
)

#: CatBoost's default depth. Passing it as a literal compiles specialized functions with unrolled loops over slots.
_DEFAULT_DEPTH = 6


@inline
def _add_to_row(array: Array, row: int, amounts: Vector) -> None:
    store(array, row * LANES, load(array, row * LANES) + amounts)


@inline
def _accumulate_tie(packed: PackedTrees, packet: Packet, tree: Record, start: Vector, time_index: Vector) -> Vector:
    """Accumulate the Shapley values of the features that cross at `time_index`, and return the bitmask of their
    slots.

    Lanes with fewer players are padded with null players, which do not change the Shapley values.
    """
    output_count = packed.value.shape[1]
    crossing_mask, player_counts = assign_players(packed, packet, tree, time_index)
    max_players = 1
    while count_lanes(player_counts > max_players):
        max_players += 1
    fill_player_masks(packed, packet, tree, crossing_mask, max_players)
    crossed, _ = compute_crossing_masks(packet, np.int64(tree.n_slots), time_index)
    leaf = compute_leaf_index(packed, packet, tree, start, crossed)
    for k in range(output_count):
        store(packet.tree_values, k * LANES, gather(packed.value, leaf * output_count + k))
    for i in range(max_players * output_count):
        store(packet.shapley_values, i * LANES, 0.0)
    # A Gray code visits every coalition; each step toggles the player at the step's lowest set bit.
    coalition = coalition_size = 0
    for step in range(1, 1 << max_players):
        toggled_player = 0
        while not step >> toggled_player & 1:
            toggled_player += 1
        coalition ^= 1 << toggled_player
        coalition_size += 1 if coalition >> toggled_player & 1 else -1
        crossed = crossed ^ load(packet.player_masks, toggled_player * LANES)
        leaf = compute_leaf_index(packed, packet, tree, start, crossed)
        member_weight = packed.shapley_weights[coalition_size, max_players - coalition_size]
        nonmember_weight = -packed.shapley_weights[max_players - coalition_size, coalition_size]
        for k in range(output_count):
            coalition_value = gather(packed.value, leaf * output_count + k) - load(packet.tree_values, k * LANES)
            for player in range(max_players):
                _add_to_row(
                    packet.shapley_values,
                    player * output_count + k,
                    coalition_value * (member_weight if coalition >> player & 1 else nonmember_weight),
                )
    for slot_index in range(tree.n_slots):
        player_index = load(packet.player_indices, slot_index * LANES)
        accumulator = packet.accumulator_indices[packed.slots[tree.first_slot + slot_index].test]
        for k in range(output_count):
            total = load(packet.accumulators, (accumulator * output_count + k) * LANES)
            for player in range(max_players):
                total = total + where(
                    player_index == player, load(packet.shapley_values, (player * output_count + k) * LANES), 0
                )
            store(packet.accumulators, (accumulator * output_count + k) * LANES, total)
    return crossing_mask


@inline
def _accumulate_ties(packed: PackedTrees, packet: Packet, tree: Record, start: Vector, tied: Vector) -> None:
    """Accumulate all ties. Each iteration advances every lane to the next crossing time of its `tied` slots."""
    while count_lanes(tied != 0):
        time_index = where(False, start, NO_CROSSING_TIME)
        for slot_index in range(tree.n_slots):
            is_pending = tied & load(packet.slot_state, (2 * slot_index + 1) * LANES) != 0
            time_index = where(
                is_pending & (get_slot_time(packet, slot_index) < time_index),
                get_slot_time(packet, slot_index),
                time_index,
            )
        tied = tied ^ _accumulate_tie(
            packed, packet, tree, start, where(time_index < NO_CROSSING_TIME, time_index, IDLE_TIME)
        )


@inline
def _has_ties(packet: Packet, n_slots: int) -> bool:
    tie_count = where(False, np.int32(0), 0)
    for slot_index in range(n_slots):
        time_index = where(
            get_slot_time(packet, slot_index) < NO_CROSSING_TIME, get_slot_time(packet, slot_index), IDLE_TIME
        )
        for other in range(n_slots):
            tie_count = tie_count + where(
                (get_slot_time(packet, other) == time_index) & (other < slot_index), np.int32(1), 0
            )
    return count_lanes(tie_count > 0) > 0


@inline
def _enqueue_jumps(
    packed: PackedTrees,
    packet: Packet,
    slot: Record,
    old_leaf: Vector,
    new_leaf: Vector,
    mask: Vector,
    queue_length: int,
) -> int:
    """Enqueue the jumps from `old_leaf` to `new_leaf` for the lanes in `mask`, and return the queue's length."""
    accumulator = (
        load(LANE_NUMBERS, 0) + packet.accumulator_indices[np.uint32(slot.test)] * packed.value.shape[1] * LANES
    )
    store_compressed(packet.queue, queue_length, old_leaf, mask)
    store_compressed(packet.queue, QUEUE_CAPACITY + queue_length, new_leaf, mask)
    store_compressed(packet.queue, 2 * QUEUE_CAPACITY + queue_length, accumulator, mask)
    return queue_length + count_lanes(mask)


@inline
def _process_simple_tree(
    packed: PackedTrees, packet: Packet, tree: Record, n_slots: int, queue_length: int
) -> tuple[int, Vector]:
    """Load `tree`, and enqueue its jumps if it has no lookups and no ties.

    Return the queue's length, or -1 if the tree needs `_process_general_tree`, and the result of `load_tree`.
    """
    start = load_tree(packed, packet, tree, n_slots)
    if tree.n_lookups or _has_ties(packet, n_slots):
        return -1, start
    first_leaf = tree.first_leaf
    for slot_index in range(n_slots):
        slot = packed.slots[np.uint32(tree.first_slot + slot_index)]
        time_index = get_slot_time(packet, slot_index)
        old_leaf = start ^ compute_crossing_masks(packet, n_slots, time_index)[0]
        queue_length = _enqueue_jumps(
            packed,
            packet,
            slot,
            old_leaf + first_leaf,
            (old_leaf ^ slot.bit) + first_leaf,
            time_index < NO_CROSSING_TIME,
            queue_length,
        )
    return queue_length, start


@inline
def _process_general_tree(packed: PackedTrees, packet: Packet, tree: Record, start: Vector, queue_length: int) -> int:
    """Enqueue the untied jumps of `tree`, accumulate its ties, and return the queue's length."""
    tied = where(False, start, 0)
    for slot_index in range(tree.n_slots):
        slot = packed.slots[np.uint32(tree.first_slot + slot_index)]
        time_index = get_slot_time(packet, slot_index)
        before, crossing_mask = compute_crossing_masks(packet, np.int64(tree.n_slots), time_index)
        tied = tied | where((time_index < NO_CROSSING_TIME) & (crossing_mask & ~slot.feature_mask != 0), slot.bit, 0)
        # If several slots of one feature cross together, the jump is attributed to the slot with the lowest bit.
        is_untied_jump = (time_index < NO_CROSSING_TIME) & (crossing_mask & (~slot.feature_mask | slot.bit - 1) == 0)
        if not tree.n_lookups or count_lanes(is_untied_jump):
            old_leaf = compute_leaf_index(packed, packet, tree, start, before)
            new_leaf = compute_leaf_index(packed, packet, tree, start, before | where(is_untied_jump, crossing_mask, 0))
            queue_length = _enqueue_jumps(packed, packet, slot, old_leaf, new_leaf, is_untied_jump, queue_length)
    _accumulate_ties(packed, packet, tree, start, tied)
    return queue_length


@inline
def _flush_queue(packed: PackedTrees, packet: Packet, queue_length: int, output_count: int) -> None:
    for i in range(queue_length):
        old_leaf = np.uint32(packet.queue[0, i]) * output_count
        new_leaf = np.uint32(packet.queue[1, i]) * output_count
        accumulator = np.uint32(packet.queue[2, i])
        for k in range(output_count):
            packet.accumulators.flat[accumulator + k * LANES] += (
                packed.value.flat[new_leaf + k] - packed.value.flat[old_leaf + k]
            )


@inline
def _process_tree(packed: PackedTrees, packet: Packet, tree: Record, queue_length: int) -> int:
    if tree.n_slots == _DEFAULT_DEPTH:
        new_length, start = _process_simple_tree(packed, packet, tree, _DEFAULT_DEPTH, queue_length)
    else:
        new_length, start = _process_simple_tree(packed, packet, tree, np.int64(tree.n_slots), queue_length)
    return new_length if new_length >= 0 else _process_general_tree(packed, packet, tree, start, queue_length)


@kernel(_nrt=False)
def _process_packet(packed: PackedTrees, packet: Packet, endpoints: PathEndpoints, first: int) -> int:
    """Fill `packet.accumulators` for up to `LANES` paths starting at index `first`, and return the path count."""
    path_count = min(LANES, len(endpoints.rows) * endpoints.baselines_per_row - first)
    for lane in range(LANES):
        load_path(packet, lane, endpoints, first + min(lane, path_count - 1))
    compute_crossing_times(packed, packet)
    output_count = packed.value.shape[1]
    for i in range(len(packet.accumulators) * output_count):
        store(packet.accumulators, i * LANES, 0.0)
    queue_length = np.int64(0)
    for i in range(len(packed.trees)):
        queue_length = _process_tree(packed, packet, packed.trees[i], queue_length)
        if queue_length > QUEUE_CAPACITY - MAX_TREE_BITS * LANES or i == len(packed.trees) - 1:
            if output_count == 1:
                _flush_queue(packed, packet, queue_length, np.int64(1))
            else:
                _flush_queue(packed, packet, queue_length, output_count)
            queue_length = np.int64(0)
    return path_count


def attribute_paths(packed: PackedTrees, endpoints: PathEndpoints) -> Array:
    """Return the attributions, with shape (paths, outputs, columns)."""
    n_columns = endpoints.rows.shape[1]
    values = np.empty((len(endpoints.rows) * endpoints.baselines_per_row, packed.value.shape[1], n_columns))
    _fill_attributions(packed, allocate_packet(packed, n_columns, by_column=True), endpoints, values)
    return values


@kernel(_nrt=False)
def _fill_attributions(packed: PackedTrees, packet: Packet, endpoints: PathEndpoints, values: Array) -> None:
    n_paths, output_count, n_columns = values.shape
    for first in range(0, n_paths, LANES):
        path_count = _process_packet(packed, packet, endpoints, first)
        for lane in range(path_count):
            for k in range(output_count):
                for j in range(n_columns):
                    values[first + lane, k, j] = packet.accumulators[j, k, lane]


def list_jumps(packed: PackedTrees, endpoints: PathEndpoints, keys: Array, amounts: Array) -> int:
    """Fill `keys` and `amounts` as `JumpBuffer.collect_jumps` specifies. A jump's node index is its test index."""
    return _fill_jumps(packed, allocate_packet(packed, endpoints.rows.shape[1]), endpoints, keys, amounts)


@kernel(_nrt=False)
def _fill_jumps(packed: PackedTrees, packet: Packet, endpoints: PathEndpoints, keys: Array, amounts: Array) -> int:
    capacity = keys.shape[1]
    jump_count = 0
    lanes = load(LANE_NUMBERS, 0)
    for first in range(0, len(endpoints.rows) * endpoints.baselines_per_row, LANES):
        path_count = _process_packet(packed, packet, endpoints, first)
        begin = jump_count
        for i in range(len(packed.tests)):
            time_index = load(packet.crossing_times, i * LANES)
            mask = (time_index < NO_CROSSING_TIME) & (lanes < path_count)
            write_index = min(jump_count, capacity - LANES)  # After an overflow, jumps are only counted.
            store_compressed(keys, write_index, lanes + first, mask)
            store_compressed(keys, capacity + write_index, time_index, mask)
            store(keys, 2 * capacity + write_index, packed.tests[i].column)
            store(keys, 3 * capacity + write_index, 0)
            store(keys, 4 * capacity + write_index, i)
            jump_count += count_lanes(mask)
        for k in range(len(amounts) if jump_count + LANES <= capacity else 0):
            for j in range(np.uint64(begin), np.uint64(jump_count)):
                amounts[k, j] = packet.accumulators[np.uint32(keys[4, j]), k, np.uint32(keys[0, j] - first)]
    return jump_count


def predict_rows(packed: PackedTrees, x: Array) -> Array:
    """Return the sum of the leaf values for each row of `x`, with shape (rows, outputs)."""
    sums = np.empty((len(x), packed.value.shape[1]))
    _sum_leaves(packed, allocate_packet(packed, x.shape[1]), x, sums)
    return sums


@kernel(_nrt=False)
def _sum_leaves(packed: PackedTrees, packet: Packet, x: Array, sums: Array) -> None:
    output_count = packed.value.shape[1]
    for first in range(0, len(x), LANES):
        for lane in range(LANES):
            for j in range(x.shape[1]):
                packet.endpoints[0, j, lane] = packet.endpoints[1, j, lane] = x[min(first + lane, len(x) - 1), j]
        compute_crossing_times(packed, packet)
        for k in range(output_count):
            store(packet.tree_values, k * LANES, 0.0)
        for tree in packed.trees:
            start = load_tree(packed, packet, tree, np.int64(tree.n_slots))
            leaf = compute_leaf_index(packed, packet, tree, start, start & 0)
            for k in range(output_count):
                _add_to_row(packet.tree_values, k, gather(packed.value, leaf * output_count + k))
        for lane in range(min(LANES, len(x) - first)):
            for k in range(output_count):
                sums[first + lane, k] = packet.tree_values[k, lane]
