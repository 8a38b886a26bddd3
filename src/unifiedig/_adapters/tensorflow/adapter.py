"""TensorFlow functions, and the compiler that also runs Keras on TensorFlow."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from unifiedig._adapters.tensorflow.device import TensorFlowDevice
from unifiedig._adapters.tensorflow.final_activations import RESHAPING_OPS, split_final_activation
from unifiedig._ir import AdapterContext, Array, Options
from unifiedig._ir.device import Device
from unifiedig._networks.compiled.compiler import (
    Compiler,
    GradientSource,
    LayerOutputRecorder,
    LayerOutputs,
    ModelSnapshot,
    TracedPass,
    reject_attribute_after,
)
from unifiedig._networks.compiled.network import build_compiled_model
from unifiedig._networks.contract import (
    FinalActivation,
    Inputs,
    Key,
    is_regression,
    restore_structure,
    split_output_selection,
)
from unifiedig._networks.obstacles import Obstacle
from unifiedig._networks.output_selection import RETURN_ONE, SelectedOutput, select_output
from unifiedig._networks.tensors import NetworkModel
from unifiedig._wrappers import TensorFlowModel

#: Floating-point operations with a discontinuous gradient.
_KINKED_OPS = frozenset({
    "Abs", "ClipByValue", "FloorMod", "Greater", "GreaterEqual", "LeakyRelu", "Less", "LessEqual", "Max", "MaxPool",
    "MaxPool3D", "MaxPoolV2", "Maximum", "Min", "Minimum", "Relu", "Relu6", "Selu", "TopKV2",
})  # fmt: skip
_MANTISSA_BITS = {tf.float64: 52, tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
_EPS = {dtype.as_datatype_enum: 2.0**-bits for dtype, bits in _MANTISSA_BITS.items()}
_OBSTACLES = {
    **dict.fromkeys(("Ceil", "Floor", "Rint", "Round", "Sign"), Obstacle.ROUNDING),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopKV2"), Obstacle.SELECTION),
    **dict.fromkeys(("PyFunc", "PyFuncStateless"), Obstacle.CONVERSION),
}


class _ForwardPass(NamedTuple):
    #: The outputs to explain: `returned` without its final softmax or sigmoid, if that is removed.
    outputs: tf.Tensor
    returned: tf.Tensor
    recorded_layer_outputs: list[Any]
    final_activation: FinalActivation
    is_logits: bool


class TensorFlowCompiler(Compiler):
    def create_device(
        self, snapshot: ModelSnapshot, outputs: tf.Tensor, dtype: DTypeLike, compute_padded_size: Callable[[int], int]
    ) -> Device:
        return Device(dtype) if outputs.device.endswith("CPU:0") else TensorFlowDevice(dtype, outputs.device)

    def trace_graph(self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs) -> TracedPass:
        traces: list[TracedPass] = []

        def record_trace(traced_inputs: Inputs, replacements: LayerOutputs) -> None:
            float_inputs = {key: tensor for key, tensor in traced_inputs.items() if tensor.dtype.is_floating}
            leaves = {GradientSource(False, key): tensor for key, tensor in float_inputs.items()}
            leaves |= {GradientSource(True, index): tensor for index, tensor in replacements.items()}
            outputs, _, recorded, final_activation, is_logits = self._run_forward_pass(
                snapshot, traced_inputs, replacements
            )
            eps, has_kinks, element_count = _analyze_graph(outputs.graph)
            obstacles = _find_obstacles(outputs.graph)
            gradients = zip(leaves, tf.gradients(outputs, [*leaves.values()]) if leaves else (), strict=True)
            reached = frozenset(key for key, gradient in gradients if gradient is not None)
            shapes = [tuple(values.shape) for values, _ in recorded]
            traces.append(
                TracedPass(final_activation, shapes, eps, has_kinks, reached, element_count, is_logits, obstacles)
            )

        _compile_function(record_trace, inputs, replacements)
        return traces[-1]

    def compile_forward(
        self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs
    ) -> Callable[..., Any]:
        def run_forward(traced_inputs: Inputs, replacements: LayerOutputs) -> Any:
            outputs, returned, recorded, _, _ = self._run_forward_pass(snapshot, traced_inputs, replacements)
            layer_outputs = [] if replacements else [(_promote_to_float32(values), ids) for values, ids in recorded]
            return outputs, returned, layer_outputs

        return _compile_function(run_forward, inputs, replacements)

    def compile_backward(
        self,
        snapshot: ModelSnapshot,
        inputs: Inputs,
        replacements: LayerOutputs,
        seeds: Array,
        moving_keys: tuple[Key, ...],
    ) -> Callable[..., Any]:
        def run_backward(traced_inputs: Inputs, replacements: LayerOutputs, seeds: Any) -> Any:
            leaves = [*(traced_inputs[key] for key in moving_keys), *replacements.values()]
            outputs = tf.reshape(self._run_forward_pass(snapshot, traced_inputs, replacements).outputs, seeds.shape[1:])
            gradients_by_seed = [
                tf.gradients(outputs, leaves, seed, unconnected_gradients="zero")
                for seed in tf.unstack(tf.cast(seeds, outputs.dtype))
            ]
            return outputs, [
                tf.stack([*map(tf.convert_to_tensor, gradients)]) for gradients in zip(*gradients_by_seed, strict=True)
            ]

        return _compile_function(run_backward, inputs, replacements, seeds)

    def _run_forward_pass(self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs) -> _ForwardPass:
        inputs, output_indices = split_output_selection(inputs)
        recorder = LayerOutputRecorder(replacements, _reshape_and_cast)
        with tf.compat.v1.get_default_graph().gradient_override_map({"StopGradient": "Identity"}):
            returned, is_logits = snapshot.call(snapshot.state, _to_tensors(inputs, snapshot), recorder)
        returned = tf.convert_to_tensor(returned)
        final_activation, scores = (
            split_final_activation(returned) if snapshot.drops_final_activation else (None, returned)
        )
        outputs, returned = (
            _promote_to_float32(_select_outputs(tensor, output_indices)) for tensor in (scores, returned)
        )
        return _ForwardPass(outputs, returned, recorder.recorded, final_activation, is_logits)


def _select_outputs(outputs: tf.Tensor, output_indices: Any) -> tf.Tensor:
    if output_indices is None:
        return outputs
    return tf.gather(tf.reshape(outputs, (output_indices.shape[0], -1)), output_indices, batch_dims=1)


def _compile_function(
    function: Callable[..., Any], inputs: Inputs, replacements: LayerOutputs, *seeds: Array
) -> Callable[..., Any]:
    """Trace `function` for the shapes and dtypes of these arguments.

    The traced function takes a flat argument list, since TensorFlow sorts the keys of a dict.
    """
    keys = list(inputs)
    layer_indices = list(replacements)

    def call_with_flat_arguments(*arrays: Any) -> Any:
        traced_inputs = dict(zip(keys, arrays, strict=False))
        replaced = dict(zip(layer_indices, arrays[len(keys) :], strict=False))
        return function(traced_inputs, replaced, *arrays[len(keys) + len(layer_indices) :])

    specs = [tf.TensorSpec(array.shape, array.dtype) for array in (*inputs.values(), *replacements.values(), *seeds)]
    try:
        concrete = tf.function(call_with_flat_arguments, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:  # Python branches or loops on a tensor.
        concrete = tf.function(call_with_flat_arguments).get_concrete_function(*specs)

    def run_compiled(state: Any, inputs: Inputs, replacements: LayerOutputs, *seeds: Array) -> Any:
        try:
            return concrete(*map(tf.convert_to_tensor, (*inputs.values(), *replacements.values(), *seeds)))
        except tf.errors.InvalidArgumentError as error:
            # TensorFlow puts the cause after the stack trace of graph construction.
            raise ValueError(error.message.rpartition("\n\t [[")[0].rpartition("\n")[2] or error.message) from error

    return run_compiled


def _find_obstacles(graph: tf.Graph) -> frozenset[Obstacle]:
    """Return the operations that block gradients.

    ``stop_gradient`` is bypassed unless it is in a function that was traced earlier, such as a SavedModel's.
    """
    nested = [node for function in graph.as_graph_def().library.function for node in function.node_def]
    names = {op.type for op in graph.get_operations()} | {node.op for node in nested}
    obstacles = {_OBSTACLES[name] for name in names & _OBSTACLES.keys()}
    if any(node.op == "StopGradient" and "_gradient_op_type" not in node.attr for node in nested):
        obstacles.add(Obstacle.STOP_GRADIENT)
    return frozenset(obstacles)


def _analyze_graph(graph: tf.Graph) -> tuple[float, bool, int]:
    """Return the largest machine epsilon in `graph`, whether it has a kink, and its total tensor element count."""
    operations = [op for op in graph.get_operations() if "T" in op.node_def.attr and not _is_rounding_guard(op)]
    nested_nodes = [node for function in graph.as_graph_def().library.function for node in function.node_def]
    nodes = [*(op.node_def for op in operations), *(node for node in nested_nodes if "T" in node.attr)]
    float_ops = {(node.op, _EPS[node.attr["T"].type]) for node in nodes if node.attr["T"].type in _EPS}
    element_count = sum(result.shape.num_elements() or 0 for op in operations for result in op.outputs)
    return (
        max((eps for _, eps in float_ops), default=0.0),
        any(name in _KINKED_OPS for name, _ in float_ops),
        element_count,
    )


def _is_rounding_guard(op: tf.Operation) -> bool:
    """Return whether `op` is a clip that only protects a root or logarithm from rounding, as in layer normalization."""

    def is_read_by_root_or_log(op: tf.Operation) -> bool:
        consumers = op.outputs[0].consumers()
        return bool(consumers) and all(
            consumer.type in ("Log", "Rsqrt", "Sqrt")
            or (consumer.type in RESHAPING_OPS | {"AddV2"} and is_read_by_root_or_log(consumer))
            for consumer in consumers
        )

    return op.type in ("Abs", "Maximum") and is_read_by_root_or_log(op)


def _reshape_and_cast(replacement: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(replacement, tf.shape(original)), original.dtype)


def _promote_to_float32(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _to_tensors(inputs: Inputs, snapshot: ModelSnapshot) -> Inputs:
    tensors = {key: tf.convert_to_tensor(tensor) for key, tensor in inputs.items()}
    return {
        key: tf.cast(tensor, snapshot.dtype) if tensor.dtype.is_floating else tensor for key, tensor in tensors.items()
    }


def _compute_fingerprint(snapshot: ModelSnapshot, inputs: Inputs) -> list[Array]:
    """Return the outputs of an eager pass, which is much faster than tracing again."""
    recorder = LayerOutputRecorder({}, _reshape_and_cast)
    return [np.asarray(snapshot.call(snapshot.state, _to_tensors(inputs, snapshot), recorder).tensor)]


def _create_snapshot(model: TensorFlowModel, options: Options) -> ModelSnapshot:
    def call(state: Any, inputs: Inputs, recorder: LayerOutputRecorder) -> SelectedOutput:
        return select_output(model.fn(restore_structure(inputs), **(model.call_kwargs or {})), RETURN_ONE)

    owner = getattr(model.fn, "__self__", model.fn)
    variables = [variable for variable in getattr(owner, "variables", ()) if tf.as_dtype(variable.dtype).is_floating]
    dtype = tf.as_dtype(model.dtype or (variables[0].dtype if variables else tf.float32))
    if not dtype.is_floating:
        raise ValueError(f"dtype must be a floating-point type, such as 'float32', but got {model.dtype!r}.")
    return ModelSnapshot(
        call,
        _compute_fingerprint,
        weight_count=sum(prod(variable.shape) for variable in variables),
        dtype=dtype.name,
        labels=tuple(model.output_names) if model.output_names else None,
        drops_final_activation=not is_regression(options, None),
    )


def translate(model: TensorFlowModel, context: AdapterContext) -> NetworkModel:
    reject_attribute_after(model, context.options)
    return build_compiled_model(lambda: _create_snapshot(model, context.options), TensorFlowCompiler(), context.options)
