"""Shapley values of ties: the one solver for games that are given by their coalition values.

A small game is enumerated. A large one is sampled in rounds of antithetic permutations (each with its reverse, which
is exact for interactions of two players) until its estimated error meets the tolerance. The result for a game depends
on its own coalition values, seed and weight, never on the other games in the call.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS64, TINY, Array, Matrix, Paths, iter_chunks, to_dense
from unifiedig._ir.coalitions import Coalitions

#: Games with at most this many players are always enumerated.
MAX_EXACT_PLAYERS = 12
#: Games with at most this many players are enumerated if sampling would evaluate more coalitions.
_MAX_ENUMERABLE_PLAYERS = 16
#: Tree kernels require the number of permutations in a round to be a multiple of their eight SIMD lanes.
_PILOT_PAIRS = 8
_PAIRS_PER_ROUND = 16
_MAX_ROUNDS = 512
_CACHED_ROUNDS = 16
#: Target for a row's estimated L1 error over its L1 norm.
#: Verification divides by the norm minus the error, and then reports at most 3%.
_RTOL = 0.03 / 1.03
#: The fraction of the L1 norm of individual paths that is assumed to survive cancellation between baselines.
_CANCELLATION_FACTOR = 0.5
#: An error below this fraction of the largest coalition value is rounding, which more permutations do not reduce.
_ROUNDING_RTOL = 1e-11
#: The multipliers and the shift of the SplitMix64 hash.
_HASH_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HASH_SHIFT = np.uint64(31)


class ShapleyValues(NamedTuple):
    values: Array  # (games, players, outputs)
    #: (games,) The square of the estimated L1 error of each game's values. Zero only for an enumerated game.
    variance: Array


class GameBatch(NamedTuple):
    """Games with the same number of players, and the coalitions to evaluate for each."""

    games: Array  # (games,) indices
    coalitions: Coalitions
    #: (games, players) The index that each of a game's players has in `coalitions`; None if it is the same.
    positions: Array | None


def compute_shapley_values(
    evaluate: Callable[[Array, Array], Array],
    is_player: Array,
    n_outputs: int,
    *,
    seeds: Array,
    weights: Array,
    batch_size: int,
) -> ShapleyValues:
    """Compute the Shapley values of games among subsets of the features.

    Parameters
    ----------
    evaluate
        Maps game indices (n,) and boolean memberships (n, coalitions, features) to the coalition values
        (n, coalitions, n_outputs). A feature that is not a player is never a member.
    is_player
        Boolean, (games, features). The result has shape (games, features, n_outputs), with zeros for the others.
    seeds, weights, batch_size
        As in `solve_games`.
    """
    n_games, n_features = is_player.shape
    result = ShapleyValues(np.zeros((n_games, n_features, n_outputs)), np.zeros(n_games))
    player_counts = is_player.sum(axis=1)

    def solve_group(games: Array, n_players: int) -> None:
        features = np.nonzero(is_player[games])[1].reshape(len(games), n_players)

        def evaluate_batch(batch: GameBatch) -> Array:
            members = batch.coalitions.members.T
            by_feature = np.zeros((len(batch.games), n_features, batch.coalitions.count), bool)
            by_player = members if batch.positions is None else members[batch.positions]
            by_feature[np.arange(len(batch.games))[:, None], features[batch.games]] = by_player
            return evaluate(games[batch.games], by_feature.swapaxes(1, 2))

        group = solve_games(
            evaluate_batch, n_players, n_outputs, seeds=seeds[games], weights=weights[games], batch_size=batch_size
        )
        result.values[games[:, None], features] = group.values
        result.variance[games] = group.variance

    for n_players in np.unique(player_counts[player_counts > 0]).tolist():
        solve_group(np.flatnonzero(player_counts == n_players), n_players)
    return result


def solve_games(
    evaluate: Callable[[GameBatch], Array],
    n_players: int,
    n_outputs: int,
    *,
    seeds: Array,
    weights: Array,
    batch_size: int,
) -> ShapleyValues:
    """Compute the Shapley values of games that all have `n_players` players.

    Parameters
    ----------
    evaluate
        Returns the coalition values (games, coalitions, n_outputs) of a batch.
    seeds
        (games,) uint64, from `hash_rows` of the path's endpoints. Different seeds give independent sampling errors.
    weights
        (games,) The weight of each game's path in its row. Errors average out over baselines, so a path with a small
        weight needs fewer permutations. The weight is not applied to the result.
    batch_size
        The maximum number of coalitions, over all games, in one call of `evaluate`. A call has at least one game.
    """
    result = ShapleyValues(np.zeros((len(seeds), n_players, n_outputs)), np.zeros(len(seeds)))
    is_enumerated = np.ones(len(seeds), bool)
    if n_players > MAX_EXACT_PLAYERS:
        is_enumerated = _sample_games(_PermutationSampler(evaluate, seeds, n_players, batch_size), weights, result)
    enumerated = np.flatnonzero(is_enumerated)
    if len(enumerated):
        coalitions, matrix = _build_enumeration(n_players)
        for chunk in iter_chunks(len(enumerated), max(1, batch_size // coalitions.count)):
            games = enumerated[chunk]
            table = evaluate(GameBatch(games, coalitions, None))
            result.values[games] = matrix @ (table - table[:, :1])
    return result


class _PermutationSampler:
    """Samples the players' marginal contributions, averaged over a permutation and its reverse."""

    def __init__(self, evaluate: Callable[[GameBatch], Array], seeds: Array, n_players: int, batch_size: int) -> None:
        self._evaluate = evaluate
        self._n_players = n_players
        self._batch_size = batch_size
        # All games share the permutations, but each assigns its players to them in a random order of its own.
        self._positions = np.argsort(_mix_bits(seeds[:, None] + np.arange(n_players, dtype=np.uint64)), axis=1)

    def draw_samples(self, games: Array, n_pairs: int, seed: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield batches of `games`, their samples (games, n_pairs, players, outputs) and their rounding errors."""
        coalitions = _build_permutations(self._n_players, n_pairs, seed)
        ranks = coalitions.ranks.T
        for chunk in iter_chunks(len(games), max(1, self._batch_size // coalitions.count)):
            batch = games[chunk]
            table = self._evaluate(GameBatch(batch, coalitions, self._positions[batch]))
            by_rank = np.diff(coalitions.split_by_permutation(table), axis=2)
            by_position = by_rank[:, np.arange(len(ranks))[:, None], ranks]
            means = (by_position[:, :n_pairs] + by_position[:, n_pairs:]) / 2
            by_player = means.swapaxes(1, 2)[np.arange(len(batch))[:, None], self._positions[batch]]
            yield batch, by_player.swapaxes(1, 2), _ROUNDING_RTOL * np.abs(table).max(axis=(1, 2))


class _RunningMeans:
    """The means of each game's samples, with their standard errors. `shape` is (games, players, outputs)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._counts = np.zeros((shape[0], 1, 1))
        self._sums = np.zeros(shape)
        self._squared_sums = np.zeros(shape)
        self._rounding = np.zeros(shape[0])

    def add_samples(self, games: Array, samples: Array, rounding: Array) -> None:
        self._counts[games] += samples.shape[1]
        self._sums[games] += samples.sum(axis=1)
        self._squared_sums[games] += np.square(samples).sum(axis=1)
        self._rounding[games] = rounding

    def compute_means(self, games: Array) -> Array:
        return self._sums[games] / self._counts[games]

    def estimate_errors(self, games: Array) -> Array:
        """Return the sum of the standard errors of each game's means, which is at least its rounding error."""
        counts = self._counts[games]
        deviations = np.maximum(self._squared_sums[games] - self._sums[games] ** 2 / counts, 0)
        return np.maximum(np.sqrt(deviations / (counts * (counts - 1))).sum(axis=(1, 2)), self._rounding[games])

    def compute_error_ratios(self, games: Array, rtol: Array) -> Array:
        """Return each game's estimated error divided by its tolerance, for relative tolerances `rtol` (games,)."""
        norms = np.abs(self.compute_means(games)).sum(axis=(1, 2))
        return np.nan_to_num(self.estimate_errors(games) / (rtol * norms + self._rounding[games] + TINY))


def _sample_games(sampler: _PermutationSampler, weights: Array, result: ShapleyValues) -> Array:
    """Fill `result` with sampled estimates, except for the games that are cheaper to enumerate. Return their mask.

    A pilot sample sets the number of rounds and is then discarded. Stopping on the samples that are averaged would
    bias the mean, and a bias does not average out over baselines. The later check only catches a misleading pilot.
    """
    n_games, n_players, _ = result.values.shape
    games = np.arange(n_games)
    pilot = _RunningMeans(result.values.shape)
    estimate = _RunningMeans(result.values.shape)
    # The pilot and the first round share one evaluation, since trees are traversed once for all permutations.
    for batch, samples, rounding in sampler.draw_samples(games, _PILOT_PAIRS + _PAIRS_PER_ROUND, seed=0):
        pilot.add_samples(batch, samples[:, :_PILOT_PAIRS], rounding)
        estimate.add_samples(batch, samples[:, _PILOT_PAIRS:], rounding)

    max_rtol = _RTOL / np.sqrt(np.clip(weights, EPS64, 1))
    planned_rtol = np.maximum(_CANCELLATION_FACTOR * max_rtol, _RTOL)
    planned_pairs = _PILOT_PAIRS * pilot.compute_error_ratios(games, planned_rtol) ** 2
    is_enumerated = np.zeros(n_games, bool)
    if n_players <= _MAX_ENUMERABLE_PLAYERS:
        is_enumerated = 2 * planned_pairs * (n_players + 1) >= 1 << n_players

    sampled = active = games[~is_enumerated]
    for completed_rounds in range(1, _MAX_ROUNDS):
        is_planned = planned_pairs[active] > completed_rounds * _PAIRS_PER_ROUND
        active = active[is_planned | (estimate.compute_error_ratios(active, max_rtol[active]) > 1)]
        if not len(active):
            break
        for batch, samples, rounding in sampler.draw_samples(active, _PAIRS_PER_ROUND, seed=completed_rounds):
            estimate.add_samples(batch, samples, rounding)

    result.values[sampled] = estimate.compute_means(sampled)
    result.variance[sampled] = estimate.estimate_errors(sampled) ** 2
    return is_enumerated


@lru_cache(maxsize=_CACHED_ROUNDS)
def _build_permutations(n_players: int, n_pairs: int, seed: int) -> Coalitions:
    """Return the prefixes of `n_pairs` random permutations, followed by those of their reverses."""
    ranks = np.random.default_rng(seed).permuted(np.tile(np.arange(n_players), (n_pairs, 1)), axis=1)
    return Coalitions(np.vstack([ranks, n_players - 1 - ranks]).T.astype(np.int32, order="C"))


@lru_cache(maxsize=_MAX_ENUMERABLE_PLAYERS)
def _build_enumeration(n_players: int) -> tuple[Coalitions, Array]:
    """Return all coalitions, and the matrix (players, coalitions) that maps their values to Shapley values."""
    coalitions = Coalitions(np.empty((n_players, 0), np.int32))
    sizes = coalitions.members.sum(axis=1)
    weights = compute_shapley_weights(n_players + 1)
    matrix = np.where(coalitions.members.T, weights[sizes, n_players - sizes], -weights[n_players - sizes, sizes])
    return coalitions, np.ascontiguousarray(matrix)


def compute_shapley_weights(size: int) -> Array:
    """Return the (size, size) table with ``(a - 1)! b! / (a + b)!`` at [a, b], and zero for a = 0.

    If a term counts when `a` players are present and `b` are absent, each of the former gains the fraction [a, b] of
    it and each of the latter loses [b, a]. Tree kernels apply this rule to each leaf.
    """
    a = np.arange(1.0, size)[:, None]
    b = np.arange(1.0, size)
    return np.vstack([np.zeros(size), np.cumprod(np.hstack([1 / a, b / (a + b)]), axis=1)])


def hash_rows(points: Array) -> Array:
    """Hash each row of `points` (n, columns) to a uint64. A path's seed is the sum of its two endpoints' hashes."""
    # Adding zero normalizes -0.0, and NaN has several bit patterns.
    bits = np.nan_to_num(np.asarray(points, float) + 0.0, nan=np.pi).view(np.uint64)
    return _mix_bits(bits + np.arange(points.shape[1], dtype=np.uint64)).sum(axis=1)


def hash_paths(paths: Paths) -> Array:
    """Return the seed (paths,) of each path. A missing value counts as NaN, whatever number stands for it."""

    def hash_endpoints(points: Matrix, is_missing: Array | None) -> Array:
        return hash_rows(to_dense(points) if is_missing is None else np.where(is_missing, np.nan, to_dense(points)))

    row_hashes = paths.expand_rows(hash_endpoints(paths.rows, paths.rows_missing))
    return row_hashes + paths.expand_baselines(hash_endpoints(paths.baselines, paths.baselines_missing))


def _mix_bits(bits: Array) -> Array:
    for multiplier in _HASH_MULTIPLIERS:
        bits = (bits ^ (bits >> _HASH_SHIFT)) * multiplier
    return bits ^ (bits >> _HASH_SHIFT)
