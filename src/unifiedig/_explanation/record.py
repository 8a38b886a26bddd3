"""The data behind an `Explanation`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from unifiedig._explanation.layouts import Layout
from unifiedig._ir import Array

#: The `output_scale` of a constructed explanation that was given none.
UNKNOWN_SCALE = "unknown"


@dataclass(frozen=True, eq=False, kw_only=True)
class ExplanationRecord:
    """The fields of an `Explanation`, which documents the public ones. Nothing here is validated."""

    layout: Layout
    #: Shape (rows, *outputs). With `is_per_token` and `has_row_targets`, an object array with an array for each row.
    base_values: Array
    completeness_error: Array  # shaped like `base_values`
    integration_error: Array  # (rows,)
    background_error: float | None = None
    output_names: list[Any]
    #: The classes or outputs that `contrast` accepts. A binary classifier has two labels and one output.
    output_labels: tuple[Any, ...] = ()
    output_scale: str
    method: str
    attribute_after: str | None = None
    held_inputs: tuple[str, ...] = ()
    #: The row labels of X; None if X has none.
    index: pd.Index | None = None
    #: After a row selection without `index`, the rows' indices in the original X.
    source_indices: pd.Index | None = None
    #: Whether `output_names` has one entry for each row.
    has_row_targets: bool = False
    #: Whether the outputs are the tokens of a generated text.
    is_per_token: bool = False

    @property
    def row_count(self) -> int:
        return len(self.base_values)

    @property
    def row_labels(self) -> pd.Index:
        """The index of exported frames: `index`, or else the rows' indices in the original X."""
        if self.index is not None:
            return self.index
        return pd.RangeIndex(self.row_count) if self.source_indices is None else self.source_indices

    def get_row_targets(self) -> list[Any]:
        """Return each row's output name, or with `is_per_token` each row's list of output tokens."""
        if self.has_row_targets:
            return self.output_names
        return [self.output_names if self.is_per_token else self.output_names[0]] * self.row_count

    def take_rows(self, indices: Array) -> Self:
        """Select the rows at the integer `indices`."""
        labels = self.row_labels[indices]
        return replace(
            self,
            layout=self.layout.take_rows(indices),
            base_values=self.base_values[indices],
            completeness_error=self.completeness_error[indices],
            integration_error=self.integration_error[indices],
            output_names=[self.output_names[index] for index in indices] if self.has_row_targets else self.output_names,
            index=None if self.index is None else labels,
            source_indices=labels if self.index is None else None,
        )

    def check_not_empty(self, method_name: str) -> None:
        if not self.row_count:
            raise ValueError(f"{method_name}() needs at least one row, but the explanation has 0; select more rows.")
