import jax
import numpy as np

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches

RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(9, 3)), "weights": RNG.normal(size=(16, 3)) / 2}


def apply_network(params, x):
    vectors = jax.numpy.asarray(params["table"])[x["ids"]].reshape(len(x["ids"]), -1)
    return jax.nn.softmax(jax.numpy.tanh(jax.numpy.hstack([x["numbers"], vectors])) @ params["weights"])


def test_numbers_and_ids_are_deleted_together():
    X, background = ({"numbers": RNG.normal(size=(2, 4)), "ids": RNG.integers(9, size=(2, 4))} for _ in range(2))
    explainer = uig.Explainer(uig.JaxModel(apply_network, PARAMS), background, output_scale="probability")
    explanation = explainer(X, target=1)

    def predict_deleted(row, indices):
        is_deleted = np.isin(np.arange(8), indices).reshape(2, 4)
        mixed = {key: np.where(mask, background[key], X[key][row]) for key, mask in zip(X, is_deleted, strict=True)}
        return apply_network(PARAMS, mixed)[:, 1].mean()

    values = np.hstack([explanation.values["numbers"], explanation.values["ids"]])
    assert_curve_matches(explainer.compute_deletion_curve(X, explanation, FRACTIONS), values, predict_deleted)
