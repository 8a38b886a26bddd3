"""`n_baselines` on networks, against the values of the full background."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import unifiedig as uig

pytestmark = pytest.mark.filterwarnings("error:n_baselines")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 3)
        self.head = nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, numbers):
        return self.head(torch.cat([self.embedding(ids), numbers], dim=1))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def flatten_values(values):
    return np.hstack([part.reshape(len(part), -1) for part in (values if isinstance(values, tuple) else [values])])


def assert_selection_matches(model, background, rows, **options):
    full_explanation = uig.Explainer(model, background, **options)(rows)
    explainer = uig.Explainer(model, background, n_baselines=12, **options)
    result = explainer(rows)
    np.testing.assert_allclose(result.base_values, full_explanation.base_values, atol=1e-6)
    size = np.abs(flatten_values(full_explanation.values)).sum()
    error = np.abs(flatten_values(result.values) - flatten_values(full_explanation.values)).sum() / size
    assert error / 2 < explainer.background.error < 2 * error

    count = len(background[0] if isinstance(background, tuple) else background)
    sample = uig.Explainer(model, background, baseline_weights=np.arange(count) < 12, **options)(rows)
    assert error < np.abs(flatten_values(sample.values) - flatten_values(full_explanation.values)).sum() / size
    for other in pickle.loads(pickle.dumps(explainer)), uig.Explainer(model, explainer.background, **options):
        np.testing.assert_allclose(flatten_values(other(rows).values), flatten_values(result.values), atol=1e-6)
    return explainer.background


def build_cnn(n_outputs):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, n_outputs)).eval()


@pytest.mark.parametrize("scale", ["auto", "probability"])
def test_images_keep_their_form_and_every_class_its_base_value(scale):
    images = torch.rand(130, 3, 1, 1) + torch.rand(130, 3, 4, 4) / 4
    chosen = assert_selection_matches(
        build_cnn(3), images[:120], images[120:], output_scale=scale, output_kind="classification"
    )
    assert isinstance(chosen.rows, torch.Tensor)
    assert chosen.rows.shape == (len(chosen.weights), 3, 4, 4)


def test_several_inputs_with_ids():
    ids, numbers = torch.randint(12, (140,)), torch.randn(140, 4)
    chosen = assert_selection_matches(Pair().eval(), (ids[:120], numbers[:120]), (ids[120:], numbers[120:]))
    assert [part.dtype for part in chosen.rows] == [torch.int64, torch.float32]


def test_one_image_is_not_mistaken_for_its_channels():
    model, image = build_cnn(1), torch.rand(3, 4, 4)
    explainer = uig.Explainer(model, image, n_baselines=2)
    assert explainer.background.rows.shape == (3, 4, 4)
    assert list(explainer.background.weights) == [1]


def test_input_without_rows_is_rejected_and_hint_works():
    model, ids, numbers = Pair().eval(), torch.randint(12, (40,)), torch.randn(40, 4)
    with pytest.raises(ValueError, match="every input needs all its rows"):
        uig.Explainer(model, (None, numbers), n_baselines=8)
    chosen = uig.Explainer(model, (ids, numbers), n_baselines=8).background
    assert uig.Explainer(model, (None, chosen.rows[1]), baseline_weights=chosen.weights)((ids, numbers)).held == ["ids"]


def test_selection_uses_bounded_gradient_count():
    model, gradients = build_cnn(10), []
    model[1].register_full_backward_hook(lambda module, inputs, outputs: gradients.append(len(outputs[0])))
    uig.Explainer(model, torch.rand(3000, 3, 4, 4), n_baselines=24, gradient_batch_size=16)
    assert 0 < sum(gradients) < 10_000
