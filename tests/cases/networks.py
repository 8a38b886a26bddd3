"""Small torch models and the checks that their tests share."""

import copy

import numpy as np
import torch
from torch import nn

from tests.oracle import compute_smooth_oracle

X, BACKGROUND = np.random.default_rng(0).normal(size=(2, 3, 4))


class Custom(nn.Module):
    """Any ``forward``."""

    def __init__(self, forward, *layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(x, *self.layers)


def build_mlp(*after, outputs=1, activation=nn.Tanh, depth=2):
    torch.manual_seed(0)
    hidden = [layer for k in range(depth) for layer in (nn.Linear(8 if k else 4, 8), activation())]
    return nn.Sequential(*hidden, nn.Linear(8, outputs), *after).double()


def make_opaque(model):
    """The same function in a form that no closed form reads."""
    return Custom(lambda x, inner: inner(x.flip(1).flip(1)), model)


def compute_oracle(model, X=X, background=BACKGROUND, then=lambda y: y[:, 0], **settings):
    model = copy.deepcopy(model).double().eval()
    return compute_smooth_oracle(lambda x: then(model(torch.tensor(x)).detach().numpy()), X, background, **settings)


def assert_close(values, truth, rtol=1e-6):
    assert values.shape == truth.shape
    assert np.abs(values - truth).sum() <= rtol * np.abs(truth).sum()


def export_module(model, example=X):
    """Return the module of `model` exported with a dynamic batch size."""
    batch_axis = {0: torch.export.Dim("batch")}
    return torch.export.export(model, (torch.as_tensor(example),), dynamic_shapes=[batch_axis]).module()
