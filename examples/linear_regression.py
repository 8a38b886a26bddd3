"""A ridge regression, whose values are each slope times the distance from the background's mean."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import unifiedig as uig

X, y = load_diabetes(return_X_y=True, as_frame=True)
model = Ridge(alpha=0.1).fit(X, y)

explanation = uig.Explainer(model, X)(X[:3])
print(explanation.to_frame(data=False).round(1).T)
np.testing.assert_allclose(explanation.values, (X[:3] - X.mean()) * model.coef_)
