"""Applies attention gates in a model's `Pooling` modules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from unifiedig._adapters.sentence_transformers.public_calls import Features
from unifiedig._networks.contract import InvalidNetworkError

#: These modes read one position, whose token acts through it whatever its gate.
_POSITIONAL_MODES = "cls", "lasttoken"


@contextmanager
def gate_pooling(model: nn.Module, mask: torch.Tensor) -> Iterator[None]:
    """Weight each token by `mask` (n, tokens) in this thread's pooling. An integer mask has no gates."""
    thread = get_ident()

    def remove_gates(pooling: Pooling, args: tuple[Features]) -> Any:
        return (args[0] | {"attention_mask": (mask > 0).long()},) if get_ident() == thread else None

    def apply_gates(pooling: Pooling, args: Any, features: Features) -> Any:
        if get_ident() != thread:
            return None
        return features | {"sentence_embedding": _pool_with_gates(pooling, features, mask)}

    with ExitStack() as stack:
        for module in model.modules() if mask.is_floating_point() else ():
            if isinstance(module, Pooling):
                stack.enter_context(module.register_forward_pre_hook(remove_gates))
                stack.enter_context(module.register_forward_hook(apply_gates))
        yield


def _pool_with_gates(pooling: Pooling, features: Features, gates: torch.Tensor) -> torch.Tensor:
    """Return the gated ``sentence_embedding`` for the `features` that `pooling` returned without gates."""
    first = 0 if pooling.include_prompt else features.get("prompt_length", 0)
    dtype = torch.promote_types(features["token_embeddings"].dtype, torch.float32)
    embeddings = features["token_embeddings"][:, first:].to(dtype)
    weights = gates[:, first:, None].to(embeddings)
    modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    is_all_absent = gates[:, first:].le(torch.finfo(gates.dtype).tiny).all(dim=1)
    if is_all_absent.any() and not set(modes) <= set(_POSITIONAL_MODES):
        raise InvalidNetworkError(
            "background is None, which compares each token with its absence, but this model pools no special token, "
            "so its embedding is undefined once all are absent. Pass a token as background, such as "
            "Explainer(model, ' '), or select part of each text with spans."
        )
    ungated = features["sentence_embedding"]
    parts = [
        part if mode in _POSITIONAL_MODES else _pool_tokens(mode, embeddings, weights, first).to(part.dtype)
        for mode, part in zip(modes, ungated.chunk(len(modes), dim=1), strict=True)
    ]
    return torch.cat(parts, dim=1)


def _pool_tokens(mode: str, embeddings: torch.Tensor, weights: torch.Tensor, first: int) -> torch.Tensor:
    """Pool `embeddings` (n, tokens, hidden), which start at position `first`, with `weights` (n, tokens, 1)."""
    if mode == "weightedmean":
        weights = weights * torch.arange(first + 1, first + 1 + weights.shape[1], device=weights.device)[:, None]
    elif mode == "max":
        # The expected maximum if each token is present with the probability of its gate. It is smooth in the gates.
        embeddings, order = embeddings.sort(dim=1, descending=True)
        is_present = weights.expand_as(embeddings).gather(1, order)
        is_absent = torch.cat([torch.ones_like(is_present[:, :1]), 1 - is_present[:, :-1]], dim=1)
        weights = is_present * is_absent.cumprod(dim=1)
    total = weights.sum(dim=1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    return (embeddings * (weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total))).sum(dim=1)
