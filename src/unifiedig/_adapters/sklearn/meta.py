"""Adapters for meta-estimators, which wrap or combine other estimators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, is_classifier

from unifiedig._adapters.sklearn.calibration import translate_calibrated
from unifiedig._adapters.sklearn.fitted import get_class_labels, get_feature_names, require_fitted
from unifiedig._adapters.sklearn.members import (
    append_functions,
    combine_members,
    create_method_caller,
    defer_until_schema,
    get_smooth_function,
    stack_member,
    translate_response,
    translate_table_member,
)
from unifiedig._adapters.sklearn.multilabel import reject_classifier_chain, translate_multilabel
from unifiedig._adapters.sklearn.preprocessing.inverses import parse_inverse
from unifiedig._adapters.sklearn.preprocessing.step_tree import parse_transformer, to_step_table
from unifiedig._inputs.columns import build_identity_encoding, to_float_matrix
from unifiedig._inputs.compose import append_function, build_weighted_sum, concatenate_models
from unifiedig._ir import (
    AdapterContext,
    Array,
    Function,
    Outputs,
    RejectedModelError,
    Table,
    TableModel,
    TranslatedModel,
    UnsupportedModelError,
    to_dense,
)
from unifiedig._ir.functions.affine import Identity, make_selection
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.functions.elementwise import LOG_SIGMOID, Elementwise
from unifiedig._ir.functions.mixing import ProbabilityNormalize
from unifiedig._ir.functions.probability import SCORE_DIFFERENCE, build_class_logits, build_class_probabilities

_DEFAULT_PROBABILITY_THRESHOLD = 0.5


def _translate_search(model: BaseEstimator, context: AdapterContext) -> TranslatedModel:
    require_fitted(model)
    if not hasattr(model, "best_estimator_"):
        raise ValueError(
            f"This {type(model).__name__} was run with refit=False, so it holds no fitted estimator. "
            "Fit one with its best_params_ and explain that."
        )
    return context.translate(model.best_estimator_, context)


def _translate_frozen(model: BaseEstimator, context: AdapterContext) -> TranslatedModel:
    return context.translate(model.estimator, context)


def _translate_self_training(model: BaseEstimator, context: AdapterContext) -> TranslatedModel:
    require_fitted(model)
    return context.translate(model.estimator_, context)


def _translate_threshold_classifier(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate a threshold classifier. The threshold changes the predicted class, but not the scores."""
    require_fitted(model)
    estimator = getattr(model, "estimator_", model.estimator)
    inner = translate_table_member(estimator, context, context.options.attribute_after)
    methods = np.atleast_1d(model._get_response_method())
    uses_probability = next(method for method in methods if hasattr(estimator, method)) == "predict_proba"
    is_tuned = hasattr(model, "cv")
    threshold = getattr(model, "best_threshold_", None) if is_tuned else model.threshold
    if threshold == "auto":
        threshold = _DEFAULT_PROBABILITY_THRESHOLD if uses_probability else 0.0
    label = model._curve_scorer._get_pos_label() if is_tuned else model.pos_label
    positive_index = 1 if label is None else get_class_labels(estimator).index(label)

    def predict_class(raw: Array) -> Array:
        if uses_probability:
            score = build_class_probabilities(inner.outputs)(raw)[:, positive_index]
        else:
            score = raw[:, -1] * (2 * positive_index - 1)
        return np.where(score >= threshold, positive_index, 1 - positive_index)

    return replace(inner, outputs=replace(inner.outputs, predict_class=predict_class))


def _translate_transformed_target(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    inner = translate_table_member(model.regressor_, context, context.options.attribute_after)
    if context.options.output_scale == "margin" and context.method is None:
        return inner  # The target's transform is this model's link.

    def predict_original_scale(predict: Callable[..., Array], table: Table, *offsets: Array) -> Array:
        return np.reshape(model.transformer_.inverse_transform(predict(table, *offsets)), (table.shape[0], -1))

    function = parse_inverse(parse_transformer(model.transformer_, "transformer"), inner.outputs.output_count)
    predict = partial(predict_original_scale, inner.verifier.predict)
    combined = append_function(inner, function, predict, Outputs("regression", function.n_outputs))
    if inner.offset is None or inner.verifier.predict_with_offset is None:
        return combined
    combined = combined.replace_verifier(
        predict_scores=inner.verifier.predict_scores,
        predict_with_offset=partial(predict_original_scale, inner.verifier.predict_with_offset),
    )
    return replace(combined, offset=replace(inner.offset, link=chain(inner.offset.link, function)))


def _translate_multi_output(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    members = [translate_response(member, "predict", context) for member in model.estimators_]
    return combine_members(model, "predict", members)


def _build_passthrough(template: TableModel) -> TableModel:
    """Build a member that returns the numeric columns of the table unchanged."""
    return replace(
        template, function=Identity(template.n_features), encoding=build_identity_encoding(template.n_features)
    )


def _translate_regressor_chain(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate a `RegressorChain`. Each member reads the table and the earlier predictions, and appends its own."""
    require_fitted(model)
    first, *rest = (translate_response(member, "predict", context) for member in model.estimators_)
    functions = [function for function in map(get_smooth_function, rest) if function]
    if len(functions) < len(rest):
        return _translate_opaque_chain(model, first, rest)
    stages: list[Function] = []
    for member_function in functions:
        input_count = member_function.n_inputs
        stages += [
            make_selection(np.tile(np.arange(input_count), 2), input_count),
            concat([Identity(input_count), member_function]),
        ]
    targets = make_selection(model.n_features_in_ + np.argsort(model.order_), model.n_features_in_ + len(model.order_))
    combined = combine_members(model, "predict", [_build_passthrough(first), first], chain(*stages, targets))
    return replace(combined, feature_names=get_feature_names(model))


def _translate_opaque_chain(model: BaseEstimator, first: TableModel, rest: list[TableModel]) -> TableModel:
    """Translate a chain with non-smooth members by calling the earlier members along each path."""
    first = replace(first, feature_names=get_feature_names(model))
    predict = create_method_caller(model, "predict", first)

    def compute_inputs(count: int, table: Table) -> Array:
        return np.hstack([to_dense(to_float_matrix(table, missing=True)), predict(table)[:, model.order_[:count]]])

    members = [
        stack_member(model, partial(compute_inputs, count), member, first) for count, member in enumerate(rest, 1)
    ]
    to_target_order = make_selection(np.argsort(model.order_), len(model.order_))
    return combine_members(model, "predict", [first, *members], to_target_order)


def _translate_voting(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    if getattr(model, "voting", None) == "hard":
        can_be_soft = all(hasattr(member, "predict_proba") for member in model.estimators_)
        hint = "Set voting='soft', which needs no refit, or explain" if can_be_soft else "Explain"
        raise UnsupportedModelError(
            f"A VotingClassifier with voting='hard' gives labels but no score to explain. "
            f"{hint} its members one by one."
        )
    method = "predict_proba" if is_classifier(model) else "predict"
    members = [translate_response(member, method, context) for member in model.estimators_]
    weights = np.ones(len(members)) if model.weights is None else np.array(model._weights_not_none, float)
    mean = build_weighted_sum(weights / weights.sum(), members[0].function.n_outputs)
    is_one_vs_all = any(member.outputs.is_one_vs_all for member in members)
    return combine_members(model, method, members, mean, is_one_vs_all=is_one_vs_all)


def _translate_stacking(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    labels = get_class_labels(model) if is_classifier(model) else None
    methods = [method for method in model.stack_method_ if method is not None]
    members = []
    for estimator, method in zip(model.estimators_, methods, strict=True):
        member = translate_response(estimator, method, context)
        if method == "predict_proba" and len(labels or ()) == 2:
            # The final estimator receives only the probability of the positive class.
            member = append_functions(member, make_selection([1], 2))
        members.append(member)
    combined = concatenate_models([*members, _build_passthrough(members[0])] if model.passthrough else members)
    final_context = replace(context, columns=(combined.function.n_outputs, None))
    final = translate_table_member(model.final_estimator_, final_context)
    transform = create_method_caller(model, "transform", combined)

    def compute_final_input(table: Table) -> Table:
        return to_step_table(transform(table))

    outputs = replace(final.outputs, labels=labels)
    function = get_smooth_function(final)
    if function is None:
        return replace(stack_member(model, compute_final_input, final, combined), outputs=outputs)
    return append_function(
        combined, function, lambda table: final.verifier.predict(compute_final_input(table)), outputs
    )


def _translate_one_vs_rest(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    if not (hasattr(model, "decision_function") or hasattr(model, "predict_proba")):
        raise RejectedModelError(
            "This OneVsRestClassifier holds regressors, so it has no class scores; give it a classifier."
        )
    if model.multilabel_:
        return translate_multilabel(model, context)
    if len(model.estimators_) == 1:
        inner = translate_table_member(model.estimators_[0], context, context.options.attribute_after)
        # The wrapper compares the score with 0, or the probability with 0.5, and ignores the member's `predict`.
        predict_class = None if hasattr(model, "decision_function") else partial(_predict_most_probable, inner.outputs)
        outputs = replace(inner.outputs, labels=get_class_labels(model), predict_class=predict_class)
        return replace(inner, outputs=outputs)
    if not hasattr(model, "decision_function"):
        members = [
            append_functions(translate_response(member, "predict_proba", context), make_selection([1], 2))
            for member in model.estimators_
        ]
        normalization = ProbabilityNormalize(len(members), is_discontinuous=members[0].function.has_steps)
        return combine_members(model, "predict_proba", members, normalization)
    members = [translate_response(member, "decision_function", context) for member in model.estimators_]
    floor = context.options.probability_floor
    margins = concat([chain(build_class_logits(member.outputs, floor), SCORE_DIFFERENCE) for member in members])
    logits = chain(margins, Elementwise(LOG_SIGMOID, len(members)))
    return combine_members(model, "decision_function", members, logits=logits)


def _predict_most_probable(outputs: Outputs, raw: Array) -> Array:
    return (build_class_probabilities(outputs)(raw)[:, 1] > _DEFAULT_PROBABILITY_THRESHOLD).astype(int)


_ADAPTERS = {
    "BaseSearchCV": _translate_search,
    "FrozenEstimator": _translate_frozen,
    "SelfTrainingClassifier": _translate_self_training,
    **dict.fromkeys(["FixedThresholdClassifier", "TunedThresholdClassifierCV"], _translate_threshold_classifier),
    "TransformedTargetRegressor": _translate_transformed_target,
    "MultiOutputRegressor": _translate_multi_output,
    "MultiOutputClassifier": translate_multilabel,
    "ClassifierChain": reject_classifier_chain,
    "RegressorChain": _translate_regressor_chain,
    **dict.fromkeys(["VotingClassifier", "VotingRegressor"], _translate_voting),
    **dict.fromkeys(["StackingClassifier", "StackingRegressor"], _translate_stacking),
    "OneVsRestClassifier": _translate_one_vs_rest,
    "CalibratedClassifierCV": translate_calibrated,
}
ADAPTERS = {name: defer_until_schema(adapter) for name, adapter in _ADAPTERS.items()}
