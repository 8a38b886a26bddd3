"""The `missing_values` option: numeric codes that stand for a missing value, and the entries that hold them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS, take_columns
from unifiedig._inputs.compose import AffineEncoding
from unifiedig._ir import EPS32, Array, Encoding, Function, Points, Table, to_dense
from unifiedig._ir.functions.combine import find_step_columns
from unifiedig._ir.options import MissingValues

#: A column within this relative distance of the affine image of a code still holds that code. Steps may use float32.
_IMAGE_RTOL = 16 * EPS32


def find_feature_index(
    feature: str | int,
    names: Sequence[str | None] | None,
    feature_count: int,
    option_name: str,
    normalize_name: Callable[[str], str] = str,
) -> int:
    """Return the index of `feature`, a name or an index that the option `option_name` lists."""
    normalized_names = [name and normalize_name(name) for name in names or ()]
    if isinstance(feature, str) and normalize_name(feature) in normalized_names:
        return normalized_names.index(normalize_name(feature))
    if not isinstance(feature, str) and 0 <= feature < feature_count:
        return feature
    raise ValueError(
        f"{option_name} lists {feature!r}, which is not a column. "
        f"Use {'a column name or ' if any(normalized_names) else ''}a position from 0 to {feature_count - 1}."
    )


@dataclass(frozen=True)
class MissingCodes:
    #: Maps each code to the indices of the features in which it stands for a missing value.
    features_by_code: dict[float, list[int]]

    @classmethod
    def from_option(
        cls,
        option: MissingValues,
        names: Sequence[str | None] | None,
        feature_count: int,
        normalize_name: Callable[[str], str] = str,
    ) -> Self:
        """Resolve `option` against the model's columns, whose `names` are None if unknown."""
        if not isinstance(option, Mapping):
            return cls({code: list(range(feature_count)) for code in np.ravel(option).tolist()})
        features_by_code: dict[float, list[int]] = {}
        for feature, codes in option.items():
            index = find_feature_index(feature, names, feature_count, "missing_values", normalize_name)
            for code in np.ravel(codes).tolist():
                features_by_code.setdefault(code, []).append(index)
        return cls(features_by_code)

    def add_code(self, code: float, features: list[int]) -> "MissingCodes":
        """Return a copy in which `code` also stands for a missing value in `features`."""
        return MissingCodes(self.features_by_code | {code: sorted({*self.features_by_code.get(code, ()), *features})})

    def select_features(self, start: int, stop: int) -> "MissingCodes":
        """Return the codes of the features from `start` to `stop`, with indices relative to `start`."""
        selected = {
            code: [index - start for index in features if start <= index < stop]
            for code, features in self.features_by_code.items()
        }
        return MissingCodes({code: features for code, features in selected.items() if features})

    def find_entries(self, table: Table, excluded_codes: Sequence[float] = ()) -> Array:
        """Return the mask (rows, features) of the entries of `table` that hold a code not in `excluded_codes`."""
        mask = np.zeros(table.shape, bool)
        for code, features in self.features_by_code.items():
            if code not in excluded_codes:
                mask[:, features] |= _compare_with_code(take_columns(table, features), code)
        return mask

    def mark_points(self, points: Points, table: Table, encoding: Encoding, function: Function) -> Points:
        """Return `points`, the `encoding` of `table`, with the columns of coded entries added to `missing`.

        `function` reads the points. If a step replaces a code before the smooth part of `function`, that part follows
        the straight line between the encodings, as it does for NaN.
        """
        is_step_column = find_step_columns(function)
        mask = np.zeros(points.values.shape, bool) if points.missing is None else points.missing.copy()
        for code, features in self.features_by_code.items():
            is_code = _compare_with_code(take_columns(table, features), code)
            for index in np.flatnonzero(is_code.any(axis=0)):
                is_feature_column = encoding.source == features[index]
                mask[:, is_feature_column & is_step_column] |= is_code[:, index, None]
                columns = np.flatnonzero(is_feature_column & ~is_step_column)
                is_kept = _find_kept_codes(points, columns, code, encoding)
                mask[:, columns] |= (is_code[:, index] & is_kept)[:, None]
        return points._replace(missing=mask)


def _compare_with_code(table: Table, code: float) -> Array:
    """Return the mask of the entries equal to `code`, compared in each column's own precision."""
    if isinstance(table, pd.DataFrame):
        return np.column_stack([_compare_with_code(np.asarray(column), code) for _, column in table.items()])
    values = table.toarray() if sparse.issparse(table) else table
    if values.dtype.kind in NUMERIC_KINDS:
        with np.errstate(over="ignore"):
            return values == code
    if values.dtype != object:
        return np.zeros(values.shape, bool)
    return np.equal(np.where(pd.isna(values), np.nan, values), code)


def _find_kept_codes(points: Points, columns: Array, code: float, encoding: Encoding) -> Array:
    """Return the mask (rows,) of the rows in which one of `columns` would pass `code` on as a number."""
    columns = columns[~encoding.categorical[columns]]
    if not isinstance(encoding, AffineEncoding):
        return np.full(points.values.shape[0], len(columns) > 0)
    scaled_code = encoding.slope[columns] * code
    distance = np.abs(to_dense(points.values[:, columns]) - scaled_code - encoding.shift[columns])
    tolerance = _IMAGE_RTOL * (np.abs(scaled_code) + np.abs(encoding.shift[columns]))
    return ((distance <= tolerance) & (encoding.slope[columns] != 0)).any(axis=1)
