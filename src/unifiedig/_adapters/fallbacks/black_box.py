"""``fallback="black_box"``: any function or predictor, called on rows in the user's own container and dtypes."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._adapters.fallbacks.declared_codes import iter_declared_codes
from unifiedig._adapters.fallbacks.encoded_predictor import EncodedPredictor
from unifiedig._adapters.fallbacks.predictor import FUNCTION_METHOD, Predictor, is_function, is_regressor
from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._inputs.columns import take_columns
from unifiedig._inputs.feature_names import resolve_feature_names
from unifiedig._inputs.frames import get_column_names, to_table
from unifiedig._inputs.missing_codes import MissingCodes
from unifiedig._inputs.pairing import flatten_paired_background
from unifiedig._inputs.request import TableRequest, add_column_context
from unifiedig._inputs.schema import TableSchema
from unifiedig._ir import (
    AdapterContext,
    Array,
    Batch,
    CallArguments,
    Encoding,
    Options,
    Points,
    Table,
    TableModel,
    Verifier,
)
from unifiedig._solvers.opaque.binary_features import BinaryFeatureProbe
from unifiedig._solvers.opaque.coordinate_paths.function import BlackBox


def translate(model: Any, context: AdapterContext) -> "_UnboundBlackBox":
    return _UnboundBlackBox(Predictor(model, _select_method(model, context.options), context.options))


def _select_method(model: Any, options: Options) -> str:
    if is_function(model):
        return FUNCTION_METHOD
    # Some libraries give a regressor the methods of a classifier too.
    if is_regressor(model):
        return "predict"
    if hasattr(model, "predict_proba") and options.needs_probabilities:
        return "predict_proba"
    return next(method for method in ("decision_function", "predict_proba", "predict") if hasattr(model, method))


@dataclass(frozen=True)
class _UnboundBlackBox:
    predictor: Predictor

    def bind(self, background: Any, weights: Any, options: Options) -> BoundTableModel:
        if hasattr(self.predictor.model, "steps") and _is_text_sequence(background):
            raise ValueError(
                "A black box would see each text as one feature. Explain the rest of the pipeline on the vectorizer's "
                "output: Explainer(pipeline[1:], pipeline[0].transform(background), fallback='black_box')."
            )
        rows = background
        if np.ndim(background) == 0 and not hasattr(background, "keys"):
            background = rows = np.full((1, self._get_column_count()), background)
        elif options.paired:
            rows, _ = flatten_paired_background(background)

        table = to_table(rows, "background")
        fitted_names = get_feature_names(self.predictor.owner)
        column_order = _find_fitted_order(get_column_names(table), fitted_names)
        table = table if column_order is None else take_columns(table, column_order)
        names = get_column_names(table)
        if names is None and fitted_names is not None and len(fitted_names) == table.shape[1]:
            names = fitted_names

        declared_features = () if options.switches_all_features else options.categorical_features or ()
        labels = resolve_feature_names(options.feature_names, names, table.shape[1])
        categorical = [
            j for j in range(table.shape[1]) if j in declared_features or (labels and labels[j] in declared_features)
        ]
        with add_column_context("background", names):
            schema = TableSchema.from_table(table, categorical, original=rows, names=names)
            predictor = EncodedPredictor.from_background(self.predictor, schema, table, rows, column_order)
        return _BoundBlackBox(predictor, names, background, weights, options)

    def _get_column_count(self) -> int:
        if column_count := getattr(self.predictor.owner, "n_features_in_", None):
            return column_count
        raise ValueError(
            f"This {self.predictor.name} has no n_features_in_, so a scalar background does not say how many columns "
            "it takes. Pass a row or a table."
        )


def _is_text_sequence(background: Any) -> bool:
    is_sequence = isinstance(background, list | tuple | np.ndarray | pd.Series) and np.ndim(background) == 1
    return is_sequence and pd.api.types.infer_dtype(background) == "string"


def _find_fitted_order(names: tuple[str, ...] | None, fitted_names: tuple[str, ...] | None) -> Array | None:
    """Return the index in `names` of each fitted column. None if they are different sets: the model reports that."""
    if names is None or fitted_names is None:
        return None
    # LightGBM stores spaces as underscores.
    for candidate_names in names, [name.replace(" ", "_") for name in names]:
        if sorted(candidate_names) == sorted(fitted_names):
            return pd.Index(candidate_names).get_indexer(fitted_names)
    return None


class _BoundBlackBox(BoundTableModel):
    def __init__(
        self,
        predictor: EncodedPredictor,
        names: tuple[str, ...] | None,
        background: Any,
        weights: Any,
        options: Options,
    ) -> None:
        self._predictor = predictor
        self._column_names = names
        self._binary_probe = BinaryFeatureProbe(predictor.predict, predictor.baselines, predictor.schema.is_categorical)
        super().__init__(self._build_model(predictor), background, weights, options)

    def _read_missing_codes(self, options: Options) -> MissingCodes | None:
        """Return the codes of `missing_values` together with those that the model declares."""
        codes = super()._read_missing_codes(options) or MissingCodes({})
        for code, features in iter_declared_codes(self._predictor.predictor.owner, list(range(self.n_features))):
            codes = codes.add_code(code, features)
        return codes if codes.features_by_code else None

    def _build_model(self, predictor: EncodedPredictor) -> TableModel:
        is_categorical = predictor.schema.is_categorical
        column_count = len(is_categorical)

        def encode(table: Table) -> Points:
            return Points(predictor.encode(table))

        function = BlackBox(
            predictor.predict, column_count, predictor.outputs.output_count, is_categorical, self._binary_probe
        )
        encoding = Encoding(encode, np.arange(column_count), is_categorical)
        verifier = Verifier(predictor.predict_table)
        return TableModel(
            function, encoding, verifier, predictor.outputs, column_count, self._column_names, missing_marker="both"
        )

    def create_request(self, X: Any, arguments: CallArguments) -> TableRequest:
        """Build a request on a copy of this model that knows the categories and dtypes of X."""
        user_table = to_table(X, "X")
        table, column_order = self.align_columns(user_table, "X")
        if arguments.offset is not None:
            return super().create_request(X, arguments)  # Raises: a black box takes no offset.
        with add_column_context("X", self.names):
            predictor, outputs = self._predictor.bind_rows(table, X, column_order)
        bound = copy(self)
        bound.model = self._build_model(predictor)
        bound.function = bound.model.function
        return _BlackBoxRequest(bound, user_table, self._get_row_labels(X), outputs, predictor)


class _BlackBoxRequest(TableRequest):
    """A request whose outputs at the rows of X are already computed."""

    def __init__(
        self,
        bound: BoundTableModel,
        table: Table,
        labels: pd.Index | None,
        row_outputs: Array,
        predictor: EncodedPredictor,
    ) -> None:
        super().__init__(bound, table, labels, None)
        self._row_outputs = row_outputs
        self._predictor = predictor

    def _predict_table(self, table: Table, row_ids: Array) -> Array:
        """Nothing is interpolated here, so integer columns stay integers in every row that has no fraction."""
        points = self._predictor.encode(table)
        is_integer_row = self._predictor.integer_schema.can_represent(points).all(axis=1)
        return replace(self._predictor, needs_integers=is_integer_row).predict(points, np.arange(len(points)))

    def _predict(self, table: Table, points: Points) -> Array:
        return self._predict_table(table, np.arange(table.shape[0]))

    def iter_batches(self) -> Iterator[Batch]:
        for batch in super().iter_batches():
            yield replace(batch, predict=self._row_outputs[batch.paths.row_ids].copy)
