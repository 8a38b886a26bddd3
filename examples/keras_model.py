"""A Keras classifier of the breast cancer data. It runs on any backend; KERAS_BACKEND picks one."""

import keras
from sklearn.datasets import load_breast_cancer

import unifiedig as uig

X, benign = load_breast_cancer(return_X_y=True, as_frame=True)
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((X.shape[1],)),
        keras.layers.Normalization(mean=X.mean().to_numpy(), variance=X.var().to_numpy()),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(16, activation="relu"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy")
model.fit(X.to_numpy(), benign.to_numpy(), epochs=10, verbose=0)

# The final sigmoid is dropped, so the values are in log-odds of a benign tumor.
explanation = uig.Explainer(model, background=X[::5])(X[:20])

print(f"Method: {explanation.method}; largest completeness error: {explanation.max_abs_completeness_error:.0e}")
print(explanation.to_frame()[X.columns].iloc[0].nsmallest(5).round(2).to_string())
