import os
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "Agg"
# The MLflow recipe logs to a local directory, and must not send usage data.
os.environ |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_TRACKING_URI": "mlruns", "MLFLOW_DISABLE_TELEMETRY": "true"}
# Two test processes share the cores, and libraries' thread pools spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", help="adds tests/gpu, on 'cuda' or, without a GPU, on 'cpu'")


def pytest_ignore_collect(collection_path, config):
    # False would overrule pytest's other reasons to ignore a path.
    return (collection_path.name == "gpu" and config.option.device is None) or None


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def cuda_runtime(device, monkeypatch):
    """Without ``--device cuda``, run the code of each GPU thread on the CPU."""
    if device != "cuda":
        runtime = import_module("tests.cases.cuda_on_cpu")
        monkeypatch.setattr("unifiedig._solvers.trees.cuda.solver.import_runtime", lambda: runtime)
