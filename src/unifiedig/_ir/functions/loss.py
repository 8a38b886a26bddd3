"""Loss functions, which compare each row's outputs with that row's label."""

import numpy as np
from scipy.special import expit

from unifiedig._ir import Array, Differentiable, Matrix, Pullback
from unifiedig._numba.kernels import kernel

#: Next to ``exp(_MAX_MARGIN)``, the true class's term of 1 is below float64 precision.
_MAX_MARGIN = 40.0


class SquaredError(Differentiable):
    """Squared error, summed over the outputs; `y` is (rows of X, outputs)."""

    n_outputs = 1

    def __init__(self, y: Array) -> None:
        self.y = y
        self.n_inputs = y.shape[1]

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        residual = x - self.y[row]
        return np.einsum("nk,nk->n", residual, residual)[:, None], lambda seeds: 2 * seeds * residual[:, None]


class BinaryCrossEntropy(Differentiable):
    """Cross-entropy of independent label logits, summed over the labels; `y` is boolean, (rows of X, labels)."""

    n_outputs = 1

    def __init__(self, y: Array) -> None:
        self.y = y
        self.n_inputs = y.shape[1]

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        sign = np.where(self.y[row], -1.0, 1.0)
        error_logits = sign * x
        loss = np.logaddexp(0, error_logits).sum(axis=1, keepdims=True)
        return loss, lambda seeds: seeds * (sign * expit(error_logits))[:, None]


class CrossEntropy(Differentiable):
    """Cross-entropy of class logits; ``y[row]`` is the index of the true class."""

    n_outputs = 1

    def __init__(self, y: Array, n_classes: int) -> None:
        self.y = y
        self.n_inputs = n_classes

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        # Classes run along the first axis, where NumPy reduces a short axis quickly.
        labels = self.y[row]
        odds = np.empty((self.n_inputs - 1, len(x)))
        shift = np.empty(len(x))
        _compute_margins(x, labels, odds, shift)
        # Omitting the true class from the sum lets `log1p` keep the precision of a loss near zero.
        total_odds = np.exp(odds, out=odds).sum(axis=0)
        loss = np.log1p(total_odds) + shift

        def pull_back(seeds: Array) -> Array:
            gradient = np.empty(x.shape)
            is_label = labels[:, None] == np.arange(self.n_inputs)
            gradient[is_label] = -total_odds
            gradient[~is_label] = odds.T.ravel()
            return seeds * (gradient / (1 + total_odds[:, None]))[:, None]

        return loss[:, None], pull_back


@kernel(strided=["x"], _nrt=False)
def _compute_margins(x: Array, labels: Array, margins: Array, shift: Array) -> None:
    """Compute each other class's logit minus that of the true class.

    Parameters
    ----------
    x : (n, classes)
        The logits.
    labels : (n,)
        The index of the true class.
    margins : (classes - 1, n)
        Output: the differences, minus `shift`.
    shift : (n,)
        Output: the amount that keeps ``exp(margins)`` finite.
    """
    for i in range(len(x)):
        label_logit = x[i, np.uint64(labels[i])]
        max_margin = _MAX_MARGIN
        for k in range(len(margins)):
            margin = margins[k, i] = x[i, np.uint64(k + (k >= labels[i]))] - label_logit
            max_margin = max(max_margin, margin)
        shift[i] = max_margin - _MAX_MARGIN
        if max_margin > _MAX_MARGIN:
            for k in range(len(margins)):
                margins[k, i] -= shift[i]
