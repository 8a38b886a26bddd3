"""The two effects that a transformer can have on its columns: a recoding or a function."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from unifiedig._ir import Array, Function, Table
from unifiedig._ir.functions.affine import make_scaling, make_selection
from unifiedig._ir.functions.combine import chain


class TrajectoryKind(IntEnum):
    """How a column moves while the user's columns move along a path."""

    #: Linear in time, so that the endpoints determine it.
    STRAIGHT = 0
    #: As a monotone function of one straight column.
    MONOTONE = 1
    #: As a linear combination of straight columns.
    MIXED = 2
    CURVED = 3


@dataclass(frozen=True)
class Recoding:
    """Computes each output column from one input column, and is applied to the endpoints of a path only.

    `parents` holds the input indices. `slope`, `shift` and `categorical` are scalars or (output columns,).
    """

    parents: Array
    #: A number x becomes ``slope * x + shift``. A slope of zero stands for a code or an indicator.
    slope: Any = 1.0
    shift: Any = 0.0
    categorical: Any = False
    #: An imputer's test of its input for missing values.
    find_missing: Callable[[Table], Array] | None = None

    def as_function(self, column_count: int) -> Function:
        """Return the equivalent affine function, which requires numeric inputs and outputs."""
        return chain(
            make_selection(self.parents, column_count), make_scaling(self.slope, self.shift, len(self.parents))
        )


@dataclass(frozen=True)
class FunctionEffect:
    """A function of the columns, which is part of the model."""

    function: Function
    #: The trajectory of the outputs when the inputs are straight.
    trajectory_kind: TrajectoryKind
    #: It divides each row by its norm. On the codes of one categorical column, that is part of their encoding.
    is_normalizing: bool = False
    #: (2, columns) The minimum and maximum training input, if the function can be discontinuous there.
    extremes: Array | None = None

    def as_function(self, column_count: int) -> Function:
        return self.function
