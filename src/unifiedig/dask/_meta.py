"""Infers the columns and dtypes of the result without computing X."""

from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._binding import Binding
from unifiedig._engine.scales import get_output_labels
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._inputs.columns import take_columns, take_rows
from unifiedig._ir import CallArguments, Outputs
from unifiedig._networks.text import BoundTextModel
from unifiedig.dask._partitions import restore_rows
from unifiedig.dask._tasks import TaskConfig, export_frame, select_paired_baselines


def infer_meta(explainer: Any, frame: Any, collections: dict[str, Any], config: TaskConfig) -> pd.DataFrame:
    """Return an empty frame with the result's columns and dtypes, by explaining one row."""
    binding = explainer._binding
    if binding.options.n_baselines is not None:
        # Without the record of their selection, the baselines give no background_error warning about this one row.
        explainer = copy(explainer)
        explainer._binding = Binding(binding._model, binding.background, None, binding.options)
    if isinstance(explainer._binding.bound_model, BoundTextModel):
        # A placeholder text would lack a mask token, or the answer to its question.
        row = frame.head(1, npartitions=-1)
        arguments = {name: collection.head(1, npartitions=-1) for name, collection in collections.items()}
    else:
        explainer, row = _create_placeholder_row(explainer, frame, config)
        arguments = {
            name: _create_placeholder_argument(name, explainer._binding.create_request(row, CallArguments()).outputs)
            for name in collections
        }
    explanation = explainer(row, **config.scalar_arguments, **arguments)
    return export_frame(explanation, None, config).iloc[:0].set_axis(frame._meta.index)


def _create_placeholder_row(explainer: Any, frame: Any, config: TaskConfig) -> tuple[Any, Any]:
    """Return an explainer and one row that it accepts. This validates the columns of X without computing X."""
    is_paired = explainer._binding.options.paired
    if is_paired:
        explainer = select_paired_baselines(explainer, np.arange(1), None)
    bound_model = explainer._binding.bound_model
    meta_row = restore_rows(frame._meta_nonempty.iloc[:1], config.row_shape)
    row = meta_row
    if isinstance(bound_model, BoundTableModel):
        # Dask's placeholder values may be invalid for the model, so use a baseline in the column order of X.
        row = take_rows(bound_model.align_columns(bound_model.table, "background")[0], slice(1))
        if not bound_model.model.takes_documents:
            order = bound_model.align_columns(meta_row, "X")[1]
            if order is not None:
                row = take_columns(row, np.argsort(order))
            if config.row_shape is None:
                row = pd.DataFrame(row).set_axis(meta_row.columns, axis=1)
    if is_paired and config.row_shape is None:
        row = row.set_axis(explainer.background.rows.index)
    return explainer, row


def _create_placeholder_argument(name: str, outputs: Outputs) -> Any:
    """Return a valid one-row value of the argument called `name`."""
    if name == "offset":
        return 0
    if name == "y" and (outputs.kind == "regression" or outputs.is_multilabel):
        return np.zeros((1, outputs.output_count))
    return [get_output_labels(outputs)[0]]
