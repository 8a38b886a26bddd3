"""The protocol by which a request evaluates rows that have some features at a baseline."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from unifiedig._ir.arrays import Array


class DeletionPoints(NamedTuple):
    """Points that each take the first features of a ranking from a baseline, and all others from a row."""

    #: (points,) The index of each point's row in its `DeletionGroup`.
    rows: Array
    #: (points,) The index of each point's baseline in its group, counting paired baselines in row-major order.
    baselines: Array
    #: (rankings, features) The rank of each feature, in the order of X.
    ranks: Array
    #: (points,) The index in `ranks` of each point's ranking.
    rankings: Array
    #: (points,) A feature is deleted if its rank is below this count.
    counts: Array

    def build_mask(self, features: Array | None = None) -> Array:
        """Return (points, len(features)) bool, True for deleted features. `features` defaults to all."""
        mask = self.ranks[self.rankings] < self.counts[:, None]
        return mask if features is None else mask[:, features]

    def is_deleted(self, point_indices: Array, features: Array) -> Array:
        """Return whether ``features[k]`` is deleted in the point ``point_indices[k]``."""
        return self.ranks[self.rankings[point_indices], features] < self.counts[point_indices]


class DeletionGroup(NamedTuple):
    """Rows of X that have equally many baselines and are evaluated by one function."""

    #: (rows,) Indices in X.
    row_ids: Array
    #: (baselines,) if all rows share their baselines, and (rows, baselines) if they are paired.
    weights: Array
    #: Returns the raw outputs, (points, outputs).
    evaluate: Callable[[DeletionPoints], Array]
    #: The maximum number of points in one call of `evaluate`.
    batch_size: int
    feature_count: int
    #: (tokens,) True for the tokens of a text that differ from a baseline. None for other inputs.
    is_moving: Array | None = None


@runtime_checkable
class SupportsDeletion(Protocol):
    """A request whose features are deleted in its input, rather than in the columns of its batches."""

    def iter_deletion_groups(self) -> Iterator[DeletionGroup]: ...
