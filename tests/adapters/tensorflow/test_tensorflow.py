import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import unifiedig as uig
from tests.oracle import assert_close, center_scores, compute_smooth_oracle

RNG = np.random.default_rng(0)
X, BACKGROUND = RNG.normal(size=(2, 3, 4))
INNER = RNG.normal(size=(4, 8)) / 2
OUTER = RNG.normal(size=(8, 3))


class Network(tf.Module):
    def __init__(self, dtype=tf.float32):
        self.inner, self.outer = (tf.Variable(tf.cast(weights, dtype)) for weights in (INNER, OUTER))

    def __call__(self, x, activation=tf.tanh, final_activation=tf.identity):
        return final_activation(activation(x @ self.inner) @ self.outer)


def compute_oracle(transform=center_scores, activation=np.tanh, **settings):
    return compute_smooth_oracle(lambda x: transform(activation(x @ INNER) @ OUTER), X, BACKGROUND, **settings)


@pytest.mark.parametrize(
    ("final_activation", "transform", "scale"),
    [
        (lambda z: tf.squeeze(z[:, :1]), lambda z: z[:, 0], "prediction"),
        (lambda z: tf.squeeze(tf.sigmoid(50 * z[:, :1]), 1), lambda z: 50 * z[:, 0], "margin"),
        (lambda z: {"logits": z[:, :2]}, lambda z: z[:, 1] - z[:, 0], "margin"),
        (lambda z: tf.nn.softmax(200 * z), lambda z: center_scores(200 * z), "centered_score"),
        (tf.function(lambda z: tf.nn.softmax(z), autograph=False), center_scores, "centered_score"),
        (lambda z: tf.sigmoid(50 * z), lambda z: 50 * z, "margin"),
        (lambda z: tf.concat([tf.sigmoid(z[:, 2:]), tf.sigmoid(z)[:, :2]], 1), lambda z: z[:, [2, 0, 1]], "margin"),
        (lambda z: tf.stack([tf.sigmoid(z[:, 1]), tf.sigmoid(z[:, 0])], 1), lambda z: z[:, [1, 0]], "margin"),
        (lambda z: tf.gather(tf.sigmoid(z), [2, 0], axis=1), lambda z: z[:, [2, 0]], "margin"),
        (tf.function(lambda z: tf.sigmoid(z), autograph=False), lambda z: z, "margin"),
    ],
)
def test_each_kind_of_output_is_explained_on_its_scale(final_activation, transform, scale):
    model = uig.TensorFlowModel(Network(), {"final_activation": final_activation})
    explanation = uig.Explainer(model, BACKGROUND)(tf.constant(X))
    assert_close(explanation.values, compute_oracle(transform))
    assert (explanation.output_scale, explanation.method) == (scale, "adaptive quadrature")


def test_multidimensional_output_keeps_shape_and_is_not_centered():
    model = uig.TensorFlowModel(Network(), {"final_activation": lambda z: z[:, None]})
    explanation = uig.Explainer(model, BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(lambda z: z)[:, :, None])


def test_relu_network_is_accurate_without_warnings():
    explanation = uig.Explainer(uig.TensorFlowModel(Network(), {"activation": tf.nn.relu}), BACKGROUND)(X)
    assert explanation.method == "adaptive bisection"
    assert_close(explanation.values, compute_oracle(activation=lambda z: np.maximum(z, 0), panels=100), 5e-3)


@pytest.mark.parametrize(("dtype", "rtol"), [(tf.float64, 1e-7), (tf.float16, 1e-2)])
def test_inputs_take_the_dtype_of_the_variables(dtype, rtol):
    assert_close(uig.Explainer(uig.TensorFlowModel(Network(dtype)), BACKGROUND)(X).values, compute_oracle(), rtol)


def test_saved_model_with_a_target(tmp_path):
    network = Network()
    network.serve = tf.function(lambda x: network(x), [tf.TensorSpec((None, 4))], autograph=False)
    tf.saved_model.save(network, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    model = uig.TensorFlowModel(loaded.serve, output_names=["a", "b", "c"])
    assert_close(uig.Explainer(model, BACKGROUND)(X, target="b").values, compute_oracle()[..., 1])


def test_dict_of_inputs_with_a_mask_and_a_python_loop_over_a_tensor():
    def compute_output(x):
        total = 0 * x["b"][:, 0]
        for k in tf.range(2):
            total += x["b"][:, 0] * x["a"][:, k] * tf.cast(x["mask"][:, k], tf.float32)
        return total

    rows = {"b": [[2.0]], "a": [[3.0, 4.0]], "mask": [[1, 0]]}
    values = uig.Explainer(uig.TensorFlowModel(compute_output), 0)(rows).values
    assert_close(np.c_[values["b"], values["a"], values["mask"]], np.array([[3.0, 3, 0, 0, 0]]))


def test_explainer_is_picklable_thread_safe_and_uses_updated_weights():
    network = Network()
    explainer = uig.Explainer(uig.TensorFlowModel(network), BACKGROUND)
    with ThreadPoolExecutor(3) as pool:
        assert_close(np.concatenate([explanation.values for explanation in pool.map(explainer, X)]), compute_oracle())
    network.outer = 2 * network.outer
    assert_close(explainer(X).values, 2 * compute_oracle())
    assert_close(pickle.loads(pickle.dumps(explainer))(X).values, 2 * compute_oracle())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.reduce_sum(tf.nn.dropout(tf.tile(x, [1, 16]), 0.5), 1), "random"),
        (lambda x: tf.reduce_sum(tf.sqrt(x), 1), "not finite"),
        (lambda x: tf.cast(x[:, 0] > 0, tf.float32), "No gradient"),
        (tf.reduce_sum, "one entry per row"),
        (lambda x: {"price": x[:, 0], "days": x[:, 1]}, r"out\['price'\], out\['days'\].*Wrap the function"),
    ],
)
def test_unsupported_model_is_rejected(function, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(uig.TensorFlowModel(function), BACKGROUND)(X)


def test_multilabel_saved_model_is_not_centered(tmp_path):
    network = Network()
    network.serve = tf.function(
        lambda x: network(x, final_activation=tf.sigmoid), [tf.TensorSpec((None, 4))], autograph=False
    )
    tf.saved_model.save(network, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(uig.Explainer(uig.TensorFlowModel(loaded.serve), BACKGROUND)(X).values, compute_oracle(lambda z: z))


def test_stop_gradient_is_the_identity():
    model = uig.TensorFlowModel(lambda x: tf.stop_gradient(x[:, 0]) * x[:, 1])
    np.testing.assert_allclose(uig.Explainer(model, 0)([[2.0, 3.0]]).values, [[3, 3]], rtol=1e-5)


def test_rounding_is_named_and_black_box_resolves_it():
    model = uig.TensorFlowModel(lambda x: tf.round(x[:, 0]) + x[:, 1])
    with pytest.warns(RuntimeWarning, match="rounds values"):
        uig.Explainer(model, 0)([[2.2, 3.0]])
    np.testing.assert_allclose(uig.Explainer(model, 0, fallback="black_box")([[2.2, 3.0]]).values, [[2, 3]], rtol=1e-4)


def test_vector_is_class_scores_only_if_named_logits():
    rows = [[2.0, 4.0]]
    undeclared = uig.Explainer(uig.TensorFlowModel(lambda x: x), 0)
    np.testing.assert_allclose(undeclared(rows, target=1).values, [[0, 4]], atol=1e-5)
    with pytest.warns(UserWarning, match="output_kind"):
        undeclared(rows)
    classifier = uig.TensorFlowModel(lambda x: {"logits": x})
    np.testing.assert_allclose(uig.Explainer(classifier, 0)(rows, target=1).values, [[-2, 4]], atol=1e-5)
