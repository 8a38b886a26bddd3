"""Integrates functions with a stage that has jumps or very many kinks, such as a quantile transform.

No set of nodes can sample such a curve's slope. On each subinterval of a path it is replaced by its chord, which is
smooth and has the same endpoints, and subintervals are bisected until that no longer changes the result.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS64, TINY, Array, Function, Pullback, as_differentiable, iter_chunks
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.combine import Chain, Concat, chain, has_discontinuity
from unifiedig._ir.functions.mixing import ProbabilityNormalize
from unifiedig._ir.memory import BATCH_ELEMENTS, compute_batch_size
from unifiedig._solvers.quadrature.segments import Integral, Segments, Tolerance, divide_or_zero
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The two Gauss-Legendre nodes on [0, 1].
_NODES = 0.5 + np.array([[-1], [1]]) / 12**0.5
#: Uneven, since the jumps of an integer column would look like a straight line between simple fractions.
_INITIAL_EDGES = np.array([0, 0.173, 0.389, 0.593, 0.811, 1])
#: At this depth a subinterval has a length of about 1e-6. Its descendants keep its chord, which spans a jump.
_TIME_STEP_DEPTH = 18
_MAX_DEPTH = 42
#: Default tolerance of one subinterval, relative to the L1 norm of the whole path's values.
SUBINTERVAL_RTOL = 1e-4
#: Jumps that are not separated at this depth lie within 2e-4 of the path, and count as simultaneous.
_ORDERING_DEPTH = 10
#: A column's value is concentrated in one half of a subinterval if it is this multiple of that in the other half.
_CONCENTRATION_RATIO = 10
#: Elements in the Jacobians of the subintervals that are stored between rounds.
_STORED_ELEMENTS = 2 * BATCH_ELEMENTS
#: The typical maximum number of open subintervals of one path, if the function is discontinuous and if it is not.
_DISCONTINUOUS_OPEN_COUNT = 256
_SMOOTH_OPEN_COUNT = 16
#: The subintervals of this many discontinuous paths are stored, however wide their Jacobians are.
_MIN_STORED_PATHS = 4
#: An output's relative rounding error, and the magnitude that is assumed for an output near zero.
_OUTPUT_RTOL = 64 * EPS64
_MIN_MAGNITUDE = 1e-3


def integrate_chords(segments: Segments, tolerance: Tolerance) -> Integral:
    """Return the mean Jacobian along each segment, jumps included. `tolerance` applies to each subinterval."""
    parts = iter_chunks(len(segments.row), compute_max_segments(segments.function))
    integrals = [_integrate_part(segments.take(part), tolerance) for part in parts]
    return Integral(*map(np.concatenate, zip(*integrals, strict=True)))


def _integrate_part(segments: Segments, tolerance: Tolerance) -> Integral:
    rule = _ChordRule(segments, tolerance)
    error = refine(rule, rule.initial_subintervals, len(segments.row))
    return Integral(rule.jacobian, divide_or_zero(error, _compute_l1_norm(rule.jacobian * segments.step[:, None])))


def compute_max_segments(function: Function) -> int:
    """Return how many segments can be refined together."""
    return _compute_max_subintervals(function) // (
        _DISCONTINUOUS_OPEN_COUNT if has_discontinuity(function) else _SMOOTH_OPEN_COUNT
    )


def _compute_max_subintervals(function: Function) -> int:
    count = compute_batch_size(function.n_inputs * function.n_outputs, _STORED_ELEMENTS)
    return max(_MIN_STORED_PATHS * _DISCONTINUOUS_OPEN_COUNT, count)


class ChordSampler:
    """Evaluates a function on subintervals of `segments`, with each discontinuous function replaced by its chord.

    In the methods, `segment` is (subintervals,), and `chord_times` (2, subintervals) gives the ends of the chords.
    """

    def __init__(self, segments: Segments) -> None:
        assert segments.end is not None
        self._segments = segments
        self.function = segments.function

    def compute_outputs(self, segment: Array, times: Array, chord_times: Array | None = None) -> Array:
        """Return the outputs at `times` (nodes, subintervals): on the curves themselves without `chord_times`."""
        results = []
        for part in iter_chunks(len(segment), compute_batch_size(len(times), self._segments.batch_size)):
            indices = segment[part]
            row = self._segments.row[indices]
            points = self._segments.compute_points(indices, times[:, part])
            if chord_times is None:
                outputs = self.function(points, np.tile(row, len(times)))
            else:
                endpoints = self._segments.compute_points(indices, chord_times[:, part])
                outputs = _pull_back_on_chords(self.function, points, endpoints, row, is_last=True)[0]
            results.append(outputs.reshape(len(times), len(indices), -1))
        return np.concatenate(results, axis=1)

    def integrate_jacobian(
        self, segment: Array, times: Array, chord_times: Array | None = None, seeds: Array | None = None
    ) -> Array:
        """Integrate the Jacobian, or its products with `seeds`, between `times` (2, subintervals), with two nodes."""
        function = self.function
        length = times[1] - times[0]
        if seeds is None:
            seeds = np.broadcast_to(np.eye(function.n_outputs), (len(segment), function.n_outputs, function.n_outputs))
        chord_times = times if chord_times is None else chord_times
        result = np.empty((*seeds.shape[:2], function.n_inputs))
        for part in iter_chunks(len(segment), compute_batch_size(seeds.shape[1], self._segments.batch_size)):
            indices = segment[part]
            row = self._segments.row[indices]
            nodes = self._segments.compute_points(indices, times[0, part] + length[part] * _NODES)
            endpoints = self._segments.compute_points(indices, chord_times[:, part])
            pullback = _pull_back_on_chords(function, nodes, endpoints, row, is_last=True)[2]
            result[part] = _add_halves(pullback(np.tile(seeds[part], (2, 1, 1)))) * length[part, None, None] / 2
        return result


class _Subintervals(NamedTuple):
    segment: Array  # (subintervals,)
    times: Array  # (2, subintervals) start and end
    outputs: Array  # (2, subintervals, outputs) at those times
    integrals: Array  # (subintervals, outputs, inputs)
    #: Set from `_TIME_STEP_DEPTH` on.
    chord_times: Array | None = None


class _ChordRule(RefinementRule[_Subintervals, _Subintervals]):
    """Compares each subinterval with its halves. A trial holds all first halves, then all second halves."""

    max_depth = _MAX_DEPTH
    has_independent_errors = True

    def __init__(self, segments: Segments, tolerance: Tolerance) -> None:
        self._sampler = sampler = ChordSampler(segments)
        self._step = segments.step
        self._tolerance = tolerance
        self._is_discontinuous = has_discontinuity(sampler.function)
        self.max_open_items = _compute_max_subintervals(sampler.function)

        count = len(segments.row)
        edges = _INITIAL_EDGES if self._is_discontinuous else (0, 1)
        segment = np.arange(count).repeat(len(edges) - 1)
        times = np.tile([edges[:-1], edges[1:]], count)
        integrals = sampler.integrate_jacobian(segment, times)
        outputs = sampler.compute_outputs(segment, times)
        self.initial_subintervals = _Subintervals(segment, times, outputs, integrals)
        sizes = _compute_l1_norm(integrals * self._step[segment, None]) + _compute_l1_norm(outputs[1] - outputs[0])
        #: (segments,) The norm that the tolerances are relative to.
        self._size = np.bincount(segment, sizes) + TINY
        self.jacobian = np.zeros((count, *integrals.shape[1:]))

    def estimate(self, items: _Subintervals, depth: int) -> Assessment[_Subintervals]:
        segment = items.segment
        halves = self._bisect_subintervals(
            items._replace(chord_times=items.times) if depth == _TIME_STEP_DEPTH else items
        )
        values = halves.integrals * self._step[halves.segment, None]
        np.maximum.at(self._size, halves.segment, _compute_l1_norm(values))
        size = self._size[segment]

        error = _compute_l1_norm((_add_halves(halves.integrals) - items.integrals) * self._step[segment, None])
        if self._is_discontinuous and depth < _ORDERING_DEPTH:
            error = np.maximum(error, _compute_unordered_product(values) / size)
        # The residual shows a steep region that the nodes missed.
        residual = _add_halves(_compute_l1_norm(values.sum(axis=2) - (halves.outputs[1] - halves.outputs[0])))
        rounding = _OUTPUT_RTOL * (_compute_l1_norm(items.outputs[0]) + _MIN_MAGNITUDE)
        rtol = self._tolerance.rtol
        residual_rtol = self._tolerance.residual_rtol
        excess = np.maximum(error / rtol, residual / residual_rtol) - rounding / residual_rtol
        return Assessment(halves, segment, error, excess / size)

    def accept(self, trial: _Subintervals, is_accepted: Array) -> None:
        first = np.flatnonzero(is_accepted)
        second = first + len(is_accepted)
        np.add.at(self.jacobian, trial.segment[first], trial.integrals[first] + trial.integrals[second])

    def subdivide(self, trial: _Subintervals, is_open: Array) -> _Subintervals:
        mask = np.tile(is_open, 2)
        segment, times, outputs, integrals, chord_times = trial
        chord_times = None if chord_times is None else chord_times[:, mask]
        return _Subintervals(segment[mask], times[:, mask], outputs[:, mask], integrals[mask], chord_times)

    def _bisect_subintervals(self, items: _Subintervals) -> _Subintervals:
        middle = items.times.mean(axis=0, keepdims=True)
        outputs = _split_endpoints(
            items.outputs, self._sampler.compute_outputs(items.segment, middle, items.chord_times)
        )
        times = _split_endpoints(items.times, middle)
        segment = np.tile(items.segment, 2)
        chord_times = None if items.chord_times is None else np.tile(items.chord_times, 2)
        integrals = self._sampler.integrate_jacobian(segment, times, chord_times)
        return _Subintervals(segment, times, outputs, integrals, chord_times)


def _compute_l1_norm(values: Array) -> Array:
    """Return the L1 norm over all axes but the first."""
    return np.abs(values).reshape(len(values), -1).sum(axis=1)


def _add_halves(values: Array) -> Array:
    return np.add(*np.split(values, 2))


def _compute_unordered_product(values: Array) -> Array:
    """Return the product of the two largest values that are concentrated in the same half of each subinterval.

    Bisection has not shown the order of their jumps, so the comparison of the halves misses the error that it causes.
    """
    halves = np.abs(values).sum(axis=1).reshape(2, -1, values.shape[2])
    concentrated = np.where(halves > _CONCENTRATION_RATIO * halves[::-1], halves, 0)
    is_largest = np.arange(halves.shape[2]) == concentrated.argmax(axis=2)[..., None]
    return (concentrated.max(axis=2) * np.where(is_largest, 0, concentrated).max(axis=2)).sum(axis=0)


def _split_endpoints(endpoints: Array, middle: Array) -> Array:
    """Convert data at the endpoints (2, n, ...) and midpoints (1, n, ...) to that at the halves' endpoints."""
    return np.concatenate([np.r_[endpoints[:1], middle], np.r_[middle, endpoints[1:]]], axis=1)


def _pull_back_on_chords(
    function: Function, nodes: Array, endpoints: Array, row: Array, is_last: bool
) -> tuple[Array, Array, Pullback]:
    """Return the outputs at `nodes`, the outputs at `endpoints`, and the pullback at `nodes`.

    Both inputs have the layout of `Segments.compute_points`. If `is_last`, only continuous stages follow, so the
    endpoints are returned unchanged once they are no longer needed.
    """
    if not has_discontinuity(function):
        outputs, pullback = as_differentiable(function).pullback(nodes, np.resize(row, len(nodes)))
        return outputs, endpoints if is_last else function(endpoints, np.tile(row, 2)), pullback
    if isinstance(function, Concat):
        pieces = zip(function.parts, function.input_slices, strict=True)
        results = [
            _pull_back_on_chords(part, nodes[:, columns], endpoints[:, columns], row, is_last)
            for part, columns in pieces
        ]
        node_outputs, part_endpoint_outputs, pullbacks = zip(*results, strict=True)
        pairs = list(zip(pullbacks, function.output_slices, strict=True))

        def pull_back_parts(seeds: Array) -> Array:
            return np.concatenate([pull_back(seeds[..., columns]) for pull_back, columns in pairs], -1)

        return np.hstack(node_outputs), np.hstack(part_endpoint_outputs), pull_back_parts
    if isinstance(function, Chain):
        remaining = chain(*function.stages[1:])
        nodes, endpoints, inner = _pull_back_on_chords(
            function.stages[0], nodes, endpoints, row, is_last and not has_discontinuity(remaining)
        )
        nodes, endpoints, outer = _pull_back_on_chords(remaining, nodes, endpoints, row, is_last)
        return nodes, endpoints, lambda seeds: inner(outer(seeds))
    endpoint_outputs = function(endpoints, np.tile(row, 2))
    nodes_per_subinterval = len(nodes) // len(row)
    x0, x1, y0, y1 = (
        np.tile(half, (nodes_per_subinterval, 1)) for half in (*np.split(endpoints, 2), *np.split(endpoint_outputs, 2))
    )
    assert isinstance(function, Columnwise | ProbabilityNormalize)
    outputs, pullback = function.pull_back_on_chords(nodes, x0, x1, y0, y1)
    return outputs, endpoint_outputs, pullback
