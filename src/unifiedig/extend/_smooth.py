"""The descriptions of an affine model and of a model with a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unifiedig._ir import (
    Array,
    Differentiable,
    Function,
    Matrix,
    Pullback,
)
from unifiedig._ir.functions import affine
from unifiedig.extend._description import Description
from unifiedig.extend._validation import is_positive_integer, parse_bias, require, to_output_columns


@dataclass(frozen=True)
class Affine(Description):
    """``x @ weights + bias``, with `weights` of shape (n_features,) or (n_features, n_outputs)."""

    weights: Any
    bias: Any = 0.0

    def _build_function(self, column_count: int) -> Function:
        weights = to_output_columns(self.weights, "weights")
        require(np.isfinite(weights).all(), "weights must be finite")
        expected = "one for each numeric feature and each category" if self.categories else "one for each feature"
        require(len(weights) == column_count, f"weights has {len(weights)} rows; expected {column_count}, {expected}")
        return affine.Affine(weights, parse_bias(self.bias, weights.shape[1]))


@dataclass(frozen=True)
class Gradient(Description):
    """A differentiable model. `gradient` maps (n, n_features) to (n, n_features) or (n, n_outputs, n_features).

    Set `kinked` if the gradient jumps, as a ReLU's does. Both functions may be called from several threads at once.
    """

    gradient: Callable[[Array], Any]
    n_outputs: int = 1
    kinked: bool = False

    def _build_function(self, column_count: int) -> Function:
        require(is_positive_integer(self.n_outputs), f"n_outputs must be a positive integer, but is {self.n_outputs!r}")
        require(callable(self.gradient), f"gradient must be a function, but is {self.gradient!r}")
        require(self.link == "identity" and not self.categories, "a Gradient takes neither a link nor categories")
        return _UserGradient(self)


class _UserGradient(Differentiable):
    def __init__(self, model: Gradient) -> None:
        self.model = model
        self.has_kinks = model.kinked
        self.n_inputs = model.n_features
        self.n_outputs = model.n_outputs

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        def apply_jacobian(seeds: Array) -> Array:
            gradient = np.asarray(self.model.gradient(x.copy()), float)
            shape = (len(x), self.n_outputs, self.n_inputs)
            is_valid_shape = gradient.shape == shape or (self.n_outputs == 1 and gradient.shape == x.shape)
            require(is_valid_shape, f"gradient gave shape {gradient.shape}, not {shape}")
            return seeds @ gradient.reshape(shape)

        return self.model._predict_outputs(x), apply_jacobian
