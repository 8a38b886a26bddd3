"""Implements `Explanation.to_frame`."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from unifiedig._explanation.per_token import sum_output_tokens
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._ir import Array


def build_frame(
    record: ExplanationRecord,
    *,
    include_data: bool,
    include_standard_error: bool = False,
    include_integration_error: bool = False,
) -> pd.DataFrame:
    """Build the frame that `Explanation.to_frame` documents.

    Parameters
    ----------
    record : ExplanationRecord
    include_data : bool
        Whether to add the feature values.
    include_standard_error : bool, default False
        Whether to add ``standard_error[column]`` for each attribution column, if the record has standard errors.
    include_integration_error : bool, default False
        Whether to add an ``integration_error`` column.
    """
    if record.is_per_token:
        return _build_token_pair_frame(record, include_data)

    columns = record.layout.to_frame_columns(include_data=include_data)
    rows = columns.row_indices
    suffixes = [f"[{name}]" for name in record.output_names] if record.layout.output_shape else [""]
    value_names = [name + suffix for name in columns.value_names for suffix in suffixes]
    value_shape = len(rows), len(value_names)

    blocks = [pd.DataFrame(columns.key_columns)] if columns.key_columns else []
    blocks.append(pd.DataFrame(columns.values.reshape(value_shape), columns=value_names))
    blocks.append(pd.DataFrame({**_get_row_columns(record, rows, suffixes), **columns.span_columns}))
    if columns.data is not None:
        blocks.append(columns.data)
    if include_standard_error and columns.standard_error is not None:
        error_names = [f"standard_error[{name}]" for name in value_names]
        blocks.append(pd.DataFrame(columns.standard_error.reshape(value_shape), columns=error_names))
    if include_integration_error:
        blocks.append(pd.DataFrame({"integration_error": record.integration_error[rows]}))

    frame = pd.concat(blocks, axis=1).set_axis(record.row_labels[rows])
    return frame.set_axis(_deduplicate_names(frame.columns), axis=1)


def _get_row_columns(record: ExplanationRecord, rows: Array, suffixes: list[str]) -> dict[str, Array]:
    """Return the columns that describe a whole row, at the indices `rows`. `suffixes` has one entry for each output."""
    columns: dict[str, Array] = {}
    for name, values in (("base_value", record.base_values), ("completeness_error", record.completeness_error)):
        by_output = values.reshape(-1, len(suffixes))[rows].T
        columns.update(zip([name + suffix for suffix in suffixes], by_output, strict=True))
    if record.has_row_targets:
        columns["target"] = np.array(record.output_names, str)[rows]
    return columns


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append underscores to repeated names, as when a feature is named ``base_value``."""
    unique_names: dict[str, None] = {}
    for name in names:
        while name in unique_names:
            name += "_"
        unique_names[name] = None
    return list(unique_names)


def _build_token_pair_frame(record: ExplanationRecord, include_data: bool) -> pd.DataFrame:
    """Build a frame with one row for each pair of input and output token. Output tokens may repeat."""
    values = record.layout.values
    input_counts = np.array([row.shape[0] for row in values], int)
    output_counts = np.array([row.shape[1] for row in values], int)

    def tile_over_inputs(by_output: Iterable[Array], dtype: type) -> Array:
        return np.concatenate([np.empty(0, dtype), *map(np.tile, by_output, input_counts)])

    frame = build_frame(sum_output_tokens(record), include_data=include_data)
    frame = frame.iloc[np.arange(len(frame)).repeat(output_counts.repeat(input_counts))].assign(
        attribution=np.concatenate([np.empty(0), *(row.ravel() for row in values)]),
        base_value=tile_over_inputs(record.base_values, float),
        completeness_error=tile_over_inputs(record.completeness_error, float),
        target=tile_over_inputs((np.array(tokens, object) for tokens in record.get_row_targets()), object),
    )
    target_positions = tile_over_inputs(map(np.arange, output_counts), int)
    frame.insert(frame.columns.get_loc("target"), "target_position", target_positions)
    return frame
