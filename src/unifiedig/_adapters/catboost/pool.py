"""Converts a `Pool` back to a table."""

import catboost
import numpy as np
import pandas as pd

from unifiedig._ir import Table

_HINT = "Pass the data frame, array or sparse matrix from which it was built."


def convert_pool(data: catboost.Pool, argument: str) -> Table:
    """Return the rows of `data`, as a data frame if it has feature names. `argument` names it in messages."""
    if data.is_quantized():
        raise TypeError(f"{argument} is a quantized Pool, which stores bins; expected feature values. {_HINT}")
    indices = data.get_cat_feature_indices() + data.get_text_feature_indices() + data.get_embedding_feature_indices()
    if indices:
        raise TypeError(
            f"{argument} is a Pool with categorical, text or embedding features at indices {sorted(indices)}; CatBoost "
            f"returns the data only of a Pool whose features are all numeric. {_HINT}"
        )
    if np.size(data.get_baseline()):
        raise ValueError(
            f"{argument} is a Pool with a baseline; expected one with features only. Build it without baseline, and "
            "pass the baseline of X as offset= when calling the explainer."
        )
    names = data.get_feature_names()
    return pd.DataFrame(data.get_features(), columns=names) if any(names) else data.get_features()
