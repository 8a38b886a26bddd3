"""Closed-form solver for RBF kernel machines: the integral of a Gaussian along a line is an error function."""

import math
from dataclasses import replace

import numpy as np
from numba import njit
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from unifiedig._ir import Array, Estimate, Paths, Solver, iter_chunks
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.radial import GaussianKernel
from unifiedig._ir.memory import CACHE_ELEMENTS
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.analytic.chain_rule import (
    compute_attributions,
    compute_block_size,
    select_active_columns,
    to_contiguous,
)

#: On paths shorter than this, in kernel length scales, the trapezoidal rule is more accurate than the closed form.
_SHORT_PATH_LENGTH = 1e-5
#: The integrals are processed in tiles of about this many elements, so that they stay in the CPU cache.
_TILE_ELEMENTS = CACHE_ELEMENTS

# The C library's exp and erfc are scalar; these polynomial approximations compile to SIMD instructions.
# With t = (u - _POLE) / (u + _POLE), `_ERFCX` approximates exp(u²) erfc(u) / (1 - t) for u ≥ 0.
_POLE = 4.0
_ERFCX = Chebyshev.interpolate(lambda t: erfcx(_POLE * (1 + t) / (1 - t)) / (1 - t), 23).convert(kind=Polynomial).coef
_EXP2 = np.array([math.log(2) ** k / math.factorial(k) for k in range(12)])
#: A float64's exponent is stored above its mantissa, plus this bias.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


def build_gaussian_solver(first: Affine, kernel: GaussianKernel, last: Affine) -> Solver:
    """Build the solver of ``last(kernel(first(x)))``."""
    amplitudes = to_contiguous(last.weights.T)

    def attribute(paths: Paths) -> Estimate:
        mapped_paths = replace(paths, rows=first(paths.rows), baselines=first(paths.baselines))
        return Estimate(compute_attributions(_compute_mean_gradients(kernel, amplitudes, mapped_paths), first, paths))

    block_size = compute_block_size(max(first.n_inputs, first.n_outputs) * last.n_outputs)
    return Solver("exact Gaussian integrals", attribute, min(block_size, 4 * compute_block_size(kernel.n_outputs)))


def _compute_mean_gradients(kernel: GaussianKernel, amplitudes: Array, paths: Paths) -> Array:
    """Return each path's mean gradient (rows, baselines, outputs, columns); it is zero in inactive columns."""
    columns, rows, baselines = select_active_columns(paths)
    baselines = paths.group_by_row(baselines)
    displacements = rows[:, None] - baselines
    squared_lengths = np.einsum("rbj,rbj->rb", displacements, displacements)
    lengths = np.sqrt(kernel.gamma * squared_lengths)
    starts, ends = (
        np.stack([p, np.exp(-p)], axis=1) for p in map(kernel.compute_exponents, (paths.baselines, paths.rows))
    )
    centers = kernel.centers[:, columns]
    midpoints = baselines - kernel.origin[columns] + displacements / 2

    transverse = np.empty((*lengths.shape, len(amplitudes), rows.shape[1]))
    tile_rows = max(1, _TILE_ELEMENTS // (paths.baselines_per_row * kernel.n_outputs))
    for tile in iter_chunks(len(rows), tile_rows):
        tile_starts = starts[tile.start * paths.stride :]
        for k, amplitude in enumerate(amplitudes):
            mean_values = _integrate_gaussians(tile_starts, paths.stride, ends[tile], lengths[tile], amplitude)
            weighted_centers = (mean_values.reshape(-1, len(amplitude)) @ centers).reshape(midpoints[tile].shape)
            transverse[tile, :, k] = (
                2 * kernel.gamma * (weighted_centers - mean_values.sum(axis=2, keepdims=True) * midpoints[tile])
            )

    # `transverse` is correct orthogonal to the path. The component along it follows from the endpoint outputs.
    output_changes = (ends[:, 1] @ amplitudes.T)[:, None] - paths.group_by_row(starts[:, 1] @ amplitudes.T)
    longitudinal = (output_changes - np.einsum("rbkj,rbj->rbk", transverse, displacements)) / np.where(
        lengths > _SHORT_PATH_LENGTH, squared_lengths, np.inf
    )[..., None]
    gradients = np.zeros((*transverse.shape[:3], kernel.n_inputs))
    gradients[..., columns] = transverse + longitudinal[..., None] * displacements[:, :, None]
    return gradients


@njit(inline="always")
def _evaluate_polynomial(polynomial: Array, t: Array, values: Array) -> None:
    """Write the polynomial at `t` to `values` by Horner's rule, four coefficients in each pass."""
    values[:] = 0
    for k in range(len(polynomial) - 4, -1, -4):
        a = polynomial[k]
        b = polynomial[k + 1]
        c = polynomial[k + 2]
        d = polynomial[k + 3]
        for i in range(len(t)):
            values[i] = a + t[i] * (b + t[i] * (c + t[i] * (d + t[i] * values[i])))


@kernel(fastmath={"contract"})
def _integrate_gaussians(starts: Array, stride: int, ends: Array, lengths: Array, amplitude: Array) -> Array:
    """Return each Gaussian's mean along each path times its amplitude, (rows, baselines, centers).

    Parameters
    ----------
    starts, ends : (baselines or rows, 2, centers)
        Each Gaussian's exponent and value at the endpoints.
    stride
        Path `b` of row `r` starts at ``starts[r * stride + b]``.
    lengths : (rows, baselines)
        The path lengths, in kernel length scales.
    amplitude : (centers,)
        The coefficient of each Gaussian.
    """
    center_count = len(amplitude)
    means = np.empty((*lengths.shape, center_count))
    bits = np.empty(center_count, np.int64)
    t0 = np.empty(center_count)
    t1 = np.empty(center_count)
    fraction = np.empty(center_count)
    tail0 = np.empty(center_count)
    tail1 = np.empty(center_count)
    peak = np.empty(center_count)
    powers = bits.view(np.float64)
    for r in range(len(ends)):
        for b in range(lengths.shape[1]):
            length = lengths[r, b]
            exponent0 = starts[r * stride + b, 0]
            exponent1 = ends[r, 0]
            value0 = starts[r * stride + b, 1]
            value1 = ends[r, 1]
            if length <= _SHORT_PATH_LENGTH:
                for i in range(center_count):
                    means[r, b, i] = amplitude[i] * (value0[i] + value1[i]) / 2
                continue
            half_inverse = 0.5 / length
            for i in range(center_count):
                # u is the distance from the line's closest point to the center, where the Gaussian is 2**power.
                middle = (exponent1[i] - exponent0[i]) * half_inverse
                u0 = abs(middle - length / 2)
                u1 = abs(middle + length / 2)
                t0[i] = (u0 - _POLE) / (u0 + _POLE)
                t1[i] = (u1 - _POLE) / (u1 + _POLE)
                power = min(
                    max(
                        (min(u0, u1) ** 2 - min(exponent0[i], exponent1[i])) * math.log2(math.e), -float(_EXPONENT_BIAS)
                    ),
                    0.0,
                )
                fraction[i] = power - np.rint(power)
                # A path that does not contain that point has no peak term.
                bits[i] = (
                    (np.int64(np.rint(power)) + _EXPONENT_BIAS) << _MANTISSA_BITS if abs(middle) < length / 2 else 0
                )
            _evaluate_polynomial(_ERFCX, t0, tail0)
            _evaluate_polynomial(_ERFCX, t1, tail1)
            _evaluate_polynomial(_EXP2, fraction, peak)
            for i in range(center_count):
                start_tail = value0[i] * tail0[i] * (1 - t0[i])
                end_tail = value1[i] * tail1[i] * (1 - t1[i])
                area = 2 * peak[i] * powers[i] - start_tail - end_tail if powers[i] else abs(start_tail - end_tail)
                means[r, b, i] = amplitude[i] * area * (math.sqrt(math.pi) * half_inverse)
    return means
