"""Functions shared by the adapters of all estimators with scikit-learn's interface."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from unifiedig._inputs.category_codes import build_multilabel_error
from unifiedig._inputs.columns import build_identity_encoding
from unifiedig._inputs.native_input import to_native_input
from unifiedig._ir import Array, Encoding, Function, Outputs, RejectedModelError, Table, TableModel, Verifier
from unifiedig._ir.outputs import OutputKind


def require_fitted(model: BaseEstimator) -> None:
    check_is_fitted(model, msg="model is an unfitted %(name)s; call its fit method before explaining it.")


def get_feature_names(model: BaseEstimator) -> tuple[str, ...] | None:
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else tuple(map(str, names))


def is_multilabel(model: BaseEstimator) -> bool:
    """Return whether a fitted classifier has several targets."""
    target_type = getattr(getattr(model, "_label_binarizer", None), "y_type_", "")
    return target_type.startswith("multilabel") or np.ndim(model.classes_[0]) > 0


def require_binary_labels(model: BaseEstimator) -> None:
    for target, classes in enumerate(model.classes_):
        if np.size(classes) > 2:
            has_members = hasattr(model, "estimators_") and not hasattr(model, "n_outputs_")
            hint = f"Explain its estimators_[{target}]" if has_members else "Fit a classifier for it"
            raise RejectedModelError(
                f"Target {target} of this {type(model).__name__} has {len(classes)} classes, while several targets are "
                f"explained together only as labels of two classes each. {hint} alone."
            )


def get_class_labels(model: BaseEstimator) -> tuple[Any, ...]:
    if is_multilabel(model):
        raise build_multilabel_error(model)
    return tuple(np.asarray(model.classes_).tolist())


def describe_outputs(model: BaseEstimator, output_count: int, method: str, **fields: Any) -> Outputs:
    """Describe the `output_count` columns that `method` returns. `fields` are passed to `Outputs`."""
    if not is_classifier(model):
        return Outputs("regression", output_count, **fields)
    if is_multilabel(model):
        return Outputs("label_probabilities" if method == "predict_proba" else "label_scores", output_count, **fields)
    kind: OutputKind = "probabilities" if method == "predict_proba" else "scores"
    return Outputs(kind, output_count, get_class_labels(model), **fields)


def copy_silent(model: BaseEstimator) -> Any:
    """Return a shallow copy that predicts silently on the calling thread, since joblib is slow to start."""
    duplicate = copy(model)
    vars(duplicate).update(n_jobs=None, verbose=0)
    return duplicate


def copy_without_feature_names(model: BaseEstimator) -> Any:
    """Return a silent shallow copy that matches columns by position."""
    duplicate = copy_silent(model)
    vars(duplicate).pop("feature_names_in_", None)
    return duplicate


def drop_column_names(table: Table) -> Table:
    return table.set_axis(range(table.shape[1]), axis=1) if isinstance(table, pd.DataFrame) else table


def create_predictor(
    model: BaseEstimator, method: str, prepare: Callable[[Table], Table] = to_native_input
) -> Callable[[Table], Array]:
    """Return a function that calls the model's `method` on ``prepare(table)`` and returns (rows, outputs)."""

    def predict(table: Table) -> Array:
        result = getattr(copy_without_feature_names(model), method)(drop_column_names(prepare(table)))
        return np.asarray(result).reshape(table.shape[0], -1)

    return predict


def has_link(model: BaseEstimator, method: str) -> bool:
    """Return whether `method` returns scores that the model converts to probabilities."""
    return method != "predict_proba" and is_classifier(model) and hasattr(model, "predict_proba")


def build_numeric_model(
    model: BaseEstimator,
    function: Function,
    method: str | None = None,
    encoding: Encoding | None = None,
    prepare: Callable[[Table], Table] = to_native_input,
    **fields: Any,
) -> TableModel:
    """Build the `TableModel` of an estimator on numeric columns.

    Parameters
    ----------
    model
        The fitted estimator.
    function
        The translation, equal to `method`.
    method
        The method that verifies `function`; by default `decision_function` or `predict`.
    encoding
        The map from a table to the inputs of `function`; by default the identity.
    prepare
        Converts a table to the input of `method`.
    **fields
        Passed to `Outputs`.
    """
    method = method or ("decision_function" if is_classifier(model) else "predict")
    return TableModel(
        function,
        encoding or build_identity_encoding(model.n_features_in_),
        Verifier(
            create_predictor(model, method, prepare),
            create_predictor(model, "predict_proba", prepare) if has_link(model, method) else None,
        ),
        describe_outputs(model, function.n_outputs, method, **fields),
        model.n_features_in_,
        get_feature_names(model),
    )
