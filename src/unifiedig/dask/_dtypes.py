"""Reverts the dtype conversions that Dask applies to the columns of a pandas frame."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import pandas as pd
from dask.dataframe.utils import has_known_categories

type ColumnConverter = Callable[[pd.Series], pd.Series]


def find_converters(meta: pd.DataFrame, background: Any) -> dict[Hashable, ColumnConverter]:
    """Find the columns whose dtype Dask changed, by comparing X's empty `meta` frame with the background."""
    if not (isinstance(background, pd.DataFrame) and isinstance(meta, pd.DataFrame)):
        return {}
    background_columns = dict(background.items())
    converters: dict[Hashable, ColumnConverter] = {}
    for name, column in meta.items():
        if (original := background_columns.get(name)) is None:
            continue
        if isinstance(column.dtype, pd.StringDtype) and original.dtype == object:
            inferred_type = pd.api.types.infer_dtype(original.dropna())
            if inferred_type == "boolean":
                converters[name] = _parse_booleans
            elif inferred_type not in ("string", "empty"):
                raise ValueError(
                    f"Column {name!r} of X holds strings; expected {inferred_type} objects, as in the background. Dask "
                    "converts object columns to strings: create X after calling "
                    "dask.config.set({'dataframe.convert-string': False})."
                )
        elif column.dtype == "category" and original.dtype == "category" and not has_known_categories(column):
            converters[name] = partial(_restore_categories, original.cat.categories)
    return converters


def _parse_booleans(column: pd.Series) -> pd.Series:
    """Restore a boolean column with missing values, which pandas stores as objects and Dask converts to strings."""
    values = column.astype(object)
    return values.mask(values.isin(["True"]), True).mask(values.isin(["False"]), False)


def _restore_categories(categories: pd.Index, column: pd.Series) -> pd.Series:
    """Give `column` the codes of `categories`. Each partition otherwise numbers only the categories that it has."""
    return column.cat.set_categories([*categories, *column.cat.categories.difference(categories)])
