"""Samples candidate baselines, and calibrates their weights with one pass over the whole background."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS64, Array

#: The rows that maximize or minimize one of this many outputs are always candidates.
_MAX_EXTREME_OUTPUTS = 32
#: A correction by regression needs this many candidates for each of its terms.
_MIN_CANDIDATES_PER_TERM = 8
#: An output whose range is below this multiple of `eps`, relative to its magnitude, is constant.
_NOISE_TOLERANCE_EPS = 4
#: Whitening drops directions whose singular value is below this fraction of the largest.
_SINGULAR_VALUE_RTOL = 1e-9


class RowProfile(NamedTuple):
    """The statistics of some rows that need only a prediction."""

    #: (rows, quantities) The quantities whose means are the base values.
    outputs: Array
    #: (rows, columns) The model's inputs. Empty if there are too many, or if their layout differs between rows.
    columns: Array


@dataclass(frozen=True)
class CandidatePool:
    #: Indices into the background, ascending.
    row_indices: Array
    #: Weights that sum to one. Some may be slightly negative.
    weights: Array
    #: (draws, candidates) Random weight changes that shift a mean by about its sampling error.
    weight_perturbations: Array
    #: (candidates, quantities) The outputs minus the whole background's mean.
    outputs: Array
    #: The same in uncorrelated directions of unit variance.
    whitened_outputs: Array
    #: (candidates,) True for the rows with extreme outputs, which the mean of a selection may depend on.
    is_extreme: Array


def sample_systematically(weights: Array, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return at most `size` ascending indices, sampled in proportion to `weights`, and their sample weights."""
    if np.count_nonzero(weights) <= size:
        return np.flatnonzero(weights), weights[weights > 0]
    order = rng.permutation(np.flatnonzero(weights))
    cumulative = weights[order].cumsum()
    thresholds = (np.arange(size) + rng.random()) * (cumulative[-1] / size)
    row_indices, counts = np.unique(order[cumulative[:-1].searchsorted(thresholds)], return_counts=True)
    return row_indices, counts / size


def draw_candidates(
    weights: Array,
    size: int,
    index_chunks: Iterable[Array],
    compute_profile: Callable[[Array], RowProfile],
    eps: float,
    n_draws: int,
    rng: np.random.Generator,
) -> CandidatePool:
    """Sample candidates and weight them to match the whole background's mean outputs and inputs.

    Parameters
    ----------
    weights : (background rows,)
    size : int
        The sample size. Rows with extreme outputs are added to the sample.
    index_chunks : iterable of index arrays
        All rows with positive weight, ascending.
    compute_profile : callable
        Maps row indices to their `RowProfile`.
    eps : float
        The machine epsilon of the model's outputs.
    n_draws : int
        The number of weight perturbations.
    """
    sampled_indices, sample_weights = sample_systematically(weights, size, rng)
    mean, extremes = _scan_background(weights, index_chunks, compute_profile)
    row_indices = np.union1d(sampled_indices, extremes)
    base_weights = weights[row_indices]
    base_weights[row_indices.searchsorted(sampled_indices)] = sample_weights
    base_weights /= base_weights.sum()

    profile = compute_profile(row_indices)
    outputs = profile.outputs - mean.outputs
    # The library's rounding may differ between the two calls, and would then look like a direction to match.
    rounding = _NOISE_TOLERANCE_EPS * eps * np.abs(profile.outputs).max(axis=0)
    outputs[:, np.ptp(outputs, axis=0) <= rounding] = 0
    whitened_outputs = outputs @ _compute_whitening(outputs - outputs.mean(axis=0))
    max_terms = len(row_indices) // _MIN_CANDIDATES_PER_TERM
    terms = whitened_outputs[:, :max_terms]
    if profile.columns.shape[1] == len(mean.columns) <= max_terms - terms.shape[1]:
        terms = np.column_stack([terms, profile.columns - mean.columns])

    # Regression estimator: the weights nearest to `base_weights` that give every term its background mean.
    sqrt_weights = np.sqrt(base_weights)[:, None]
    centered = sqrt_weights * (terms - base_weights @ terms)
    whitening = _compute_whitening(centered) / np.sqrt(len(base_weights))
    basis = centered @ whitening
    corrected = base_weights - sqrt_weights[:, 0] * (basis @ (base_weights @ terms @ whitening))

    # There is no sampling error along the regression terms, or for a row that represents only itself.
    spread = np.sqrt(np.maximum(base_weights - weights[row_indices], 0))
    noise = rng.standard_normal((n_draws, len(base_weights))) * spread
    basis = np.column_stack([sqrt_weights, basis])
    weight_perturbations = (noise - noise @ basis @ basis.T) * sqrt_weights.T
    return CandidatePool(
        row_indices, corrected, weight_perturbations, outputs, whitened_outputs, np.isin(row_indices, extremes)
    )


def _scan_background(
    weights: Array, index_chunks: Iterable[Array], compute_profile: Callable[[Array], RowProfile]
) -> tuple[RowProfile, Array]:
    """Return the mean profile and the indices of rows with extreme outputs, which may be needed to match that mean."""
    output_sums = []
    column_sums = []
    argmax_indices = []
    max_values = []
    for chunk in index_chunks:
        outputs, columns = compute_profile(chunk)
        output_sums.append(weights[chunk] @ outputs)
        column_sums.append(weights[chunk] @ columns)
        signed = np.column_stack([outputs[:, :_MAX_EXTREME_OUTPUTS], -outputs[:, :_MAX_EXTREME_OUTPUTS]])
        argmax_indices.append(chunk[signed.argmax(axis=0)])
        max_values.append(signed.max(axis=0))
    has_consistent_columns = len(set(map(len, column_sums))) == 1
    mean = RowProfile(
        np.sum(output_sums, axis=0), np.sum(column_sums, axis=0) if has_consistent_columns else np.zeros(0)
    )
    return mean, np.take_along_axis(np.array(argmax_indices), np.argmax(max_values, axis=0)[None], 0)[0]


def _compute_whitening(centered: Array) -> Array:
    """Return the matrix that maps `centered` to uncorrelated columns of unit variance, by falling singular value."""
    root_mean_squares = np.sqrt(np.mean(centered**2, axis=0))
    scale = np.divide(
        1,
        root_mean_squares,
        out=np.zeros_like(root_mean_squares),
        where=root_mean_squares > EPS64 * root_mean_squares.max(initial=0),
    )
    _, singular_values, directions = np.linalg.svd(centered * scale, full_matrices=False)
    is_significant = singular_values > _SINGULAR_VALUE_RTOL * singular_values.max(initial=0)
    return scale[:, None] * directions[is_significant].T * (np.sqrt(len(centered)) / singular_values[is_significant])
