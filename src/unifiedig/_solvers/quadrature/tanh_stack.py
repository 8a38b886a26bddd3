"""Fuses dense tanh and logistic layers into one function that is evaluated in the model's dtype."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from unifiedig._ir import EPS32, EPS64, Array, Differentiable, Function, Matrix, Pullback, to_dense
from unifiedig._ir.functions.affine import Affine, make_scaling
from unifiedig._ir.functions.elementwise import IDENTITY, SIGMOID, TANH, get_unit_parameters
from unifiedig._numba.simd import pad_columns
from unifiedig._solvers.quadrature.tanh_kernels import apply_tanh, multiply_tanh_derivative

#: The minimum fraction of nonlinear units in a layer. With more identity units, the fused kernels are slower.
_MIN_NONLINEAR_FRACTION = 0.75


class TanhStack(Differentiable):
    """Applies tanh before each of `maps`, to the units where the corresponding entry of `tanh_masks` is 1."""

    def __init__(self, maps: Sequence[Affine], tanh_masks: Sequence[Array], dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.eps = EPS32 if self.dtype == np.float32 else EPS64
        self.n_inputs = maps[0].n_inputs
        self.n_outputs = maps[-1].n_outputs
        self.max_inner_size = max(affine.n_inputs for affine in maps)
        self._weights = [pad_columns(to_dense(affine.weights), dtype) for affine in maps]
        self._transposed_weights = [pad_columns(to_dense(affine.weights).T, dtype) for affine in maps]
        biases = [np.zeros(self.n_inputs), *(affine.bias for affine in maps)]
        self._biases = [pad_columns(bias[None], dtype)[0] for bias in biases]
        self._tanh_masks = [pad_columns(row[None], dtype)[0] for row in [*tanh_masks, np.zeros(self.n_outputs)]]

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        activations = [pad_columns(to_dense(x), self.dtype)]
        apply_tanh(activations[0], self._biases[0], self._tanh_masks[0])
        for weights, bias, tanh_mask in zip(self._weights, self._biases[1:], self._tanh_masks[1:], strict=True):
            activations.append(activations[-1][:, : len(weights)] @ weights)
            apply_tanh(activations[-1], bias, tanh_mask)
        outputs = activations.pop()

        def backpropagate(seeds: Array) -> Array:
            gradients = np.array(seeds, self.dtype, order="C").reshape(-1, self.n_outputs)
            for weights, y, tanh_mask in zip(
                self._transposed_weights[::-1], activations[::-1], self._tanh_masks[-2::-1], strict=True
            ):
                gradients = np.dot(gradients[:, : len(weights)], weights)
                multiply_tanh_derivative(gradients, y, tanh_mask)
            return gradients[:, : self.n_inputs].reshape(*seeds.shape[:2], -1)

        return outputs[:, : self.n_outputs].astype(float), backpropagate


def fuse_tanh_layers(stages: Sequence[Function], dtype: DTypeLike) -> list[Function] | None:
    """Rewrite `stages` as an affine map, a `TanhStack` and the remaining stages.

    Return None unless they begin with at least two tanh or logistic layers.
    """
    first, *rest = stages
    if not isinstance(first, Affine):
        return None
    maps = [first]
    tanh_masks = []
    while len(rest) > 1 and isinstance(next_map := rest[1], Affine):
        # A unit is 1 - scale + scale * tanh(scale * x); the logistic function has a scale of one half.
        scale = get_unit_parameters(rest[0], {TANH: 1.0, SIGMOID: 0.5, IDENTITY: 1.0}.get)
        is_nonlinear = get_unit_parameters(rest[0], lambda activation: activation is not IDENTITY)
        if (
            scale is None
            or is_nonlinear is None
            or (np.diff(is_nonlinear) > 0).any()
            or is_nonlinear.mean() < _MIN_NONLINEAR_FRACTION
        ):
            break
        if (scale != 1).any():
            maps[-1] = maps[-1].compose_with_outer(make_scaling(scale, 0, len(scale)))
            next_map = make_scaling(scale, 1 - scale, len(scale)).compose_with_outer(next_map)
        maps.append(next_map)
        tanh_masks.append(is_nonlinear)
        del rest[:2]
    return [maps[0], TanhStack(maps[1:], tanh_masks, dtype), *rest] if len(maps) > 2 else None
