"""The solver for a step function without a link: the sum of its jumps, in any order."""

from unifiedig._ir import Solver, StepFunction
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees

#: The number of splits that the paths of one block visit. Large trees are read from memory once per block, so their
#: blocks grow up to `_LONG_BLOCK_PATHS` paths, or `_LONG_BLOCK_SPLITS` splits to keep Ctrl-C responsive.
_BLOCK_SPLITS = 4e6
_LONG_BLOCK_SPLITS = 4e7
_LONG_BLOCK_PATHS = 4096
#: The same for the dense kernel of a forest and for the pattern kernel, whose time per path falls as blocks grow.
_DENSE_BLOCK_SPLITS = 1e8
_PATTERN_BLOCK_SPLITS = 2e8
#: The completeness tolerance of a numerical search for jumps, which finds every jump that would leave a residual.
_SEARCH_RTOL = 1e-6


def create_step_solver(function: StepFunction) -> Solver:
    return Solver(
        function.method,
        function.estimate,
        int(max(_compute_block_size(function), 1)),
        0.0 if function.is_exact else _SEARCH_RTOL,
        function.hint,
        function.is_thread_safe,
    )


def _compute_block_size(function: StepFunction) -> float:
    """Return the maximum number of paths in a block."""
    if isinstance(function, Forest) and function.uses_pattern_kernel:
        return _PATTERN_BLOCK_SPLITS / function.cost
    if isinstance(function, Forest) and function.uses_dense_kernel:
        return _DENSE_BLOCK_SPLITS / function.cost
    long_block_size = _LONG_BLOCK_SPLITS / function.cost
    if isinstance(function, ObliviousTrees) and function.uses_dense_kernel:
        return long_block_size
    return max(_BLOCK_SPLITS / function.cost, min(long_block_size, _LONG_BLOCK_PATHS))
