"""The solver interface and its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from unifiedig._ir.arrays import Array
from unifiedig._ir.paths import Paths


class Estimate(NamedTuple):
    """Each field has an entry for each row, or for each path if `Paths.per_path` is set."""

    #: (rows, outputs, columns), as `Paths.reduce` gives them.
    values: Array
    #: (rows,) The square of the values' estimated absolute L1 error; None only if they are proven exact.
    variance: Array | None = None
    #: (2, rows, outputs, columns) For standard errors: the paths' values and their squares, with squared weights.
    moments: Array | None = None

    def add_estimate(self, other: "Estimate") -> "Estimate":
        """Return the sum of the estimates for two blocks of baselines."""
        return Estimate(*map(_add_optional, self, other))


def _add_optional(first: Array | None, second: Array | None) -> Array:
    if first is None or second is None:
        return second if first is None else first  # type: ignore[return-value]
    return first + second


@dataclass(frozen=True)
class Solver:
    #: The description in `Explanation.method`.
    method: str
    attribute: Callable[[Paths], Estimate]
    #: The maximum number of paths in one call of `attribute`: tens of milliseconds and megabytes of memory.
    #: None if the cost does not grow with rows × baselines.
    max_block_paths: int | None
    #: The default completeness tolerance as a fraction of the change explained; 0 for an exact solver.
    rtol: float = 0.0
    #: The suggested fix when the tolerance is exceeded.
    hint: str = ""
    #: Blocks may run on several threads at once.
    is_thread_safe: bool = True
    #: The number of outputs that the solver computes before a linear map reduces them, if one does.
    inner_output_count: int = 1
    #: The solver stores per-path values, so a block's memory grows with its path count.
    stores_path_values: bool = False
