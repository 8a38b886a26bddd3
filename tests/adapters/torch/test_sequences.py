"""Packed and padded sequences."""

import copy

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import unifiedig as uig
from tests.cases.networks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
STEPS, BACKGROUND = torch.randn(2, 4, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.rnn, self.head = nn.Embedding(9, 4), nn.GRU(4, 3, batch_first=True), nn.Linear(3, 3)
        self.double()

    def forward(self, x, lengths=None):
        if lengths is None:
            x, lengths = self.words(x), (x > 0).sum(1)
        return self.head(self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][-1])


@pytest.mark.parametrize("lengths", [[5, 4, 2, 2], [2, 5, 1, 4]])
@pytest.mark.parametrize("cap", [None, 7])
def test_sorted_packing_gives_each_row_the_values_that_it_gets_alone(lengths, cap):
    model, lengths, targets = Packed(), torch.tensor(lengths), [0, 2, 1, 1]
    explainer = uig.Explainer(model, (BACKGROUND[:2], None), output_kind="regression", gradient_batch_size=cap)
    values = explainer((STEPS, lengths), target=targets).values[0]
    for k, target in enumerate(targets):
        rows, row_lengths = STEPS[[k, k]], lengths[[k, k]]
        truth = IntegratedGradients(model).attribute(rows, BACKGROUND[:2], target, row_lengths).mean(0)
        assert_close(values[k], truth.detach().numpy(), 1e-5)


def test_lengths_may_be_counted_inside_the_model():
    model, ids = Packed(), torch.tensor([[3, 1, 4], [5, 2, 0], [6, 0, 0]])
    values = uig.Explainer(model, 0, output_kind="regression")(ids, target=1).values
    for k, row in enumerate(ids):
        vectors, padding = model.words(row)[None], model.words(0 * row)[None]
        truth = IntegratedGradients(model).attribute(vectors, padding, 1, (row > 0).sum()[None])
        assert_close(values[k], truth.sum(2)[0].detach().numpy(), 1e-5)


def test_layer_behind_the_packing_can_be_attributed_to():
    model, lengths = Packed(), torch.tensor([2, 5, 1, 4])
    explainer = uig.Explainer(model, (0, None), output_kind="regression", attribute_after="head")
    values = explainer((STEPS, lengths), target=0).values
    for k in range(4):
        truth = LayerIntegratedGradients(model, model.head).attribute(STEPS[[k]], 0, 0, lengths[[k]])
        assert_close(values[k], truth[0].detach().numpy(), 1e-5)


class Pooled(nn.Module):
    """Mean pooling that includes the padding, which the encoder zeroes only when gradients are disabled."""

    def __init__(self, norm, last):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1, norm), nn.Sequential(nn.Linear(4, 1), last)
        for weights in self.parameters():
            weights.data += 0.3 * torch.randn_like(weights)
        self.double().eval()

    def forward(self, x, padding_mask):
        return self.head(self.encoder(x, src_key_padding_mask=padding_mask).mean(1))


def compute_inference_oracle(model, row, padding):
    """Central differences of the output under no_grad, at Gauss-Legendre nodes."""
    nodes, weights = np.polynomial.legendre.leggauss(60)
    step = row - BACKGROUND[0]
    points = BACKGROUND[0] + torch.tensor((nodes + 1) / 2)[:, None, None, None] * step
    nudges = 1e-5 * torch.diag(step.flatten()).reshape(-1, *row.shape)
    with torch.no_grad():
        ahead, behind = (
            model((points + sign * nudges).flatten(0, 1), padding.expand(60 * len(nudges), -1)) for sign in (1, -1)
        )
    return (weights / 2 @ (ahead - behind).reshape(60, -1).numpy() / 2e-5).reshape(row.shape)


@pytest.mark.parametrize(("norm", "last"), [(None, nn.Identity()), (nn.LayerNorm(4), nn.Sigmoid())])
def test_padded_encoder_matches_inference_output(norm, last):
    model, padding = Pooled(norm, last), torch.arange(5) >= torch.tensor([[5], [3], [1], [4]])
    values = uig.Explainer(model, (BACKGROUND[0], None))((STEPS, padding)).values[0]
    logit = copy.deepcopy(model)
    logit.head[1] = nn.Identity()
    assert_close(
        values, np.array([compute_inference_oracle(logit, *row) for row in zip(STEPS, padding, strict=True)]), 1e-4
    )
    assert not model.encoder._forward_hooks


def test_batch_dependent_fast_path_must_be_disabled():
    model, padding = Pooled(None, nn.Identity()), torch.tensor([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]], dtype=torch.bool)
    explainer = uig.Explainer(model, (BACKGROUND[0], None))
    with pytest.raises(ValueError, match="use_nested_tensor = False"):
        explainer((STEPS[:2], padding))
    model.encoder.use_nested_tensor = False
    assert_close(
        explainer((STEPS[:2], padding)).values[0][0], compute_inference_oracle(model, STEPS[0], padding[0]), 1e-4
    )
