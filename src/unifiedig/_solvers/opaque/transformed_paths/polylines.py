"""Approximates the curves of a block of paths by polylines, with every discontinuity as a chord of its own."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Paths, format_names
from unifiedig._ir.arrays import sample_indices
from unifiedig._solvers.opaque.transformed_paths.hidden_intervals import HiddenIntervalSearch, HiddenTies
from unifiedig._solvers.opaque.transformed_paths.knots import Knots, insert_knots, sample_knots
from unifiedig._solvers.opaque.transformed_paths.sparsity import JacobianSparsity, detect_sparsity
from unifiedig._solvers.opaque.transformed_paths.trajectories import Trajectories

#: Paths of a batch on which all columns are searched for hidden intervals. On the others, only the columns that have
#: shown a discontinuity are, and a rule that matters on many paths is visible on some.
_SURVEYED_PATHS = 32


class Polylines(NamedTuple):
    knots: Knots
    sparsity: JacobianSparsity
    ties: HiddenTies | None


def build_polylines(trajectories: Trajectories, paths: Paths, max_delay: float) -> Polylines:
    """Sample the curves so that a chord between consecutive knots lags behind by at most `max_delay`."""
    knots, poles = sample_knots(trajectories, max_delay)
    if poles.size:
        raise _build_pole_error(trajectories, detect_sparsity(trajectories, knots, paths), *poles[:, 0])
    if not trajectories.table.steps.has_custom_code:
        return Polylines(knots, detect_sparsity(trajectories, knots, paths), None)

    def search_columns(knots: Knots, searched_paths: Array, columns: Array, colors: Array) -> tuple[Knots, HiddenTies]:
        path, time, ties = HiddenIntervalSearch(trajectories, knots, columns, colors).search_paths(searched_paths)
        return insert_knots(trajectories, knots, path, time, max_delay) if len(path) else knots, ties

    ties = None
    if paths.row_ids[0] == trajectories.table.row_ids[0] and not paths.baseline_offset:
        surveyed = sample_indices(paths.path_count, _SURVEYED_PATHS)
        knots, ties = search_columns(knots, surveyed, np.arange(knots.points.shape[1]), np.arange(paths.n_features))
    sparsity = detect_sparsity(trajectories, knots, paths)
    columns = np.flatnonzero(knots.find_discontinuities()[1].any(axis=0))
    if not len(columns):
        return Polylines(knots, sparsity, ties)

    extended, ties = search_columns(
        knots, np.arange(paths.path_count), columns, sparsity.color_features(columns).clip(min=0)
    )
    return Polylines(extended, sparsity if extended is knots else detect_sparsity(trajectories, extended, paths), ties)


def _build_pole_error(trajectories: Trajectories, sparsity: JacobianSparsity, path: int, column: int) -> ValueError:
    table = trajectories.table
    names = [table.feature_names[feature] for feature in sparsity.list_features(column)]
    return ValueError(
        f"The column that {table.steps.subject} computes from {format_names(names)} has a pole between a baseline "
        f"and row {trajectories.row_ids[path]} of X, as a ratio does where its divisor crosses zero, so the "
        "path integral diverges. Use a background on the row's side of the pole, or name that step in attribute_after."
    )
