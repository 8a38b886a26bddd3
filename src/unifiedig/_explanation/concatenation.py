"""Implements `unifiedig.concat`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._explanation.arithmetic import align_outputs, check_same_scale
from unifiedig._explanation.layouts import DenseLayout, Layout, SparseLayout
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._inputs.alignment import reorder_levels
from unifiedig._ir import format_names


def concatenate_records(records: Sequence[ExplanationRecord]) -> ExplanationRecord:
    """Join the rows of one or more records. Features and outputs take the order of the first."""
    first = records[0]
    for record in records[1:]:
        _check_compatible(first, record)

    has_row_targets = any(record.has_row_targets for record in records)
    if has_row_targets:
        output_names = [name for record in records for name in record.get_row_targets()]
    else:
        records = [align_outputs(record, first) for record in records]
        output_names = first.output_names
        for record in records:
            if record.output_names != output_names:
                raise ValueError(
                    f"The explanations have different outputs, {format_names(output_names)} and "
                    f"{format_names(record.output_names)}; explain the same outputs in all, or pass a target for "
                    "each row."
                )

    background_errors = [record.background_error for record in records if record.background_error is not None]
    has_same_labels = all(set(record.output_labels) == set(first.output_labels) for record in records)
    return replace(
        first,
        layout=_concatenate_layouts([record.layout for record in records]),
        base_values=np.concatenate([record.base_values for record in records]),
        completeness_error=np.concatenate([record.completeness_error for record in records]),
        integration_error=np.concatenate([record.integration_error for record in records]),
        background_error=max(background_errors, default=None),
        output_names=output_names,
        output_labels=first.output_labels if has_same_labels else (),
        method="; ".join(dict.fromkeys(record.method for record in records)),
        held_inputs=tuple(dict.fromkeys(name for record in records for name in record.held_inputs)),
        index=_concatenate_indexes([record.index for record in records]),
        source_indices=_concatenate_indexes([record.source_indices for record in records]),
        has_row_targets=has_row_targets,
    )


def _check_compatible(first: ExplanationRecord, second: ExplanationRecord) -> None:
    check_same_scale(first, second)

    def describe(record: ExplanationRecord) -> dict[str, Any]:
        return {
            "attribute_after": record.attribute_after,
            "per_token": record.is_per_token,
            "numbers of output axes": record.base_values.ndim - 1,
            "numbers of index levels": 0 if record.index is None else record.index.nlevels,
        }

    for (name, expected), actual in zip(describe(first).items(), describe(second).values(), strict=True):
        if actual != expected:
            raise ValueError(
                f"The explanations have different {name}, {expected!r} and {actual!r}; explain the same kind of input "
                "with the same options in all."
            )


def _concatenate_indexes(indexes: list[Any]) -> pd.Index | None:
    if any(index is None for index in indexes):
        return None
    return indexes[0].append([reorder_levels(index, indexes[0]) for index in indexes[1:]])


def _concatenate_layouts(layouts: list[Layout]) -> Layout:
    if any(isinstance(layout, DenseLayout) for layout in layouts):
        layouts = [layout.to_dense() if isinstance(layout, SparseLayout) else layout for layout in layouts]
    if any(layout.standard_error is None for layout in layouts):
        layouts = [replace(layout, standard_error=None) for layout in layouts]
    first, *others = layouts
    for other in others:
        if type(other) is not type(first):
            raise ValueError(
                f"The explanations have different inputs, with values of shapes {first.shape} and {other.shape}; "
                "explain the same kind of input in all."
            )
    return first.append_rows(others)
