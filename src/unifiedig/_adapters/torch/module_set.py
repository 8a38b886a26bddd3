"""The modules that a torch model calls, and the device, dtype and batch size at which they run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from unifiedig._adapters.torch import cuda
from unifiedig._adapters.torch.device import move_to_device, to_tensor
from unifiedig._adapters.torch.model_call import MODEL_LOCK, eager_execution, evaluation_mode
from unifiedig._adapters.torch.quantization import QUANTIZATION_EPS, has_quantized_layers
from unifiedig._adapters.torch.rewrites import OperationRewriter
from unifiedig._adapters.torch.sequences import find_encoders
from unifiedig._ir.memory import BATCH_ELEMENTS
from unifiedig._networks.contract import Inputs, InvalidNetworkError
from unifiedig._networks.probe import BATCH_DEPENDENCE

#: Maximum number of activation elements in one forward pass, unless a batch of two exceeds it.
_MAX_PASS_ELEMENTS = 96 * BATCH_ELEMENTS
_MAX_BATCH_SIZE = 8192
#: A forward pass should fit the CPU cache, unless a larger batch is needed to amortize loading the weights.
_ELEMENTS_PER_WEIGHT = 4
#: Convolutions reuse their weights, and an accelerator needs work for all its cores.
_MIN_CONVOLUTION_ELEMENTS = 4 * BATCH_ELEMENTS
_MIN_ACCELERATOR_ELEMENTS = 32 * BATCH_ELEMENTS


class ModuleSet:
    """Validated `modules`. Floating-point inputs are cast to `dtype`, which defaults to that of the weights."""

    def __init__(self, modules: list[nn.Module], dtype: torch.dtype | None) -> None:
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.running_mean is None for m in modules):
            raise InvalidNetworkError(BATCH_DEPENDENCE)
        module_tensors = (chain(module.parameters(recurse=False), module.buffers(recurse=False)) for module in modules)
        state = [tensor for tensor in dict.fromkeys(chain.from_iterable(module_tensors)) if tensor.is_floating_point()]
        if any(map(nn.parameter.is_lazy, state)):
            raise InvalidNetworkError(
                "The model has lazy layers that never ran, so it has no weights yet; train it first."
            )
        self.members = modules
        self.weight_count = sum(tensor.numel() for tensor in state)
        self.device = _find_device(modules, state)
        #: None if inputs keep their dtype.
        self.dtype = dtype or _find_dtype(modules, state)
        self.rewriter = OperationRewriter(modules)
        self.encoders = find_encoders(modules)
        self.is_recurrent = cuda.is_recurrent(modules)
        self.has_convolution = cuda.has_convolution(modules)

    @contextmanager
    def evaluation_context(self) -> Iterator[None]:
        """Hold `MODEL_LOCK`, and run the modules eagerly in evaluation mode."""
        needs_native_kernels = self.is_recurrent and self.device.type == "cuda"
        kernels = cuda.disable_cudnn() if needs_native_kernels else nullcontext()
        with MODEL_LOCK, evaluation_mode(self.members), eager_execution(), kernels:
            yield

    def cast_inputs(self, inputs: Inputs) -> Inputs:
        return {key: self.cast_array(part) for key, part in inputs.items()}

    def cast_array(self, array: Any) -> torch.Tensor:
        """Return a copy of `array` on the model's device, which the model may overwrite."""
        tensor = to_tensor(array)
        discrete_dtype = torch.bool if tensor.dtype == torch.bool else torch.long
        dtype = self.dtype if tensor.is_floating_point() else discrete_dtype
        return move_to_device(tensor, self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def compute_batch_size(self, row_elements: int) -> int:
        """Return the number of rows in one forward pass, if each has `row_elements` activation elements."""
        max_batch_size = cuda.MAX_BATCH_SIZE if self.device.type == "cuda" else _MAX_BATCH_SIZE
        return int(np.clip(self._compute_pass_elements() // row_elements, 2, max_batch_size))

    def _compute_pass_elements(self) -> int:
        if self.device.type == "cuda":
            return cuda.compute_pass_elements(self.device, self.dtype)
        min_on_cpu = _MIN_CONVOLUTION_ELEMENTS if self.has_convolution else BATCH_ELEMENTS
        min_elements = min_on_cpu if self.device.type == "cpu" else _MIN_ACCELERATOR_ELEMENTS
        return int(np.clip(_ELEMENTS_PER_WEIGHT * self.weight_count, min_elements, _MAX_PASS_ELEMENTS))

    def get_kernel_eps(self) -> float:
        """Return the relative precision of quantized or TensorFloat-32 kernels, or 0 if none run."""
        if self.rewriter.float_equivalents.rounds_activations:
            return QUANTIZATION_EPS
        may_use_tf32 = self.device.type == "cuda" and self.dtype == torch.float32
        return cuda.get_matmul_eps(convolves=self.has_convolution) if may_use_tf32 else 0.0


def _find_dtype(modules: Sequence[nn.Module], state: Sequence[torch.Tensor]) -> torch.dtype | None:
    if state:
        return state[0].dtype
    return torch.float32 if has_quantized_layers(modules) else None


def _find_device(modules: Sequence[nn.Module], state: Sequence[torch.Tensor]) -> torch.device:
    """Return the execution device. Weights offloaded by accelerate are on the meta device between passes."""
    if state and not state[0].is_meta:
        return state[0].device
    hooks = (getattr(module, "_hf_hook", None) for module in modules)
    devices = (getattr(part, "execution_device", None) for hook in hooks for part in getattr(hook, "hooks", [hook]))
    return torch.device(next((device for device in devices if device is not None), "cpu"))
