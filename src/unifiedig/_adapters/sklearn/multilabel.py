"""Adapter for multilabel classifiers that contain a binary classifier for each label."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.multiclass import _ConstantPredictor

from unifiedig._adapters.class_links import TO_BOTH_CLASSES
from unifiedig._adapters.sklearn.fitted import require_binary_labels, require_fitted
from unifiedig._adapters.sklearn.linear import CONSTANT_ENCODING
from unifiedig._adapters.sklearn.members import append_functions, translate_table_member
from unifiedig._inputs.compose import concatenate_models
from unifiedig._ir import AdapterContext, Function, Outputs, TableModel, UnsupportedModelError, Verifier
from unifiedig._ir.functions.affine import Affine, Identity, make_selection
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.functions.probability import SCORE_DIFFERENCE, build_class_probabilities


def translate_multilabel(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate to one output per label: the member's margin, or its probability if any member has no margin."""
    require_fitted(model)
    require_binary_labels(model)
    if context.options.explains_probability and not hasattr(model, "predict_proba"):
        raise ValueError(
            f"output_scale={context.options.output_scale!r} needs predict_proba, which the members of this "
            f"{type(model).__name__} lack. Omit it to explain the scores, or wrap them in CalibratedClassifierCV."
        )
    members = _translate_members(model, context)
    if len(members) == 1:
        return replace(members[0], offset=None)

    member_outputs = [member.outputs for member in members]
    to_labels: list[Function]
    if all(map(_has_margin, member_outputs)):
        to_labels = [Identity(1) if output.output_count == 1 else SCORE_DIFFERENCE for output in member_outputs]
        outputs = _concatenate_outputs([replace(output, output_count=1) for output in member_outputs])
    else:
        to_labels = [_build_positive_probability(output) for output in member_outputs]
        outputs = Outputs("label_probabilities", len(members))
    combined = concatenate_models(
        [_to_label_model(member, to_label) for member, to_label in zip(members, to_labels, strict=True)]
    )
    return replace(combined, outputs=replace(outputs, eps=combined.outputs.eps))


def _to_label_model(member: TableModel, to_label: Function) -> TableModel:
    return append_functions(member, to_label).replace_verifier(
        predict=lambda table: to_label(np.asarray(member.verifier.predict(table), float))
    )


def reject_classifier_chain(model: BaseEstimator, context: AdapterContext) -> TableModel:
    raise UnsupportedModelError(
        "The members of a ClassifierChain read each other's predictions, so it has no exact solver; a "
        "MultiOutputClassifier has one."
    )


def _translate_members(model: BaseEstimator, context: AdapterContext) -> list[TableModel]:
    fitted_members = {
        label: translate_table_member(estimator, context)
        for label, estimator in enumerate(model.estimators_)
        if not isinstance(estimator, _ConstantPredictor)
    }
    if not fitted_members:
        raise ValueError(f"No label varied when this {type(model).__name__} was fitted, so it has nothing to explain.")
    template = fitted_members[min(fitted_members)]
    return [
        fitted_members.get(label) or _translate_constant(estimator, template)
        for label, estimator in enumerate(model.estimators_)
    ]


def _translate_constant(estimator: _ConstantPredictor, template: TableModel) -> TableModel:
    """Translate a label that was constant in training. Its score equals its probability, 1 or 0."""
    probability = float(np.ravel(estimator.y_)[0])
    return replace(
        template,
        function=Affine([[0.0]], probability),
        encoding=CONSTANT_ENCODING,
        verifier=Verifier(lambda table: np.full((table.shape[0], 1), probability)),
        outputs=Outputs("scores", 1, probabilities=TO_BOTH_CLASSES),
    )


def _has_margin(outputs: Outputs) -> bool:
    """Return whether `outputs` is one score, or two scores whose difference determines the probability."""
    return outputs.kind == "scores" and (outputs.output_count == 1 or not (outputs.logits or outputs.probabilities))


def _concatenate_outputs(member_outputs: list[Outputs]) -> Outputs:
    """Describe the concatenated outputs of classifiers that have one score each."""
    outputs = Outputs("label_scores", len(member_outputs))
    if any(output.probabilities for output in member_outputs):
        return replace(outputs, probabilities=concat(list(map(_build_positive_probability, member_outputs))))
    return replace(outputs, logits=concat([output.logits or Identity(1) for output in member_outputs]))


def _build_positive_probability(outputs: Outputs) -> Function:
    return chain(build_class_probabilities(outputs), make_selection([1], 2))
