"""Selects the parser for a transformer, and finds the input column that makes a transformer fail."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from unifiedig._adapters.sklearn.preprocessing import encoders, numeric
from unifiedig._adapters.sklearn.preprocessing.effects import FunctionEffect, Recoding
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, is_text_vectorizer
from unifiedig._inputs.columns import reject_entries, take_columns, to_float_matrix
from unifiedig._ir import ColumnError, Table, UnsupportedModelError
from unifiedig._ir.functions.columnwise import find_input_indices

_PARSERS: dict[str, Any] = encoders.PARSERS | numeric.PARSERS
#: A subclass that redefines one of these no longer computes what its parent's fitted attributes describe.
_TRANSFORM_METHODS = frozenset({"transform", "_transform", "inverse_transform"})


def get_parsed_class_name(transformer: BaseEstimator) -> str | None:
    """Return the name of the class in `_PARSERS` whose transform this transformer uses, or None."""
    for cls in type(transformer).__mro__:
        if cls.__module__.startswith("sklearn.") and cls.__name__ in _PARSERS:
            return cls.__name__
        if _TRANSFORM_METHODS & vars(cls).keys():
            break
    return None


def is_third_party(transformer: BaseEstimator) -> bool:
    """Return whether the transformer runs code from outside scikit-learn."""
    is_builtin = type(transformer).__module__.startswith("sklearn.")
    return not is_builtin or get_parsed_class_name(transformer) == "FunctionTransformer"


def parse_effect(transformer: BaseEstimator, column_count: int) -> Recoding | FunctionEffect | None:
    """Return the transformer's effect on its input columns, or None if its class or a setting is unsupported."""
    class_name = get_parsed_class_name(transformer)
    with suppress(UnsupportedModelError):
        return None if class_name is None else _PARSERS[class_name](transformer, column_count)
    return None


class OpaqueStepError(UnsupportedModelError):
    """A step cannot be parsed, so the pipeline must be evaluated along each path."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(f"The pipeline's {leaf} cannot be parsed.")
        self.leaf = leaf


def format_parse_mismatch(leaf: Leaf, reason: str) -> str:
    """Return the error message for a step whose behavior on real rows differs from its parsed form."""
    return (
        f"The pipeline has no exact solver, because its {leaf} {reason}. If that step treats each row on its own, "
        f"pass attribute_after={leaf.name!r} to attribute to its outputs, or pass the pipeline's predict as the "
        "model, with fallback='black_box'."
    )


def check_step_input(leaf: Leaf, effect: Recoding | FunctionEffect, table: Table) -> None:
    """Raise `ColumnError` for the column of `table` that made the step fail, if one did."""
    transformer = leaf.transformer
    if is_text_vectorizer(transformer):
        _require_known_values(
            table, 0, lambda value: isinstance(value, str | bytes), f"where {leaf} needs text; replace it."
        )
    elif hasattr(transformer, "categories_"):
        problem = f"a category that {leaf} was not fitted on; replace it, or refit the step with handle_unknown set."
        for j, categories in enumerate(transformer.categories_):
            _require_known_values(table, j, pd.Index(categories, object).__contains__, problem)
    elif getattr(transformer, "statistics_", np.zeros(0)).dtype != object:
        values = to_float_matrix(table, missing=True)
        if not get_tags(transformer).input_tags.allow_nan and getattr(transformer, "validate", True):
            reject_entries(
                values, np.isnan, f"holds a missing value (NaN), which {leaf} cannot take; impute or drop it."
            )
        if isinstance(effect, FunctionEffect):
            _require_finite_outputs(leaf, effect, values)


def _require_known_values(table: Table, column_index: int, is_known: Any, problem: str) -> None:
    for value in pd.unique(np.asarray(take_columns(table, column_index), object)):
        if not is_known(value):
            raise ColumnError(column_index, f"holds {value!r}, {problem}")


def _require_finite_outputs(leaf: Leaf, effect: FunctionEffect, values: Any) -> None:
    """Also call the step's function: a parsed function is constant outside its domain, where NumPy gives NaN."""
    with np.errstate(all="ignore"):
        is_undefined = np.isinf(effect.function(values))
        if getattr(leaf.transformer, "func", None) is not None:
            is_undefined |= np.isnan(leaf.transformer.func(values)) & ~np.isnan(values)
    if is_undefined.any():
        column_index = int(find_input_indices(effect.function)[is_undefined.any(axis=0).argmax()])
        raise ColumnError(column_index, f"holds a value for which {leaf} has no finite result; replace it.")
