"""Adapters for opaque models, which can be called but not parsed."""

from importlib import import_module
from typing import Any

from unifiedig._adapters.sklearn.fitted import require_fitted
from unifiedig._ir import AdapterContext, TranslatedModel


def translate(model: Any, context: AdapterContext) -> TranslatedModel:
    """Translate `model` with the adapter that `options.fallback` names."""
    if type(model).__module__.startswith("sklearn."):
        require_fitted(model)
    return import_module(f"{__name__}.{context.options.fallback}").translate(model, context)
