"""Attention gates: a factor on each token's weight as a key, in every attention layer of a transformers model.

Adding ``log(gate)`` to a key's scores multiplies its weight before normalization. A token's score for itself is exempt,
so that attention stays defined when all gates are zero. The model and its configuration are never changed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unifiedig._adapters.torch.model_call import MODEL_LOCK

#: The fused form uses two extra head dimensions. GPU kernels need a multiple of 8.
_EXTRA_DIMENSIONS = 8
#: With fewer keys, the model's eager function with a dense mask is about 10% faster than the fused form.
_MIN_FUSED_KEY_COUNT = 96
#: The arguments of an attention function that only the eager one implements for a dense mask.
_EAGER_ARGUMENTS = "softcap", "s_aux"
_SOFTMAX_FUNCTIONS = torch.softmax, torch.Tensor.softmax, nn.functional.softmax

type _AttentionFunction = Callable[..., tuple[torch.Tensor, Any]]


def build_gate_bias(log_gates: torch.Tensor, query_count: int, key_count: int, offset: int = 0) -> torch.Tensor:
    """Return the additive self-attention mask (n, 1, queries, keys) for `log_gates` (n, tokens).

    The gates belong to the keys from `offset` on, and the queries are the last `query_count` keys.
    """
    is_self = _find_self_keys(query_count, key_count, log_gates.device)
    return torch.where(is_self, 0.0, _align_gates(log_gates, key_count, offset)[:, None, None])


def _align_gates(log_gates: torch.Tensor, key_count: int, offset: int) -> torch.Tensor:
    """Return shape (n, `key_count`), with `log_gates` from `offset` on and zero elsewhere."""
    return pad(log_gates, (offset, key_count - offset - log_gates.shape[1]))


def _find_self_keys(query_count: int, key_count: int, device: torch.device) -> torch.Tensor:
    indices = torch.arange(key_count, device=device)
    return indices[-query_count:, None] == indices


def _to_additive_mask(mask: torch.Tensor | None, is_causal: bool, query: torch.Tensor, key_count: int) -> torch.Tensor:
    """Convert the mask of an eager or SDPA attention call to one that broadcasts to (n, heads, queries, keys)."""
    if mask is None:
        query_count = query.shape[2]
        mask = torch.ones(1, 1, query_count, key_count, dtype=torch.bool, device=query.device)
        mask = mask.tril(key_count - query_count) if is_causal else mask
    if mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Resolve causality as transformers' SDPA function does."""
    is_causal = kwargs.get("is_causal")
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


class AttentionGates:
    """The gates of one forward pass. See `gate_attention` for the parameters."""

    def __init__(self, model: nn.Module, log_gates: torch.Tensor, offset: int, decoder_shift: int | None) -> None:
        self._log_gates = log_gates
        self._offset = offset
        self._decoder_shift = decoder_shift
        self._thread = get_ident()
        self._modules = set(model.modules())
        pretrained = [module for module in self._modules if isinstance(module, PreTrainedModel)]
        self._encoder_modules = {
            layer
            for module in pretrained
            if module.config.is_encoder_decoder and hasattr(module, "encoder")
            for layer in module.encoder.modules()
        }
        #: Some architectures, such as DeBERTa and MPNet, compute attention without `AttentionInterface`.
        self.needs_softmax_mode = bool(pretrained) and not (self._encoder_modules or _uses_interface(self._modules))
        #: Those whose kernels take no additive mask, such as flash and flex attention. SDPA replaces them.
        self.replaced_implementations = {module.config._attn_implementation for module in pretrained}
        self.replaced_implementations -= {"eager", "sdpa", None}
        #: The masks that the layers of this pass share. Each entry keeps the model's mask, so that its id is unique.
        self._masks: dict[tuple[Any, ...], tuple[Any, torch.Tensor]] = {}
        #: The number of attention calls that were gated.
        self.call_count = 0

    def get_interface(self, get_original: Callable[..., Any], implementation: str, default: Any) -> _AttentionFunction:
        """Replace `AttentionInterface.get_interface`."""
        attend = get_original(implementation, default)
        if get_ident() != self._thread:
            return attend
        if implementation in self.replaced_implementations:
            return partial(self._attend, partial(_compute_dense_attention, default), default, "sdpa")
        return partial(self._attend, attend, default, implementation or "eager")

    def create_mask(self, create_original: Callable[..., Any], **kwargs: Any) -> Any:
        """Replace the function of `AttentionMaskInterface` for one of `replaced_implementations`."""
        create = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] if get_ident() == self._thread else create_original
        return create(**kwargs)

    def add_bias(self, scores: torch.Tensor) -> torch.Tensor:
        """Gate the self-attention `scores` (n, heads, queries, keys)."""
        self.call_count += 1
        query_count, key_count = scores.shape[2:]
        return scores + build_gate_bias(self._log_gates.to(scores), query_count, key_count, self._get_offset(key_count))

    def is_attention_shape(self, shape: torch.Size) -> bool:
        sample_count, token_count = self._log_gates.shape
        return len(shape) == 4 and shape[0] == sample_count and shape[3] >= max(token_count, shape[2])

    def _get_offset(self, key_count: int) -> int:
        """Prefix tuning adds its virtual tokens to the keys of some layers only."""
        return self._offset if key_count >= self._offset + self._log_gates.shape[1] else 0

    def _attend(
        self,
        attend: _AttentionFunction,
        attend_eagerly: _AttentionFunction,
        implementation: str,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, Any]:
        """Call `attend` with gates. `query`, `key` and `value` have shape (n, heads, positions, dimensions)."""
        key_count = key.shape[2]
        is_decoder = bool(self._encoder_modules) and module not in self._encoder_modules
        is_cross = is_decoder and not _is_causal(module, kwargs)
        offset = self._get_offset(key_count)
        if is_decoder and not is_cross:
            if self._decoder_shift is None:
                return attend(module, query, key, value, attention_mask, **kwargs)
            offset += self._decoder_shift
        if module not in self._modules:
            return attend(module, query, key, value, attention_mask, **kwargs)

        self.call_count += 1
        log_gates = self._log_gates.to(query)
        is_causal = implementation == "sdpa" and attention_mask is None and _is_causal(module, kwargs)
        can_fuse = implementation == "sdpa" and not is_cross
        can_fuse &= all(kwargs.get(name) is None for name in ("position_bias", *_EAGER_ARGUMENTS))
        if can_fuse and key_count >= _MIN_FUSED_KEY_COUNT:
            mask = self._get_fused_mask(attention_mask, is_causal, query, key_count)
            return _compute_fused_attention(
                attend, module, query, key, value, mask, _align_gates(log_gates, key_count, offset), kwargs
            )

        cache_key = id(attention_mask), is_causal, query.shape[2], key_count, query.device, offset, is_cross
        if cache_key not in self._masks:
            if is_cross:
                bias = _align_gates(log_gates, key_count, offset)[:, None, None]
            else:
                bias = build_gate_bias(log_gates, query.shape[2], key_count, offset)
            mask = _to_additive_mask(attention_mask, is_causal, query, key_count) + bias
            self._masks[cache_key] = attention_mask, mask
        return attend_eagerly(module, query, key, value, self._masks[cache_key][1], **kwargs)

    def _get_fused_mask(
        self, attention_mask: torch.Tensor | None, is_causal: bool, query: torch.Tensor, key_count: int
    ) -> torch.Tensor | None:
        """Return the fused form's mask: the model's without its diagonal, after the extra key's column."""
        query_count = query.shape[2]
        if is_causal and query_count == key_count > 1:
            return None  # The extra key shifts the others by one, so the causal mask already excludes the diagonal.
        cache_key = id(attention_mask), is_causal, query_count, key_count, query.device
        if cache_key not in self._masks:
            mask = _to_additive_mask(attention_mask, is_causal, query, key_count)
            mask = torch.where(_find_self_keys(query_count, key_count, query.device), torch.finfo(mask.dtype).min, mask)
            self._masks[cache_key] = attention_mask, pad(mask, (1, 0))
        return self._masks[cache_key][1]


def _compute_dense_attention(
    attend_eagerly: _AttentionFunction,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, Any]:
    """Compute attention with an SDPA `mask`, by the model's eager function if SDPA does not implement `kwargs`."""
    if all(kwargs.get(name) is None for name in _EAGER_ARGUMENTS):
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **kwargs)
    mask = _to_additive_mask(mask, _is_causal(module, kwargs), query, key.shape[2])
    return attend_eagerly(module, query, key, value, mask, **kwargs)


def _compute_fused_attention(
    attend: _AttentionFunction,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    log_gates: torch.Tensor,
    kwargs: dict[str, Any],
) -> tuple[torch.Tensor, None]:
    """Gate self-attention without a mask that needs a gradient, so that fused kernels apply and memory stays linear.

    `log_gates` (n, keys) is an extra key dimension, against a 1 in the queries. `mask` excludes the diagonal, and an
    extra first key replaces it: it scores what each query scores for itself, and its value reports the weight it gets.
    """
    sample_count, head_count, query_count, query_size = query.shape
    key_head_count = key.shape[1]
    value_size = value.shape[3]
    scaling = kwargs.get("scaling") or query_size**-0.5

    grouped_query = query.unflatten(1, (key_head_count, -1))
    self_scores = (grouped_query * key[:, :, None, -query_count:]).sum(4).reshape(sample_count, head_count, -1, 1)
    query_extra = pad(pad(self_scores, (1, 0), value=1 / scaling), (0, _EXTRA_DIMENSIONS - 2))
    key_extra = pad(log_gates[:, None, :, None], (0, _EXTRA_DIMENSIONS - 1)).expand(-1, key_head_count, -1, -1)
    extended_key = pad(torch.cat([key, key_extra], 3), (0, 0, 1, 0))
    extended_key[:, :, 0, query_size + 1] = 1
    extended_value = pad(value, (0, _EXTRA_DIMENSIONS, 1, 0))
    extended_value[:, :, 0, value_size] = 1

    extended_query = torch.cat([query, query_extra], 3)
    output, _ = attend(module, extended_query, extended_key, extended_value, mask, **kwargs | {"scaling": scaling})
    others, self_weights, _ = output.unflatten(2, (key_head_count, -1)).split([value_size, 1, _EXTRA_DIMENSIONS - 1], 4)
    self_values = value[:, :, None, -query_count:].permute(0, 3, 1, 2, 4)
    return torch.addcmul(others, self_weights, self_values).flatten(2, 3).contiguous(), None


def _uses_interface(modules: set[nn.Module]) -> bool:
    """Return whether any of `modules` is defined beside an eager function for `AttentionInterface`."""
    sources = {type(module).__module__ for module in modules}
    return any(hasattr(sys.modules.get(source), "eager_attention_forward") for source in sources)


class _SoftmaxMode(TorchFunctionMode):
    """Gates each softmax over the last axis of scores that have the shape of self-attention."""

    def __init__(self, gates: AttentionGates) -> None:
        super().__init__()
        self._gates = gates

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SOFTMAX_FUNCTIONS and args and self._gates.is_attention_shape(args[0].shape):
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            if axis in (-1, 3):
                args = self._gates.add_bias(args[0]), *args[1:]
        return func(*args, **kwargs)


@contextmanager
def override_entry(mapping: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set ``mapping[key]`` to `value` inside the context."""
    previous = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(previous)


@contextmanager
def gate_attention(
    model: nn.Module, log_gates: torch.Tensor, offset: int = 0, decoder_shift: int | None = None
) -> Iterator[AttentionGates]:
    """Gate the attention layers of `model` while this thread runs it. Outputs are differentiable in `log_gates`.

    Parameters
    ----------
    model
        Any module. In an encoder-decoder, the gates belong to the encoder's tokens and also act in cross-attention.
    log_gates : (n, tokens)
        Finite logarithms of the gates.
    offset
        The key index of the first gated token. Keys before it and after the last gated token have a gate of 1.
    decoder_shift
        If an encoder-decoder's decoder reads the same tokens, as for classification: how many positions later.
    """
    gates = AttentionGates(model, log_gates, offset, decoder_shift)
    with MODEL_LOCK, ExitStack() as stack:
        if gates.needs_softmax_mode:
            stack.enter_context(_SoftmaxMode(gates))
        get_interface = partial(gates.get_interface, ALL_ATTENTION_FUNCTIONS.get_interface)
        stack.enter_context(override_entry(vars(ALL_ATTENTION_FUNCTIONS), "get_interface", get_interface))
        for implementation in gates.replaced_implementations & set(ALL_MASK_ATTENTION_FUNCTIONS):
            create_mask = partial(gates.create_mask, ALL_MASK_ATTENTION_FUNCTIONS[implementation])
            stack.enter_context(
                override_entry(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, implementation, create_mask)
            )
        yield gates
