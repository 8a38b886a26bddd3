"""CatBoost's combinations: statistics that are looked up by the hash of several tests' results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANES

#: CatBoost's multiplier for hashing a combination.
HASH_MULTIPLIER = np.uint64(0x4906BA494954CB65)
#: For a combination of at most this many tests, bin offsets are precomputed for every subset of crossed tests.
_MAX_PRECOMPUTED_TESTS = 6
_COMBINATION_DTYPE = np.dtype([(name, "i4") for name in ("first_member", "size", "default_offset", "first_subset")])


class Combination(NamedTuple):
    tests: Sequence[int]
    keys: Array  # (entries,) uint64
    bins: Array  # (entries + 1, statistics) uint8; the last row is the default for unknown hashes


class Statistics(NamedTuple):
    """All combinations in one hash table. A *bin offset* is the index in `bins` of an entry's first statistic."""

    combinations: Array  # records; `first_subset` is 0, a scratch row, if the offsets are not precomputed
    members: Array  # the combinations' tests, concatenated
    keys: Array  # open-addressed, hash plus combination; its size is a power of two
    bin_offsets: Array  # for each key; 0 marks a free slot
    bins: Array
    n_subsets: int


def pack_statistics(combinations: Sequence[Combination]) -> Statistics:
    records = np.zeros(len(combinations), _COMBINATION_DTYPE)
    members = list[int]()
    keys = [np.empty(0, np.uint64)]
    bin_offsets = [np.empty(0, np.int32)]
    bins = [np.zeros(1, np.uint8)]
    bin_count = 1
    n_subsets = 1
    for combination_index, (tests, combination_keys, combination_bins) in enumerate(combinations):
        row_offsets = np.arange(bin_count, bin_count + combination_bins.size, combination_bins.shape[1], dtype=np.int32)
        is_precomputed = len(tests) <= _MAX_PRECOMPUTED_TESTS
        records[combination_index] = len(members), len(tests), row_offsets[-1], n_subsets * is_precomputed
        members += tests
        keys.append(combination_keys + np.uint64(combination_index))
        bin_offsets.append(row_offsets[:-1])
        bins.append(combination_bins.ravel())
        bin_count = bin_count + combination_bins.size
        n_subsets = n_subsets + (is_precomputed << len(tests))
    table, table_offsets = _build_hash_table(np.concatenate(keys), np.concatenate(bin_offsets))
    # SIMD comparisons are signed, so the uint8 bins are widened to int16.
    return Statistics(
        records, np.array(members, np.int32), table, table_offsets, np.concatenate(bins, dtype="i2"), n_subsets
    )


@kernel()
def _build_hash_table(keys: Array, bin_offsets: Array) -> tuple[Array, Array]:
    size = 2
    while size < 2 * len(keys):
        size *= 2
    table = np.zeros(size, np.uint64)
    table_offsets = np.zeros(size, np.int32)
    for i in range(len(keys)):
        slot = _find_slot(table, table_offsets, keys[i])
        table[slot] = keys[i]
        table_offsets[slot] = bin_offsets[i]
    return table, table_offsets


@inline
def _find_slot(keys: Array, bin_offsets: Array, key: np.uint64) -> np.int64:
    slot = np.int64((key * HASH_MULTIPLIER) >> np.uint64(32)) & (len(keys) - 1)
    while bin_offsets[slot] and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@inline
def find_bin_offset(statistics: Statistics, combination_index: int, results: Array, lane: int, subset: int) -> int:
    """Return a combination's bin offset after the tests in the bitmask `subset` have crossed.

    `results` (2, tests, lanes) holds the test results at the baseline and at the row.
    """
    combination = statistics.combinations[combination_index]
    key = np.uint64(0)
    for j in range(combination.size):
        result = results[subset >> j & 1, statistics.members[combination.first_member + j], lane]
        key = HASH_MULTIPLIER * (key + HASH_MULTIPLIER * np.uint64(np.int64(result)))
    return (
        statistics.bin_offsets[_find_slot(statistics.keys, statistics.bin_offsets, key + np.uint64(combination_index))]
        or combination.default_offset
    )


@kernel(_nrt=False)
def precompute_bin_offsets(statistics: Statistics, results: Array, bin_offsets: Array) -> None:
    """Fill `bin_offsets` (subsets, lanes), only for the subsets of each combination's tests that cross on the path."""
    for combination_index in range(len(statistics.combinations)):
        combination = statistics.combinations[combination_index]
        for lane in range(LANES if combination.first_subset else 0):
            crossing = 0
            for j in range(combination.size):
                test = statistics.members[combination.first_member + j]
                crossing |= (results[0, test, lane] != results[1, test, lane]) << j
            subset = crossing
            while True:
                bin_offsets[combination.first_subset + subset, lane] = find_bin_offset(
                    statistics, combination_index, results, lane, subset
                )
                if not subset:
                    break
                subset = (subset - 1) & crossing
