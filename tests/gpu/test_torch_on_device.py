"""A torch model on the GPU has the values that Captum gives for its float64 copy on the CPU."""

import copy

import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import unifiedig as uig
from tests.oracle import compute_relative_error

CAPTUM_STEPS = 1000
#: Relative L1 distances. Narrow floats change the model itself, as well as the sums.
FLOAT32, TENSOR_FLOAT32, BFLOAT16 = 0.02, 0.03, 0.08


class Last(nn.Module):
    def __init__(self, layer: nn.Module):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(layer.hidden_size, 1)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


def build_dense_network():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(), nn.Linear(32, 1)), (6,)


def build_cnn():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 4, 1)), (3, 8, 8)


def build_case(build):
    torch.manual_seed(0)
    model, shape = build()
    return model.eval(), torch.randn(3, *shape), torch.randn(2, *shape)


def compute_captum_values(model, X, background):
    """Return Captum's attributions, of shape (rows, baselines, *features)."""
    method = IntegratedGradients(copy.deepcopy(model).double())
    each = [method.attribute(X.double(), start[None].double(), 0, n_steps=CAPTUM_STEPS) for start in background]
    return torch.stack(each, 1).detach().numpy()


@pytest.fixture
def precision():
    """Set the float32 matmul precision for one test."""
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [setting.fp32_precision for setting in settings]

    def set_precision(name):
        for setting in settings:
            setting.fp32_precision = name

    yield set_precision
    for setting, name in zip(settings, before, strict=True):
        setting.fp32_precision = name


@pytest.mark.parametrize("build", [build_dense_network, build_cnn])
@pytest.mark.parametrize(
    ("products", "dtype", "autocast", "allowed"),
    [
        ("ieee", torch.float32, False, FLOAT32),
        ("tf32", torch.float32, False, TENSOR_FLOAT32),
        ("ieee", torch.bfloat16, False, BFLOAT16),
        ("ieee", torch.float32, True, BFLOAT16),
    ],
    ids=["float32", "tf32", "bfloat16", "autocast"],
)
def test_each_precision(build, products, dtype, autocast, allowed, precision, device):
    model, X, background = build_case(build)
    truth = compute_captum_values(model, X, background).mean(axis=1)
    precision(products)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        result = uig.Explainer(model.to(device, dtype), background)(X)
    assert compute_relative_error(result.values, truth) < allowed


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_exported", [False, True])
def test_recurrent_layers_in_evaluation_mode(layer, is_exported, device):
    model, X, background = build_case(lambda: (Last(layer(4, 8, num_layers=2, dropout=0.5, batch_first=True)), (5, 4)))
    truth = compute_captum_values(model, X, background).mean(axis=1)
    model = model.to(device)
    explained = torch.export.export(model, (X.to(device),)) if is_exported else model
    assert compute_relative_error(uig.Explainer(explained, background)(X).values, truth) < FLOAT32
    assert not model.training
    assert torch.backends.cudnn.enabled


def test_every_argument_may_be_on_the_device(device):
    model, X, background = build_case(lambda: (nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3)), (6,)))
    weights, target, versus = torch.tensor([3.0, 1.0]), torch.tensor([2, 0, 1]), torch.tensor([1, 1, 0])

    def explain_on(target_device):
        moved = copy.deepcopy(model).to(target_device)
        rows, starts, moved_weights, chosen, other = (
            part.to(target_device) for part in (X, background, weights, target, versus)
        )
        return [
            uig.Explainer(moved, starts, baseline_weights=moved_weights)(rows, target=chosen, versus=other),
            uig.Explainer(moved, rows.flip(0) / 2, paired=True)(rows, target=chosen),
            uig.LossExplainer(moved, starts, loss="log_loss")(rows, chosen),
        ]

    for there, here in zip(explain_on(device), explain_on("cpu"), strict=True):
        assert compute_relative_error(there.values, here.values) < FLOAT32


def test_transformer_with_padding(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, initializer_range=0.2, **sizes)).eval()
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    ids = torch.randint(1, 50, mask.shape) * mask

    exact = copy.deepcopy(model).double()
    method = LayerIntegratedGradients(
        lambda ids, mask: exact(ids, attention_mask=mask).logits.diff()[:, 0], exact.get_input_embeddings()
    )
    truth = method.attribute(ids, 0, additional_forward_args=mask, n_steps=CAPTUM_STEPS).sum(-1).detach().numpy()

    inputs = {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
    result = uig.Explainer(model.to(device), {"input_ids": 0})(inputs)
    assert compute_relative_error(result.values["input_ids"], truth) < FLOAT32
