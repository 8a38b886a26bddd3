"""Attributes straight chords with the inner model's own solver, and accumulates each path's values."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Function, Paths, Solver, StepFunction, iter_chunks
from unifiedig._ir.functions.combine import list_input_stages, map_input_stages
from unifiedig._solvers.opaque.transformed_paths import mixed_columns
from unifiedig._solvers.opaque.transformed_paths.sparsity import JacobianSparsity
from unifiedig._solvers.opaque.transformed_paths.trajectories import Chords, Trajectories

#: A smooth model's slope is measured over at least this fraction of a column's magnitude.
_MIN_RELATIVE_CHANGE = 1e-7
#: Solvers are cached for this many groupings of the columns, since laying out large trees is slow.
_CACHED_SOLVERS = 4


class InnerModel:
    """The function behind the steps, and how it reads each of its columns."""

    def __init__(self, function: Function, plan: Callable[[Function], Solver]) -> None:
        self.function = function
        self._plan = plan
        self.is_smooth = np.ones(function.n_inputs, bool)
        self.is_split_once = np.zeros(function.n_inputs, bool)
        for stage, columns in list_input_stages(function):
            if isinstance(stage, StepFunction):
                self.is_smooth[columns] = False
                self.is_split_once[columns] = stage.find_single_split_columns()
        self.get_solver = lru_cache(_CACHED_SOLVERS)(self._plan_solver)

    def _plan_solver(self, source: tuple[int, ...]) -> Solver:
        """Return a solver in which columns with the same `source` are one player in a tie."""

        def group_columns(stage: Function, columns: slice) -> Function:
            if not isinstance(stage, StepFunction):
                return stage
            groups = np.array(source[columns])
            return stage.group_columns(groups, np.zeros(len(groups), bool))

        return self._plan(map_input_stages(self.function, group_columns))


class ChordAttributor:
    """Attributes chords of one block of paths. `ranges` (paths, columns) is how far each column varies on a path."""

    def __init__(
        self, trajectories: Trajectories, model: InnerModel, sparsity: JacobianSparsity, ranges: Array
    ) -> None:
        self.trajectories = trajectories
        self.model = model
        self.sparsity = sparsity
        self.ranges = ranges
        path_count, self.feature_count = trajectories.lines.moves.shape
        # The sources are the features, then the mixed columns, and then one for all constant columns.
        self._source = np.where(
            sparsity.sole_feature < 0, self.feature_count + len(sparsity.mixed), sparsity.sole_feature
        )
        self._source[sparsity.mixed] = self.feature_count + np.arange(len(sparsity.mixed))
        self._solver = model.get_solver(tuple(self._source.tolist()))
        #: (paths, outputs, features) The sum of the values that were added.
        self.totals = np.zeros((path_count, model.function.n_outputs, self.feature_count))
        #: (paths,) The estimated L1 error of the inner solver, the ties and the jumps.
        self.errors = np.zeros(path_count)

    def attribute_chords(self, chords: Chords) -> tuple[Array, Array, Array]:
        """Return the values by feature and by source, and the L1 norm (chords,) of those due to unlocated jumps."""
        mixed = self.sparsity.mixed
        unresolved = np.zeros(len(chords.path))
        if not len(mixed):
            by_source = self.attribute_by_source(chords)
            return by_source, by_source, unresolved
        # Features that cancel in a column still receive the slope of a smooth model, which needs a nonzero change.
        start = chords.start[:, mixed]
        magnitude = np.abs(start) + self.ranges[:, mixed][chords.path] + _MIN_RELATIVE_CHANGE
        min_change = _MIN_RELATIVE_CHANGE * magnitude
        is_constant = (np.abs(chords.end[:, mixed] - start) < min_change) & self.model.is_smooth[mixed]
        end = chords.end.copy() if is_constant.any() else chords.end
        end[:, mixed] = np.where(is_constant, start + min_change, end[:, mixed])

        by_source = self.attribute_by_source(chords._replace(end=end))
        values, by_column = np.split(by_source.copy(), [self.feature_count], axis=2)
        active = np.flatnonzero(by_column.any(axis=(1, 2)))
        change = end[active][:, mixed] - start[active]
        slopes = by_column[active] / np.where(np.isnan(change) | (change == 0), np.inf, change)[:, None]
        mixed_values, unresolved[active] = mixed_columns.apply_chain_rule(
            self.trajectories, self.sparsity, chords.select(active), slopes
        )
        values[active] += mixed_values
        # A smooth model averages over the many steps of a rounded column, while a jump of trees is due to one of them.
        return values, by_source, unresolved * self.model.function.has_steps

    def attribute_by_source(self, chords: Chords) -> Array:
        """Return the inner solver's values (chords, outputs, features + mixed columns)."""
        source_count = self.feature_count + len(self.sparsity.mixed) + 1
        count = len(chords.path)
        paths = Paths(
            chords.end,
            chords.start,
            np.ones(count),
            self.trajectories.row_ids[chords.path],
            self._source,
            source_count,
            paired=True,
            is_instantaneous=bool(chords.is_jump.any()),
        )
        values = np.empty((count, self.model.function.n_outputs, source_count))
        # Solvers require ascending row IDs.
        order = np.argsort(chords.path, kind="stable")
        for chunk in iter_chunks(count, self._solver.max_block_paths or max(count, 1)):
            index = order[chunk]
            estimate = self._solver.attribute(paths.select_block(index))
            values[index] = estimate.values
            if estimate.variance is not None:
                np.add.at(self.errors, chords.path[index], np.sqrt(estimate.variance))
        return values[..., :-1]

    def add_values(self, path: Array, values: Array) -> None:
        self.totals += self.sum_by_path(path, values)

    def sum_by_path(self, path: Array, values: Array) -> Array:
        count = len(path)
        sums = sparse.csc_array((np.ones(count), path, np.arange(count + 1)), shape=(len(self.totals), count))
        return (sums @ values.reshape(count, self.totals[0].size)).reshape(self.totals.shape)
