"""The solver for the interactions of a forest whose outputs are only combined linearly."""

from dataclasses import replace

from unifiedig._ir import Array, Estimate, Function, Paths, Solver
from unifiedig._ir.functions.affine import Affine, OutputSelector
from unifiedig._ir.functions.combine import get_stages
from unifiedig._ir.functions.shift import remove_trailing_shift
from unifiedig._ir.memory import compute_batch_size
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.solver import create_step_solver

#: Each feature affects only a fraction of a block's paths, which must still fill the kernel's vectors.
_MAX_BLOCK_PATHS = 4096


def find_forest_solver(function: Function, features: Array) -> Solver | None:
    """Return a solver with values of shape (rows, outputs, len(features) * all features), or None if none applies."""
    forest, *later_stages = get_stages(remove_trailing_shift(function))
    linear_stages = [stage for stage in later_stages if isinstance(stage, Affine | OutputSelector)]
    if not isinstance(forest, Forest) or len(linear_stages) < len(later_stages):
        return None

    def attribute(paths: Paths) -> Estimate:
        by_column = forest.compute_interactions(paths, features)
        by_feature = paths.sum_by_source(by_column.reshape(paths.n_rows, -1, forest.n_inputs))
        values = by_feature.reshape(paths.n_rows, forest.n_outputs, -1)
        for stage in linear_stages:
            if isinstance(stage, OutputSelector):
                values = stage.propagate_attributions(values, paths.row_ids)
            else:
                values = stage.propagate_attributions(values)
        return Estimate(values)

    solver = create_step_solver(forest)
    assert solver.max_block_paths is not None
    block_size = min(solver.max_block_paths, _MAX_BLOCK_PATHS, compute_batch_size(forest.n_inputs * forest.n_outputs))
    return replace(solver, attribute=attribute, max_block_paths=block_size, inner_output_count=forest.n_outputs)
