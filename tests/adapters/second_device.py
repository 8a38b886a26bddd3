"""A pytest plugin that runs JAX or TensorFlow on a second CPU device, to exercise the code paths of a GPU."""

import os
from importlib import import_module

import pytest

framework = import_module(os.environ["KERAS_BACKEND"])
if framework.__name__ == "jax":
    framework.config.update("jax_num_cpu_devices", 2)
    framework.config.update("jax_default_device", framework.devices("cpu")[1])
else:
    config = framework.config
    config.set_logical_device_configuration(
        config.list_physical_devices("CPU")[0], [config.LogicalDeviceConfiguration()] * 2
    )

    @pytest.fixture(autouse=True)
    def _use_second_device():
        with framework.device("CPU:1"):
            yield
