import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unifiedig as uig

NUMBERS = np.random.default_rng(0).normal(size=(5, 5))
PATIENT = pd.DataFrame(NUMBERS[:, :2], columns=["age", "id"])
VISIT = pd.DataFrame({"id": NUMBERS[:, 2]})
EXPECTED_NAMES = ["x0_id", "age", "x1_id", "x2_0", "x2_1"]


@pytest.fixture(scope="module")
def explainer():
    model = uig.JaxModel(lambda inputs: jnp.hstack(inputs) @ np.arange(1.0, 6))
    return uig.Explainer(model, (0 * PATIENT, 0, 0))


@pytest.fixture(scope="module")
def explanation(explainer):
    return explainer((PATIENT[["id", "age"]], VISIT, NUMBERS[:, 3:]))


def test_every_method_uses_the_column_names_of_frames(explanation):
    expected = (NUMBERS * np.arange(1, 6))[:, [1, 0, 2, 3, 4]]
    assert_allclose(explanation.to_frame()[EXPECTED_NAMES], expected, rtol=1e-5)
    assert_array_equal(explanation.to_frame()["data[age]"], PATIENT["age"])
    assert_allclose(explanation.importance()[EXPECTED_NAMES], np.abs(expected).mean(axis=0), rtol=1e-5)
    assert set(explanation.top(5)["feature"]) == set(EXPECTED_NAMES)
    assert explanation.group({"id": ["x0_id", "x1_id"]}).feature_names == ["id", "age", "x2_0", "x2_1"]


def test_to_shap_concatenates_inputs(explanation):
    converted = explanation.to_shap()
    assert converted.feature_names == EXPECTED_NAMES
    assert_array_equal(converted.values, np.hstack(explanation.values))
    assert_array_equal(converted.data, NUMBERS[:, [1, 0, 2, 3, 4]])
    with pytest.raises(ValueError, match="image=True needs one input"):
        explanation.to_shap(image=True)


def test_addition_matches_each_inputs_columns_by_name(explainer, explanation):
    total = explanation + explainer((PATIENT, VISIT, NUMBERS[:, 3:]))
    assert_allclose(np.hstack(total.values), 2 * np.hstack(explanation.values), rtol=1e-5)
