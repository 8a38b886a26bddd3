"""Converts a record to and from the content of an archive.

The dataclass fields of the record and its layout are stored by name, so their names are part of the file format. A new
field needs a default, which older files then get. A new layout needs an entry in `_LAYOUT_TYPES`.
"""

from dataclasses import fields
from typing import Any

from unifiedig._archive import FilePath, UnsupportedFeatureError, read_archive, write_archive
from unifiedig._explanation.layouts import (
    AudioLayout,
    DenseLayout,
    ImageChatLayout,
    Layout,
    MultiInputLayout,
    RaggedLayout,
    SparseLayout,
)
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._ir.request import InputInfo

_KIND = "explanation"
_LAYOUT_TYPES: dict[str, type[Layout]] = {
    "dense": DenseLayout,
    "sparse": SparseLayout,
    "ragged": RaggedLayout,
    "audio": AudioLayout,
    "image_chat": ImageChatLayout,
    "multi_input": MultiInputLayout,
}
_LAYOUT_NAMES = {layout_type: name for name, layout_type in _LAYOUT_TYPES.items()}


def save_record(record: ExplanationRecord, path: FilePath) -> None:
    write_archive(path, _KIND, encode_record(record))


def encode_record(record: ExplanationRecord) -> dict[str, Any]:
    layout = _get_fields(record.layout)
    if "inputs" in layout:
        layout["inputs"] = {key: tuple(part) for key, part in layout["inputs"].items()}
    return _get_fields(record) | {"layout": layout, "layout_type": _LAYOUT_NAMES[type(record.layout)]}


def load_record(path: FilePath) -> ExplanationRecord:
    return read_archive(path, _KIND, decode_record)


def _get_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass, without defaults, so that a file uses only the features that it needs."""
    return {
        field.name: value for field in fields(instance) if (value := getattr(instance, field.name)) is not field.default
    }


def build_dataclass(dataclass_type: Any, values: dict[str, Any]) -> Any:
    if unknown_names := values.keys() - {field.name for field in fields(dataclass_type)}:
        raise UnsupportedFeatureError(f"the fields {sorted(unknown_names)}")
    return dataclass_type(**values)


def decode_record(content: dict[str, Any]) -> ExplanationRecord:
    layout_name = content.pop("layout_type")
    if layout_name not in _LAYOUT_TYPES:
        raise UnsupportedFeatureError(f"the layout {layout_name!r}")
    layout = content["layout"]
    if "inputs" in layout:
        layout["inputs"] = {key: InputInfo(*part) for key, part in layout["inputs"].items()}
    content["layout"] = build_dataclass(_LAYOUT_TYPES[layout_name], layout)
    record: ExplanationRecord = build_dataclass(ExplanationRecord, content)

    arrays = record.layout.values, record.layout.data, record.layout.standard_error
    row_counts = _collect_row_counts((*arrays, record.completeness_error, record.integration_error, record.row_labels))
    if row_counts != {record.row_count}:
        raise ValueError(f"its arrays have {sorted(row_counts)} rows; expected {record.row_count}")
    return record


def _collect_row_counts(arrays: Any) -> set[int]:
    """Return the lengths of the first axes of the arrays in nested tuples and dicts."""
    if isinstance(arrays, dict):
        arrays = tuple(arrays.values())
    if isinstance(arrays, tuple):
        return set().union(*map(_collect_row_counts, arrays))
    return set() if arrays is None else {arrays.shape[0]}
