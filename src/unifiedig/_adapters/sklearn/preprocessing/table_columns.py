"""The columns of the table that a pipeline takes, and of the one that its final estimator takes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._adapters.sklearn.preprocessing import step_tree
from unifiedig._ir import (
    Table,
    TableModel,
)


class TableColumns(NamedTuple):
    """The fields of a `TableModel` that describe its table."""

    n_features: int
    feature_names: tuple[str, ...] | None
    takes_documents: bool = False

    @classmethod
    def from_background(cls, column_count: int | None, names: tuple[str, ...] | None) -> "TableColumns":
        """Describe the background's table. `column_count` is None for text documents, as in `SchemalessModel`."""
        return cls(1, ("text",), takes_documents=True) if column_count is None else cls(column_count, names)

    def to_step_input(self, table: Table) -> Any:
        """Convert `table` for the first step. Documents are stored as one column, but vectorizers take a vector."""
        if self.takes_documents:
            return pd.Series(np.asarray(table, object)[:, 0], dtype=object)
        return step_tree.order_columns(table, self.feature_names)


def get_input_columns(steps: step_tree.Part, final: BaseEstimator) -> TableColumns | None:
    """Return the columns that the first step was fitted on, or None if it does not record them."""
    parts = [part for part in step_tree.list_descendants(steps) if not isinstance(part, step_tree.Sequential)]
    first = parts[0].transformer if parts else final
    if column_count := getattr(first, "n_features_in_", None):
        return TableColumns(column_count, get_feature_names(first))
    leaves = step_tree.list_leaves(steps)
    takes_documents = leaves and step_tree.is_text_vectorizer(leaves[0].transformer)
    return TableColumns.from_background(None, None) if takes_documents else None


def to_final_input(result: Any, final: TableModel) -> Table:
    table = step_tree.to_step_table(result)
    return step_tree.order_columns(table, final.feature_names) if isinstance(table, pd.DataFrame) else table
