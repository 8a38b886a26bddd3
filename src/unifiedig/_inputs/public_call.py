"""Verifies a translation against the call that the user makes, on the user's own container and dtypes.

`Verifier.predict` runs at every call, but it receives converted columns and may run a pipeline's steps one by one. The
public call shares none of that. It costs more than explaining a row, so it runs once for each schema of the input.
"""

import warnings
from collections.abc import Sequence
from threading import RLock
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import apply_column_names, get_dtypes, take_columns, take_rows
from unifiedig._inputs.containers import create_row_selector
from unifiedig._ir import EPS32, Array, Table, TableModel
from unifiedig._ir.arrays import has_single_precision, sample_indices

_SAMPLED_ROWS = 32
#: `warnings.catch_warnings` restores the process's filters, which is wrong if two threads overlap in it.
_WARNINGS_LOCK = RLock()


class PublicCallCheck:
    """Compares `model.verifier.predict` with `model.verifier.public_calls` on a sample of rows."""

    def __init__(self, model: TableModel) -> None:
        self._model = model
        self._verified_schemas: set[tuple[Any, ...]] = set()

    def verify(self, data: Any, table: Table, column_order: Array | None, argument: str) -> None:
        """Raise `RuntimeError` if the public call disagrees with the translation on some rows of `data`.

        Parameters
        ----------
        data
            What the user passed as `argument`.
        table
            The same rows, converted and in the model's column order.
        column_order : ndarray of shape (n_features,) or None
            The index in `data` of each column of `table`; None if they are in the same order.
        """
        if not self._model.verifier.public_calls:
            return
        schema = (argument, type(data), frozenset(get_dtypes(data if isinstance(data, pd.DataFrame) else table)))
        if schema in self._verified_schemas:
            return

        indices = sample_indices(table.shape[0], _SAMPLED_ROWS)
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            raw = self._predict_raw(take_rows(table, indices))
            if raw is None:
                return
            for rows in self._sample_inputs(data, table, column_order, indices):
                if self._compare_outputs(rows, raw, get_dtypes(table), argument):
                    break
        self._verified_schemas.add(schema)

    def _predict_raw(self, table: Table) -> Array | None:
        """Return the raw outputs; None for invalid rows, which the encoding reports with the column's name."""
        model = self._model
        try:
            return np.asarray(
                model.verifier.predict(model.preprocess.apply(table) if model.preprocess else table), float
            )
        except Exception:  # The model may run the user's code.
            return None

    def _sample_inputs(self, data: Any, table: Table, column_order: Array | None, indices: Array) -> Sequence[Any]:
        """Return the rows `indices` in the user's container, then converted, in case the library rejects the former."""
        model = self._model
        converted = take_rows(table, indices)
        if model.takes_documents:
            return [np.asarray(converted, object)[:, 0].tolist()]
        converted = apply_column_names(converted, model.feature_names)
        if not is_native_table(data) or tuple(data.shape) != table.shape:
            return [converted]
        rows = create_row_selector(data)(indices)
        if isinstance(rows, pd.DataFrame):
            rows = _replace_na_in_text(rows)
        if column_order is not None:
            rows = take_columns(rows, column_order) if isinstance(rows, pd.DataFrame) else converted
        return [rows, converted]

    def _compare_outputs(self, rows: Any, raw: Array, input_dtypes: set[Any], argument: str) -> bool:
        """Return True if a public call agrees with `raw`, and False if none takes `rows`; otherwise raise."""
        is_single = has_single_precision(input_dtypes)
        eps = max(self._model.outputs.eps, EPS32 if is_single else 0.0)
        mismatches = []
        for public_call in self._model.verifier.public_calls:
            try:
                mismatch = public_call.measure_mismatch(rows, raw, eps)
            except Exception:  # Libraries take fewer containers and dtypes than the explainer does.
                continue
            if mismatch == 0:
                return True
            if mismatch is not None:
                mismatches.append(f"{public_call.name} on {argument} by {mismatch:.3g}")
        if mismatches:
            raise RuntimeError(
                f"The output that would be explained differs from the model's own {mismatches[0]}. If the model was "
                "changed after the explainer was built, build a new explainer. If a step depends on dtypes, pass a "
                "function that casts the rows and calls the model, with fallback='black_box'. Otherwise please "
                "report it."
            )
        return False


def is_native_table(data: Any) -> bool:
    """Return whether `data` is an array or a frame, which a library can take as it is."""
    if isinstance(data, pd.DataFrame) or type(data) is np.ndarray or sparse.issparse(data):
        return True
    return type(data) is not dict and isinstance(nw.from_native(data, pass_through=True), nw.DataFrame)


def _replace_na_in_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with NaN for `pd.NA` in text columns. scikit-learn would take `pd.NA` for an unknown category."""
    for index, (_, column) in enumerate(frame.items()):
        is_text = column.dtype.kind in "OU" and not isinstance(column.dtype, pd.CategoricalDtype)
        if is_text and any(value is pd.NA for value in column):
            values = [np.nan if value is pd.NA else value for value in column]
            frame.isetitem(index, pd.Series(values, frame.index, object))
    return frame
