"""Pipelines with custom functions and transformer classes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostRegressor,
    HistGradientBoostingRegressor,
    VotingRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.raw_tables import (
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    CustomTransformer,
    assert_near,
    build_booster,
    build_default_steps,
    check_smooth,
    check_steps,
    explain_sample,
    make_houses,
    make_numeric_houses,
)
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RAW, PRICE = make_houses()
NUMERIC, _ = make_numeric_houses()
FRAME = pd.DataFrame(NUMERIC, columns=NUMERIC_COLUMNS)


MONOTONE = {
    "shifted logarithm": lambda x: np.log(x + 1) / 2,
    "decreasing": lambda x: 3 - x**0.5,
    "cube": lambda x: (x - 3) ** 3,
    "exponent": lambda x: 2.0**-x,
    "constants by column": lambda x: np.log1p(x * np.array([1, 2, 3])),
    "clipped": lambda x: np.maximum(np.clip(x, 0, 6), 2),
    "selected and stacked": lambda x: np.hstack([np.sqrt(x[:, [2, 0]]), x[:, 1].reshape(-1, 1)]).astype(np.float64),
}
CURVED = {
    "periodic": lambda x: np.sin(x / 12 * 2 * np.pi),
    "products and sums": lambda x: np.column_stack([x[:, 0] * x[:, 1], x[:, 2] - x[:, 0], x[:, 1] ** 2]),
}


@pytest.mark.parametrize("function", MONOTONE.values(), ids=MONOTONE)
def test_monotone_arithmetic_is_exact_before_trees(function):
    check_steps(make_pipeline(FunctionTransformer(function), build_booster()).fit(NUMERIC, PRICE), NUMERIC)


@pytest.mark.parametrize("name", [*MONOTONE, *CURVED])
def test_arithmetic_is_differentiated_before_a_smooth_model(name):
    model = make_pipeline(FunctionTransformer((MONOTONE | CURVED)[name]), StandardScaler(), SVR()).fit(NUMERIC, PRICE)
    check_smooth(model, NUMERIC, atol=2e-2 if name == "clipped" else 1e-5)


def assert_within_stated_error(explanation, expected):
    assert_near(explanation.values, expected, np.minimum(3 * explanation.integration_error, 3e-3))


@pytest.mark.parametrize("function", [lambda x: x[:, [0]] / x[:, [1]], lambda x: 1 / (x + 1)], ids=["ratio", "1/x"])
def test_division_by_a_column_is_within_its_stated_error(function):
    model = make_pipeline(FunctionTransformer(function), StandardScaler(), SVR()).fit(NUMERIC, PRICE)
    assert_within_stated_error(
        explain_sample(model, NUMERIC), compute_smooth_oracle(model.predict, NUMERIC[:4], NUMERIC[5:8])
    )


def test_function_that_reads_one_column_twice_is_exact_before_a_linear_model():
    model = make_pipeline(FunctionTransformer(lambda x: x * np.log(x) - x), Ridge()).fit(NUMERIC, PRICE)
    explanation = explain_sample(model, NUMERIC)
    outputs = model[0].transform(NUMERIC)
    assert "chords" not in explanation.method
    assert_allclose(explanation.values, (outputs[:4] - outputs[5:8].mean(axis=0)) * model[1].coef_, atol=1e-9)


def test_float32_cast_raises_no_warning():
    model = make_pipeline(FunctionTransformer(lambda x: np.log(x).astype("float32")), Ridge()).fit(NUMERIC, PRICE)
    expected = (np.log(NUMERIC[:4]) - np.log(NUMERIC[5:8]).mean(axis=0)) * model[1].coef_
    assert_allclose(explain_sample(model, NUMERIC).values, expected, atol=1e-6)


def add_engineered_features(X):
    X = X.copy()
    X["room size"] = X["size"] / X.rooms
    X["age"] = np.log(X.age)
    return X.drop(columns="size").assign(sum=lambda frame: frame["room size"] + frame["rooms"])


@pytest.mark.parametrize("wrap", [FunctionTransformer, CustomTransformer])
def test_engineered_columns_are_attributed_to_their_inputs(wrap):
    model = make_pipeline(wrap(add_engineered_features), SVR()).fit(FRAME, PRICE)
    expected = compute_smooth_oracle(
        lambda x: model.predict(pd.DataFrame(x, columns=NUMERIC_COLUMNS)), NUMERIC[:4], NUMERIC[5:8]
    )
    assert_within_stated_error(uig.Explainer(model, FRAME[5:8])(FRAME[NUMERIC_COLUMNS[::-1]][:4]), expected[:, ::-1])


def test_jumps_of_a_sum_are_split_by_rates():
    total = FunctionTransformer(lambda X: (X["size"] + 2 * X["age"]).to_frame())
    model = make_pipeline(total, HistGradientBoostingRegressor(max_iter=5)).fit(FRAME, PRICE)
    explainer = uig.Explainer(model, FRAME[:1])
    column_changes = (NUMERIC[1] - NUMERIC[0]) * [1, 2, 0]
    expected = np.diff(model.predict(FRAME[:2])) * column_changes / column_changes.sum()
    assert_allclose(explainer(FRAME[1:2]).values[0], expected)


def build_selector():
    numbers = make_pipeline(CustomTransformer(lambda X: X[NUMERIC_COLUMNS]), SimpleImputer())
    return make_union(
        numbers, make_pipeline(CustomTransformer(lambda X: X.drop(NUMERIC_COLUMNS, axis=1)), OneHotEncoder())
    )


RAW_FRAME_STEPS = {
    "selectors": [build_selector()],
    "densified": [build_default_steps(sparse_threshold=1), CustomTransformer(lambda X: X.toarray())],
    "imputed": [FunctionTransformer(lambda X: X.fillna({"age": -1, "town": "none"})), build_default_steps()],
    "cast": [CustomTransformer(lambda X: X.astype({"town": "category", "rooms": float})), build_default_steps()],
    "one text column": [
        make_column_transformer(
            (FunctionTransformer(lambda words: np.c_[words.str.len(), words == "flat"]), "kind"),
            (make_pipeline(CustomTransformer(lambda X: X.town.str[0].to_frame()), OneHotEncoder()), ["town"]),
            (SimpleImputer(), NUMERIC_COLUMNS),
        )
    ],
}


@pytest.mark.parametrize("steps", RAW_FRAME_STEPS.values(), ids=RAW_FRAME_STEPS)
def test_selection_and_encoding_of_a_raw_frame_are_exact(steps):
    check_steps(make_pipeline(*steps, build_booster()).fit(RAW, PRICE), RAW)


def test_integer_cast_is_treated_as_binning():
    steps = make_column_transformer((FunctionTransformer(lambda x: x.astype(int)), [0]), remainder="passthrough")
    check_steps(make_pipeline(steps, build_booster()).fit(NUMERIC, PRICE), NUMERIC, categorical=[0])


def test_features_of_a_date_are_its_encoding():
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=300), "size": RAW["size"]})
    parts = FunctionTransformer(lambda day: np.c_[day.dt.month, day.dt.day_of_week])
    model = make_pipeline(make_column_transformer((parts, "day"), remainder="passthrough"), build_booster())
    check_steps(model.fit(X, PRICE + X.day.dt.day_of_week), X)


def test_wrapper_infers_member_columns_from_background():
    members = [
        ("a", make_pipeline(build_selector(), build_booster())),
        ("b", make_pipeline(build_selector(), build_booster())),
    ]
    check_steps(VotingRegressor(members).fit(RAW, PRICE), RAW)


def test_tracing_leaves_no_proxy_in_the_step():
    model = make_pipeline(CustomTransformer(np.log1p), Ridge()).fit(NUMERIC, PRICE)
    explain_sample(model, NUMERIC)
    assert isinstance(model[0].latest, np.ndarray)


OPAQUE_STEPS = {
    "unknown function": lambda X: np.tan(X / 40),
    "treats real frames differently": lambda X: X**2 if isinstance(X, pd.DataFrame) else X,
    "one numeric column": lambda X: X[["size"]].apply(np.log),
}


@pytest.mark.parametrize("function", OPAQUE_STEPS.values(), ids=OPAQUE_STEPS)
@pytest.mark.parametrize("columns", [NUMERIC_COLUMNS, ["size"]])
def test_unparsed_step_is_opaque(function, columns):
    X = FRAME[columns]
    model = make_pipeline(CustomTransformer(function), build_booster()).fit(X, PRICE)
    assert_near(explain_sample(model, X).values, compute_step_oracle(model.predict, X[:4], X[5:8], grid=201), 0.01)


def test_unrecoverable_column_order_is_rejected():
    model = make_pipeline(CustomTransformer(np.log1p), Ridge()).fit(FRAME, PRICE)
    with pytest.raises(ValueError, match="order of columns"):
        explain_sample(model, FRAME[NUMERIC_COLUMNS[::-1]])
    with pytest.raises(ValueError, match="scalar background"):
        uig.Explainer(model, 0)


def test_opaque_step_matches_parsed_step_with_categories():
    def fit_pipeline(function):
        steps = make_column_transformer(
            (FunctionTransformer(function), ["size", "rooms"]), (OneHotEncoder(), TEXT_COLUMNS)
        )
        return make_pipeline(steps, SVR()).fit(RAW, PRICE)

    parsed = explain_sample(fit_pipeline(lambda X: np.tanh(X / 3)), RAW)
    opaque = explain_sample(fit_pipeline(lambda X: np.tanh(np.asarray(X) / 3)), RAW)
    assert "chords" in opaque.method
    assert "chords" not in parsed.method
    assert_near(opaque.values, parsed.values, 1e-3)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(build_default_steps(("log", FunctionTransformer(np.log1p))), AdaBoostRegressor(n_estimators=3)),
        make_pipeline(build_default_steps(("wave", FunctionTransformer(np.cos))), build_booster()),
        make_pipeline(build_default_steps(("opaque", CustomTransformer(lambda x: np.tan(x / 40)))), build_booster()),
    ],
)
def test_tree_numeric_supports_nonlinear_and_opaque_steps_with_categories(model):
    expected = compute_step_oracle(model.fit(RAW, PRICE).predict, RAW[:4], RAW[5:8])
    assert_near(explain_sample(model, RAW, fallback="tree_numeric").values, expected, 1e-6)


def test_function_of_sparse_rows_is_parsed():
    model = make_pipeline(FunctionTransformer(lambda X: X * 2), Ridge()).fit(sparse.csr_array(NUMERIC), PRICE)
    values = uig.Explainer(model, 0)(sparse.csr_array(NUMERIC[:4])).values
    assert_allclose(values.toarray(), 2 * NUMERIC[:4] * model[1].coef_)
