"""The modules before `attribute_after` run only at the endpoints, unless their outputs bypass that layer."""

import numpy as np
import pytest
import torch
from captum.attr import LayerIntegratedGradients
from torch import nn

import unifiedig as uig


class Encoder(nn.Module):
    """Stores an intermediate result in an attribute."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, x):
        self.stored = self.linear(x)
        return self.stored.tanh()


class Model(nn.Module):
    def __init__(self, connection):
        super().__init__()
        self.connection = connection
        self.encoder = Encoder()
        self.activation = nn.Tanh()
        self.layer = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        encoded = self.encoder(x)
        if self.connection == "in-place":
            encoded = (encoded * 1 if encoded.requires_grad else encoded).mul_(2)
        hidden = self.activation(self.layer(self.activation(encoded)))
        if self.connection == "residual":
            hidden = hidden * encoded
        elif self.connection == "attribute":
            hidden = hidden * self.encoder.stored
        elif self.connection == "mask":
            hidden = hidden * (encoded != self.encoder.linear.bias.tanh())
        return self.head(hidden)


def make_case(connection):
    torch.manual_seed(0)
    X = torch.randn(4, 3)
    X[1] = 0
    return Model(connection), X, torch.full((1, 3), 0.5)


@pytest.mark.parametrize("connection", ["none", "in-place"])
def test_earlier_modules_do_not_run_at_quadrature_nodes(connection):
    model, X, baseline = make_case(connection)
    expected = LayerIntegratedGradients(model, model.layer).attribute(X, baseline.expand_as(X)).detach()
    row_counts = []
    model.encoder.register_forward_hook(lambda _, args, output: row_counts.append(len(output)))

    values = uig.Explainer(model, baseline, attribute_after="layer", n_steps=100)(X).values
    np.testing.assert_allclose(values, expected, atol=1e-5)
    assert sum(row_counts) <= 3 * len(X)


@pytest.mark.parametrize("connection", ["residual", "attribute", "mask"])
def test_a_bypass_keeps_the_value_of_the_row(connection):
    model, X, baseline = make_case(connection)
    values = uig.Explainer(model, baseline, attribute_after="layer")(X).values

    with torch.no_grad():
        start, end = (model.layer(model.encoder(rows).tanh()) for rows in (baseline, X))
        encoded = model.encoder(X)
        factors = {"residual": encoded, "attribute": model.encoder.stored, "mask": (X != 0).any(1, keepdim=True)}
        expected = (end.tanh() - start.tanh()) * factors[connection] * model.head.weight
    np.testing.assert_allclose(values, expected, atol=1e-5)
