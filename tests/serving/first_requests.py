"""Prints, as JSON, the kernels that requests compile after `load_explainer`. It must run in a new process.

The cases are ordered so that each group of kernels is first loaded for the model that needs it.
"""

import json
import pkgutil
import sys
import warnings
from importlib import import_module

import catboost
import lightgbm
import numpy as np
import pandas as pd
import torch
import xgboost
from numba.core.dispatcher import Dispatcher
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig

RNG = np.random.default_rng(1)
X = np.column_stack([RNG.normal(size=(120, 2)), RNG.integers(2, size=(120, 16))])
SCORE = X[:, 0] * X[:, 1] + X[:, 2:].sum(axis=1) - 8
CLASSES = np.digitize(SCORE, [-1, 1])
FRAME = pd.DataFrame({"x": X[:, 0], "town": RNG.choice(list("abcdef"), 120), "flag": X[:, 2], "other": X[:, 3]})
PROBABILITY = {"output_scale": "probability"}
TREE_MODELS = lightgbm.LGBMModel, xgboost.XGBModel, catboost.CatBoost, RandomForestClassifier


def find_kernels():
    """Return the cached dispatchers of the package by qualified name."""
    kernels = {}
    for package in "_ir", "_solvers", "_engine":
        root = import_module(f"unifiedig.{package}")
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            for value in vars(import_module(module.name)).values():
                if isinstance(value, Dispatcher) and value.stats.cache_path:
                    kernels[f"{value.__module__}.{value.__name__}"] = value
    return kernels


def create_network(activation, dtype):
    layers = [torch.nn.Linear(18, 8), activation(), torch.nn.Linear(8, 8), activation(), torch.nn.Linear(8, 1)]
    return torch.nn.Sequential(*layers).to(dtype)


def iter_cases():
    """Yield a model, its data and the explainer's options."""
    booster = lightgbm.LGBMClassifier(n_estimators=20, min_child_samples=3, verbose=-1).fit(X, SCORE > 0)
    forest = RandomForestClassifier(3, random_state=0).fit(X, CLASSES)
    logistic = LogisticRegression().fit(X, CLASSES)
    yield Ridge().fit(X, SCORE), sparse.csr_array(X), {"standard_error": True}
    yield booster, X, {}
    yield booster, X, {"missing_values": 1}
    yield booster, X, {"categorical_features": "all"}
    yield forest, X, PROBABILITY
    categorical_frame = FRAME.astype({"town": "category"})
    for options in {}, PROBABILITY:
        model = xgboost.XGBClassifier(n_estimators=20, enable_categorical=True, n_jobs=1)
        yield model.fit(categorical_frame, SCORE > 0), categorical_frame, options
    yield booster, X.astype(np.float32), PROBABILITY | {"standard_error": True}
    yield booster, X, {"loss": "log_loss"}
    yield forest, X, {"output_scale": "log_probability", "probability_floor": 0.01}
    yield lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(X, CLASSES), X, PROBABILITY
    settings = {"cat_features": ["town"], "verbose": False, "allow_writing_files": False, "thread_count": 1}
    for labels, options in (CLASSES, PROBABILITY), (FRAME["town"] < "c", {}):
        yield catboost.CatBoostClassifier(15, **settings).fit(FRAME, labels), FRAME, options
    yield logistic, np.asfortranarray(X), PROBABILITY
    yield logistic, X, {"loss": "log_loss"}
    yield logistic, X, PROBABILITY | {"missing_values": {2: 1}}
    yield SVC().fit(X, SCORE > 0), X, {}
    for activation, sizes in ("logistic", (5,)), ("relu", (5, 5)), ("tanh", (5, 5)):
        network = MLPClassifier(hidden_layer_sizes=sizes, activation=activation, max_iter=2, random_state=0)
        yield network.fit(X, CLASSES), X, {}
        yield network, X, PROBABILITY | {"standard_error": True}
    for dtype in torch.float32, torch.float64:
        for activation in torch.nn.Tanh, torch.nn.Hardswish:
            yield create_network(activation, dtype), X, {}
    yield (
        VotingClassifier([("forest", forest), ("linear", logistic)], voting="soft").fit(X, CLASSES),
        X,
        {"loss": "log_loss"},
    )
    yield CalibratedClassifierCV(booster, method="isotonic", cv=2).fit(X, SCORE > 0), X, PROBABILITY
    yield make_pipeline(PCA(2), forest).fit(X, CLASSES), X, {"loss": "log_loss", "probability_floor": 0.01}
    yield make_pipeline(FunctionTransformer(np.sort), booster).fit(X[:, :3], SCORE > 0), X[:, :3], PROBABILITY
    tree = DecisionTreeRegressor(max_depth=3).fit(X[:, :3], SCORE)
    for fallback in "black_box", "tree_numeric":
        yield tree.predict, X[:, :3], {"fallback": fallback}
    yield lambda rows: np.tanh(rows.sum(axis=1)), X[:, :3], {"fallback": "finite_difference"}


def main(path):
    kernels = find_kernels()
    compiled_by_requests = []
    for model, data, options in iter_cases():
        has_loss = "loss" in options
        (uig.LossExplainer if has_loss else uig.Explainer)(model, data[:5], **options).save(path)
        explainer = uig.load_explainer(path, model)
        counts = {name: len(kernel.signatures) for name, kernel in kernels.items()}
        # The number of paths decides which tree kernel runs.
        row_counts = (1, 3, data.shape[0]) if isinstance(model, TREE_MODELS) else (1, 3)
        for rows in (data[-row_count:] for row_count in row_counts):
            explainer(rows, *([model.classes_[[0] * rows.shape[0]]] if has_loss else []))
        if isinstance(model, lightgbm.LGBMClassifier) and not options:
            explainer.compute_interactions(data[10:11])
        compiled_by_requests += [
            f"{name} for {type(model).__name__} with {options}: {kernel.signatures[-1]}"
            for name, kernel in kernels.items()
            if len(kernel.signatures) > counts[name]
        ]
    uig.compile_kernels()
    unused = [name.rpartition(".")[2] for name, kernel in kernels.items() if not kernel.signatures]
    print(json.dumps({"compiled_by_requests": compiled_by_requests, "unused": unused}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
