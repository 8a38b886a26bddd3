"""The inverses of the transformers that a regressor's target goes through."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.preprocessing.effects import Recoding
from unifiedig._adapters.sklearn.preprocessing.formula import trace_formula
from unifiedig._adapters.sklearn.preprocessing.lineage import create_source_lineage
from unifiedig._adapters.sklearn.preprocessing.parsers import get_parsed_class_name
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, Part, Sequential
from unifiedig._ir import Array, Function, UnsupportedModelError
from unifiedig._ir.functions import scalar_functions
from unifiedig._ir.functions.affine import Affine, Identity, make_scaling
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import Elementwise

#: An affine map is recovered from its values at zero and at this distance, so a large shift loses no precision.
_PROBE_DISTANCE = 2.0**60
#: A custom inverse is tested on magnitudes between this and its reciprocal, and must agree within `_RTOL`.
_MAX_MAGNITUDE = 1e9
_RTOL = 1e-5
_TEST_ELEMENTS = 4096
_MIN_POINTS = 32


def parse_inverse(part: Part, column_count: int) -> Function:
    """Return the function that `inverse_transform` of `part` applies to `column_count` columns."""
    if isinstance(part, Sequential):
        function: Function = Identity(column_count)
        for member in reversed(part.parts):
            function = chain(function, parse_inverse(member, function.n_outputs))
        return function
    parser = _PARSERS.get(get_parsed_class_name(part.transformer) or "")
    try:
        if parser is None:
            raise UnsupportedModelError("is not a transformer whose inverse can be parsed")
        return parser(part.transformer, column_count)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"This TransformedTargetRegressor has no exact solver, because its {type(part.transformer).__name__} "
            f"{error}. Explain its regressor_ on the transformed scale, or pass fallback='finite_difference' if that "
            "is smooth or fallback='tree_numeric' if it is made of trees."
        ) from None


def _invert_scaler(transformer: BaseEstimator, column_count: int) -> Function:
    shift, image = np.asarray(transformer.inverse_transform(np.outer([0, _PROBE_DISTANCE], np.ones(column_count))))
    return make_scaling((image - shift) / _PROBE_DISTANCE, shift, column_count)


def _invert_pca(pca: BaseEstimator, column_count: int) -> Function:
    images = np.asarray(pca.inverse_transform(np.eye(column_count + 1, column_count, -1) * _PROBE_DISTANCE))
    return Affine((images[1:] - images[0]) / _PROBE_DISTANCE, images[0])


def _invert_function_transformer(transformer: BaseEstimator, column_count: int) -> Function:
    inverse = partial(transformer.inverse_func or np.positive, **transformer.inv_kw_args or {})
    leaf = Leaf("transformer", transformer)
    traced = trace_formula(inverse, create_source_lineage(column_count), leaf, allows_poles=True)
    if traced is None or not (linear_inputs := traced.to_linear_inputs()).columns["slope"].all():
        raise UnsupportedModelError("has an inverse that is not plain arithmetic on columns")
    straight = Recoding(linear_inputs.columns["source"], linear_inputs.columns["slope"], linear_inputs.columns["shift"])
    function = chain(straight.as_function(column_count), linear_inputs.function)
    if not _match_inverse(function, inverse):
        raise UnsupportedModelError("has an inverse that treats real numbers differently from the tracing proxy")
    return function


def _match_inverse(function: Function, inverse: Callable[[Array], Any]) -> bool:
    """Return whether `function` equals `inverse` wherever that is finite. Uses a grid, as no predictions exist yet."""
    magnitudes = np.geomspace(1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE, max(_MIN_POINTS, _TEST_ELEMENTS // function.n_inputs))
    points = np.outer(np.r_[-magnitudes, magnitudes], np.ones(function.n_inputs))
    with np.errstate(all="ignore"):
        expected = np.asarray(inverse(points.copy()), float).reshape(len(points), -1)
        is_close = np.isclose(function(points), expected, rtol=_RTOL, atol=_RTOL)
    return bool((is_close | ~np.isfinite(expected)).all())


def _invert_power_transformer(transformer: BaseEstimator, column_count: int) -> Function:
    is_box_cox = transformer.method == "box-cox"
    build_function = (
        scalar_functions.build_inverse_box_cox if is_box_cox else scalar_functions.build_inverse_yeo_johnson
    )
    unscaled = _invert_scaler(transformer._scaler, column_count) if transformer.standardize else Identity(column_count)
    return chain(unscaled, Columnwise([build_function(float(power)) for power in transformer.lambdas_]))


def _invert_quantile_transformer(transformer: BaseEstimator, column_count: int) -> Function:
    is_normal = transformer.output_distribution == "normal"
    ranks = Elementwise(scalar_functions.NORMAL_CDF, column_count) if is_normal else Identity(column_count)
    interpolants = [
        scalar_functions.build_piecewise_linear(transformer.references_, quantiles)
        for quantiles in transformer.quantiles_.T
    ]
    return chain(ranks, Columnwise(interpolants, is_discontinuous=True))


_PARSERS = {
    **dict.fromkeys(["StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler"], _invert_scaler),
    "PCA": _invert_pca,
    "FunctionTransformer": _invert_function_transformer,
    "PowerTransformer": _invert_power_transformer,
    "QuantileTransformer": _invert_quantile_transformer,
}
