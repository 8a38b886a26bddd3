"""JAX functions, and the compiler that also runs Keras on JAX."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from unifiedig._adapters.jax.device import JaxDevice, set_precision
from unifiedig._adapters.jax.graph import KINK, JaxprInterpreter, Node, is_floating_point, split_final_activation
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
    Inputs,
    InvalidNetworkError,
    Key,
    is_regression,
    restore_structure,
    split_output_selection,
)
from unifiedig._networks.output_selection import RETURN_ONE, SelectedOutput, select_output
from unifiedig._networks.tensors import NetworkModel
from unifiedig._wrappers import JaxModel


class JaxCompiler(Compiler):
    """With `finds_lookups`, embedding lookups are detected in the jaxpr, for models that have no layers to hook."""

    def __init__(self, *, finds_lookups: bool = False) -> None:
        self._finds_lookups = finds_lookups

    def create_device(
        self, snapshot: ModelSnapshot, outputs: jax.Array, dtype: DTypeLike, compute_padded_size: Callable[[int], int]
    ) -> Device:
        is_on_host = all(device.platform == "cpu" and device.id == 0 for device in outputs.devices())
        return Device(dtype) if is_on_host else JaxDevice(dtype, outputs.devices(), snapshot, compute_padded_size)

    def trace_graph(self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs) -> TracedPass:
        traces: list[TracedPass] = []
        with set_precision(snapshot):
            arguments = snapshot.state, OrderedDict(inputs), replacements
            jax.eval_shape(lambda *traced: traces.append(self._run_forward_pass(snapshot, *traced)[-1]), *arguments)
        return traces[0]

    def compile_forward(
        self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs
    ) -> Callable[..., Any]:
        def run_forward(state: Any, traced_inputs: Inputs, replacements: LayerOutputs) -> Any:
            outputs, returned, recorded, _ = self._run_forward_pass(snapshot, state, traced_inputs, replacements)
            layer_outputs = [] if replacements else [(_promote_to_float32(values), ids) for values, ids in recorded]
            return outputs, returned, layer_outputs

        return _compile_function(run_forward, snapshot)

    def compile_backward(
        self,
        snapshot: ModelSnapshot,
        inputs: Inputs,
        replacements: LayerOutputs,
        seeds: Array,
        moving_keys: tuple[Key, ...],
    ) -> Callable[..., Any]:
        layer_indices = list(replacements)

        def run_backward(state: Any, traced_inputs: Inputs, replacements: LayerOutputs, seeds: Any) -> Any:
            def compute_outputs(leaves: list[Any]) -> Any:
                perturbed_inputs = traced_inputs | dict(zip(moving_keys, leaves, strict=False))
                replaced = dict(zip(layer_indices, leaves[len(moving_keys) :], strict=True))
                return self._run_forward_pass(snapshot, state, perturbed_inputs, replaced)[0].reshape(seeds.shape[1:])

            outputs, pullback = jax.vjp(
                compute_outputs,
                [traced_inputs[key] for key in moving_keys] + [replacements[index] for index in layer_indices],
            )
            return outputs, jax.vmap(pullback)(seeds.astype(outputs.dtype))[0]

        return _compile_function(run_backward, snapshot)

    def _run_forward_pass(
        self, snapshot: ModelSnapshot, state: Any, inputs: Inputs, replacements: LayerOutputs
    ) -> tuple[Any, Any, list[Any], TracedPass]:
        """Return the outputs to explain, the model's outputs, the recorded layer outputs and the graph's properties."""
        inputs, output_indices = split_output_selection(inputs)
        inputs = OrderedDict(inputs)  # JAX sorts the keys of a plain dict.

        is_logits = False

        def call_model(inputs: Inputs, replacements: LayerOutputs) -> Any:
            nonlocal is_logits
            recorder = LayerOutputRecorder(replacements, _reshape_and_cast)
            returned, is_logits = snapshot.call(state, _to_tensors(inputs, snapshot), recorder)
            return returned, recorder.recorded

        closed_jaxpr, shapes = jax.make_jaxpr(call_model, return_shape=True)(inputs, replacements)
        input_nodes = [_create_source_node(GradientSource(False, key), array) for key, array in inputs.items()]
        input_nodes += [
            _create_source_node(GradientSource(True, index), array) for index, array in sorted(replacements.items())
        ]
        recorder = LayerOutputRecorder(replacements, _reshape_and_cast)

        def record_lookup(node: Node, indices: jax.Array) -> Node:
            values = recorder(node.value.reshape(*indices.shape, -1), indices).reshape(node.value.shape)
            return Node(values, frozenset({GradientSource(True, len(recorder.recorded) - 1)}))

        interpreter = JaxprInterpreter(record_lookup if self._finds_lookups else None)
        nodes = interpreter.evaluate_jaxpr(closed_jaxpr, input_nodes)
        recorded = (
            recorder.recorded or jax.tree.unflatten(jax.tree.structure(shapes), [node.value for node in nodes])[1]
        )
        final_activation, scores = (
            split_final_activation(nodes[0]) if snapshot.drops_final_activation else (None, nodes[0].value)
        )
        outputs, returned = (
            _promote_to_float32(_select_outputs(array, output_indices)) for array in (scores, nodes[0].value)
        )
        sources = nodes[0].sources
        graph = TracedPass(
            final_activation=final_activation,
            layer_output_shapes=[values.shape for values, _ in recorded],
            eps=max(interpreter.eps, float(jnp.finfo(outputs.dtype).eps)),
            has_kinks=KINK in sources,
            reached=sources - {KINK},
            element_count=interpreter.element_count,
            is_logits=is_logits,
            obstacles=frozenset(interpreter.obstacles),
        )
        return outputs, returned, recorded, graph


def _create_source_node(source: GradientSource, array: jax.Array) -> Node:
    return Node(array, frozenset({source} if is_floating_point(array) else ()), has_ids=not source.is_layer_output)


def _select_outputs(outputs: jax.Array, output_indices: Any) -> jax.Array:
    if output_indices is None:
        return outputs
    return jnp.take_along_axis(outputs.reshape(len(output_indices), -1), output_indices, axis=1)


def _reshape_and_cast(replacement: jax.Array, original: jax.Array) -> jax.Array:
    return replacement.reshape(original.shape).astype(original.dtype)


def _promote_to_float32(array: Any) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _to_tensors(inputs: Inputs, snapshot: ModelSnapshot) -> Inputs:
    return {
        key: jnp.asarray(array, snapshot.dtype if is_floating_point(array) else None) for key, array in inputs.items()
    }


def _compile_function(function: Callable[..., Any], snapshot: ModelSnapshot) -> Callable[..., Any]:
    compiled = jax.jit(function)

    def run_compiled(state: Any, inputs: Inputs, *arguments: Any) -> Any:
        with set_precision(snapshot):
            return compiled(state, OrderedDict(inputs), *arguments)

    return run_compiled


def _to_inference_mode(fn: Any) -> Any:
    """Return a copy of `fn` in evaluation mode if it is a Flax NNX or Equinox module, and otherwise `fn`."""
    nnx = sys.modules.get("flax.nnx")
    equinox = sys.modules.get("equinox")
    if nnx and isinstance(fn, nnx.Module):
        fn = nnx.clone(fn)
        fn.eval()
    elif nnx and isinstance(getattr(fn, "__self__", None), nnx.Module):
        fn = getattr(_to_inference_mode(fn.__self__), fn.__name__)
    return equinox.nn.inference_mode(fn) if equinox and isinstance(fn, equinox.Module) else fn


def _compute_fingerprint(snapshot: ModelSnapshot, inputs: Inputs) -> list[Any]:
    """Return the jaxpr as text, and the arrays that it captures from closures."""

    def call_model(state: Any, arrays: list[Any]) -> Any:
        tensors = _to_tensors(dict(zip(inputs, arrays, strict=True)), snapshot)
        return snapshot.call(state, tensors, LayerOutputRecorder({}, _reshape_and_cast)).tensor

    with set_precision(snapshot):
        closed_jaxpr = jax.make_jaxpr(call_model)(snapshot.state, [*inputs.values()])
    return [
        str(closed_jaxpr.jaxpr),
        *(array if isinstance(array, jax.Array) else np.array(array) for array in closed_jaxpr.consts),
    ]


def _create_snapshot(model: JaxModel, options: Options) -> ModelSnapshot:
    leaves, tree = jax.tree.flatten((model.fn, model.params))
    state = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray) and is_floating_point(leaf)
    }

    def call(state: dict[int, Any], inputs: Inputs, recorder: LayerOutputRecorder) -> SelectedOutput:
        fn, params = map(
            _to_inference_mode, tree.unflatten([state.get(index, leaf) for index, leaf in enumerate(leaves)])
        )
        leading_arguments = () if params is None else (params,)

        is_logits = False

        def compute_outputs(x: Any) -> Any:
            nonlocal is_logits
            returned = fn(*leading_arguments, x, **(model.call_kwargs or {}))
            outputs, is_logits = select_output(returned, RETURN_ONE, one_sample=model.vectorize)
            return outputs

        x = restore_structure(inputs)
        outputs = jax.vmap(compute_outputs)(x) if model.vectorize else _call_batched(compute_outputs, x)
        return SelectedOutput(outputs, is_logits)

    snapshot = ModelSnapshot(
        call,
        _compute_fingerprint,
        state,
        sum(leaf.size for leaf in state.values()),
        _resolve_dtype(model, state),
        has_embedding=True,
    )
    with set_precision(snapshot):
        state = {index: leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for index, leaf in state.items()}
    labels = tuple(model.output_names) if model.output_names else None
    return replace(snapshot, state=state, labels=labels, drops_final_activation=not is_regression(options, None))


def _call_batched(compute_outputs: Callable[[Any], Any], x: Any) -> jax.Array:
    """Call `compute_outputs` on the batch `x`, and add a hint to errors that suggest a single-sample function."""
    row_count = len(jax.tree.leaves(x)[0])
    hint = "If fn takes one sample instead of a batch, pass vectorize=True to JaxModel."
    try:
        outputs = compute_outputs(x)
    except InvalidNetworkError:
        raise
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}\n{hint}") from error
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
        raise ValueError("fn mutates an NNX module in a closure. Pass the module itself as fn or params.") from error
    if row_count > 1 and outputs.shape[:1] != (row_count,):
        raise ValueError(f"its output has shape {outputs.shape} for {row_count} rows. {hint}")
    return outputs


def _resolve_dtype(model: JaxModel, state: dict[int, Any]) -> str | None:
    """Return the input dtype: `model.dtype`, that of the largest parameter, or JAX's default (None if x64 is on)."""
    if model.dtype is not None:
        if not jnp.issubdtype(model.dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, such as 'float32', but got {model.dtype!r}.")
        return jnp.dtype(model.dtype).name
    if state:
        largest = max(state.values(), key=lambda leaf: leaf.size)
        return (largest.dtype if isinstance(largest, jax.Array) else jax.dtypes.canonicalize_dtype(largest.dtype)).name
    return None if jax.config.jax_enable_x64 else "float32"


def translate(model: JaxModel, context: AdapterContext) -> NetworkModel:
    reject_attribute_after(model, context.options)
    return build_compiled_model(
        lambda: _create_snapshot(model, context.options), JaxCompiler(finds_lookups=True), context.options
    )
