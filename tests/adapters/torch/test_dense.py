"""Extraction of dense networks from modules, and their closed-form attributions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import unifiedig as uig
from tests.cases.networks import (
    BACKGROUND,
    Custom,
    X,
    assert_close,
    build_mlp,
    compute_oracle,
    export_module,
    make_opaque,
)
from tests.oracle import center_scores


@pytest.mark.parametrize(("activation", "depth"), [(nn.Tanh, 1), (nn.Sigmoid, 1), (nn.ReLU, 1), (nn.ReLU, 3)])
def test_sequential_dense_network_is_exact(activation, depth):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), build_mlp(activation=activation, depth=depth)).double()
    model(torch.tensor(3 * X + 1))
    explanation = uig.Explainer(model, BACKGROUND)(X)
    assert explanation.method.startswith("exact")
    assert explanation.max_abs_completeness_error < 1e-13
    assert_close(explanation.values, compute_oracle(model, panels=100), 1e-3 if activation is nn.ReLU else 1e-6)


SHIFT = torch.tensor([1.0, -2.0, 0.5, 3.0]).double()


@pytest.mark.parametrize(
    ("forward", "exact"),
    [
        (lambda x, a, b: b(F.relu(a(x.view(x.size(0), -1)), inplace=True)).squeeze(-1)[:, None], True),
        (lambda x, a, b: b(F.dropout(a(x.view(x.shape[0], -1)).relu_(), training=a.training)) * 2 - 1, True),
        (lambda x, a, b: b(F.gelu(a((x - SHIFT) / SHIFT))), True),
        (lambda x, a, b: b(F.leaky_relu(a(x), 0.3)), True),
        (lambda x, a, b: b(F.elu(a(x), 0.5)), True),
        (lambda x, a, b: b(F.silu(F.linear(x, a.weight / a.weight.norm()))), True),
        (lambda x, a, b: b(F.gelu(a(x), approximate="tanh")), False),
        (lambda x, a, b: b(torch.add(a(x).tanh(), 1, alpha=2)), False),
        (lambda x, a, b: b(a(SHIFT - x).tanh()), True),
        (lambda x, a, b: b(a(1 - x).tanh()), True),
        (lambda x, a, b: b(a(x).tanh() + a(x)), True),
        (lambda x, a, b: b(a(x * x).tanh()), False),
        (lambda x, a, b: b(a(x).tanh() if x.isfinite().all() else a(x)), False),
        (lambda x, a, b: b(a((x.view(-1, 2, 2) * SHIFT[:2]).flatten(1)).tanh()), False),
        (lambda x, a, b: b(a(x).softmax(1)), False),
        (lambda x, a, b: b(a(x).tanh()) - 2 * x[:, [3]] + x @ SHIFT[:, None], True),
        (lambda x, a, b: b(torch.cat([a(x)[:, :3].tanh(), x[:, 1:3], a(x)[:, 5:].relu()], dim=1)), True),
        (lambda x, a, b: b(a(torch.cat(x.chunk(2, 1)[::-1], 1)).relu()), True),
        (lambda x, a, b: b(torch.zeros(len(x), 8).double().add_(a(x)).sigmoid_()), True),
        (lambda x, a, b: b((h := a(x)).relu_() + h), True),
        (lambda x, a, b: b(((h := a(x)), h[:, :4].relu_())[0]), False),
        (lambda x, a, b: b(((h := a(x)).view(-1, 8), h.relu_())[0]), False),
        (lambda x, a, b: b(a(x).tanh() * a(x).sigmoid()), False),
        (lambda x, a, b: b(a(x).tanh() + x[:, :1]), False),
        (lambda x, a, b: b(torch.cat([x.tanh(), SHIFT.expand(len(x), 4)], 1)), False),
        (lambda x, a, b: b(a(SHIFT / (5 + x)).tanh()), False),
    ],
)
def test_only_dense_forward_is_translated(forward, exact):
    model = Custom(forward, *build_mlp(depth=1)[::2])
    explanation = uig.Explainer(model, BACKGROUND)(X)
    assert explanation.method.startswith("exact") == exact
    assert_close(explanation.values, compute_oracle(model, panels=100), 5e-3)


def test_dense_network_on_flattened_images_is_exact():
    model = nn.Sequential(nn.Flatten(), build_mlp(nn.LogSoftmax(1), outputs=3, depth=1))
    explanation = uig.Explainer(model, BACKGROUND.reshape(3, 1, 2, 2))(X.reshape(3, 1, 2, 2))
    assert explanation.method.startswith("exact")
    assert_close(explanation.values, compute_oracle(model, then=center_scores).reshape(3, 1, 2, 2, 3))


@pytest.mark.parametrize("index", [1, 3])
def test_exported_in_place_layer_is_part_of_model(index):
    layers = list(build_mlp(depth=1))
    example = np.ones((2, 8 if index == 1 else 1))
    plain, exported = (
        nn.Sequential(*layers[:index], layer, *layers[index:])
        for layer in (nn.ELU(), export_module(nn.ELU(inplace=True), example))
    )
    assert_close(uig.Explainer(exported, BACKGROUND)(X).values, compute_oracle(plain, panels=100), 1e-2)


def test_exported_branch_is_not_treated_as_constant():
    def build_model(branch):
        return Custom(lambda x, a, b, branch: b(a(x).tanh() + branch(a(x))), *build_mlp(depth=1)[::2], branch)

    model = build_model(export_module(nn.Softplus(), np.ones((2, 8))))
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(build_model(nn.Softplus())))


def build_branched_network(activations, links, outputs):
    """Return a network whose layers take the previous output, added to or concatenated with an earlier one."""

    def forward(x, first, last, *layers):
        made = [first(x)]
        for (narrowing, activation), (join, back) in zip(layers, links, strict=True):
            latest, earlier = made[-1], made[-1 - back % len(made)]
            made.append(
                activation(narrowing(torch.cat([latest, earlier], 1))) if join else earlier + activation(latest)
            )
        return last(made[-1])

    torch.manual_seed(len(links))
    layers = [
        nn.ModuleList([nn.Linear(12, 6), activation()]) for activation, _ in zip(3 * activations, links, strict=False)
    ]
    return Custom(forward, nn.Linear(4, 6), nn.Linear(6, outputs), *layers).double()


LINKS = st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=1, max_size=3)


@given(st.lists(st.sampled_from([nn.ReLU, nn.PReLU, lambda: nn.LeakyReLU(-2)]), min_size=1), LINKS, st.integers(1, 9))
def test_branched_piecewise_linear_network_is_exact(activations, links, outputs):
    model, options = build_branched_network(activations, links, outputs), {"output_kind": "regression"}
    explanation = uig.Explainer(model, BACKGROUND, **options)(3 * X)
    assert explanation.method.startswith("exact")
    assert explanation.max_abs_completeness_error < 1e-12
    assert_close(explanation.values, uig.Explainer(model, BACKGROUND, n_steps=2000, **options)(3 * X).values, 1e-3)


@given(st.lists(st.sampled_from([nn.Tanh, nn.Sigmoid]), min_size=1), LINKS, st.sampled_from([3, 8]))
def test_branched_smooth_network_matches_oracle(activations, links, outputs):
    model = build_branched_network(activations, links, outputs)
    assert_close(
        uig.Explainer(model, BACKGROUND, output_kind="classification")(3 * X).values,
        compute_oracle(model, 3 * X, then=center_scores),
    )


def test_loss_on_a_leaky_residual_network_is_exact():
    model, y = build_branched_network([nn.LeakyReLU], [(False, 0), (True, 0), (False, 1)], 1), [0.5, -1.0, 2.0]
    explanation = uig.LossExplainer(model, BACKGROUND)(3 * X, y)
    assert explanation.method == "exact piecewise-linear integration"
    assert_close(
        explanation.values, uig.LossExplainer(make_opaque(model), BACKGROUND, n_steps=2000)(3 * X, y).values, 1e-3
    )


def test_wide_skip_connection_does_not_become_a_full_matrix():
    model = Custom(lambda x, last: last(x + x.tanh()), nn.Linear(200_000, 1).double())
    rows = np.random.default_rng(0).normal(size=(1, 200_000))
    truth = (rows + np.tanh(rows)) * model.layers[0].weight.detach().numpy()
    assert_close(uig.Explainer(model, 0)(rows).values, truth)
