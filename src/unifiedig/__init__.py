"""Integrated Gradients for any fitted model: ``Explainer(model, background)(X)``."""

from unifiedig._explainer import Explainer, LossExplainer
from unifiedig._explanation import Explanation, concat, load_explanation
from unifiedig._explanation.interactions import Interactions, load_interactions
from unifiedig._serving import compile_kernels, load_explainer
from unifiedig._wrappers import JaxModel, TensorFlowModel, TextModel, TorchModel

__version__ = "0.4.0"
__all__ = [
    "Explainer",
    "Explanation",
    "Interactions",
    "JaxModel",
    "LossExplainer",
    "TensorFlowModel",
    "TextModel",
    "TorchModel",
    "__version__",
    "compile_kernels",
    "concat",
    "load_explainer",
    "load_explanation",
    "load_interactions",
]
