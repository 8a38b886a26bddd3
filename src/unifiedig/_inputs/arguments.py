"""Aligns the per-row arguments of a call (`y`, `target`, `versus`, `offset`) with X and with the model's outputs."""

from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd

from unifiedig._inputs.alignment import align_rows
from unifiedig._ir.arrays import to_host


def align_argument(value: Any, argument: str, X: Any, row_labels: pd.Index | None) -> Any:
    """Return `value` in host memory and, if it is a pandas object, in the order of `row_labels`.

    Parameters
    ----------
    value
        What the user passed as `argument`.
    X
        The rows to explain.
    row_labels : pandas.Index or None
        The index labels of the rows of `X`. If None, `value` is matched by position.
    """
    is_single_row = isinstance(X, pd.Series) and row_labels is not None and not row_labels.equals(X.index)
    if is_single_row and isinstance(value, pd.Series) and X.name not in value.index:
        if value.name == X.name:
            # The same row of another frame: its index names outputs.
            return value.to_frame().T
        if value.index.equals(X.index):
            return value
    return to_host(align_rows(value, row_labels, argument, "X"))


def order_output_columns(value: Any, output_labels: tuple[Any, ...] | None) -> Any:
    """Return a frame whose columns are named for the outputs as an array in their order; any other value unchanged."""
    frame = nw.from_native(value, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return value
    column_indices = {str(name): index for index, name in enumerate(frame.columns)}
    expected = [str(label) for label in output_labels or range(len(column_indices))]
    if column_indices.keys() != set(expected):
        return value
    return frame.to_numpy()[:, [column_indices[name] for name in expected]]
