"""Recovers the request and the output scale that an explanation was computed for."""

from collections.abc import Iterator
from typing import Any

from unifiedig._binding import Binding
from unifiedig._engine.scales import Scale, build_output_scale
from unifiedig._engine.targets import Targets
from unifiedig._explanation import ExplanationRecord
from unifiedig._explanation.record import UNKNOWN_SCALE
from unifiedig._ir import CallArguments, Request

#: What separates `target` from `versus` in an output name.
_VERSUS_SEPARATOR = " - "


def iter_candidate_arguments(record: ExplanationRecord, arguments: CallArguments) -> Iterator[CallArguments]:
    """Yield `arguments` with the `spans` of `record`, and each `target` and `versus` that fits its output names.

    A name is ambiguous if a label contains the separator, so the caller verifies each candidate's endpoints.
    """
    if (ranges := getattr(record.layout, "selected_ranges", None)) is not None:
        arguments = arguments._replace(spans=[row_ranges.tolist() for row_ranges in ranges])
    is_predicted = any(
        isinstance(value, str) and value == "predicted" for value in (arguments.target, arguments.versus)
    )
    if arguments.target is not None and not is_predicted:
        yield arguments
        return

    def pack_names(names: Any) -> Any:
        return list(names) if record.has_row_targets else names[0]

    names = [str(name) for name in record.output_names]
    if all(_VERSUS_SEPARATOR in name for name in names):
        for split in str.partition, str.rpartition:
            targets, _, others = zip(*(split(name, _VERSUS_SEPARATOR) for name in names), strict=True)
            yield arguments._replace(target=pack_names(targets), versus=pack_names(others))
    if names:
        yield arguments._replace(target=pack_names(names), versus=None)
    yield arguments._replace(target=None, versus=None)


def create_scaled_request(binding: Binding, X: Any, arguments: CallArguments, scale_name: str) -> tuple[Request, Scale]:
    """Return the request for X and its scale, which must have one output and be the one called `scale_name`."""
    request = binding.read_input(X, arguments)
    if request.outputs.is_assumed:
        # An integer target selects a prediction from outputs of an undeclared kind, and "predicted" a class score.
        target = {UNKNOWN_SCALE: arguments.target, "prediction": 0}.get(scale_name, "predicted")
        request = binding.create_request(X, arguments._replace(target=target, versus=None))

    if arguments.target is None or request.outputs.resolved:
        scale = build_output_scale(request.outputs, binding.options)
    else:
        targets = Targets(request, binding.options, arguments.target, arguments.versus)
        request = targets.request
        scale = targets.scale
    if scale.function.n_outputs != 1:
        raise ValueError("The model has several outputs; pass target to name the one that explanation is of.")
    if scale_name not in (scale.name, UNKNOWN_SCALE):
        raise ValueError(
            f"explanation has output_scale {scale_name!r}, but this explainer explains {scale.name!r}. Use the "
            "explainer that computed it."
        )
    return request, scale
