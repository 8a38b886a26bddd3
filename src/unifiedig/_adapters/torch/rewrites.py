"""Differentiable replacements for operations that compute a value but block its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from unifiedig._adapters.torch.quantization import FloatEquivalents

_DETACHING = frozenset({"detach", "detach_", "data"})
#: These reject or warn about a tensor that requires a gradient, as a detached tensor now may.
_EXPORTING = frozenset({"numpy", "__array__", "__deepcopy__", "__dlpack__", "__float__", "__reduce_ex__"})
_SETTING_REQUIRES_GRAD = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)


def get_operation_name(func: Callable[..., Any]) -> str:
    """Return the name of a torch function, method, property getter or operator, without the overload's suffix."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0]


class OperationRewriter:
    """Selects the implementation of each operation: `detach` is the identity, and quantized layers use floats."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.float_equivalents = FloatEquivalents()
        self._buffer_ids = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
        self._modules = modules
        self._has_skipped_detach = False

    def select_implementation(self, name: str, func: Callable[..., Any], args: Any) -> Callable[..., Any]:
        """Return what to call instead of `func`, whose `get_operation_name` is `name`."""
        if not args or not isinstance(args[0], torch.Tensor):
            return self.float_equivalents.select_implementation(name, func, args)
        if name in _DETACHING and args[0].grad_fn is not None and torch.is_grad_enabled():
            self._has_skipped_detach = True
            return _return_input
        if name in _EXPORTING and args[0].grad_fn is not None:
            return lambda tensor, *rest, **kwargs: func(tensor.detach(), *rest, **kwargs)
        if func in _SETTING_REQUIRES_GRAD and args[0].grad_fn is not None:
            return _return_input  # Only a leaf's flag can be changed, and a detached tensor is no longer a leaf.
        if name.endswith("_") and id(args[0]) in self._buffer_ids and not name.startswith("__get"):
            return torch.no_grad()(func)  # A running statistic must not join the graph.
        return self.float_equivalents.select_implementation(name, func, args)

    def detach_attributes(self) -> None:
        """After a forward pass, detach the tensors that modules stored, which they expect to be detached."""
        if not self._has_skipped_detach:
            return
        self._has_skipped_detach = False
        for module in self._modules:
            for attributes in (vars(module), module._buffers):
                attached = [name for name, value in attributes.items() if torch.is_tensor(value) and value.grad_fn]
                attributes.update({name: attributes[name].detach() for name in attached})


def _return_input(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return tensor
