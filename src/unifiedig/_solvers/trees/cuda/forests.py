"""Converts the step functions that the CUDA kernel supports to a `Forest`."""

import numpy as np

from unifiedig._ir import StepFunction
from unifiedig._solvers.trees.forest import Forest, join_trees
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees


def convert_to_forest(function: StepFunction) -> Forest:
    """Return a `Forest` with the same attributions as `function`, or raise `ValueError` if there is none."""
    if isinstance(function, Forest):
        return function
    if not isinstance(function, ObliviousTrees):
        raise ValueError(
            "device='cuda' needs trees that split on single features, but this model's trees read linear combinations "
            "of features or are located numerically. Omit device."
        )
    if function.combinations:
        raise ValueError(
            "device='cuda' does not support CatBoost's statistics of combined categories, which this model uses. "
            "Omit device, or refit the model with max_ctr_complexity=1."
        )
    return _expand_oblivious_trees(function)


def _expand_oblivious_trees(trees: ObliviousTrees) -> Forest:
    """Give each node of each tree its own split. A tree's nodes are ordered by level, then by their leaf index bits."""
    leaf_counts = 1 << trees.depths.astype(np.int64)
    sizes = 2 * leaf_counts - 1
    tree = np.arange(len(sizes)).repeat(sizes)
    position = np.arange(sizes.sum()) - (sizes.cumsum() - sizes)[tree]
    level = np.frexp(position + 1)[1] - 1
    level_size = 1 << level.astype(np.int64)
    leaf_bits = position + 1 - level_size
    is_split = level < trees.depths[tree]

    test = np.zeros(len(tree), int)
    test[is_split] = trees.levels[((trees.depths.cumsum() - trees.depths)[tree] + level)[is_split], 0]
    return join_trees(
        sizes,
        left=np.where(is_split, position + level_size, -1),
        right=position + 2 * level_size,
        n_inputs=trees.n_inputs,
        bias=trees.bias,
        output=np.zeros(len(sizes), int),
        column=trees.column[test],
        effective_threshold=trees.effective_threshold[test],
        threshold=trees.threshold[test],
        missing_left=trees.missing_left[test],
        value=trees.value[(leaf_counts.cumsum() - leaf_counts)[tree] + leaf_bits],
        source=trees.source,
        categorical=trees.categorical,
    )
