"""A scikit-learn perceptron on the diabetes data. Its ReLU layers are integrated exactly, between their breakpoints."""

from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unifiedig as uig

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
network = MLPRegressor(hidden_layer_sizes=(32, 16), alpha=3, max_iter=500, random_state=0)
model = TransformedTargetRegressor(make_pipeline(StandardScaler(), network), transformer=StandardScaler())
model.fit(X_train, y_train)

explanation = uig.Explainer(model, background=X_train[:100])(X_test)

print(f"R² on held-out rows: {model.score(X_test, y_test):.2f}")
print(f"Method: {explanation.method}; largest completeness error: {explanation.max_abs_completeness_error:.0e}")
print("Mean absolute attribution:")
print(explanation.to_frame()[X.columns].abs().mean().nlargest(5).round(1).to_string())
