"""Back-end-independent access to the inputs and layers of a Keras model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock, get_ident
from typing import Any

import keras

from unifiedig._ir import Options
from unifiedig._ir.errors import format_names
from unifiedig._networks.contract import Inputs, InvalidNetworkError, restore_structure
from unifiedig._networks.output_selection import SelectedOutput, select_output

#: Serializes `patch_method`, since a layer may be shared with models that are explained on other threads.
_PATCH_LOCK = RLock()
_MULTIPLE_OUTPUTS_HINT = (
    "Explain a model that returns one: x = model.input; out = model(x); keras.Model(x, {}). "
    "For a subclassed model, make x with keras.Input."
)


def get_input_names(model: keras.Layer) -> tuple[str, ...]:
    """Return the input names in positional order; empty for a subclassed model."""
    return tuple(tensor.name for tensor in getattr(model, "inputs", None) or ())


def structure_inputs(model: keras.Layer, inputs: Inputs) -> Any:
    """Return `inputs` in the structure (dict, list, tuple or tensor) that the model was built with."""
    user_inputs = restore_structure(inputs)
    expected = getattr(model, "_inputs_struct", None)
    if isinstance(expected, dict) and len(expected) == len(inputs) and not isinstance(user_inputs, dict):
        return dict(zip(expected, inputs.values(), strict=True))
    names = list(expected) if isinstance(expected, dict) else list(get_input_names(model))
    if isinstance(user_inputs, dict) and expected is not None and set(user_inputs) != set(names):
        raise InvalidNetworkError(f"X has the inputs {list(user_inputs)} but the model takes {names}.")
    return list(user_inputs) if isinstance(user_inputs, tuple) and not isinstance(expected, tuple) else user_inputs


def call_model(model: keras.Layer, inputs: Inputs) -> SelectedOutput:
    """Run inference and return the tensor to explain. Outputs outside a dict are named after their layers."""
    returned = model(structure_inputs(model, inputs), training=False)
    names = getattr(model, "output_names", None) or []
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    if not isinstance(returned, dict) and len(outputs) == len(names) and "logits" in names:
        return SelectedOutput(outputs[names.index("logits")], is_logits=True)
    return select_output(returned, _MULTIPLE_OUTPUTS_HINT)


def get_first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]


@contextmanager
def patch_method(layer: keras.Layer, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace the method `name` by ``replacement(original, *args, **kwargs)``, for the current thread only.

    Keras has no forward hooks.
    """
    thread_id = get_ident()

    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if get_ident() == thread_id else original(*args, **kwargs)

    with _PATCH_LOCK:
        original = getattr(layer, name)
        previous_override = vars(layer).get(name)
        vars(layer)[name] = dispatch_call
        try:
            yield
        finally:
            if previous_override is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = previous_override


def find_hooked_layers(model: keras.Layer, options: Options) -> list[Any]:
    """Return the layers named by `attribute_after`, or by default all `Embedding` layers."""
    name = options.attribute_after
    layers = model._flatten_layers(include_self=False)
    if name is None:
        return [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    layers = [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]
    matches = [layer for layer in layers if layer.name == name]
    if not matches:
        available_names = format_names([layer.name for layer in layers])
        raise ValueError(f"attribute_after={name!r} is not among the model's layers, which include {available_names}.")
    return matches
