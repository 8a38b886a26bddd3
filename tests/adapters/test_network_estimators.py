"""skorch's and Keras's estimators."""

import keras
import numpy as np
import pandas as pd
import pytest
import skorch
import torch
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn

import unifiedig as uig
from tests.oracle import center_scores

RNG = np.random.default_rng(0)
X = RNG.normal(3, 2, size=(60, 3)).astype(np.float32)
Y = (X[:, :1] * X[:, 1:2] / 10).astype(np.float32)
CLASSES = np.digitize(Y[:, 0], [0.5, 1.2])
ROWS = X[3:6]
BACKGROUND = X[:2]


def compute_expected_values(predict, steps=400):
    """Integrate with central differences over steps large enough for single precision to resolve."""
    changes = (ROWS[:, None] - BACKGROUND).astype(float)
    midpoints = BACKGROUND + ((np.arange(steps) + 0.5) / steps)[:, None, None, None] * changes

    def predict_shifted(points):
        outputs = np.asarray(predict(points.reshape(-1, 3).astype(np.float32)), float)
        return outputs.reshape(steps, len(ROWS), len(BACKGROUND), -1).mean(axis=(0, 2))

    by_feature = [
        predict_shifted(midpoints + changes * direction / 200) - predict_shifted(midpoints - changes * direction / 200)
        for direction in np.eye(3)
    ]
    return np.stack(by_feature, axis=1).squeeze() * 100


def build_network(output_count, *last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, output_count), *last)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build_network(2)

    def forward(self, x):
        value, gate = self.inner(x).split(1, dim=1)
        return value * gate.sin()


FAST_SETTINGS = {"max_epochs": 2, "verbose": 0, "train_split": None}


@pytest.mark.parametrize("scaled", [False, True], ids=["alone", "pipeline"])
@pytest.mark.parametrize("module", [lambda: build_network(1), Gated], ids=["dense", "gated"])
def test_skorch_regressor(module, scaled):
    net = skorch.NeuralNetRegressor(module(), **FAST_SETTINGS)
    model = (make_pipeline(StandardScaler(), net) if scaled else net).fit(X, Y)
    assert_allclose(uig.Explainer(model, BACKGROUND)(ROWS).values, compute_expected_values(model.predict), atol=1e-3)


@pytest.mark.parametrize("scaled", [False, True], ids=["alone", "pipeline"])
def test_skorch_classifiers(scaled):
    def fit_wrapper(net, y):
        return (make_pipeline(StandardScaler(), net) if scaled else net).fit(X, y)

    model = fit_wrapper(skorch.NeuralNetClassifier(build_network(3, nn.Softmax(dim=1)), **FAST_SETTINGS), CLASSES)
    expected = compute_expected_values(lambda x: center_scores(np.log(model.predict_proba(x))))
    assert_allclose(uig.Explainer(model, BACKGROUND)(ROWS).values, expected, atol=1e-3)
    model = fit_wrapper(
        skorch.NeuralNetBinaryClassifier(build_network(1), **FAST_SETTINGS), (CLASSES > 0).astype(np.float32)
    )
    values = uig.Explainer(model, BACKGROUND, output_scale="probability")(ROWS).values
    assert_allclose(values, compute_expected_values(lambda x: model.predict_proba(x)[:, 1]), atol=1e-3)


def test_skorch_accepts_images_and_detects_retraining_in_pipeline():
    net = skorch.NeuralNetRegressor(nn.Sequential(nn.Flatten(), nn.Linear(3, 1)), **FAST_SETTINGS)
    net.fit(X[:, None, :, None], Y)
    values = uig.Explainer(net, 0)(ROWS[:, None, :, None]).values
    assert_allclose(values.squeeze(), ROWS * net.module_[1].weight.detach().numpy(), atol=1e-5)

    model = make_pipeline(FunctionTransformer(np.tanh), skorch.NeuralNetRegressor(Gated(), **FAST_SETTINGS)).fit(X, Y)
    explainer = uig.Explainer(model, BACKGROUND)
    model[-1].partial_fit(X, Y)
    with pytest.raises(RuntimeError, match="Build a new explainer"):
        explainer(ROWS)


def test_skorch_output_override_error_suggests_black_box():
    net = skorch.NeuralNetRegressor(build_network(1), predict_nonlinearity=torch.exp, **FAST_SETTINGS)
    for model in make_pipeline(StandardScaler(), net).fit(X, Y), net:
        with pytest.raises(TypeError, match="fallback='black_box'"):
            uig.Explainer(model, BACKGROUND)
        values = uig.Explainer(model, BACKGROUND, fallback="black_box")(ROWS).values
        assert_allclose(values, compute_expected_values(model.predict), atol=0.02)


def test_skorch_probability_mismatch_is_rejected():
    net = skorch.NeuralNetClassifier(
        build_network(3, nn.Softmax(dim=1)), criterion=nn.CrossEntropyLoss, **FAST_SETTINGS
    )
    for model in make_pipeline(StandardScaler(), net).fit(X, CLASSES), net:
        with pytest.raises(TypeError, match=r"not those of its network's class scores.*black_box"):
            uig.Explainer(model, BACKGROUND[0])(ROWS[0])
    result = uig.Explainer(net, BACKGROUND, fallback="black_box", output_scale="probability")(ROWS)
    assert_allclose(result.base_values + result.values.sum(axis=1), net.predict_proba(ROWS), atol=1e-5)


@pytest.mark.parametrize("scaled", [False, True], ids=["alone", "pipeline"])
def test_skorch_predicted_class_follows_the_current_threshold(scaled):
    net = skorch.NeuralNetBinaryClassifier(build_network(1), **FAST_SETTINGS)
    model = (make_pipeline(StandardScaler(), net) if scaled else net).fit(X, (CLASSES > 0).astype(np.float32))
    explainer = uig.Explainer(model, BACKGROUND)
    for quantile in 0.2, 0.8:
        net.threshold = np.quantile(model.predict_proba(X[:10])[:, 1], quantile)
        assert list(map(int, explainer(X[:10], target="predicted").output_names)) == model.predict(X[:10]).tolist()


@pytest.mark.parametrize(("criterion", "last"), [(nn.BCEWithLogitsLoss, nn.Identity), (nn.BCELoss, nn.Sigmoid)])
def test_skorch_multilabel_classifier_has_independent_probabilities(criterion, last):
    net = skorch.NeuralNetClassifier(build_network(3, last()), criterion=criterion, **FAST_SETTINGS)
    net.fit(X, (X > 3).astype(np.float32))
    explainer = uig.Explainer(net, BACKGROUND, output_scale="probability")
    values = explainer(ROWS).values
    assert all(module.training for module in net.module_.modules())
    assert_allclose(values, compute_expected_values(lambda x: net.predict_proba(x)[:, 1]), atol=1e-3)
    for row in ROWS[0], ROWS[:1]:
        single = uig.Explainer(net, BACKGROUND[0], output_scale="probability")(row)
        assert_allclose(single.base_values + single.values.sum(axis=1), net.predict_proba(ROWS[:1])[:, 1], atol=1e-5)


class TupleOutput(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.tanh()


def test_skorch_module_that_returns_a_tuple_is_explained_on_its_first_element():
    net = skorch.NeuralNetRegressor(TupleOutput(3, 1)).initialize()
    weights = net.module_.weight.detach().numpy()
    integers = ROWS.astype(int)
    result = uig.Explainer(net, 0)(integers)
    assert result.method.startswith("exact")
    assert_allclose(result.values, integers * weights, atol=1e-5)
    frame = pd.DataFrame(X, columns=list("abc"))
    actual = uig.Explainer(net, frame[:1])(frame.iloc[3:6, ::-1]).values[:, ::-1]
    assert_allclose(actual, (ROWS - X[0]) * weights, atol=1e-5)


def build_keras_model(X, y, last=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(y.shape[1], last)])
    model.compile(loss="categorical_crossentropy" if last else "mse", optimizer="sgd")
    return model


def test_keras_wrappers_with_names_labels_and_a_pipeline():
    frame = pd.DataFrame(X, columns=list("abc"))
    regressor = keras.wrappers.SKLearnRegressor(build_keras_model, fit_kwargs={"verbose": 0}).fit(frame, Y)
    values = uig.Explainer(regressor, frame[:2])(frame.iloc[3:6, ::-1]).values
    assert_allclose(values[:, ::-1], compute_expected_values(regressor.model_), atol=1e-3)

    wrapper = keras.wrappers.SKLearnClassifier(
        build_keras_model, model_kwargs={"last": "softmax"}, fit_kwargs={"verbose": 0}
    )
    model = make_pipeline(StandardScaler(), wrapper).fit(X, np.array(list("pqr"))[CLASSES])
    result = uig.Explainer(model, BACKGROUND)(ROWS)
    assert list(result.output_names) == list("pqr")
    expected = compute_expected_values(lambda x: center_scores(np.log(wrapper.model_(model[0].transform(x)))))
    assert_allclose(result.values, expected, atol=1e-3)
