"""Ties with too many players to enumerate. Their terms are collected from many packets, and solved together."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Function, Paths
from unifiedig._ir.memory import BATCH_ELEMENTS, CACHE_ELEMENTS, compute_batch_size
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import count_trailing_zeros
from unifiedig._solvers.shapley import MAX_EXACT_PLAYERS, GameBatch, hash_paths, solve_games
from unifiedig._solvers.trees.coalition_terms import CoalitionTerm, add_term, sum_terms
from unifiedig._solvers.trees.linked.packets.crossings import PACKET_SIZE
from unifiedig._solvers.trees.linked.packets.events import NO_TERM, TERM_DTYPE, EventSums
from unifiedig._solvers.trees.linked.packets.tiles import Tile, remove_bits
from unifiedig._solvers.trees.linked.ties import Accumulator, anchor_link_inputs

#: The collected ties are solved when their terms fill the memory budget.
_MAX_COLLECTED_TERMS = BATCH_ELEMENTS * np.dtype(float).itemsize // TERM_DTYPE.itemsize
#: Odd multipliers that spread a term's `present`, `absent` and `output` over the high bits of its hash.
_HASH_MULTIPLIERS = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB
_HASH_SHIFT = 40
_EMPTY = -1


class _Games(NamedTuple):
    ties: Array  # (ties,) records of `TIE_DTYPE`, whose `path` indexes the solver's paths
    before: Array  # (ties, link inputs)
    after: Array
    term_counts: Array  # (ties,)
    terms: Array  # records of `TERM_DTYPE`, concatenated in the order of the ties


class LargeTieSolver:
    """Adds the Shapley values of the large ties of `paths` to `accumulator`."""

    def __init__(self, link: Function, paths: Paths, accumulator: Accumulator) -> None:
        self._link = link
        self._paths = paths
        self._accumulator = accumulator
        self._parts: list[_Games] = []

    def collect_ties(self, tile: Tile, tie_indices: slice, first_path: int, sums: EventSums) -> None:
        """Copy the large ones of ``tile.ties[tie_indices]``, which belong to the packet in `sums`.

        `first_path` is the index of the tile's first path.
        """
        is_large = tile.ties["player_count"][tie_indices] > MAX_EXACT_PLAYERS
        if not is_large.any():
            return
        ties = tile.ties[tie_indices][is_large]
        ties["path"] += first_path
        max_counts = sums.term_counts[ties["path"] % PACKET_SIZE] + ties["player_count"] * len(sums.amounts)
        terms = np.empty(max_counts.sum(), TERM_DTYPE)
        term_counts = np.empty(len(ties), np.int64)
        hash_table = np.empty(2 << int(max_counts.max()).bit_length(), np.int32)
        _copy_terms(ties, sums, hash_table, terms, term_counts)
        before, after = (np.ascontiguousarray(tile.entries[:, ties["entry"] - offset].T) for offset in (1, 0))
        self._parts.append(_Games(ties, before, after, term_counts, terms[: term_counts.sum()].copy()))
        if sum(len(part.terms) for part in self._parts) > _MAX_COLLECTED_TERMS:
            self.solve_ties()

    def solve_ties(self) -> None:
        """Solve and discard the collected ties."""
        if not self._parts:
            return
        games = _Games(*(np.concatenate(field, dtype=field[0].dtype) for field in zip(*self._parts, strict=True)))
        self._parts = []
        seeds = hash_paths(self._paths)
        player_counts = games.ties["player_count"]
        for player_count in np.unique(player_counts).tolist():
            self._solve_group(games, np.flatnonzero(player_counts == player_count), player_count, seeds)

    def _solve_group(self, games: _Games, indices: Array, player_count: int, seeds: Array) -> None:
        link = self._link
        path = games.ties["path"][indices]
        row_ids = self._paths.expand_rows(self._paths.row_ids)[path]
        term_bounds = np.r_[0, games.term_counts.cumsum()]

        def evaluate(batch: GameBatch) -> Array:
            ties = indices[batch.games]
            positions = np.tile(np.arange(player_count), (len(ties), 1)) if batch.positions is None else batch.positions
            table = np.zeros((len(ties), batch.coalitions.count, link.n_inputs))
            term = CoalitionTerm.allocate_buffers(batch.coalitions, 1)
            _add_terms(games.terms, term_bounds, ties, positions, batch.coalitions.ranks, term, table)
            inputs = sum_terms(table, batch.coalitions)
            anchor_link_inputs(inputs, games.before[ties], games.after[ties])
            outputs = link(inputs.reshape(-1, link.n_inputs), row_ids[batch.games].repeat(batch.coalitions.count))
            return outputs.reshape(*inputs.shape[:2], -1)

        values, variance = solve_games(
            evaluate,
            player_count,
            link.n_outputs,
            seeds=seeds[path],
            weights=self._paths.expand_baselines(self._paths.weights)[path],
            batch_size=compute_batch_size(link.n_inputs, CACHE_ELEMENTS),
        )
        row = self._accumulator.row[path]
        weight = self._accumulator.weight[path]
        features = games.ties["features"][indices, :player_count]
        np.add.at(self._accumulator.values.swapaxes(1, 2), (row[:, None], features), weight[:, None, None] * values)
        np.add.at(self._accumulator.variance, row, weight**2 * variance)


@kernel(_nrt=False)
def _copy_terms(ties: Array, sums: EventSums, hash_table: Array, terms: Array, term_counts: Array) -> None:
    """Fill `terms` and `term_counts` with the amounts and terms of `ties`, adding up those with equal players."""
    count = 0
    for i in range(len(ties)):
        tie = ties[i]
        lane = tie.path % PACKET_SIZE
        first = count
        for slot in range(len(hash_table)):
            hash_table[slot] = _EMPTY
        remaining = np.int64(tie.players)
        for player in range(tie.player_count):
            for k in range(len(sums.amounts)):
                amount = sums.amounts[k, lane, tie.rank + count_trailing_zeros(remaining)]
                count = _merge_term(hash_table, terms, count, 1 << player, np.int64(0), k, amount)
            remaining &= remaining - 1
        index = sums.first_term[lane, tie.rank]
        while index != NO_TERM:
            term = sums.terms[lane, index]
            present = remove_bits(np.int64(term.present), np.int64(tie.null_players))
            absent = remove_bits(np.int64(term.absent), np.int64(tie.null_players))
            count = _merge_term(hash_table, terms, count, present, absent, np.int64(term.output), term.amount)
            index = term.next
        term_counts[i] = count - first


@inline
def _merge_term(
    hash_table: Array, terms: Array, count: int, present: int, absent: int, output: int, amount: float
) -> int:
    """Add `amount` to the term with these fields, appending it to ``terms[:count]`` if new. Return the new count."""
    slot = present * _HASH_MULTIPLIERS[0] + absent * _HASH_MULTIPLIERS[1] + output * _HASH_MULTIPLIERS[2] >> _HASH_SHIFT
    while True:
        slot &= len(hash_table) - 1
        is_new = hash_table[slot] == _EMPTY
        term = terms[np.uint64(count if is_new else hash_table[slot])]
        if is_new:
            hash_table[slot] = count
            term.present = present
            term.absent = absent
            term.output = output
            term.amount = amount
            return count + 1
        if (term.present == present) & (term.absent == absent) & (term.output == output):
            term.amount += amount
            return count
        slot += 1


@kernel(strided=["positions"], _nrt=False)
def _add_terms(
    terms: Array, term_bounds: Array, ties: Array, positions: Array, ranks: Array, scratch: CoalitionTerm, table: Array
) -> None:
    """Add the terms of `ties` (games,) to `table` (games, coalitions, outputs). The others are as in `GameBatch`."""
    for game in range(len(ties)):
        for i in range(term_bounds[ties[game]], term_bounds[ties[game] + 1]):
            term = terms[np.uint64(i)]
            players = np.int64(term.present | term.absent)
            player_count = 0
            while players:
                player = count_trailing_zeros(players)
                players &= players - 1
                scratch.player_indices[player_count] = positions[game, player]
                scratch.is_present[positions[game, player]] = term.present >> player & 1
                player_count += 1
            scratch.amount[0] = term.amount
            add_term(table, game, np.int64(term.output), scratch, player_count, ranks)
