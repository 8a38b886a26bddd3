"""Traces a pipeline's steps to obtain the lineage of its output and the nodes that compute it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unifiedig._adapters.sklearn.preprocessing import custom
from unifiedig._adapters.sklearn.preprocessing.effects import FunctionEffect, Recoding
from unifiedig._adapters.sklearn.preprocessing.lineage import (
    MULTIPLE_SOURCES,
    Lineage,
    Node,
    NodeCache,
    concatenate_lineages,
)
from unifiedig._adapters.sklearn.preprocessing.parsers import OpaqueStepError, check_step_input, parse_effect
from unifiedig._adapters.sklearn.preprocessing.step_tree import Branch, Leaf, Part, Sequential, to_step_table
from unifiedig._ir import Array, ColumnError

_STEP_ERRORS = (ValueError, TypeError, AttributeError, FloatingPointError)

#: Raises if a step's behavior on a table, whose intermediate results the cache holds, differs from its parsed form.
type StepCheck = Callable[[NodeCache], None]


class _ListedStep(NamedTuple):
    leaf: Leaf
    effect: Recoding | FunctionEffect
    before: Lineage
    after: Lineage


class PipelineTrace:
    def __init__(self, part: Part, start: Lineage, transform: Callable[[Any], Any]) -> None:
        """`transform` is the user's own call of all the steps in `part`."""
        self._listed_steps: list[_ListedStep] = []
        #: Each maps the background's intermediate results to the check of one step.
        self._check_binders: list[Callable[[NodeCache], StepCheck]] = []
        self._start = start
        self._transform = transform
        #: Custom steps that read one feature, with its index. They are encoders unless that feature is numeric.
        self.encoders: list[tuple[Leaf, int]] = []
        self.output = self._trace_part(part, start)

    def _trace_part(self, part: Part, before: Lineage) -> Lineage:
        if isinstance(part, Sequential):
            for member in part.parts:
                before = self._trace_part(member, before)
            return before

        def compute_result(cache: NodeCache) -> Any:
            return part.transform(cache[before.node])

        if not isinstance(part, Leaf):
            return concatenate_lineages(
                [self._trace_branch(branch, before) for branch in part.branches], compute_result
            )
        for parse_leaf in (self._parse_listed_step, self._parse_formula, self._parse_feature_encoder):
            if after := parse_leaf(part, before, compute_result):
                return after
        raise OpaqueStepError(part)

    # Each parser takes the lineage `before` a step and the `node` of its result, and returns the lineage after it.

    def _parse_listed_step(self, leaf: Leaf, before: Lineage, node: Node) -> Lineage | None:
        """Parse one of scikit-learn's transformers from its fitted attributes."""
        effect = parse_effect(leaf.transformer, len(before.columns))
        if effect is None:
            return None
        after = before.apply_effect(effect, leaf, node)
        self._listed_steps.append(_ListedStep(leaf, effect, before, after))
        if isinstance(effect, FunctionEffect) and effect.is_normalizing and after.nonlinear:
            self._check_binders.append(lambda background: partial(_require_nonzero_rows, leaf, before))
        return after

    def _parse_formula(self, leaf: Leaf, before: Lineage, node: Node) -> Lineage | None:
        """Parse a custom step that consists of arithmetic and column selections."""
        parsed = custom.parse_formula(leaf, before, node)
        if parsed is None:
            return None
        after, check = parsed
        self._check_binders.append(check.bind)
        return after

    def _parse_feature_encoder(self, leaf: Leaf, before: Lineage, node: Node) -> Lineage | None:
        """Parse any step that reads one feature as its encoder: text, dates and categories are not interpolated."""
        source = int(before.columns["source"][0])
        if leaf.output_count is None or source == MULTIPLE_SOURCES or (before.columns["source"] != source).any():
            return None
        self._check_binders.append(partial(_bind_independence_check, leaf, before))
        if not before.columns["categorical"].all():
            self.encoders.append((leaf, source))
        encoding = Recoding(np.zeros(leaf.output_count, int), 0.0, categorical=True)
        return before.apply_recoding(encoding, node).replace_names(None)

    def _trace_branch(self, branch: Branch, before: Lineage) -> Lineage:
        inputs = before
        if branch.columns is not None:
            indices = np.atleast_1d(branch.columns)
            inputs = before.take_columns(indices, lambda cache: branch.select_inputs(cache[before.node]))
        after = self._trace_part(branch.part, inputs)
        if branch.weight is None:
            return after
        weighting = Recoding(np.arange(len(after.columns)), branch.weight)
        return after.apply_recoding(weighting, lambda cache: branch.apply_weight(cache[after.node]))

    @property
    def has_checks(self) -> bool:
        return bool(self._check_binders)

    def bind_checks(self, background: Any) -> list[StepCheck]:
        """Return the checks that `run_steps` applies to the user's tables."""
        cache = NodeCache({self._start.node: background})
        try:
            with np.errstate(all="ignore"):
                return [bind_check(cache) for bind_check in self._check_binders]
        except _STEP_ERRORS:
            self._raise_column_error(NodeCache({self._start.node: background}))
            raise

    def run_steps(self, data: Any, checks: Sequence[StepCheck] = ()) -> NodeCache:
        """Compute the output by the user's own call. A single step runs again only if its result is requested."""
        cache = NodeCache({self._start.node: data})
        has_failed = False
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                cache[self.output.node] = self._transform(data)
        except _STEP_ERRORS:
            self._raise_column_error(cache)
            has_failed = True
        for check in checks:
            check(cache)
        if has_failed:
            # No check named the step at fault, so the call fails again, or it only had to warn.
            cache[self.output.node] = self._transform(data)
        return cache

    def _raise_column_error(self, cache: NodeCache) -> None:
        """Raise an error that names the user's column, if one made a step fail."""
        for leaf, effect, before, after in self._listed_steps:
            if _can_evaluate(cache, before) and not _can_evaluate(cache, after):
                try:
                    check_step_input(leaf, effect, to_step_table(cache[before.node]))
                except ColumnError as error:
                    raise before.map_error_to_column(error) from None

    def find_imputed(self, cache: NodeCache, row_count: int) -> Array | None:
        """Return the mask (rows, features) of the numeric entries that are imputed, or None if there are none."""
        is_imputed = np.zeros((row_count, len(self._start.columns)), bool)
        for mask_node, sources in self.output.imputer_masks:
            row, column = np.nonzero(cache[mask_node])
            is_imputed[row, sources[column]] = True
        return is_imputed if is_imputed.any() else None


def _bind_independence_check(leaf: Leaf, before: Lineage, background: NodeCache) -> StepCheck:
    check_rows = custom.bind_step_check(leaf, leaf.output_count, background[before.node])
    return lambda cache: check_rows(cache[before.node])


def _can_evaluate(cache: NodeCache, lineage: Lineage) -> bool:
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            cache[lineage.node]
    except _STEP_ERRORS:
        return False
    return True


def _require_nonzero_rows(leaf: Leaf, before: Lineage, cache: NodeCache) -> None:
    """Reject all-zero rows, where a normalizing step has a discontinuity that no gradient accounts for."""
    if not abs(before.get_numbers(cache)).sum(axis=1).all():
        raise ValueError(
            f"A row of X or the background reaches the pipeline's {leaf} as all zeros, where it has no direction and "
            f"the model is discontinuous. Use other rows, or attribute_after={leaf.name!r}."
        )
