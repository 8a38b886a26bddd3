"""A black box as a function of encoded points, verified against its outputs on the user's own rows and dtypes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from unifiedig._adapters.fallbacks.comparison import compare_outputs, compute_magnitude, select_dtype_rtol
from unifiedig._adapters.fallbacks.outputs import infer_outputs, probe_outputs
from unifiedig._adapters.fallbacks.predictor import Predictor
from unifiedig._inputs.columns import take_rows, to_float_matrix
from unifiedig._inputs.schema import TableSchema
from unifiedig._inputs.schema.container import split_columns
from unifiedig._inputs.steps.row_independence import RowCheck
from unifiedig._inputs.steps.rows import sample_rows
from unifiedig._ir import EPS32, Array, ColumnError, Outputs, Table, iter_chunks, to_dense
from unifiedig._ir.memory import compute_batch_size


@dataclass(frozen=True)
class EncodedPredictor:
    """Calls a model on decoded points.

    Integer columns are passed as floats, so that they can be interpolated. They are rounded instead on the paths to a
    row if the model's output at that row, or at any baseline, differs on floats from that on the user's dtypes.
    """

    predictor: Predictor
    #: Decodes integer columns as floats.
    schema: TableSchema
    #: Decodes integer columns as integers.
    integer_schema: TableSchema
    outputs: Outputs
    #: (baselines, columns), encoded.
    baselines: Array
    #: The largest absolute output on a sample of the background, and the relative tolerance for its dtypes.
    magnitude: float
    rtol: float
    row_check: RowCheck | None = None
    #: Whether `integer_schema` is used: one value for all paths, or (rows of X,).
    needs_integers: Array | bool = False

    @classmethod
    def from_background(
        cls, predictor: Predictor, schema: TableSchema, table: Table, original: Any, column_order: Array | None
    ) -> Self:
        """Probe the model on the background: `original` is the user's object and `table` its validated copy."""
        baselines = _encode(schema, table)
        integer_schema = schema.round_columns(schema.is_integer)
        points = _pad_rows(sample_rows(baselines))
        results = predictor.run_trial(integer_schema.decode(points), "the background")
        probed_schema = integer_schema
        if schema.is_integer.any() and predictor.try_predict(schema.decode(points)) is not None:
            # Arithmetic on integer columns returns integers, which are not class labels.
            results = predictor.run_trial(schema.decode(points), "the background")
            probed_schema = schema
        probe = partial(probe_outputs, partial(_predict, predictor, probed_schema), points, ~schema.is_categorical)
        # Whatever dtype it returns, the model may have computed in single precision.
        outputs = replace(infer_outputs(predictor, results, probe), eps=EPS32)

        unverified = cls(
            predictor,
            schema,
            integer_schema,
            outputs,
            baselines,
            compute_magnitude(results),
            select_dtype_rtol(table),
            needs_integers=probed_schema is not schema and bool(schema.is_integer.any()),
        )
        needs_integers, _ = unverified._verify_rows(table, original, column_order, "background")
        verified = replace(unverified, needs_integers=bool(needs_integers.any()))
        return replace(verified, row_check=predictor.build_row_check(verified.predict_table).bind(table))

    def bind_rows(self, table: Table, original: Any, column_order: Array | None) -> tuple[Self, Array]:
        """Return a predictor for the paths to the rows of X, and the outputs at those rows, (rows, outputs)."""
        schema = self.schema.extend(table)
        bound = replace(
            self,
            schema=schema,
            integer_schema=schema.round_columns(self._select_integer_columns(table)),
            rtol=max(self.rtol, select_dtype_rtol(table)),
        )
        needs_integers, outputs = bound._verify_rows(table, original, column_order, "X")
        self._check_row_independence(table)
        if needs_integers.all() or not needs_integers.any():
            return replace(bound, needs_integers=bool(needs_integers[0])), outputs
        return replace(bound, needs_integers=needs_integers), outputs

    def encode(self, table: Table) -> Array:
        return _encode(self.schema, table)

    def predict(self, points: Array, row_ids: Array | None = None) -> Array:
        """Return (points, outputs). `row_ids` gives the row of X to which each point's path leads."""
        if isinstance(self.needs_integers, bool):
            return _predict(self.predictor, self.integer_schema if self.needs_integers else self.schema, points)
        if row_ids is None:
            return _predict(self.predictor, self.schema, points)
        outputs = np.empty((len(points), self.outputs.output_count))
        is_rounded = self.needs_integers[row_ids]
        for schema, mask in (self.integer_schema, is_rounded), (self.schema, ~is_rounded):
            if mask.any():
                outputs[mask] = _predict(self.predictor, schema, points[mask])
        return outputs

    def predict_table(self, table: Table) -> Array:
        """Return (rows, outputs) for rows with any categories, in the dtypes that the background needs."""
        if self.row_check is not None:
            self.row_check(table)
        schema = (self.integer_schema if self.needs_integers is True else self.schema).extend(table)
        return _predict(self.predictor, schema, _encode(schema, table))

    def _check_row_independence(self, table: Table) -> None:
        (self.row_check or self.predictor.build_row_check(self.predict_table).bind(table))(table)

    def _select_integer_columns(self, table: Table) -> Array:
        """Return the mask of the columns that are integers in the background, or in X and losslessly in both."""
        is_integer_in_rows = np.array([column.dtype.kind in "iu" for column in split_columns(table[:1])])
        is_added = is_integer_in_rows & ~self.schema.is_integer & ~self.schema.is_categorical
        if not is_added.any():
            return self.schema.is_integer
        is_added &= (self.baselines == np.rint(self.baselines)).all(axis=0)
        is_rounded = self.schema.is_integer | is_added
        points = sample_rows(self.baselines)
        integer_outputs = self._try_predict(self.schema.round_columns(is_rounded), points)
        is_same = integer_outputs is not None and self._compare(integer_outputs, self.predict(points)).all()
        return is_rounded if is_same else self.schema.is_integer

    def _verify_rows(self, table: Table, original: Any, column_order: Array | None, name: str) -> tuple[Array, Array]:
        """Return which rows need integers, (rows,), and the outputs, (rows, outputs). `name` is the argument's."""
        masks = []
        outputs = []
        for rows in iter_chunks(table.shape[0], compute_batch_size(table.shape[1])):
            batch = take_rows(table, rows)
            user_rows = self.schema.container.copy_rows(original, rows, column_order)
            # The model may reject dtypes that the background does not have. The background's dtypes then decide.
            expected = None if user_rows is None else self.predictor.try_predict(user_rows)
            if expected is not None and expected.shape != (batch.shape[0], self.outputs.output_count):
                expected = None
            needs_integers, actual = self._select_dtypes(self.encode(batch), expected)
            if expected is not None and not (is_same := self._compare(actual, expected)).all():
                self._check_row_independence(batch)
                row = int(is_same.argmin())
                raise ValueError(
                    f"This {self.predictor.name} returns {expected[row]} for row {rows.start + row} of {name}, but "
                    f"{actual[row]} for the same values in the background's dtypes and with a default index. Cast X "
                    "and background to the same dtypes, move anything that the model reads from the index to a "
                    "column, and list integers above 2**53 in categorical_features."
                )
            masks.append(needs_integers)
            outputs.append(actual)
        return np.concatenate(masks), np.concatenate(outputs)

    def _select_dtypes(self, points: Array, expected: Array | None) -> tuple[Array, Array]:
        """Return which `points` need integers to reproduce the `expected` outputs, and the outputs in those dtypes."""
        if not self.integer_schema.is_integer.any():
            return np.zeros(len(points), bool), _predict(self.predictor, self.schema, points)
        is_representable = self.integer_schema.can_represent(points)
        is_integer_row = is_representable.all(axis=1)
        float_outputs = None if self.needs_integers else self._try_predict(self.schema, points)
        if float_outputs is None:
            if not is_integer_row.all():
                row, column = np.argwhere(~is_representable)[0]
                raise ColumnError(
                    int(column),
                    f"contains {points[row, column]}; expected integers, since the model requires dtype "
                    f"{self.integer_schema.columns[column].dtype}.",
                )
            return is_integer_row, _predict(self.predictor, self.integer_schema, points)

        is_candidate = is_integer_row if expected is None else is_integer_row & ~self._compare(float_outputs, expected)
        needs_integers = np.zeros(len(points), bool)
        integer_outputs = self._try_predict(self.integer_schema, points[is_candidate]) if is_candidate.any() else None
        if integer_outputs is not None:
            differs = ~self._compare(float_outputs[is_candidate], integer_outputs)
            needs_integers[is_candidate] = differs
            float_outputs[needs_integers] = integer_outputs[differs]
        return needs_integers, float_outputs

    def _try_predict(self, schema: TableSchema, points: Array) -> Array | None:
        outputs = self.predictor.try_predict(schema.decode(_pad_rows(points)))
        return None if outputs is None else outputs[: len(points)]

    def _compare(self, actual: Array, expected: Array) -> Array:
        return compare_outputs(actual, expected, self.rtol, self.magnitude)


def _encode(schema: TableSchema, table: Table) -> Array:
    """Return the encoded table; an infinite value raises `ColumnError`."""
    return to_dense(to_float_matrix(schema.encode(table), missing=True))


def _predict(predictor: Predictor, schema: TableSchema, points: Array) -> Array:
    return predictor.predict_matrix(schema.decode(_pad_rows(points)))[: len(points)]


def _pad_rows(points: Array) -> Array:
    """Repeat the last row until the row count is neither 1 nor the column count.

    Code that squeezes its result fails on one row, and on a square table a function of a single row would pass.
    """
    while len(points) in (1, points.shape[1]):
        points = np.vstack([points, points[-1:]])
    return points
