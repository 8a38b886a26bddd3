"""Adapters for gradient boosting, histogram gradient boosting and AdaBoost."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.base import BaseEstimator, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from unifiedig._adapters.class_links import classify_zero_as_positive
from unifiedig._adapters.sklearn.categories import NativeCategories, has_categories
from unifiedig._adapters.sklearn.fitted import (
    copy_without_feature_names,
    describe_outputs,
    drop_column_names,
    get_feature_names,
    require_fitted,
)
from unifiedig._adapters.sklearn.members import append_functions, translate_table_member
from unifiedig._adapters.sklearn.tree_arrays import (
    are_single_trees,
    build_tree_model,
    concatenate_node_values,
    read_trees,
)
from unifiedig._inputs.category_codes import encode_table, find_set_bits, select_thread_count, take_dense_columns
from unifiedig._inputs.compose import append_function, build_weighted_sum, concatenate_models
from unifiedig._inputs.native_input import to_native_input
from unifiedig._ir import (
    EPS32,
    EPS64,
    AdapterContext,
    Array,
    Encoding,
    Function,
    Outputs,
    Points,
    RejectedModelError,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
    to_dense,
)
from unifiedig._ir.functions.affine import Affine, make_scaling
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, Elementwise, ScalarFunction
from unifiedig._ir.functions.probability import (
    SCORE_DIFFERENCE,
    build_class_logits,
    build_class_probabilities,
    build_floored_log,
)
from unifiedig._solvers.trees.forest import Forest, join_trees

_CLIPPED_LOGIT = ScalarFunction(
    "clipped logit",
    lambda x: logit(expit(x).clip(EPS64, 1 - EPS64)),
    lambda x, y: (np.abs(x) < -np.log(EPS64)).astype(float),
    has_kinks=True,
)


def _get_score_method(model: BaseEstimator) -> str:
    return "decision_function" if is_classifier(model) else "predict"


def translate_gradient_boosting(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    stage_count, output_count = model.estimators_.shape
    trees = model.estimators_.ravel()
    has_constant_init = _is_constant_init(model.init_)
    any_row = np.zeros((1, model.n_features_in_))
    bias = model._raw_predict_init(any_row)[0] if has_constant_init else np.zeros(output_count)
    value = model.learning_rate * concatenate_node_values(trees)
    forest = read_trees(model, trees, value, output=np.tile(np.arange(output_count), stage_count), bias=bias)
    logits = make_scaling(2.0, 0.0, 1) if model.loss == "exponential" else None
    predict_class = classify_zero_as_positive if is_classifier(model) and output_count == 1 else None
    boosted = build_tree_model(model, forest, _get_score_method(model), logits=logits, predict_class=predict_class)
    if has_constant_init:
        return boosted
    init_method = "predict_proba" if is_classifier(model) else "predict"
    init_member = translate_table_member(model.init_, replace(context, method=init_method))
    if is_classifier(model):
        init_member = append_functions(init_member, _build_init_link(init_member.outputs, model))
    # The initial model gets its input rounded to float32.
    outputs = replace(boosted.outputs, eps=EPS32)
    return append_function(
        concatenate_models([boosted, init_member]),
        build_weighted_sum([1, 1], output_count),
        boosted.verifier.predict,
        outputs,
    )


def _is_constant_init(init: Any) -> bool:
    if type(init) is DummyClassifier and init.strategy == "stratified":
        raise ValueError(
            "This model's init has strategy='stratified', which gives random probabilities; "
            "refit it with strategy='prior'."
        )
    return isinstance(init, str) or type(init) in (DummyClassifier, DummyRegressor)


def _build_init_link(outputs: Outputs, model: BaseEstimator) -> Function:
    """Return the function from the `init` classifier's outputs to logits, with probabilities clipped at `EPS64`."""
    output_count = model.n_trees_per_iteration_
    if output_count > 1:
        return chain(
            build_class_probabilities(outputs),
            build_floored_log(output_count, EPS64),
            Affine(np.eye(output_count) - 1 / output_count),
        )
    margin = chain(build_class_logits(outputs, EPS64), SCORE_DIFFERENCE)
    return chain(margin, Elementwise(_CLIPPED_LOGIT, 1), Affine([[0.5 if model.loss == "exponential" else 1.0]]))


def translate_ada_boost(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate an `AdaBoostClassifier`.

    Each tree adds its weight to the class that it predicts, and subtracts it in equal parts from the other classes.
    """
    require_fitted(model)
    trees = model.estimators_
    class_count = model.n_classes_
    if has_categories(trees[0]):
        raise RejectedModelError(
            "Each tree of this AdaBoostClassifier encodes categories separately, which is unsupported. "
            "Encode the columns in a pipeline, and refit the trees without categorical_features."
        )
    if not are_single_trees(trees):
        raise UnsupportedModelError(
            f"This AdaBoostClassifier boosts {type(trees[0]).__name__}; expected single decision trees. "
            "If that is an ensemble of trees, pass fallback='tree_numeric'."
        )
    weights = model.estimator_weights_[: len(trees)] / model.estimator_weights_.sum()
    votes = np.where(np.eye(class_count), 1, -1 / (class_count - 1)) if class_count > 1 else np.zeros((1, 1))
    votes = votes[:, 1:] - votes[:, :1] if class_count == 2 else votes
    node_weights = weights.repeat([tree.tree_.node_count for tree in trees])
    node_classes = concatenate_node_values(trees).argmax(axis=1)
    value = votes[node_classes] * node_weights[:, None]
    logits = make_scaling(1 / (class_count - 1), 0.0, class_count) if class_count > 2 else None
    return build_tree_model(model, read_trees(model, trees, value), "decision_function", logits=logits)


def translate_histogram_boosting(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    categories = NativeCategories(model)
    # The trees' feature indices list the categorical columns first.
    column_order = np.argsort(~categories.mask, kind="stable")
    forest, used_columns = _read_histogram_forest(model, column_order).drop_unused_columns()
    link = model._loss.link
    has_log_link = type(link).__name__ == "LogLink"
    if not is_classifier(model) and not has_log_link and type(link).__name__ != "IdentityLink":
        raise UnsupportedModelError(
            f"The {type(link).__name__} of this {type(model).__name__}'s loss is unsupported. "
            "Pass fallback='tree_numeric' to scan its predictions for jumps."
        )

    def encode_rows(table: Table) -> Points:
        return Points(take_dense_columns(encode_table(to_dense(table), categories.encoders), used_columns))

    def call_method(method: str, table: Table, *arguments: Any) -> Array:
        if categories.encoders:
            return getattr(model, method)(categories.to_native_input(table), *arguments)
        rows = drop_column_names(to_native_input(to_dense(table)))
        return getattr(copy_without_feature_names(model), method)(rows, *arguments)

    def predict(table: Table) -> Array:
        # The public methods call `_raw_predict`, but have no parameter for the thread count.
        raw = call_method("_raw_predict", table, select_thread_count(context.options, table.shape[0]))
        return raw if is_classifier(model) else link.inverse(raw)

    return TableModel(
        chain(forest, Elementwise(EXP, 1)) if has_log_link else forest,
        Encoding(encode_rows, used_columns, categories.mask[used_columns]),
        Verifier(predict, partial(call_method, "predict_proba") if is_classifier(model) else None),
        describe_outputs(model, forest.n_outputs, _get_score_method(model)),
        model.n_features_in_,
        get_feature_names(model),
        missing_marker=categories.missing_marker,
    )


def _read_histogram_forest(model: BaseEstimator, column_order: Array) -> Forest:
    """Read the model's trees. `column_order` maps their feature indices to the table's column indices."""
    trees = [tree for stage in model._predictors for tree in stage]
    sizes = [len(tree.nodes) for tree in trees]
    # `np.concatenate` would compare the structured dtypes once for each tree; joining bytes is faster.
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), trees[0].nodes.dtype)
    tree_index = np.repeat(np.arange(len(trees)), sizes)
    is_leaf = nodes["is_leaf"].astype(bool)
    categories = {
        node: find_set_bits(trees[tree_index[node]].raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        for node in np.flatnonzero(nodes["is_categorical"].astype(bool) & ~is_leaf).tolist()
    }
    threshold = nodes["num_threshold"].copy()
    return join_trees(
        sizes,
        np.where(is_leaf, -1, nodes["left"].astype(int)),
        nodes["right"].astype(int),
        n_inputs=model.n_features_in_,
        bias=model._baseline_prediction.ravel().copy(),
        output=np.arange(len(trees)) % model.n_trees_per_iteration_,
        column=column_order[nodes["feature_idx"]],
        effective_threshold=threshold,
        threshold=threshold,
        missing_left=nodes["missing_go_to_left"].astype(bool),
        value=nodes["value"][:, None].copy(),
        categories=categories,
    )
