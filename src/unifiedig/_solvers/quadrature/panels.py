"""Panels of three nodes on many segments at once: the error of each, and which to split.

A panel is identified by its middle node. Splitting it adds two nodes, the middles of its halves.
"""

from typing import NamedTuple, Self

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import kernel

#: The root mean square error on a unit panel that holds a unit jump.
_JUMP_ERROR = 48**-0.5
#: At a jump the fourth difference squared, times this, exceeds the two second differences squared.
_ROUGHNESS = 1.5
#: Halving a panel removes about this fraction of its variance.
_HALVING_GAIN = 0.7
#: A panel is deferred to the next round if the maximum priority exceeds its priority by this factor, since the halves
#: of that panel would outrank it.
_MAX_PRIORITY_RATIO = 8


class Panels(NamedTuple):
    # One entry per node.
    time: Array
    output: Array  # (nodes, outputs)
    rates: Array  # (nodes, outputs, features + 1): time derivative of each attribution, then their sum
    endpoints: Array  # (nodes, 2) the other two nodes of the panel with this middle
    middle_weight: Array  # the middle node's fraction of that panel's weight
    variance: Array  # (nodes, outputs) that panel's squared error, summed over the features
    residual: Array  # (nodes, outputs) its completeness residual
    # One entry per segment.
    middle_nodes: Array  # (segments, panels) the current panels; `panel_count` of them are in use
    panel_count: Array
    estimate: Array  # (segments, outputs, features)
    error: Array  # (segments, outputs) the L2 norm of the error in `estimate`

    @classmethod
    def allocate_buffers(
        cls, segment_count: int, node_limit: int, output_count: int, feature_count: int, dtype: np.dtype
    ) -> Self:
        total = segment_count * node_limit
        output, variance, residual = np.empty((3, total, output_count))
        return cls(
            np.empty(total),
            output,
            np.empty((total, output_count, feature_count + 1), dtype),
            np.empty((total, 2), np.int32),
            np.empty(total),
            variance,
            residual,
            np.empty((segment_count, (node_limit - 1) // 2), np.int32),
            np.zeros(segment_count, np.int32),
            np.zeros((segment_count, output_count, feature_count)),
            np.zeros((segment_count, output_count)),
        )


@kernel(fastmath={"reassoc", "contract"})
def add_panels(panels: Panels, segment: Array, stencils: Array, split: bool) -> None:
    """Add pairs of panels, each as five evenly spaced nodes. If `split`, a pair replaces the panel it covers."""
    time, output, rates, endpoints, middle_weight, variance, residual, middle_nodes, panel_count, estimate, _ = panels
    outer_weight, center_weight = (-1 / 12, -1 / 2) if split else (1 / 12, 1 / 6)
    output_count, feature_count = estimate.shape[1:]
    fourth_differences = np.empty(output_count)
    for n, segment_index in enumerate(segment):
        a = stencils[n, 0]
        b = stencils[n, 1]
        c = stencils[n, 2]
        d = stencils[n, 3]
        e = stencils[n, 4]
        length = time[e] - time[a]
        roughness = 0.0
        for k in range(output_count):
            left = right = fourth = 0.0
            for j in range(feature_count):
                ra = rates[a, k, j]
                rb = rates[b, k, j]
                rc = rates[c, k, j]
                rd = rates[d, k, j]
                re = rates[e, k, j]
                estimate[segment_index, k, j] += length * (
                    outer_weight * (ra + re) + (rb + rd) * (1 / 3) + center_weight * rc
                )
                left += (ra - 2.0 * rb + rc) ** 2
                right += (rc - 2.0 * rd + re) ** 2
                fourth += (ra + re - 4.0 * (rb + rd) + 6.0 * rc) ** 2
            variance[b, k] = left
            variance[d, k] = right
            fourth_differences[k] = fourth
            roughness += _ROUGHNESS * fourth - left - right
        # A jump in the gradient shows in the fourth difference as much as in the second; smooth curvature does not.
        # The trapezoid rule suits the first, and Simpson's rule the other.
        has_jump = roughness > 0
        for start, middle, end in ((a, b, c), (c, d, e)):
            endpoints[middle, 0] = start
            endpoints[middle, 1] = end
            middle_weight[middle] = 1 / 2 if has_jump else 2 / 3
            middle_nodes[segment_index, panel_count[segment_index]] = middle
            panel_count[segment_index] += 1
            for k in range(output_count):
                jump = variance[middle, k] if has_jump else min(variance[middle, k], fourth_differences[k])
                variance[middle, k] = jump * (_JUMP_ERROR * length / 2) ** 2
                endpoint_mean = (rates[start, k, feature_count] + rates[end, k, feature_count]) / 2
                slope = endpoint_mean + middle_weight[middle] * (rates[middle, k, feature_count] - endpoint_mean)
                residual[middle, k] = output[end, k] - output[start, k] - length / 2 * slope


@kernel()
def compute_node_weights(panels: Panels, node_count: int) -> Array:
    """Return the weights of the first `node_count` nodes in the rule that the current panels form."""
    result = np.zeros(node_count)
    for segment_index, size in enumerate(panels.panel_count):
        for middle in panels.middle_nodes[segment_index, :size]:
            start = panels.endpoints[middle, 0]
            end = panels.endpoints[middle, 1]
            length = panels.time[end] - panels.time[start]
            result[middle] = length * panels.middle_weight[middle]
            result[start] += (length - result[middle]) / 2
            result[end] += (length - result[middle]) / 2
    return result


@kernel()
def pop_worst_panels(panels: Panels, open_segments: Array, limits: Array, multiple: int) -> tuple[Array, Array]:
    """Remove the panels to split from the segments that miss their tolerance; return their segments and middles.

    `limits` (3, segments, outputs) holds the tolerances of the error and of the residual, and the outputs' rounding.
    The number of panels removed from each segment is a multiple of `multiple`.
    """
    middle_nodes = panels.middle_nodes
    panel_count = panels.panel_count
    capacity = panels.middle_nodes.shape[1]
    selected = np.empty((2, panel_count[open_segments].sum()), np.int64)
    selected_count = 0
    priority = np.empty(capacity)
    for n, segment_index in enumerate(open_segments):
        size = panel_count[segment_index]
        excess = _compute_excess(panels, segment_index, limits[:, n], priority)
        expected_reduction = 0.0
        split_count = 0
        max_priority = priority[:size].max()
        while excess > 0 and split_count < min(size, capacity - size):
            worst_index = priority[: size - split_count].argmax()
            if split_count % multiple == 0 and (
                expected_reduction >= excess or priority[worst_index] * _MAX_PRIORITY_RATIO < max_priority
            ):
                break
            expected_reduction = expected_reduction + _HALVING_GAIN * priority[worst_index]
            split_count = split_count + 1
            selected[0, selected_count] = segment_index
            selected[1, selected_count] = middle_nodes[segment_index, worst_index]
            selected_count += 1
            middle_nodes[segment_index, worst_index] = middle_nodes[segment_index, size - split_count]
            priority[worst_index] = priority[size - split_count]
        panel_count[segment_index] -= split_count
    return selected[0, :selected_count], selected[1, :selected_count]


@kernel()
def _compute_excess(panels: Panels, segment_index: int, limits: Array, priority: Array) -> float:
    """Fill in each panel's `priority`, and return by how much their sum must fall. NaN stops refinement."""
    size = panels.panel_count[segment_index]
    output_count = panels.output.shape[1]
    priority[:size] = 0
    mean_square = 0.0
    is_complete = True
    for k in range(output_count):
        variance = residual = 0.0
        variance_scale = 1 / limits[0, k] ** 2
        residual_scale = 1 / limits[1, k]
        for i in range(size):
            node = panels.middle_nodes[segment_index, i]
            # The errors at different kinks are independent, so they add in squares.
            variance += panels.variance[node, k]
            residual += panels.residual[node, k]
            excess_residual = max(abs(panels.residual[node, k]) - limits[2, k], 0.0) * residual_scale
            priority[i] += max(panels.variance[node, k] * variance_scale, excess_residual**2) / output_count
        panels.error[segment_index, k] = np.sqrt(variance)
        # Errors of one sign add up to more than that, and then the residual shows them.
        bias = max(abs(residual) - limits[2, k], 0.0) ** 2 / panels.estimate.shape[2]
        mean_square += max(variance, bias) * variance_scale / output_count
        is_complete &= not abs(residual) > limits[1, k]
    return mean_square - 1 if is_complete else max(mean_square - 1, priority[:size].sum() / 3)
