"""Conversion between a user's rows and the float64 matrix in which paths are interpolated."""

from unifiedig._inputs.schema.column_types import CategoricalColumn, NumericColumn
from unifiedig._inputs.schema.table import TableSchema

__all__ = ["CategoricalColumn", "NumericColumn", "TableSchema"]
