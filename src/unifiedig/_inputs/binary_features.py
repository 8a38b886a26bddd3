"""The binary-feature rule.

A feature switches at the midpoint of a path if it is 0 or 1 at both endpoints, in the user's units (`is_binary`), and
the model splits it at a single threshold. Tree libraries put that threshold anywhere from just above 0 to 1, so
following it would make the values depend on which category is coded 1. A parsed model reports its thresholds in
`StepFunction.split_once`; an opaque one is probed by `unifiedig._solvers.opaque.binary_features`.
"""

import numpy as np

from unifiedig._inputs.columns import take_column_values
from unifiedig._ir import Array, Encoding, Function, Table
from unifiedig._ir.functions.combine import find_step_columns


def is_binary(values: Array) -> Array:
    """Return the mask of the `values` that are 0 or 1."""
    return (values == 0) | (values == 1)


class BinaryFeatureFinder:
    """Finds binary entries in the inputs of step functions, for features that are 0 or 1 in some baseline."""

    def __init__(self, function: Function, encoding: Encoding, background: Table) -> None:
        columns = np.flatnonzero(find_step_columns(function) & ~encoding.categorical)
        self._column_count = len(encoding.source)
        self._columns = columns[_find_binary_entries(background, encoding.source[columns]).any(axis=0)]
        self._features = encoding.source[self._columns]
        self.background_mask = self.find_binary_entries(background)

    def find_binary_entries(self, table: Table) -> Array | None:
        """Return the (rows, encoded columns) mask of binary entries; None if no feature is a candidate."""
        if not len(self._columns):
            return None
        mask = np.zeros((table.shape[0], self._column_count), bool)
        mask[:, self._columns] = _find_binary_entries(table, self._features)
        return mask


def _find_binary_entries(table: Table, features: Array) -> Array:
    return is_binary(take_column_values(table, features))
