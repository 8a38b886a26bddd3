"""Recovers a classifier's labels from the names that statsmodels gives the columns of its outcome."""

import ast
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._adapters.statsmodels.formulas import find_column_names, get_specification

#: A formula names the indicator column of a category ``factor[category]``.
_INDICATOR_NAME = re.compile(r"(?P<factor>.+)\[(?P<category>[^\]]*)\]")


def read_binary_labels(model: Any) -> tuple[Any, Any]:
    """Return the negative and the positive label. `predict` returns the probability of the positive one.

    A formula encodes a boolean or text outcome as two indicator columns, and a binomial family takes the first column
    as the successes. The positive label is then the first category, such as False.
    """
    names = model.endog_names
    if get_specification(model) is None or isinstance(names, str) or len(names) != 2:
        return 0, 1
    first, second = map(_INDICATOR_NAME.fullmatch, names)
    if not (first and second and first["factor"] == second["factor"]):
        return 0, 1

    frame = getattr(model.data, "frame", None)
    columns = find_column_names(first["factor"], frame.columns) if isinstance(frame, pd.DataFrame) else ()
    values = pd.DataFrame(frame)[min(columns)] if len(columns) == 1 else ()
    positive, negative = _match_labels([first["category"], second["category"]], values)
    return negative, positive


def read_multinomial_labels(model: Any) -> tuple[Any, ...]:
    """Return the labels of an `MNLogit`, in the order of the columns of `predict`."""
    outcome = model.data.orig_endog
    values = () if outcome is None else np.ravel(np.asarray(outcome))
    return _match_labels([str(name) for name in model._ynames_map.values()], values)


def _match_labels(names: list[str], values: Iterable[Any]) -> tuple[Any, ...]:
    """Return the one of `values` that each name spells, or else the name as a Python literal."""
    by_name = {str(value): value for value in pd.Series(values).drop_duplicates().tolist()}
    return tuple(by_name[name] if name in by_name else _parse_literal(name) for name in names)


def _parse_literal(name: str) -> Any:
    try:
        value = ast.literal_eval(name)
    except (SyntaxError, ValueError):
        return name
    return value if isinstance(value, int | float) else name
