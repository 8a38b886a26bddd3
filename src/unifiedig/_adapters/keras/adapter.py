"""Adapter for Keras 3 models, which delegates compilation to the active back end."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import prod
from pkgutil import resolve_name
from typing import Any

import keras

from unifiedig._adapters.keras.dense import extract_dense_function
from unifiedig._adapters.keras.layers import (
    call_model,
    find_hooked_layers,
    get_first_argument,
    get_input_names,
    patch_method,
)
from unifiedig._adapters.keras.lookups import has_string_inputs, translate_with_lookups
from unifiedig._adapters.keras.losses import get_declared_kind
from unifiedig._adapters.keras.masks import RowMasks
from unifiedig._ir import AdapterContext, Options, RejectedModelError, TableModel
from unifiedig._networks.compiled.compiler import LayerOutputRecorder, ModelSnapshot
from unifiedig._networks.compiled.network import build_compiled_model
from unifiedig._networks.contract import Inputs, is_regression
from unifiedig._networks.tensors import NetworkModel

_COMPILERS = {"jax": "jax.adapter:JaxCompiler", "tensorflow": "tensorflow.adapter:TensorFlowCompiler"}


def _record_layer_output(
    recorder: LayerOutputRecorder, records_indices: bool, call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a layer's `call` and pass its first output through `recorder`, which may replace it.

    With `records_indices`, the layer is an embedding and its first argument is recorded as the token ids.
    """
    outputs = call(*args, **kwargs)
    if kwargs.get("reverse"):  # A reversible embedding projects hidden states to logits; that is not a lookup.
        return outputs
    if isinstance(outputs, tuple | list):
        return type(outputs)([recorder(outputs[0]), *outputs[1:]])
    return recorder(outputs, get_first_argument(args, kwargs) if records_indices else None)


def _get_fingerprint(model: keras.Layer) -> list[Any]:
    """Return the objects whose replacement requires recompilation. Training changes none of them."""
    layers = model._flatten_layers()
    activations = [getattr(layer, "activation", None) for layer in layers]
    return [(*layers, *activations), tuple(map(id, model.variables)), get_declared_kind(model)]


def _create_snapshot(model: keras.Layer, options: Options) -> ModelSnapshot:
    layers = find_hooked_layers(model, options)
    records_indices = options.attribute_after is None
    variables = model.variables
    # TensorFlow's compiled code reads the variables itself.
    state_variables = variables if keras.backend.backend() == "jax" else []
    masks = RowMasks(model)
    declared = get_declared_kind(model)

    def call(state: list[Any], inputs: Inputs, recorder: LayerOutputRecorder) -> Any:
        with ExitStack() as stack:
            stack.enter_context(keras.StatelessScope(list(zip(state_variables, state, strict=True))))
            path_inputs = stack.enter_context(masks.hold_masks(inputs))
            for layer in layers:
                stack.enter_context(
                    patch_method(layer, "call", partial(_record_layer_output, recorder, records_indices))
                )
            return call_model(model, path_inputs)

    return ModelSnapshot(
        call,
        lambda snapshot, inputs: _get_fingerprint(model),
        state=[variable.value for variable in state_variables],
        weight_count=sum(prod(variable.shape) for variable in variables),
        dtype="float64" if any(variable.dtype == "float64" for variable in variables) else "float32",
        input_names=get_input_names(model),
        has_embedding=bool(find_hooked_layers(model, Options())),
        declared_kind=declared,
        drops_final_activation=not is_regression(options, declared),
        computes_masks=bool(masks.layers),
        extract_dense_function=partial(extract_dense_function, model),
    )


def _translate_layer(model: keras.Layer, context: AdapterContext) -> NetworkModel | TableModel:
    if has_string_inputs(model):
        return translate_with_lookups(model, partial(_translate_network, options=context.options), context.options)
    return _translate_network(model, context.options)


def _translate_network(model: keras.Layer, options: Options) -> NetworkModel:
    backend = keras.backend.backend()
    if not model.built:
        raise ValueError("model is a Keras model that was never built; fit it, or call it on some rows, first.")
    if backend == "torch":
        network_class = resolve_name("unifiedig._adapters.keras.torch:KerasOnTorch")
        return NetworkModel(lambda: network_class(model, options))
    if backend not in _COMPILERS:
        raise RejectedModelError(
            f"Keras's {backend} back end has no gradients; set KERAS_BACKEND to jax, tensorflow or torch."
        )
    compiler = resolve_name(f"unifiedig._adapters.{_COMPILERS[backend]}")()
    return build_compiled_model(lambda: _create_snapshot(model, options), compiler, options)


ADAPTERS = {"Layer": _translate_layer}
