"""Column-wise steps on tied and single-precision data, against their own `transform` along each path."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, StackingRegressor, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    PolynomialFeatures,
    PowerTransformer,
    QuantileTransformer,
    SplineTransformer,
    StandardScaler,
)
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.raw_tables import assert_near
from tests.oracle import TIE_DURATION, compute_smooth_oracle

UNIFORM = QuantileTransformer(n_quantiles=40)
NORMAL = QuantileTransformer(n_quantiles=40, output_distribution="normal")
CLIP = FunctionTransformer(lambda x: np.clip(x, 0.1, 2.3))
STEPS = [
    UNIFORM,
    NORMAL,
    PowerTransformer(),
    StandardScaler(),
    MinMaxScaler((0.3, 7.7), clip=True),
    CLIP,
    FunctionTransformer(np.arcsinh),
    FunctionTransformer(np.negative),
]


def make_tied_table(rng, dtype, n=200):
    """Return three columns with many tied values, such as codes, rounded numbers or a constant, and a target."""
    kinds = [
        2 * rng.integers(0, 3, n),
        1.1 * rng.integers(20, 30, n),
        rng.normal(size=n).round(1),
        rng.lognormal(size=n),
        rng.lognormal(size=n) * rng.integers(0, 2, n),
        rng.exponential(3, n).clip(max=4.4),
        np.full(n, 3.3),
    ]
    X = np.column_stack([kinds[k] for k in rng.permutation(len(kinds))[:3]])
    a, b, c = StandardScaler().fit_transform(X).T
    return X.astype(dtype), a * b + np.sin(c) + b * (c > 0) + a


def fit_pipeline(steps, final, X, y):
    """Return the pipeline, rows and baselines. The first row and baseline lie outside the training range."""
    model = make_pipeline(*map(clone, steps), final).fit(X, y)
    margins = np.array([0, 1.37, 0.61], X.dtype)
    return model, np.r_[[X.max(axis=0) + margins], X[:2]], np.r_[[X.min(axis=0) - margins], X[5:6]]


def make_random_case(seed, final):
    rng = np.random.default_rng(seed)
    X, y = make_tied_table(rng, [np.float32, np.float64][seed % 2])
    steps = [STEPS[k] for k in rng.integers(len(STEPS), size=rng.integers(1, 3))]
    steps.insert(rng.integers(len(steps) + 1), [UNIFORM, NORMAL][seed // 2 % 2])
    return fit_pipeline(steps, final, X, y)


def refine_path(function, baseline, row, is_coarse):
    """Return points on the path and `function` at them, subdivided until no change between neighbors `is_coarse`."""
    times = np.r_[0, (np.arange(200) + 0.137) / 200, 1]
    while True:
        points = (baseline + times[:, None] * (row.astype(float) - baseline)).astype(row.dtype)
        points[-1] = row
        outputs = function(points).astype(float)
        coarse_intervals = np.flatnonzero(is_coarse(np.diff(outputs, axis=0)) & (np.diff(times) > TIE_DURATION))
        if not len(coarse_intervals):
            return points, outputs
        times = np.sort(
            np.r_[
                times,
                (times[coarse_intervals, None] + np.diff(times)[coarse_intervals, None] * [0.23, 0.47, 0.76]).ravel(),
            ]
        )


def average_over_paths(attribute_path, rows, baselines):
    return np.array([np.mean([attribute_path(baseline, row) for baseline in baselines], axis=0) for row in rows])


def compute_image_oracle(transform, predict, rows, baselines):
    """Integrate along each path's image under `transform` in short straight steps. Its jumps are subdivided too."""

    def attribute_path(baseline, row):
        corners = refine_path(transform, baseline, row, lambda changes: np.abs(changes).max(axis=1) > 0.02)[1]
        changes = np.diff(corners, axis=0)
        counts = 1 + (50 * np.abs(changes).max(axis=1)).astype(int)
        changes = (changes / counts[:, None]).repeat(counts, axis=0)
        midpoints = corners[0] + changes.cumsum(axis=0) - changes / 2
        half_steps = [axis * changes / 2 for axis in np.eye(3)]
        return [(predict(midpoints + step) - predict(midpoints - step)).sum() for step in half_steps]

    return average_over_paths(attribute_path, rows, baselines)


def compute_jump_order_oracle(predict, rows, baselines):
    """Cross each jump one column at a time, in every order. Jumps at an endpoint may cancel, so both are included."""

    def attribute_path(baseline, row):
        points, outputs = refine_path(predict, baseline, row, lambda changes: changes != 0)
        jumps = np.union1d(np.flatnonzero(np.diff(outputs)), [0, len(points) - 2])
        values = np.zeros(3)
        for order in permutations(range(3)):
            corner = points[jumps]
            for column in order:
                before = predict(corner).sum()
                corner[:, column] = points[jumps + 1, column]
                values[column] += (predict(corner).sum() - before) / 6
        return values

    return average_over_paths(attribute_path, rows, baselines)


def compute_additive_oracle(model, rows, baselines):
    row_outputs, baseline_outputs = (model[:-1].transform(table) for table in (rows, baselines))
    row_outputs, baseline_outputs = (
        sparse.csr_array(table, dtype=float).toarray() for table in (row_outputs, baseline_outputs)
    )
    terms = (row_outputs - baseline_outputs.mean(axis=0)) * model[-1].coef_
    return terms.reshape(len(row_outputs), rows.shape[1], -1).sum(axis=2)


@pytest.mark.parametrize("seed", range(40))
def test_linear_model_matches_change_in_step_outputs(seed):
    model, rows, baselines = make_random_case(seed, Ridge())
    expected = compute_additive_oracle(model, rows, baselines)
    assert_allclose(uig.Explainer(model, baselines)(rows).values, expected, atol=2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_trees_jump_where_step_outputs_cross_thresholds(seed):
    model, rows, baselines = make_random_case(seed, GradientBoostingRegressor(n_estimators=6, random_state=0))
    expected = compute_jump_order_oracle(model.predict, rows, baselines)
    assert_allclose(uig.Explainer(model, baselines)(rows).values, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("last", [UNIFORM, NORMAL], ids=["uniform", "normal"])
@pytest.mark.parametrize("first", [StandardScaler(), PowerTransformer(), CLIP, UNIFORM], ids=lambda s: str(s)[:8])
def test_smooth_model_follows_step_outputs(first, last, dtype):
    X, y = make_tied_table(np.random.default_rng(3), dtype)
    model, rows, baselines = fit_pipeline([first, last], make_pipeline(PCA(2), SVR(gamma=0.1)), X, y)
    expected = compute_image_oracle(model[:-1].transform, model[-1].predict, rows, baselines)
    assert_near(uig.Explainer(model, baselines)(rows).values, expected, 0.02)


def test_isolated_jumps_keep_their_order():
    corners = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(50, axis=0)
    model = make_pipeline(QuantileTransformer(n_quantiles=200), PolynomialFeatures(interaction_only=True), Ridge(1e-9))
    model.fit(corners, corners.prod(axis=1))
    # Both columns pass through all their quantiles near the start of the path, the first one before the second.
    values = uig.Explainer(model, [-1, -3])([99, 97]).values
    assert_allclose(values, [[0, 1]], atol=1e-3)


def make_code_case(dtype=np.float32):
    """In float32 the normal quantiles put a code of 2, or a constant, in the middle of their last jump."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(0, 3, 300), rng.normal(size=300), np.full(300, 3.3)].astype(dtype)
    return X, X[:, 0] * X[:, 1] + X[:, 0]


@pytest.mark.parametrize("row", [[2, 0.5, 3.3], [2.5, 0.5, 3.3], [1, 0.5, 3.3]], ids=["constant", "outside", "inside"])
def test_baseline_on_a_quantile_jump_matches_oracle(row):
    model = make_pipeline(clone(NORMAL), SVR(gamma=0.1)).fit(*make_code_case())
    rows = np.float32([row])
    baselines = np.float32([[2, -0.7, 3.3]])
    expected = compute_image_oracle(model[0].transform, model[1].predict, rows, baselines)
    assert_near(uig.Explainer(model, baselines)(rows).values, expected, 3e-3)


def test_rows_and_background_may_differ_in_precision():
    X, y = make_code_case()
    model = make_pipeline(clone(NORMAL), Ridge()).fit(X, y)
    expected = compute_additive_oracle(model, X.astype(float), X[:9])
    assert_allclose(uig.Explainer(model, X[:9])(X.astype(float)).values, expected, atol=1e-5)


def test_loss_and_vote_with_trees_use_same_endpoints():
    X, y = make_code_case()
    model = make_pipeline(clone(NORMAL), Ridge()).fit(X, y)
    expected = compute_image_oracle(model[0].transform, lambda z: (model[1].predict(z) - 1) ** 2, X[:4], X[5:8])
    assert_near(uig.LossExplainer(model, X[5:8])(X[:4], [1] * 4).values, expected, 3e-3)

    vote = VotingRegressor([("a", model), ("b", GradientBoostingRegressor(n_estimators=3))]).fit(X, y)
    members = [uig.Explainer(member, X[5:8])(X[:9]).values for member in vote.estimators_]
    assert_allclose(uig.Explainer(vote, X[5:8])(X[:9]).values, np.mean(members, axis=0), atol=1e-9)


def test_nonlinear_steps_after_projection_and_stack():
    X, y = make_code_case(np.float64)
    curved = make_pipeline(PowerTransformer(), SVR())
    stack = StackingRegressor([("a", Ridge()), ("b", SVR())], curved, cv=2)
    for model in (stack.fit(X, y), make_pipeline(PCA(2), VotingRegressor([("a", curved)])).fit(X, y)):
        expected = compute_smooth_oracle(model.predict, X[:4], X[5:8])
        assert_allclose(uig.Explainer(model, X[5:8])(X[:4]).values, expected, atol=1e-5)


def test_imputed_value_may_lie_inside_a_jump():
    X, y = make_code_case(np.float64)
    X[::4, 0] = np.nan
    model = make_pipeline(clone(UNIFORM), SimpleImputer(strategy="constant", fill_value=0.45), Ridge()).fit(X, y)
    assert_allclose(uig.Explainer(model, X[:9])(X).values, compute_additive_oracle(model, X, X[:9]), atol=1e-9)


def test_quantile_transform_of_sparse_rows_preserves_zeros():
    X = sparse.csr_array(np.abs(make_code_case(np.float64)[0]))
    model = make_pipeline(clone(NORMAL), Ridge()).fit(X, X.sum(axis=1))
    expected = compute_additive_oracle(model, X, X[:9])
    assert_allclose(uig.Explainer(model, X[:9])(X).values.toarray(), expected, atol=1e-9)


@pytest.mark.parametrize("knots", ["uniform", "quantile"])
@pytest.mark.parametrize("extrapolation", ["constant", "linear", "continue", "periodic"])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:sklearn")
def test_splines_accept_constant_and_tied_columns(knots, extrapolation):
    X, y = make_code_case(np.float64)
    model = make_pipeline(SplineTransformer(knots=knots, extrapolation=extrapolation), Ridge()).fit(X, y)
    assert_allclose(uig.Explainer(model, X[:9])(X).values, compute_additive_oracle(model, X, X[:9]), atol=1e-9)


def test_step_endpoints_do_not_hide_a_parser_error():
    X, y = make_code_case(np.float64)
    model = make_pipeline(PowerTransformer(), SVR()).fit(X, y)
    original = model[0].transform
    model[0].transform = lambda rows: np.tanh(original(rows))
    with pytest.raises(RuntimeError, match="differs from the model's own prediction"):
        uig.Explainer(model, X[5:8])(X[:4])
    values = uig.Explainer(model, X[5:8], attribute_after="powertransformer")(X[:4]).values
    expected = compute_smooth_oracle(model[1].predict, *map(model[0].transform, (X[:4], X[5:8])))
    assert_allclose(values, expected, atol=1e-6)


def test_opaque_steps_keep_rows_on_the_library_side_of_a_jump():
    X, y = make_code_case()
    model = make_pipeline(clone(NORMAL), PolynomialFeatures(), GradientBoostingRegressor(n_estimators=3)).fit(X, y)
    X = X[:20]
    values = uig.Explainer(model, X[:9])(X).values
    assert_allclose(values.sum(axis=1), model.predict(X) - model.predict(X[:9]).mean(), atol=1e-9)
