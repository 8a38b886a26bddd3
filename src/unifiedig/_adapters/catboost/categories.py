"""CatBoost's category hashes, and the target statistics (CTRs) that are looked up by hash."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._adapters.catboost.city_hash import compute_city_hash
from unifiedig._adapters.catboost.flatbuffers import CtrFeature, CtrTable
from unifiedig._inputs.category_codes import factorize_column
from unifiedig._ir import Array, Column, ColumnError
from unifiedig._solvers.trees.oblivious.hashes import HASH_MULTIPLIER


def get_category_names(column: Column, column_index: int) -> tuple[list[str], Array]:
    """Return CatBoost's names for the distinct values of `column`, and each row's index into them."""
    values, inverse = factorize_column(column)
    if inverse.min() < 0:
        raise ColumnError(
            column_index, "holds a missing value, which CatBoost rejects as a category; fill it in as in training."
        )
    return [value if isinstance(value, str) else _format_category(value, column_index) for value in values], inverse


def to_category_column(column: Column, column_index: int) -> Any:
    """Return `column` if CatBoost accepts its dtype, or else its category names. CatBoost rejects all floats."""
    categories = column.categories if isinstance(column, pd.Categorical) else np.asarray(column)
    if pd.api.types.infer_dtype(categories) in ("string", "bytes", "integer", "boolean"):
        return column
    names, inverse = get_category_names(column, column_index)
    return np.array(names, object)[inverse]


def _format_category(value: Any, column_index: int) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Real | np.bool_) and float(value).is_integer():
        return str(int(value))  # type: ignore[arg-type]
    raise ColumnError(column_index, f"holds {value!r}, but a CatBoost category is text or an integer; convert it.")


def hash_categories(column: Column, column_index: int) -> Array:
    """Encode `column` as CatBoost's hashes, which are signed 32-bit integers."""
    names, inverse = get_category_names(column, column_index)
    hashes = np.array([compute_city_hash(name.encode()) for name in names], np.uint64)
    return hashes.astype(np.int32)[inverse].astype(float)


def find_table_entries(keys: Array, hashes: Array) -> Array:
    """Return the index of each category hash in a table's sorted `keys`, or `len(keys)` if it is absent."""
    query_keys = HASH_MULTIPLIER * (HASH_MULTIPLIER * hashes.astype(np.int64).view(np.uint64))
    indices = keys.searchsorted(query_keys)
    return np.where(keys.take(indices, mode="clip") == query_keys, indices, len(keys))


def compute_statistic_bins(statistic: CtrFeature, table: CtrTable) -> Array:
    """Return the number of borders that `statistic` exceeds, for each table entry and then for an unseen category."""
    counts = np.vstack([table.counts, np.zeros(table.counts.shape[1], table.counts.dtype)])
    kind = statistic.base.kind
    border = statistic.target_border
    if kind == "Mean":
        target_count, total = counts.T
    elif kind == "Counter":
        target_count = counts[:, 0]
        total = table.total
    else:
        target_count = counts[:, border] if kind == "Buckets" else counts[:, border + 1 :].sum(axis=1)
        total = counts.sum(axis=1)
    prior_numerator, prior_denominator, shift, scale = statistic.constants
    value = ((np.float32(target_count) + prior_numerator) / (np.float32(total) + prior_denominator) + shift) * scale
    return statistic.borders.searchsorted(value).astype(np.uint8)
