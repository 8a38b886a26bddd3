"""`offset`, against the oracle on each library's own prediction with that offset."""

import pickle

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, log_softmax, softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingRegressor, StackingRegressor, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler

import unifiedig as uig
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)).round(1)
X[::7, 2] = np.nan
OFFSET = np.log(RNG.uniform(0.1, 2, 300))
COUNTS = RNG.poisson(3 * np.exp(OFFSET + (X[:, 0] + X[:, 0] * X[:, 1]) / 3 + np.isnan(X[:, 2]) / 2))
CLASSES = np.digitize(COUNTS, [2, 5])
BY_CLASS = RNG.normal(size=(300, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=[f"id{k}" for k in range(300)])
ROWS = X[:3]
BACKGROUND = X[6:8]


def create_xgboost(kind=xgboost.XGBRegressor, **settings):
    return kind(n_estimators=5, max_depth=3, learning_rate=0.5, n_jobs=1, **settings)


def create_lightgbm(kind=lightgbm.LGBMRegressor, **settings):
    return kind(n_estimators=5, num_leaves=6, learning_rate=0.5, n_jobs=1, verbose=-1, **settings)


def create_catboost(kind=catboost.CatBoostRegressor, **settings):
    return kind(iterations=5, depth=3, learning_rate=0.2, verbose=0, allow_writing_files=False, **settings)


def fit_model(library, y, offset):
    """Fit a rate model or a classifier; return it with a function for its raw scores under an offset."""
    is_rate = y is COUNTS
    if library == "xgboost":
        model = create_xgboost(objective="count:poisson") if is_rate else create_xgboost(xgboost.XGBClassifier)
        model.fit(X, y, base_margin=offset)
        return model, lambda x, row_offset: model.predict(x, base_margin=row_offset, output_margin=True)
    if library == "lightgbm":
        model = create_lightgbm(objective="poisson") if is_rate else create_lightgbm(lightgbm.LGBMClassifier)
        model.fit(X, y, init_score=offset)
        return model, lambda x, row_offset: model.booster_.predict(x, raw_score=True) + row_offset
    model = create_catboost(loss_function="Poisson") if is_rate else create_catboost(catboost.CatBoostClassifier)
    model.fit(X, y, baseline=offset)
    return model, lambda x, row_offset: model.predict(
        catboost.Pool(x, baseline=row_offset), prediction_type="RawFormulaVal"
    )


def assert_matches_oracle(
    result, predict, offsets, *, links=(None,) * 3, backgrounds=(BACKGROUND,) * 3, oracle=compute_step_oracle
):
    """Compare each row with the oracle, holding that row's offset constant along its paths."""
    for k, (link, background) in enumerate(zip(links, backgrounds, strict=True)):

        def compute_output(x, row_offset=offsets[k], link=link):
            raw = np.asarray(predict(x, np.array([row_offset] * len(x))), float)
            return raw if link is None else link(raw)

        assert_allclose(result.values[k], oracle(compute_output, result.data[[k]], background)[0], atol=2e-5, rtol=2e-5)
        assert_allclose(result.base_values[k], compute_output(background).mean(axis=0), atol=1e-5, rtol=1e-5)


LIBRARIES = pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])


@LIBRARIES
@pytest.mark.parametrize(("scale", "link"), [("auto", np.exp), ("margin", None)])
def test_rate_model_with_exposure(library, scale, link):
    model, scores = fit_model(library, COUNTS, OFFSET)
    explainer = pickle.loads(pickle.dumps(uig.Explainer(model, BACKGROUND, output_scale=scale)))
    assert_matches_oracle(explainer(ROWS, offset=OFFSET[:3]), scores, OFFSET, links=[link] * 3)


@LIBRARIES
@pytest.mark.parametrize(
    ("scale", "binary_link", "multiclass_link"),
    [
        ("auto", None, center_scores),
        ("probability", expit, lambda z: softmax(z, axis=1)),
        ("log_probability", lambda z: np.log(expit(z)), lambda z: log_softmax(z, axis=1)),
    ],
)
def test_classifiers_on_every_scale(library, scale, binary_link, multiclass_link):
    for y, offsets, link in [(CLASSES > 0, OFFSET, binary_link), (CLASSES, BY_CLASS, multiclass_link)]:
        model, scores = fit_model(library, y.astype(int), offsets)
        result = uig.Explainer(model, BACKGROUND, output_scale=scale)(ROWS, offset=offsets[:3])
        assert_matches_oracle(result, scores, offsets, links=[link] * 3)


@LIBRARIES
def test_offset_affects_predicted_class_and_loss(library):
    model, scores = fit_model(library, CLASSES, BY_CLASS)
    decisive = 9 * np.eye(3)
    assert uig.Explainer(model, BACKGROUND)(ROWS, "predicted", offset=decisive).output_names == ["0", "1", "2"]
    result = uig.LossExplainer(model, BACKGROUND, loss="log_loss")(ROWS, [2, 0, 1], offset=BY_CLASS[:3])
    assert_matches_oracle(
        result, scores, BY_CLASS, links=[lambda z, k=k: -log_softmax(z, axis=1)[:, k] for k in (2, 0, 1)]
    )


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (create_xgboost(), np.c_[COUNTS, CLASSES]),
        (create_xgboost(objective="reg:logistic"), CLASSES / 2),
        (create_xgboost(objective="reg:tweedie"), COUNTS),
        (create_xgboost(objective="reg:quantileerror", quantile_alpha=[0.4, 0.6]), COUNTS),
    ],
)
def test_xgboost_offset_replaces_intercept(model, y):
    model.fit(X, y)
    offsets = OFFSET if model.predict(ROWS).ndim == 1 else BY_CLASS[:, :2]
    for row_offset in (model, model.get_booster()):
        result = uig.Explainer(row_offset, BACKGROUND)(ROWS, offset=offsets[:3])
        assert_matches_oracle(result, lambda x, margin: model.predict(x, base_margin=margin), offsets)


@pytest.mark.filterwarnings("ignore:.*booster=dart")
def test_dart_booster_adds_offset_once():
    model = create_xgboost(booster="dart", rate_drop=0.3).fit(X, COUNTS, base_margin=OFFSET)
    result = uig.Explainer(model, BACKGROUND)(ROWS, offset=OFFSET[:3])
    assert_matches_oracle(
        result, lambda x, margin: model.get_booster().predict(xgboost.DMatrix(x, base_margin=margin)), OFFSET
    )


def test_linear_booster_on_dense_and_sparse_rows():
    filled = np.nan_to_num(X)
    model = xgboost.XGBRegressor(booster="gblinear", objective="count:poisson", n_estimators=9).fit(filled, COUNTS)
    for row_offset in (model, model.get_booster()):
        explainer = uig.Explainer(row_offset, filled[6:8])
        result = explainer(filled[:3], offset=OFFSET[:3])
        slopes = compute_smooth_oracle(lambda x: np.exp(x @ model.coef_), filled[:3], filled[6:8])
        rate = model.predict(np.zeros((3, 3)), base_margin=OFFSET[:3])
        assert_allclose(result.values, slopes * rate[:, None], rtol=1e-4, atol=1e-7)
        assert_allclose(explainer(sparse.csr_array(filled[:3]), offset=OFFSET[:3]).values.toarray(), result.values)


def test_wrappers_forward_offset():
    search = GridSearchCV(create_xgboost(objective="count:poisson"), {"max_depth": [2, 3]}, cv=2).fit(X, COUNTS)
    logged = TransformedTargetRegressor(create_xgboost(), func=np.log1p, inverse_func=np.expm1).fit(X, COUNTS)
    for model, row_offset in [(search, search.best_estimator_), (logged, logged)]:
        result = uig.Explainer(model, BACKGROUND)(ROWS, offset=OFFSET[:3])
        assert_matches_oracle(
            result, lambda x, margin, row_offset=row_offset: row_offset.predict(x, base_margin=margin), OFFSET
        )


@LIBRARIES
def test_offset_with_pairing_standard_errors_and_baseline_selection(library):
    model, scores = fit_model(library, COUNTS, OFFSET)
    ids = ["id2", "id0", "id1", "id0"]
    past = pd.DataFrame(X[10:14], ids)
    result = uig.Explainer(model, past, paired=True)(pd.DataFrame(ROWS, FRAME.index[:3]), offset=OFFSET[:3])
    assert_matches_oracle(result, scores, OFFSET, links=[np.exp] * 3, backgrounds=[X[[11, 13]], X[[12]], X[[10]]])

    each = np.array([uig.Explainer(model, baseline)(ROWS, offset=OFFSET[:3]).values for baseline in X[10:14]])
    result = uig.Explainer(model, X[10:14], standard_error=True)(ROWS, offset=OFFSET[:3])
    assert_allclose(result.standard_error, each.std(axis=0, ddof=1) / 2, atol=1e-7)

    chosen = uig.Explainer(model, X, n_baselines=10)
    scaled = chosen(ROWS, offset=0).values * np.exp(OFFSET[:3, None])
    assert_allclose(chosen(ROWS, offset=OFFSET[:3]).values, scaled, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "step",
    [
        StandardScaler(),
        SimpleImputer(),
        make_pipeline(SimpleImputer(), PCA(2)),
        make_pipeline(SimpleImputer(), PolynomialFeatures()),
        FunctionTransformer(lambda x: np.sort(np.nan_to_num(x), axis=1)),
    ],
)
def test_pipeline_forwards_offset_to_booster(step):
    model = Pipeline([("step", step), ("trees", create_xgboost(objective="count:poisson"))])
    model.fit(X, COUNTS, trees__base_margin=OFFSET)
    rates = np.exp(OFFSET[1:4, None] - np.log(model[-1].intercept_))
    for options in ({}, {"attribute_after": "step"}):
        explainer = uig.Explainer(model, X[8:10], **options)
        result = explainer(X[1:4], offset=OFFSET[1:4])
        assert_allclose(result.values, explainer(X[1:4]).values * rates, rtol=1e-5, atol=1e-6)
        row_offset = model.predict(X[1:4], base_margin=OFFSET[1:4])
        assert_allclose(result.base_values + result.values.sum(axis=1), row_offset, rtol=1e-5)


@pytest.fixture(scope="module")
def rates():
    return uig.Explainer(create_xgboost(objective="count:poisson").fit(FRAME, COUNTS, base_margin=OFFSET), FRAME[:60])


@given(st.integers(0, 2**32))
def test_exposure_multiplies_a_rate_models_values_in_any_batch(rates, seed):
    rng = np.random.default_rng(seed)
    rows = FRAME.sample(rng.choice([1, 5, 5000], p=[0.45, 0.45, 0.1]), replace=True, random_state=rng)
    exposure = rng.uniform(0.01, 50, len(rows))
    result = rates(rows, offset=pd.Series(np.log(exposure), rows.index))
    yearly = rates(rows, offset=0)
    assert_allclose(result.values, yearly.values * exposure[:, None], atol=1e-9)
    assert_allclose(result.base_values, yearly.base_values * exposure)


def test_offsets_in_any_container(rates):
    expected = rates(FRAME[:3], offset=np.array([1.0, 0, 2])).values
    column = pd.Series([1, 0, 2], FRAME.index[:3])
    for offset in ([1, 0, 2], column.astype("Int64"), column.to_frame(), pl.Series([1, 0, 2]), column.astype(object)):
        assert_allclose(rates(FRAME[:3], offset=offset).values, expected)


def test_frame_of_offsets_is_matched_to_the_classes_by_name():
    model = create_lightgbm(lightgbm.LGBMClassifier).fit(X, np.array(["few", "many", "some"])[CLASSES])
    explainer = uig.Explainer(model, BACKGROUND, output_scale="probability")
    named = pd.DataFrame(BY_CLASS[:3], columns=model.classes_)
    assert_allclose(explainer(ROWS, offset=named.iloc[:, ::-1]).values, explainer(ROWS, offset=BY_CLASS[:3]).values)
    with pytest.raises(ValueError, match=r"shape \(3,\) but needs \(3, 3\)"):
        explainer(ROWS, offset=OFFSET[:3])


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (OFFSET[:4], r"shape \(4,\) but needs \(3,\)"),
        (BY_CLASS[:3], r"shape \(3, 3\) but needs \(3,\)"),
        ([0, -np.inf, None], "missing or infinite for these rows of X: 'id1', 'id2'"),
        (np.ma.masked_equal([0, 1, 2], 1), "rows of X: 'id1'"),
        (["0", "1", "2"], "real numbers"),
        (pd.Series(OFFSET[:3], FRAME.index[1:4]), "offset is missing the index labels 'id0' of X"),
        ([1, 5000, 2], "not finite for row 1 of X.*logarithm of an exposure"),
    ],
)
def test_invalid_offset_error_names_argument(rates, offset, message):
    with pytest.raises(ValueError, match=message):
        rates(FRAME[:3], offset=offset)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (PoissonRegressor(), COUNTS),
        (create_lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1), COUNTS),
        (VotingRegressor([("one", create_xgboost())]), COUNTS),
        (StackingRegressor([("one", create_xgboost())], cv=2), COUNTS),
        (BaggingRegressor(create_xgboost(), 2), COUNTS),
        (MultiOutputRegressor(create_xgboost()), COUNTS[:, None]),
        (CalibratedClassifierCV(create_xgboost(xgboost.XGBClassifier), cv=2), CLASSES > 0),
    ],
)
def test_model_without_offset_support_raises(model, y):
    filled = np.nan_to_num(X)
    with pytest.raises(ValueError, match="this model takes none"):
        uig.Explainer(model.fit(filled, y), filled[:2])(filled[:3], offset=OFFSET[:3])
