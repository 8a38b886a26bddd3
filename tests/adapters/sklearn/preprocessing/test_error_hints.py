"""Each fix that an error message about a model or a pipeline suggests must work."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor, NearestCentroid
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
)

import unifiedig as uig
from tests.cases.raw_tables import (
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    CustomTransformer,
    build_booster,
    explain_sample,
    make_houses,
    make_numeric_houses,
)
from unifiedig import extend

RAW, PRICE = make_houses()
NUMERIC, _ = make_numeric_houses()
WITH_MISSING = RAW[NUMERIC_COLUMNS]
FINITE_DIFFERENCE = {"fallback": "finite_difference"}
TREE_NUMERIC = {"fallback": "tree_numeric"}
OPAQUE_STEP = FunctionTransformer(lambda x: np.tan(x / 40))
SQRT_STEP = FunctionTransformer(np.sqrt)


def assert_complete(model, X, **options):
    output = getattr(model, "decision_function", model.predict)
    change = output(X[:4]) - output(X[5:8]).mean()
    assert_allclose(explain_sample(model, X, **options).values.sum(axis=1), change, atol=1e-5)


def get_error_message(model, X, **options):
    with pytest.raises((TypeError, ValueError)) as caught:
        explain_sample(model, X, **options)
    return str(caught.value)


class Doubled(Ridge):
    def predict(self, X):
        return 2 * super().predict(X)


def build_target_regressor(regressor, function):
    return TransformedTargetRegressor(regressor, func=np.positive, inverse_func=function, check_inverse=False)


#: A model, its table, and the fallback that its error suggests, if any.
REJECTED_MODELS = {
    "imputed value out of range": (
        make_pipeline(SQRT_STEP, SimpleImputer(strategy="constant", fill_value=-1), Ridge()),
        WITH_MISSING,
        None,
    ),
    "row of zeros": (make_pipeline(Normalizer(), Ridge()), NUMERIC * (np.arange(300) != 2)[:, None], None),
    "opaque target, smooth": (build_target_regressor(Ridge(), OPAQUE_STEP.func), NUMERIC, FINITE_DIFFERENCE),
    "opaque target, trees": (build_target_regressor(build_booster(), OPAQUE_STEP.func), NUMERIC, TREE_NUMERIC),
    "overridden predict": (Doubled(), NUMERIC, FINITE_DIFFERENCE),
    "no adapter": (AdaBoostRegressor(n_estimators=3, random_state=0), NUMERIC, TREE_NUMERIC),
}


@pytest.mark.parametrize(("model", "X", "fallback"), REJECTED_MODELS.values(), ids=REJECTED_MODELS)
def test_options_that_an_error_names_work(model, X, fallback):
    model = clone(model).fit(X, PRICE)
    message = get_error_message(model, X)
    steps = re.findall(r"attribute_after='(\w+)'", message)
    assert steps or fallback
    for step in steps:
        assert_complete(model, X, attribute_after=step)
    assert ("fallback=" in message) == bool(fallback)
    if fallback:
        assert f"fallback='{fallback['fallback']}'" in message
        assert_complete(model, X, **fallback)


def test_model_with_overridden_predict_can_be_registered():
    class Tripled(Ridge):
        def predict(self, X):
            return 3 * super().predict(X)

    model = Tripled().fit(NUMERIC, PRICE)
    assert "unifiedig.extend.register" in get_error_message(model, NUMERIC)
    extend.register(Tripled, lambda m: extend.Affine(3 * m.coef_, 3 * m.intercept_, predict=m.predict, n_features=3))
    assert_complete(model, NUMERIC)


def test_missing_value_is_imputed_before_the_function():
    imputer = SimpleImputer(strategy="constant", fill_value=-1)
    assert "Impute it before that step" in get_error_message(
        make_pipeline(SQRT_STEP, imputer, Ridge()).fit(WITH_MISSING, PRICE), WITH_MISSING
    )
    assert_complete(make_pipeline(SimpleImputer(), SQRT_STEP, Ridge()).fit(WITH_MISSING, PRICE), WITH_MISSING)


@pytest.mark.parametrize(
    ("invalid_values", "hint"),
    [({"town": "Elm"}, "replace it"), ({"size": -5.0}, "replace it"), ({"size": np.nan}, "impute or drop it")],
)
def test_invalid_value_is_replaced(invalid_values, hint):
    steps = make_column_transformer(
        (OneHotEncoder(), TEXT_COLUMNS), (make_pipeline(SQRT_STEP, PCA()), ["size", "rooms"])
    )
    model = make_pipeline(steps, Ridge()).fit(RAW, PRICE)
    (column,) = invalid_values
    invalid_frame = RAW.assign(**invalid_values)
    assert re.search(f"Column '{column}'.*{hint}", get_error_message(model, invalid_frame))
    assert_complete(model, invalid_frame.assign(**{column: RAW[column]}))


def test_encoder_is_refitted_to_accept_unknown_categories():
    model = make_pipeline(make_column_transformer((OneHotEncoder(), TEXT_COLUMNS)), Ridge()).fit(RAW, PRICE)
    assert "handle_unknown" in get_error_message(model, RAW.assign(town="Elm"))
    model.set_params(columntransformer__onehotencoder__handle_unknown="ignore").fit(RAW, PRICE)
    assert_complete(model, RAW.assign(town="Elm"))


def test_background_is_reordered_to_training_order():
    frame = pd.DataFrame(NUMERIC, columns=NUMERIC_COLUMNS)
    model = make_pipeline(CustomTransformer(np.log1p), Ridge()).fit(frame, PRICE)
    reversed_frame = frame[NUMERIC_COLUMNS[::-1]]
    assert "Give the background the order of columns" in get_error_message(model, reversed_frame)
    values = uig.Explainer(model, frame[:1])(reversed_frame[1:2]).values[0, ::-1]
    assert_allclose(values, np.diff(np.log1p(NUMERIC[:2]), axis=0)[0] * model[1].coef_)


def test_pipeline_is_ended_with_an_estimator():
    steps = make_pipeline(StandardScaler(), PCA()).fit(NUMERIC)
    assert "end it with a fitted estimator" in get_error_message(steps, NUMERIC)
    assert_complete(make_pipeline(steps, Ridge().fit(steps.transform(NUMERIC), PRICE)), NUMERIC)


@pytest.mark.parametrize("name", ["scale", "ridge__scale"])
def test_attribute_after_names_an_existing_step(name):
    model = make_pipeline(StandardScaler(), Ridge()).fit(NUMERIC, PRICE)
    assert re.search(
        "one of 'standardscaler'|name a step before it", get_error_message(model, NUMERIC, attribute_after=name)
    )
    assert_complete(model, NUMERIC, attribute_after="standardscaler")


class Named(CustomTransformer):
    def get_feature_names_out(self, names=None):
        return np.array(["p", "q", "r"])


def test_steps_without_output_names_are_named_or_skipped():
    def fit_sequential(kind):
        return make_pipeline(kind(np.log1p), make_union(CustomTransformer(np.sqrt)), Ridge()).fit(NUMERIC, PRICE)

    assert "get_feature_names_out method, or name a later" in get_error_message(
        fit_sequential(CustomTransformer), NUMERIC, attribute_after="customtransformer"
    )
    assert_complete(fit_sequential(Named), NUMERIC, attribute_after="named")
    assert_complete(fit_sequential(CustomTransformer), NUMERIC, attribute_after="featureunion")

    def fit_parallel(kind):
        union = make_union(kind(np.log1p), make_pipeline(StandardScaler(), PCA()))
        return make_pipeline(union, Ridge()).fit(NUMERIC, PRICE)

    inner = "featureunion__pipeline__standardscaler"
    assert "or pass attribute_after='featureunion'" in get_error_message(
        fit_parallel(CustomTransformer), NUMERIC, attribute_after=inner
    )
    assert_complete(fit_parallel(Named), NUMERIC, attribute_after=inner)
    assert_complete(fit_parallel(CustomTransformer), NUMERIC, attribute_after="featureunion")


@pytest.mark.parametrize(
    ("model", "hint", "corrected"),
    [
        (KNeighborsRegressor(), "KernelRidge(kernel='rbf')", KernelRidge(kernel="rbf")),
        (NearestCentroid(), "LinearDiscriminantAnalysis", LinearDiscriminantAnalysis()),
        (GaussianProcessClassifier(optimizer=None), "classifier with a decision_function", LogisticRegression()),
    ],
    ids=lambda value: str(value)[:12],
)
def test_finite_difference_error_names_a_supported_model(model, hint, corrected):
    y = 1.0 * (PRICE > 5)
    assert hint in get_error_message(model.fit(NUMERIC, y), NUMERIC, **FINITE_DIFFERENCE)
    assert_complete(corrected.fit(NUMERIC, y), NUMERIC, **FINITE_DIFFERENCE)


def test_finite_difference_error_suggests_explaining_members():
    votes = AdaBoostClassifier(LogisticRegression(), n_estimators=2).fit(NUMERIC, PRICE > 5)
    assert "one by one" in get_error_message(votes, NUMERIC, **FINITE_DIFFERENCE)
    assert_complete(votes.estimators_[0], NUMERIC)


def test_categories_are_encoded_for_tree_numeric():
    frame = RAW[["size", "kind"]].astype({"kind": "category"})

    def apply_rule(rows):
        return (rows["size"] > 3) * 1.0 + (rows.kind == "flat")

    assert "encode it as numbers" in get_error_message(apply_rule, frame, **TREE_NUMERIC)
    coded = frame.assign(kind=frame.kind.cat.codes)
    values = explain_sample(lambda rows: (rows["size"] > 3) * 1.0 + (rows.kind < 0.5), coded, **TREE_NUMERIC).values
    assert_allclose(values.sum(axis=1), apply_rule(frame[:4]) - apply_rule(frame[5:8]).mean())
