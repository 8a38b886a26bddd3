"""Explains a torch network that reads numeric columns and an embedded category."""

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import unifiedig as uig


class Network(nn.Module):
    def __init__(self, n_numbers):
        super().__init__()
        self.embedding = nn.Embedding(2, 3)
        self.head = nn.Sequential(nn.Linear(n_numbers + 3, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def forward(self, numbers, sex):
        return self.head(torch.cat([numbers, self.embedding(sex)], dim=1))


table, progression = load_diabetes(return_X_y=True, as_frame=True)
sex = torch.tensor(table.pop("sex").to_numpy() > 0).long()
numbers = torch.tensor((table / table.std()).to_numpy(np.float32))
y = torch.tensor(progression.to_numpy(np.float32)) / 100

torch.manual_seed(0)
model = Network(numbers.shape[1])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(150):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(numbers, sex)[:, 0], y).backward()
    optimizer.step()

# Dropout is switched off for the call. The ids are integrated at their embedding.
explainer = uig.Explainer(model, background=(numbers[:50], sex[:50]))
explanation = explainer((numbers[50:150], sex[50:150]))

values = pd.DataFrame(np.column_stack(explanation.values), columns=[*table.columns, "sex"])
print(explanation)
print("Mean absolute attribution:")
print(values.abs().mean().sort_values(ascending=False).round(3).to_string())
