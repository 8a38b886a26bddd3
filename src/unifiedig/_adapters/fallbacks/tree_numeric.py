"""``fallback="tree_numeric"``: any piecewise constant function, or model with scikit-learn's prediction methods."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from unifiedig._adapters.fallbacks.numeric import NumericFallback
from unifiedig._adapters.fallbacks.predictor import FUNCTION_METHOD, Predictor, is_function
from unifiedig._inputs.columns import to_float_matrix
from unifiedig._ir import (
    AdapterContext,
    Array,
    Bindable,
    ColumnError,
    Outputs,
    RejectedModelError,
    Table,
    TableModel,
    to_dense,
)
from unifiedig._solvers.opaque.scan.function import ScannedFunction

#: scikit-learn subpackages whose estimators may have axis-aligned splits as members of AdaBoost.
_TREE_SUBPACKAGES = ("tree", "ensemble", "dummy", "pipeline")


def translate(model: BaseEstimator, context: AdapterContext) -> TableModel | Bindable:
    predictor = Predictor(model, _select_method(model), context.options)
    _require_axis_aligned(predictor.owner)
    takes_nan = not type(model).__module__.startswith("sklearn.") or get_tags(model).input_tags.allow_nan

    def build_function(call: Callable[[Array], Array], n_features: int, outputs: Outputs) -> ScannedFunction:
        return ScannedFunction(
            call, n_features, outputs.output_count, context.options.tree_grid_size, context.options.tree_max_refine
        )

    return NumericFallback(
        predictor, partial(_to_dense_floats, takes_nan=takes_nan), build_function
    ).build_translation()


def _to_dense_floats(table: Table, takes_nan: bool) -> Array:
    for j, dtype in enumerate(table.dtypes if isinstance(table, pd.DataFrame) else ()):
        if isinstance(dtype, pd.CategoricalDtype):
            raise ColumnError(
                j,
                "contains categories, which fallback='tree_numeric' cannot scan; encode it as numbers, "
                "or pass fallback='black_box'.",
            )
    return to_dense(to_float_matrix(table, missing=takes_nan))


def _require_axis_aligned(model: BaseEstimator) -> None:
    name = type(model).__name__
    if _has_native_categories(model):
        raise ValueError(
            f"This {name} has native categorical features, and fallback='tree_numeric' would interpolate between "
            "their codes. Pass fallback='black_box', or encode them as numeric columns before fitting."
        )
    is_adaboost = name in ("AdaBoostClassifier", "AdaBoostRegressor")
    estimator_type = type(model.estimators_[0] if is_adaboost else model)
    package = estimator_type.__module__.split(".")[:2]
    if package == ["sklearn", "neighbors"] or (
        is_adaboost and package[0] == "sklearn" and package[1] not in _TREE_SUBPACKAGES
    ):
        raise RejectedModelError(
            f"fallback='tree_numeric' needs a model that jumps at thresholds of single features, and a "
            f"{estimator_type.__name__} does not, so its jumps belong to no feature in particular."
        )


def _has_native_categories(model: BaseEstimator) -> bool:
    booster = getattr(model, "booster_", model)
    return bool(
        np.any(getattr(model, "is_categorical_", None))
        or "c" in (getattr(model, "feature_types", None) or ())
        or (hasattr(booster, "pandas_categorical") and booster.params.get("categorical_column"))
        or getattr(model, "get_cat_feature_indices", list)()
    )


def _select_method(model: BaseEstimator) -> str:
    if is_function(model):
        return FUNCTION_METHOD
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method):
            return method
    if not hasattr(model, "predict") or (isinstance(model, BaseEstimator) and is_classifier(model)):
        raise RejectedModelError(
            f"This {type(model).__name__} has no numeric output: fallback='tree_numeric' needs a regressor's "
            "predict, or a classifier's decision_function or predict_proba."
        )
    return "predict"
