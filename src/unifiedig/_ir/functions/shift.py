"""Per-row offsets of a function's scores."""

from itertools import dropwhile

from unifiedig._ir import Array, Differentiable, Function, Matrix, Pullback
from unifiedig._ir.functions.affine import Affine, OutputSelector
from unifiedig._ir.functions.combine import chain, get_stages


class RowShift(Differentiable):
    """Adds ``offsets[row]`` to its input; `offsets` is (rows of X, columns)."""

    def __init__(self, offsets: Array) -> None:
        self.offsets = offsets
        self.n_inputs = self.n_outputs = offsets.shape[1]

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        return x + self.offsets[row], lambda seeds: seeds

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        return input_error + eps * (abs(x) + abs(self.offsets[row]))


def remove_trailing_shift(function: Function) -> Function:
    """Remove a `RowShift` that only linear maps follow, since it does not affect the attributions."""
    stages = get_stages(function)
    inner = list(dropwhile(lambda stage: isinstance(stage, Affine | OutputSelector), reversed(stages)))
    if not (inner and isinstance(inner[0], RowShift)):
        return function
    return chain(*(stage for stage in stages if stage is not inner[0]))
