"""The device on which a network's points are created and its gradients are summed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unifiedig._ir.arrays import Array
from unifiedig._ir.function import Differentiable, Function

#: Machine epsilon of TensorFloat-32, in which NVIDIA GPUs may multiply float32.
EPS_TF32 = 2.0**-10


class Device:
    """Array operations, NumPy's by default. Other arrays need only arithmetic and slicing, and may be immutable."""

    #: An array namespace with NumPy's ``concatenate``, ``reshape``, ``sum`` and ``swapaxes``.
    xp: Any = np
    #: Machine epsilon of the device's float32 matrix products, if they are less precise than float32.
    eps = 0.0

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        #: The NumPy dtype that corresponds to the arrays' precision.
        self.dtype = dtype

    def activate(self) -> AbstractContextManager[Any]:
        """Return the context manager that must enclose all arithmetic on the arrays."""
        return nullcontext()

    def compute_padded_size(self, count: int) -> int:
        """Return the size to pad `count` points to, for a device that recompiles each operation for each shape."""
        return count

    def to_device(self, array: Any) -> Any:
        return np.asarray(array, self.dtype)

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def zeros(self, shape: tuple[int, ...]) -> Any:
        return np.zeros(shape, self.dtype)

    def take(self, array: Any, indices: Array, axis: int = 0) -> Any:
        return array.take(indices, axis)

    def matmul(self, left: Any, right: Any) -> Any:
        return left @ right

    def add_at(self, target: Any, rows: Array, values: Any) -> Any:
        """Add `values` to the `rows` of `target`, possibly in place, and return it. `rows` is sorted and may repeat."""
        run_starts = np.flatnonzero(np.diff(rows, prepend=-1))
        target[rows[run_starts]] += values if len(run_starts) == len(rows) else np.add.reduceat(values, run_starts)
        return target


HOST = Device()


class DeviceFunction(Differentiable):
    """A function that a framework executes. `pullback` takes one batch, and its gradients stay on the device."""

    device: Device
    #: The maximum number of points in one forward pass.
    batch_size: int
    #: An equivalent function of dense layers, which analytic solvers accept; None if there is none.
    dense_equivalent: Function | None
