"""Divides each jump between the features by measuring the normal of its boundary.

A feature's *share* of a jump is its part of the path's velocity along the normal, so the shares sum to one. Advancing
that feature by ``cos(angle)`` and moving all features back by ``sin(angle)`` leads to the boundary where ``tan(angle)``
is the share, and that angle is found by bisection.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.interpolation import SWITCH_TIME
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock
from unifiedig._solvers.opaque.coordinate_paths.intervals import select_entries
from unifiedig._solvers.opaque.coordinate_paths.oblique.jumps import TIME_RESOLUTION, Spans

#: The range of the distance of the probes from a jump, as a fraction of the path. The largest distance that meets no
#: other boundary is best, since the model may round its inputs to float32.
_MIN_RADIUS = 1000 * TIME_RESOLUTION
_MAX_RADIUS = 1e-3
#: The radius of each attempt, as a fraction of the distance to the nearest other jump or endpoint.
_RADIUS_FRACTIONS = (1 / 16, 1 / 256, 1 / 4096)
#: The widths of the brackets of a jump's shares sum to a tolerance, which is relative for shares that exceed one.
#: Errors average out, so it grows with the number of the row's jumps.
_TOLERANCE_PER_JUMP = 1e-4
_TOLERANCE_RANGE = (5e-4, 0.04)
#: The shares' sum may miss one by this much more than the brackets allow, as on a curved boundary.
_MAX_MISMATCH = 0.005
_MAX_BISECTIONS = 24
#: A probe has met another boundary if its outputs are further than this fraction of the jump from both sides.
_MAX_DEVIATION = 0.25


class Shares(NamedTuple):
    values: Array  # (jumps, features)
    #: (jumps,) The estimated L1 error of `values`; infinite where several boundaries meet.
    errors: Array


def measure_shares(block: PathBlock, jumps: Spans) -> Shares:
    """Return the shares of `jumps`, which are sorted by path and time."""
    best = Shares(np.zeros((len(jumps.path), block.feature_count)), np.full(len(jumps.path), np.inf))
    clearances = np.minimum(_compute_clearances(block, jumps), _MAX_RADIUS / _RADIUS_FRACTIONS[0])
    rows = jumps.path // block.baseline_count
    tolerances = (_TOLERANCE_PER_JUMP * np.bincount(rows)[rows]).clip(*_TOLERANCE_RANGE)
    pending = np.arange(len(jumps.path))
    for fraction in _RADIUS_FRACTIONS:
        radii = np.maximum(fraction * clearances[pending], _MIN_RADIUS)
        shares, is_consistent = _bisect_angles(block, select_entries(jumps, pending), radii, tolerances[pending])
        is_better = is_consistent | (shares.errors < best.errors[pending])
        best.values[pending[is_better]], best.errors[pending[is_better]] = select_entries(shares, is_better)
        pending = pending[~is_consistent & (radii > _MIN_RADIUS)]
    return best


def _compute_clearances(block: PathBlock, jumps: Spans) -> Array:
    """Return each jump's distance in time from the nearest other jump, switch or endpoint of its path."""
    distances = np.where(np.diff(jumps.path) == 0, np.diff(jumps.start), 1)
    clearances = np.minimum(jumps.start, 1 - jumps.end)
    clearances[1:] = np.minimum(clearances[1:], distances)
    clearances[:-1] = np.minimum(clearances[:-1], distances)
    has_switch = block.switches.any(axis=1)[jumps.path]
    return np.where(has_switch, np.minimum(clearances, np.abs(jumps.start - SWITCH_TIME)), clearances)


def _bisect_angles(block: PathBlock, jumps: Spans, radii: Array, tolerances: Array) -> tuple[Shares, Array]:
    """Return the shares measured at `radii`, (jumps,), and whether they are consistent with a single boundary."""
    is_interpolated = block.is_interpolated[jumps.path]
    jump, feature = np.nonzero(is_interpolated)
    max_widths = tolerances[jump] / is_interpolated.sum(axis=1)[jump]
    brackets = np.tile([[-np.pi / 2], [np.pi / 2]], len(jump))
    is_obstructed = np.zeros(len(radii), bool)
    pending = np.arange(len(jump))
    for _ in range(_MAX_BISECTIONS):
        for batch in iter_chunks(len(pending), block.call_size):
            entry = pending[batch]
            angles = brackets[:, entry].mean(axis=0)
            deviations = _probe_sides(
                block, select_entries(jumps, jump[entry]), feature[entry], radii[jump[entry]], angles
            )
            brackets[deviations.argmax(axis=0), entry] = angles
            is_obstructed[jump[entry[deviations.min(axis=0) > _MAX_DEVIATION]]] = True
        lower, upper = np.tan(brackets[:, pending])
        is_wide = upper - lower > max_widths[pending] * np.maximum(np.minimum(np.abs(lower), np.abs(upper)), 1)
        pending = pending[is_wide & ~is_obstructed[jump[pending]]]

    values, widths = np.zeros((2, *is_interpolated.shape))
    values[jump, feature] = np.tan(brackets.mean(axis=0))
    widths[jump, feature] = np.diff(np.tan(brackets), axis=0)[0]
    # A feature that the boundary does not depend on gets exactly zero.
    values[np.abs(values) < widths + 2 * TIME_RESOLUTION / radii[:, None]] = 0
    mismatch = 1 - values.sum(axis=1)
    is_obstructed |= ~values.any(axis=1)
    is_consistent = ~is_obstructed & (np.abs(mismatch) <= widths.sum(axis=1) / 2 + _MAX_MISMATCH)
    errors = np.abs(mismatch) + (widths * (values != 0)).sum(axis=1) / 4
    return Shares(values, np.where(is_obstructed, np.inf, errors)), is_consistent


def _probe_sides(block: PathBlock, jumps: Spans, feature: Array, radii: Array, angles: Array) -> Array:
    """Return (2, probes): the distance of the outputs from those before and after each jump, relative to its size."""
    times = np.repeat((jumps.start - radii * np.sin(angles))[:, None], block.feature_count, axis=1)
    times[np.arange(len(times)), feature] += radii * np.cos(angles)
    outputs = block.evaluate(jumps.path, times)
    return np.abs(outputs - np.stack([jumps.before, jumps.after])).sum(axis=2) / jumps.sizes
