"""Adds a family of models: describe a fitted one as a `Forest`, an `Affine` map or a `Gradient`, and `register` it."""

from collections.abc import Callable
from typing import Any

from unifiedig import _registry
from unifiedig._ir import AdapterContext, TableModel, UnsupportedModelError
from unifiedig.extend._description import Description
from unifiedig.extend._forest import Forest, Tree
from unifiedig.extend._smooth import Affine, Gradient

__all__ = ["Affine", "Forest", "Gradient", "Tree", "UnsupportedModelError", "register"]


def register(model_type: type, adapter: Callable[[Any], Forest | Affine | Gradient]) -> None:
    """Make `Explainer` and `LossExplainer` support instances of `model_type`, alone or inside a pipeline.

    `adapter` takes a fitted model and returns its description. It replaces any other adapter for that type, and also
    handles subclasses that do not override the prediction. For a model that it cannot describe, it raises
    `UnsupportedModelError`, and the `fallback` option then applies.

    Examples
    --------
    >>> from unifiedig import Explainer
    >>> class Doubling:
    ...     def predict(self, X):
    ...         return 2 * X.sum(axis=1)
    >>> register(Doubling, lambda model: Affine([2, 2], predict=model.predict, n_features=2))
    >>> Explainer(Doubling(), background=0)([1, 3]).values
    array([[2., 6.]])
    """
    if not isinstance(model_type, type) or not callable(adapter):
        raise TypeError(
            f"register got model_type={model_type!r} and adapter={adapter!r}; expected a class, and a function from "
            "one of its instances to a description."
        )

    def translate_model(model: Any, context: AdapterContext) -> TableModel:
        description = adapter(model)
        if not isinstance(description, Description):
            raise TypeError(
                f"The adapter for {model_type.__name__} returned a {type(description).__name__}; "
                "it must return a Forest, an Affine or a Gradient of unifiedig.extend."
            )
        return description._build_model()

    _registry.REGISTERED_ADAPTERS[model_type] = translate_model
