"""The endpoints of `Paths`, in the layout that the tree kernels read."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._numba.kernels import inline


class PathEndpoints(NamedTuple):
    rows: Array
    baselines: Array
    row_switch_codes: Array  # from `Paths.compute_switch_codes`
    baseline_switch_codes: Array
    baselines_per_row: int
    stride: int


def build_path_endpoints(paths: Paths, categorical: Array, has_single_split: Array) -> PathEndpoints:
    # Copy, since Numba recompiles a kernel for an array that is read-only or not C-contiguous.
    rows = np.array(paths.rows, float, order="C")
    baselines = np.array(paths.baselines, float, order="C")
    return PathEndpoints(
        rows,
        baselines,
        *paths.compute_switch_codes(categorical, has_single_split),
        paths.baselines_per_row,
        paths.stride,
    )


@inline
def get_endpoint_indices(endpoints: PathEndpoints, path: int) -> tuple[int, int]:
    """Return the row index and the baseline index of `path`."""
    row, baseline_offset = divmod(path, endpoints.baselines_per_row)
    return row, row * endpoints.stride + baseline_offset
