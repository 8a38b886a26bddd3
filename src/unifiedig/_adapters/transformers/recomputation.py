"""Recomputes feed-forward blocks in the backward pass. Their activations are half of what a decoder saves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import nn


class _RecomputedBlock(torch.autograd.Function):
    """Returns the known output of `block` on `states`, and runs the block again for the gradient."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, block: nn.Module, untracked: tuple[torch.Tensor]) -> Any:
        """`untracked` holds the output. Autograd does not follow a tensor inside a tuple."""
        ctx.save_for_backward(states)
        ctx.block = block
        return untracked[0].clone()

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> Any:
        states = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.block(states)
        return torch.autograd.grad(output, states, seeds[0])[0], None, None


def _is_dense_block(block: nn.Module) -> bool:
    """Exclude mixtures of experts and quantized layers, whose weights are not floating-point matrices."""
    weights = list(block.parameters())
    return bool(weights) and all(weight.is_floating_point() and weight.ndim <= 2 for weight in weights)


@contextmanager
def recompute_feed_forward(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Save only the input of each ``mlp`` block that this thread calls with one tensor. Weights must be frozen."""
    thread = get_ident()
    inputs: dict[nn.Module, torch.Tensor] = {}

    def detach_input(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_ident() != thread or kwargs or len(args) != 1 or not args[0].requires_grad:
            return None
        inputs[block] = args[0]
        return (args[0].detach(),), kwargs

    def attach_output(block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if get_ident() != thread or block not in inputs:
            return None
        states = inputs.pop(block)
        if not isinstance(output, torch.Tensor):
            return block.forward(states)
        return _RecomputedBlock.apply(states, block, (output,))

    blocks = {child for module in modules for name, child in module.named_children() if name == "mlp"}
    with ExitStack() as stack:
        for block in filter(_is_dense_block, blocks):
            stack.enter_context(block.register_forward_pre_hook(detach_input, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(attach_output, prepend=True))
        yield
