"""Flax NNX modules."""

import numpy as np
import pytest
from flax import nnx

import unifiedig as uig
from tests.adapters.jax.test_jax import BACKGROUND, X, compute_oracle
from tests.oracle import assert_close, center_scores


def build_nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.softplus, nnx.Dropout(0.5, rngs=rngs)
    module = nnx.Sequential(*layers, nnx.Linear(8, 3, rngs=rngs))
    module(3 * X)
    frozen = nnx.clone(module)
    frozen.eval()
    return uig.JaxModel(module), lambda x: frozen(x)


def test_module_is_explained_in_evaluation_mode():
    model, reference = build_nnx_model()
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(lambda x: center_scores(reference(x))))


def test_module_mutated_in_closure_must_be_passed_directly():
    model, reference = build_nnx_model()
    with pytest.raises(ValueError, match="Pass the module itself as fn or params"):
        uig.Explainer(uig.JaxModel(lambda x: model.fn(x)), BACKGROUND)(X)
    as_params = uig.JaxModel(lambda module, x: module(x), params=model.fn)
    assert_close(uig.Explainer(as_params, BACKGROUND)(X).values, compute_oracle(lambda x: center_scores(reference(x))))


def test_module_is_not_mutated_and_weight_updates_are_used():
    model, _ = build_nnx_model()
    before = nnx.to_flat_state(nnx.state(nnx.clone(model.fn), nnx.Not(nnx.RngKey)))
    explainer = uig.Explainer(model, BACKGROUND)
    values = explainer(X).values
    after = nnx.to_flat_state(nnx.state(model.fn, nnx.Not(nnx.RngKey)))
    assert all(np.array_equal(old[...], new[...]) for (_, old), (_, new) in zip(before, after, strict=True))
    assert not model.fn.layers[3].deterministic
    model.fn.layers[-1].kernel[...] *= 2
    assert_close(explainer(X).values, 2 * values)
