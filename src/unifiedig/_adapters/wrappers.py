"""Adapters for the public wrappers. Each imports its framework on first use."""

from importlib import import_module
from typing import Any

from unifiedig._ir import Adapter, AdapterContext, TranslatedModel


def _make_lazy_adapter(package: str, function_name: str) -> Adapter:
    def translate(model: Any, context: AdapterContext) -> TranslatedModel:
        try:
            module = import_module(f"unifiedig._adapters.{package}")
        except ModuleNotFoundError as error:
            raise ImportError(f"{type(model).__name__} needs {error.name}: pip install {error.name}") from error
        return getattr(module, function_name)(model, context)

    return translate


ADAPTERS = {
    "JaxModel": _make_lazy_adapter("jax.adapter", "translate"),
    "TensorFlowModel": _make_lazy_adapter("tensorflow.adapter", "translate"),
    "TextModel": _make_lazy_adapter("transformers", "translate_text"),
    "TorchModel": _make_lazy_adapter("torch.adapter", "translate"),
}
