"""Closed-form solvers in which a scalar function's mean slope along a path is its divided difference."""

from collections.abc import Sequence

import numpy as np

from unifiedig._ir import Array, Estimate, Function, Paths, Solver, to_dense
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.elementwise import ScalarFunction
from unifiedig._ir.memory import CACHE_ELEMENTS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._solvers.analytic.chain_rule import (
    BLOCK_MULTIPLICATIONS,
    compute_attributions,
    compute_block_size,
    select_active_columns,
    to_contiguous,
)
from unifiedig._solvers.analytic.slopes import compute_mean_jacobian, has_cancellation

#: The kernel's working arrays have about this many elements, so that they stay in the CPU cache.
_TILE_ELEMENTS = CACHE_ELEMENTS // 2
_MIN_TILE_UNITS = 32
#: The array elements that one path needs for each input of a link.
_LINK_ELEMENTS = 16
#: The cost of a divided difference, in multiplications.
_DIFFERENCE_COST = 64
#: Rows with more columns are assumed to be sparse when the cost is estimated.
_MAX_DENSE_COLUMNS = 4096
#: Paths of one row share their arrays, so a block holds this many times the paths of `compute_block_size`.
_BLOCK_SIZE_FACTOR = 16
_MAX_BLOCK_PATHS = 8192
_MIN_FUSED_BASELINES = 4


def build_linear_link_solver(first: Affine, link: Function) -> Solver:
    """Build the solver of ``link(first(x))``, where `link` is a function of one score or a softmax of several."""

    def attribute(paths: Paths) -> Estimate:
        start = paths.expand_baselines(first(paths.baselines))
        slopes = compute_mean_jacobian(
            link, start, paths.expand_rows(first(paths.rows)), paths.expand_rows(paths.row_ids)
        )
        return Estimate(
            compute_attributions(slopes.reshape(paths.n_rows, paths.baselines_per_row, *slopes.shape[1:]), first, paths)
        )

    method = "exact divided differences" if link.n_inputs == 1 else "exact linear scores through a softmax"
    return Solver(
        method, attribute, compute_block_size((first.n_inputs + _LINK_ELEMENTS * link.n_inputs) * link.n_outputs)
    )


def build_hidden_layer_solver(
    first: Affine, activations: Sequence[tuple[ScalarFunction, slice]], last: Affine
) -> Solver:
    """Build the solver of one hidden layer between the maps `first` and `last`.

    `activations` lists each activation function with the slice of units that it applies to.
    """
    outer = to_contiguous(last.weights)

    def evaluate_activation(activation: ScalarFunction, z: Array) -> Array:
        y = activation.value(z)
        return np.stack([z, y, activation.derivative(z, y)], axis=1, out=np.empty((len(z), 3, z.shape[1])))

    def attribute(paths: Paths) -> Estimate:
        columns, rows, baselines = select_active_columns(paths)
        starts = first(paths.baselines)
        ends = first(paths.rows)
        inner = first.weights[columns]
        tile_units = max(_MIN_TILE_UNITS, _TILE_ELEMENTS // max(paths.baselines_per_row, rows.shape[1]))
        # With few baselines per row, it is faster to multiply the slopes of all paths by the weights at once.
        if paths.per_path or paths.baselines_per_row < _MIN_FUSED_BASELINES:
            slopes = np.empty((paths.n_rows, paths.baselines_per_row, first.n_outputs))
            for activation, unit_slice in activations:
                unit_slopes = np.ascontiguousarray(slopes[..., unit_slice])
                _fill_slopes(
                    evaluate_activation(activation, starts[:, unit_slice]),
                    evaluate_activation(activation, ends[:, unit_slice]),
                    activation.length_scale,
                    paths.stride,
                    unit_slopes,
                )
                slopes[..., unit_slice] = unit_slopes  # NumPy skips this if both are the same memory.
            return Estimate(_apply_chain_rule(slopes, to_dense(inner), outer, paths, first.n_inputs))

        weights = to_contiguous(paths.weights)
        sums = np.zeros((*rows.shape, last.n_outputs))
        for activation, unit_slice in activations if sums.size else ():
            for units in (
                slice(k, min(k + tile_units, unit_slice.stop))
                for k in range(unit_slice.start, unit_slice.stop, tile_units)
            ):
                activation_arguments = (
                    evaluate_activation(activation, starts[:, units]),
                    evaluate_activation(activation, ends[:, units]),
                    activation.length_scale,
                )
                weight_arguments = to_contiguous(inner[:, units]), outer[units]
                _accumulate_hidden_layer(
                    rows,
                    baselines,
                    weights,
                    paths.baselines_per_row,
                    paths.stride,
                    *activation_arguments,
                    *weight_arguments,
                    sums,
                )
        values = np.zeros((len(rows), last.n_outputs, first.n_inputs))
        values[..., columns] = sums.transpose(0, 2, 1)
        return Estimate(values)

    cost = first.n_outputs * (min(first.n_inputs, _MAX_DENSE_COLUMNS) + _DIFFERENCE_COST)
    block_size = min(_MAX_BLOCK_PATHS, max(_BLOCK_SIZE_FACTOR, 2 * BLOCK_MULTIPLICATIONS // cost))
    block_size = min(
        block_size,
        _BLOCK_SIZE_FACTOR * compute_block_size(first.n_inputs),
        _BLOCK_SIZE_FACTOR * compute_block_size(first.n_outputs),
    )
    return Solver("exact divided differences", attribute, block_size)


def _apply_chain_rule(slopes: Array, inner: Array, outer: Array, paths: Paths, n_inputs: int) -> Array:
    """Return attributions from the units' mean slopes (rows, baselines, units), one output at a time.

    `inner` is (active columns, units) and `outer` is (units, outputs).
    """
    columns, rows, baselines = select_active_columns(paths)
    displacements = (rows[:, None] - paths.group_by_row(baselines)).reshape(paths.path_count, -1)
    values = np.zeros((len(paths.result_ids), outer.shape[1], n_inputs))
    for k, weights in enumerate(outer.T):
        gradients = slopes.reshape(paths.path_count, -1) @ (inner * weights).T
        gradients *= displacements
        values[:, k, columns] = paths.reduce(gradients)
    return values


@inline
def _compute_mean_slope(
    starts: Array, baseline: int, ends: Array, row: int, unit_index: int, length_scale: float
) -> float:
    step = ends[row, 0, unit_index] - starts[baseline, 0, unit_index]
    difference = ends[row, 1, unit_index] - starts[baseline, 1, unit_index]
    tangent = (starts[baseline, 2, unit_index] + ends[row, 2, unit_index]) / 2
    return (
        tangent
        if has_cancellation(step, ends[row, 0, unit_index], difference, ends[row, 1, unit_index], length_scale)
        else difference / step
    )


@kernel()
def _fill_slopes(starts: Array, ends: Array, length_scale: float, stride: int, slopes: Array) -> None:
    """Fill `slopes` (rows, baselines, units). The other arguments are as in `_accumulate_hidden_layer`."""
    for r in range(slopes.shape[0]):
        for b in range(slopes.shape[1]):
            for unit_index in range(slopes.shape[2]):
                slopes[r, b, unit_index] = _compute_mean_slope(
                    starts, r * stride + b, ends, r, unit_index, length_scale
                )


@kernel()
def _accumulate_hidden_layer(
    rows: Array,
    baselines: Array,
    weights: Array,
    baselines_per_row: int,
    stride: int,
    starts: Array,  # (m, 3, units): the activation's inputs, values and derivatives
    ends: Array,  # (n, 3, units)
    length_scale: float,
    inner: Array,  # (columns, units)
    outer: Array,  # (units, outputs)
    sums: Array,  # (n, columns, outputs)
) -> None:
    """Add each row's attributions to `sums`. Path `b` of row `r` starts at baseline ``r * stride + b``."""
    n_columns, n_units = inner.shape
    slopes = np.empty((baselines_per_row, n_units))
    displacements = np.empty((baselines_per_row, n_columns))
    unit_attributions = np.empty_like(inner)
    values = np.empty_like(sums[0])
    for r in range(len(rows)):
        for b in range(baselines_per_row):
            baseline_index = r * stride + b
            for j in range(n_columns):
                displacements[b, j] = weights[baseline_index] * (rows[r, j] - baselines[baseline_index, j])
            for unit_index in range(n_units):
                slopes[b, unit_index] = _compute_mean_slope(starts, baseline_index, ends, r, unit_index, length_scale)
        # Summing over the baselines first makes the cost of a path independent of the number of outputs.
        np.dot(displacements.T, slopes, unit_attributions)
        for j in range(n_columns):
            for unit_index in range(n_units):
                unit_attributions[j, unit_index] *= inner[j, unit_index]
        np.dot(unit_attributions, outer, values)
        for j in range(n_columns):
            for k in range(outer.shape[1]):
                sums[r, j, k] += values[j, k]
