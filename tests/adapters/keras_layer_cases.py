"""`attribute_after` and deletion curves of Keras models. Run by test_back_ends.py, once on each back end."""

from importlib import import_module

import keras
import numpy as np
import pytest
from keras import layers

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches

X, BACKGROUND = np.random.default_rng(0).normal(size=(2, 2, 4)).astype("float32")


class RowCounter(layers.Layer):
    """The identity, which counts the rows that reach it at run time. A compiler may remove it if it is unused."""

    row_count = 0

    def count_rows(self, x):
        RowCounter.row_count += len(x)
        return x

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        backend = import_module(keras.backend.backend())
        match keras.backend.backend():
            case "jax":
                return backend.pure_callback(self.count_rows, backend.ShapeDtypeStruct(x.shape, x.dtype), x)
            case "tensorflow":
                counted = backend.numpy_function(self.count_rows, [x], x.dtype, stateful=False)
                return backend.ensure_shape(counted, x.shape)
        return self.count_rows(x)


def build_classifier(*first_layers):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(4, "tanh", name="hidden")
    return keras.Sequential(
        [keras.Input((4,)), *first_layers, hidden, layers.Dense(8, "gelu"), layers.Dense(3, "softmax")]
    )


def test_layers_before_attribute_after_do_not_run_at_the_nodes():
    model = build_classifier(RowCounter())
    counts = []
    for node_count in 8, 200:
        RowCounter.row_count = 0
        uig.Explainer(model, BACKGROUND, attribute_after="hidden", n_steps=node_count)(X, target=0)
        counts.append(RowCounter.row_count)
    assert 0 < counts[0] == counts[1] < 8 * len(X) * len(BACKGROUND)


@pytest.mark.parametrize("layer", [None, "hidden"])
def test_deletion_curve_matches_predictions(layer):
    model = build_classifier()
    explainer = uig.Explainer(model, BACKGROUND, attribute_after=layer, output_scale="probability")
    explanation = explainer(X, target=[0, 2])
    split = 1 if layer else 0
    rows, baselines = (apply_layers(model.layers[:split], x) for x in (X, BACKGROUND))

    def predict_deleted(row, indices):
        mixed = np.where(np.isin(np.arange(4), indices), baselines, rows[row])
        return apply_layers(model.layers[split:], mixed)[:, [0, 2][row]].mean()

    assert_curve_matches(
        explainer.compute_deletion_curve(X, explanation, FRACTIONS), explanation.values, predict_deleted
    )


def apply_layers(model_layers, x):
    for layer in model_layers:
        x = layer(x)
    return keras.ops.convert_to_numpy(x)
