"""Deletion curves: the explained output as ranked features are moved to the baseline."""

from unifiedig._deletion.curve import DEFAULT_FRACTIONS, compute_deletion_curve

__all__ = ["DEFAULT_FRACTIONS", "compute_deletion_curve"]
