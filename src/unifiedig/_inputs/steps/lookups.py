"""Finds the numbers that a step uses as lookup keys, as `OneHotEncoder` or `map` does. They cannot be interpolated."""

from collections.abc import Callable

import numpy as np

from unifiedig._inputs.steps.row_paths import EncodedRows
from unifiedig._ir import Array, Matrix, Table, iter_chunks, to_dense
from unifiedig._ir.memory import compute_batch_size

#: Relative perturbations of a number. Their magnitudes differ, so that an even function distinguishes them.
_PERTURBATIONS = np.array([0, 1.37e-6, -2.11e-6])
#: Integers are tested in all rows, and other numbers in this many.
_SAMPLED_ROWS = 8
#: Tolerance for one row evaluated in different batches, whose float32 rounding differs.
_BATCH_RTOL = 1e-5


def find_lookup_keys(table: EncodedRows, is_skipped: Array, encoded: Matrix, encode: Callable[[Table], Array]) -> Array:
    """Return the mask (rows, features) of the numbers next to which `encode` fails, gives NaN or an unknown category.

    Parameters
    ----------
    is_skipped : (features,) of bool
        Features that are not tested.
    encoded : (rows, columns)
        The result of `encode` on the table itself.
    """
    is_integer = table.numbers == np.rint(table.numbers)
    is_tested = is_integer.copy()
    is_tested[:_SAMPLED_ROWS] = ~np.isnan(table.numbers[:_SAMPLED_ROWS])
    is_tested[:, is_skipped] = False
    is_key = np.zeros_like(is_tested)
    batch_size = compute_batch_size(len(_PERTURBATIONS) * max(encoded.shape[1], is_key.shape[1]))

    def search_features(features: Array) -> None:
        rows, index = np.nonzero(is_tested[:, features])
        for batch in iter_chunks(len(rows), batch_size):
            entries = rows[batch], features[index[batch]]
            results = _test_entries(table, *entries, to_dense(encoded[rows[batch]]), encode, len(features) == 1)
            if results is None and len(features) > 1:
                search_features(features[: len(features) // 2])
                search_features(features[len(features) // 2 :])
                return
            if results is None:
                is_key[:, features] = True
                return
            is_key[entries] = results

    search_features(np.flatnonzero(is_tested.any(axis=0)))
    return is_key | (is_key & ~is_integer).any(axis=0)


def _test_entries(
    table: EncodedRows,
    rows: Array,
    features: Array,
    expected: Array,
    encode: Callable[[Table], Array],
    is_single_feature: bool,
) -> Array | None:
    """Return whether each entry is a lookup key; None if `encode` fails on some, or treats floats differently."""
    schema, points = table.encode_as_floats(np.isin(np.arange(len(table.is_numeric)), features))
    values = table.numbers[rows, features]
    magnitudes = np.maximum(np.abs(values), 1)

    def encode_perturbed(perturbations: Array, directions: Array | int = 1) -> Array | None:
        perturbed = np.tile(points[rows], (len(perturbations), 1, 1))
        perturbed[:, np.arange(len(rows)), features] += np.outer(perturbations, magnitudes * directions)
        try:
            return encode(schema.decode(np.concatenate(perturbed))).reshape(len(perturbations), *expected.shape)
        except ValueError:
            return None

    results = encode_perturbed(_PERTURBATIONS)
    if results is None:
        # At the boundary of a function's domain, as at the square root of zero, only the outer side fails.
        inward = np.where(values > values.mean(), -1, 1)
        one_sided = (encode_perturbed(_PERTURBATIONS[:2], directions) for directions in (inward, -1))
        is_boundary = is_single_feature and any(result is not None for result in one_sided)
        return np.zeros(len(rows), bool) if is_boundary else None
    unperturbed, above, below = results
    atol = _BATCH_RTOL * np.nanmax(np.abs(expected), initial=0)
    if not np.allclose(unperturbed, expected, _BATCH_RTOL, atol, equal_nan=True):
        return None
    becomes_missing = (np.isnan(above) & np.isnan(below) & ~np.isnan(unperturbed)).any(axis=1)
    return becomes_missing | (_compare_rows(above, below) & ~_compare_rows(above, unperturbed))


def _compare_rows(first: Array, second: Array) -> Array:
    return ((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1)
