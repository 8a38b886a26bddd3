"""Selection of the public methods of a scikit-learn estimator against which its translation is verified."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.probabilities import create_probability_call
from unifiedig._ir import Options, Outputs, PublicCall, TableModel, TranslatedModel

#: Their `predict` prints progress or switches a network's mode. Their own adapters verify them.
_NETWORK_PACKAGES = frozenset({"keras", "skorch"})
_SILENT_SETTINGS = {"n_jobs": None, "verbose": 0}


def attach_public_calls(model: Any, translation: TranslatedModel, options: Options) -> TranslatedModel:
    """Return `translation` with the public methods of `model`, the user's outermost estimator, in its verifier."""
    if isinstance(translation, SchemalessModel):
        return replace(
            translation,
            build_model=lambda *columns: _attach_to_table_model(model, translation.build_model(*columns), options),
        )
    return _attach_to_table_model(model, translation, options) if isinstance(translation, TableModel) else translation


def _attach_to_table_model(model: Any, translation: TableModel, options: Options) -> TableModel:
    packages: set[str] = set()
    silent_model = _copy_silently(model, packages)
    if packages & _NETWORK_PACKAGES:
        return translation
    return translation.replace_verifier(public_calls=tuple(_find_calls(silent_model, translation.outputs, options)))


def _find_calls(model: Any, outputs: Outputs, options: Options) -> Iterator[PublicCall]:
    if outputs.kind == "regression":
        # An outlier detector's `predict` returns labels, and its `decision_function` is what is explained.
        method = "decision_function" if hasattr(model, "decision_function") else "predict"
        if options.output_scale != "margin" and hasattr(model, method):
            yield PublicCall(method, getattr(model, method), np.asarray)
        return
    if hasattr(model, "predict_proba"):
        yield create_probability_call(model.predict_proba, outputs)
    if hasattr(model, "decision_function") and outputs.kind.endswith("scores") and not options.needs_probabilities:
        yield PublicCall("decision_function", model.decision_function, np.asarray)


def _copy_silently(value: Any, packages: set[str]) -> Any:
    """Return `value` with each scikit-learn estimator in it shallowly copied, to predict silently on one thread.

    The package of each estimator found is added to `packages`.
    """
    if type(value) in (list, tuple):
        holds_estimators = bool(value) and (hasattr(value[-1], "fit") or type(value[-1]) in (list, tuple))
        return type(value)(_copy_silently(item, packages) for item in value) if holds_estimators else value
    if not hasattr(type(value), "fit"):
        return value

    packages.update(parent.__module__.partition(".")[0] for parent in type(value).__mro__)
    if not type(value).__module__.startswith(("sklearn.", "imblearn.")) or hasattr(value, "tree_"):
        return value
    duplicate = copy(value)
    state = vars(duplicate)
    for name, part in state.items():
        state[name] = _SILENT_SETTINGS[name] if name in _SILENT_SETTINGS else _copy_silently(part, packages)
    return duplicate
