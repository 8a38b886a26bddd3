"""Columns that a library accepts in a frame without reading them, such as the `qid` of an `XGBRanker`."""

from dataclasses import replace

import numpy as np

from unifiedig._inputs.columns import take_columns
from unifiedig._inputs.compose import select_input_columns
from unifiedig._ir import Table, TableModel
from unifiedig._ir.model import PipelinePrediction


def append_ignored_columns(model: TableModel, names: tuple[str, ...] | None) -> TableModel:
    """Return the model on a table that ends in those of `model.ignored_columns` that are among `names`."""
    ignored = tuple(name for name in model.ignored_columns if name in (names or ()))
    if not ignored or model.feature_names is None:
        return model

    def drop_ignored(table: Table) -> Table:
        return take_columns(table, slice(model.n_features))

    return replace(
        model,
        encoding=select_input_columns(model.encoding, np.arange(model.n_features), drop_ignored),
        verifier=model.verifier.prepend_steps(PipelinePrediction(drop_ignored, model.verifier.predict)),
        n_features=model.n_features + len(ignored),
        feature_names=model.feature_names + ignored,
        ignored_columns=(),
    )
