"""The solver for a sum of trees on a GPU. It splits each block into launches of bounded time and device memory."""

from functools import cached_property, partial
from importlib import import_module
from math import ceil
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from unifiedig._ir import Array, Estimate, Paths, Solver, StepFunction, iter_chunks
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._solvers.trees.cuda.forests import convert_to_forest
from unifiedig._solvers.trees.cuda.traversal import MAX_DEPTH, DeviceForest, DevicePaths
from unifiedig._solvers.trees.layout import pack_forest

#: The number of splits that the threads of one launch visit. Ctrl-C takes effect between launches.
_LAUNCH_SPLITS = 5e9
#: The progress bar advances after each block.
_LAUNCHES_PER_BLOCK = 32
_THREADS_PER_BLOCK = 128
_WARP_SIZE = 32
#: CUDA's limit on the second axis of a grid.
_MAX_GRID_HEIGHT = 65_535
#: The launcher warns about a grid of fewer blocks. Threads without a path exit at once.
_MIN_GRID_SIZE = 128


def import_runtime() -> Any:
    """Return the module that launches the kernel, or raise an error if there is no CUDA compiler or no GPU."""
    try:
        runtime = import_module("unifiedig._solvers.trees.cuda.runtime")
    except ModuleNotFoundError as error:
        raise ImportError(
            "device='cuda' needs NVIDIA's compiler for Python: pip install \"numba-cuda-mlir[cu13]\" "
            "(or [cu12] with a CUDA 12 driver)."
        ) from error
    if not runtime.is_available():
        raise RuntimeError(
            "device='cuda' needs an NVIDIA GPU, but CUDA finds none. Check the driver with nvidia-smi, or omit device."
        )
    return runtime


class _ForestLauncher:
    """A packed forest, which is copied to the device for its first launch."""

    def __init__(self, function: StepFunction) -> None:
        self._trees = pack_forest(convert_to_forest(function))
        if self._trees.depth > MAX_DEPTH:
            raise ValueError(
                f"device='cuda' supports trees of depth at most {MAX_DEPTH}, but model has one of depth "
                f"{self._trees.depth}. Omit device, or refit the model with a smaller max_depth."
            )
        self._has_single_split = function.find_single_split_columns()
        self._output_count = function.n_outputs
        self.max_path_count = compute_batch_size(self._trees.cost * self._trees.value.shape[1], int(_LAUNCH_SPLITS))

    @cached_property
    def _runtime(self) -> Any:
        return import_runtime()

    @cached_property
    def _device_forest(self) -> DeviceForest:
        nodes = self._trees.nodes
        arrays = self._trees._asdict() | {name: nodes[name] for name in nodes.dtype.names or ()}
        return DeviceForest(*(self._copy_to_device(arrays[name]) for name in DeviceForest._fields))

    def _copy_to_device(self, array: Array, dtype: Any = None) -> Array:
        return self._runtime.copy_to_device(np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))

    def compute_values(self, paths: Paths) -> Array:
        """Launch the kernel once, and return values of shape (rows, entries, outputs, columns).

        A row has an entry for each baseline if `paths.per_path` is set, and otherwise one with their weighted sum.
        """
        row_codes, baseline_codes = paths.compute_switch_codes(self._trees.categorical, self._has_single_split)
        device_paths = DevicePaths(
            self._copy_to_device(paths.rows.T, float),
            self._copy_to_device(row_codes.T),
            self._copy_to_device(paths.baselines, float),
            self._copy_to_device(baseline_codes),
            self._copy_to_device(np.ones(len(paths.weights)) if paths.per_path else paths.weights, float),
            paths.baselines_per_row,
            paths.stride,
        )
        entry_count = paths.baselines_per_row if paths.per_path else 1
        values = self._copy_to_device(np.zeros((paths.n_rows, entry_count, self._output_count, paths.rows.shape[1])))
        grid, block = _compute_launch_shape(paths.n_rows, paths.baselines_per_row)
        return self._runtime.launch_kernel(grid, block, self._device_forest, device_paths, values)


_launchers: WeakKeyDictionary[StepFunction, _ForestLauncher] = WeakKeyDictionary()


def create_cuda_solver(function: StepFunction) -> Solver:
    """Return a solver that runs `function` on the GPU, or raise `ValueError` if the kernel does not support it."""
    if function not in _launchers:
        _launchers[function] = _ForestLauncher(function)
    launcher = _launchers[function]
    return Solver(
        f"{function.method} on a GPU",
        partial(_attribute_block, launcher),
        launcher.max_path_count * _LAUNCHES_PER_BLOCK,
        is_thread_safe=False,
    )


def _attribute_block(launcher: _ForestLauncher, paths: Paths) -> Estimate:
    """Launch the kernel for all rows and one span of their baselines at a time."""
    elements_per_baseline = paths.rows.shape[1] * (paths.n_rows if paths.paired else 1)
    span_size = min(
        compute_batch_size(paths.n_rows, launcher.max_path_count),
        compute_batch_size(elements_per_baseline, STATE_ELEMENTS),
        _MAX_GRID_HEIGHT,
    )
    spans = iter_chunks(paths.baselines_per_row, span_size)
    parts = (launcher.compute_values(paths.select_block(baselines=span)) for span in spans)
    values = np.concatenate(list(parts), axis=1) if paths.per_path else np.asarray(sum(parts))
    return Estimate(values.reshape(-1, *values.shape[2:]))


def _compute_launch_shape(row_count: int, baseline_count: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the shapes of the grid and of a thread block, each as (rows, baselines).

    A block has one warp of rows and several baselines, so that its endpoints stay in the L1 cache. If one axis is too
    short for that, the other takes the remaining threads.
    """
    block_height = min(baseline_count, _THREADS_PER_BLOCK // min(row_count, _WARP_SIZE))
    block_width = min(row_count, _THREADS_PER_BLOCK // block_height)
    grid_height = ceil(baseline_count / block_height)
    grid_width = ceil(max(row_count / block_width, _MIN_GRID_SIZE / grid_height))
    return (grid_width, grid_height), (block_width, block_height)
