"""Scales, pairs, standard errors and `versus`, on one model for each solver."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, SplineTransformer, StandardScaler
from sklearn.svm import SVR, LinearSVC

import unifiedig as uig
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
X[:, 0] = X[:, 0] > 0
Y = np.exp((X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + RNG.normal(size=300) / 2) / 2)
FRAME = pd.DataFrame(X, columns=["flag", "b", "c"], index=[f"id{k}" for k in range(300)])


def make_classes(count):
    return pd.qcut(Y, count, labels=False)


def make_mlp(kind, *layers, activation="relu"):
    return kind(hidden_layer_sizes=layers, activation=activation, max_iter=40, learning_rate_init=0.03, random_state=0)


REGRESSORS = {
    "linear": Ridge(),
    "additive": make_pipeline(SplineTransformer(), Ridge()),
    "link": PoissonRegressor(alpha=0),
    "hidden layer": make_mlp(MLPRegressor, 7, activation="tanh"),
    "kinks": make_mlp(MLPRegressor, 7, 5),
    "gaussian": SVR(),
    "quadrature": make_mlp(MLPRegressor, 5, 5, activation="tanh"),
    "trees": HistGradientBoostingRegressor(max_iter=4),
    "trees under a link": HistGradientBoostingRegressor(loss="poisson", max_iter=4),
    "opaque step": make_pipeline(QuantileTransformer(n_quantiles=20), SVR()),
    "differences": GaussianProcessRegressor(Matern(), alpha=0.5, optimizer=None),
}
CLASSIFIERS = {
    "linear": (LogisticRegression(), True),
    "one ReLU layer": (make_mlp(MLPClassifier, 6), True),
    "two ReLU layers": (make_mlp(MLPClassifier, 6, 5), True),
    "tanh": (make_mlp(MLPClassifier, 6, activation="tanh"), False),
    "bayes": (make_pipeline(StandardScaler(), GaussianNB()), False),
    "boosting": (GradientBoostingClassifier(n_estimators=6, learning_rate=0.5), True),
    "forest": (RandomForestClassifier(5, min_samples_leaf=25, random_state=0), True),
}


@pytest.fixture(scope="module", params=REGRESSORS)
def regressor(request):
    return REGRESSORS[request.param].fit(X, Y)


def make_explainer(model, background, **options):
    return uig.Explainer(model, background, fallback="finite_difference", **options)


def get_oracle(model):
    if isinstance(model, GradientBoostingClassifier | RandomForestClassifier):
        return compute_step_oracle
    return lambda *ends: compute_smooth_oracle(*ends, panels=4000 if getattr(model, "activation", "") == "relu" else 8)


@pytest.mark.parametrize("scale", ["probability", "log_probability"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_probabilities_match_the_oracle(name, n_classes, scale):
    model, is_exact = CLASSIFIERS[name]
    model.fit(X, make_classes(n_classes))
    curve = np.log if scale == "log_probability" else np.asarray
    every = get_oracle(model)(lambda x: curve(model.predict_proba(x)), X[:3], X[3:5])
    explain = uig.Explainer(model, X[3:5], output_scale=scale)
    result = explain(X[:3])
    assert_allclose(result.values, every[..., 1] if n_classes == 2 else every, atol=3e-4)
    assert result.output_scale == scale
    assert result.method.startswith("exact") == is_exact
    assert (result.integration_error == 0).all() == is_exact
    assert_allclose(explain(X[:3], target=[0, 1, 0]).values, every[[0, 1, 2], :, [0, 1, 0]], atol=3e-4)
    assert_allclose(explain(X[:3], target=0, versus=1).values, every[..., 0] - every[..., 1], atol=6e-4)


def test_forests_probability_needs_no_floor_and_the_error_says_so():
    model = RandomForestClassifier(3, random_state=0).fit(X, make_classes(2))
    with pytest.raises(ValueError, match="output_scale='probability'"):
        uig.Explainer(model, X[:9])(X[:9])
    assert uig.Explainer(model, X[:9], output_scale="probability")(X[:9]).method == "exact tree crossings"


@pytest.mark.parametrize(
    "model",
    [
        PoissonRegressor(),
        make_pipeline(StandardScaler(), HistGradientBoostingRegressor(loss="gamma", max_iter=5)),
        TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp),
    ],
)
def test_margin_gives_a_rate_models_factors(model):
    result = uig.Explainer(model.fit(X, Y), X[3:5], output_scale="margin")(X[:3])
    oracle = compute_step_oracle if "tree" in result.method else compute_smooth_oracle
    assert_allclose(result.values, oracle(lambda x: np.log(model.predict(x)), X[:3], X[3:5]), atol=1e-7)
    assert_allclose(np.exp(result.base_values) * np.exp(result.values).prod(axis=1), model.predict(X[:3]))
    assert "link" not in result.method


def test_scale_that_the_model_lacks_is_an_error():
    with pytest.raises(ValueError, match="needs a classifier"):
        uig.Explainer(Ridge().fit(X, Y), X, output_scale="probability")
    with pytest.raises(ValueError, match="needs predict_proba"):
        uig.Explainer(LinearSVC().fit(X, make_classes(2)), X, output_scale="log_probability")
    with pytest.raises(ValueError, match="does not expose one"):
        make_explainer(REGRESSORS["differences"].fit(X, Y), X, output_scale="margin")


@pytest.mark.parametrize("n_classes", [2, 3, 20])
def test_versus_is_the_contrast_of_each_rows_two_classes(n_classes):
    model = LogisticRegression().fit(X, make_classes(n_classes))
    explain = uig.Explainer(model, X[:9])
    predicted = model.predict(X[:6])
    other = (predicted + 1) % n_classes
    result = explain(X[:6], target="predicted", versus=other)
    expected = [explain(X[k]).contrast(predicted[k], other[k]).values[0] for k in range(6)]
    assert_allclose(result.values, expected, atol=1e-12)
    assert result.output_names == [f"{a} - {b}" for a, b in zip(predicted, other, strict=True)]


@pytest.mark.parametrize("per_row", [1, 2, 5])
def test_paired_rows_get_the_values_of_a_loop_of_explainers(regressor, per_row):
    background = X[10 : 10 + 4 * per_row].reshape(4, per_row, 3)
    weights = np.arange(1.0, 1 + 4 * per_row).reshape(4, per_row)
    paired = make_explainer(regressor, background, paired=True, baseline_weights=weights)
    result = pickle.loads(pickle.dumps(paired))(X[:4])
    for k in range(4):
        expected = make_explainer(regressor, background[k], baseline_weights=weights[k])(X[k])
        assert_allclose(result.values[k], expected.values[0], atol=1e-9)
        assert_allclose(result.base_values[k], expected.base_values[0])


@given(st.lists(st.integers(0, 4), min_size=1, max_size=8))
def test_frames_are_paired_by_label_and_a_repeated_label_gives_several_baselines(picks):
    model = PoissonRegressor().fit(FRAME, Y)
    background = FRAME[20:29].set_axis(["id3", "id0", "id1", "id3", "id4", "id2", "id3", "id1", "unused"])
    rows = FRAME.iloc[picks, ::-1]
    result = uig.Explainer(model, background, paired=True)(rows)
    expected = [uig.Explainer(model, background.loc[[label]])(row).values[0] for label, row in rows.iterrows()]
    assert_allclose(result.values, expected, atol=1e-12)


def test_index_levels_are_matched_by_name():
    rng = np.random.default_rng(0)
    keys = pd.MultiIndex.from_product([[1, 2], [1, 2]], names=["shop", "month"])
    now, past = (pd.DataFrame(rng.normal(size=(4, 2)), keys, ["a", "b"]) for _ in range(2))
    model = Ridge().fit(now, now["a"] + now["b"])

    def explain_changes(rows, background):
        return uig.Explainer(model, background, paired=True)(rows).values / model.coef_

    assert_allclose(explain_changes(now, past.swaplevel()), now - past)
    latest = now.xs(2, level="month")
    assert_allclose(explain_changes(latest, past), latest - past.groupby("shop").mean())
    assert_allclose(explain_changes(now, latest), now.sub(latest, level="shop"))


def test_list_gives_each_row_a_table_of_baselines():
    frame = pd.DataFrame({"size": [1.0, 2, 4, 8], "town": list("xyxy")})
    encode = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encode, Ridge()).fit(frame, [0, 3, 1, 7])
    expected = uig.Explainer(model, frame.set_axis([0, 0, 1, 1]), paired=True)(frame[:2]).values
    for background in (
        [frame[:2], frame[2:][["town", "size"]]],
        [frame[:2].to_numpy().tolist(), frame[2:].to_numpy().tolist()],
        [frame[:2].to_dict("records"), frame[2:].to_dict("records")],
    ):
        assert_allclose(uig.Explainer(model, background, paired=True)(frame[:2]).values, expected)
    with pytest.raises(ValueError, match="equally many baselines"):
        uig.Explainer(model, [frame[:1], frame[1:]], paired=True)


def test_paired_sparse_rows_exclude_columns_of_other_baselines():
    data = sparse.random_array((60, 2000), density=0.01, format="csr", rng=0)
    model = Ridge().fit(data, Y[:60])
    result = uig.Explainer(model, data[30:], paired=True)(data[:30])
    assert_allclose(result.values.toarray(), (data[:30] - data[30:]).toarray() * model.coef_, atol=1e-15)
    assert result.values.nnz <= data.nnz


def test_paired_loss_uses_each_rows_label_and_baseline():
    model = Ridge().fit(X, Y)
    result = uig.LossExplainer(model, X[5:9], paired=True)(X[:4], Y[:4])
    assert_allclose(result.values, [uig.LossExplainer(model, X[5 + k])(X[k], Y[k]).values[0] for k in range(4)])


def test_rows_without_a_baseline_are_named():
    model = Ridge().fit(FRAME, Y)
    with pytest.raises(ValueError, match="labels of X: 'id5', 'id6'"):
        uig.Explainer(model, FRAME[:5], paired=True)(FRAME[3:7])
    with pytest.raises(ValueError, match="X has 4 rows but background has baselines for 5"):
        uig.Explainer(model, FRAME[:5], paired=True)(X[:4])
    with pytest.raises(ValueError, match="exclude each other"):
        uig.Explainer(model, FRAME[:5], paired=True, standard_error=True)


def test_standard_error_is_that_of_the_mean_over_single_baselines(regressor):
    each = np.array([make_explainer(regressor, baseline)(X[:3]).values for baseline in X[10:22]])
    result = make_explainer(regressor, X[10:22], standard_error=True)(X[:3])
    # Opaque steps refine a row's paths together, so they match single baselines only within their estimated error.
    estimated_error = (result.integration_error * np.abs(result.values).sum(axis=1)).max()
    atol = estimated_error if regressor is REGRESSORS["opaque step"] else 1e-6
    assert_allclose(result.values, each.mean(axis=0), atol=atol)
    assert_allclose(result.standard_error, each.std(axis=0, ddof=1) / np.sqrt(12), atol=atol)
    assert make_explainer(regressor, X[10:22])(X[:3]).standard_error is None


@pytest.mark.parametrize("target", [None, "predicted"])
@pytest.mark.parametrize("scale", ["auto", "probability"])
def test_standard_error_matches_the_spread_over_drawn_backgrounds(scale, target):
    model = LogisticRegression().fit(X, make_classes(3))
    draws = np.random.default_rng(0).integers(len(X), size=(300, 25))
    options = {"standard_error": True, "output_scale": scale, "baseline_weights": np.linspace(1, 3, 25)}
    results = [uig.Explainer(model, X[draw], **options)(X[:4], target) for draw in draws]
    claimed = np.sqrt(np.mean([result.standard_error**2 for result in results], axis=0))
    assert_allclose(claimed, np.std([result.values for result in results], axis=0), rtol=0.15)


def test_integration_error_is_of_the_size_of_the_true_one():
    model = make_pipeline(SplineTransformer(degree=1), make_mlp(MLPRegressor, 8, 8)).fit(X, Y)
    result = uig.Explainer(model, X[20])(X[:20])
    truth = uig.Explainer(model, X[20], n_steps=3000, check_completeness=False)(X[:20]).values
    actual = np.abs(result.values - truth).sum(axis=1) / np.abs(truth).sum(axis=1)
    assert 1 / 3 < result.integration_error.mean() / actual.mean() < 3
