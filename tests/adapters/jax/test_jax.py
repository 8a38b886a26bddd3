import pickle
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import unifiedig as uig
from tests.oracle import assert_close, center_scores, compute_smooth_oracle

RNG = np.random.default_rng(0)
X, BACKGROUND = RNG.normal(size=(2, 3, 4))
PARAMS = {"inner": RNG.normal(size=(4, 8)) / 2, "outer": RNG.normal(size=(8, 3))}
KEY = jax.random.key(0)


def apply_network(params, x, activation=jnp.tanh):
    return activation(x @ params["inner"]) @ params["outer"]


def compute_oracle(fn, rows=X, background=BACKGROUND, **settings):
    with jax.enable_x64(True):
        return compute_smooth_oracle(lambda x, fn=jax.jit(fn): np.asarray(fn(x)), rows, background, **settings)  # noqa: B008


@pytest.mark.parametrize(
    ("final_activation", "options", "transform", "scale"),
    [
        (lambda z: z[:, 0], {}, lambda z: z[:, 0], "prediction"),
        (lambda z: jax.nn.sigmoid(50 * z[:, :1]).ravel(), {}, lambda z: 50 * z[:, 0], "margin"),
        (
            lambda z: jax.nn.sigmoid(z[:, 0]),
            {"output_kind": "regression"},
            lambda z: jax.nn.sigmoid(z[:, 0]),
            "prediction",
        ),
        (lambda z: {"aux": z, "logits": z[:, :2]}, {}, lambda z: z[:, 1] - z[:, 0], "margin"),
        (lambda z: (z, None), {}, center_scores, "centered_score"),
        (jax.jit(lambda z: jax.nn.softmax(200 * z)), {}, lambda z: center_scores(200 * z), "centered_score"),
        (lambda z: jax.nn.logsumexp(z, axis=1), {}, lambda z: jax.nn.logsumexp(z, axis=1), "prediction"),
        (jax.nn.log_softmax, {}, center_scores, "centered_score"),
        (lambda z: jnp.exp(jax.nn.log_softmax(z)), {}, center_scores, "centered_score"),
        (lambda z: z, {"output_kind": "regression"}, lambda z: z, "prediction"),
        (lambda z: jax.nn.softmax(200 * z), {}, lambda z: center_scores(200 * z), "centered_score"),
        (lambda z: jax.nn.sigmoid(50 * z), {}, lambda z: 50 * z, "margin"),
        (lambda z: jnp.stack([*jax.nn.sigmoid(50 * z).T[1:]], axis=1), {}, lambda z: 50 * z[:, 1:], "margin"),
    ],
)
def test_each_kind_of_output_is_explained_on_its_scale(final_activation, options, transform, scale):
    model = uig.JaxModel(lambda params, x: final_activation(apply_network(params, x)), PARAMS)
    explanation = uig.Explainer(model, BACKGROUND, baseline_weights=[1, 0, 3], **options)(jnp.asarray(X))
    assert_close(explanation.values, compute_oracle(lambda x: transform(apply_network(PARAMS, x)), weights=[1, 0, 3]))
    assert (explanation.output_scale, explanation.method) == (scale, "adaptive quadrature")


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8)(x))
        return linen.Dense(3)(linen.Dropout(0.5, deterministic=not train)(linen.gelu(linen.LayerNorm()(x))))


def build_linen_model():
    variables = LinenModel().init(KEY, X, train=False)
    model = uig.JaxModel(LinenModel().apply, variables, call_kwargs={"train": False})
    return model, lambda x: LinenModel().apply(variables, x, train=False)


def build_equinox_model():
    mlp = eqx.nn.MLP(4, 3, 8, 2, jax.nn.silu, key=KEY)
    return uig.JaxModel(eqx.nn.Sequential([eqx.nn.Dropout(), eqx.nn.Lambda(mlp)]), vectorize=True), jax.vmap(mlp)


def build_haiku_model():
    pure = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([8, 3], activation=jnp.tanh)(x)))
    params = pure.init(KEY, X)
    return uig.JaxModel(pure.apply, params), lambda x: pure.apply(params, x)


@pytest.mark.parametrize("build", [build_linen_model, build_equinox_model, build_haiku_model])
def test_models_of_each_library_are_explained_in_evaluation_mode(build):
    model, reference = build()
    explanation = uig.Explainer(model, BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(lambda x: center_scores(reference(x))))
    assert explanation.method == "adaptive quadrature"


def test_closure_weights_are_reread_on_each_call():
    captured = {"slope": 1.0, "weights": np.ones(4, np.float32), "offsets": jnp.ones(4)}
    explainer = uig.Explainer(
        uig.JaxModel(lambda x: captured["slope"] * (x * captured["offsets"]) @ captured["weights"]), 0
    )
    assert_close(explainer(X).values, X)
    captured["slope"] = 3.0
    assert_close(explainer(X).values, 3 * X)
    captured["weights"] *= 2
    assert_close(explainer(X).values, 6 * X)
    captured["offsets"] *= 2
    assert_close(explainer(X).values, 12 * X)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu, jax.nn.hard_tanh, jnp.abs])
def test_kinked_networks_are_accurate_without_warnings(activation):
    model = uig.JaxModel(lambda x: apply_network(PARAMS, x, activation)[:, 0])
    explanation = uig.Explainer(model, BACKGROUND)(np.r_[X, 2 * RNG.normal(size=(100, 4))])
    assert explanation.method == "adaptive bisection"
    assert_close(explanation.values[:3], compute_oracle(model.fn, panels=100), 5e-3)


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-7), (jnp.float16, 1e-2), (jnp.bfloat16, 5e-2)])
def test_dtype_sets_the_accuracy(dtype, rtol):
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), PARAMS)
    explanation = uig.Explainer(uig.JaxModel(apply_network, params, dtype=dtype), BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(lambda x: center_scores(apply_network(PARAMS, x))), rtol)
    assert not jax.config.jax_enable_x64


def test_targets_losses_and_names():
    model = uig.JaxModel(apply_network, PARAMS, output_names=["a", "b", "c"])
    all_outputs = uig.Explainer(model, BACKGROUND)(X)
    assert all_outputs.output_names == ["a", "b", "c"]
    expected = all_outputs.values[range(3), :, [2, 0, 1]]
    assert_close(uig.Explainer(model, BACKGROUND)(X, target=["c", "a", "b"]).values, expected)
    loss = uig.LossExplainer(model, BACKGROUND, loss="log_loss")(X, ["b"] * 3)
    assert_close(loss.values, compute_oracle(lambda x: -jax.nn.log_softmax(apply_network(PARAMS, x))[:, 1]))
    scalar = uig.JaxModel(lambda x: apply_network(PARAMS, x)[:, 0])
    expected = compute_oracle(lambda x: (scalar.fn(x) - 1) ** 2)
    assert_close(uig.LossExplainer(scalar, BACKGROUND)(X, [1] * 3).values, expected)


def test_many_classes_take_several_groups_of_seeds():
    weights = RNG.normal(size=(4, 37))
    values = uig.Explainer(uig.JaxModel(lambda x: x @ weights), 0)(X).values
    assert_close(values, X[..., None] * center_scores(weights))


@pytest.mark.parametrize("lookup", [lambda table, ids: table[ids], lambda table, ids: jnp.take(table, ids, axis=0)])
@pytest.mark.parametrize("vectorize", [False, True])
def test_embedded_and_numeric_inputs_with_fixed_mask(lookup, vectorize):
    table = RNG.normal(size=(5, 2))
    ids = np.array([[1, 2], [4, 3], [2, 2]])
    mask = np.array([[1, 0], [1, 1], [0, 1]])

    def apply_head(numbers, vectors, mask):
        return apply_network(PARAMS, numbers + (vectors * mask[..., None]).reshape(numbers.shape))[..., 0]

    model = uig.JaxModel(
        lambda table, x: apply_head(x["numbers"], lookup(table, x["ids"]), x["mask"]), table, vectorize
    )
    values = uig.Explainer(model, {"numbers": BACKGROUND[0], "ids": 0})({"numbers": X, "mask": mask, "ids": ids}).values
    assert list(values) == ["numbers", "mask", "ids"]
    assert not values["mask"].any()
    for k in range(3):
        row = np.r_[X[k], table[ids[k]].ravel()]
        baseline = np.r_[BACKGROUND[0], table[0], table[0]]
        expected = compute_oracle(
            lambda z, k=k: apply_head(z[:, :4], z[:, 4:].reshape(-1, 2, 2), mask[k]), [row], [baseline]
        )[0]
        actual = np.r_[values["numbers"][k], values["ids"][k]]
        assert_close(actual, np.r_[expected[:4], expected[4:].reshape(2, 2).sum(1)])


def test_ids_may_be_stacked_before_they_are_looked_up():
    table = np.arange(5.0)[:, None] ** 2
    ids = np.array([[1, 4], [3, 0]])
    model = uig.JaxModel(lambda table, ids: table[jnp.stack([ids[:, 1], ids[:, 0]], axis=1)].sum(axis=(1, 2)), table)
    assert_close(uig.Explainer(model, 0)(ids).values, ids**2)


def test_attention_counts_as_smooth_and_may_be_checkpointed():
    def apply_attention(x):
        return (jax.nn.softmax(x @ PARAMS["inner"][:, :4]) * x).sum(axis=1)

    explanation = uig.Explainer(uig.JaxModel(jax.checkpoint(apply_attention)), BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(apply_attention), 5e-3)
    assert uig.Explainer(uig.JaxModel(apply_attention), BACKGROUND)(X).method == "adaptive quadrature"


def test_single_sample_function_error_suggests_vectorize():
    def predict_sample(x):
        return jnp.sum(x**2)

    with pytest.raises(ValueError, match="vectorize=True"):
        uig.Explainer(uig.JaxModel(predict_sample), 0)(X)
    assert_close(uig.Explainer(uig.JaxModel(predict_sample, vectorize=True), 0)(X).values, X**2)


def test_attribute_after_error_suggests_wrapping_later_layers():
    with pytest.raises(ValueError, match="Wrap the part of the model behind that layer"):
        uig.Explainer(uig.JaxModel(apply_network, PARAMS), 0, attribute_after="inner")
    units = np.tanh(X @ PARAMS["inner"])
    values = uig.Explainer(uig.JaxModel(lambda units: units @ PARAMS["outer"]), 0)(units).values
    assert_close(values, units[..., None] * center_scores(PARAMS["outer"]))


def test_tuple_of_inputs_shares_one_path():
    model = uig.JaxModel(lambda x: x[0][:, 0] * x[1].sum(axis=(1, 2)))
    first, second = uig.Explainer(model, 0)((np.array([[2.0]]), np.ones((1, 2, 3)))).values
    assert_close(first, np.array([[6.0]]))
    assert_close(second, np.ones((1, 2, 3)))


def test_recurrent_network_of_token_ids():
    class RecurrentModel(linen.Module):
        @linen.compact
        def __call__(self, ids, vectors=None):
            vectors = linen.Embed(6, 3)(ids) if vectors is None else vectors
            return linen.RNN(linen.GRUCell(4, param_dtype=vectors.dtype))(vectors)[:, -1].sum(axis=1)

    ids = np.array([[1, 5, 2], [3, 0, 4]])
    variables = RecurrentModel().init(KEY, ids)
    table = np.asarray(variables["params"]["Embed_0"]["embedding"])
    endpoints = table[ids].reshape(2, 9), table[[0, 0, 0]].reshape(1, 9)
    expected = compute_oracle(lambda z: RecurrentModel().apply(variables, None, z.reshape(-1, 3, 3)), *endpoints)
    actual = uig.Explainer(uig.JaxModel(RecurrentModel().apply, variables), 0)(ids).values
    assert_close(actual, expected.reshape(2, 3, 3).sum(2))


def test_compiled_batch_sizes_are_few_and_within_gradient_batch_size():
    sizes = []

    def compute_output(x):
        sizes.append(len(x))
        return apply_network(PARAMS, x)[:, 0]

    explainer = uig.Explainer(uig.JaxModel(compute_output), 0, gradient_batch_size=50)
    for n in range(1, 200, 13):
        explainer(RNG.normal(size=(n, 4)))
    assert set(sizes) <= {2, 8, 32, 50}
    assert sum(size > 2 for size in sizes) <= 9


def test_explainer_is_picklable_and_thread_safe():
    explainer = pickle.loads(pickle.dumps(uig.Explainer(uig.JaxModel(apply_network, PARAMS), BACKGROUND)))
    with ThreadPoolExecutor(3) as pool:
        values = np.concatenate([explanation.values for explanation in pool.map(explainer, X)])
    assert_close(values, compute_oracle(lambda x: center_scores(apply_network(PARAMS, x))))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (uig.JaxModel(lambda x: jnp.sum(x**2)), {}, "vectorize=True"),
        (uig.JaxModel(lambda x: PARAMS["outer"][:4].T @ x), {}, "vectorize=True"),
        (uig.JaxModel(lambda x: (x - x.mean(axis=0))[:, 0]), {}, "other rows"),
        (uig.JaxModel(lambda x: jnp.sqrt(x).sum(axis=1)), {}, "not finite"),
        (uig.JaxModel(lambda x: jnp.round(x).sum(axis=1)), {}, "No gradient"),
        (uig.JaxModel(apply_network, PARAMS, output_names=["a", "b"]), {}, "2 output names for 3"),
        (uig.JaxModel(apply_network, PARAMS, dtype=int), {}, "floating-point"),
        (uig.JaxModel(lambda x: (x[:, 0], x)), {}, r"several outputs \(out\[0\], out\[1\]\).*Wrap the function"),
        (uig.JaxModel(apply_network, PARAMS), {"attribute_after": "inner"}, "without named layers"),
    ],
)
def test_unsupported_model_is_rejected(model, options, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(model, BACKGROUND, **options)(X)


def test_unwrapped_function_error_suggests_jax_model():
    with pytest.raises(TypeError, match="JaxModel"):
        uig.Explainer(jnp.tanh, 0)


def test_multidimensional_output_keeps_shape_and_accepts_tuple_target():
    rows = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    explainer = uig.Explainer(uig.JaxModel(lambda x: x[:, :, None] * x[:, None, :2]), 0)
    np.testing.assert_allclose(explainer(rows).values[..., 2, 1], [[0, 3, 3], [0, 15, 15]], atol=1e-4)
    np.testing.assert_allclose(explainer(rows, target=(2, 1)).values, [[0, 3, 3], [0, 15, 15]], atol=1e-4)
    per_row = explainer(rows, target=[(2, 1), (1, 1)], versus=(0, 0))
    np.testing.assert_allclose(per_row.values, [[-1, 3, 3], [-16, 25, 0]], atol=1e-4)


def test_stop_gradient_is_the_identity():
    model = uig.JaxModel(lambda x: jax.lax.stop_gradient(x[:, 0]) * x[:, 1])
    np.testing.assert_allclose(uig.Explainer(model, 0)([[2.0, 3.0]]).values, [[3, 3]], rtol=1e-5)


def test_stop_gradient_in_a_loop_is_named_and_black_box_resolves_it():
    model = uig.JaxModel(lambda x: jax.lax.map(lambda row: jax.lax.stop_gradient(row[0]) + row[1], x))
    with pytest.warns(RuntimeWarning, match="stop_gradient"):
        uig.Explainer(model, 0)([[2.0, 3.0]])
    np.testing.assert_allclose(uig.Explainer(model, 0, fallback="black_box")([[2.0, 3.0]]).values, [[2, 3]], rtol=1e-4)


def test_vector_is_class_scores_only_if_named_logits():
    rows = [[2.0, 4.0]]
    np.testing.assert_allclose(uig.Explainer(uig.JaxModel(lambda x: x), 0)(rows, target=1).values, [[0, 4]], atol=1e-5)
    classifier = uig.JaxModel(lambda x: {"logits": x})
    np.testing.assert_allclose(uig.Explainer(classifier, 0)(rows, target=1).values, [[-2, 4]], atol=1e-5)
