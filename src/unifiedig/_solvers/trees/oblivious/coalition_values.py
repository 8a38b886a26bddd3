"""Coalition values of oblivious trees: the output for each subset of the tied players, with one tie per SIMD lane."""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array, Ties
from unifiedig._ir.coalitions import Coalitions
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANES, count_lanes, load, store, where
from unifiedig._solvers.trees.coalition_terms import CoalitionTerm, add_term, sum_terms
from unifiedig._solvers.trees.endpoints import PathEndpoints
from unifiedig._solvers.trees.oblivious.packet import (
    IDLE_TIME,
    MAX_TREE_BITS,
    PackedTrees,
    Packet,
    allocate_packet,
    assign_players,
    compute_crossing_masks,
    compute_crossing_times,
    compute_leaf_index,
    fill_player_masks,
    load_path,
    load_tree,
)


class _LaneState(NamedTuple):
    """Scratch buffers. The last axis is the SIMD lane."""

    time_index: Array
    test_players: Array  # (tests,) the player index of each test that crosses at `time_index`
    tree_players: Array  # (players,) the index in the tie of each player of the current tree
    n_players: Array  # in the current tree
    leaves: Array  # (2,) before the tie, and for the current coalition


def compute_coalition_values(
    packed: PackedTrees, endpoints: PathEndpoints, tests: Array, ties: Ties, coalitions: Coalitions
) -> Array:
    """Return the coalition values (ties, coalitions, outputs). `tests` (jumps,) holds each jump's test index."""
    output_count = packed.value.shape[1]
    shapes = LANES, (len(packed.tests), LANES), (MAX_TREE_BITS, LANES), LANES, (2, LANES)
    lanes = _LaneState(*(np.zeros(shape, np.int32) for shape in shapes))
    table = np.zeros((len(ties.path), coalitions.count, output_count))
    _add_trees(
        packed,
        allocate_packet(packed, endpoints.rows.shape[1]),
        endpoints,
        tests,
        ties,
        coalitions.ranks,
        lanes,
        CoalitionTerm.allocate_buffers(coalitions, output_count),
        table,
    )
    return sum_terms(table, coalitions)


@kernel()
def _add_trees(
    packed: PackedTrees,
    packet: Packet,
    endpoints: PathEndpoints,
    tests: Array,
    ties: Ties,
    ranks: Array,
    lanes: _LaneState,
    term: CoalitionTerm,
    table: Array,
) -> None:
    for first in range(0, len(ties.path), LANES):
        for lane in range(LANES):
            tie = min(first + lane, len(ties.path) - 1)
            load_path(packet, lane, endpoints, ties.path[tie])
            lanes.time_index[lane] = ties.time_index[tie] if tie == first + lane else IDLE_TIME
            for entry in range(ties.first[tie], ties.last[tie]):
                lanes.test_players[tests[ties.jump[entry]], lane] = ties.player_index[entry]
        compute_crossing_times(packed, packet)
        _add_packet(packed, packet, first, ranks, lanes, term, table)


@kernel(_nrt=False)
def _add_packet(
    packed: PackedTrees, packet: Packet, first: int, ranks: Array, lanes: _LaneState, term: CoalitionTerm, table: Array
) -> None:
    time_index = load(lanes.time_index, 0)
    for tree in packed.trees:
        start = load_tree(packed, packet, tree, np.int64(tree.n_slots))
        crossing_mask, player_counts = assign_players(packed, packet, tree, time_index)
        max_players = 0
        while count_lanes(player_counts > max_players):
            max_players += 1
        if not max_players:
            continue
        fill_player_masks(packed, packet, tree, crossing_mask, max_players)
        _fill_player_indices(packed, packet, tree, lanes, max_players)
        store(lanes.n_players, 0, player_counts)

        before, _ = compute_crossing_masks(packet, np.int64(tree.n_slots), time_index)
        store(lanes.leaves, 0, compute_leaf_index(packed, packet, tree, start, before))
        for coalition in range(1, 1 << max_players):
            crossed = before
            for player in range(max_players):
                crossed = crossed | where(coalition >> player & 1 != 0, load(packet.player_masks, player * LANES), 0)
            store(lanes.leaves, LANES, compute_leaf_index(packed, packet, tree, start, crossed))
            for lane in range(LANES):
                if coalition >> lanes.n_players[lane] == 0:
                    _fill_term(packed, lanes, lane, coalition, term)
                    add_term(table, first + lane, np.int64(0), term, lanes.n_players[lane], ranks)


@inline
def _fill_player_indices(packed: PackedTrees, packet: Packet, tree: Record, lanes: _LaneState, n_players: int) -> None:
    for player in range(n_players):
        player_indices = load(lanes.tree_players, player * LANES)
        for s in range(tree.n_slots):
            test_player = load(lanes.test_players, packed.slots[tree.first_slot + s].test * LANES)
            player_indices = where(load(packet.player_indices, s * LANES) == player, test_player, player_indices)
        store(lanes.tree_players, player * LANES, player_indices)


@inline
def _fill_term(packed: PackedTrees, lanes: _LaneState, lane: int, coalition: int, term: CoalitionTerm) -> None:
    """Set `term` to the change in the tree's output when exactly the players in the bitmask `coalition` cross."""
    for player in range(lanes.n_players[lane]):
        player_index = term.player_indices[player] = lanes.tree_players[player, lane]
        term.is_present[player_index] = coalition >> player & 1
    for k in range(len(term.amount)):
        term.amount[k] = packed.value[lanes.leaves[1, lane], k] - packed.value[lanes.leaves[0, lane], k]
