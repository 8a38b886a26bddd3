"""JAX, TensorFlow and Keras networks."""

import sys
import time
import warnings
from itertools import pairwise

import numpy as np

from benchmarks.data import make_synthetic_data
from benchmarks.harness import ResultRow, Timing, measure_uig, run_in_peer_environment
from benchmarks.suite_smooth import compute_errors, compute_reference_values


def build_network(framework, weights, activation):
    """Build the same dense network in `framework`, wrapped by the `unifiedig` package that this process imports."""
    import unifiedig as uig

    def apply_layers(library, weights, x):
        for layer in weights[:-1]:
            x = getattr(library.nn, activation)(x @ layer)
        scores = x @ weights[-1]
        return scores[:, 0] if scores.shape[1] == 1 else scores

    if framework == "JAX":
        import jax

        return uig.JaxModel(lambda params, x: apply_layers(jax, params, x), params=[*map(jax.numpy.asarray, weights)])
    import tensorflow as tf

    if framework == "TensorFlow":
        variables = [*map(tf.Variable, weights)]
        return uig.TensorFlowModel(lambda x: apply_layers(tf, variables, x))
    import keras

    activations = [activation] * (len(weights) - 1) + [None]
    pairs = zip(weights, activations, strict=True)
    layers = [keras.layers.Dense(matrix.shape[1], name, use_bias=False) for matrix, name in pairs]
    model = keras.Sequential([keras.Input(weights[0].shape[:1]), *layers])
    model.set_weights(weights)
    return model


def measure_peer_cases(network_arguments, cases, search_path):
    """Time the PyPI package once per case, after a one-baseline warm-up, since a call takes seconds."""
    import unifiedig as uig

    # The peer environment has no TensorFlow or Keras, so they are imported from this one.
    sys.path += search_path
    warnings.simplefilter("ignore")
    model = build_network(*network_arguments)
    timings = []
    for background, X in cases:
        uig.Explainer(model, background[:1])(X)
        explainer = uig.Explainer(model, background)
        start = time.process_time()
        values = explainer(X).values
        timings.append((time.process_time() - start, values))
    return timings


def compare_methods(framework, activation, n_outputs, cases):
    rng = np.random.default_rng(0)
    shapes = pairwise([20, 64, 64, n_outputs])
    weights = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32) for shape in shapes]
    network_arguments = framework, weights, activation
    model = build_network(*network_arguments)
    peer = run_in_peer_environment(
        measure_peer_cases, network_arguments, cases, [path for path in sys.path if path.endswith("site-packages")]
    )
    for (background, X), peer_timing in zip(cases, peer, strict=True):
        uig_result = measure_uig(model, background, X)
        peer_result = Timing(*peer_timing)
        reference = compute_reference_values(model, background, X[:4], 2048 if activation == "relu" else 64)
        case = f"{framework}, {activation} (64, 64), {n_outputs} out; {len(X):,} × {len(background)}"
        yield ResultRow(
            case, uig_result.seconds, {"PyPI": peer_result.seconds}, compute_errors(reference, uig_result, peer_result)
        )


def run_suite():
    X = make_synthetic_data(2100)[0].astype(np.float32)
    table = (X[:50], X[50:150])
    single = (X[:1], X[1:2])
    many = (X[:1], X[1:2001])
    few = X[:2], X[50:2050]
    yield from compare_methods("JAX", "tanh", 1, [table, single, many])
    yield from compare_methods("JAX", "tanh", 10, [few])
    yield from compare_methods("JAX", "relu", 1, [few])
    yield from compare_methods("TensorFlow", "tanh", 1, [table, single, many])
    yield from compare_methods("Keras", "tanh", 1, [few, single])
    yield from compare_methods("Keras", "relu", 1, [few])
