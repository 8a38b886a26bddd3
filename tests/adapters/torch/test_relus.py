"""ReLU derivative averaging in opaque modules, compared with quadrature on many nodes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unifiedig as uig

ROWS, BASELINES = np.split(np.random.default_rng(0).normal(size=(24, 12)).astype(np.float32), [4])


class NormalizedNetwork(nn.Module):
    """A network whose ReLU implementation is `activation`."""

    def __init__(self, activation=torch.relu, n_outputs=1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = nn.Linear(12, 48), nn.Linear(48, 48), nn.Linear(48, n_outputs)
        self.norm = nn.LayerNorm(48)
        self.activation = activation
        self.points = 0

    def forward(self, x):
        self.points += len(x)
        hidden = self.activation(self.first(x))
        return self.last(hidden + self.activation(self.second(self.norm(hidden))))


def explain_and_measure(model, background=BASELINES, **options):
    """Return the explanation, each row's relative error, and the number of points evaluated per path."""
    truth = uig.Explainer(model, background, n_steps=1000, **options)(ROWS).values.reshape(len(ROWS), -1)
    model.points = 0
    result = uig.Explainer(model, background, **options)(ROWS)
    errors = np.abs(result.values.reshape(truth.shape) - truth).sum(axis=1) / np.abs(truth).sum(axis=1)
    return result, errors, model.points / len(ROWS) / len(background)


WAYS = {
    "function": torch.relu,
    "module": nn.ReLU(),
    "in place": nn.ReLU(inplace=True),
    "flattened": lambda z: z.reshape(-1, 4).relu().reshape(z.shape),
    "checkpointed": lambda z: checkpoint(torch.relu, z, use_reentrant=False),
}


@pytest.mark.parametrize("activation", WAYS.values(), ids=WAYS)
def test_few_nodes_meet_tolerance_with_error_estimate(activation):
    result, errors, points = explain_and_measure(NormalizedNetwork(activation))
    assert errors.max() < 1.5e-3  # Bisection leaves twice this, in 70 points.
    assert points < 55
    assert errors.mean() / 2 < result.integration_error.mean() < 2 * errors.mean()


def apply_permuted_relu(z):
    order = torch.arange(len(z)).remainder(2).argsort(stable=True)
    return z[order].relu()[order.argsort()]


HIDDEN = {
    "transposed": lambda z: z.T.contiguous().relu().T,
    "shuffled": apply_permuted_relu,
    "by keyword": lambda z: torch.relu(input=z),
    "twice": lambda z: z.relu().relu(),
    "with other kinks": lambda z: z.relu().clamp(max=1),
}


@pytest.mark.parametrize("activation", HIDDEN.values(), ids=HIDDEN)
def test_relus_without_averaging_meet_tolerance(activation):
    result, errors, _ = explain_and_measure(NormalizedNetwork(activation))
    assert errors.max() < 6e-3
    assert errors.mean() < 2.5 * result.integration_error.mean()


@pytest.mark.parametrize("options", [{}, {"output_scale": "probability"}, {"standard_error": True}], ids=str)
def test_several_classes(options):
    assert (
        explain_and_measure(NormalizedNetwork(n_outputs=3), BASELINES[:3], output_kind="classification", **options)[
            1
        ].max()
        < 4e-3
    )


def test_peak_at_zero_baseline_falls_back_to_bisection():
    model = NormalizedNetwork()
    nn.init.zeros_(model.first.bias)
    result = uig.Explainer(model, 0)(ROWS)
    closer = uig.Explainer(model, 0, completeness_rtol=1e-4)(ROWS)
    assert np.abs(result.values - closer.values).sum() < 6e-3 * np.abs(closer.values).sum()
    assert np.abs(closer.completeness_error).max() < 1e-3


def test_row_does_not_depend_on_the_others():
    explainer = uig.Explainer(NormalizedNetwork(), BASELINES[:1])
    alone = [explainer(row).values[0] for row in ROWS]
    np.testing.assert_allclose(alone, explainer(ROWS).values, atol=1e-5)


def test_constant_zero_unit_gets_zero_attribution():
    model = uig.TorchModel(lambda x: (x[:, 0] - x[:, 1]).relu() + x[:, 2].relu().sin())
    values = uig.Explainer(model, np.zeros(3))(np.ones(3)).values
    np.testing.assert_allclose(values, [[0, 0, np.sin(1)]], atol=3e-3)


def test_compiled_module_is_explained_like_the_plain_one():
    model = NormalizedNetwork(torch.nn.functional.relu)
    compiled = uig.Explainer(torch.compile(model, backend="eager"), BASELINES)(ROWS).values
    plain = uig.Explainer(model, BASELINES)(ROWS).values
    assert np.abs(compiled - plain).sum() < 6e-3 * np.abs(plain).sum()


@pytest.mark.parametrize("cap", [5, 40])
def test_no_pass_exceeds_gradient_batch_size(cap):
    model, sizes = NormalizedNetwork(), []
    truth = uig.Explainer(model, BASELINES[:2], n_steps=1000)(ROWS).values
    model.first.register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    values = uig.Explainer(model, BASELINES[:2], gradient_batch_size=cap)(ROWS).values
    assert max(sizes) <= cap
    assert np.abs(values - truth).sum() < 6e-3 * np.abs(truth).sum()
