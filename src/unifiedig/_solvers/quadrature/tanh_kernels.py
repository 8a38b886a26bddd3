"""In-place SIMD kernels for tanh and its derivative. `numpy.tanh` is slower than the layers' matrix products.

A layer is zero-padded to a multiple of `LANES` units. Its `tanh_mask` is 1 for the leading tanh units and 0 for the
trailing identity units.
"""

import math

from numba import njit

from unifiedig._ir import Array
from unifiedig._numba.kernels import kernel
from unifiedig._numba.simd import LANES, Vector, compute_power_of_two, load, store, where

#: Beyond this, tanh rounds to one in float64.
_SATURATION_THRESHOLD = 20.0


@njit(inline="always")
def _compute_tanh(x: Vector) -> Vector:
    """Apply the addition formula to a multiple of log(2) / 2 and a remainder.

    On the remainder, the Padé approximant is exact to rounding.
    """
    x = where(x > _SATURATION_THRESHOLD, _SATURATION_THRESHOLD, x)
    x = where(x < -_SATURATION_THRESHOLD, -_SATURATION_THRESHOLD, x)
    exponent, power = compute_power_of_two(x * (2 / math.log(2)))
    remainder = x - exponent * (math.log(2) / 2)
    square = remainder * remainder
    odd = remainder * (10395.0 + square * (1260.0 + square * 21.0))
    even = 10395.0 + square * (4725.0 + square * (210.0 + square))
    power_minus_one = power - 1.0
    power_plus_one = power + 1.0
    return (power_minus_one * even + power_plus_one * odd) / (power_plus_one * even + power_minus_one * odd)


@kernel(fastmath={"contract"})
def apply_tanh(x: Array, bias: Array, tanh_mask: Array) -> None:
    """Add `bias` (units,) to `x` (points, units), and apply tanh to the units in `tanh_mask` (units,)."""
    unit_count = len(tanh_mask)
    for start in range(0, x.size, unit_count):
        for unit in range(0, unit_count, LANES):
            value = load(x, start + unit) + load(bias, unit)
            if tanh_mask[unit]:
                value = where(load(tanh_mask, unit) > 0.0, _compute_tanh(value), value)
            store(x, start + unit, value)


@kernel(fastmath={"contract"})
def multiply_tanh_derivative(gradients: Array, y: Array, tanh_mask: Array) -> None:
    """Multiply `gradients` (rows, units) by ``1 - y²``. Consecutive rows share a row of `y` (points, units)."""
    unit_count = len(tanh_mask)
    rows_per_point = len(gradients) // len(y)
    for point in range(len(y)):
        for unit in range(0, unit_count, LANES):
            value = load(y, point * unit_count + unit) * load(tanh_mask, unit)
            derivative = 1 - value * value
            for row in range(point * rows_per_point, (point + 1) * rows_per_point):
                store(gradients, row * unit_count + unit, load(gradients, row * unit_count + unit) * derivative)
