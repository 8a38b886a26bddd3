"""Compiles the traversal for CUDA and launches it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba_cuda_mlir import cuda, extending

from unifiedig._ir import Array
from unifiedig._solvers.trees.crossing_time import to_scalar_time_index, to_time_index
from unifiedig._solvers.trees.cuda.traversal import (
    FRAMES_SHAPE,
    HELPERS,
    TERMS_SHAPE,
    DeviceForest,
    DevicePaths,
    add_atomically,
    attribute_path,
)

#: The compiler would otherwise take type annotations for a signature.
_JIT_OPTIONS = {"annotations_as_signatures": False}

is_available = cuda.is_available
copy_to_device = cuda.to_device


def _register_implementation(function: Callable[..., Any], implementation: Callable[..., Any]) -> None:
    """Make calls of `function` in a CUDA kernel compile the Python function `implementation`."""
    register = extending.overload(function, _JIT_OPTIONS, strict=False, typing_registry=extending.typing_registry)
    register(lambda *_: implementation)


def _add_atomically(values: Array, index: int, amount: float) -> None:
    cuda.atomic.add(values, index, amount)


for helper in HELPERS:
    _register_implementation(helper, helper)
_register_implementation(to_time_index, to_scalar_time_index)
_register_implementation(add_atomically, _add_atomically)
extending.refresh_registries()


@cuda.jit(**_JIT_OPTIONS)
def attribute_paths(trees: DeviceForest, paths: DevicePaths, values: Array) -> None:
    """Run one thread for each path. The grid's axes are the rows and each row's baselines."""
    row, baseline_offset = cuda.grid(2)
    frames = cuda.local.array(FRAMES_SHAPE, np.int32)
    terms = cuda.local.array(TERMS_SHAPE, np.float64)
    if row < values.shape[0] and baseline_offset < paths.baselines_per_row:
        attribute_path(trees, paths, row, baseline_offset, frames, terms, values)


def launch_kernel(
    grid: tuple[int, int], block: tuple[int, int], trees: DeviceForest, paths: DevicePaths, values: Any
) -> Array:
    """Run `attribute_paths` on arrays in device memory, and return `values` on the host once it has finished."""
    attribute_paths[grid, block](trees, paths, values)
    return values.copy_to_host()
