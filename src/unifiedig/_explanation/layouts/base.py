"""The interface that every layout implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from unifiedig._explanation.grouping import Groups
from unifiedig._explanation.text_units import TextUnit
from unifiedig._ir import Array, Column

type ArrayFunction = Callable[[Any], Any]


class Entries(NamedTuple):
    """A list of (row, feature) pairs, sorted by row."""

    row_indices: Array  # (entries,)
    features: Array  # (entries,)
    data: Column  # (entries,)
    values: Array  # (entries, outputs)


class FrameColumns(NamedTuple):
    """The columns that a layout contributes to `Explanation.to_frame`.

    A wide frame has one record for each row of X. A long frame has one for each token or stored value.
    """

    #: The row of X that each record belongs to, shape (records,).
    row_indices: Array
    #: The columns that identify the feature of a record in a long frame.
    key_columns: Mapping[str, Array]
    #: The names of the attribution columns, without the output suffix.
    value_names: list[str]
    values: Array  # (records, len(value_names), outputs)
    standard_error: Array | None  # shaped like `values`
    #: The character offsets of tokens.
    span_columns: Mapping[str, Array]
    #: The feature values, with a RangeIndex; None if they were not requested.
    data: pd.DataFrame | None


@dataclass(frozen=True, eq=False)
class Layout(ABC):
    """Attributions with the feature values and names that describe them. Subclasses document the types and shapes."""

    values: Any
    data: Any
    feature_names: Any
    #: The trailing axes of `values`; empty for a single output.
    output_shape: tuple[int, ...]
    #: None, or with the type and shape of `values`.
    standard_error: Any = None

    @property
    def shape(self) -> Any:
        return self.values.shape

    @property
    def output_count(self) -> int:
        return prod(self.output_shape)

    def to_public(self, rows: Any) -> Any:
        """Return `values`, `data` or `feature_names` in the structure that `Explanation` exposes."""
        return rows

    def get_public_data(self) -> Any:
        """Return `data` in the form of `Explanation.data`."""
        return self.to_public(self.data)

    def map_values(self, function: ArrayFunction, output_shape: tuple[int, ...]) -> Self:
        """Apply `function`, which changes only the output axes, to each array of values. Drop the standard error."""
        values = self._map_arrays(function, self.values)
        return replace(self, values=values, output_shape=output_shape, standard_error=None)

    def scale_values(self, factor: float) -> Self:
        """Multiply the values by `factor`, and the standard error by its absolute value."""
        errors = self.standard_error
        if errors is not None:
            errors = self._map_arrays(lambda array: array * abs(factor), errors)
        return replace(self, values=self._map_arrays(lambda array: array * factor, self.values), standard_error=errors)

    def combine_outputs(self, weights: Array) -> Self:
        """Reduce the outputs to their sum weighted by `weights`, of shape `output_shape`."""
        return self.map_values(lambda array: np.tensordot(array, weights, weights.ndim), ())

    def reorder_outputs(self, order: Array) -> Self:
        """Permute the single output axis, so that output `order[k]` becomes output `k`."""
        return self._map_values_and_errors(lambda array: array[..., order])

    def _map_values_and_errors(self, function: ArrayFunction) -> Self:
        """Apply `function`, which only moves elements, to each array of values and of standard errors."""
        errors = None if self.standard_error is None else self._map_arrays(function, self.standard_error)
        return replace(self, values=self._map_arrays(function, self.values), standard_error=errors)

    def group_tokens(self, unit: TextUnit, *, has_remainder: bool) -> "Layout":
        """Sum the values of the tokens of each `unit`. `has_remainder` is whether fixed tokens can have values."""
        raise ValueError(
            f"group({unit!r}) requires an explanation of texts, but this one has no tokens. Pass a dict from each "
            "group's name to its features."
        )

    def group_regions(self, labels: Any) -> "Layout":
        """Sum the values of the features that have equal integer `labels`, an array of the features' shape."""
        raise ValueError(
            "group(labels) with an array requires an explanation of one dense input, such as an image or a table. "
            "Pass a dict from each group's name to its features, or for texts a unit such as 'words'."
        )

    def _map_arrays(self, function: ArrayFunction, arrays: Any) -> Any:
        """Apply `function` to each array in `arrays`, which has the type of `values`."""
        return function(arrays)

    @abstractmethod
    def take_rows(self, indices: Array) -> Self:
        """Select the rows at the integer `indices`."""

    @abstractmethod
    def append_rows(self, others: Sequence[Self]) -> Self:
        """Append the rows of `others`, which have standard errors if this layout has. Features are matched by name."""

    @abstractmethod
    def add_values(self, other: Self) -> Self:
        """Add the values of `other`, which has the same rows and outputs. Features are matched by name."""

    @abstractmethod
    def group_features(self, groups: Groups) -> "Layout":
        """Sum the values of each group of features."""

    @abstractmethod
    def compute_row_norms(self) -> Array:
        """Compute the L1 norm of each row's values, shape (rows,)."""

    @abstractmethod
    def compute_importance(self, weights: Array) -> pd.DataFrame:
        """Compute the mean absolute values, with one row for each feature and one column for each output.

        `weights` has shape (rows,), is nonnegative and has a positive sum.
        """

    @abstractmethod
    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        """Return entries that include, for each row and output, the `k` with the smallest ``sort_key(values)``."""

    @abstractmethod
    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        """Return the layout's columns of `Explanation.to_frame`."""

    @abstractmethod
    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        """Return copies of the per-feature arguments of `shap.Explanation`. `image` is as in `Explanation.to_shap`."""


def check_same_shape(first: Any, second: Any) -> None:
    """Raise unless two arrays of values can be added without broadcasting."""
    if first.shape != second.shape:
        raise ValueError(
            f"The two explanations have values of shapes {first.shape} and {second.shape}; expected equal shapes. "
            "Explain the same features and outputs in both."
        )
