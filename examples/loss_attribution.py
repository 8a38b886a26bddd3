"""Which features lower the error on held-out rows, and which only add noise."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import train_test_split

import unifiedig as uig

X, y = load_diabetes(return_X_y=True, as_frame=True)
X["noise"] = np.random.default_rng(0).normal(size=len(X))
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=1)
model = GradientBoostingRegressor(random_state=0).fit(X_train, y_train)

explanation = uig.LossExplainer(model, X_train[:100], direction="loss_reduction")(X_test, y_test)
print("Reduction in mean squared error by each feature:")
print(pd.Series(explanation.values.mean(axis=0), explanation.feature_names).sort_values(ascending=False).round())

loss = explanation.base_values - explanation.values.sum(axis=1)
np.testing.assert_allclose(loss, (model.predict(X_test) - y_test) ** 2, atol=1e-6)
