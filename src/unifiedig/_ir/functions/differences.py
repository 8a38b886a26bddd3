"""Central finite-difference gradients of a function that can only be evaluated."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from unifiedig._ir import (
    EPS64,
    Array,
    Differentiable,
    Function,
    Matrix,
    Options,
    Paths,
    Pullback,
    iter_chunks,
    to_dense,
)
from unifiedig._ir.functions.combine import Chain, Concat, find_step_columns, get_leaves
from unifiedig._ir.memory import compute_batch_size

#: `finite_difference_step` is used as is while rounding noise is at most this fraction of the output change.
#: More noise increases the step, up to `_MAX_RELATIVE_STEP`.
_NEGLIGIBLE_RELATIVE_NOISE = 1e-14
_MAX_RELATIVE_STEP = 0.03
#: A shorter step would be lost to the rounding of the point itself.
_MIN_RELATIVE_STEP = 4 * EPS64
#: Time offsets of the noise probes, close enough that their fourth differences contain only rounding error.
_PROBE_OFFSETS = 1e-4 * np.arange(7)
_NOISE_DIFFERENCE_ORDER = 4
#: A difference of that order amplifies independent noise about this much: the root of binomial(8, 4).
_NOISE_GAIN = 8
_PROBE_BATCH_ROWS = 256
#: Path times at which the probes start. They avoid simple fractions, where kinks are likely.
_PROBE_START_TIMES = 0.37, 0.83
_MAX_PROBE_BASELINES = 64
#: A feature's scale is at least this fraction of the range that its paths span.
_MIN_SCALE_FRACTION = 1e-3
#: Upper bound on the estimated relative error of the gradients.
_MAX_GRADIENT_EPS = 1e-3


class StepBounds(NamedTuple):
    """Step sizes and their bounds on the paths to the rows `row_ids` of X."""

    row_ids: Array
    step: Array  # (rows, columns), like `low` and `high`
    #: No step leaves the range that the row's paths span, since the function need not be defined beyond it.
    low: Array
    high: Array


class FiniteDifferenceFunction(Differentiable):
    """Differentiates `call`, which maps points to outputs of relative precision `eps`, by central differences."""

    def __init__(
        self,
        call: Callable[[Array], Array],
        n_inputs: int,
        n_outputs: int,
        options: Options,
        eps: float = EPS64,
        has_kinks: bool = False,
    ) -> None:
        self.n_inputs = n_inputs
        self.n_outputs = n_outputs
        self.has_kinks = has_kinks
        self._call = call
        self._precision = eps
        self._step = options.finite_difference_step
        self._batch_size = options.finite_difference_batch_size
        self._step_bounds: StepBounds | None = None
        self._noise = np.zeros(n_outputs)
        #: The precision of the gradients.
        self.eps = eps ** (2 / 3)

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return np.concatenate([self._call(to_dense(x[part])) for part in iter_chunks(x.shape[0], self._batch_size)])

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        def pull_back(seeds: Array) -> Array:
            products = np.zeros((*x.shape, seeds.shape[1]))
            for point, column, derivatives in self._iter_derivatives(to_dense(x), row):
                products[point, column] = np.einsum("nmk,nk->nm", seeds[point], derivatives)
            return products.swapaxes(1, 2)

        return self(x), pull_back

    def compute_jacobian(self, x: Matrix, row: Array | None = None) -> Array:
        result = np.zeros((*x.shape, self.n_outputs))
        for point, column, derivatives in self._iter_derivatives(to_dense(x), row):
            result[point, column] = derivatives
        return result.swapaxes(1, 2)

    def _iter_derivatives(self, x: Array, row: Array | None) -> Iterator[tuple[Array, Array, Array]]:
        """Yield batches of point indices, column indices and the derivatives (batch, outputs) at those entries."""
        below, above = self._compute_stencil(x, row)
        points, columns = np.nonzero(above > below)
        max_batch_size = min(self._batch_size, compute_batch_size(max(self.n_inputs, self.n_outputs)))
        for part in iter_chunks(len(points), max(1, max_batch_size // 2)):
            point = points[part]
            column = columns[part]
            index = point, column
            perturbed = x[np.tile(point, (2, 1))]
            perturbed[:, np.arange(len(point)), column] = above[index], below[index]
            forward, backward = self(perturbed.reshape(-1, self.n_inputs)).reshape(2, len(point), -1)
            yield point, column, (forward - backward) / (above[index] - below[index])[:, None]

    def _compute_stencil(self, x: Array, row: Array | None) -> tuple[Array, Array]:
        """Return the lower and upper evaluation points for each entry of `x`."""
        if self._step_bounds is None or row is None:
            step = self._step * np.maximum(np.abs(x), 1)
            return x - step, x + step
        step, low, high = (field[np.searchsorted(self._step_bounds.row_ids, row)] for field in self._step_bounds[1:])
        step = np.maximum(step, _MIN_RELATIVE_STEP * np.abs(x))
        return np.maximum(x - step, np.minimum(low, x)), np.minimum(x + step, np.maximum(high, x))

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        bound = eps * np.abs(self(x)) + self._noise
        input_error = to_dense(input_error)
        for point, column, derivatives in self._iter_derivatives(to_dense(x), row):
            np.add.at(bound, point, np.abs(derivatives) * input_error[point, column, None])
        return bound

    def adapt_to_paths(
        self, rows: Array, midpoints: Array, baselines: Array, row_ids: Array, is_curved: bool
    ) -> "FiniteDifferenceFunction":
        """Return a copy whose step sizes suit the paths to `rows`.

        Parameters
        ----------
        rows, midpoints : (rows, columns)
            The end of each row's paths, and a point near their middle.
        baselines : (rows or 1, baselines, columns)
            The baselines, as `Paths.group_by_row` returns them.
        row_ids : (rows,)
            The sorted indices of `rows` in X.
        is_curved
            Whether the paths are nonlinear in this function's inputs.
        """
        center = np.median(baselines, axis=1)
        low = np.minimum(np.minimum(rows, midpoints), baselines.min(axis=1))
        high = np.maximum(np.maximum(rows, midpoints), baselines.max(axis=1))
        # Medians, so that one far baseline does not coarsen the steps on every path.
        median_deviation = np.median(np.abs(baselines - center[:, None]), axis=1)
        scale = np.maximum(np.abs(rows - center), np.abs(rows - midpoints)) + median_deviation
        scale = np.maximum(scale, _MIN_SCALE_FRACTION * (high - low))
        if is_curved:  # A curved path may leave the range of its endpoints.
            extended_low = np.maximum(2 * low - high, np.where(low < 0, -np.inf, 0))
            high = 2 * high - low
            low = extended_low

        probed = baselines[:, :_MAX_PROBE_BASELINES]
        baseline_outputs = self(probed.reshape(-1, self.n_inputs)).reshape(*probed.shape[:2], -1)
        baseline_outputs = np.broadcast_to(baseline_outputs, (len(rows), *baseline_outputs.shape[1:]))
        parts = np.array_split(np.arange(len(rows)), -(-len(rows) // _PROBE_BATCH_ROWS))
        estimates = [self._estimate_noise(rows[part], midpoints[part], baseline_outputs[part]) for part in parts]
        noise, relative_noise = map(np.concatenate, zip(*estimates, strict=True))
        step = np.minimum(
            self._step * np.cbrt(np.maximum(relative_noise / _NEGLIGIBLE_RELATIVE_NOISE, 1)),
            max(self._step, _MAX_RELATIVE_STEP),
        )
        result = copy(self)
        result._step_bounds = StepBounds(row_ids, step[:, None] * scale, low, high)
        result._noise = noise.max(axis=0)
        result.eps = float(np.clip(np.median(relative_noise / step), EPS64 ** (2 / 3), _MAX_GRADIENT_EPS))
        return result

    def halve_step(self) -> "FiniteDifferenceFunction":
        """Return a copy whose steps are half as long."""
        result = copy(self)
        result._step = self._step / 2
        if self._step_bounds is not None:
            result._step_bounds = self._step_bounds._replace(step=self._step_bounds.step / 2)
        return result

    def _estimate_noise(self, rows: Array, midpoints: Array, baseline_outputs: Array) -> tuple[Array, Array]:
        """Return the rounding noise (rows, outputs), and its maximum ratio to the output change on each row's paths."""
        row_count = len(rows)
        times = np.r_[0, np.add.outer(_PROBE_START_TIMES, _PROBE_OFFSETS).ravel(), 1]
        points = rows + times[:, None, None] * (midpoints - rows)
        path_outputs = self(points.reshape(-1, self.n_inputs)).reshape(len(times), row_count, -1)
        change = np.maximum(
            np.ptp(path_outputs, axis=0),
            np.maximum(baseline_outputs.max(1) - path_outputs[0], path_outputs[0] - baseline_outputs.min(1)),
        )
        # A kink may fall within one group of probes, but is unlikely to fall within both.
        groups = path_outputs[1:-1].reshape(2, len(_PROBE_OFFSETS), row_count, -1)
        noise = np.abs(np.diff(groups, _NOISE_DIFFERENCE_ORDER, axis=1)).max(axis=1).min(axis=0) / _NOISE_GAIN
        noise = np.maximum(noise, self._precision * np.abs(path_outputs[0]) / 2)
        return noise, (noise / np.where(change > 0, change, np.inf)).max(axis=1)


def uses_differences(function: Function) -> bool:
    return any(isinstance(part, FiniteDifferenceFunction) for part in get_leaves(function))


def halve_steps(function: Function) -> Function:
    """Return `function` with the step of each `FiniteDifferenceFunction` part halved."""
    if isinstance(function, FiniteDifferenceFunction):
        return function.halve_step()
    if isinstance(function, Concat):
        return Concat([halve_steps(part) for part in function.parts])
    if isinstance(function, Chain):
        return Chain([halve_steps(stage) for stage in function.stages])
    return function


def adapt_step_sizes(function: Function, paths: Paths, *, is_curved: bool = False) -> Function:
    """Return `function` with the steps of each `FiniteDifferenceFunction` scaled to its inputs on `paths`.

    Pass `is_curved` if opaque transformers make the paths nonlinear between their endpoints.
    """
    if not uses_differences(function):
        return function
    rows = to_dense(paths.rows)
    baselines = to_dense(paths.baselines)
    if (is_missing := paths.baselines_missing) is not None and not paths.paired:
        # A missing-value code is never interpolated, so it must not set the scale of its column.
        medians = np.ma.median(np.ma.masked_array(baselines, is_missing & ~is_missing.all(axis=0)), axis=0)
        baselines = np.where(is_missing & ~find_step_columns(function), np.ma.getdata(medians), baselines)
    midpoints = (rows + np.median(paths.group_by_row(baselines), axis=1)) / 2
    return _adapt_parts(function, [rows, midpoints, baselines], paths, is_curved)


def _adapt_parts(function: Function, points: list[Array], paths: Paths, is_curved: bool) -> Function:
    """Adapt the parts of `function` recursively. `points` holds the rows, midpoints and baselines at its input."""
    if isinstance(function, FiniteDifferenceFunction):
        rows, midpoints, baselines = points
        return function.adapt_to_paths(rows, midpoints, paths.group_by_row(baselines), paths.row_ids, is_curved)
    if isinstance(function, Concat):
        parts = zip(function.parts, function.input_slices, strict=True)
        return Concat(
            [_adapt_parts(part, [x[:, columns] for x in points], paths, is_curved) for part, columns in parts]
        )
    if not isinstance(function, Chain):
        return function
    stages = [_adapt_parts(function.stages[0], points, paths, is_curved)]
    for stage in function.stages[1:]:
        points = [stages[-1](x) for x in points]
        stages.append(_adapt_parts(stage, points, paths, is_curved=True))
    return Chain(stages)
