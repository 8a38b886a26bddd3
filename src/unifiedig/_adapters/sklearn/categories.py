"""Native categorical features of scikit-learn's trees and histogram gradient boosting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.fitted import drop_column_names, get_feature_names
from unifiedig._inputs.category_codes import FittedCategoryEncoder, find_set_bits
from unifiedig._inputs.columns import NUMERIC_KINDS, apply_column_names, to_float_column
from unifiedig._inputs.native_input import CategoryConverter, to_native_input
from unifiedig._ir import Array, Column, Table, to_dense
from unifiedig._ir.model import MissingMarker

#: Values of a node's `split_kind`: the left categories are stored in a bitset, or are derived from a hash.
_SPLIT_KIND_BITSET = 1
_SPLIT_KIND_HASH = 2


def has_categories(model: BaseEstimator) -> bool:
    return bool(np.any(getattr(model, "is_categorical_", None)))


class NativeCategories:
    """The categorical columns of a fitted model and their encoders. It is empty if the model has none."""

    def __init__(self, model: BaseEstimator) -> None:
        self.mask: Array = model.is_categorical_ if has_categories(model) else np.zeros(model.n_features_in_, bool)
        self._names = get_feature_names(model)
        column_indices = np.flatnonzero(self.mask).tolist()
        fitted_categories = model._preprocessor.transformers_[0][1].categories_ if column_indices else []
        # The encoder lists NaN last if it occurred in training. None is an ordinary category.
        non_nan_categories = [
            [category for category in categories.tolist() if category == category] for categories in fitted_categories
        ]
        self.encoders = {
            j: FittedCategoryEncoder(categories)
            for j, categories in zip(column_indices, non_nan_categories, strict=True)
        }
        self._converters: dict[int, CategoryConverter] = {
            j: _to_object_column if categories.dtype.kind not in NUMERIC_KINDS else _to_numeric_column
            for j, categories in zip(column_indices, fitted_categories, strict=True)
        }
        self.missing_marker = infer_missing_marker(list_last_categories(fitted_categories)) or "nan"

    def to_native_input(self, table: Table) -> Table:
        """Convert `table` to the input that the model's prediction methods accept."""
        frame = to_native_input(to_dense(table), self._converters)
        return apply_column_names(frame, self._names) if self._names else drop_column_names(frame)


def list_last_categories(fitted_categories: Sequence[Array]) -> list[Any]:
    """Return the last categories of each text column of an encoder, which is where it sorts None and NaN."""
    text_columns = [categories for categories in fitted_categories if categories.dtype == object]
    return [category for categories in text_columns for category in categories[-2:]]


def infer_missing_marker(fitted_values: Sequence[Any]) -> MissingMarker | None:
    """Return "none" or "both" by the missing values among `fitted_values`, or None if they do not include None."""
    if not any(value is None for value in fitted_values):
        return None
    return "both" if any(value is not None and pd.isna(value) for value in fitted_values) else "none"


def _to_object_column(column: Column, column_index: int) -> Any:
    """Cast to object: a text column of only missing values has a numeric dtype, which the encoder rejects."""
    return np.asarray(column, object) if column.dtype.kind in NUMERIC_KINDS else column


def _to_numeric_column(column: Column, column_index: int) -> Any:
    return to_float_column(column, column_index) if column.dtype == object else column


def read_left_categories(tree: BaseEstimator, root: int) -> dict[int, Array]:
    """Return the category codes that go left at each categorical split of a `tree_`, by node index plus `root`."""
    bitsets = tree._left_cat_bitset
    category_counts = tree._n_categories[tree.feature.clip(0)]
    left_codes = {
        root + node: find_set_bits(bitsets[node])
        for node in np.flatnonzero(tree.split_kind == _SPLIT_KIND_BITSET).tolist()
    }
    for node in np.flatnonzero(tree.split_kind == _SPLIT_KIND_HASH).tolist():
        codes = np.arange(category_counts[node], dtype=np.uint32)
        left_codes[root + node] = np.flatnonzero(_hash_codes(codes ^ bitsets[node, 0]) & 1)
    return left_codes


def _hash_codes(x: Array) -> Array:
    """Apply the hash that scikit-learn uses, Chris Wellons' lowbias32."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16
