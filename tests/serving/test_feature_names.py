import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig

NAMES = ["age", "income", "debt"]
COEFFICIENTS = np.array([1.0, -2.0, 3.0])
X = np.random.default_rng(0).normal(size=(30, 3))
EXPECTED = (X[:2] - X.mean(axis=0)) * COEFFICIENTS
MODELS = {
    "table": (LinearRegression().fit(X, X @ COEFFICIENTS), {}),
    "black_box": (lambda rows: rows @ COEFFICIENTS, {"fallback": "black_box"}),
    "network": (uig.TorchModel(lambda rows: rows @ torch.tensor(COEFFICIENTS), dtype=torch.float64), {}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_arrays_are_named_and_frames_are_matched(kind):
    model, options = MODELS[kind]
    explainer = uig.Explainer(model, X, feature_names=np.array(NAMES), **options)
    for rows in X[:2], sparse.csr_array(X[:2]), pd.DataFrame(X[:2], columns=NAMES).iloc[:, ::-1]:
        explanation = explainer(rows)
        values = sparse.coo_array(explanation.values).toarray()
        np.testing.assert_allclose(pd.DataFrame(values, columns=explanation.feature_names)[NAMES], EXPECTED)
    with pytest.raises(ValueError, match="missing: 'age'"):
        explainer(pd.DataFrame(X[:2], columns=["years", "income", "debt"]))


@pytest.mark.parametrize("kind", MODELS)
def test_inconsistent_names_are_rejected(kind):
    model, options = MODELS[kind]
    with pytest.raises(ValueError, match="feature_names has 2 names but the model takes 3"):
        uig.Explainer(model, X, feature_names=NAMES[:2], **options)(X[:1])
    with pytest.raises(ValueError, match="Omit feature_names"):
        uig.Explainer(model, pd.DataFrame(X, columns=NAMES), feature_names=NAMES[::-1], **options)(X[:1])


@pytest.mark.parametrize("names", ["abc", ["a", "a", "b"], [0, 1, 2], {"a", "b", "c"}])
def test_invalid_names_are_rejected(names):
    with pytest.raises(ValueError, match="feature_names must be a list of distinct strings"):
        uig.Explainer(MODELS["table"][0], X, feature_names=names)


def test_images_have_no_columns():
    explainer = uig.Explainer(uig.TorchModel(lambda images: images.sum((1, 2))), 0, feature_names=NAMES)
    with pytest.raises(ValueError, match=r"X has shape \(2, 3, 3\); omit feature_names"):
        explainer(np.ones((2, 3, 3)))


@pytest.mark.parametrize("is_black_box", [False, True])
def test_categorical_features_take_the_names(is_black_box):
    tree = DecisionTreeRegressor(random_state=0).fit(X, X.prod(axis=1))
    model, options = (tree.predict, {"fallback": "black_box"}) if is_black_box else (tree, {})
    by_name = uig.Explainer(model, X[:3], feature_names=NAMES, categorical_features=["income"], **options)
    by_position = uig.Explainer(model, X[:3], categorical_features=[1], **options)
    np.testing.assert_array_equal(by_name(X[5:8]).values, by_position(X[5:8]).values)
