"""A random forest returns only probabilities, so its log-odds are explained, with a minimum probability."""

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import unifiedig as uig

X_train, X_test, y_train, _ = train_test_split(*load_breast_cancer(return_X_y=True, as_frame=True), random_state=0)
model = RandomForestClassifier(random_state=0).fit(X_train, y_train)

# Where all the trees agree, one class has probability zero and the log-odds are infinite.
try:
    uig.Explainer(model, X_train[:50])(X_test)
except ValueError as error:
    print(error)

# The floor is part of what is explained, so see how much it matters. One vote in a hundred is 0.01.
importances = {
    floor: abs(uig.Explainer(model, X_train[:50], probability_floor=floor)(X_test).values).mean(axis=0)
    for floor in (5e-3, 1e-6)
}
print("\nMean absolute attribution to the log-odds, by floor:")
print(pd.DataFrame(importances, index=X_test.columns).nlargest(6, 5e-3).round(3))
