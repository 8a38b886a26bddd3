"""Functions whose every output depends on one input."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Differentiable, Function, Matrix, Pullback, to_dense
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import Chain, Concat
from unifiedig._ir.functions.elementwise import Elementwise, ScalarFunction

#: `find_preimage` searches the interval [-SEARCH_BOUND, SEARCH_BOUND].
SEARCH_BOUND = 1e37
#: An output that reaches this magnitude is treated as unbounded in that direction.
_UNBOUNDED_THRESHOLD = 1e15
#: Relative tolerance of an output's limits, which covers float32 rounding error.
_LIMIT_RTOL = 1e-5
#: The number of bisection steps that narrow all float64 values down to one.
_FLOAT_BITS = 64


class Columnwise(Differentiable):
    """Applies a separate scalar function to each column; each returns `outputs_per_input` values for each entry."""

    def __init__(
        self, scalar_functions: Sequence[ScalarFunction], outputs_per_input: int = 1, *, is_discontinuous: bool = False
    ) -> None:
        self.scalar_functions = tuple(scalar_functions)
        self.outputs_per_input = outputs_per_input
        #: Whether the functions have jumps, or too many kinks for their derivatives to be sampled.
        self.is_discontinuous = is_discontinuous
        self.n_inputs = len(scalar_functions)
        self.n_outputs = len(scalar_functions) * outputs_per_input
        self.has_kinks = any(function.has_kinks for function in scalar_functions)

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        pairs = zip(self.scalar_functions, to_dense(x).T, strict=True)
        return np.column_stack([function.value(column) for function, column in pairs])

    def _compute_derivatives(self, x: Array, y: Array) -> Array:
        parts = zip(self.scalar_functions, x.T, np.split(y, self.n_inputs, axis=1), strict=True)
        return np.column_stack(
            [
                function.derivative(column, values if self.outputs_per_input > 1 else values[:, 0])
                for function, column, values in parts
            ]
        )

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        y = self(x)

        def pull_back(seeds: Array) -> Array:
            products = seeds * self._compute_derivatives(to_dense(x), y)[:, None]
            return products.reshape(*seeds.shape[:2], self.n_inputs, self.outputs_per_input).sum(axis=3)

        return y, pull_back

    def pull_back_on_chords(self, x: Array, x0: Array, x1: Array, y0: Array, y1: Array) -> tuple[Array, Pullback]:
        """Like `pullback`, with each scalar function replaced by its chord from (x0, y0) to (x1, y1)."""
        slope = (y1 - y0) / np.where(x1 == x0, np.inf, x1 - x0)
        # After a nonlinear stage, `x` may lie outside [x0, x1], where the chord would leave the function's range.
        y = (y0 + slope * (x - x0)).clip(np.minimum(y0, y1), np.maximum(y0, y1))
        return y, lambda seeds: seeds * slope[:, None]

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        y = self(x)
        derivatives = self._compute_derivatives(to_dense(x), y)
        propagated = np.abs(derivatives) * to_dense(input_error).repeat(self.outputs_per_input, axis=1)
        return propagated + eps * (np.abs(y) + 1)


def find_input_indices(function: Function) -> Array:
    """Return the index of the one input that each output depends on, or -1 where there may be several."""
    if isinstance(function, Elementwise):
        return np.arange(function.n_inputs)
    if isinstance(function, Columnwise):
        return np.arange(function.n_inputs).repeat(function.outputs_per_input)
    if isinstance(function, Affine):
        weights = sparse.csc_array(function.weights)
        return np.where(np.diff(weights.indptr) > 1, -1, np.r_[weights.indices, 0][weights.indptr[:-1]])
    if isinstance(function, Concat):
        parts = zip(map(find_input_indices, function.parts), function.input_slices, strict=True)
        return np.concatenate(
            [np.where(input_indices < 0, -1, input_indices + input_slice.start) for input_indices, input_slice in parts]
        )
    if isinstance(function, Chain):
        input_indices = np.arange(function.n_inputs)
        for stage in function.stages:
            input_indices = np.r_[input_indices, -1][find_input_indices(stage)]
        return input_indices
    return np.full(function.n_outputs, -1)


def _evaluate_at_bounds(function: Function) -> Array:
    with np.errstate(all="ignore"):
        return function(np.outer([-SEARCH_BOUND, SEARCH_BOUND], np.ones(function.n_inputs)))


def compute_directions(function: Function) -> Array:
    """Return, for each monotone output, 1 if it increases with its input and -1 if it decreases."""
    left, right = _evaluate_at_bounds(function)
    return np.where(right < left, -1.0, 1.0)


def compute_limits(function: Function) -> tuple[Array, Array, Array]:
    """Return the minimum and maximum of each monotone output, and their tolerance for a library's rounding error."""
    bounds = np.sort(_evaluate_at_bounds(function), axis=0)
    magnitudes = np.where(np.abs(bounds) < _UNBOUNDED_THRESHOLD, np.abs(bounds), 0)
    return bounds[0], bounds[1], _LIMIT_RTOL * magnitudes.max(axis=0)


def find_unique_targets(outputs: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Return the sorted unique (output, target) pairs as two arrays, and the index of each input pair among them."""
    # Complex numbers sort by their real part first.
    keys, inverse_indices = np.unique(outputs + 1j * targets, return_inverse=True)
    return keys.real.astype(int), keys.imag, inverse_indices


def _build_sampler(function: Function, outputs: Array) -> Callable[[Array], Array]:
    """Return a function that evaluates each of `outputs` at a separate value of the one input that it depends on."""
    # Values of different inputs share a row of `points`, which minimizes the number of rows evaluated.
    inputs = find_input_indices(function)[outputs]
    order = np.argsort(inputs, kind="stable")
    rows = np.empty(len(order), int)
    rows[order] = np.arange(len(order)) - np.searchsorted(inputs[order], inputs[order])
    points = np.ones((rows.max(initial=0) + 1, function.n_inputs))

    def sample_outputs(input_values: Array) -> Array:
        points[rows, inputs] = input_values
        with np.errstate(all="ignore"):
            return function(points)[rows, outputs]

    return sample_outputs


def find_preimage(function: Function, outputs: Array, targets: Array) -> Array:
    """Return, for each monotone output and its target, the largest float u with ``output(direction * u) <= target``."""
    sample_outputs = _build_sampler(function, outputs)
    sign = compute_directions(function)[outputs]
    # Where an output saturates, the library's rounding may exceed a target just above the translation's limit.
    _, upper_limit, tolerance = (bound[outputs] for bound in compute_limits(function))
    is_saturated = (upper_limit <= targets) & (targets <= upper_limit + tolerance)
    targets = np.where(is_saturated, np.nextafter(upper_limit, -np.inf), targets)
    low, high = (np.full(len(outputs), end) for end in to_ordinal(np.array([-SEARCH_BOUND, SEARCH_BOUND])))
    for _ in range(_FLOAT_BITS):
        # The mean of two int64 values, without overflow.
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_below = sample_outputs(sign * from_ordinal(middle)) <= targets
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    return from_ordinal(low)


def to_ordinal(x: Array) -> Array:
    """Map floats to integers in the same order, with adjacent floats mapped to consecutive integers."""
    return np.where(x < 0, -1, 1) * np.abs(x).view(np.int64)


def from_ordinal(ordinal: Array) -> Array:
    return np.sign(ordinal) * np.abs(ordinal).view(float)
