"""The time at which a path crosses a split. All kernels quantize time identically, so that they detect the same
ties.
"""

import numpy as np
from numba.extending import overload

from unifiedig._ir import Array
from unifiedig._ir.paths import SWITCH_CODE, TIME_STEPS
from unifiedig._numba.kernels import portable
from unifiedig._numba.simd import Vector, truncate, where

#: Added to a scaled time before truncation. It differs from 0.5 so that no multiple of 1/32 or 1/64 of a path lies on a
#: rounding boundary.
TIME_ROUNDING_OFFSET = 0.503


def to_time_index(scaled_time: Array) -> Array:
    """Truncate `scaled_time` and clip it to [0, TIME_STEPS]. In kernels it is a scalar or a vector, and NaN gives 0."""
    return scaled_time.clip(0, TIME_STEPS).astype(np.int32)


@portable
def to_scalar_time_index(scaled_time: float) -> int:
    return int(min(scaled_time, TIME_STEPS)) if scaled_time > 0 else 0


@overload(to_time_index, jit_options={"forceinline": True})
def _overload_to_time_index(scaled_time):  # type: ignore[no-untyped-def]  # numba requires the same signature as the lambdas have.
    if isinstance(scaled_time, Vector):

        def convert_vector(scaled_time):  # type: ignore[no-untyped-def]
            # Any bound below 1 truncates to 0. Unlike 0, this one compiles to a single instruction.
            non_negative = where(scaled_time > TIME_ROUNDING_OFFSET, scaled_time, TIME_ROUNDING_OFFSET)
            return truncate(where(non_negative < TIME_STEPS, non_negative, TIME_STEPS))

        return convert_vector
    return lambda scaled_time: to_scalar_time_index(scaled_time)


@portable
def compute_crossing_time(threshold: float, start_value: Array, end_value: Array) -> Array:
    """Return the time index at which a path crosses the nominal `threshold`; the effective one would break ties."""
    return to_time_index((threshold - start_value) * TIME_STEPS / (end_value - start_value) + TIME_ROUNDING_OFFSET)


@portable
def is_midpoint_switch(switch_code: Array, other_switch_code: Array) -> Array:
    """Return whether a column with these switch codes at its endpoints crosses all its splits at `MIDPOINT`."""
    return switch_code + other_switch_code >= SWITCH_CODE
