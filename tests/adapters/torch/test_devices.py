"""Offloaded weights, and the CUDA settings that can be tested without a GPU."""

import subprocess
import sys

import accelerate
import numpy as np
import pytest
import torch
from torch import nn

import unifiedig as uig
from tests.cases.networks import BACKGROUND, X, assert_close, build_mlp, compute_oracle, export_module, make_opaque
from unifiedig._adapters.torch import cuda
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._ir import Options


@pytest.mark.parametrize("wrap", [lambda model: model, make_opaque])
@pytest.mark.parametrize("to_disk", [False, True])
def test_offloaded_weights_are_used_and_stay_offloaded(wrap, to_disk, tmp_path):
    model, cpu = wrap(build_mlp()), torch.device("cpu")
    model = accelerate.disk_offload(model, tmp_path, cpu) if to_disk else accelerate.cpu_offload(model, cpu)
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(build_mlp()))
    assert all(weights.is_meta for weights in model.parameters())


def test_ids_reach_an_offloaded_embedding():
    table, ids = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None]), np.array([[1], [4]])
    model = accelerate.cpu_offload(nn.Sequential(table, nn.Flatten()), torch.device("cpu"))
    np.testing.assert_allclose(uig.Explainer(model, 0)(ids).values, ids, rtol=1e-6)


def test_tensor_float_32_is_read_from_old_and_new_settings():
    """Run in a subprocess, since torch forbids switching back to the legacy settings."""
    script = """
import torch
from unifiedig._adapters.torch.cuda import get_matmul_eps, disable_cudnn

def uses_tf32():
    with disable_cudnn():
        return get_matmul_eps(convolves=False) > 0, get_matmul_eps(convolves=True) > 0

assert uses_tf32() == (False, True)
torch.backends.cudnn.allow_tf32 = False
assert uses_tf32() == (False, False)
torch.set_float32_matmul_precision("high")
assert uses_tf32() == (True, True)
torch.backends.cuda.matmul.fp32_precision = "ieee"
torch.backends.cudnn.conv.fp32_precision = "tf32"
assert uses_tf32() == (False, True)
torch.backends.cuda.matmul.fp32_precision = "none"
torch.backends.fp32_precision = "tf32"
assert uses_tf32() == (True, True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


class Last(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][:, -1]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "compiled",
    [lambda model: model, lambda model: make_opaque(torch.export.export(model, (torch.ones(2, 3, 4),)).module())],
)
def test_cudnn_is_off_only_while_a_recurrent_layer_runs_on_a_gpu(layer, compiled, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    network = TorchNetwork(compiled(Last(layer(4, 2, batch_first=True))), Options())
    network._modules.device = torch.device("cuda")
    with network._modules.evaluation_context():
        assert (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark) == (False, True)
    assert torch.backends.cudnn.enabled


def test_exported_layers_are_identified_by_operator():
    dense = [export_module(build_mlp())]
    convolutional = [export_module(nn.Conv1d(1, 1, 1), torch.ones(2, 1, 3))]
    assert (cuda.is_recurrent(dense), cuda.has_convolution(dense), cuda.has_convolution(convolutional)) == (
        False,
        False,
        True,
    )
