"""Bisects the chords of each curve until their values converge."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS32, TINY, Array, Paths
from unifiedig._solvers.opaque.transformed_paths.attribution import ChordAttributor, InnerModel
from unifiedig._solvers.opaque.transformed_paths.jumps import add_hidden_ties, add_jumps
from unifiedig._solvers.opaque.transformed_paths.knots import JUMP_DURATION
from unifiedig._solvers.opaque.transformed_paths.polylines import build_polylines
from unifiedig._solvers.opaque.transformed_paths.trajectories import Chords, Trajectories
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The time by which an initial chord may lag behind its curve, before trees and before a smooth model.
_TREE_DELAY = 1 / 64
_SMOOTH_DELAY = 1 / 16
#: A chord is bisected again while its error exceeds a fraction of the row's L1 norm. Errors partly average out over
#: baselines, so the fraction grows as a power of the path's weight, down to `_MIN_WEIGHT`.
_TREE_RTOL = 6e-4
_TREE_WEIGHT_POWER = -0.75
_SMOOTH_RTOL = 3e-3
_SMOOTH_WEIGHT_POWER = -0.25
_MIN_WEIGHT = 0.01
#: The order of crossings is verified on paths of at least this weight, where one swap can distort the whole row.
_MIN_VERIFIED_WEIGHT = 1 / 64
#: Where the values of a row's paths cancel, its norm counts as this fraction of the paths' mean norm.
_MIN_NORM_FRACTION = 0.1
#: The error that remains after a bisection, relative to the change that the bisection made.
_RICHARDSON_FACTOR = 1 / 3
#: Not exactly one half, since integer features cross thresholds simultaneously at simple fractions.
_SPLIT_FRACTION = 0.4969
#: A column within this relative distance of its chord lies on it.
_STRAIGHT_RTOL = 4 * EPS32


def integrate_curves(trajectories: Trajectories, model: InnerModel, paths: Paths) -> tuple[Array, Array]:
    """Return the values (paths, outputs, features) of one block of `paths`, and their estimated L1 error (paths,)."""
    max_delay = _TREE_DELAY if model.function.has_steps else _SMOOTH_DELAY
    max_delay = 0.0 if trajectories.table.steps.has_trees else max_delay
    knots, sparsity, hidden_ties = build_polylines(trajectories, paths, max_delay)
    trajectories.override_discrete_columns(sparsity.sole_feature, model.is_smooth, model.is_split_once)
    trajectories.apply_overrides(knots.path, knots.time[:, None], knots.points)
    all_chords = knots.build_chords(max_delay)
    attributor = ChordAttributor(trajectories, model, sparsity, knots.ranges)
    del knots  # The chords hold the few points that are still needed.

    add_jumps(attributor, all_chords.select(all_chords.is_jump))
    if hidden_ties and len(hidden_ties.path):
        add_hidden_ties(attributor, hidden_ties)
    chords = all_chords.select(~all_chords.is_jump)
    values = attributor.attribute_chords(chords)[0]
    rule = _ChordBisection(attributor, paths, attributor.totals + attributor.sum_by_path(chords.path, values))
    bisection_error = refine(rule, _AttributedChords(chords, values), paths.path_count)
    if rule.unresolved_jumps:
        add_jumps(attributor, Chords.concatenate(rule.unresolved_jumps))

    # Sampling proves nothing about the steps, so the estimate is never below the resolution in time.
    min_error = JUMP_DURATION * _compute_norms(attributor.totals)
    return attributor.totals, np.maximum(attributor.errors + bisection_error, min_error)


class _AttributedChords(NamedTuple):
    """Chords with their attributions."""

    chords: Chords
    values: Array  # (chords, outputs, features)


class _Bisection(NamedTuple):
    #: All first halves, then all second halves.
    halves: _AttributedChords
    #: (halves / 2, outputs, features) What the bisection of each chord changed.
    correction: Array
    #: (halves,) Not converged at the minimum duration, and so to be attributed as a jump.
    is_jump: Array


class _ChordBisection(RefinementRule[_AttributedChords, _Bisection]):
    """Adds converged chords to `attributor`. `initial_values` (paths, outputs, features) sets the tolerances."""

    def __init__(self, attributor: ChordAttributor, paths: Paths, initial_values: Array) -> None:
        self._attributor = attributor
        self._trajectories = attributor.trajectories
        self._has_steps = attributor.model.function.has_steps
        self._tolerance = self._compute_tolerances(paths, initial_values)
        #: Chords that reached the minimum duration without converging.
        self.unresolved_jumps: list[Chords] = []

    def estimate(self, items: _AttributedChords, depth: int) -> Assessment[_Bisection]:
        chords, values = items
        time = chords.start_time + _SPLIT_FRACTION * chords.duration
        middle = self._trajectories.evaluate(chords.path, time)
        deviation = middle - chords.start - _SPLIT_FRACTION * (chords.end - chords.start)
        is_off_chord = np.abs(deviation) > _STRAIGHT_RTOL * (np.abs(chords.start) + np.abs(chords.end))
        is_curved = is_off_chord.any(axis=1)
        self._attributor.add_values(chords.path[~is_curved], values[~is_curved])

        curved = chords.select(is_curved)
        halves = _split_chords(curved, time[is_curved], middle[is_curved])
        half_values, by_source, unresolved = self._attributor.attribute_chords(halves)
        correction = _sum_halves(half_values) - values[is_curved]
        change = _compute_norms(correction)
        if self._has_steps:
            deviation = np.where(is_off_chord, deviation, 0)[is_curved]
            change += self._measure_order_sensitivity(curved, halves, deviation, _sum_halves(by_source))

        error = np.tile(change, 2) + unresolved
        is_open = error > self._tolerance[halves.path]
        can_refine = halves.duration > JUMP_DURATION
        trial = _Bisection(_AttributedChords(halves, half_values), correction, is_open & ~can_refine)
        remaining_error = np.where(trial.is_jump, 0, error * _RICHARDSON_FACTOR / 2)
        return Assessment(trial, halves.path, remaining_error, is_open, can_refine)

    def accept(self, trial: _Bisection, is_accepted: Array) -> None:
        halves, values = trial.halves
        is_converged = is_accepted & ~trial.is_jump
        self._attributor.add_values(halves.path[is_converged], values[is_converged])
        if trial.is_jump.any():
            self.unresolved_jumps.append(halves.select(trial.is_jump))
        if not self._has_steps:
            # A smooth model's error is of second order in the chord's length, so it can be extrapolated away.
            parents = np.flatnonzero(np.logical_and(*np.split(is_converged, 2)))
            self._attributor.add_values(halves.path[parents], trial.correction[parents] * _RICHARDSON_FACTOR)

    def subdivide(self, trial: _Bisection, is_open: Array) -> _AttributedChords:
        return _AttributedChords(trial.halves.chords.select(is_open), trial.halves.values[is_open])

    def _measure_order_sensitivity(self, chords: Chords, halves: Chords, deviation: Array, by_source: Array) -> Array:
        """Return how much the values `by_source` of each chord's `halves` change on the curve's other side.

        Trees can give a chord and its halves the same values although the curve crosses two thresholds in the opposite
        order. A parabola lies between the halves and the polyline with twice their `deviation` (chords, columns), so
        if those two agree, the curve agrees too.
        """
        sensitivity = np.zeros(len(chords.path))
        verified = np.flatnonzero(self._trajectories.weights[chords.path] >= _MIN_VERIFIED_WEIGHT)
        apex = halves.end[verified] + deviation[verified]
        tangents = _split_chords(chords.select(verified), halves.end_time[verified], apex)
        sensitivity[verified] = _compute_norms(
            _sum_halves(self._attributor.attribute_by_source(tangents)) - by_source[verified]
        )
        return sensitivity

    def _compute_tolerances(self, paths: Paths, values: Array) -> Array:
        """Return the absolute tolerance (paths,) of a chord, from a first estimate of the paths' `values`."""
        path_norms = paths.sum_weighted(_compute_norms(values))
        norms = np.maximum(_compute_norms(paths.sum_weighted(values)), _MIN_NORM_FRACTION * path_norms)
        norms = paths.expand_rows(norms / (paths.sum_weighted(np.ones(paths.path_count)) + TINY))
        weights = np.maximum(self._trajectories.weights, _MIN_WEIGHT)
        if self._has_steps:
            return _TREE_RTOL * norms * weights**_TREE_WEIGHT_POWER
        return _SMOOTH_RTOL * norms * weights**_SMOOTH_WEIGHT_POWER


def _split_chords(chords: Chords, time: Array, points: Array) -> Chords:
    """Return the chords from each start to `points`, followed by those from `points` to each end."""
    return Chords.concatenate(
        [chords._replace(end_time=time, end=points), chords._replace(start_time=time, start=points)]
    )


def _sum_halves(values: Array) -> Array:
    return np.add(*np.split(values, 2))


def _compute_norms(values: Array) -> Array:
    return np.abs(values).sum(axis=(1, 2))
