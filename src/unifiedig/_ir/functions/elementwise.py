"""Scalar functions applied to every column: activations and links."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit, ndtr

from unifiedig._ir import Array, Differentiable, Function, Matrix, Pullback, to_dense
from unifiedig._ir.functions.affine import Identity
from unifiedig._ir.functions.combine import Concat, make_slices


@dataclass(frozen=True)
class ScalarFunction:
    name: str
    value: Callable[[Array], Array]
    #: The derivative, given the argument and the value there.
    derivative: Callable[[Array, Array], Array]
    #: The scale of the function's nonlinearity near zero; 0 if it is scale-invariant.
    length_scale: float = 1.0
    has_kinks: bool = False
    #: The slope for x < 0, if the function is a leaky ReLU, that is, linear there and the identity for x > 0.
    negative_slope: float | None = None


def _compute_sigmoid(x: Array) -> Array:
    """Compute the sigmoid with NumPy's vectorized `exp`, which is three times as fast as SciPy's `expit`."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


EXP = ScalarFunction("exp", np.exp, lambda x, y: y)
SIGMOID = ScalarFunction("logistic", _compute_sigmoid, lambda x, y: y * (1 - y))
LOG_SIGMOID = ScalarFunction("log-logistic", log_expit, lambda x, y: _compute_sigmoid(-x))
SOFTPLUS = ScalarFunction("softplus", lambda x: np.logaddexp(0, x), lambda x, y: _compute_sigmoid(x))
TANH = ScalarFunction("tanh", np.tanh, lambda x, y: 1 - y * y)
RELU = ScalarFunction(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda x, y: (x > 0).astype(float),
    length_scale=0.0,
    has_kinks=True,
    negative_slope=0.0,
)
IDENTITY = ScalarFunction("identity", lambda x: x, lambda x, y: np.ones_like(x), length_scale=0.0, negative_slope=1.0)
SILU = ScalarFunction("silu", lambda x: x * _compute_sigmoid(x), lambda x, y: y + _compute_sigmoid(x) * (1 - y))
GELU = ScalarFunction("gelu", lambda x: x * ndtr(x), lambda x, y: ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi))


def make_leaky_relu(negative_slope: float) -> ScalarFunction:
    def compute_derivative(x: Array, y: Array) -> Array:
        return np.where(x > 0, 1, negative_slope)

    return ScalarFunction(
        "leaky relu",
        lambda x: x * compute_derivative(x, x),
        compute_derivative,
        length_scale=0.0,
        has_kinks=True,
        negative_slope=negative_slope,
    )


def make_elu(alpha: float = 1.0, scale: float = 1.0) -> ScalarFunction:
    def compute_value(x: Array) -> Array:
        return scale * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))

    return ScalarFunction(
        "elu", compute_value, lambda x, y: np.where(x > 0, scale, y + scale * alpha), has_kinks=alpha != 1
    )


SELU = make_elu(alpha=1.6732632423543772, scale=1.0507009873554805)


class Elementwise(Differentiable):
    def __init__(self, scalar_function: ScalarFunction, column_count: int) -> None:
        self.scalar_function = scalar_function
        self.has_kinks = scalar_function.has_kinks
        self.n_inputs = self.n_outputs = column_count

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        x = to_dense(x)
        y = self.scalar_function.value(x)
        return y, lambda seeds: seeds * self.scalar_function.derivative(x, y)[:, None]

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        # A unit that is inactive at `x` may be active elsewhere on the path.
        if self.scalar_function.negative_slope is not None:
            return to_dense(input_error) * max(1, abs(self.scalar_function.negative_slope))
        y, pull_back = self.pullback(x)
        return np.abs(pull_back(to_dense(input_error)[:, None])[:, 0]) + eps * np.abs(y)


def get_activations(stage: Function) -> list[tuple[ScalarFunction, slice]]:
    """Return each activation of a layer with its column slice, or an empty list if `stage` is no such layer."""
    parts = stage.parts if isinstance(stage, Concat) else (stage,)
    activations = [part.scalar_function if isinstance(part, Elementwise) else IDENTITY for part in parts]
    is_layer = all(isinstance(part, Elementwise | Identity) for part in parts)
    return list(zip(activations, make_slices([part.n_inputs for part in parts]), strict=True)) if is_layer else []


def get_unit_parameters(stage: Function, get_parameter: Callable[[ScalarFunction], float | None]) -> Array | None:
    """Return ``get_parameter(activation)`` for each unit of a layer, or None if any activation lacks it."""
    parameters = [
        (get_parameter(scalar_function), columns.stop - columns.start)
        for scalar_function, columns in get_activations(stage)
    ]
    if not parameters or any(value is None for value, _ in parameters):
        return None
    return np.concatenate([np.full(column_count, value, float) for value, column_count in parameters])
