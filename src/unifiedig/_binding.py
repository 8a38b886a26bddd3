"""A model bound to its background."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._engine import scales
from unifiedig._engine.baseline_selection.replicate import ReplicateRequest
from unifiedig._engine.baseline_selection.rows import inspect_background
from unifiedig._engine.baseline_selection.selection import Selection, select_baselines
from unifiedig._engine.output_kinds import ASSUMED_SCORES, apply_target, requires_classification
from unifiedig._engine.planner import plan_solver
from unifiedig._engine.plans import PlanCache
from unifiedig._engine.result_size import check_result_size
from unifiedig._explanation.layouts.multi_input import map_inputs
from unifiedig._inputs.background import Background, normalize_weights, split_background
from unifiedig._inputs.bound_model import BoundTableModel, SchemalessModel
from unifiedig._inputs.containers import copy_input
from unifiedig._inputs.offsets import check_offset_is_optional
from unifiedig._inputs.pairing import get_row_labels
from unifiedig._ir import Array, BoundModel, CallArguments, Options, Request, TableModel, UnsupportedModelError
from unifiedig._ir.arrays import to_host
from unifiedig._ir.errors import warn_user
from unifiedig._ir.functions.combine import chain
from unifiedig._networks.text import TextNetwork
from unifiedig._networks.text_spans import SPANS_ERROR
from unifiedig._registry import Translation, convert_dataset


class Binding:
    """The state that `Explainer` and `LossExplainer` share: the translated model, its background and the options."""

    def __init__(
        self, model: Any, background: Any, weights: Any, options: Options, selection: Selection | None = None
    ) -> None:
        """`selection` is passed if `background` is the result of an earlier selection."""
        self._model = model
        self.options = options
        self._selection = selection
        self._translation = Translation(model, options)
        background, self._weights = split_background(
            self._convert_input(background, "background"), weights, self.get_row_labels
        )
        if options.n_baselines is not None:
            background = self._select_baselines(background, options.n_baselines)
        self.bound_model = self._bind(background, self._weights)
        self._replicate: BoundModel | None = None
        if self._selection is not None:
            replicate = self._selection.replicate_background
            self._replicate = self._bind(replicate.rows, replicate.weights)
        self.plans = PlanCache(options, [self.bound_model, self._replicate])
        bound_background = self.bound_model.background
        is_copied = (
            type(background) is type(bound_background) is np.ndarray and background.shape == bound_background.shape
        )
        self._rows = bound_background if is_copied else copy_input(background)

    def _convert_input(self, data: Any, argument: str) -> Any:
        """Unwrap a library's data container, and copy a table from device memory. A network reads tensors itself."""
        data = convert_dataset(data, argument)
        return to_host(data) if isinstance(self._translation.result, TableModel | SchemalessModel) else data

    def _bind(self, background: Any, weights: Array | None = None) -> BoundModel:
        result = self._translation.result
        bound_model: BoundModel
        if isinstance(result, TableModel):
            if background is None:
                raise ValueError(
                    f"background is None, but a {type(self._model).__name__} has no default background. Pass rows to "
                    "compare X with, such as a sample of the training data: Explainer(model, X_train[:100])."
                )
            _check_table_options(result, self.options)
            bound_model = BoundTableModel(result, background, weights, self.options)
        else:
            try:
                bound_model = result.bind(background, weights, self.options)
            except UnsupportedModelError as error:
                bound_model = self._translation.translate_black_box(error).bind(background, weights, self.options)
        if self.options.switch_option_name and not getattr(bound_model, "supports_switches", False):
            raise ValueError(
                f"{self.options.switch_option_name} applies to the columns of a table, which this "
                f"{type(self._model).__name__} does not take. Omit the option."
            )
        if self.options.device == "cuda":
            _require_trees(self._model, bound_model, self.options)
        if bound_model.outputs is not None:
            scales.require_scale(bound_model.outputs, self.options)
            _require_probabilities(self._model, self.options)
        return bound_model

    def _select_baselines(self, background: Any, size: int) -> Any:
        """Return at most `size` rows that represent `background`, and set their weights and the selection."""
        rows = inspect_background(background, self._translation.result, self._bind)
        if rows.row_count <= size:
            return background
        if rows.take_rows is None:
            raise ValueError(rows.error_message)
        weights = normalize_weights(self._weights, rows.row_count)
        weighted_indices = np.flatnonzero(weights)
        if len(weighted_indices) <= size:
            self._weights = weights[weighted_indices]
            return rows.take_rows(weighted_indices)
        self._selection = select_baselines(weights, rows.take_rows, self._bind, self.options)
        self._weights = self._selection.background.weights
        return self._selection.background.rows

    @property
    def background(self) -> Background:
        weights = self._weights
        if weights is None and isinstance(self.bound_model, BoundTableModel):
            weights = np.ones(self.bound_model.table.shape[0])
        elif weights is None:
            weights = np.ones(inspect_background(self._rows, self._translation.result, self._bind).row_count)
        normalized_weights = normalize_weights(weights.ravel(), weights.size).reshape(weights.shape)
        return Background(
            copy_input(self._rows), normalized_weights, self._selection.background.error if self._selection else 0.0
        )

    def get_state(self) -> tuple[Any, Any, Any, Options, Selection | None]:
        """Return the constructor arguments of an equal binding that selects no baselines again."""
        self._translation.check_model_unchanged()
        return self._model, self._rows, self._weights, self.options, self._selection

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, self.get_state()

    def replace_options(self, **changes: Any) -> "Binding":
        """Return a new binding of the same model and baselines with `changes` applied to the options."""
        self._translation.check_model_unchanged()
        return Binding(self._model, self._rows, self._weights, replace(self.options, **changes), self._selection)

    def read_input(self, X: Any, arguments: CallArguments) -> Request:
        """Validate and convert X and the call's `arguments`."""
        self._translation.check_model_unchanged()
        X = self._convert_input(X, "X")
        has_tokens = isinstance(self._translation.result, TextNetwork) or getattr(self.bound_model, "has_tokens", False)
        if arguments.spans is not None and not has_tokens:
            raise ValueError(SPANS_ERROR)
        self._check_result_size(X, arguments)
        if arguments.offset is None and isinstance(self.bound_model, BoundTableModel):
            check_offset_is_optional(self.bound_model.model)
        try:
            return self.bound_model.create_request(X, arguments)
        except UnsupportedModelError as error:
            # An estimator that wraps a network is verified at each call, so it may be rejected only now.
            black_box = self._translation.translate_black_box(error)
            return black_box.bind(self._rows, self._weights, self.options).create_request(X, arguments)

    def create_request(self, X: Any, arguments: CallArguments) -> Request:
        """Read X, and resolve the kind of the model's outputs."""
        request = self.read_input(X, arguments)
        if requires_classification(request, arguments):
            return self.replace_options(output_kind="classification").create_request(X, arguments)
        request = apply_target(request, arguments)
        if request.outputs.is_assumed and request.outputs.kind == "scores":
            warn_user(ASSUMED_SCORES)
        return request

    def get_row_labels(self, data: Any) -> pd.Index | None:
        """Return the index labels of the rows of X or a background; None unless it is or holds a pandas object."""
        model = self._translation.result
        reads_text = getattr(model, "takes_documents", False) or getattr(model, "reads_text", False)
        if isinstance(data, pd.Series) and (reads_text or isinstance(model, TextNetwork)):
            return data.index
        return get_row_labels(data)

    def create_replicate_request(self, request: Request, X: Any, arguments: CallArguments) -> ReplicateRequest | None:
        """Return the rows of `request`, read from X, against the replicate; None if no baselines were selected."""
        if self._selection is None or self._replicate is None:
            return None
        if isinstance(self._replicate, BoundTableModel):
            request = self._replicate.reuse_request(request, self._convert_input(X, "X"), arguments)
        else:
            request = self._replicate.create_request(self._convert_input(X, "X"), arguments)
        if requires_classification(request, arguments):
            return self.replace_options(output_kind="classification").create_replicate_request(request, X, arguments)
        request = apply_target(request, arguments)
        return ReplicateRequest(request, self._selection.error_factor, self._selection.background.error)

    def _check_result_size(self, X: Any, arguments: CallArguments) -> None:
        """Reject an oversized dense result from the shape of X alone, before X is converted or copied."""
        shape = getattr(X, "shape", None)
        if self.options.attribute_after or sparse.issparse(X) or not isinstance(shape, tuple):
            return
        if not all(isinstance(length, int) for length in shape):
            return
        outputs = self.bound_model.outputs
        # A classifier with two outputs has one margin, so one less than the raw output count is a lower bound.
        output_count = 1 if outputs is None or arguments.target is not None else max(1, outputs.output_count - 1)
        check_result_size(prod(shape), output_count)

    def describe(self) -> str:
        """Format the model, the background and, if it does not depend on X, the solver, for `repr`."""
        bound_model = self.bound_model
        paired = "paired " if self.options.paired else ""
        if isinstance(self._translation.result, TextNetwork):
            tokens = f"{bound_model.background!r:.60}"
            return f"model={type(self._model).__name__}, background={tokens}, solver=chosen at each call"
        if not isinstance(bound_model, BoundTableModel):
            shape = map_inputs(np.shape, bound_model.background)
            return f"model={type(self._model).__name__}, background={paired}shape {shape}, solver=chosen at each call"
        assert bound_model.outputs is not None
        scale = scales.build_output_scale(bound_model.outputs, self.options)
        solver = plan_solver(chain(bound_model.function, scale.function), self.options)
        description = (
            f"{solver.method!r} under {self.options.loss}"
            if self.options.loss
            else f"{solver.method!r} to the {scale.name}"
        )
        n_rows, n_columns = bound_model.table.shape
        return (
            f"model={type(self._model).__name__}, background={n_rows} {paired}rows × {n_columns}, solver={description}"
        )


def _check_table_options(model: TableModel, options: Options) -> None:
    if options.attribute_after is not None and model.preprocess is None:
        raise ValueError("attribute_after names a pipeline's step or a network's layer, but this model has neither.")
    kind = "regression" if model.outputs.kind == "regression" else "classification"
    has_labels = model.outputs.kind in ("label_scores", "label_probabilities")
    if options.output_kind not in ("auto", kind) and not (has_labels and options.output_kind == "multilabel"):
        raise ValueError(f"output_kind={options.output_kind!r} contradicts this {kind} model; omit it.")


def _require_trees(model: object, bound_model: BoundModel, options: Options) -> None:
    """Raise `ValueError` unless the planner will pass the model's trees to a tree kernel."""
    if not isinstance(bound_model, BoundTableModel) or not bound_model.function.has_steps:
        raise ValueError(
            f"device={options.device!r} runs tree kernels, but no trees are read from this {type(model).__name__}. "
            "Omit device; a network runs where its weights are."
        )
    if bound_model.opaque_steps_binding:
        raise ValueError(
            f"device={options.device!r} does not support this pipeline, which has a step that can only be called. "
            "Omit device, or pass that step's name as attribute_after."
        )


def _require_probabilities(model: object, options: Options) -> None:
    has_only_scores = hasattr(model, "decision_function") and not hasattr(model, "predict_proba")
    if has_only_scores and options.explains_probability:
        raise ValueError(
            f"output_scale={options.output_scale!r} needs predict_proba, which this {type(model).__name__} lacks. "
            "Omit it to explain the scores, or wrap the model in CalibratedClassifierCV."
        )
