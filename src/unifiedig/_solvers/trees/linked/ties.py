"""Attribute a jump of the linked output to the tied features, by their Shapley values in that output."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Function, Jumps, Ties
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.shapley import MAX_EXACT_PLAYERS, GameBatch, ShapleyValues, solve_games
from unifiedig._solvers.trees.linked.timeline import ZERO_RTOL, JumpOrder


class Accumulator(NamedTuple):
    """The destination of the attributions of some paths."""

    row: Array  # (paths,) the index in `values`
    weight: Array  # (paths,)
    values: Array  # (rows, outputs, columns)
    variance: Array  # (rows,) as in `Estimate`

    def select_paths(self, indices: Array | slice) -> "Accumulator":
        return self._replace(row=self.row[indices], weight=self.weight[indices])


class TieEvents(NamedTuple):
    """The times on the paths at which several features cross."""

    path: Array
    first: Array  # an event's jumps are first:last in the `JumpOrder`
    last: Array
    before: Array  # (events, link inputs)
    after: Array


class TieGames(NamedTuple):
    """What defines the cooperative game at each tie of a pass."""

    link: Function
    #: Returns the link inputs (ties, coalitions, link inputs), up to a constant for each tie.
    evaluate_coalitions: Callable[[Ties, Coalitions], Array]
    #: Maps jump indices to non-negative player ids, which are the same in every pass.
    get_player_ids: Callable[[Array], Array]
    #: Returns a seed for each path. It is called only if a tie is sampled.
    compute_seeds: Callable[[], Array]
    row_ids: Array  # (paths,)
    path_weights: Array  # (paths,) in the background, also if `Accumulator.weight` omits them


def attribute_ties(
    games: TieGames, jumps: Jumps, order: JumpOrder, events: TieEvents, accumulator: Accumulator
) -> None:
    """Add the Shapley values of all `events`, and their variance, to `accumulator`."""
    lengths = events.last - events.first
    last = lengths.cumsum(dtype=np.int32)
    jump_indices = order.get_jump_indices(np.arange(last[-1]) + (events.last - last).repeat(lengths))
    ties = Ties(
        events.path,
        order.get_time_indices(events.first),
        last - lengths,
        last,
        jump_indices,
        np.empty(len(jump_indices), np.int32),
    )
    player_counts = _index_players(ties, games.get_player_ids(jump_indices))
    fraction = np.empty(0) if jumps.fraction is None else jumps.fraction
    is_sampled = player_counts.max() > MAX_EXACT_PLAYERS
    seeds = games.compute_seeds() if is_sampled else np.zeros(len(games.row_ids), np.uint64)

    for n_players in np.unique(player_counts).tolist():
        indices = np.flatnonzero(player_counts == n_players)
        group = ties.take(indices)
        values, variance = _solve_ties(games, group, n_players, events.before[indices], events.after[indices], seeds)
        _accumulate_values(group, values, jumps.column, fraction, accumulator)
        if variance.any():
            np.add.at(accumulator.variance, accumulator.row[group.path], accumulator.weight[group.path] ** 2 * variance)


def _solve_ties(
    games: TieGames, ties: Ties, n_players: int, before: Array, after: Array, seeds: Array
) -> ShapleyValues:
    """Solve ties of `n_players` each. `before` and `after` (ties, link inputs) are the link inputs around them."""
    link = games.link
    permuted_indices = np.empty_like(ties.player_index)

    def evaluate(batch: GameBatch) -> Array:
        selected = ties.take(batch.games)
        if batch.positions is not None:
            _permute_players(selected, batch.positions, permuted_indices)
            selected = selected._replace(player_index=permuted_indices)
        inputs = np.ascontiguousarray(games.evaluate_coalitions(selected, batch.coalitions), float)
        anchor_link_inputs(inputs, before.take(batch.games, axis=0), after.take(batch.games, axis=0))
        row_ids = games.row_ids[selected.path].repeat(batch.coalitions.count)
        return link(inputs.reshape(-1, link.n_inputs), row_ids).reshape(*inputs.shape[:2], -1)

    return solve_games(
        evaluate,
        n_players,
        link.n_outputs,
        seeds=seeds[ties.path],
        weights=games.path_weights[ties.path],
        batch_size=compute_batch_size(link.n_inputs, CACHE_ELEMENTS),
    )


@kernel(_nrt=False)
def anchor_link_inputs(inputs: Array, before: Array, after: Array) -> None:
    """Shift `inputs` (ties, coalitions, link inputs) so that the empty and the full coalition lie on the path."""
    n_ties, n_coalitions, input_count = inputs.shape
    for tie in range(n_ties):
        max_magnitude = 0.0
        for k in range(input_count):
            shift = before[tie, k] - inputs[tie, 0, k]
            for coalition in range(n_coalitions):
                value = inputs[tie, coalition, k] + shift
                inputs[tie, coalition, k] = value
                max_magnitude = max(max_magnitude, abs(value))
        for k in range(input_count):
            for coalition in range(n_coalitions):
                if abs(inputs[tie, coalition, k]) < ZERO_RTOL * max_magnitude:
                    inputs[tie, coalition, k] = 0.0
            inputs[tie, 0, k] = before[tie, k]
            inputs[tie, n_coalitions - 1, k] = after[tie, k]


def _index_players(ties: Ties, player_ids: Array) -> Array:
    """Fill `ties.player_index` from `player_ids` (entries,), and return the number of players in each tie."""
    counts = np.zeros(len(ties.path), np.int64)
    index_of = np.empty(player_ids.max() + 1, np.int32)
    _fill_player_indices(ties, player_ids, counts, index_of, np.full(len(index_of), -1))
    return counts


@kernel(_nrt=False)
def _fill_player_indices(ties: Ties, player_ids: Array, counts: Array, index_of: Array, latest_tie: Array) -> None:
    """`index_of` and `latest_tie` are scratch buffers with an entry for each player id."""
    for tie in range(len(ties.path)):
        for entry in range(ties.first[tie], ties.last[tie]):
            player = player_ids[entry]
            if latest_tie[player] != tie:
                latest_tie[player] = tie
                index_of[player] = counts[tie]
                counts[tie] += 1
        if counts[tie] > MAX_EXACT_PLAYERS:
            # A sampled result depends on the indices, and the order of the jumps may depend on the other paths.
            index = 0
            for player_id in range(len(latest_tie)):
                index_of[player_id] = index
                index += latest_tie[player_id] == tie
        for entry in range(ties.first[tie], ties.last[tie]):
            ties.player_index[entry] = index_of[player_ids[entry]]


@kernel(strided=["positions"], _nrt=False)
def _permute_players(ties: Ties, positions: Array, permuted_indices: Array) -> None:
    """Map the player index of each of the ties' entries through `positions` (ties, players)."""
    for tie in range(len(ties.path)):
        for entry in range(ties.first[tie], ties.last[tie]):
            permuted_indices[entry] = positions[tie, ties.player_index[entry]]


@kernel(strided=["values"])
def _accumulate_values(ties: Ties, values: Array, column: Array, fraction: Array, accumulator: Accumulator) -> None:
    """Distribute each player's value in `values` (ties, players, outputs) over the `column` (jumps,) of its jumps.

    `fraction` (jumps,) is a jump's share relative to the player's other jumps in the tie, or empty if all are equal.
    """
    scales = np.empty(values.shape[1])
    has_fractions = len(fraction) > 0
    for tie in range(len(ties.path)):
        row = accumulator.row[ties.path[tie]]
        weight = accumulator.weight[ties.path[tie]]
        for player in range(len(scales)):
            scales[player] = 0
        for entry in range(ties.first[tie], ties.last[tie]):
            scales[ties.player_index[entry]] += fraction[ties.jump[entry]] if has_fractions else 1.0
        for player in range(len(scales)):
            scales[player] = weight / scales[player]
        for entry in range(ties.first[tie], ties.last[tie]):
            jump = ties.jump[entry]
            player = ties.player_index[entry]
            scale = scales[player] * (fraction[jump] if has_fractions else 1.0)
            for k in range(values.shape[2]):
                accumulator.values[row, k, column[jump]] += scale * values[tie, player, k]
