"""Interprets a jaxpr to find its embedding lookups, its kinks and its final softmax or sigmoid."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from unifiedig._networks.contract import FinalActivation
from unifiedig._networks.obstacles import Obstacle

#: Marker in `Node.sources` for a value whose gradient is discontinuous.
KINK = "kink"
_KINKED_OPS = frozenset({
    "abs", "clamp", "cummax", "cummin", "max", "min", "reduce_max", "reduce_min", "reduce_window_max",
    "reduce_window_min", "rem", "sort", "top_k",
})  # fmt: skip
_COMPARISON_OPS = frozenset({"ge", "gt", "le", "lt", "argmax", "argmin"})
_PIECEWISE_CONSTANT_OPS = frozenset({"ceil", "floor", "round", "sign"})
_OBSTACLES = {
    **dict.fromkeys(_PIECEWISE_CONSTANT_OPS, Obstacle.ROUNDING),
    **dict.fromkeys(("argmax", "argmin", "top_k"), Obstacle.SELECTION),
    "stop_gradient": Obstacle.STOP_GRADIENT,
}
#: Smooth functions that are implemented with kinked primitives.
_SMOOTH_FUNCTIONS = frozenset({"log_sigmoid", "logaddexp", "logsumexp_impl", "mish", "softmax", "softplus"})
_RESHAPING_OPS = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"})
_REARRANGING_OPS = _RESHAPING_OPS | {
    "concatenate", "dynamic_slice", "gather", "slice", "split", "stack", "transpose", "unstack",
}  # fmt: skip


@dataclass(frozen=True)
class Node:
    """A value in the jaxpr and its provenance."""

    value: jax.Array
    #: The inputs that the value has a gradient with respect to, and optionally `KINK`.
    sources: frozenset[Any] = frozenset()
    #: Whether the value holds entries of an input, or integers computed from them, and so may be token ids.
    has_ids: bool = False
    operation: str = ""
    operands: Sequence["Node"] = ()
    #: The equation that computed the value, and the index of the value among its outputs.
    origin: tuple[Any, int] | None = None


class JaxprInterpreter:
    """Evaluates a jaxpr on `Node` objects. ``lookup(node, indices)`` replaces the result of each embedding lookup."""

    def __init__(self, lookup: Callable[[Node, Any], Node] | None) -> None:
        self._lookup = lookup
        #: The element count of the floating-point values that depend on an input, and their largest machine epsilon.
        self.element_count = 0
        self.eps = 0.0
        self.obstacles: set[Obstacle] = set()

    def evaluate_jaxpr(self, closed_jaxpr: core.ClosedJaxpr, arguments: Sequence[Node]) -> list[Node]:
        jaxpr = closed_jaxpr.jaxpr
        environment = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(Node, closed_jaxpr.consts), *arguments], strict=True)
        )

        def read_atom(atom: Any) -> Node:
            return Node(atom.val) if isinstance(atom, core.Literal) else environment[atom]

        for equation in jaxpr.eqns:
            results = self._evaluate_equation(equation, [*map(read_atom, equation.invars)])
            environment.update(zip(equation.outvars, results, strict=True))
        return [*map(read_atom, jaxpr.outvars)]

    def _evaluate_equation(self, equation: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        if (body := _get_inlined_jaxpr(equation)) is not None:
            return self.evaluate_jaxpr(body, operands)
        if equation.primitive.name == "stop_gradient":
            return [_bypass_stop_gradient(operands[0])]
        if any(operand.sources for operand in operands):
            names = {inner.primitive.name for inner in _iter_equations(equation)}
            self.obstacles.update(_OBSTACLES[name] for name in names & _OBSTACLES.keys())
        values = _apply_primitive(equation, [operand.value for operand in operands])
        nodes = [
            self._create_node(equation, output_index, value, operands) for output_index, value in enumerate(values)
        ]
        if self._lookup and _is_embedding_lookup(equation, operands):
            return [self._lookup(nodes[0], operands[1].value[..., 0])]
        return nodes

    def _create_node(self, equation: core.JaxprEqn, output_index: int, value: jax.Array, operands: list[Node]) -> Node:
        name = equation.primitive.name
        is_float = is_floating_point(value)
        sources = frozenset[Any]().union(*(operand.sources for operand in operands))
        if sources and (name in _COMPARISON_OPS or _contains_kink(equation)):
            sources |= {KINK}
        if name in ("log", "rsqrt", "sqrt"):
            sources = _get_unguarded_sources(operands[0])
        if name in _PIECEWISE_CONSTANT_OPS or name in ("eq", "ne", "is_finite"):
            sources = frozenset()
        elif not is_float:
            sources &= {KINK}
        if sources and is_float:
            self.element_count += value.size * (name not in _RESHAPING_OPS)
            self.eps = max(self.eps, float(jnp.finfo(value.dtype).eps))
        has_ids = (
            any(operand.has_ids for operand in operands)
            and (name in _REARRANGING_OPS or not is_float)
            and KINK not in sources
        )
        return Node(value, sources, has_ids, name, operands, (equation, output_index))


def _bypass_stop_gradient(operand: Node) -> Node:
    """Treat ``stop_gradient`` as the identity. On a maximum it marks a softmax's shift, whose kink cancels."""
    is_shift = _skip_reshapes(operand).operation in ("max", "reduce_max", "select_n")
    return replace(operand, sources=operand.sources - {KINK}) if is_shift else operand


def _get_inlined_jaxpr(equation: core.JaxprEqn) -> Any:
    """Return the body of a call that is interpreted equation by equation, or None."""
    is_call = equation.primitive.name == "jit"
    return equation.params["jaxpr"] if is_call and _get_callee_name(equation) not in _SMOOTH_FUNCTIONS else None


def _get_callee_name(equation: core.JaxprEqn) -> str:
    """Return the name of the function that `equation` calls. From JAX 0.12 on, softmax is a ``custom_jvp_call``."""
    if equation.primitive.name == "custom_jvp_call":
        return equation.params["call_jaxpr"].jaxpr.debug_info.func_name.strip("_")
    return equation.params.get("name") or ""


def _apply_primitive(equation: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    parameters = primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        values = primitive.bind(*operands, **parameters)
    return values if primitive.multiple_results else [values]


def _get_unguarded_sources(node: Node) -> frozenset[Any]:
    """Return `node.sources` without the kink of a clip that only guards against rounding, as in layer normalization."""
    differentiable = [operand for operand in node.operands if operand.sources]
    if len(differentiable) != 1:
        return node.sources
    if node.operation in ("abs", "max"):
        return differentiable[0].sources
    return _get_unguarded_sources(differentiable[0]) if node.operation in _RESHAPING_OPS | {"add"} else node.sources


def _iter_equations(equation: core.JaxprEqn) -> Iterator[Any]:
    """Yield `equation` and the equations in its loops, branches and calls, except those of smooth functions."""
    if _get_callee_name(equation) not in _SMOOTH_FUNCTIONS:
        yield equation
        for jaxpr in core.jaxprs_in_params(equation.params):
            for inner in jaxpr.eqns:
                yield from _iter_equations(inner)


def _contains_kink(equation: core.JaxprEqn) -> bool:
    return any(
        inner.primitive.name in _KINKED_OPS | _COMPARISON_OPS
        and jnp.issubdtype(inner.invars[0].aval.dtype, jnp.floating)
        for inner in _iter_equations(equation)
    )


def _is_embedding_lookup(equation: core.JaxprEqn, operands: list[Node]) -> bool:
    """Return whether `equation` gathers whole rows of a constant floating-point table by input ids."""
    if equation.primitive.name != "gather":
        return False
    table, indices = operands
    layout = equation.params["dimension_numbers"]
    is_table = not table.sources and not table.has_ids and jnp.issubdtype(table.value.dtype, jnp.floating)
    takes_whole_rows = tuple(equation.params["slice_sizes"]) == (1, *table.value.shape[1:])
    indexes_rows = layout.start_index_map[0] == 0
    has_trailing_vectors = all(axis >= indices.value.ndim - 1 for axis in layout.offset_dims)
    return is_table and indices.has_ids and takes_whole_rows and indexes_rows and has_trailing_vectors


def split_final_activation(output: Node) -> tuple[FinalActivation, Any]:
    """Return the final activation and its input, or None and the output if there is no such activation."""
    if _is_sigmoid(output):
        return "sigmoid", _compute_sigmoid_input(output)
    scores = _find_softmax_input(output, len(output.value) if output.value.ndim else 1)
    return (None, output.value) if scores is None else ("softmax", scores.reshape(output.value.shape))


def _is_sigmoid(node: Node) -> bool:
    """Return whether `node` is a rearrangement of sigmoid outputs."""
    if node.operation not in _REARRANGING_OPS:
        return node.operation == "logistic"
    data_operands = [operand for operand in node.operands if not _is_index(operand)]
    return is_floating_point(node.value) and bool(data_operands) and all(map(_is_sigmoid, data_operands))


def _compute_sigmoid_input(node: Node) -> Any:
    """Recompute `node` with each sigmoid replaced by its input."""
    if node.operation == "logistic" or node.origin is None:
        return node.operands[0].value
    equation, output_index = node.origin
    operands = [operand.value if _is_index(operand) else _compute_sigmoid_input(operand) for operand in node.operands]
    return _apply_primitive(equation, operands)[output_index]


def _is_index(node: Node) -> bool:
    return jnp.issubdtype(jnp.result_type(node.value), jnp.integer)


def is_floating_point(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def _find_softmax_input(output: Node, row_count: int) -> Any:
    """Return the input of a final softmax over all outputs of each row, or None."""
    last = _skip_reshapes(output)
    if last.origin and _get_callee_name(last.origin[0]) == "softmax" and last.operation == "custom_jvp_call":
        (last,) = JaxprInterpreter(None).evaluate_jaxpr(last.origin[0].params["call_jaxpr"], last.operands)
    if last.operation != "div":
        return None
    exponentials, total = map(_skip_reshapes, last.operands)
    if (
        exponentials.operation != "exp"
        or total.operation != "reduce_sum"
        or _skip_reshapes(total.operands[0]) is not exponentials
    ):
        return None
    if total.value.size != row_count or exponentials.value.size == row_count:
        return None
    scores = exponentials.operands[0]
    is_shifted = scores.operation == "sub" and jnp.shape(scores.operands[1].value) == last.operands[1].value.shape
    return (scores.operands[0] if is_shifted else scores).value


def _skip_reshapes(node: Node) -> Node:
    while node.operation in _RESHAPING_OPS and node.operands[0].value.size == node.value.size:
        node = node.operands[0]
    return node
