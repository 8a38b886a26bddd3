"""One forward pass of a text model whose inputs include `LOG_GATES`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from unifiedig._adapters.torch.model_call import freeze_weights
from unifiedig._adapters.torch.token_pruning import TokenPruning
from unifiedig._adapters.transformers.attention_gates import AttentionGates, gate_attention, override_entry
from unifiedig._adapters.transformers.padded_batches import count_tokens
from unifiedig._adapters.transformers.recomputation import recompute_feed_forward
from unifiedig._networks.contract import Inputs, InvalidNetworkError
from unifiedig._networks.gated_text import ATTENTION_MASK, TOKEN_BACKGROUND_HINT, GateSettings
from unifiedig._networks.gates import LOG_GATES

#: From this many tokens on, a pass trades time for memory.
_MIN_RECOMPUTED_TOKEN_COUNT = 1024
#: The function of `NewGELUActivation`, which GPT-2 and Flan-T5 compute in eight operations.
_FUSED_TANH_GELU = partial(nn.functional.gelu, approximate="tanh")


@dataclass(frozen=True)
class GatedCall:
    """A `TorchNetwork.call_context`. `offset` and `decoder_shift` are those of `gate_attention`."""

    offset: int
    decoder_shift: int | None
    settings: GateSettings

    @contextmanager
    def __call__(self, modules: Sequence[nn.Module], inputs: Inputs) -> Iterator[Inputs]:
        if LOG_GATES not in inputs:
            yield inputs
            return

        arguments = dict(inputs)
        log_gates = arguments.pop(LOG_GATES)
        with ExitStack() as stack:
            if self.settings.gates_pooling and ATTENTION_MASK in arguments:
                # A closed gate stays positive, since models derive positions from the nonzero entries.
                weights = log_gates.exp().clamp(min=torch.finfo(log_gates.dtype).tiny)
                arguments[ATTENTION_MASK] = arguments[ATTENTION_MASK] * weights
                for backbone in {module.base_model for module in modules if isinstance(module, PreTrainedModel)}:
                    stack.enter_context(backbone.register_forward_pre_hook(_restore_integer_mask, with_kwargs=True))
            stack.enter_context(freeze_weights(modules))
            for module in modules:
                if type(module) is NewGELUActivation:
                    stack.enter_context(override_entry(vars(module), "forward", _FUSED_TANH_GELU))
            if log_gates.shape[1] >= _MIN_RECOMPUTED_TOKEN_COUNT:
                stack.enter_context(recompute_feed_forward(modules))
            gates = stack.enter_context(
                gate_attention(nn.ModuleList(modules), log_gates, self.offset, self.decoder_shift)
            )
            if self.settings.prunes_tokens:
                stack.enter_context(self._create_pruning(arguments, log_gates.shape[1], gates))
            yield arguments
        self.settings.attention_count = gates.call_count
        if not gates.call_count:
            raise InvalidNetworkError(
                "background is None, which masks tokens in attention, but the model ran no attention layer that can "
                f"be gated. {TOKEN_BACKGROUND_HINT}"
            )

    def _create_pruning(self, arguments: Inputs, padded_length: int, gates: AttentionGates) -> TokenPruning:
        last_positions = count_tokens(arguments) - 1
        positions = torch.hstack([torch.zeros_like(last_positions), last_positions])
        return TokenPruning(positions, padded_length, lambda: gates.call_count >= self.settings.attention_count)


def _restore_integer_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def convert(value: Any) -> Any:
        is_gated = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim == 2
        return (value > 0).long() if is_gated else value

    if ATTENTION_MASK in kwargs:
        return args, kwargs | {ATTENTION_MASK: convert(kwargs[ATTENTION_MASK])}
    return tuple(map(convert, args)), kwargs
