"""Estimate how far selected baselines are from the whole background on the rows of one call.

The error measured at selection holds for rows that resemble the background. For other rows it can be several times
larger, so each call also explains a sample of its rows against a *replicate*: a second, disjoint selection. The two
have independent errors of about the same size, which their difference measures.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unifiedig._ir import TINY, Array, Request, ResultChunk
from unifiedig._ir.errors import warn_user

#: One row in this many is explained against the replicate, within the bounds below.
_ROWS_PER_SAMPLED_ROW = 16
_MIN_SAMPLE_SIZE = 8
_MAX_SAMPLE_SIZE = 64
_WARNING_THRESHOLD = 0.2


class ReplicateRequest(NamedTuple):
    """The rows of X against the replicate."""

    request: Request
    #: Converts the relative distance between the two selections to the error of the first.
    error_factor: float
    #: The error measured at selection. It includes the bias that both selections share, which their difference omits.
    min_error: float


class RowValues(NamedTuple):
    """The attributions of one row."""

    feature_indices: Array  # (n,)
    values: Array  # (outputs, n)


class RowSample:
    """A seeded random sample of the rows of X, and their attributions."""

    def __init__(self, row_count: int) -> None:
        sample_size = min(max(row_count // _ROWS_PER_SAMPLED_ROW, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
        self._is_sampled = np.full(row_count, row_count <= sample_size)
        if row_count > sample_size:
            self._is_sampled[np.random.default_rng(0).choice(row_count, sample_size, replace=False)] = True
        self.values: dict[int, RowValues] = {}

    def find_rows(self, row_ids: Array) -> Array:
        """Return the indices into `row_ids` of the sampled rows."""
        return np.flatnonzero(self._is_sampled[row_ids])

    def record_chunk(self, chunk: ResultChunk) -> ResultChunk:
        """Keep a copy of the sampled rows' values in `chunk`, and return it unchanged."""
        feature_indices = np.arange(chunk.values.shape[2]) if chunk.feature_indices is None else chunk.feature_indices
        for index in self.find_rows(chunk.row_ids):
            self.values[chunk.row_ids[index]] = RowValues(feature_indices, chunk.values[index].copy())
        return chunk


def estimate_background_error(
    selected: Mapping[int, RowValues], replicated: Mapping[int, RowValues], replicate: ReplicateRequest
) -> float:
    """Return the relative L1 error of the `selected` values, given the same rows' values against `replicate`."""
    difference_norm = 0.0
    value_norm = 0.0
    for row_id, first in selected.items():
        first_values, second_values = _align_features(first, replicated[row_id])
        difference_norm += np.abs(first_values - second_values).sum()
        value_norm += np.abs(first_values + second_values).sum() / 2
    selection_error = replicate.error_factor * difference_norm / (value_norm + TINY)
    return float(max(selection_error, replicate.min_error))


def warn_of_background_error(error: float, n_baselines: int | None, result_name: str = "explanation") -> None:
    """Warn if the relative `error`, the `background_error` of the result called `result_name`, is too large."""
    if error > _WARNING_THRESHOLD:
        warn_user(
            f"With n_baselines={n_baselines}, the values of these rows are an estimated {error:.0%} from those against "
            f"the whole background ({result_name}.background_error); expected at most {_WARNING_THRESHOLD:.0%}. "
            "Increase n_baselines, or omit it to use the whole background."
        )


def _align_features(first: RowValues, second: RowValues) -> Array:
    """Return both rows' values on the union of their features, with shape (2, outputs, features)."""
    if np.array_equal(first.feature_indices, second.feature_indices):
        return np.array([first.values, second.values])
    union = np.union1d(first.feature_indices, second.feature_indices)
    aligned = np.zeros((2, len(first.values), len(union)))
    for destination, (feature_indices, values) in zip(aligned, (first, second), strict=True):
        destination[:, union.searchsorted(feature_indices)] = values
    return aligned
