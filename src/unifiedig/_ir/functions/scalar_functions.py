"""The scalar functions of preprocessing steps.

Outside its domain a monotone function stays at its limit, so that `find_preimage` may start anywhere.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from unifiedig._ir import Array
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, TANH, ScalarFunction

#: LIBSVM's constants for two classes.
_LIBSVM_MIN_PROBABILITY = 1e-7
_LIBSVM_ITERATIONS = 100
_LIBSVM_TOLERANCE = 0.0025


def _compute_reciprocal(x: Array) -> Array:
    """Return 1 / x for a derivative, and 0 at x = 0, a single point that contributes nothing to a path integral."""
    return 1 / np.where(x == 0, np.inf, x)


def _build_log(log: np.ufunc, base: float) -> ScalarFunction:
    return ScalarFunction(
        log.__name__, lambda x: log(np.maximum(x, 0)), lambda x, y: 1 / (x * np.log(base)), length_scale=0.0
    )


MONOTONE: dict[Callable[..., Any], ScalarFunction] = {
    np.log: _build_log(np.log, np.e),
    np.log2: _build_log(np.log2, 2),
    np.log10: _build_log(np.log10, 10),
    np.log1p: ScalarFunction("log1p", lambda x: np.log1p(np.maximum(x, -1)), lambda x, y: 1 / (1 + x)),
    np.exp: EXP,
    np.exp2: ScalarFunction("exp2", np.exp2, lambda x, y: y * np.log(2)),
    np.expm1: ScalarFunction("expm1", np.expm1, lambda x, y: np.exp(x)),
    special.exp10: ScalarFunction("exp10", special.exp10, lambda x, y: y * np.log(10)),
    np.sqrt: ScalarFunction(
        "sqrt", lambda x: np.sqrt(np.maximum(x, 0)), lambda x, y: _compute_reciprocal(2 * y), length_scale=0.0
    ),
    np.cbrt: ScalarFunction("cbrt", np.cbrt, lambda x, y: _compute_reciprocal(3 * y * y), length_scale=0.0),
    np.tanh: TANH,
    np.sinh: ScalarFunction("sinh", np.sinh, lambda x, y: np.cosh(x)),
    np.arcsinh: ScalarFunction("arcsinh", np.arcsinh, lambda x, y: 1 / np.hypot(1, x)),
    np.arctan: ScalarFunction("arctan", np.arctan, lambda x, y: 1 / (1 + x * x)),
    special.expit: SIGMOID,
    special.logit: ScalarFunction(
        "logit", lambda x: special.logit(np.clip(x, 0, 1)), lambda x, y: 1 / (x * (1 - x)), length_scale=0.0
    ),
}
NON_MONOTONE: dict[Callable[..., Any], ScalarFunction] = {
    np.square: ScalarFunction("square", np.square, lambda x, y: 2 * x, length_scale=0.0),
    np.abs: ScalarFunction("abs", np.abs, lambda x, y: np.sign(x), length_scale=0.0, has_kinks=True),
    np.sin: ScalarFunction("sin", np.sin, lambda x, y: np.cos(x)),
    np.cos: ScalarFunction("cos", np.cos, lambda x, y: -np.sin(x)),
}


def build_clip(low: float, high: float) -> ScalarFunction:
    return ScalarFunction(
        "clip", lambda x: np.clip(x, low, high), lambda x, y: 1.0 * ((low < x) & (x < high)), has_kinks=True
    )


def build_bound_extension(low: float, high: float, new_low: float, new_high: float) -> ScalarFunction:
    """Build the function that maps `low` to `new_low` and `high` to `new_high`, and is the identity between them."""

    def compute_value(x: Array) -> Array:
        return np.where(x <= low, new_low, np.where(x >= high, new_high, x))

    return ScalarFunction("bound extension", compute_value, lambda x, y: np.ones_like(x))


def build_power(power: float) -> ScalarFunction:
    floor = -np.inf if power.is_integer() else 0.0

    def compute_derivative(x: Array, y: Array) -> Array:
        return power * (x ** (power - 1) if power >= 1 else y * _compute_reciprocal(x))

    return ScalarFunction("power", lambda x: np.maximum(x, floor) ** power, compute_derivative, length_scale=0.0)


def build_box_cox(power: float) -> ScalarFunction:
    return ScalarFunction(
        "Box-Cox", lambda x: special.boxcox(np.maximum(x, 0), power), lambda x, y: x ** (power - 1), length_scale=0.0
    )


def build_yeo_johnson(power: float) -> ScalarFunction:
    def compute_value(x: Array) -> Array:
        return np.sign(x) * special.boxcox1p(np.abs(x), np.where(x < 0, 2 - power, power))

    return ScalarFunction("Yeo-Johnson", compute_value, lambda x, y: (1 + np.abs(x)) ** (np.sign(x) * (power - 1)))


def build_inverse_box_cox(power: float) -> ScalarFunction:
    return _build_inverse(build_box_cox(power), lambda y: special.inv_boxcox(y, power))


def build_inverse_yeo_johnson(power: float) -> ScalarFunction:
    return _build_inverse(
        build_yeo_johnson(power),
        lambda y: np.sign(y) * special.inv_boxcox1p(np.abs(y), np.where(y < 0, 2 - power, power)),
    )


def _build_inverse(function: ScalarFunction, compute_value: Callable[[Array], Array]) -> ScalarFunction:
    return ScalarFunction(f"inverse {function.name}", compute_value, lambda y, x: 1 / function.derivative(x, y))


def build_piecewise_linear(knots: Array, knot_values: Array) -> ScalarFunction:
    """Build a linear interpolant that is constant outside `knots`.

    It jumps at a repeated knot, where its value is the midpoint of the jump.
    """
    knots = np.asarray(knots, float)
    knot_values = np.asarray(knot_values, float)
    slopes = np.r_[0, np.diff(knot_values) * _compute_reciprocal(np.diff(knots)), 0]
    jump_midpoints = (knot_values + knot_values[knots.searchsorted(knots)]) / 2

    def compute_value(x: Array) -> Array:
        # Find the last knot at or before each point.
        clipped = x.clip(knots[0], np.nextafter(knots[-1], np.inf))
        knot_index = knots.searchsorted(clipped, "right") - 1
        distance = clipped - knots[knot_index]
        interpolated = np.where(
            distance == 0, jump_midpoints[knot_index], knot_values[knot_index] + slopes[knot_index + 1] * distance
        )
        return np.where(x < knots[0], knot_values[0], interpolated)

    return ScalarFunction(
        "piecewise linear", compute_value, lambda x, y: slopes[np.searchsorted(knots, x)], has_kinks=True
    )


def build_uniform_quantile(quantiles: Array, ranks: Array) -> ScalarFunction:
    """Like `build_piecewise_linear`, but exactly 0 and 1 at the first and last knot, even if they are repeated."""
    interpolant = build_piecewise_linear(quantiles, ranks)

    def compute_value(x: Array) -> Array:
        return np.where(x <= quantiles[0], 0.0, np.where(x >= quantiles[-1], 1.0, interpolant.value(x)))

    return ScalarFunction("quantile", compute_value, interpolant.derivative, has_kinks=True)


def build_normal_quantile(quantiles: Array, ranks: Array, margin: float) -> ScalarFunction:
    """Build the map to normal scores. Within `margin` of a bound, in value or rank, it uses the rank `margin`."""
    interpolant = build_piecewise_linear(quantiles, ranks)
    min_rank = margin - np.spacing(1)
    min_score, max_score = special.ndtri([min_rank, 1 - min_rank])

    def compute_value(x: Array) -> Array:
        rank = np.where(x - margin < quantiles[0], 0.0, np.where(x + margin > quantiles[-1], 1.0, interpolant.value(x)))
        return np.clip(special.ndtri(rank), min_score, max_score)

    def compute_derivative(x: Array, y: Array) -> Array:
        return interpolant.derivative(x, y) * ((min_score < y) & (y < max_score)) / NORMAL_CDF.derivative(y, y)

    return ScalarFunction("quantile", compute_value, compute_derivative, has_kinks=True)


NORMAL_CDF = ScalarFunction("normal", special.ndtr, lambda x, y: np.exp(-x * x / 2) / np.sqrt(2 * np.pi))


def _compute_libsvm_logit(logit: Array) -> Array:
    """Apply LIBSVM's multiclass pairwise coupling, with its early stopping, to Platt's logit for two classes."""
    r = np.clip(special.expit(-logit), _LIBSVM_MIN_PROBABILITY, 1 - _LIBSVM_MIN_PROBABILITY)
    s = 1 - r
    first = np.full_like(r, 0.5)
    second = np.full_like(r, 0.5)
    for _ in range(_LIBSVM_ITERATIONS):
        imbalance = s * first - r * second
        is_unconverged = (
            np.maximum(np.abs(imbalance * (s - imbalance)), np.abs(imbalance * (r + imbalance))) >= _LIBSVM_TOLERANCE
        )
        if not is_unconverged.any():
            break
        step = is_unconverged * imbalance * (imbalance - s) / s**2
        first = (first + step) / (1 + step)
        second = second / (1 + step)
        imbalance = s * first - r * second
        step = is_unconverged * imbalance * (imbalance + r) / r**2
        first = first / (1 + step)
        second = (second + step) / (1 + step)
    return np.log(second / first)


#: Approximately the identity, with a jump wherever the iteration count changes.
LIBSVM_LOGIT = ScalarFunction(
    "LIBSVM's probability", _compute_libsvm_logit, lambda x, y: np.ones_like(x), has_kinks=True
)


def build_spline_basis(spline: Any, extrapolation: str, basis_count: int) -> ScalarFunction:
    """Build the first `basis_count` functions of a SciPy `BSpline` with vector coefficients."""
    low = spline.t[spline.k]
    high = spline.t[-spline.k - 1]

    def map_to_domain(x: Array) -> Array:
        if extrapolation == "periodic":
            return low + (x - low) % (high - low)
        return np.clip(x, low, high) if extrapolation in ("constant", "linear") else x

    def compute_derivative(x: Array, y: Array) -> Array:
        has_slope = (x == map_to_domain(x)) | (extrapolation != "constant")
        return spline(map_to_domain(x), nu=1)[:, :basis_count] * has_slope[:, None]

    def compute_value(x: Array) -> Array:
        values = spline(map_to_domain(x))[:, :basis_count]
        return (
            values + (x - map_to_domain(x))[:, None] * compute_derivative(x, values)
            if extrapolation == "linear"
            else values
        )

    def make_zeros(x: Array, y: Array | None = None) -> Array:
        return np.zeros((len(x), basis_count))

    if low < high:
        return ScalarFunction("spline", compute_value, compute_derivative, has_kinks=spline.k < 2)
    # A column that was constant in training has no basis.
    return ScalarFunction("spline", make_zeros, make_zeros)
