"""Skips the modules that run before `attribute_after`, in the passes that replace that layer's output.

A skipped module returns NaN placeholders of the shapes that it would have returned. If the model's output is unchanged
by them, nothing bypasses the layer and the modules need not run. Otherwise every pass runs the whole model.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from unifiedig._adapters.torch.module_calls import intercept_calls
from unifiedig._networks.arrays import count_rows
from unifiedig._networks.contract import Inputs


class SkipStrategy(Enum):
    """The ways to skip modules, fastest first."""

    #: Placeholders are broadcast scalars, which take no memory but reject in-place operations.
    BROADCAST = auto()
    ALLOCATED = auto()
    #: Modules without parameters still run, since later layers may read them, as they do rotary position embeddings.
    PARAMETERS_ONLY = auto()


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Call(NamedTuple):
    """A recorded call of a module, with its flattened output."""

    module: nn.Module
    leaves: list[_TensorSpec | None]
    structure: pytree.TreeSpec


class _Recording(NamedTuple):
    row_count: int
    #: The outermost calls that return only floating-point tensors, in order. The last is the layer's.
    calls: list[_Call]


class PrefixSkipper:
    """Records and skips the calls of `modules` that finish no later than `layer`."""

    def __init__(self, modules: Sequence[nn.Module], layer: nn.Module) -> None:
        self._modules = modules
        self._layer = layer
        #: By the shapes of one row's inputs. None if the layer cannot be skipped.
        self._recordings: dict[tuple[Any, ...], _Recording | None] = {}
        #: None until a strategy is verified.
        self.strategy: SkipStrategy | None = None
        self.is_tested = False

    def can_skip(self, inputs: Inputs) -> bool:
        return self.strategy is not None and self._recordings.get(_get_row_shapes(inputs)) is not None

    def count_row_elements(self, inputs: Inputs) -> int:
        """Return the number of elements in the inputs and the allocated placeholders of one row."""
        count = sum(prod(part.shape[1:]) for part in inputs.values())
        recording = self._recordings.get(_get_row_shapes(inputs))
        if recording is None or self.strategy is SkipStrategy.BROADCAST:
            return count
        specs = [spec for call in recording.calls for spec in call.leaves if spec]
        return count + sum(prod(spec.shape) for spec in specs) // recording.row_count

    def record_calls(self, inputs: Inputs) -> AbstractContextManager[None]:
        """Return a context that records a pass on `inputs`, unless one with the same row shapes is recorded."""
        row_shapes = _get_row_shapes(inputs)
        if row_shapes in self._recordings:
            return nullcontext()
        calls: list[_Call] = []
        row_count = count_rows(inputs)

        def record_call(module: nn.Module, run: Callable[[], Any]) -> Any:
            first_inner_call = len(calls)
            output = run()
            if row_shapes in self._recordings:
                return output
            if call := _describe_call(module, output):
                calls[first_inner_call:] = [call]
            if module is self._layer:
                self._recordings[row_shapes] = call and _Recording(row_count, calls)
            return output

        return intercept_calls(self._modules, record_call)

    @contextmanager
    def skip_calls(self, inputs: Inputs, replacement: torch.Tensor) -> Iterator[None]:
        """Skip the recorded calls in a pass on `inputs`. The layer returns a copy of `replacement`."""
        recording = self._recordings[_get_row_shapes(inputs)]
        assert recording is not None
        row_count = count_rows(inputs)
        pending: dict[nn.Module, deque[_Call]] = defaultdict(deque)
        for call in recording.calls:
            has_parameters = next(call.module.parameters(), None) is not None
            if has_parameters or call.module is self._layer or self.strategy is not SkipStrategy.PARAMETERS_ONLY:
                pending[call.module].append(call)

        def create_placeholder(spec: _TensorSpec) -> torch.Tensor:
            shape = list(spec.shape)
            if shape and shape[0] % recording.row_count == 0:
                shape[0] = shape[0] // recording.row_count * row_count
            placeholder = torch.full((), torch.nan, dtype=spec.dtype, device=spec.device).expand(shape)
            return placeholder if self.strategy is SkipStrategy.BROADCAST else placeholder.contiguous()

        def skip_call(module: nn.Module, run: Callable[[], Any]) -> Any:
            if not pending[module]:
                return run()
            call = pending[module].popleft()
            leaves = [spec and create_placeholder(spec) for spec in call.leaves]
            if module is self._layer:
                template: Any = leaves[0]
                leaves[0] = replacement.to(template, copy=True)
            return pytree.tree_unflatten(leaves, call.structure)

        with intercept_calls(list(pending), skip_call):
            yield


class PlaceholderGuard(TorchFunctionMode):
    """Raises if a placeholder determines a mask, an index or a branch, which do not propagate NaN."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_discrete = any(torch.is_tensor(leaf) and not leaf.is_floating_point() for leaf in pytree.tree_leaves(result))
        if is_discrete or getattr(func, "__name__", "") in ("item", "tolist", "numpy", "__bool__", "__float__"):
            operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            if any(operand.is_floating_point() and operand.isnan().any() for operand in operands):
                raise ValueError("The output of a skipped module is read by a discrete operation.")
        return result


def _describe_call(module: nn.Module, output: Any) -> _Call | None:
    """Return the call of `module`, or None unless placeholders can represent its `output`."""
    leaves, structure = pytree.tree_flatten(output)
    tensors = [leaf for leaf in leaves if leaf is not None]
    if not tensors or not all(type(leaf) is torch.Tensor and leaf.is_floating_point() for leaf in tensors):
        return None
    if any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors):
        return None
    specs = [None if leaf is None else _TensorSpec(tuple(leaf.shape), leaf.dtype, leaf.device) for leaf in leaves]
    return _Call(module, specs, structure)


def _get_row_shapes(inputs: Inputs) -> tuple[Any, ...]:
    return tuple((key, tuple(part.shape[1:])) for key, part in inputs.items())
