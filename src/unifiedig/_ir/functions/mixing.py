"""Nonlinear functions that combine several columns."""

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Differentiable, Matrix, Pullback, to_dense


class Monomials(Differentiable):
    """Products of powers of the inputs; `powers` is (n_outputs, n_inputs), dense or sparse."""

    def __init__(self, powers: Matrix) -> None:
        self.n_outputs, self.n_inputs = powers.shape
        entries = sparse.csr_array(powers).tocoo()
        term = entries.row.astype(int).repeat(entries.data)
        column = entries.col.repeat(entries.data)
        slot = np.arange(len(term)) - np.searchsorted(term, term)
        # The input index of each factor of each product; unused slots read an appended column of ones.
        self._factors = np.full((slot.max(initial=0) + 1, self.n_outputs), self.n_inputs)
        self._factors[slot, term] = column
        entries_by_slot = (np.ones(len(term)), (slot * self.n_outputs + term, column))
        self._slot_to_input = sparse.csr_array(entries_by_slot, shape=(self._factors.size, self.n_inputs))

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        factors = np.column_stack([to_dense(x), np.ones(x.shape[0])])[:, self._factors]

        def pull_back(seeds: Array) -> Array:
            cofactors = np.stack([np.delete(factors, k, axis=1).prod(axis=1) for k in range(factors.shape[1])], axis=1)
            products = (seeds[:, :, None] * cofactors[:, None]).reshape(-1, self._factors.size)
            return (products @ self._slot_to_input).reshape(*seeds.shape[:2], self.n_inputs)

        # Multiply in scikit-learn's order, so that the rounding, and any ties in a later step, are the same.
        return factors[:, ::-1].prod(axis=1), pull_back

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        magnitude = abs(to_dense(x))
        return (1 + eps * len(self._factors)) * self(magnitude + to_dense(input_error)) - self(magnitude)


class Normalize(Differentiable):
    """Divides each row by its norm of `order` 1, 2 or infinity. A row of zeros is unchanged."""

    def __init__(self, order: float, column_count: int) -> None:
        self.order = order
        self.has_kinks = order != 2
        self.n_inputs = self.n_outputs = column_count

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        x = to_dense(x)
        norm = np.linalg.norm(x, self.order, axis=1, keepdims=True)
        norm[norm == 0] = 1
        y = x / norm

        def pull_back(seeds: Array) -> Array:
            return (seeds - (seeds @ y[:, :, None]) * self._compute_norm_gradient(y)[:, None]) / norm[:, None]

        return y, pull_back

    def _compute_norm_gradient(self, y: Array) -> Array:
        if self.order == 2:
            return y
        in_norm = np.abs(y) == 1 if self.order > 2 else np.ones((len(y), 1))
        return np.sign(y) * in_norm / np.maximum(in_norm.sum(axis=1, keepdims=True), 1)

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        norm, error = (np.linalg.norm(to_dense(part), self.order, axis=1, keepdims=True) for part in (x, input_error))
        return np.broadcast_to(2 * error / np.where(norm == 0, 1, norm) + eps, x.shape)


class ProbabilityNormalize(Normalize):
    """Scales non-negative scores to probabilities. A row of zeros gives uniform probabilities."""

    def __init__(self, column_count: int, *, is_discontinuous: bool) -> None:
        super().__init__(1, column_count)
        #: Whether the scores can all be zero, where the probabilities jump.
        self.is_discontinuous = self.has_kinks = is_discontinuous

    def pull_back_on_chords(self, x: Array, x0: Array, x1: Array, y0: Array, y1: Array) -> tuple[Array, Pullback]:
        """Like `pullback`, but linear from y0 to y1 for rows whose scores are all zero at either endpoint."""
        y, pull_back = self.pullback(x)
        start, end = (endpoint.sum(axis=1, keepdims=True) for endpoint in (x0, x1))
        has_jump = (start == 0) | (end == 0)
        length = np.where(start == end, np.inf, end - start)
        chord = y0 + (y1 - y0) * ((x.sum(axis=1, keepdims=True) - start) / length).clip(0, 1)
        slope = ((y1 - y0) / length)[..., None]

        def pull_back_seeds(seeds: Array) -> Array:
            return np.where(has_jump[..., None], seeds @ slope, pull_back(seeds))

        return np.where(has_jump, chord, y), pull_back_seeds

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        return super().pullback(np.where(x.any(axis=1, keepdims=True), x, 1.0))

    def _compute_norm_gradient(self, y: Array) -> Array:
        return np.ones_like(y)
