"""CUDA precision, memory limits and cuDNN settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from unifiedig._adapters.torch.exports import has_operator
from unifiedig._ir.device import EPS_TF32

_RECURRENT_OPERATORS = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")
_CONVOLUTION_OPERATORS = ("aten.conv", "aten._conv")
#: Fraction of free memory available to activations. Gradients and workspaces need the rest.
_MEMORY_FRACTION = 0.25
#: This many elements saturate the GPU, so a larger forward pass only uses more memory.
_MAX_PASS_ELEMENTS = 1 << 31
#: A pass costs over a millisecond on the host, so that of a small network needs this many points.
MAX_BATCH_SIZE = 1 << 17


def is_recurrent(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in modules) or has_operator(modules, _RECURRENT_OPERATORS)


def has_convolution(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(module, nn.modules.conv._ConvNd) for module in modules) or has_operator(
        modules, _CONVOLUTION_OPERATORS
    )


def get_matmul_eps(*, convolves: bool) -> float:
    """Return the TensorFloat-32 epsilon if the model may use it, else 0. Convolutions use it by default."""
    matmul_uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    convolution_uses_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"
    return EPS_TF32 if matmul_uses_tf32 or (convolves and convolution_uses_tf32) else 0.0


def compute_pass_elements(device: torch.device, dtype: torch.dtype | None) -> int:
    """Return the maximum number of activation elements in one forward pass."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Accumulators are at least float32.
    element_bytes = max((dtype or torch.float32).itemsize, torch.float32.itemsize)
    return min(int(_MEMORY_FRACTION * (free_bytes + cached_bytes) / element_bytes), _MAX_PASS_ELEMENTS)


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Temporarily disable cuDNN, which differentiates recurrent layers only in training mode.

    ``cudnn.flags`` is not used because it resets the other cuDNN settings.
    """
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
