"""Closed-form solver for ReLU networks, which are linear between the kinks of a path.

An event-driven sweep keeps each unit's input as a linear function of path time. An event is a kink; it changes the next
layer's linear functions by one row of weights. The gradient is integrated incrementally too: a unit's integral is a
constant, plus that of the next layer while the unit is active. The last ReLU layer needs no events, since the fraction
of a segment on which a unit is active is a divided difference.

An inactive unit has its negative slope as its derivative. With a negative slope of 1 it is the identity, and has no
kink.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifiedig._ir import TINY, Array, Estimate, Function, Paths, Solver
from unifiedig._ir.functions.affine import Affine
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.analytic.chain_rule import (
    BLOCK_MULTIPLICATIONS,
    compute_attributions,
    compute_block_size,
    to_contiguous,
)
from unifiedig._solvers.analytic.slopes import compute_mean_jacobian

#: The low bits of an event's time hold its unit index, so that one integer minimum finds the next event.
_UNIT_INDEX_MASK = (1 << 13) - 1
_END_TIME_KEY = int(np.float64(1).view(np.int64))
#: The cost of quadrature on a function with kinks, in forward passes at this kernel's speed. It is also less accurate.
_QUADRATURE_PASSES = 48
#: What a unit's activation costs in such a pass, in multiplications.
_ACTIVATION_COST = 32
_NO_JACOBIANS = np.empty((0, 0, 0))


class ReluLayers(NamedTuple):
    """The layers of a ReLU network as padded arrays. All but the top layer generate events."""

    sizes: Array  # (layers,) unit counts
    offsets: Array  # (layers,) the index of each layer's first unit in `weights`
    weights: Array  # (units below the top layer, max size of a next layer) each unit's outgoing weights
    biases: Array  # (layers, max size); those of the first layer are unused
    negative_slopes: Array  # (layers, max size)
    outer: Array  # (outputs, top layer size)


def build_piecewise_linear_solver(
    maps: Sequence[Affine], negative_slopes: Sequence[Array], link: Function | None
) -> Solver | None:
    """Build the solver of a ReLU network, or return None if quadrature is far cheaper.

    Parameters
    ----------
    maps
        The affine layers, with a leaky ReLU between each two.
    negative_slopes
        For each ReLU layer, the slope of each unit for negative inputs.
    link
        The function applied to the outputs of the last map, if any.
    """
    layers, outer = (maps, np.zeros((link.n_outputs, link.n_inputs))) if link else (maps[:-1], maps[-1].weights.T)
    layer_sizes = np.array([layer.n_outputs for layer in layers])
    products = np.append(layer_sizes[:-1] * layer_sizes[1:], 0)
    # Assume that half of the units have a kink, and that each propagates through the active half of later layers.
    propagation_costs = products * np.resize([(1 + np.mean(row != 0)) / 4 for row in negative_slopes], len(products))
    nonlinear_counts = np.array([np.count_nonzero(row != 1) for row in negative_slopes] + [1] * (link is not None))
    cost = sum(
        count * (propagation_costs[k + 1 :].sum() + layer_sizes[k : k + 2].sum())
        for k, count in enumerate(nonlinear_counts[:-1])
    )
    quadrature_cost = _QUADRATURE_PASSES * (
        nonlinear_counts[:-1] @ nonlinear_counts[1:] + _ACTIVATION_COST * nonlinear_counts.sum()
    )
    if layer_sizes.max() > _UNIT_INDEX_MASK or cost > quadrature_cost:
        return None
    network = _pack_layers(layers, layer_sizes, negative_slopes, to_contiguous(outer))
    first = maps[0]

    def attribute(paths: Paths) -> Estimate:
        starts = to_contiguous(first(paths.baselines))
        ends = to_contiguous(first(paths.rows))
        path_arguments = starts, ends, paths.baselines_per_row, paths.stride
        link_jacobians = _NO_JACOBIANS
        if link:
            # A first sweep records the scores at each kink, which delimit the segments for the link's mean Jacobians.
            _, scores, counts = _integrate_paths(network, *path_arguments, True, link_jacobians)
            scores = scores.reshape(-1, link.n_inputs)
            link_jacobians = to_contiguous(
                compute_mean_jacobian(link, scores[:-1], scores[1:], paths.row_ids.repeat(counts)[:-1])
            )
        slopes, _, _ = _integrate_paths(network, *path_arguments, link is not None, link_jacobians)
        return Estimate(compute_attributions(slopes, first, paths))

    link_elements = layer_sizes.sum() * (3 + network.outer.size) if link else 0
    element_count = max(first.n_inputs, first.n_outputs) * len(network.outer) + link_elements
    block_size = min(
        compute_block_size(element_count), max(1, BLOCK_MULTIPLICATIONS // int(cost * (1 + len(network.outer))))
    )
    return Solver("exact piecewise-linear integration", attribute, block_size)


def _pack_layers(
    layers: Sequence[Affine], layer_sizes: Array, negative_slopes: Sequence[Array], outer: Array
) -> ReluLayers:
    offsets = np.cumsum(layer_sizes) - layer_sizes
    weights = np.zeros((offsets[-1], layer_sizes[1:].max()))
    biases = np.zeros((len(layer_sizes), layer_sizes.max()))
    for k, layer in enumerate(layers[1:]):
        weights[offsets[k] : offsets[k + 1], : layer.n_outputs] = to_contiguous(layer.weights)
        biases[k + 1, : layer.n_outputs] = layer.bias
    slopes = np.zeros_like(biases)
    for k, row in enumerate(negative_slopes):
        slopes[k, : len(row)] = row
    return ReluLayers(layer_sizes, offsets, weights, biases, slopes, outer)


@kernel(fastmath={"contract", "reassoc", "nsz"})
def _integrate_paths(
    network: ReluLayers,
    starts: Array,
    ends: Array,
    baselines_per_row: int,
    stride: int,
    has_link: bool,
    link_jacobians: Array,
) -> tuple[Array, Array, Array]:
    """Integrate the network's gradient along each path.

    Return the mean slopes (rows, baselines, outputs, first layer size) and, if `has_link`, the flattened scores at each
    kink and endpoint and the number of those points for each row.

    Parameters
    ----------
    network
        The packed layers.
    starts, ends : (baselines or rows, first layer size)
        The first layer's inputs at the endpoints.
    baselines_per_row, stride
        Path `b` of row `r` starts at ``starts[r * stride + b]``.
    has_link
        Whether the top layer holds the scores of a link instead of ReLU units.
    link_jacobians : (points - 1, outputs, scores)
        The link's mean Jacobian on the segment after each point; empty in the sweep that records the scores.
    """
    sizes, offsets, weights, biases, negative_slopes, outer = network
    top = len(sizes) - 1
    n_outputs = len(outer)
    slopes = np.empty((len(ends), baselines_per_row, n_outputs, sizes[0]))
    scores = [0.0 for _ in range(0)]
    counts = np.zeros(len(ends), np.int64)
    point_index = 0
    # A unit's input is intercept + time * rate. `top_integral` is the time integral of a top unit's slope.
    # `integral` is that of an output's derivative with respect to a unit's input; its top layer needs a link.
    # Separately allocated arrays cannot alias, which lets the compiler vectorize the loops.
    intercept = np.zeros(biases.shape)
    rate = np.zeros(biases.shape)
    is_active = np.zeros(biases.shape)
    unit_slope = np.zeros(biases.shape)
    rate_change = np.zeros(biases.shape)
    top_integral = np.empty(sizes[top])
    events = np.empty(biases.shape)
    keys = events.view(np.int64)
    constant = np.zeros((len(sizes), n_outputs, biases.shape[1]))
    integral = np.zeros(constant.shape)

    def propagate_line(k: int, unit: int, added_intercept: float, added_rate: float) -> None:
        weight_row = offsets[k] + unit
        for g in range(sizes[k + 1]):
            intercept[k + 1, g] += added_intercept * weights[weight_row, g]
            rate[k + 1, g] += added_rate * weights[weight_row, g]

    def propagate_rate_change(k: int, unit: int, amount: float) -> None:
        weight_row = offsets[k] + unit
        for g in range(sizes[k + 1]):
            rate_change[k + 1, g] += amount * weights[weight_row, g]

    def propagate_backward(k: int, unit: int, output: int) -> float:
        weight_row = offsets[k] + unit
        total = 0.0
        if k + 1 == top and not has_link:
            for g in range(sizes[top]):
                total += weights[weight_row, g] * top_integral[g] * outer[output, g]
        else:
            for g in range(sizes[k + 1]):
                total += weights[weight_row, g] * integral[k + 1, output, g]
        return total

    def schedule_events(k: int) -> None:
        for g in range(sizes[k]):
            will_switch = ((rate[k, g] < 0) if is_active[k, g] else (rate[k, g] > 0)) & (negative_slopes[k, g] != 1)
            events[k, g] = abs(max(-intercept[k, g] / rate[k, g], 0.0)) if will_switch else 2.0

    def update_integrals(lowest_layer: int) -> None:
        for output in range(n_outputs):
            for k in range(top - 1, lowest_layer - 1, -1):
                for g in range(sizes[k]):
                    upstream = unit_slope[k, g] * propagate_backward(k, g, output) if unit_slope[k, g] else 0.0
                    integral[k, output, g] = constant[k, output, g] + upstream

    for r in range(len(ends)):
        for b in range(baselines_per_row):
            time = 0.0
            top_integral[:] = 0.0
            if has_link:
                integral[top] = 0.0
            constant[:top] = 0.0
            for g in range(sizes[0]):
                intercept[0, g] = starts[r * stride + b, g]
                rate[0, g] = ends[r, g] - starts[r * stride + b, g]
            for k in range(top):
                for g in range(sizes[k + 1]):
                    intercept[k + 1, g] = biases[k + 1, g]
                    rate[k + 1, g] = 0.0
                for g in range(sizes[k]):
                    is_active[k, g] = intercept[k, g] > 0
                    unit_slope[k, g] = 1.0 if is_active[k, g] else negative_slopes[k, g]
                    if unit_slope[k, g]:
                        propagate_line(k, g, unit_slope[k, g] * intercept[k, g], unit_slope[k, g] * rate[k, g])
                schedule_events(k)

            while True:
                key = _END_TIME_KEY
                layer = -1
                for k in range(top):
                    min_key = _END_TIME_KEY
                    for g in range(sizes[k]):
                        min_key = min(min_key, keys[k, g] & ~_UNIT_INDEX_MASK | g)
                    if min_key < key:
                        key = min_key
                        layer = k
                unit = key & _UNIT_INDEX_MASK
                next_time = 1.0 if layer < 0 else max(time, events[layer, unit])

                if has_link:
                    for g in range(sizes[top]):
                        scores.append(intercept[top, g] + time * rate[top, g])
                        for output in range(n_outputs if len(link_jacobians) else 0):
                            integral[top, output, g] += (next_time - time) * link_jacobians[point_index, output, g]
                    point_index = point_index + 1
                    counts[r] = counts[r] + 1
                else:
                    for g in range(sizes[top]):
                        before = intercept[top, g] + time * rate[top, g]
                        after = intercept[top, g] + next_time * rate[top, g]
                        magnitude = abs(before) + abs(after)
                        active_fraction = (before + after + magnitude) / (2 * magnitude + TINY)
                        mean_slope = active_fraction + negative_slopes[top, g] * (1 - active_fraction)
                        top_integral[g] += (next_time - time) * mean_slope
                time = next_time
                if layer < 0:
                    break

                slope_change = (1 - 2 * is_active[layer, unit]) * (1 - negative_slopes[layer, unit])
                update_integrals(layer + 1)
                for output in range(n_outputs):
                    constant[layer, output, unit] -= slope_change * propagate_backward(layer, unit, output)
                is_active[layer, unit] = 1 - is_active[layer, unit]
                events[layer, unit] = 2.0
                unit_slope[layer, unit] = 1.0 if is_active[layer, unit] else negative_slopes[layer, unit]
                added_rate = slope_change * rate[layer, unit]
                propagate_line(layer, unit, -time * added_rate, added_rate)
                if layer + 1 < top:
                    rate_change[layer + 1] = 0.0
                    propagate_rate_change(layer, unit, added_rate)
                for k in range(layer + 1, top):
                    schedule_events(k)
                    rate_change[k + 1] = 0.0
                    for g in range(sizes[k]):
                        if unit_slope[k, g]:
                            propagate_rate_change(k, g, unit_slope[k, g] * rate_change[k, g])
                    for g in range(sizes[k + 1]):
                        rate[k + 1, g] += rate_change[k + 1, g]
                        intercept[k + 1, g] -= time * rate_change[k + 1, g]

            if has_link:
                for g in range(sizes[top]):
                    scores.append(intercept[top, g] + rate[top, g])
                point_index = point_index + 1
                counts[r] = counts[r] + 1
            update_integrals(0)
            for output in range(n_outputs):
                for g in range(sizes[0]):
                    slopes[r, b, output, g] = integral[0, output, g]
    return slopes, np.array(scores), counts
