"""Accumulates gradients on the device that runs a TensorFlow model."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from unifiedig._ir import Array
from unifiedig._ir.device import EPS_TF32, Device


def _swap_axes(tensor: tf.Tensor, first_axis: int, second_axis: int) -> tf.Tensor:
    order = np.arange(tensor.ndim)
    order[[first_axis, second_axis]] = second_axis, first_axis
    return tensor if first_axis == second_axis else tf.transpose(tensor, order)


class TensorFlowDevice(Device):
    xp = SimpleNamespace(concatenate=tf.concat, reshape=tf.reshape, sum=tf.reduce_sum, swapaxes=_swap_axes)

    def __init__(self, dtype: DTypeLike, device_name: str) -> None:
        super().__init__(dtype)
        self._device_name = device_name
        self.eps = EPS_TF32 * ("GPU" in device_name and tf.config.experimental.tensor_float_32_execution_enabled())

    def activate(self) -> Any:
        return tf.device(self._device_name)

    def to_device(self, array: Any) -> tf.Tensor:
        return tf.cast(array, self.dtype) if tf.is_tensor(array) else tf.convert_to_tensor(super().to_device(array))

    def zeros(self, shape: tuple[int, ...]) -> tf.Tensor:
        return tf.zeros(shape, self.dtype)

    def take(self, array: Any, indices: Array, axis: int = 0) -> tf.Tensor:
        return tf.gather(array, indices, axis=axis)

    def add_at(self, target: tf.Tensor, rows: Array, values: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(target, rows[:, None], values)
