"""Selects a few points and their weights so that the weighted mean is as close to zero as possible."""

import numpy as np
from scipy.optimize import nnls

from unifiedig._ir import TINY, Array

#: The fraction of a point's squared norm that is treated as noise, so that the weights do not overfit the pilots.
_RIDGE = 0.01
_MIN_RIDGE = 1e-7
#: Added to each squared norm, so that a point at the mean has noise too.
_SQUARED_NORM_FLOOR = 0.1
#: The penalty per standard deviation of constraint violation, during selection and during weight fitting.
_SOFT_PENALTY = 3.0
_HARD_PENALTY = 1e4
#: Each weight is at least this fraction of a uniform weight, if the constraints allow that.
_MIN_WEIGHT_FRACTION = 0.01
#: The iteration limit of non-negative least squares, per point.
_MAX_ITERATIONS_PER_POINT = 30
#: The maximum number of weight fits. Each lowers the ridge to what the previous residual requires.
_MAX_REFITS = 3
#: Larger selections skip the exchange pass, which gains little and has cubic cost.
_MAX_EXCHANGE_SIZE = 128
#: A constraint is satisfied within this many standard deviations.
_CONSTRAINT_TOLERANCE = 1e-9


def select_subset(deviations: Array, constraints: Array, size: int) -> tuple[Array, Array]:
    """Return the indices of at most `size` points, and their weights, which are positive and sum to one.

    `deviations` (points, columns) have a mean squared norm of one. `constraints` (points, quantities) are uncorrelated
    and of unit variance. Their weighted mean is made exactly zero if `size` points are enough for that.
    """
    constraint_count = constraints.shape[1]
    can_match = constraint_count < size
    selection_penalty = _SOFT_PENALTY if can_match else constraint_count**-0.5
    selector = _GreedySelector(deviations, selection_penalty * constraints, size)
    selector.add_remaining_points()
    if size <= _MAX_EXCHANGE_SIZE:
        selector.exchange_points()
    selected = np.array(selector.selected)
    weights = _fit_weights(
        deviations[selected],
        constraints[selected],
        _HARD_PENALTY if can_match else selection_penalty,
        _MIN_WEIGHT_FRACTION / size,
    )

    if can_match and np.abs(weights @ constraints[selected]).max(initial=0) > _CONSTRAINT_TOLERANCE:
        # Zero is outside the points' convex hull. Restart from the vertices of a simplex that contains it.
        vertex_weights, _ = nnls(*_build_constraint_system(constraints))
        selector = _GreedySelector(deviations, selection_penalty * constraints, size)
        for point in np.flatnonzero(vertex_weights).tolist():
            selector.add_point(point)
        selector.add_remaining_points()
        selected = np.array(selector.selected)
        weights = _fit_weights(deviations[selected], constraints[selected], _HARD_PENALTY, 0.0)
    return selected[weights > 0], weights[weights > 0]


class _GreedySelector:
    """Greedily maximizes sum(inverse(A)), the reciprocal squared error, where A is the selection's Gram matrix."""

    def __init__(self, deviations: Array, constraints: Array, size: int) -> None:
        self._deviations = deviations
        self._constraints = constraints
        squared_norms = np.einsum("nd,nd->n", deviations, deviations).astype(float)
        self._noise = _RIDGE * (squared_norms + _SQUARED_NORM_FLOOR)
        self.selected: list[int] = []
        #: The inner products of the selected points with all points, and their partial Cholesky factor.
        self._products = np.zeros((size, len(deviations)))
        self._factor = np.zeros_like(self._products)
        #: Adding a point raises the objective by ``_correlation ** 2 / _residual_variance``.
        self._correlation = np.ones(len(deviations))
        self._residual_variance = squared_norms + self._noise + np.einsum("nd,nd->n", constraints, constraints)

    def _compute_inner_products(self, point: int) -> Array:
        products = self._deviations @ self._deviations[point] + self._constraints @ self._constraints[point]
        products[point] += self._noise[point]
        return products

    def _find_best_point(self, correlation: Array, residual_variance: Array, excluded: list[int]) -> int:
        """Return the point with the largest gain. A negative `correlation` would give a negative weight."""
        gain = correlation * np.abs(correlation) / np.maximum(residual_variance, self._noise)
        gain[excluded] = -np.inf
        return int(gain.argmax())

    def add_point(self, point: int) -> None:
        count = len(self.selected)
        earlier = self._factor[:count]
        pivot = np.sqrt(max(self._residual_variance[point], self._noise[point]))
        self._products[count] = self._compute_inner_products(point)
        self._factor[count] = (self._products[count] - earlier[:, point] @ earlier) / pivot
        self._correlation -= self._factor[count] * (self._correlation[point] / pivot)
        self._residual_variance -= self._factor[count] ** 2
        self.selected.append(point)

    def add_remaining_points(self) -> None:
        while len(self.selected) < len(self._products):
            self.add_point(self._find_best_point(self._correlation, self._residual_variance, self.selected))

    def exchange_points(self) -> None:
        """Replace each selected point in turn with the best point given the others."""
        products = self._products
        selected = self.selected
        inverse = np.linalg.inv(products[:, selected])
        for index in range(len(selected)):
            weights = inverse.sum(axis=1)
            coefficients = inverse[index] @ products
            correlation = 1 - weights @ products + coefficients * (weights[index] / inverse[index, index])
            residual_variance = self._residual_variance + coefficients**2 / inverse[index, index]
            point = self._find_best_point(correlation, residual_variance, selected[:index] + selected[index + 1 :])
            if point != selected[index]:
                selected[index] = point
                products[index] = self._compute_inner_products(point)
                inverse = np.linalg.inv(products[:, selected])
                self._residual_variance = residual_variance - (inverse[index] @ products) ** 2 / inverse[index, index]


def _fit_weights(deviations: Array, constraints: Array, penalty: float, min_weight: float) -> Array:
    """Fit weights of at least `min_weight` that sum to one, with `penalty` on the weighted mean of `constraints`."""
    deviations = deviations.astype(float)
    gram = deviations @ deviations.T
    squared_norms = np.diag(np.diag(gram) + _SQUARED_NORM_FLOOR)
    constraint_matrix, constraint_values = _build_constraint_system(constraints)
    scale = np.r_[np.full(constraints.shape[1], penalty), _HARD_PENALTY]
    ridge = _RIDGE
    for _ in range(_MAX_REFITS):
        factor = np.linalg.cholesky(gram + ridge * squared_norms).T
        system = np.vstack([scale[:, None] * constraint_matrix, factor])
        right_hand_side = np.r_[scale * constraint_values, np.zeros(len(gram))]
        excess_weights, _ = nnls(
            system, right_hand_side - min_weight * system.sum(axis=1), maxiter=_MAX_ITERATIONS_PER_POINT * len(gram)
        )
        weights = min_weight + excess_weights
        required_ridge = max(len(gram) * (weights @ gram @ weights), _MIN_RIDGE)
        if required_ridge >= ridge:
            break
        ridge = required_ridge
    if penalty == _HARD_PENALTY:
        # A penalty leaves a small violation. A multiplicative correction removes it and keeps the weights positive.
        change = np.linalg.lstsq(constraint_matrix * weights, constraint_values - constraint_matrix @ weights)[0]
        weights = weights * (1 + change) if change.min() > -1 else weights
    return weights / (weights.sum() + TINY)


def _build_constraint_system(constraints: Array) -> tuple[Array, Array]:
    """Return the matrix and right-hand side that require zero mean `constraints` and weights that sum to one."""
    return np.vstack([constraints.T, np.ones(len(constraints))]), np.r_[np.zeros(constraints.shape[1]), 1.0]
