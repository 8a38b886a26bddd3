"""Runs each Keras back end and device configuration in a subprocess, since both are fixed at import time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_pytest(backend, files, *options):
    paths = [Path(__file__).parent / name for name in files]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options, *paths]
    # The models are tiny, so XLA's optimization passes take far longer than they save.
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout[-6000:] + result.stderr[-2000:]


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_keras_on_each_back_end(backend):
    return_code, report = run_pytest(backend, ["keras_cases.py", "keras_layer_cases.py"])
    assert not return_code, report


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_model_on_second_device(backend):
    files = ["device_cases.py", "keras_cases.py", f"{backend}/test_{backend}.py"]
    return_code, report = run_pytest(backend, files, "-p", "tests.adapters.second_device")
    assert not return_code, report
