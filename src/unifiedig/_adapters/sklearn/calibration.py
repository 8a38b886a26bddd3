"""Adapter for `CalibratedClassifierCV`: the mean, over folds, of a calibration function of each fold's scores."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import logit
from sklearn.base import BaseEstimator

from unifiedig._adapters.class_links import TO_BOTH_CLASSES
from unifiedig._adapters.sklearn.fitted import require_fitted
from unifiedig._adapters.sklearn.members import (
    append_functions,
    combine_members,
    create_method_caller,
    translate_response,
)
from unifiedig._inputs.columns import take_rows
from unifiedig._inputs.compose import build_weighted_sum
from unifiedig._ir import EPS64, AdapterContext, Array, Function, Points, Table, TableModel
from unifiedig._ir.functions.affine import Affine, Identity, make_scaling, make_selection
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import SIGMOID, Elementwise, ScalarFunction
from unifiedig._ir.functions.mixing import ProbabilityNormalize
from unifiedig._ir.functions.probability import Softmax
from unifiedig._ir.functions.scalar_functions import build_piecewise_linear

#: Calibration prefers probabilities to scores, and converts them to logits unless `method="isotonic"`.
_RESPONSE_METHODS = ("predict_proba", "decision_function")
#: Isotonic outputs below this value are treated as zero with rounding error.
_ZERO_TOLERANCE = 1e-12


def translate_calibrated(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    folds = [_translate_fold(fold, context) for fold in model.calibrated_classifiers_]
    mean = build_weighted_sum(np.full(len(folds), 1 / len(folds)), len(model.classes_))
    return combine_members(model, "predict_proba", folds, mean)


def _translate_fold(fold: BaseEstimator, context: AdapterContext) -> TableModel:
    method = next(method for method in _RESPONSE_METHODS if hasattr(fold.estimator, method))
    member = translate_response(fold.estimator, method, context)
    output_count = member.function.n_outputs
    class_count = len(fold.classes)
    if method == "predict_proba":
        member = _to_calibrator_input(member, fold)
    if fold.method == "temperature":
        to_class_scores = Affine([[-1, 1]]) if output_count == 1 else Identity(output_count)
        inverse_temperature = float(fold.calibrators[0].beta_)
        return append_functions(
            member,
            to_class_scores,
            make_scaling(inverse_temperature, 0.0, to_class_scores.n_outputs),
            Softmax(to_class_scores.n_outputs),
        )
    calibration = _build_calibration(fold.method, fold.calibrators)
    if class_count == 2:
        return append_functions(member, calibration, TO_BOTH_CLASSES)
    # A fold may have seen only some of the classes.
    class_indices = np.searchsorted(fold.classes, fold.estimator.classes_)
    return append_functions(
        member,
        calibration,
        Affine(make_selection(class_indices, class_count).weights.T),
        ProbabilityNormalize(class_count, is_discontinuous=fold.method == "isotonic"),
    )


def _to_calibrator_input(member: TableModel, fold: BaseEstimator) -> TableModel:
    """Append the conversion from the probabilities of `member` to the inputs of the fold's calibrators."""
    if fold.method != "temperature" and member.function.n_outputs == 2:
        member = append_functions(member, make_selection([1], 2))
    output_count = member.function.n_outputs
    if fold.method == "isotonic":
        return member
    clipper = _ProbabilityClipper(member, fold.estimator)
    member = replace(member, encoding=replace(member.encoding, binder=clipper.bind))
    to_logits = clipper.build_log_odds() if fold.method == "sigmoid" else clipper.build_log()
    return append_functions(member, Elementwise(to_logits, output_count))


class _ProbabilityClipper:
    """Clips probabilities to ``[eps, 1 - eps]``, where `eps` is that of the dtype that `predict_proba` returns.

    That dtype depends on the estimator, its preprocessing and the input's dtype, which is unknown at translation.
    `bind` therefore measures it on the background.
    """

    def __init__(self, member: TableModel, estimator: BaseEstimator) -> None:
        self._encoding = member.encoding
        self._predict_proba = create_method_caller(estimator, "predict_proba", member)
        self._eps = EPS64

    def bind(self, background: Table) -> Callable[[Table], Points]:
        """Set `eps`, and return the member's bound encoder."""
        encode = self._encoding.bind(background).apply
        row = take_rows(background, slice(1))
        self._encoding.apply(row)  # Unlike the library's error, this one names an invalid column.
        self._eps = float(np.finfo(self._predict_proba(row).dtype).eps)
        return encode

    def _clip_probabilities(self, p: Array) -> Array:
        return p.clip(self._eps, 1 - self._eps)

    def build_log(self) -> ScalarFunction:
        def compute_derivative(p: Array, y: Array) -> Array:
            return (p > self._eps) / self._clip_probabilities(p)

        return ScalarFunction(
            "log", lambda p: np.log(self._clip_probabilities(p)), compute_derivative, length_scale=0.0, has_kinks=True
        )

    def build_log_odds(self) -> ScalarFunction:
        def compute_derivative(p: Array, y: Array) -> Array:
            clipped = self._clip_probabilities(p)
            return (p == clipped) / (clipped * (1 - clipped))

        return ScalarFunction(
            "logit", lambda p: logit(self._clip_probabilities(p)), compute_derivative, length_scale=0.0, has_kinks=True
        )


def _build_isotonic(calibrator: BaseEstimator) -> ScalarFunction:
    """Build the function of a fitted `IsotonicRegression`.

    A score that rounding moves just past a knot still maps to zero, because a row of all zeros means equal
    probabilities.
    """
    interpolant = build_piecewise_linear(calibrator.X_thresholds_, calibrator.y_thresholds_)

    def compute_value(x: Array) -> Array:
        y = interpolant.value(x)
        return y * (y > _ZERO_TOLERANCE)

    return replace(interpolant, value=compute_value)


def _build_calibration(method: str, calibrators: list[BaseEstimator]) -> Function:
    if method == "isotonic":
        return Columnwise([_build_isotonic(calibrator) for calibrator in calibrators], is_discontinuous=True)
    slopes, shifts = -np.array([(calibrator.a_, calibrator.b_) for calibrator in calibrators], float).T
    return chain(make_scaling(slopes, shifts, len(slopes)), Elementwise(SIGMOID, len(slopes)))
