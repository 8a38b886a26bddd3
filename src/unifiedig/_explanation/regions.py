"""Resolves an array of integer labels, as passed to `Explanation.group`, to a mapping from features to regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.frames import match_columns
from unifiedig._ir import Matrix
from unifiedig._ir.arrays import to_host


def resolve_labels(
    labels: Any, feature_shape: tuple[int, ...], feature_names: Sequence[str] | None
) -> tuple[list[str], Matrix]:
    """Return the distinct `labels` in ascending order as names, and a CSR indicator array (features, regions).

    A Series is matched to `feature_names` by label.
    """
    if isinstance(labels, pd.Series) and feature_names is not None:
        labels = labels.iloc[match_columns(tuple(map(str, labels.index)), feature_names, "groups", "the feature names")]
    array = np.asarray(to_host(labels))
    if array.dtype.kind not in "biu":
        raise TypeError(
            f"groups is an array of {array.dtype}; expected a dict from each group's name to its features, or an "
            "array of integer labels."
        )
    if array.shape != feature_shape:
        raise ValueError(
            f"groups has shape {array.shape}; expected {feature_shape}, one integer label for each feature of a row."
        )
    distinct, region_indices = np.unique(array.ravel(), return_inverse=True)
    matrix = sparse.csr_array((np.ones(array.size), (np.arange(array.size), region_indices)))
    return [str(label) for label in distinct], matrix
