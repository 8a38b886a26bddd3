"""Opaque steps, against brute force on the whole pipeline's prediction."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.multioutput import RegressorChain
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    SplineTransformer,
    StandardScaler,
)
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases.curves import compute_coordinate_oracle, compute_jump_oracle
from tests.cases.raw_tables import (
    NUMERIC_COLUMNS,
    CustomTransformer,
    assert_near,
    build_booster,
    build_default_steps,
    explain_sample,
    make_houses,
)
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RAW, PRICE = make_houses()
COMPLETE, _ = make_houses(has_missing=False)
FRAME = COMPLETE[NUMERIC_COLUMNS] + np.random.default_rng(1).random((len(COMPLETE), 3)) / 2
NUMERIC = FRAME.to_numpy()
WITH_MISSING = FRAME.where(RAW[NUMERIC_COLUMNS].notna())


def build_trees():
    return HistGradientBoostingRegressor(max_iter=6, max_depth=4)


def build_feature_step(**columns):
    return FunctionTransformer(lambda X: X.assign(**columns))


def fit_pipeline(X, *steps, y=PRICE):
    """Fit without the rows that are explained, which could otherwise lie on several thresholds at once."""
    return clone(make_pipeline(*steps)).fit(X[8:], y[8:])


def assert_matches_oracle(model, X, oracle, **options):
    explanation = explain_sample(model, X)
    expected = oracle(model.predict, X[:4], X[5:8], **options)
    assert_near(explanation.values[None], expected[None], 0.01)
    assert "chords" in explanation.method
    assert (explanation.integration_error < 0.02).all()
    return explanation


SINGLE_COLUMN_FEATURES = {
    "comparison": lambda X: X.assign(size=(X["size"] > 3).astype(int)),
    "missing indicator": lambda X: X.assign(age=X.age.isna() * 1.0, known=X.age),
    "cut": lambda X: X.assign(age=pd.cut(X.age, [0, 2.5, 4, 7, 99], labels=False)),
    "map of text": lambda X: X.assign(kind=X.kind.map({"flat": 0, "house": 1}).astype(int)),
    "absolute value": lambda X: X.assign(size=(X["size"] - 3).abs()),
}


@pytest.mark.parametrize("function", SINGLE_COLUMN_FEATURES.values(), ids=SINGLE_COLUMN_FEATURES)
def test_single_column_features_before_trees(function):
    encoder = make_column_transformer((OneHotEncoder(), ["town", "kind"]), remainder="passthrough")
    assert_matches_oracle(
        fit_pipeline(RAW, FunctionTransformer(function), encoder, build_trees()), RAW, compute_step_oracle, grid=501
    )


def test_month_of_date_with_numeric_columns():
    X = FRAME.assign(day=pd.date_range("2020-01-01", periods=len(FRAME), freq="41D"))
    month = FunctionTransformer(lambda X: X.assign(day=X.day.dt.month))
    assert_matches_oracle(
        fit_pipeline(X, month, build_trees(), y=PRICE + X.day.dt.month / 3 * (X.age > 4)),
        X,
        compute_step_oracle,
        grid=501,
    )


MULTI_COLUMN_FEATURES = {
    "ratio": (FRAME, build_feature_step(ratio=lambda X: X["size"] / X.rooms)),
    "rounded ratio": (FRAME, build_feature_step(ratio=lambda X: (X["size"] / X.rooms).round(2))),
    "ratio with missing values": (WITH_MISSING, build_feature_step(ratio=lambda X: X.rooms / X.age)),
    "difference with missing values": (WITH_MISSING, build_feature_step(net=lambda X: X.rooms - X.age)),
    "comparison of columns": (FRAME, FunctionTransformer(lambda X: X.assign(rooms=1 * (X.rooms > X["size"])))),
    "condition": (FRAME, FunctionTransformer(lambda X: X.assign(age=X.age.where(X["size"] > 3, X.rooms)))),
    "polynomial": (NUMERIC, PolynomialFeatures()),
    "splines": (NUMERIC, SplineTransformer()),
    "normalizer": (NUMERIC, Normalizer()),
    "kernel": (NUMERIC, StandardScaler(), KernelPCA(3, kernel="rbf", eigen_solver="dense")),
    "projection of logarithms": (NUMERIC, FunctionTransformer(np.log1p), PCA()),
    "projection of imputed values": (WITH_MISSING, SimpleImputer(), PCA()),
    "bins of a projection": (NUMERIC, PCA(), KBinsDiscretizer(strategy="uniform", encode="ordinal")),
}


@pytest.mark.parametrize("case", MULTI_COLUMN_FEATURES.values(), ids=MULTI_COLUMN_FEATURES)
def test_jumps_of_a_mixed_column_are_split_by_rates(case):
    assert_matches_oracle(fit_pipeline(*case, build_trees()), case[0], compute_jump_oracle)


def test_crossed_categories_get_their_shapley_values():
    cross = FunctionTransformer(lambda X: X[["size"]].assign(both=X.town + X.kind, scaled=X.age * (X.kind == "flat")))
    model = fit_pipeline(
        COMPLETE, cross, make_column_transformer((OneHotEncoder(), ["both"]), remainder="passthrough"), build_trees()
    )
    assert_matches_oracle(model, COMPLETE, compute_jump_oracle)


SMOOTH = {
    "kernel": (NUMERIC, StandardScaler(), KernelPCA(2, kernel="cosine")),
    "jump and curve": (
        FRAME,
        build_feature_step(large=lambda X: X["size"] > 3, ratio=lambda X: np.tan(X.age / X.rooms / 9)),
    ),
    "rounded ratio": (FRAME, build_feature_step(ratio=lambda X: (X["size"] / X.rooms).round(3))),
    "one column": (NUMERIC[:, :1], FunctionTransformer(lambda x: np.tan(x / 40))),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_any_step_before_a_smooth_model(name):
    assert_matches_oracle(
        fit_pipeline(*SMOOTH[name], StandardScaler(), SVR()), SMOOTH[name][0], compute_coordinate_oracle
    )


def test_features_that_cancel_in_a_column_receive_its_slope():
    model = fit_pipeline(FRAME, FunctionTransformer(lambda X: X.diff(axis=1)[["age"]]), Ridge())
    values = uig.Explainer(model, FRAME[:1].round())(FRAME[:1].round() + 1).values
    assert_allclose(values[0], model[1].coef_ * [-1, 1, 0], rtol=1e-5)


def test_smooth_model_interpolates_encodings_as_with_parsed_steps():
    parsed = fit_pipeline(RAW, build_default_steps(), SVR())
    opaque = fit_pipeline(RAW, CustomTransformer(lambda X: X.infer_objects()), build_default_steps(), SVR())
    assert "chords" in explain_sample(opaque, RAW).method
    assert_near(explain_sample(opaque, RAW).values, explain_sample(parsed, RAW).values, 1e-4)


def test_imputed_ratio_switches_with_its_missing_input():
    model = fit_pipeline(WITH_MISSING, build_feature_step(ratio=lambda X: X.rooms / X.age), SimpleImputer(), Ridge())
    assert_matches_oracle(model, WITH_MISSING, compute_coordinate_oracle)


def build_rooms_lookup(encoder):
    return make_column_transformer((encoder, ["rooms"]), remainder="passthrough")


LOOKUPS = {
    "rejecting encoder": build_rooms_lookup(OneHotEncoder()),
    "ignoring encoder": build_rooms_lookup(OneHotEncoder(handle_unknown="ignore")),
    "map": FunctionTransformer(lambda X: X.assign(rooms=X.rooms.map({1: 5, 2: 1, 3: 4, 4: 2, 5: 3}))),
    "as text": FunctionTransformer(lambda X: X.assign(rooms=X.rooms.astype(str).isin(["2", "3"]))),
}


@pytest.mark.parametrize("step", LOOKUPS.values(), ids=LOOKUPS)
def test_numeric_lookup_keys_switch_at_midpoint(step):
    X = COMPLETE[NUMERIC_COLUMNS]
    model = fit_pipeline(X, build_feature_step(large=lambda X: X["size"] > 3), step, build_trees())
    assert_matches_oracle(model, X, compute_step_oracle, categorical=["rooms"], grid=501)


def test_numbers_on_domain_boundary_are_interpolated():
    X = COMPLETE[NUMERIC_COLUMNS]
    bands = build_feature_step(
        band=lambda X: pd.cut(X.rooms, [1, 2.2, 3.7, 5], labels=False, include_lowest=True).astype(int)
    )
    model = fit_pipeline(X, bands, build_trees())
    background = X[X.rooms == 1][:1]
    rows = pd.concat([X[X.rooms == 5][:3], background + np.array([1, 1, 0])])
    expected = compute_step_oracle(model.predict, rows, background)
    assert_near(uig.Explainer(model, background)(rows).values, expected, 0.01)


def test_binary_categorical_and_missing_marker_features_switch_at_midpoint():
    X = WITH_MISSING.assign(flat=1 * (RAW.kind == "flat"))
    model = fit_pipeline(
        X.fillna(-9), CustomTransformer(lambda X: X.infer_objects()), SimpleImputer(missing_values=-9), build_trees()
    )
    expected = compute_step_oracle(
        lambda X: model.predict(X.fillna(-9)), X[:4], X[5:8], binary_features=["flat"], categorical=["size"]
    )
    assert_near(explain_sample(model, X.fillna(-9), categorical_features=["size"]).values, expected, 1e-6)


def test_pipeline_on_dicts():
    rows = COMPLETE.to_dict("records")
    model = make_pipeline(DictVectorizer(), build_booster()).fit(rows, PRICE)
    expected = compute_step_oracle(lambda X: model.predict(X.to_dict("records")), COMPLETE[:4], COMPLETE[5:8], grid=201)
    explanation = explain_sample(model, rows)
    assert explanation.feature_names == list(COMPLETE)
    assert_near(explanation.values, expected, 1e-6)


def test_sparse_rows():
    X = NUMERIC * (NUMERIC > 2)
    model = fit_pipeline(sparse.csr_array(X), FunctionTransformer(lambda X: X.multiply(X)), Ridge())
    values = explain_sample(model, sparse.csr_array(X)).values.toarray()
    assert_allclose(values, (X[:4] ** 2 - (X[5:8] ** 2).mean(axis=0)) * model[1].coef_)


@pytest.mark.parametrize("passthrough", [False, True])
def test_trees_on_top_of_a_stack(passthrough):
    members = [("linear", Ridge()), ("kernel", SVR()), ("tree", DecisionTreeRegressor(max_depth=3, random_state=0))]
    model = StackingRegressor(members, build_booster(), cv=2, passthrough=passthrough).fit(NUMERIC, PRICE)
    assert_matches_oracle(model, NUMERIC, compute_jump_oracle)


def test_stacked_trees_resolve_canceling_jumps_of_a_member():
    member, final = (GradientBoostingRegressor(n_estimators=count, random_state=0) for count in (40, 30))
    model = StackingRegressor([("trees", member)], final, cv=2).fit(NUMERIC, PRICE)
    rows = NUMERIC[:8] + 0.013
    baseline = NUMERIC[20:21] + 0.007
    assert_near(uig.Explainer(model, baseline)(rows).values, compute_step_oracle(model.predict, rows, baseline), 0.01)


def test_chain_of_trees():
    chain = RegressorChain(GradientBoostingRegressor(n_estimators=4, random_state=0), order=[1, 0])
    chain.fit(NUMERIC, np.c_[PRICE**2, PRICE])
    expected = compute_step_oracle(chain.predict, NUMERIC[:4], NUMERIC[5:8])
    assert_near(explain_sample(chain, NUMERIC).values, expected, 0.01)


def test_opaque_and_parsed_members_in_one_ensemble():
    members = [
        ("opaque", make_pipeline(PolynomialFeatures(), build_booster())),
        ("parsed", make_pipeline(PCA(2), SVR())),
    ]
    model = make_pipeline(StandardScaler(), VotingRegressor(members)).fit(NUMERIC, PRICE)
    opaque, parsed = (make_pipeline(model[0], member).predict for member in model[1].estimators_)
    expected = compute_jump_oracle(opaque, NUMERIC[:4], NUMERIC[5:8]) + compute_smooth_oracle(
        parsed, NUMERIC[:4], NUMERIC[5:8]
    )
    assert_near(explain_sample(model, NUMERIC).values, expected / 2, 0.01)


def test_values_are_independent_of_other_rows_and_column_order():
    model = fit_pipeline(
        WITH_MISSING, build_feature_step(ratio=lambda X: X.rooms / X.age, large=lambda X: X["size"] > 3), build_trees()
    )
    explainer = uig.Explainer(model, WITH_MISSING[5:8])
    single_rows = [explainer(WITH_MISSING[NUMERIC_COLUMNS[::-1]][k : k + 1]).values[0, ::-1] for k in range(4)]
    assert_allclose(explainer(WITH_MISSING[:40]).values[:4], single_rows, atol=1e-9)


@pytest.mark.parametrize("final", [build_trees(), Ridge()], ids=["trees", "linear"])
@pytest.mark.parametrize("ratio", [lambda X: X["size"] / (X.age - 5), lambda X: X["size"].div(X.age - 5)])
def test_pole_on_a_path_raises_and_hints_work(ratio, final):
    model = fit_pipeline(FRAME, build_feature_step(ratio=ratio), final)
    young = FRAME[FRAME.age < 4]
    old = FRAME[FRAME.age > 6]
    with pytest.raises(ValueError, match=r"(?=.*step 'functiontransformer')(?=.*'age').*pole"):
        uig.Explainer(model, young[:2])(old[:2])
    for background, options in [(old[2:4], {}), (young[:2], {"attribute_after": "functiontransformer"})]:
        total = uig.Explainer(model, background, **options)(old[:2]).values.sum(axis=1)
        assert_allclose(total, model.predict(old[:2]) - model.predict(background).mean(), atol=1e-6)


@pytest.mark.parametrize("final", [build_trees(), Ridge()], ids=["trees", "linear"])
def test_only_paired_baseline_can_cause_a_pole(final):
    model = fit_pipeline(FRAME, build_feature_step(ratio=lambda X: X["size"] / (X.age - 5)), final)
    young = FRAME[FRAME.age < 4]
    old = FRAME[FRAME.age > 6]
    rows = pd.concat([young[:1], old[:1]], ignore_index=True)
    baselines = pd.concat([young[1:2], old[1:2]], ignore_index=True)
    single_rows = np.vstack([uig.Explainer(model, baselines[k : k + 1])(rows[k : k + 1]).values for k in range(2)])
    paired = uig.Explainer(model, baselines, paired=True)(rows).values
    assert np.abs(paired - single_rows).sum() <= 0.01 * np.abs(single_rows).sum()
    with pytest.raises(ValueError, match=r"(?=.*step 'functiontransformer')(?=.*'age').*pole"):
        uig.Explainer(model, baselines.set_axis([1, 0]), paired=True)(rows)


def test_step_that_depends_on_other_rows_is_named_with_its_column():
    model = make_pipeline(
        CustomTransformer(np.abs), build_feature_step(centered=lambda X: X.age - X.age.mean()), build_trees()
    )
    model.fit(FRAME, PRICE)
    with pytest.raises(ValueError, match=r"pipeline's step 'functiontransformer' \S+ gives .* its column 'centered'"):
        explain_sample(model, FRAME)


def test_failure_between_endpoints_raises_and_hint_works():
    model = fit_pipeline(FRAME.round(), FunctionTransformer(lambda X: X.mask((X > 2.2) & (X < 2.8))), Ridge())
    with pytest.raises(ValueError, match=r"fails between.*step 'functiontransformer'.*categorical_features"):
        explain_sample(model, FRAME.round())
    X = FRAME.round().to_numpy()
    values = explain_sample(model, FRAME.round(), categorical_features=NUMERIC_COLUMNS).values
    assert_allclose(values, (X[:4] - X[5:8].mean(axis=0)) * model[1].coef_)
