"""Explainable boosting machines."""

import numpy as np
import pandas as pd
import pytest
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unifiedig as uig
from tests.oracle import center_scores, compute_step_oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
X = pd.DataFrame({
    "a": RNG.normal(size=400),
    "town": RNG.choice(["Ely", "Rye", "Hay"], 400),
    "n": RNG.integers(6, size=400),
    "vip": RNG.random(400) < 0.5,
})  # fmt: skip
Y = (X.a * X.n / 3 + (X.town == "Ely") * X.a + X.vip).to_numpy()
X.loc[::7, "a"] = np.nan
X.loc[::5, "town"] = None
ROWS = X[10:15].replace({"town": {"Hay": "unseen"}})
BACKGROUND = X[:3]
FAST_SETTINGS = {
    "outer_bags": 1,
    "n_jobs": 1,
    "max_rounds": 30,
    "smoothing_rounds": 5,
    "interaction_smoothing_rounds": 5,
    "max_bins": 24,
    "max_interaction_bins": 8,
    "learning_rate": 0.2,
    "interactions": [(0, 1), (0, 2), (1, 3)],
}


def compute_expected_values(predict, rows=ROWS, background=BACKGROUND, **options):
    return compute_step_oracle(predict, rows, background, categorical=["vip"], grid=201, **options)


def test_regressor_with_interactions_categories_and_missing_values():
    model = ExplainableBoostingRegressor(**FAST_SETTINGS | {"interactions": [(0, 1), (0, 2), (0, 2, 3)]}).fit(X, Y)
    explainer = uig.Explainer(model, BACKGROUND)
    result = explainer(ROWS)
    assert result.method.startswith("exact")
    assert_allclose(result.values, compute_expected_values(model.predict), atol=1e-10)
    mixed_frame = ROWS.astype({"town": "category", "vip": float, "n": "Int64"}).iloc[:, ::-1]
    assert_allclose(explainer(mixed_frame).values[:, ::-1], result.values)


def test_paired_rows_and_standard_errors():
    model = ExplainableBoostingRegressor(**FAST_SETTINGS).fit(X, Y)
    per_baseline = np.stack([compute_expected_values(model.predict, ROWS[:3], BACKGROUND[k : k + 1]) for k in range(3)])
    paired = uig.Explainer(model, BACKGROUND.set_axis(ROWS.index[:3]), paired=True)(ROWS[:3])
    assert_allclose(paired.values, per_baseline[[0, 1, 2], [0, 1, 2]], atol=1e-10)
    errors = uig.Explainer(model, BACKGROUND, standard_error=True)(ROWS[:3]).standard_error
    assert_allclose(errors, per_baseline.std(axis=0, ddof=1) / 3**0.5, atol=1e-7)


def test_value_on_bin_edge_uses_upper_bin():
    model = ExplainableBoostingRegressor(**FAST_SETTINGS | {"interactions": 0}).fit(X, Y)
    rows = X.iloc[[1] * 4].assign(a=model.bins_[0][0][3:7])
    expected = model.eval_terms(rows) - model.eval_terms(BACKGROUND).mean(axis=0)
    assert_allclose(uig.Explainer(model, BACKGROUND)(rows).values, expected, atol=1e-12)


def test_log_link_margin_and_offset():
    model = ExplainableBoostingRegressor(objective="poisson_deviance", **FAST_SETTINGS).fit(X, np.exp(Y / 3))
    values = uig.Explainer(model, BACKGROUND)(ROWS).values
    assert_allclose(values, compute_expected_values(model.predict), atol=1e-10)
    margins = uig.Explainer(model, BACKGROUND, output_scale="margin")(ROWS).values
    assert_allclose(margins, compute_expected_values(model.predict, link=np.log), atol=1e-10)
    exposure = np.arange(1.0, 6)
    assert_allclose(uig.Explainer(model, BACKGROUND)(ROWS, offset=np.log(exposure)).values, values * exposure[:, None])


@pytest.mark.parametrize("edges", [[0.5], [0, 1]], ids=["binary", "multiclass"])
def test_classifiers_on_scores_and_probabilities(edges):
    model = ExplainableBoostingClassifier(**FAST_SETTINGS).fit(X, np.digitize(Y, edges))
    is_binary = len(edges) == 1
    scores = compute_expected_values(model.decision_function, link=None if is_binary else center_scores)
    assert_allclose(uig.Explainer(model, BACKGROUND)(ROWS).values, scores, atol=1e-10)
    probabilities = compute_expected_values(model.predict_proba)
    result = uig.Explainer(model, BACKGROUND, output_scale="probability")(ROWS)
    assert_allclose(result.values, probabilities[..., 1] if is_binary else probabilities, atol=1e-10)


def test_final_pipeline_step_on_arrays():
    numbers = RNG.normal(size=(400, 4))
    model = make_pipeline(StandardScaler(), ExplainableBoostingRegressor(**FAST_SETTINGS))
    model.fit(numbers, numbers.prod(axis=1))
    values = uig.Explainer(model, numbers[:2])(numbers[2:5]).values
    assert_allclose(values, compute_step_oracle(model.predict, numbers[2:5], numbers[:2], grid=201), atol=1e-10)


def test_numbers_stored_as_text_are_parsed():
    numeric = X[["a", "n"]].fillna(0).round(2)
    text = numeric.astype({"a": str})
    model = ExplainableBoostingRegressor(**FAST_SETTINGS | {"interactions": [(0, 1)]}).fit(text, Y)
    explainer = uig.Explainer(model, text[:3])
    expected = compute_step_oracle(model.predict, numeric[3:6], numeric[:3])
    assert_allclose(explainer(text[3:6]).values, expected, atol=1e-10)
    with pytest.raises(ValueError, match="Column 'a' of X contains 'many'; expected a number"):
        explainer(text[3:6].assign(a="many"))
