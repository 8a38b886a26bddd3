"""Expresses a final estimator's function in columns that move linearly with the pipeline's input columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unifiedig._adapters.sklearn.preprocessing.effects import TrajectoryKind
from unifiedig._adapters.sklearn.preprocessing.lineage import Lineage, LinearInputs, NodeCache, reject_nonlinear_columns
from unifiedig._adapters.sklearn.preprocessing.parsers import OpaqueStepError, format_parse_mismatch, is_third_party
from unifiedig._inputs.columns import reject_entries
from unifiedig._ir import (
    Array,
    ColumnError,
    Function,
    Matrix,
    Options,
    StepFunction,
    as_differentiable,
    to_dense,
)
from unifiedig._ir.functions.columnwise import compute_directions, find_input_indices
from unifiedig._ir.functions.combine import chain, has_discontinuity
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.input_transforms import ProjectedStepFunction, move_thresholds_to_inputs
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees


class InputStage(NamedTuple):
    function: Function
    columns: Array
    #: Gives the endpoints of paths in the function's columns.
    get_endpoints: Callable[[NodeCache], Matrix]


def attach_input_stage(function: Function, inputs: Lineage, options: Options) -> InputStage:
    """Return `function` on straight columns. `inputs` are its columns, as the final estimator encodes them."""
    stage = InputStage(function, inputs.columns, lambda cache: cache[inputs.node])
    if inputs.nonlinear is None:
        return stage
    if not isinstance(function, StepFunction):
        return _build_smooth_stage(function, inputs)
    return _build_tree_stage(stage, inputs, options)


def _build_tree_stage(stage: InputStage, inputs: Lineage, options: Options) -> InputStage:
    """Return a step function with its thresholds mapped to the straight columns."""
    # A category switches at the midpoint, whatever is computed from it.
    trajectory_kinds = np.where(
        inputs.columns["categorical"], TrajectoryKind.STRAIGHT, inputs.columns["trajectory_kind"]
    )
    reject_nonlinear_columns(inputs.columns[trajectory_kinds == TrajectoryKind.CURVED])
    # A linear combination jumps at the midpoint if an input does. Only built-in steps reliably reject NaN.
    for leaf in dict.fromkeys(inputs.columns["nonlinear_step"][trajectory_kinds == TrajectoryKind.MIXED]):
        has_switches = options.categorical_features or options.missing_values is not None
        if inputs.imputer_masks or has_switches or is_third_party(leaf.transformer):
            raise OpaqueStepError(leaf)
    stage = stage._replace(columns=inputs.columns.copy())
    stage.columns["slope"][inputs.is_nonlinear] = 0.0
    for kind, update_stage in [
        (TrajectoryKind.MONOTONE, _invert_monotone_columns),
        (TrajectoryKind.MIXED, _project_mixed_columns),
    ]:
        indices = np.flatnonzero(trajectory_kinds == kind)
        if len(indices):
            stage = update_stage(stage, indices, inputs.select_columns(indices).to_linear_inputs())
    return stage


def _build_smooth_stage(function: Function, inputs: Lineage) -> InputStage:
    linear_inputs = inputs.to_linear_inputs()
    leaf = inputs.columns["nonlinear_step"][inputs.is_nonlinear][0]
    # Rounding decides on which side of a quantile transform's jump a tied value lies, so only the step itself decides.
    if has_discontinuity(linear_inputs.function):
        raise OpaqueStepError(leaf)
    problem = (
        f"holds a missing value that reaches the pipeline's {leaf}, and no input number gives the same result. "
        f"Impute it before that step, or pass attribute_after={leaf.name!r}."
    )

    def get_endpoints(cache: NodeCache) -> Matrix:
        points = cache[linear_inputs.node]
        try:
            reject_entries(points, np.isnan, problem)
        except ColumnError as error:
            raise Lineage(linear_inputs.columns, linear_inputs.node).map_error_to_column(error) from None
        return points

    return InputStage(chain(linear_inputs.function, function), linear_inputs.columns, get_endpoints)


def _invert_monotone_columns(stage: InputStage, indices: Array, linear_inputs: LinearInputs) -> InputStage:
    if not isinstance(stage.function, Forest | ObliviousTrees):
        raise OpaqueStepError(stage.columns["nonlinear_step"][indices[0]])
    forest, merge_endpoints = move_thresholds_to_inputs(stage.function, indices, linear_inputs.function)
    columns = stage.columns.copy()
    sign = compute_directions(linear_inputs.function)
    for field in ("slope", "shift"):
        columns[field][indices] = sign * linear_inputs.columns[field][find_input_indices(linear_inputs.function)]
    return InputStage(
        forest, columns, lambda cache: merge_endpoints(stage.get_endpoints(cache), to_dense(cache[linear_inputs.node]))
    )


def _project_mixed_columns(stage: InputStage, indices: Array, linear_inputs: LinearInputs) -> InputStage:
    assert isinstance(stage.function, StepFunction)
    leaf = stage.columns["nonlinear_step"][indices[0]]
    with np.errstate(all="ignore"):
        jacobian = as_differentiable(linear_inputs.function).compute_jacobian(np.ones((1, len(linear_inputs.columns))))
        weights = np.nan_to_num(jacobian[0].T)
    used = np.flatnonzero(weights.any(axis=1))
    mixed = linear_inputs.columns[used]
    if mixed["categorical"].any():
        raise OpaqueStepError(leaf)
    columns = np.concatenate([stage.columns, mixed])
    # The mixed columns receive no attribution, so their source is arbitrary.
    columns["source"][indices] = mixed["source"][0]

    def get_endpoints(cache: NodeCache) -> Matrix:
        return np.hstack([stage.get_endpoints(cache), to_dense(cache[linear_inputs.node][:, used])])

    error_message = format_parse_mismatch(leaf, "mixes a categorical column with others before trees")
    return InputStage(
        ProjectedStepFunction(stage.function, indices, weights[used], error_message), columns, get_endpoints
    )
