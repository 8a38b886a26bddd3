"""Solvers for features that switch at the midpoint, in functions whose own solver can only interpolate them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from unifiedig._inputs.steps.opaque import OpaqueStepsFunction
from unifiedig._ir import Array, Estimate, Function, Paths, Solver, StepFunction, iter_chunks, to_dense
from unifiedig._ir.functions.combine import find_step_columns, get_max_size, list_input_stages
from unifiedig._ir.interpolation import SWITCH_TIME, interpolate_points
from unifiedig._ir.memory import MAX_CALL_ROWS, compute_batch_size
from unifiedig._ir.paths import MIDPOINT, SWITCH_CODE
from unifiedig._solvers.opaque.coordinate_paths.ties import TIE_RADIUS
from unifiedig._solvers.opaque.transformed_paths.trajectories import Trajectories
from unifiedig._solvers.shapley import ShapleyValues, compute_shapley_values, hash_paths

_SHAPLEY_METHOD = "exact Shapley values of coalitions"
#: A path costs up to thousands of evaluations, so blocks are small to keep Ctrl-C responsive.
_SHAPLEY_BLOCK_PATHS = 256


def build_shapley_solver(function: Function, *, is_thread_safe: bool) -> Solver:
    """Return the solver, by feature, in which every column of `function` switches at the midpoint."""

    def attribute(paths: Paths) -> Estimate:
        start = paths.expand_baselines(to_dense(paths.baselines))
        end = paths.expand_rows(to_dense(paths.rows))
        return _reduce_games(paths, _solve_switches(function, paths, start, end))

    return Solver(
        _SHAPLEY_METHOD, attribute, _SHAPLEY_BLOCK_PATHS, is_thread_safe=is_thread_safe, stores_path_values=True
    )


def build_opaque_shapley_solver(opaque_stage: OpaqueStepsFunction, function: Function) -> Solver:
    """Like `build_shapley_solver`, if `function` starts with `opaque_stage`: coalitions are rows of the raw table."""
    table = opaque_stage.build_table()

    def attribute(paths: Paths) -> Estimate:
        trajectories = Trajectories(table, paths)

        def compute_points(path: Array, is_member: Array) -> Array:
            return trajectories.evaluate(path, is_member.astype(float))

        games = _solve_games(function, paths, compute_points, trajectories.lines.switches)
        if table.feature_order is not None:
            games = games._replace(values=games.values[:, np.argsort(table.feature_order)])
        return _reduce_games(paths, games)

    return Solver(_SHAPLEY_METHOD, attribute, _SHAPLEY_BLOCK_PATHS, is_thread_safe=False, stores_path_values=True)


def add_missing_switches(solver: Solver, function: Function) -> Solver:
    """Wrap `solver`, which solves `function` by feature, so that smooth columns marked as missing switch.

    A path with such a column is split into the segment before the midpoint, a tie, and the segment after it.
    """
    attribute = partial(_attribute_with_switches, solver, function, ~find_step_columns(function))
    return replace(solver, attribute=attribute, stores_path_values=True)


def _attribute_with_switches(solver: Solver, function: Function, is_smooth: Array, paths: Paths) -> Estimate:
    assert paths.rows_missing is not None
    assert paths.baselines_missing is not None
    is_coded_row = paths.rows_missing[:, is_smooth].any(axis=1)
    is_coded_baseline = paths.baselines_missing[:, is_smooth].any(axis=1)
    if not (is_coded_row.any() or is_coded_baseline.any()):
        return solver.attribute(paths)
    if paths.paired:
        is_coded_row |= paths.group_by_row(is_coded_baseline).any(axis=1)
        is_coded_baseline = np.zeros(paths.baselines_per_row, bool)
    is_split = (is_coded_row[:, None] | is_coded_baseline).ravel()

    values = np.zeros((paths.path_count, function.n_outputs, paths.n_sources))
    error = np.zeros(paths.path_count)
    values[is_split], error[is_split] = _attribute_split_paths(
        solver, function, paths.select_paths(np.flatnonzero(is_split))
    )
    # The errors of a row's paths may all have one sign, so they add linearly.
    values = paths.reduce(values)
    error = paths.reduce(error)
    if not is_split.all():
        estimate = solver.attribute(
            paths.select_block(np.flatnonzero(~is_coded_row), np.flatnonzero(~is_coded_baseline))
        )
        entries = ~is_split if paths.per_path else ~is_coded_row
        values[entries] += estimate.values
        if estimate.variance is not None:
            error[entries] += np.sqrt(estimate.variance)
    return Estimate(values, variance=error**2 if solver.rtol or error.any() else None)


def _attribute_split_paths(solver: Solver, function: Function, paths: Paths) -> tuple[Array, Array]:
    """Return the values (paths, outputs, features) and L1 errors (paths,) of `paths` with one baseline per row."""
    paths = replace(paths, rows=to_dense(paths.rows), baselines=to_dense(paths.baselines))
    start = paths.baselines
    end = paths.rows
    is_discrete, is_crossing = _find_midpoint_columns(function, paths)
    radius = TIE_RADIUS * (is_discrete | is_crossing)
    before, after = (
        interpolate_points(start, end, np.arange(len(start)), times, is_discrete)
        for times in (SWITCH_TIME - radius, SWITCH_TIME + radius)
    )
    ties = _solve_switches(function, paths, before, after)
    values = ties.values.swapaxes(1, 2)
    error = np.sqrt(ties.variance)
    for segment_start, segment_end in (start, before), (after, end):
        segments = Paths(
            segment_end, segment_start, np.ones(len(start)), paths.row_ids, paths.source, paths.n_features, paired=True
        )
        estimate = solver.attribute(segments)
        values += estimate.values
        if estimate.variance is not None:
            error += np.sqrt(estimate.variance)
    return values, error


def _find_midpoint_columns(function: Function, paths: Paths) -> tuple[Array, Array]:
    """Return two masks (paths, columns): the columns that switch, and those that cross a threshold at the midpoint."""
    assert paths.rows_missing is not None
    is_discrete = paths.rows_missing | paths.baselines_missing
    is_crossing = np.zeros_like(is_discrete)
    for stage, columns in list_input_stages(function):
        if isinstance(stage, StepFunction):
            assert stage.categorical is not None
            stage_paths = paths.select_columns(columns)
            codes = stage_paths.compute_switch_codes(stage.categorical, stage.find_single_split_columns())
            is_discrete[:, columns] = np.add(*codes) >= SWITCH_CODE
            jumps = stage.compute_jumps(stage_paths)
            is_tied = jumps.time_index == MIDPOINT
            is_crossing[jumps.path[is_tied], columns.start + jumps.column[is_tied]] = True
    return is_discrete, is_crossing


def _solve_switches(function: Function, paths: Paths, before: Array, after: Array) -> ShapleyValues:
    """Return each path's Shapley values for the switch from `before` to `after`, both (paths, columns)."""
    source = np.arange(before.shape[1]) if paths.source is None else paths.source
    changed_path, changed_column = np.nonzero((before != after) & ~(np.isnan(before) & np.isnan(after)))
    is_player = np.zeros((len(before), paths.n_sources), bool)
    is_player[changed_path, source[changed_column]] = True

    def compute_points(path: Array, is_member: Array) -> Array:
        return np.where(is_member[:, source], after[path], before[path])

    return _solve_games(function, paths, compute_points, is_player)


def _solve_games(
    function: Function, paths: Paths, compute_points: Callable[[Array, Array], Array], is_player: Array
) -> ShapleyValues:
    """Solve one game for each path among the features in `is_player` (paths, features).

    `compute_points` maps path indices (n,) and memberships (n, features) to the inputs (n, columns) of `function`.
    """
    row_ids = paths.expand_rows(paths.row_ids)
    batch_size = min(compute_batch_size(max(get_max_size(function), paths.n_sources)), MAX_CALL_ROWS)

    def evaluate_coalitions(games: Array, members: Array) -> Array:
        path = games.repeat(members.shape[1])
        is_member = members.reshape(len(path), -1)
        outputs = [
            function(compute_points(path[batch], is_member[batch]), row_ids[path[batch]])
            for batch in iter_chunks(len(path), batch_size)
        ]
        return np.concatenate(outputs).reshape(*members.shape[:2], -1)

    return compute_shapley_values(
        evaluate_coalitions,
        is_player,
        function.n_outputs,
        seeds=hash_paths(paths),
        weights=paths.expand_baselines(paths.weights),
        batch_size=batch_size,
    )


def _reduce_games(paths: Paths, games: ShapleyValues) -> Estimate:
    variance = paths.reduce(games.variance, power=2) if games.variance.any() else None
    return Estimate(paths.reduce(games.values.swapaxes(1, 2)), variance=variance)
