"""Straight segments on which a function is sampled, a bounded number of points at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unifiedig._ir import Array, Function, as_differentiable, compute_even_chunk_size, iter_chunks
from unifiedig._ir.device import HOST, Device
from unifiedig._ir.functions.combine import get_max_size
from unifiedig._ir.interpolation import interpolate_points
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size

#: An output, or a sum of gradients, has a rounding error of this multiple of `eps`.
ROUNDING_EPS = 4
#: The minimum number of points in one evaluation on the host.
_MIN_BATCH_SIZE = 32


@dataclass(frozen=True)
class Tolerance:
    """When a segment has converged. Each output's error is compared with the norm of that output's values."""

    #: Relative tolerance of the values.
    rtol: float
    #: The maximum number of gradient evaluations on one segment.
    node_limit: int
    #: Machine epsilon of the function's arithmetic.
    eps: float
    #: The completeness residual may be ``residual_atol + residual_rtol * (change + norm_weight * L2 norm)``.
    residual_rtol: float
    residual_atol: float = 0.0
    norm_weight: float = 1.0


class Integral(NamedTuple):
    """The result of a quadrature rule."""

    #: (segments, outputs, inputs) The mean Jacobian along each segment.
    jacobian: Array
    #: (segments,) The estimated error of the segment's values, relative to their norm.
    relative_error: Array


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide by a non-negative `denominator`, with the result zero where that is zero."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


class GradientBatch(NamedTuple):
    """One evaluation of the function. What stays on the device is padded by repeating the last segment."""

    slices: tuple[slice, slice]  # into the requested nodes and the requested segments
    outputs: Array  # (nodes, segments, outputs)
    padded: Array  # (padded_size,) the segments on the device
    step: Any  # (padded_size, inputs)
    gradients: Any  # (nodes, padded_size, outputs, inputs)


def _compute_padded_indices(index_range: slice, padded_size: int) -> Array:
    """Return the indices in `index_range`, with the last one repeated up to `padded_size`."""
    return np.minimum(np.arange(index_range.start, index_range.start + padded_size), index_range.stop - 1)


@dataclass(frozen=True)
class Segments:
    """A batch of straight segments in the input space of `function`."""

    function: Function
    device: Device
    #: The maximum number of points in one evaluation.
    batch_size: int
    start: Array  # (segments, inputs), in the device's dtype
    step: Array  # (segments, inputs), end minus start, in the device's dtype
    row: Array  # (segments,)
    #: This many consecutive segments share their end point.
    segments_per_endpoint: int = 1
    #: The exact end points, on the host, for functions that are sensitive to the rounding of ``start + step``.
    end: Array | None = None
    #: Creates a context for each forward pass from its node count and segment count.
    forward_context: Callable[[int, int], AbstractContextManager[Any]] | None = None

    @classmethod
    def from_endpoints(cls, function: Function, start: Array, end: Array, row: Array) -> "Segments":
        """Create segments on the host with exact end points, for a function that may be discontinuous there."""
        batch_size = max(_MIN_BATCH_SIZE, compute_batch_size(get_max_size(function), CACHE_ELEMENTS))
        return cls(function, HOST, batch_size, start, end - start, row, end=end)

    def compute_points(self, segment: Array, times: Array) -> Array:
        """Return the points (nodes * segments, inputs) of `segment` at `times` (nodes, segments), node-major."""
        assert self.end is not None
        return interpolate_points(self.start, self.end, np.tile(segment, len(times)), times.ravel())

    def take(self, indices: slice | Array) -> "Segments":
        end = None if self.end is None else self.end[indices]
        return replace(
            self,
            start=self.start[indices],
            step=self.step[indices],
            row=self.row[indices],
            segments_per_endpoint=1,
            end=end,
        )

    def evaluate_endpoints(self) -> Array:
        """Return the outputs at the start and end points, (2, segments, outputs)."""
        distinct_ends = slice(None, None, self.segments_per_endpoint)
        end_outputs = self._compute_outputs(
            self.start[distinct_ends] + self.step[distinct_ends], self.row[distinct_ends]
        )
        return np.array(
            [self._compute_outputs(self.start, self.row), end_outputs.repeat(self.segments_per_endpoint, axis=0)]
        )

    def _compute_outputs(self, points: Array, row: Array) -> Array:
        return np.concatenate(
            [self.function(points[part], row[part]) for part in iter_chunks(len(row), self.batch_size)]
        )

    @cached_property
    def _device_arrays(self) -> list[Any]:
        count = len(self.row)
        padded_size = self.device.compute_padded_size(count)
        indices = slice(None) if padded_size == count else _compute_padded_indices(slice(0, count), padded_size)
        return [self.device.to_device(part[indices]) for part in (self.start, self.step)]

    def sample_gradients(self, segment: Array, times: Array, seeds: Array | None = None) -> Iterator[GradientBatch]:
        """Yield the outputs and gradients, in batches of at most `batch_size` points.

        Parameters
        ----------
        segment : (segments,)
            Indices of the segments to evaluate.
        times : (nodes, segments or 1)
        seeds : (combinations, outputs), optional
            Evaluate these linear combinations instead of the outputs.
        """
        device = self.device
        xp = self.device.xp
        output_weights = np.eye(self.function.n_outputs) if seeds is None else seeds
        nodes_per_batch = compute_even_chunk_size(len(times), self.batch_size)
        for segment_slice in iter_chunks(len(segment), max(1, self.batch_size // len(times))):
            count = segment_slice.stop - segment_slice.start
            padded_indices = _compute_padded_indices(
                segment_slice, device.compute_padded_size(count * nodes_per_batch) // nodes_per_batch
            )
            padded = segment[padded_indices]
            start, step = (device.take(array, padded) for array in self._device_arrays)
            for node_slice in iter_chunks(len(times), nodes_per_batch):
                points = (
                    device.to_device(times[node_slice, padded_indices if times.shape[1] > 1 else slice(None), None])
                    * step
                )
                points += start
                node_count, segment_count, input_count = points.shape
                with self.forward_context(node_count, segment_count) if self.forward_context else nullcontext():
                    outputs, pullback = as_differentiable(self.function).pullback(
                        xp.reshape(points, (-1, input_count)), np.tile(self.row[padded], node_count)
                    )
                gradients = xp.reshape(
                    pullback(np.broadcast_to(output_weights, (node_count * segment_count, *output_weights.shape))),
                    (node_count, segment_count, -1, input_count),
                )
                del pullback  # Free the activations.
                outputs = outputs if seeds is None else outputs @ output_weights.T
                yield GradientBatch(
                    (node_slice, segment_slice),
                    outputs.reshape(node_count, segment_count, -1)[:, :count],
                    padded,
                    step,
                    gradients,
                )

    def compute_weighted_sums(self, segment: Array, times: Array, weights: Array) -> tuple[Array, Array]:
        """Apply the quadrature rules `weights` (rules, nodes) at the shared `times` (nodes, segments or 1).

        Return the sums of gradients (rules, segments, outputs, inputs) and the outputs (nodes, segments, outputs).
        """
        device = self.device
        shape = (self.function.n_outputs, self.function.n_inputs)
        sums = np.empty((len(weights), len(segment), *shape), device.dtype)
        values = np.empty((len(times), len(segment), shape[0]))
        total = None
        for (node_slice, segment_slice), outputs, _, _, gradients in self.sample_gradients(segment, times):
            batch_sum = device.matmul(
                device.to_device(weights[:, node_slice]), device.xp.reshape(gradients, (len(outputs), -1))
            )
            total = total + batch_sum if node_slice.start else batch_sum
            values[node_slice, segment_slice] = outputs
            if node_slice.stop == len(times):
                sums[:, segment_slice] = device.to_host(total).reshape(len(weights), -1, *shape)[:, : outputs.shape[1]]
        return sums, values
