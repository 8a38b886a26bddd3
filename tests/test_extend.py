import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erf

import unifiedig as uig
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle
from unifiedig import extend

RNG = np.random.default_rng(0)
ROWS = RNG.integers(0, 3, (5, 2))
BACKGROUND = RNG.integers(0, 3, (3, 2))
CONJUNCTION = {
    "left": [1, -1, 3, -1, -1],
    "right": [2, -1, 4, -1, -1],
    "feature": [0, 0, 1, 0, 0],
    "threshold": [1] * 5,
}


def make_explainer(description, background=BACKGROUND):
    model_type = type("Custom", (), {})
    extend.register(model_type, lambda model: description)
    return uig.Explainer(model_type(), background)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("float32", [False, True])
def test_forest_uses_declared_comparison_operator(strict, float32):
    def predict(x):
        x = x.astype(np.float32 if float32 else float)
        return 3 + 2.0 * (x >= 1 if strict else x > 1).all(axis=1)

    trees = [extend.Tree(**CONJUNCTION, value=[0, 0, 0, 0, 1])] * 2
    forest = extend.Forest(trees, 3, strict, predict=predict, n_features=2, float32=float32)
    expected = compute_step_oracle(predict, ROWS, BACKGROUND, binary_features=[0, 1])
    np.testing.assert_allclose(make_explainer(forest)(ROWS).values, expected, atol=1e-12)
    near_threshold = np.array([[1 + 1e-12, 2], [1 - 1e-12, 2]])
    np.testing.assert_array_equal(make_explainer(forest, 0)(near_threshold).values[:, 0], predict(near_threshold) - 3)
    with pytest.raises(ValueError, match="missing value"):
        make_explainer(forest)([np.nan, 1])


def test_forest_may_take_missing_values():
    tree = extend.Tree(**CONJUNCTION, value=[0, 0, 0, 0, 1], missing_left=[False] * 5)
    forest = extend.Forest([tree], predict=lambda x: ~(x <= 1).any(axis=1), n_features=2)
    np.testing.assert_array_equal(make_explainer(forest, 0)([[np.nan, 4], [np.nan, 2]]).values, [[1, 0], [0.5, 0.5]])


def test_affine_classifier_is_centered_and_matched_by_name():
    weights = RNG.normal(size=(2, 3))
    scores = extend.Affine(
        weights,
        1,
        predict=lambda x: x @ weights + 1,
        n_features=2,
        feature_names=["a", "b"],
        kind="scores",
        labels=[7, 8, 9],
    )
    result = make_explainer(scores, 0)(pd.DataFrame({"b": [1], "a": [2]}))
    np.testing.assert_allclose(result.values[0], center_scores(weights)[::-1] * [[1], [2]])
    assert result.output_names == ["7", "8", "9"]


def test_gradient_is_integrated():
    def predict(x):
        return erf(x[:, 0] * x[:, 1] / 3)

    def gradient(x):
        return x[:, ::-1] / 3 * (2 / np.pi**0.5 * np.exp(-((x[:, :1] * x[:, 1:] / 3) ** 2)))

    values = make_explainer(extend.Gradient(gradient, predict=predict, n_features=2))(ROWS).values
    np.testing.assert_allclose(values, compute_smooth_oracle(predict, ROWS, BACKGROUND), atol=1e-7)


def test_description_that_disagrees_with_predict_raises():
    total = {"predict": lambda x: x.sum(axis=1), "n_features": 2}
    with pytest.raises(RuntimeError, match="differs from the model's own prediction"):
        make_explainer(extend.Affine([1, 2], **total))(ROWS)
    with pytest.warns(RuntimeWarning, match="completeness"):
        make_explainer(extend.Gradient(lambda x: 0 * x + 2, **total))(ROWS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": [1, -1, 9, -1, -1]}, "distinct nodes"),
        ({"left": [1, -1, 2, -1, -1]}, "distinct nodes"),
        ({"feature": [0, 0, 2, 0, 0]}, "outside n_features"),
        ({"threshold": [1]}, "one entry for each node"),
        ({"left": [0.5, -1, 3, -1, -1]}, "integers"),
        ({"right": [np.nan, -1, 4, -1, -1]}, "integers"),
        ({"right": [-1, -1, 4, -1, -1]}, "distinct nodes"),
        ({"left": [1, -1, 0, -1, -1]}, "distinct nodes"),
        ({"left": [1, -1, 2**32 + 3, -1, -1]}, "distinct nodes"),
        ({"feature": [[0]] * 5}, "one entry for each node"),
        ({"feature": list("ababa")}, "real numbers"),
        ({"threshold": [np.nan] * 5}, "threshold is NaN"),
        ({"value": [np.inf] * 5}, "not finite"),
        ({"value": np.zeros((5, 0))}, "not be empty"),
        ({"value": [[0], [0, 1], 0, 0, 0]}, "real numbers"),
    ],
)
def test_malformed_tree_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        make_explainer(
            extend.Forest([extend.Tree(**CONJUNCTION | {"value": [0] * 5} | change)], predict=np.sum, n_features=2)
        )


EDGE_VALUES = st.sampled_from([-2, -1, 0, 1, 2, 3, 4, 5, 0.5, -0.5, 2**31, 2**64, np.nan, np.inf, -np.inf])


@settings(max_examples=300)
@given(st.sampled_from([*CONJUNCTION, "value"]), st.integers(0, 4), EDGE_VALUES)
def test_mutated_tree_is_rejected_or_explained_correctly(field, node, entry):
    arrays = {name: list(array) for name, array in (CONJUNCTION | {"value": [0, 1, 0, 2, 4]}).items()}
    arrays[field][node] = entry

    def find_leaf(row, node=0):
        if arrays["left"][node] < 0:
            return arrays["value"][node]
        side = "left" if row[arrays["feature"][node]] <= arrays["threshold"][node] else "right"
        return find_leaf(row, arrays[side][node])

    def predict(x):
        return np.array([find_leaf(row) for row in x], float)

    try:
        result = make_explainer(extend.Forest([extend.Tree(**arrays)], predict=predict, n_features=2))(ROWS)
    except ValueError as error:
        result = str(error)
    if isinstance(result, str):
        assert "description of the model is wrong" in result
    else:
        np.testing.assert_allclose(result.base_values + result.values.sum(axis=1), predict(ROWS), atol=1e-6)


STUMP = extend.Tree([-1], [-1], [0], [0], [1])


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (extend.Forest, {"trees": [STUMP], "bias": [1, 2]}, "bias must be"),
        (extend.Forest, {"trees": [STUMP], "n_features": 0}, "n_features must be"),
        (extend.Forest, {"trees": [STUMP], "n_features": 2.0}, "n_features must be"),
        (extend.Forest, {"trees": [STUMP, extend.Tree([-1], [-1], [0], [0], [[1, 2]])]}, "same number of outputs"),
        (extend.Forest, {"trees": [CONJUNCTION]}, "instances of Tree"),
        (extend.Affine, {"weights": 1}, "one or two axes"),
        (extend.Affine, {"weights": [1, np.nan]}, "finite"),
        (extend.Affine, {"weights": [1, 1], "bias": [1, 2]}, "bias must be"),
        (extend.Affine, {"weights": [1, 1], "feature_names": ["a", "a"]}, "distinct"),
        (extend.Affine, {"weights": [1, 1], "predict": None}, "predict must be"),
        (extend.Gradient, {"gradient": np.ones_like, "n_outputs": 0}, "n_outputs must be"),
        (extend.Gradient, {"gradient": np.ones_like, "n_outputs": 2, "predict": np.copy}, "gradient gave shape"),
    ],
)
def test_other_malformed_descriptions_are_rejected(kind, fields, message):
    with pytest.raises(ValueError, match=message):
        make_explainer(kind(**{"predict": lambda x: x[:, 0], "n_features": 2} | fields))(ROWS)


def test_adapter_must_return_a_description():
    with pytest.raises(TypeError, match="must return a Forest"):
        make_explainer(np.ones(2))


class Doubling:
    def predict(self, X):
        return 2.0 * X.sum(axis=1)


@pytest.mark.parametrize("fallback", ["black_box", "finite_difference"])
def test_fallback_applies_only_to_a_declared_rejection(fallback):
    def reject_model(model):
        raise extend.UnsupportedModelError("This setting is not described.")

    extend.register(Doubling, reject_model)
    with pytest.raises(TypeError, match=r"not described\. With fallback='black_box'"):
        uig.Explainer(Doubling(), [0.0, 0.0])
    values = uig.Explainer(Doubling(), [0.0, 0.0], fallback=fallback)([1.0, 3.0]).values
    np.testing.assert_allclose(values, [[2, 6]])

    extend.register(Doubling, lambda model: extend.Affine([2, 2], n_features=2))
    with pytest.raises(TypeError, match=r"missing 1 required keyword-only argument: 'predict'$"):
        uig.Explainer(Doubling(), [0.0, 0.0], fallback=fallback)


TOWNS = pd.DataFrame({"town": ["Ely", "Rye", None, "Hay"], "age": [1.0, 3.0, 2.0, 0.0]})
NAMED = {"n_features": 2, "feature_names": ["town", "age"], "categories": {"town": ["Ely", "Rye"]}}


def test_linear_score_with_a_link_categories_and_named_columns():
    def predict(frame):
        return np.exp(frame.town.map({"Ely": 0.5, "Rye": -1.0}).astype(float).fillna(0) + 0.3 * frame.age)

    weights = np.array([0.5, -1, 0.3])
    explainer = make_explainer(extend.Affine(weights, predict=predict, link="log", **NAMED), TOWNS[:1])
    result = explainer(TOWNS.iloc[1:, ::-1])
    design = np.c_[TOWNS.town == "Ely", TOWNS.town == "Rye", TOWNS.age]
    by_column = compute_smooth_oracle(lambda x: np.exp(x @ weights), design[1:], design[:1])
    np.testing.assert_allclose(result.values, np.c_[by_column[:, 2], by_column[:, :2].sum(axis=1)], atol=1e-8)


def test_linked_forest_splits_on_one_hot_column():
    def predict(frame):
        return 1 / (1 + np.exp(-2.0 * ((frame.town == "Rye") & (frame.age > 1.5))))

    tree = extend.Tree(
        **CONJUNCTION | {"feature": [1, 0, 2, 0, 0], "threshold": [0.5, 0, 1.5, 0, 0]}, value=[0, 0, 0, 0, 2]
    )
    result = make_explainer(extend.Forest([tree], predict=predict, link="logit", **NAMED), TOWNS[1:2])(TOWNS)
    np.testing.assert_allclose(result.values, compute_step_oracle(predict, TOWNS, TOWNS[1:2]), atol=1e-12)


def test_predict_can_take_frames():
    description = extend.Affine(
        [2, 3], predict=lambda t: 2 * t.a + 3 * t.b, n_features=2, feature_names="ab", frames=True
    )
    assert make_explainer(description, 0)({"b": 1, "a": 2}).values.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"link": "cube"}, "link 'cube'"),
        ({"link": "log", "kind": "scores"}, "link='log' needs kind='regression'"),
        ({"categories": {"city": ["Ely"]}}, "'city', which is no feature"),
        ({"categories": {0: ["Ely", "Ely"]}}, "distinct"),
        ({"categories": {0: ["Ely"]}}, "3 rows; expected 2, one for each numeric feature and each category"),
    ],
)
def test_wrong_link_or_category_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        make_explainer(extend.Affine([1, 2, 3], predict=len, **NAMED | fields), TOWNS)
