"""Selects the solver for a function. Planned solvers return values per feature, not per column."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from unifiedig._inputs.steps.opaque import OpaqueStepsFunction
from unifiedig._ir import Array, Estimate, Function, OpaqueFunction, Options, Paths, Solver, StepFunction, iter_chunks
from unifiedig._ir.device import DeviceFunction
from unifiedig._ir.functions.affine import (
    MAX_DENSE_OUTPUTS,
    Affine,
    Centering,
    Identity,
    OutputSelector,
    make_selection,
)
from unifiedig._ir.functions.combine import Concat, chain, get_stages, list_input_stages
from unifiedig._ir.functions.differences import uses_differences
from unifiedig._ir.functions.elementwise import Elementwise
from unifiedig._ir.functions.shift import remove_trailing_shift
from unifiedig._ir.memory import BATCH_ELEMENTS
from unifiedig._solvers.analytic.affine import build_affine_solver, build_sparse_affine_solver
from unifiedig._solvers.analytic.dispatch import find_analytic_solver
from unifiedig._solvers.opaque.transformed_paths.solver import build_transformed_path_solver
from unifiedig._solvers.quadrature.finite_differences import build_finite_difference_solver
from unifiedig._solvers.quadrature.solver import build_quadrature_solver
from unifiedig._solvers.switches import add_missing_switches, build_opaque_shapley_solver, build_shapley_solver
from unifiedig._solvers.trees.cuda.solver import create_cuda_solver
from unifiedig._solvers.trees.linked.solver import create_linked_solver
from unifiedig._solvers.trees.solver import create_step_solver

#: With more classes than this, a specialized solver integrates only each row's target.
_MAX_CLASSES_SOLVED_TOGETHER = 16
#: The maximum number of elements in the matrix that selects a group of outputs.
_MAX_SELECTION_ELEMENTS = BATCH_ELEMENTS // 2
_CUDA_LINK_ERROR = (
    "device='cuda' supports sums of trees, but the explained output applies a link or a loss to that sum. Omit device, "
    "or explain the sum: it is the default for a boosted classifier, output_scale='margin' for a regressor, and "
    "output_scale='probability' for a forest of classification trees."
)


def plan_solver(function: Function, options: Options) -> Solver:
    """Return a specialized solver for `function` if there is one, and otherwise a numerical one."""
    function = remove_trailing_shift(function)
    if options.switch_option_name:
        return _plan_switching_solver(function, options)
    first, *rest = get_stages(function)
    if isinstance(first, OpaqueStepsFunction):
        return build_transformed_path_solver(first, rest, lambda inner: plan_solver(inner, options))
    if isinstance(first, OpaqueFunction):
        return _sum_by_feature(first.create_solver(rest, options))
    dense_equivalent = isinstance(first, DeviceFunction) and options.n_steps is None and first.dense_equivalent
    if solver := _find_specialized_solver(chain(dense_equivalent, *rest) if dense_equivalent else function, options):
        return solver
    if function.n_outputs > MAX_DENSE_OUTPUTS:
        return _build_output_group_solver(function, options)
    build_solver = build_finite_difference_solver if uses_differences(function) else build_quadrature_solver
    return _sum_by_feature(build_solver(function, options))


def _plan_switching_solver(function: Function, options: Options) -> Solver:
    """Return a solver in which all features, or those with a missing-value code, switch at the midpoint."""
    first, *rest = get_stages(function)
    if isinstance(first, OpaqueStepsFunction) and options.switches_all_features:
        return build_opaque_shapley_solver(first, function)
    if isinstance(first, Concat) and first.has_steps and len(rest) == 1 and isinstance(rest[0], Affine):
        return _build_additive_solver(first, rest[0], options)

    solver = plan_solver(function, replace(options, categorical_features=None, missing_values=None))
    stages = [stage for stage, _ in list_input_stages(function)]
    has_tree_kernels = all(isinstance(stage, StepFunction) and stage.is_exact for stage in stages)
    # Tree kernels switch columns themselves, and without interactions the path does not matter.
    if has_tree_kernels or solver.max_block_paths is None:
        return solver
    if isinstance(first, DeviceFunction) and first.dense_equivalent:
        function = chain(first.dense_equivalent, *rest)
    if options.switches_all_features:
        return build_shapley_solver(function, is_thread_safe=solver.is_thread_safe)
    if isinstance(first, OpaqueStepsFunction | OpaqueFunction | StepFunction):
        return solver
    return add_missing_switches(solver, function)


def _find_specialized_solver(function: Function, options: Options) -> Solver | None:
    """Return a solver that exploits the structure of `function`, or None if it needs general quadrature."""
    *inner, last = get_stages(function)
    has_many_outputs = function.n_outputs > MAX_DENSE_OUTPUTS
    if isinstance(function, Affine):
        is_sparse = has_many_outputs and sparse.issparse(function.weights)
        return build_sparse_affine_solver(function) if is_sparse else _sum_by_feature(build_affine_solver(function))
    if isinstance(function, StepFunction):
        create_solver = create_cuda_solver if options.device == "cuda" else create_step_solver
        return _sum_by_feature(create_solver(function))
    if isinstance(last, OutputSelector) and (
        solver := _find_target_solver(chain(*inner or [Identity(last.n_inputs)]), last, options)
    ):
        return solver
    # A linear last stage commutes with the integral.
    if isinstance(last, Centering):
        solver = _find_specialized_solver(chain(*inner), options)
        return solver and _transform_outputs(
            solver, lambda values, paths: last.propagate_attributions(values), last.n_inputs
        )
    # An elementwise stage distributes over a concatenation, so each part keeps its specialized solver.
    if isinstance(last, Elementwise) and len(inner) == 1 and isinstance(inner[0], Concat):
        function = Concat([chain(part, Elementwise(last.scalar_function, part.n_outputs)) for part in inner[0].parts])
    if isinstance(function, Concat):
        return _build_additive_solver(function, Identity(function.n_outputs), options)
    if isinstance(last, Affine) and len(inner) == 1 and isinstance(inner[0], Concat):
        return _build_additive_solver(inner[0], last, options)
    if isinstance(last, Affine) and len(inner) == 1 and function.has_steps:
        return _transform_outputs(
            plan_solver(inner[0], options), lambda values, paths: last.propagate_attributions(values), last.n_inputs
        )
    if function.has_steps and options.device == "cuda":
        raise ValueError(_CUDA_LINK_ERROR)
    if function.has_steps:
        return _sum_by_feature(create_linked_solver(function))
    if has_many_outputs and not isinstance(last, Affine):
        return None  # An analytic solver would allocate an (outputs, outputs) identity matrix.
    solver = find_analytic_solver(function) if options.n_steps is None else None
    return solver and _sum_by_feature(solver)


def _find_target_solver(function: Function, selector: OutputSelector, options: Options) -> Solver | None:
    """Return a specialized solver for the output of `function` that `selector` selects for each row, or None."""
    if function.has_steps or selector.n_inputs <= _MAX_CLASSES_SOLVED_TOGETHER:
        solver = _find_specialized_solver(function, options)
        return solver and _transform_outputs(
            solver, lambda values, paths: selector.propagate_attributions(values, paths.result_ids), selector.n_inputs
        )

    def attribute(paths: Paths) -> Estimate:
        keys = selector.keys[paths.row_ids]
        groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
        parts = []
        ids = []
        for rows in groups:
            block = paths.select_block(rows)
            parts.append(plan_solver(chain(function, selector.to_affine(keys[rows[0]])), options).attribute(block))
            ids.append(block.result_ids)
        order = np.argsort(np.concatenate(ids), kind="stable")
        fields = [None if field[0] is None else np.concatenate(field)[order] for field in zip(*parts, strict=True)]
        return Estimate._make(fields)

    solver = _find_specialized_solver(chain(function, selector.to_affine(0)), options)
    return solver and replace(solver, attribute=attribute)


def _build_output_group_solver(function: Function, options: Options) -> Solver:
    """Return a solver that integrates the outputs in groups, so that memory is not quadratic in their number."""
    total_outputs = function.n_outputs
    groups = list(
        iter_chunks(total_outputs, int(np.clip(_MAX_SELECTION_ELEMENTS // total_outputs, 1, MAX_DENSE_OUTPUTS)))
    )

    def plan_group_solver(group: slice) -> Solver:
        return plan_solver(chain(function, make_selection(np.arange(group.start, group.stop), total_outputs)), options)

    def attribute(paths: Paths) -> Estimate:
        parts = [plan_group_solver(group).attribute(paths) for group in groups]
        # The L1 errors of different outputs add linearly.
        errors = [np.sqrt(part.variance) for part in parts if part.variance is not None]
        values = np.concatenate([part.values for part in parts], axis=1)
        return Estimate(values, variance=np.sum(errors, axis=0) ** 2 if errors else None)

    return replace(plan_group_solver(groups[0]), attribute=attribute)


def _build_additive_solver(parts: Concat, combination: Affine, options: Options) -> Solver:
    """Return a solver for a linear `combination` of `parts`.

    Each part is planned separately, for only the outputs in which it has a nonzero weight.
    """
    weights = combination.weights
    solvers = []
    output_indices = []
    for part, span in zip(parts.parts, parts.output_slices, strict=True):
        outputs = np.unique(weights[span].nonzero()[1])
        outputs = outputs if len(outputs) else np.arange(1)  # A member with a weight of zero.
        solvers.append(plan_solver(chain(part, Affine(weights[span][:, outputs])), options))
        output_indices.append(slice(None) if len(outputs) == combination.n_outputs else outputs)

    def attribute(paths: Paths) -> Estimate:
        values = np.zeros((len(paths.result_ids), combination.n_outputs, paths.n_sources))
        variances = []
        for solver, span, outputs in zip(solvers, parts.input_slices, output_indices, strict=True):
            term = solver.attribute(paths.select_columns(span))
            values[:, outputs] += term.values
            if term.variance is not None:
                variances.append(term.variance)
        return Estimate(values, variance=np.sum(variances, axis=0) if variances else None)

    block_sizes = [solver.max_block_paths for solver in solvers if solver.max_block_paths is not None]
    return Solver(
        " + ".join(dict.fromkeys(solver.method for solver in solvers)),
        attribute,
        min(block_sizes, default=None),
        max(solver.rtol for solver in solvers),
        " ".join(dict.fromkeys(solver.hint for solver in solvers if solver.hint)),
        all(solver.is_thread_safe for solver in solvers),
        max(solver.inner_output_count for solver in solvers),
    )


def _transform_outputs(solver: Solver, transform: Callable[[Array, Paths], Array], output_count: int) -> Solver:
    """Apply a linear `transform` to the `output_count` outputs of `solver`, preserving the relative error."""

    def attribute(paths: Paths) -> Estimate:
        estimate = solver.attribute(paths)
        values = transform(estimate.values, paths)
        if estimate.variance is None:
            return Estimate(values)
        input_norm, output_norm = (np.einsum("nkd->n", np.abs(array)) for array in (estimate.values, values))
        gain = np.divide(output_norm, input_norm, out=np.ones(len(input_norm)), where=input_norm > 0)
        return Estimate(values, variance=estimate.variance * gain**2)

    return replace(solver, attribute=attribute, inner_output_count=max(solver.inner_output_count, output_count))


def _sum_by_feature(solver: Solver) -> Solver:
    """Sum a solver's values over the columns of each feature."""

    def attribute(paths: Paths) -> Estimate:
        estimate = solver.attribute(paths)
        return estimate._replace(values=paths.sum_by_source(estimate.values))

    return replace(solver, attribute=attribute)
