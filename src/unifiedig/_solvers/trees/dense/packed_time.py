"""The start or the end of an interval as one int32: a time index, and a bit for each feature that crosses then.

The time index is relative to `MIDPOINT`, and occupies the high bits. The features above a leaf are numbered from the
root down, and the first `FEATURE_BIT_COUNT` of these *positions* have a bit each. All later ones share an overflow
bit. A start has the bits of its features set, and an end has them cleared, so that a start is greater than an end
only if the interval is empty.
"""

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.paths import MIDPOINT

FEATURE_BIT_COUNT = 10
#: Starts and ends have separate overflow bits, since a bit in both means that the interval is empty.
_START_OVERFLOW_BIT = 1
_END_OVERFLOW_BIT = 2
OVERFLOW_BITS = _START_OVERFLOW_BIT | _END_OVERFLOW_BIT
FEATURE_SHIFT = 2
TIME_SHIFT = FEATURE_SHIFT + FEATURE_BIT_COUNT
LOW_BITS = (1 << TIME_SHIFT) - 1

OPEN_START = -(MIDPOINT + 1) << TIME_SHIFT
OPEN_END = (MIDPOINT + 1) << TIME_SHIFT | LOW_BITS
#: The crossing time of a test that has the same result at both endpoints. Its negation precedes `OPEN_START`.
NEVER = (MIDPOINT + 2) << TIME_SHIFT


def compute_feature_masks(positions: Array) -> tuple[Array, Array]:
    """Return the masks that record the features at `positions`: in a start by OR, and in an end by AND."""
    has_bit = positions < FEATURE_BIT_COUNT
    bits = 1 << FEATURE_SHIFT + np.minimum(positions, FEATURE_BIT_COUNT)
    return np.where(has_bit, bits, _START_OVERFLOW_BIT), ~np.where(has_bit, bits, _END_OVERFLOW_BIT)
