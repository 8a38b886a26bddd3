"""A scikit-learn perceptron on the wine data, explained on its centered class scores."""

from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unifiedig as uig

wine = load_wine(as_frame=True)
X, y = wine.data, wine.target_names[wine.target]
model = make_pipeline(StandardScaler(), MLPClassifier(activation="tanh", max_iter=500, random_state=0)).fit(X, y)
explainer = uig.Explainer(model, background=X)

explanation = explainer(X)
print(f"Values of shape {explanation.values.shape} by {explanation.method}")

print("\nWhat separates class_0 from class_1 in the first wine, in log-odds:")
print(explanation.contrast("class_0", "class_1").to_frame()[X.columns].iloc[0].nlargest(3).round(2).to_string())

predicted = explainer(X.tail(1), target="predicted")
print(f"\nWhy the last wine is {predicted.output_names[0]}:")
print(predicted.to_frame()[X.columns].iloc[0].nlargest(3).round(2).to_string())
