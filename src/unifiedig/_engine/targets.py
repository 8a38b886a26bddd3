"""Resolves `target` and `versus` to the output that is explained for each row."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from unifiedig._engine.scales import Scale, build_target_scale, flatten_per_row, get_output_labels
from unifiedig._ir import Array, Batch, Options, Outputs, Request
from unifiedig._ir.labels import find_label_indices, flatten_index, format_output_name, is_shared_target
from unifiedig._ir.request import SupportsOutputSelection

#: The placeholder for the index of a row's predicted class, which is known only once the model has run.
_PREDICTED = -1


class Targets:
    """The output index of `target`, and optionally of `versus`, for each row of a request.

    Parameters
    ----------
    request : Request
    options : Options
    target, versus
        As passed to `Explainer.__call__`, in the row order of X. `versus` may be None.

    Attributes
    ----------
    needs_predictions : bool
        Whether `target` or `versus` is ``"predicted"``. Each batch then has its own scale.
    is_shared : bool
        Whether all rows explain the same output.
    request : Request
        The request to explain: the original one, or one that computes only the selected outputs.
    scale : Scale
        The scale for `request`. With `needs_predictions`, only its name and shape apply.
    """

    def __init__(self, request: Request, options: Options, target: Any, versus: Any) -> None:
        self._outputs = request.outputs
        self._options = options
        self._target_indices = self._resolve_indices(target, "target", request.n_rows)
        self._versus_indices = None if versus is None else self._resolve_indices(versus, "versus", request.n_rows)
        self.needs_predictions = any(map(_is_predicted, (self._target_indices, self._versus_indices)))
        self.is_shared = not self.needs_predictions and is_shared_target(target) and is_shared_target(versus)

        reduced_request = self._select_outputs(request)
        if reduced_request is None:
            self.request = request
            self.scale = build_target_scale(request.outputs, options, self._target_indices, self._versus_indices)
        else:
            self.request = reduced_request
            self.scale = self._build_reduced_scale(reduced_request.outputs)

    def build_batch_scale(self, batch: Batch) -> Scale:
        """Build the scale of `batch`, with each row's predicted class in place of ``"predicted"``."""
        predicted = np.zeros(len(self._target_indices), int)
        predicted[batch.paths.row_ids] = _find_predicted_classes(self._outputs, batch.predict())
        target_indices = predicted if _is_predicted(self._target_indices) else self._target_indices
        versus_indices = predicted if _is_predicted(self._versus_indices) else self._versus_indices
        return build_target_scale(self._outputs, self._options, target_indices, versus_indices)

    def get_output_names(self, variant_ids: Array) -> list[str]:
        """Return one output name if `is_shared`, and otherwise one for each row.

        `variant_ids`, of shape (rows,), has each row's `Scale.variant_ids` entry, which encodes the predicted classes.
        """
        target_indices = self._target_indices
        versus_indices = self._versus_indices
        if self.needs_predictions:
            versus_codes, target_indices = np.divmod(variant_ids, len(get_output_labels(self._outputs)))
            versus_indices = None if versus_indices is None else versus_codes - 1

        rows = slice(1 if self.is_shared else None)
        target_names = self._format_labels(target_indices[rows])
        if versus_indices is None:
            return target_names
        versus_names = self._format_labels(versus_indices[rows])
        return [f"{target} - {versus}" for target, versus in zip(target_names, versus_names, strict=True)]

    def _resolve_indices(self, value: Any, argument: str, row_count: int) -> Array:
        """Convert `value`, the argument called `argument`, to flat output indices of shape (row_count,)."""
        outputs = self._outputs
        if isinstance(value, str) and value == "predicted" and value not in (outputs.labels or ()):
            if outputs.kind == "regression":
                raise ValueError(
                    f"{argument}='predicted' needs a classifier; for a regressor, name an output or omit {argument}. "
                    "If this is a network whose outputs are class scores, pass output_kind='classification'."
                )
            return np.full(row_count, _PREDICTED)
        if isinstance(value, tuple):
            shape = outputs.shape or (len(get_output_labels(outputs)),)
            return np.full(row_count, flatten_index(value, shape, argument))
        if outputs.shape is not None and not is_shared_target(value) and all(np.ndim(entry) == 1 for entry in value):
            flat_indices = [flatten_index(entry, outputs.shape, argument) for entry in np.asarray(value, object)]
            return flatten_per_row(np.array(flat_indices), row_count, argument)

        keys = [value] if is_shared_target(value) else flatten_per_row(value, row_count, argument)
        if outputs.shape is not None and all(_is_valid_index(key, outputs.output_count) for key in keys):
            # Generating a label for every output of a segmentation model would take longer than the explanation.
            indices = np.array(keys, int)
        else:
            indices = find_label_indices(keys, get_output_labels(outputs), argument)
        return indices.repeat(row_count) if is_shared_target(value) else indices

    def _select_outputs(self, request: Request) -> Request | None:
        """Return a request that computes only the selected outputs, or None if that is not possible.

        The elements of an output with several axes are independent, so the others can stay on the model's device.
        """
        if request.outputs.shape is None or self.needs_predictions or not isinstance(request, SupportsOutputSelection):
            return None
        columns = [indices for indices in (self._target_indices, self._versus_indices) if indices is not None]
        return request.select_outputs(np.column_stack(columns))

    def _build_reduced_scale(self, outputs: Outputs) -> Scale:
        """Build the scale for the `outputs` of `_select_outputs`: the target, then `versus` if there is one."""
        zeros = np.zeros_like(self._target_indices)
        if self._versus_indices is not None:
            scale = build_target_scale(outputs, self._options, zeros, zeros + 1)
        elif outputs.kind == "regression":
            scale = build_target_scale(outputs, self._options, zeros, None)
        else:
            # A single label is a binary classifier, and the label applies in class 1.
            scale = build_target_scale(outputs, self._options, zeros + 1, None)
        return replace(scale, variant_ids=np.arange(len(zeros)))

    def _format_labels(self, flat_indices: Array) -> list[str]:
        outputs = self._outputs
        if outputs.labels is None and outputs.shape is not None:
            return [
                format_output_name(index) for index in zip(*np.unravel_index(flat_indices, outputs.shape), strict=True)
            ]
        labels = get_output_labels(outputs)
        return [str(labels[index]) for index in flat_indices]


def _is_predicted(indices: Array | None) -> bool:
    return indices is not None and indices[0] == _PREDICTED


def _is_valid_index(key: Any, output_count: int) -> bool:
    return isinstance(key, Integral) and 0 <= int(key) < output_count


def _find_predicted_classes(outputs: Outputs, raw_outputs: Array) -> Array:
    """Return each row's predicted class index, from `raw_outputs` of shape (rows, raw outputs)."""
    if outputs.predict_class:
        return outputs.predict_class(raw_outputs)
    if raw_outputs.shape[1] > 1:
        return raw_outputs.argmax(axis=1)
    threshold = 0.5 if outputs.kind == "label_probabilities" else 0.0
    return (raw_outputs[:, 0] > threshold).astype(int)
