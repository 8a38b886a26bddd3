"""Detects the final softmax or sigmoid of a traced TensorFlow function."""

from collections.abc import Callable
from math import prod
from typing import Any

import tensorflow as tf

from unifiedig._networks.contract import FinalActivation

RESHAPING_OPS = frozenset({"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"})
#: Operations that only rearrange the entries of their floating-point operands, and so commute with a sigmoid.
_REARRANGING_OPS = RESHAPING_OPS | {"ConcatV2", "GatherV2", "Pack", "Slice", "StridedSlice", "Transpose"}
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def split_final_activation(outputs: tf.Tensor) -> tuple[FinalActivation, Any]:
    """Return the final activation and its input, or `outputs` itself if the activation cannot be removed."""
    last = outputs
    while last.op.type in RESHAPING_OPS:
        last = last.op.inputs[0]
    if last.op.type == "Softmax" and 1 < last.shape[-1] == prod(outputs.shape[1:]):
        return "softmax", tf.reshape(last.op.inputs[0], tf.shape(outputs))
    sources = _find_source_tensors(outputs)
    if all(source.op.type == "Sigmoid" for source in sources):
        return "sigmoid", _build_logits(outputs)
    return "hidden sigmoid" if all(map(_is_sigmoid, sources)) else None, outputs


def _find_source_tensors(tensor: tf.Tensor) -> list[Any]:
    """Return the tensors that `tensor` is a rearrangement of."""
    operands = [operand for operand in tensor.op.inputs if operand.dtype.is_floating]
    if tensor.op.type not in _REARRANGING_OPS or not operands:
        return [tensor]
    return [source for operand in operands for source in _find_source_tensors(operand)]


def _build_logits(tensor: tf.Tensor) -> Any:
    """Rebuild `tensor` with each sigmoid replaced by its input."""
    op = tensor.op
    if op.type == "Sigmoid":
        return op.inputs[0]
    operands = [_build_logits(operand) if operand.dtype.is_floating else operand for operand in op.inputs]
    return _create_op_function(op)(*operands)


def _create_op_function(op: tf.Operation) -> Callable[..., Any]:
    """Return a function that applies `op` to new operands."""
    if op.type == "ConcatV2":
        return lambda *operands: tf.concat(operands[:-1], operands[-1])
    if op.type == "Pack":
        return lambda *operands: tf.stack(operands, op.get_attr("axis"))
    if op.type in RESHAPING_OPS:
        return lambda operand, *_: tf.cast(tf.reshape(operand, tf.shape(op.outputs[0])), op.outputs[0].dtype)
    names = [argument.name for argument in op.op_def.input_arg]
    attributes = {
        attribute.name: op.get_attr(attribute.name) for attribute in op.op_def.attr if attribute.type != "type"
    }
    return lambda *operands: getattr(tf.raw_ops, op.type)(**dict(zip(names, operands, strict=True)), **attributes)


def _is_sigmoid(tensor: tf.Tensor) -> bool:
    """Return whether `tensor` comes from a sigmoid, even inside a nested ``tf.function`` such as a SavedModel's."""
    op = tensor.op
    if op.type not in _CALL_OPS:
        return op.type == "Sigmoid"
    body = op.graph._get_function(op.get_attr("f").name).graph
    return all(map(_is_sigmoid, _find_source_tensors(body.outputs[tensor.value_index])))
