"""Adapters for multilayer perceptrons, kernel machines and quadratic discriminant analysis."""

from copy import copy
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.gaussian_process import kernels

from unifiedig._adapters.class_links import classify_zero_as_positive
from unifiedig._adapters.sklearn.fitted import build_numeric_model, create_predictor, require_fitted
from unifiedig._inputs.native_input import to_native_input
from unifiedig._ir import (
    AdapterContext,
    Array,
    Function,
    Matrix,
    RejectedModelError,
    TableModel,
    UnsupportedModelError,
    to_dense,
)
from unifiedig._ir.functions.affine import Affine, make_scaling
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, RELU, SIGMOID, TANH, Elementwise
from unifiedig._ir.functions.probability import SCORE_DIFFERENCE
from unifiedig._ir.functions.radial import GaussianKernel
from unifiedig._ir.functions.scalar_functions import LIBSVM_LOGIT, build_power

_ACTIVATIONS = {"logistic": SIGMOID, "relu": RELU, "tanh": TANH}
_FALLBACK_HINT = "Pass fallback='finite_difference' if it is smooth."


def _translate_mlp(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    layers: list[Function] = []
    for weights, bias in zip(model.coefs_, model.intercepts_, strict=True):
        if layers and model.activation != "identity":
            layers.append(Elementwise(_ACTIVATIONS[model.activation], len(weights)))
        layers.append(Affine(weights, bias))
    output_count = layers[-1].n_outputs
    if not is_classifier(model):
        if model.out_activation_ == "exp":
            layers.append(Elementwise(EXP, output_count))
        return build_numeric_model(model, chain(*layers))
    if len(model.classes_) < 2:
        raise ValueError("This MLPClassifier was fitted on one class, so it has no scores to compare; fit it on more.")
    # Saturated probabilities do not determine the logits, so verify against a copy without the output activation.
    logit_model = copy(model)
    logit_model.out_activation_ = "identity"
    predict_logits = create_predictor(logit_model, "predict_proba")
    translation = build_numeric_model(model, chain(*layers))
    return translation.replace_verifier(predict=lambda table: predict_logits(table)[:, -output_count:])


def build_kernel(name: Any, centers: Matrix, gamma: float, degree: float, coef0: float) -> Function:
    """Build the function from a point to its kernel value with each of `centers` (n_centers, n_features).

    `name`, `gamma`, `degree` and `coef0` are scikit-learn's kernel parameters.
    """
    if name == "linear":
        return Affine(centers.T)
    if name == "rbf":
        return GaussianKernel(centers, gamma)
    if name in ("poly", "polynomial", "sigmoid"):
        activation = TANH if name == "sigmoid" else build_power(float(degree))
        return chain(Affine(gamma * centers.T.astype(float), coef0), Elementwise(activation, centers.shape[0]))
    if name == "precomputed":
        raise RejectedModelError(
            "With kernel='precomputed' the model takes similarities instead of features. "
            "Fit it on the features with a named kernel."
        )
    raise UnsupportedModelError(f"No exact solver supports kernel={name!r}. {_FALLBACK_HINT}")


def reject_pairwise_classifier(model: BaseEstimator) -> None:
    """Raise `RejectedModelError` for a support vector classifier with more than two classes."""
    if is_classifier(model) and len(model.classes_) > 2:
        raise RejectedModelError(
            f"A multiclass {type(model).__name__} counts votes between pairs of classes, so it has no smooth score "
            "for each class. Fit OneVsRestClassifier(SVC()) or LinearSVC instead."
        )


def _translate_svm(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    reject_pairwise_classifier(model)
    if not len(model.support_):
        function: Function = Affine(np.zeros((model.shape_fit_[1], 1)), model.intercept_)
    else:
        kernel = build_kernel(model.kernel, model.support_vectors_, model._gamma, model.degree, model.coef0)
        function = chain(kernel, Affine(to_dense(model.dual_coef_).T, model.intercept_))
    logits = None
    if len(model._probA) and is_classifier(model):  # Platt's sigmoid was fitted.
        logits = chain(Affine([-model._probA], model._probB), Columnwise([LIBSVM_LOGIT], is_discontinuous=True))
    method = "decision_function" if hasattr(model, "decision_function") else "predict"
    # An SVM that was fitted on dense input rejects sparse input.
    prepare = to_native_input if model._sparse else lambda table: to_native_input(to_dense(table))
    predict_class = classify_zero_as_positive if is_classifier(model) else None
    return build_numeric_model(model, function, method, prepare=prepare, logits=logits, predict_class=predict_class)


def _translate_kernel_ridge(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    gamma = 1 / model.n_features_in_ if model.gamma is None else model.gamma
    kernel = build_kernel(model.kernel, model.X_fit_, gamma, model.degree, model.coef0)
    return build_numeric_model(model, chain(kernel, Affine(model.dual_coef_.reshape(kernel.n_outputs, -1))))


def _translate_gaussian_process(model: BaseEstimator, context: AdapterContext) -> TableModel:
    if not hasattr(model, "X_train_"):
        raise ValueError("model is an unfitted GaussianProcessRegressor; call its fit method before explaining it.")
    amplitude, length_scales, constant = _decompose_kernel(model.kernel_)
    if length_scales is None:
        raise UnsupportedModelError(
            f"No exact solver supports a Gaussian process without an RBF kernel. {_FALLBACK_HINT}"
        )
    alpha = model.alpha_.reshape(len(model.X_train_), -1) * model._y_train_std
    function = chain(
        make_scaling(1 / length_scales, 0, model.n_features_in_),
        GaussianKernel(model.X_train_ / length_scales, 0.5),
        Affine(amplitude * alpha, constant * alpha.sum(axis=0) + model._y_train_mean),
    )
    return build_numeric_model(model, function)


def _decompose_kernel(kernel: Any) -> tuple[float, Array | None, float]:
    """Write `kernel` as ``amplitude * RBF(length_scales) + constant`` and return those three terms.

    This holds between distinct sets of points, where a `WhiteKernel` is zero.
    """
    kernel_type = type(kernel)
    if kernel_type is kernels.RBF:
        return 1.0, np.asarray(kernel.length_scale, float), 0.0
    if kernel_type in (kernels.ConstantKernel, kernels.WhiteKernel):
        return 0.0, None, getattr(kernel, "constant_value", 0.0)
    if kernel_type in (kernels.Sum, kernels.Product):
        amplitude1, scales1, constant1 = _decompose_kernel(kernel.k1)
        amplitude2, scales2, constant2 = _decompose_kernel(kernel.k2)
        if scales1 is None or scales2 is None:
            length_scales = scales2 if scales1 is None else scales1
            if kernel_type is kernels.Sum:
                return amplitude1 + amplitude2, length_scales, constant1 + constant2
            return amplitude1 * constant2 + constant1 * amplitude2, length_scales, constant1 * constant2
    raise UnsupportedModelError(
        f"No exact solver supports a Gaussian process with the kernel {kernel}. {_FALLBACK_HINT}"
    )


def _translate_quadratic_discriminant(model: BaseEstimator, context: AdapterContext) -> TableModel:
    require_fitted(model)
    axes = [rotation / np.sqrt(scale) for rotation, scale in zip(model.rotations_, model.scalings_, strict=True)]
    shifts = [-mean @ class_axes for mean, class_axes in zip(model.means_, axes, strict=True)]
    whiten = Affine(np.hstack(axes), np.hstack(shifts))
    sums = sparse.block_diag([sparse.coo_array(np.full((class_axes.shape[1], 1), -0.5)) for class_axes in axes])
    intercepts = np.log(model.priors_) - [np.log(scale).sum() / 2 for scale in model.scalings_]
    scores = chain(whiten, Elementwise(build_power(2.0), whiten.n_outputs), Affine(sums, intercepts))
    return build_numeric_model(model, chain(scores, SCORE_DIFFERENCE) if len(axes) == 2 else scores)


ADAPTERS = {
    **dict.fromkeys(["MLPClassifier", "MLPRegressor"], _translate_mlp),
    **dict.fromkeys(["NuSVC", "NuSVR", "OneClassSVM", "SVC", "SVR"], _translate_svm),
    "GaussianProcessRegressor": _translate_gaussian_process,
    "KernelRidge": _translate_kernel_ridge,
    "QuadraticDiscriminantAnalysis": _translate_quadratic_discriminant,
}
