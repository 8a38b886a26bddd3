"""Finds the tensor to explain in what a network returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from unifiedig._networks.contract import InvalidNetworkError

#: The hint for a function that the user can wrap in another.
RETURN_ONE = "Wrap the function so that it returns only the one to explain, such as {} of its result `out`."
_LOGITS = "logits"
_MAX_LISTED_OUTPUTS = 8


class SelectedOutput(NamedTuple):
    tensor: Any
    #: The model names it ``logits``.
    is_logits: bool = False


def select_output(returned: Any, hint: str, *, one_sample: bool = False) -> SelectedOutput:
    """Return the tensor named ``logits``, or else the only candidate.

    `hint` is the hint for an ambiguous result, with a ``{}`` for an expression that selects one tensor.
    Integers have no gradient, and a scalar such as a loss has no entry for each row, so neither is a candidate.
    A scalar is one if the model only ever sees `one_sample`.
    """
    tensors = list(_iter_tensors(returned, "out", is_logits=False))
    if not tensors:
        raise InvalidNetworkError(
            f"The model returns a {type(returned).__name__} with no tensor in it. {hint.format('...')}"
        )
    float_tensors = [(path, tensor) for path, tensor, _ in tensors if "float" in str(tensor.dtype)]
    candidates = (
        [(path, tensor) for path, tensor, is_logits in tensors if is_logits]
        or [(path, tensor) for path, tensor in float_tensors if one_sample or len(tensor.shape)]
        or float_tensors
        or [tensors[0][:2]]
    )
    if len(candidates) > 1:
        paths = [path for path, _ in candidates]
        listed = ", ".join(paths[:_MAX_LISTED_OUTPUTS]) + (", ..." if len(paths) > _MAX_LISTED_OUTPUTS else "")
        raise InvalidNetworkError(
            f"The model returns several outputs ({listed}), and not just one is named 'logits'. "
            + hint.format(paths[0])
        )
    return SelectedOutput(candidates[0][1], any(is_logits for _, _, is_logits in tensors))


def _iter_tensors(value: Any, path: str, *, is_logits: bool) -> Iterator[tuple[str, Any, bool]]:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        yield path, value, is_logits
    elif getattr(value, _LOGITS, None) is not None:
        yield from _iter_tensors(value.logits, f"{path}.{_LOGITS}", is_logits=True)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _iter_tensors(part, f"{path}[{key!r}]", is_logits=is_logits or key == _LOGITS)
    elif isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from _iter_tensors(part, f"{path}[{index}]", is_logits=is_logits)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _iter_tensors(getattr(value, field.name), f"{path}.{field.name}", is_logits=is_logits)
