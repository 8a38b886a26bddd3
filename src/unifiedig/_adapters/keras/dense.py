"""Translates a Keras model of dense layers to a `Function`, so that the exact solvers apply."""

from math import prod
from typing import Any

import keras
import numpy as np
from keras import activations, layers

from unifiedig._ir import Array, Function
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.elementwise import (
    EXP,
    GELU,
    RELU,
    SELU,
    SIGMOID,
    SILU,
    SOFTPLUS,
    TANH,
    make_elu,
    make_leaky_relu,
)
from unifiedig._networks.dense_graph import (
    MAX_DENSE_WEIGHTS,
    GraphNode,
    add_nodes,
    build_dense_function,
    concatenate_nodes,
)

_ACTIVATIONS: dict[Any, Any] = {
    activations.elu: make_elu(),
    activations.exponential: EXP,
    activations.gelu: GELU,
    activations.leaky_relu: make_leaky_relu(negative_slope=0.2),
    activations.relu: RELU,
    activations.selu: SELU,
    activations.sigmoid: SIGMOID,
    activations.silu: SILU,
    activations.softmax: "softmax",
    activations.softplus: SOFTPLUS,
    activations.tanh: TANH,
}
#: Layers that are the identity on two-dimensional inputs at inference time.
_IDENTITY_LAYERS = (
    layers.ActivityRegularization, layers.AlphaDropout, layers.Dropout, layers.Flatten, layers.GaussianDropout,
    layers.GaussianNoise, layers.Identity, layers.InputLayer,
)  # fmt: skip


def extract_dense_function(model: keras.Layer, input_count: int, drop_last: bool) -> Function | None:
    """Return the equivalent function of `input_count` inputs, or None if `model` is too large or not dense.

    With `drop_last`, a final softmax or sigmoid is omitted.
    """
    if sum(prod(weight.shape) for weight in model.weights) > MAX_DENSE_WEIGHTS:
        return None
    try:
        return build_dense_function(_apply_layer(model, [GraphNode(input_count)]), drop_last=drop_last)
    except (KeyError, ValueError):  # Unsupported layer, activation or shape.
        return None


def _apply_layer(layer: keras.Layer, inputs: list[GraphNode]) -> GraphNode:
    """Append `layer` to the graph. Raise `KeyError` or `ValueError` if it is unsupported."""
    layer_type = type(layer)
    is_unmodified = "call" not in vars(layer) and not getattr(layer, "quantization_mode", None)
    if not is_unmodified or getattr(layer, "data_format", None) == "channels_first":
        raise ValueError(layer)
    if _is_keras_type(layer, "Functional") and len(layer.outputs) == 1:
        return _apply_functional_model(layer, inputs)
    if _is_keras_type(layer, "Add") and len(inputs) > 1:
        return add_nodes(inputs)
    if _is_keras_type(layer, "Concatenate"):
        return concatenate_nodes(inputs)
    (graph_node,) = inputs
    if layer_type is keras.Sequential:
        for inner in layer.layers:
            graph_node = _apply_layer(inner, [graph_node])
        return graph_node
    if layer_type is layers.Dense:
        bias = _to_float_array(layer.bias) if layer.use_bias else 0.0
        graph_node = graph_node.apply_affine(Affine(_to_float_array(layer.kernel), bias))
    if layer_type in (layers.Dense, layers.Activation):
        is_linear = layer.activation is activations.linear
        return graph_node if is_linear else graph_node.apply_activation(_ACTIVATIONS[layer.activation])
    return graph_node if layer_type in _IDENTITY_LAYERS else _apply_elementwise_layer(layer, graph_node)


def _is_keras_type(operation: Any, name: str) -> bool:
    """Compare by class name, since a Keras layer and the equivalent operation are distinct classes."""
    return type(operation).__name__ == name and type(operation).__module__.startswith("keras.")


def _apply_functional_model(model: keras.Layer, inputs: list[GraphNode]) -> GraphNode:
    graph_nodes = dict(zip(map(id, model.inputs), inputs, strict=True))
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in (node for node in model._nodes_by_depth[depth] if node.input_tensors):
            arguments = [*node.arguments.args, *node.arguments.kwargs.values()]
            (output,) = node.output_tensors
            # Merged tensors must have shape (rows, columns). `training=True` and constant operands are unsupported.
            is_flat = len(node.input_tensors) == 1 or all(len(t.shape) == 2 for t in [*node.input_tensors, output])
            if not is_flat or any(_is_constant_argument(leaf) for leaf in keras.tree.flatten(arguments)):
                raise ValueError(node)
            graph_nodes[id(output)] = _apply_layer(
                node.operation, [graph_nodes[id(tensor)] for tensor in node.input_tensors]
            )
    return graph_nodes[id(model.outputs[0])]


def _is_constant_argument(argument: Any) -> bool:
    """Return whether a call argument is neither a symbolic tensor nor a default (None or False)."""
    return not (isinstance(argument, keras.KerasTensor) or argument is None or argument is False)


def _apply_elementwise_layer(layer: keras.Layer, graph_node: GraphNode) -> GraphNode:
    layer_type = type(layer)
    is_plain_relu = layer_type is layers.ReLU and layer.max_value is None and not layer.threshold
    if is_plain_relu or layer_type is layers.LeakyReLU:
        return graph_node.apply_activation(make_leaky_relu(layer.negative_slope) if layer.negative_slope else RELU)
    if layer_type in (layers.ELU, layers.Softmax):
        return graph_node.apply_activation(make_elu(layer.alpha) if layer_type is layers.ELU else "softmax")
    if layer_type is layers.BatchNormalization:
        weight = _to_float_array(layer.gamma) if layer.scale else 1.0
        bias = _to_float_array(layer.beta) if layer.center else 0.0
        return graph_node.apply_normalization(
            _to_float_array(layer.moving_mean), _to_float_array(layer.moving_variance) + layer.epsilon, weight, bias
        )
    if layer_type is layers.Rescaling and np.ndim(layer.scale) == np.ndim(layer.offset) == 0:
        return graph_node.apply_scale(layer.scale, layer.offset)
    if layer_type is layers.Normalization and not layer.invert:
        factor = 1 / np.maximum(np.sqrt(_to_float_array(layer.variance)), keras.config.epsilon())
        return graph_node.apply_scale(factor, -factor * _to_float_array(layer.mean))
    raise ValueError(layer)


def _to_float_array(tensor: keras.KerasTensor) -> Array:
    return np.asarray(keras.ops.convert_to_numpy(tensor), float)
