"""Tables of coalition values at a tie, to which kernels add a tree one `CoalitionTerm` at a time."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.coalitions import Coalitions
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANE_NUMBERS, LANES, count_bits, load, store, where


def sum_terms(table: Array, coalitions: Coalitions) -> Array:
    """Convert `table` (ties, coalitions, outputs), as filled by `add_term`, to coalition values. It is overwritten."""
    if coalitions.is_exhaustive:
        _sum_over_subsets(table)
        return table
    return coalitions.split_by_permutation(table).cumsum(axis=2).reshape(table.shape)


class CoalitionTerm(NamedTuple):
    """An amount added to each coalition that includes some players and excludes others. Kernels reuse one instance."""

    player_indices: Array  # only the first `n_term_players` entries are used
    is_present: Array  # by player index: whether the coalition must include that player
    amount: Array  # (leaf outputs,)
    offsets: Array  # (2, permutations) scratch buffer

    @classmethod
    def allocate_buffers(cls, coalitions: Coalitions, output_count: int) -> "CoalitionTerm":
        n_players, n_permutations = coalitions.ranks.shape
        offsets = np.empty((2, n_permutations), np.int32)
        return cls(np.empty(n_players, np.int32), np.empty(n_players, bool), np.empty(output_count), offsets)


@inline
def add_term(table: Array, tie: int, output: int, term: CoalitionTerm, n_term_players: int, ranks: Array) -> None:
    """Add `term` to `table` (ties, coalitions, outputs) at index `tie`, starting at index `output`.

    `ranks` is `Coalitions.ranks` (players, permutations), which has no columns if coalitions are enumerated.
    """
    if ranks.shape[1]:
        _add_to_permutations(table, tie, output, term, n_term_players, ranks)
    else:
        _add_to_subsets(table, tie, output, term, n_term_players)


@inline
def _add_to_subsets(table: Array, tie: int, output: int, term: CoalitionTerm, n_term_players: int) -> None:
    """Add `term` to a table of coefficients of a polynomial in the players, where an absent player is ``1 - x``."""
    present = absent = 0
    for i in range(n_term_players):
        player = term.player_indices[i]
        present |= np.int64(term.is_present[player]) << player
        absent |= np.int64(not term.is_present[player]) << player
    subset = 0
    step = 0
    while True:
        # The subsets come in binary order, so each has as many members as `step` has bits.
        sign = 1.0 - 2.0 * (count_bits(step) & 1)
        for k in range(len(term.amount)):
            table[tie, present | subset, output + k] += sign * term.amount[k]
        subset = (subset - absent) & absent
        step += 1
        if not subset:
            return


@inline
def _add_to_permutations(
    table: Array, tie: int, output: int, term: CoalitionTerm, n_term_players: int, ranks: Array
) -> None:
    """Add `term` to a table of each permutation's marginal contributions.

    The term applies from the rank of its last present player to the rank of its first absent player. The
    number of permutations must be a multiple of `LANES`.
    """
    n_players, n_permutations = ranks.shape
    output_count = table.shape[2]
    has_absent_player = False
    for first in range(0, n_permutations, LANES):
        start = load(LANE_NUMBERS, 0) & 0
        stop = start + (n_players + 1)
        for i in range(n_term_players):
            player = np.uint32(term.player_indices[i])
            size = load(ranks, player * n_permutations + first) + 1
            start = where(term.is_present[player], where(size > start, size, start), start)
            stop = where(term.is_present[player], stop, where(size < stop, size, stop))
            has_absent_player |= not term.is_present[player]
        offsets = (load(LANE_NUMBERS, 0) + first) * (n_players + 1)
        store(term.offsets, first, (offsets + start) * output_count)
        store(term.offsets, n_permutations + first, (offsets + where(stop > start, stop, start)) * output_count)
    for k in range(len(term.amount)):
        amount = term.amount[k]
        first = tie * table.shape[1] * output_count + output + k
        for permutation in range(n_permutations):
            table.flat[first + term.offsets[0, permutation]] += amount
        for permutation in range(n_permutations if has_absent_player else 0):
            table.flat[first + term.offsets[1, permutation]] -= amount


@kernel(_nrt=False)
def _sum_over_subsets(table: Array) -> None:
    """Replace each coalition's entry by the sum over its subsets, in place (the zeta transform)."""
    n_ties, n_coalitions, output_count = table.shape
    for tie in range(n_ties):
        bit = 1
        while bit < n_coalitions:
            for block in range(0, n_coalitions, 2 * bit):
                for coalition in range(block, block + bit):
                    for k in range(output_count):
                        table[tie, coalition + bit, k] += table[tie, coalition, k]
            bit *= 2
