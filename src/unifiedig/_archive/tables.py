"""Codecs for pandas containers and SciPy's sparse matrices."""

from contextlib import suppress
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset
from scipy import sparse

from unifiedig._archive.nodes import Codec

_MASKED_TYPES = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}


def _get_column_array(column: pd.Series | pd.Index) -> Any:
    """Return a NumPy array for a NumPy dtype, and the extension array otherwise."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _split_frame(frame: pd.DataFrame) -> tuple[Any, ...]:
    return frame.index, frame.columns, [_get_column_array(column) for _, column in frame.items()]


def _build_series(index: pd.Index | None, values: Any, name: Any = None) -> pd.Series:
    return pd.Series(values, index=index, dtype=values.dtype, name=name, copy=False)


def _build_frame(index: pd.Index, columns: pd.Index, arrays: list[Any]) -> pd.DataFrame:
    if any(array.shape != (len(index),) for array in arrays):
        raise ValueError(f"a column does not have the {len(index)} rows of its frame")
    series = {position: _build_series(None, array) for position, array in enumerate(arrays)}
    frame = pd.DataFrame(series) if series else pd.DataFrame(index=index)
    return frame.set_axis(index).set_axis(columns, axis=1)


def _split_series(series: pd.Series) -> tuple[Any, ...]:
    return series.index, _get_column_array(series), series.name


def _split_index(index: pd.Index) -> tuple[Any, ...]:
    frequency = None
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        # A custom calendar has no string form. The labels do not depend on it.
        with suppress(ValueError):
            frequency = index.freqstr if to_offset(index.freqstr) == index.freq else None
    return _get_column_array(index), index.name, frequency


def _build_index(values: Any, name: Any, frequency: str | None) -> pd.Index:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return index if frequency is None else type(index)(index, freq=frequency)


def _split_masked(array: Any) -> tuple[Any, ...]:
    dtype = array.dtype.numpy_dtype
    return array.to_numpy(dtype, na_value=dtype.type(0)), array.isna()


def _split_strings(array: Any) -> tuple[Any, ...]:
    return array.to_numpy(object, na_value=None).tolist(), array.dtype.storage, array.dtype.na_value


def _build_strings(items: list[str | None], storage: str, missing_value: Any) -> Any:
    return pd.array(items, dtype=pd.StringDtype(storage if find_spec("pyarrow") else "python", missing_value))


def _split_arrow(array: Any) -> tuple[Any, ...]:
    # pandas reserves the name "string[pyarrow]" for its own string dtype.
    name = "utf8[pyarrow]" if str(array.dtype) == "string[pyarrow]" else str(array.dtype)
    with suppress(NotImplementedError, TypeError):
        if pd.ArrowDtype.construct_from_string(name) == array.dtype:
            return [None if item is pd.NA else item for item in array], name
    raise TypeError(f"the dtype {array.dtype} is not supported")


def _build_arrow(items: list[Any], name: str) -> Any:
    return pd.array(items, dtype=pd.ArrowDtype.construct_from_string(name))


def _split_datetimes(array: Any) -> tuple[Any, ...]:
    return array.to_numpy(f"datetime64[{array.unit}]"), array.tz


def _build_datetimes(instants: Any, zone: Any) -> Any:
    array = pd.array(instants)
    return array if zone is None else array.tz_localize("UTC").tz_convert(zone)


def _create_compressed_codec(matrix_type: type) -> Codec:
    """Create the codec of a CSR or CSC class."""

    def build_matrix(shape: tuple[int, ...], *arrays: Any) -> Any:
        data, indices, pointers = arrays
        matrix = matrix_type((data, indices, pointers), shape=shape)
        matrix.check_format(full_check=True)  # SciPy's kernels do not check bounds.
        if (np.diff(matrix.indptr) < 0).any():
            raise ValueError("the index pointers of a sparse matrix decrease")
        return matrix

    return Codec(matrix_type.__name__, (matrix_type,), attrgetter("shape", "data", "indices", "indptr"), build_matrix)


def _create_coordinate_codec(matrix_type: type) -> Codec:
    """Create the codec of a COO class, whose constructor checks bounds."""
    return Codec(
        matrix_type.__name__,
        (matrix_type,),
        attrgetter("shape", "data", "coords"),
        lambda shape, data, coordinates: matrix_type((data, coordinates), shape=shape),
    )


TABLE_CODECS = [
    Codec("frame", (pd.DataFrame,), _split_frame, _build_frame),
    Codec("series", (pd.Series,), _split_series, _build_series),
    Codec(
        "index",
        (pd.Index, pd.DatetimeIndex, pd.TimedeltaIndex, pd.PeriodIndex, pd.IntervalIndex, pd.CategoricalIndex),
        _split_index,
        _build_index,
    ),
    Codec(
        "range_index",
        (pd.RangeIndex,),
        attrgetter("start", "stop", "step", "name"),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    Codec(
        "multi_index",
        (pd.MultiIndex,),
        lambda index: (list(index.levels), list(index.codes), list(index.names)),
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    Codec(
        "categorical",
        (pd.Categorical,),
        attrgetter("codes", "categories", "ordered"),
        lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    ),
    Codec(
        "masked",
        tuple(_MASKED_TYPES.values()),
        _split_masked,
        lambda values, mask: _MASKED_TYPES[values.dtype.kind](values, mask),
    ),
    Codec(
        "masked_array",
        (np.ma.MaskedArray,),
        lambda array: (array.data, np.ma.getmaskarray(array)),
        np.ma.MaskedArray,
    ),
    Codec("strings", (pd.arrays.StringArray, pd.arrays.ArrowStringArray), _split_strings, _build_strings),
    Codec("arrow", (pd.arrays.ArrowExtensionArray,), _split_arrow, _build_arrow),
    Codec("datetimes", (pd.arrays.DatetimeArray,), _split_datetimes, _build_datetimes),
    Codec(
        "periods",
        (pd.arrays.PeriodArray,),
        lambda array: (array.asi8, str(array.dtype)),
        lambda ordinals, name: pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype.construct_from_string(name)),
    ),
    Codec(
        "intervals",
        (pd.arrays.IntervalArray,),
        attrgetter("left", "right", "closed"),
        pd.arrays.IntervalArray.from_arrays,
    ),
    Codec(
        "sparse_column",
        (pd.arrays.SparseArray,),
        lambda array: (array.to_dense(), array.fill_value, array.kind),
        lambda values, fill_value, kind: pd.arrays.SparseArray(values, fill_value=fill_value, kind=kind),
    ),
    *map(_create_compressed_codec, (sparse.csr_array, sparse.csr_matrix, sparse.csc_array, sparse.csc_matrix)),
    *map(_create_coordinate_codec, (sparse.coo_array, sparse.coo_matrix)),
]
