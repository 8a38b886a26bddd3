"""Inspection of the autograd graph of one forward pass."""

import re
from collections.abc import Sequence
from math import prod

import torch

#: Autograd nodes with a discontinuous gradient. Compiled functions are opaque, so they are included.
_KINK_PATTERN = re.compile(
    r"(?<!g)elu|threshold|hard|max(?!imal)|min|clamp|abs|shrink|where|sort|topk|median|kthvalue|gridsampler|copysign|"
    r"remainder|fmod|frac|renorm|compiled|differentiablegraph",
    re.IGNORECASE,
)


class AutogradGraph:
    """Summary of the autograd graph that computes `outputs`."""

    def __init__(self, outputs: torch.Tensor, leaves: Sequence[torch.Tensor]) -> None:
        nodes = set()
        pending = [outputs.grad_fn]
        while pending:
            node = pending.pop()
            # An operation without a derivative, such as a quantized layer, has a node that blocks gradients.
            if node is not None and node not in nodes and "NotImplemented" not in node.name():
                nodes.add(node)
                pending += [parent for parent, _ in node.next_functions]
        variables = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        #: Whether a gradient arrives at each leaf.
        self.reached = [id(leaf) in variables for leaf in leaves]
        self.kinks = {node.name() for node in nodes if _KINK_PATTERN.search(node.name().lower().replace("softmax", ""))}
        self.kinked = bool(self.kinks)
        operations = [node for node in nodes if not hasattr(node, "variable") and not _is_view(node)]
        results = [result for node in operations for result in node._input_metadata]
        #: The number of elements that the forward pass allocated.
        self.element_count = sum(prod(result.shape) for result in results)
        dtypes = {tensor.dtype for tensor in [outputs, *leaves, *results]}
        self.eps = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _is_view(node: torch.autograd.graph.Node) -> bool:
    return bool(re.match(r"(T|Transpose|Permute|View|UnsafeView|Expand|ReshapeAlias)Backward", node.name()))
