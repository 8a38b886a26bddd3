"""Finds the features that act within a short span of a path, by moving only some of them across it."""

from functools import lru_cache
from itertools import combinations, count, islice
from math import comb
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.memory import compute_batch_size
from unifiedig._solvers.opaque.scan.lines import PathEvaluator, Spans
from unifiedig._solvers.shapley import MAX_EXACT_PLAYERS, ShapleyValues, compute_shapley_values

#: Results of `identify_features` other than a feature's index.
NO_FEATURE = -2
SEVERAL_FEATURES = -1
#: Shapley values are sums of many outputs, so they are compared at this multiple of the outputs' rounding.
_SHAPLEY_NOISE_FACTOR = 16


class Attributions(NamedTuple):
    """Jumps found in `spans`, one entry for each feature that acts in a span."""

    spans: Spans
    feature: Array
    amount: Array  # (entries, outputs)
    #: The squared L1 error of a sampled tie, divided between its entries.
    variance: Array


def identify_features(evaluator: PathEvaluator, spans: Spans) -> Array:
    """Return the only feature that acts in each span, `NO_FEATURE` or `SEVERAL_FEATURES`.

    The probes separate every ordered pair of features, so two jumps are detected even if they cancel.
    """
    result = np.empty(len(spans.line), int)
    codes = _build_separating_codes(evaluator.is_moving.shape[1])
    for batch in iter_chunks(len(result), compute_batch_size(codes.size)):
        result[batch] = _decode_probes(evaluator, spans.select(batch), codes)
    return result


@lru_cache(maxsize=8)
def _build_separating_codes(feature_count: int) -> Array:
    """Return (probes, features) bool in which no feature's probes are a subset of another's (a Sperner family)."""
    probe_count = next(n for n in count(2) if comb(n, n // 2) >= feature_count)
    members = np.array(list(islice(combinations(range(probe_count), probe_count // 2), feature_count)))
    codes = np.zeros((probe_count, feature_count), bool)
    codes[members, np.arange(feature_count)[:, None]] = True
    return codes


def _decode_probes(evaluator: PathEvaluator, spans: Spans, codes: Array) -> Array:
    outputs = evaluator.evaluate_coalitions(
        spans, np.broadcast_to(codes[:, None], (len(codes), len(spans.line), codes.shape[1]))
    )
    is_before = spans.are_equal(outputs, spans.before)
    is_after = spans.are_equal(outputs, spans.after)
    result = np.where(is_before.all(axis=0) & ~spans.has_changed, NO_FEATURE, SEVERAL_FEATURES)

    # A feature that acts alone produces its own code: the new output in its probes, and the old one in the others.
    matches = is_after.T.astype(float) @ codes + is_before.T.astype(float) @ ~codes == len(codes)
    decoded = np.flatnonzero(spans.has_changed & matches.any(axis=1))
    if len(decoded):
        part = spans.select(decoded)
        alone, others = evaluator.evaluate_coalitions(part, np.stack([matches[decoded], ~matches[decoded]]))
        confirmed = decoded[part.are_equal(alone, part.after) & part.are_equal(others, part.before)]
        result[confirmed] = matches[confirmed].argmax(axis=1)
    return result


def solve_ties(evaluator: PathEvaluator, spans: Spans) -> Attributions:
    """Return the Shapley values of the features that act together in each span."""
    is_moving = evaluator.is_moving[spans.line]
    is_player = _find_acting_features(evaluator, spans)
    is_likely = is_player | (evaluator.is_discrete[spans.line] & spans.contains_midpoint[:, None])
    is_player = np.where(is_likely.sum(axis=1, keepdims=True) <= MAX_EXACT_PLAYERS, is_likely, is_player)
    is_player = np.where(is_player.sum(axis=1, keepdims=True) <= MAX_EXACT_PLAYERS, is_player, is_moving)
    values, variance = _solve_games(evaluator, spans, is_player)

    # A feature may act only in some coalitions. The game then depends on the side that the non-players are on.
    partial = np.flatnonzero((is_player != is_moving).any(axis=1))
    other_values, _ = _solve_games(evaluator, spans.select(partial), is_player[partial], non_players_cross=True)
    tolerance = _SHAPLEY_NOISE_FACTOR * spans.noise[partial]
    residual = (spans.after - spans.before - values.sum(axis=1))[partial]
    difference = np.maximum(np.abs(values[partial] - other_values).max(axis=1), np.abs(residual))
    inconsistent = partial[(difference > tolerance).any(axis=1)]
    is_player[inconsistent] = is_moving[inconsistent]
    values[inconsistent], variance[inconsistent] = _solve_games(
        evaluator, spans.select(inconsistent), is_moving[inconsistent]
    )

    span, feature = np.nonzero(is_player)
    return Attributions(
        spans.select(span), feature, values[span, feature], variance[span] / is_player.sum(axis=1)[span]
    )


def _find_acting_features(evaluator: PathEvaluator, spans: Spans) -> Array:
    """Return (spans, features) bool: whether the feature changes the output when it crosses first or last."""
    is_acting = np.zeros((len(spans.line), evaluator.is_moving.shape[1]), bool)
    span, feature = np.nonzero(evaluator.is_moving[spans.line])
    for batch in iter_chunks(len(span), compute_batch_size(is_acting.shape[1])):
        part = spans.select(span[batch])
        is_probed = feature[batch, None] == np.arange(is_acting.shape[1])
        alone, others = evaluator.evaluate_coalitions(part, np.stack([is_probed, ~is_probed]))
        is_acting[span[batch], feature[batch]] = ~(
            part.are_equal(alone, part.before) & part.are_equal(others, part.after)
        )
    return is_acting


def _solve_games(
    evaluator: PathEvaluator, spans: Spans, is_player: Array, non_players_cross: bool = False
) -> ShapleyValues:
    def evaluate_coalitions(games: Array, members: Array) -> Array:
        crossed = members | ~is_player[games, None] if non_players_cross else members
        return evaluator.evaluate_coalitions(spans.select(games), crossed.swapaxes(0, 1)).swapaxes(0, 1)

    return compute_shapley_values(
        evaluate_coalitions,
        is_player,
        spans.before.shape[1],
        seeds=evaluator.compute_seeds(spans.line),
        weights=evaluator.weights[spans.line],
        batch_size=compute_batch_size(is_player.shape[1]),
    )
