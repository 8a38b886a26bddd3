"""The solver for black boxes, which passes each row from one `Method` to the next until one of them suits it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unifiedig._ir import Array, Estimate, Paths, Solver, iter_chunks
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock
from unifiedig._solvers.opaque.coordinate_paths.oblique.solver import integrate_by_normals, integrate_by_oblique_passes
from unifiedig._solvers.opaque.coordinate_paths.outcome import Method
from unifiedig._solvers.opaque.coordinate_paths.passes import integrate_by_passes
from unifiedig._solvers.opaque.coordinate_paths.selection import select_first_methods
from unifiedig._solvers.opaque.coordinate_paths.subdivision import MAX_ROW_INTERVALS, integrate_by_subdivision

_BLOCK_PATHS = 512
#: With a fixed `n_steps`, a block holds at most this many steps over all its paths.
_BLOCK_STEPS = 1 << 13
#: The values sum to the change of the output up to the model's rounding.
_COMPLETENESS_RTOL = 1e-6
_ACCURACY_HINT = "Pass a larger n_steps, such as 16384."
#: In the order in which a row can reach them.
_INTEGRATORS = {
    Method.PASSES: integrate_by_passes,
    Method.SUBDIVISION: integrate_by_subdivision,
    Method.NORMALS: integrate_by_normals,
    Method.OBLIQUE_PASSES: integrate_by_oblique_passes,
}
#: Methods other than subdivision hold about this many points for a row, each with these elements beside its outputs.
_ROW_POINTS = 1 << 16
_POINT_ELEMENTS = 16


@dataclass(frozen=True)
class CoordinatePaths:
    #: Maps points and their rows' positions in X to outputs.
    function: Callable[[Array, Array], Array]
    n_outputs: int
    #: Returns (paths, features) bool: the features that switch at the midpoint of each path.
    switches: Callable[[Paths], Array]
    #: Fixes the evaluations for each feature and path, which are otherwise chosen for each row.
    n_steps: int | None

    def build_solver(self) -> Solver:
        block = _BLOCK_PATHS if self.n_steps is None else int(np.clip(_BLOCK_STEPS // self.n_steps, 1, _BLOCK_PATHS))
        return Solver(
            "coordinate paths",
            self._attribute,
            block,
            _COMPLETENESS_RTOL,
            _ACCURACY_HINT,
            is_thread_safe=False,
            stores_path_values=True,
        )

    def _attribute(self, paths: Paths) -> Estimate:
        block = PathBlock(
            self.function,
            self.n_outputs,
            np.array(paths.expand_baselines(paths.baselines), float, order="C"),
            np.array(paths.expand_rows(paths.rows), float, order="C"),
            np.ascontiguousarray(self.switches(paths)),
            np.broadcast_to(paths.group_by_row(paths.weights), (paths.n_rows, paths.baselines_per_row)).copy(),
            paths.expand_rows(paths.row_ids),
            np.tile(paths.baseline_offset + np.arange(paths.baselines_per_row), paths.n_rows),
        )
        values, error = self._run_methods(block)
        variance = paths.expand_rows(error**2 / (block.weights**2).sum(axis=1)) if paths.per_path else error**2
        return Estimate(paths.reduce(values.swapaxes(1, 2)), variance=variance)

    def _run_methods(self, block: PathBlock) -> tuple[Array, Array]:
        """Return the values (paths, features, outputs) and each row's estimated L1 error."""
        methods = select_first_methods(block, self.n_steps)
        values = np.zeros((*block.start.shape, self.n_outputs))
        error = np.zeros(block.row_count)
        for method, integrate in _INTEGRATORS.items():
            pending = np.flatnonzero(methods == method)
            for batch in iter_chunks(len(pending), self._count_batch_rows(method, block.feature_count)):
                rows = pending[batch]
                outcome = integrate(block.select_rows(rows), self.n_steps)
                values[block.get_paths(rows)], error[rows], methods[rows] = outcome
        return values, error

    def _count_batch_rows(self, method: Method, feature_count: int) -> int:
        if method == Method.SUBDIVISION:
            return compute_batch_size(2 * MAX_ROW_INTERVALS * feature_count * self.n_outputs, STATE_ELEMENTS)
        return compute_batch_size(_ROW_POINTS * (_POINT_ELEMENTS + self.n_outputs), STATE_ELEMENTS)
