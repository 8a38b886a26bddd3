"""Array operations that accumulate gradients on the model's device."""

from typing import Any

import numpy as np
import torch

from unifiedig._ir import Array
from unifiedig._ir.arrays import to_host
from unifiedig._ir.device import Device


def to_tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.require(array, requirements=["C", "W"]))


def move_to_device(array: Any, device: torch.device, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    """Move `array` to `device` without waiting for queued GPU work.

    This is safe for unpinned memory, which CUDA copies before the call returns.
    """
    tensor = to_tensor(array)
    non_blocking = device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, dtype, non_blocking=non_blocking, **options)


def to_numpy(tensor: torch.Tensor) -> Array:
    return to_host(tensor)


class TorchDevice(Device):
    xp = torch

    def __init__(self, device: torch.device, *, double: bool) -> None:
        super().__init__(np.float64 if double else np.float32)
        self._device = device
        self._dtype = torch.float64 if double else torch.float32

    def to_device(self, array: Any) -> torch.Tensor:
        return move_to_device(array, self._device, self._dtype)

    def to_host(self, array: torch.Tensor) -> Array:
        return to_numpy(array)

    def zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def take(self, array: torch.Tensor, indices: Array, axis: int = 0) -> torch.Tensor:
        return array.index_select(axis, move_to_device(indices, self._device))

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self._device.type, enabled=False):
            return left @ right

    def add_at(self, target: torch.Tensor, rows: Array, values: torch.Tensor) -> torch.Tensor:
        return target.index_add_(0, move_to_device(rows, self._device), values)
