"""CatBoost's models."""

import json
from dataclasses import replace
from functools import partial

import catboost
import numpy as np
import pandas as pd
from scipy.special import logit

from unifiedig._adapters.catboost.categories import hash_categories, to_category_column
from unifiedig._adapters.catboost.flatbuffers import read_serialized_model
from unifiedig._adapters.catboost.model import SplitTable, read_trees
from unifiedig._adapters.catboost.pool import convert_pool
from unifiedig._inputs.booster_input import is_short_frame
from unifiedig._inputs.category_codes import encode_table, select_thread_count
from unifiedig._inputs.columns import iterate_columns
from unifiedig._inputs.native_input import ensure_numeric, to_native_input
from unifiedig._ir import (
    AdapterContext,
    Array,
    Encoding,
    Function,
    Outputs,
    Points,
    RejectedModelError,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
    to_dense,
)
from unifiedig._ir.functions.affine import Identity, make_scaling
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.functions.elementwise import EXP, Elementwise
from unifiedig._ir.model import Offset

#: The link from the raw score to `CatBoostRegressor.predict`, by prediction type.
_LINKS: dict[str, Function] = {
    "Exponent": Elementwise(EXP, 1),
    "RMSEWithUncertainty": concat([Identity(1), chain(make_scaling(2.0, 0.0, 1), Elementwise(EXP, 1))]),
}
_CLASSIFICATION_LOSSES = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_MULTILABEL_LOSSES = ("MultiLogloss", "MultiCrossEntropy")
_CUSTOM_OBJECTIVE_PREFIX = "PythonUserDefined"


def _translate_model(model: catboost.CatBoost, context: AdapterContext) -> TableModel:
    _require_supported(model)
    serialized = read_serialized_model(model)
    splits = SplitTable(serialized)
    trees = read_trees(serialized, splits, *model.get_scale_and_bias())
    outputs = _describe_outputs(model, trees.n_outputs, context)
    default_prediction_type = (
        model._get_default_prediction_type() if isinstance(model, catboost.CatBoostRegressor) else "RawFormulaVal"
    )
    link = _LINKS.get(default_prediction_type, Identity(trees.n_outputs))
    categorical = model.get_cat_feature_indices()
    encoders = dict.fromkeys(categorical, hash_categories)

    def encode_rows(table: Table) -> Points:
        return Points(splits.compute_columns(encode_table(to_dense(table) if encoders else table, encoders)))

    names = tuple(model.feature_names_)

    def call_library(prediction_type: str, table: Table, baseline: Array | None = None) -> Array:
        thread_count = select_thread_count(context.options, table.shape[0]) or -1
        pool = catboost.Pool(
            _to_catboost_input(table, categorical),
            cat_features=categorical or None,
            feature_names=list(names),
            baseline=baseline,
            thread_count=thread_count,
        )
        result = catboost.CatBoost.predict(model, pool, prediction_type, thread_count=thread_count, verbose=False)
        return result.reshape(table.shape[0], -1)

    verifier = Verifier(
        partial(call_library, default_prediction_type),
        partial(call_library, "Probability") if outputs.kind != "regression" else None,
        predict_scores=partial(call_library, "RawFormulaVal"),
        predict_with_offset=partial(call_library, default_prediction_type),
    )
    source = np.array(splits.source)
    return TableModel(
        chain(trees, link),
        Encoding(encode_rows, source, np.isin(source, categorical)),
        verifier,
        outputs,
        len(names),
        names if serialized.has_feature_names else None,
        offset=None if context.method else Offset(link, dtype=np.float32),
    )


def _require_supported(model: catboost.CatBoost) -> None:
    name = type(model).__name__
    if not model.is_fitted():
        raise ValueError(f"model is an unfitted {name}; call its fit method before explaining it.")
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise RejectedModelError(
            f"This {name} has text or embedding features, which the exact tree solver cannot interpolate. "
            "For exact values, convert them to numeric columns before fitting."
        )


def _describe_outputs(model: catboost.CatBoost, output_count: int, context: AdapterContext) -> Outputs:
    loss = json.loads(model.get_metadata().get("params", "{}")).get("loss_function", {}).get("type")
    if loss in _MULTILABEL_LOSSES:
        names = tuple(np.asarray(model.classes_).tolist())
        is_named = output_count > 1 and any(isinstance(name, str) for name in names)
        return Outputs("label_scores" if output_count > 1 else "scores", output_count, names if is_named else None)
    # A plain `CatBoost` with a custom objective does not record what its scores are, so the options decide.
    is_undeclared = type(model) is catboost.CatBoost and str(loss).startswith(_CUSTOM_OBJECTIVE_PREFIX)
    is_classifier = loss in _CLASSIFICATION_LOSSES or isinstance(model, catboost.CatBoostClassifier)
    if not is_classifier and not (is_undeclared and context.options.resolved_output_kind == "classification"):
        return Outputs("regression", output_count)
    labels = tuple(np.asarray(model.classes_).tolist()) or None
    if labels and len(labels) != max(output_count, 2):
        raise UnsupportedModelError(
            f"This {type(model).__name__} gives some classes a score of minus infinity, since they were absent in "
            "training. Refit it without classes_count."
        )
    outputs = Outputs("scores", output_count, labels)
    if loss == "MultiClassOneVsAll":
        return replace(outputs, is_one_vs_all=True)
    if output_count == 1 and (threshold := model.get_metadata().get("binclass_probability_threshold")):
        return replace(outputs, predict_class=lambda scores: (scores[:, 0] > logit(float(threshold))).astype(int))
    return outputs


def _to_catboost_input(table: Table, categorical: list[int]) -> Table:
    """Convert `table` to the dtypes and memory layout that `catboost.Pool` expects."""
    if categorical and is_short_frame(table):
        return _to_object_array(table, categorical)
    rows = to_native_input(to_dense(table) if categorical else table, dict.fromkeys(categorical, to_category_column))
    if isinstance(rows, np.ndarray):
        with np.errstate(over="ignore"):
            return np.asfortranarray(rows, np.float32)  # CatBoost copies other layouts element by element.
    return rows


def _to_object_array(frame: pd.DataFrame, categorical: list[int]) -> Array:
    """Return the values of `frame`, which CatBoost reads ten times as fast from an array if the rows are few."""
    rows = np.empty(frame.shape, object)
    with np.errstate(over="ignore"):
        for j, column in enumerate(iterate_columns(frame)):
            if j in categorical:
                rows[:, j] = list(to_category_column(column, j))
            else:
                rows[:, j] = ensure_numeric(column, j).astype(np.float32)
    return rows


ADAPTERS = dict.fromkeys(["CatBoost", "CatBoostRegressor", "CatBoostClassifier", "CatBoostRanker"], _translate_model)
DATASETS = {"Pool": convert_pool}
