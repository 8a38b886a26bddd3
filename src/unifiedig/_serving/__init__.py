"""The public functions that prepare a process to serve requests."""

from unifiedig._serving.compilation import compile_kernels
from unifiedig._serving.loading import load_explainer

__all__ = ["compile_kernels", "load_explainer"]
