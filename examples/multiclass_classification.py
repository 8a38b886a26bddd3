"""Three classes: centered scores, the margin between two classes, and each row's predicted class."""

import numpy as np
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import unifiedig as uig

data = load_iris(as_frame=True)
X, y = data.data, data.target_names[data.target]
model = LogisticRegression(max_iter=1000).fit(X, y)
explainer = uig.Explainer(model, X)
rows = X.iloc[[0, 70, 120]]

explanation = explainer(rows)
print(explanation)
np.testing.assert_allclose(explanation.values.sum(axis=2), 0, atol=1e-12)

print("Virginica rather than versicolor:")
print(explanation.contrast("virginica", "versicolor").to_frame(data=False).round(2).T)

print("The predicted class:")
print(explainer(rows, target="predicted").to_frame(data=False).round(2).T)
