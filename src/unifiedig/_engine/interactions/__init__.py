"""Interactions: the part of each attribution that disappears when another feature stays at the baseline."""

from unifiedig._engine.interactions.computation import compute_interactions

__all__ = ["compute_interactions"]
