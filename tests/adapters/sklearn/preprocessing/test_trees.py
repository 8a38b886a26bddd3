"""Pipelines that end in trees, against an oracle that calls only the pipeline's own prediction."""

import numpy as np
import pytest
from catboost import CatBoostRegressor
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    SplineTransformer,
    StandardScaler,
    TargetEncoder,
)
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import unifiedig as uig
from tests.cases.raw_tables import (
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    build_booster,
    build_default_steps,
    check_steps,
    explain_sample,
    make_grades,
    make_houses,
    make_numeric_houses,
)
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle

RAW, PRICE = make_houses()
NUMERIC, _ = make_numeric_houses()
LOG1P = FunctionTransformer(np.log1p)
NEGATIVE = FunctionTransformer(np.negative)


def build_xgboost():
    return XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1)


def build_quantile_transformer(**options):
    return QuantileTransformer(n_quantiles=50, **options)


TREES = {
    "forest": RandomForestRegressor(3, max_depth=5, random_state=0),
    "histogram": HistGradientBoostingRegressor(max_iter=6),
    "xgboost": build_xgboost(),
    "lightgbm": LGBMRegressor(n_estimators=6, verbose=-1, n_jobs=1),
    "catboost": CatBoostRegressor(iterations=6, depth=3, verbose=0, thread_count=1, allow_writing_files=False),
}


@pytest.mark.parametrize("final", TREES.values(), ids=TREES)
def test_every_library_follows_imputed_transformed_and_encoded_columns(final):
    model = make_pipeline(build_default_steps(("power", PowerTransformer())), final).fit(RAW, PRICE)
    check_steps(model, RAW, atol=1e-5)


ENCODERS = {
    "dropped category": OneHotEncoder(drop="first"),
    "infrequent categories": OneHotEncoder(max_categories=3, sparse_output=False),
    "ordinal": OrdinalEncoder(encoded_missing_value=-1),
    "target": TargetEncoder(target_type="continuous"),
    "splines of codes": make_pipeline(OrdinalEncoder(encoded_missing_value=-1), SplineTransformer()),
    "imputed text": make_pipeline(SimpleImputer(strategy="most_frequent", add_indicator=True), OneHotEncoder()),
}


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
def test_columns_of_one_category_switch_together(encoder):
    check_steps(make_pipeline(build_default_steps(encoder=encoder), build_booster()).fit(RAW, PRICE), RAW)


FUNCTIONS = {
    "scalers": [MinMaxScaler(), RobustScaler(), MaxAbsScaler()],
    "clipped": [MinMaxScaler(clip=True)],
    "selection": [LOG1P, SelectKBest(f_regression, k=2)],
    "decreasing": [FunctionTransformer(np.sqrt), NEGATIVE, FunctionTransformer(np.exp)],
    "box-cox": [PowerTransformer("box-cox")],
    "uniform quantiles": [build_quantile_transformer()],
    "normal quantiles": [build_quantile_transformer(output_distribution="normal")],
    "one column twice": [
        LOG1P,
        FeatureUnion([("a", "passthrough"), ("b", build_quantile_transformer())], transformer_weights={"b": -2}),
    ],
}


@pytest.mark.parametrize("steps", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("final", [build_booster, build_xgboost])
def test_crossing_times_use_input_units(steps, final):
    check_steps(make_pipeline(*steps, final()).fit(NUMERIC, PRICE), NUMERIC, atol=1e-5)


def test_logarithm_changes_which_feature_crosses_last():
    """The logarithm of a passes its threshold at 0.1 of the path in a's units, but at 0.5 in its own."""
    corners = np.array([[1, 0], [100, 0], [1, 0.6], [100, 0.6]])
    steps = make_column_transformer((FunctionTransformer(np.log), [0]), remainder="passthrough")
    model = make_pipeline(steps, DecisionTreeRegressor()).fit(corners, [0, 0, 0, 1])
    assert_allclose(uig.Explainer(model, [1, 0])([100, 1]).values, [[0, 1]])


@pytest.mark.parametrize("steps", [[StandardScaler()], [PowerTransformer()], [LOG1P, build_quantile_transformer()]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_on_a_threshold_follow_the_library_comparison(steps, dtype):
    X = NUMERIC.round(1).astype(dtype)
    model = make_pipeline(*steps, XGBRegressor(n_estimators=20, n_jobs=1)).fit(X, PRICE)
    rows = np.vstack([X, np.nextafter(X, dtype(np.inf)), np.nextafter(X, dtype(0))])
    explanation = uig.Explainer(model, X[:20])(rows)
    assert_allclose(explanation.values.sum(axis=1), model.predict(rows) - model.predict(X[:20]).mean(), atol=1e-4)


@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(add_indicator=True)],
        [LOG1P, SimpleImputer()],
        [FunctionTransformer(np.sqrt), SimpleImputer(strategy="constant", fill_value=-1)],
        [make_union(SimpleImputer(strategy="median"), MissingIndicator())],
        [build_quantile_transformer()],
    ],
)
def test_missing_value_and_its_indicator_switch_at_the_midpoint(steps):
    X = RAW[NUMERIC_COLUMNS]
    check_steps(make_pipeline(*steps, HistGradientBoostingRegressor(max_iter=8)).fit(X, PRICE + X.age.isna()), X)


def test_custom_missing_marker_counts_as_missing():
    X = RAW[NUMERIC_COLUMNS]
    model = make_pipeline(SimpleImputer(missing_values=-999, add_indicator=True), build_booster())
    model.fit(X.fillna(-999), PRICE)
    expected = compute_step_oracle(lambda rows: model.predict(rows.fillna(-999)), X[:4], X[5:8])
    assert_allclose(explain_sample(model, X.fillna(-999)).values, expected, atol=1e-9)


@pytest.mark.parametrize(
    "binning",
    [KBinsDiscretizer(4, strategy="uniform"), KBinsDiscretizer(4, encode="ordinal"), Binarizer(threshold=1.5)],
)
def test_binned_columns_are_categories(binning):
    steps = make_column_transformer((make_pipeline(LOG1P, binning), [0]), remainder="passthrough")
    check_steps(make_pipeline(steps, build_booster()).fit(NUMERIC, PRICE), NUMERIC, categorical=[0])


def test_declared_categories_switch_at_the_midpoint_behind_a_function():
    model = make_pipeline(LOG1P, build_booster()).fit(NUMERIC, PRICE)
    expected = compute_step_oracle(model.predict, NUMERIC[:4], NUMERIC[5:8], categorical=[2])
    assert_allclose(explain_sample(model, NUMERIC, categorical_features=[2]).values, expected, atol=1e-9)


def test_native_categories_pass_through_a_column_transformer():
    X = RAW.astype(dict.fromkeys(TEXT_COLUMNS, "category"))
    steps = make_column_transformer((LOG1P, make_column_selector(dtype_include="number")), remainder="passthrough")
    model = make_pipeline(steps.set_output(transform="pandas"), HistGradientBoostingRegressor(max_iter=8))
    check_steps(model.fit(X, PRICE), X)


def test_xgboost_treats_sparse_zeros_as_missing():
    model = make_pipeline(build_default_steps(sparse_threshold=1.0), build_xgboost()).fit(RAW, PRICE)
    check_steps(model, RAW, atol=1e-5)


def test_forest_probabilities_are_linked_behind_a_pipeline():
    forest = RandomForestClassifier(4, min_samples_leaf=40, random_state=0)
    model = make_pipeline(build_default_steps(("log", LOG1P)), forest).fit(RAW, make_grades(PRICE, 3))
    check_steps(model, RAW, model.predict_proba, link=lambda p: center_scores(np.log(p)), atol=1e-6)


def _compute_projection_oracle(projection, predict, X, background, link=lambda output: output):
    """Find each jump and its projected column on a fine grid, and divide it by each input's contribution."""
    values = np.zeros(X.shape)
    times = np.linspace(0, 1, 200_001)[:, None]
    for row, x in zip(values, X, strict=True):
        for baseline in background:
            z = projection.transform(baseline + times * (x - baseline))
            outputs = link(predict(z))
            contributions = projection.transform(baseline + np.diag(x - baseline)) - z[0]
            for k in np.flatnonzero(np.diff(outputs)):
                jumps_by_column = link(predict(z[k] + np.diag(z[k + 1] - z[k]))) - outputs[k]
                row += contributions @ (jumps_by_column / np.where(jumps_by_column == 0, 1, contributions.sum(axis=0)))
    return values / len(background)


@pytest.mark.parametrize(
    "projection",
    [
        make_pipeline(StandardScaler(), PCA(2, whiten=True), MinMaxScaler()),
        make_column_transformer((TruncatedSVD(1), [0, 2]), remainder="passthrough"),
        make_union(PCA(2), "passthrough"),
    ],
)
def test_projection_jumps_are_split_among_inputs(projection):
    model = make_pipeline(projection, build_booster()).fit(NUMERIC, PRICE)
    expected = _compute_projection_oracle(model[0], model[1].predict, NUMERIC[:2], NUMERIC[5:7])
    assert_allclose(uig.Explainer(model, NUMERIC[5:7])(NUMERIC[:2]).values, expected, atol=1e-8)


def test_linked_projection_jumps_are_split_among_inputs():
    model = make_pipeline(PCA(2), HistGradientBoostingRegressor(loss="poisson", max_iter=4)).fit(NUMERIC, PRICE)
    expected = _compute_projection_oracle(model[0], model[1].predict, NUMERIC[:2], NUMERIC[5:7])
    assert_allclose(uig.Explainer(model, NUMERIC[5:7])(NUMERIC[:2]).values, expected, atol=1e-8)


def test_trees_and_smooth_members_share_the_steps_before_them():
    members = [
        ("trees", make_pipeline(StandardScaler(), NEGATIVE, FunctionTransformer(np.tanh), build_booster())),
        ("smooth", make_pipeline(MinMaxScaler(), PolynomialFeatures(), Ridge())),
    ]
    model = make_pipeline(PowerTransformer(), VotingRegressor(members)).fit(NUMERIC, PRICE)
    trees, smooth = (make_pipeline(model[0], member).predict for member in model[1].estimators_)
    expected = compute_step_oracle(trees, NUMERIC[:4], NUMERIC[5:8]) + compute_smooth_oracle(
        smooth, NUMERIC[:4], NUMERIC[5:8]
    )
    assert_allclose(explain_sample(model, NUMERIC).values, expected / 2, atol=1e-6)


@given(st.lists(st.floats(0, 30), min_size=6, max_size=6))
def test_any_path_through_quantiles_is_complete(endpoints):
    baseline, row = np.reshape(endpoints, (2, 1, 3))
    total = uig.Explainer(_QUANTILE_MODEL, baseline)(row).values.sum()
    assert_allclose(total, _QUANTILE_MODEL.predict(row) - _QUANTILE_MODEL.predict(baseline), atol=1e-9)


_QUANTILE_MODEL = make_pipeline(build_quantile_transformer(output_distribution="normal"), NEGATIVE, build_booster())
_QUANTILE_MODEL.fit(NUMERIC, PRICE)
