"""Run by test_back_ends.py, once on each back end."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

import unifiedig as uig
from tests.oracle import assert_close, center_scores, compute_smooth_oracle

RNG = np.random.default_rng(0)
X, BACKGROUND = RNG.normal(size=(2, 3, 4))
IDS = np.array([[1, 5, 2], [3, 4, 0]])


def randomize_weights(model):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if "float" in weight.dtype:
            weight.assign(
                rng.uniform(0.5, 2, weight.shape) if "variance" in weight.name else rng.normal(size=weight.shape)
            )
    return model


def build_sequential(*model_layers, shape=(4,), dtype=None):
    return randomize_weights(keras.Sequential([keras.Input(shape, dtype=dtype), *model_layers]))


class SubclassedModel(keras.Model):
    """A model with a custom ``call``, which the exact solvers cannot translate."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.built = True

    def call(self, x):
        return {"aux": x, "logits": self.inner(x)}


def apply_dense(layer, x):
    kernel, bias = layer.get_weights()
    return x @ kernel + bias


def compute_scores(model, x):
    """Evaluate the first two Dense layers of `model` with a tanh between them, in NumPy."""
    first, second = [layer for layer in model.layers if isinstance(layer, layers.Dense)][:2]
    return apply_dense(second, np.tanh(apply_dense(first, x)))


def compute_coarse_oracle(predict, rows, background, n=1000):
    """Sum each feature's central differences over `n` steps of the path; coarse enough for float32 models."""
    times = (np.arange(n)[:, None] + 0.5) / n
    row_values = []
    for row in rows:
        offsets = np.diag(row - background) / (2 * n)
        points = background + times * (row - background) + np.array([offsets, -offsets])[:, :, None]
        outputs = np.asarray(keras.ops.convert_to_numpy(predict(points.reshape(-1, len(row)).astype("float32"))), float)
        forward, backward = outputs.reshape(2, len(row), n)
        row_values.append((forward - backward).sum(axis=1))
    return np.array(row_values)


@pytest.mark.parametrize(("wrap", "method"), [(lambda model: model, "exact"), (SubclassedModel, "adaptive quadrature")])
@pytest.mark.parametrize(
    ("output_count", "activation", "transform", "scale"),
    [
        (1, None, lambda z: z[:, 0], "prediction"),
        (1, "sigmoid", lambda z: z[:, 0], "margin"),
        (3, "softmax", center_scores, "centered_score"),
        (2, "sigmoid", lambda z: z, "margin"),
    ],
)
def test_final_softmax_or_sigmoid_is_dropped(wrap, method, output_count, activation, transform, scale):
    model = build_sequential(layers.Dense(8, "tanh"), layers.Dropout(0.5), layers.Dense(output_count, activation))
    model.layers[-1].kernel.assign(50 * model.layers[-1].kernel)
    explanation = uig.Explainer(wrap(model), BACKGROUND)(X)
    expected = compute_smooth_oracle(lambda x: transform(compute_scores(model, x)), X, BACKGROUND)
    assert_close(explanation.values, expected)
    assert explanation.method.startswith(method)
    assert explanation.output_scale == scale


@pytest.mark.parametrize(
    ("loss", "output_count", "activation", "transform", "scale"),
    [
        ("mse", 2, None, lambda z: z, "prediction"),
        ([keras.losses.Huber()], 1, "sigmoid", lambda z: 1 / (1 + np.exp(-z[:, 0])), "prediction"),
        (keras.losses.BinaryCrossentropy(from_logits=True), 1, None, lambda z: z[:, 0], "margin"),
        (keras.losses.BinaryCrossentropy(from_logits=True), 3, None, lambda z: z, "margin"),
        ("binary_crossentropy", 2, "softmax", lambda z: z[:, 1] - z[:, 0], "margin"),
        ("categorical_crossentropy", 3, "sigmoid", center_scores, "centered_score"),
        (lambda y, z: keras.losses.mean_squared_error(y, z), 3, None, center_scores, "centered_score"),
    ],
)
def test_compiled_loss_determines_output_kind(loss, output_count, activation, transform, scale):
    model = build_sequential(layers.Dense(8, "tanh"), layers.Dense(output_count, activation))
    explainer = uig.Explainer(model, BACKGROUND)
    explainer(X)
    model.compile("adam", loss)
    explanation = explainer(X)
    expected = compute_smooth_oracle(lambda x: transform(compute_scores(model, x)), X, BACKGROUND)
    assert_close(explanation.values, expected)
    assert explanation.output_scale == scale


def test_output_kind_overrides_loss():
    model = build_sequential(layers.Dense(8, "tanh"), layers.Dense(3, "softmax"))
    model.compile("adam", "mse")
    values = uig.Explainer(model, BACKGROUND, output_kind="classification")(X).values
    assert_close(values, compute_smooth_oracle(lambda x: center_scores(compute_scores(model, x)), X, BACKGROUND))


def build_two_head_model(name):
    x = keras.Input((4,))
    hidden = layers.Dense(8, "tanh")(x)
    return randomize_weights(keras.Model(x, [layers.Dense(1, name=name)(hidden), layers.Identity()(hidden)]))


def test_multiple_outputs_require_logits_name_or_selection():
    model = build_two_head_model("price")
    expected = compute_smooth_oracle(lambda x: compute_scores(model, x)[:, 0], X, BACKGROUND)
    with pytest.raises(ValueError, match=r"x = model.input; out = model\(x\); keras.Model\(x, out\[0\]\)"):
        uig.Explainer(model, BACKGROUND)(X)
    x = model.input
    assert_close(uig.Explainer(keras.Model(x, model(x)[0]), BACKGROUND)(X).values, expected)
    assert_close(uig.Explainer(build_two_head_model("logits"), BACKGROUND)(X).values, expected)


def build_functional_model():
    x = keras.Input((4,))
    return randomize_weights(keras.Model(x, layers.Dense(1)(layers.Dense(6, "relu")(layers.Dense(6, "relu")(x)))))


def build_residual_model():
    x = keras.Input((4,))
    shared = layers.Dense(4, "leaky_relu")
    deep = layers.Add()([x, shared(x + shared(x))])
    concatenated = layers.Concatenate()([layers.Dense(3, "relu")(layers.BatchNormalization()(deep)), x, x])
    return randomize_weights(keras.Model(x, layers.Dense(1)(concatenated)))


def build_normalized_model():
    normalization = layers.Normalization()
    normalization.adapt(3 * X + 1)
    return keras.Sequential([keras.Input((4,)), normalization, build_functional_model()])


@pytest.mark.parametrize(
    "build",
    [
        *(
            lambda a=a: build_sequential(layers.Dense(6, a), layers.Dense(1))
            for a in ("gelu", "silu", "selu", "leaky_relu")
        ),
        lambda: build_sequential(
            layers.Rescaling(0.5, 1), layers.Dense(6), layers.BatchNormalization(), layers.ELU(0.5), layers.Dense(1)
        ),
        build_normalized_model,
        build_residual_model,
    ],
)
def test_plain_dense_stack_is_exact(build):
    model = build()
    explanation = uig.Explainer(model, BACKGROUND[0])(X)
    assert explanation.method.startswith("exact")
    assert_close(explanation.values, compute_coarse_oracle(model, X, BACKGROUND[0]), 3e-3)


@pytest.mark.parametrize("branch", [lambda h: h + 1.5, lambda h: h * h, lambda h: h + layers.Dense(1)(h)])
def test_non_dense_branches_match_oracle(branch):
    x = keras.Input((4,))
    model = randomize_weights(keras.Model(x, layers.Dense(1)(branch(layers.Dense(6, "tanh")(x)))))
    assert_close(uig.Explainer(model, BACKGROUND[0])(X).values, compute_coarse_oracle(model, X, BACKGROUND[0]), 3e-3)


def test_deep_tanh_network_matches_oracle():
    model = build_sequential(layers.Dense(20, "tanh"), layers.Dense(5, "sigmoid"), layers.Dense(1))
    assert_close(uig.Explainer(model, BACKGROUND[0])(X).values, compute_coarse_oracle(model, X, BACKGROUND[0]), 1e-3)


def test_layer_norm_counts_as_smooth():
    model = build_sequential(layers.Dense(8), layers.LayerNormalization(), layers.Dense(1))
    explanation = uig.Explainer(model, BACKGROUND[0])(X)
    assert explanation.method == "adaptive quadrature"
    assert_close(explanation.values, compute_coarse_oracle(model, X, BACKGROUND[0]), 1e-3)


def test_convolution_and_pooling_match_oracle():
    model_layers = layers.Conv2D(2, 2, activation="relu"), layers.MaxPool2D(), layers.Flatten(), layers.Dense(3)
    model = build_sequential(*model_layers, shape=(3, 3, 1))
    images = RNG.uniform(size=(2, 3, 3, 1))
    explanation = uig.Explainer(model, 0)(images, target=1)
    assert explanation.method == "adaptive bisection"

    def predict(x):
        return keras.ops.convert_to_numpy(model(x.reshape(-1, 3, 3, 1)))[:, 1]

    expected = compute_coarse_oracle(predict, images.reshape(2, 9), 0).reshape(images.shape)
    assert_close(explanation.values, expected, 1e-2)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_are_integrated_at_the_embedding(dtype):
    model_layers = layers.Embedding(6, 2), layers.Flatten(), layers.Dense(5, "tanh"), layers.Dense(1, "sigmoid")
    model = build_sequential(*model_layers, shape=(3,), dtype=dtype)
    (table,) = model.layers[0].get_weights()
    expected = compute_smooth_oracle(
        lambda z: compute_scores(model, z)[:, 0], table[IDS].reshape(2, 6), table[[0] * 3].reshape(1, 6)
    )
    assert_close(uig.Explainer(model, 0)(IDS).values, expected.reshape(2, 3, 2).sum(axis=2))


def test_masked_padding_does_not_change_recurrent_attributions():
    model = build_sequential(
        layers.Embedding(6, 2, mask_zero=True), layers.LSTM(3), layers.Dense(1), shape=(None,), dtype="int32"
    )
    (table,) = model.layers[0].get_weights()
    head = keras.Sequential(model.layers[1:])
    expected = compute_coarse_oracle(
        lambda z: head(z.reshape(-1, 2, 2)), [table[IDS[1, :2]].ravel()], table[[0, 0]].ravel()
    )
    assert_close(uig.Explainer(model, 0)(IDS).values[1], np.r_[expected.reshape(2, 2).sum(axis=1), 0], 2e-3)


@pytest.mark.parametrize(("pad", "background"), [(0.0, 0.0), (-99.0, 0.5)])
def test_masking_layer_uses_mask_of_explained_row(pad, background):
    model = build_sequential(layers.Masking(pad), layers.GRU(3), layers.Dense(1), shape=(None, 2))
    head = keras.Sequential(model.layers[1:])
    steps = np.c_[X, np.full((3, 2), pad)].reshape(3, 3, 2)
    steps[0, 2] = 1.0
    explanation = uig.Explainer(model, background)(steps)
    expected = compute_coarse_oracle(lambda z: head(z.reshape(-1, 2, 2)), X[1:], background)
    assert_close(explanation.values[1:].reshape(2, 6), np.c_[expected, np.zeros((2, 2))], 2e-3)
    unpadded = compute_coarse_oracle(lambda z: head(z.reshape(-1, 3, 2)), steps[:1].reshape(1, 6), background)
    assert_close(explanation.values[:1].reshape(1, 6), unpadded, 2e-3)
    assert explanation.max_abs_completeness_error < 1e-3
    assert not any({"call", "compute_mask"} & vars(layer).keys() for layer in model.layers)


def test_embedding_of_sliced_input_uses_mask_of_explained_row():
    x = keras.Input((3,))
    embedding = layers.Embedding(6, 1, mask_zero=True)
    mean = layers.GlobalAveragePooling1D()(embedding(x[:, 1:]))
    model = randomize_weights(keras.Model(x, mean * x[:, :1]))
    table = embedding.get_weights()[0][:, 0]
    rows = np.array([[2.0, 3, 0], [2.0, 1, 4]])
    values = uig.Explainer(model, [2.0, 5, 5])(rows).values
    expected = [[0, 2 * (table[3] - table[5]), 0], [0, table[1] - table[5], table[4] - table[5]]]
    assert_close(values, np.array(expected))


def test_background_of_masked_padding_keeps_the_logits():
    model_layers = layers.Embedding(6, 2, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")
    model = build_sequential(*model_layers, shape=(3,))
    table, kernel, _ = model.get_weights()
    expected = ((table[IDS] - table[0]) @ kernel)[..., 0] / [[3], [2]]
    assert_close(uig.Explainer(model, 0)(IDS).values, expected)


@pytest.mark.parametrize("container", [tuple, dict])
def test_embedded_and_numeric_inputs_with_fixed_mask(container):
    inputs = [keras.Input((2,), name="numbers"), keras.Input((1,), dtype="int32", name="city")]
    inputs.append(keras.Input((2,), dtype="int32", name="mask"))
    embedding = layers.Embedding(6, 2)
    concatenated = layers.Concatenate()(
        [inputs[0] * keras.ops.cast(inputs[2], "float32"), layers.Flatten()(embedding(inputs[1]))]
    )
    model = randomize_weights(keras.Model(inputs, layers.Dense(1)(layers.Dense(5, "tanh")(concatenated))))
    rows = {"numbers": X[:2, :2], "city": IDS[:, :1], "mask": np.array([[1, 0], [1, 1]])}
    if container is dict:
        values = uig.Explainer(model, 0)(dict(reversed(rows.items()))).values
    else:
        values = dict(zip(rows, uig.Explainer(model, 0)(tuple(rows.values())).values, strict=True))
    (table,) = embedding.get_weights()
    endpoints = np.c_[rows["numbers"] * rows["mask"], table[IDS[:, 0]]], [np.r_[0, 0, table[0]]]
    expected = compute_smooth_oracle(lambda z: compute_scores(model, z)[:, 0], *endpoints)
    assert_close(np.c_[values["numbers"], values["city"]], np.c_[expected[:, :2], expected[:, 2:].sum(axis=1)])
    assert not values["mask"].any()


def test_attribute_after_names_a_layer_at_any_depth():
    inner = build_sequential(layers.Dense(8, "tanh"), layers.Dense(2))
    encoder = build_sequential(layers.Dense(4, "relu", name="hidden"))
    model = keras.Sequential([keras.Input((4,)), encoder, inner])
    endpoints = [np.maximum(apply_dense(encoder.layers[0], x), 0) for x in (X, BACKGROUND)]
    explanation = uig.Explainer(model, BACKGROUND, attribute_after="hidden")(X)
    assert_close(explanation.values, compute_smooth_oracle(lambda z: compute_scores(inner, z) @ [-1, 1], *endpoints))
    assert_close(explanation.data, endpoints[0])
    with pytest.raises(ValueError, match="'hidden'"):
        uig.Explainer(model, BACKGROUND, attribute_after="hiden")


def test_model_is_not_mutated_and_weight_updates_are_used():
    model_layers = (
        layers.Embedding(6, 2),
        layers.Flatten(),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(1),
    )
    model = build_sequential(*model_layers, shape=(3,), dtype="int32")
    before = [keras.ops.convert_to_numpy(variable) for variable in model.variables]
    explainer = uig.Explainer(model, IDS[::-1])
    with ThreadPoolExecutor(2) as pool:
        values = np.concatenate([explanation.values for explanation in pool.map(explainer, IDS)])
    assert_close(values.sum(axis=1), (model.predict(IDS, verbose=0) - model.predict(IDS, verbose=0).mean()).ravel())
    assert all(map(np.array_equal, before, map(keras.ops.convert_to_numpy, model.variables)))
    assert not any("call" in vars(layer) for layer in model.layers)
    assert_close(pickle.loads(pickle.dumps(explainer))(IDS).values, values)
    model.layers[-1].kernel.assign(2 * model.layers[-1].kernel)
    assert_close(explainer(IDS).values, 2 * values)


def test_modified_layer_triggers_recompilation():
    model = build_sequential(layers.Dense(8, "mish"), layers.Dense(1))
    explainer = uig.Explainer(model, BACKGROUND)
    explainer(X)
    model.layers[0].activation = keras.activations.tanh
    assert_close(explainer(X).values, compute_smooth_oracle(lambda x: compute_scores(model, x)[:, 0], X, BACKGROUND))


def test_mixed_precision_takes_its_tolerance_from_the_dtype():
    model = build_sequential(layers.Dense(8, "tanh", dtype="mixed_bfloat16"), layers.Dense(1))
    expected = compute_smooth_oracle(lambda x: compute_scores(model, x)[:, 0], X, BACKGROUND)
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, expected, 0.03)
    assert_close(uig.Explainer(SubclassedModel(model), BACKGROUND)(X).values, expected, 0.03)


def test_training_mode_dropout_is_rejected():
    x = keras.Input((4,))
    training_dropout = layers.Lambda(lambda z, dropout=layers.Dropout(0.5, seed=0): dropout(z, training=True))  # noqa: B008
    model = keras.Model(x, layers.Dense(1)(training_dropout(layers.Dense(64)(x))))
    with pytest.raises(ValueError, match=r"random|other rows"):
        uig.Explainer(model, BACKGROUND)(X)


def test_unbuilt_model_is_rejected():
    model = keras.Sequential([layers.Dense(1)])
    with pytest.raises(ValueError, match=r"never built.*call it on some rows"):
        uig.Explainer(model, 0)
    model(X)
    assert_close(uig.Explainer(model, 0)(X).values, X * model.get_weights()[0].T)


if keras.backend.backend() == "tensorflow":

    def test_string_input_error_suggests_explaining_token_ids():
        texts = ["warm clever film", "dull film"]
        layer = layers.TextVectorization(output_sequence_length=4)
        layer.adapt(texts)
        model_layers = layers.Embedding(9, 1), layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input((), dtype="string"), layer, *model_layers])
        for wrapped in (model, uig.TextModel(model, layer)):
            with pytest.raises((TypeError, ValueError), match=r"keras.Model\(layer.output, model.outputs\[0\]\)"):
                uig.Explainer(wrapped, "")(texts)
        values = uig.Explainer(keras.Model(layer.output, model.outputs[0]), background=0)(layer(texts)).values
        table = model_layers[0].get_weights()[0][:, 0]
        assert_close(values, (table[layer(texts)] - table[0]) / 4)


@pytest.mark.parametrize("final_activation", [None, "sigmoid"])
def test_multidimensional_output_keeps_shape_and_accepts_tuple_target(final_activation):
    inner = [
        layers.Dense(5, "tanh"),
        layers.Reshape((1, 5)),
        layers.UpSampling1D(3),
        layers.LayerNormalization(axis=(1, 2)),
    ]
    model = build_sequential(*inner, layers.Dense(2, final_activation))
    logit_model = build_sequential(*inner, layers.Dense(2))
    explainer = uig.Explainer(model, BACKGROUND)
    all_outputs = explainer(X)
    assert all_outputs.values.shape == (3, 4, 3, 2)
    flat_model = keras.Sequential([logit_model, layers.Flatten()])
    expected = uig.Explainer(flat_model, BACKGROUND, output_kind="regression")(X).values
    np.testing.assert_allclose(all_outputs.values.reshape(3, 4, 6), expected, atol=2e-3)
    np.testing.assert_allclose(explainer(X, target=(2, 1)).values, expected[..., 5], atol=2e-3)
    per_row = explainer(X, target=[(0, 1), (1, 0), (2, 0)], versus=(0, 0)).values
    np.testing.assert_allclose(per_row, expected[[0, 1, 2], :, [1, 2, 4]] - expected[..., 0], atol=2e-3)
