"""A plain loop over a model's own prediction, as the oracle for deletion curves."""

import numpy as np

FRACTIONS = [0, 0.25, 0.5, 0.75, 1]
FRACTION_COUNT = len(FRACTIONS)


def get_outputs(curve, fraction_count=FRACTION_COUNT):
    """Return the frame's outputs with shape (rows, orders, fractions)."""
    return curve.output.to_numpy().reshape(-1, 3, fraction_count)


def compute_expected(values, predict_deleted):
    """Return (rows, 2, fractions) for the largest and the smallest `values` first.

    ``predict_deleted(row, indices)`` is the output of `row` without the features at `indices`.
    """
    expected = np.empty((len(values), 2, len(FRACTIONS)))
    for row, row_values in enumerate(values):
        indices = range(len(row_values))
        for order, sign in enumerate([-1, 1]):
            ranking = sorted(indices, key=(sign * np.asarray(row_values)).__getitem__)
            for step, fraction in enumerate(FRACTIONS):
                expected[row, order, step] = predict_deleted(row, ranking[: int(fraction * len(ranking) + 0.5)])
    return expected


def assert_curve_matches(curve, values, predict_deleted, atol=1e-5):
    outputs = get_outputs(curve)
    expected = compute_expected(values, predict_deleted)
    np.testing.assert_allclose(outputs[:, :2], expected, atol=atol, rtol=1e-5)
    np.testing.assert_allclose(outputs[:, 2, [0, -1]], expected[:, 0, [0, -1]], atol=atol, rtol=1e-5)
