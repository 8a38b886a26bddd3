"""The tree kernel of ``device="cuda"``. With ``--device cuda`` these tests run on a GPU."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import unifiedig as uig
from tests.oracle import center_scores, compute_step_oracle
from unifiedig._solvers.trees.cuda import solver

pytestmark = pytest.mark.usefixtures("cuda_runtime")

SEEDS = st.integers(0, 10**6)
WEIGHTS = [1.0, 3.0]
#: XGBoost predicts in float32.
BOOSTER_ATOL = 2e-5


def make_forest_case(seed, output_count=1):
    """Return a forest and its table. Three of the four columns are discrete, so ties are common."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(0, rng.integers(2, 6), (150, 3)), rng.normal(size=150)]
    X[:, rng.integers(4)] *= rng.choice([1, 0.25, -3])
    y = rng.normal(size=(150, output_count)).squeeze()
    return RandomForestRegressor(3, max_depth=int(rng.integers(1, 9)), random_state=seed).fit(X, y), X


def make_frame():
    """Return a frame with two categorical columns and missing values, and a target in which they interact."""
    rng = np.random.default_rng(0)
    town, kind, size = rng.integers(40, size=600), rng.integers(3, size=600), rng.normal(size=600)
    y = np.sin(town) * (1 + kind) + size * (town % 2) * 3 + rng.normal(size=600) / 5
    size[::3] = np.nan
    return pd.DataFrame({"town": pd.Categorical(town), "kind": pd.Categorical(kind), "size": size}), y


def explain_on_both_devices(model, background, X, **options):
    return [uig.Explainer(model, background, device=device, **options)(X) for device in ("cuda", "cpu")]


@given(SEEDS, st.integers(1, 2))
def test_ties_weights_and_vector_leaves_match_the_oracle(seed, output_count):
    model, X = make_forest_case(seed, output_count)
    explanation = uig.Explainer(model, X[-2:], baseline_weights=WEIGHTS, device="cuda")(X[:2])
    assert_allclose(explanation.values, compute_step_oracle(model.predict, X[:2], X[-2:], WEIGHTS), atol=1e-12)
    assert explanation.method == "exact tree crossings on a GPU"


def test_categories_and_missing_values_match_the_oracle():
    X, y = make_frame()
    model = XGBRegressor(n_estimators=6, max_depth=5, enable_categorical=True).fit(X, y)
    values = uig.Explainer(model, X[6:8], device="cuda")(X[:5]).values
    assert_allclose(values, compute_step_oracle(model.predict, X[:5], X[6:8]), atol=BOOSTER_ATOL)


def test_class_scores_and_targets_match_the_oracle():
    X, y = make_frame()
    model = XGBClassifier(n_estimators=4, max_depth=4, enable_categorical=True).fit(X, pd.qcut(y, 3, labels=False))
    expected = compute_step_oracle(lambda rows: center_scores(model.predict(rows, output_margin=True)), X[:3], X[6:8])
    explainer = uig.Explainer(model, X[6:8], device="cuda")
    assert_allclose(explainer(X[:3]).values, expected, atol=BOOSTER_ATOL)
    targets = [2, 0, 1]
    assert_allclose(explainer(X[:3], target=targets).values, expected[range(3), :, targets], atol=BOOSTER_ATOL)


def test_one_hot_columns_are_one_player_in_a_tie():
    X, y = make_frame()
    X = X.assign(town=X.town.astype(int) % 5, size=X["size"].fillna(0))
    encoder = make_column_transformer((OneHotEncoder(), ["town", "kind"]), (StandardScaler(), ["size"]))
    model = make_pipeline(encoder, RandomForestRegressor(3, max_depth=6, random_state=0)).fit(X, y)
    expected = compute_step_oracle(model.predict, X[:4], X[6:8], categorical=["town"])
    assert_allclose(uig.Explainer(model, X[6:8], device="cuda")(X[:4]).values, expected, atol=1e-10)


def test_paired_rows_match_the_oracle():
    model, X = make_forest_case(3)
    background = X[-6:].reshape(3, 2, -1)
    expected = [compute_step_oracle(model.predict, X[[i]], background[i])[0] for i in range(3)]
    assert_allclose(uig.Explainer(model, background, paired=True, device="cuda")(X[:3]).values, expected, atol=1e-12)


@given(SEEDS, st.integers(1, 150), st.integers(2, 150), st.sampled_from([1e3, 1e4, 1e9]))
def test_any_split_into_launches_matches_the_cpu(monkeypatch, seed, row_count, baseline_count, launch_splits):
    monkeypatch.setattr(solver, "_LAUNCH_SPLITS", launch_splits)
    model, X = make_forest_case(seed)
    actual, expected = explain_on_both_devices(model, X[-baseline_count:], X[:row_count], standard_error=seed % 2 == 0)
    assert_allclose(actual.values, expected.values, atol=1e-12)
    if expected.standard_error is not None:
        assert_allclose(actual.standard_error, expected.standard_error, atol=1e-7)


@pytest.mark.parametrize("options", [{"categorical_features": "all"}, {"missing_values": 1}])
def test_midpoint_switches_match_the_cpu(options):
    model, X = make_forest_case(5)
    actual, expected = explain_on_both_devices(model, X[-20:], X[:20], **options)
    assert_allclose(actual.values, expected.values, atol=1e-12)


def test_forest_probabilities_and_linear_ensembles_match_the_cpu():
    forest, X = make_forest_case(5)
    y = forest.predict(X)
    classifier = RandomForestClassifier(3, max_depth=4, random_state=0).fit(X, y > np.median(y))
    vote = VotingRegressor([("forest", forest), ("ridge", Ridge())]).fit(X, y)
    for model, options in (classifier, {"output_scale": "probability"}), (vote, {}):
        actual, expected = explain_on_both_devices(model, X[-9:], X[:9], **options)
        assert_allclose(actual.values, expected.values, atol=1e-12)
        assert "on a GPU" in actual.method


def test_interactions_and_selected_baselines_match_the_cpu():
    model, X = make_forest_case(5)
    explainer = uig.Explainer(model, X, n_baselines=40, device="cuda")
    on_cpu = uig.Explainer(model, explainer.background)
    assert_allclose(explainer(X[:20]).values, on_cpu(X[:20]).values, atol=1e-12)
    assert_allclose(
        explainer.compute_interactions(X[:20]).values, on_cpu.compute_interactions(X[:20]).values, atol=1e-12
    )


def test_interrupt_between_launches_leaves_the_explainer_usable(monkeypatch):
    monkeypatch.setattr(solver, "_LAUNCH_SPLITS", 1e3)
    model, X = make_forest_case(5)
    explainer = uig.Explainer(model, X, device="cuda")
    runtime = solver.import_runtime()
    launches = []

    def interrupt_launch(*arguments):
        launches.append(arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(runtime, "launch_kernel", interrupt_launch)
        explainer(X[:5])
    assert len(launches) == 1
    assert_allclose(explainer(X[:5]).values, uig.Explainer(model, X)(X[:5]).values, atol=1e-12)
