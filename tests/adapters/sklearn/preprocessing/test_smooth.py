"""Pipelines that end in a smooth model, against oracles that call only the library's own methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import FeatureAgglomeration
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, FactorAnalysis, FastICA, KernelPCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import RFE, SelectFromModel, SelectKBest, f_regression
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import BernoulliNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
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
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.raw_tables import (
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    assert_near,
    build_default_steps,
    check_smooth,
    compute_encoded_oracle,
    compute_polyline_oracle,
    explain_sample,
    make_grades,
    make_houses,
    make_numeric_houses,
)
from tests.oracle import center_scores, compute_smooth_oracle

RAW, PRICE = make_houses()
NUMERIC, _ = make_numeric_houses()
LOG1P = FunctionTransformer(np.log1p)
FINAL_ESTIMATORS = {
    "linear": Ridge(),
    "log link": PoissonRegressor(alpha=0.01),
    "perceptron": MLPRegressor(hidden_layer_sizes=(6,), activation="tanh", max_iter=40, random_state=0),
    "kernel": SVR(),
}
FUNCTIONS = {
    "scalers": [MinMaxScaler(), RobustScaler(), MaxAbsScaler(), StandardScaler(with_mean=False)],
    "logarithm": [LOG1P],
    "non-monotone": [FunctionTransformer(np.sqrt), FunctionTransformer(np.sin)],
    "yeo-johnson": [StandardScaler(), PowerTransformer()],
    "box-cox": [PowerTransformer("box-cox", standardize=False)],
    "normalizer": [Normalizer()],
    "l1 normalizer": [Normalizer("l1")],
    "pca": [LOG1P, PCA(2, whiten=True)],
    "svd": [TruncatedSVD(2)],
    "ica": [FastICA(2, random_state=0)],
    "factors": [FactorAnalysis(1)],
    "agglomeration": [FeatureAgglomeration(2)],
    "polynomial": [MinMaxScaler(), PolynomialFeatures(3)],
    "interactions": [MinMaxScaler(), PolynomialFeatures(interaction_only=True, include_bias=False)],
    "splines": [SplineTransformer()],
    "periodic splines": [SplineTransformer(extrapolation="periodic", include_bias=False)],
    "best columns": [LOG1P, SelectKBest(f_regression, k=2)],
    "columns by model": [SelectFromModel(Ridge()), LOG1P, RFE(Ridge(), n_features_to_select=1)],
    "random cosines": [RBFSampler(gamma=0.05, n_components=8, random_state=0)],
    "kernel components": [StandardScaler(), KernelPCA(3, kernel="rbf")],
    "polynomial kernel components": [MinMaxScaler(), KernelPCA(2, kernel="poly")],
    "nystroem": [Nystroem(n_components=8, random_state=0)],
    "polynomial nystroem": [MinMaxScaler(), Nystroem("poly", degree=2, n_components=5, random_state=0)],
    "weighted union": [
        FeatureUnion([("a", PCA(1)), ("b", LOG1P), ("c", "drop"), ("d", "passthrough")], transformer_weights={"b": 3})
    ],
    "remainder": [make_column_transformer((LOG1P, [2]), ("drop", [1]), remainder=PowerTransformer())],
}


@pytest.mark.parametrize("steps", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("final", ["linear", "perceptron"])
def test_parsed_steps_match_smooth_oracle(steps, final):
    check_smooth(make_pipeline(*steps, FINAL_ESTIMATORS[final]).fit(NUMERIC, PRICE), NUMERIC)


@pytest.mark.parametrize("extrapolation", ["constant", "linear", "continue", "periodic"])
def test_splines_extrapolate_outside_their_knots(extrapolation):
    model = make_pipeline(SplineTransformer(extrapolation=extrapolation), Ridge()).fit(NUMERIC, PRICE)
    row = np.array([30.0, -2, 7])
    baseline = NUMERIC[0]
    one_at_a_time = model.predict(baseline + np.diag(row - baseline)) - model.predict([baseline])
    assert_allclose(uig.Explainer(model, baseline)(row).values[0], one_at_a_time)


ENCODERS = {
    "one-hot": OneHotEncoder(),
    "dropped and infrequent categories": OneHotEncoder(drop="first", max_categories=4),
    "ordinal": OrdinalEncoder(encoded_missing_value=-1),
    "target": TargetEncoder(target_type="continuous"),
}


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("final", FINAL_ESTIMATORS.values(), ids=FINAL_ESTIMATORS)
def test_encodings_run_on_the_endpoints_and_sum_per_column(encoder, final):
    model = make_pipeline(build_default_steps(encoder=encoder), final).fit(RAW, PRICE)
    assert_allclose(explain_sample(model, RAW).values, compute_encoded_oracle(model, RAW), atol=1e-6)


@pytest.mark.parametrize(
    "step",
    [
        KNNImputer(add_indicator=True),
        IterativeImputer(),
        make_pipeline(SimpleImputer(), KBinsDiscretizer(3, strategy="uniform")),
    ],
)
def test_every_encoding_of_numbers_runs_on_the_endpoints(step):
    model = make_pipeline(make_column_transformer((step, NUMERIC_COLUMNS)), SVR()).fit(RAW, PRICE)
    assert_allclose(explain_sample(model, RAW).values, compute_encoded_oracle(model, RAW), atol=1e-6)


def test_functions_after_encodings_follow_the_encoded_line():
    encoding = build_default_steps(encoder=OneHotEncoder(sparse_output=False))
    model = make_pipeline(encoding, PolynomialFeatures(), PCA(5), SVR()).fit(RAW, PRICE)
    assert_allclose(explain_sample(model, RAW).values, compute_encoded_oracle(model, RAW), atol=1e-6)


def test_column_imputed_after_a_function_starts_at_the_preimage():
    X = RAW[NUMERIC_COLUMNS]
    model = make_pipeline(LOG1P, SimpleImputer(), SVR()).fit(X, PRICE)
    filled = X.fillna({"age": np.expm1(model[1].statistics_[1])}).to_numpy()
    expected = compute_smooth_oracle(lambda x: model[2].predict(np.log1p(x)), filled[:4], filled[5:8])
    assert_allclose(explain_sample(model, X).values, expected, atol=1e-6)


@pytest.mark.parametrize("encoder", [OneHotEncoder(), TargetEncoder()])
def test_classes_are_centered_behind_a_pipeline(encoder):
    model = make_pipeline(build_default_steps(encoder=encoder), LinearDiscriminantAnalysis(), LogisticRegression())
    model.fit(RAW, make_grades(PRICE, 3))
    expected = compute_encoded_oracle(model, RAW, lambda z: center_scores(model[1:].decision_function(z)))
    assert_allclose(explain_sample(model, RAW).values, expected, atol=1e-6)


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("final", FINAL_ESTIMATORS.values(), ids=FINAL_ESTIMATORS)
def test_quantile_jumps_on_tied_data_are_attributed(distribution, final):
    X = NUMERIC.copy()
    X[::2, 0] = 0
    model = make_pipeline(QuantileTransformer(n_quantiles=100, output_distribution=distribution), final).fit(X, PRICE)
    assert_near(explain_sample(model, X).values, compute_polyline_oracle(model[0].transform, model[1].predict, X), 3e-3)


@pytest.mark.parametrize("final", [MultinomialNB(), ComplementNB(), GaussianNB()])
def test_naive_bayes_is_explained_on_its_log_odds(final):
    model = final.fit(NUMERIC, make_grades(PRICE, 3))
    assert check_smooth(model, NUMERIC, lambda x: center_scores(model.predict_log_proba(x))).method.startswith("exact")


def test_bernoulli_bayes_bins_its_columns():
    model = BernoulliNB(binarize=3).fit(NUMERIC, make_grades(PRICE, 2))
    row = np.array([5.0, 1, 4])
    baseline = np.array([1.0, 5, 5])
    odds = model.predict_log_proba(np.r_[baseline + np.diag(row - baseline), [baseline]]) @ [-1, 1]
    assert_allclose(uig.Explainer(model, baseline)(row).values[0], odds[:3] - odds[3], atol=1e-12)


def test_zero_row_is_rejected_before_a_normalizer():
    model = make_pipeline(Normalizer(), Ridge()).fit(NUMERIC, PRICE)
    with pytest.raises(ValueError, match=r"'normalizer'.*all zeros"):
        uig.Explainer(model, 0)


def test_loss_is_explained_behind_a_pipeline():
    model = make_pipeline(make_column_transformer((OneHotEncoder(), TEXT_COLUMNS)), Ridge()).fit(RAW, PRICE)
    expected = compute_encoded_oracle(model, RAW, lambda z: (model[1].predict(z) - 4) ** 2)
    assert_allclose(uig.LossExplainer(model, RAW[5:8])(RAW[:4], [4] * 4).values, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_steps_fitted_in_float32_raise_no_warning(dtype):
    steps = [PowerTransformer(), PCA(2), Normalizer()]
    model = make_pipeline(*steps, Ridge()).fit(NUMERIC.astype(np.float32), PRICE)
    expected = compute_smooth_oracle(model.predict, NUMERIC[:4], NUMERIC[5:8])
    assert_near(explain_sample(model, NUMERIC.astype(dtype)).values, expected, 1e-3)
