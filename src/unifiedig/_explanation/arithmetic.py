"""Linear operations on explanations: multiples, sums, differences and contrasts."""

from dataclasses import replace
from typing import Any

import numpy as np

from unifiedig._explanation.layouts import DenseLayout, Layout, SparseLayout
from unifiedig._explanation.record import UNKNOWN_SCALE, ExplanationRecord
from unifiedig._inputs.alignment import find_row_indices
from unifiedig._inputs.frames import match_columns
from unifiedig._ir import format_names
from unifiedig._ir.labels import find_label_indices, flatten_index


def scale_record(record: ExplanationRecord, factor: float) -> ExplanationRecord:
    """Multiply the explained output by `factor`."""
    return replace(
        record,
        layout=record.layout.scale_values(factor),
        base_values=record.base_values * factor,
        completeness_error=record.completeness_error * factor,
        output_labels=() if _is_binary_probability(record) else record.output_labels,
    )


def add_records(first: ExplanationRecord, second: ExplanationRecord, *, subtract: bool = False) -> ExplanationRecord:
    """Add `second` to `first`, or subtract it. Rows, features and outputs are matched by label."""
    check_same_scale(first, second)
    second = align_outputs(_align_rows(second, first), first)
    if subtract:
        second = scale_record(second, -1.0)
    layout = _add_layouts(first.layout, second.layout)

    absolute_error = sum(record.integration_error * record.layout.compute_row_norms() for record in (first, second))
    norms = layout.compute_row_norms()
    has_same_labels = set(first.output_labels) == set(second.output_labels) and not _is_binary_probability(first)
    result = replace(
        first,
        layout=layout,
        base_values=first.base_values + second.base_values,
        completeness_error=first.completeness_error + second.completeness_error,
        integration_error=absolute_error / np.where(norms > 0, norms, np.inf),
        background_error=None,
        method="; ".join(dict.fromkeys([first.method, second.method])),
        output_labels=first.output_labels if has_same_labels else (),
    )
    if first.output_names == second.output_names:
        return result

    # The explanations have one output each, but not the same one.
    has_row_targets = first.has_row_targets or second.has_row_targets
    names = [record.get_row_targets() if has_row_targets else record.output_names for record in (first, second)]
    output_names = [_combine_names(*pair, subtract=subtract) for pair in zip(*names, strict=True)]
    return replace(result, output_names=output_names, output_labels=(), has_row_targets=has_row_targets)


def check_same_scale(first: ExplanationRecord, second: ExplanationRecord) -> None:
    """Raise unless the two records are known to explain the same quantity."""
    if UNKNOWN_SCALE in (first.output_scale, second.output_scale):
        raise ValueError(
            f"The two explanations have output_scale {first.output_scale!r} and {second.output_scale!r}; expected "
            "known, equal scales. Pass output_scale to Explanation(...), or use save() and load_explanation()."
        )
    if first.output_scale != second.output_scale:
        raise ValueError(
            f"The two explanations have output_scale {first.output_scale!r} and {second.output_scale!r}; expected "
            "equal scales. Explain both with the same output_scale."
        )


def compute_contrast(record: ExplanationRecord, first: Any, second: Any) -> ExplanationRecord:
    """Subtract the output `second` from the output `first`, as `Explanation.contrast` documents."""
    labels = record.output_labels
    if len(labels) < 2:
        raise ValueError("contrast needs two outputs to compare; explain a classifier without target.")
    output_shape = record.layout.output_shape
    first_index, second_index = (
        flatten_index(key, output_shape, "contrast")
        if isinstance(key, tuple)
        else find_label_indices([key], labels, "contrast")[0]
        for key in (first, second)
    )
    if first_index == second_index:
        raise ValueError(f"contrast needs two different classes, but got {labels[first_index]!r} twice.")
    weights = np.zeros(len(labels))
    weights[first_index] = 1
    weights[second_index] = -1

    if output_shape:
        weights = weights.reshape(output_shape)
        result = replace(
            record,
            layout=record.layout.combine_outputs(weights),
            base_values=np.tensordot(record.base_values, weights, weights.ndim),
            completeness_error=np.tensordot(record.completeness_error, weights, weights.ndim),
        )
    elif _is_binary_probability(record):
        # Only the second class's probability p is stored, and p - (1 - p) = 2p - 1.
        result = scale_record(record, 2 * weights[1])
        result = replace(result, base_values=result.base_values - weights[1])
    else:
        # The margin of a binary classifier is already the second class's score minus the first's.
        result = scale_record(record, weights[1])
    return replace(
        result,
        output_names=[f"{labels[first_index]} - {labels[second_index]}"],
        output_labels=(),
        output_scale="margin" if record.output_scale == "centered_score" else record.output_scale,
    )


def _is_binary_probability(record: ExplanationRecord) -> bool:
    """Return whether a contrast would rely on two probabilities summing to one, which arithmetic does not preserve."""
    return record.output_scale == "probability" and not record.layout.output_shape


def _align_rows(record: ExplanationRecord, reference: ExplanationRecord) -> ExplanationRecord:
    """Reorder the rows of `record` to match the row labels of `reference`."""
    labels = record.row_labels
    expected = reference.row_labels
    if labels.identical(expected):
        return record
    if (record.index is None) != (reference.index is None) and not labels.equals(expected):
        raise ValueError(
            "The two explanations have different rows: only one has index labels, so they cannot be matched. Explain "
            "the same DataFrame, or the same array, in both."
        )
    # MultiIndex levels may be in another order, so for those only `find_row_indices` can compare the labels.
    if len(labels) != len(expected) or (labels.nlevels == 1 and not expected.isin(labels).all()):
        unmatched = expected.symmetric_difference(labels, sort=False).tolist()
        raise ValueError(
            f"The two explanations have different rows ({len(expected)} and {len(labels)}; labels in only one: "
            f"{format_names(unmatched)}). Explain the same rows in both, or compare the means of their to_frame()."
        )
    indices = find_row_indices(labels, expected, "The second explanation", "the first")
    if len(np.unique(indices)) < len(indices):
        raise ValueError("The first explanation has duplicate index labels and the second has none; use one index.")
    return record.take_rows(indices)


def align_outputs(record: ExplanationRecord, reference: ExplanationRecord) -> ExplanationRecord:
    """Reorder the outputs of `record` to match the output names of `reference`. A single output is unchanged."""
    output_ndim = len(reference.layout.output_shape)
    has_same_names = record.output_names == reference.output_names
    has_fixed_order = output_ndim > 1 or record.is_per_token or reference.is_per_token
    if len(record.layout.output_shape) != output_ndim or (has_fixed_order and not has_same_names):
        raise ValueError(
            f"The two explanations have different outputs, {format_names(reference.output_names)} and "
            f"{format_names(record.output_names)}; explain the same outputs in both."
        )
    if has_same_names or not output_ndim:
        return record

    order = match_columns(
        record.output_names, reference.output_names, "the second explanation's outputs", "those of the first"
    )
    return replace(
        record,
        layout=record.layout.reorder_outputs(order),
        base_values=record.base_values[:, order],
        completeness_error=record.completeness_error[:, order],
        output_names=reference.output_names,
    )


def _add_layouts(first: Layout, second: Layout) -> Layout:
    """Add two layouts of one type, or a sparse and a dense one."""
    if isinstance(first, SparseLayout) and isinstance(second, DenseLayout):
        first = first.to_dense()
    if isinstance(first, DenseLayout) and isinstance(second, SparseLayout):
        second = second.to_dense()
    if type(first) is not type(second):
        raise ValueError(
            f"The two explanations have different inputs, with values of shapes {first.shape} and {second.shape}; "
            "explain the same inputs in both."
        )
    return first.add_values(second)


def _combine_names(first: str, second: str, *, subtract: bool) -> str:
    """Name the sum or difference of two outputs. Equal names stay, as when two models are compared."""
    if first == second:
        return first
    if not subtract:
        return f"{first} + {second}"
    is_compound = " - " in second or " + " in second
    return f"{first} - ({second})" if is_compound else f"{first} - {second}"
