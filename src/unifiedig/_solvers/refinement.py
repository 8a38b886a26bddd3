"""The refinement loop of every adaptive solver: estimate the error, accept what has converged, subdivide the rest.

An *item* is the unit that a rule refines: a subinterval of a path, a whole path, or a row. The loop decides when an
item is finished and accumulates the errors. Whether an error deserves a warning is decided by
`unifiedig._engine.verification`.
"""

from abc import ABC, abstractmethod
from itertools import count
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array


class Assessment[Trial](NamedTuple):
    """The result of evaluating the open items once. Each array has shape (items,)."""

    #: The tentative values, and whatever else `accept` and `subdivide` need.
    trial: Trial
    #: Index of the path or row that each item contributes to.
    owner: Array
    #: Estimated absolute L1 error that the item leaves in its owner's values if it is accepted now.
    error: Array
    #: Error divided by tolerance. Above 1 (or True) requests refinement; NaN accepts, and is reported downstream.
    error_ratio: Array
    #: False where a budget or the floating-point resolution is exhausted, so the item is accepted with its `error`.
    can_refine: Array | bool = True


class RefinementRule[Items, Trial](ABC):
    """One way to estimate an integral and to improve the estimate."""

    #: Items are accepted after this many subdivisions. None if `Assessment.can_refine` ends the refinement.
    max_depth: int | None = None
    #: At most this many items, those with the largest `error_ratio`, are subdivided in one round.
    max_open_items: int | None = None
    #: Whether the errors of one owner's items are independent and add in squares. Otherwise they add linearly.
    has_independent_errors: bool = False

    @abstractmethod
    def estimate(self, items: Items, depth: int) -> Assessment[Trial]:
        """Evaluate `items`, which result from `depth` calls of `subdivide`."""

    def accept(self, trial: Trial, is_accepted: Array) -> None:  # noqa: B027
        """Add the items in the mask `is_accepted` to the result. Rules that update it in `estimate` omit this."""

    @abstractmethod
    def subdivide(self, trial: Trial, is_open: Array) -> Items:
        """Return the items that replace those in the mask `is_open`, which has at least one True entry."""


def refine[Items, Trial](rule: RefinementRule[Items, Trial], items: Items, owner_count: int) -> Array:
    """Refine `items` until all are accepted, and return each owner's estimated absolute L1 error, (owner_count,)."""
    power = 2 if rule.has_independent_errors else 1
    total = np.zeros(owner_count)
    for depth in count():
        assessment = rule.estimate(items, depth)
        is_open = _select_open_items(assessment, 0 if depth == rule.max_depth else rule.max_open_items)
        is_accepted = ~is_open
        rule.accept(assessment.trial, is_accepted)
        total += np.bincount(assessment.owner[is_accepted], assessment.error[is_accepted] ** power, owner_count)
        if not is_open.any():
            break
        items = rule.subdivide(assessment.trial, is_open)
    return total ** (1 / power)


def _select_open_items[Trial](assessment: Assessment[Trial], max_count: int | None) -> Array:
    """Return the mask of the items to subdivide: at most `max_count`, those that exceed their tolerance the most."""
    ratio = assessment.error_ratio
    is_open = (ratio if ratio.dtype == bool else ratio > 1) & assessment.can_refine
    if max_count is not None and np.count_nonzero(is_open) > max_count:
        candidates = np.flatnonzero(is_open)
        ascending = candidates[np.argsort(ratio[candidates], kind="stable")]
        is_open[ascending[: len(ascending) - max_count]] = False
    return is_open
