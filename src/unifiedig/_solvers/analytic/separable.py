"""Closed-form solver for additively separable functions. It needs only the mean baseline terms, not each path."""

from dataclasses import replace

from unifiedig._ir import Estimate, Function, Paths, Solver
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.columnwise import find_input_indices
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._solvers.analytic.affine import build_attribution_matrix, compute_mean_displacement


def build_separable_solver(function: Function) -> Solver | None:
    """Build a solver that attributes to each column the change in its terms, or return None if not separable."""
    *inner, output_map = get_stages(function)
    if not (inner and isinstance(output_map, Affine)):
        inner = [function]
        output_map = Identity(function.n_outputs)
    terms = chain(*inner)
    input_indices = find_input_indices(terms)
    if (input_indices < 0).any():
        return None
    attribution_matrix = build_attribution_matrix(output_map.weights, input_indices, function.n_inputs)

    def attribute(paths: Paths) -> Estimate:
        change = compute_mean_displacement(replace(paths, rows=terms(paths.rows), baselines=terms(paths.baselines)))
        return Estimate((change @ attribution_matrix).reshape(-1, function.n_outputs, function.n_inputs))

    return Solver("exact additive", attribute, max_block_paths=None)
