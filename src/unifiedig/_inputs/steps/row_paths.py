"""Straight paths between the rows of a table, decoded to the table's own container for opaque steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unifiedig._inputs.binary_features import is_binary
from unifiedig._inputs.schema import CategoricalColumn, NumericColumn, TableSchema
from unifiedig._inputs.steps.rows import Rows
from unifiedig._ir import Array
from unifiedig._ir.interpolation import interpolate_points

_MAX_EXACT_INTEGER = 2**53


class EncodedRows:
    """A table under its `TableSchema`. `markers` are numbers that stand for a missing value."""

    def __init__(self, table: Rows, markers: Sequence[float] = ()) -> None:
        schema = TableSchema.from_table(table)
        self._as_floats = schema.encode(table)
        #: (columns,)
        self.is_numeric = ~schema.is_categorical
        #: (rows, columns) NaN for categories and missing values.
        self.numbers = np.where(self.is_numeric & ~np.isin(self._as_floats, markers), self._as_floats, np.nan)

        # Large integers, and numbers held as objects, would not survive the round trip through float64.
        is_large = schema.is_integer & (np.abs(self._as_floats) >= _MAX_EXACT_INTEGER).any(axis=0)
        is_object = np.array([column.dtype == object for column in schema.columns], bool) & self.is_numeric
        self._exact = self._as_floats
        if len(lossy := np.flatnonzero(is_large | is_object)):
            schema = TableSchema.from_table(table, lossy.tolist())
            self._exact = schema.encode(table)
        self._schema = schema.round_columns(schema.is_integer)

    def encode_as_floats(self, is_float: Array) -> tuple[TableSchema, Array]:
        """Return a schema that decodes the columns in the mask `is_float` as floats, and the rows encoded by it.

        The other columns keep their dtypes, and can be decoded only at values that they hold.
        """
        pairs = zip(self._schema.columns, is_float, strict=True)
        schema = replace(
            self._schema, columns=tuple(_to_float_type(kind) if convert else kind for kind, convert in pairs)
        )
        if self._exact is self._as_floats:
            return schema, self._exact
        return schema, np.where(is_float, self._as_floats, self._exact)


def _to_float_type(column_type: NumericColumn | CategoricalColumn) -> NumericColumn:
    """float32 is kept, since the precision can decide on which side of a discontinuity a value lies."""
    return NumericColumn(np.dtype(np.float32 if column_type.dtype == np.float32 else float))


class RowPaths:
    """Paths on which numbers move linearly, and everything else switches at the midpoint.

    Parameters
    ----------
    start, end : (paths,)
        Indices into `rows`.
    is_discrete : (paths, columns) or (columns,) of bool
        The numbers that switch too.
    """

    def __init__(self, rows: EncodedRows, start: Array, end: Array, is_discrete: Array) -> None:
        difference = rows.numbers[end] - rows.numbers[start]
        self._is_discrete = np.isnan(difference) | is_discrete
        self._velocity = np.where(self._is_discrete, 0, difference)
        #: (paths, columns) of bool, like `switches` and `is_binary`.
        self.moves = self._velocity != 0
        self._schema, points = rows.encode_as_floats(self.moves.any(axis=0))
        self._start = points[start]
        self._end = points[end]
        is_always_missing = np.isnan(self._start) & np.isnan(self._end)
        self.switches = self._is_discrete & (self._start != self._end) & ~is_always_missing
        self.is_binary = self.moves & is_binary(self._start) & is_binary(self._end)

    def build_rows(self, path: Array, times: Array) -> Rows:
        """Return the rows at `times`, (points, 1) or (points, columns). Times outside [0, 1] extrapolate."""
        points = interpolate_points(self._start, self._end, path, times, self._is_discrete)
        if times.min(initial=0) < 0 or times.max(initial=1) > 1:
            points += (times - times.clip(0, 1)) * self._velocity[path]
        return self._schema.decode(points)
