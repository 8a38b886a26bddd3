"""Implements `Explanation.importance`."""

from typing import Any

import numpy as np
import pandas as pd

from unifiedig._explanation.layouts import SparseLayout
from unifiedig._explanation.per_token import sum_output_tokens
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._inputs.alignment import align_rows
from unifiedig._ir import Array


def compute_importance(record: ExplanationRecord, weights: Any = None, by: Any = None) -> pd.Series | pd.DataFrame:
    """Compute each feature's weighted mean absolute attribution, sorted by its overall sum over the outputs."""
    record.check_not_empty("importance")
    if record.is_per_token:
        record = sum_output_tokens(record)
    weights = np.ones(record.row_count) if weights is None else _read_weights(record, weights)

    importance = record.layout.compute_importance(weights)
    order = np.argsort(-importance.sum(axis=1).to_numpy(), kind="stable")
    importance = importance.iloc[order].rename_axis("feature")
    if by is not None:
        return _compute_cohort_importance(record, weights, _read_column(record, by, "by"), importance.index)
    if not record.layout.output_shape:
        return importance[0].rename("importance")
    return importance.set_axis(record.output_names, axis=1)


def _compute_cohort_importance(
    record: ExplanationRecord, weights: Array, cohorts: pd.Series, features: pd.Index
) -> pd.DataFrame:
    """Compute the importance of `features` within each cohort. Rows with a missing label form one cohort."""
    codes, labels = cohorts.factorize(sort=True, use_na_sentinel=False)
    # A sparse feature that a cohort does not store is zero there. A token that it does not contain has no mean.
    fill_value = 0.0 if isinstance(record.layout, SparseLayout) else np.nan
    blocks = []
    for code, label in enumerate(labels):
        rows = np.flatnonzero(codes == code)
        if not weights[rows].any():
            raise ValueError(f"weights is 0 for every row of the cohort {label!r}; remove those rows.")
        block = record.layout.take_rows(rows).compute_importance(weights[rows])
        blocks.append(block.reindex(features, fill_value=fill_value).to_numpy())

    columns = labels.rename(cohorts.name)
    if record.layout.output_shape:
        columns = pd.MultiIndex.from_product([labels, record.output_names], names=[cohorts.name, "output"])
    return pd.DataFrame(np.hstack(blocks), index=features, columns=columns)


def _read_weights(record: ExplanationRecord, weights: Any) -> Array:
    column = _read_column(record, weights, "weights")
    try:
        array: Array = column.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"weights has dtype {column.dtype}; expected numbers.") from None
    if not (np.isfinite(array).all() and array.min() >= 0 and array.any()):
        raise ValueError(
            f"weights ranges from {array.min()} to {array.max()}; expected finite, nonnegative numbers, not all 0."
        )
    return array / array.max()


def _read_column(record: ExplanationRecord, values: Any, argument: str) -> pd.Series:
    """Return `values` with one entry for each row of `record`, in that order."""
    if isinstance(values, pd.Series):
        if record.index is None and not values.index.equals(record.row_labels):
            raise ValueError(
                f"{argument} has index labels, but X had none to match them with. Pass {argument}.to_numpy() to match "
                "by position."
            )
        values = align_rows(values, record.row_labels, argument, "the explanation")
    if np.shape(values) != (record.row_count,):
        raise ValueError(
            f"{argument} has shape {np.shape(values)}; expected ({record.row_count},), one value for each row, such as "
            "a column of X."
        )
    return pd.Series(values)
