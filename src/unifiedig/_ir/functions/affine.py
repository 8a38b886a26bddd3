"""Linear maps."""

from collections.abc import Sequence
from operator import matmul
from typing import Any

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Differentiable, Matrix, Pullback, to_dense

#: Up to this many outputs, a dense (outputs, outputs) matrix is small and is the fastest way to apply a map.
MAX_DENSE_OUTPUTS = 256


class Affine(Differentiable):
    """``x @ weights + bias``; `weights` is (n_inputs, n_outputs), dense or sparse."""

    def __init__(self, weights: Any, bias: Any = 0.0) -> None:
        self.weights = sparse.csr_array(weights, dtype=float) if sparse.issparse(weights) else np.array(weights, float)
        self.n_inputs, self.n_outputs = self.weights.shape
        self.bias = np.zeros(self.n_outputs) + np.ravel(bias)

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        def pull_back(seeds: Array) -> Array:
            # With one output, `@` does not use BLAS and takes four times as long as `np.dot`.
            product: Any = np.dot if isinstance(self.weights, np.ndarray) else matmul
            return product(seeds.reshape(-1, self.n_outputs), self.weights.T).reshape(*seeds.shape[:2], self.n_inputs)

        outputs = to_dense(x @ self.weights)
        outputs += self.bias
        return outputs, pull_back

    def compose_with_outer(self, outer: "Affine") -> "Affine":
        return outer.compose_with_inner(self)

    def compose_with_inner(self, inner: "Affine") -> "Affine":
        return Affine(inner.weights @ self.weights, inner.bias @ self.weights + self.bias)

    def get_output_weights(self, outputs: Array) -> Array:
        """Return the weights of the output indices `outputs`, as (len(outputs), n_inputs)."""
        return to_dense(self.weights.T[outputs])

    def propagate_attributions(self, values: Array) -> Array:
        """Map attributions of the inputs (rows, n_inputs, features) to the outputs (rows, n_outputs, features)."""
        if not sparse.issparse(self.weights) or self.n_outputs <= MAX_DENSE_OUTPUTS:
            return to_dense(self.weights).T @ values
        return np.array([self.weights.T @ row for row in values])

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        return to_dense((input_error + eps * abs(x)) @ abs(self.weights)) + eps * np.abs(self.bias)


class Identity(Affine):
    def __init__(self, column_count: int) -> None:
        self.n_inputs = self.n_outputs = column_count

    @property
    def weights(self) -> Matrix:  # type: ignore[override]
        return sparse.eye_array(self.n_inputs, format="csr")

    @property
    def bias(self) -> Array:  # type: ignore[override]
        return np.zeros(self.n_inputs)

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        return to_dense(x), lambda seeds: seeds

    def get_output_weights(self, outputs: Array) -> Array:
        return (outputs[:, None] == np.arange(self.n_inputs)).astype(float)


class Centering(Affine):
    """Subtracts the mean of all inputs from each input, without storing the matrix."""

    def __init__(self, column_count: int) -> None:
        self.n_inputs = self.n_outputs = column_count
        self.bias = np.zeros(column_count)

    @property
    def weights(self) -> Matrix:  # type: ignore[override]
        return self.get_output_weights(np.arange(self.n_inputs))

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        return _subtract_mean(to_dense(x), axis=1), lambda seeds: _subtract_mean(seeds, axis=2)

    def compose_with_outer(self, outer: Affine) -> Affine:
        return Affine(_subtract_mean(to_dense(outer.weights), axis=0), outer.bias)

    def compose_with_inner(self, inner: Affine) -> Affine:
        return Affine(_subtract_mean(to_dense(inner.weights), axis=1), _subtract_mean(inner.bias, axis=0))

    def get_output_weights(self, outputs: Array) -> Array:
        return Identity(self.n_inputs).get_output_weights(outputs) - 1 / self.n_inputs

    def propagate_attributions(self, values: Array) -> Array:
        return _subtract_mean(values, axis=1)

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        error = to_dense(input_error + eps * abs(x))
        return error + error.mean(axis=1, keepdims=True)


def _subtract_mean(values: Array, axis: int) -> Array:
    return values - values.mean(axis=axis, keepdims=True)


def make_centering(column_count: int) -> Affine:
    if column_count > MAX_DENSE_OUTPUTS:
        return Centering(column_count)
    return Affine(np.eye(column_count) - 1 / column_count)


def make_selection(columns: Sequence[int] | Array, n_inputs: int) -> Affine:
    """Build the map that selects, reorders or repeats `columns`."""
    column_count = len(columns)
    entries = np.ones(column_count), (columns, np.arange(column_count))
    return Affine(sparse.csr_array(entries, shape=(n_inputs, column_count)))


def make_scaling(factor: Any, shift: Any, column_count: int) -> Affine:
    """Build the columnwise map ``x * factor + shift``."""
    factors = np.zeros(column_count) + factor
    nonzero_columns = np.flatnonzero(factors)
    row_pointers = np.r_[0, np.cumsum(factors != 0)]
    weights = sparse.csr_array((factors[nonzero_columns], nonzero_columns, row_pointers), (column_count, column_count))
    return Affine(weights, shift)


class OutputSelector(Differentiable):
    """Selects one output of a linear map for each row of X: output ``choice[row]`` minus output ``versus[row]``."""

    n_outputs = 1

    def __init__(self, linear: Affine, choice: Array, versus: Array | None = None) -> None:
        self.linear = linear
        self.n_inputs = linear.n_inputs
        #: Encodes `choice` and `versus` in one integer, which is equal for rows with the same selection.
        self.keys = choice if versus is None else choice + (versus + 1) * linear.n_outputs

    def _get_weights(self, keys: Array) -> Array:
        versus, choice = np.divmod(keys, self.linear.n_outputs)
        weights = self.linear.get_output_weights(choice)
        return weights - self.linear.get_output_weights(versus - 1) if versus.any() else weights

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        weights = self._get_weights(self.keys[row])
        return np.einsum("nk,nk->n", x, weights)[:, None], lambda seeds: seeds * weights[:, None]

    def propagate_attributions(self, values: Array, row: Array) -> Array:
        """Map attributions of the inputs (rows, n_inputs, features) to the output (rows, 1, features)."""
        return self._get_weights(self.keys[row])[:, None] @ values

    def to_affine(self, key: int) -> Affine:
        """Return the affine map that this function equals on the rows whose entry in `keys` is `key`."""
        return Affine(self._get_weights(np.array([key])).T)
