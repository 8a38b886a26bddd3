"""The Shapley solver, on games whose values are known in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unifiedig._solvers.shapley import compute_shapley_values, hash_rows

FEATURE_COUNT = 30
_RNG = np.random.default_rng(0)
#: The game is a sum of unanimity games, each of which divides its dividend equally among its members.
CARRIERS = _RNG.permuted(np.arange(FEATURE_COUNT) < _RNG.integers(1, 6, size=(150, 1)), axis=1)
DIVIDENDS = _RNG.normal(size=(len(CARRIERS), 2))


def evaluate(games, members):
    return (members @ CARRIERS.T.astype(float) == CARRIERS.sum(axis=1)) @ DIVIDENDS


def compute_expected(is_player):
    is_reachable = ~(CARRIERS & ~is_player).any(axis=1)
    return (CARRIERS / CARRIERS.sum(axis=1, keepdims=True))[is_reachable].T @ DIVIDENDS[is_reachable]


def solve_masks(is_player, *, first_seed=0, weight=1.0, batch_size=10_000):
    seeds = hash_rows(first_seed + np.arange(len(is_player))[:, None])
    weights = np.full(len(seeds), weight)
    return compute_shapley_values(evaluate, is_player, 2, seeds=seeds, weights=weights, batch_size=batch_size)


def draw_masks(player_counts):
    return np.random.default_rng(1).permuted(np.arange(FEATURE_COUNT) < np.c_[player_counts], axis=1)


def test_small_games_are_exact():
    is_player = draw_masks(range(13))
    result = solve_masks(is_player)
    assert_allclose(result.values, [compute_expected(mask) for mask in is_player], atol=1e-12)
    assert not result.variance.any()


def test_large_games_meet_tolerance_and_estimate_their_error():
    is_player = draw_masks([13, 14, 16, 17, 20, 25, 30, 30])
    result = solve_masks(is_player)
    expected = np.array([compute_expected(mask) for mask in is_player])
    estimates = np.sqrt(result.variance)
    assert (estimates <= 0.03 * np.abs(result.values).sum(axis=(1, 2))).all()
    assert (np.abs(result.values - expected).sum(axis=(1, 2)) <= 2 * estimates + 1e-10).all()
    assert (estimates[3:] > 0).all()
    assert_allclose(result.values.sum(axis=1), expected.sum(axis=1), atol=1e-10)


def test_errors_of_different_seeds_average_out():
    game_count = 100
    result = solve_masks(np.ones((game_count, FEATURE_COUNT), bool), weight=1 / game_count)
    expected = compute_expected(np.ones(FEATURE_COUNT, bool))
    estimate = np.sqrt(result.variance.sum()) / game_count
    assert np.abs(result.values.mean(axis=0) - expected).sum() < 1.5 * estimate < 1.5 * 0.03 * np.abs(expected).sum()


@pytest.mark.parametrize("batch_size", [1, 100_000])
def test_result_does_not_depend_on_other_games(batch_size):
    is_player = draw_masks([20, 5, 20, 14, 20])
    together = solve_masks(is_player, weight=0.1, batch_size=batch_size)
    alone = solve_masks(is_player[4:], first_seed=4, weight=0.1)
    assert_allclose(together.values[4], alone.values[0], atol=1e-13)


def test_equal_rows_hash_equally():
    hashes = hash_rows(np.array([[0.0, np.nan, 1], [-0.0, -np.nan, 1], [1, np.nan, 0]]))
    assert_array_equal(hashes == hashes[0], [True, True, False])
