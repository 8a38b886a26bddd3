"""Combines transformers and a final estimator into one model of the pipeline's input table."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from unifiedig._adapters.sklearn.categories import infer_missing_marker, list_last_categories
from unifiedig._adapters.sklearn.preprocessing import step_tree
from unifiedig._adapters.sklearn.preprocessing.custom import (
    bind_step_check,
    list_custom_steps,
    list_third_party_steps,
)
from unifiedig._adapters.sklearn.preprocessing.lineage import (
    MULTIPLE_SOURCES,
    create_source_lineage,
)
from unifiedig._adapters.sklearn.preprocessing.parsed_encoding import PipelineEncoder
from unifiedig._adapters.sklearn.preprocessing.parsers import OpaqueStepError, get_parsed_class_name
from unifiedig._adapters.sklearn.preprocessing.splitting import get_output_names
from unifiedig._adapters.sklearn.preprocessing.table_columns import TableColumns, to_final_input
from unifiedig._adapters.sklearn.preprocessing.trace import PipelineTrace
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.compose import (
    OpaqueSteps,
    get_opaque_steps,
)
from unifiedig._inputs.steps.opaque import prepend_opaque_steps
from unifiedig._inputs.steps.row_independence import RowCheck
from unifiedig._ir import (
    EPS32,
    Array,
    Options,
    Table,
    TableModel,
    UnsupportedModelError,
)
from unifiedig._ir.model import MissingMarker


def prepend_pipeline_steps(
    steps: step_tree.Part,
    inputs: TableColumns,
    final: TableModel | SchemalessModel,
    options: Options,
    transform: Callable[[Any], Any] | None = None,
) -> TableModel:
    """Return the model that applies `steps` and then `final`. The steps are opaque if any cannot be parsed.

    `transform` is the pipeline's own call of the steps, which computes all endpoints. It defaults to
    `steps.transform`.
    """
    transform = transform or steps.transform
    if not step_tree.list_transformers(steps):
        return final if isinstance(final, TableModel) else final.build_model(inputs.n_features, None)
    source = None
    try:
        trace = PipelineTrace(steps, create_source_lineage(*inputs), transform)
        source = trace.output.columns["source"]
        return _build_parsed_model(trace, steps, inputs, final, options)
    except OpaqueStepError as error:
        is_columnwise = source is not None and MULTIPLE_SOURCES not in source
        return _build_opaque_model(steps, transform, inputs, final, error.leaf, source if is_columnwise else None)


def _build_opaque_model(
    steps: step_tree.Part,
    transform: Callable[[Any], Any],
    inputs: TableColumns,
    final: TableModel | SchemalessModel,
    opaque_leaf: step_tree.Leaf,
    source: Array | None,
) -> TableModel:
    """Return the model that evaluates `steps` along each path, because `opaque_leaf` cannot be parsed.

    `source` (output columns,) holds the only input feature of each column, or is None if that is unknown.
    """
    if isinstance(final, SchemalessModel):
        names = get_output_names(steps, inputs.feature_names)
        if names is None:
            raise UnsupportedModelError(
                f"Neither the pipeline's {step_tree.list_leaves(steps)[-1]} nor the {final.name} after it records the "
                "columns between them. Give the step a get_feature_names_out method."
            )
        final = final.build_model(len(names), None)
    opaque_steps = OpaqueSteps(
        step_tree.format_leaves([opaque_leaf, *list_third_party_steps(steps)]),
        missing_sentinels=_list_numeric_markers(steps),
        has_custom_code=bool(list_custom_steps(steps)),
    )
    model = prepend_opaque_steps(
        lambda table: to_final_input(transform(inputs.to_step_input(table)), final),
        final,
        opaque_steps,
        inputs.n_features,
        inputs.feature_names,
        partial(bind_table_check, steps, final.n_features, inputs),
        source,
    )
    return replace(model, takes_documents=inputs.takes_documents, missing_marker=get_missing_marker(steps, final))


def bind_table_check(
    steps: step_tree.Part, output_count: int | None, inputs: TableColumns, background: Table
) -> RowCheck:
    """Like `bind_step_check`, for tables with the columns `inputs` that are not yet converted for the first step."""
    check_rows = bind_step_check(steps, output_count, inputs.to_step_input(background))
    return lambda table: check_rows(inputs.to_step_input(table))


def _list_numeric_markers(steps: step_tree.Part) -> tuple[float, ...]:
    """Return the numbers that imputers treat as missing values."""
    markers = (getattr(step, "missing_values", None) for step in step_tree.list_transformers(steps))
    return tuple(float(marker) for marker in markers if isinstance(marker, Real))


def _build_parsed_model(
    trace: PipelineTrace,
    steps: step_tree.Part,
    inputs: TableColumns,
    final: TableModel | SchemalessModel,
    options: Options,
) -> TableModel:
    final = final if isinstance(final, TableModel) else final.build_model(len(trace.output.columns), None)
    if get_opaque_steps(final.encoding):
        raise OpaqueStepError(step_tree.list_leaves(steps)[-1])
    encoder = PipelineEncoder(trace, inputs, final, options)
    is_float32 = trace.output.is_float32 or _has_float32_parameters(steps)
    outputs = replace(final.outputs, eps=max(final.outputs.eps, EPS32 if is_float32 else 0))
    return TableModel(
        encoder.function,
        encoder.encoding,
        final.verifier.prepend_steps(encoder.predict),
        outputs,
        missing_marker=get_missing_marker(steps, final),
        offset=final.offset,
        **inputs._asdict(),
    )


def _has_float32_parameters(steps: step_tree.Part) -> bool:
    """Return whether a step was fitted in float32 or has that dtype, and so rounds its results to it."""
    attributes = (value for step in step_tree.list_transformers(steps) for value in vars(step).values())
    return any(
        value is np.float32 or (isinstance(value, np.ndarray) and value.dtype == np.float32) for value in attributes
    )


def get_missing_marker(steps: step_tree.Part, final: TableModel) -> MissingMarker:
    """Return whether the steps expect missing text as None, NaN or both."""
    markers: list[Any] = []
    for step in step_tree.list_transformers(steps):
        if not get_parsed_class_name(step):
            continue
        markers += list_last_categories(getattr(step, "categories_", ()))
        if getattr(step, "statistics_", np.zeros(0)).dtype == object:
            markers.append(step.missing_values)
    return infer_missing_marker(markers) or final.missing_marker
