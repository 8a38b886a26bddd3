"""Attention gates on the patches of a vision transformer, for any torch implementation of attention."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from unifiedig._adapters.torch.token_pruning import TokenPruning

_SOFTMAXES = (torch.softmax, torch.Tensor.softmax, functional.softmax)
#: The rank of attention scores: (rows, heads, queries, keys).
_SCORE_RANK = 4
#: The positional parameters of ``scaled_dot_product_attention``.
_FUSED_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
#: The index of the argument `num_heads` of ``multi_head_attention_forward``.
_HEAD_COUNT_INDEX = 4


class AttentionCall(NamedTuple):
    #: The keys or the scores.
    operand: torch.Tensor
    query_count: int
    key_count: int


class GatedAttention(NamedTuple):
    """The attention calls whose keys are an image's tokens: `prefix_count` class tokens, then the patches."""

    #: Indices among all attention calls of one forward pass.
    call_indices: frozenset[int]
    prefix_count: int
    #: Whether, from the last of those calls on, only the class tokens reach the output.
    reads_only_prefix: bool


def describe_attention(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> AttentionCall | None:
    """Return the description of the torch operation `func`, or None if it is not attention."""
    if func is functional.scaled_dot_product_attention or func is functional.multi_head_attention_forward:
        query = args[0] if args else kwargs["query"]
        key = args[1] if len(args) > 1 else kwargs["key"]
        axis = -2 if func is functional.scaled_dot_product_attention else 0
        return AttentionCall(key, query.shape[axis], key.shape[axis])
    if func in _SOFTMAXES and args and args[0].ndim == _SCORE_RANK:
        softmax_axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if softmax_axis in (-1, _SCORE_RANK - 1):
            return AttentionCall(args[0], *args[0].shape[-2:])
    return None


@contextmanager
def gate_patches(attention: GatedAttention, log_gates: torch.Tensor) -> Iterator[None]:
    """Multiply each patch's key weight by its gate, in one pass. `log_gates` is (rows, patches).

    A patch always attends to itself. A differentiable pass skips the patches wherever they cannot reach the output.
    """
    is_pruned = attention.reads_only_prefix and log_gates.requires_grad
    gates = _PatchGates(attention, log_gates, is_pruned)
    row_count, patch_count = log_gates.shape
    positions = torch.arange(attention.prefix_count, device=log_gates.device).expand(row_count, -1)
    pruning = TokenPruning(positions, attention.prefix_count + patch_count, gates.is_finished)
    with gates, pruning if is_pruned else nullcontext():
        yield


class _PatchGates(TorchFunctionMode):
    def __init__(self, attention: GatedAttention, log_gates: torch.Tensor, is_pruned: bool) -> None:
        super().__init__()
        self._attention = attention
        self._is_pruned = is_pruned
        self._call_count = 0
        self._last_call_index = max(attention.call_indices)
        self._key_bias = functional.pad(log_gates, (attention.prefix_count, 0))[:, None, None, :]
        is_diagonal = torch.eye(self._key_bias.shape[-1], dtype=torch.bool, device=log_gates.device)
        self._self_attention_bias = self._key_bias.masked_fill(is_diagonal, 0.0)

    def is_finished(self) -> bool:
        """Return whether the last gated call has begun."""
        return self._call_count > self._last_call_index

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        call = describe_attention(func, args, kwargs)
        self._call_count += call is not None
        if call is None or self._call_count - 1 not in self._attention.call_indices:
            return func(*args, **kwargs)

        bias = self._self_attention_bias if call.query_count == call.key_count else self._key_bias
        bias = bias.to(call.operand.dtype)
        if func in _SOFTMAXES:
            return func(args[0] + bias, *args[1:], **kwargs)
        if func is functional.multi_head_attention_forward:
            bias = bias.expand(-1, args[_HEAD_COUNT_INDEX], call.query_count, -1).flatten(0, 1)
            return func(*args, **kwargs | {"attn_mask": _add_mask(bias, kwargs.get("attn_mask"), masked_value=True)})

        arguments = dict(zip(_FUSED_PARAMETERS, args, strict=False)) | kwargs
        arguments["attn_mask"] = _add_mask(bias, arguments.get("attn_mask"), masked_value=False)
        if not (self._is_pruned and self.is_finished()):
            return _attend(**arguments)
        prefix_count = self._attention.prefix_count
        arguments |= {name: arguments[name][..., :prefix_count, :] for name in ("query", "attn_mask")}
        return functional.pad(_attend(**arguments), (0, 0, 0, call.query_count - prefix_count))


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Compute ``scaled_dot_product_attention`` with an additive mask.

    The fused CPU kernel has no gradient for the mask, and its substitute takes 30% longer than the formula below.
    """
    scale = options.pop("scale", None) or query.shape[-1] ** -0.5
    if not (attn_mask.requires_grad and query.is_cpu and query.dtype == torch.float32) or any(options.values()):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale, **options)
    scores = (query * scale) @ key.mT
    return scores.add_(attn_mask).softmax(-1) @ value


def _add_mask(bias: torch.Tensor, mask: torch.Tensor | None, *, masked_value: bool) -> torch.Tensor:
    """Combine `bias` with the model's `mask`: additive, or boolean with `masked_value` where attention is excluded."""
    if mask is None:
        return bias
    return torch.where(mask == masked_value, -torch.inf, bias) if mask.dtype == torch.bool else bias + mask
