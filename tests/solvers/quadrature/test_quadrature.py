from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from tests.oracle import compute_smooth_oracle
from unifiedig._engine.verification import WARNING_THRESHOLD
from unifiedig._ir import Differentiable, Options, Paths
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import RELU, TANH, Elementwise, ScalarFunction
from unifiedig._solvers.quadrature import bisection
from unifiedig._solvers.quadrature.patterson import compute_patterson_rules
from unifiedig._solvers.quadrature.solver import build_quadrature_solver


def build_network(activation, *layer_sizes, seed=0):
    rng = np.random.default_rng(seed)
    layers = []
    for input_count, output_count in pairwise(layer_sizes):
        layers += [
            Affine(2 * rng.normal(size=(input_count, output_count)) / input_count**0.5, rng.normal(size=output_count))
        ]
        layers += [Elementwise(activation, output_count)]
    return chain(*layers[:-1])


def integrate(function, rows, baselines, **options):
    rows, baselines = (part if sparse.issparse(part) else np.array(part, float) for part in (rows, baselines))
    m = baselines.shape[0]
    paths = Paths(rows, baselines, np.full(m, 1 / m), np.arange(rows.shape[0]))
    return build_quadrature_solver(function, Options(**options)).attribute(paths)


def compute_l1_error(values, expected):
    return np.abs(values - expected).sum() / np.abs(expected).sum()


def compute_reported_error(estimate):
    """Return each row's estimated error relative to the L1 norm of its values."""
    return np.sqrt(estimate.variance) / np.abs(estimate.values).sum(axis=(1, 2))


class CountingFunction(Differentiable):
    def __init__(self, inner):
        self.inner = inner
        self.point_count = 0
        self.n_inputs = inner.n_inputs
        self.n_outputs = inner.n_outputs
        self.has_kinks = inner.has_kinks

    def pullback(self, x, row=None):
        self.point_count += len(x)
        return self.inner.pullback(x, row)


ROWS, BASELINES = np.random.default_rng(1).normal(size=(2, 4, 5))


@pytest.mark.parametrize(("rule", "degree"), [(1, 5), (2, 11), (3, 23), (4, 47)])
def test_each_nested_rule_is_exact_to_its_degree(rule, degree):
    nodes, weights = compute_patterson_rules()
    assert np.count_nonzero(weights[rule]) == 2 ** (rule + 1) - 1
    np.testing.assert_allclose([weights[rule] @ nodes**k * (k + 1) for k in range(degree + 1)], 1, rtol=1e-13)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), spread=st.sampled_from([0.01, 1, 10]), outputs=st.sampled_from([1, 3]))
def test_smooth_functions_meet_default_tolerance(seed, spread, outputs):
    function = build_network(TANH, 5, 12, 12, 12, outputs, seed=seed)
    estimate = integrate(function, spread * ROWS, spread * BASELINES[:1])
    expected = integrate(function, spread * ROWS, spread * BASELINES[:1], n_steps=1500).values
    assert max(map(compute_l1_error, estimate.values, expected)) < 1e-6
    assert compute_reported_error(estimate).max() < 4e-6


def test_values_match_finite_difference_oracle():
    function = build_network(TANH, 5, 8, 8, 2)
    expected = compute_smooth_oracle(function, ROWS, BASELINES).transpose(0, 2, 1)
    assert compute_l1_error(integrate(function, ROWS, BASELINES).values, expected) < 1e-6


@pytest.mark.parametrize("slope", [0, 1])
def test_canceling_steps_are_resolved_at_any_position(slope):
    for center in np.linspace(0.06, 0.94, 89):
        steps = Affine(np.diag([200, 200, 1e-3]), [-200 * center, -200 * center, 0])
        function = chain(steps, Elementwise(TANH, 3), Affine([[1], [-1], [1e3 * slope]]))
        values = integrate(function, [[1, 1, 1]], [[0, 0, 0]]).values
        np.testing.assert_allclose(values[0, 0], [2, -2, slope], atol=4e-6)


@pytest.mark.parametrize(("offset", "height"), [(1e5, 5), (3e10, 5), (0, 1e-8)])
def test_narrow_step_is_resolved_at_any_output_offset(offset, height):
    function = chain(Affine(np.diag([1e4, 1]), [-3700, 0]), Elementwise(TANH, 2), Affine([[height / 2], [0]], offset))
    np.testing.assert_allclose(integrate(function, [[1, 1]], [[0, 0]]).values[0, 0], [height, 0], rtol=1e-6)


@pytest.mark.parametrize(("kinked", "rtol"), [(False, 1e-6), (True, 1e-2)])
def test_gradient_may_be_infinite_at_endpoint(kinked, rtol):
    root = Elementwise(ScalarFunction("sqrt", np.sqrt, lambda x, y: 0.5 / y, has_kinks=kinked), 2)
    values = integrate(chain(root, Affine([[1], [1]])), [[4, 0]], [[0, 9]]).values
    np.testing.assert_allclose(values[0, 0], [2, -3], rtol=rtol)


def test_kinked_functions_meet_default_and_tighter_tolerances():
    function = build_network(RELU, 5, 16, 16, 2)
    expected = integrate(function, ROWS, BASELINES[:1], completeness_rtol=1e-7).values
    assert (
        compute_l1_error(expected, compute_smooth_oracle(function, ROWS, BASELINES[:1], panels=200).transpose(0, 2, 1))
        < 5e-4
    )
    np.testing.assert_allclose(expected.sum(axis=2), function(ROWS) - function(BASELINES[:1]), rtol=1e-7)
    estimate = integrate(function, ROWS, BASELINES[:1])
    assert compute_l1_error(estimate.values, expected) < 4e-3
    assert compute_reported_error(estimate).max() < 0.012


def test_outputs_beyond_memory_limit_use_nodes_of_random_combinations(monkeypatch):
    function = chain(build_network(RELU, 5, 16, 6), Affine(np.eye(6) - 1 / 6))
    expected = integrate(function, ROWS, BASELINES, completeness_rtol=1e-5).values
    monkeypatch.setattr(bisection, "STORED_ELEMENTS", 1)
    values = integrate(function, ROWS, BASELINES).values
    assert compute_l1_error(values, expected) < 5e-3
    np.testing.assert_allclose(values.sum(axis=1), 0, atol=1e-13)


@pytest.mark.parametrize("activation", [TANH, RELU])
def test_row_does_not_depend_on_the_others_or_on_the_batch_size(activation):
    function = build_network(activation, 5, 16, 16, 2)
    batched = integrate(function, 5 * ROWS, BASELINES).values
    unbatched = [integrate(function, [row], BASELINES, gradient_batch_size=5).values[0] for row in 5 * ROWS]
    np.testing.assert_allclose(unbatched, batched, atol=1e-12)


@pytest.mark.parametrize("kinked", [False, True])
def test_nonconvergence_is_reported(kinked):
    ripple = Elementwise(ScalarFunction("sin", np.sin, lambda x, y: np.cos(x), has_kinks=kinked), 2)
    function = chain(Affine(1e5 * np.eye(2)), ripple, Affine([[1], [-1]]))
    errors = compute_reported_error(integrate(function, [[1, 1], [1e-5, 1e-5]], [[0, 0]]))
    assert errors[0] > WARNING_THRESHOLD
    assert errors[1] < (0.012 if kinked else 4e-6)


def test_sparse_paths_are_integrated_after_dimension_reducing_map():
    function = build_network(TANH, 60, 6, 6, 2)
    rows, baselines = (sparse.random_array((3, 60), density=0.1, format="csr", rng=seed) for seed in (0, 1))
    expected = compute_smooth_oracle(function, rows.toarray(), baselines.toarray(), panels=2).transpose(0, 2, 1)
    assert compute_l1_error(integrate(function, rows, baselines).values, expected) < 1e-6
