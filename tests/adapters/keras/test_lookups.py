"""Keras models that take a frame's columns through lookup layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import unifiedig as uig
from tests.cases.raw_tables import explain_sample, make_houses
from tests.oracle import compute_smooth_oracle

X = make_houses(has_missing=False)[0][["size", "town", "rooms", "kind"]]


def build_model(activation=None, loss="mse", by_name=True):
    """Return the model, a function that encodes a data frame, and a function that scores the encodings."""
    keras.utils.set_random_seed(0)
    dtypes = ["float32", "string", "int64", "string"]
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in zip(X, dtypes, strict=True)}
    towns = layers.StringLookup(vocabulary=["Ash", "Bay", "Cove", "Dale"])(inputs["town"])
    encodings = layers.Concatenate()(
        [
            layers.Normalization(mean=3, variance=4)(inputs["size"]),
            layers.Flatten()(layers.Embedding(5, 2, name="towns")(towns)),
            layers.IntegerLookup(vocabulary=[1, 2, 3, 4, 5], output_mode="one_hot")(inputs["rooms"]),
            layers.StringLookup(vocabulary=["flat"], output_mode="one_hot")(inputs["kind"]),
        ]
    )
    hidden = layers.Dense(5, activation="tanh")
    output_layer = layers.Dense(1, activation=activation)
    model = keras.Model(inputs if by_name else list(inputs.values()), output_layer(hidden(encodings)))
    model.compile(loss=loss)

    def encode_frame(frame):
        return keras.Model(inputs, encodings)({name: tf.constant(frame[[name]].to_numpy()) for name in X}).numpy()

    return model, encode_frame, lambda z: np.tanh(z @ hidden.get_weights()[0]) @ output_layer.get_weights()[0][:, 0]


@pytest.mark.parametrize("settings", [(), ("sigmoid", "binary_crossentropy", False)], ids=["regressor", "classifier"])
def test_each_column_gets_the_values_of_its_encodings(settings):
    model, encode_frame, score = build_model(*settings)
    expected = np.add.reduceat(
        compute_smooth_oracle(score, encode_frame(X[:4]), encode_frame(X[5:8])), [0, 1, 3, 9], axis=1
    )
    explanation = explain_sample(model, X)
    assert explanation.feature_names == list(X)
    assert_allclose(explanation.values, expected, atol=1e-5)


def test_invalid_columns_and_retraining_raise_errors():
    model, _, _ = build_model()
    explainer = uig.Explainer(model, X[5:8])
    with pytest.raises(ValueError, match="'town' expects strings"):
        explainer(X[:2].assign(town=["Ash", None]))
    with pytest.raises(ValueError, match="'rooms' expects integers"):
        explainer(X[:2].assign(rooms=1.5))

    table = model.get_layer("towns").embeddings
    table.assign(table + 1)
    with pytest.raises(RuntimeError, match="new explainer"):
        explainer(X[:2])
