"""Functions shared by the adapters of meta-estimators, which contain other estimators (members)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.fitted import describe_outputs, has_link
from unifiedig._adapters.sklearn.preprocessing.step_tree import to_fitted_input
from unifiedig._adapters.sklearn.preprocessing.table_columns import TableColumns
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.compose import OpaqueSteps, append_function, concatenate_models, get_slope_and_shift
from unifiedig._inputs.probabilities import add_probability_check
from unifiedig._inputs.steps.opaque import prepend_opaque_steps
from unifiedig._ir import (
    Adapter,
    AdapterContext,
    Array,
    Function,
    Table,
    TableModel,
    TranslatedModel,
    UnsupportedModelError,
)
from unifiedig._ir.functions.affine import Affine, Identity, make_scaling, make_selection
from unifiedig._ir.functions.combine import chain, concat, get_stages
from unifiedig._ir.functions.probability import build_class_probabilities


class _UnknownSchemaError(UnsupportedModelError):
    def __init__(self, inner: SchemalessModel) -> None:
        super().__init__(f"The {inner.name} inside this model does not record which columns it takes.")
        self.reads_text = inner.reads_text


def translate_member(
    estimator: BaseEstimator, context: AdapterContext, attribute_after: str | None = None
) -> TableModel | SchemalessModel:
    """Translate an estimator that is nested in a meta-estimator."""
    options = replace(context.options, attribute_after=attribute_after)
    inner = context.translate(estimator, replace(context, options=options, columns=None))
    if not isinstance(inner, TableModel | SchemalessModel):
        raise UnsupportedModelError(f"The {type(estimator).__name__} inside this model does not take a table.")
    if isinstance(inner, TableModel):
        return add_probability_check(inner, options)
    return replace(inner, build_model=lambda *columns: add_probability_check(inner.build_model(*columns), options))


def translate_table_member(
    estimator: BaseEstimator, context: AdapterContext, attribute_after: str | None = None
) -> TableModel:
    """Translate a member that reads the same table as its meta-estimator."""
    inner = translate_member(estimator, context, attribute_after)
    if isinstance(inner, TableModel):
        return inner
    if context.columns is None:
        raise _UnknownSchemaError(inner)
    return inner.build_model(*context.columns)


def defer_until_schema(adapter: Adapter) -> Adapter:
    """Wrap `adapter` to defer translation until the background is known, if a member does not record its columns."""

    def translate_or_defer(model: BaseEstimator, context: AdapterContext) -> TranslatedModel:
        try:
            return adapter(model, context)
        except _UnknownSchemaError as error:
            name = type(model).__name__
            reads_text = error.reads_text

        def build_model(column_count: int | None, names: tuple[str, ...] | None) -> TableModel:
            translation = adapter(model, replace(context, columns=(column_count, names)))
            assert isinstance(translation, TableModel)
            return translation

        return SchemalessModel(name, build_model, reads_text)

    return translate_or_defer


def append_functions(member: TableModel, *functions: Function) -> TableModel:
    """Append `functions` to `member`. Its verifier and `outputs` are not updated: only the ensemble's are used."""
    return replace(member, function=chain(member.function, *functions))


def translate_response(estimator: BaseEstimator, method: str, context: AdapterContext) -> TableModel:
    """Translate a member so that its function equals its `method`."""
    if context.options.attribute_after is not None:
        raise ValueError(
            f"attribute_after={context.options.attribute_after!r} cannot name a step inside an ensemble, where each "
            "member has different columns. Explain one member, or put the shared steps in a pipeline in front of "
            "the ensemble."
        )
    member = translate_table_member(estimator, replace(context, method=method))
    if method == "predict_proba":
        return append_functions(member, build_class_probabilities(member.outputs))
    if member.outputs.kind != ("scores" if method == "decision_function" else "regression"):
        raise UnsupportedModelError(
            f"The {method} of a {type(estimator).__name__} inside this model has no exact solver, since it is not "
            "a smooth function of that member's scores. Combine the members' predict_proba instead, as "
            "stack_method='auto' does."
        )
    return member


def create_method_caller(model: BaseEstimator, method: str, template: TableModel) -> Callable[[Table], Any]:
    """Return a function that calls the model's `method` on a table with the columns of `template`."""
    inputs = TableColumns(template.n_features, template.feature_names, template.takes_documents)
    return lambda table: getattr(model, method)(to_fitted_input(model, inputs.to_step_input(table)))


def combine_members(
    model: BaseEstimator, method: str, members: Sequence[TableModel], function: Function | None = None, **fields: Any
) -> TableModel:
    """Build the `TableModel` of a meta-estimator from its translated members.

    Parameters
    ----------
    model
        The fitted meta-estimator.
    method
        The name of the method that the result equals.
    members
        The translated members, whose outputs are concatenated.
    function
        The map from the concatenated outputs to those of `method`; by default the identity.
    **fields
        Passed to `Outputs`.
    """
    combined = concatenate_models(members)
    if method == "predict_proba":
        combined = replace(combined, function=_concat_factoring_scores([member.function for member in members]))
    function = function or Identity(combined.function.n_outputs)
    call_method = create_method_caller(model, method, combined)

    def predict(table: Table) -> Array:
        return np.reshape(call_method(table), (table.shape[0], -1))

    result = append_function(combined, function, predict, describe_outputs(model, function.n_outputs, method, **fields))
    predict_proba = create_method_caller(model, "predict_proba", combined) if has_link(model, method) else None
    return result.replace_verifier(predict_proba=predict_proba)


def _concat_factoring_scores(functions: Sequence[Function]) -> Function:
    """Concatenate `functions`, factoring out their first stages if all are low-dimensional affine maps.

    Paths are then integrated in the space of those scores, instead of the larger input space.
    """
    first_stages = [get_stages(function)[0] for function in functions]
    if not all(isinstance(first, Affine) and 2 * first.n_outputs <= first.n_inputs for first in first_stages):
        return concat(functions)
    remainders = [
        chain(Identity(first.n_outputs), *get_stages(function)[1:])
        for first, function in zip(first_stages, functions, strict=True)
    ]
    return chain(concat(first_stages), concat(remainders))


def get_smooth_function(member: TableModel) -> Function | None:
    """Return `member`, including its encoding, as a smooth function of its inputs, or None if it is not smooth."""
    slope, shift = get_slope_and_shift(member.encoding)
    if member.function.has_steps or not slope.all():
        return None
    inputs = make_selection(member.encoding.source, member.n_features)
    return chain(inputs, make_scaling(slope, shift, len(slope)), member.function)


def stack_member(
    model: BaseEstimator, compute_inputs: Callable[[Table], Table], member: TableModel, template: TableModel
) -> TableModel:
    """Build a model that applies `member` to the outputs of earlier estimators, evaluated along each path.

    Parameters
    ----------
    model
        The meta-estimator, which is named in messages.
    compute_inputs
        Maps a table to the inputs of `member` by calling the earlier estimators.
    member
        The translated later estimator.
    template
        The translation of the earlier estimators, or of the first one. It supplies the input schema.
    """
    steps = OpaqueSteps(f"the earlier estimators of this {type(model).__name__}", has_trees=template.function.has_steps)
    result = prepend_opaque_steps(compute_inputs, member, steps, template.n_features, template.feature_names)
    return replace(
        result, takes_documents=template.takes_documents, missing_marker=template.missing_marker, offset=None
    )
