"""Finds where an image model is attributed, from a trace of one differentiable forward pass on one image."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from unifiedig._adapters.torch.module_calls import intercept_calls
from unifiedig._adapters.torch.patch_gates import GatedAttention, describe_attention
from unifiedig._adapters.torch.token_pruning import is_position_wise
from unifiedig._networks.contract import FeatureGrid, InvalidNetworkError

#: The ranks of (rows, channels, height, width), in any order, and of (rows, tokens, channels).
_MAP_RANK = 4
_TOKEN_RANK = 3
#: The maximum number of class, distillation and register tokens before the patches.
_MAX_PREFIX_TOKENS = 8
#: The positional arguments of ``conv2d`` up to `padding`.
_CONVOLUTION_ARGUMENT_COUNT = 5
_LIBRARY_PACKAGES = ("timm", "torchvision", "transformers")
_NO_FEATURE_MAP = (
    "background is None, but the model has no single feature map through which the whole image reaches the output. "
    "Pass attribute_after with the name of a layer that returns a feature map, or pass a background, such as 0, to "
    "attribute to the pixels."
)


class _MapCall(NamedTuple):
    """A call of a module that returned a feature map or a grid of tokens."""

    module: nn.Module
    output: torch.Tensor
    #: The autograd node of `output` before any in-place operation on it.
    node: Node | None
    grid: FeatureGrid


class _ChannelAxis(NamedTuple):
    """The channel axis in the output of the most recent convolution or linear layer on a feature map."""

    axis: int
    shape: tuple[int, ...]
    stride: int


def is_library_model(module: nn.Module | None) -> bool:
    """Return whether the class of `module` is, or derives from, one of timm, torchvision or transformers."""
    return any(parent.__module__.partition(".")[0] in _LIBRARY_PACKAGES for parent in type(module).__mro__)


class ImageTrace(TorchFunctionMode):
    """The feature maps and attention calls in a forward pass of `model` on `image`, a leaf of shape (1, ...)."""

    def __init__(self, model: nn.Module, image: torch.Tensor) -> None:
        super().__init__()
        self._names = {module: name for name, module in model.named_modules() if name}
        self._image = image
        self._call_counts: Counter[nn.Module] = Counter()
        self._maps: list[_MapCall] = []
        #: The autograd node and the key count of each attention call.
        self._attention_calls: list[tuple[Node | None, int]] = []
        #: For each attention call, the results that `gate_patches` would prune if it were the last gated one. They are
        #: in call order, with the tokens on the second to last axis.
        self._prunable_results: list[list[torch.Tensor]] = []
        self._channel_axis = _ChannelAxis(1, (), 0)
        #: The grid of the most recent convolution, which a transformer flattens to tokens.
        self._convolution_grid: FeatureGrid | None = None

    @contextmanager
    def record_pass(self) -> Iterator[None]:
        with intercept_calls(self._names, self._record_module), self:
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if call := describe_attention(func, args, kwargs):
            self._attention_calls.append((call.operand.grad_fn, call.key_count))
            self._prunable_results.append([result] if func is nn.functional.scaled_dot_product_attention else [])
        elif self._attention_calls and is_position_wise(func, args):
            self._prunable_results[-1].append(result)
        is_convolution = func is torch.conv2d
        if (is_convolution or func is nn.functional.linear) and result.ndim == _MAP_RANK:
            index = 1 if is_convolution else _MAP_RANK - 1
            if result.numel() > len(result) * result.shape[index]:
                self._channel_axis = _ChannelAxis(index, tuple(result.shape), result.stride(index))
                if is_convolution:
                    self._convolution_grid = self._get_convolution_grid(result, args)
        return result

    def _get_convolution_grid(self, result: torch.Tensor, args: Sequence[Any]) -> FeatureGrid:
        """Return the grid of ``result = conv2d(*args)``, with its extent if it divides the image into patches."""
        height, width = result.shape[2:]
        grid = FeatureGrid(height, width, is_channels_first=True)
        if len(args) < _CONVOLUTION_ARGUMENT_COUNT:
            return grid
        pixels, weight, _, stride, padding = args[:_CONVOLUTION_ARGUMENT_COUNT]
        if pixels.shape != self._image.shape or stride != weight.shape[2:] or padding != (0, 0):
            return grid
        return grid._replace(extent=(height * stride[0], width * stride[1]))

    def _record_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        returned = run()
        self._call_counts[module] += 1
        output = returned[0] if isinstance(returned, tuple) and returned else returned
        is_one_row = isinstance(output, torch.Tensor) and output.shape[:1] == (1,)
        if is_one_row and (grid := self._find_grid(output)):
            self._maps.append(_MapCall(module, output, output.grad_fn, grid))
        return returned

    def _find_grid(self, output: torch.Tensor) -> FeatureGrid | None:
        """Return the spatial layout of a module's `output`, or None if it has none."""
        if output.ndim == _MAP_RANK:
            is_channels_first = self._find_channel_axis(output) == 1
            height, width = output.shape[2:] if is_channels_first else output.shape[1:3]
            # A pooled vector has one axis that is longer than 1, wherever that is.
            is_pooled = output.numel() == max(output.shape) or height * width == 1
            return None if is_pooled else FeatureGrid(height, width, is_channels_first)
        if output.ndim != _TOKEN_RANK or output.shape[-1] == 1 or self._convolution_grid is None:
            return None

        grid = self._convolution_grid._replace(is_channels_first=False)
        token_count = output.shape[1]
        if 0 <= token_count - grid.cell_count <= _MAX_PREFIX_TOKENS:
            return grid._replace(prefix_count=token_count - grid.cell_count)
        # A hierarchical transformer halves the grid between stages.
        while grid.cell_count > max(token_count, 1):
            grid = FeatureGrid(ceil(grid.height / 2), ceil(grid.width / 2), is_channels_first=False)
        return grid if grid.cell_count == token_count > 1 else None

    def _find_channel_axis(self, output: torch.Tensor) -> int:
        """Return the index of the channel axis of `output`, following any permutation since the last weighted layer."""
        known = self._channel_axis
        if sorted(output.shape) != sorted(known.shape):
            return known.axis
        channel_count = known.shape[known.axis]
        return max(
            (1, _MAP_RANK - 1),
            key=lambda axis: (
                output.shape[axis] == channel_count,
                output.stride(axis) == known.stride,
                axis == known.axis,
            ),
        )

    def get_layer_grid(self, layer: nn.Module, name: str) -> FeatureGrid:
        """Return the spatial layout of the output of `layer`, which ``attribute_after=name`` selects."""
        for call in self._maps:
            if call.module is layer:
                return call.grid._replace(layer=name)
        raise InvalidNetworkError(
            f"attribute_after={name!r} names a layer that returns no feature map or grid of patches, so it gives no "
            "heat map. Name a layer before the pooling, or pass a background to attribute to this layer's units."
        )

    def select_grid(self, outputs: torch.Tensor) -> tuple[FeatureGrid, GatedAttention | None]:
        """Return the last feature map that nothing bypasses, or the patches if `outputs` read a class token there."""
        calls = (call for call in reversed(self._maps) if self._call_counts[call.module] == 1)
        call = next((call for call in calls if self._is_bottleneck(call, outputs)), None)
        if call is None:
            raise InvalidNetworkError(_NO_FEATURE_MAP)
        grid = call.grid
        if not grid.prefix_count or _reads_only_patches(outputs, call):
            return grid._replace(layer=self._names[call.module]), None

        call_indices = frozenset(
            index
            for index, (node, key_count) in enumerate(self._attention_calls)
            if key_count == grid.prefix_count + grid.cell_count and self._reaches_image(node)
        )
        if not call_indices:
            raise InvalidNetworkError(_NO_FEATURE_MAP)
        results = list(chain.from_iterable(self._prunable_results[max(call_indices) :]))
        reads_only_prefix = _reads_only_prefix(outputs, results, grid)
        return grid._replace(prefix_count=0), GatedAttention(call_indices, grid.prefix_count, reads_only_prefix)

    def _is_bottleneck(self, call: _MapCall, outputs: torch.Tensor) -> bool:
        """Return whether `outputs` depend on the image, and only through the output of `call`."""
        return self._reaches_image(outputs.grad_fn) and not self._reaches_image(outputs.grad_fn, blocked=call.node)

    def _reaches_image(self, start: Node | None, blocked: Node | None = None) -> bool:
        """Return whether the autograd graph has a path from `start` to the image that avoids `blocked`."""
        visited = {None, blocked}
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or node in visited:
                continue
            if getattr(node, "variable", None) is self._image:
                return True
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
        return False


def _reads_only_patches(outputs: torch.Tensor, call: _MapCall) -> bool:
    """Return whether `outputs` depend on the patches in the output of `call`, and not on its class tokens."""
    (gradient,) = _compute_random_gradients(outputs, [call.output])
    return bool(gradient.any() and not gradient[:, : call.grid.prefix_count].any())


def _reads_only_prefix(outputs: torch.Tensor, results: list[torch.Tensor], grid: FeatureGrid) -> bool:
    """Return whether `outputs` depend only on the class tokens of those `results` that hold all tokens of `grid`."""
    results = [result for result in results if result.shape[-2] == grid.prefix_count + grid.cell_count]
    if not results or not all(result.requires_grad for result in results):
        return False
    gradients = _compute_random_gradients(outputs, results)
    return all(gradient.any() and not gradient[..., grid.prefix_count :, :].any() for gradient in gradients)


def _compute_random_gradients(outputs: torch.Tensor, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the gradients in `tensors` of a random combination of `outputs`."""
    seeds = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
    return torch.autograd.grad(outputs, tensors, seeds, retain_graph=True, materialize_grads=True)
