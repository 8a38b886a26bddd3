"""Translates skorch estimators and Keras's scikit-learn wrappers through the network that they wrap."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from unifiedig._adapters.sklearn.fitted import get_feature_names, require_fitted
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.columns import build_identity_encoding, to_float_matrix
from unifiedig._inputs.probabilities import create_probability_call
from unifiedig._ir import (
    AdapterContext,
    Array,
    BoundModel,
    CallArguments,
    Differentiable,
    Matrix,
    Options,
    Outputs,
    PublicCall,
    Pullback,
    Request,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
    iter_chunks,
    to_dense,
)
from unifiedig._ir.arrays import to_host
from unifiedig._ir.functions.probability import build_probability_function
from unifiedig._networks.function import NetworkFunction
from unifiedig._networks.tensors import NetworkModel
from unifiedig._wrappers import TorchModel

_PROBE_ROW_COUNT = 3
#: For these criteria, skorch's `predict_proba` treats each output as an independent label.
_MULTILABEL_CRITERIA = frozenset({"BCELoss", "BCEWithLogitsLoss"})


@dataclass(frozen=True)
class _NetworkEstimator(SchemalessModel):
    """Accepts any input of its network when explained directly, and a table when nested in another estimator."""

    bind_network: Callable[[Any, Any], BoundModel] = field(kw_only=True)

    def bind(self, background: Any, weights: Any, options: Options) -> Any:
        return self.bind_network(background, weights)


class _SkorchNet:
    """What a skorch estimator adds to its module: the choice of an output, a nonlinearity and a decision threshold."""

    def __init__(self, net: Any) -> None:
        self._net = net
        self.name = type(net).__name__
        class_names = {parent.__name__ for parent in type(net).__mro__}
        self._is_binary = "NeuralNetBinaryClassifier" in class_names
        self._is_classifier = self._is_binary or "NeuralNetClassifier" in class_names

    @property
    def output_kind(self) -> str:
        if not self._is_classifier:
            return "regression"
        criterion = getattr(self._net, "criterion_", None)
        criterion_names = {parent.__name__ for parent in type(getattr(criterion, "_orig_mod", criterion)).__mro__}
        return "multilabel" if criterion_names & _MULTILABEL_CRITERIA and not self._is_binary else "classification"

    def apply_threshold(self, outputs: Outputs) -> Outputs:
        """Return `outputs` with the decision rule of `net.predict`, which reads `net.threshold` at each call."""
        if not self._is_binary or outputs.kind == "regression":
            return outputs
        link = build_probability_function(outputs, None, logarithm=False)
        return replace(outputs, predict_class=lambda scores: (link(scores)[:, 1] > self._net.threshold).astype(int))

    def verify_request(self, request: Request, X: Any) -> None:
        """Raise `UnsupportedModelError` unless `net.predict_proba` confirms the first rows of `request`."""
        outputs = request.outputs
        if self._is_classifier == (outputs.kind == "regression"):
            return  # The user's output_kind overrides the estimator's.
        batch = next(request.iter_batches())
        row_ids = batch.paths.row_ids[:_PROBE_ROW_COUNT]
        raw = np.asarray(batch.predict(), float)[: len(row_ids)]
        if self._is_classifier:
            public_call = create_probability_call(self._predict, outputs)
        else:
            public_call = PublicCall("predict", self._predict, np.asarray, min_magnitude=1.0)

        mismatches = []
        # A single row may be passed with or without a row axis, and a module may accept both readings.
        for has_row_axis in (True, False) if request.n_rows == 1 else (True,):
            with suppress(Exception):  # The module may reject the rows in any way.
                rows = self._take_rows(X, row_ids if has_row_axis else None)
                mismatches.append(public_call.measure_mismatch(rows, raw, outputs.eps))
        if mismatches and 0 not in mismatches:
            subject = "probabilities" if self._is_classifier else "predictions"
            source = "class scores" if self._is_classifier else "outputs"
            raise UnsupportedModelError(f"The {subject} of this {self.name} are not those of its network's {source}.")

    def _take_rows(self, X: Any, row_ids: Array | None) -> Any:
        """Return the rows `row_ids` of X in the module's dtype. If `row_ids` is None, X is one row without an axis."""
        if isinstance(X, Mapping):
            return {key: self._take_rows(part, row_ids) for key, part in X.items()}
        parameter = next(self._net.module_.parameters(), None)
        dtype = np.float64 if "64" in str(getattr(parameter, "dtype", "")) else np.float32
        array = np.asarray(to_host(X))
        rows = array[None] if row_ids is None else array[row_ids]
        return rows.astype(dtype) if rows.dtype.kind == "f" else rows

    def _predict(self, rows: Any) -> Array:
        """Return `net.predict_proba`, which for a regressor equals `predict`, and restore the modules' modes."""
        modes = [(module, module.training) for module in self._net.module_.modules()]
        try:
            return self._net.predict_proba(rows)
        finally:
            for module, is_training in modes:
                module.training = is_training


@dataclass
class _BoundSkorchNet:
    """The bound module of a skorch estimator, verified against the estimator at each call."""

    net: _SkorchNet
    network: BoundModel
    background: Any
    outputs: Outputs | None = None
    supports_switches = True

    def create_request(self, X: Any, arguments: CallArguments) -> Request:
        request = self.network.create_request(X, arguments)
        self.net.verify_request(request, _order_columns(X, self.background))
        request.outputs = self.net.apply_threshold(request.outputs)
        return request


def _order_columns(X: Any, background: Any) -> Any:
    """Return X with its columns in the order of the background's, as the network receives them."""
    if isinstance(X, pd.DataFrame | pd.Series) and isinstance(background, pd.DataFrame | pd.Series):
        return X.reindex(background.axes[-1], axis=X.ndim - 1)
    return X


def _select_first_output(returned: Any) -> Any:
    return returned[0] if isinstance(returned, tuple) else returned


def _translate_skorch(model: Any, context: AdapterContext) -> SchemalessModel:
    model.check_is_fitted()
    net = _SkorchNet(model)
    methods = (getattr(type(model), method) for method in ("infer", "forward", "forward_iter", "evaluation_step"))
    is_overridden = any(not method.__module__.startswith("skorch.") for method in methods)
    if is_overridden or model.predict_nonlinearity not in ("auto", None):
        raise UnsupportedModelError(f"This {net.name} predicts something other than its network's output.")
    network, options = _translate_network(
        TorchModel(model.module_, output=_select_first_output), net.output_kind, context
    )

    def bind_network(background: Any, weights: Any) -> BoundModel:
        bound = network.bind(background, weights, options)
        return _BoundSkorchNet(net, bound, bound.background)

    def translate_table(column_count: int, names: tuple[str, ...] | None) -> TableModel:
        translation = build_table_model(net.name, network, options, column_count)
        rows = _make_probe_rows(column_count)
        bound = network.bind(0, None, Options(output_kind=options.output_kind))
        net.verify_request(bound.create_request(rows, CallArguments()), rows)
        return replace(translation, outputs=net.apply_threshold(translation.outputs))

    return _NetworkEstimator(net.name, translate_table, bind_network=bind_network)


def _translate_keras(wrapper: Any, context: AdapterContext) -> TableModel:
    require_fitted(wrapper)
    is_classification = is_classifier(wrapper)
    network, options = _translate_network(
        wrapper.model_, "classification" if is_classification else "regression", context
    )
    model = build_table_model(type(wrapper).__name__, network, options, wrapper.n_features_in_)
    labels = tuple(wrapper.classes_.tolist()) if is_classification else None
    return replace(model, outputs=replace(model.outputs, labels=labels), feature_names=get_feature_names(wrapper))


def _translate_network(module: Any, output_kind: Any, context: AdapterContext) -> tuple[NetworkModel, Options]:
    """Translate `module`, and return it with options in which `output_kind` replaces "auto"."""
    options = context.options
    if options.output_kind == "auto":
        options = replace(options, output_kind=output_kind)
    network = context.translate(module, replace(context, options=options))
    assert isinstance(network, NetworkModel)
    return network, options


def _make_probe_rows(column_count: int) -> Array:
    return np.linspace(-1, 1, _PROBE_ROW_COUNT * column_count).reshape(_PROBE_ROW_COUNT, column_count)


def build_table_model(name: str, network: NetworkModel, options: Options, column_count: int) -> TableModel:
    """Wrap `network` as a model of a table with `column_count` columns. `name` is used in error messages."""
    probe_rows = _make_probe_rows(column_count)
    probe_options = Options(output_kind=options.output_kind, n_steps=options.n_steps)
    try:
        request = network.bind(probe_rows, None, probe_options).create_request(probe_rows, CallArguments())
    except ValueError as error:
        raise UnsupportedModelError(f"The network of this {name} cannot be evaluated on a table: {error}") from error
    function = next(request.iter_batches()).function
    assert isinstance(function, NetworkFunction)

    def predict(table: Table) -> Array:
        return function.predict({None: to_dense(to_float_matrix(table)).astype(function.network.dtype or float)})

    encoding = build_identity_encoding(column_count, keeps_sparse=False)
    return TableModel(
        function.dense_equivalent or _HostNetworkFunction(function),
        encoding,
        Verifier(predict),
        request.outputs,
        column_count,
    )


class _HostNetworkFunction(Differentiable):
    """A network that composes with other functions: it accepts any number of points and returns NumPy arrays."""

    def __init__(self, network: NetworkFunction) -> None:
        self._network = network
        self.n_inputs = network.n_inputs
        self.n_outputs = network.n_outputs
        self.has_kinks = network.has_kinks
        self.eps = network.eps

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self._network(to_dense(x))

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        chunks = list(iter_chunks(x.shape[0], self._network.batch_size))
        chunk_results = [self._network.pullback(to_dense(x[part])) for part in chunks]

        def apply_pullback(seeds: Array) -> Array:
            gradients = (pullback(seeds[part]) for part, (_, pullback) in zip(chunks, chunk_results, strict=True))
            return np.concatenate([self._network.device.to_host(gradient) for gradient in gradients], dtype=float)

        return np.concatenate([outputs for outputs, _ in chunk_results]), apply_pullback


ADAPTERS = {
    **dict.fromkeys(["NeuralNetClassifier", "NeuralNetBinaryClassifier", "NeuralNetRegressor"], _translate_skorch),
    **dict.fromkeys(["SKLearnClassifier", "SKLearnRegressor"], _translate_keras),
}
