"""A framework's network as a function of flattened attribution points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from unifiedig._ir import EPS32, Array, Function, Matrix, Paths, Pullback, iter_chunks
from unifiedig._ir.device import DeviceFunction
from unifiedig._ir.functions.combine import make_slices
from unifiedig._ir.memory import compute_batch_size
from unifiedig._networks.contract import Backward, Inputs, Key, LayerOutput, Network, NetworkTraits, UnsortedBatchError
from unifiedig._networks.obstacles import describe_obstacles

#: Maximum number of attempts to sort a batch; each packed sequence in a model may require its own order.
_MAX_SORTS = 4


@dataclass(frozen=True)
class AttributionPoint:
    """A tensor that is interpolated linearly along a path: an input or a layer output."""

    #: One sample's shape, after the sample axis has been swapped to the front.
    shape: tuple[int, ...]
    key: Key = None
    layer_output_index: int | None = None
    axis: int = 0
    #: Samples are consecutive blocks of `shape[0]` along the sample axis, as after ``ids.view(-1)``.
    is_merged: bool = False

    def flatten(self, array: Any, n: int) -> Any:
        return array.swapaxes(0, self.axis).reshape(n, -1)

    def unflatten(self, columns: Any, xp: Any) -> Any:
        return xp.swapaxes(xp.reshape(columns, (-1, *self.shape[self.is_merged :])), 0, self.axis)


def build_pass_arguments(
    attribution_points: Sequence[AttributionPoint], inputs: Inputs, x: Any, xp: Any = np
) -> tuple[Inputs, list[Key], dict[int, Any]]:
    """Return the arguments of `Network.pullback` that set `attribution_points` to `x` (rows, columns).

    In `attribution_points`, inputs must precede layer outputs.
    """
    slices = make_slices([prod(point.shape) for point in attribution_points])
    values = [(point, point.unflatten(x[:, span], xp)) for point, span in zip(attribution_points, slices, strict=True)]
    moving = {point.key: value for point, value in values if point.layer_output_index is None}
    return (
        inputs | moving,
        list(moving),
        {point.layer_output_index: value for point, value in values if point.layer_output_index is not None},
    )


def flatten_points(
    attribution_points: Sequence[AttributionPoint], inputs: Inputs, replacements: Sequence[LayerOutput]
) -> Array:
    """Return the values of `attribution_points` as one matrix of shape (rows, columns)."""
    n = len(next(iter(inputs.values())))
    parts = [
        point.flatten(
            inputs[point.key] if point.layer_output_index is None else replacements[point.layer_output_index].values, n
        )
        for point in attribution_points
    ]
    return np.concatenate(parts, axis=1, dtype=float)


def _run_in_accepted_order[Result](run: Callable[[Any], Result], count: int) -> tuple[Result, Any]:
    """Return ``run(order)`` for an order of `count` samples that the model accepts, and the inverse permutation."""
    order: Any = slice(None)
    for _ in range(_MAX_SORTS):
        try:
            return run(order), order if isinstance(order, slice) else np.argsort(order)
        except UnsortedBatchError as unsorted:
            order = np.arange(count)[order][unsorted.order]
    raise ValueError("The model packs sequences in orders that conflict; pack them with enforce_sorted=False.")


class NetworkFunction(DeviceFunction):
    """The network as a function of `attribution_points`, with all other inputs held at a row of X.

    `pullback` runs one pass of at most `batch_size` points, and its gradients stay on `device`.

    Parameters
    ----------
    inputs : dict
        Every input, with a leading row axis.
    max_batch_size : int or None
        The user's `gradient_batch_size`.
    dense_equivalent : Function, optional
        The same function in a representation that has closed-form attributions.
    row_ids : ndarray, optional
        Ascending indices in X of the rows of `inputs`, if it does not hold all rows.
    """

    def __init__(
        self,
        network: Network,
        attribution_points: Sequence[AttributionPoint],
        traits: NetworkTraits,
        n_outputs: int,
        inputs: Inputs,
        max_batch_size: int | None,
        dense_equivalent: Function | None = None,
        row_ids: Array | None = None,
    ) -> None:
        self.network = network
        self.attribution_points = attribution_points
        self.dense_equivalent = dense_equivalent
        self.reads = make_slices([prod(point.shape) for point in attribution_points])
        self.n_inputs = sum(prod(point.shape) for point in attribution_points)
        self.n_outputs = n_outputs
        self.has_kinks = traits.kinked
        self.eps = traits.eps
        self.device = traits.device
        self.batch_size = min(traits.batch_size, max_batch_size or traits.batch_size)
        self._row_ids = row_ids
        moving = [point.key for point in attribution_points if point.layer_output_index is None]
        self._held_inputs = {key: None if key in moving else value for key, value in inputs.items()}
        self.by_row = len(moving) < len(inputs)

    def _build_arguments(self, x: Any, row: Any, xp: Any = np) -> tuple[Inputs, list[Key], dict[int, Any]]:
        row = row if self._row_ids is None else np.searchsorted(self._row_ids, row)
        return build_pass_arguments(
            self.attribution_points, {key: v if v is None else v[row] for key, v in self._held_inputs.items()}, x, xp
        )

    def _reshape_outputs(self, outputs: Any, n: int) -> Array:
        if np.size(outputs) != n * self.n_outputs:
            raise ValueError(
                f"The model gave {self.n_outputs} outputs for one row, and an output of shape {np.shape(outputs)} for "
                f"{n} others. Make it return as many for every row, as unifiedig.TorchModel(model, output=...) can."
            )
        return np.asarray(outputs, float).reshape(n, self.n_outputs)

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        outputs = np.empty((len(x), self.n_outputs))
        for part in iter_chunks(len(x), self.batch_size):
            points = x[part].astype(np.float32 if self.eps >= EPS32 else float)
            outputs[part] = self._evaluate(points, None if row is None else row[part])
        return outputs

    def _evaluate(self, x: Array, row: Array | None) -> Array:
        def run(order: Any) -> Array:
            inputs, _, replacements = self._build_arguments(x[order], None if row is None else row[order])
            return self._reshape_outputs(self.network.evaluate(inputs, replacements), len(x))

        outputs, inverse_order = _run_in_accepted_order(run, len(x))
        return outputs[inverse_order]

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        n = len(x)
        xp = self.device.xp
        device_array = self.device.to_device(x)

        def run(order: Any) -> tuple[Any, Array, Backward]:
            arguments = self._build_arguments(
                self._reorder_rows(device_array, order), None if row is None else row[order], xp
            )
            return order, *self.network.pullback(*arguments)

        (order, outputs, backward), inverse_order = _run_in_accepted_order(run, n)

        def compute_gradients(seeds: Array) -> Any:
            parts = zip(self.attribution_points, backward(seeds[order]), strict=True)
            flat = [xp.reshape(xp.swapaxes(part, 1, point.axis + 1), (seeds.shape[1], n, -1)) for point, part in parts]
            gradients = self.device.to_device(xp.swapaxes(xp.concatenate(flat, 2) if len(flat) > 1 else flat[0], 0, 1))
            return self._reorder_rows(gradients, inverse_order)

        return self._reshape_outputs(outputs, n)[inverse_order], compute_gradients

    def diagnose(self, x: Array, row: Array) -> str | None:
        """Return a sentence on what blocks the gradient at the first of the points `x`, or None if nothing does."""
        point = x[:1].astype(np.float32 if self.eps >= EPS32 else float)
        return describe_obstacles(self.network.find_obstacles(*self._build_arguments(point, row[:1])))

    def _reorder_rows(self, device_array: Any, order: Any) -> Any:
        return device_array if isinstance(order, slice) else self.device.take(device_array, order)

    def compute_rows_per_batch(self, n_baselines: int) -> int:
        return compute_batch_size(max(self.n_inputs, n_baselines * self.n_outputs))

    def _run_in_batches(self, run: Callable[[Inputs, int], Array], inputs: Inputs) -> Array:
        """Concatenate ``run(batch, row_count)`` over all batches of `inputs`."""

        def run_batch(span: slice) -> Array:
            n = span.stop - span.start
            result, inverse_order = _run_in_accepted_order(
                lambda order: run({key: part[span][order] for key, part in inputs.items()}, n), n
            )
            return result[inverse_order]

        return np.concatenate(
            [run_batch(span) for span in iter_chunks(len(next(iter(inputs.values()))), self.batch_size)]
        )

    def predict(self, inputs: Inputs) -> Array:
        """Return the outputs (n, n_outputs) of the user's plain call on `inputs`."""
        return self._run_in_batches(lambda rows, n: self._reshape_outputs(self.network.predict(rows), n), inputs)

    def compute_points(self, inputs: Inputs) -> Array:
        count = max(
            (point.layer_output_index + 1 for point in self.attribution_points if point.layer_output_index is not None),
            default=0,
        )
        if not count:
            return flatten_points(self.attribution_points, inputs, ())
        return self._run_in_batches(
            lambda rows, _: flatten_points(
                self.attribution_points, rows, self.network.record_layer_outputs(rows, count)
            ),
            inputs,
        )

    def compute_baseline_outputs(self, paths: Paths) -> Array:
        """Return the outputs at the baselines.

        The shape is (1, m, outputs), or (rows, m, outputs) if baselines are paired or an input is held.
        """
        n = paths.n_rows if self.by_row or paths.paired else 1
        outputs = []
        for part in iter_chunks(n * paths.baselines_per_row, self.batch_size):
            row, baseline = paths.get_endpoint_indices(np.arange(part.start, part.stop))
            outputs.append(self(paths.baselines[baseline], paths.row_ids[row]))
        return np.concatenate(outputs).reshape(n, paths.baselines_per_row, -1)

    def bound_rounding_error(self, x: Matrix, noise: Matrix, eps: float, row: Array | None = None) -> Array:
        return (
            self.dense_equivalent.bound_rounding_error(x, noise, eps, row)
            if self.dense_equivalent
            else eps * np.abs(self(x, row))
        )
