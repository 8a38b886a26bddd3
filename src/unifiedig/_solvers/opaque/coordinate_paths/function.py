"""An opaque function with no known structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from unifiedig._ir import Array, Function, Matrix, OpaqueFunction, Options, Paths, Solver
from unifiedig._solvers.opaque.binary_features import BinaryFeatureProbe
from unifiedig._solvers.opaque.coordinate_paths.solver import CoordinatePaths


@dataclass(frozen=True, eq=False)
class BlackBox(OpaqueFunction):
    #: Maps points (n, n_inputs), and optionally their paths' rows in X, to outputs (n, n_outputs).
    predict: Callable[..., Array]
    n_inputs: int
    n_outputs: int
    #: (n_inputs,) Columns that switch at the midpoint of every path.
    categorical: Array
    #: None if binary features move along the path like any other.
    binary_probe: BinaryFeatureProbe | None

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self.predict(x, row)

    def create_solver(self, behind: Sequence[Function], options: Options) -> Solver:
        def predict_target(points: Array, rows: Array) -> Array:
            outputs = self.predict(points, rows)
            if not np.isfinite(outputs).all():
                raise ValueError(
                    f"The model's output is not finite on a path to row {rows[np.isfinite(outputs).all(1).argmin()]} "
                    "of X. If it takes only certain values of a numeric column, such as codes, list that column in "
                    "categorical_features. Otherwise choose rows and a background between which it is defined."
                )
            for stage in behind:
                outputs = stage(outputs, rows)
            return outputs

        return CoordinatePaths(
            predict_target, [self, *behind][-1].n_outputs, self._find_switches, options.n_steps
        ).build_solver()

    def _find_switches(self, paths: Paths) -> Array:
        starts = paths.expand_baselines(paths.baselines)
        ends = paths.expand_rows(paths.rows)
        has_missing = np.isnan(starts) | np.isnan(ends)
        differs = (starts != ends) & ~(np.isnan(starts) & np.isnan(ends))
        switches = has_missing | self.categorical
        if paths.rows_missing is not None and paths.baselines_missing is not None:
            switches |= paths.expand_rows(paths.rows_missing) | paths.expand_baselines(paths.baselines_missing)
        if self.binary_probe is not None:
            switches |= paths.expand_rows(self.binary_probe.find_switches(self.predict, paths.rows))
        return differs & switches
