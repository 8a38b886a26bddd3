"""Selection of the closed-form solver that matches a function's structure."""

from collections.abc import Sequence

import numpy as np

from unifiedig._ir import Array, Function, Solver, to_dense
from unifiedig._ir.functions.affine import Affine, Identity, OutputSelector
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.differences import FiniteDifferenceFunction
from unifiedig._ir.functions.elementwise import get_activations, get_unit_parameters
from unifiedig._ir.functions.probability import LogSoftmax, Softmax
from unifiedig._ir.functions.radial import GaussianKernel
from unifiedig._solvers.analytic.divided_differences import build_hidden_layer_solver, build_linear_link_solver
from unifiedig._solvers.analytic.gaussian import build_gaussian_solver
from unifiedig._solvers.analytic.piecewise_linear import build_piecewise_linear_solver
from unifiedig._solvers.analytic.separable import build_separable_solver


def find_analytic_solver(function: Function) -> Solver | None:
    """Return an exact solver for `function`, or None if it has none that is cheaper than quadrature."""
    stages = list(get_stages(function))
    first = stages.pop(0) if isinstance(stages[0], Affine) else Identity(function.n_inputs)
    assert isinstance(first, Affine)
    if not _has_mixed_inputs(first) and (separable := build_separable_solver(function)):
        return separable
    last = stages[-1] if isinstance(stages[-1], Affine) else Identity(function.n_outputs)
    middle = stages[:-1] if last is stages[-1] else stages
    match middle:
        case [layer] if activations := get_activations(layer):
            return build_hidden_layer_solver(first, activations, last)
        case [GaussianKernel() as kernel]:
            return build_gaussian_solver(first, kernel, last)
    if isinstance(stages[0], FiniteDifferenceFunction) and function.n_inputs == 1:
        return build_linear_link_solver(Identity(1), function)
    if not isinstance(first, Identity) and (linear_link := _split_scores_and_link(first, stages)):
        return build_linear_link_solver(*linear_link)
    return _find_relu_solver([first], stages)


def _has_mixed_inputs(linear: Affine) -> bool:
    """Return whether the first output reads several inputs, a cheap test that rules out the separable solver."""
    is_dense = not isinstance(linear, Identity) and isinstance(linear.weights, np.ndarray)
    return is_dense and bool(np.count_nonzero(linear.weights[:, 0]) > 1)


def _split_scores_and_link(linear: Affine, later_stages: Sequence[Function]) -> tuple[Affine, Function] | None:
    """Split ``chain(linear, *later_stages)`` into scores and a link that `compute_mean_jacobian` supports.

    Two logits with proportional weights are reduced to one score. Return None if there is no such split.
    """
    if (
        later_stages
        and isinstance(later_stages[0], Softmax | LogSoftmax)
        and all(isinstance(stage, Affine | OutputSelector) for stage in later_stages[1:])
    ):
        return linear, chain(*later_stages)
    if not later_stages or later_stages[-1].n_outputs > 1 or linear.n_outputs > 2:
        return None
    weights = to_dense(linear.weights)
    row, column = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    multiples = weights[[row]] / (weights[row, column] or 1)
    if not np.array_equal(weights[:, [column]] * multiples, weights):
        return None
    shift = linear.bias[column]
    return Affine(weights[:, [column]], shift), chain(Affine(multiples, linear.bias - shift * multiples), *later_stages)


def _find_relu_solver(maps: list[Affine], stages: list[Function]) -> Solver | None:
    """Return the solver of a ReLU network, or None. Its leading layers are moved from `stages` to `maps`."""
    negative_slopes: list[Array] = []
    while (
        stages and (slopes := get_unit_parameters(stages[0], lambda activation: activation.negative_slope)) is not None
    ):
        following = stages[1] if len(stages) > 1 else None
        negative_slopes.append(slopes)
        maps.append(following if isinstance(following, Affine) else Identity(len(slopes)))
        del stages[: 1 + isinstance(following, Affine)]
    if not stages:
        return build_piecewise_linear_solver(maps, negative_slopes, None)
    if len(maps) > 1 and (linked := _split_scores_and_link(maps[-1], stages)):
        return build_piecewise_linear_solver([*maps[:-1], linked[0]], negative_slopes, linked[1])
    return None
