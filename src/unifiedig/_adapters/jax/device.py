"""Accumulates gradients on the device that runs a JAX model."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from unifiedig._ir import Array
from unifiedig._ir.device import EPS_TF32, Device
from unifiedig._networks.compiled.compiler import ModelSnapshot

#: At the default precision, GPUs multiply float32 matrices as TensorFloat-32, and TPUs as bfloat16.
_MATMUL_EPS = {"gpu": EPS_TF32, "tpu": 2.0**-7}


def set_precision(snapshot: ModelSnapshot) -> AbstractContextManager[Any]:
    """Return a context that enables float64 if the model uses it; by default JAX converts to float32."""
    return jax.enable_x64(True) if snapshot.dtype == "float64" else nullcontext()


class JaxDevice(Device):
    xp = jnp

    def __init__(
        self,
        dtype: DTypeLike,
        devices: Collection[Any],
        snapshot: ModelSnapshot,
        compute_padded_size: Callable[[int], int],
    ) -> None:
        super().__init__(dtype)
        device = next(iter(devices))
        self._snapshot = snapshot
        self._compute_padded_size = compute_padded_size
        #: None for a sharded model, whose arrays can only be combined with uncommitted ones.
        self._device = device if len(devices) == 1 else None
        if jax.config.jax_default_matmul_precision not in ("highest", "float32"):
            self.eps = _MATMUL_EPS.get(device.platform, 0.0)

    def activate(self) -> AbstractContextManager[Any]:
        return set_precision(self._snapshot)

    def compute_padded_size(self, count: int) -> int:
        return self._compute_padded_size(count)

    def to_device(self, array: Any) -> jax.Array:
        converted = array.astype(self.dtype, copy=False)
        return converted if isinstance(converted, jax.Array) else jax.device_put(converted, self._device)

    def zeros(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros(shape, self.dtype, device=self._device)

    def take(self, array: Any, indices: Array, axis: int = 0) -> jax.Array:
        return jnp.take(array, indices, axis)

    def matmul(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(left, right, precision="highest")

    def add_at(self, target: jax.Array, rows: Array, values: jax.Array) -> jax.Array:
        return _scatter_add(target, rows, values)


@jax.jit(donate_argnums=0)
def _scatter_add(target: jax.Array, rows: Any, values: jax.Array) -> jax.Array:
    return target.at[rows].add(values, indices_are_sorted=True)
