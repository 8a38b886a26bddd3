"""Keras models with one input per data frame column, including strings.

The lookup layers are split off and evaluated as an opaque preprocessing step.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import KerasTensor

from unifiedig._adapters.network_estimators import build_table_model
from unifiedig._inputs.columns import iterate_columns, to_float_column
from unifiedig._inputs.compose import OpaqueSteps
from unifiedig._inputs.steps.opaque import prepend_opaque_steps
from unifiedig._inputs.steps.row_independence import RowIndependenceCheck
from unifiedig._ir import Array, Options, Table, TableModel
from unifiedig._ir.functions.combine import make_slices
from unifiedig._networks.tensors import NetworkModel


def has_string_inputs(model: keras.Layer) -> bool:
    """Return whether `model` has several scalar inputs, some of them strings, with fixed-size unmasked encodings."""
    inputs = getattr(model, "_inputs", None) or ()
    has_strings = any(tensor.dtype == "string" for tensor in inputs)
    if not (has_strings and len(inputs) > 1 and all(tensor.shape[1:] in ((), (1,)) for tensor in inputs)):
        return False
    has_masks = any(getattr(layer, "mask_zero", False) for layer in model._flatten_layers())
    shapes = [tensor.shape[1:] for tensor in _find_encodings(model)]
    return bool(shapes) and not has_masks and all(None not in shape for shape in shapes)


def translate_with_lookups(
    model: keras.Model, translate: Callable[[keras.Model], NetworkModel], options: Options
) -> TableModel:
    """Split `model` into an encoder and a differentiable head, and translate the head with `translate`."""
    encodings = _find_encodings(model)
    encoder = keras.Model(model.inputs, encodings)
    column_counts = [prod(tensor.shape[1:]) for tensor in encodings]
    flat_input = keras.Input((sum(column_counts),))
    reshaped_inputs = [
        keras.ops.reshape(flat_input[:, column_slice], (-1, *tensor.shape[1:]))
        for tensor, column_slice in zip(encodings, make_slices(column_counts), strict=True)
    ]
    head = keras.Model(flat_input, keras.Model(encodings, model.output).call(reshaped_inputs))
    if getattr(model, "loss", None):
        head.compile(optimizer=None, loss=model.loss)

    def encode_table(table: Table) -> Array:
        columns = enumerate(zip(iterate_columns(table), model.inputs, strict=True))
        results = encoder(
            [_to_input_tensor(column, tensor, index) for index, (column, tensor) in columns], training=False
        )
        arrays = map(keras.ops.convert_to_numpy, keras.tree.flatten(results))
        return np.hstack([array.reshape(len(array), -1) for array in arrays], dtype=float)

    names = sorted(model.input) if isinstance(model.input, dict) else [tensor.name for tensor in model.inputs]
    head_model = build_table_model("Keras model", translate(head), options, sum(column_counts))
    check = RowIndependenceCheck(
        encode_table, "The input encoder of this Keras model", "Give its lookup layers a fixed vocabulary."
    )
    steps = OpaqueSteps("the model's lookup layers")
    return prepend_opaque_steps(encode_table, head_model, steps, len(names), tuple(names), check.bind)


def _find_encodings(model: keras.Model) -> list[KerasTensor]:
    """Return the tensors at the boundary between the non-differentiable encoder and the differentiable head."""
    nodes = [
        node for _, nodes_at_depth in sorted(model._nodes_by_depth.items(), reverse=True) for node in nodes_at_depth
    ]
    encoder_tensor_ids: set[int] = set()
    for node in reversed(nodes):
        is_float = all(keras.backend.is_float_dtype(tensor.dtype) for tensor in (*node.input_tensors, *node.outputs))
        is_encoder_node = not is_float or node.is_input or isinstance(node.operation, keras.layers.Discretization)
        if is_encoder_node or any(id(tensor) in encoder_tensor_ids for tensor in node.outputs):
            encoder_tensor_ids.update(map(id, (*node.input_tensors, *node.outputs)))
    head_nodes = [node for node in nodes if id(node.outputs[0]) not in encoder_tensor_ids]
    return list(
        {
            id(tensor): tensor
            for node in head_nodes
            for tensor in node.input_tensors
            if id(tensor) in encoder_tensor_ids
        }.values()
    )


def _to_input_tensor(column: Any, tensor: KerasTensor, column_index: int) -> Any:
    """Convert `column` to the dtype and shape of the model input `tensor`.

    An integer input rejects fractions, which makes the path treat it as categorical and switch at the midpoint.
    """
    if tensor.dtype == "string":
        values = np.asarray(column, object)
        if pd.api.types.infer_dtype(values, skipna=False) != "string":
            raise ValueError(
                f"The input {tensor.name!r} expects strings, but its column contains missing values or other types; "
                "convert or impute that column."
            )
    else:
        values = to_float_column(column, column_index)
        if not keras.backend.is_float_dtype(tensor.dtype) and (values != np.rint(values)).any():
            raise ValueError(
                f"The input {tensor.name!r} expects integers ({tensor.dtype}), but its column contains fractions or "
                "missing values; round or impute that column."
            )
        values = values.astype(tensor.dtype)
    return keras.ops.convert_to_tensor(values.reshape(-1, *tensor.shape[1:]), tensor.dtype)
