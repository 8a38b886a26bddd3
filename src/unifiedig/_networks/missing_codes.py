"""`missing_values` and ``categorical_features="all"`` for networks whose inputs are tables."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from unifiedig._inputs.missing_codes import MissingCodes
from unifiedig._ir import Array, Options, Paths
from unifiedig._ir.request import InputInfo
from unifiedig._networks.arrays import format_input_name
from unifiedig._networks.contract import Inputs, Key


def require_table_inputs(rows: Inputs, options: Options) -> None:
    """Raise if an option makes features switch at the midpoint, and `rows` are not the columns of a table."""
    if (option_name := options.switch_option_name) is None:
        return
    if options.attribute_after is not None:
        raise ValueError(f"{option_name} applies to a network's input columns; omit it or attribute_after.")
    for key, part in rows.items():
        if part.ndim > 2:
            raise ValueError(
                f"{option_name} needs inputs of shape (rows, columns), but {format_input_name('X', key)} has shape "
                f"{part.shape}. Omit the option."
            )


class InputCodes:
    """Finds the missing-value codes in a network's inputs. Positions count the columns of all inputs in order.

    Parameters
    ----------
    rows
        Every input for all rows of X, with columns in the model's order.
    inputs
        The inputs as the user passed them.
    orders
        For each input, the indices in X of the model's columns; None if the orders are equal.
    """

    def __init__(
        self, options: Options, rows: Inputs, inputs: dict[Key, InputInfo], orders: Mapping[Key, Array | None]
    ) -> None:
        assert options.missing_values is not None
        self._rows = rows
        self._column_counts = {key: rows[key][0].size for key in inputs}
        names: list[str | None] = []
        feature_indices: list[int] = []
        for key, count in self._column_counts.items():
            order = orders[key]
            indices = np.arange(count) if order is None else order
            columns = inputs[key].columns
            feature_indices.extend(len(names) + indices)
            names.extend(columns[index] if columns else None for index in indices)
        self._model_indices = np.argsort(feature_indices)
        self._codes = MissingCodes.from_option(options.missing_values, names, len(names))

    def mark_paths(self, paths: Paths, baselines: Inputs, column_features: Array) -> Paths:
        """Return `paths` with their missing masks. `column_features` holds each column's feature in X, or -1."""
        indices = self._model_indices[column_features]
        rows = {key: self._rows[key][paths.row_ids] for key in self._column_counts}
        rows_missing, baselines_missing = (
            self._find_entries(parts)[:, indices] & (column_features >= 0) for parts in (rows, baselines)
        )
        return replace(paths, rows_missing=rows_missing, baselines_missing=baselines_missing)

    def _find_entries(self, parts: Inputs) -> Array:
        """Return the mask (rows, features) of the codes in `parts`. An input that `parts` lacks has none."""
        row_count = len(next(iter(parts.values())))
        mask = np.zeros((row_count, len(self._model_indices)), bool)
        start = 0
        for key, count in self._column_counts.items():
            if key in parts:
                codes = self._codes.select_features(start, start + count)
                mask[:, start : start + count] = codes.find_entries(parts[key].reshape(row_count, count))
            start += count
        return mask
