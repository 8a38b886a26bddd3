"""Calling conventions and execution contexts for torch modules and functions."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from threading import RLock, get_ident
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from unifiedig._ir.outputs import OutputKind
from unifiedig._networks.arrays import count_rows
from unifiedig._networks.contract import Inputs, InvalidNetworkError
from unifiedig._networks.output_selection import SelectedOutput, select_output
from unifiedig._wrappers import TorchModel

#: Modes and hooks belong to the model, which explainers on other threads may share in whole or in part.
MODEL_LOCK = RLock()
_SELECT_OUTPUT_HINT = "Say which to explain: unifiedig.TorchModel(model, output=lambda out: {})."
_OUTPUT_KIND_BY_PROBLEM_TYPE: dict[Any, OutputKind] = {
    "regression": "regression",
    "multi_label_classification": "label_scores",
}
_DETECTIONS_MESSAGE = (
    "The model returns a list of detections for each image, whose length varies, but one entry per row is needed. To "
    "explain the score of each image's best detection, pass unifiedig.TorchModel(model, output=lambda out: "
    "torch.stack([image['scores'][:1].sum() for image in out]))."
)
_DECODER_ARGUMENTS = "decoder_input_ids", "decoder_attention_mask"
#: The subpackages of ``torchvision.models`` whose models are not classifiers.
_TORCHVISION_OTHER_TASKS = ("detection", "segmentation", "optical_flow")


class ModelCall:
    """Callable that maps input tensors to the tensor to explain. `one_sample` means that the batch size is 1."""

    def __init__(self, model: TorchModel, *, one_sample: bool) -> None:
        self._model = model
        self._one_sample = one_sample
        owner = getattr(model.fn, "__self__", model.fn)
        #: The module that is called, or whose method is.
        self.module: nn.Module | None = owner if isinstance(owner, nn.Module) else None
        #: Whether only submodules of `module` can run.
        self.is_closed = self.module is not None and model.output is None
        self.is_classifier = model.output is None and _is_classifier_type(model.fn)
        self.dtype = None if model.dtype is None else _parse_dtype(model.dtype)

        unbound = [
            parameter for parameter in _get_parameters(model.fn) if parameter.name not in (model.call_kwargs or {})
        ]
        positional = [parameter for parameter in unbound if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        self.input_names = tuple(parameter.name for parameter in positional)
        self.n_inputs = sum(parameter.default is parameter.empty for parameter in positional)
        self._takes_one_argument = len(unbound) == len(positional) == 1
        self._requires_one_argument = self.n_inputs == len(positional) == 1

        config = getattr(self.module, "config", None)  # As in transformers.
        self.declared = _OUTPUT_KIND_BY_PROBLEM_TYPE.get(getattr(config, "problem_type", None))
        names = getattr(config, "id2label", None) if model.output is None else None
        self._config_labels = tuple(names[k] for k in sorted(names)) if isinstance(names, dict) else None

    def __call__(self, inputs: Inputs) -> SelectedOutput:
        model = self._model
        args, kwargs = self._build_arguments(inputs)
        returned = model.fn(*args, **kwargs, **_expand_decoder_arguments(model.call_kwargs or {}, count_rows(inputs)))
        returned = returned if model.output is None else model.output(returned)
        if isinstance(returned, list) and returned and _is_detection(returned[0]):
            raise InvalidNetworkError(_DETECTIONS_MESSAGE)
        return select_output(returned, _SELECT_OUTPUT_HINT, one_sample=self._one_sample)

    def _build_arguments(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if None in inputs or 0 in inputs:
            parts = tuple(inputs.values())
            return (parts,) if self._takes_one_argument and len(parts) > 1 else parts, {}
        named = {str(key): part for key, part in inputs.items()}
        is_dict_argument = self._takes_one_argument and tuple(named) != self.input_names
        # As in sentence-transformers' `forward(input, **kwargs)`.
        is_dict_argument |= self._requires_one_argument and self.input_names[0] not in named
        return ((named,), {}) if is_dict_argument else ((), named)

    def get_labels(self, output_count: int) -> tuple[Any, ...] | None:
        """Return the output names. Configured labels must match `output_count`, since headless models have them too."""
        if self._model.output_names is not None:
            return tuple(self._model.output_names)
        return self._config_labels if self._config_labels and len(self._config_labels) == output_count else None


def _expand_decoder_arguments(arguments: Mapping[str, Any], row_count: int) -> dict[str, Any]:
    """Repeat a single decoder sequence for each row, which a transformers encoder-decoder does not broadcast."""
    return {
        name: value.expand(row_count, -1)
        if name in _DECODER_ARGUMENTS and torch.is_tensor(value) and value.shape[:-1] == (1,)
        else value
        for name, value in arguments.items()
    }


def _is_detection(output: Any) -> bool:
    return isinstance(output, dict) and {"boxes", "scores"} <= output.keys()


def _is_classifier_type(fn: Any) -> bool:
    """Return whether `fn` is a timm or torchvision classifier. A timm model without classes returns features."""
    for parent in type(fn).__mro__:
        library, _, path = parent.__module__.partition(".models.")
        if library == "timm" and hasattr(parent, "get_classifier"):
            return fn.num_classes > 0
        if library == "torchvision":
            return not path.startswith(_TORCHVISION_OTHER_TASKS)
    return False


def _get_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    function = fn.forward if isinstance(fn, nn.Module) else fn
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function.
        return []


def _parse_dtype(user_dtype: Any) -> torch.dtype:
    name = user_dtype if isinstance(user_dtype, str | torch.dtype) else np.dtype(user_dtype).name
    dtype = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, such as 'float32', but got {user_dtype!r}.")
    return dtype


def unwrap_module(module: Any) -> Any:
    """Return the module inside any ``torch.compile`` and data-parallel wrappers."""
    if type(module) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    return unwrap_module(module._orig_mod) if "_orig_mod" in getattr(module, "_modules", ()) else module


def prepare_model(model: TorchModel) -> TorchModel:
    """Unwrap the module so that hooks reach its layers.

    Copy it if a forward pass would modify its weights (``max_norm``), or if they are inference tensors.
    """
    if not isinstance(model.fn, nn.Module):
        return model
    module = unwrap_module(model.fn)
    weights = chain(module.parameters(), module.buffers())
    tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    rescales = any(layer.max_norm is not None for layer in tables)
    if rescales or any(not nn.parameter.is_lazy(weight) and weight.is_inference() for weight in weights):
        with torch.inference_mode(False):
            module = deepcopy(module)
    return replace(model, fn=module)


@contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if getattr(module, "training", False)]
    try:
        for module in training:
            object.__setattr__(module, "training", False)  # `Module.__setattr__` costs more than a small layer.
        yield
    finally:
        for module in training:
            object.__setattr__(module, "training", True)


@contextmanager
def freeze_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep autograd from saving the activations that only the weights' gradients need."""
    weights = [weight for module in modules for weight in module.parameters(recurse=False) if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad = False
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True


@contextmanager
def eager_execution() -> Iterator[None]:
    """Run compiled code eagerly, since it skips hooks, and inline reentrant checkpoints, which reject ``grad``."""
    thread = get_ident()
    apply_checkpoint = CheckpointFunction.apply
    previous = vars(CheckpointFunction).get("apply")

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args) if get_ident() == thread else apply_checkpoint(function, preserve_rng_state, *args)

    # Importing the compiler takes a second, and nothing is compiled before it has been imported.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        CheckpointFunction.apply = staticmethod(apply)
        try:
            yield
        finally:
            if previous is None:
                del CheckpointFunction.apply
            else:
                CheckpointFunction.apply = previous


@contextmanager
def discover_modules(discovered: dict[nn.Module, None]) -> Iterator[None]:
    """Add the modules that this thread calls to `discovered`, and run each in evaluation mode."""
    thread = get_ident()

    def register_module(module: nn.Module, args: Any) -> None:
        if get_ident() == thread and module not in discovered:
            discovered.update(dict.fromkeys(module.modules()))
            stack.enter_context(evaluation_mode(module.modules()))

    with ExitStack() as stack, nn.modules.module.register_module_forward_pre_hook(register_module):
        yield
