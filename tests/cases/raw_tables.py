"""A small raw table, and the checks that pipelines and wrappers share."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import unifiedig as uig
from tests.oracle import compute_smooth_oracle, compute_step_oracle

NUMERIC_COLUMNS = ["size", "age", "rooms"]
TEXT_COLUMNS = ["town", "kind"]


def make_houses(n=300, has_missing=True):
    """Return a frame of skewed, continuous, integer and text columns, and a price that depends on all of them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(1, 0.6, n),
            "town": rng.choice(["Ash", "Bay", "Cove", "Dale"], n),
            "age": rng.uniform(1, 9, n),
            "kind": rng.choice(["flat", "house"], n),
            "rooms": rng.integers(1, 6, n),
        }
    )
    price = (
        np.log(frame["size"]) * (1 + (frame.town == "Bay")) + np.sin(frame.age) + frame.rooms * (frame.kind == "flat")
    )
    if has_missing:
        frame.loc[1::5, "age"] = np.nan
        frame.loc[2::7, "town"] = np.nan
    return frame, price.to_numpy() + 0.1 * rng.normal(size=n) + 3


def make_numeric_houses():
    frame, price = make_houses(has_missing=False)
    return frame[NUMERIC_COLUMNS].to_numpy(float), price


def make_grades(price, n_classes):
    return np.array(["cheap", "dear", "fair"])[pd.qcut(price, n_classes, labels=False)]


def build_booster():
    return GradientBoostingRegressor(n_estimators=8, random_state=0)


class CustomTransformer(TransformerMixin, BaseEstimator):
    """A typical custom transformer, which does not record its input columns."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        self.latest = X
        return self.function(X)


def build_default_steps(*functions, encoder=None, **options):
    numbers = [("fill", SimpleImputer(add_indicator=True)), *functions, ("scale", StandardScaler())]
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    return ColumnTransformer([("num", Pipeline(numbers), NUMERIC_COLUMNS), ("cat", encoder, TEXT_COLUMNS)], **options)


def explain_sample(model, X, **options):
    """Explain four rows against three baselines, which gives paths with 0, 1 and 2 missing endpoints."""
    return uig.Explainer(model, X[5:8], **options)(X[:4])


def check_steps(model, X, predict=None, atol=1e-8, **oracle):
    explanation = explain_sample(model, X)
    expected = compute_step_oracle(predict or model.predict, X[:4], X[5:8], **oracle)
    assert_allclose(explanation.values, expected, atol=atol)
    assert explanation.method.startswith("exact")


def check_smooth(model, X, predict=None, atol=1e-5, panels=8):
    explanation = explain_sample(model, X)
    expected = compute_smooth_oracle(predict or model.predict, X[:4], X[5:8], panels=panels)
    assert_allclose(explanation.values, expected, atol=atol)
    return explanation


def assert_near(values, expected, rtol):
    """Assert that each row's relative L1 error is within `rtol`."""
    error, norm = (np.abs(part).reshape(len(values), -1).sum(axis=1) for part in (values - expected, expected))
    assert (error <= rtol * norm).all(), error / norm


def compute_encoded_oracle(model, X, predict=None):
    """Integrate between the first step's outputs, and sum over the outputs that are named after each input column."""
    encoded = model[0].transform(X[:8])
    encoded = encoded.toarray() if sparse.issparse(encoded) else np.asarray(encoded)
    values = compute_smooth_oracle(predict or model[1:].predict, encoded[:4], encoded[5:8], panels=4)
    is_derived_from = np.array([[column in name for column in X] for name in model[0].get_feature_names_out()])
    return np.einsum("nc...,cf->nf...", values, is_derived_from)


def compute_polyline_oracle(transform, predict, X):
    """Integrate along each path's image under a column-wise `transform`. Its jumps are subdivided too."""
    times = np.r_[0, np.linspace(1e-6, 1 - 1e-6, 1502), 1][:, None]
    values = np.zeros((4, X.shape[1]))
    for row, baseline in np.ndindex(4, 3):
        vertices = transform(np.where(times == 1, X[row], X[5 + baseline] + times * (X[row] - X[5 + baseline])))
        steps = np.diff(vertices, axis=0)
        counts = 1 + (100 * np.abs(steps).max(axis=1)).astype(int)
        steps = (steps / counts[:, None]).repeat(counts, axis=0)
        midpoints = vertices[0] + steps.cumsum(axis=0) - steps / 2
        for feature, axis in enumerate(np.eye(X.shape[1])):
            half_steps = axis * steps / 2
            values[row, feature] += (predict(midpoints + half_steps) - predict(midpoints - half_steps)).sum() / 3
    return values


def compute_stepwise_oracle(predict, X, steps=4000):
    """Follow each path in small steps, one column at a time and in both orders. Handles jumps and slopes."""
    feature_count = X.shape[1]
    values = 0
    for order in (np.arange(feature_count), np.arange(feature_count)[::-1]):
        moves = np.tile(np.eye(feature_count)[order], (steps, 1))
        times = np.r_[np.zeros((1, feature_count)), moves.cumsum(axis=0)] / steps
        points = X[5:8, None] + times * (X[:4, None] - X[5:8])[:, :, None]
        outputs = predict(points.reshape(-1, feature_count))
        increments = np.diff(outputs.reshape(4, 3, -1, *outputs.shape[1:]), axis=2)
        values = values + np.einsum("rbs...,sf->rf...", increments, moves) / 6
    return values
