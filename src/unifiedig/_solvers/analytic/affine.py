"""Closed-form solver for affine maps. It needs only the mean baseline, not each path."""

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Estimate, Matrix, Paths, Solver, to_dense
from unifiedig._ir.functions.affine import Affine

_METHOD = "exact linear"


def build_affine_solver(function: Affine) -> Solver:
    slopes = np.ascontiguousarray(to_dense(function.weights).T)
    return Solver(
        _METHOD, lambda paths: Estimate(compute_mean_displacement(paths)[:, None] * slopes), max_block_paths=None
    )


def build_sparse_affine_solver(function: Affine) -> Solver:
    """Build a solver that returns values per feature, since an (outputs, columns) array would be mostly zeros."""

    def attribute(paths: Paths) -> Estimate:
        source = np.arange(function.n_inputs) if paths.source is None else paths.source
        n_features = paths.n_sources
        values = compute_mean_displacement(paths) @ build_attribution_matrix(function.weights, source, n_features)
        return Estimate(values.reshape(-1, function.n_outputs, n_features))

    return Solver(_METHOD, attribute, max_block_paths=None)


def build_attribution_matrix(weights: Matrix, feature_indices: Array, feature_count: int) -> Matrix:
    """Return the sparse map from input displacements to flattened (outputs, features) attributions.

    `weights` is (inputs, outputs), and `feature_indices` (inputs,) is the feature that each input belongs to.
    """
    entries = sparse.coo_array(weights)
    flat_indices = entries.col.astype(np.int64) * feature_count + feature_indices[entries.row]
    return sparse.csr_array(
        (entries.data, (entries.row, flat_indices)), (len(feature_indices), weights.shape[1] * feature_count)
    )


def compute_mean_displacement(paths: Paths) -> Array:
    """Return the weighted sum of the displacements from the baselines to each row, (rows, columns)."""
    if paths.paired or paths.per_path:
        return paths.reduce(paths.compute_displacements())
    # Subtracting one baseline avoids cancellation in columns with a large offset, and makes constant columns exactly 0.
    reference = to_dense(paths.baselines[:1])[0]
    total_weight = paths.weights.sum()
    shift = paths.weights @ paths.baselines - total_weight * reference
    if isinstance(paths.baselines, np.ndarray):
        shift = paths.weights @ (paths.baselines - reference)
    displacement = to_dense(paths.rows) - reference
    displacement *= total_weight
    displacement -= shift
    return displacement
