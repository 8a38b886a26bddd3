"""Builds the solver of a model behind opaque steps."""

from collections.abc import Callable, Sequence

import numpy as np

from unifiedig._inputs.steps.opaque import OpaqueStepsFunction
from unifiedig._ir import Estimate, Function, Paths, Solver
from unifiedig._ir.functions.affine import Affine, OutputSelector
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.memory import BATCH_ELEMENTS, compute_batch_size
from unifiedig._solvers.opaque.transformed_paths.attribution import InnerModel
from unifiedig._solvers.opaque.transformed_paths.bisection import integrate_curves
from unifiedig._solvers.opaque.transformed_paths.trajectories import Trajectories

#: Every path has at least about this many knots, and this many times more if the steps contain trees.
_KNOTS_PER_PATH = 8
_KNOT_FACTOR_FOR_TREES = 64
_MAX_BLOCK_PATHS = 8192
#: The chords' changes sum to the path's, so the completeness tolerance is that of a search for jumps.
_COMPLETENESS_RTOL = 1e-6
_HINT = "If a step is steep or discontinuous between these rows and the background, name it in attribute_after."


def build_transformed_path_solver(
    opaque: OpaqueStepsFunction, later_stages: Sequence[Function], plan: Callable[[Function], Solver]
) -> Solver:
    """Return the solver, by feature, of a function behind opaque steps that is followed by `later_stages`."""
    function = chain(opaque.inner, *later_stages)
    inner_solver = plan(function)
    is_linear = all(isinstance(stage, Affine | OutputSelector) for stage in get_stages(function))
    if opaque.steps.is_columnwise and is_linear:
        return inner_solver  # The integral of a linear function does not depend on the curve between its endpoints.
    model = InnerModel(function, plan)
    table = opaque.build_table()

    def attribute_paths(paths: Paths) -> Estimate:
        values, error = integrate_curves(Trajectories(table, paths), model, paths)
        if table.feature_order is not None:
            values = values[..., np.argsort(table.feature_order)]
        # The errors of different paths are taken to be half independent and half correlated.
        variance = error**2 if paths.per_path else (paths.reduce(error**2, power=2) + paths.reduce(error) ** 2) / 2
        return Estimate(paths.reduce(values), variance=variance)

    elements_per_path = max(function.n_inputs, len(table.feature_names)) * function.n_outputs**0.5
    block_size = min(compute_batch_size(elements_per_path, BATCH_ELEMENTS // _KNOTS_PER_PATH), _MAX_BLOCK_PATHS)
    return Solver(
        f"{inner_solver.method.removeprefix('exact ')}, along chords through the steps",
        attribute_paths,
        max(1, block_size // _KNOT_FACTOR_FOR_TREES) if opaque.steps.has_trees else block_size,
        max(inner_solver.rtol, _COMPLETENESS_RTOL),
        f"{inner_solver.hint} {_HINT}".strip(),
        is_thread_safe=False,  # The steps need not be thread-safe.
    )
