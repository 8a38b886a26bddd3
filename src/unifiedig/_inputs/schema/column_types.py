"""The two kinds of column in a `TableSchema`."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._inputs.columns import to_float_column
from unifiedig._ir import Array, Column


@dataclass(frozen=True)
class NumericColumn:
    """A column that is interpolated along a path. Missing values are encoded as NaN."""

    dtype: Any
    #: Decode to the nearest integer, in `dtype`. Otherwise an integer column is decoded as floats.
    is_rounded: bool = False

    def extend(self, column: Column) -> Self:
        return self

    def encode(self, column: Column, column_index: int) -> Array:
        return to_float_column(column, column_index)

    def decode(self, values: Array) -> Any:
        dtype = self.dtype
        if self.is_rounded:
            values = np.rint(values)
        elif dtype.kind != "f":
            dtype = np.dtype(float) if isinstance(dtype, np.dtype) else pd.Float64Dtype()
        return values.astype(dtype, copy=False) if isinstance(dtype, np.dtype) else pd.array(values, dtype)

    def can_represent(self, values: Array) -> Array:
        """Return the mask of the encoded `values` that rounding leaves unchanged."""
        if not self.is_rounded:
            return np.ones(len(values), bool)
        is_nullable = not isinstance(self.dtype, np.dtype)
        limits = np.iinfo(self.dtype.numpy_dtype if is_nullable else self.dtype)
        is_in_range = (values >= limits.min) & (values <= limits.max)
        return ((values == np.rint(values)) & is_in_range) | (is_nullable & np.isnan(values))


@dataclass(frozen=True)
class CategoricalColumn:
    """A column that switches at the midpoint of a path. A value is encoded as its index in `categories`.

    Any object can be a category: text, a date, an array. None and NaN are two different categories.
    """

    dtype: Any
    #: Maps each category's hash key to the category, in the order of the codes.
    categories: dict[Hashable, Any] = field(default_factory=dict)

    def extend(self, column: Column) -> Self:
        """Return a column type that can also encode `column`. Existing codes are unchanged."""
        keys, values, _ = _factorize(column)
        added = {key: value for key, value in zip(keys, values, strict=True) if key not in self.categories}
        return replace(self, categories=self.categories | added) if added else self

    def encode(self, column: Column, column_index: int) -> Array:
        keys, _, inverse = _factorize(column)
        return np.array([self._codes[key] for key in keys], float)[inverse]

    def decode(self, values: Array) -> Any:
        return self._typed_categories.take(values.astype(int))

    def can_represent(self, values: Array) -> Array:
        return np.ones(len(values), bool)

    @cached_property
    def _codes(self) -> dict[Hashable, int]:
        return {key: code for code, key in enumerate(self.categories)}

    @cached_property
    def _typed_categories(self) -> Any:
        """The categories as an array of `dtype` if that holds them all unchanged, else of an inferred dtype."""
        objects = np.fromiter(self.categories.values(), object, len(self.categories))
        dtype = self.dtype
        if dtype == np.dtype(object):
            return objects
        categories = pd.Series(objects, dtype=object)
        typed = categories.infer_objects()
        with suppress(TypeError, ValueError, OverflowError):
            if isinstance(dtype, pd.CategoricalDtype):
                unseen = [value for value in categories.dropna() if value not in dtype.categories]
                dtype = pd.CategoricalDtype([*dtype.categories, *unseen], dtype.ordered) if unseen else dtype
            cast = categories.astype(dtype)
            if cast.isna().equals(categories.isna()) and cast.dropna().tolist() == categories.dropna().tolist():
                typed = cast
        return typed.to_numpy() if isinstance(typed.dtype, np.dtype) else typed.array


def _factorize(column: Column) -> tuple[list[Hashable], list[Any], Array]:
    """Return hash keys and values that cover `column`, and each row's index into those two lists."""
    objects = pd.Series(column, dtype=object if column.dtype == object else None).to_numpy(object)
    try:
        inverse, uniques = pd.factorize(objects)
    except TypeError:  # Arrays, lists and dicts are not hashable.
        values = [np.nan if value is not None and pd.isna(value) is True else value for value in objects]
        return [_compute_hash_key(value) for value in values], values, np.arange(len(values))

    values = list(uniques)
    missing = np.flatnonzero(inverse < 0)
    is_none = np.array([value is None for value in objects[missing]], bool)
    for rows, marker in (missing[is_none], None), (missing[~is_none], np.nan):
        if len(rows):
            inverse[rows] = len(values)
            values.append(marker)
    return [_compute_hash_key(value) for value in values], values, inverse


def _compute_hash_key(value: Any) -> Hashable:
    """Return a key that is equal for equal values, including NaN and unhashable containers."""
    if isinstance(value, np.ndarray):
        content = _compute_hash_key(value.tolist()) if value.dtype == object else value.tobytes()
        return np.ndarray, value.dtype, value.shape, content
    if isinstance(value, list | tuple):
        return type(value), *map(_compute_hash_key, value)
    if isinstance(value, Mapping):
        return type(value), _compute_hash_key(list(value.items()))
    if isinstance(value, set):
        return set, frozenset(value)
    if isinstance(value, float) and np.isnan(value):
        return float, "nan"
    # The schema holds a reference to the value, so its id is not reused.
    identity: Hashable = (type(value).__name__, id(value))
    return value if isinstance(value, Hashable) else identity
