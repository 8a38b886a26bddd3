"""Implements `Explanation.to_shap`."""

import html
from typing import Any

from unifiedig._explanation.layouts import RaggedLayout
from unifiedig._explanation.per_token import unify_output_tokens
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._explanation.shap_format import escape_label


def to_shap(record: ExplanationRecord, image: bool | None) -> Any:
    """Convert `record` to a `shap.Explanation` that shares no memory with it."""
    try:
        import shap
    except ImportError as error:
        raise ImportError("to_shap needs SHAP: pip install shap") from error

    record.check_not_empty("to_shap")
    if record.is_per_token:
        record = unify_output_tokens(record)
    layout = record.layout
    base_values = record.base_values.copy()

    output_ndim = len(layout.output_shape)
    if output_ndim > 1:  # SHAP supports one output axis.
        flat_shape = (layout.output_count,)
        layout = layout.map_values(lambda array: array.reshape(array.shape[:-output_ndim] + flat_shape), flat_shape)
        base_values = base_values.reshape(-1, *flat_shape)

    # SHAP would interpret a list with the name of a single output as an output axis.
    output_names = None
    if output_ndim:
        # The text plot inserts output names into its HTML without escaping them.
        escape = html.escape if isinstance(layout, RaggedLayout) else escape_label
        output_names = [escape(name) for name in record.output_names]
    return shap.Explanation(base_values=base_values, output_names=output_names, **layout.to_shap_arguments(image))
