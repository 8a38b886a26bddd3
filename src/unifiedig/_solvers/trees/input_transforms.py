"""Step functions of transformed columns, expressed on paths that are straight in the columns before the transform."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from unifiedig._ir import Array, Function, Jumps, Matrix, Paths, StepFunction, Ties, UnsupportedModelError
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.functions.columnwise import (
    compute_directions,
    find_input_indices,
    find_preimage,
    find_unique_targets,
    from_ordinal,
    to_ordinal,
)
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees


def move_thresholds_to_inputs(
    forest: Forest | ObliviousTrees, columns: Array, transform: Function
) -> tuple[StepFunction, Callable[[Array, Array], Array]]:
    """Convert the thresholds on `columns`, the monotone outputs of `transform`, to the units of its inputs.

    Return the new forest, and a function that maps (the original forest's points, the inputs of `transform`) to the
    new forest's points. That function keeps each point on the same side of every split as in the original forest,
    regardless of rounding.
    """
    output = np.full(forest.n_inputs, -1)
    output[columns] = np.arange(len(columns))
    is_split = forest.left >= 0 if isinstance(forest, Forest) else ~forest.is_hash
    splits = np.flatnonzero(is_split & np.isfinite(forest.effective_threshold) & np.isin(forest.column, columns))
    outputs, unique_thresholds, position = find_unique_targets(
        output[forest.column[splits]], forest.effective_threshold[splits]
    )
    starts = np.searchsorted(outputs, np.arange(1, len(columns)))
    old_thresholds = np.split(unique_thresholds, starts)
    new_thresholds = [
        _make_strictly_increasing(part)
        for part in np.split(find_preimage(transform, outputs, unique_thresholds), starts)
    ]
    effective_threshold = forest.effective_threshold.astype(float)
    threshold = forest.threshold.astype(float)
    effective_threshold[splits] = threshold[splits] = np.concatenate(new_thresholds)[position]
    bounds = [(np.r_[-np.inf, np.nextafter(part, np.inf)], np.r_[part, np.inf]) for part in new_thresholds]
    input_index = find_input_indices(transform)
    sign = compute_directions(transform)

    def map_points(transformed: Array, inputs: Array) -> Array:
        result = transformed.copy()
        signed_inputs = np.nan_to_num(inputs[:, input_index] * sign)
        for k, (column, thresholds, (lower, upper)) in enumerate(zip(columns, old_thresholds, bounds, strict=True)):
            interval = thresholds.searchsorted(transformed[:, column])
            result[:, column] = np.minimum(np.maximum(signed_inputs[:, k], lower[interval]), upper[interval])
        result[np.isnan(transformed)] = np.nan
        return result

    return replace(forest, effective_threshold=effective_threshold, threshold=threshold), map_points


def _make_strictly_increasing(thresholds: Array) -> Array:
    """Separate thresholds that a discontinuity of the transform merged by one ULP, so a point can lie between them."""
    steps = np.arange(len(thresholds))
    return from_ordinal(np.maximum.accumulate(to_ordinal(thresholds) - steps) + steps)


class ProjectedStepFunction(StepFunction):
    """A step function whose `columns` are linear projections of additional inputs, appended after those of `inner`.

    A projection is linear along a straight path. Its jumps are divided among the inputs in proportion to their
    contributions to its change. `weights` has shape (inputs, columns), and `error_message` is raised if one of these
    inputs is categorical.
    """

    def __init__(self, inner: StepFunction, columns: Array, weights: Array, error_message: str) -> None:
        self.inner = inner
        self.columns = columns
        self.weights = weights
        self.error_message = error_message
        self.n_inputs = inner.n_inputs + len(weights)
        self.n_outputs = inner.n_outputs
        self.method = inner.method
        self.is_exact = inner.is_exact
        self.hint = inner.hint
        self.is_thread_safe = inner.is_thread_safe
        self._inner_columns = slice(inner.n_inputs)

    @property
    def cost(self) -> float:  # type: ignore[override]
        return self.inner.cost * len(self.weights)

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self.inner(x[:, self._inner_columns], row)

    def bound_rounding_error(self, x: Matrix, noise: Matrix, eps: float, row: Array | None = None) -> Array:
        return self.inner.bound_rounding_error(x[:, self._inner_columns], noise[:, self._inner_columns], eps, row)

    def group_columns(self, source: Array, categorical: Array) -> "ProjectedStepFunction":
        if categorical[self.inner.n_inputs :].any():
            raise UnsupportedModelError(self.error_message)
        source = source[self._inner_columns].copy()
        categorical = categorical[self._inner_columns].copy()
        source[self.columns] = source.max() + 1 + np.arange(len(self.columns))
        categorical[self.columns] = False
        return ProjectedStepFunction(
            self.inner.group_columns(source, categorical), self.columns, self.weights, self.error_message
        )

    def _compute_inner_jumps(self, paths: Paths) -> tuple[Jumps, Array, Array, Array]:
        """Return the inner jumps, each jump's projection index (or -1), and each path's input and projection
        changes.
        """
        jumps = self.inner.compute_jumps(paths.select_columns(self._inner_columns))
        projection = np.full(self.inner.n_inputs, -1)
        projection[self.columns] = np.arange(len(self.columns))
        input_change = paths.select_columns(slice(self.inner.n_inputs, None)).compute_displacements()
        projection_change = input_change @ self.weights
        return (
            jumps,
            projection[jumps.column],
            input_change,
            np.where(projection_change == 0, np.inf, projection_change),
        )

    def compute_jumps(self, paths: Paths) -> Jumps:
        jumps, projection, input_change, projection_change = self._compute_inner_jumps(paths)
        is_projected = projection >= 0
        # The appended fraction is for a jump on a column that is not a projection.
        fractions = (
            input_change[jumps.path]
            * self.weights.T[projection]
            * (is_projected / projection_change[jumps.path, projection])[:, None]
        )
        fractions = np.column_stack([fractions, ~fractions.any(axis=1)])
        jump_index, part = np.nonzero(fractions)
        fraction = fractions[jump_index, part]
        column = np.where(part < len(self.weights), part + self.inner.n_inputs, jumps.column[jump_index])
        return Jumps(
            jumps.path[jump_index],
            jumps.time_index[jump_index],
            column.astype(np.int32),
            jumps.output[jump_index],
            jumps.amount[jump_index] * fraction[:, None],
            jumps.node_index[jump_index],
            np.where(is_projected, -1 - projection, jumps.column)[jump_index],
            fraction,
        )

    def compute_coalition_values(self, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions) -> Array:
        return self.inner.compute_coalition_values(paths.select_columns(self._inner_columns), jumps, ties, coalitions)

    def attribute(self, paths: Paths) -> Array:
        jumps, _, input_change, projection_change = self._compute_inner_jumps(paths)
        inner_values = self._sum_jumps_per_path(jumps, len(input_change), self.inner.n_inputs)
        slopes = (inner_values[..., self.columns] / projection_change[:, None]) @ self.weights.T
        inner_values[..., self.columns] = 0
        return paths.reduce(np.concatenate([inner_values, slopes * input_change[:, None]], axis=2))

    def _sum_jumps_per_path(self, jumps: Jumps, n_paths: int, column_count: int) -> Array:
        """Return the sums of the jumps, with shape (n_paths, n_outputs, column_count)."""
        first_output = jumps.path.astype(np.intp) * self.n_outputs + jumps.output
        outputs = first_output[:, None] + np.arange(jumps.amount.shape[1])
        flat_index = outputs * column_count + jumps.column[:, None]
        sums = np.bincount(flat_index.ravel(), jumps.amount.ravel(), n_paths * self.n_outputs * column_count)
        return sums.reshape(n_paths, self.n_outputs, column_count)
