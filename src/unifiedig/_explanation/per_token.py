"""Records of generated text. With ``per_token=True``, a row has a value for each pair of input and output token."""

from dataclasses import replace

import numpy as np

from unifiedig._explanation.layouts.ragged import pack_rows
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._ir import Array
from unifiedig._ir.outputs import ResolvedOutputs


def apply_resolved_outputs(record: ExplanationRecord, outputs: ResolvedOutputs) -> ExplanationRecord:
    """Set the output names from `outputs`, and remove the padding of rows that have fewer output tokens."""
    names = outputs.names
    record = replace(record, has_row_targets=not outputs.is_shared, is_per_token=outputs.per_token)
    if outputs.is_shared:
        return replace(record, output_names=names[0])
    if not outputs.per_token:
        return replace(record, output_names=[name for (name,) in names])

    def remove_padding(array: Array) -> Array:
        return pack_rows(row[: len(tokens)] for row, tokens in zip(array, names, strict=True))

    return replace(
        record,
        base_values=remove_padding(record.base_values),
        completeness_error=remove_padding(record.completeness_error),
        output_names=names,
    )


def unify_output_tokens(record: ExplanationRecord) -> ExplanationRecord:
    """Convert the output tokens, which must be equal in all rows, to an ordinary output axis."""
    tokens, *other_rows = record.get_row_targets()
    if any(other_tokens != tokens for other_tokens in other_rows):
        raise ValueError(
            "The rows have different output tokens, but a common output axis is required; take one, as in "
            "explanation[0]."
        )
    return replace(
        record,
        layout=replace(record.layout, output_shape=(len(tokens),)),
        base_values=np.stack(list(record.base_values)),
        completeness_error=np.stack(list(record.completeness_error)),
        output_names=tokens,
        has_row_targets=False,
        is_per_token=False,
    )


def sum_output_tokens(record: ExplanationRecord) -> ExplanationRecord:
    """Sum over each row's output tokens, which gives the attributions of its whole generated text."""
    return replace(
        record,
        layout=record.layout.map_values(lambda row: row.sum(axis=1), ()),
        base_values=np.array([row.sum() for row in record.base_values]),
        completeness_error=np.array([row.sum() for row in record.completeness_error]),
        output_names=["".join(tokens) for tokens in record.get_row_targets()],
        has_row_targets=True,
        is_per_token=False,
    )
