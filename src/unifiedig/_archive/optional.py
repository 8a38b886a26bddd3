"""Codecs for the containers of optional libraries. A library is imported only to load a file that needs it."""

from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._archive.nodes import Codec, UnsupportedFeatureError
from unifiedig._archive.time_zones import OPTIONAL_ZONE_CODECS

#: The supported Polars dtypes, with the attributes that their constructors take.
_POLARS_PARAMETERS: dict[str, tuple[str, ...]] = {
    **{f"{sign}Int{bits}": () for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("Float16", "Float32", "Float64", "Boolean", "String", "Categorical", "Date", "Time", "Null"), ()),
    "Datetime": ("time_unit", "time_zone"),
    "Duration": ("time_unit",),
    "Decimal": ("precision", "scale"),
    "Enum": ("categories",),
}
#: These are stored as their integers, since Python's types have no nanoseconds.
_POLARS_TEMPORAL_TYPES = frozenset({"Date", "Time", "Datetime", "Duration"})
#: A bilevel image is the most compact, with one bit for each pixel.
_MAX_PIXELS_PER_BYTE = 8


def _split_polars_series(series: Any) -> tuple[Any, ...]:
    dtype_name = type(series.dtype).__name__
    if dtype_name not in _POLARS_PARAMETERS:
        raise TypeError(f"the Polars dtype {series.dtype} is not supported")
    parameters = [getattr(series.dtype, name) for name in _POLARS_PARAMETERS[dtype_name]]
    items = (series.to_physical() if dtype_name in _POLARS_TEMPORAL_TYPES else series).to_list()
    return series.name, items, dtype_name, parameters


def _build_polars_series(name: str, items: list[Any], dtype_name: str, parameters: list[Any]) -> Any:
    if dtype_name not in _POLARS_PARAMETERS:
        raise UnsupportedFeatureError(f"the Polars dtype {dtype_name!r}")
    polars = import_module("polars")
    dtype = getattr(polars, dtype_name)(*parameters)
    if dtype_name in _POLARS_TEMPORAL_TYPES:
        return polars.Series(name, items, polars.Int64).cast(dtype)
    return polars.Series(name, items, dtype)


def _split_arrow_array(array: Any) -> tuple[Any, ...]:
    array = array.combine_chunks() if hasattr(array, "chunks") else array
    if hasattr(array, "dictionary"):
        return array.indices, array.dictionary, array.type.ordered
    return (pd.arrays.ArrowExtensionArray(array),)


def _build_arrow_array(values: Any, dictionary: Any = None, is_ordered: bool = False) -> Any:
    pyarrow = import_module("pyarrow")
    if dictionary is None:
        return pyarrow.chunked_array(values.__arrow_array__()).combine_chunks()
    return pyarrow.DictionaryArray.from_arrays(values, dictionary, ordered=is_ordered)


def _split_torch_tensor(tensor: Any) -> tuple[Any, ...]:
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return (tensor.float() if dtype_name == "bfloat16" else tensor).numpy(force=True), dtype_name


def _build_torch_tensor(array: np.ndarray, dtype_name: str) -> Any:
    tensor = import_module("torch").from_numpy(array)
    return tensor.bfloat16() if dtype_name == "bfloat16" else tensor


def _split_tensor(tensor: Any) -> tuple[Any, ...]:
    array = np.asarray(tensor)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array, array.dtype.name


def _split_image(image: Any) -> tuple[Any, ...]:
    # The EXIF orientation affects preprocessing.
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    return image.mode, image.size, pixels, image.getpalette(), image.getexif().tobytes()


def _build_image(mode: str, size: tuple[int, int], pixels: np.ndarray, palette: list[int] | None, exif: bytes) -> Any:
    width, height = size
    if min(size) < 1 or width * height > _MAX_PIXELS_PER_BYTE * pixels.nbytes:
        raise ValueError(f"an image declares the size {size} for {pixels.nbytes} bytes")
    image = import_module("PIL.Image").frombytes(mode, size, pixels.tobytes())
    if palette:
        image.putpalette(palette)
    image.info["exif"] = exif
    return image


_ARROW_ARRAY = Codec("arrow_array", (), _split_arrow_array, _build_arrow_array)

#: By the package and the name of a base class.
OPTIONAL_CODECS = {
    ("polars", "Series"): Codec("polars_series", (), _split_polars_series, _build_polars_series),
    ("polars", "DataFrame"): Codec(
        "polars_frame", (), lambda frame: frame.get_columns(), lambda *series: import_module("polars").DataFrame(series)
    ),
    ("pyarrow", "Array"): _ARROW_ARRAY,
    ("pyarrow", "ChunkedArray"): _ARROW_ARRAY,
    ("pyarrow", "Table"): Codec(
        "arrow_table",
        (),
        lambda table: (table.column_names, table.columns),
        lambda names, columns: import_module("pyarrow").Table.from_arrays(columns, names),
    ),
    ("torch", "Tensor"): Codec("torch_tensor", (), _split_torch_tensor, _build_torch_tensor),
    ("jax", "Array"): Codec(
        "jax_array", (), _split_tensor, lambda array, dtype: import_module("jax.numpy").asarray(array, dtype)
    ),
    ("tensorflow", "Tensor"): Codec(
        "tensorflow_tensor", (), _split_tensor, lambda array, dtype: import_module("tensorflow").cast(array, dtype)
    ),
    ("PIL", "Image"): Codec("image", (), _split_image, _build_image),
    **OPTIONAL_ZONE_CODECS,
}


def find_optional_codec(value_type: type) -> Codec | None:
    keys = ((cls.__module__.partition(".")[0], cls.__name__) for cls in value_type.__mro__)
    return next((OPTIONAL_CODECS[key] for key in keys if key in OPTIONAL_CODECS), None)
