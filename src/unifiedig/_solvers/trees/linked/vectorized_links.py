"""SIMD implementations of the common links. Without AVX-512, NumPy evaluates exponentials one element at a time."""

import math
from collections.abc import Callable

import numpy as np

from unifiedig._ir import Array, Function, Matrix
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.elementwise import SIGMOID, Elementwise
from unifiedig._ir.functions.probability import LogSoftmax, Softmax
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANES, Vector, compute_power_of_two, load, pad_columns, store, where

#: The maximum argument for which an exponential and its reciprocal are normal floating-point numbers.
_MAX_EXPONENT = 708.0


def vectorize_link(link: Function) -> Function:
    """Return a faster equivalent of `link` that has no gradient."""
    return chain(*map(_vectorize_stage, get_stages(link)))


def _vectorize_stage(stage: Function) -> Function:
    if isinstance(stage, Softmax):
        return _InPlaceFunction(stage.n_inputs, _apply_softmax)
    if isinstance(stage, LogSoftmax):
        return _InPlaceFunction(stage.n_inputs, _apply_log_softmax)
    if isinstance(stage, Elementwise) and stage.scalar_function is SIGMOID:
        return _InPlaceFunction(stage.n_inputs, _apply_sigmoid)
    if isinstance(stage, Affine) and stage.weights.shape == (1, 1) and stage.weights[0, 0] == 1 and not stage.bias[0]:
        return Identity(1)
    return stage


class _InPlaceFunction(Function):
    """Applies `transform` in place to an array (outputs, points) that is padded to whole SIMD vectors."""

    def __init__(self, column_count: int, transform: Callable[[Array], object]) -> None:
        self.n_inputs = self.n_outputs = column_count
        self._transform = transform

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        padded = pad_columns(x.T, float)
        self._transform(padded)
        return padded[:, : len(x)].T


@inline
def _compute_exp(x: Vector) -> tuple[Vector, Vector]:
    """Return exp(x) as a numerator and a denominator.

    It is a power of two times a Padé approximant of the remainder, which is exact to rounding.
    """
    x = where(x > _MAX_EXPONENT, _MAX_EXPONENT, x)
    x = where(x < -_MAX_EXPONENT, -_MAX_EXPONENT, x)
    exponent, power = compute_power_of_two(x * (1 / math.log(2)))
    remainder = x - exponent * math.log(2)
    square = remainder * remainder
    odd = remainder * (1 / 2 + square * (1 / 66 + square * (1 / 15840)))
    even = 1.0 + square * (5 / 44 + square * (1 / 792 + square * (1 / 665280)))
    return power * (even + odd), even - odd


@kernel(_nrt=False)
def _apply_sigmoid(x: Array) -> None:
    for i in range(0, x.size, LANES):
        numerator, denominator = _compute_exp(load(x, i))
        store(x, i, numerator / (numerator + denominator))


@kernel()
def _apply_softmax(x: Array) -> Array:
    """Apply softmax in place along axis 0, and return the sums of ``exp(x - max(x))``."""
    point_count = x.shape[1]
    totals = np.empty(point_count)
    for i in range(0, point_count, LANES):
        maximum = load(x, i)
        for k in range(1, len(x)):
            value = load(x, k * point_count + i)
            maximum = where(value > maximum, value, maximum)
        total = where(False, maximum, 0)
        for k in range(len(x)):
            numerator, denominator = _compute_exp(load(x, k * point_count + i) - maximum)
            value = numerator / denominator
            store(x, k * point_count + i, value)
            total = total + value
        store(totals, i, total)
        reciprocal = 1.0 / total
        for k in range(len(x)):
            store(x, k * point_count + i, load(x, k * point_count + i) * reciprocal)
    return totals


def _apply_log_softmax(x: Array) -> None:
    x -= x.max(axis=0)
    x -= np.log(_apply_softmax(x.copy()))
