"""Explainers and results of each network family survive a file, and the explainer accepts only its own model."""

from copy import copy, deepcopy
from functools import partial

import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
import transformers
from PIL import Image

import unifiedig as uig
from tests.adapters.torch.test_heat_maps import SIDE, make_images, make_timm_vit, make_transformers_resnet
from tests.adapters.transformers.test_audio import CLIPS, RATE, build_classifier, build_whisper
from tests.adapters.transformers.test_image_chats import ANSWER, build_pipeline, create_chat
from tests.cases.records import assert_identical

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(4, 3)).astype(np.float32)
WEIGHTS = RNG.normal(size=3).astype(np.float32)
PHOTO = Image.fromarray(RNG.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8))
FIXED_RULE = {"n_steps": 2, "check_completeness": False}

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


class TensorFlowModule(tf.Module):
    def __init__(self, factor):
        self.weights = tf.Variable(factor * WEIGHTS, trainable=False)

    def __call__(self, x):
        return tf.tanh(tf.linalg.matvec(x, self.weights))


def build_tensorflow_model(factor):
    return uig.TensorFlowModel(TensorFlowModule(factor))


def build_keras_model(factor):
    """Return a frozen model in which only a statistic of the training data depends on `factor`."""
    keras.utils.set_random_seed(0)
    normalization = keras.layers.BatchNormalization(moving_variance_initializer=keras.initializers.Constant(factor))
    return keras.Sequential([keras.Input((3,)), normalization, keras.layers.Dense(1, "tanh")], trainable=False)


def build_jax_model(factor):
    return uig.JaxModel(lambda weights, x: jnp.tanh(x["a"] @ weights) * x["b"][:, 0], factor * WEIGHTS)


def build_convolutional_network(factor):
    """Return a network in which only the statistics of batch normalization depend on `factor`."""
    torch.manual_seed(0)
    model = make_transformers_resnet()
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer *= factor
    return model


def scale_parameters(model, factor):
    for parameter in getattr(model, "model", model).parameters():
        parameter.data *= factor
    return model


def build_image_pipeline(factor):
    processor = transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE})
    return transformers.pipeline("image-classification", build_convolutional_network(factor), image_processor=processor)


def build_vision_transformer(factor):
    torch.manual_seed(0)
    return scale_parameters(make_timm_vit(), factor)


def copy_and_scale(build_cached_model, factor):
    pipeline = copy(build_cached_model())
    pipeline.model = scale_parameters(deepcopy(pipeline.model), factor)
    return pipeline


build_audio_classifier = partial(copy_and_scale, partial(build_classifier, "wav2vec2"))

#: For each case: a function from a factor on the weights to the model, the background, X and the target.
CASES = {
    "tensorflow, tensor": (build_tensorflow_model, tf.constant(ROWS[:2]), tf.constant(ROWS[2:]), None),
    "tensorflow, scalar": (build_tensorflow_model, 0, ROWS, None),
    "keras, frame": (build_keras_model, pd.DataFrame(ROWS[:2]), pd.DataFrame(ROWS, list("abcd")), None),
    "keras, scalar": (build_keras_model, 0, ROWS, None),
    "jax, two inputs": (build_jax_model, {"a": jnp.eye(3), "b": np.ones((3, 3))}, {"a": ROWS, "b": ROWS}, None),
    "heat map, convolutions": (build_convolutional_network, None, make_images(), None),
    "heat map, patches": (build_vision_transformer, None, make_images(), 1),
    "heat map, pipeline": (build_image_pipeline, None, [PHOTO], None),
    "pixels, pipeline": (build_image_pipeline, [PHOTO.rotate(90)], [PHOTO], "predicted"),
    "audio, silence": (build_audio_classifier, None, CLIPS, "predicted"),
    "audio, clip": (build_audio_classifier, {"raw": CLIPS[0][::-1], "sampling_rate": RATE}, CLIPS[:1], "dog"),
    "transcript": (partial(copy_and_scale, build_whisper), None, CLIPS[:1], " Hallo"),
    "image chat": (partial(copy_and_scale, build_pipeline), None, [create_chat()], ANSWER),
}


@pytest.mark.parametrize("case", CASES)
def test_explainer_and_result_round_trip(case, tmp_path):
    build_model, background, X, target = CASES[case]
    explainer = uig.Explainer(build_model(1.0), background, **FIXED_RULE)
    expected = explainer(X, target)

    expected.save(tmp_path / "explanation.uig")
    assert_identical(uig.load_explanation(tmp_path / "explanation.uig")._record, expected._record)

    explainer.save(tmp_path / "explainer.uig")
    loaded = uig.load_explainer(tmp_path / "explainer.uig", build_model(1.0))
    assert loaded(X, target).to_dict() == expected.to_dict()
    with pytest.raises(ValueError, match="not the model that the explainer was saved with"):
        uig.load_explainer(tmp_path / "explainer.uig", build_model(1.5))
