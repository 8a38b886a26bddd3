"""Copying and row selection that preserve the user's container type."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._ir import Array


def copy_input(data: Any) -> Any:
    if hasattr(data, "detach"):
        return data.detach().clone()
    if isinstance(data, Mapping):
        return {key: copy_input(part) for key, part in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(copy_input, data))
    if data is None or np.isscalar(data):
        return data
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series) or sparse.issparse(data):
        return data.copy()
    is_array_like = hasattr(data, "__array__") and not (hasattr(data, "__dlpack__") or _to_narwhals(data) is not None)
    return np.array(data) if is_array_like else deepcopy(data)


def get_input_shape(data: Any) -> tuple[int, ...]:
    """Return the shape of `data`, counting record fields as an axis. Only a list's first entry is inspected."""
    if isinstance(data, Mapping):
        return (len(data),)
    if isinstance(data, list | tuple):
        return (len(data), *(get_input_shape(data[0]) if data else ()))
    if isinstance(data, np.ndarray) and data.dtype.names:
        return (*data.shape, len(data.dtype.names))
    frame = _to_narwhals(data)
    return tuple(getattr(data if frame is None else frame, "shape", ()))


def create_row_selector(data: Any) -> Callable[[Array], Any]:
    """Return a function that maps row indices to those rows of a table, array or sequence."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.take
    if sparse.issparse(data):
        csr = data.tocsr()
        return lambda indices: csr[indices].asformat(data.format)
    if isinstance(data, list | tuple):
        return lambda indices: type(data)(data[index] for index in indices)
    if (frame := _to_narwhals(data)) is not None:
        return lambda indices: frame[indices].to_native()
    takes_arrays = isinstance(data, np.ndarray) or hasattr(data, "detach") or hasattr(data, "__array_namespace__")
    return (data if takes_arrays else np.asarray(data)).__getitem__


def create_parts_row_selector(parts: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> Callable[[Array], Any]:
    """Return a function that selects the same rows from each of `parts`, which are columns or model inputs."""
    if isinstance(parts, Mapping):
        named_selectors = {key: create_row_selector(part) for key, part in parts.items()}
        return lambda indices: {key: select_rows(indices) for key, select_rows in named_selectors.items()}
    selectors = [create_row_selector(part) for part in parts]
    container_type = list if isinstance(parts, list) else tuple
    return lambda indices: container_type(select_rows(indices) for select_rows in selectors)


def _to_narwhals(data: Any) -> Any:
    frame = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None
