"""Adapters for naive Bayes classifiers.

They use the joint log-likelihoods, which give accurate log-odds even where probabilities round to 0 or 1.
"""

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.fitted import build_numeric_model, require_fitted
from unifiedig._inputs.columns import to_float_matrix
from unifiedig._ir import AdapterContext, Encoding, Function, Points, Table, TableModel
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import Elementwise
from unifiedig._ir.functions.scalar_functions import NON_MONOTONE


def _build_score_model(model: BaseEstimator, function: Function, encoding: Encoding | None = None) -> TableModel:
    return build_numeric_model(model, function, "predict_joint_log_proba", encoding)


def _translate_multinomial(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    return _build_score_model(model, Affine(model.feature_log_prob_.T, model.class_log_prior_))


def _translate_complement(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    return _build_score_model(model, Affine(model.feature_log_prob_.T))


def _translate_bernoulli(model: BaseEstimator, context: AdapterContext) -> TableModel:
    """Translate a `BernoulliNB`, treating its `binarize` threshold as a discrete encoding of each column."""
    require_fitted(model)
    log_absence_probability = np.log1p(-np.exp(model.feature_log_prob_))
    feature_count = model.n_features_in_
    function = Affine(
        (model.feature_log_prob_ - log_absence_probability).T,
        model.class_log_prior_ + log_absence_probability.sum(axis=1),
    )
    if model.binarize is None:
        return _build_score_model(model, function)

    def binarize_table(table: Table) -> Points:
        return Points((to_float_matrix(table) > model.binarize).astype(float))

    encoding = Encoding(binarize_table, np.arange(feature_count), categorical=np.ones(feature_count, bool))
    return _build_score_model(model, function, encoding)


def _translate_gaussian(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    class_count, feature_count = model.theta_.shape
    deviations = Affine(sparse.hstack([sparse.eye_array(feature_count)] * class_count), -model.theta_)
    weighted_sums = sparse.block_diag([sparse.coo_array(-0.5 / variances[:, None]) for variances in model.var_])
    intercepts = np.log(model.class_prior_) - np.log(2 * np.pi * model.var_).sum(axis=1) / 2
    squares = Elementwise(NON_MONOTONE[np.square], deviations.n_outputs)
    return _build_score_model(model, chain(deviations, squares, Affine(weighted_sums, intercepts)))


ADAPTERS = {
    "BernoulliNB": _translate_bernoulli,
    "ComplementNB": _translate_complement,
    "GaussianNB": _translate_gaussian,
    "MultinomialNB": _translate_multinomial,
}
