"""Resolves, from a call's arguments, the kind of a network's outputs that neither the model nor the options declare."""

from copy import copy
from dataclasses import replace
from numbers import Integral

import numpy as np

from unifiedig._ir import CallArguments, Request

ASSUMED_SCORES = (
    "The network returns a vector and does not declare what it holds, so it is explained as class scores, relative to "
    "each other. Pass output_kind='classification' to confirm that, output_kind='regression' to explain each output "
    "as it is returned, or output_kind='multilabel' for independent logits."
)


def _requests_predicted_class(request: Request, arguments: CallArguments) -> bool:
    """Return whether `target` or `versus` is ``"predicted"``, which implies a classifier."""
    is_output_name = "predicted" in (request.outputs.labels or ())
    target_arguments = arguments.target, arguments.versus
    return not is_output_name and any(
        isinstance(argument, str) and argument == "predicted" for argument in target_arguments
    )


def requires_classification(request: Request, arguments: CallArguments) -> bool:
    """Return whether a tensor that ``TorchModel(output=...)`` selects must be read again, as class scores."""
    outputs = request.outputs
    return outputs.is_assumed and outputs.kind == "regression" and _requests_predicted_class(request, arguments)


def apply_target(request: Request, arguments: CallArguments) -> Request:
    """Return `request` with the assumption about its outputs resolved, if the call's `target` resolves it.

    ``"predicted"`` confirms class scores. An integer selects an output as it is returned, which is Captum's rule.
    """
    outputs = request.outputs
    if not outputs.is_assumed or arguments.target is None:
        return request
    if _requests_predicted_class(request, arguments):
        outputs = replace(outputs, is_assumed=False)
    elif all(isinstance(entry, Integral) for entry in np.asarray(arguments.target, object).flat):
        outputs = replace(outputs, kind="regression", is_assumed=False)
    request = copy(request)
    request.outputs = outputs
    return request
