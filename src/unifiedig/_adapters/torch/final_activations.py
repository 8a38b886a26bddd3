"""Detection of a final softmax or sigmoid, by tracking activation results through a forward pass."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

_SOFTMAX = frozenset({"softmax", "log_softmax", "special_softmax", "special_log_softmax"})
_SIGMOID = frozenset({"sigmoid", "special_expit"})
#: These only move or cast the entries of their first argument, so they commute with a sigmoid.
_REARRANGEMENTS = frozenset({
    "alias", "cat", "chunk", "clone", "column_stack", "concat", "concatenate", "contiguous", "cpu", "data",
    "dequantize", "detach", "double", "flatten", "float", "getitem", "hstack", "index_select", "narrow", "permute",
    "reshape", "reshape_as", "select", "slice", "split", "squeeze", "stack", "t", "to", "to_copy", "transpose", "type",
    "type_as", "unbind", "unflatten", "unsafe_view", "unsqueeze", "view", "view_as",
})  # fmt: skip


class ActivationRecord(NamedTuple):
    """A tensor that holds the results of a softmax or sigmoid."""

    name: Literal["softmax", "sigmoid"]
    #: Rebuilds the tensor from the activation's input instead of its output.
    logits: Callable[[], torch.Tensor]
    #: For a softmax: the number of consecutive normalized vectors, and their length.
    vectors: tuple[int, int] = (0, 0)
    #: The tensor's version counter, which detects later in-place writes.
    version: int = 0


class ActivationTracker:
    def __init__(self) -> None:
        self._records = WeakTensorKeyDictionary()

    def run(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `func`, which implements the operation `name`, and record a result that holds activations."""
        name = name.strip("_")
        if name in _SOFTMAX or name in _SIGMOID:
            logits = (args[0] if args else kwargs["input"]).clone()  # The operation may overwrite its input.
            result = func(*args, **kwargs)
            if name in _SIGMOID:
                self._store_record(result, ActivationRecord("sigmoid", lambda: logits))
            else:
                axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
                self._store_record(
                    result, ActivationRecord("softmax", lambda: logits, _count_softmax_vectors(logits.shape, axis))
                )
            return result
        result = func(*args, **kwargs)
        if name in _REARRANGEMENTS and args and self._records:
            self._propagate_records(func, args, kwargs, result)
        return result

    def find_final_activation(self, outputs: torch.Tensor, n_rows: int) -> ActivationRecord | None:
        """Return the activation that produced `outputs`, if any. A softmax must span each row's outputs."""
        record = self._get_record(outputs)
        if record is None or record.name == "sigmoid":
            return record
        output_count = outputs.numel() // n_rows
        return record if output_count > 1 and record.vectors == (n_rows, output_count) else None

    def _propagate_records(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operands = args[0] if isinstance(args[0], tuple | list) else [args[0]]
        sources = [source for operand in operands if (source := self._get_record(operand))]
        if not sources or len(sources) < len(operands):
            return
        is_sequence = isinstance(args[0], tuple | list)
        other_args = args[1:]

        def compute_logits(index: int) -> torch.Tensor:
            parts = [source.logits() for source in sources]
            return tree_leaves(func(parts if is_sequence else parts[0], *other_args, **kwargs))[index]

        for index, part in enumerate(tree_leaves(result)):
            if not isinstance(part, torch.Tensor) or not part.is_floating_point():
                continue
            keeps_all_elements = len(operands) == 1 and part.numel() == operands[0].numel()
            if keeps_all_elements or all(source.name == "sigmoid" for source in sources):
                self._store_record(part, sources[0]._replace(logits=partial(compute_logits, index)))

    def _store_record(self, tensor: torch.Tensor, record: ActivationRecord) -> None:
        if not tensor.is_inference():
            self._records[tensor] = record._replace(version=tensor._version)

    def _get_record(self, tensor: Any) -> ActivationRecord | None:
        record = self._records.get(tensor) if isinstance(tensor, torch.Tensor) else None
        return record if record and record.version == tensor._version else None


def _count_softmax_vectors(shape: torch.Size, axis: int | None) -> tuple[int, int]:
    if not shape:
        return 1, 1
    if axis is None:  # torch's default for an implicit `dim`.
        axis = 0 if len(shape) in (1, 3) else 1
    return prod(shape[:axis]), shape[axis]
