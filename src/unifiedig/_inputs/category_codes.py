"""Encodes a table as tree libraries do: as one matrix of numbers and category codes."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from numbers import Number
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS, iterate_columns, list_dtypes, to_float_column, to_float_matrix
from unifiedig._inputs.native_input import to_native_input
from unifiedig._ir import Array, Column, ColumnError, Matrix, Options, Points, Table, UnsupportedModelError

#: Maps a column and its index in the table to float64 codes.
ColumnEncoder = Callable[[Any, int], Array]

#: A category code that no split lists.
UNLISTED_CODE = float(1 << 30)
#: On fewer rows, starting a library's threads costs more than they save.
_MIN_THREADED_ROWS = 2000


def encode_table(table: Table, encoders: Mapping[int, ColumnEncoder]) -> Matrix:
    """Return `table` as float64 with NaN for missing values, applying `encoders` by column index."""
    if not encoders:
        return to_float_matrix(table, missing=True)
    matrix = np.empty(table.shape)
    for j, column in enumerate(iterate_columns(table)):
        try:
            matrix[:, j] = encoders.get(j, to_float_column)(column, j)
        except TypeError:
            _reject_unhashable_values(column, j)
            raise
    return to_float_matrix(matrix, missing=True)


def _reject_unhashable_values(column: Column, column_index: int) -> None:
    for value in column:
        if not isinstance(value, Hashable):
            raise ColumnError(
                column_index, f"contains {value!r:.60}; expected a single category, such as a string or a number."
            ) from None


def factorize_column(column: Column) -> tuple[list[Any], Array]:
    """Return the unique values of `column` and each row's index into them, or -1 for a missing value."""
    if len(column) == 1 and column.dtype.kind == "O":
        # Factorizing a single value takes ten times as long as reading it.
        value = column[0]
        return ([], np.array([-1])) if pd.isna(value) is True else ([_to_python_scalar(value)], np.array([0]))
    if not isinstance(column, pd.Categorical):
        inverse, values = pd.factorize(np.asarray(column))
        return values.tolist(), inverse
    present, inverse = np.unique(column.codes, return_inverse=True)
    missing_code_count = int(present[0] < 0)
    return column.categories.array.take(present[missing_code_count:]).tolist(), inverse - missing_code_count


def _to_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_) else value


class CategoryEncoder(Protocol):
    """A `ColumnEncoder` for a library that accepts categories only in a column of the category dtype."""

    def __call__(self, column: Column, column_index: int) -> Array: ...

    def to_categorical(self, column: Column, column_index: int) -> pd.Categorical:
        """Return the column to pass to the library: `column` itself if the library reads it correctly."""


class PassthroughEncoder:
    """Uses the codes of a category column unchanged, for a model that did not store its categories."""

    def __call__(self, column: pd.Categorical, column_index: int) -> Array:
        return np.where(column.codes < 0, np.nan, column.codes)

    def to_categorical(self, column: Column, column_index: int) -> pd.Categorical:
        return column


def build_passthrough_encoders(table: Table) -> dict[int, CategoryEncoder]:
    return dict.fromkeys(find_category_columns(table), PassthroughEncoder())


def find_category_columns(table: Table) -> list[int]:
    """Return the indices of the columns with the category dtype."""
    dtypes = list_dtypes(table) if isinstance(table, pd.DataFrame) else ()
    return [j for j, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]


class FittedCategoryEncoder:
    """Maps values to the codes of the categories seen in training."""

    def __init__(self, categories: list[Any] | pd.Index, *, reject_unseen: bool = False) -> None:
        self._categories = categories
        self._codes = {category: code for code, category in enumerate(categories)}
        self._is_numeric_values = {
            isinstance(category, Number | np.bool_) for category in self._codes if category is not None
        }
        self._reject_unseen = reject_unseen

    def __call__(self, column: Column, column_index: int) -> Array:
        values, inverse = factorize_column(column)
        unique_codes = [
            self._codes[value] if value in self._codes else self._encode_unseen(value, column_index) for value in values
        ]
        codes = np.array([*unique_codes, np.nan])[inverse]
        if None in self._codes:
            codes[[value is None for value in column]] = self._codes[None]
        return codes

    @cached_property
    def dtype(self) -> pd.CategoricalDtype:
        """The dtype of the column in training."""
        return pd.CategoricalDtype(self._categories)

    def to_categorical(self, column: Column, column_index: int) -> pd.Categorical:
        if isinstance(column, pd.Categorical) and (
            not self._reject_unseen or self._accepts_categories(column.categories)
        ):
            return column
        codes = np.nan_to_num(self(column, column_index), nan=-1).astype(int)
        return pd.Categorical.from_codes(codes, dtype=self.dtype)

    def _accepts_categories(self, categories: pd.Index) -> bool:
        """Return whether the library reads a column with these `categories` correctly.

        XGBoost requires numeric categories in their training dtype, and misreads them in a reversed array.
        """
        fitted_categories = self.dtype.categories
        if fitted_categories.dtype.kind in NUMERIC_KINDS:
            return categories.dtype == fitted_categories.dtype and categories.equals(fitted_categories)
        return len(categories) > 0 and self._codes.keys() >= set(categories.tolist())

    def require_codes(self, column: Array, column_index: int) -> None:
        """Raise `ColumnError` if a numeric `column` contains a category that is not a valid code."""
        for value in np.unique(column[(column < 0) | (column >= len(self._codes))]).tolist():
            if value in self._codes:
                raise ColumnError(
                    column_index,
                    f"contains the category {value:g}; a numeric array must contain category codes, "
                    f"from 0 to {len(self._codes) - 1}; pass a frame.",
                )

    def _encode_unseen(self, value: Any, column_index: int) -> float:
        if self._is_numeric_values == {not isinstance(value, Number | np.bool_)}:
            raise ColumnError(
                column_index,
                f"contains {value!r}, but the model was fitted on categories such as {next(iter(self._codes))!r}; "
                "pass the categories themselves, in the type they had in training.",
            )
        if self._reject_unseen:
            raise ColumnError(
                column_index,
                f"contains the category {value!r}, which the model has not seen and has no valid prediction for; "
                "replace it with a known category or NaN.",
            )
        return np.nan


def read_encoded_table(table: Table, encoders: Mapping[int, ColumnEncoder]) -> Matrix:
    """Return a numeric `table`, whose categorical columns already contain codes, as float64."""
    matrix = encode_table(table, {})
    for j, encoder in encoders.items() if isinstance(matrix, np.ndarray) else ():
        if isinstance(encoder, FittedCategoryEncoder):
            encoder.require_codes(matrix[:, j], j)
    return matrix


def has_raw_categories(table: Table) -> bool:
    """Return whether categorical columns contain categories, as in a frame, rather than codes."""
    if isinstance(table, pd.DataFrame):
        return True
    return table.dtype == object and any(isinstance(value, str) for value in table.flat)


def take_dense_columns(matrix: Matrix, columns: Array, absent: float = 0.0) -> Array:
    """Return a dense copy of `columns`, with `absent` where a sparse `matrix` has no entry."""
    if not sparse.issparse(matrix):
        return matrix.take(columns, axis=1)
    entries = matrix[:, columns].tocoo()
    values = np.full(entries.shape, absent)
    values[entries.coords] = entries.data
    return values


def build_categorical_input(table: Table, encoders: Mapping[int, CategoryEncoder]) -> Table:
    return to_native_input(table, {j: encoder.to_categorical for j, encoder in encoders.items()})


def get_code_sources(source: Array, categorical: Array) -> dict[int, int]:
    """Map each column with categorical splits to its index in the table; see `mark_recoded_columns`."""
    return {column: int(source[column]) for column in np.flatnonzero(categorical).tolist()}


def mark_recoded_columns(values: Array, source: Array, categorical: Array, recoded: list[int]) -> Points:
    """Mark the columns that are categorical in the frame but have numeric splits, since they cannot be interpolated.

    Parameters
    ----------
    values : (rows, columns)
    source : (columns,)
        The index in the table of each column.
    categorical : (columns,)
        True for the columns with categorical splits.
    recoded : list of int
        The indices in the table of the columns that were encoded as categories.
    """
    if set(source[categorical].tolist()).issuperset(recoded):
        return Points(values)
    is_marked = np.isin(source, recoded) & ~categorical
    return Points(values, np.tile(is_marked, (len(values), 1)) if is_marked.any() else None)


def find_set_bits(words: Array) -> Array:
    """Return the indices of the set bits in a bitset of 32-bit `words`."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def select_thread_count(options: Options, n_rows: int) -> int | None:
    """Return the thread count for the library's prediction; None selects the library's default."""
    if n_rows < _MIN_THREADED_ROWS:
        return 1
    return None if options.n_jobs == -1 else options.n_jobs


def build_multilabel_error(model: Any) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This {type(model).__name__} predicts several labels for a row, so it has no one set of classes to compare. "
        "Fit and explain one classifier per label."
    )
