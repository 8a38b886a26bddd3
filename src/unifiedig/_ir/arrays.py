"""Array type aliases and basic array helpers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray
from scipy import sparse

type Array = NDArray[Any]
#: One column of a table.
type Column = Array | ExtensionArray | pd.Series
#: A two-dimensional float64 NumPy array or SciPy CSR array.
type Matrix = Any
#: Rows in the user's dtypes and the model's column order: a pandas frame, a 2-D array or a CSR matrix.
type Table = Any

EPS32 = float(np.finfo(np.float32).eps)
EPS64 = float(np.finfo(np.float64).eps)
#: Added to a divisor that may be zero.
TINY = 1e-300
_FLOAT32_BYTES = 4


def to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def to_host(data: Any) -> Any:
    """Convert CuPy arrays and torch tensors (also GPU, autograd and bfloat16 ones) to NumPy. Keep other `data`."""
    if isinstance(data, list) and data and hasattr(type(data[0]), "detach"):
        return list(map(to_host, data))
    if hasattr(type(data), "detach"):
        is_half_precision = data.is_floating_point() and data.element_size() < _FLOAT32_BYTES
        return (data.float() if is_half_precision else data).numpy(force=True)
    return data.get() if type(data).__module__.partition(".")[0] == "cupy" else data


def iter_chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def sample_indices(count: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def has_single_precision(dtypes: Iterable[Any]) -> bool:
    """Return whether any of the NumPy or pandas `dtypes` is a floating-point type narrower than float64."""
    return any(dtype.kind == "f" and dtype.itemsize <= _FLOAT32_BYTES for dtype in dtypes)


def compute_even_chunk_size(count: int, max_size: int) -> int:
    """Return the smallest chunk size that splits `count` items into as few chunks as `max_size` does."""
    chunk_count = -(-count // max_size)
    return -(-count // chunk_count)


def find_distinct_keys(keys: Array) -> tuple[Array, Array]:
    """Find the distinct columns of `keys` (fields, entries), in the order of `np.lexsort`.

    Return the first entry with each distinct key, and each entry's index into those.
    """
    order = np.lexsort(keys)
    is_first = np.r_[True, (keys[:, order[1:]] != keys[:, order[:-1]]).any(axis=0)]
    inverse = np.empty(len(order), int)
    inverse[order] = is_first.cumsum() - 1
    return order[is_first], inverse
