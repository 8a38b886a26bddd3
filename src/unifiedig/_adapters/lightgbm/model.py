"""Reads the trees of LightGBM's text model format."""

from typing import NamedTuple

import numpy as np

from unifiedig._inputs.category_codes import find_set_bits
from unifiedig._ir import Array, RejectedModelError, UnsupportedModelError
from unifiedig._solvers.trees.forest import Forest

#: LightGBM treats values up to this magnitude as zero.
ZERO_THRESHOLD = float(np.float32(1e-35))
#: The `missing_type` codes of a numeric split; 0 means no missing value handling.
_MISSING_ZERO = 1
_MISSING_NAN = 2


class ModelText(NamedTuple):
    header: dict[str, str]
    trees: list[dict[str, str]]
    #: The training parameters, a line ``[name: value]`` for each.
    parameters: str

    def concatenate_field(self, field: str, dtype: type) -> Array:
        return np.fromstring(" ".join(tree[field] for tree in self.trees).strip(), dtype, sep=" ")


def parse_model_text(text: str) -> ModelText:
    body, _, parameters = text.partition("\nend of trees")
    header, *trees = (dict(line.partition("=")[::2] for line in part.split("\n")) for part in body.split("\nTree="))
    return ModelText(header, trees, parameters)


def read_forest(text: ModelText) -> tuple[Forest, bool]:
    """Return the raw score's forest, with split nodes before leaves, and whether zero is treated as missing."""
    if any(tree.get("is_linear") == "1" for tree in text.trees):
        raise RejectedModelError(
            "This LightGBM model has linear_tree=True, so it is discontinuous and piecewise linear, which no solver "
            "supports. Refit it without linear_tree."
        )
    n_leaves = text.concatenate_field("num_leaves", int)
    n_splits = n_leaves - 1
    first_split = n_splits.cumsum() - n_splits
    first_leaf = n_splits.sum() + n_leaves.cumsum() - n_leaves

    def read_children(field: str) -> Array:
        child = text.concatenate_field(field, int)
        return np.where(child < 0, first_leaf.repeat(n_splits) + ~child, first_split.repeat(n_splits) + child)

    def append_leaves(split_values: Array, leaf_fill: float = 0) -> Array:
        return np.concatenate([split_values, np.full(n_leaves.sum(), leaf_fill, split_values.dtype)])

    decision_type = text.concatenate_field("decision_type", int)
    threshold = text.concatenate_field("threshold", float)
    categorical = decision_type & 1 > 0
    default_left = decision_type & 2 > 0
    missing_type = decision_type >> 2 & 3
    effective_threshold = np.where(
        np.abs(threshold) <= ZERO_THRESHOLD,
        np.where(threshold < 0, np.nextafter(-ZERO_THRESHOLD, -1), ZERO_THRESHOLD),
        threshold,
    )
    output_count = int(text.header["num_tree_per_iteration"])
    value = text.concatenate_field("leaf_value", float) / count_averaged_rounds(text)
    forest = Forest(
        n_inputs=int(text.header["max_feature_idx"]) + 1,
        bias=np.zeros(output_count),
        roots=np.where(n_splits > 0, first_split, first_leaf),
        output=np.arange(len(text.trees)) % output_count,
        left=append_leaves(read_children("left_child"), -1),
        right=append_leaves(read_children("right_child"), -1),
        column=append_leaves(text.concatenate_field("split_feature", int)),
        effective_threshold=append_leaves(effective_threshold),
        threshold=append_leaves(threshold),
        # A split without missing value handling treats NaN as zero.
        missing_left=append_leaves(~categorical & np.where(missing_type > 0, default_left, effective_threshold >= 0)),
        value=np.concatenate([np.zeros(len(decision_type)), value])[:, None],
        categories=_read_category_sets(
            text, np.flatnonzero(categorical), threshold[categorical].astype(int), first_split
        ),
    )
    return forest, _is_zero_missing(text, set(np.unique(missing_type[~categorical]).tolist()))


def count_averaged_rounds(text: ModelText) -> int:
    """Return the number of rounds that random-forest mode averages the raw score over; 1 in other modes."""
    return len(text.trees) // int(text.header["num_tree_per_iteration"]) if "average_output" in text.header else 1


def _read_category_sets(text: ModelText, nodes: Array, bitset_indices: Array, first_split: Array) -> dict[int, Array]:
    """Return the category codes of each of `nodes`. A categorical split's threshold indexes its tree's bitsets."""
    tree_indices = (first_split.searchsorted(nodes, side="right") - 1).tolist()
    fields = "cat_boundaries", "cat_threshold"
    bitsets = {k: [np.array(text.trees[k][field].split(), np.uint32) for field in fields] for k in set(tree_indices)}
    sets = {}
    for node, bitset_index, tree_index in zip(nodes.tolist(), bitset_indices.tolist(), tree_indices, strict=True):
        bounds, words = bitsets[tree_index]
        sets[node] = find_set_bits(words[bounds[bitset_index] : bounds[bitset_index + 1]])
    return sets


def _is_zero_missing(text: ModelText, missing_types: set[int]) -> bool:
    if missing_types >= {_MISSING_ZERO, _MISSING_NAN}:
        raise UnsupportedModelError("Only some trees of this LightGBM model use zero_as_missing; train them all alike.")
    return _MISSING_ZERO in missing_types or (
        _MISSING_NAN not in missing_types and "[zero_as_missing: 1]" in text.parameters
    )
