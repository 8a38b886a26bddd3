"""Order endpoints so that neighbors visit the same leaves, which leaves fewer vectors for `visits` to process."""

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.simd import LANES

#: Only the columns with the most weight are used.
_MAX_COLUMNS = 10


def cluster_endpoints(points: Array, column_weights: Array) -> Array:
    """Return the order of `points` (endpoints, columns) in a k-d tree whose cells are aligned to vectors.

    The distance in a column is the difference in rank times its entry of `column_weights` (columns,).
    """
    columns = np.argsort(column_weights)[-_MAX_COLUMNS:]
    ranks = np.array([np.sort(values).searchsorted(values) for values in points.T[columns]])
    coordinates = ranks * column_weights[columns, None]
    order = positions = np.arange(len(points))
    cell_size = 1 << (len(points) - 1).bit_length()
    while cell_size > LANES:
        cell = positions // cell_size
        firsts = positions[::cell_size]
        ordered = coordinates[:, order]
        means = np.add.reduceat(ordered, firsts, axis=1) / np.bincount(cell)
        widest = np.add.reduceat((ordered - means[:, cell]) ** 2, firsts, axis=1).argmax(axis=0)
        order = order[np.argsort(cell * len(points) + ranks[widest[cell], order])]
        cell_size //= 2
    return order
