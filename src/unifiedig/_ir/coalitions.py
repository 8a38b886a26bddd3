"""The coalitions at which a cooperative game is evaluated to obtain its Shapley values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unifiedig._ir.arrays import Array


@dataclass(frozen=True, eq=False)
class Coalitions:
    """Either all coalitions, indexed by the bit mask of their members, or all prefixes of some permutations.

    In both cases the first coalition is empty and the last one contains every player.
    """

    #: (players, permutations) int32: each player's rank in each permutation. No columns means all coalitions.
    ranks: Array

    @property
    def n_players(self) -> int:
        return len(self.ranks)

    @property
    def n_permutations(self) -> int:
        return int(self.ranks.shape[1])

    @property
    def is_exhaustive(self) -> bool:
        return self.n_permutations == 0

    @property
    def count(self) -> int:
        return 1 << self.n_players if self.is_exhaustive else self.n_permutations * (self.n_players + 1)

    @cached_property
    def members(self) -> Array:
        """Boolean membership matrix of shape (count, players)."""
        if self.is_exhaustive:
            return (np.arange(self.count)[:, None] >> np.arange(self.n_players) & 1).astype(bool)
        sizes = np.arange(self.n_players + 1)[:, None]
        return (self.ranks.T[:, None] < sizes).reshape(self.count, self.n_players)

    def split_by_permutation(self, table: Array) -> Array:
        """Reshape `table` from (games, count, outputs) to (games, permutations, players + 1, outputs)."""
        return table.reshape(len(table), self.n_permutations, self.n_players + 1, -1)
