"""Spaces the steps of a pass by where the outputs changed in the pass before.

All paths to a row meet the same thresholds, so the *energy* of a feature, its squared changes of the outputs for each
unit of its value, is pooled over them.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import TINY, Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock

#: The density of steps is this power of the energy.
_ENERGY_EXPONENT = 1 / 3
#: The energy is at least this fraction of its mean, since the pass before may have missed a jump.
_MIN_ENERGY_FRACTION = 1e-4
#: The maximum number of linear pieces in the map from a feature's grid coordinate to its value.
_MAX_PIECE_COUNT = 256
_PIECES_PER_PATH = 8


class Steps(NamedTuple):
    """The steps of a pass, in the order in which they are taken. Each field has shape (steps,)."""

    path: Array
    feature: Array
    #: The times between which `feature` moves.
    start: Array
    end: Array


class Spacing(NamedTuple):
    """A *grid coordinate* for each feature of each row, in which the steps have equal lengths."""

    #: (paths, features) The relative number of steps.
    rates: Array
    #: (2, paths, features) The grid coordinates of the endpoints.
    bounds: Array | None = None
    #: (rows, features, pieces + 1) The values at the integer grid coordinates. None if they are proportional.
    knots: Array | None = None

    def compute_times(self, block: PathBlock, entry: Array, fractions: Array) -> Array:
        """Return the times at which `entry`, flat indices into `rates`, have covered `fractions` of their `bounds`."""
        if self.bounds is None or self.knots is None:
            return fractions
        first, last = self.bounds.reshape(2, -1)
        coordinates = first[entry] + fractions * (last - first)[entry]
        piece_count = self.knots.shape[2] - 1
        piece = np.minimum(coordinates.astype(int), piece_count - 1)
        table_rows = np.arange(block.row_count * block.feature_count).reshape(block.row_count, -1)
        index = (piece_count + 1) * table_rows.repeat(block.baseline_count, axis=0).ravel()[entry] + piece
        lower, upper = self.knots.ravel()[index], self.knots.ravel()[index + 1]
        values = lower + (coordinates - piece) * (upper - lower)
        return ((values - block.start.ravel()[entry]) / (block.end - block.start).ravel()[entry]).clip(0, 1)


def fit_spacing(block: PathBlock, steps: Steps, sizes: Array) -> Spacing:
    """Return the spacing for `steps` that changed the outputs by `sizes`, (steps,), in the L1 norm."""
    piece_count = min(_MAX_PIECE_COUNT, _PIECES_PER_PATH * block.baseline_count)
    knots = np.zeros((block.row_count, block.feature_count, piece_count + 1))
    shape = 2, block.row_count, block.baseline_count, block.feature_count
    bounds, energies = np.zeros(shape), np.zeros(shape)
    endpoints = np.where(block.is_interpolated, [block.start, block.end], 0).reshape(shape)

    entry = steps.path * block.feature_count + steps.feature
    edges = block.start.ravel()[entry] + np.stack([steps.start, steps.end]) * (block.end - block.start).ravel()[entry]
    group = steps.path // block.baseline_count * block.feature_count + steps.feature
    order = np.argsort(group, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        row, j = divmod(group[members[0]], block.feature_count)
        nodes, energy, coordinate = _pool_energy(edges[:, members], sizes[members] ** 2)
        knots[row, j] = np.interp(np.linspace(0, coordinate[-1], piece_count + 1), coordinate, nodes)
        bounds[:, row, :, j] = np.interp(endpoints[:, row, :, j], knots[row, j], np.arange(piece_count + 1))
        energies[:, row, :, j] = np.interp(endpoints[:, row, :, j], nodes, energy)

    energy = np.abs(energies[1] - energies[0]) * block.weights[..., None] ** 2
    energy += _MIN_ENERGY_FRACTION * energy.mean(axis=(1, 2), keepdims=True) + TINY
    rates = energy.reshape(block.start.shape) ** _ENERGY_EXPONENT
    return Spacing(rates * block.is_interpolated, bounds.reshape(2, *rates.shape), knots)


def _pool_energy(edges: Array, squared_changes: Array) -> tuple[Array, Array, Array]:
    """Return sorted values of one feature, and the cumulative energy and an unscaled grid coordinate at each.

    `edges`, (2, steps), holds the values between which each step moved. Where steps overlap, their energy is averaged.
    """
    lengths = edges[1] - edges[0]
    densities = np.divide(squared_changes, lengths, out=np.zeros(len(lengths)), where=lengths != 0)
    order = np.argsort(edges, axis=None)
    nodes = edges.ravel()[order]
    total_density = np.concatenate([densities, -densities])[order].cumsum()[:-1]
    overlap = np.concatenate([np.sign(lengths), -np.sign(lengths)])[order].cumsum()[:-1]
    density = np.maximum(total_density, 0) / np.maximum(overlap, 1)
    widths = np.diff(nodes)
    energy = np.concatenate([[0], (density * widths).cumsum()])
    min_density = _MIN_ENERGY_FRACTION * energy[-1] / max(nodes[-1] - nodes[0], TINY) or 1
    return nodes, energy, np.concatenate([[0], ((density + min_density) ** _ENERGY_EXPONENT * widths).cumsum()])
