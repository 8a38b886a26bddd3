"""Trial passes that infer the kind of a network's outputs, and verify that rows are independent."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from unifiedig._ir import Array, Options, Outputs
from unifiedig._ir.normalization import PROBE_DISTANCES, are_probabilities
from unifiedig._ir.outputs import OutputKind
from unifiedig._networks.arrays import take_rows
from unifiedig._networks.contract import (
    Inputs,
    Key,
    Network,
    NetworkTraits,
    NoGradientError,
    Observation,
    UnsortedBatchError,
    is_regression,
)
from unifiedig._networks.function import AttributionPoint, build_pass_arguments, flatten_points
from unifiedig._networks.obstacles import describe_obstacles

#: Tolerance for the sum of k probabilities, in multiples of ``eps * sqrt(k)``.
_PROBABILITY_SUM_EPS = 4
#: Upper limit on that tolerance, which would accept almost any sum in half precision.
_MAX_PROBABILITY_SUM_ERROR = 0.05
#: Tolerance, in multiples of `eps`, for two runs on the same batch.
_REPEAT_TOLERANCE_EPS = 16
#: Different batches use different summation orders, so only this fraction of their digits must agree.
_BATCH_DIGIT_FRACTION = 0.4
_NO_GRADIENT_CAUSE = "The model may only compare its inputs, or index a table with them instead of an embedding layer."
_TRANSPOSE_HINT = (
    "If the model takes its rows along another axis, as with batch_first=False, put them first in X and wrap the "
    "model: unifiedig.TorchModel(lambda x: model(x.transpose(0, 1))). If its output is time first too, transpose it."
)
ROWS_FIRST = f"It must have one entry per row, along its first axis. {_TRANSPOSE_HINT}"
UNREACHED_LAYER = "No gradient leads from the model's output to that layer; name another in attribute_after."
BATCH_DEPENDENCE = (
    "The model's output for a row depends on the other rows in the batch, so a row has no attribution of its own. "
    f"Give batch normalization running statistics, and reduce over no sample axis. {_TRANSPOSE_HINT}"
)


class Probe:
    """Observations of one row, alone and second in a batch whose first row has a baseline's floating-point inputs."""

    def __init__(self, network: Network, pair: Inputs, options: Options) -> None:
        self.network = network
        self._options = options
        self._baseline = take_rows(pair, slice(1))
        self.row = take_rows(pair, slice(1, 2))
        self.single_row = network.observe(self.row)
        self.size = 1 if options.gradient_batch_size == 1 else 2
        self.row_pair = self._observe_pair(pair) if self.size == 2 else network.observe(self.row)
        network.record_sample(pair if self.size == 2 else self.row)

    def _observe_pair(self, pair: Inputs) -> Observation:
        try:
            return self.network.observe(pair)
        except UnsortedBatchError as unsorted:
            swapped = self.network.observe(take_rows(pair, unsorted.order))
            return swapped._replace(outputs=np.atleast_1d(swapped.outputs)[::-1])

    def find_attribution_point(self, index: int) -> AttributionPoint | None:
        """Return the attribution point of the layer output `index`, or None if it has no sample axis."""
        single_shape = self.single_row.layer_outputs[index].values.shape
        pair_shape = self.row_pair.layer_outputs[index].values.shape
        if len(single_shape) < len(pair_shape):  # The model squeezed a batch of one.
            return AttributionPoint(pair_shape[1:], layer_output_index=index)
        axes = [
            axis
            for axis, length in enumerate(single_shape)
            if (length != pair_shape[axis] if self.size == 2 else length == 1)
        ]
        if not axes:
            # With a batch size of 1, the entire layer output belongs to that sample.
            return AttributionPoint(single_shape, layer_output_index=index, is_merged=True) if self.size == 1 else None
        shape = self.single_row.layer_outputs[index].values.swapaxes(0, axes[0]).shape
        return AttributionPoint(shape[shape[0] == 1 :], layer_output_index=index, axis=axes[0], is_merged=shape[0] > 1)

    def measure_traits(self, attribution_points: Sequence[AttributionPoint]) -> NetworkTraits:
        """Return what a pass through the attribution points shows. Raise if no gradient reaches any of them."""
        cause = None
        if attribution_points:
            traits = self.network.measure_traits(*self._build_arguments(attribution_points))
            if any(
                point.layer_output_index is not None or point.key not in traits.unused_inputs
                for point in attribution_points
            ):
                return traits
            cause = describe_obstacles(self.network.find_obstacles(*self._build_arguments(attribution_points)))
        raise NoGradientError(
            f"No gradient leads from the model's output to X. {cause or _NO_GRADIENT_CAUSE} Remove the cause, name a "
            "later layer with attribute_after, or pass fallback='black_box'."
        )

    def _build_arguments(
        self, attribution_points: Sequence[AttributionPoint]
    ) -> tuple[Inputs, list[Key], dict[int, Any]]:
        dtype = self._get_point_dtype(attribution_points)
        points = flatten_points(attribution_points, self.row, self.single_row.layer_outputs).astype(dtype)
        return build_pass_arguments(attribution_points, self.row, points)

    def infer_outputs(self, attribution_points: Sequence[AttributionPoint], eps: float) -> Outputs:
        outputs = self._flatten_outputs()
        self._require_deterministic_row_output(outputs[0], outputs[-1], np.abs(outputs).max(), eps)
        kind = self._infer_output_kind()
        output_count = outputs.shape[1]
        labels = self.network.labels
        if (
            kind == "scores"
            and output_count > 1
            and self.single_row.final_activation is None
            and self._always_returns_probabilities(attribution_points, outputs, eps)
        ):
            kind = "probabilities"
        is_assumed = self._is_assumed(kind)
        is_shaped = len(self.output_shape) > 1 and output_count > 1 and kind not in ("scores", "probabilities")
        if kind == "regression" or is_shaped:
            shape = self.output_shape if is_shaped else None
            return Outputs(
                kind, output_count, _validate_labels(labels, output_count), eps, shape=shape, is_assumed=is_assumed
            )
        if output_count == 1 and labels is not None and len(labels) == 1:
            labels = (f"not {labels[0]}", labels[0])
        return Outputs(kind, output_count, _validate_labels(labels, max(output_count, 2)), eps, is_assumed=is_assumed)

    def _is_assumed(self, kind: OutputKind) -> bool:
        """Return whether `kind` is only a default, which neither the options nor the model confirm."""
        if self._options.resolved_output_kind != "auto" or self._options.output_scale != "auto":
            return False
        if kind == "regression":
            return self.network.selects_output
        return kind == "scores" and not (
            self.network.declared_kind or self.single_row.final_activation or self.single_row.is_classifier
        )

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's output. It is read from the pair, since a model may squeeze a batch of one."""
        shape = np.shape(self.row_pair.outputs)
        return shape[1:] if shape[:1] == (self.size,) else shape

    def _infer_output_kind(self) -> OutputKind:
        """Infer the kind from, in order: the options, the model's declaration, its final activation, its shape."""
        declared = self.network.declared_kind
        activation = self.single_row.final_activation
        shape = self.output_shape
        is_auto = self._options.resolved_output_kind == "auto"
        is_vector = max(shape, default=1) == prod(shape)
        if is_regression(self._options, declared):
            return "regression"
        if self._options.resolved_output_kind == "multilabel":
            if activation == "softmax":
                raise ValueError(
                    "output_kind='multilabel' declares independent labels, but the model ends in a softmax. Leave "
                    "output_kind out, or make the model return logits."
                )
            is_probability = activation == "hidden sigmoid" or (
                activation is None and declared == "label_probabilities"
            )
            return "label_probabilities" if is_probability else "label_scores"
        if activation == "softmax" or (declared == "scores" and is_vector and activation != "hidden sigmoid"):
            return "scores"
        if activation == "sigmoid" or declared == "label_scores":
            return "label_scores"
        if activation == "hidden sigmoid" or declared == "label_probabilities":
            return "regression" if is_auto and prod(shape) == 1 else "label_probabilities"
        if is_auto and (len(shape) > 1 or prod(shape) == 1):
            return "regression"
        if not is_vector:
            raise ValueError(
                f"The model's output for one row has shape {shape}, which is not a vector of class scores. Make it "
                "return the vector to explain, as unifiedig.TorchModel(model, output=...) does, or pass "
                "output_kind='regression' to explain every entry."
            )
        return "scores"

    def _always_returns_probabilities(
        self, attribution_points: Sequence[AttributionPoint], outputs: Array, eps: float
    ) -> bool:
        """Return whether the outputs are probabilities for any input, as those of a mean of softmaxes are.

        The outputs may sum to one only for these particular rows, so `outputs` can only refute it. It is confirmed at
        random points that do not depend on X.
        """
        tolerance = min(_PROBABILITY_SUM_EPS * eps * outputs.shape[1] ** 0.5, _MAX_PROBABILITY_SUM_ERROR)
        has_finite_row = np.isfinite(outputs).all(axis=1).any()
        if not attribution_points or (has_finite_row and not are_probabilities(outputs, tolerance)):
            return False
        parts = [
            self._baseline[point.key] if point.layer_output_index is None else np.zeros(point.shape)
            for point in attribution_points
        ]
        start = np.concatenate([part.ravel() for part in parts])
        steps = np.random.default_rng(0).random((len(PROBE_DISTANCES), len(start))) * (1 + np.abs(start))
        points = (start + steps * np.c_[list(PROBE_DISTANCES)]).astype(self._get_point_dtype(attribution_points))
        passes = (build_pass_arguments(attribution_points, self.row, point[None]) for point in points)
        trial_outputs = [np.ravel(self.network.evaluate(inputs, replacements)) for inputs, _, replacements in passes]
        return are_probabilities(np.array(trial_outputs, float), tolerance)

    def _get_point_dtype(self, attribution_points: Sequence[AttributionPoint]) -> np.dtype:
        """Return the floating-point dtype that holds the values at all `attribution_points`."""
        layer_outputs = self.single_row.layer_outputs
        arrays = [
            self.row[point.key] if point.layer_output_index is None else layer_outputs[point.layer_output_index].values
            for point in attribution_points
        ]
        return np.result_type(np.float32, *(array.dtype for array in arrays))

    def _flatten_outputs(self) -> Array:
        single_outputs = np.asarray(self.single_row.outputs)
        pair_outputs = np.asarray(self.row_pair.outputs)
        if pair_outputs.size != self.size * single_outputs.size or (self.size == 2 and pair_outputs.shape[0] != 2):
            raise ValueError(
                f"The model's output has shape {pair_outputs.shape} for {self.size} rows and "
                f"{single_outputs.shape} for one. {ROWS_FIRST}"
            )
        return np.concatenate([single_outputs.reshape(1, -1), pair_outputs.reshape(self.size, -1)]).astype(float)

    def _require_deterministic_row_output(
        self, single_output: Array, batched_output: Array, magnitude: float, eps: float
    ) -> None:
        batch_difference = np.abs(single_output - batched_output).max()
        if not batch_difference > _REPEAT_TOLERANCE_EPS * eps * magnitude:
            return
        # The summation order of a kernel depends on the batch size, but is deterministic for a fixed one.
        repeat_difference = np.abs(np.ravel(self.network.observe(self.row).outputs) - single_output).max()
        if repeat_difference > _REPEAT_TOLERANCE_EPS * eps * magnitude:
            raise ValueError(
                f"The model's output is random: it moved by {repeat_difference:.3g} between two runs on the same row. "
                "Make its dropout or sampling follow evaluation mode, for example with "
                "F.dropout(x, training=self.training)."
            )
        if batch_difference > _compute_batch_rtol(eps) * magnitude:
            raise ValueError(BATCH_DEPENDENCE)


def _compute_batch_rtol(eps: float) -> float:
    """Return the relative tolerance for one row's outputs in two different batches."""
    return max(_REPEAT_TOLERANCE_EPS * eps, eps**_BATCH_DIGIT_FRACTION)


def exceeds_rounding(expected: Array, actual: Array, eps: float) -> bool:
    """Return whether two passes differ by more than a different summation order can explain."""
    tolerance = _compute_batch_rtol(eps) * max(np.abs(expected).max(), 1.0)
    return bool(np.abs(expected - actual).max() > tolerance)


def _validate_labels(labels: tuple[object, ...] | None, count: int) -> tuple[object, ...] | None:
    if labels is not None and len(labels) != count:
        raise ValueError(f"The model has {len(labels)} output names for {count} outputs; give one name to each.")
    return labels
