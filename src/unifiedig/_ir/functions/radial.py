"""Radial basis functions."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from unifiedig._ir import Array, Differentiable, Matrix, Pullback, to_dense

#: Sparse centers with up to this many elements are faster to use as a dense array.
_MAX_DENSE_ELEMENTS = 1 << 18
#: Above this value of ``gamma * |center|²``, expanding the squared distance causes too much cancellation.
_MAX_EXPANDED_EXPONENT = 1e4


class GaussianKernel(Differentiable):
    """``exp(-gamma * |x - center|²)`` for each of the `centers` (n_outputs, n_inputs), dense or sparse."""

    def __init__(self, centers: Any, gamma: float) -> None:
        self.n_outputs, self.n_inputs = centers.shape
        self.gamma = float(gamma)
        #: Subtracting the mean center avoids cancellation in columns with a large offset.
        self.origin = np.zeros(self.n_inputs)
        if sparse.issparse(centers) and self.n_outputs * self.n_inputs > _MAX_DENSE_ELEMENTS:
            self.centers = sparse.csr_array(centers, dtype=float)
        else:
            self.origin = to_dense(centers).mean(axis=0, dtype=float)
            self.centers = to_dense(centers) - self.origin
        self._squared_center_norms = _compute_squared_norms(self.centers)

    def compute_exponents(self, x: Matrix) -> Array:
        """Return ``gamma * |x - center|²``, (n, n_outputs)."""
        if not sparse.issparse(self.centers):
            x = to_dense(x) - self.origin
            if self.gamma * self._squared_center_norms.max() > _MAX_EXPANDED_EXPONENT:
                return self.gamma * cdist(x, self.centers, "sqeuclidean")
        squares = np.ascontiguousarray(to_dense((-2 * self.gamma * x) @ self.centers.T))
        squares += self.gamma * self._squared_center_norms
        squares += self.gamma * _compute_squared_norms(x)[:, None]
        return squares

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        y = np.exp(-self.compute_exponents(x))

        def pull_back(seeds: Array) -> Array:
            weighted_seeds = seeds * y[:, None]
            weighted_centers = (weighted_seeds.reshape(-1, self.n_outputs) @ self.centers).reshape(*seeds.shape[:2], -1)
            weighted_points = weighted_seeds.sum(axis=2, keepdims=True) * (to_dense(x) - self.origin)[:, None]
            return 2 * self.gamma * (weighted_centers - weighted_points)

        return y, pull_back

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        exponents = self.compute_exponents(x)
        propagated_error = 2 * np.sqrt(self.gamma * np.abs(exponents) * _compute_squared_norms(input_error)[:, None])
        # Libraries expand the squared distance without centering.
        expansion_error = 4 * self.gamma * eps * (_compute_squared_norms(x)[:, None] + self._squared_center_norms)
        return np.exp(-exponents) * (propagated_error + expansion_error + eps)


def _compute_squared_norms(x: Matrix) -> Array:
    return (x * x).sum(axis=1)
