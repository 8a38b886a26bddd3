"""Saves a binding to the file that docs/storage.md specifies, and restores it for a model."""

from unifiedig._explainer_file.storage import load_binding, save_binding

__all__ = ["load_binding", "save_binding"]
