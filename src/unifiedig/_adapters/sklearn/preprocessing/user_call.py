"""Obtains the final estimator's input from the pipeline's own `predict`, independently of `step_tree`."""

import warnings
from copy import copy
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.pipeline import Pipeline


class _InputProbe(BaseEstimator):
    """Replaces the final estimator, and returns its input as the prediction."""

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> "_InputProbe":
        return self

    def predict(self, X: Any) -> Any:
        return X


def compute_final_input(pipeline: Pipeline, first_step: BaseEstimator | None, data: Any) -> Any:
    """Return what ``pipeline.predict(data)`` passes to the final estimator. `first_step` reads `data`."""
    if isinstance(first_step, DictVectorizer | FeatureHasher) and isinstance(data, pd.DataFrame):
        data = data.to_dict("records")
    with warnings.catch_warnings():
        # A first step that records no columns passes an array on unnamed, although later steps were fitted on frames.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return _replace_final_estimator(pipeline).predict(data.copy())  # A step may work in place.


def _replace_final_estimator(pipeline: Pipeline) -> Pipeline:
    *transformers, (name, final) = pipeline.steps
    result = copy(pipeline)
    result.steps = [
        *transformers,
        (name, _replace_final_estimator(final) if type(final) is Pipeline else _InputProbe()),
    ]
    return result
