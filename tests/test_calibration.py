"""`integration_error` is calibrated for every approximate method.

Each module of tests/calibration has `GENERATORS`: for each method, a function of a seed and a number of baselines that
returns an explanation of a random model and the values that an independent oracle expects.
"""

from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pytest

from tests import calibration

GENERATORS = {
    name: generate
    for module in iter_modules(calibration.__path__)
    for name, generate in import_module(f"tests.calibration.{module.name}").GENERATORS.items()
}
SEEDS = range(3)
#: At most one row in `ROWS_PER_MISS` may be off by more than both `LARGE_ERROR` and `MAX_RATIO` times its estimate.
ROWS_PER_MISS = 500
LARGE_ERROR = 0.05
MAX_RATIO = 3
#: The oracles' own mean relative error is below this.
ORACLE_ERROR = 0.005


def measure_errors(generate, seed, baseline_count):
    """Return each row's actual and estimated relative L1 error, (2, rows)."""
    explanation, expected = generate(seed, baseline_count)
    expected = np.reshape(expected, (len(expected), -1))
    values = np.reshape(list(explanation.values), expected.shape)
    norm = np.abs(expected).sum(axis=1)
    actual = np.abs(values - expected).sum(axis=1) / np.maximum(norm, 1e-9 * norm.max())
    if "exact" in explanation.method:
        assert actual.max() < ORACLE_ERROR
    return np.array([actual, explanation.integration_error])


@pytest.mark.parametrize("method", GENERATORS)
def test_integration_error_covers_actual_error(method):
    runs = [measure_errors(GENERATORS[method], seed, baseline_count) for baseline_count in (1, 20) for seed in SEEDS]
    actual, estimated = np.concatenate(runs, axis=1)
    is_miss = ~(actual <= np.maximum(LARGE_ERROR, MAX_RATIO * estimated))
    assert is_miss.sum() <= len(actual) // ROWS_PER_MISS, list(zip(actual[is_miss], estimated[is_miss], strict=True))
    # The rule above says nothing about errors under 5%, which are most of them.
    assert actual.mean() <= MAX_RATIO * estimated.mean() + ORACLE_ERROR
