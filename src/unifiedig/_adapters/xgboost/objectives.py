"""The link functions of XGBoost's objectives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from unifiedig._ir import Array, Differentiable, Function, Matrix, Pullback
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, SOFTPLUS, Elementwise, ScalarFunction

#: The minimum difference that XGBoost enforces between consecutive expectiles.
_MIN_EXPECTILE_DIFFERENCE = 1e-6
_STEP = ScalarFunction("step", lambda x: (x > 0).astype(float), lambda x, y: np.zeros_like(x), has_kinks=True)


class Objective(NamedTuple):
    #: Given the number of outputs, the function from margins to predictions.
    link: Callable[[int], Function] = Identity
    #: Converts `base_score`, which is stored on the prediction scale, to the initial margin.
    base_margin: Callable[[Array], Array] = np.asarray


class _Sorted(Differentiable):
    """Sorts each row's outputs in ascending order."""

    has_kinks = True

    def __init__(self, output_count: int) -> None:
        self.n_inputs = self.n_outputs = output_count

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return np.sort(x, axis=1)

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        rank = x.argsort(axis=1).argsort(axis=1)
        return self(x), lambda seeds: np.take_along_axis(seeds, rank[:, None], axis=2)


def _build_quantile_link(output_count: int) -> Function:
    return _Sorted(output_count) if output_count > 1 else Identity(output_count)


def _build_expectile_link(output_count: int) -> Function:
    """Build the link in which the first margin is the lowest expectile and the others set the increments."""
    if output_count == 1:
        return Identity(1)
    differences = concat([Identity(1), Elementwise(SOFTPLUS, output_count - 1)])
    return chain(differences, Affine(np.tri(output_count).T, _MIN_EXPECTILE_DIFFERENCE * np.arange(output_count)))


def _compute_expectile_margins(expectiles: Array) -> Array:
    differences = np.maximum(np.diff(expectiles) - _MIN_EXPECTILE_DIFFERENCE, _MIN_EXPECTILE_DIFFERENCE)
    return np.r_[expectiles[0], differences + np.log(-np.expm1(-differences))]


def _make_elementwise_link(scalar_function: ScalarFunction) -> Callable[[int], Function]:
    return lambda output_count: Elementwise(scalar_function, output_count)


#: These objectives predict a class or class probabilities, so they are supported only for classifiers.
CLASSIFIER_ONLY_OBJECTIVES = ("binary:hinge", "multi:softmax", "multi:softprob")
LOGISTIC_OBJECTIVES = ("binary:logistic", "reg:logistic")
#: A `Booster` with one of these objectives predicts probabilities.
PROBABILITY_OBJECTIVES = (*LOGISTIC_OBJECTIVES, "multi:softprob")
#: A `Booster` with one of these may be a classifier whose margin is a logit. A custom objective is saved as the first.
AMBIGUOUS_OBJECTIVES = ("reg:squarederror", "reg:logistic")
_LOG_LINK_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")
_IDENTITY_OBJECTIVES = """
    reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror binary:logitraw
    rank:pairwise rank:ndcg rank:map multi:softmax multi:softprob
"""
OBJECTIVES = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES.split(), Objective()),
    **dict.fromkeys(LOGISTIC_OBJECTIVES, Objective(_make_elementwise_link(SIGMOID), logit)),
    **dict.fromkeys(_LOG_LINK_OBJECTIVES, Objective(_make_elementwise_link(EXP), np.log)),
    "binary:hinge": Objective(_make_elementwise_link(_STEP)),
    "reg:quantileerror": Objective(_build_quantile_link),
    "reg:expectileerror": Objective(_build_expectile_link, _compute_expectile_margins),
}
