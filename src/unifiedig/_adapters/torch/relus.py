"""Averaging of each ReLU's derivative over the subinterval of a quadrature node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unifiedig._adapters.torch.device import TorchDevice

#: The name of a ReLU's node in the autograd graph.
RELU = "ReluBackward0"
_RELUS = {
    torch.relu,
    torch.relu_,
    torch.Tensor.relu,
    torch.Tensor.relu_,
    torch.nn.functional.relu,
    torch.ops.aten.relu.default,
    torch.ops.aten.relu_.default,
}


class ReluDevice(TorchDevice):
    """Device for a network whose only nondifferentiable operations are ReLUs."""

    def average_slopes(self, n_nodes: int, n_paths: int) -> TorchFunctionMode:
        return _MeanSlopeMode(n_nodes, n_paths)


class _MeanSlopeMode(TorchFunctionMode):
    """Mode that replaces the backward pass of each ReLU. The forward pass and its graph are unchanged."""

    def __init__(self, n_nodes: int, n_paths: int) -> None:
        super().__init__()
        self._n_nodes = n_nodes
        self._n_points = n_nodes * n_paths

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _RELUS or not args or not self._has_batch_axis(args[0]):
            return func(*args, **kwargs)
        active_fraction = self._estimate_active_fraction(args[0].detach())  # The call may overwrite its input.
        result = func(*args, **kwargs)
        if result.grad_fn is not None and result.grad_fn.name() == RELU:
            result.grad_fn.register_hook(lambda _, seeds: None if seeds[0] is None else (seeds[0] * active_fraction,))
        return result

    def _has_batch_axis(self, preactivation: torch.Tensor) -> bool:
        """Return whether the first axis can be the batch axis.

        A false positive raises the quadrature's error estimate, which then falls back to bisection.
        """
        return (
            preactivation.requires_grad
            and preactivation.ndim > 0
            and not preactivation.is_nested
            and len(preactivation) % self._n_points == 0
        )

    def _estimate_active_fraction(self, preactivation: torch.Tensor) -> torch.Tensor:
        """Estimate the fraction of each subinterval on which `preactivation` is positive.

        It is assumed to be linear there, with the slope given by finite differences between adjacent nodes.
        """
        preactivation = preactivation.unflatten(0, (self._n_nodes, -1))
        difference = torch.empty_like(preactivation)  # Across two subintervals.
        torch.sub(preactivation[2:], preactivation[:-2], out=difference[1:-1])
        difference[0] = 2 * (preactivation[1] - preactivation[0])
        difference[-1] = 2 * (preactivation[-1] - preactivation[-2])
        active_fraction = torch.addcdiv(
            preactivation.new_full((), 0.5), preactivation, difference.abs_(), value=2, out=difference
        )
        # A unit that is constantly zero has derivative 0, as in torch.
        return active_fraction.clamp_(0, 1).nan_to_num_(0).flatten(0, 1)
