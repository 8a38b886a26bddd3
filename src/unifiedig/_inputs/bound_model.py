"""A table model bound to its background."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.background import normalize_weights
from unifiedig._inputs.binary_features import BinaryFeatureFinder
from unifiedig._inputs.columns import (
    apply_column_names,
    get_dtypes,
    has_large_integers,
    is_numeric,
    list_dtypes,
    take_columns,
    take_rows,
)
from unifiedig._inputs.feature_names import NO_COLUMNS_ERROR, resolve_feature_names
from unifiedig._inputs.frames import ColumnMatch, ColumnMatcher, get_column_names, replace_missing_markers, to_table
from unifiedig._inputs.ignored_columns import append_ignored_columns
from unifiedig._inputs.missing_codes import MissingCodes, find_feature_index
from unifiedig._inputs.offsets import OffsetModel, read_offsets
from unifiedig._inputs.pairing import Pairing, Pairs, flatten_paired_background, get_row_labels
from unifiedig._inputs.probabilities import add_probability_check
from unifiedig._inputs.public_call import PublicCallCheck, is_native_table
from unifiedig._inputs.request import TableRequest, add_column_context, adjust_precision, to_slice
from unifiedig._inputs.steps.opaque import OpaqueStepsBinding
from unifiedig._ir import (
    Array,
    CallArguments,
    Function,
    Options,
    Outputs,
    Paths,
    Points,
    Request,
    StepFunction,
    Table,
    TableModel,
)
from unifiedig._ir.functions.combine import map_input_stages
from unifiedig._ir.functions.links import build_link_inverse


class BoundTableModel:
    """A table model with its background validated, encoded and predicted."""

    supports_switches = True

    def __init__(self, model: TableModel, background: Any, weights: Array | None, options: Options) -> None:
        model = add_probability_check(model, options)
        if isinstance(background, Real) or (isinstance(background, np.ndarray) and background.ndim == 0):
            background = np.full((1, model.n_features), background)
        rows, baselines_per_row = flatten_paired_background(background) if options.paired else (background, 1)
        self.table = to_table(rows, "background", documents=model.takes_documents)
        self.background = self.table
        model = append_ignored_columns(model, get_column_names(self.table))
        self.model = model
        # A model fitted without names takes the columns in the background's order.
        known_names = model.feature_names or get_column_names(self.table)
        if options.feature_names is not None and model.takes_documents:
            raise ValueError(NO_COLUMNS_ERROR.format("this model takes texts"))
        self.names = resolve_feature_names(options.feature_names, known_names, model.n_features, model.normalize_name)
        self._text_columns: list[int] = []
        aligned, column_order = self.align_columns(self.table, "background", rows)
        table = aligned
        self._text_columns = _find_text_columns(table) if model.feature_names else []
        self.pairing = None
        if options.paired:
            self.pairing = Pairing(self._get_row_labels(background), table.shape[0], baselines_per_row, weights)
            weights = None
        weights = normalize_weights(weights, table.shape[0])
        self.weights = weights[weights > 0]
        table = table if weights.all() else take_rows(table, np.flatnonzero(weights))
        if model.preprocess:
            with add_column_context("background", self.names):
                self.model = replace(model, preprocess=model.preprocess.bind(table))
                table = self.preprocess(table)
        self._unbound_encoding = model.encoding
        with add_column_context("background", self.get_feature_names(self.names)):
            self.model = replace(self.model, encoding=model.encoding.bind(table))
            self.points = self.model.encoding.apply(table)
            self.baseline_outputs = np.asarray(model.verifier.predict_encoded(table, self.points), float)[None]
        self.public_call_check = PublicCallCheck(model)
        self.public_call_check.verify(rows, aligned, column_order, "background")
        self.baseline_table = table
        self.n_features = table.shape[1]
        self.outputs: Outputs | None = replace(
            adjust_precision(model.outputs, table), link_inverse=build_link_inverse(model.function)
        )
        categorical_indices = self._list_categorical_indices(options)
        self.function = self._group_step_columns(categorical_indices)
        self.missing_codes = self._read_missing_codes(options)
        self.opaque_steps_binding = OpaqueStepsBinding.from_encoding(
            self._unbound_encoding, table, self.points.values, categorical_indices, self.missing_codes
        )
        self.points = self.mark_missing_codes(self.points, table)
        self.binary_feature_finder = BinaryFeatureFinder(self.function, model.encoding, table)

    def create_request(self, X: Any, arguments: CallArguments) -> TableRequest:
        user_table = to_table(X, "X", documents=self.model.takes_documents)
        labels = self._get_row_labels(X)
        offset_model = self._create_offset_model(arguments.offset, user_table.shape[0], labels)
        return TableRequest(self, user_table, labels, offset_model, X)

    def reuse_request(self, request: Request, X: Any, arguments: CallArguments) -> TableRequest:
        """Like `create_request`, but share the rows of `request`, which read X against another background."""
        if type(request) is not TableRequest or request.bound_model._unbound_encoding is not self._unbound_encoding:
            return self.create_request(X, arguments)
        offset_model = self._create_offset_model(arguments.offset, request.n_rows, self._get_row_labels(X))
        return request.replace_background(self, offset_model)

    def _create_offset_model(self, offset: Any, row_count: int, labels: pd.Index | None) -> OffsetModel | None:
        if offset is None:
            return None
        offsets = read_offsets(offset, self.model, row_count, labels)
        return OffsetModel(self.model, offsets, self.function, self._baseline_scores)

    @cached_property
    def _baseline_scores(self) -> Array:
        predict_scores = self.model.verifier.predict_scores
        assert predict_scores is not None
        return np.asarray(predict_scores(self.baseline_table), float)

    def _get_row_labels(self, data: object) -> pd.Index | None:
        return data.index if self.model.takes_documents and isinstance(data, pd.Series) else get_row_labels(data)

    def select_paired_baselines(self, pairs: Pairs | None, paths: Paths) -> tuple[Paths, Array]:
        """Return `paths` restricted to the `pairs`, if any, and the library's outputs at their baselines."""
        if pairs is None:
            return paths, self.baseline_outputs
        paired_paths = paths.select_block(baselines=to_slice(pairs.baselines))
        outputs = self.baseline_outputs[0, pairs.baselines].reshape(
            paired_paths.n_rows, -1, self.baseline_outputs.shape[2]
        )
        return replace(paired_paths, weights=pairs.weights, paired=True), outputs

    @cached_property
    def _column_matcher(self) -> ColumnMatcher:
        owner = "the model's" if self.model.feature_names else "the background's"
        return ColumnMatcher(self.names, owner, self.model.normalize_name)

    def match_columns(self, table: Table, argument: str) -> ColumnMatch:
        """Match the column names of `table` with the model's. A column of documents may have any name."""
        if self.model.takes_documents:
            return ColumnMatch(get_column_names(table), None)
        return self._column_matcher.match_table(table, argument)

    def align_columns(self, table: Table, argument: str, data: Any = None) -> tuple[Table, Array | None]:
        """Return `table` as the model takes it, and the original index of each column if they were reordered.

        `data` is what the user passed as `argument`, from which `table` was converted.
        """
        model = self.model
        names, order = self.match_columns(table, argument)
        table = table if order is None else take_columns(table, order)
        if table.shape[1] != model.n_features:
            raise ValueError(
                f"{argument} has {table.shape[1]} columns but the model takes {model.n_features}; "
                "pass the columns that it was fitted on, with one row per sample."
            )
        if names is not None and model.feature_names is None:
            converts_losslessly = len(get_dtypes(table)) == 1 and is_numeric(table) and not has_large_integers(table)
            table = table.to_numpy() if converts_losslessly else table.set_axis(range(table.shape[1]), axis=1)
        if self._text_columns and (names is not None or table.dtype == object):
            table = _restore_text_dtype(
                table if names else apply_column_names(table, model.feature_names), self._text_columns
            )
        if is_numeric(table):
            return table, order
        # In an array or frame, None and NaN reach the model as they do in the user's own call. Only the nulls of
        # another library's categorical column need conversion, to the None that scikit-learn receives.
        is_converted_frame = isinstance(table, pd.DataFrame) and not isinstance(data, pd.DataFrame | np.ndarray)
        keeps_markers = (
            is_native_table(data)
            and model.missing_marker != "both"
            and not (is_converted_frame and model.missing_marker == "none")
        )
        return table if keeps_markers else replace_missing_markers(table, model.missing_marker), order

    def preprocess(self, table: Table) -> Table:
        return self.model.preprocess.apply(table) if self.model.preprocess else table

    def get_feature_names(self, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return self.model.preprocess.names if self.model.preprocess else names

    def _group_step_columns(self, categorical_indices: list[int]) -> Function:
        """Return the model's function with step columns grouped by feature and marked if categorical."""
        source = self.model.encoding.source
        categorical = np.zeros(self.n_features, bool)
        categorical[source[self.model.encoding.categorical]] = True
        categorical[categorical_indices] = True

        def group_stage(input_stage: Function, span: slice) -> Function:
            if not isinstance(input_stage, StepFunction):
                return input_stage
            return input_stage.group_columns(source[span], categorical[source[span]])

        return map_input_stages(self.model.function, group_stage)

    def _list_categorical_indices(self, options: Options) -> list[int]:
        if options.switches_all_features:
            return list(range(self.n_features))
        names = self.get_feature_names(self.names)
        return [
            find_feature_index(feature, names, self.n_features, "categorical_features", self.model.normalize_name)
            for feature in options.categorical_features or ()
        ]

    def _read_missing_codes(self, options: Options) -> MissingCodes | None:
        if options.missing_values is None:
            return None
        if self.model.takes_documents:
            raise ValueError("missing_values declares codes in numeric columns, but this model takes text. Omit it.")
        return MissingCodes.from_option(options.missing_values, self.names, self.n_features, self.model.normalize_name)

    def mark_missing_codes(self, points: Points, table: Table) -> Points:
        """Mark the codes of `missing_values` in `points`, the encoding of `table`. Opaque steps find their own."""
        if self.missing_codes is None or self.opaque_steps_binding:
            return points
        return self.missing_codes.mark_points(points, table, self.model.encoding, self.model.function)


@dataclass(frozen=True)
class SchemalessModel:
    """A model that does not declare its columns, which are inferred from the background."""

    #: The model's name in error messages.
    name: str
    #: Builds the model from the column count and names. The count is None for a sequence of documents.
    build_model: Callable[[Any, tuple[str, ...] | None], TableModel]
    reads_text: bool = False

    def bind(self, background: Any, weights: Any, options: Options) -> BoundTableModel:
        if self.reads_text and not hasattr(background, "columns") and np.asarray(background, object).ndim < 2:
            return BoundTableModel(self.build_model(None, None), background, weights, options)
        if np.isscalar(background):
            raise ValueError(
                f"This {self.name} has no n_features_in_, so a scalar background does not say how many columns it "
                "takes. Pass a row or a table."
            )
        table = to_table(flatten_paired_background(background)[0] if options.paired else background, "background")
        return BoundTableModel(self.build_model(table.shape[1], get_column_names(table)), background, weights, options)


def _find_text_columns(table: Table) -> list[int]:
    return [j for j, dtype in enumerate(getattr(table, "dtypes", ())) if dtype.kind == "O"]


def _restore_text_dtype(frame: pd.DataFrame, indices: list[int]) -> pd.DataFrame:
    """Cast the all-missing text columns among `indices` to object, since pandas infers float for them."""
    dtypes = list_dtypes(frame)
    all_missing_columns = [frame.columns[j] for j in indices if dtypes[j].kind == "f" and frame.iloc[:, j].isna().all()]
    return frame.astype(dict.fromkeys(all_missing_columns, object)) if all_missing_columns else frame
