"""A network on tensors of any shape, alone or in a tuple or dict, bound to its background."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.background import normalize_weights
from unifiedig._inputs.frames import get_column_names
from unifiedig._inputs.pairing import Pairing, get_row_labels
from unifiedig._ir import (
    Array,
    AssembledResult,
    CallArguments,
    Options,
    Outputs,
)
from unifiedig._ir.request import InputInfo
from unifiedig._networks import arrays
from unifiedig._networks.arrays import format_input_name, take_rows
from unifiedig._networks.contract import (
    NO_OFFSET,
    Inputs,
    Network,
    restore_structure,
)
from unifiedig._networks.endpoints import ForwardPassError, NetworkEndpoints
from unifiedig._networks.held_inputs import get_input_name
from unifiedig._networks.loaders import read_data_loader
from unifiedig._networks.tensor_request import TensorRequest

_UNEQUAL_LENGTH_HINT = (
    "\nThe inputs differ in length, so together they were read as one row. Give each input one entry for each row, and "
    "pass what all rows share as a fixed argument: unifiedig.TorchModel(model, call_kwargs={...}). For a model that "
    "takes one sample, such as a graph, pass X with a leading axis and wrap it: "
    "TorchModel(lambda rows: torch.stack([model(x, ...) for x in rows]))."
)


@dataclass(frozen=True)
class NetworkModel:
    """The translated model that a framework's adapter returns."""

    #: Called at the start of every explainer call, so that the model's current state is used.
    open_network: Callable[[], Network]

    def bind(self, background: Any, weights: Any, options: Options) -> "BoundTensorModel":
        if options.categorical_features and not options.switches_all_features:
            raise ValueError("categorical_features applies to tree models. Give a network its categories as ids.")
        return BoundTensorModel(self, background, weights, options)


class BoundTensorModel:
    outputs: Outputs | None = None
    supports_switches = True

    def __init__(self, model: NetworkModel, background: Any, weights: Array | None, options: Options) -> None:
        self.model = model
        self.weights = weights
        self.options = options
        self.parts = arrays.split_inputs(background, "background", model.open_network())
        if all(part is None for part in self.parts.values()):
            raise ValueError("background is None; pass a scalar such as 0, one row, or several.")
        if weights is not None:
            normalize_weights(weights.ravel() if options.paired else weights, weights.size)
        self.labels = get_row_labels(background)
        # A data frame without row labels must not gain any when it is parsed again.
        is_renumbered = options.paired and self.labels is None
        self.background = deepcopy(background) if is_renumbered else restore_structure(self.parts)

    def create_request(self, X: Any, arguments: CallArguments) -> TensorRequest:
        return self.create_network_request(self.model.open_network(), self.options, X, arguments, {})

    def create_network_request(
        self, network: Network, options: Options, X: Any, arguments: CallArguments, extra_inputs: Inputs
    ) -> TensorRequest:
        """Return the request for `network`, which also takes `extra_inputs`: held arrays that are not in the result."""
        if arguments.offset is not None:
            raise ValueError(NO_OFFSET)
        user_inputs = read_data_loader(X, network) if arrays.is_loader(X) else arrays.split_inputs(X, "X", network)
        if missing := [key for key, part in user_inputs.items() if part is None]:
            raise ValueError(f"{format_input_name('X', missing[0])} is None; pass an array.")
        background = arrays.match_background_inputs(self.parts, user_inputs)
        expected_names = arrays.resolve_column_names(user_inputs, background, options.feature_names)
        orders = {key: arrays.find_column_order(user_inputs[key], expected_names[key], key) for key in user_inputs}
        rows = {key: np.asarray(p if orders[key] is None else p.iloc[:, orders[key]]) for key, p in user_inputs.items()}
        baselines = {key: None if p is None else np.asarray(p) for key, p in background.items()}
        column_names = {key: get_column_names(user_inputs[key]) or expected_names[key] for key in user_inputs}
        names = column_names.get(None)
        index = next((part.index for part in user_inputs.values() if isinstance(part, pd.DataFrame)), None)
        per_row = 1
        if options.paired:
            baselines, per_row = arrays.flatten_paired_baselines(baselines, rows)
        failures = []
        for has_axis in arrays.list_sample_axis_options(rows, baselines):
            axis = ... if has_axis else None
            try:
                endpoints = NetworkEndpoints(
                    network,
                    take_rows(rows, axis) | extra_inputs,
                    baselines | dict.fromkeys(extra_inputs),
                    None if options.paired else self.weights,
                    options,
                )
            except ForwardPassError as failure:
                failures.append(failure)
                continue
            data = restore_structure(
                {key: np.require(np.asarray(p)[axis], requirements="W") for key, p in user_inputs.items()}
            )
            parts = {
                key: InputInfo(get_input_name(network, key), key in endpoints.held, column_names[key])
                for key in user_inputs
            }
            result_template = AssembledResult(None, data, names and list(names), index, parts)
            pairs = None
            if options.paired:
                pairing = Pairing(self.labels, len(endpoints.weights), per_row, self.weights)
                pairs = partial(pairing.iter_batches, get_row_labels(X))
            return TensorRequest(endpoints, result_template, orders, options, pairs)
        hint = _UNEQUAL_LENGTH_HINT if len(rows) > 1 and not arrays.have_equal_length(rows) else ""
        raise ValueError(f"{failures[0]}{hint}") from failures[0].__cause__
