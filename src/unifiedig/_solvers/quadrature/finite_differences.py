"""Quadrature of a function whose gradients are central differences, with an estimate of their truncation error."""

from dataclasses import replace

import numpy as np

from unifiedig._ir import Estimate, Function, Options, Paths, Solver
from unifiedig._ir.functions.differences import halve_steps
from unifiedig._solvers.quadrature.solver import build_quadrature_solver

#: An unknown model may be slow, so a block holds few paths.
_MAX_BLOCK_PATHS = 256
#: Up to this `finite_difference_step`, truncation matters only where the model is so steep that the residual shows it.
_NEGLIGIBLE_STEP = 1e-3
#: Nodes on which two steps are compared. Both use the same ones, so most of the quadrature error cancels.
_COMPARISON_NODES = 8
#: A central difference's error is quadratic in its step, so halving the step removes 3/4 of it.
_RICHARDSON_FACTOR = 4 / 3


def build_finite_difference_solver(function: Function, options: Options) -> Solver:
    """Return the quadrature solver of a `function` that contains a `FiniteDifferenceFunction` part."""
    solver = build_quadrature_solver(function, options)
    if options.finite_difference_step > _NEGLIGIBLE_STEP:
        solver = _add_truncation_error(solver, function, options)
    return replace(
        solver,
        method=f"finite differences, {solver.method}",
        hint=f"{solver.hint} If the model is smooth, try another finite_difference_step.",
        max_block_paths=min(solver.max_block_paths or _MAX_BLOCK_PATHS, _MAX_BLOCK_PATHS),
        # An unknown model need not be thread-safe.
        is_thread_safe=False,
    )


def _add_truncation_error(solver: Solver, function: Function, options: Options) -> Solver:
    fixed_nodes = replace(options, n_steps=_COMPARISON_NODES)
    full_step = build_quadrature_solver(function, fixed_nodes)
    half_step = build_quadrature_solver(halve_steps(function), fixed_nodes)

    def attribute(paths: Paths) -> Estimate:
        estimate = solver.attribute(paths)
        assert estimate.variance is not None
        difference = paths.sum_by_source(full_step.attribute(paths).values - half_step.attribute(paths).values)
        error = _RICHARDSON_FACTOR * np.abs(difference).sum(axis=(1, 2))
        return estimate._replace(variance=estimate.variance + error**2)

    return replace(solver, attribute=attribute)
