"""Parses the Universal Binary JSON that XGBoost writes. Typed numeric arrays become zero-copy NumPy views."""

from struct import Struct
from typing import Any

import numpy as np

_NUMBER_STRUCTS = {ord(marker): Struct(">" + code) for marker, code in zip("iUIlLdD", "bBhiqfd", strict=True)}
_DTYPES = {marker: np.dtype(number.format) for marker, number in _NUMBER_STRUCTS.items()}
_CONSTANTS = {ord("Z"): None, ord("T"): True, ord("F"): False}


def parse_ubjson(data: bytes) -> Any:
    return _read_value(data, 0)[0]


def _read_value(data: bytes, offset: int) -> tuple[Any, int]:
    """Return the value that starts at `offset` and the offset after it."""
    marker = data[offset]
    offset += 1
    if number := _NUMBER_STRUCTS.get(marker):
        return number.unpack_from(data, offset)[0], offset + number.size
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], offset
    return _READERS[marker](data, offset)


def _read_string(data: bytes, offset: int) -> tuple[str, int]:
    size, offset = _read_value(data, offset)
    return data[offset : offset + size].decode(errors="replace"), offset + size


def _read_array(data: bytes, offset: int) -> tuple[Any, int]:
    """Read an array: an optional element type (marker ``$``), the length and the elements."""
    if data[offset] == ord("$"):
        dtype = _DTYPES[data[offset + 1]]
        size, offset = _read_value(data, offset + 3)
        return np.frombuffer(data, dtype, size, offset), offset + size * dtype.itemsize
    size, offset = _read_value(data, offset + 1)
    items = []
    for _ in range(size):
        item, offset = _read_value(data, offset)
        items.append(item)
    return items, offset


def _read_object(data: bytes, offset: int) -> tuple[dict[str, Any], int]:
    record = {}
    while data[offset] != ord("}"):
        key, offset = _read_string(data, offset)
        record[key], offset = _read_value(data, offset)
    return record, offset + 1


_READERS = {ord("S"): _read_string, ord("["): _read_array, ord("{"): _read_object}
