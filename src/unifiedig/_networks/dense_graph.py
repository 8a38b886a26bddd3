"""Conversion of a dense network with branches and skip connections to a sequential one, which has closed forms.

Values that skip a layer pass through it as additional units with an identity activation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, pairwise
from math import prod
from typing import Any, Literal

import numpy as np

from unifiedig._ir import Array, Function, to_dense
from unifiedig._ir.functions.affine import Affine, Identity, make_scaling, make_selection
from unifiedig._ir.functions.combine import chain, concat, make_slices
from unifiedig._ir.functions.elementwise import SIGMOID, Elementwise, ScalarFunction

#: Beyond this many weights, no closed form beats the framework, and reading them would double the model.
MAX_DENSE_WEIGHTS = 1 << 24
#: Branches require dense matrices between layers, which pays off only up to this many weights.
_MAX_BRANCHED_WEIGHTS = 1 << 22


@dataclass(eq=False, repr=False)
class GraphNode:
    """An intermediate vector of a network: the input, a sum of affine maps of nodes, or an activation of one node.

    Incompatible shapes, or more than `MAX_DENSE_WEIGHTS` weights, raise ValueError.
    """

    unit_count: int
    terms: Sequence[tuple["GraphNode", Affine]] = ()
    activation: ScalarFunction | Literal["softmax"] | None = None
    #: Maximum number of activations on a path from the input to this node.
    depth: int = 0
    #: Maximum number of weights on a path from the input to this node. A reused layer counts once per call.
    weight_count: int = 0
    #: Topological order: a node comes after its inputs.
    order: int = field(default_factory=count().__next__)

    def apply_affine(self, linear: Affine) -> "GraphNode":
        return sum_affine_terms([(self, linear)])

    def apply_scale(self, factor: Any, shift: Any = 0.0) -> "GraphNode":
        if np.all(factor == 1) and np.all(shift == 0):
            return self
        return self.apply_affine(make_scaling(np.ravel(factor), np.ravel(shift), self.unit_count))

    def apply_normalization(self, mean: Array, variance: Array, weight: Any, bias: Any) -> "GraphNode":
        """Apply batch normalization in inference mode. `variance` includes the layer's epsilon."""
        factor = weight / np.sqrt(variance)
        return self.apply_scale(factor, bias - factor * mean)

    def apply_activation(self, activation: ScalarFunction | Literal["softmax"]) -> "GraphNode":
        return GraphNode(
            self.unit_count, [(self, Identity(self.unit_count))], activation, self.depth + 1, self.weight_count
        )


def sum_affine_terms(terms: Sequence[tuple[GraphNode, Affine]]) -> GraphNode:
    unit_count = terms[0][1].n_outputs
    weight_count = max(
        node.weight_count + (0 if isinstance(linear, Identity) else linear.weights.size) for node, linear in terms
    )
    shapes_match = all((linear.n_inputs, linear.n_outputs) == (node.unit_count, unit_count) for node, linear in terms)
    if weight_count > MAX_DENSE_WEIGHTS or not shapes_match:
        raise ValueError("The terms have incompatible shapes, or more than MAX_DENSE_WEIGHTS weights.")
    return GraphNode(unit_count, terms, None, max(node.depth for node, _ in terms), weight_count)


def add_nodes(nodes: Sequence[GraphNode]) -> GraphNode:
    return sum_affine_terms([(node, Identity(node.unit_count)) for node in nodes])


def concatenate_nodes(nodes: Sequence[GraphNode], columns: Array | slice = slice(None)) -> GraphNode:
    """Concatenate `nodes` and select `columns` of the result."""
    slices = make_slices([node.unit_count for node in nodes])
    selection = make_selection(np.arange(slices[-1].stop)[columns], slices[-1].stop).weights
    return sum_affine_terms([(node, Affine(selection[span])) for node, span in zip(nodes, slices, strict=True)])


def build_dense_function(output: GraphNode, *, drop_last: bool) -> Function | None:
    """Return alternating affine maps and activations, or None. `drop_last` removes a final softmax or sigmoid."""
    if drop_last:
        if output.activation not in ("softmax", SIGMOID):
            return None
        output = output.terms[0][0]
    first, *nodes = _list_ancestors(output)
    if not nodes or any(node.activation == "softmax" for node in nodes):
        return None
    layers = [_partition_layer([first, *nodes], depth) for depth in range(output.depth)]
    unit_counts = [
        first.unit_count,
        *(sum(node.unit_count for node in activated + skipped) for activated, skipped in layers),
        output.unit_count,
    ]
    if any(len(node.terms) > 1 for node in nodes) and sum(map(prod, pairwise(unit_counts))) > _MAX_BRANCHED_WEIGHTS:
        return None
    #: Each node as an affine map of the outputs of the most recent activation layer.
    node_maps: dict[GraphNode, Affine] = {first: Identity(first.unit_count)}
    maps = []
    for depth in range(output.depth + 1):
        for node in (node for node in nodes if node.depth == depth and not node.activation):
            node_maps[node] = _sum_affine_maps([chain(node_maps[source], linear) for source, linear in node.terms])
        if depth == output.depth:
            break
        activated, skipped = layers[depth]
        layer_inputs = [node.terms[0][0] for node in activated] + skipped
        maps.append(_concatenate_affine_maps([node_maps[node] for node in layer_inputs]))
        node_maps = _make_node_selections([*activated, *skipped])
    return _interleave_activations([*maps, node_maps[output]], [activated for activated, _ in layers])


def _list_ancestors(output: GraphNode) -> list[GraphNode]:
    """Return `output` and all nodes that it depends on, in topological order."""
    visited = {output}
    pending = [output]
    while pending:
        unvisited = {source for source, _ in pending.pop().terms} - visited
        visited |= unvisited
        pending += unvisited
    return sorted(visited, key=lambda node: node.order)


def _partition_layer(nodes: Sequence[GraphNode], depth: int) -> tuple[list[GraphNode], list[GraphNode]]:
    """Return the activation nodes that follow `depth`, and the nodes that skip them."""
    needed = {source for node in nodes if node.depth > depth and not node.activation for source, _ in node.terms}
    activated = [node for node in nodes if node.depth == depth + 1 and node.activation]
    return activated, [node for node in nodes if node.depth <= depth and node in needed]


def _sum_affine_maps(maps: Sequence[Any]) -> Affine:
    first, *rest = maps
    if not rest:
        return first
    return Affine(sum((part.weights for part in rest), first.weights), sum(part.bias for part in maps))


def _concatenate_affine_maps(maps: Sequence[Affine]) -> Affine:
    if len(maps) == 1:
        return maps[0]
    return Affine(np.hstack([to_dense(part.weights) for part in maps]), np.concatenate([part.bias for part in maps]))


def _make_node_selections(nodes: Sequence[GraphNode]) -> dict[GraphNode, Affine]:
    """Return the affine map that selects each node from the concatenation of `nodes`."""
    unit_counts = [node.unit_count for node in nodes]
    if len(nodes) == 1:
        return {nodes[0]: Identity(unit_counts[0])}
    columns = np.arange(sum(unit_counts))
    return {
        node: make_selection(columns[span], len(columns))
        for node, span in zip(nodes, make_slices(unit_counts), strict=True)
    }


def _interleave_activations(maps: list[Affine], layers: Sequence[Sequence[GraphNode]]) -> Function:
    stages: list[Function] = []
    later = maps.pop()
    for activated in reversed(layers):
        groups = groupby(activated, lambda node: node.activation)
        activations: list[Any] = [(activation, sum(node.unit_count for node in group)) for activation, group in groups]
        activation_count = sum(unit_count for _, unit_count in activations)
        earlier, later = _compress_skip_connections(maps.pop(), later, activation_count)
        skipped = [Identity(later.n_inputs - activation_count)] if later.n_inputs > activation_count else []
        stages += [later, concat([*(Elementwise(*activation) for activation in activations), *skipped])]
        later = earlier
    return chain(later, *reversed(stages))


def _compress_skip_connections(earlier: Affine, later: Affine, activation_count: int) -> tuple[Affine, Affine]:
    """Return the affine maps before and after a layer whose first `activation_count` units have an activation.

    If the skipped units feed fewer outputs than there are such units, their weighted sums skip the layer instead.
    """
    if later.n_inputs == activation_count:
        return earlier, later
    inner = to_dense(earlier.weights)
    outer = to_dense(later.weights)
    reached = np.flatnonzero(outer[activation_count:].any(axis=0))
    if len(reached) >= len(outer) - activation_count:
        return earlier, later
    skip_weights = outer[activation_count:, reached]
    selection = Identity(later.n_outputs).get_output_weights(reached)
    return (
        Affine(
            np.c_[inner[:, :activation_count], inner[:, activation_count:] @ skip_weights],
            np.r_[earlier.bias[:activation_count], earlier.bias[activation_count:] @ skip_weights],
        ),
        Affine(np.r_[outer[:activation_count], selection], later.bias),
    )
