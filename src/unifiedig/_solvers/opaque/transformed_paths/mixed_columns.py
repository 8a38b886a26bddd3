"""Distributes the attribution of a column that depends on several features among those features."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from unifiedig._ir import TINY, Array, iter_chunks
from unifiedig._solvers.opaque.transformed_paths.knots import JUMP_DURATION
from unifiedig._solvers.opaque.transformed_paths.sparsity import JacobianSparsity
from unifiedig._solvers.opaque.transformed_paths.trajectories import Chords, Trajectories
from unifiedig._solvers.shapley import ShapleyValues, compute_shapley_values, hash_rows

#: The time step of a finite difference, which float32 still resolves.
_DIFFERENCE_STEP = 1 / 1024
#: A column that is constant over this time step is piecewise constant, as it is after rounding.
_PLATEAU_STEP = 1e-5
#: Derivatives that miss a chord's change by more than this fraction do not identify its causes.
_MISMATCH_RTOL = 0.25
#: The half-width of the window in which a jump is located, and a feature's lead, in multiples of `JUMP_DURATION`. The
#: later attempts exclude a neighboring jump, and serve paths nearly parallel to a boundary, where a lead moves it far.
_WINDOWS_AND_LEADS = (8, 1), (1, 2**-6), (1, 2**-12)
#: The bisection resolves this fraction of the lead.
_LEAD_RTOL = 2**-11
#: A bisection that ends beyond this fraction of its window has not bracketed the jump.
_WINDOW_EDGE = 7 / 8
#: The resolution of the fractions that this bisection yields.
_MIN_FRACTION = 0.002


def apply_chain_rule(
    trajectories: Trajectories, sparsity: JacobianSparsity, chords: Chords, slopes: Array
) -> tuple[Array, Array]:
    """Distribute by derivatives. `slopes` (chords, outputs, mixed columns) are the model's means along each chord.

    Returns
    -------
    values : (chords, outputs, features)
    unresolved : (chords,)
        The L1 norm of the attributions of the columns that have no derivative on the chord.
    """
    groups = sparsity.color_groups
    values = np.zeros((*slopes.shape[:2], groups.shape[1]))
    unresolved = np.zeros(len(slopes))
    for chunk in iter_chunks(len(slopes), max(1, trajectories.batch_size // (len(groups) + 2))):
        batch = chords.select(chunk)
        change = np.nan_to_num(batch.end[:, sparsity.mixed] - batch.start[:, sparsity.mixed])
        magnitudes = np.abs(slopes[chunk]).sum(axis=1) * np.abs(change)
        partials, is_unresolved = _split_change_by_derivatives(trajectories, sparsity, batch, change)
        unresolved[chunk] = (magnitudes * is_unresolved).sum(axis=1)
        # A piecewise constant column shows its slope only over many steps. The steps may fail so far from the path.
        with suppress(ValueError):
            if len(retried := np.flatnonzero(unresolved[chunk])):
                partials[:, retried] = _split_change_by_corners(trajectories, sparsity, batch.select(retried))

        remainder = change - partials.sum(axis=0)
        total = np.abs(partials).sum(axis=0)
        partials += np.abs(partials) * (remainder / np.where(total > 0, total, np.inf))
        for group, partial in zip(groups, partials, strict=True):
            values[chunk][..., group] = (slopes[chunk] * partial[:, None]) @ sparsity.mixed_pattern[group].T
        if (unassigned := remainder * (total == 0)).any():
            values[chunk] += split_equally(trajectories, sparsity, batch.path, slopes[chunk] * unassigned[:, None])
    return values, unresolved


def _split_change_by_derivatives(
    trajectories: Trajectories, sparsity: JacobianSparsity, chords: Chords, change: Array
) -> tuple[Array, Array]:
    """Return each color group's part (groups, chords, mixed columns) of `change`, by derivatives at the chord's center.

    Also return the mask (chords, mixed columns) of where those derivatives are unreliable.
    """
    step = np.minimum(chords.duration, _DIFFERENCE_STEP)
    offsets = sparsity.color_groups[:, None] * step[:, None]
    offsets = np.concatenate([offsets, np.full((1, *offsets.shape[1:]), _PLATEAU_STEP)])
    time = (chords.start_time + chords.end_time - step) / 2
    *differences, plateau_difference = _compute_differences(trajectories, sparsity, chords.path, time, offsets)
    partials = np.array(differences) * (chords.duration / step)[:, None]
    magnitude = np.maximum(np.abs(partials).sum(axis=0), np.abs(change))
    is_mismatched = np.abs(change - partials.sum(axis=0)) > _MISMATCH_RTOL * magnitude
    return partials, is_mismatched | (plateau_difference == 0)


def _split_change_by_corners(trajectories: Trajectories, sparsity: JacobianSparsity, chords: Chords) -> Array:
    """Return each color group's mean effect when it crosses the whole chord first and when it crosses it last."""
    offsets = sparsity.color_groups[:, None] * chords.duration[:, None]
    first = _compute_differences(trajectories, sparsity, chords.path, chords.start_time, offsets)
    last = -_compute_differences(trajectories, sparsity, chords.path, chords.end_time, -offsets)
    return (first + last) / 2


def _compute_differences(
    trajectories: Trajectories, sparsity: JacobianSparsity, path: Array, time: Array, offsets: Array
) -> Array:
    """Return the mixed columns' changes when the features advance from `time` by `offsets` (n, points, features)."""
    times = time[:, None] + np.concatenate([np.zeros_like(offsets[:1]), offsets])
    points = trajectories.evaluate(np.tile(path, len(times)), np.concatenate(times))
    points = points[:, sparsity.mixed].reshape(len(times), len(path), -1)
    return np.nan_to_num(points[1:] - points[0])


def split_equally(trajectories: Trajectories, sparsity: JacobianSparsity, path: Array, values: Array) -> Array:
    """Split `values` (n, outputs, mixed columns) among each column's moving features, to (n, outputs, features)."""
    pattern = sparsity.mixed_pattern.astype(float)
    is_active = trajectories.lines.moves[path]
    is_active = np.where(is_active.any(axis=1, keepdims=True), is_active, trajectories.lines.switches[path])
    return (values / np.maximum(is_active @ pattern, 1)[:, None]) @ pattern.T * is_active[:, None]


def split_jumps(
    trajectories: Trajectories, sparsity: JacobianSparsity, chords: Chords, mixed_index: Array
) -> tuple[Array, Array]:
    """Return each feature's fraction (chords, features) of the jump of one mixed column, and whether it is reliable.

    A chord's fractions are all zero if no cause is found.
    """
    fractions = np.zeros((len(mixed_index), len(sparsity.mixed_pattern)))
    pending = np.arange(len(mixed_index))
    for window, lead in _WINDOWS_AND_LEADS:
        fractions[pending], can_retry = _measure_jump_sensitivities(
            trajectories,
            sparsity,
            chords.select(pending),
            mixed_index[pending],
            window * JUMP_DURATION,
            lead * JUMP_DURATION,
        )
        if not len(pending := pending[can_retry]):
            break
    is_reliable: Array = np.count_nonzero(fractions, axis=1) > 0
    if len(rest := np.flatnonzero(~is_reliable)):
        # Other jumps lie within the window, so only the chord's own corners are informative.
        partials = _split_change_by_corners(trajectories, sparsity, chords.select(rest))
        partials = np.abs(partials[:, np.arange(len(rest)), mixed_index[rest]])
        magnitudes = partials.T @ sparsity.color_groups * sparsity.mixed_pattern.T[mixed_index[rest]]
        fractions[rest] = magnitudes / (magnitudes.sum(axis=1, keepdims=True) + TINY)
        is_reliable[rest] = fractions[rest].max(axis=1) > 1 - _MIN_FRACTION
    return fractions, is_reliable


def _measure_jump_sensitivities(
    trajectories: Trajectories,
    sparsity: JacobianSparsity,
    chords: Chords,
    mixed_index: Array,
    window: float,
    lead_time: float,
) -> tuple[Array, Array]:
    """Return how much earlier each jump, as of ``a > b``, occurs for each unit of time by which a feature leads.

    The result (chords, features) is zero where the measurement fails. The mask (chords,) that is also returned marks
    where a shorter `window` or `lead_time` may succeed.
    """
    column = sparsity.mixed[mixed_index]
    is_candidate = sparsity.mixed_pattern.T[mixed_index] & trajectories.lines.moves[chords.path]
    chord, feature = np.nonzero(is_candidate)
    count = len(column)
    trial = np.r_[np.arange(count), chord]
    lead = np.zeros((len(trial), is_candidate.shape[1]))
    lead[np.arange(count, len(trial)), feature] = lead_time
    before, after = (points[trial, column[trial]] for points in (chords.start, chords.end))

    fractions = np.zeros(is_candidate.shape)
    center = (chords.start_time + chords.end_time) / 2
    time = center[trial]
    # At an endpoint the window extends beyond the path, where the steps need not be defined.
    with suppress(ValueError):
        for step in range(1, round(np.log2(window / lead_time / _LEAD_RTOL)) + 1):
            points = trajectories.evaluate(chords.path[trial], time[:, None] + lead)
            value = points[np.arange(len(trial)), column[trial]]
            has_missing = np.isnan(value + before + after)
            is_closer = np.abs(value - after) < np.abs(value - before)
            has_jumped = np.where(has_missing, np.isnan(value) == np.isnan(after), is_closer)
            time += np.where(has_jumped, -1, 1) * window / 2**step
        fractions[chord, feature] = (time[chord] - time[count:]) / lead_time

    fractions[np.abs(fractions) < _MIN_FRACTION] = 0
    total = fractions.sum(axis=1, keepdims=True)
    is_same_jump = np.abs(time[:count] - center) < chords.duration / 2
    is_at_edge = np.abs(time - center[trial]) > _WINDOW_EDGE * window
    is_out_of_window = np.bincount(trial, is_at_edge) > 0
    is_valid = is_same_jump & ~is_out_of_window & (np.abs(total[:, 0] - 1) < _MISMATCH_RTOL)
    return fractions / np.where(is_valid[:, None], total, np.inf), ~is_same_jump | is_out_of_window


def solve_ties(
    trajectories: Trajectories,
    compute_outputs: Callable[[Array, Array], Array],
    n_outputs: int,
    ties: Chords,
    is_player: Array,
) -> ShapleyValues:
    """Return the Shapley values (ties, features, outputs) of features that cross the chords `ties` simultaneously.

    Parameters
    ----------
    compute_outputs
        Maps points (n, columns), and the index of each point's tie, to the outputs (n, n_outputs).
    is_player : (ties, features) of bool
    """

    def evaluate_coalitions(games: Array, is_member: Array) -> Array:
        index = games.repeat(is_member.shape[1])
        times = np.where(is_member, ties.end_time[games, None, None], ties.start_time[games, None, None])
        points = trajectories.evaluate(ties.path[index], times)
        return compute_outputs(points, index).reshape(len(games), -1, n_outputs)

    seeds = hash_rows(ties.start) + hash_rows(ties.end)
    return compute_shapley_values(
        evaluate_coalitions,
        is_player,
        n_outputs,
        seeds=seeds,
        weights=trajectories.weights[ties.path],
        batch_size=trajectories.batch_size,
    )
