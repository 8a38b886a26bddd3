"""Keras on the torch back end, where every layer is a `torch.nn.Module`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from unifiedig._adapters.keras.dense import extract_dense_function
from unifiedig._adapters.keras.layers import call_model, find_hooked_layers, get_input_names
from unifiedig._adapters.keras.losses import get_declared_kind
from unifiedig._adapters.keras.masks import RowMasks
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._ir import Function, Options
from unifiedig._networks.contract import Inputs
from unifiedig._networks.output_selection import SelectedOutput


class KerasOnTorch(TorchNetwork):
    def __init__(self, model: keras.Layer, options: Options) -> None:
        self._model = model
        self._masks = RowMasks(model)
        super().__init__(model, options)
        self.declared_kind = get_declared_kind(model)
        self.computes_masks = bool(self._masks.layers)
        self.input_names = get_input_names(model)
        self.n_inputs = len(self.input_names) or 1

    def _list_layers(self) -> list[Any]:
        # Keras does not register the layers of a functional model as torch submodules.
        return self._model._flatten_layers(include_self=False)

    def _find_hooked_layers(self) -> tuple[list[Any], bool]:
        return find_hooked_layers(self._model, self._options), bool(find_hooked_layers(self._model, Options()))

    def extract_dense_function(self, row: Inputs) -> Function | None:
        (array,) = row.values()
        return extract_dense_function(self._model, array.size, self._passes.drops_last)

    @contextmanager
    def _prepare_inputs(self, inputs: Inputs) -> Iterator[Inputs]:
        with keras.StatelessScope(), self._masks.hold_masks(inputs) as path_inputs:
            yield path_inputs

    def _call(self, inputs: Inputs) -> SelectedOutput:
        return call_model(self._model, inputs)
