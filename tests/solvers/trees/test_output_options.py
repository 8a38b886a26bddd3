"""Output scales, `versus`, losses, paired baselines and standard errors, for every tree library."""

from functools import cache

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import unifiedig as uig
from tests.cases.trees import (
    build_catboost,
    build_lightgbm,
    build_log_odds_link,
    build_xgboost,
    make_categorical_frame,
    make_classes,
    make_table,
)
from tests.oracle import compute_step_oracle

FLOOR = 1e-3
FRAME, Y = make_categorical_frame()
FRAME.loc[1::5, "size"] = np.nan
CODES = FRAME.assign(town=FRAME.town.cat.codes, kind=FRAME.kind.cat.codes).astype(float)
BINARY_COLUMNS = ["garden", "kind"]
MODELS = {
    "tree": (lambda: DecisionTreeClassifier(min_samples_leaf=20, random_state=0), CODES),
    "forest": (lambda: RandomForestClassifier(4, min_samples_leaf=10, random_state=0), CODES),
    "histogram": (lambda: HistGradientBoostingClassifier(max_iter=4, learning_rate=0.4), FRAME),
    "xgboost": (lambda: build_xgboost(XGBClassifier, enable_categorical=True), FRAME),
    "lightgbm": (lambda: build_lightgbm(LGBMClassifier), FRAME),
    "catboost": (lambda: build_catboost(CatBoostClassifier, cat_features=["town", "kind"], learning_rate=0.4), FRAME),
}
#: Three rows, and two baselines for each of them.
ROWS = [0, 1, 2]
PAIRED_BASELINES = [[3, 4], [6, 7], [8, 11]]


@cache
def fit_model(name, n_classes):
    build_model, X = MODELS[name]
    return build_model().fit(X, make_classes(Y, n_classes)), X


def compute_floored_log(p):
    return np.log(np.maximum(p, FLOOR))


@cache
def compute_expected_per_path(name, n_classes):
    """Return the oracle's values (rows, paired baselines, features, ...) for probabilities, their logs and scores."""
    model, X = fit_model(name, n_classes)

    def compute_scales(p):
        return np.column_stack([p, compute_floored_log(p), build_log_odds_link(FLOOR)(p)])

    def compute_path_values(row, baseline):
        return compute_step_oracle(
            model.predict_proba, X.iloc[[row]], X.iloc[[baseline]], link=compute_scales, binary_features=BINARY_COLUMNS
        )[0]

    values = np.array(
        [
            [compute_path_values(row, baseline) for baseline in baselines]
            for row, baselines in zip(ROWS, PAIRED_BASELINES, strict=True)
        ]
    )
    return np.split(values, [n_classes, 2 * n_classes], axis=-1)


def select_paired_baselines(X):
    return X.iloc[np.ravel(PAIRED_BASELINES)].set_axis(np.repeat(ROWS, 2))


@pytest.mark.parametrize("scale", ["auto", "margin", "probability", "log_probability"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_output_scales_match_oracle_with_paired_and_shared_baselines(name, n_classes, scale):
    model, X = fit_model(name, n_classes)
    probability, log_probability, score = compute_expected_per_path(name, n_classes)
    per_path = {"probability": probability, "log_probability": log_probability}.get(scale, score)
    per_path = per_path[..., -1] if n_classes == 2 else per_path
    options = {"output_scale": scale, "probability_floor": FLOOR}
    assert np.abs(per_path).max() > 0.05

    paired = uig.Explainer(model, select_paired_baselines(X), paired=True, **options)(X.iloc[ROWS])
    assert_allclose(paired.values, per_path.mean(axis=1), atol=2e-5)
    single = uig.Explainer(model, select_paired_baselines(X)[::2], paired=True, **options)(X.iloc[ROWS])
    assert_allclose(single.values, per_path[:, 0], atol=2e-5)
    shared = uig.Explainer(model, X.iloc[PAIRED_BASELINES[0]], standard_error=True, **options)(X.iloc[ROWS])
    assert_allclose(shared.values[0], per_path[0].mean(axis=0), atol=2e-5)
    assert_allclose(shared.standard_error[0], np.abs(per_path[0, 0] - per_path[0, 1]) / 2, atol=2e-5)
    assert not shared.integration_error.any()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_differences_and_losses_of_paired_rows_match_the_oracle(name, n_classes):
    model, X = fit_model(name, n_classes)
    probability, log_probability, _ = (per_path.mean(axis=1) for per_path in compute_expected_per_path(name, n_classes))
    options = {"paired": True, "probability_floor": FLOOR}
    target = np.array([1, 0, 1])
    for scale, expected in [("auto", log_probability), ("probability", probability)]:
        result = uig.Explainer(model, select_paired_baselines(X), output_scale=scale, **options)(
            X.iloc[ROWS], target=target, versus=1 - target
        )
        assert_allclose(result.values, expected[ROWS, :, target] - expected[ROWS, :, 1 - target], atol=4e-5)
    loss = uig.LossExplainer(model, select_paired_baselines(X), loss="log_loss", **options)(X.iloc[ROWS], target)
    # A forest's floored probabilities are renormalized.
    assert_allclose(loss.values, -log_probability[ROWS, :, target], atol=3 * FLOOR if X is CODES else 2e-5)


def build_voting_classifier():
    return VotingClassifier([("trees", build_xgboost(XGBClassifier)), ("line", LogisticRegression())], voting="soft")


@pytest.mark.parametrize(("n_rows", "per_row"), [(70, 1), (5, 37), (40, 3), (2, 300)])
@pytest.mark.parametrize("scale", ["auto", "probability"])
@pytest.mark.parametrize(
    "build_model",
    [lambda: build_xgboost(XGBClassifier), lambda: build_catboost(CatBoostClassifier), build_voting_classifier],
)
def test_paired_values_and_standard_errors_match_separate_explainers(build_model, scale, n_rows, per_row):
    X, y = make_table("integer", 700)
    model = build_model().fit(X, make_classes(y, 2))
    rows = X[-n_rows:]
    baselines = X[: n_rows * per_row].reshape(n_rows, per_row, -1)
    expected = [
        uig.Explainer(model, b, output_scale=scale)(row).values[0] for row, b in zip(rows, baselines, strict=True)
    ]
    assert_allclose(uig.Explainer(model, baselines, paired=True, output_scale=scale)(rows).values, expected, atol=1e-6)

    background = X[: per_row + 1]
    per_path = -np.array([uig.Explainer(model, row, output_scale=scale)(background).values for row in rows])
    result = uig.Explainer(model, background, standard_error=True, output_scale=scale)(rows)
    assert_allclose(result.values, per_path.mean(axis=1), atol=1e-5)
    assert_allclose(result.standard_error, per_path.std(axis=1, ddof=1) / np.sqrt(per_row + 1), atol=1e-5)


@pytest.mark.parametrize("scale", ["auto", "probability"])
@pytest.mark.parametrize("name", ["forest", "lightgbm", "catboost"])
def test_standard_errors_match_resampled_backgrounds(name, scale):
    model, X = fit_model(name, 2)
    options = {"standard_error": True, "output_scale": scale, "probability_floor": FLOOR}
    draws = [
        uig.Explainer(model, X.sample(40, replace=True, random_state=seed), **options)(X[:4]) for seed in range(100)
    ]
    empirical = np.std([draw.values for draw in draws], axis=0, ddof=1)
    reported = np.sqrt(np.mean([draw.standard_error**2 for draw in draws], axis=0))
    assert_allclose(reported, empirical, rtol=0.25)


def test_oblivious_jump_buffer_grows_after_call_without_jumps():
    X = np.random.default_rng(0).normal(size=(900, 3))
    model = build_catboost(CatBoostClassifier, iterations=100).fit(X, X.prod(axis=1) > 0)
    explainer, fresh = (uig.Explainer(model, X[:1], output_scale="probability", n_jobs=1) for _ in range(2))
    assert not explainer(X[:1]).values.any()
    assert_allclose(explainer(3 * X).values, fresh(3 * X).values, atol=1e-12)
