"""The packed forest that kernels read, and the decision rule of a split."""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline, portable
from unifiedig._numba.simd import Vector, gather, truncate, where

NODE_DTYPE = np.dtype(
    [("effective_threshold", "f8"), ("threshold", "f8")]
    + [(name, "i4") for name in ("left", "right", "word", "n_words", "tree")]
    + [("column", "u4"), ("feature", "u4")]
    + [("missing_left", "?"), ("repeats", "?")],  # repeats: an ancestor splits on the same feature
    align=True,
)


class PackedForest(NamedTuple):
    nodes: Array  # records of `NODE_DTYPE`
    value: Array  # (nodes, leaf outputs)
    roots: Array
    output: Array
    split_counts: Array  # (trees,)
    category_words: Array  # the category sets, as concatenated bitsets
    shapley_weights: Array  # `compute_shapley_weights`
    depth: int
    cost: float
    categorical: Array  # (columns,)
    has_single_split: Array  # all splits on the column have the same threshold


def list_split_columns(forest: PackedForest) -> Array:
    """Return the column (splits,) of each split."""
    return forest.nodes["column"][forest.nodes["left"] >= 0]


@portable
def has_category(category_words: Array, word: int, n_words: int, code: float) -> bool:
    """Return whether the bitset of `n_words` words at index `word` of `category_words` contains `code`."""
    return 0 <= code < 32 * n_words and (category_words[word + (int(code) >> 5)] >> (int(code) & 31)) & 1 != 0


@inline
def is_routed_left(trees: PackedForest, node: Record, x: float) -> bool:
    if x != x:
        return node.missing_left
    if node.n_words:
        return has_category(trees.category_words, node.word, node.n_words, x)
    return x <= node.effective_threshold


@inline
def compute_left_mask(category_words: Array, node: Record, x: Vector) -> Vector:
    """Apply `is_routed_left` to each lane of `x`."""
    left = x <= node.effective_threshold
    if node.n_words:
        in_range = (x >= 0) & (x < 32 * node.n_words)
        code = truncate(where(in_range, x, 0))
        left = in_range & ((gather(category_words, (code >> 5) + node.word) >> (code & 31)) & 1 != 0)
    return where(x != x, node.missing_left, left)
