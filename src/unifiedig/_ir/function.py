"""Functions: smooth ones with their gradients, and step functions with their jumps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unifiedig._ir.arrays import EPS64, Array, Matrix
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.options import Options
from unifiedig._ir.paths import Paths
from unifiedig._ir.solver import Estimate, Solver

#: Maps seeds (points, m, n_outputs) to their products with the Jacobian (points, m, n_inputs).
type Pullback = Callable[[Array], Array]


class Function(ABC):
    """A map from points (n, n_inputs) to outputs (n, n_outputs).

    `row` holds, for each point, the index in X of the row whose path it lies on. Only functions that differ from
    row to row read it: a loss, a target class, a network with fixed inputs.
    """

    n_inputs: int
    n_outputs: int
    #: The gradient is discontinuous, so quadrature converges slowly.
    has_kinks: bool = False
    #: The function is, or starts with, a `StepFunction`.
    has_steps: bool = False
    #: The function has jumps, or so many kinks that quadrature nodes cannot sample its gradient.
    is_discontinuous: bool = False
    #: Machine epsilon of its gradients.
    eps: float = EPS64
    #: The maximum number of intermediate elements per point, if that exceeds the input and output sizes.
    max_inner_size: int = 0

    @abstractmethod
    def __call__(self, x: Matrix, row: Array | None = None) -> Array: ...

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        """Bound the outputs' error, given the absolute `input_error` of `x` and the machine epsilon `eps`."""
        return eps * np.abs(self(x, row))

    def is_inverse_of(self, earlier: "Function") -> bool:
        """Return whether this function is the inverse of `earlier`."""
        return False


class Differentiable(Function):
    """A function with a gradient almost everywhere."""

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self.pullback(x, row)[0]

    @abstractmethod
    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        """Return the outputs at `x` and the vector-Jacobian product at `x`."""

    def compute_jacobian(self, x: Matrix, row: Array | None = None) -> Array:
        """Return the Jacobian at `x`, of shape (n, n_outputs, n_inputs)."""
        seeds = np.broadcast_to(np.eye(self.n_outputs), (x.shape[0], self.n_outputs, self.n_outputs))
        return self.pullback(x, row)[1](seeds)

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        propagated_error = np.einsum("nkd,nd->nk", np.abs(self.compute_jacobian(x, row)), input_error)
        return propagated_error + eps * np.abs(self(x, row))


def as_differentiable(function: Function) -> Differentiable:
    """Narrow the type of a function without steps. The planner separates step functions before using gradients."""
    assert isinstance(function, Differentiable)
    return function


class OpaqueFunction(Function):
    """A function without a gradient or a list of jumps, which therefore supplies its solver."""

    @abstractmethod
    def create_solver(self, later_stages: Sequence[Function], options: Options) -> Solver:
        """Return a solver, with values per input column, for this function followed by `later_stages`."""


class Jumps(NamedTuple):
    """The change in a step function's outputs at each crossing, unordered. Tied columns get one entry each."""

    path: Array  # (events,) int32: row * number of baselines + baseline
    time_index: Array  # (events,) int32: 0 at the baseline, TIME_STEPS at the row
    column: Array  # (events,) int32: the input column that the jump is attributed to
    output: Array  # (events,) int32: the first of the outputs that `amount` adds to
    amount: Array  # (events, outputs per jump) float64, without the baseline's weight
    #: (events, ...) The node at which the jump happens, in an encoding that is private to the function.
    node_index: Array
    #: Set if the function splits on linear combinations of columns. Such a jump has an entry for each column, with
    #: its `fraction` of the amount, and ``-1 - combination_index`` as `player`. Otherwise `player` is the column.
    player: Array | None = None
    fraction: Array | None = None


class Ties(NamedTuple):
    """Simultaneous crossings with the same number of players. Each tie indexes its players from zero."""

    path: Array  # (ties,)
    time_index: Array  # (ties,)
    first: Array  # (ties,) the index of the tie's first entry
    last: Array  # (ties,) one past the index of its last entry
    jump: Array  # (entries,) indices into `Jumps`, ascending within a tie
    player_index: Array  # (entries,)

    def take(self, indices: Array) -> "Ties":
        return Ties(
            self.path[indices],
            self.time_index[indices],
            self.first[indices],
            self.last[indices],
            self.jump,
            self.player_index,
        )


class StepFunction(Function):
    """A piecewise constant function. It always reads the paths' columns directly, never another function's outputs."""

    has_steps = True
    #: The description in `Explanation.method`.
    method: str = "exact tree crossings"
    is_exact: bool = True
    #: The relative error that an inexact search reports for the jumps that it cannot resolve.
    resolution: float = 0.0
    #: The suggested fix when an inexact search leaves a residual.
    hint: str = ""
    #: Blocks may run on several threads at once.
    is_thread_safe: bool = True
    #: The approximate number of splits that one path visits. It sets the block size and bounds a path's jump count.
    cost: float
    #: (n_inputs,) The columns that switch at the midpoint. Set by `group_columns`.
    categorical: Array | None

    def find_single_split_columns(self) -> Array:
        """Return a mask of the columns that are known to be split at only one threshold."""
        return np.zeros(self.n_inputs, bool)

    @abstractmethod
    def group_columns(self, source: Array, categorical: Array) -> "StepFunction":
        """Return a copy in which columns of one `source` form a feature and `categorical` ones switch at midpoint."""

    @abstractmethod
    def compute_jumps(self, paths: Paths) -> Jumps: ...

    @abstractmethod
    def compute_coalition_values(self, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions) -> Array:
        """Return the outputs (ties, coalitions, n_outputs) after each coalition has crossed, up to a constant."""

    @abstractmethod
    def attribute(self, paths: Paths) -> Array:
        """Return the sum of the jumps, (paths, n_outputs, n_inputs), after `Paths.reduce`."""

    def estimate(self, paths: Paths) -> Estimate:
        """Return `attribute`, with its variance if the function is not exact."""
        return Estimate(self.attribute(paths))
