"""Chooses the form in which a booster receives the rows whose prediction verifies an explanation.

A booster takes milliseconds to parse a frame with categories, however short, and a tenth of that to predict on an array
of codes. A short table is therefore passed as its codes, once the library has been shown to read such a frame as the
same codes. Every other table is passed as a frame, so that each prediction tests the encoding too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.category_codes import (
    CategoryEncoder,
    FittedCategoryEncoder,
    build_categorical_input,
    encode_table,
)
from unifiedig._inputs.columns import iterate_columns, list_dtypes
from unifiedig._ir import Array, Matrix, Table

#: With more rows than this, parsing the frame is a small part of the call.
_MAX_SHORT_FRAME_ROWS = 8
#: A verification has at least this many rows, so that it combines the categories of different columns.
_MIN_PROBE_ROWS = 256
#: float64 may round an integer of this magnitude, which a library that casts straight to float32 rounds only once.
_MIN_ROUNDED_INTEGER = 2.0**53
#: The dtypes of the values in JSON. A field changes between them from request to request, so they form one schema.
_JSON_DTYPES = frozenset(map(np.dtype, (bool, np.int64, float, object)))


@dataclass(frozen=True)
class EncodedTable:
    """A table with the encoders of its categorical columns, by column index."""

    table: Table
    encoders: Mapping[int, CategoryEncoder]

    @cached_property
    def codes(self) -> Matrix:
        """The table as float64, with category codes."""
        return encode_table(self.table, self.encoders)


class BoosterReader(ABC):
    """Finds the categorical columns of tables for one booster."""

    #: A short frame is read once for its paths and once for each prediction, so the latest one is kept.
    _latest: EncodedTable | None = None

    @abstractmethod
    def get_encoders(self, table: Table) -> Mapping[int, CategoryEncoder]:
        """Return an encoder, by column index, for each column of `table` that holds categories."""

    def read_table(self, table: Table) -> EncodedTable:
        """Return `table`, which must not be modified afterwards, with its encoders."""
        latest = self._latest
        if latest is not None and latest.table is table:
            return latest
        encoded = EncodedTable(table, self.get_encoders(table))
        if is_short_frame(table):
            self._latest = encoded
        return encoded


class BoosterInput:
    """Converts tables for one booster, and records the dtypes for which its codes are verified."""

    def __init__(self, predict: Callable[[Table], Array]) -> None:
        """`predict` is the library's prediction on a frame or on an array of codes."""
        self._predict = predict
        self._agrees_by_schema: dict[Hashable, bool] = {}

    def convert_table(self, encoded: EncodedTable) -> Table:
        """Return the table of `encoded` in a form that the library takes."""
        table = encoded.table
        fitted = {j: encoder for j, encoder in encoded.encoders.items() if isinstance(encoder, FittedCategoryEncoder)}
        takes_codes = (
            fitted
            and is_short_frame(table)
            and _is_lossless(table, encoded.codes, fitted)
            and self._verify_schema(table, fitted)
        )
        return encoded.codes if takes_codes else build_categorical_input(table, encoded.encoders)

    def _verify_schema(self, table: pd.DataFrame, encoders: Mapping[int, FittedCategoryEncoder]) -> bool:
        """Return whether the library reads frames with the dtypes of `table` as `encoders` do."""
        schema = tuple(encoders), frozenset(map(_get_dtype_key, list_dtypes(table))) - _JSON_DTYPES
        if schema not in self._agrees_by_schema:
            probes = table, _build_probe(table, encoders)
            self._agrees_by_schema[schema] = all(self._compare_predictions(probe, encoders) for probe in probes)
        return self._agrees_by_schema[schema]

    def _compare_predictions(self, probe: pd.DataFrame, encoders: Mapping[int, FittedCategoryEncoder]) -> bool:
        try:
            expected = self._predict(build_categorical_input(probe, encoders))
            actual = self._predict(encode_table(probe, encoders))
        except Exception:  # The user's own rows then go to the library as a frame, and show any error that they cause.
            return False
        return np.array_equal(actual, expected)


def is_short_frame(table: Table) -> bool:
    return isinstance(table, pd.DataFrame) and len(table) <= _MAX_SHORT_FRAME_ROWS


def _get_dtype_key(dtype: Any) -> Hashable:
    """Return `dtype` without its categories, which differ between frames that are built for each request."""
    return (dtype.categories.dtype, dtype.ordered) if isinstance(dtype, pd.CategoricalDtype) else dtype


def _is_lossless(table: pd.DataFrame, codes: Array, encoders: Mapping[int, FittedCategoryEncoder]) -> bool:
    """Return False if `codes`, the encoded `table`, has an unseen category or a number that may have been rounded."""
    if np.abs(codes).max() < _MIN_ROUNDED_INTEGER:  # The maximum is NaN if any value is.
        return True
    is_missing = np.isnan(codes)
    return not (np.abs(codes) >= _MIN_ROUNDED_INTEGER).any() and all(
        pd.isna(column)[is_missing[:, j]].all() for j, column in enumerate(iterate_columns(table)) if j in encoders
    )


def _build_probe(table: pd.DataFrame, encoders: Mapping[int, FittedCategoryEncoder]) -> pd.DataFrame:
    """Repeat the rows of `table`, with every fitted category and a missing value in each categorical column."""
    row_count = max(_MIN_PROBE_ROWS, *(len(encoder.dtype.categories) + 1 for encoder in encoders.values()))
    probe = table.take(np.arange(row_count) % len(table)).reset_index(drop=True)
    rng = np.random.default_rng(0)
    for j, encoder in encoders.items():
        # In another order than in training, so that the library must look up each category by value.
        categories = encoder.dtype.categories.take(rng.permutation(len(encoder.dtype.categories)))
        codes = rng.permutation(row_count) % (len(categories) + 1) - 1
        is_ordered = getattr(table.dtypes.iloc[j], "ordered", False)
        probe.isetitem(j, pd.Categorical.from_codes(codes, categories, is_ordered))
    return probe
