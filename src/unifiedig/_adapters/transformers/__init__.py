"""transformers models on strings and images. The model itself goes to its framework's adapter."""

from unifiedig._adapters.transformers.adapter import ADAPTERS, translate_text

__all__ = ["ADAPTERS", "translate_text"]
