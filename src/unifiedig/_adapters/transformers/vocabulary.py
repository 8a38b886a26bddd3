"""Logits over a vocabulary, computed only at the requested positions."""

from contextlib import nullcontext
from threading import get_ident
from typing import Any

import torch
from torch import nn

from unifiedig._adapters.transformers.architecture import find_pretrained_model
from unifiedig._adapters.transformers.head import Tensors, promote_to_float32
from unifiedig._adapters.transformers.padded_batches import Indices, select_positions
from unifiedig._networks.tokens import INPUT_IDS


class _OutputLayerHook:
    """Passes the output layer only the hidden states at `positions`.

    It leaves alone a call that does not hold all `token_count` positions along its second-to-last axis.
    """

    def __init__(self, positions: Indices, token_count: int) -> None:
        self._positions = positions
        self._token_count = token_count
        self._thread = get_ident()
        #: The selected states, shape (n, ..., positions, hidden).
        self.states: torch.Tensor | None = None

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        if get_ident() != self._thread or not args or args[0].ndim < 3 or args[0].shape[-2] < self._token_count:
            return None
        self.states = select_positions(args[0], self._positions)
        return (self.states, *args[1:])


class _PrecomputedGradient(torch.autograd.Function):
    """Returns scores (n, k) whose `gradients` with respect to `states`, both (n, ..., k, hidden), are known."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, gradients: torch.Tensor, untracked: tuple[torch.Tensor]) -> Any:
        """`untracked` holds the scores. Autograd does not follow a tensor inside a tuple."""
        ctx.save_for_backward(gradients)
        return untracked[0].clone()

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> Any:
        (gradients,) = ctx.saved_tensors
        return torch.einsum("n...kh,nk->n...kh", gradients, seeds[0].to(gradients)), None, None


def _call_model(module: nn.Module, arguments: Tensors, positions: Indices) -> tuple[torch.Tensor, _OutputLayerHook]:
    token_count = arguments["decoder_input_ids" if "decoder_input_ids" in arguments else INPUT_IDS].shape[1]
    hook = _OutputLayerHook(positions, token_count)
    layer = find_pretrained_model(module).get_output_embeddings()
    with nullcontext() if layer is None else layer.register_forward_pre_hook(hook):
        logits = module(**arguments).logits
    # A few models multiply by the layer's weights without calling it.
    return promote_to_float32(select_positions(logits, positions) if hook.states is None else logits), hook


def compute_logits(module: nn.Module, arguments: Tensors, positions: Indices) -> torch.Tensor:
    """Return shape (n, positions, vocabulary). Negative `positions` count from the end of the model's output."""
    return _call_model(module, arguments, positions)[0]


def compute_log_probabilities(module: nn.Module, arguments: Tensors, positions: Indices, ids: Indices) -> torch.Tensor:
    """Return the log-probability of ``ids[..., k]`` at ``positions[..., k]``, shape (n, positions).

    Each depends on the hidden state at its own position alone. So one backward pass through the output layer, made
    here, serves all of them, and the logits are freed at once.
    """
    logits, hook = _call_model(module, arguments, positions)
    indices = torch.atleast_2d(torch.as_tensor(ids, device=logits.device))[..., None]
    scores = logits.log_softmax(2).take_along_dim(indices, dim=2)[..., 0]
    if hook.states is None or not hook.states.requires_grad:
        return scores
    (gradients,) = torch.autograd.grad(scores.sum(), hook.states)
    return _PrecomputedGradient.apply(hook.states, gradients, (scores,))
