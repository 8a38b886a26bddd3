"""Under every fallback, both endpoints are the outputs of the user's own call."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import unifiedig as uig

FALLBACKS = ["black_box", "finite_difference", "tree_numeric"]
BACKGROUND = pd.DataFrame({"zip": [20, 30], "size": [0.0, 1.0]})
ROWS = pd.DataFrame({"zip": [10, 22], "size": [2.0, 3.0]})


def compute_totals(explanation):
    return explanation.base_values + explanation.values.sum(axis=1)


def predict_price(rows):
    return 4.0 * (rows["zip"].astype(str) == "10") + rows["zip"] * rows["size"] ** 2


def test_only_rows_whose_output_depends_on_the_dtype_get_integers():
    explainer = uig.Explainer(predict_price, BACKGROUND, fallback="black_box")
    explanation = explainer(ROWS)
    assert_allclose(compute_totals(explanation), predict_price(ROWS))
    for index, record in enumerate(ROWS.to_dict("records")):
        assert_allclose(explainer(record).values[0], explanation.values[index])
    on_floats = uig.Explainer(predict_price, BACKGROUND.astype(float), fallback="black_box")(ROWS.astype(float))
    assert_allclose(explanation.values[1], on_floats.values[1])


def test_integer_rows_keep_their_dtype_with_float_background():
    explanation = uig.Explainer(predict_price, BACKGROUND.astype(float), fallback="black_box")(ROWS)
    assert_allclose(compute_totals(explanation), predict_price(ROWS))


def test_baseline_that_depends_on_the_dtype_keeps_its_output():
    explanation = uig.Explainer(predict_price, ROWS, fallback="black_box")(BACKGROUND)
    assert_allclose(explanation.base_values, predict_price(ROWS).mean())


def test_dtypes_that_give_different_outputs_raise_until_they_are_cast():
    explainer = uig.Explainer(predict_price, ROWS, fallback="black_box")
    with pytest.raises(ValueError, match=r"row 0 of X.*same dtypes"):
        explainer(ROWS.astype(float))
    assert_allclose(compute_totals(explainer(ROWS)), predict_price(ROWS))


@pytest.mark.parametrize("fallback", FALLBACKS[1:])
def test_fallbacks_on_floats_reject_a_function_that_needs_integers(fallback):
    with pytest.raises(ValueError, match=r"dtype int64.*fallback='black_box'"):
        uig.Explainer(predict_price, BACKGROUND, fallback=fallback)(ROWS)


@pytest.mark.parametrize("fallback", FALLBACKS)
def test_probabilities_get_no_second_softmax(fallback):
    def predict_probabilities(rows):
        return softmax(np.floor(rows) if fallback == "tree_numeric" else rows, axis=1)

    rows = np.array([[0.2, 1.7, -1.1], [2.3, 0.1, 0.6], [-0.4, 0.3, 1.9]])
    options = {"fallback": fallback, "output_kind": "classification", "output_scale": "probability"}
    explanation = uig.Explainer(predict_probabilities, rows[:1], **options)(rows[1:])
    assert_allclose(compute_totals(explanation), predict_probabilities(rows[1:]), atol=1e-5)


def test_scores_that_sum_to_one_only_on_the_data_are_scores():
    rows = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
    options = {"fallback": "black_box", "output_kind": "classification", "output_scale": "probability"}
    explanation = uig.Explainer(lambda x: x, rows[:1], **options)(rows[1:])
    assert_allclose(compute_totals(explanation), softmax(rows[1:], axis=1))


@pytest.mark.parametrize("dtype", [int, bool])
@pytest.mark.parametrize("fallback", FALLBACKS)
def test_integer_outputs_are_labels_unless_declared_regression(fallback, dtype):
    def predict(rows):
        return (rows[:, 0] > 0.3).astype(dtype)

    with pytest.raises(TypeError, match=r"class labels.*output_kind='regression'"):
        uig.Explainer(predict, [0.0, 0.0], fallback=fallback)
    if fallback != "finite_difference":
        explanation = uig.Explainer(predict, [0.0, 0.0], fallback=fallback, output_kind="regression")([2.0, 3.0])
        assert_allclose(explanation.values, [[1, 0]])


def test_one_vs_all_probabilities_are_not_renormalized():
    model = SimpleNamespace(predict_proba=expit, classes_=np.arange(3))
    rows = np.array([[0.2, 1.7, -1.1], [2.3, 0.1, 0.6]])
    probabilities = uig.Explainer(model, rows[0], fallback="black_box", output_scale="probability")(rows[1])
    assert_allclose(compute_totals(probabilities), expit(rows[1:]))
    losses = uig.LossExplainer(model, rows[0], fallback="black_box", loss="log_loss")(rows[1], [2])
    assert_allclose(compute_totals(losses), -np.log(expit(0.6)))
