"""The test of whether a model's outputs are probabilities whatever its input, as those of a softmax are."""

import numpy as np

from unifiedig._ir.arrays import Array

#: Distances from a baseline, relative to its magnitude, of the random points at which the outputs are tested. They
#: decrease, since a model may be undefined far from its data.
PROBE_DISTANCES = (1.0, 0.1, 0.01, 0.001)


def are_probabilities(outputs: Array, tolerance: float) -> bool:
    """Return whether `outputs` (rows, classes) has finite rows, and each is a distribution within `tolerance`."""
    if outputs.ndim < 2 or outputs.shape[1] < 2:
        return False
    finite = outputs[np.isfinite(outputs).all(axis=1)]
    is_normalized = np.abs(finite.sum(axis=1) - 1) <= tolerance
    return bool(len(finite) and is_normalized.all() and (finite >= -tolerance).all())
