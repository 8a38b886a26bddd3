"""The `Interactions` result, the `features` argument and error reporting."""

import re
from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import shap
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import unifiedig as uig

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 4)), columns=list("abcd"), index=np.arange(400) * 2)
TARGET = 3 * X["b"] * X["d"] + X["a"]


@pytest.fixture(scope="module")
def explainer():
    return uig.Explainer(RandomForestRegressor(5, random_state=0).fit(X, TARGET), X[:8])


@pytest.fixture(scope="module")
def result(explainer):
    return explainer.compute_interactions(X[:30])


@pytest.fixture(scope="module")
def multi_output_result():
    model = make_pipeline(PolynomialFeatures(), LinearRegression()).fit(X, np.column_stack([TARGET, X["a"] * X["c"]]))
    return uig.Explainer(model, X[:4]).compute_interactions(X[:10], features=["d", "a"])


def test_values_sum_to_the_attributions(explainer, result):
    assert_allclose(result.values.sum(axis=2), explainer(X[:30]).values, atol=1e-12)


def test_features_limit_the_off_diagonal_columns(explainer, result):
    selected = explainer.compute_interactions(X[:30], features=["d", 1])
    off_diagonal = 1 - np.eye(4)
    assert_allclose(selected.values * off_diagonal, result.values * off_diagonal * [0, 1, 0, 1], atol=1e-12)
    assert_allclose(selected.values.sum(axis=2), result.explanation.values, atol=1e-12)
    assert_array_equal(selected.selected_values, selected.values[:, :, [3, 1]])
    assert ("a", "c") not in selected.importance().index


@pytest.mark.parametrize("features", [None, ["d", "b"], "c"])
def test_importance_ranks_the_sum_of_both_entries(explainer, features):
    result = explainer.compute_interactions(X[:30], features)
    sizes = pd.DataFrame(np.abs(result.values + result.values.swapaxes(1, 2)).mean(axis=0), X.columns, X.columns)
    importance = result.importance()
    assert importance.is_monotonic_decreasing
    assert_allclose(importance, [sizes.loc[pair] for pair in importance.index])
    assert_allclose(importance.sum(), np.triu(sizes, 1).sum())
    assert features == "c" or importance.index[0] == ("b", "d")


def test_importance_has_a_column_for_each_output(multi_output_result):
    importance = multi_output_result.importance()
    assert importance.idxmax().tolist() == [("b", "d"), ("a", "c")]
    with pytest.raises(ValueError, match="Pass target"):
        multi_output_result.to_shap()


@pytest.mark.parametrize(
    ("features", "message"),
    [([], "is empty"), (["e"], "lists 'e'"), ([4], "lists 4"), ([True], "lists True"), (["a", 0], "more than once")],
)
def test_invalid_features_are_rejected(explainer, features, message):
    with pytest.raises(ValueError, match=message):
        explainer.compute_interactions(X[:2], features)


def test_oversized_result_is_rejected_and_features_make_it_fit():
    rows = RNG.normal(size=(20, 100_000))
    model = LinearRegression().fit(rows[:2], [0, 1])
    explainer = uig.Explainer(model, 0)
    with pytest.raises(MemoryError, match=r"1600\.0 GB.*features="):
        explainer.compute_interactions(rows)
    result = explainer.compute_interactions(rows, features=[7])
    with pytest.raises(MemoryError, match="selected_values"):
        _ = result.values
    assert_allclose(result.selected_values[:, 7, 0], rows[:, 7] * model.coef_[7])
    assert len(result.importance()) == 99_999


def test_rows_are_selected_by_label(result):
    mask = X["a"] > 0
    assert_array_equal(result[mask].values, result.values[mask[:30]])
    assert len(result[3]) == 1


def test_shap_plots_draw_the_symmetric_part(result):
    mpl.use("Agg")
    converted = result.to_shap()
    assert_allclose(converted.values, (result.values + result.values.swapaxes(1, 2)) / 2)
    shap.summary_plot(converted, show=False, rng=RNG)
    assert len([axes for axes in plt.gcf().axes if axes.get_title()]) == 4
    plt.close("all")
    shap.dependence_plot(("b", "d"), converted.values, X[:30], show=False)
    points = np.asarray(plt.gcf().axes[0].collections[0].get_offsets())
    plt.close("all")
    assert_allclose(np.sort(points[:, 1]), np.sort(result.values[:, 1, 3] + result.values[:, 3, 1]))


@pytest.mark.parametrize("name", ["result", "multi_output_result"])
def test_saved_result_loads_unchanged(name, request, tmp_path):
    result = request.getfixturevalue(name)
    result.save(tmp_path / "result.uig")
    loaded = uig.load_interactions(tmp_path / "result.uig")
    assert_array_equal(loaded.values, result.values)
    assert_array_equal(loaded.integration_error, result.integration_error)
    assert loaded.importance().equals(result.importance())
    assert loaded.explanation.to_frame().equals(result.explanation.to_frame())
    assert repr(loaded) == repr(result)


def test_file_of_another_kind_is_rejected(result, tmp_path):
    result.explanation.save(tmp_path / "explanation.uig")
    with pytest.raises(ValueError, match="its kind is 'explanation'"):
        uig.load_interactions(tmp_path / "explanation.uig")


def test_inaccurate_interactions_are_reported():
    def predict(points):
        return np.sin(3 * points.prod(axis=1)) + 20 * points[:, 0]

    rows = RNG.normal(size=(20, 3))
    create_explainer = partial(uig.Explainer, predict, np.ones((1, 3)), fallback="black_box")
    with pytest.warns(RuntimeWarning) as caught:
        coarse = create_explainer(n_steps=2).compute_interactions(rows)
    assert any(re.search("Interactions missed.*larger n_steps", str(warning.message)) for warning in caught)
    assert "exact" not in coarse.method
    fine = create_explainer(n_steps=512).compute_interactions(rows)
    assert fine.integration_error.mean() < coarse.integration_error.mean() / 10
