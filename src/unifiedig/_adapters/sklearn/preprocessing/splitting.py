"""Splits a pipeline in two after the step that `attribute_after` names."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._adapters.sklearn.preprocessing.parsers import get_parsed_class_name, parse_effect
from unifiedig._adapters.sklearn.preprocessing.step_tree import (
    Branch,
    Leaf,
    Parallel,
    Part,
    Sequential,
    list_transformers,
)
from unifiedig._ir import to_dense
from unifiedig._ir.functions.combine import make_slices

Names = Sequence[str] | None


def contains_step(part: Part, name: str) -> bool:
    return name == part.name or name.startswith(part.name + "__")


def split_pipeline(part: Part, name: str) -> tuple[Part, Part]:
    """Return the steps up to and including `name`, and those after it. Sibling branches go in the first part."""
    if part.name == name or isinstance(part, Leaf):
        return part, Sequential(part.name)
    if isinstance(part, Sequential):
        index = next(index for index, member in enumerate(part.parts) if contains_step(member, name))
        before, after = split_pipeline(part.parts[index], name)
        head = Sequential(part.name, (*part.parts[:index], before))
        tail = Sequential(part.name, (after, *part.parts[index + 1 :]))
        return head, tail
    index = next(index for index, branch in enumerate(part.branches) if contains_step(branch.part, name))
    before, after = split_pipeline(part.branches[index].part, name)
    if not list_transformers(after):
        return part, Sequential(part.name)
    return _split_branch(part, index, before, after)


def _split_branch(part: Parallel, index: int, before: Part, after: Part) -> tuple[Part, Part]:
    """Split `part`, whose branch `index` consists of `before` followed by `after`."""
    branches = list(part.branches)
    branches[index] = Branch(before, branches[index].columns)
    first = Parallel(part.name, tuple(branches), sparse=False if part.sparse is False else None)
    next_transformer = list_transformers(after)[0]
    fallback_names = {index: _get_input_names(next_transformer, None)}
    names = _get_branch_names(first, _get_input_names(part.transformer, None), fallback_names)
    if names is None:
        raise ValueError(
            f"A sibling of step {before.name!r} does not name its outputs, so the columns of {part.name!r} cannot "
            f"be assigned to its branches. Give it a get_feature_names_out method, or pass "
            f"attribute_after={part.name!r}."
        )
    columns = [list(range(span.start, span.stop)) for span in make_slices(list(map(len, names)))]
    later_branches = [
        Branch(Sequential(branch.part.name), span) for branch, span in zip(branches, columns, strict=True)
    ]
    takes_sparse = get_tags(next_transformer).input_tags.sparse
    branch_class = Branch if takes_sparse else _DenseBranch
    later_branches[index] = branch_class(after, columns[index], part.branches[index].weight)
    named = _NamedParallel(part.name, first.branches, sparse=first.sparse, names=tuple(np.concatenate(names)))
    return named, Parallel(part.name, tuple(later_branches), sparse=part.sparse)


@dataclass(frozen=True)
class _NamedParallel(Parallel):
    names: tuple[str, ...] = ()


class _DenseBranch(Branch):
    """A branch that requires dense input, which concatenation with sparse branches has made sparse."""

    def select_inputs(self, data: Any) -> Any:
        return to_dense(super().select_inputs(data))


def get_output_names(part: Part, input_names: Names) -> Names:
    """Return the names of the output columns of `part`, or None if a step does not provide them."""
    if isinstance(part, _NamedParallel):
        return part.names
    if isinstance(part, Sequential):
        for member in part.parts:
            input_names = get_output_names(member, input_names)
        return input_names
    input_names = _get_input_names(part.transformer, input_names)
    with suppress(AttributeError, ValueError):
        return part.transformer.get_feature_names_out(input_names)
    if isinstance(part, Parallel):
        names = _get_branch_names(part, input_names, {})
        return None if names is None else list(np.concatenate(names))
    effect = None if input_names is None else parse_effect(part.transformer, len(input_names))
    return input_names if effect and get_parsed_class_name(part.transformer) == "FunctionTransformer" else None


def _get_input_names(transformer: BaseEstimator, input_names: Names) -> Names:
    column_count = getattr(transformer, "n_features_in_", None)
    default_names = None if column_count is None else [f"x{j}" for j in range(column_count)]
    return get_feature_names(transformer) or (default_names if input_names is None else input_names)


def _get_branch_names(part: Parallel, input_names: Names, fallback: dict[int, Names]) -> list[list[str]] | None:
    """Return each branch's output names, or else its entry in `fallback`; None if a branch has neither."""
    result = []
    for index, branch in enumerate(part.branches):
        branch_inputs = input_names
        if input_names is not None and branch.columns is not None:
            branch_inputs = [input_names[j] for j in np.atleast_1d(branch.columns)]
        names = get_output_names(branch.part, branch_inputs)
        names = fallback.get(index) if names is None else names
        if names is None:
            return None
        result.append([f"{branch.part.name.rpartition('__')[2]}__{name}" for name in names])
    return result
