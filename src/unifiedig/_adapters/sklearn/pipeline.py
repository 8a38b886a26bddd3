"""Pipelines, and feature selectors that hold an estimator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from unifiedig._adapters.sklearn.fitted import get_feature_names, require_fitted
from unifiedig._adapters.sklearn.members import translate_member
from unifiedig._adapters.sklearn.preprocessing import step_tree
from unifiedig._adapters.sklearn.preprocessing.assembly import (
    bind_table_check,
    get_missing_marker,
    prepend_pipeline_steps,
)
from unifiedig._adapters.sklearn.preprocessing.splitting import get_output_names, split_pipeline
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, Sequential
from unifiedig._adapters.sklearn.preprocessing.table_columns import TableColumns, get_input_columns
from unifiedig._adapters.sklearn.preprocessing.user_call import compute_final_input
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.compose import add_row_check
from unifiedig._inputs.steps.rows import match_rows, sample_rows
from unifiedig._ir import AdapterContext, Preprocess, RejectedModelError, Table, TableModel
from unifiedig._ir.adapter import has_prediction_method


def _translate_pipeline(model: BaseEstimator, context: AdapterContext) -> TableModel | SchemalessModel:
    require_fitted(model)
    steps, final_name, final = _flatten_pipeline(model)
    name = context.options.attribute_after
    if name is None and not step_tree.list_transformers(steps):
        return translate_member(final, context)
    first_step = next(iter(step_tree.list_transformers(steps)), None)
    transform = partial(compute_final_input, model, first_step)

    def build_model(inputs: TableColumns) -> TableModel:
        if name is None:
            return prepend_pipeline_steps(steps, inputs, translate_member(final, context), context.options, transform)
        remainder = _translate_split_pipeline(name, steps, transform, inputs, final_name, final, context)
        return replace(remainder, missing_marker=get_missing_marker(steps, remainder), **inputs._asdict())

    if inputs := get_input_columns(steps, final):
        return build_model(inputs)
    reads_text = any(map(step_tree.is_text_vectorizer, step_tree.list_transformers(steps)))
    return SchemalessModel(
        "Pipeline",
        lambda column_count, names: build_model(TableColumns.from_background(column_count, names)),
        reads_text,
    )


def _flatten_pipeline(model: BaseEstimator) -> tuple[Sequential, str, Any]:
    """Return the transformers, and the final estimator's name and object. A nested final pipeline is inlined."""
    steps: list[tuple[str, Any]] = []
    name = ""
    while not name or type(model) is Pipeline:
        *transformers, (name, model) = [(step_tree.join_step_names(name, key), step) for key, step in model.steps]
        steps += transformers
    if not has_prediction_method(model):
        raise RejectedModelError(
            f"The pipeline's last step, {name!r}, makes no prediction; end it with a fitted estimator."
        )
    return step_tree.parse_steps(steps, "", getattr(model, "n_features_in_", None)), name, model


def _translate_split_pipeline(
    name: str,
    steps: Sequential,
    transform: Callable[[Any], Any],
    inputs: TableColumns,
    final_name: str,
    final: BaseEstimator,
    context: AdapterContext,
) -> TableModel:
    """Return the model on the outputs of step `name`, with the steps up to it as its `preprocess`.

    `transform` is the pipeline's own call of all `steps`, and `inputs` describes the table that it takes.
    """
    if name.startswith(final_name + "__"):
        inner = translate_member(final, context, name.removeprefix(final_name + "__"))
        if not isinstance(inner, TableModel) or (remainder := inner.preprocess) is None:
            raise ValueError(
                f"attribute_after={name!r} leads into step {final_name!r}, which holds no pipeline; name a step "
                "before it, or leave the option out."
            )
        outer = _build_preprocess(steps, Sequential(""), transform, inputs, None, ())
        return replace(inner, preprocess=_compose_preprocesses(outer, remainder))
    step_names = [part.name for part in step_tree.list_descendants(steps)[1:]]
    if name not in step_names:
        raise ValueError(
            f"attribute_after={name!r} is not a transforming step of the pipeline; use one of "
            f"{', '.join(map(repr, step_names))}."
        )
    before, after = split_pipeline(steps, name)
    next_inputs = get_input_columns(after, final)
    names = get_output_names(before, inputs.feature_names)
    if next_inputs is None and names is None:
        raise ValueError(
            f"Neither step {name!r} nor the one after it records the columns between them. Give the step a "
            "get_feature_names_out method, or name a later one in attribute_after."
        )
    if names is None or (next_inputs and next_inputs.n_features != len(names)):
        names = next_inputs.feature_names or [f"x{j}" for j in range(next_inputs.n_features)]  # type: ignore[union-attr]
    intermediate = next_inputs or TableColumns(len(names), None)
    result = prepend_pipeline_steps(after, intermediate, translate_member(final, context), context.options)
    preprocess = _build_preprocess(before, after, transform, inputs, intermediate.feature_names, tuple(map(str, names)))
    return replace(result, preprocess=preprocess, normalize_name=str)


def _compose_preprocesses(outer: Preprocess, inner: Preprocess) -> Preprocess:
    def apply_both(first: Preprocess, second: Preprocess, table: Table) -> Table:
        return second.apply(first.apply(table))

    def bind_both(background: Table) -> Callable[[Table], Table]:
        return partial(apply_both, outer.bind(background), inner.bind(outer.apply(sample_rows(background))))

    return Preprocess(partial(apply_both, outer, inner), inner.names, binder=bind_both)


def _build_preprocess(
    before: step_tree.Part,
    after: step_tree.Part,
    user_transform: Callable[[Any], Any],
    inputs: TableColumns,
    fitted_names: tuple[str, ...] | None,
    output_names: tuple[str, ...],
) -> Preprocess:
    """Return the transform that applies `before`, and verifies that `after` completes it to `user_transform`.

    `fitted_names` are the columns that the first step of `after` was fitted on, and `output_names` those that the
    explanation shows.
    """
    is_last_step = not step_tree.list_transformers(after)

    def transform_table(table: Table) -> Table:
        rows = inputs.to_step_input(table)
        result = user_transform(rows) if is_last_step else before.transform(rows)
        result = step_tree.order_columns(step_tree.to_step_table(result), fitted_names)
        if not is_last_step:
            _verify_split(after, sample_rows(result), user_transform(sample_rows(rows)))
        return result

    return add_row_check(Preprocess(transform_table, output_names), partial(bind_table_check, before, None, inputs))


def _verify_split(after: step_tree.Part, intermediate: Table, expected: Any) -> None:
    """Raise unless the steps `after` turn `intermediate` into `expected`, the final estimator's input."""
    actual, expected = (step_tree.to_step_table(result) for result in (after.transform(intermediate), expected))
    if not match_rows(actual, expected, np.arange(expected.shape[0])):
        raise RuntimeError(
            "The pipeline's steps give another result when they are split at attribute_after than in its own predict, "
            "so the attributions would be wrong. Omit attribute_after, or name a step outside any branch."
        )


def _translate_rfe(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    inputs = TableColumns(model.n_features_in_, get_feature_names(model))
    return prepend_pipeline_steps(
        Leaf("selection", model), inputs, translate_member(model.estimator_, context), context.options
    )


ADAPTERS = {"Pipeline": _translate_pipeline, "RFE": _translate_rfe, "RFECV": _translate_rfe}
