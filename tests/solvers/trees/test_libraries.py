"""Contract tests for every tree library, checked per feature."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import (
    BaggingRegressor,
    ExtraTreesRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases.trees import (
    BASELINES,
    ROWS,
    TOWNS,
    build_catboost,
    build_lightgbm,
    build_xgboost,
    check_values,
    make_categorical_frame,
    make_table,
)
from unifiedig._ir import Options
from unifiedig._registry import Translation

MODELS = {
    "tree": lambda: DecisionTreeRegressor(max_depth=7, random_state=0),
    "forest": lambda: RandomForestRegressor(4, random_state=0),
    "extra": lambda: ExtraTreesRegressor(4, max_depth=6, random_state=0),
    "bagging": lambda: BaggingRegressor(n_estimators=4, max_features=3, bootstrap_features=True, random_state=0),
    "boosting": lambda: GradientBoostingRegressor(n_estimators=10, random_state=0),
    "histogram": lambda: HistGradientBoostingRegressor(max_iter=6, min_samples_leaf=5),
    "xgboost": build_xgboost,
    "lightgbm": build_lightgbm,
    "catboost": build_catboost,
    "depthwise": lambda: build_catboost(grow_policy="Depthwise"),
    "lossguide": lambda: build_catboost(grow_policy="Lossguide"),
}
LIBRARIES = ["forest", "histogram", "xgboost", "lightgbm", "catboost"]
WITH_CATEGORIES = {
    "histogram": MODELS["histogram"],
    "xgboost": lambda: build_xgboost(enable_categorical=True),
    "lightgbm": build_lightgbm,
    "catboost": lambda: build_catboost(cat_features=["town", "kind"]),
    "depthwise": lambda: build_catboost(cat_features=["town", "kind"], grow_policy="Depthwise"),
}
if "categorical_features" in DecisionTreeRegressor().get_params():  # Since scikit-learn 1.10.
    WITH_CATEGORIES |= {
        name: lambda name=name: MODELS[name]().set_params(categorical_features=["town", "kind"])
        for name in ("tree", "forest", "extra")
    }
FRAME, PRICE = make_categorical_frame()


def compute_values(model, background, X, **options):
    return uig.Explainer(model, background, **options)(X).values


@pytest.mark.parametrize("kind", ["continuous", "mixed", "integer"])
@pytest.mark.parametrize("name", MODELS)
def test_values_match_the_oracle_with_and_without_ties(name, kind):
    X, y = make_table(kind)
    assert check_values(MODELS[name]().fit(X, y), X).method == "exact tree crossings"


@pytest.mark.parametrize("trained_on", ["missing", "mixed"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "boosting"])
def test_missing_values_switch_at_the_midpoint(name, trained_on):
    check_values(MODELS[name]().fit(*make_table(trained_on)), make_table("missing")[0])


def make_rows_near_thresholds(model, X):
    """Return rows whose values equal a threshold, or differ by one float64 ULP, or by a half or one float32 ULP."""
    translated = Translation(model, Options()).result
    trees, rng = translated.function, np.random.default_rng(0)
    splits = getattr(trees, "left", np.zeros(len(trees.column))) >= 0
    column, threshold = translated.encoding.source[trees.column[splits]], trees.threshold[splits]
    at_threshold = np.column_stack([rng.choice(threshold[column == j], 30) for j in range(X.shape[1])])
    float32_values = at_threshold.astype(np.float32)
    neighbors = [
        np.nextafter(x, x.dtype.type(direction))
        for x in (at_threshold, float32_values)
        for direction in (-np.inf, np.inf)
    ]
    halfway = [(float32_values.astype(float) + x) / 2 for x in neighbors[2:]]
    return np.stack([at_threshold, float32_values, *neighbors, *halfway], axis=1).reshape(-1, X.shape[1])


@pytest.mark.parametrize("name", MODELS)
def test_rows_at_and_near_thresholds_match_predict(name):
    X, y = make_table("continuous")
    model = MODELS[name]().fit(X.round(1), y)
    rows = make_rows_near_thresholds(model, X)
    explanation = uig.Explainer(model, rows[::7])(rows)
    assert_allclose(explanation.values.sum(axis=1), model.predict(rows) - model.predict(rows[::7]).mean(), atol=1e-5)
    check_values(model, rows[:8], background=X[:2] + 3)


@pytest.mark.parametrize("name", LIBRARIES)
def test_declared_categories_switch_at_the_midpoint(name):
    X, y = make_table("integer")
    check_values(MODELS[name]().fit(X, y), X, categorical=[2, 3], categorical_features=[2, 3])


@pytest.mark.parametrize("name", LIBRARIES)
def test_frames_are_matched_by_name(name):
    X, y = make_table("missing")
    frame = pd.DataFrame(X, columns=["has lift", "b", "größe", "d"])
    model, order = MODELS[name]().fit(frame, y), [2, 0, 3, 1]
    expected = check_values(model, frame).values
    background = frame.iloc[BASELINES, ::-1].astype("Float64")
    for rows in frame.iloc[ROWS, order], pl.from_pandas(frame.iloc[ROWS, order]):
        assert_allclose(
            compute_values(model, background, rows, baseline_weights=[1, 3]), expected[:, order], atol=1e-12
        )
    assert_allclose(compute_values(model, X[BASELINES], X[ROWS], baseline_weights=[1, 3]), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, object])
@pytest.mark.parametrize("name", LIBRARIES)
def test_integer_values_are_independent_of_dtype(name, dtype):
    X, y = make_table("integer")
    model = MODELS[name]().fit(X, y)
    assert_allclose(
        compute_values(model, X[9:20].astype(dtype), X[:9].astype(dtype)), compute_values(model, X[9:20], X[:9])
    )


@pytest.mark.parametrize(("shift", "scale", "target_offset"), [(1.7e9, 1e7, 1e5), (0, 1e-5, 0)])
@pytest.mark.parametrize("name", LIBRARIES)
def test_completeness_at_extreme_scales(name, shift, scale, target_offset):
    X, y = make_table("continuous")
    X = shift + scale * X
    model = MODELS[name]().fit(X, y + target_offset)
    error = uig.Explainer(model, X[50:80], check_completeness=name != "xgboost")(X[:50]).max_abs_completeness_error
    assert error < ((0.05 if target_offset else 1e-5) if name == "xgboost" else 1e-8)
    if not shift and not target_offset:  # Otherwise, rounding would merge the oracle's grid points.
        check_values(model, X)


@pytest.mark.parametrize("name", LIBRARIES)
def test_constant_model_gives_zeros(name):
    X, y = make_table()
    constant_params = {
        "forest": {"min_samples_split": 999},
        "histogram": {"min_samples_leaf": 999},
        "xgboost": {"gamma": 1e9},
    }
    constant_params |= {"lightgbm": {"min_child_samples": 999}, "catboost": {"depth": 0}}
    assert not compute_values(MODELS[name]().set_params(**constant_params[name]).fit(X, y), X[5:9], X[:5]).any()


@pytest.mark.parametrize("name", ["tree", "forest", "bagging", "boosting", "lightgbm", "catboost"])
def test_absent_sparse_entries_are_zeros(name):
    X, y = make_table()
    check_values(
        MODELS[name]().fit(sparse.csr_matrix(X), y), sparse.csr_array(X), oracle_on=lambda rows: rows.toarray()
    )


def measure_peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["tree", "xgboost", "lightgbm", "catboost"])
def test_sparse_input_is_never_densified(name):
    X, y = make_table(n=2000)
    wide = sparse.hstack([X, sparse.random_array((2000, 20_000), density=1e-4, rng=0)], format="csr")
    explainer = uig.Explainer(MODELS[name]().fit(sparse.csr_matrix(wide), y), wide[:5], n_jobs=1)
    assert sparse.issparse(explainer(wide[:2]).values)
    assert measure_peak_megabytes(lambda: explainer(wide)) < 50  # A dense copy takes 320 MB.


@pytest.mark.parametrize("name", WITH_CATEGORIES)
def test_native_categories_match_the_oracle(name):
    frame = FRAME.copy()
    frame.loc[1::4, "size"] = np.nan
    if name not in ("catboost", "depthwise"):
        frame.loc[2::9, "town"] = np.nan
    check_values(WITH_CATEGORIES[name]().fit(frame, PRICE), frame)


@pytest.mark.parametrize("name", WITH_CATEGORIES)
def test_categories_are_matched_by_value_in_any_container(name):
    model = WITH_CATEGORIES[name]().fit(FRAME, PRICE)
    X, background = FRAME[:3], FRAME[3:20]
    expected = compute_values(model, background, X)
    reordered = background.assign(town=background.town.cat.reorder_categories(TOWNS[::-1]))
    text = X.astype({"town": str, "kind": object})
    for rows in (
        X.assign(town=X.town.cat.remove_unused_categories()),
        text,
        text.to_numpy(),
        pl.from_pandas(X),
        pl.from_pandas(text).cast({"town": pl.Enum(TOWNS[::-1])}),
    ):
        assert_array_equal(compute_values(model, reordered, rows), expected)
    assert_allclose(compute_values(model, reordered, X.iloc[0]), expected[:1], atol=1e-12)


@pytest.mark.parametrize("name", WITH_CATEGORIES)
def test_integer_categories_are_not_treated_as_codes(name):
    frame = FRAME.assign(town=FRAME.town.cat.rename_categories([5, 40, 2, 0, 17, 3]))
    check_values(WITH_CATEGORIES[name]().fit(frame, PRICE), frame)


@pytest.mark.parametrize("name", [name for name in WITH_CATEGORIES if name != "xgboost"])
def test_unseen_category_matches_predict(name):
    model = WITH_CATEGORIES[name]().fit(FRAME, PRICE)
    check_values(model, FRAME.assign(town=FRAME.town.cat.rename_categories({"Ash": "Avon", "Elm": "Zell"})))


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
def test_high_cardinality_column_has_bounded_memory(name):
    rng = np.random.default_rng(0)
    codes = rng.integers(10_000, size=30_000)
    frame = FRAME.sample(len(codes), replace=True, random_state=0, ignore_index=True)
    frame["town"] = pd.Categorical.from_codes(codes, [f"town {k}" for k in range(10_000)])
    model = WITH_CATEGORIES[name]().set_params(**{"min_data_in_bin": 1, "cat_smooth": 1} if name == "lightgbm" else {})
    model.fit(frame, rng.normal(size=10_000)[codes] + frame["size"])
    explanation = uig.Explainer(model, frame[:20])(frame[:500])
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), model.predict(frame[:500]), atol=1e-5)
    assert explanation.values[:, 1].any()
    check_values(model, frame[20:23], background=frame[:2], atol=1e-4)
    assert measure_peak_megabytes(lambda: uig.Explainer(model, frame[:20])(frame)) < 100


@pytest.mark.parametrize("name", LIBRARIES)
def test_explainers_pickle_and_run_on_several_threads(name):
    X, y = make_table("missing")
    explainer = uig.Explainer(MODELS[name]().fit(X, y), X[:20])
    expected = explainer(X).values
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(pickle.loads(pickle.dumps(explainer)), np.split(X, 20))
    assert_allclose(np.vstack([part.values for part in parts]), expected, atol=1e-12)


@pytest.mark.parametrize("name", LIBRARIES)
def test_unfitted_and_refitted_models_are_errors(name):
    X, y = make_table()
    model = MODELS[name]()
    with pytest.raises(ValueError, match="unfitted"):
        uig.Explainer(model, X[:5])
    explainer = uig.Explainer(model.fit(X, y), X[:5])
    model.fit(X, -y)
    with pytest.raises(RuntimeError, match="refitted"):
        explainer(X[:3])


@pytest.mark.parametrize(
    ("invalid_value", "message"), [(np.inf, "infinite"), ("tall", "real number"), (1j, "real number")]
)
@pytest.mark.parametrize("name", LIBRARIES)
def test_invalid_value_error_names_column(name, invalid_value, message):
    X, y = make_table()
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match=f"'c' of X .*{message}"):
        compute_values(MODELS[name]().fit(frame, y), frame[:5], frame[:2].assign(c=[1.0, invalid_value]))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from(LIBRARIES), st.integers(0, 10_000))
def test_random_models_are_complete_antisymmetric_and_linear_in_the_background(name, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 3, size=(150, 6)) / rng.choice([1, 2, 10], 6)
    X[rng.random(X.shape) < 0.1] = np.nan
    X[:, 5] = 0
    model = MODELS[name]().fit(X, rng.normal(size=150))
    X[:, 5] = rng.normal(size=150)
    pairs = np.stack([compute_values(model, baseline, X[:5]) for baseline in X[:5]])
    predicted, weights = model.predict(X[:5]), rng.random(5)
    assert_allclose(pairs.sum(axis=2), predicted - predicted[:, None], atol=1e-5)
    assert_allclose(pairs, -pairs.transpose(1, 0, 2), atol=1e-9)
    assert_allclose(
        compute_values(model, X[:5], X[:5], baseline_weights=weights), np.average(pairs, 0, weights), atol=1e-9
    )
    assert not pairs[..., 5].any()
