"""Detects that a translated model was refitted, reconfigured or edited in place.

Networks are inspected again at each call, and a user's own code is checked by its outputs (see `rowwise`).
"""

import zlib
from collections import UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from inspect import signature
from itertools import count
from math import ceil
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from unifiedig._ir import Array

#: The classes of these packages set none of their public attributes when they predict.
_LIBRARIES = frozenset({"sklearn", "imblearn", "scipy"})
#: Inheriting from these modules does not make a custom estimator a library class.
_BASE_MODULES = ("sklearn.base", "sklearn.utils.")
#: Attributes that no prediction depends on.
_IGNORED_ATTRIBUTES = frozenset({"n_jobs", "verbose", "memory", "cv_results_"})
#: A booster's state, in addition to its fitted attributes. Its other attributes include caches.
_BOOSTER_ATTRIBUTES = frozenset({"_Booster", "_object", "best_iteration", "missing"})
_SCALARS = (str, int, float, np.generic, type(None), type)

#: Nominal costs, about a microsecond per unit: of one check, and of each item, byte, sparse matrix or tree it reads.
_CHECK_COST = 1.0
_ITEM_COST = 0.03
_BYTE_COST = 3e-4
_SPARSE_COST = 50.0
_LIGHTGBM_TREE_COST = 60.0
#: The total cost of the checks that run at every call. It covers a small model, and the top levels of a large one.
_SHALLOW_BUDGET = 100.0
#: The mean cost per call of the remaining checks, in a long series of calls.
_DEEP_BUDGET = 20.0


class _Check(NamedTuple):
    """A comparison of one object with its state at translation."""

    is_unchanged: Callable[[], bool]
    cost: float
    #: The objects that it refers to.
    children: Iterable[Any] = ()


class _Component(NamedTuple):
    depth: int
    #: The class name of the estimator that the object belongs to.
    owner: str
    check: _Check


class MutationDetector:
    """Compares a model with its state at translation, breadth first, so that replaced parts are detected at once."""

    def __init__(self) -> None:
        #: Keeps each object alive, so that its id is not reused.
        self._visited: dict[int, Any] = {}
        self._components: list[_Component] = []
        self._schedule: _Schedule | None = None

    def add(self, model: Any) -> None:
        """Record the state of `model` and of the objects that it refers to."""
        queue = deque([(model, type(model).__name__, 0)])
        while queue:
            target, owner, depth = queue.popleft()
            if id(target) in self._visited:
                continue
            owner = type(target).__name__ if hasattr(type(target), "fit") else owner
            for check in _create_checks(target, is_model=target is model):
                self._visited[id(target)] = target
                self._components.append(_Component(depth, owner, check))
                queue.extend((part, owner, depth + 1) for part in check.children if not isinstance(part, _SCALARS))
        self._schedule = None

    def check(self) -> None:
        """Raise `RuntimeError` if one of the checks that are due at this call finds a change."""
        self._schedule = self._schedule or _Schedule(self._components)
        self._schedule.run_checks()


class _Schedule:
    """Decides from the number of calls alone which checks run.

    Reading every leaf of a large forest costs more than explaining a row. Such deep checks run at calls 1, 2, 4, 8, ...
    and at a fixed interval. In between, the completeness check detects any edit that changes a prediction for X.
    """

    def __init__(self, components: list[_Component]) -> None:
        self._shallow: list[_Component] = []
        self._deep: list[_Component] = []
        shallow_cost = 0.0
        for component in sorted(components, key=lambda component: component.depth):
            if shallow_cost + component.check.cost <= _SHALLOW_BUDGET:
                self._shallow.append(component)
                shallow_cost += component.check.cost
            else:
                self._deep.append(component)
        deep_cost = sum(component.check.cost for component in self._deep)
        self._interval = max(1, ceil(deep_cost / _DEEP_BUDGET))
        self._call_numbers = count(1)
        self._has_changed = False

    def run_checks(self) -> None:
        _require_unchanged(self._shallow)
        call_number = next(self._call_numbers)
        if self._has_changed or call_number.bit_count() == 1 or call_number % self._interval == 0:
            try:
                _require_unchanged(self._deep)
            except RuntimeError:
                self._has_changed = True  # Repeating the call must not succeed.
                raise


def _require_unchanged(components: list[_Component]) -> None:
    for _, owner, check in components:
        if not check.is_unchanged():
            raise RuntimeError(
                f"The {owner} was refitted or changed after this explainer was built. Build a new explainer."
            )


def _create_checks(target: Any, is_model: bool) -> Iterator[_Check]:
    cls: type = type(target)
    if isinstance(target, np.ndarray) and not target.dtype.hasobject:
        yield _create_value_check(lambda: _compute_checksum(target), target.nbytes * _BYTE_COST)
    elif isinstance(target, np.ndarray):
        yield _create_identity_check(lambda: target.ravel().tolist() if target.dtype == object else ())
    elif sparse.issparse(target):
        # SciPy may sort the entries in place at any time.
        yield _create_value_check(
            lambda: _compute_checksum(np.sort(target.tocoo().data)), target.nnz * _ITEM_COST + _SPARSE_COST
        )
    elif isinstance(target, dict):
        yield _create_identity_check(target.values)
    elif isinstance(target, list | tuple):
        yield _create_identity_check(lambda: target)
    elif isinstance(target, UserList):
        yield _create_identity_check(lambda: target.data)
    elif native := _find_native_checks(cls):
        yield from native(target)
        yield from _create_attribute_checks(target, _is_model_state)
    elif _is_library(cls):
        yield from _create_attribute_checks(target, _affects_predictions)
    elif hasattr(cls, "fit") and (is_model or hasattr(target, "_Booster")):
        yield from _create_attribute_checks(target, _is_model_state)


@lru_cache
def _is_library(cls: type) -> bool:
    modules = (parent.__module__ for parent in cls.__mro__)
    return any(module.partition(".")[0] in _LIBRARIES and not module.startswith(_BASE_MODULES) for module in modules)


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _affects_predictions(name: str) -> bool:
    return name not in _IGNORED_ATTRIBUTES


def _is_model_state(name: str) -> bool:
    return name in _BOOSTER_ATTRIBUTES or _is_fitted_attribute(name)


def _compute_checksum(array: Array) -> int:
    return zlib.crc32(np.asarray(array).ravel("K").view(np.uint8).data)


def _create_value_check(read: Callable[[], object], cost: float = 0.0) -> _Check:
    snapshot = read()
    return _Check(lambda: read() == snapshot, _CHECK_COST + cost)


def _create_identity_check(read: Callable[[], Collection[Any]]) -> _Check:
    snapshot = list(read())

    def is_unchanged() -> bool:
        current = read()
        return len(current) == len(snapshot) and all(map(is_, current, snapshot))

    return _Check(is_unchanged, _CHECK_COST + _ITEM_COST * len(snapshot), snapshot)


def _create_attribute_checks(target: Any, is_relevant: Callable[[str], bool]) -> Iterator[_Check]:
    state = getattr(target, "__dict__", {})
    cls: type = type(target)
    attributes = _classify_attributes(cls, tuple(state), is_relevant)
    non_scalar = [name for name in attributes.tracked if not isinstance(state[name], _SCALARS)]
    children = [
        state[name] for name in non_scalar if name not in attributes.templates or not _contains_estimator(state[name])
    ]
    if attributes.tracked:
        yield _create_identity_check(lambda: list(map(vars(target).get, attributes.fixed)))._replace(children=children)


class _Attributes(NamedTuple):
    #: Attributes whose values must not be mutated.
    tracked: list[str]
    #: Attributes that must not be reassigned either. `predict` itself may reassign private ones.
    fixed: list[str]
    #: Constructor parameters. An estimator stored in one is cloned before fitting, so it may change.
    templates: set[str]


@lru_cache
def _classify_attributes(cls: type, names: tuple[str, ...], is_relevant: Callable[[str], bool]) -> _Attributes:
    tracked = list(filter(is_relevant, names))
    fixed = [name for name in tracked if name in _BOOSTER_ATTRIBUTES or not name.startswith("_")]
    fits_copies = hasattr(cls, "get_params") and any(map(_is_fitted_attribute, names))
    return _Attributes(tracked, fixed, set(signature(cls).parameters if fits_copies else ()))


def _contains_estimator(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_contains_estimator, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "fit")


# Objects whose state lies in compiled code


def _create_sklearn_tree_checks(tree: Any) -> Iterator[_Check]:
    def read() -> tuple[int, int]:
        state = tree.__getstate__()
        return _compute_checksum(state["nodes"]), _compute_checksum(state["values"])

    yield _create_value_check(
        read, 2 * _CHECK_COST + (tree.__getstate__()["nodes"].nbytes + tree.value.nbytes) * _BYTE_COST
    )


def _create_xgboost_checks(booster: Any) -> Iterator[_Check]:
    """Check the round counts. XGBoost cannot edit single leaves, and replaced trees change the predictions."""
    yield _create_value_check(lambda: (booster.num_boosted_rounds(), booster.attr("best_iteration")))


def _create_lightgbm_checks(booster: Any) -> Iterator[_Check]:
    def hash_trees() -> int:
        return hash(booster.model_to_string().partition("end of trees")[0])

    yield _create_value_check(booster.num_trees)
    yield _create_value_check(hash_trees, booster.num_trees() * _LIGHTGBM_TREE_COST)


def _create_catboost_checks(model: Any) -> Iterator[_Check]:
    if model.is_fitted():
        yield _create_value_check(lambda: (model.tree_count_, model.get_scale_and_bias()))
        yield _create_value_check(
            lambda: _compute_checksum(model.get_leaf_values()), model.get_leaf_values().nbytes * _BYTE_COST
        )


_NATIVE_CHECKS = {
    ("sklearn", "Tree"): _create_sklearn_tree_checks,
    ("xgboost", "Booster"): _create_xgboost_checks,
    ("lightgbm", "Booster"): _create_lightgbm_checks,
    ("catboost", "CatBoost"): _create_catboost_checks,
}


@lru_cache
def _find_native_checks(cls: type) -> Callable[[Any], Iterator[_Check]] | None:
    keys = ((parent.__module__.partition(".")[0], parent.__name__) for parent in cls.__mro__)
    return next((_NATIVE_CHECKS[key] for key in keys if key in _NATIVE_CHECKS), None)
