"""JAX and XGBoost on the GPU, against the brute-force oracles."""

import os
from importlib import import_module

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the memory from torch.

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from xgboost import XGBRegressor

import unifiedig as uig
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Y = X[:, 0] * X[:, 1] + np.abs(X[:, 2])


def test_jax(device):
    weights = RNG.normal(size=(4, 16)), RNG.normal(size=(16, 8)) / 4

    def run_network(weights, x, xp=jax.numpy):
        return xp.sin(xp.tanh(x @ weights[0]) @ weights[1]).sum(axis=1)

    placed = jax.device_put([part.astype(np.float32) for part in weights], jax.devices(device)[0])
    values = uig.Explainer(uig.JaxModel(run_network, placed), X[:3])(X[3:6]).values
    truth = compute_smooth_oracle(lambda x: run_network(weights, x, np), X[3:6], X[:3])
    assert np.abs(values - truth).sum() < 0.02 * np.abs(truth).sum()  # A GPU multiplies in TensorFloat-32.


@pytest.mark.filterwarnings("error:.*(No visible GPU|Device is changed)")
def test_booster_fitted_on_the_device(device):
    model = XGBRegressor(n_estimators=5, max_depth=3, device=device).fit(X, Y)
    values = uig.Explainer(model, X[:3])(X[3:6]).values
    assert model.get_params()["device"] == device
    assert_allclose(values, compute_step_oracle(model.predict, X[3:6], X[:3]), atol=1e-5)


def test_tables_in_device_memory(device):
    model = XGBRegressor(n_estimators=5, max_depth=3).fit(X, Y)
    expected = compute_step_oracle(model.predict, X[3:6], X[:3])
    tables = [torch.tensor(X, device=device)]
    if device == "cuda":
        tables.append(import_module("cupy").asarray(X))
    for table in tables:
        assert_allclose(uig.Explainer(model, table[:3], device=device)(table[3:6]).values, expected, atol=1e-5)
