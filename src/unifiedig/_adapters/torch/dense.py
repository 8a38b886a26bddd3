"""Extraction of a dense network, which has closed-form attributions, by tracing one forward pass.

Every use of a tensor is intercepted, including a branch on its value, so any other ``forward`` is rejected.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from unifiedig._adapters.torch.device import to_numpy
from unifiedig._adapters.torch.graph import AutogradGraph
from unifiedig._ir import Function
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.elementwise import GELU, RELU, SELU, SIGMOID, SILU, TANH, make_elu, make_leaky_relu
from unifiedig._networks.dense_graph import GraphNode, add_nodes, build_dense_function, concatenate_nodes

#: Operations that do not depend on a tensor's values.
_METADATA_OPERATIONS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "is_floating_point"}
)
_RESHAPE_OPERATIONS = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "float", "to")
#: Operations that select from their first argument by constant indices.
_INDEXING_OPERATIONS = frozenset({"getitem", "index_select", "narrow", "split", "chunk"})
_CONCATENATION_OPERATIONS = frozenset({"cat", "concat", "concatenate", "hstack"})
#: Tracing more tensors than this takes longer than a closed form saves on a small call.
_MAX_TENSORS = 256


def _to_float_array(constant: Any) -> Any:
    if isinstance(constant, torch.Tensor) and type(constant) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError("A tensor subclass, such as a quantized weight, may redefine the operation.")
    return np.asarray(to_numpy(constant) if isinstance(constant, torch.Tensor) else constant, float)


def _apply_batch_norm(
    x: GraphNode, mean: Any, variance: Any, *, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> GraphNode | None:
    weight = 1 if weight is None else _to_float_array(weight)
    bias = 0 if bias is None else _to_float_array(bias)
    return (
        None
        if training
        else x.apply_normalization(_to_float_array(mean), _to_float_array(variance) + eps, weight, bias)
    )


def _add_operands(x: Any, other: Any) -> GraphNode:
    x, other = (x, other) if isinstance(x, GraphNode) else (other, x)
    return add_nodes([x, other]) if isinstance(other, GraphNode) else x.apply_scale(1, _to_float_array(other))


def _subtract_operands(x: Any, other: Any) -> GraphNode:
    return _add_operands(x, other.apply_scale(-1) if isinstance(other, GraphNode) else -_to_float_array(other))


#: Each maps an operation's arguments to a `GraphNode`, or to None if they are unsupported. Tensors that depend on the
#: input row are passed as nodes.
_TRANSLATORS: dict[str, Callable[..., GraphNode | None]] = {
    **dict.fromkeys(_RESHAPE_OPERATIONS, lambda x, *_, **__: x),
    **dict.fromkeys(("softmax", "log_softmax"), lambda x, *_, **__: x.apply_activation("softmax")),
    **dict.fromkeys(("dropout", "alpha_dropout"), lambda x, p, training, inplace: None if training else x),
    "linear": lambda x, weight, bias=None: x.apply_affine(
        Affine(_to_float_array(weight).T, 0.0 if bias is None else _to_float_array(bias))
    ),
    "matmul": lambda x, other: x.apply_affine(Affine(_to_float_array(other))),
    "batch_norm": _apply_batch_norm,
    "add": _add_operands,
    "sub": _subtract_operands,
    "rsub": lambda x, other: _subtract_operands(other, x),
    "mul": lambda x, other: (
        x.apply_scale(_to_float_array(other)) if isinstance(x, GraphNode) else other.apply_scale(_to_float_array(x))
    ),
    "div": lambda x, other: x.apply_scale(1 / _to_float_array(other)),
    "relu": lambda x, inplace=False: x.apply_activation(RELU),
    "tanh": lambda x: x.apply_activation(TANH),
    "sigmoid": lambda x: x.apply_activation(SIGMOID),
    "silu": lambda x, inplace=False: x.apply_activation(SILU),
    "selu": lambda x, inplace=False: x.apply_activation(SELU),
    "gelu": lambda x, approximate="none": x.apply_activation(GELU) if approximate == "none" else None,
    "elu": lambda x, alpha=1.0, inplace=False: x.apply_activation(make_elu(alpha)),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.apply_activation(make_leaky_relu(negative_slope)),
    "prelu": lambda x, weight: x.apply_activation(make_leaky_relu(_to_float_array(weight).item())),
}


class _TracedTensor(NamedTuple):
    tensor: torch.Tensor
    node: GraphNode
    #: Detects writes through a view or by an extension, which the mode does not intercept.
    version: int


class DenseReader(TorchFunctionMode):
    """Tracer for one input row. The row must require a gradient, so that autograd reveals untraced operations."""

    def __init__(self, row: torch.Tensor) -> None:
        super().__init__()
        self._leaf = row
        self._is_unsupported = False
        self.row = row.clone()
        self._traced = {id(self.row): _TracedTensor(self.row, GraphNode(row.numel()), self.row._version)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        name = (getattr(func.__self__, "__name__", "") if name == "__get__" else name).strip("_")  # type: ignore[attr-defined]
        nodes = (
            None
            if self._is_unsupported or name in _METADATA_OPERATIONS
            else self._translate_operation(name, func, args, kwargs)
        )
        result = func(*args, **kwargs)
        for tensor, node in zip(tree_leaves(result), nodes or (), strict=False):
            self._is_unsupported |= (tensor.dtype, tensor.numel()) != (self.row.dtype, node.unit_count)
            self._traced[id(tensor)] = _TracedTensor(tensor, node, tensor._version)
        return result

    def _translate_operation(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> list[GraphNode]:
        """Return a node for each result of the operation that depends on the input row."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        used = {id(tensor): self._traced[id(tensor)] for tensor in tensors if id(tensor) in self._traced}
        constants = [tensor for tensor in tensors if id(tensor) not in used]
        self._is_unsupported = len(self._traced) > _MAX_TENSORS
        self._is_unsupported |= any(traced.tensor._version != traced.version for traced in used.values())
        self._is_unsupported |= any(
            tensor.grad_fn and AutogradGraph(tensor, [self._leaf]).reached[0] for tensor in constants
        )
        if self._is_unsupported or not used:
            return []
        try:
            if name in _INDEXING_OPERATIONS or (name in _CONCATENATION_OPERATIONS and not constants):
                return _translate_rearrangement(func, args, kwargs, used)
            args, kwargs = tree_map(lambda leaf: used[id(leaf)].node if id(leaf) in used else leaf, (args, kwargs))
            node = _TRANSLATORS[name](*args, **kwargs)
        except (AttributeError, KeyError, TypeError, ValueError):  # An operation, argument or shape that is not dense.
            node = None
        self._is_unsupported = not isinstance(node, GraphNode)
        return [node] if isinstance(node, GraphNode) else []

    def build_function(self, outputs: torch.Tensor, *, drop_last: bool) -> Function | None:
        """Return the traced function, or None if it is not dense. `drop_last` removes a final softmax or sigmoid."""
        traced = self._traced.get(id(outputs))
        if self._is_unsupported or traced is None or outputs._version != traced.version:
            return None
        return build_dense_function(traced.node, drop_last=drop_last)


def _translate_rearrangement(
    func: Callable[..., Any], args: Any, kwargs: Any, used: dict[int, _TracedTensor]
) -> list[GraphNode]:
    """Translate indexing or concatenation by running `func` on tensors of element indices."""
    indices = {}
    start = 0
    for key, (tensor, node, _) in used.items():
        indices[key] = torch.arange(start, start := start + node.unit_count, device=tensor.device).view(tensor.shape)
    args, kwargs = tree_map(lambda leaf: indices.get(id(leaf), leaf), (args, kwargs))
    nodes = [traced.node for traced in used.values()]
    return [concatenate_nodes(nodes, to_numpy(part).ravel()) for part in tree_leaves(func(*args, **kwargs))]
