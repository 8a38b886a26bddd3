"""XGBoost's boosters and their scikit-learn wrappers."""

from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from sklearn.base import is_classifier
from threadpoolctl import ThreadpoolController

from unifiedig._adapters.class_links import TO_BOTH_CLASSES, attach_probability_link
from unifiedig._adapters.sklearn.fitted import get_class_labels, require_fitted
from unifiedig._adapters.xgboost.categories import read_categories
from unifiedig._adapters.xgboost.dmatrix import convert_dmatrix
from unifiedig._adapters.xgboost.model import get_booster_record, read_forest
from unifiedig._adapters.xgboost.objectives import (
    AMBIGUOUS_OBJECTIVES,
    CLASSIFIER_ONLY_OBJECTIVES,
    LOGISTIC_OBJECTIVES,
    OBJECTIVES,
    PROBABILITY_OBJECTIVES,
)
from unifiedig._adapters.xgboost.ubjson import parse_ubjson
from unifiedig._inputs.booster_input import BoosterInput, BoosterReader
from unifiedig._inputs.category_codes import (
    UNLISTED_CODE,
    CategoryEncoder,
    build_passthrough_encoders,
    get_code_sources,
    has_raw_categories,
    mark_recoded_columns,
    read_encoded_table,
    select_thread_count,
    take_dense_columns,
)
from unifiedig._ir import (
    EPS32,
    AdapterContext,
    Array,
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
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.model import Offset


def _translate_wrapper(model: xgboost.XGBModel | xgboost.Booster, context: AdapterContext) -> TableModel:
    require_fitted(model)
    booster = model.get_booster()
    # After early stopping the wrapper predicts with the best round, while a booster uses them all.
    best_iteration = booster.attr("best_iteration")
    return _translate_model(model, booster, 0 if best_iteration is None else int(best_iteration) + 1, context)


def _translate_booster(model: xgboost.XGBModel | xgboost.Booster, context: AdapterContext) -> TableModel:
    try:
        model.num_features()
    except xgboost.core.XGBoostError as error:
        raise ValueError("model is an empty Booster; train or load it before explaining it.") from error
    return _translate_model(model, model, 0, context)


def _get_missing_value(model: xgboost.XGBModel | xgboost.Booster) -> float:
    missing = getattr(model, "missing", None)
    return np.nan if missing is None else missing


def _translate_model(
    model: xgboost.XGBModel | xgboost.Booster, booster: xgboost.Booster, round_count: int, context: AdapterContext
) -> TableModel:
    """Translate the first `round_count` boosting rounds of `booster`, or all of them if it is 0."""
    learner = parse_ubjson(bytes(booster.save_raw("ubj")))["learner"]
    n_features = booster.num_features()
    outputs = _describe_outputs(model, learner, context)
    objective = OBJECTIVES[learner["objective"]["name"]]
    reader = _XGBoostReader(read_categories(get_booster_record(learner)))
    is_linear = learner["gradient_booster"]["name"] == "gblinear"

    function: Function
    if is_linear:
        function, bias = _read_linear_margin(learner, booster)
        encoding = _build_linear_encoding(reader, n_features, _get_missing_value(model))
    else:
        bias = objective.base_margin(_read_base_score(learner, outputs.output_count))
        function, used_columns = read_forest(learner, n_features, round_count, bias).drop_unused_columns()
        categorical = np.array([kind == "c" for kind in booster.feature_types or [None] * n_features])
        encoding = _build_tree_encoding(reader, used_columns, categorical[used_columns], _get_missing_value(model))
    link = objective.link(outputs.output_count) if outputs.kind == "regression" else Identity(outputs.output_count)

    def predict_rows(method: Callable[..., Array], rows: Table, base_margin: Array | None = None) -> Array:
        with _get_openmp_controller().limit(limits=select_thread_count(context.options, rows.shape[0])):
            result = method(rows, base_margin=base_margin, validate_features=False)
        # The result may be a view of a buffer that the next prediction overwrites.
        return result.reshape(rows.shape[0], -1).astype(float)

    margin_method = _get_predict_method(model, is_margin=True, is_linear=is_linear)
    booster_input = BoosterInput(partial(predict_rows, margin_method))

    def call_library(method: Callable[..., Array], table: Table, base_margin: Array | None = None) -> Array:
        return predict_rows(method, booster_input.convert_table(reader.read_table(table)), base_margin)

    predict_value = partial(call_library, _get_predict_method(model, is_margin=False, is_linear=is_linear))
    predict_margin = partial(call_library, margin_method)
    predict = predict_value if outputs.kind == "regression" else predict_margin
    predict_proba: Callable[[Table], Array] | None = None
    if hasattr(model, "predict_proba"):
        predict_proba = partial(call_library, model.predict_proba)
    elif outputs.kind != "regression" and learner["objective"]["name"] in PROBABILITY_OBJECTIVES:
        predict_proba = partial(_predict_class_probabilities, predict_value)
    verifier = Verifier(
        predict,
        predict_proba,
        predict_scores=lambda table: predict_margin(table, np.zeros((table.shape[0], outputs.output_count))),
        predict_with_offset=predict,
    )
    names = None if booster.feature_names is None else tuple(booster.feature_names)
    return TableModel(
        chain(function, link),
        encoding,
        verifier,
        outputs,
        n_features,
        names,
        _normalize_feature_name,
        offset=None if context.method else Offset(link, replaced_bias=bias),
        ignored_columns=("qid",) if isinstance(model, xgboost.XGBRanker) else (),
        missing_sentinels=() if np.isnan(missing := _get_missing_value(model)) else (float(missing),),
    )


def _get_predict_method(
    model: xgboost.XGBModel | xgboost.Booster, *, is_margin: bool, is_linear: bool
) -> Callable[..., Array]:
    """Return the public method that maps rows and `base_margin` to margins or to predictions."""
    if not isinstance(model, xgboost.Booster):
        return partial(model.predict, output_margin=is_margin)
    if not is_linear:
        return partial(model.inplace_predict, predict_type="margin" if is_margin else "value")
    return partial(_predict_on_dmatrix, model, output_margin=is_margin)


def _predict_on_dmatrix(booster: xgboost.Booster, rows: Table, base_margin: Array | None, **settings: Any) -> Array:
    return booster.predict(xgboost.DMatrix(rows, base_margin=base_margin, enable_categorical=True), **settings)


def _predict_class_probabilities(predict_value: Callable[[Table], Array], table: Table) -> Array:
    """Return a `Booster`'s probabilities, with both classes of a binary model."""
    probabilities = predict_value(table)
    return TO_BOTH_CLASSES(probabilities) if probabilities.shape[1] == 1 else probabilities


class _XGBoostReader(BoosterReader):
    """Converts a table to the matrix that XGBoost predicts on."""

    def __init__(self, encoders: dict[int, CategoryEncoder]) -> None:
        self._encoders = encoders

    def get_encoders(self, table: Table) -> dict[int, CategoryEncoder]:
        """Return an encoder for each categorical column of `table`, regardless of the model's feature types."""
        if not self._encoders:
            return build_passthrough_encoders(table)
        return self._encoders if has_raw_categories(table) else {}

    def __call__(self, table: Table) -> tuple[Matrix, list[int]]:
        """Return the matrix and the indices of the columns that were encoded."""
        encoded = self.read_table(table)
        return encoded.codes if encoded.encoders else read_encoded_table(table, self._encoders), list(encoded.encoders)


def _normalize_feature_name(name: str) -> str:
    """Return `name` as XGBoost stores it, with the levels of a MultiIndex joined by spaces."""
    if name.startswith("(") and "," in name:
        with suppress(SyntaxError, TypeError, ValueError):
            return " ".join(map(str, literal_eval(name)))
    return name


@cache
def _get_openmp_controller() -> ThreadpoolController:
    """Return the controller that limits XGBoost's threads.

    `predict` has no thread count parameter, and setting one on the booster would mutate the user's model.
    """
    return ThreadpoolController().select(user_api="openmp")


def _describe_outputs(
    model: xgboost.XGBModel | xgboost.Booster, learner: dict[str, Any], context: AdapterContext
) -> Outputs:
    objective = learner["objective"]["name"]
    sizes = learner["learner_model_param"]
    n_targets = int(sizes["num_target"])
    output_count = max(int(sizes["num_class"]), n_targets)
    is_native = isinstance(model, xgboost.Booster)
    is_classification = _is_native_classifier(objective, context) if is_native else is_classifier(model)
    if objective not in OBJECTIVES or (objective in CLASSIFIER_ONLY_OBJECTIVES and not is_classification):
        raise UnsupportedModelError(
            f"The objective {objective!r} of this {type(model).__name__} is not supported. "
            "With the scikit-learn wrapper, fallback='tree_numeric' can locate its discontinuities numerically."
        )
    if not is_classification:
        return Outputs("regression", output_count, eps=EPS32)
    if n_targets > 1:
        probability_link = (
            None if is_native or objective in LOGISTIC_OBJECTIVES else OBJECTIVES[objective].link(output_count)
        )
        return Outputs("label_scores", output_count, eps=EPS32, probabilities=probability_link)
    outputs = Outputs("scores", output_count, None if is_native else get_class_labels(model), EPS32)
    if is_native or output_count > 1 or objective in LOGISTIC_OBJECTIVES:
        return outputs
    return attach_probability_link(outputs, OBJECTIVES[objective].link(1))


def _is_native_classifier(objective: str, context: AdapterContext) -> bool:
    """Return whether a `Booster` classifies, by its objective or, where that leaves it open, by `output_kind`."""
    # A custom objective is saved as squared error, so a log loss alone must not turn a regressor into a classifier.
    is_declared = context.options.output_kind == "classification" and objective in AMBIGUOUS_OBJECTIVES
    return is_declared or objective.startswith(("binary:", "multi:"))


def _read_base_score(learner: dict[str, Any], output_count: int) -> Array:
    return np.array(learner["learner_model_param"]["base_score"].strip("[]").split(","), np.float32) + np.zeros(
        output_count
    )


def _read_linear_margin(learner: dict[str, Any], booster: xgboost.Booster) -> tuple[Affine, Array]:
    """Return the margin function and the part of its bias that comes from `base_score`.

    The bias is measured on an all-missing row, since a linear booster does not use `base_score` as stored.
    """
    n_features = booster.num_features()
    weights = np.array(get_booster_record(learner)["weights"], np.float32).reshape(n_features + 1, -1)
    empty = xgboost.DMatrix(np.full((1, n_features), np.nan), nthread=1)
    margin = Affine(weights[:-1], booster.predict(empty, output_margin=True, validate_features=False))
    return margin, margin.bias - weights[-1]


def _is_missing(values: Array, missing: float) -> Array:
    with np.errstate(over="ignore"):
        return np.isnan(values) | (values.astype(np.float32) == np.float32(missing))


def _build_tree_encoding(reader: _XGBoostReader, used_columns: Array, categorical: Array, missing: float) -> Encoding:
    code_sources = get_code_sources(used_columns, categorical)

    def encode_rows(table: Table) -> Points:
        matrix, recoded = reader(table)
        values = take_dense_columns(matrix, used_columns, absent=np.nan)
        if not np.isnan(missing):
            values[_is_missing(values, missing)] = np.nan
        if raw_columns := [column for column, source in code_sources.items() if source not in recoded]:
            codes = values[:, raw_columns].clip(-1, UNLISTED_CODE).astype(np.float32)
            values[:, raw_columns] = np.where(codes < 0, UNLISTED_CODE, np.trunc(codes))
        return mark_recoded_columns(values, used_columns, categorical, recoded)

    return Encoding(encode_rows, used_columns, categorical)


def _build_linear_encoding(reader: _XGBoostReader, n_features: int, missing: float) -> Encoding:
    """Build the encoding of a linear booster, which treats missing values as zero."""

    def encode_rows(table: Table) -> Points:
        matrix = reader(table)[0].copy()
        entries = matrix.data if sparse.issparse(matrix) else matrix
        entries[_is_missing(entries, missing)] = 0
        return Points(matrix)

    return Encoding(encode_rows, np.arange(n_features), np.zeros(n_features, bool))


_WRAPPERS = ("XGBModel", "XGBRegressor", "XGBClassifier", "XGBRanker", "XGBRFRegressor", "XGBRFClassifier")
ADAPTERS = {"Booster": _translate_booster, **dict.fromkeys(_WRAPPERS, _translate_wrapper)}
DATASETS = {"DMatrix": convert_dmatrix}
