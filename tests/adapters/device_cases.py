"""Run by test_back_ends.py, with the model on a second device."""

import keras
import numpy as np
import pytest

import unifiedig as uig
from unifiedig._ir.device import Device

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 400)).astype(np.float32)


@pytest.mark.parametrize(("activation_name", "n_steps"), [("tanh", 40), ("tanh", None), ("relu", None)])
def test_only_sums_of_gradients_leave_the_device(activation_name, n_steps, monkeypatch):
    transfer_sizes = []
    to_host = Device.to_host

    def record_transfer(device, array):
        assert not isinstance(array, np.ndarray)
        transfer_sizes.append(np.prod(array.shape))
        return to_host(device, array)

    monkeypatch.setattr(Device, "to_host", record_transfer)
    activation = getattr(keras.ops, activation_name)
    model = keras.Sequential([keras.Input((400,)), keras.layers.Lambda(lambda x: keras.ops.sum(activation(x), 1))])
    values = uig.Explainer(model, 0, n_steps=n_steps)(X).values
    np.testing.assert_allclose(values, keras.ops.convert_to_numpy(activation(X)), atol=1e-4)
    # Each row takes at least 15 gradients.
    assert 0 < sum(transfer_sizes) < 15 * X.size


if keras.backend.backend() == "jax":
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    @pytest.mark.parametrize("activation", [jax.numpy.tanh, jax.nn.relu])
    @pytest.mark.parametrize("is_sharded", [False, True])
    def test_weights_may_be_committed_to_one_device_or_sharded(activation, is_sharded):
        weights = RNG.normal(size=(400, 8)).astype(np.float32) / 20
        sharding = NamedSharding(Mesh(jax.devices(), ("units",)), PartitionSpec(None, "units"))

        def compute_values(weights):
            model = uig.JaxModel(lambda weights, x: activation(x @ weights + 0.5).sum(1), weights)
            return uig.Explainer(model, 0)(X).values

        with jax.default_device(jax.devices()[0]):
            actual = compute_values(jax.device_put(weights, sharding if is_sharded else jax.devices()[1]))
            np.testing.assert_allclose(actual, compute_values(weights), atol=1e-5)
