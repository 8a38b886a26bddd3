"""``fallback="finite_difference"``: any smooth function, or model with scikit-learn's prediction methods."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, DensityMixin, is_classifier
from sklearn.feature_selection import SelectorMixin
from sklearn.multiclass import OneVsOneClassifier
from sklearn.svm import SVC, NuSVC

from unifiedig._adapters.fallbacks.numeric import NumericFallback
from unifiedig._adapters.fallbacks.predictor import FUNCTION_METHOD, Predictor, is_function
from unifiedig._adapters.sklearn.smooth import reject_pairwise_classifier
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.columns import to_float_matrix
from unifiedig._ir import AdapterContext, Array, Function, Outputs, RejectedModelError, TableModel, to_dense
from unifiedig._ir.functions.differences import FiniteDifferenceFunction

_TREE_HINT = (
    "Use fallback='tree_numeric' if the trees split on single features of X. Otherwise pass attribute_after with the "
    "pipeline step in front of them, or explain them alone on their own inputs."
)
_ENCODER_HINT = "Pass attribute_after with the name of the last pipeline step that has no exact solver."
#: Maps the modules and classes of discontinuous estimators to the hint for the error message.
_DISCONTINUITY_HINTS = {
    **dict.fromkeys(["sklearn.tree", "sklearn.ensemble._hist_gradient_boosting"], _TREE_HINT),
    **dict.fromkeys(["xgboost", "lightgbm", "catboost"], _TREE_HINT),
    **dict.fromkeys(
        ["sklearn.preprocessing._" + m for m in ("discretization", "encoders", "target_encoder")], _ENCODER_HINT
    ),
    **dict.fromkeys(
        ["sklearn.neighbors._" + m for m in ("regression", "classification", "unsupervised", "graph", "lof")],
        "Fit a smooth model, such as KernelRidge(kernel='rbf'), to explain.",
    ),
    "sklearn.ensemble._weight_boosting.AdaBoostClassifier": "It counts its members' votes; explain them one by one.",
    "sklearn.neighbors._nearest_centroid": "Fit a smooth model, such as LinearDiscriminantAnalysis, to explain.",
}


def translate(model: BaseEstimator, context: AdapterContext) -> TableModel | SchemalessModel:
    owner = getattr(model, "__self__", model)
    members = list(_iter_estimators(owner, set()))
    for member in members:
        _reject_discontinuous(member)
    predictor = Predictor(model, _select_method(model), context.options)
    has_kinks = any(map(_has_kinks, members))

    def build_function(call: Callable[[Array], Array], n_features: int, outputs: Outputs) -> Function:
        return FiniteDifferenceFunction(call, n_features, outputs.output_count, context.options, outputs.eps, has_kinks)

    return NumericFallback(
        predictor, lambda table: to_dense(to_float_matrix(table)), build_function
    ).build_translation()


def _select_method(model: BaseEstimator) -> str:
    if is_function(model):
        return FUNCTION_METHOD
    if hasattr(model, "decision_function"):
        return "decision_function"
    name = type(model).__name__
    if hasattr(model, "predict_proba") and not isinstance(model, DensityMixin):
        raise RejectedModelError(
            f"This {name} returns only probabilities, and fallback='finite_difference' infers no scores from them. "
            "Use a classifier with a decision_function."
        )
    returns_labels = hasattr(model, "classes_") or (isinstance(model, BaseEstimator) and is_classifier(model))
    if returns_labels or isinstance(model, ClusterMixin | DensityMixin) or not hasattr(model, "predict"):
        raise RejectedModelError(
            f"This {name} has no smooth numeric output: fallback='finite_difference' needs a regressor's "
            "predict or a classifier's decision_function."
        )
    return "predict"


def _iter_estimators(value: BaseEstimator, visited_ids: set[int]) -> Iterator[Any]:
    """Yield `value` and, recursively, the estimators inside it that may take part in its prediction."""
    if id(value) in visited_ids or isinstance(value, type):
        return
    visited_ids.add(id(value))
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        children = value
    elif any(hasattr(type(value), method) for method in ("predict", "decision_function", "transform")):
        yield value
        # A selector's estimator only chose the columns.
        only_selects = isinstance(value, SelectorMixin) and not hasattr(value, "predict")
        children = () if only_selects else getattr(value, "__dict__", {}).values()
    for child in children:
        yield from _iter_estimators(child, visited_ids)


def _has_kinks(member: BaseEstimator) -> bool:
    settings = [getattr(member, name, None) for name in ("activation", "kernel")]
    return any(isinstance(setting, str) and setting in ("relu", "laplacian") for setting in settings)


def _reject_discontinuous(member: BaseEstimator) -> None:
    if isinstance(member, SVC | NuSVC | OneVsOneClassifier) and hasattr(member, "classes_"):
        reject_pairwise_classifier(member)
    for base_class in type(member).__mro__:
        hint = next(
            (
                hint
                for module, hint in _DISCONTINUITY_HINTS.items()
                if f"{base_class.__module__}.{base_class.__name__}".startswith(module)
            ),
            None,
        )
        if hint:
            raise RejectedModelError(
                f"The prediction passes through a {type(member).__name__}, which is piecewise constant, so "
                f"fallback='finite_difference' would miss its jumps. {hint}"
            )
