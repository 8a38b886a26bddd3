"""Backgrounds from CBaseline: observed rows, weighted so that their mean output is one that you choose."""

import numpy as np
from cbaseline import background
from sklearn.datasets import load_diabetes, make_classification
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

import unifiedig as uig

X, y = load_diabetes(return_X_y=True)
regressor = GradientBoostingRegressor(random_state=0).fit(X, y)
predictions = regressor.predict(X)
neutral = background(predictions=predictions, f0=predictions.mean(), features=X, weighting="calibrated")
explanation = uig.Explainer(regressor, neutral)(X[:5])
print(f"{len(neutral.rows)} baselines with a mean prediction of {explanation.base_values[0]:.1f}")
np.testing.assert_allclose(explanation.base_values, predictions.mean())

# One background serves all classes, built from their centered scores.
X, y = make_classification(1000, 6, n_informative=4, n_classes=3, random_state=0)
classifier = LogisticRegression().fit(X, y)
scores = classifier.decision_function(X)
centered = scores - scores.mean(axis=1, keepdims=True)
neutral = background(predictions=centered, f0=centered.mean(axis=0), features=X, weighting="calibrated")
explanation = uig.Explainer(classifier, neutral)(X[:5])
print(explanation)
np.testing.assert_allclose(explanation.base_values[0], centered.mean(axis=0), atol=1e-6)
