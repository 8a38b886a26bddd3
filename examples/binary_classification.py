"""A logistic regression, explained on the log-odds of its positive class."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unifiedig as uig

data = load_breast_cancer(as_frame=True)
X, y = data.data, data.target_names[data.target]
model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)

explanation = uig.Explainer(model, X)(X.iloc[0])
print(f"Largest attributions to the log-odds of {explanation.output_names[0]!r}:")
print(pd.Series(explanation.values[0], explanation.feature_names).sort_values(key=abs, ascending=False).head())

log_odds = explanation.base_values + explanation.values.sum(axis=1)
np.testing.assert_allclose(expit(log_odds), model.predict_proba(X[:1])[:, 1])
