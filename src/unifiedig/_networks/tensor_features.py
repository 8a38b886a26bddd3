"""The features of a network's inputs, as one flat axis."""

from math import prod

import numpy as np

from unifiedig._ir import (
    Array,
)
from unifiedig._ir.functions.combine import make_slices
from unifiedig._networks.attribution_points import (
    Origins,
)
from unifiedig._networks.contract import (
    Inputs,
    Key,
)
from unifiedig._networks.function import AttributionPoint

#: For each data frame input, the indices of the model's columns in it.
type Orders = dict[Key, Array | None]


class FeatureLayout:
    """One feature for each element of arrays with the per-row `shapes`, in the column order of X."""

    def __init__(self, shapes: dict[Key, tuple[int, ...]], orders: Orders) -> None:
        self._shapes = shapes
        self._orders = orders
        self._spans = dict(zip(shapes, make_slices([prod(shape) for shape in shapes.values()]), strict=True))
        self.feature_count = max(span.stop for span in self._spans.values())

    def map_columns(self, origins: dict[AttributionPoint, Origins]) -> Array:
        """Return the feature of each column of the attribution points, or -1 for a column that belongs to none."""
        features = [self._map_point(point, point_origins) for point, point_origins in origins.items()]
        return np.concatenate(features or [np.empty(0, int)])

    def _map_point(self, point: AttributionPoint, origins: Origins) -> Array:
        features = np.full(prod(point.shape), -1) if origins else np.arange(prod(point.shape))
        for key, positions in origins.items():
            indices = positions[positions >= 0]
            order = self._orders[key]
            features[positions >= 0] = self._spans[key].start + (indices if order is None else order[indices])
        return features

    def unflatten_features(self, flat: Array) -> Inputs:
        """Split `flat` (rows, features, ...) into one array (rows, *shape, ...) for each input."""
        return {
            key: flat[:, self._spans[key]].reshape(len(flat), *shape, *flat.shape[2:])
            for key, shape in self._shapes.items()
        }
