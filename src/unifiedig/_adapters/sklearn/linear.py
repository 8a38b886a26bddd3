"""Adapters for linear models, with or without a link function."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator

from unifiedig._adapters.class_links import TO_BOTH_CLASSES
from unifiedig._adapters.sklearn.fitted import build_numeric_model, require_fitted
from unifiedig._adapters.sklearn.members import translate_table_member
from unifiedig._ir import AdapterContext, Encoding, Function, Points, TableModel, to_dense
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, LOG_SIGMOID, Elementwise, ScalarFunction
from unifiedig._ir.functions.mixing import ProbabilityNormalize

#: The encoding of a constant model. It reads no column, so the table may have any dtypes.
CONSTANT_ENCODING = Encoding(lambda table: Points(np.zeros((table.shape[0], 1))), np.zeros(1, int), np.zeros(1, bool))


def read_coefficients(model: BaseEstimator) -> Affine:
    require_fitted(model)
    return Affine(np.atleast_2d(to_dense(model.coef_)).T, model.intercept_)


def _translate_linear(model: BaseEstimator, context: AdapterContext) -> TableModel:
    return build_numeric_model(model, read_coefficients(model))


def _translate_sgd_classifier(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate an `SGDClassifier`, whose probabilities are normalized one-vs-rest probabilities."""
    scores = read_coefficients(model)
    output_count = scores.n_outputs
    if model.loss == "modified_huber":
        return build_numeric_model(model, scores, probabilities=_build_huber_probabilities(output_count))
    logits = Elementwise(LOG_SIGMOID, output_count) if output_count > 1 else None
    return build_numeric_model(model, scores, logits=logits)


def _build_huber_probabilities(output_count: int) -> Function:
    clipped_probability = ScalarFunction(
        "clip", lambda x: (np.clip(x, -1, 1) + 1) / 2, lambda x, y: (np.abs(x) < 1) / 2, has_kinks=True
    )
    return chain(
        Elementwise(clipped_probability, output_count),
        ProbabilityNormalize(output_count, is_discontinuous=True) if output_count > 1 else TO_BOTH_CLASSES,
    )


def _translate_glm(model: BaseEstimator, context: AdapterContext) -> TableModel:
    scores = read_coefficients(model)
    has_log_link = type(model._base_loss.link).__name__ == "LogLink"
    return build_numeric_model(model, chain(scores, Elementwise(EXP, 1)) if has_log_link else scores)


def _translate_partial_least_squares(model: BaseEstimator, context: AdapterContext) -> TableModel:
    slopes = read_coefficients(model)
    return build_numeric_model(model, Affine(slopes.weights, slopes.bias - model._x_mean @ slopes.weights))


def _translate_ransac(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    inner = translate_table_member(model.estimator_, replace(context, columns=(model.n_features_in_, None)))
    return build_numeric_model(model, inner.function, encoding=inner.encoding, eps=inner.outputs.eps)


def _translate_dummy_regressor(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    function = Affine(np.zeros((1, model.n_outputs_)), model.constant_)
    return build_numeric_model(model, function, encoding=CONSTANT_ENCODING, prepare=lambda table: table)


_LINEAR_MODEL_NAMES = """
    ARDRegression BayesianRidge ElasticNet ElasticNetCV HuberRegressor Lars LarsCV Lasso LassoCV LassoLars LassoLarsCV
    LassoLarsIC LinearDiscriminantAnalysis LinearRegression LinearSVC LinearSVR LogisticRegression LogisticRegressionCV
    MultiTaskElasticNet MultiTaskElasticNetCV MultiTaskLasso MultiTaskLassoCV OrthogonalMatchingPursuit
    OrthogonalMatchingPursuitCV Perceptron QuantileRegressor
    Ridge RidgeCV RidgeClassifier RidgeClassifierCV SGDRegressor TheilSenRegressor
"""
ADAPTERS = {
    **dict.fromkeys(_LINEAR_MODEL_NAMES.split(), _translate_linear),
    **dict.fromkeys(["GammaRegressor", "PoissonRegressor", "TweedieRegressor"], _translate_glm),
    **dict.fromkeys(["CCA", "PLSCanonical", "PLSRegression"], _translate_partial_least_squares),
    "DummyRegressor": _translate_dummy_regressor,
    "RANSACRegressor": _translate_ransac,
    "SGDClassifier": _translate_sgd_classifier,
}
