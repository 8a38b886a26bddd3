"""Matches the values of an explanation with the features of X.

A unit is the set of features that one value stands for, such as the tokens of a word. They are deleted together.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unifiedig._explanation import text_units
from unifiedig._explanation.layouts import (
    AudioLayout,
    DenseLayout,
    Layout,
    MultiInputLayout,
    RaggedLayout,
    SparseLayout,
)
from unifiedig._explanation.layouts.multi_input import map_inputs
from unifiedig._inputs.frames import match_columns
from unifiedig._ir import Array, AssembledResult, to_dense
from unifiedig._ir.deletion import DeletionGroup
from unifiedig._ir.text_ranges import NO_RANGE

#: The unit index of a feature that is never deleted.
NO_UNIT = -1
SAME_INPUT_HINT = "Pass the X that was explained, and an explanation from an explainer with the same options."


class Units(NamedTuple):
    """The units of rows that have the same features."""

    #: (rows, units) The attributions.
    values: Array
    #: (features,) The unit of each feature, or `NO_UNIT`.
    unit_indices: Array
    #: (rows,) A checksum of each row's data, which seeds its random order independently of the other rows.
    checksums: Array


def find_units(layout: Layout, template: AssembledResult, group: DeletionGroup, row_ids: Array) -> Units:
    """Return the units of the rows `row_ids` of `layout`, which has one output.

    `template` describes the features of X. The rows belong to `group`, which has one row for text and audio.
    """
    is_moving = group.is_moving
    if isinstance(layout, AudioLayout) and template.times is not None:
        values = layout.values[row_ids[0]]
        _check_shape(values.shape, (group.feature_count,))
        return Units(values[None], np.arange(len(values)), _compute_checksums(layout.data[row_ids[0]][None]))
    if isinstance(layout, RaggedLayout) and is_moving is not None:
        return _find_text_units(layout, template, row_ids[0], is_moving)
    if getattr(layout, "group_indices", ()):
        raise ValueError(
            "explanation has grouped features, whose members it does not record. Pass the explanation from before "
            "group()."
        )
    layout = layout.take_rows(row_ids)
    if isinstance(layout, MultiInputLayout) and isinstance(template.values, type(layout.values)):
        return _find_input_units(layout, template)
    if isinstance(layout, DenseLayout | SparseLayout) and is_moving is None and hasattr(template.values, "shape"):
        _check_shape(layout.shape[1:], template.values.shape[1:])
        values = to_dense(layout.values).reshape(len(row_ids), -1)
        unit_indices = _match_names(layout.feature_names, template.names, values.shape[1])
        return Units(values, unit_indices, _compute_checksums(layout.data))
    raise ValueError(f"explanation is of another kind of input than X. {SAME_INPUT_HINT}")


def _check_shape(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise ValueError(
            f"explanation has values of shape {actual} for each row; expected {expected}, the shape of the features "
            f"of X. {SAME_INPUT_HINT}"
        )


def _match_names(names: Any, expected: Any, feature_count: int) -> Array:
    """Return the index in the explanation's `names` of each `expected` name. Without names, match by position."""
    if not (names and expected) or list(names) == list(expected):
        return np.arange(feature_count)
    return match_columns(names, expected, "explanation", "those of X")


def _find_input_units(layout: MultiInputLayout, template: AssembledResult) -> Units:
    """Concatenate the inputs that are not held at each row's value."""
    _check_shape(*(map_inputs(lambda array: array.shape[1:], source.values) for source in (layout, template)))
    values: list[Array] = []
    unit_indices = []
    checksums = []
    for key, info in template.inputs.items():
        part = layout.values[key].reshape(len(layout.values[key]), -1)
        if info.is_held:
            unit_indices.append(np.full(part.shape[1], NO_UNIT))
            continue
        start = sum(array.shape[1] for array in values)
        unit_indices.append(start + _match_names(layout.inputs[key].columns, info.columns, part.shape[1]))
        values.append(part)
        checksums.append(_compute_checksums(layout.data[key]))
    return Units(np.hstack(values), np.concatenate(unit_indices), np.sum(checksums, axis=0))


def _find_text_units(layout: RaggedLayout, template: AssembledResult, row: int, is_moving: Array) -> Units:
    """Return the tokens, or groups of tokens, that have a moving token."""
    pieces = template.names[row]
    if "".join(layout.feature_names[row]) != "".join(pieces) and layout.unit in (None, "words"):
        raise ValueError(f"Row {row} of explanation has another text than row {row} of X. {SAME_INPUT_HINT}")
    unit_indices = _assign_tokens(layout, template, row)
    moving_tokens = np.flatnonzero(is_moving)
    if (unit_indices[moving_tokens] == NO_UNIT).any() or unit_indices.max() >= len(layout.values[row]):
        raise ValueError(f"Row {row} of explanation does not cover the tokens of row {row} of X. {SAME_INPUT_HINT}")

    moving_units, inverse = np.unique(unit_indices[moving_tokens], return_inverse=True)
    # `is_moving` also covers any padding after the text.
    unit_indices = np.full(len(is_moving), NO_UNIT)
    unit_indices[is_moving] = inverse
    checksum = zlib.crc32("".join(pieces).encode(errors="replace"))
    return Units(layout.values[row][None, moving_units], unit_indices, np.array([checksum]))


def _assign_tokens(layout: RaggedLayout, template: AssembledResult, row: int) -> Array:
    """Return, for each token of `row`, the index of its value in `layout`, or `NO_UNIT`."""
    if layout.unit is None:
        return np.arange(len(template.names[row]))
    assert layout.spans is not None
    assert template.spans is not None
    assert template.strings is not None
    token_spans = template.spans[row]
    unit_spans = layout.spans[row]
    if layout.unit == "words":
        is_member = unit_spans[["segment", "word"]] == token_spans[["segment", "word"]][:, None]
        return np.where(is_member.any(axis=1), is_member.argmax(axis=1), NO_UNIT)
    ranges = None if layout.selected_ranges is None else layout.selected_ranges[row]
    has_remainder = bool((unit_spans["segment"] < 0).any())
    units = text_units.find_units(layout.unit, template.strings[row], token_spans, ranges, has_remainder)
    return np.where(units.unit_indices == NO_RANGE, NO_UNIT, units.unit_indices)


def _compute_checksums(data: Any) -> Array:
    """Return a checksum of each row of a frame, an array or a sparse matrix."""
    if isinstance(data, pd.DataFrame):
        # Conversion to objects makes the result independent of the dtype that other rows force on a column.
        data = data.to_numpy(object)
    rows = to_dense(data).reshape(data.shape[0], -1)
    if rows.dtype != object:
        return np.array([zlib.crc32(row.tobytes()) for row in rows.astype(float)])
    return np.array([zlib.crc32(b"".join(map(_encode_value, row))) for row in rows])


def _encode_value(value: Any) -> bytes:
    if isinstance(value, int | float | np.number | np.bool_):
        return np.float64(value).tobytes()
    return str(value).encode(errors="replace")
