"""Detection of operations that block gradients between the inputs and the output."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from unifiedig._adapters.torch.rewrites import get_operation_name
from unifiedig._networks.obstacles import Obstacle

_CONVERSIONS = frozenset({"numpy", "array", "tolist", "item", "dlpack"})
_ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floor_divide", "floordiv"})
_CASTS = frozenset({"to", "to_copy", "type", "long", "int", "short", "char", "byte"})
_SELECTIONS = frozenset({"topk", "argmax", "argmin", "argsort", "sort", "max", "min", "kthvalue"})
#: These use only the dtype, device or shape of every argument but the first.
_METADATA_OPERATIONS = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class ObstacleFinder(TorchFunctionMode):
    """Tracks the tensors that depend on `leaves` through one forward pass."""

    def __init__(self, leaves: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.obstacles: set[Obstacle] = set()
        #: For each tensor that depends on a leaf, whether it holds indices that a selection returned.
        self._is_selection = WeakTensorKeyDictionary(dict.fromkeys(leaves, False))
        self._is_in_no_grad = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        name = get_operation_name(func).strip("_")
        result = func(*args, **(kwargs or {}))
        if name == "set_grad_enabled":
            self._is_in_no_grad = not args[0]
        if name.startswith("new_") or name.endswith("_like"):
            return result

        operands = tree_leaves(args[:1] if name in _METADATA_OPERATIONS else (args, kwargs))
        sources = [operand for operand in operands if torch.is_tensor(operand) and operand in self._is_selection]
        results = [args[0]] if name == "setitem" else [part for part in tree_leaves(result) if torch.is_tensor(part)]
        if sources and name in _CONVERSIONS:
            self.obstacles.add(Obstacle.CONVERSION)
        for tensor in results if sources else ():
            self.obstacles.update(self._find_obstacles(name, func, sources, tensor))
            self._is_selection[tensor] = name in _SELECTIONS and not tensor.is_floating_point()
        return result

    def _find_obstacles(
        self, name: str, func: Callable[..., Any], sources: list[torch.Tensor], result: torch.Tensor
    ) -> Iterable[Obstacle]:
        is_from_float = any(source.is_floating_point() for source in sources)
        is_integer = not result.is_floating_point() and result.dtype != torch.bool
        if any(self._is_selection[source] for source in sources):
            yield Obstacle.SELECTION
        if is_from_float and (name in _ROUNDING or (name in _CASTS and is_integer)):
            yield Obstacle.ROUNDING
        if result.is_floating_point() and (self._is_in_no_grad or torch.is_inference_mode_enabled()):
            yield Obstacle.NO_GRAD
        if str(func).startswith("quantized.") and "Backward" not in type(result.grad_fn).__name__:
            yield Obstacle.QUANTIZATION
