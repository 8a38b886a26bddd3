"""Converts records with named fields to a frame, since matching them by position could swap columns."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

#: The dtype of the column that holds a value of each type that JSON has.
_SCALAR_DTYPES: dict[type, type] = {bool: bool, int: np.int64, float: float, str: object, type(None): object}


def convert_json_record(data: Any) -> pd.DataFrame | None:
    """Return the validated table of one row if `data` maps strings to JSON scalars, and otherwise None.

    The result equals that of the general conversion, whose dtype inference takes longer than explaining the row.
    """
    if type(data) is not dict or set(map(type, data)) != {str}:
        return None
    values = list(data.values())
    indices_by_dtype = defaultdict(list)
    for index, value in enumerate(values):
        if type(value) not in _SCALAR_DTYPES:
            return None
        indices_by_dtype[_SCALAR_DTYPES[type(value)]].append(index)
    try:
        blocks: list[tuple[np.ndarray, np.ndarray]] = [
            (np.array([[values[index]] for index in indices], dtype), np.array(indices))
            for dtype, indices in indices_by_dtype.items()
        ]
    except OverflowError:
        return None
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(1), _create_column_index(tuple(data)).view())


@lru_cache
def _create_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def convert_records(data: Any, argument: str) -> Any:
    """Return `data` as a frame if it consists of records or named columns, and otherwise unchanged."""
    if isinstance(data, np.ndarray | np.void):
        return pd.DataFrame(np.atleast_1d(data)) if data.dtype.names else data
    if isinstance(data, pd.Series):
        if isinstance(data.index, pd.RangeIndex) and data.index.step > 0:
            return data
        label = 0 if data.name is None else data.name
        return pd.DataFrame([data.to_numpy(object)], columns=data.index, index=[label]).infer_objects()
    if isinstance(data, Mapping) and any(np.ndim(column) for column in data.values()):
        try:
            return pd.DataFrame(dict(data))
        except ValueError as error:
            raise ValueError(f"{argument} must map each column's name to one value for each row.") from error
    if _is_record(data):
        data = [data]
    if not (isinstance(data, list | tuple) and data and _is_record(data[0])):
        return data
    rows = [row._asdict() if hasattr(row, "_asdict") else dict(row) for row in data if _is_record(row)]
    if len(rows) < len(data) or any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"The rows of {argument} do not all name the same columns; write None for a missing value.")
    return pd.DataFrame(rows)


def _is_record(row: Any) -> bool:
    is_named_series = isinstance(row, pd.Series) and not isinstance(row.index, pd.RangeIndex)
    return is_named_series or isinstance(row, Mapping) or (isinstance(row, tuple) and hasattr(row, "_asdict"))
