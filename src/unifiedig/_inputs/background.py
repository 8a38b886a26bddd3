"""A background with its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.alignment import align_rows
from unifiedig._ir import Array
from unifiedig._ir.arrays import to_host


@dataclass(frozen=True, eq=False)
class Background:
    """The baselines that an explainer uses. Another explainer can take it as its background."""

    #: In the container type that the user passed.
    rows: Any
    #: One for each row, summing to one.
    weights: Array
    #: The estimated relative L1 distance of the values from the whole background's; 0 if no row was left out.
    error: float = 0.0


def split_background(
    background: Any, weights: Any, get_row_labels: Callable[[Any], pd.Index | None]
) -> tuple[Any, Any]:
    """Split an object with `rows` and `weights`, such as CBaseline's, and return the rows and a copy of the weights.

    Weights in a pandas object are matched with the index labels that `get_row_labels` returns for the rows.
    """
    is_frame = hasattr(type(background), "columns") or isinstance(background, pd.Series)
    if not is_frame and hasattr(background, "rows") and hasattr(background, "weights"):
        if weights is not None:
            raise ValueError("background carries its own weights, so leave out baseline_weights.")
        # Drop uniform weights: the number of baselines in a tensor may depend on the shape of X.
        is_uniform = isinstance(background, Background) and not np.ptp(background.weights)
        weights = None if is_uniform else background.weights
        background = background.rows
    if weights is None:
        return background, None
    weights = align_rows(weights, get_row_labels(background), "baseline_weights", "background")
    try:
        return background, np.array(to_host(weights)).astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError("baseline_weights must be real numbers, one for each row of background.") from error


def normalize_weights(weights: Array | None, n_baselines: int) -> Array:
    """Validate `weights` and return them with shape (n_baselines,) and sum 1; uniform if None."""
    if weights is None:
        return np.full(n_baselines, 1 / n_baselines)
    if weights.shape != (n_baselines,):
        raise ValueError(
            f"baseline_weights has shape {weights.shape} but background has {n_baselines} rows; give one weight a row."
        )
    invalid_indices = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(invalid_indices):
        raise ValueError(
            f"baseline_weights must be finite and not negative, "
            f"but weight {invalid_indices[0]} is {weights[invalid_indices[0]]}."
        )
    if not weights.any():
        raise ValueError("baseline_weights are all zero; give at least one row a positive weight.")
    scaled = weights / weights.max()  # The unscaled sum could overflow.
    return scaled / scaled.sum()
