"""Attribute each jump of each tree: to its one feature, or to several by enumerating their coalitions."""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array, Paths
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    BLOCK_LANES,
    LANES,
    Vector,
    allocate_aligned,
    count_bits,
    gather_like,
    load,
    load_block,
    load_like,
    minimum,
    pack_mask,
    store,
    where,
)
from unifiedig._solvers.trees.dense.crossings import (
    Crossings,
    EndpointPairs,
    allocate_crossings,
    fill_crossings,
    is_left_early,
    pair_endpoints,
)
from unifiedig._solvers.trees.dense.packed_time import NEVER
from unifiedig._solvers.trees.dense.totals import Totals, allocate_totals, flush_accumulators, reduce_totals
from unifiedig._solvers.trees.oblivious.dense.packing import DenseTrees
from unifiedig._solvers.trees.oblivious.dense.truth_tables import (
    WORD_BITS,
    WORD_SHIFT,
    TruthTables,
    build_truth_tables,
    fill_truth_tables,
)

#: The packed time of the midpoint.
_MIDPOINT_TIME = 0
#: No slot crosses at this packed time.
_IDLE_TIME = NEVER + 1


class _Workspace(NamedTuple):
    crossings: Crossings
    truth_tables: TruthTables
    accumulators: Array  # `Totals.accumulators`
    initial_states: Array  # (trees,) for the current fixed endpoint
    # For the current tree.
    states: Array  # (states, BLOCK_LANES) which `_convert_to_leaves` turns into leaf indices
    tied_slots: Array  # (BLOCK_LANES,) the slots that cross together with another feature's
    # For the current tie.
    player_slots: Array  # (players,) a slot of each
    coalition_masks: Array  # (coalitions,) the slots of the players in each
    coalition_values: Array  # (coalitions, BLOCK_LANES)


def attribute_dense_trees(trees: DenseTrees, paths: Paths, switch_codes: tuple[Array, Array]) -> Array:
    """Return the attributions of `paths`, which are not paired, with shape (rows or paths, outputs, columns)."""
    pairs = pair_endpoints(trees.tests, paths, switch_codes)
    totals = allocate_totals(len(trees.leaf_values), len(trees.tests.columns), pairs, paths.per_path)
    coalition_count = 1 << trees.max_slots
    workspace = _Workspace(
        allocate_crossings(trees.tests),
        build_truth_tables(trees.truth_layout, pairs),
        totals.accumulators,
        np.empty(len(trees.trees), np.int32),
        allocate_aligned((coalition_count, BLOCK_LANES), np.int32),
        np.empty(BLOCK_LANES, np.int32),
        np.empty(trees.max_slots, np.uint32),
        np.zeros(coalition_count, np.int32),
        allocate_aligned((coalition_count, BLOCK_LANES), float),
    )
    _attribute_blocks(trees, workspace, pairs, totals)
    values = np.zeros((len(paths.result_ids), len(trees.leaf_values), paths.rows.shape[1]))
    values[..., trees.tests.columns] = reduce_totals(totals, pairs).transpose(2, 0, 1)
    return values


@inline
def _find_crossed_slots(
    trees: DenseTrees, workspace: _Workspace, tree: Record, slot_count: int, time: Vector, lane: int
) -> tuple[Vector, Vector]:
    """Return the masks of those of the first `slot_count` slots that cross before `time`, and at `time`."""
    before = crossing = where(False, time, 0)
    for index in range(np.uint32(tree.first_slot), np.uint32(tree.first_slot + slot_count)):
        slot = trees.slots[index]
        slot_time = load_like(time, workspace.crossings.times, slot.test * BLOCK_LANES + lane)
        before = before | where(slot_time < time, slot.bit, 0)
        crossing = crossing | where(slot_time == time, slot.bit, 0)
    return before, crossing


@inline
def _convert_to_leaves(
    trees: DenseTrees, workspace: _Workspace, tree: Record, state_count: int, zero: Vector, lane: int
) -> None:
    """Replace the first `state_count` of `workspace.states` by their leaves. `zero` has the lanes from `lane` on."""
    for offset in range(lane, state_count * BLOCK_LANES if tree.n_lookups else 0, BLOCK_LANES):
        state = load_like(zero, workspace.states, offset)
        leaf = state & tree.leaf_bits
        for index in range(tree.n_lookups):
            lookup = trees.lookups[np.uint32(tree.first_lookup + index)]
            members = zero
            for member in range(lookup.size):
                member_bit = trees.member_bits[np.uint32(lookup.first_member + member)]
                members = members | where(state & member_bit == member_bit, np.int32(1 << member), 0)
            word = load_like(zero, workspace.truth_tables.words, lookup.first_word * BLOCK_LANES + lane)
            for part in range(1, lookup.word_count):
                other = load_like(zero, workspace.truth_tables.words, (lookup.first_word + part) * BLOCK_LANES + lane)
                word = where(members >> WORD_SHIFT == part, other, word)
            leaf = leaf | where(word >> (members & WORD_BITS - 1) & 1 == 1, lookup.bit, 0)
        store(workspace.states, offset, leaf)


@inline
def _add_tie(
    trees: DenseTrees, workspace: _Workspace, tree: Record, state: Vector, crossing: Vector, lane: int
) -> None:
    """Add the Shapley values of the slots `crossing`, which flip together in `state`, to the lanes from `lane` on.

    The players are the features that cross in any lane. In the other lanes they are null players.
    """
    player_count = 0
    assigned_slots = 0
    masks = workspace.coalition_masks
    for index in range(np.uint32(tree.first_slot), np.uint32(tree.first_slot + tree.n_slots)):
        feature_mask = trees.slots[index].feature_mask
        if not feature_mask & assigned_slots and pack_mask(crossing & feature_mask != 0):
            for coalition in range(1 << player_count):
                masks[np.uint32((1 << player_count) + coalition)] = masks[coalition] | feature_mask
            workspace.player_slots[player_count] = index
            player_count += 1
        assigned_slots |= feature_mask
    coalition_count = 1 << player_count
    for coalition in range(coalition_count):
        store(workspace.states, coalition * BLOCK_LANES + lane, state ^ crossing & masks[coalition])
    _convert_to_leaves(trees, workspace, tree, coalition_count, state & 0, lane)

    values = workspace.coalition_values
    for output in range(len(trees.leaf_values) if player_count else 0):
        leaf_values = trees.leaf_values[output, np.uint32(tree.first_leaf) :]
        for offset in range(lane, coalition_count * BLOCK_LANES, BLOCK_LANES):
            store(values, offset, gather_like(state, leaf_values, workspace.states, offset))
        for player in range(player_count):
            accumulator = trees.slots[workspace.player_slots[player]].accumulator * BLOCK_LANES + lane
            total = load_like(state, workspace.accumulators[output], accumulator)
            bit = 1 << player
            coalition = bit
            while coalition < coalition_count:
                size = count_bits(coalition)
                with_player = load_like(state, values, coalition * BLOCK_LANES + lane)
                without_player = load_like(state, values, (coalition - bit) * BLOCK_LANES + lane)
                weight = trees.shapley_weights[np.uint32(size), np.uint32(player_count - size)]
                total = total + (with_player - without_player) * weight
                coalition = coalition + 1 | bit
            store(workspace.accumulators[output], accumulator, total)


@inline
def _add_untied_jumps(
    trees: DenseTrees, workspace: _Workspace, tree: Record, initial: int, early_slots: Vector, midpoint_slots: Vector
) -> Vector:
    """Add the jumps of the numeric slots that cross with no other feature, and return the mask of the other ones.

    `early_slots` and `midpoint_slots` are the categorical slots that cross before the midpoint, and at it.
    """
    tied_slots = where(False, early_slots, 0)
    for index in range(tree.n_numeric_slots):
        slot = trees.slots[np.uint32(tree.first_slot + index)]
        time = load_block(workspace.crossings.times, slot.test * BLOCK_LANES)
        time = where((time == NEVER) | (time == -NEVER), _IDLE_TIME, time)
        before, crossing = _find_crossed_slots(
            trees, workspace, tree, np.int64(tree.n_numeric_slots), time, np.int64(0)
        )
        state = before ^ early_slots ^ where(time > _MIDPOINT_TIME, midpoint_slots, 0) ^ initial
        crossing = crossing | where(time == _MIDPOINT_TIME, midpoint_slots, 0)
        tied_slots = tied_slots | where(crossing & ~slot.feature_mask == 0, np.int32(0), slot.bit)
        # If several slots of one feature cross together, the jump belongs to the slot with the lowest bit.
        flipped = where(crossing & (~slot.feature_mask | slot.bit - 1) == 0, crossing, 0)
        store(workspace.states, 2 * index * BLOCK_LANES, state)
        store(workspace.states, (2 * index + 1) * BLOCK_LANES, state ^ flipped)
    _convert_to_leaves(trees, workspace, tree, np.int64(2 * tree.n_numeric_slots), tied_slots & 0, np.int64(0))

    for output in range(len(trees.leaf_values)):
        leaf_values = trees.leaf_values[output, np.uint32(tree.first_leaf) :]
        accumulators = workspace.accumulators[output]
        for index in range(tree.n_numeric_slots):
            accumulator = trees.slots[np.uint32(tree.first_slot + index)].accumulator * BLOCK_LANES
            for lane in range(0, BLOCK_LANES, LANES):
                total = load(accumulators, accumulator + lane)
                old_value = gather_like(total, leaf_values, workspace.states, 2 * index * BLOCK_LANES + lane)
                new_value = gather_like(total, leaf_values, workspace.states, (2 * index + 1) * BLOCK_LANES + lane)
                store(accumulators, accumulator + lane, total + (new_value - old_value))
    return tied_slots


@inline
def _add_numeric_ties(trees: DenseTrees, workspace: _Workspace, tree: Record, initial: int, lane: int) -> None:
    """Add the ties of `workspace.tied_slots` in `LANES` lanes. Each iteration takes every lane's earliest one."""
    tied_slots = load(workspace.tied_slots, lane)
    while pack_mask(tied_slots != 0):
        time = tied_slots & 0 | _IDLE_TIME
        for index in range(tree.n_numeric_slots):
            slot = trees.slots[np.uint32(tree.first_slot + index)]
            slot_time = load(workspace.crossings.times, slot.test * BLOCK_LANES + lane)
            time = minimum(time, where(tied_slots & slot.bit == 0, time, slot_time))
        before, crossing = _find_crossed_slots(trees, workspace, tree, np.int64(tree.n_slots), time, lane)
        _add_tie(trees, workspace, tree, before ^ initial, crossing, lane)
        tied_slots = tied_slots ^ crossing


@inline
def _add_tree(trees: DenseTrees, workspace: _Workspace, tree: Record, initial: int) -> None:
    midpoint = load_block(workspace.tied_slots, 0) & 0 | _MIDPOINT_TIME
    before, crossing = _find_crossed_slots(trees, workspace, tree, np.int64(tree.n_slots), midpoint, np.int64(0))
    categorical_bits = tree.categorical_bits
    tied_slots = _add_untied_jumps(
        trees, workspace, tree, initial, before & categorical_bits, crossing & categorical_bits
    )
    _add_tie(trees, workspace, tree, before ^ initial, crossing & (tied_slots | categorical_bits), np.int64(0))
    store(workspace.tied_slots, 0, tied_slots & (crossing ^ -1))
    for lane in range(0, BLOCK_LANES, LANES):
        _add_numeric_ties(trees, workspace, tree, initial, lane)


@inline
def _fill_initial_states(trees: DenseTrees, workspace: _Workspace, pairs: EndpointPairs, index: int) -> None:
    for tree_index in range(len(trees.trees)):
        tree = trees.trees[tree_index]
        state = 0
        for slot_index in range(np.uint32(tree.first_slot), np.uint32(tree.first_slot + tree.n_slots)):
            slot = trees.slots[slot_index]
            state |= slot.bit * (1 - is_left_early(pairs, index, slot.test))
        workspace.initial_states[tree_index] = state & ~tree.hash_bits


@kernel(_nrt=False)
def _attribute_blocks(trees: DenseTrees, workspace: _Workspace, pairs: EndpointPairs, totals: Totals) -> None:
    """Add the attributions of the paths of `pairs` to `totals`."""
    for index in range(pairs.fixed.size):
        _fill_initial_states(trees, workspace, pairs, index)
        for block in range(len(pairs.varying.left_lanes)):
            fill_crossings(trees.tests, pairs, index, block, workspace.crossings)
            for test in trees.hash_tests:
                for lane in range(0, BLOCK_LANES, LANES):
                    store(workspace.crossings.times, test * BLOCK_LANES + lane, _MIDPOINT_TIME)
            fill_truth_tables(trees.truth_layout, pairs, index, block, workspace.truth_tables)
            for tree_index in range(len(trees.trees)):
                _add_tree(trees, workspace, trees.trees[tree_index], workspace.initial_states[tree_index])
            flush_accumulators(totals, pairs, index, block)
