"""Attributes the discontinuities of the curves: jumps, and ties of several features in one time step."""

from collections.abc import Callable

import numpy as np

from unifiedig._ir import TINY, Array
from unifiedig._solvers.opaque.transformed_paths import mixed_columns
from unifiedig._solvers.opaque.transformed_paths.attribution import ChordAttributor
from unifiedig._solvers.opaque.transformed_paths.hidden_intervals import HiddenTies
from unifiedig._solvers.opaque.transformed_paths.knots import JUMP_DURATION
from unifiedig._solvers.opaque.transformed_paths.trajectories import Chords

#: A column is discontinuous in a jump if it changes this many times faster than on average.
_MAX_SMOOTH_RATE = 4
#: The error of a jump whose causes are not located, as a fraction of its magnitude.
_UNRELIABLE_ERROR_FRACTION = 1 / 3


def add_jumps(attributor: ChordAttributor, chords: Chords) -> None:
    """Add the values of `chords` that have the minimum duration, so that their columns change simultaneously."""
    trajectories = attributor.trajectories
    sparsity = attributor.sparsity
    mixed = sparsity.mixed
    _add_midpoint_ties(attributor, chords)

    values, by_column = np.split(attributor.attribute_by_source(chords), [attributor.feature_count], axis=2)
    change = np.abs(chords.end[:, mixed] - chords.start[:, mixed])
    is_slow = change <= _MAX_SMOOTH_RATE * JUMP_DURATION * attributor.ranges[:, mixed][chords.path]
    magnitudes = np.abs(by_column).sum(axis=1) * ~(is_slow & attributor.model.is_smooth[mixed])
    active = np.flatnonzero(magnitudes.any(axis=1))
    if len(active):
        largest = magnitudes[active].argmax(axis=1)
        fractions, is_reliable = mixed_columns.split_jumps(trajectories, sparsity, chords.select(active), largest)
        values[active] += by_column[active].sum(axis=2, keepdims=True) * fractions[:, None]
        by_column[active[fractions.any(axis=1)]] = 0
        unreliable = active[~is_reliable]
        errors = magnitudes[unreliable].sum(axis=1) * _UNRELIABLE_ERROR_FRACTION
        np.add.at(attributor.errors, chords.path[unreliable], errors)
    remainder = mixed_columns.split_equally(trajectories, sparsity, chords.path, by_column)
    attributor.add_values(chords.path, values + remainder)


def _add_midpoint_ties(attributor: ChordAttributor, chords: Chords) -> None:
    """Attribute the discrete features that switch within a mixed column, and advance `chords.start` past them."""
    trajectories = attributor.trajectories
    is_switching = trajectories.lines.switches[chords.path] & chords.contains_midpoint[:, None]
    is_mixed = attributor.sparsity.mixed_pattern.any(axis=1)
    tree_features = attributor.sparsity.sole_feature[~attributor.model.is_smooth]
    is_read_by_trees = np.isin(np.arange(attributor.feature_count), tree_features)
    # Columns can stand in for switching features only while each column depends on one of them, and only for
    # trees: a smooth model would interpolate a missing-value code.
    needs_tie = is_mixed | (trajectories.is_coded[chords.path] & attributor.model.is_smooth.any())
    index = np.flatnonzero((is_switching & needs_tie).any(axis=1))
    if not len(index):
        return
    ties = chords.select(index)
    is_player = is_switching[index] & (needs_tie[index] | is_read_by_trees)

    def compute_outputs(points: Array, tie: Array) -> Array:
        return attributor.model.function(points, trajectories.row_ids[ties.path[tie]])

    _add_ties(attributor, compute_outputs, ties, is_player)
    times = np.where(is_player, ties.end_time[:, None], ties.start_time[:, None])
    chords.start[index] = trajectories.evaluate(ties.path, times)


def add_hidden_ties(attributor: ChordAttributor, hidden: HiddenTies) -> None:
    """Add what the affected columns contribute to each tie. It sums to zero, so no chord has attributed it."""
    trajectories = attributor.trajectories
    start = trajectories.evaluate(hidden.path, hidden.start_time)

    def compute_effects(points: Array, tie: Array) -> Array:
        row_ids = trajectories.row_ids[hidden.path[tie]]
        frozen = np.where(hidden.is_affected[tie], start[tie], points)
        return attributor.model.function(points, row_ids) - attributor.model.function(frozen, row_ids)

    ties = Chords(hidden.path, hidden.start_time, hidden.end_time, start, start, np.ones(len(start), bool))
    _add_ties(attributor, compute_effects, ties, trajectories.lines.moves[hidden.path], has_zero_sum=True)


def _add_ties(
    attributor: ChordAttributor,
    compute_outputs: Callable[[Array, Array], Array],
    ties: Chords,
    is_player: Array,
    *,
    has_zero_sum: bool = False,
) -> None:
    """Add the Shapley values of `ties`. The arguments are those of `mixed_columns.solve_ties`."""
    result = mixed_columns.solve_ties(
        attributor.trajectories, compute_outputs, attributor.model.function.n_outputs, ties, is_player
    )
    values = result.values.swapaxes(1, 2)
    if has_zero_sum:
        # A column that also varies smoothly changes during the time step, and a chord has attributed that.
        magnitudes = np.abs(values)
        values -= magnitudes * values.sum(axis=2, keepdims=True) / (magnitudes.sum(axis=2, keepdims=True) + TINY)
    attributor.add_values(ties.path, values)
    np.add.at(attributor.errors, ties.path, np.sqrt(result.variance))
