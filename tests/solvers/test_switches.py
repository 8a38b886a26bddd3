"""`missing_values` and ``categorical_features="all"`` on every solver, against brute force on the public call."""

from functools import partial
from itertools import product
from math import factorial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, StackingRegressor, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import unifiedig as uig
from tests.oracle import compute_relative_error

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CODE = -4.0
FEATURE_COUNT = 4
CODES_BY_POSITION = {0: CODE, 1: CODE}


def make_data(code=CODE, row_count=200):
    """Return a table whose first two columns have `code` in some rows, and a positive target with interactions."""
    rng = np.random.default_rng(0)
    X = rng.uniform(0.5, 3, (row_count, FEATURE_COUNT))
    is_missing = rng.random(X.shape) < [0.3, 0.3, 0, 0]
    is_missing[:6, :2] = [[0, 0], [1, 0], [1, 1], [0, 0], [0, 1], [0, 0]]
    filled = np.where(is_missing, 0.1, X)
    y = filled[:, 0] * (filled[:, 1] + filled[:, 2]) + filled[:, 1] * filled[:, 3]
    return np.where(is_missing, code, X), y


def compute_switch_values(predict, before, after):
    """Return the Shapley values of the switch from the row `before` to the row `after`, by enumeration."""
    count = len(before)
    members = np.array(list(product([False, True], repeat=count)))
    outputs = predict(np.where(members, after, before))
    values = np.zeros(count)
    for is_member, output in zip(members, outputs, strict=True):
        size = is_member.sum()
        values[is_member] += output * factorial(max(size - 1, 0)) * factorial(count - size)
        values[~is_member] -= output * factorial(size) * factorial(max(count - size - 1, 0))
    return values / factorial(count)


def integrate_segment(predict, start, end, step_count=1500):
    """Return the path integral from steps that move one feature at a time, in one order and in its reverse."""
    count = len(start)
    grid = np.linspace(start, end, step_count + 1)
    has_moved = np.tri(count + 1, count, -1, bool)
    values = np.zeros(count)
    for order in slice(None), slice(None, None, -1):
        points = np.where(has_moved[:, None, order], grid[1:], grid[:-1])
        outputs = predict(points.reshape(-1, count)).reshape(count + 1, step_count)
        values += np.diff(outputs, axis=0).sum(axis=1)[order] / 2
    return values


def compute_coded_path_values(predict, baseline, row, integrate_segment=integrate_segment):
    is_coded = (baseline == CODE) | (row == CODE)
    before, after = (np.where(is_coded, endpoint, (baseline + row) / 2) for endpoint in (baseline, row))
    return (
        integrate_segment(predict, baseline, before)
        + compute_switch_values(predict, before, after)
        + integrate_segment(predict, after, row)
    )


def average_paths(compute_values, predict, background, rows):
    return np.array([np.mean([compute_values(predict, start, end) for start in background], axis=0) for end in rows])


def make_trees():
    return GradientBoostingRegressor(n_estimators=10, learning_rate=0.3, random_state=0)


def make_network(activation="tanh"):
    return MLPRegressor(hidden_layer_sizes=(6, 6), activation=activation, solver="lbfgs", max_iter=30, random_state=0)


def append_ratio(X):
    return np.column_stack([X, X[:, 2] / X[:, 3]])


MODEL_FACTORIES = {
    "linear": Ridge,
    "link": PoissonRegressor,
    "gaussian": lambda: KernelRidge(kernel="rbf", gamma=0.1),
    "relu": lambda: make_network("relu"),
    "scaled_quadrature": lambda: make_pipeline(StandardScaler(), make_network()),
    "polynomial": lambda: make_pipeline(PolynomialFeatures(), Ridge()),
    "trees": make_trees,
    "linked_trees": lambda: LGBMRegressor(objective="poisson", n_estimators=10, num_leaves=8, verbose=-1),
    "vote": lambda: VotingRegressor([("trees", make_trees()), ("link", PoissonRegressor())]),
    "linked_stack": lambda: StackingRegressor([("trees", make_trees()), ("linear", Ridge())], PoissonRegressor(), cv=2),
    "opaque_trees": lambda: make_pipeline(FunctionTransformer(append_ratio), make_trees()),
    "opaque_smooth": lambda: make_pipeline(FunctionTransformer(append_ratio), make_network()),
}
FALLBACK_FACTORIES = {"black_box": make_network, "finite_difference": make_network, "tree_numeric": make_trees}


@pytest.fixture(scope="module", params=[*MODEL_FACTORIES, *FALLBACK_FACTORIES, "torch"])
def case(request):
    """A model, its public call and the options that it needs."""
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(FEATURE_COUNT, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
        network.double().eval()
        return network, lambda X: network(torch.tensor(X)).detach().numpy()[:, 0], {}
    model = (MODEL_FACTORIES | FALLBACK_FACTORIES)[request.param]().fit(*make_data())
    if request.param in FALLBACK_FACTORIES:
        return lambda X: model.predict(X), model.predict, {"fallback": request.param}
    return model, model.predict, {}


def test_codes_switch_at_the_midpoint(case):
    model, predict, options = case
    X, _ = make_data()
    rows = X[:3]
    background = X[3:6]
    result = uig.Explainer(model, background, missing_values=CODES_BY_POSITION, **options)(rows)
    expected = average_paths(compute_coded_path_values, predict, background, rows)
    assert compute_relative_error(result.values, expected) < (2e-3 if "exact" in result.method else 1e-2)


def test_all_gives_shapley_values(case):
    model, predict, options = case
    X, _ = make_data()
    rows = X[:3]
    background = X[3:6]
    result = uig.Explainer(model, background, categorical_features="all", **options)(rows)
    expected = average_paths(compute_switch_values, predict, background, rows)
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    assert not result.integration_error.any()


def test_trees_on_linear_combinations_switch():
    X, y = make_data()
    model = make_pipeline(PCA(3), make_trees()).fit(X, y)
    rows = X[:3]
    background = X[3:6]

    def explain_segment(predict, start, end):
        """Steps of one feature cannot divide an oblique jump, so the exact solver for straight paths does."""
        return uig.Explainer(model, start)(end).values[0]

    compute_values = partial(compute_coded_path_values, integrate_segment=explain_segment)
    values = uig.Explainer(model, background, missing_values=CODE)(rows).values
    assert compute_relative_error(values, average_paths(compute_values, model.predict, background, rows)) < 1e-2
    values = uig.Explainer(model, background, categorical_features="all")(rows).values
    np.testing.assert_allclose(values, average_paths(compute_switch_values, model.predict, background, rows), atol=1e-9)


@pytest.mark.parametrize("option", [{"missing_values": CODE}, {"categorical_features": "all"}])
def test_paired_weighted_and_per_path_values_agree(option):
    X, y = make_data()
    model = make_network("relu").fit(X, y)
    rows = X[:3]
    background = X[3:6]
    by_baseline = np.array([uig.Explainer(model, baseline, **option)(rows).values for baseline in background])

    weighted = uig.Explainer(model, background, baseline_weights=[1, 2, 5], **option)(rows)
    np.testing.assert_allclose(weighted.values, np.average(by_baseline, axis=0, weights=[1, 2, 5]), atol=1e-9)
    paired = uig.Explainer(model, background, paired=True, **option)(rows)
    np.testing.assert_allclose(paired.values, by_baseline[range(3), range(3)], atol=1e-9)
    per_path = uig.Explainer(model, background, standard_error=True, **option)(rows)
    np.testing.assert_allclose(per_path.values, by_baseline.mean(axis=0), atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"output_scale": "probability"}, {"n_baselines": 10}])
def test_two_codes_give_equal_values(options):
    results = []
    for code in -1, -99999:
        X, y = make_data(code)
        frame = pd.DataFrame(X, columns=["monthly income", "debt", "age", "amount"])
        model = LGBMClassifier(n_estimators=20, num_leaves=8, verbose=-1).fit(frame, y > np.median(y))
        codes = {"monthly income": code, "debt": [code, -7]}
        results.append(uig.Explainer(model, frame, missing_values=codes, **options)(frame.iloc[:20, ::-1]).values)
    np.testing.assert_allclose(*results, atol=1e-9)


@pytest.mark.parametrize("make_final", [make_trees, make_network])
@pytest.mark.parametrize("options", [{}, {"missing_values": CODE}])
def test_code_that_an_imputer_declares_equals_nan(make_final, options):
    results = []
    for code, code_options in (np.nan, {}), (CODE, options):
        X, y = make_data(code)
        imputer = SimpleImputer(missing_values=code, add_indicator=True)
        model = make_pipeline(imputer, StandardScaler(), make_final()).fit(X, y)
        results.append(uig.Explainer(model, X[3:6], **code_options)(X[:3]).values)
    np.testing.assert_allclose(*results, atol=1e-9)


class ProductRegressor(RegressorMixin, BaseEstimator):
    """A model without an adapter."""

    def fit(self, X, y):
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return X.prod(axis=1)


def make_black_box(code):
    imputer = make_column_transformer((SimpleImputer(missing_values=code), [0, 1]), remainder="passthrough")
    return make_pipeline(imputer, ProductRegressor())


def make_booster(code):
    return XGBRegressor(n_estimators=10, max_depth=3, missing=code)


def make_opaque_booster(code):
    return make_pipeline(FunctionTransformer(append_ratio), make_booster(code))


@pytest.mark.parametrize("make_model", [make_black_box, make_booster, make_opaque_booster])
def test_declared_code_needs_no_option(make_model):
    results = []
    for code in np.nan, CODE:
        X, y = make_data(code)
        results.append(uig.Explainer(make_model(code).fit(X, y), X[3:6], fallback="black_box")(X[:3]).values)
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize("option", [{"missing_values": {"a": CODE}}, {"categorical_features": "all"}])
def test_wide_sparse_encoding_equals_dense(option):
    X, y = make_data(row_count=300)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 2], "id": np.arange(300).astype(str)})
    results = []
    for threshold in 0, 1:
        encoder = make_column_transformer(
            (OneHotEncoder(), ["id"]), remainder="passthrough", sparse_threshold=threshold
        )
        model = make_pipeline(encoder, PoissonRegressor(tol=1e-10, max_iter=500)).fit(frame, y)
        results.append(uig.Explainer(model, frame[3:6], **option)(frame[:3]).values)
    np.testing.assert_allclose(*results, atol=1e-5)


def test_network_codes_follow_column_names():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(FEATURE_COUNT, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).eval()
    X, _ = make_data()
    frame = pd.DataFrame(X, columns=list("abcd"))
    expected = uig.Explainer(network, X[3:6], missing_values={0: CODE})(X[:3]).values
    result = uig.Explainer(network, frame[3:6], missing_values={"a": CODE})(frame[list("bcad")][:3])
    np.testing.assert_allclose(result.values, expected[:, [1, 2, 0, 3]], atol=1e-6)

    with pytest.raises(ValueError, match="missing_values lists 'income', which is not a column"):
        uig.Explainer(network, frame[3:6], missing_values={"income": CODE})(frame[:3])
    with pytest.raises(ValueError, match=r"categorical_features='all' needs inputs of shape \(rows, columns\)"):
        uig.Explainer(network, 0, categorical_features="all")(X[:6].reshape(2, 3, FEATURE_COUNT))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing_values": {"income": -1}}, "missing_values lists 'income', which is not a column"),
        ({"missing_values": {4: -1}}, "a position from 0 to 3"),
        ({"missing_values": "?"}, "missing_values must be a finite number"),
        ({"missing_values": {0: np.nan}}, "NaN needs no option"),
        ({"missing_values": -1, "attribute_after": "scale"}, "explains other columns"),
        ({"categorical_features": "All"}, "or 'all', but got 'All'"),
    ],
)
def test_invalid_options_raise(options, message):
    X, y = make_data()
    with pytest.raises(ValueError, match=message):
        uig.Explainer(DecisionTreeRegressor(max_depth=2).fit(X, y), X[:3], **options)


def test_saved_explainer_keeps_codes(tmp_path):
    X, y = make_data()
    model = make_trees().fit(X, y)
    explainer = uig.Explainer(model, X[3:6], missing_values={0: [CODE, -7], 1: CODE})
    explainer.save(tmp_path / "explainer.uig")
    loaded = uig.load_explainer(tmp_path / "explainer.uig", model)
    np.testing.assert_array_equal(loaded(X[:3]).values, explainer(X[:3]).values)


def test_all_equals_interventional_shap():
    shap = pytest.importorskip("shap")
    X, y = make_data()
    model = make_trees().fit(X, y)
    expected = shap.TreeExplainer(model, X[:30], feature_perturbation="interventional").shap_values(X[30:50])
    values = uig.Explainer(model, X[:30], categorical_features="all")(X[30:50]).values
    np.testing.assert_allclose(values, expected, atol=1e-5)


@pytest.fixture(scope="module", params=["auto", "probability"])
def monotone_explainer(request):
    X, y = make_data()
    model = LGBMClassifier(n_estimators=30, min_child_samples=5, monotone_constraints=[1, 1, 1, 1], verbose=-1)
    model.fit(X, y + np.random.default_rng(0).normal(size=len(y)) > np.median(y))
    return uig.Explainer(model, X[:20], categorical_features="all", output_scale=request.param)


@given(feature=st.integers(0, FEATURE_COUNT - 1), increment=st.floats(0, 3))
def test_raising_a_monotone_feature_never_lowers_its_value(monotone_explainer, feature, increment):
    rows = make_data()[0][20:40]
    raised = rows + increment * np.eye(FEATURE_COUNT)[feature]
    change = monotone_explainer(raised).values - monotone_explainer(rows).values
    assert change[:, feature].min() > -1e-12
