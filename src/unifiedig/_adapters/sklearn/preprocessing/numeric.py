"""Parsers of the transformers that are functions of numbers."""

from collections.abc import Callable
from itertools import combinations, combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.preprocessing._data import BOUNDS_THRESHOLD

from unifiedig._adapters.sklearn.preprocessing.effects import FunctionEffect, Recoding, TrajectoryKind
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf
from unifiedig._adapters.sklearn.smooth import build_kernel
from unifiedig._ir import Array, Matrix, UnsupportedModelError
from unifiedig._ir.functions import scalar_functions
from unifiedig._ir.functions.affine import Affine, make_scaling, make_selection
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import Elementwise, ScalarFunction
from unifiedig._ir.functions.mixing import Monomials, Normalize


def _build_scaling_effect(
    column_count: int, slope: Any, shift: Any, limits: tuple[float, float] | None = None
) -> Recoding | FunctionEffect:
    if limits is None:
        return Recoding(np.arange(column_count), slope, shift)
    clip = Elementwise(scalar_functions.build_clip(*limits), column_count)
    return FunctionEffect(chain(make_scaling(slope, shift, column_count), clip), TrajectoryKind.MONOTONE)


def _build_standardization(column_count: int, center: Any, scale: Any) -> Recoding:
    """Return the recoding ``(x - center) / scale``. Either parameter may be None."""
    slope = 1.0 if scale is None else 1 / scale.astype(float)
    return Recoding(np.arange(column_count), slope, 0.0 if center is None else -center * slope)


def _parse_standard_scaler(scaler: BaseEstimator, column_count: int) -> Recoding:
    return _build_standardization(column_count, scaler.mean_ if scaler.with_mean else None, scaler.scale_)


def _parse_min_max_scaler(scaler: BaseEstimator, column_count: int) -> Recoding | FunctionEffect:
    return _build_scaling_effect(
        column_count, scaler.scale_, scaler.min_, scaler.feature_range if scaler.clip else None
    )


def _parse_max_abs_scaler(scaler: BaseEstimator, column_count: int) -> Recoding | FunctionEffect:
    return _build_scaling_effect(column_count, 1 / scaler.scale_.astype(float), 0.0, (-1, 1) if scaler.clip else None)


def _parse_power_transformer(transformer: BaseEstimator, column_count: int) -> FunctionEffect:
    is_box_cox = transformer.method == "box-cox"
    build_function = scalar_functions.build_box_cox if is_box_cox else scalar_functions.build_yeo_johnson
    powers = Columnwise([build_function(float(power)) for power in transformer.lambdas_])
    if not transformer.standardize:
        return FunctionEffect(powers, TrajectoryKind.MONOTONE)
    scaler = _parse_standard_scaler(transformer._scaler, column_count)
    scaling = make_scaling(scaler.slope, scaler.shift, column_count)
    return FunctionEffect(chain(powers, scaling), TrajectoryKind.MONOTONE)


def _parse_quantile_transformer(transformer: BaseEstimator, column_count: int) -> FunctionEffect:
    quantiles = transformer.quantiles_.astype(float)
    ranks = transformer.references_
    if transformer.output_distribution == "normal":
        functions = [scalar_functions.build_normal_quantile(knots, ranks, BOUNDS_THRESHOLD) for knots in quantiles.T]
    else:
        functions = [scalar_functions.build_uniform_quantile(knots, ranks) for knots in quantiles.T]
    return FunctionEffect(
        Columnwise(functions, is_discontinuous=True), TrajectoryKind.MONOTONE, extremes=quantiles[[0, -1]]
    )


def _parse_spline_transformer(transformer: BaseEstimator, column_count: int) -> FunctionEffect:
    basis_count = transformer.n_features_out_ // column_count
    bases = [
        scalar_functions.build_spline_basis(spline, transformer.extrapolation, basis_count)
        for spline in transformer.bsplines_
    ]
    return FunctionEffect(Columnwise(bases, basis_count), TrajectoryKind.CURVED)


def _parse_projection(transformer: BaseEstimator, column_count: int) -> FunctionEffect:
    return FunctionEffect(Affine(transformer.components_.T), TrajectoryKind.MIXED)


def _parse_pca(pca: BaseEstimator, column_count: int) -> FunctionEffect:
    weights = pca.components_.T.astype(float)
    if pca.whiten:
        scale = np.sqrt(pca.explained_variance_)
        weights = weights / np.maximum(scale, np.finfo(scale.dtype).eps)
    return FunctionEffect(Affine(weights, -pca.mean_ @ weights), TrajectoryKind.MIXED)


def _build_affine_parser(get_weights: Callable[[Any], Matrix]) -> Callable[[Any, int], FunctionEffect]:
    """Return the parser of an affine step with these weights. Its shift is its output at zero."""

    def parse_step(step: BaseEstimator, column_count: int) -> FunctionEffect:
        shift = np.asarray(Leaf("", step).transform(np.zeros((1, column_count))))
        return FunctionEffect(Affine(get_weights(step), shift), TrajectoryKind.MIXED)

    return parse_step


def _compute_factor_weights(analysis: Any) -> Array:
    loadings = analysis.components_.astype(float)
    scaled = loadings / analysis.noise_variance_
    return np.linalg.solve(np.eye(len(loadings)) + scaled @ loadings.T, scaled).T


def _compute_pooling_weights(clusters: Any) -> Matrix:
    if clusters.pooling_func is not np.mean:
        raise UnsupportedModelError
    members = make_selection(clusters.labels_, clusters.labels_.max() + 1).weights.T
    return members / np.bincount(clusters.labels_)


def _parse_polynomial_features(features: Any, column_count: int) -> FunctionEffect:
    """Rebuild the exponents as a sparse matrix, since `powers_` is dense (terms, columns)."""
    min_degree, max_degree = features.degree if np.ndim(features.degree) else (0, features.degree)
    list_combinations = combinations if features.interaction_only else combinations_with_replacement
    degrees = [0] * features.include_bias + list(range(max(min_degree, 1), max_degree + 1))
    terms = [term for degree in degrees for term in list_combinations(range(column_count), degree)]
    factors = [column for term in terms for column in term]
    term_indices = np.arange(len(terms)).repeat([len(term) for term in terms])
    powers = sparse.coo_array((np.ones(len(factors), int), (term_indices, factors)), shape=(len(terms), column_count))
    return FunctionEffect(Monomials(powers), TrajectoryKind.CURVED)


def _parse_rbf_sampler(sampler: BaseEstimator, column_count: int) -> FunctionEffect:
    phases = Affine(sampler.random_weights_, sampler.random_offset_)
    count = sampler.n_components
    cosines = Elementwise(scalar_functions.NON_MONOTONE[np.cos], count)
    return FunctionEffect(chain(phases, cosines, make_scaling((2 / count) ** 0.5, 0.0, count)), TrajectoryKind.CURVED)


def _parse_nystroem(step: BaseEstimator, column_count: int) -> FunctionEffect:
    explicit = {name: value for name, value in step.get_params().items() if value is not None}
    parameters = {"gamma": 1 / column_count, "degree": 3, "coef0": 1} | (step.kernel_params or {}) | explicit
    if step.kernel == "precomputed":
        raise UnsupportedModelError
    kernel = build_kernel(step.kernel, step.components_, parameters["gamma"], parameters["degree"], parameters["coef0"])
    return FunctionEffect(chain(kernel, Affine(step.normalization_.T)), TrajectoryKind.CURVED)


def _parse_kernel_pca(pca: BaseEstimator, column_count: int) -> FunctionEffect:
    """Fold the centering of each kernel row, which is linear, into the weights."""
    if pca.kernel == "precomputed":
        raise UnsupportedModelError
    weights = pca.eigenvectors_ / np.sqrt(np.where(pca.eigenvalues_ == 0, np.inf, pca.eigenvalues_))
    shift = (pca._centerer.K_fit_all_ - pca._centerer.K_fit_rows_) @ weights
    similarities = build_kernel(pca.kernel, pca.X_fit_, pca.gamma_, pca.degree, pca.coef0)
    return FunctionEffect(chain(similarities, Affine(weights - weights.mean(axis=0), shift)), TrajectoryKind.CURVED)


_NORM_ORDERS = {"l1": 1, "l2": 2, "max": np.inf}
#: Zero stays zero and counts from one up become ``1 + log(count)``; a straight line joins the two.
_SUBLINEAR = ScalarFunction(
    "log", lambda x: np.minimum(x, 1) + np.log(np.maximum(x, 1)), lambda x, y: 1 / np.maximum(x, 1)
)


def _parse_tfidf_transformer(transformer: BaseEstimator, column_count: int) -> FunctionEffect:
    damped = [Elementwise(_SUBLINEAR, column_count)] if transformer.sublinear_tf else []
    weighted = chain(*damped, make_scaling(getattr(transformer, "idf_", 1.0), 0.0, column_count))
    if transformer.norm is None:
        return FunctionEffect(weighted, TrajectoryKind.MONOTONE)
    normalization = Normalize(_NORM_ORDERS[transformer.norm], column_count)
    return FunctionEffect(chain(weighted, normalization), TrajectoryKind.CURVED, is_normalizing=True)


def _parse_normalizer(normalizer: BaseEstimator, column_count: int) -> FunctionEffect:
    normalization = Normalize(_NORM_ORDERS[normalizer.norm], column_count)
    return FunctionEffect(normalization, TrajectoryKind.CURVED, is_normalizing=True)


def parse_numpy_function(
    function: Callable[..., Any] | None, column_count: int, arguments: Any = None
) -> Recoding | FunctionEffect:
    """Return the effect of a unary NumPy function. `arguments` are the `kw_args` of a `FunctionTransformer`."""
    if function is None or (not arguments and function in (np.asarray, np.array, np.positive, np.negative)):
        return Recoding(np.arange(column_count), -1.0 if function is np.negative else 1.0)
    for supported, trajectory_kind in [
        (scalar_functions.MONOTONE, TrajectoryKind.MONOTONE),
        (scalar_functions.NON_MONOTONE, TrajectoryKind.CURVED),
    ]:
        if not arguments and isinstance(function, np.ufunc) and function in supported:
            return FunctionEffect(Elementwise(supported[function], column_count), trajectory_kind)
    raise UnsupportedModelError


_WEIGHT_GETTERS: dict[str, Callable[[Any], Matrix]] = {
    "FactorAnalysis": _compute_factor_weights,
    "FeatureAgglomeration": _compute_pooling_weights,
    "LinearDiscriminantAnalysis": lambda step: step.scalings_[:, : step._max_components],
    "PLSSVD": lambda step: step.x_weights_ / step._x_std[:, None],
    **dict.fromkeys(["CCA", "PLSCanonical", "PLSRegression"], lambda step: step.x_rotations_ / step._x_std[:, None]),
    **dict.fromkeys(["FastICA", "NeighborhoodComponentsAnalysis"], lambda step: step.components_.T),
}
PARSERS = {
    "StandardScaler": _parse_standard_scaler,
    "RobustScaler": lambda scaler, column_count: _build_standardization(column_count, scaler.center_, scaler.scale_),
    "MinMaxScaler": _parse_min_max_scaler,
    "MaxAbsScaler": _parse_max_abs_scaler,
    "SelectorMixin": lambda selector, column_count: Recoding(selector.get_support(indices=True)),
    "PowerTransformer": _parse_power_transformer,
    "QuantileTransformer": _parse_quantile_transformer,
    "SplineTransformer": _parse_spline_transformer,
    "PolynomialFeatures": _parse_polynomial_features,
    "Normalizer": _parse_normalizer,
    "TfidfTransformer": _parse_tfidf_transformer,
    "FunctionTransformer": lambda step, column_count: parse_numpy_function(step.func, column_count, step.kw_args),
    "RBFSampler": _parse_rbf_sampler,
    "Nystroem": _parse_nystroem,
    "KernelPCA": _parse_kernel_pca,
    **{name: _build_affine_parser(get_weights) for name, get_weights in _WEIGHT_GETTERS.items()},
    **dict.fromkeys(["PCA", "IncrementalPCA"], _parse_pca),
    **dict.fromkeys(["TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection"], _parse_projection),
}
