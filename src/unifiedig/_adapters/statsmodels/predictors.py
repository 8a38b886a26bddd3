"""Describes each supported model as a linear predictor followed by an inverse link."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from statsmodels.discrete.discrete_model import (
    GeneralizedPoisson,
    Logit,
    MNLogit,
    NegativeBinomial,
    NegativeBinomialP,
    Poisson,
    Probit,
)
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod.families import Binomial, links
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.regression.linear_model import GLS, GLSAR, OLS, WLS
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.regression.quantile_regression import QuantReg
from statsmodels.robust.robust_linear_model import RLM

from unifiedig._adapters.statsmodels.labels import read_binary_labels, read_multinomial_labels
from unifiedig._ir import Array, Function
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, Elementwise, ScalarFunction
from unifiedig._ir.functions.probability import Softmax

_LINEAR_SCALE = {"which": "linear"}


class LinearPredictor(NamedTuple):
    """A model whose `predict` equals ``inverse_link(design @ weights)``."""

    weights: Array  # (design columns, scores)
    inverse_link: Function
    #: A classifier's labels; None for a regressor.
    labels: tuple[Any, ...] | None = None
    #: The arguments that make `predict` return the scores. None if the scores are not explained on their own.
    score_arguments: Mapping[str, Any] | None = {}
    #: The arguments that make `predict` ignore an offset or exposure of the fit. None if it takes no offset.
    zero_offset_arguments: Mapping[str, Any] | None = None


def _read_coefficients(results: Any) -> Array:
    """Return the coefficients of the design columns, (columns, 1). A dispersion or thresholds may follow them."""
    parameters = np.asarray(results.params, float)
    return parameters[: len(parameters) - getattr(results.model, "k_extra", 0), None]


def _read_linear(results: Any) -> LinearPredictor:
    return LinearPredictor(_read_coefficients(results), Identity(1))


def _read_mixed(results: Any) -> LinearPredictor:
    """`predict` uses the fixed effects alone."""
    return LinearPredictor(np.asarray(results.params, float)[: results.model.k_fe, None], Identity(1))


def _read_hazard(results: Any) -> LinearPredictor:
    """`predict` returns the log hazard ratio."""
    return LinearPredictor(_read_coefficients(results), Identity(1), zero_offset_arguments={"offset": 0.0})


def _read_count(results: Any) -> LinearPredictor:
    zero_offset = {"offset": 0.0, "exposure": 1.0}
    return LinearPredictor(_read_coefficients(results), Elementwise(EXP, 1), None, _LINEAR_SCALE, zero_offset)


def _read_generalized(results: Any) -> LinearPredictor:
    model = results.model
    family = model.family if isinstance(model, GLM) else Binomial(model.link)
    labels = read_binary_labels(model) if isinstance(family, Binomial) else None
    return LinearPredictor(
        _read_coefficients(results), _build_inverse_link(family.link), labels, _LINEAR_SCALE, {"offset": 0.0}
    )


def _read_multinomial(results: Any) -> LinearPredictor:
    """The first class is the reference, with a score of zero."""
    parameters = np.asarray(results.params, float)
    weights = np.column_stack([np.zeros(len(parameters)), parameters])
    return LinearPredictor(weights, Softmax(weights.shape[1]), read_multinomial_labels(results.model), _LINEAR_SCALE)


def _read_ordered(results: Any) -> LinearPredictor:
    """A class's probability is the difference of the latent distribution's CDF at two consecutive thresholds."""
    model = results.model
    thresholds = model.transform_threshold_params(np.asarray(results.params, float))[1:-1]
    threshold_count = len(thresholds)
    cdf = ScalarFunction("cdf", model.cdf, lambda x, y: model.pdf(x))
    differences = Affine(
        np.eye(threshold_count, threshold_count + 1) - np.eye(threshold_count, threshold_count + 1, 1),
        np.eye(threshold_count + 1)[-1],
    )
    inverse_link = chain(
        Affine(-np.ones((1, threshold_count)), thresholds), Elementwise(cdf, threshold_count), differences
    )
    weights = np.asarray(results.params, float)[: model.k_vars, None]
    return LinearPredictor(weights, inverse_link, tuple(np.asarray(model.labels).tolist()), None)


def _build_inverse_link(link: links.Link) -> Function:
    # Other links derive from these classes, so they are recognized by their `inverse` method.
    inverse = type(link).inverse
    if inverse is links.Power.inverse and link.power == 1:
        return Identity(1)
    builtin_inverses = {links.Log.inverse: EXP, links.Logit.inverse: SIGMOID}
    scalar_function = builtin_inverses.get(inverse) or ScalarFunction(
        type(link).__name__, link.inverse, lambda x, y: link.inverse_deriv(x)
    )
    return Elementwise(scalar_function, 1)


#: By the exact class of `results.model`, since a subclass may predict something else.
READERS: dict[type, Callable[[Any], LinearPredictor]] = {
    **dict.fromkeys([OLS, WLS, GLS, GLSAR, QuantReg, RLM], _read_linear),
    **dict.fromkeys([Poisson, NegativeBinomial, NegativeBinomialP, GeneralizedPoisson], _read_count),
    **dict.fromkeys([GLM, GEE, Logit, Probit], _read_generalized),
    MixedLM: _read_mixed,
    MNLogit: _read_multinomial,
    OrderedModel: _read_ordered,
    PHReg: _read_hazard,
}
