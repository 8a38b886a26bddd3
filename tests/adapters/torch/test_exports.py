"""Models from `torch.export` have the attributions of the eager model."""

import numpy as np
import pytest
import torch
from torch import nn

import unifiedig as uig
from tests.cases.networks import BACKGROUND, Custom, X, assert_close, build_mlp, compute_oracle, export_module
from tests.oracle import center_scores

IDS = torch.tensor([[1, 4], [3, 0]])


def build_lookup_model():
    """Return a model that sums the squares of its ids."""
    table = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None] ** 2)
    return Custom(lambda ids, table: table(ids).sum(1), table)


def test_final_softmax_is_removed():
    model = export_module(build_mlp(nn.Softmax(1), outputs=3))
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(build_mlp(outputs=3), then=center_scores))


def test_saturated_sigmoid_is_explained_on_its_logit():
    rows = np.float32([[30, 1], [2, -30]])
    values = uig.Explainer(export_module(nn.Sigmoid(), rows), 0)(rows).values
    assert_close(values, rows[..., None] * np.eye(2))


def test_relu_network_matches_quadrature():
    model = build_mlp(activation=nn.ReLU)
    assert_close(uig.Explainer(export_module(model), BACKGROUND)(X).values, compute_oracle(model, panels=100), 5e-3)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_static_batch_size_is_padded_and_split(batch_size):
    model = Custom(lambda x, inner: inner(x.view(len(x), 4)).squeeze(), build_mlp(nn.Softmax(1), outputs=3))
    program = torch.export.export(model, (torch.tensor(X[:batch_size]),))
    expected = compute_oracle(build_mlp(outputs=3), X[:2], BACKGROUND[:1], center_scores)
    for exported in (program, program.module()):
        assert_close(uig.Explainer(exported, BACKGROUND[:1])(X[:2]).values, expected)


def test_bounded_batch_size_is_respected():
    batch_axis = {0: torch.export.Dim("batch", min=3, max=8)}
    program = torch.export.export(build_mlp(), (torch.tensor(X),), dynamic_shapes=[batch_axis])
    assert_close(uig.Explainer(program, BACKGROUND)(X).values, compute_oracle(build_mlp()))


def test_ids_require_a_dynamic_batch_size():
    with pytest.raises(ValueError, match="dynamic_shapes"):
        uig.Explainer(torch.export.export(build_lookup_model(), (IDS,)), 0)(IDS)
    values = uig.Explainer(export_module(build_lookup_model(), IDS), 0)(IDS).values
    assert_close(values, IDS.numpy() ** 2)
