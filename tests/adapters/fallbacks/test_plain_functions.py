"""Plain functions under the two fallbacks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.data import make_table
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle

FRAME, Y = make_table()
X = FRAME.to_numpy()
SMOOTH = {"fallback": "finite_difference"}
STEPS = {"fallback": "tree_numeric"}


def predict_sinusoid(x):
    return np.c_[np.sin(x[:, 0] * x[:, 1]), x[:, 2] * x[:, 3], np.exp(x[:, 0])]


def predict_step(x):
    return 3.0 * (x[:, 0] > 0) * (x[:, 2] > 1.5) + (x[:, 1] > 0.25)


@pytest.mark.parametrize(
    ("function", "options", "oracle"),
    [(predict_sinusoid, SMOOTH, compute_smooth_oracle), (predict_step, STEPS, compute_step_oracle)],
    ids=["smooth", "steps"],
)
def test_function_error_suggests_fallbacks_and_outputs_default_to_regression(function, options, oracle):
    with pytest.raises(TypeError, match=rf"TorchModel.*JaxModel.*TensorFlowModel.*fallback='{options['fallback']}'"):
        uig.Explainer(function, X[:3])
    result = uig.Explainer(function, X[:3], **options)(X[3:8])
    assert result.output_scale == "prediction"
    assert_allclose(result.values, oracle(function, X[3:8], X[:3]), atol=1e-6)


def test_output_kind_or_a_log_loss_makes_the_outputs_class_scores():
    result = uig.Explainer(predict_sinusoid, X[:3], output_kind="classification", **SMOOTH)(X[3:8])
    assert_allclose(
        result.values, compute_smooth_oracle(lambda x: center_scores(predict_sinusoid(x)), X[3:8], X[:3]), atol=1e-6
    )
    assert uig.Explainer(predict_step, X[:3], output_kind="classification", **STEPS)(X[3]).output_scale == "margin"

    losses = uig.LossExplainer(lambda x: predict_sinusoid(x)[:, 0], X[:3], loss="log_loss", **SMOOTH)(X[3:8], [1] * 5)
    assert_allclose(
        losses.values,
        compute_smooth_oracle(lambda x: np.logaddexp(0, -predict_sinusoid(x)[:, 0]), X[3:8], X[:3]),
        atol=1e-6,
    )


def test_function_gets_frames_if_the_background_is_one():
    explainer = uig.Explainer(lambda t: t.a * t.b**2, pd.DataFrame({"a": [0.0], "b": [0.0]}), **SMOOTH)
    assert_allclose(explainer({"b": 3.0, "a": 1.0}).values, [[6, 3]], rtol=1e-6)


def test_function_may_work_in_place_and_be_undefined_off_the_paths():
    def compute_logarithm(x):
        x -= 1
        return np.log(x).sum(axis=1)

    assert_allclose(
        uig.Explainer(compute_logarithm, [2.0, 2.0], **SMOOTH)([3.0, 5.0]).values, np.log([[2, 4]]), rtol=1e-5
    )


def test_estimators_method_is_a_function_of_its_columns():
    kernel = SVR().fit(FRAME, Y)
    values = uig.Explainer(kernel.predict, FRAME[:3], **SMOOTH)(FRAME.iloc[3:6, ::-1]).values
    assert_allclose(values[:, ::-1], uig.Explainer(kernel, FRAME[:3])(FRAME[3:6]).values, atol=1e-6)

    forest = RandomForestRegressor(2, max_depth=3, random_state=0).fit(X, Y)
    with pytest.raises(TypeError, match="Use fallback='tree_numeric'"):
        uig.Explainer(forest.predict, X[:3], **SMOOTH)
    assert_allclose(uig.Explainer(forest.predict, 0, **STEPS)(X[:3]).values, uig.Explainer(forest, 0)(X[:3]).values)


INVALID_CASES = {
    "of one row": (lambda x: x[0] * x[1], "one result for each row", lambda x: x[:, 0] * x[:, 1]),
    "of a whole table": (np.sum, "one result for each row", lambda x: x.sum(axis=1)),
    "with more axes": (lambda x: x[:, None] * x[..., None], "flatten", lambda x: (x[:, None] * x[..., None])[:, 0]),
    "giving labels": (lambda x: np.where(x[:, 0] > 0, "a", "b"), "explain a score", lambda x: x[:, 0]),
    "of other rows": (lambda x: (x - x.mean(axis=0))[:, 0], "depends on the other rows", lambda x: x[:, 0] - 0.3),
    "random": (lambda x: np.random.default_rng().normal(x[:, 0]), "make it repeatable", lambda x: x[:, 0]),
}


@pytest.mark.parametrize(("function", "hint", "fixed"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_invalid_function_error_gives_hint(function, hint, fixed):
    baseline, row = X[:1, :2], X[1:2, :2]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=hint):
        uig.Explainer(function, baseline, **SMOOTH)(row)
    assert_allclose(
        uig.Explainer(fixed, baseline, **SMOOTH)(row).values, compute_smooth_oracle(fixed, row, baseline), atol=1e-6
    )


def test_attribute_after_raises_for_function():
    with pytest.raises(ValueError, match=r"attribute_after.*leave it out"):
        uig.Explainer(predict_sinusoid, X[:3], attribute_after="scale", **SMOOTH)


def test_non_logit_scores_error_suggests_black_box():
    class Linear:
        classes_ = np.arange(2)

        def decision_function(self, x):
            return x @ [0.1, 0.2]

        def predict_proba(self, x):
            return 0.5 + np.outer(self.decision_function(x), [-1, 1])

    with pytest.raises(ValueError, match=r"not the logits.*fallback='black_box'"):
        uig.Explainer(Linear(), [0.0, 0.0], output_scale="probability", **SMOOTH)([1.0, 1.0])
    result = uig.Explainer(Linear(), [0.0, 0.0], output_scale="probability", fallback="black_box")([1.0, 1.0])
    assert_allclose(result.values, [[0.1, 0.2]])
