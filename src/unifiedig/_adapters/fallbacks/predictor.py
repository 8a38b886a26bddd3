"""Calls an opaque function or estimator. Shared by the fallbacks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClusterMixin, RegressorMixin

from unifiedig._inputs.steps.row_independence import RowIndependenceCheck
from unifiedig._inputs.steps.rows import Rows
from unifiedig._ir import (
    Array,
    Options,
    Table,
)
from unifiedig._ir.adapter import has_prediction_method

#: The `method` of a plain function.
FUNCTION_METHOD = "__call__"


def is_function(model: Any) -> bool:
    return callable(model) and not has_prediction_method(model)


def is_regressor(model: Any) -> bool:
    """Return whether the model declares itself a regressor."""
    final = get_final_estimator(model)
    return getattr(final, "_estimator_type", None) == "regressor" or isinstance(final, RegressorMixin)


@dataclass(frozen=True)
class Predictor:
    """A prediction method of a model."""

    model: Any
    method: str
    options: Options

    def __post_init__(self) -> None:
        if self.options.attribute_after is not None:
            raise ValueError(
                f"attribute_after names a step or layer, but a fallback calls this {self.name} whole; leave it out."
            )

    @property
    def name(self) -> str:
        return "function" if self.method == FUNCTION_METHOD else type(self.model).__name__

    @property
    def owner(self) -> Any:
        """The estimator of a bound method, which defines the input columns; otherwise the model itself."""
        return getattr(self.model, "__self__", self.model)

    @cached_property
    def classes(self) -> Any:
        if self.method == FUNCTION_METHOD:
            return None
        final = get_final_estimator(self.model)
        if self.method == "predict" and isinstance(final, ClusterMixin):
            return np.unique(final.labels_)  # Cluster indices are class labels.
        classes = getattr(self.model, "classes_", None)
        # A CatBoost regressor has an empty `classes_`.
        return classes if classes is not None and len(classes) else None

    @property
    def _has_classes_for_each_label(self) -> bool:
        return self.classes is not None and np.ndim(self.classes[0]) > 0

    def __call__(self, rows: Rows) -> Array:
        """Return the method's result for `rows`, of shape (rows, ...), with class labels one-hot encoded."""
        n_rows = np.shape(rows)[0]
        result = getattr(self.model, self.method)(rows)
        if self.method == "predict_proba" and isinstance(result, list) and self._has_classes_for_each_label:
            # A binary target gives one output; a multiclass target gives one per class.
            result = np.hstack(
                [probabilities[:, 1:] if probabilities.shape[1] == 2 else probabilities for probabilities in result]
            )
        result = np.asarray(result.detach() if hasattr(result, "detach") else result)
        if n_rows > 1 and result.shape[:1] != (n_rows,):
            raise ValueError(f"It returned shape {result.shape} for {n_rows} rows.")
        if self.method == "predict" and self.classes is not None and result.size == n_rows:
            # Without scores or probabilities, the predicted class has probability 1.
            return (result.reshape(-1, 1) == np.asarray(self.classes)).astype(float)
        may_be_binary = self.classes is None or len(self.classes) == 2
        if self.method == "predict_proba" and result.size == n_rows and may_be_binary:
            return np.column_stack([1 - result, result])
        if result.dtype == object and pd.api.types.infer_dtype(result.ravel()) == "floating":
            return result.astype(float)
        return result

    def predict_matrix(self, rows: Rows) -> Array:
        return self(rows).reshape(np.shape(rows)[0], -1).astype(float)

    def try_predict(self, rows: Rows) -> Array | None:
        """Return `predict_matrix(rows)`, or None if the model rejects `rows` with any exception."""
        with suppress(Exception), np.errstate(all="ignore"):
            return self.predict_matrix(rows)
        return None

    def run_trial(self, rows: Rows, input_description: str, hint: str = "") -> Array:
        """Call the model on `rows`; on failure raise `ValueError` with `input_description` and `hint`."""
        try:
            with np.errstate(all="ignore"):
                return self(rows)
        except Exception as error:
            raise ValueError(
                f"This {self.name} failed on {input_description}: {error}\n"
                f"It must take a table and give one result for each row.{hint}"
            ) from error

    def build_row_check(self, predict: Callable[[Table], Array]) -> RowIndependenceCheck:
        return RowIndependenceCheck(
            predict, f"This {self.name}", "Compute its statistics once, from the training data."
        )


def get_final_estimator(model: Any) -> Any:
    """Return the final estimator inside nested pipelines and hyperparameter searches."""
    while hasattr(model, "best_estimator_") or hasattr(model, "steps"):
        model = model.best_estimator_ if hasattr(model, "best_estimator_") else model.steps[-1][1]
    return model
