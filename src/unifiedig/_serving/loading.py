"""Restores an explainer from its file."""

from os import PathLike
from typing import Any

from unifiedig._archive import FilePath
from unifiedig._explainer import Explainer, LossExplainer
from unifiedig._explainer_file import load_binding
from unifiedig._serving.compilation import compile_model_kernels


def load_explainer(path: FilePath, model: Any) -> Any:
    """Restore the `Explainer` or `LossExplainer` that `save` wrote, without selecting baselines again.

    The kernels that the model needs are compiled, or loaded from the cache, before this returns.

    Parameters
    ----------
    path : str or path-like
        The file. No code from it is run.
    model
        The model that the explainer was saved with, loaded by its own library and wrapped as it was then.

    Raises
    ------
    ValueError
        If `model` gives other outputs than the saved ones, or the file is damaged or from a later version.
    """
    if isinstance(model, str | PathLike):
        raise TypeError(f"model is the path {model!r}; expected the model itself. Load it with its own library first.")
    binding, direction = load_binding(path, model)
    compile_model_kernels(binding)
    explainer: Any = object.__new__(Explainer if direction is None else LossExplainer)
    explainer._binding = binding
    if direction is not None:
        explainer._loss = binding.options.loss
        explainer._direction = direction
    return explainer
