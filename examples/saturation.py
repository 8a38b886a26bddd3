"""Where a model saturates, its gradient hides the deciding feature. Integrated Gradients finds it.

The output depends strongly on the dose until it saturates, and weakly and linearly on the temperature.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn

import unifiedig as uig


class Response(nn.Module):
    def forward(self, x):
        return 10 * torch.tanh(x[:, 0]) + 0.1 * x[:, 1]


model = Response()
x = torch.tensor([[6.0, 2.0]], dtype=torch.float64, requires_grad=True)
training_data = np.random.default_rng(0).uniform([0, 0], [2, 3], size=(500, 2))
gradient = torch.autograd.grad(model(x).sum(), x)[0].numpy()[0]
row = x.detach().numpy()[0]

for name, baseline in {"zero": np.zeros(2), "mean": training_data.mean(axis=0)}.items():
    explanation = uig.Explainer(model, baseline)(row)
    methods = {
        "gradient": gradient,
        "gradient x (input - baseline)": gradient * (row - baseline),
        "integrated gradients": explanation.values[0],
    }
    table = pd.DataFrame(methods, index=["dose", "temperature"]).T
    table["sum"] = table.sum(axis=1)
    change = model(x).item() - explanation.base_values[0]
    print(f"From the {name} baseline the output rises by {change:.3f}:\n{table.round(3)}\n")
