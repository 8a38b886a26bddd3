"""The `Network` that runs a framework's compiled functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unifiedig._ir import EPS32, Array, Function, Options, iter_chunks
from unifiedig._ir.device import HOST
from unifiedig._ir.memory import BATCH_ELEMENTS
from unifiedig._networks.activations import verify_scores
from unifiedig._networks.arrays import count_rows
from unifiedig._networks.compiled.cache import CompilationCache
from unifiedig._networks.compiled.compiler import Compiler, GradientSource, LayerOutputs, ModelSnapshot, TracedPass
from unifiedig._networks.compiled.padding import BATCH_SIZES, compute_padded_size, resize_batch, resize_inputs
from unifiedig._networks.contract import (
    Backward,
    FinalActivation,
    Inputs,
    InvalidNetworkError,
    Key,
    LayerOutput,
    Network,
    NetworkTraits,
    Observation,
    OutputSelection,
)
from unifiedig._networks.obstacles import Obstacle
from unifiedig._networks.probe import UNREACHED_LAYER
from unifiedig._networks.tensors import NetworkModel

#: Maximum number of backward passes in one compiled function.
_MAX_SEEDS = 16
#: A pass may have this many elements for each weight, to amortize loading the weights.
_ELEMENTS_PER_WEIGHT = 2


def build_compiled_model(
    take_snapshot: Callable[[], ModelSnapshot], compiler: Compiler, options: Options
) -> NetworkModel:
    cache = CompilationCache()

    def open_network() -> CompiledNetwork:
        snapshot = take_snapshot()
        cache.clear_if_outdated(snapshot)
        return CompiledNetwork(snapshot, compiler, cache, options)

    return NetworkModel(open_network)


class CompiledNetwork(Network):
    def __init__(self, snapshot: ModelSnapshot, compiler: Compiler, cache: CompilationCache, options: Options) -> None:
        self._snapshot = snapshot
        self._compiler = compiler
        self._cache = cache
        self._compute_padded_size = partial(compute_padded_size, options.gradient_batch_size or BATCH_SIZES[-1])
        if snapshot.dtype is not None:
            self.dtype = np.float64 if snapshot.dtype == "float64" else np.float32
        self.labels = snapshot.labels
        self.has_embedding = snapshot.has_embedding
        self.input_names = snapshot.input_names
        self.n_inputs = len(snapshot.input_names) or 1
        self.declared_kind = snapshot.declared_kind
        self.computes_masks = snapshot.computes_masks
        # `observe` measures these properties of the model, and `measure_traits` the device.
        self._final_activation: FinalActivation = None
        self._output_count = 0
        #: The batch axis of each layer output, or None.
        self._batch_axes: list[Any] = []
        self._device = HOST

    def observe(self, inputs: Inputs) -> Observation:
        row_count, padded_size = self._get_batch_sizes(inputs)
        padded = resize_inputs(inputs, padded_size)
        outputs, _, recorded = self._run_forward(padded, {})
        graph = self._trace_graph(padded, {})
        self._final_activation = graph.final_activation
        self._output_count = outputs.size // padded_size
        self._batch_axes = self._find_batch_axes(inputs) if recorded else []

        layer_outputs = []
        for parts, axis in zip(recorded, self._batch_axes, strict=True):
            arrays = [np.asarray(part) for part in parts if part is not None]
            layer_outputs.append(LayerOutput(*(resize_batch(array, axis, padded_size, row_count) for array in arrays)))
        return Observation(outputs[:row_count], layer_outputs, graph.final_activation, graph.is_logits)

    def predict(self, inputs: Inputs) -> Array:
        row_count, padded_size = self._get_batch_sizes(inputs)
        padded = resize_inputs(inputs, padded_size)
        outputs, returned, _ = self._run_forward(padded, {})
        if self._final_activation:
            graph = self._trace_graph(padded, {})
            returned = np.asarray(returned).reshape(padded_size, -1)
            verify_scores(outputs.reshape(padded_size, -1), returned, graph.final_activation, graph.eps)
        return outputs[:row_count]

    def record_sample(self, inputs: Inputs) -> None:
        self._cache.record_fingerprint(self._snapshot, inputs)

    def find_obstacles(self, inputs: Inputs, moving: Sequence[Key], replacements: LayerOutputs) -> frozenset[Obstacle]:
        return self._trace_graph(*self._pad_arguments(inputs, replacements)).obstacles

    def evaluate(self, inputs: Inputs, replacements: LayerOutputs) -> Array:
        return self._run_forward(*self._pad_arguments(inputs, replacements))[0][: count_rows(inputs)]

    def pullback(self, inputs: Inputs, moving: Sequence[Key], replacements: LayerOutputs) -> tuple[Array, Backward]:
        row_count, padded_size = self._get_batch_sizes(inputs)
        padded = self._pad_arguments(inputs, replacements)
        device = self._device
        # The first axis of a gradient runs over the seeds.
        batch_axes = [1] * len(moving) + [self._batch_axes[index] + 1 for index in replacements]

        def compute_gradients(seeds: Array) -> tuple[Any, list[Any]]:
            seeds = resize_batch(seeds.swapaxes(0, 1).astype(self.dtype or float), 1, row_count, padded_size)
            run_backward = self._cache.get_compiled(
                self._compiler.compile_backward, self._snapshot, *padded, seeds, tuple(moving)
            )
            outputs, gradients = run_backward(self._snapshot.state, *padded, seeds)
            pairs = zip(map(device.to_device, gradients), batch_axes, strict=True)
            return outputs, [resize_batch(gradient, axis, padded_size, row_count) for gradient, axis in pairs]

        def pull_back_seeds(seeds: Array) -> list[Any]:
            groups = [compute_gradients(seeds[:, group])[1] for group in iter_chunks(seeds.shape[1], _MAX_SEEDS)]
            if len(groups) == 1:
                return groups[0]
            return [device.xp.concatenate(parts, 0) for parts in zip(*groups, strict=True)]

        selection = inputs.get(OutputSelection.ENTRIES)
        output_count = self._output_count if selection is None else selection.shape[1]
        if output_count > 1:  # The seeds may depend on the outputs, so those come first.
            return self._run_forward(*padded)[0][:row_count], pull_back_seeds
        outputs, unit_gradients = compute_gradients(np.ones((row_count, 1, 1)))

        def scale_gradients(seeds: Array) -> list[Any]:
            if seeds.shape[1] == 1 and (seeds == 1).all():
                return unit_gradients
            return [
                device.to_device(_broadcast_seeds(seeds[..., 0].T, gradient.shape, axis)) * gradient
                for gradient, axis in zip(unit_gradients, batch_axes, strict=True)
            ]

        return np.asarray(outputs).reshape(padded_size, 1)[:row_count], scale_gradients

    def measure_traits(self, inputs: Inputs, moving: Sequence[Key], replacements: LayerOutputs) -> NetworkTraits:
        padded_inputs, padded_replacements = self._pad_arguments(inputs, replacements)
        graph = self._trace_graph(padded_inputs, padded_replacements)
        unused = frozenset(key for key in moving if GradientSource(False, key) not in graph.reached)
        reaches_layer = any(GradientSource(True, index) in graph.reached for index in replacements)
        if replacements and not reaches_layer and unused.issuperset(moving):
            raise ValueError(UNREACHED_LAYER)

        # A pass should fit the CPU cache, unless a larger batch is needed to amortize loading the weights.
        max_elements = max(BATCH_ELEMENTS, _ELEMENTS_PER_WEIGHT * self._snapshot.weight_count)
        max_batch_size = max_elements * count_rows(padded_inputs) // max(graph.element_count, 1)
        batch_size = max(size for size in BATCH_SIZES if size <= max(max_batch_size, BATCH_SIZES[1]))

        dtype = np.float32 if graph.eps >= EPS32 else np.float64
        outputs = self._call_forward(padded_inputs, {})[0]
        self._device = self._compiler.create_device(self._snapshot, outputs, dtype, self._compute_padded_size)
        eps = max(graph.eps, self._device.eps if dtype is np.float32 else 0.0)
        return NetworkTraits(eps, graph.has_kinks, unused, self._device, batch_size)

    def extract_dense_function(self, row: Inputs) -> Function | None:
        if self._snapshot.extract_dense_function is None:
            return None
        (array,) = row.values()
        return self._snapshot.extract_dense_function(array.size, self._final_activation in ("softmax", "sigmoid"))

    def _get_batch_sizes(self, inputs: Inputs) -> tuple[int, int]:
        """Return the row count and the padded batch size."""
        row_count = count_rows(inputs)
        return row_count, self._compute_padded_size(row_count)

    def _trace_graph(self, inputs: Inputs, replacements: LayerOutputs) -> TracedPass:
        return self._cache.get_compiled(self._compiler.trace_graph, self._snapshot, inputs, replacements)

    def _call_forward(self, inputs: Inputs, replacements: LayerOutputs) -> tuple[Any, Any, list[Any]]:
        """Return the three results of `Compiler.compile_forward` for a padded batch, as the framework's tensors."""
        run_forward = self._cache.get_compiled(self._compiler.compile_forward, self._snapshot, inputs, replacements)
        return run_forward(self._snapshot.state, inputs, replacements)

    def _run_forward(self, inputs: Inputs, replacements: LayerOutputs) -> tuple[Array, Any, list[Any]]:
        """Like `_call_forward`, with the outputs to explain as a NumPy array that has a row axis."""
        tensor, returned, recorded = self._call_forward(inputs, replacements)
        outputs = np.asarray(tensor)
        row_count = count_rows(inputs)
        if outputs.shape[:1] == (row_count,):
            return outputs, returned, recorded
        if row_count > 1:
            raise InvalidNetworkError(
                f"The model's output has shape {outputs.shape} for {row_count} rows, but needs one entry per row."
            )
        return outputs[None], returned, recorded

    def _pad_arguments(self, inputs: Inputs, replacements: LayerOutputs) -> tuple[Inputs, LayerOutputs]:
        row_count, padded_size = self._get_batch_sizes(inputs)

        def pad_array(array: Any, dtype: DTypeLike | None, axis: int | None) -> Any:
            return resize_batch(_cast_host_floats(array, dtype), axis, row_count, padded_size, self._device)

        padded_inputs = {key: pad_array(part, self.dtype, 0) for key, part in inputs.items()}
        padded_replacements = {
            index: pad_array(part, self.dtype or float, self._batch_axes[index]) for index, part in replacements.items()
        }
        return padded_inputs, padded_replacements

    def _find_batch_axes(self, inputs: Inputs) -> list[int | None]:
        """Return the axis of each layer output whose length changes with the batch size."""
        small, large = (
            self._trace_graph(resize_inputs(inputs, size), {}).layer_output_shapes for size in BATCH_SIZES[:2]
        )
        return [
            next((axis for axis, length in enumerate(small_shape) if length != large_shape[axis]), None)
            for small_shape, large_shape in zip(small, large, strict=True)
        ]


def _cast_host_floats(array: Any, dtype: DTypeLike | None) -> Any:
    """Cast a floating-point NumPy array to `dtype`. The compiled code casts device arrays."""
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return array.astype(dtype, copy=False) if is_float and dtype else array


def _broadcast_seeds(seeds: Array, shape: tuple[int, ...], batch_axis: int) -> Array:
    """Reshape `seeds` (m, rows) to multiply gradients of `shape` (1, ...)."""
    seeds = seeds.repeat(shape[batch_axis] // seeds.shape[1], axis=1)
    return np.expand_dims(seeds, tuple(axis for axis in range(1, len(shape)) if axis != batch_axis))
