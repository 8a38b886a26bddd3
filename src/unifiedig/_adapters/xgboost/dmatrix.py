"""Converts a `DMatrix` back to a table."""

import numpy as np
import pandas as pd
import xgboost

from unifiedig._ir import Array, Table
from unifiedig._ir.memory import STATE_ELEMENTS

#: A matrix beyond the memory budget is densified only if it stores at least this fraction of its entries.
_MIN_DENSITY = 0.1
_HINT = "Pass the data frame, array or sparse matrix from which it was built."


def convert_dmatrix(data: xgboost.DMatrix, argument: str) -> Table:
    """Return the rows of `data`, with NaN for missing values. `argument` is the parameter's name, for messages.

    The result is a data frame if `data` has feature names, and an array otherwise or if it holds bare category codes.
    """
    if isinstance(data, xgboost.QuantileDMatrix | xgboost.ExtMemQuantileDMatrix):
        raise TypeError(
            f"{argument} is a {type(data).__name__}, which stores histogram bins; expected feature values. {_HINT}"
        )
    if data.get_base_margin().size:
        raise ValueError(
            f"{argument} is a DMatrix with a base_margin; expected one with features only. Build it without "
            "base_margin, and pass the margins of X as offset= when calling the explainer."
        )
    values = _densify_dmatrix(data, argument)
    if data.get_categories().empty():
        has_codes = "c" in (data.feature_types or ())
        return values if has_codes or data.feature_names is None else pd.DataFrame(values, columns=data.feature_names)

    try:
        categories = data.get_categories(export_to_arrow=True).to_arrow()
    except ImportError as error:
        raise TypeError(
            f"{argument} is a DMatrix with categories, which XGBoost returns only if pyarrow is installed. {_HINT}"
        ) from error
    columns = {}
    for column, (name, column_categories) in zip(values.T, categories, strict=True):
        if column_categories is None:
            columns[name] = column
        else:
            columns[name] = pd.Categorical.from_codes(
                np.nan_to_num(column, nan=-1).astype(int), column_categories.to_pylist()
            )
    return pd.DataFrame(columns)


def _densify_dmatrix(data: xgboost.DMatrix, argument: str) -> Array:
    """Return a dense array, since other libraries would read the absent entries of a sparse one as zeros."""
    element_count = data.num_row() * data.num_col()
    if element_count > STATE_ELEMENTS and data.num_nonmissing() < _MIN_DENSITY * element_count:
        raise ValueError(
            f"{argument} is a sparse DMatrix of shape ({data.num_row()}, {data.num_col()}), which is too large to "
            f"convert to a dense table. Pass {argument}.get_data(), a sparse matrix, instead."
        )
    entries = data.get_data().tocoo()
    values = np.full(entries.shape, np.nan, np.float32)
    values[entries.row, entries.col] = entries.data
    return values
