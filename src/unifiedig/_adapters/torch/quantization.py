"""Float equivalents of quantized operations: dequantized weights, and activations that are clamped but not rounded."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from unifiedig._networks.contract import InvalidNetworkError

#: The relative resolution of a signed 8-bit activation, which plays the role of the machine epsilon.
QUANTIZATION_EPS = 2.0**-7
_CONVOLUTIONS = {"conv1d": functional.conv1d, "conv2d": functional.conv2d, "conv3d": functional.conv3d}
_ELEMENTWISE = {"add": torch.add, "mul": torch.mul}
_RECURRENT = {"quantized_lstm": torch.lstm, "quantized_gru": torch.gru}
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def has_quantized_layers(modules: Iterable[nn.Module]) -> bool:
    """Return whether a module is from ``torch.ao``. Those take float32 and have no parameter that shows it."""
    return any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in modules)


class FloatEquivalents:
    """Replaces the operations of ``torch.ao`` and torchao. It caches unpacked weights, so it serves one call."""

    def __init__(self) -> None:
        #: Whether a replaced operation rounds activations, so that the model differs from its float equivalent.
        self.rounds_activations = False
        self._unpacked: dict[int, tuple[Any, tuple[torch.Tensor, torch.Tensor | None]]] = {}

    def select_implementation(self, name: str, func: Callable[..., Any], args: Any) -> Callable[..., Any]:
        """Return the float equivalent of the operation `func` named `name`, or else `func`."""
        if name == "linear" and len(args) > 1 and type(args[1]).__module__.startswith("torchao."):
            self.rounds_activations |= getattr(args[1], "act_quant_kwargs", True) is not None
            return _apply_torchao_linear

        namespace = str(func).partition(".")[0] if isinstance(func, _OPERATORS) else ""
        replacement: Callable[..., Any] | None
        if namespace == "quantized":
            replacement = self._select_layer(name, func)
        elif namespace == "quantized_decomposed":
            replacement = _select_decomposed(name, args)
        elif name == "quantize_per_tensor":
            replacement = _clamp_to_quantized_range
        elif name == "dequantize" and args[0].is_floating_point() and type(args[0]) is torch.Tensor:
            return torch.clone
        elif name in _RECURRENT:
            replacement = partial(self._apply_recurrent, _RECURRENT[name])
        else:
            return func
        self.rounds_activations |= replacement is not None
        return replacement or func

    def _select_layer(self, name: str, func: Callable[..., Any]) -> Callable[..., Any]:
        operation, *suffixes = name.split("_")
        if not set(suffixes) <= {"relu", "dynamic", "fp16"}:
            return partial(_apply_unsupported, name, func)

        def apply(x: Any, operand: Any, *parameters: Any, **named: Any) -> torch.Tensor:
            if operation == "cat":
                result = torch.cat(x, operand)
            elif operation in _ELEMENTWISE:
                result = _ELEMENTWISE[operation](x, operand)
            elif operation == "linear":
                result = functional.linear(x, *self._unpack(operand))
            else:
                result = self._apply_convolution(operation, x, operand)
            result = result.relu() if "relu" in suffixes else result
            output_range = (*parameters, *named.values())
            is_static = "dynamic" not in suffixes and output_range
            return _clamp_to_quantized_range(result, *output_range) if is_static else result

        if operation == "cat":
            return lambda tensors, dim, scale, zero_point: apply(tensors, dim, scale, zero_point)
        is_supported = operation == "linear" or operation in _ELEMENTWISE or operation in _CONVOLUTIONS
        return apply if is_supported else partial(_apply_unsupported, name, func)

    def _apply_convolution(self, operation: str, x: torch.Tensor, packed: Any) -> torch.Tensor:
        weight, bias = self._unpack(packed)
        geometry = [packed.stride(), packed.padding(), packed.dilation()]
        if operation == "conv1d":  # It is packed as a two-dimensional convolution of height 1.
            weight = weight.flatten(2)
            geometry = [sizes[-1:] for sizes in geometry]
        stride, padding, dilation = geometry
        return _CONVOLUTIONS[operation](x, weight, bias, stride, padding, dilation, packed.groups())

    def _apply_recurrent(self, layer: Callable[..., Any], *args: Any, **_: Any) -> Any:
        index = next(k for k, arg in enumerate(args) if isinstance(arg, list) and not torch.is_tensor(arg[0]))
        weights = []
        for cell in args[index]:
            (input_weight, input_bias), (state_weight, state_bias) = map(_unpack_layer, cell.__getstate__()[0][4])
            weights += [input_weight, state_weight, input_bias, state_bias]
        return layer(*args[:index], [weight for weight in weights if weight is not None], *args[index + 1 :])

    def _unpack(self, packed: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        if id(packed) not in self._unpacked:  # The entry keeps `packed` alive, so that its id is not reused.
            self._unpacked[id(packed)] = packed, _unpack_layer(packed)
        return self._unpacked[id(packed)][1]


def _unpack_layer(packed: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    weight, bias = packed.unpack()
    return weight.dequantize(), None if bias is None else bias.detach()


def _apply_torchao_linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Read the weight through the layer if it cannot be dequantized directly, as packed int4 weights cannot."""
    with torch.no_grad():
        if "dequantize" in vars(type(weight)):
            matrix = weight.dequantize()
        else:
            matrix = functional.linear(torch.eye(x.shape[-1], dtype=x.dtype, device=x.device), weight).T
    return functional.linear(x, matrix.to(x.dtype), bias)


def _clamp_to_quantized_range(
    x: torch.Tensor, scale: Any, zero_point: Any, dtype: torch.dtype = torch.quint8
) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    return _clamp_to_levels(x, scale, zero_point, limits.min, limits.max)


def _clamp_to_levels(x: torch.Tensor, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> torch.Tensor:
    return x.clamp(float(scale) * (low - int(zero_point)), float(scale) * (high - int(zero_point)))


def _select_decomposed(name: str, args: Sequence[Any]) -> Callable[..., Any] | None:
    """For the quantize and dequantize pairs in an exported graph. Integer weights are dequantized as they are."""
    if name == "quantize_per_tensor":
        return _clamp_to_levels
    if name == "dequantize_per_tensor" and args[0].is_floating_point():
        return lambda x, *_, **__: x.clone()
    return None


def _apply_unsupported(name: str, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:  # It takes a quantized tensor, and the preceding layer now returns floats.
        raise InvalidNetworkError(
            f"The model's quantized operation {name!r} has no gradient and no float equivalent. Explain the model as "
            "it was before quantization."
        ) from error
