"""AdaBoostRegressor takes a median of trees, which has no exact solver. A grid search finds its discontinuities."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.ensemble import AdaBoostRegressor

import unifiedig as uig

X, y = load_diabetes(return_X_y=True, as_frame=True)
model = AdaBoostRegressor(n_estimators=20, random_state=0).fit(X, y)


def explain_on_grid(grid_size):
    return uig.Explainer(model, X[:8], fallback="tree_numeric", tree_grid_size=grid_size)(X[8:12])


explanation = explain_on_grid(1024)
print(explanation.method)
print(explanation.to_frame()[X.columns].round(1))

# A region narrower than one interval leaves no completeness error. Only a finer grid shows it.
finer = explain_on_grid(8192)
change = np.abs(finer.values - explanation.values).sum() / np.abs(finer.values).sum()
print(f"\nA grid eight times finer changes the values by {change:.2%}.")
