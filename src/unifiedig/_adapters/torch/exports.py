"""Modules from ``torch.export``, whose layers are operators in a graph and whose batch size is constrained."""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from unifiedig._ir import iter_chunks
from unifiedig._networks.contract import Inputs

STATIC_IDS = (
    "The model was exported with a fixed or minimum batch size, so its embedding lookups cannot be integrated. Export "
    "it with a dynamic batch axis for every input: torch.export.export(model, (X,), dynamic_shapes=[{0: "
    "torch.export.Dim('batch')}])."
)
#: torch.export records 2 as the lower bound of a dynamic axis, but also accepts a length of 1.
_DYNAMIC_MIN_SIZE = 2


class BatchLimits(NamedTuple):
    """The batch sizes that a module accepts."""

    min_size: int = 1
    max_size: int = sys.maxsize

    def run_in_batches(
        self, forward: Callable[[Inputs], tuple[torch.Tensor, ...]], inputs: Inputs
    ) -> tuple[torch.Tensor, ...]:
        """Return ``forward(inputs)``, computed on batches that are split and padded to an accepted size."""
        row_count = len(next(iter(inputs.values())))
        if self.min_size <= row_count <= self.max_size:
            return forward(inputs)

        results = []
        for span in iter_chunks(row_count, self.max_size):
            count = span.stop - span.start
            padded_size = max(count, self.min_size)
            indices = span.start + torch.arange(padded_size) % count
            outputs = forward({key: tensor[indices] for key, tensor in inputs.items()})
            is_squeezed = outputs[0].shape[:1] != (padded_size,)
            results.append([tensor[None] if is_squeezed else tensor[:count] for tensor in outputs])
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def get_batch_limits(module: nn.Module | None) -> BatchLimits:
    """Return the constraints that ``torch.export`` recorded for the first axis of the first input."""
    if not isinstance(module, torch.fx.GraphModule) or not hasattr(module, "range_constraints"):
        return BatchLimits()
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    size = next((example.shape[0] for example in examples if getattr(example, "ndim", 0)), None)
    if size is None:
        return BatchLimits()
    if isinstance(size, int):
        return BatchLimits(size, size)

    constraints: dict[object, object] = module.range_constraints
    bounds = constraints.get(size.node.expr)
    if bounds is None:
        return BatchLimits()
    lower, upper = bounds.lower, bounds.upper  # type: ignore[attr-defined]
    return BatchLimits(int(lower) if lower > _DYNAMIC_MIN_SIZE else 1, int(min(upper, sys.maxsize)))


def has_operator(modules: Iterable[nn.Module], prefixes: tuple[str, ...]) -> bool:
    """Return whether a graph among `modules` calls an operator whose qualified name starts with one of `prefixes`."""
    graphs = (module.graph for module in modules if isinstance(module, torch.fx.GraphModule))
    return any(str(node.target).startswith(prefixes) for graph in graphs for node in graph.nodes)
