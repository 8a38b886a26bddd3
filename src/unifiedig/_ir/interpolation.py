"""The definition of a point on a path, for kernels and for NumPy code."""

import numpy as np

from unifiedig._ir.arrays import Array
from unifiedig._numba.kernels import inline, kernel

#: A discrete coordinate (a category, a binary feature, a missing value) has its end value from this time on.
SWITCH_TIME = 0.5


@inline
def interpolate_coordinate(start: float, end: float, time: float, is_discrete: bool) -> float:
    """Return one coordinate at `time`, which is clipped to [0, 1]. Callable from kernels only.

    Both endpoints are reproduced bit for bit: ``start + (end - start)`` can round to the other side of a threshold.
    """
    if is_discrete:
        return start if time < SWITCH_TIME else end
    if time <= 0:
        return start
    if time >= 1:
        return end
    return start + time * (end - start)


def interpolate_points(start: Array, end: Array, path: Array, times: Array, is_discrete: Array | None = None) -> Array:
    """Return points on straight paths, in float64, with shape (points, columns).

    Parameters
    ----------
    start, end : (paths, columns)
    path : (points,)
        Index of the path that each point lies on.
    times : (points,), (points, 1) or (points, columns)
        The last shape gives each coordinate its own time.
    is_discrete : (paths, columns) of bool, optional
        Coordinates that switch at `SWITCH_TIME`. It must include those that are NaN at an endpoint.
    """
    times = times[:, None] if times.ndim == 1 else times
    is_discrete = np.zeros((0, 0), bool) if is_discrete is None else is_discrete
    start, end, times = (_to_kernel_layout(array, float) for array in (start, end, times))
    path = _to_kernel_layout(path, np.int64)
    return _interpolate_points(start, end, path, times, _to_kernel_layout(is_discrete, bool))


def _to_kernel_layout(array: Array, dtype: type) -> Array:
    """One array type for each argument keeps the kernel to a single compilation."""
    return np.require(array, dtype, ["C", "W"])


@kernel()
def _interpolate_points(start: Array, end: Array, path: Array, times: Array, is_discrete: Array) -> Array:
    points = np.empty((len(path), start.shape[1]))
    has_discrete = len(is_discrete) > 0
    has_column_times = times.shape[1] > 1
    for point, index in enumerate(path):
        for column in range(start.shape[1]):
            time = times[point, column if has_column_times else 0]
            switches = has_discrete and is_discrete[index, column]
            points[point, column] = interpolate_coordinate(start[index, column], end[index, column], time, switches)
    return points
