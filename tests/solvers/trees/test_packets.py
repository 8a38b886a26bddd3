"""The packet solver for boosters under a link, against the oracle and the general solver."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

import unifiedig as uig
from tests.cases.trees import build_catboost, build_lightgbm, build_log_odds_link, build_xgboost, make_classes
from tests.oracle import compute_step_oracle
from unifiedig._solvers.trees.linked import solver
from unifiedig._solvers.trees.linked.packets import large_ties, models

CATEGORICAL = ["town", "kind", "agent"]
BOOSTERS = {
    "lightgbm": lambda: build_lightgbm(LGBMClassifier, n_estimators=12, num_leaves=24),
    "xgboost": lambda: build_xgboost(XGBClassifier, n_estimators=12, max_depth=6, enable_categorical=True),
    "catboost": lambda: build_catboost(
        CatBoostClassifier, iterations=30, depth=6, cat_features=CATEGORICAL, max_ctr_complexity=4
    ),
}


def make_tied_frame(row_count=500):
    """Return a frame and a target. Categories, missing values and small integers tie at many times."""
    rng = np.random.default_rng(0)
    counts = rng.integers(5, size=(row_count, 3))
    codes = rng.integers([6, 2, 40], size=(row_count, 3))
    size = rng.normal(size=row_count)
    y = np.sin(counts.prod(axis=1)) + np.cos(codes[:, 0] * (1 + codes[:, 1]) + counts[:, 0]) + size * (codes[:, 2] % 2)
    frame = pd.DataFrame(counts.astype(float), columns=["rooms", "floors", "owners"]).assign(size=size)
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    return frame.join(pd.DataFrame(codes, columns=CATEGORICAL).astype("category")), y


def make_binary_case(build_model, feature_count):
    """Return a model that uses all its binary features, and rows and baselines that differ in most of them."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(800, feature_count)).astype(float)
    model = build_model().fit(X, (X - 0.5) @ rng.choice([-1, 1], feature_count) > 0)
    return model, (rng.random((5, feature_count)) < 0.95) * 1.0, (rng.random((15, feature_count)) < 0.05) * 1.0


def explain_probability(model, X, background):
    weights = np.arange(1, len(background) + 1)
    return uig.Explainer(model, background, baseline_weights=weights, output_scale="probability", n_jobs=1)(X)


def compare_with_general_solver(monkeypatch, model, X, background):
    """Assert that both solvers agree, and return the number of paths that packets left to the general one."""
    remaining_counts = []
    accumulate_packets = solver.accumulate_packets

    def count_remaining_paths(*arguments):
        remaining = accumulate_packets(*arguments)
        remaining_counts.append(len(remaining))
        return remaining

    monkeypatch.setattr(solver, "accumulate_packets", count_remaining_paths)
    actual = explain_probability(model, X, background)
    monkeypatch.setattr(solver, "get_packet_model", lambda step: None)
    expected = explain_probability(model, X, background)
    assert remaining_counts
    assert_allclose(actual.values, expected.values, atol=1e-12)
    assert_allclose(actual.integration_error, expected.integration_error, atol=1e-9)
    return sum(remaining_counts)


@pytest.mark.parametrize("build_model", BOOSTERS.values(), ids=BOOSTERS)
def test_probability_matches_oracle(build_model):
    X, y = make_tied_frame()
    model = build_model().fit(X, y > 0)
    expected = compute_step_oracle(lambda x: model.predict_proba(x)[:, 1], X[:2], X[2:4], [1, 2])
    assert_allclose(explain_probability(model, X[:2], X[2:4]).values, expected, atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("build_model", BOOSTERS.values(), ids=BOOSTERS)
def test_many_packets_match_general_solver(monkeypatch, build_model, class_count):
    X, y = make_tied_frame()
    model = build_model().fit(X, make_classes(y, class_count))
    assert compare_with_general_solver(monkeypatch, model, X[:45], X[40:77]) == 0


@pytest.mark.parametrize("build_model", BOOSTERS.values(), ids=BOOSTERS)
def test_unseen_and_missing_categories_match_general_solver(monkeypatch, build_model):
    X, y = make_tied_frame()
    is_seen = X["agent"].astype(int) < 35
    model = build_model().fit(X[is_seen], y[is_seen] > 0)
    if not isinstance(model, CatBoostClassifier):  # CatBoost rejects a missing category.
        X["town"] = X["town"].mask(X.index % 4 == 0)
    assert compare_with_general_solver(monkeypatch, model, X[~is_seen][:10], X[:20]) == 0


def test_general_solver_is_selected_for_deep_forest(monkeypatch):
    X = np.random.default_rng(0).normal(size=(2000, 4))
    model = RandomForestClassifier(3, random_state=0).fit(X, np.arange(len(X)) % 2)
    monkeypatch.delattr(solver, "accumulate_packets")
    result = uig.Explainer(model, X[:2], probability_floor=0.1)(X[2:4])
    expected = compute_step_oracle(model.predict_proba, X[2:4], X[:2], link=build_log_odds_link(0.1), grid=50_001)
    assert_allclose(result.values, expected, atol=1e-9)


def test_leaves_with_several_outputs_match_general_solver(monkeypatch):
    X, y = make_tied_frame()
    X = X.astype(float).to_numpy()
    model = RandomForestClassifier(6, max_depth=5, random_state=0).fit(X, make_classes(y, 3))
    results = [uig.Explainer(model, X[20:47], probability_floor=0.01)(X[:9])]
    monkeypatch.setattr(solver, "get_packet_model", lambda step: None)
    results.append(uig.Explainer(model, X[20:47], probability_floor=0.01)(X[:9]))
    assert_allclose(*(result.values for result in results), atol=1e-10)


@pytest.mark.parametrize("library", ["lightgbm", "catboost"])
def test_paths_with_too_many_terms_use_general_solver(monkeypatch, library):
    X, y = make_tied_frame()
    monkeypatch.setattr(models, "_TERMS_PER_TREE", 1)
    remaining_count = compare_with_general_solver(monkeypatch, BOOSTERS[library]().fit(X, y > 0), X[:10], X[10:40])
    assert 0 < remaining_count < 10 * 30


@pytest.mark.parametrize(("library", "feature_count"), [("lightgbm", 15), ("lightgbm", 18), ("catboost", 20)])
def test_sampled_ties_match_general_solver(monkeypatch, library, feature_count):
    build_model = {
        "lightgbm": lambda: build_lightgbm(LGBMClassifier, n_estimators=60, num_leaves=4),
        "catboost": lambda: build_catboost(CatBoostClassifier, iterations=60, depth=3, learning_rate=0.5),
    }[library]
    monkeypatch.setattr(large_ties, "_MAX_COLLECTED_TERMS", 1000)
    model, X, background = make_binary_case(build_model, feature_count)
    assert explain_probability(model, X, background).integration_error.any()
    remaining_count = compare_with_general_solver(monkeypatch, model, X, background)
    assert (remaining_count > 0) == (feature_count == 18)
