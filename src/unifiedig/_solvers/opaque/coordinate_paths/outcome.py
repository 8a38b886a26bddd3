"""The methods that integrate a black box, and their common result."""

from enum import IntEnum
from typing import NamedTuple

from unifiedig._ir import Array


class Method(IntEnum):
    #: The row is finished.
    NONE = 0
    #: Random coordinate paths at rising resolutions, for rows in which no single jump matters.
    PASSES = 1
    #: Adaptive subdivision, which finds the order of individual jumps.
    SUBDIVISION = 2
    #: Locates each jump and measures the normal of its boundary, for oblique boundaries.
    NORMALS = 3
    #: Random coordinate paths, for oblique jumps that are too many to locate.
    OBLIQUE_PASSES = 4


class Outcome(NamedTuple):
    values: Array  # (paths, features, outputs)
    #: (rows,) The estimated absolute L1 error.
    error: Array
    #: (rows,) The `Method` that must integrate the row instead.
    next_method: Array
