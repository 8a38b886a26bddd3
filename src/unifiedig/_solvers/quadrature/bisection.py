"""Adaptive quadrature of kinked functions, on which a high order gains nothing: bisection that reuses every node.

The gradients stay on the model's device. The host chooses the nodes from a random projection of each, the *sketch*.
"""

from typing import Any, NamedTuple

import numpy as np

from unifiedig._ir import EPS32, Array
from unifiedig._ir.memory import STATE_ELEMENTS
from unifiedig._solvers.quadrature.panels import Panels, add_panels, compute_node_weights, pop_worst_panels
from unifiedig._solvers.quadrature.segments import ROUNDING_EPS, Integral, Segments, Tolerance, divide_or_zero
from unifiedig._solvers.quadrature.staggered import StaggeredGrids
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The end nodes are this far inside, since the gradient at an endpoint is often undefined or one-sided.
_INSET = 2.0**-20
#: Rounding allows a much smaller step from zero, and a normalization layer may make its whole change there.
_INSET_FROM_ZERO = 2.0**-36
#: More features than this are projected on as many random directions, which preserve the L2 norm to about 15%.
_SKETCH_SIZE = 24
#: Gradient elements that one block may store.
STORED_ELEMENTS = 2 * STATE_ELEMENTS
#: One path alone may store this multiple of them. Beyond that, `_COMBINATION_COUNT` random combinations of the outputs
#: choose the nodes, and the gradients are computed again at the end.
_SINGLE_PATH_FACTOR = 4
_COMBINATION_COUNT = 2
#: Variance of the uniform distribution on a unit interval.
_UNIFORM_VARIANCE = 1 / 12
#: The values' error need not fall below this fraction of the outputs' rounding error.
_NOISE_FRACTION = 1 / 64
#: Replaces a tolerance of zero. Its square does not underflow.
_MIN_TOLERANCE = 1e-140


def integrate_bisection(
    segments: Segments, tolerance: Tolerance, source: Array, grids: StaggeredGrids, split_multiple: int
) -> Integral:
    """Integrate each segment to `tolerance`, loosened by its `grids.tolerance_factor`.

    Parameters
    ----------
    source : (inputs,)
        The feature that each input belongs to.
    split_multiple : int
        In each round, an open segment splits a multiple of this many panels.
    """
    count = len(segments.row)
    rule = _BisectionRule(segments, tolerance, source, grids, split_multiple)
    error = refine(rule, np.arange(count), count)
    size = np.linalg.norm(rule.panels.estimate, axis=2).sum(axis=1)
    return Integral(rule.sum_gradients(), divide_or_zero(error, size))


def _build_sketch(source: Array) -> Array:
    """Return the matrix that maps the inputs' rates to `Panels.rates`."""
    count = source.max() + 1
    if count <= _SKETCH_SIZE:
        return np.c_[np.eye(count), np.ones(count)][source]
    projection = np.random.default_rng(0).random((count, _SKETCH_SIZE + 1), np.float32) - 0.5
    projection *= (_UNIFORM_VARIANCE * _SKETCH_SIZE) ** -0.5
    projection[:, -1] = 1
    return projection[source]


class _Splits(NamedTuple):
    """The panels to split, ordered by segment."""

    segment: Array
    middle_node: Array


class _BisectionRule(RefinementRule[Array, _Splits]):
    """Refines whole segments. A sketch preserves only L2 norms, so errors and sizes are both measured in that norm.

    The panels' times are those of the uniform grid, before `grids` shifts them.
    """

    def __init__(
        self, segments: Segments, tolerance: Tolerance, source: Array, grids: StaggeredGrids, split_multiple: int
    ) -> None:
        self._segments = segments
        self._tolerance = tolerance
        self._grids = grids
        self._split_multiple = split_multiple
        self._sketch = segments.device.to_device(_build_sketch(source))
        output_count = segments.function.n_outputs
        path_elements = output_count * segments.function.n_inputs * tolerance.node_limit
        self._seeds = None
        if output_count > _COMBINATION_COUNT and path_elements > _SINGLE_PATH_FACTOR * STORED_ELEMENTS:
            self._seeds = np.random.default_rng(0).normal(size=(_COMBINATION_COUNT, output_count))
            output_count = _COMBINATION_COUNT
        dtype = np.dtype(np.float32 if tolerance.eps >= EPS32 else float)
        feature_count = self._sketch.shape[1] - 1
        self.panels = Panels.allocate_buffers(
            len(segments.row), tolerance.node_limit, output_count, feature_count, dtype
        )
        #: For each pass: its padded segments, its node indices (times, segments), and the gradients there.
        self._passes: list[tuple[Array, Array, Any]] = []
        self._node_count = 0
        starts_at_zero = ~((segments.start != 0) & (segments.step != 0)).any(axis=1)
        self._min_time = np.where(starts_at_zero, _INSET_FROM_ZERO, _INSET)

        outputs = self.panels.output[self._add_initial_panels()]
        self._change = np.abs(outputs[-1] - outputs[0])
        self._magnitude = np.abs(outputs).max(axis=0)

    def estimate(self, items: Array, depth: int) -> Assessment[_Splits]:
        splits = _Splits(*pop_worst_panels(self.panels, items, self._compute_limits(items), self._split_multiple))
        error = np.maximum(self.panels.error[items] - self._tolerance.eps * self._magnitude[items], 0)
        is_open = np.bincount(splits.segment, minlength=len(self._change))[items] > 0
        return Assessment(splits, items, error.sum(axis=1), is_open)

    def subdivide(self, trial: _Splits, is_open: Array) -> Array:
        segment = trial.segment
        middle = trial.middle_node
        panels = self.panels
        left, right = panels.endpoints[middle].T
        quarters = self._add_nodes(segment, (panels.time[[left, right]] + panels.time[middle]) / 2)
        add_panels(panels, segment, np.column_stack([left, quarters[0], middle, quarters[1], right]), True)
        return segment[np.r_[True, segment[1:] != segment[:-1]]]

    def _add_initial_panels(self) -> Array:
        """Evaluate the uniform grid, and return its node indices (times, segments)."""
        segment = np.arange(len(self._segments.row))
        count = self._grids.initial_node_count
        nodes = self._add_nodes(segment, np.linspace(0, 1, count)[:, None].repeat(len(segment), axis=1))
        stencils = nodes[np.arange(0, count - 1, 4)[:, None] + np.arange(5)].transpose(2, 0, 1).reshape(-1, 5)
        add_panels(self.panels, segment.repeat(count // 4), np.ascontiguousarray(stencils), False)
        return nodes

    def _add_nodes(self, segment: Array, times: Array) -> Array:
        """Evaluate new nodes at `times` (times, segments), and return their indices in the same shape."""
        panels = self.panels
        device = self._segments.device
        new = slice(self._node_count, self._node_count + times.size)
        nodes = np.arange(new.start, new.stop).reshape(times.shape)
        self._node_count = new.stop
        panels.time[new] = times.ravel()
        outputs, rates = (part[new].reshape(*times.shape, *part.shape[1:]) for part in (panels.output, panels.rates))
        passes = self._segments.sample_gradients(segment, self._compute_path_times(segment, times), self._seeds)
        for index, values, padded, step, gradients in passes:
            sketched = device.matmul(device.xp.reshape(gradients * step[:, None], (-1, step.shape[1])), self._sketch)
            sketched = device.to_host(sketched).reshape(*gradients.shape[:3], -1)
            outputs[index] = values
            rates[index] = sketched[:, : values.shape[1]]
            self._passes.append((padded, nodes[index], gradients if self._seeds is None else None))
        rates *= self._grids.compute_derivative(segment, times)[..., None, None].astype(rates.dtype)
        return nodes

    def _compute_path_times(self, segment: Array, times: Array) -> Array:
        return self._grids.shift_times(segment, times).clip(self._min_time[segment], 1 - _INSET)

    def _compute_limits(self, segment: Array) -> Array:
        """Return the tolerances of the error and of the residual, and the rounding error: (3, segments, outputs)."""
        tolerance = self._tolerance
        estimate = self.panels.estimate[segment]
        norm = np.sqrt(np.einsum("skf,skf->sk", estimate, estimate))
        noise = ROUNDING_EPS * tolerance.eps * (self._magnitude[segment] + norm) + _MIN_TOLERANCE
        reference = self._change[segment] + tolerance.norm_weight * norm
        max_residual = tolerance.residual_atol + tolerance.residual_rtol * reference + noise
        rtol = tolerance.rtol * self._grids.tolerance_factor[segment, None]
        return np.array([rtol * norm + noise * _NOISE_FRACTION, max_residual, noise])

    def sum_gradients(self) -> Array:
        """Return the mean Jacobian (segments, outputs, inputs) under the rule that the final panels form."""
        segments = self._segments
        device = segments.device
        function = segments.function
        jacobian = device.zeros((device.compute_padded_size(len(segments.row)), function.n_outputs, function.n_inputs))
        node_weights = compute_node_weights(self.panels, self._node_count)
        for padded, nodes, gradients in self._passes:
            segment = padded[: nodes.shape[1]]
            times = self.panels.time[nodes]
            if gradients is None:
                (repeated_pass,) = segments.sample_gradients(segment, self._compute_path_times(segment, times))
                gradients = repeated_pass.gradients
            weights = np.zeros((len(nodes), len(padded), 1, 1))
            weights[:, : len(segment), 0, 0] = node_weights[nodes] * self._grids.compute_derivative(segment, times)
            jacobian = device.add_at(jacobian, padded, device.xp.sum(gradients * device.to_device(weights), 0))
        return device.to_host(jacobian)[: len(segments.row)]
