"""Convert oblivious trees to the arrays that their dense kernel reads."""

from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from unifiedig._ir import Array
from unifiedig._solvers.trees.dense.crossings import Tests
from unifiedig._solvers.trees.nodes import NODE_DTYPE
from unifiedig._solvers.trees.oblivious.dense.truth_tables import TruthLayout, build_truth_layout
from unifiedig._solvers.trees.oblivious.packet import PackedTrees

#: The workspace has a row for each subset of a tree's slots.
_MAX_SLOTS = 12
#: Bounds on the mean number of categorical and binary features in a tree. With fewer, `sweep` meets few ties and is as
#: fast. With more, its ties have fewer players, since it counts them for each path and not for a whole block.
_MIN_SWITCHING_FEATURES = 0.8
_MAX_SWITCHING_FEATURES = 6


class DenseTrees(NamedTuple):
    tests: Tests  # each column has an accumulator
    hash_tests: Array  # the indices of the tests on hashed categories
    #: Records: those of `PackedTrees.trees`, and n_numeric_slots, categorical_bits and hash_bits.
    trees: Array
    slots: Array  # records: test, bit, feature_mask, accumulator; each tree's numeric slots come first
    lookups: Array  # records: bit, first_member, size, first_word, word_count
    member_bits: Array
    truth_layout: TruthLayout
    leaf_values: Array  # (outputs, leaves)
    shapley_weights: Array  # `compute_shapley_weights`
    max_slots: int


def is_dense_kernel_faster(packed: PackedTrees, switches: Array) -> bool:
    """Return whether the dense kernel accepts `packed`, and is expected to be faster than that of `sweep`.

    `switches` (columns,) marks the columns that usually switch at the midpoint.
    """
    slots = packed.slots
    if not len(slots) or packed.trees["n_slots"].max() > _MAX_SLOTS:
        return False
    is_first_of_feature = slots["feature_mask"] & slots["bit"] - 1 == 0
    feature_count = np.count_nonzero(is_first_of_feature & switches[packed.tests["column"][slots["test"]]])
    return bool(_MIN_SWITCHING_FEATURES <= feature_count / len(packed.trees) <= _MAX_SWITCHING_FEATURES)


def pack_dense_trees(packed: PackedTrees, categorical: Array) -> DenseTrees:
    """`categorical` (columns,) marks the columns that always switch at the midpoint, including the hashed ones."""
    records = np.zeros(len(packed.tests), NODE_DTYPE)
    for name in "effective_threshold", "threshold", "missing_left":
        records[name] = packed.tests[name]
    columns, records["column"] = np.unique(packed.tests["column"], return_inverse=True)

    tree_count = len(packed.trees)
    tree = np.arange(tree_count).repeat(packed.trees["n_slots"])
    slot_tests = packed.tests[packed.slots["test"]]
    is_categorical = categorical[slot_tests["column"]]
    trees = _append_fields(
        packed.trees,
        n_numeric_slots=np.bincount(tree, ~is_categorical, tree_count),
        categorical_bits=np.bincount(tree, packed.slots["bit"] * is_categorical, tree_count),
        hash_bits=np.bincount(tree, packed.slots["bit"] * slot_tests["is_hash"], tree_count),
    )
    slots = _append_fields(packed.slots, accumulator=records["column"][packed.slots["test"]])

    truth_layout, first_words, word_counts = build_truth_layout(packed, records["column"])
    sizes = packed.statistics.combinations["size"][packed.lookups["combination"]]
    lookups = _append_fields(
        packed.lookups[["bit", "first_member"]], size=sizes, first_word=first_words, word_count=word_counts
    )
    return DenseTrees(
        Tests(records, columns.astype(np.uint32), np.zeros(1, np.int32)),
        np.flatnonzero(packed.tests["is_hash"]),
        trees,
        slots[np.lexsort((is_categorical, tree))],
        lookups,
        packed.member_bits,
        truth_layout,
        np.ascontiguousarray(packed.value.T),
        packed.shapley_weights,
        int(trees["n_slots"].max(initial=0)),
    )


def _append_fields(records: Array, **fields: Array) -> Array:
    """Return `records` with further fields, all as int32."""
    fields = {name: records[name] for name in records.dtype.names or ()} | fields
    return unstructured_to_structured(np.column_stack([*fields.values()]).astype(np.int32), names=list(fields))
