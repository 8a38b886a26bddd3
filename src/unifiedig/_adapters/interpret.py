"""interpret's explainable boosting machines: sums of lookup tables."""

from functools import partial
from typing import Any

import numpy as np

from unifiedig._adapters.sklearn.fitted import require_fitted
from unifiedig._inputs.category_codes import encode_table, factorize_column, take_dense_columns
from unifiedig._inputs.columns import NUMERIC_KINDS, apply_column_names, is_numeric, to_float_column
from unifiedig._ir import (
    AdapterContext,
    Array,
    Column,
    ColumnError,
    Encoding,
    Outputs,
    Points,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
    to_dense,
)
from unifiedig._ir.functions.affine import Identity
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, Elementwise
from unifiedig._ir.model import Offset
from unifiedig._solvers.trees.grids import LookupTable, build_lookup_forest

_CLASSIFIER_LINKS = ("logit", "mlogit")


def _translate_ebm(model: Any, context: AdapterContext) -> TableModel:
    require_fitted(model)
    if model.link_ not in ("identity", "log", *_CLASSIFIER_LINKS) or not model.term_features_:
        raise UnsupportedModelError(
            f"This {type(model).__name__} has no terms, or the link {model.link_!r}, which is not supported."
        )
    bias = np.atleast_1d(np.asarray(model.intercept_, float))
    output_count = len(bias)
    feature_count = len(model.feature_names_in_)
    lookup_tables = [
        _build_lookup_table(model, *term) for term in zip(model.term_features_, model.term_scores_, strict=True)
    ]
    forest, used_columns = build_lookup_forest(lookup_tables, feature_count, bias).drop_unused_columns()
    category_bins = {j: bins[0] for j, bins in enumerate(model.bins_) if bins and isinstance(bins[0], dict)}
    if any(bins != category_bins[j] for j in category_bins for bins in model.bins_[j]):
        raise UnsupportedModelError(
            f"This {type(model).__name__} groups a feature's categories in several ways, which is not supported."
        )
    encoders = {
        j: partial(_encode_categories, category_bins.get(j, {}))
        for j in range(feature_count)
        if j in category_bins or j not in used_columns
    }
    text_encoders = dict.fromkeys(range(feature_count), _parse_numbers) | encoders
    names = tuple(model.feature_names_in_)
    is_classification = model.link_ in _CLASSIFIER_LINKS
    link = Elementwise(EXP, output_count) if model.link_ == "log" else Identity(output_count)

    def call_library(method: str, table: Table, offsets: Array | None = None) -> Array:
        init_score = offsets[:, 0] if offsets is not None and output_count == 1 else offsets
        result = getattr(model, method)(apply_column_names(to_dense(table), names), init_score)
        return result.reshape(table.shape[0], -1)

    def encode_rows(table: Table) -> Points:
        codes = encode_table(to_dense(table), encoders if is_numeric(table) else text_encoders)
        return Points(take_dense_columns(codes, used_columns))

    predict = partial(call_library, "decision_function" if is_classification else "predict")
    labels = tuple(model.classes_.tolist()) if is_classification else None
    is_unnamed = names == tuple(f"feature_{j:04}" for j in range(feature_count))
    return TableModel(
        chain(forest, link),
        Encoding(encode_rows, used_columns, np.isin(used_columns, list(category_bins))),
        Verifier(
            predict,
            predict_proba=partial(call_library, "predict_proba") if is_classification else None,
            predict_scores=partial(call_library, "_predict_score"),
            predict_with_offset=predict,
        ),
        Outputs("scores" if is_classification else "regression", output_count, labels),
        feature_count,
        None if is_unnamed else names,
        offset=None if context.method else Offset(link),
    )


def _build_lookup_table(model: Any, features: tuple[int, ...], scores: Array) -> LookupTable:
    """Build the lookup table of one term.

    Each axis of `scores` has a bin for missing values, the feature's bins, and a bin for unseen categories, which
    is dropped for numeric features.
    """
    values = scores.reshape(*scores.shape[: len(features)], -1)
    edges = []
    for axis, feature in enumerate(features):
        resolutions = model.bins_[feature]
        bins = resolutions[min(len(resolutions), len(features)) - 1]
        if isinstance(bins, dict):
            edges.append(np.arange(values.shape[axis] - 1) + 0.5)
        else:
            edges.append(np.r_[-np.inf, bins])
            values = np.delete(values, -1, axis)
    return LookupTable(features, edges, values)


def _parse_numbers(column: Column, column_index: int) -> Array:
    """Return a continuous feature as float64. The library parses numbers that are stored as text."""
    if column.dtype.kind in NUMERIC_KINDS:
        return to_float_column(column, column_index)
    values, inverse = factorize_column(column)
    parsed = np.full(len(values) + 1, np.nan)
    for index, value in enumerate(values):
        try:
            parsed[index] = float(value)
        except (TypeError, ValueError):
            raise ColumnError(
                column_index, f"contains {value!r}; expected a number, as the feature is continuous."
            ) from None
    return parsed[inverse]


def _encode_categories(category_bins: dict[str, int], column: Column, column_index: int) -> Array:
    values, inverse = factorize_column(column)
    unseen = max(category_bins.values(), default=0) + 1
    return np.array([*(category_bins.get(_format_category(value), unseen) for value in values), 0], float)[inverse]


def _format_category(category: Any) -> str:
    """Return `category` as the string that interpret stores, in which 1, 1.0 and True are equal."""
    if isinstance(category, bool | float | np.bool_ | np.floating):
        return repr(float(category) + 0.0).removesuffix(".0")
    return str(category)


ADAPTERS = {
    f"{private}ExplainableBoosting{task}": _translate_ebm
    for private in ("", "DP")
    for task in ("Classifier", "Regressor")
}
