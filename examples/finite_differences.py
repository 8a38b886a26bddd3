"""A Gaussian process with a Matérn kernel has no exact solver, so it is explained from its predictions alone."""

from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import unifiedig as uig

X, y = load_diabetes(return_X_y=True, as_frame=True)
model = GaussianProcessRegressor(Matern(0.3, nu=2.5), alpha=0.5, normalize_y=True, optimizer=None).fit(X[:300], y[:300])

explanation = uig.Explainer(model, background=X[:20], fallback="finite_difference")(X[300:305])

print(explanation.to_frame()[X.columns].round(1).to_string())
print(f"Largest completeness error: {explanation.max_abs_completeness_error:.0e}")
