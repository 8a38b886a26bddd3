"""Small explanations that together call every kernel with every signature. Each runs once in a process."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from unifiedig._explainer import Explainer, LossExplainer
from unifiedig._ir import EPS32, EPS64, Array, Function, Matrix, Options, Paths, Pullback
from unifiedig._ir.device import Device, DeviceFunction
from unifiedig._ir.function import as_differentiable
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import RELU, TANH, Elementwise
from unifiedig._ir.interpolation import interpolate_points
from unifiedig._solvers.quadrature.solver import build_quadrature_solver
from unifiedig._solvers.trees.linked.packets.forest import FOREST_PLAYER_CODES

_RNG = np.random.default_rng(0)
_X = _RNG.normal(size=(24, 3))
_Y = _X[:, 0] * _X[:, 1] + _X[:, 2]
_CLASSES = np.arange(len(_X)) % 3
_OPTIONS: dict[str, Any] = {"check_completeness": False, "progress": False, "n_jobs": 1}


def _explain(model: Any, baseline_count: int = 4, **options: Any) -> None:
    Explainer(model, _X[:baseline_count], **_OPTIONS, **options)(_X[-2:])


@cache
def compile_shared_kernels() -> None:
    interpolate_points(_X, _X, np.arange(1), np.zeros(1))
    _explain(LinearRegression().fit(_X, _Y), standard_error=True)
    classifier = LogisticRegression().fit(_X, _CLASSES)
    LossExplainer(classifier, _X[:2], loss="log_loss", **_OPTIONS)(_X[-2:], _CLASSES[-2:])


@cache
def compile_tree_kernels() -> None:
    tree = DecisionTreeRegressor(random_state=0).fit(_X, _Y)
    _explain(tree)
    Explainer(GradientBoostingClassifier(n_estimators=20, random_state=0).fit(_X, _CLASSES), _X, **_OPTIONS)(_X)
    Explainer(tree, _X, categorical_features="all", **_OPTIONS)(np.tile(_X, (4, 1)))
    Explainer(tree, _X[:2], **_OPTIONS).compute_interactions(_X[-2:])
    for labels in _CLASSES > 0, _CLASSES:
        _explain(GradientBoostingClassifier(n_estimators=2, random_state=0).fit(_X, labels), output_scale="probability")

    # All columns that differ tie. The rows' ties are enumerated, sampled, and too large for a packet.
    column_count = len(FOREST_PLAYER_CODES) + 1
    X = np.eye(2 * column_count, column_count)
    booster = GradientBoostingClassifier(n_estimators=column_count, max_depth=1, learning_rate=1, random_state=0)
    booster.fit(X, X.any(axis=1))
    tie_sizes = np.array([2, column_count - 1, column_count])
    rows = (np.arange(column_count) < tie_sizes[:, None]).astype(float)
    Explainer(booster, 0, output_scale="probability", **_OPTIONS)(rows)
    _explain(CalibratedClassifierCV(GradientBoostingClassifier(n_estimators=2, random_state=0), cv=2).fit(_X, _CLASSES))


@cache
def compile_oblivious_tree_kernels() -> None:
    X = pd.DataFrame({"number": _X[:, 0], "first": _CLASSES, "second": np.arange(len(_X)) % 4})
    settings = {"one_hot_max_size": 1, "thread_count": 1, "allow_writing_files": False, "verbose": False}
    booster = import_module("catboost").CatBoostClassifier(8, depth=3, cat_features=["first", "second"], **settings)
    booster.fit(X, (X["first"] == 0) | (X["second"] == 0))
    for output_scale in "auto", "probability":
        Explainer(booster, X[:6], output_scale=output_scale, **_OPTIONS)(X[-6:])
    Explainer(booster, X, **_OPTIONS)(X)
    booster = import_module("catboost").CatBoostClassifier(2, depth=2, **settings)
    calibrated = CalibratedClassifierCV(booster, cv=2).fit(_X, _Y > 0)
    Explainer(calibrated, _X[:6], categorical_features="all", **_OPTIONS)(_X[-6:])


class _DenseNetwork(DeviceFunction):
    """Stands in for a framework's network with the precision `eps`."""

    batch_size = 64

    def __init__(self, function: Function, eps: float) -> None:
        self.dense_equivalent = function
        self._function = as_differentiable(function)
        self.n_inputs = function.n_inputs
        self.n_outputs = function.n_outputs
        self.has_kinks = function.has_kinks
        self.eps = eps
        self.device = Device()

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        return self._function.pullback(x, row)


@cache
def compile_smooth_kernels() -> None:
    for activation, layer_sizes in ("tanh", (4,)), ("relu", (4, 4)):
        network = MLPRegressor(hidden_layer_sizes=layer_sizes, activation=activation, max_iter=1, random_state=0)
        network.fit(_X, _Y)
        _explain(network)
        _explain(network, baseline_count=1)
    _explain(SVR().fit(_X, _Y))
    _explain(LogisticRegression().fit(_X, _CLASSES), output_scale="probability")

    size = _X.shape[1]
    layer = Affine(_X[:size])
    paths = Paths(_X[-2:], _X[:2], np.full(2, 0.5), np.arange(2))
    for scalar_function in TANH, RELU:
        nonlinearity = Elementwise(scalar_function, size)
        function = chain(layer, nonlinearity, layer, nonlinearity, layer)
        for eps in EPS32, EPS64:
            build_quadrature_solver(_DenseNetwork(function, eps), Options()).attribute(paths)


def _rank_columns(X: Array) -> Array:
    return np.sort(np.asarray(X), axis=1)


@cache
def compile_opaque_kernels() -> None:
    tree = DecisionTreeRegressor(max_depth=3, random_state=0).fit(_X, _Y)
    _explain(tree.predict, 1, fallback="black_box")
    _explain(tree.predict, 1, fallback="tree_numeric")
    for estimator in LinearRegression(), tree:
        _explain(make_pipeline(FunctionTransformer(_rank_columns), estimator).fit(_X, _Y), 1)
