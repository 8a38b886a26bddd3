"""Coalition values of a forest: its output at a tie for each subset of the tied players that has crossed."""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array, Jumps, Paths, Ties
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.paths import MIDPOINT
from unifiedig._numba.kernels import inline, kernel
from unifiedig._solvers.trees.coalition_terms import CoalitionTerm, add_term, sum_terms
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.endpoints import PathEndpoints, build_path_endpoints, get_endpoint_indices
from unifiedig._solvers.trees.nodes import PackedForest, is_routed_left

_NO_PLAYER = -1


class _SearchState(NamedTuple):
    """Scratch buffers for the depth-first search of one tree."""

    player_index_of: Array  # (features,) at the current tie
    is_assigned: Array  # an ancestor split has fixed whether this player has crossed
    pending_children: Array  # (players,) for each such split, its child on the row's side


def compute_coalition_values(
    trees: PackedForest, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions, n_outputs: int
) -> Array:
    """Return the coalition values (ties, coalitions, n_outputs), up to a constant for each tie.

    Trees without a jump at a tie are constant there, and are skipped.
    """
    endpoints = build_path_endpoints(paths, trees.categorical, trees.has_single_split)
    n_players = coalitions.n_players
    search = _SearchState(
        np.full(paths.rows.shape[1], _NO_PLAYER), np.zeros(n_players, bool), np.empty(n_players, np.int64)
    )
    table = np.zeros((len(ties.path), coalitions.count, n_outputs))
    term = CoalitionTerm.allocate_buffers(coalitions, trees.value.shape[1])
    _add_trees(trees, endpoints, jumps.node_index, jumps.amount, ties, coalitions.ranks, search, term, table)
    return sum_terms(table, coalitions)


@kernel(strided=["amounts"], _nrt=False)
def _add_trees(
    trees: PackedForest,
    endpoints: PathEndpoints,
    nodes: Array,
    amounts: Array,
    ties: Ties,
    ranks: Array,
    search: _SearchState,
    term: CoalitionTerm,
    table: Array,
) -> None:
    """Add the terms of every tree to `table`. `nodes` and `amounts` are indexed by jump.

    A tie's jumps are grouped by tree, and the last jump of each tree belongs to the split nearest to its root.
    """
    for tie in range(len(ties.path)):
        entry = ties.first[tie]
        last = ties.last[tie]
        for i in range(entry, last):
            search.player_index_of[trees.nodes[nodes[ties.jump[i]]].feature] = ties.player_index[i]

        while entry < last:
            first = entry
            player = ties.player_index[entry]
            has_one_player = True
            tree = trees.nodes[nodes[ties.jump[entry]]].tree
            while entry < last and trees.nodes[nodes[ties.jump[entry]]].tree == tree:
                has_one_player &= ties.player_index[entry] == player
                entry += 1
            if not has_one_player:
                _add_leaves(trees, endpoints, nodes[ties.jump[entry - 1]], ties, tie, ranks, search, term, table)
                continue
            term.player_indices[0] = player
            term.is_present[player] = True
            for k in range(len(term.amount)):
                term.amount[k] = 0.0
                for i in range(first, entry):
                    term.amount[k] += amounts[ties.jump[i], k]
            add_term(table, tie, trees.output[tree], term, np.int64(1), ranks)

        for i in range(ties.first[tie], last):
            search.player_index_of[trees.nodes[nodes[ties.jump[i]]].feature] = _NO_PLAYER


@inline
def _add_leaves(
    trees: PackedForest,
    endpoints: PathEndpoints,
    subtree_root: int,
    ties: Ties,
    tie: int,
    ranks: Array,
    search: _SearchState,
    term: CoalitionTerm,
    table: Array,
) -> None:
    """Add one term per leaf below `subtree_root`, visiting both children of each split on a tied player."""
    row, baseline = get_endpoint_indices(endpoints, ties.path[tie])
    output = trees.output[trees.nodes[subtree_root].tree]
    index = np.int64(subtree_root)
    n_term_players = np.int64(0)
    while True:
        while trees.nodes[index].left >= 0:
            node = trees.nodes[index]
            baseline_child, row_child, time_index = _compute_crossing(trees, node, endpoints, row, baseline)
            player = search.player_index_of[node.feature]
            crossed = time_index < ties.time_index[tie]
            if baseline_child != row_child and time_index == ties.time_index[tie] and player != _NO_PLAYER:
                if not search.is_assigned[player]:
                    term.player_indices[n_term_players] = player
                    search.pending_children[n_term_players] = row_child
                    search.is_assigned[player] = True
                    term.is_present[player] = False
                    n_term_players += 1
                crossed = term.is_present[player]
            index = row_child if crossed else baseline_child

        for k in range(len(term.amount)):
            term.amount[k] = trees.value[index, k]
        add_term(table, tie, output, term, n_term_players, ranks)

        while n_term_players and term.is_present[term.player_indices[n_term_players - 1]]:
            n_term_players -= 1
            search.is_assigned[term.player_indices[n_term_players]] = False
        if not n_term_players:
            return
        term.is_present[term.player_indices[n_term_players - 1]] = True
        index = search.pending_children[n_term_players - 1]


@inline
def _compute_crossing(
    trees: PackedForest, node: Record, endpoints: PathEndpoints, row: int, baseline: int
) -> tuple[int, int, int]:
    """Return the baseline's child of `node`, the row's child, and the time index of the crossing."""
    start_value = endpoints.baselines[baseline, node.column]
    end_value = endpoints.rows[row, node.column]
    baseline_child = node.left if is_routed_left(trees, node, start_value) else node.right
    row_child = node.left if is_routed_left(trees, node, end_value) else node.right
    if is_midpoint_switch(
        endpoints.baseline_switch_codes[baseline, node.column], endpoints.row_switch_codes[row, node.column]
    ):
        return baseline_child, row_child, MIDPOINT
    return baseline_child, row_child, compute_crossing_time(node.threshold, start_value, end_value)
