"""Instrumented forward passes of a torch model, with hooked layers, rewritten operations and no final activation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from unifiedig._adapters.torch.device import to_numpy
from unifiedig._adapters.torch.exports import BatchLimits
from unifiedig._adapters.torch.final_activations import ActivationTracker
from unifiedig._adapters.torch.layers import LayerOutputHook
from unifiedig._adapters.torch.model_call import MODEL_LOCK
from unifiedig._adapters.torch.module_set import ModuleSet
from unifiedig._adapters.torch.prefix import PlaceholderGuard, PrefixSkipper, SkipStrategy
from unifiedig._adapters.torch.rewrites import OperationRewriter, get_operation_name
from unifiedig._adapters.torch.sequences import check_packing_arguments, zero_padded_outputs
from unifiedig._networks.arrays import count_rows
from unifiedig._networks.contract import FinalActivation, Inputs, InvalidNetworkError, Observation
from unifiedig._networks.output_selection import SelectedOutput


class Interceptor(TorchFunctionMode):
    """Intercepts every operation of a forward pass. Under a mode, a `TransformerEncoder` skips its fast path."""

    def __init__(
        self,
        rewriter: OperationRewriter | None = None,
        tracker: ActivationTracker | None = None,
        hook: LayerOutputHook | None = None,
    ) -> None:
        """`hook` receives the embedding lookups of an exported graph, which has no embedding module to hook."""
        super().__init__()
        self._rewriter = rewriter
        self._tracker = tracker
        self._hook = hook

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._pack_padded_sequence:
            return func(*check_packing_arguments(*args, **kwargs))
        if self._hook and func is torch.ops.aten.embedding.default:
            vectors = func(*args, **kwargs)
            replacement = self._hook(None, args[1:2], {}, vectors)
            return vectors if replacement is None else replacement

        name = get_operation_name(func)
        func = self._rewriter.select_implementation(name, func, args) if self._rewriter else func
        return self._tracker.run(name, func, args, kwargs) if self._tracker else func(*args, **kwargs)


class HookedLayers(NamedTuple):
    """The layers whose outputs a pass records or replaces: the embeddings, or the one that `attribute_after` names."""

    layers: list[nn.Module]
    #: None for embeddings.
    prefix: PrefixSkipper | None
    #: Whether embedding operators of an exported graph count as layers.
    includes_operators: bool


class OutputTraits(NamedTuple):
    final_activation: FinalActivation
    #: Whether the model names its output ``logits``.
    is_logits: bool


@dataclass(eq=False)
class InstrumentedPasses:
    """Runs ``call(arguments)`` inside ``prepare_inputs(inputs)``, a context that yields the arguments."""

    modules: ModuleSet
    hooked: HookedLayers
    batch_limits: BatchLimits
    prepare_inputs: Callable[[Inputs], AbstractContextManager[Inputs]]
    call: Callable[[Inputs], SelectedOutput]
    #: Whether the outputs are explained as returned, so that a final softmax or sigmoid stays.
    is_regression: Callable[[], bool]
    #: Set by the first pass. Each later pass is checked against it.
    output_traits: OutputTraits | None = None

    @property
    def drops_last(self) -> bool:
        """Whether a final softmax or sigmoid is known to be removed."""
        return self.output_traits is not None and self.output_traits.final_activation in ("softmax", "sigmoid")

    @property
    def may_drop_last(self) -> bool:
        return self.drops_last if self.output_traits else not self.is_regression()

    def create_hook(
        self, replacements: dict[int, torch.Tensor] | None = None, stop: int | None = None
    ) -> LayerOutputHook:
        """Return the hook for one pass; see `LayerOutputHook` for the parameters."""
        return LayerOutputHook(self.hooked.prefix is None, replacements, stop)

    def run_pass(
        self, tensors: Inputs, hook: LayerOutputHook, *, rewrite: bool = True, mode: TorchFunctionMode | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Return the model's output, and the same without a final softmax or sigmoid.

        With `rewrite`, operations that block gradients are replaced. `mode` sees the operations before that.
        """
        forward = partial(self._run_batch, hook=hook, rewrite=rewrite, mode=mode)
        prefix = self.hooked.prefix
        if prefix is None:
            return self.batch_limits.run_in_batches(forward, tensors)

        with MODEL_LOCK:
            if hook.replacements and prefix.can_skip(tensors):
                with suppress(Exception), prefix.skip_calls(tensors, hook.replacements[0]):
                    outputs = forward(tensors)
                    if not outputs[0].isnan().any():
                        return outputs
                prefix.strategy = None  # This batch reads a placeholder, although the verified row did not.
                forward = partial(forward, hook=self.create_hook(hook.replacements))
            with prefix.record_calls(tensors):
                return self.batch_limits.run_in_batches(forward, tensors)

    def select_skip_strategy(self, prefix: PrefixSkipper, row: Inputs, expected: Observation) -> None:
        """Enable the fastest strategy under which the model reproduces `expected`, its observation of `row`."""
        if len(expected.layer_outputs) != 1 or self.batch_limits.min_size > 1:
            return
        tensors = self.modules.cast_inputs(row)
        replacement = self.modules.cast_array(expected.layer_outputs[0].values)
        for prefix.strategy in SkipStrategy:
            with suppress(Exception), disable_grad():
                hook = self.create_hook({0: replacement})
                with prefix.skip_calls(tensors, replacement):
                    _, outputs = self._run_batch(tensors, hook, rewrite=True, mode=PlaceholderGuard())
                if np.array_equal(to_numpy(outputs), expected.outputs):
                    return
        prefix.strategy = None

    def _run_batch(
        self, tensors: Inputs, hook: LayerOutputHook, rewrite: bool, mode: TorchFunctionMode | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        modules = self.modules
        tracker = ActivationTracker() if self.may_drop_last else None
        interceptor = Interceptor(
            modules.rewriter if rewrite else None, tracker, hook if self.hooked.includes_operators else None
        )
        with modules.evaluation_context(), self.prepare_inputs(tensors) as arguments, ExitStack() as stack:
            for encoder in modules.encoders:
                stack.enter_context(encoder.register_forward_hook(zero_padded_outputs, with_kwargs=True, prepend=True))
            for layer in self.hooked.layers:
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            stack.callback(modules.rewriter.detach_attributes)
            stack.enter_context(interceptor)
            stack.enter_context(mode or nullcontext())
            outputs, is_logits = self.call(arguments)

        activation = tracker.find_final_activation(outputs, count_rows(tensors)) if tracker else None
        activation_name = activation.name if activation else None
        self.output_traits = self.output_traits or OutputTraits(activation_name, is_logits)
        if tracker and activation_name != self.output_traits.final_activation:
            raise InvalidNetworkError(
                "The model ends in a softmax or sigmoid for some inputs and not for others. Make it return logits, or "
                "pass output_kind='regression' to explain its output as it is."
            )
        return outputs, activation.logits() if activation else outputs


@contextmanager
def enable_grad() -> Iterator[None]:
    """Enable gradients, also inside the caller's ``no_grad`` or ``inference_mode``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def disable_grad() -> Iterator[None]:
    """Disable gradients, and also inference mode, whose tensors have no version counter to detect writes."""
    with torch.inference_mode(False), torch.no_grad():
        yield
