"""Summarizes a network's parameters, to identify it where no input is available to call it on."""

from importlib import import_module
from typing import Any

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.arrays import to_host
from unifiedig._wrappers import JaxModel

#: The attributes in which wrappers, skorch estimators, pipelines and bound methods hold a network.
_NETWORK_ATTRIBUTES = "fn", "module_", "model", "__self__"
#: About this many evenly spaced elements of each parameter are read.
_SAMPLE_SIZE = 4096


def summarize_parameters(model: Any) -> Array:
    """Describe a sample of each parameter of `model` by two numbers: (parameters, 2).

    They are its mean relative to its mean magnitude, and the logarithm of the latter, so that one tolerance suits all.
    """
    summaries = []
    for parameter in _list_parameters(model):
        flat = parameter.reshape(-1) if hasattr(parameter, "reshape") else np.ravel(parameter)
        sample = np.asarray(to_host(flat[:: len(flat) // _SAMPLE_SIZE + 1]), float)
        sample = sample[np.isfinite(sample)]
        total = np.abs(sample).sum()
        summaries.append((sample.sum() / total, np.log(total / len(sample))) if total else (0.0, 0.0))
    return np.reshape(summaries, (-1, 2))


def _list_parameters(model: Any) -> list[Any]:
    """Return the floating-point weights and statistics, trainable or not; none if a closure holds them."""
    if isinstance(model, JaxModel):
        leaves = import_module("jax").tree.leaves((model.params, model.fn))
        return list(filter(_is_floating, leaves))
    if hasattr(model, "trainable_variables"):
        # The variables of a Keras model also include its metrics and random seeds.
        variables = model.weights if hasattr(model, "get_weights") else model.variables
        return [variable.numpy() for variable in variables if _is_floating(variable)]
    if hasattr(model, "named_parameters"):
        # Subclasses, such as quantized weights, may not support reshaping.
        tensors = filter(_is_floating, model.state_dict().values())
        return [tensor for tensor in tensors if type(tensor).__name__ == "Tensor" and not tensor.is_meta]
    network = next((getattr(model, name) for name in _NETWORK_ATTRIBUTES if hasattr(model, name)), None)
    return [] if network is None else _list_parameters(network)


def _is_floating(array: Any) -> bool:
    return "float" in str(getattr(array, "dtype", ""))
