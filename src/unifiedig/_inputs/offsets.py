"""Adds a per-row offset to a model's scores before its link function."""

from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.arguments import order_output_columns
from unifiedig._ir import Array, Function, Table, TableModel, format_names
from unifiedig._ir.functions.affine import Identity
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.shift import RowShift
from unifiedig._ir.model import Offset


def get_offset(model: TableModel) -> Offset:
    if model.offset is None:
        raise ValueError(
            "offset was given, but this model takes none; leave it out. It is for a model whose own library adds one "
            "to its score (XGBoost's base_margin, LightGBM's init_score, a CatBoost pool's baseline, statsmodels' "
            "offset), alone, at the end of a pipeline or inside a search."
        )
    return model.offset


def check_offset_is_optional(model: TableModel) -> None:
    """Raise if the model was fitted with an offset, so that a call without one would explain another quantity."""
    if model.offset is not None and model.offset.is_required:
        raise ValueError(
            "offset is None, but this model was fitted with an offset or exposure. Pass each row's offset, or "
            "offset=np.log(exposure) for an exposure. To explain the rate per unit of exposure, pass offset=0."
        )


def read_offsets(user_input: Any, model: TableModel, n_rows: int, labels: pd.Index | None) -> Array:
    """Validate `user_input` and return offsets of shape (n_rows, scores).

    A scalar is broadcast to all rows. `labels` are the index labels of X, for error messages.
    """
    score_count = get_offset(model).link.n_inputs
    offsets = _to_float_offsets(order_output_columns(user_input, model.outputs.labels))
    if offsets.ndim == 0:
        offsets = np.full((n_rows, score_count), offsets)
    is_flat = offsets.shape == (n_rows * score_count,) and 1 in (n_rows, score_count)
    if not (is_flat or offsets.shape == (n_rows, score_count)):
        expected = (
            f"({n_rows},): one number"
            if score_count == 1
            else f"({n_rows}, {score_count}): one number for each output,"
        )
        raise ValueError(f"offset has shape {offsets.shape} but needs {expected} for each row of X.")
    offsets = offsets.reshape(n_rows, score_count)
    invalid_rows = np.flatnonzero(~np.isfinite(offsets).all(axis=1))
    if len(invalid_rows):
        rows = invalid_rows if labels is None else labels[invalid_rows]
        raise ValueError(
            f"offset is missing or infinite for these rows of X: {format_names(rows.tolist())}. Drop them; the "
            "logarithm of "
            "an exposure of zero is infinite."
        )
    return offsets


def _to_float_offsets(user_input: Any) -> Array:
    try:
        values = (
            np.ma.filled(user_input.astype(float), np.nan) if np.ma.is_masked(user_input) else np.asarray(user_input)
        )
        if values.dtype == object:
            values = np.array(np.where(pd.isna(values), np.nan, values).tolist())
        return values.astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError("offset must contain real numbers, one for each row of X.") from error


class OffsetModel:
    """A model with the `offsets`, (rows, scores), of one call.

    `function` is the model's function, which ends in the link. `baseline_scores` is (baselines, scores).
    """

    def __init__(self, model: TableModel, offsets: Array, function: Function, baseline_scores: Array) -> None:
        offset = self._offset = get_offset(model)
        assert model.verifier.predict_with_offset is not None
        self._predict_with_offset = model.verifier.predict_with_offset
        self._offsets = offsets.astype(offset.dtype).astype(float)
        self._baseline_scores = baseline_scores
        stages = get_stages(function)
        link = () if isinstance(offset.link, Identity) else get_stages(offset.link)
        link_start = len(stages) - len(link)
        if stages[link_start:] != link:
            raise ValueError(
                "offset cannot be applied to this model, since its scores are not separate from its link. Explain the "
                "final estimator alone, on the output of the steps before it."
            )
        self.function = chain(*stages[:link_start], RowShift(self._offsets - offset.replaced_bias), *link)

    def predict(self, table: Table, row_ids: Array) -> Array:
        with np.errstate(over="ignore"):
            return _require_finite(self._predict_with_offset(table, self._offsets[row_ids]), row_ids)

    def compute_baseline_outputs(self, row_ids: Array, paired_indices: Array | None) -> Array:
        """Return the outputs at the baselines under each row's offset, (rows, baselines, outputs).

        With paired baselines, `paired_indices` are their indices in the background, in row-major order.
        """
        scores = self._baseline_scores
        if paired_indices is not None:
            scores = scores[paired_indices].reshape(len(row_ids), -1, scores.shape[1])
        shifted = scores + self._offsets[row_ids, None]
        with np.errstate(over="ignore"):
            outputs = self._offset.link(shifted.reshape(-1, shifted.shape[2]))
        return _require_finite(outputs.reshape(*shifted.shape[:2], -1), row_ids)


def _require_finite(outputs: Array, row_ids: Array) -> Array:
    is_finite = np.isfinite(outputs).reshape(len(row_ids), -1).all(axis=1)
    if not is_finite.all():
        raise ValueError(
            f"With its offset, the model's output is not finite for row {row_ids[is_finite.argmin()]} of X. An offset "
            "is added before the link, so pass the logarithm of an exposure."
        )
    return outputs
