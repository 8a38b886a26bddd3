"""Runs the service in docs/serving.md with Uvicorn, on a loopback port that the test binds."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import httpx
import numpy as np
import pandas as pd
import pytest

import unifiedig as uig
from tests.manual import read_code_blocks

#: The first request waits for the server to start, which may include compilation.
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Yield an HTTP client, the fitted model and its explainer."""
    directory = tmp_path_factory.mktemp("service")
    training_code, service_code, _ = read_code_blocks("docs/serving.md")
    variables = {}
    with chdir(directory):
        exec(training_code, variables)
    (directory / "app.py").write_text(service_code)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(listener.fileno()), "--log-level", "error"]
        server = subprocess.Popen(command, cwd=directory, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield client, variables["model"], uig.load_explainer(directory / "explainer.uig", variables["model"])
    finally:
        server.kill()
        server.wait()


def test_concurrent_requests_with_nulls_and_unseen_categories(service):
    client, model, explainer = service
    customers = [
        {"age": age, "plan": plan} for age in (20, 35.5, 50, 79, None) for plan in ("basic", "premium", "trial", None)
    ]
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda customer: client.post("/explain", json=customer), customers))
    assert [response.status_code for response in responses] == [200] * len(customers)

    values, base_values = (
        np.concatenate([response.json()[key] for response in responses]) for key in ("values", "base_values")
    )
    frame = pd.DataFrame(customers).astype({"plan": "category"})
    np.testing.assert_allclose(base_values + values.sum(axis=1), model.predict_proba(frame)[:, 1])
    np.testing.assert_allclose(values, explainer(frame).values, atol=1e-12)
    assert responses[-1].json()["data"] == [[None, None]]


@pytest.mark.parametrize(
    "body",
    [
        '{"age": 30}',
        '{"age": "old", "plan": "basic"}',
        '{"age": 30, "plan": "basic", "town": 1}',
        "[]",
        "{",
        '{"age": "inf", "plan": "basic"}',
    ],
)
def test_invalid_input_is_a_client_error(service, body):
    client, _, _ = service
    response = client.post("/explain", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 422
    assert client.post("/explain", json={"age": 30, "plan": "basic"}).status_code == 200
