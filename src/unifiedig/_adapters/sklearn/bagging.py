"""Adapter for bagging: the mean of estimators fitted on subsets of the rows and columns."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator, is_classifier

from unifiedig._adapters.sklearn.fitted import describe_outputs, get_feature_names, require_fitted
from unifiedig._adapters.sklearn.members import append_functions, translate_table_member
from unifiedig._adapters.sklearn.tree_arrays import (
    are_single_trees,
    build_predict_function,
    build_tree_model,
    concatenate_node_values,
    read_trees,
)
from unifiedig._inputs.columns import to_float_matrix
from unifiedig._inputs.compose import append_function, build_weighted_sum, concatenate_models, select_input_columns
from unifiedig._ir import AdapterContext, Array, Table, TableModel, UnsupportedModelError
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.elementwise import Elementwise, ScalarFunction
from unifiedig._ir.functions.probability import build_class_probabilities


def translate_bagging(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    method = _select_method(model, context)
    trees = model.estimators_
    if not are_single_trees(trees):
        return _translate_generic_members(model, method, context)
    if is_classifier(model):
        value = np.concatenate([concatenate_node_values([tree]) @ _build_class_mapping(tree, model) for tree in trees])
    else:
        value = concatenate_node_values(trees)
    forest = read_trees(model, trees, value / len(trees), features=model.estimators_features_)
    return build_tree_model(model, forest, method)


def _select_method(model: BaseEstimator, context: AdapterContext) -> str:
    """Return the name of the method to explain.

    A classifier's probabilities are no function of its mean score, so `predict_proba` is used when they are needed.
    """
    needs_probabilities = context.method == "predict_proba" if context.method else context.options.needs_probabilities
    if needs_probabilities and hasattr(model.estimators_[0], "predict_proba"):
        return "predict_proba"
    return next(name for name in ("decision_function", "predict_proba", "predict") if hasattr(model, name))


def _build_class_mapping(member: BaseEstimator, model: BaseEstimator) -> Array:
    """Return the 0/1 matrix (member classes, model classes). A member's sample may lack some classes."""
    return np.eye(model.n_classes_)[member.classes_]


def _translate_generic_members(model: BaseEstimator, method: str, context: AdapterContext) -> TableModel:
    """Translate an ensemble whose members are not single trees."""
    members = []
    is_one_vs_all = False
    for estimator, features in zip(model.estimators_, model.estimators_features_, strict=True):
        member = _restrict_to_columns(translate_table_member(estimator, replace(context, method=method)), features)
        if method == "predict_proba":
            is_one_vs_all |= member.outputs.is_one_vs_all
            to_model_classes = Affine(_build_class_mapping(estimator, model))
            member = append_functions(member, build_class_probabilities(member.outputs), to_model_classes)
        members.append(member)
    output_count = members[0].function.n_outputs
    if any(member.function.n_outputs != output_count for member in members):
        raise UnsupportedModelError(
            "The members of this BaggingClassifier were fitted on different classes, so their scores cannot be "
            "averaged. Refit it on samples that contain every class, as with bootstrap=False and max_samples=1.0."
        )
    mean = build_weighted_sum(np.full(len(members), 1 / len(members)), output_count)
    outputs = describe_outputs(model, output_count, method, is_one_vs_all=is_one_vs_all)
    if method == "decision_function":
        no_link = Elementwise(ScalarFunction("none", _reject_probabilities, np.multiply), output_count)
        outputs = replace(outputs, logits=no_link, predict_class=_reject_predicted_class)
    ensemble = append_function(concatenate_models(members), mean, build_predict_function(model, method), outputs)
    return replace(
        ensemble, n_features=model.n_features_in_, feature_names=get_feature_names(model), normalize_name=str
    )


def _reject_probabilities(scores: Array) -> Array:
    raise ValueError(
        "The predict_proba of this BaggingClassifier does not follow from its decision_function, the mean of its "
        "members' scores. Explain those scores with Explainer, or bag a classifier that has predict_proba."
    )


def _reject_predicted_class(scores: Array) -> Array:
    raise ValueError(
        "target='predicted' is unsupported for a BaggingClassifier, whose predicted class is not determined by "
        "the mean score that is explained. Pass target=model.predict(X)."
    )


def _restrict_to_columns(member: TableModel, features: Array) -> TableModel:
    """Return `member` as a model of the full table, of which it reads the column indices `features`."""

    def select_columns(table: Table) -> Table:
        return to_float_matrix(table, missing=True)[:, features]

    return replace(member, encoding=select_input_columns(member.encoding, features, select_columns))
