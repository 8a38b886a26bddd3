"""The dense kernel for oblivious trees, on random trees that reach all of its cases."""

from dataclasses import replace
from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.oracle import compute_step_oracle
from unifiedig._ir import Paths
from unifiedig._solvers.trees.oblivious import sweep
from unifiedig._solvers.trees.oblivious.dense.attribution import attribute_dense_trees
from unifiedig._solvers.trees.oblivious.hashes import HASH_MULTIPLIER, Combination
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees

SEEDS = st.integers(0, 10**6)
VALUE_COUNT = 4
#: The first columns are hashed categories, with one test each. The others are small integers.
HASH_COUNT = 2
COLUMN_COUNT = 5
TEST_COUNT = 14
STATISTIC_COUNT = 2


def make_combination(rng, tests):
    """Return random statistics for most of the combinations of the results of `tests`."""
    results = np.array(list(product(*(range(VALUE_COUNT if test < HASH_COUNT else 2) for test in tests))), np.uint64)
    keys = np.zeros(len(results), np.uint64)
    for result in results.T:
        keys = HASH_MULTIPLIER * (keys + HASH_MULTIPLIER * result)
    keys = np.unique(keys[rng.random(len(keys)) < 0.9])
    return Combination(tests, keys, rng.integers(4, size=(len(keys) + 1, STATISTIC_COUNT), dtype=np.uint8))


def make_trees(rng, tree_count, output_count):
    # The last truth table has several words.
    members = [0, 1], [2, 0], [0, 3, 1], [4, 5, 1, 6, 7, 8, 9]
    depths = rng.integers(5, size=tree_count)
    depths[0] = 3
    signal = rng.integers(HASH_COUNT, TEST_COUNT + len(members), size=depths.sum())
    is_lookup = signal >= TEST_COUNT
    statistic, rank = rng.integers([STATISTIC_COUNT, 3], size=(len(signal), 2)).T * is_lookup
    threshold = rng.integers(2 * VALUE_COUNT - 2, size=TEST_COUNT) / 2
    return ObliviousTrees(
        n_inputs=COLUMN_COUNT,
        bias=np.zeros(output_count),
        column=np.r_[:HASH_COUNT, rng.integers(HASH_COUNT, COLUMN_COUNT, size=TEST_COUNT - HASH_COUNT)],
        effective_threshold=threshold,
        threshold=threshold,
        missing_left=rng.random(TEST_COUNT) < 0.5,
        is_hash=np.arange(TEST_COUNT) < HASH_COUNT,
        combinations=[make_combination(rng, tests) for tests in members],
        depths=depths,
        levels=np.c_[signal, statistic, rank],
        value=rng.normal(size=((1 << depths).sum(), output_count)),
    )


def make_paths(rng, row_count, baseline_count):
    points = rng.integers(VALUE_COUNT, size=(row_count + baseline_count, COLUMN_COUNT)).astype(float)
    points[:, HASH_COUNT:][rng.random((len(points), COLUMN_COUNT - HASH_COUNT)) < 0.1] = np.nan
    return Paths(points[:row_count], points[row_count:], rng.dirichlet(np.ones(baseline_count)), np.arange(row_count))


def attribute_densely(trees, paths):
    switch_codes = paths.compute_switch_codes(trees._is_categorical, trees._has_single_split)
    return attribute_dense_trees(trees._dense_trees, paths, switch_codes)


@given(SEEDS, st.sampled_from([(1, 2), (2, 1)]))
def test_values_match_the_oracle_from_either_fixed_endpoint(seed, shape):
    rng = np.random.default_rng(seed)
    trees = make_trees(rng, 6, 2)
    paths = make_paths(rng, *shape)
    expected = compute_step_oracle(trees, paths.rows, paths.baselines, paths.weights, categorical=range(HASH_COUNT))
    assert_allclose(attribute_densely(trees, paths).swapaxes(1, 2), expected, atol=1e-12)


@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.integers(1, 3), st.booleans())
def test_values_match_the_sweep_kernel(seed, row_count, baseline_count, output_count, per_path):
    rng = np.random.default_rng(seed)
    trees = make_trees(rng, 20, output_count)
    paths = replace(make_paths(rng, row_count, baseline_count), per_path=per_path)
    expected = paths.reduce(sweep.attribute_paths(trees._packed, trees._build_endpoints(paths)))
    assert_allclose(attribute_densely(trees, paths), expected, atol=1e-12)
