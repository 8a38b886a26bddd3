"""Adapters for decision trees and their ensembles."""

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.ensemble._iforest import _average_path_length

from unifiedig._adapters.sklearn.bagging import translate_bagging
from unifiedig._adapters.sklearn.boosting import (
    translate_ada_boost,
    translate_gradient_boosting,
    translate_histogram_boosting,
)
from unifiedig._adapters.sklearn.fitted import is_multilabel, require_binary_labels, require_fitted
from unifiedig._adapters.sklearn.tree_arrays import (
    build_mean_predict_function,
    build_tree_model,
    concatenate_node_values,
    read_trees,
)
from unifiedig._ir import AdapterContext, Array, Table, TableModel
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.elementwise import EXP, Elementwise


def _translate_forest(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    trees = getattr(model, "estimators_", [model])
    if is_classifier(model) and is_multilabel(model):
        return _translate_multilabel_forest(model, trees)
    forest = read_trees(model, trees, concatenate_node_values(trees) / len(trees))
    method = "predict_proba" if is_classifier(model) else "predict"
    return build_tree_model(model, forest, method).replace_verifier(predict=build_mean_predict_function(model, method))


def _translate_multilabel_forest(model: BaseEstimator, trees: list[BaseEstimator]) -> TableModel:
    """Translate to the probability of each label's positive class.

    A label that was constant in training has one class, which counts as positive only if it is 1.
    """
    require_binary_labels(model)
    last_class = np.array([len(classes) - 1 for classes in model.classes_])
    has_positive_class = np.array([len(classes) == 2 or classes[0] == 1 for classes in model.classes_])
    probabilities = np.concatenate([tree.tree_.value[:, np.arange(len(last_class)), last_class] for tree in trees])
    forest = read_trees(model, trees, probabilities * has_positive_class / len(trees))
    translation = build_tree_model(model, forest, "predict_proba")
    predict_last_class = build_mean_predict_function(
        model, "predict_proba", lambda labels: np.column_stack([label[:, -1] for label in labels])
    )

    def predict(table: Table) -> Array:
        return predict_last_class(table) * has_positive_class

    return translation.replace_verifier(predict=predict)


def _translate_isolation_forest(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate an `IsolationForest`, whose decision function is ``-2 ** (-mean depth / expected depth) - offset``."""
    require_fitted(model)
    trees = model.estimators_
    depth = np.concatenate(model._decision_path_lengths) + np.concatenate(model._average_path_length_per_tree) - 1
    expected_depth = len(trees) * _average_path_length([model._max_samples])[0]
    exponent = -np.log(2) * (depth / expected_depth if expected_depth else np.full(len(depth), 1 / len(trees)))
    features = model.estimators_features_ if model._max_features != model.n_features_in_ else None
    forest = read_trees(model, trees, exponent[:, None], features=features)
    links = Elementwise(EXP, 1), Affine([[-1.0]], -model.offset_)
    return build_tree_model(model, forest, "decision_function", *links, labels=("decision_function",))


def _get_class_names(family: str) -> list[str]:
    return [family + "Regressor", family + "Classifier"]


_AVERAGING_FAMILIES = ("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees")
ADAPTERS = {
    **{class_name: _translate_forest for family in _AVERAGING_FAMILIES for class_name in _get_class_names(family)},
    **dict.fromkeys(_get_class_names("Bagging"), translate_bagging),
    **dict.fromkeys(_get_class_names("GradientBoosting"), translate_gradient_boosting),
    **dict.fromkeys(_get_class_names("HistGradientBoosting"), translate_histogram_boosting),
    "AdaBoostClassifier": translate_ada_boost,
    "IsolationForest": _translate_isolation_forest,
}
