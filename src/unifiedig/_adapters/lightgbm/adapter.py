"""LightGBM's boosters and their scikit-learn wrappers."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor

from unifiedig._adapters.class_links import TO_BOTH_CLASSES, attach_probability_link
from unifiedig._adapters.lightgbm.model import (
    ZERO_THRESHOLD,
    ModelText,
    count_averaged_rounds,
    parse_model_text,
    read_forest,
)
from unifiedig._adapters.sklearn.fitted import get_class_labels, require_fitted
from unifiedig._inputs.booster_input import BoosterInput, BoosterReader
from unifiedig._inputs.category_codes import (
    UNLISTED_CODE,
    CategoryEncoder,
    FittedCategoryEncoder,
    build_passthrough_encoders,
    find_category_columns,
    get_code_sources,
    has_raw_categories,
    mark_recoded_columns,
    read_encoded_table,
    select_thread_count,
    take_dense_columns,
)
from unifiedig._inputs.columns import NUMERIC_KINDS, iterate_columns
from unifiedig._ir import (
    AdapterContext,
    Array,
    Column,
    ColumnError,
    Encoding,
    Function,
    Matrix,
    Outputs,
    Points,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
)
from unifiedig._ir.functions.affine import Identity, make_scaling
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, SOFTPLUS, Elementwise, ScalarFunction
from unifiedig._ir.functions.links import SIGNED_SQUARE
from unifiedig._ir.model import Offset

_IDENTITY_OBJECTIVES = "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom"
_CATEGORY_DTYPE_HINT = "Give the category dtype to exactly the columns that had it in training."
_CLASSIFICATION_OBJECTIVES = ("binary", "multiclass", "multiclassova")
#: Objectives whose raw scores are logits. A custom one is assumed to be, as it has no probabilities to check.
_LOGIT_OBJECTIVES = ("binary", "multiclass", "cross_entropy", "custom")
#: The function from raw score to prediction, by objective.
_LINKS: dict[str, ScalarFunction | None] = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES.split()),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], EXP),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], SIGMOID),
    "cross_entropy_lambda": SOFTPLUS,
}


def _translate_model(model: lightgbm.LGBMModel | lightgbm.Booster, context: AdapterContext) -> TableModel:
    if not isinstance(model, lightgbm.Booster):
        require_fitted(model)
        _reject_early_stop(model)
    booster = getattr(model, "booster_", model)
    text = parse_model_text(booster.model_to_string())
    if not text.trees:
        raise ValueError("model is a Booster without trees; train it before explaining it.")
    full_forest, zero_is_missing = read_forest(text)
    forest, used_columns = full_forest.drop_unused_columns()
    outputs, link = _describe_outputs(model, text, forest.n_outputs, context)
    declared = _read_categorical_mask(text, full_forest.n_inputs)
    reader = _LightGBMReader(booster.pandas_categorical, declared)
    categorical = declared[used_columns]
    code_sources = get_code_sources(used_columns, categorical)
    is_margin = outputs.kind == "scores"
    divisor = count_averaged_rounds(text) if is_margin and context.method != "decision_function" else 1

    def encode_rows(table: Table) -> Points:
        matrix, recoded = reader(table)
        values = take_dense_columns(matrix, used_columns)
        # With `zero_as_missing`, zero is missing at a path's endpoints. An interior zero is one point and contributes
        # nothing.
        if zero_is_missing:
            values[(np.abs(values) <= ZERO_THRESHOLD) & ~categorical] = np.nan
        if raw_columns := [column for column, source in code_sources.items() if source not in recoded]:
            codes = np.trunc(values[:, raw_columns])
            values[:, raw_columns] = np.where(codes < 0, UNLISTED_CODE, np.minimum(np.abs(codes), UNLISTED_CODE))
        # Ordered categories get numeric splits, and only the frame shows which they are.
        return mark_recoded_columns(values, used_columns, categorical, recoded)

    def bind_encoder(background: Table) -> Callable[[Table], Points]:
        reader.bind(background)
        return encode_rows

    def predict_rows(rows: Table, *, raw_score: bool) -> Array:
        thread_count = select_thread_count(context.options, rows.shape[0]) or 0
        return booster.predict(rows, raw_score=raw_score, num_threads=thread_count).reshape(rows.shape[0], -1)

    booster_input = BoosterInput(partial(predict_rows, raw_score=True))

    def call_library(table: Table, *, raw_score: bool) -> Array:
        return predict_rows(booster_input.convert_table(reader.read_table(table)), raw_score=raw_score)

    def predict_proba(table: Table) -> Array:
        predicted = call_library(table, raw_score=False)
        return TO_BOTH_CLASSES(predicted) if outputs.output_count == 1 else predicted

    # `predict` takes no `init_score`, so users add it to the raw score. Random-forest mode cannot be fitted with one.
    scores = partial(call_library, raw_score=True)
    verifier = Verifier(
        lambda table: call_library(table, raw_score=is_margin) / divisor,
        predict_proba if is_margin and _get_objective(text)[0] != "custom" else None,
        predict_scores=scores,
        predict_with_offset=lambda table, offsets: link(scores(table) + offsets),
    )
    names = tuple(booster.feature_name())
    is_unnamed = names == tuple(f"Column_{j}" for j in range(len(names)))
    return TableModel(
        chain(forest, link),
        Encoding(encode_rows, used_columns, categorical, binder=bind_encoder if booster.pandas_categorical else None),
        verifier,
        outputs,
        len(names),
        None if is_unnamed else names,
        _normalize_feature_name,
        offset=None if context.method or "average_output" in text.header else Offset(link),
    )


def _normalize_feature_name(name: str) -> str:
    return name.replace(" ", "_")


def _describe_outputs(
    model: lightgbm.LGBMModel | lightgbm.Booster, text: ModelText, output_count: int, context: AdapterContext
) -> tuple[Outputs, Function]:
    """Return the explained outputs and the link from the forest's raw scores to them."""
    objective, *settings = _get_objective(text)
    slope = next(
        (float(setting.removeprefix("sigmoid:")) for setting in settings if setting.startswith("sigmoid:")), 1.0
    )
    is_native = isinstance(model, lightgbm.Booster)
    is_classification = _is_native_classifier(objective, context) if is_native else is_classifier(model)
    if objective not in _LINKS and not (is_classification and objective in _CLASSIFICATION_OBJECTIVES):
        raise UnsupportedModelError(
            f"The objective {objective!r} of this {type(model).__name__} is not supported. "
            "Pass fallback='tree_numeric' to locate its discontinuities numerically."
        )
    scalar_function = _LINKS.get(objective) or (SIGNED_SQUARE if "sqrt" in settings else None)
    link = Elementwise(scalar_function, output_count) if scalar_function else Identity(output_count)
    if not is_classification:
        return Outputs("regression", output_count), chain(_build_scaling(slope, output_count), link)

    # In random-forest mode, `decision_function` is the sum of the trees whose mean is behind the probabilities.
    round_count = count_averaged_rounds(text) if context.method == "decision_function" else 1
    logits = _build_scaling(slope / round_count, output_count)
    outputs = Outputs("scores", output_count, None if is_native else get_class_labels(model))
    if objective == "multiclassova":
        outputs = replace(outputs, logits=logits, is_one_vs_all=True)
    elif objective not in _LOGIT_OBJECTIVES:
        outputs = attach_probability_link(outputs, chain(logits, link))
    elif not isinstance(logits, Identity):
        outputs = replace(outputs, logits=logits)
    return outputs, _build_scaling(round_count, output_count)


def _get_objective(text: ModelText) -> list[str]:
    """Return the objective's name, followed by its settings."""
    return text.header.get("objective", "custom").split()


def _is_native_classifier(objective: str, context: AdapterContext) -> bool:
    """Return whether a `Booster` classifies. If its objective leaves that open, the options decide."""
    return objective in _CLASSIFICATION_OBJECTIVES or (
        objective in _LOGIT_OBJECTIVES and context.options.resolved_output_kind == "classification"
    )


def _build_scaling(factor: float, output_count: int) -> Function:
    return Identity(output_count) if factor == 1 else make_scaling(factor, 0.0, output_count)


def _reject_early_stop(model: lightgbm.LGBMModel | lightgbm.Booster) -> None:
    """Raise if `pred_early_stop` is set. The wrapper passes it to every prediction; regression objectives ignore it."""
    if str(model.get_params().get("pred_early_stop")).lower() in ("true", "+") and not is_regressor(model):
        raise UnsupportedModelError(
            f"With pred_early_stop, this {type(model).__name__} stops adding trees at a point that depends on the row, "
            "so it is not a sum of trees. Call set_params(pred_early_stop=False), which needs no refit."
        )


def _read_categorical_mask(text: ModelText, n_features: int) -> Array:
    """Return a mask (features,) of the features declared categorical.

    `feature_infos` lists the codes of a categorical feature, but is "none" for a feature unused in training.
    """
    declared = np.array([info != "none" and info[0] != "[" for info in text.header["feature_infos"].split()])
    if match := re.search(r"^\[categorical_feature: (\d+(?:,\d+)*)\]$", text.parameters, re.MULTILINE):
        declared |= np.isin(np.arange(n_features), np.array(match[1].split(","), int))
    return declared


class _LightGBMReader(BoosterReader):
    """Converts a table to the matrix that LightGBM predicts on.

    The model stores the categories of each category column, but not the column indices. These are inferred from
    the dtypes of the background, in `bind`. `pandas_categorical` is None, not an empty list, if the
    model was not fitted on a data frame.
    """

    def __init__(self, fitted_categories: list[list[Any]] | None, declared: Array) -> None:
        self._encoders = [FittedCategoryEncoder(categories) for categories in fitted_categories or ()]
        self._uses_input_codes = fitted_categories is None
        self._declared_indices = np.flatnonzero(declared).tolist()
        self._background_indices: list[int] = []

    def bind(self, background: Table) -> None:
        self._background_indices = find_category_columns(background)

    def get_encoders(self, table: Table) -> dict[int, CategoryEncoder]:
        """Return an encoder, by column index, for each categorical column of `table`."""
        if self._uses_input_codes:
            return build_passthrough_encoders(table)
        if not (self._encoders and has_raw_categories(table)):
            return {}
        frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table.tolist())
        return self._assign_encoders(self._infer_encoded_columns(frame))

    def __call__(self, table: Table) -> tuple[Matrix, list[int]]:
        """Return the matrix and the indices of the columns that were encoded."""
        encoded = self.read_table(table)
        if encoded.encoders:
            return encoded.codes, list(encoded.encoders)
        if isinstance(table, np.ndarray) and table.dtype.kind in "iu":
            table = table.astype(np.float32)  # As LightGBM does to integer arrays, though not to frames.
        fitted_encoders = (
            (self._assign_encoders(self._background_indices) or self._assign_encoders(self._declared_indices))
            if self._encoders
            else {}
        )
        return read_encoded_table(table, fitted_encoders), []

    def _assign_encoders(self, indices: list[int]) -> dict[int, CategoryEncoder]:
        """Assign the encoders to the columns `indices`; return an empty dict if their count differs from training."""
        return dict(zip(indices, self._encoders, strict=True)) if len(indices) == len(self._encoders) else {}

    def _infer_encoded_columns(self, frame: pd.DataFrame) -> list[int]:
        """Return the indices of the columns of `frame` that had the category dtype in training."""
        indices = find_category_columns(frame)
        background_indices = self._background_indices
        if len(background_indices) == len(self._encoders):
            if len(indices) == len(background_indices) and indices != background_indices:
                raise ColumnError(
                    min(set(indices).symmetric_difference(background_indices)),
                    f"has the category dtype in only one of X and background. {_CATEGORY_DTYPE_HINT}",
                )
            return background_indices
        if len(indices) == len(self._encoders):
            return indices
        indices = [j for j, column in enumerate(iterate_columns(frame)) if j in indices or _contains_text(column)]
        if len(indices) == len(self._encoders):
            return indices
        # The declared categorical features do not help: some may have been numeric, and ordered categories are omitted.
        raise ValueError(
            f"The model was fitted on {len(self._encoders)} category columns, but {len(indices)} of these hold "
            f"categories or text. {_CATEGORY_DTYPE_HINT}"
        )


def _contains_text(column: Column) -> bool:
    return column.dtype.kind not in NUMERIC_KINDS and any(isinstance(value, str) for value in column)


ADAPTERS = dict.fromkeys(["Booster", "LGBMModel", "LGBMRegressor", "LGBMClassifier", "LGBMRanker"], _translate_model)
