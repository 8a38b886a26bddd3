"""The `Network` interface for a torch module or function."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from unifiedig._adapters.torch.dense import DenseReader
from unifiedig._adapters.torch.device import TorchDevice, move_to_device, to_numpy
from unifiedig._adapters.torch.diagnosis import ObstacleFinder
from unifiedig._adapters.torch.exports import STATIC_IDS, get_batch_limits, has_operator
from unifiedig._adapters.torch.graph import AutogradGraph
from unifiedig._adapters.torch.layers import LayerOutputHook, StopForwardPass, find_embedding_layers, get_named_layer
from unifiedig._adapters.torch.model_call import ModelCall, discover_modules
from unifiedig._adapters.torch.module_set import ModuleSet
from unifiedig._adapters.torch.passes import HookedLayers, InstrumentedPasses, Interceptor, disable_grad, enable_grad
from unifiedig._adapters.torch.prefix import PrefixSkipper
from unifiedig._adapters.torch.relus import RELU, ReluDevice
from unifiedig._adapters.torch.sequences import FAST_PATH_MISMATCH
from unifiedig._ir import Array, Function, Options
from unifiedig._networks.activations import verify_scores
from unifiedig._networks.arrays import count_rows, take_rows
from unifiedig._networks.contract import (
    Backward,
    Inputs,
    InvalidNetworkError,
    Key,
    LayerOutput,
    Network,
    NetworkTraits,
    Observation,
    is_regression,
    split_output_selection,
)
from unifiedig._networks.dense_graph import MAX_DENSE_WEIGHTS
from unifiedig._networks.obstacles import Obstacle
from unifiedig._networks.output_selection import SelectedOutput
from unifiedig._networks.probe import UNREACHED_LAYER, exceeds_rounding
from unifiedig._wrappers import TorchModel


class TorchNetwork(Network):
    """The `Network` interface for a torch module or function."""

    #: From the model's modules and one pass's inputs to a context for that pass, which yields the model's arguments.
    call_context: Callable[[Sequence[nn.Module], Inputs], AbstractContextManager[Inputs]] | None = None

    def __init__(self, model: nn.Module | TorchModel, options: Options) -> None:
        wrapper = model if isinstance(model, TorchModel) else TorchModel(model)
        self._function = ModelCall(wrapper, one_sample=options.gradient_batch_size == 1)
        self._options = options
        self.input_names = self._function.input_names
        self.n_inputs = self._function.n_inputs
        # Only a classifier has a probability or a margin, so `output_scale` overrides the default for `output`.
        self.selects_output = wrapper.output is not None and options.output_scale == "auto"
        self.declared_kind = "regression" if self.selects_output else self._function.declared
        #: The first observation of one row, which verifies that modules can be skipped.
        self._reference: tuple[Inputs, Observation] | None = None
        #: The inputs and the output of `attribute_after` of each row in the trial passes.
        self._observed_rows: list[tuple[Inputs, Sequence[LayerOutput]]] = []
        self._batch_limits = get_batch_limits(self._function.module)
        self._set_modules([] if self._function.module is None else list(self._function.module.modules()))
        self.has_embedding |= not self._function.is_closed

    def _set_modules(self, members: list[nn.Module]) -> None:
        """Set the modules that the model calls, and derive the dtype, device and hooked layers from them."""
        self._modules = ModuleSet(members, self._function.dtype)
        self.dtype = self._modules.dtype and (np.float64 if self._modules.dtype == torch.float64 else np.float32)
        layers, has_embedding_layers = self._find_hooked_layers()
        prefix = None if self._options.attribute_after is None else PrefixSkipper(self._list_layers(), layers[0])
        has_lookup_operators = prefix is None and has_operator(members, ("aten.embedding.",))
        self.has_embedding = has_embedding_layers or has_lookup_operators
        if has_lookup_operators and (self._batch_limits.min_size > 1 or self._batch_limits.max_size == 1):
            raise InvalidNetworkError(STATIC_IDS)
        self._passes = InstrumentedPasses(
            self._modules,
            HookedLayers(layers, prefix, has_lookup_operators),
            self._batch_limits,
            self._prepare_inputs,
            self._call,
            lambda: is_regression(self._options, self.declared_kind),
        )

    def _list_layers(self) -> list[nn.Module]:
        """Return every module that a forward pass may call."""
        return self._modules.members

    def _find_hooked_layers(self) -> tuple[list[nn.Module], bool]:
        """Return the layers whose outputs can be replaced, and whether the model has an embedding."""
        embeddings = find_embedding_layers(self._modules.members)
        name = self._options.attribute_after
        return embeddings if name is None else [get_named_layer(self._function.module, name)], bool(embeddings)

    def _find_modules(self, inputs: Inputs) -> None:
        """Discover the modules that a function calls, by running it on `inputs`."""

        def run_discovery(modules: ModuleSet) -> None:
            discovered = dict.fromkeys(modules.members)
            try:
                with modules.evaluation_context(), discover_modules(discovered), torch.no_grad(), Interceptor():
                    self._call_in_batches(modules.cast_inputs(inputs))
            finally:
                self._set_modules(list(discovered))

        with suppress(Exception):
            return run_discovery(self._modules)
        # The inputs may have lacked the dtype or the device of weights that were not known yet.
        dtype = self._modules.dtype or torch.get_default_dtype()
        run_discovery(ModuleSet(self._modules.members, dtype))
        if self._modules.dtype is None:
            self._function.dtype = dtype
            self._set_modules(self._modules.members)
        return None

    def observe(self, inputs: Inputs) -> Observation:
        is_first = self._passes.output_traits is None
        if is_first and not self._function.is_closed:
            self._find_modules(inputs)
        hook = self._passes.create_hook()
        outputs = self._run_without_grad(inputs, hook)
        if is_first:
            self.labels = self._function.get_labels(outputs.numel() // count_rows(inputs))
        assert self._passes.output_traits is not None
        final_activation, is_logits = self._passes.output_traits
        is_classifier = is_logits or self._function.is_classifier
        observation = Observation(to_numpy(outputs), hook.seen, final_activation, is_classifier)

        prefix = self._passes.hooked.prefix
        if count_rows(inputs) == 1:
            self._reference = self._reference or (inputs, observation)
        elif self._reference and prefix and not prefix.is_tested:
            # After a pass on other rows, a tensor that a skipped module stores is stale, which fails the test.
            prefix.is_tested = True
            self._observed_rows = _list_observed_rows(self._reference, inputs, observation)
            if not self.computes_masks:  # Masks travel beside the tensors, where placeholders cannot represent them.
                self._passes.select_skip_strategy(prefix, *self._reference)
        return observation

    def predict(self, inputs: Inputs) -> Array:
        inputs, entries = split_output_selection(inputs)
        passes = self._passes
        modules = self._modules
        with disable_grad():
            if not (passes.may_drop_last or modules.encoders or modules.is_recurrent):
                return to_numpy(_gather_outputs(self._call_unmodified(inputs), entries))
            # The intercepted pass comes first, since it reports the order in which sequences must be packed.
            returned, explained = passes.run_pass(modules.cast_inputs(inputs), passes.create_hook({}), rewrite=False)
            # Without hooks or rewrites, that pass has run each operation unchanged.
            is_hooked = passes.hooked.layers or modules.encoders
            unmodified = self._call_unmodified(inputs) if is_hooked else returned

        eps = max(torch.finfo(unmodified.dtype).eps, modules.get_kernel_eps())
        if modules.encoders and exceeds_rounding(to_numpy(unmodified), to_numpy(returned), eps):
            raise InvalidNetworkError(FAST_PATH_MISMATCH)
        scores, probabilities = (to_numpy(part).reshape(count_rows(inputs), -1) for part in (explained, unmodified))
        assert passes.output_traits is not None
        verify_scores(scores, probabilities, passes.output_traits.final_activation, eps)
        return to_numpy(_gather_outputs(explained if passes.drops_last else unmodified, entries))

    def record_layer_outputs(self, inputs: Inputs, count: int) -> Sequence[LayerOutput]:
        for row, layer_outputs in self._observed_rows:
            if _are_equal(inputs, row):
                return layer_outputs
        hook = self._passes.create_hook(stop=count)
        with suppress(StopForwardPass):
            self._run_without_grad(inputs, hook)
        return hook.seen

    def evaluate(self, inputs: Inputs, replacements: dict[int, Any]) -> Array:
        replaced = {index: self._modules.cast_array(part) for index, part in replacements.items()}
        return to_numpy(self._run_without_grad(inputs, self._passes.create_hook(replaced)))

    def pullback(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> tuple[Array, Backward]:
        outputs, leaves = self._run_with_grad(inputs, moving, replacements)

        def backward(seeds: Array) -> Sequence[torch.Tensor]:
            with self._modules.evaluation_context():  # A checkpointed part runs again here.
                return _compute_gradients(outputs, leaves, seeds)

        return to_numpy(outputs), backward

    def measure_traits(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> NetworkTraits:
        outputs, leaves = self._run_with_grad(inputs, moving, replacements)
        graph = AutogradGraph(outputs, leaves)
        if replacements and not any(graph.reached):
            raise ValueError(UNREACHED_LAYER)
        unused = frozenset(key for key, reached in zip(moving, graph.reached, strict=False) if not reached)
        device_type = ReluDevice if graph.kinks == {RELU} else TorchDevice
        device = device_type(self._modules.device, double=any(leaf.dtype == torch.float64 for leaf in leaves))

        row_elements = max(graph.element_count, 1)
        prefix = self._passes.hooked.prefix
        if prefix and prefix.strategy:  # The graph omits the placeholders and the held inputs.
            row_elements = max(row_elements, prefix.count_row_elements(inputs))
        batch_size = self._modules.compute_batch_size(row_elements)
        if replacements:  # A replaced layer output cannot be split into batches.
            batch_size = min(batch_size, self._batch_limits.max_size)
        return NetworkTraits(max(graph.eps, self._modules.get_kernel_eps()), graph.kinked, unused, device, batch_size)

    def find_obstacles(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> set[Obstacle]:
        with enable_grad():
            tensors, replaced, _ = self._create_leaves(split_output_selection(inputs)[0], moving, replacements)
            finder = ObstacleFinder([*(tensors[key] for key in moving), *replaced.values()])
            self._passes.run_pass(tensors, self._passes.create_hook(replaced), mode=finder)
        if self._modules.rewriter.float_equivalents.rounds_activations:
            return finder.obstacles | {Obstacle.QUANTIZED_ACTIVATIONS}
        return finder.obstacles

    def extract_dense_function(self, row: Inputs) -> Function | None:
        modules = self._modules
        if modules.weight_count > MAX_DENSE_WEIGHTS or modules.has_convolution or self._batch_limits.min_size > 1:
            return None
        ((key, array),) = row.items()
        with modules.evaluation_context(), enable_grad():
            reader = DenseReader(modules.cast_array(array).requires_grad_())
            with reader:
                outputs = self._call({key: reader.row}).tensor
        return reader.build_function(outputs, drop_last=self._passes.drops_last)

    def _create_leaves(
        self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]
    ) -> tuple[Inputs, dict[int, torch.Tensor], list[torch.Tensor]]:
        """Return the inputs and replacements as differentiable tensors, and the leaves for `moving` and then those."""
        tensors = self._modules.cast_inputs(inputs)
        replaced = {index: self._modules.cast_array(part).requires_grad_() for index, part in replacements.items()}
        leaves = [tensors[key].requires_grad_() for key in moving]
        tensors |= {key: tensors[key].clone() for key in moving}  # The model may write to its input.
        return tensors, replaced, leaves + list(replaced.values())

    def _run_with_grad(
        self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Run a differentiable forward pass. Return the outputs, and the leaves for `moving` and `replacements`."""
        inputs, entries = split_output_selection(inputs)
        with enable_grad():
            tensors, replaced, leaves = self._create_leaves(inputs, moving, replacements)
            _, outputs = self._passes.run_pass(tensors, self._passes.create_hook(replaced))
            return _gather_outputs(outputs, entries), leaves

    def _run_without_grad(self, inputs: Inputs, hook: LayerOutputHook) -> torch.Tensor:
        inputs, entries = split_output_selection(inputs)
        with disable_grad():
            _, outputs = self._passes.run_pass(self._modules.cast_inputs(inputs), hook)
            return _gather_outputs(outputs, entries)

    def _prepare_inputs(self, inputs: Inputs) -> AbstractContextManager[Inputs]:
        """Return a context that yields the arguments of `_call`. It is entered before any hook is registered."""
        return nullcontext(inputs) if self.call_context is None else self.call_context(self._modules.members, inputs)

    def _call(self, inputs: Inputs) -> SelectedOutput:
        return self._function(inputs)

    def _call_in_batches(self, inputs: Inputs) -> torch.Tensor:
        return self._batch_limits.run_in_batches(lambda batch: (self._call(batch).tensor,), inputs)[0]

    def _call_unmodified(self, inputs: Inputs) -> torch.Tensor:
        """Call the model in evaluation mode, without hooks or interception."""
        with self._modules.evaluation_context(), self._prepare_inputs(self._modules.cast_inputs(inputs)) as arguments:
            return self._call_in_batches(arguments)


def _list_observed_rows(
    reference: tuple[Inputs, Observation], batch: Inputs, observation: Observation
) -> list[tuple[Inputs, Sequence[LayerOutput]]]:
    """Return the inputs and layer outputs of `reference`, and of the first row of `batch` if its sample axis is 0."""
    row, row_observation = reference
    rows = [(row, row_observation.layer_outputs)]
    if len(row_observation.layer_outputs) == len(observation.layer_outputs) == 1:
        values = observation.layer_outputs[0].values
        if len(values) == count_rows(batch) and row_observation.layer_outputs[0].values.shape == values[:1].shape:
            rows.append((take_rows(batch, slice(1)), [LayerOutput(values[:1])]))
    return rows


def _are_equal(first: Inputs, second: Inputs) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(part, second[key]) for key, part in first.items())


def _gather_outputs(outputs: torch.Tensor, entries: Array | None) -> torch.Tensor:
    """Select the flat output indices `entries` (rows, k), or all outputs if it is None."""
    if entries is None:
        return outputs
    return outputs.reshape(len(entries), -1).gather(1, move_to_device(entries, outputs.device))


def _compute_gradients(outputs: torch.Tensor, leaves: list[torch.Tensor], seeds: Array) -> list[torch.Tensor]:
    """Return one gradient (m, *leaf.shape) per leaf, for `seeds` of shape (rows, m, outputs)."""
    seed_tensors = move_to_device(seeds.swapaxes(0, 1), outputs.device, outputs.dtype).reshape(-1, *outputs.shape)
    gradients = [
        torch.autograd.grad(outputs, leaves, seed, retain_graph=k + 1 < len(seed_tensors), materialize_grads=True)
        for k, seed in enumerate(seed_tensors)
    ]
    return [torch.stack(parts) if len(parts) > 1 else parts[0][None] for parts in zip(*gradients, strict=True)]
