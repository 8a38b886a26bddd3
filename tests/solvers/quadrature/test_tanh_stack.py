from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.functions.elementwise import TANH, Elementwise
from unifiedig._numba.simd import pad_columns
from unifiedig._solvers.quadrature.tanh_kernels import apply_tanh
from unifiedig._solvers.quadrature.tanh_stack import TanhStack


def compute_kernel_tanh(x, dtype):
    y = pad_columns(x, dtype)
    apply_tanh(y, np.zeros(y.shape[1], dtype), np.ones(y.shape[1], dtype))
    return y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_tanh_is_exact_to_rounding_at_every_scale(dtype):
    sizes = np.r_[np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 21, 2000), np.inf, np.nan].astype(dtype)
    x = np.array([sizes, -sizes])
    np.testing.assert_allclose(
        compute_kernel_tanh(x, dtype)[:, :4002], np.tanh(x, dtype=float), 4 * np.finfo(dtype).eps
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=5), st.integers(1, 20))
def test_kernels_agree_with_numpy_on_any_shape(layer_sizes, n_points):
    rng = np.random.default_rng(0)
    maps = [Affine(rng.normal(size=shape) / 3, rng.normal(size=shape[1])) for shape in pairwise(layer_sizes)]
    counts = [(n := rng.integers(1, part.n_inputs + 1), part.n_inputs - n) for part in maps]
    layers = [
        concat([Elementwise(TANH, tanh_count), Identity(identity_count)]) for tanh_count, identity_count in counts
    ]
    reference = chain(*(stage for pair in zip(layers, maps, strict=True) for stage in pair))
    stack = TanhStack(maps, [np.repeat([1, 0], pair) for pair in counts], np.float64)
    x = rng.normal(size=(n_points, layer_sizes[0]))
    np.testing.assert_allclose(stack(x), reference(x), atol=1e-13)
    np.testing.assert_allclose(stack.compute_jacobian(x), reference.compute_jacobian(x), atol=1e-13)
