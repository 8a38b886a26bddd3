"""Converts a value to and from a JSON tree and a sequence of array buffers."""

from math import isfinite, prod
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from unifiedig._archive.nodes import UnsupportedFeatureError
from unifiedig._archive.optional import OPTIONAL_CODECS, find_optional_codec
from unifiedig._archive.scalars import SCALAR_CODECS
from unifiedig._archive.tables import TABLE_CODECS

_CODEC_BY_TAG = {codec.tag: codec for codec in (*SCALAR_CODECS, *TABLE_CODECS, *OPTIONAL_CODECS.values())}
_CODEC_BY_TYPE = {value_type: codec for codec in _CODEC_BY_TAG.values() for value_type in codec.types}
_JSON_TYPES = frozenset({type(None), bool, int, str})
#: Arrays are read in chunks of this size, so that loading does not hold two copies.
_CHUNK_BYTES = 1 << 22


def encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return the JSON node of `value`, and append its NumPy arrays to `arrays` in document order.

    Raises
    ------
    TypeError
        If `value` contains a type that has no codec.
    """
    value_type = type(value)
    if value_type in _JSON_TYPES or (value_type is float and isfinite(value)):
        return value
    if value_type is list:
        return [encode_value(item, arrays) for item in value]
    if value_type is np.str_:
        return {"numpy_string": [str(value)]}
    if isinstance(value, np.generic):
        return {"numpy_scalar": [encode_value(np.asarray(value), arrays)]}
    if value_type in (np.ndarray, np.memmap):
        return _encode_array(value, arrays)
    if (codec := _CODEC_BY_TYPE.get(value_type) or find_optional_codec(value_type)) is None:
        raise TypeError(f"the type {value_type.__module__}.{value_type.__qualname__} is not supported")
    return {codec.tag: [encode_value(argument, arrays) for argument in codec.get_arguments(value)]}


def _encode_array(array: np.ndarray, arrays: list[np.ndarray]) -> Any:
    if array.dtype.kind == "O":
        return {"objects": [list(array.shape), [encode_value(item, arrays) for item in array.flat]]}
    if array.dtype.hasobject or not array.itemsize or descr_to_dtype(dtype_to_descr(array.dtype)) != array.dtype:
        raise TypeError(f"the dtype {array.dtype} is not supported")
    arrays.append(array)
    return {"array": [list(array.shape), encode_value(dtype_to_descr(array.dtype), arrays)]}


class Decoder:
    """Inverts `encode_value`. `stream` holds the arrays' bytes, of which `remaining_bytes` have not been read."""

    def __init__(self, stream: IO[bytes], byte_count: int) -> None:
        self._stream = stream
        self.remaining_bytes = byte_count

    def decode_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, encoded_arguments),) = node.items()
        arguments = self.decode_node(encoded_arguments)
        match tag:
            case "array":
                return self._read_array(*arguments)
            case "objects":
                shape, items = arguments
                return np.fromiter(items, object).reshape(shape)
            case "numpy_scalar":
                return arguments[0][()]
            case "numpy_string":
                return np.str_(*arguments)
        if tag not in _CODEC_BY_TAG:
            raise UnsupportedFeatureError(f"the node type {tag!r}")
        return _CODEC_BY_TAG[tag].build(*arguments)

    def _read_array(self, shape: list[int], description: Any) -> np.ndarray:
        dtype = descr_to_dtype(description)
        if dtype.hasobject or not dtype.itemsize or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"an array has the invalid shape {shape} or dtype {dtype}")
        byte_count = prod(shape) * dtype.itemsize
        if byte_count > self.remaining_bytes:
            raise ValueError(f"an array declares {byte_count} bytes, but only {self.remaining_bytes} remain")
        self.remaining_bytes -= byte_count

        buffer = np.empty(byte_count, np.uint8)
        for start in range(0, byte_count, _CHUNK_BYTES):
            chunk = buffer[start : start + _CHUNK_BYTES]
            chunk.data[:] = self._stream.read(len(chunk))
        return buffer.view(dtype).reshape(shape)
