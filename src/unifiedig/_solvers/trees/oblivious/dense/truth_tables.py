"""The results of lookups for each state of their combination's tests, as one bit each.

A *comparison* is a distinct (combination, statistic, rank). Its truth table depends on a path only through the hashed
categories, so a state that takes all of them from one endpoint is looked up once per endpoint. Only the *mixed* states
are looked up for each path.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import BLOCK_LANES, gather_like, load_block, store, where
from unifiedig._solvers.trees.dense.crossings import EndpointPairs
from unifiedig._solvers.trees.oblivious.hashes import Statistics, find_bin_offset
from unifiedig._solvers.trees.oblivious.packet import PackedTrees

#: A word of a truth table has ``2 ** WORD_SHIFT`` bits.
WORD_SHIFT = 5
WORD_BITS = 1 << WORD_SHIFT
_BASELINE, _ROW = range(2)


class TruthLayout(NamedTuple):
    statistics: Statistics  # its members index the tests that combinations read
    member_count: int
    hashed_members: Array  # (hashed members, 2) the member and its index in `Tests.columns`
    comparisons: Array  # (comparisons, 3) statistic, rank and first word, sorted by combination
    comparison_bounds: Array  # (combinations + 1,)
    word_count: int
    #: (states, 2) Combinations, each with a state of its members. The hashed ones are all 0, all 1, or mixed.
    baseline_states: Array
    row_states: Array
    mixed_states: Array


class TruthTables(NamedTuple):
    fixed_words: Array  # (blocks, words, BLOCK_LANES) the bits that depend only on the endpoint
    varying_words: Array
    words: Array  # (words, BLOCK_LANES) for the current block
    results: Array  # (2, members, BLOCK_LANES) each member's result in state 0 and in state 1
    bin_offsets: Array  # (BLOCK_LANES,)


def build_truth_layout(packed: PackedTrees, test_columns: Array) -> tuple[TruthLayout, Array, Array]:
    """Return the layout, and the first word and the word count (lookups,) of each lookup's truth table."""
    combinations = packed.statistics.combinations
    member_tests, members = np.unique(packed.statistics.members, return_inverse=True)
    is_hashed = packed.tests["is_hash"][member_tests]
    lookups = np.column_stack([packed.lookups[name] for name in ("combination", "statistic", "rank")])
    comparisons, lookup_comparisons = np.unique(lookups, axis=0, return_inverse=True)
    state_counts = 1 << combinations["size"].astype(np.int64)
    word_counts = -(-state_counts[comparisons[:, 0]] // WORD_BITS)
    first_words = word_counts.cumsum() - word_counts

    member_combination = np.arange(len(combinations)).repeat(combinations["size"])
    member_bits = 1 << np.arange(len(members)) - combinations["first_member"][member_combination]
    hash_masks = np.bincount(member_combination, member_bits * is_hashed[members], len(combinations)).astype(np.int64)
    combination = np.arange(len(combinations)).repeat(state_counts)
    state = np.arange(len(combination)) - (state_counts.cumsum() - state_counts)[combination]
    states = np.column_stack([combination, state])
    is_baseline = state & hash_masks[combination] == 0
    is_row = ~state & hash_masks[combination] == 0
    layout = TruthLayout(
        packed.statistics._replace(members=members.astype(np.int32)),
        len(member_tests),
        np.column_stack([np.flatnonzero(is_hashed), test_columns[member_tests[is_hashed]]]),
        np.column_stack([comparisons[:, 1:], first_words]),
        comparisons[:, 0].searchsorted(np.arange(len(combinations) + 1)),
        int(word_counts.sum()),
        states[is_baseline],
        states[is_row],
        states[~is_baseline & ~is_row],
    )
    return layout, first_words[lookup_comparisons], word_counts[lookup_comparisons]


def build_truth_tables(layout: TruthLayout, pairs: EndpointPairs) -> TruthTables:
    """Allocate the buffers, and look up the states that depend on only one endpoint."""
    shape = layout.word_count, BLOCK_LANES
    tables = TruthTables(
        np.zeros((len(pairs.fixed.left_lanes), *shape), np.int32),
        np.zeros((len(pairs.varying.left_lanes), *shape), np.int32),
        np.empty(shape, np.int32),
        np.zeros((2, layout.member_count, BLOCK_LANES), np.int32),
        np.zeros(BLOCK_LANES, np.int32),
    )
    tables.results[_ROW] = 1
    members, columns = layout.hashed_members.T
    for endpoints, words, is_row in (
        (pairs.fixed, tables.fixed_words, pairs.is_row_fixed),
        (pairs.varying, tables.varying_words, not pairs.is_row_fixed),
    ):
        states = layout.row_states if is_row else layout.baseline_states
        for first, block_words in zip(range(0, endpoints.size, BLOCK_LANES), words, strict=True):
            tables.results[:, members] = endpoints.values[columns, first : first + BLOCK_LANES]
            lane_count = min(BLOCK_LANES, endpoints.size - first)
            _look_up_states(layout, states, tables.results, tables.bin_offsets, lane_count, block_words)
    return tables


@kernel(_nrt=False)
def _look_up_states(
    layout: TruthLayout, states: Array, results: Array, bin_offsets: Array, lane_count: int, words: Array
) -> None:
    """Set the bits of `states` in the first `lane_count` lanes of `words` (words, BLOCK_LANES)."""
    statistics = layout.statistics
    for index in range(len(states)):
        combination = states[index, 0]
        state = states[index, 1]
        for lane in range(BLOCK_LANES):
            is_valid = lane < lane_count
            bin_offsets[lane] = (
                find_bin_offset(statistics, combination, results, lane, state) if is_valid else bin_offsets[0]
            )
        bit = np.int32(1 << state % WORD_BITS)
        for comparison in range(layout.comparison_bounds[combination], layout.comparison_bounds[combination + 1]):
            offset = (layout.comparisons[comparison, 2] + state // WORD_BITS) * BLOCK_LANES
            word = load_block(words, offset)
            bins = gather_like(word, statistics.bins[layout.comparisons[comparison, 0] :], bin_offsets, 0)
            store(words, offset, word | where(bins > layout.comparisons[comparison, 1], bit, 0))


@inline
def fill_truth_tables(layout: TruthLayout, pairs: EndpointPairs, index: int, block: int, tables: TruthTables) -> None:
    """Fill `tables.words` for the paths between the fixed endpoint `index` and a block of the varying ones."""
    for word in range(layout.word_count):
        fixed_word = tables.fixed_words[index // BLOCK_LANES, word, index % BLOCK_LANES]
        store(tables.words, word * BLOCK_LANES, load_block(tables.varying_words[block, word], 0) | fixed_word)
    fixed_side = _ROW if pairs.is_row_fixed else _BASELINE
    for hashed in range(len(layout.hashed_members)):
        member = layout.hashed_members[hashed, 0]
        column = layout.hashed_members[hashed, 1]
        for lane in range(BLOCK_LANES):
            tables.results[fixed_side, member, lane] = pairs.fixed.values[column, index]
            tables.results[1 - fixed_side, member, lane] = pairs.varying.values[column, block * BLOCK_LANES + lane]
    lane_count = min(BLOCK_LANES, pairs.varying.size - block * BLOCK_LANES)
    _look_up_states(layout, layout.mixed_states, tables.results, tables.bin_offsets, lane_count, tables.words)
