"""Custom transformers: user-defined functions and classes, and transformers from other libraries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import unwrap
from typing import Any

from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._adapters.sklearn.preprocessing.formula import trace_formula
from unifiedig._adapters.sklearn.preprocessing.formula_check import FormulaCheck
from unifiedig._adapters.sklearn.preprocessing.lineage import Lineage, Node
from unifiedig._adapters.sklearn.preprocessing.parsers import get_parsed_class_name, is_third_party
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, Parallel, Part, Sequential, list_leaves
from unifiedig._inputs.steps.row_independence import RowCheck, RowDependenceError, RowIndependenceCheck
from unifiedig._inputs.steps.rows import Rows, concatenate_rows, sample_rows

_ROW_DEPENDENCE_HINT = (
    "Let the step learn what it needs from the training data in its fit, as StandardScaler and OneHotEncoder do, or "
    "explain the rest of the pipeline on that step's output."
)


def parse_formula(leaf: Leaf, before: Lineage, node: Node) -> tuple[Lineage, FormulaCheck] | None:
    """Return the output lineage of an arithmetic step and its check, or None if the step is opaque.

    `before` is the step's input, and `node` computes its actual output.
    """
    before = replace(before, names=get_feature_names(leaf.transformer) or before.names)
    after = trace_formula(_get_transform_function(leaf.transformer), before, leaf)
    if after is None or leaf.output_count not in (None, len(after.columns)):
        return None
    check = FormulaCheck(leaf, before, after, node)
    return None if check.fails_on_random_rows() else (replace(after, node=node), check)


def _get_transform_function(transformer: BaseEstimator) -> Callable[[Any], Any]:
    if get_parsed_class_name(transformer) == "FunctionTransformer":
        return partial(transformer.func, **transformer.kw_args or {})
    # A copy, since `transform` may store what it is given.
    return lambda table: unwrap(type(transformer).transform)(copy(transformer), table)


def list_third_party_steps(part: Part) -> list[Leaf]:
    return [leaf for leaf in list_leaves(part) if is_third_party(leaf.transformer)]


def list_custom_steps(part: Part) -> list[Leaf]:
    """Return the steps from outside scikit-learn or, if there are none, those of its own that have no parser."""
    return list_third_party_steps(part) or [
        leaf for leaf in list_leaves(part) if not get_parsed_class_name(leaf.transformer)
    ]


def bind_step_check(part: Part, output_count: int | None, background: Rows) -> RowCheck:
    """Return the check that the custom steps in `part` transform each row of a table independently.

    `output_count` is the number of output columns of `part` in training, if known.
    """
    custom_steps = list_custom_steps(part)
    if not custom_steps:
        return lambda table: None
    baselines = sample_rows(background)
    with _map_error_to_step(part, lambda: baselines):
        check_all_steps = _build_row_check(part, " or ".join(map(str, custom_steps)), output_count).bind(baselines)

    def check_table(table: Rows) -> None:
        with _map_error_to_step(part, lambda: concatenate_rows(baselines, sample_rows(table))):
            check_all_steps(table)

    return check_table


@contextmanager
def _map_error_to_step(part: Part, get_rows: Callable[[], Rows]) -> Iterator[None]:
    """Replace an error by a `RowDependenceError` that names the first row-dependent step of `part`, if there is one.

    A later step may fail because an earlier step's output depends on the batch, which `get_rows` returns.
    """
    try:
        yield
    except (ValueError, KeyError):
        if dependence_error := _find_dependence_error(part, get_rows()):
            raise dependence_error from None
        raise


def _find_dependence_error(part: Part, table: Rows) -> RowDependenceError | None:
    custom_steps = list_custom_steps(part)
    try:
        for leaf, inputs in _iter_step_inputs(part, table):
            if leaf in custom_steps:
                _build_row_check(leaf, str(leaf), leaf.output_count).bind(inputs)(inputs)
    except RowDependenceError as error:
        return error
    except (ValueError, KeyError):
        return None
    return None


def _build_row_check(part: Part, name: str, output_count: int | None) -> RowIndependenceCheck:
    subject = f"The pipeline's {name}"
    return RowIndependenceCheck(part.transform, subject, _ROW_DEPENDENCE_HINT, output_count, may_extrapolate=True)


def _iter_step_inputs(part: Part, data: Rows) -> Iterator[tuple[Leaf, Rows]]:
    """Yield each step of `part` with its input."""
    if isinstance(part, Sequential):
        for member in part.parts:
            yield from _iter_step_inputs(member, data)
            data = member.transform(data)
    elif isinstance(part, Parallel):
        for branch in part.branches:
            yield from _iter_step_inputs(branch.part, branch.select_inputs(data))
    else:
        yield part, data
