"""Follows columns through a pipeline: where each comes from, and how it moves along a path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from unifiedig._adapters.sklearn.preprocessing.effects import FunctionEffect, Recoding, TrajectoryKind
from unifiedig._adapters.sklearn.preprocessing.parsers import OpaqueStepError
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, to_step_table
from unifiedig._inputs.columns import take_columns, to_float_matrix
from unifiedig._inputs.compose import concatenate_points
from unifiedig._ir import Array, ColumnError, Function, Matrix, Points, Table, to_dense
from unifiedig._ir.functions import scalar_functions
from unifiedig._ir.functions.affine import Identity, make_scaling, make_selection
from unifiedig._ir.functions.columnwise import (
    SEARCH_BOUND,
    Columnwise,
    compute_directions,
    compute_limits,
    find_input_indices,
    find_preimage,
    find_unique_targets,
)
from unifiedig._ir.functions.combine import chain, concat

#: Computes something from the user's table, such as a step's result. ``cache[node]`` does so at most once.
type Node = Callable[["NodeCache"], Any]


class NodeCache(dict[Node, Any]):
    def __missing__(self, node: Node) -> Any:
        self[node] = node(self)
        return self[node]


def create_preset_node() -> Node:
    """Return a node that computes nothing: its value must be stored in each `NodeCache` before it is read."""
    return lambda cache: None


#: The source of a column that is made from several.
MULTIPLE_SOURCES = -1
_COLUMN_DTYPE = np.dtype([
    ("source", int),  # a column index in the user's table
    ("categorical", bool),
    ("trajectory_kind", int),
    ("nonlinear_step", object),  # the last step that set the trajectory kind
    ("slope", float),  # a straight column is slope * source + shift, unless the slope is zero
    ("shift", float),
])  # fmt: skip


class LinearInputs(NamedTuple):
    """Straight columns, as the endpoints of paths, and a function of them."""

    columns: Array
    node: Node
    function: Function

    def append_function(self, function: Function) -> "LinearInputs":
        return self._replace(function=chain(self.function, function))


@dataclass(frozen=True)
class Lineage:
    """The columns at one stage of a pipeline."""

    columns: Array
    #: Their values, as the library computes them.
    node: Node
    #: Gives the columns that are not straight, in order.
    nonlinear: LinearInputs | None = None
    #: Known only until a library's transformer has run.
    names: tuple[str, ...] | None = None
    #: A user's function cast them to single precision on the way here.
    is_float32: bool = False
    #: For each imputer on the way here: the node of its mask of missing numbers, and the source of each column of it.
    imputer_masks: tuple[tuple[Node, Array], ...] = ()

    @property
    def is_nonlinear(self) -> Array:
        return self.columns["trajectory_kind"] != TrajectoryKind.STRAIGHT

    def take_columns(self, indices: Any, node: Node) -> Self:
        """Return the columns `indices`, with their values at `node`."""
        names = self.names and tuple(self.names[index] for index in indices)
        nonlinear = self._select_nonlinear(indices)
        return replace(self, columns=self.columns[indices], node=node, nonlinear=nonlinear, names=names)

    def _select_nonlinear(self, indices: Any) -> LinearInputs | None:
        """Return `nonlinear` restricted to the columns `indices`; None if those are all straight."""
        outputs = (np.cumsum(self.is_nonlinear) - 1)[indices][self.is_nonlinear[indices]]
        if self.nonlinear is None or not len(outputs):
            return None
        return self.nonlinear.append_function(make_selection(outputs, self.nonlinear.function.n_outputs))

    def replace_names(self, names: tuple[str, ...] | None) -> Self:
        return replace(self, names=names)

    def select_columns(self, indices: Array) -> Self:
        if np.array_equal(indices, np.arange(len(self.columns))):
            return self
        return self.take_columns(indices, lambda cache: take_columns(cache[self.get_table], indices))

    def to_linear_inputs(self) -> LinearInputs:
        """Return all columns as a function of straight ones."""
        if self.nonlinear is None:
            return LinearInputs(self.columns, self.get_numbers, Identity(len(self.columns)))
        straight = np.flatnonzero(~self.is_nonlinear)
        if not len(straight):
            return self.nonlinear
        order = np.argsort(np.r_[np.flatnonzero(self.is_nonlinear), straight])
        straight_inputs = self.select_columns(straight).to_linear_inputs()
        return _concatenate_linear_inputs([self.nonlinear, straight_inputs]).append_function(
            make_selection(order, len(order))
        )

    def get_table(self, cache: NodeCache) -> Table:
        return to_step_table(cache[self.node])

    def get_numbers(self, cache: NodeCache) -> Matrix:
        try:
            return to_float_matrix(cache[self.get_table], missing=True)
        except ColumnError as error:
            raise self.map_error_to_column(error) from None

    def map_error_to_column(self, error: ColumnError) -> ValueError:
        """Return `error` with the index of the pipeline's input column that caused it."""
        column = self.columns[error.column_index]
        if column["source"] == MULTIPLE_SOURCES:
            return ValueError(f"A column made by the pipeline's {column['nonlinear_step']} {error.problem}")
        return ColumnError(int(column["source"]), error.problem)

    def apply_effect(self, effect: Recoding | FunctionEffect, leaf: Leaf, node: Node) -> Self:
        if isinstance(effect, Recoding):
            return self.apply_recoding(effect, node).replace_names(None)
        return self.apply_function(effect, leaf, node).replace_names(None)

    def apply_recoding(self, recoding: Recoding, node: Node) -> Self:
        columns = self.columns[recoding.parents]
        slope, shift = (np.broadcast_to(field, len(columns)) for field in (recoding.slope, recoding.shift))
        reject_nonlinear_columns(columns[(slope == 0) & (columns["source"] == MULTIPLE_SOURCES)])
        if recoding.find_missing:
            # An imputed value has no unique preimage under a linear combination or a non-monotone function.
            reject_nonlinear_columns(columns[columns["trajectory_kind"] > TrajectoryKind.MONOTONE])
        columns["trajectory_kind"][slope == 0] = TrajectoryKind.STRAIGHT
        columns["categorical"] |= recoding.categorical
        columns["shift"] = slope * columns["shift"] + shift
        columns["slope"] *= slope

        is_nonlinear = columns["trajectory_kind"] != TrajectoryKind.STRAIGHT
        if nonlinear := self._select_nonlinear(recoding.parents[is_nonlinear]):
            scaling = make_scaling(slope[is_nonlinear], shift[is_nonlinear], is_nonlinear.sum())
            nonlinear = nonlinear.append_function(scaling)
        imputer_masks = self.imputer_masks + self._build_imputer_masks(recoding)
        result = replace(self, columns=columns, node=node, nonlinear=nonlinear, imputer_masks=imputer_masks)
        return result._invert_imputed_values() if nonlinear and recoding.find_missing else result

    def _build_imputer_masks(self, recoding: Recoding) -> tuple[tuple[Node, Array], ...]:
        find_missing = recoding.find_missing
        sources = self.columns["source"]
        numeric = np.flatnonzero((sources != MULTIPLE_SOURCES) & ~self.columns["categorical"])
        if find_missing is None or not len(numeric):
            return ()
        inputs = self.select_columns(numeric)
        return ((lambda cache: find_missing(to_step_table(cache[inputs.node])), sources[numeric]),)

    def _invert_imputed_values(self) -> Self:
        """Set the endpoint of each imputed monotone column to the preimage of the imputed value."""
        assert self.nonlinear
        linear_inputs = self.nonlinear
        is_monotone = self.columns["trajectory_kind"][self.is_nonlinear] == TrajectoryKind.MONOTONE
        input_indices = find_input_indices(linear_inputs.function)

        def impute_inputs(cache: NodeCache) -> Array:
            inputs = np.array(to_dense(cache[linear_inputs.node]))
            row, output = np.nonzero(np.isnan(inputs[:, input_indices]) & is_monotone)
            if len(row):
                values = to_dense(self.get_numbers(cache)[:, self.is_nonlinear])
                inputs[row, input_indices[output]] = _find_inputs_for_values(
                    linear_inputs.function, output, values[row, output]
                )
            return inputs

        return replace(self, nonlinear=linear_inputs._replace(node=impute_inputs))

    def apply_function(self, effect: FunctionEffect, leaf: Leaf, node: Node) -> Self:
        input_indices = find_input_indices(effect.function)
        # Index -1, for an output that depends on several inputs, selects the appended merged column.
        columns = np.concatenate([self.columns, _merge_columns(self.columns)])[input_indices]
        if effect.is_normalizing and columns["categorical"].all():
            return self.apply_recoding(Recoding(np.zeros(len(columns), int), 0.0), node)
        kept = np.isin(columns["trajectory_kind"], [TrajectoryKind.STRAIGHT, effect.trajectory_kind])
        columns["trajectory_kind"] = np.where(kept, effect.trajectory_kind, TrajectoryKind.CURVED)
        columns["nonlinear_step"] = leaf
        linear_inputs = (
            self.to_linear_inputs() if effect.extremes is None else self._snap_limits_to_extremes(effect.extremes)
        )
        return replace(self, columns=columns, node=node, nonlinear=linear_inputs.append_function(effect.function))

    def _snap_limits_to_extremes(self, extremes: Array) -> LinearInputs:
        """Return `to_linear_inputs`, with limits within rounding error of `extremes` (2, columns) set equal to them.

        Otherwise a saturated interval of a path could lie on the wrong side of a discontinuity there.
        """
        linear_inputs = self.to_linear_inputs()
        if self.nonlinear is None:
            return linear_inputs
        low, high, tolerance = compute_limits(linear_inputs.function)
        bounds = np.array([low, high])
        is_monotone = self.columns["trajectory_kind"] == TrajectoryKind.MONOTONE
        is_near = (np.abs(bounds - extremes) <= tolerance) & is_monotone
        if not (is_near & (bounds != extremes)).any():
            return linear_inputs
        moved = np.where(is_near, bounds, [[-np.inf], [np.inf]])
        extensions = list(map(scalar_functions.build_bound_extension, *moved, *extremes))
        return linear_inputs.append_function(Columnwise(extensions, is_discontinuous=True))


def reject_nonlinear_columns(columns: Array) -> None:
    """Raise `OpaqueStepError` for the step that made the first of `columns` nonlinear, unless there are none."""
    if len(columns):
        raise OpaqueStepError(columns["nonlinear_step"][0])


def create_source_lineage(
    column_count: int, names: tuple[str, ...] | None = None, takes_documents: bool = False
) -> Lineage:
    """Return the lineage of the pipeline's input columns. Its node must be preset in each `NodeCache`."""
    columns = np.zeros(column_count, _COLUMN_DTYPE)
    columns["source"] = np.arange(column_count)
    columns["slope"] = 1.0
    columns["categorical"] = takes_documents
    return Lineage(columns, create_preset_node(), names=names)


def concatenate_lineages(parts: Sequence[Lineage], node: Node) -> Lineage:
    nonlinear = [part.nonlinear for part in parts if part.nonlinear]
    columns = np.concatenate([part.columns for part in parts])
    imputer_masks = {mask_node: sources for part in parts for mask_node, sources in part.imputer_masks}
    is_float32 = any(part.is_float32 for part in parts)
    combined = _concatenate_linear_inputs(nonlinear) if nonlinear else None
    return Lineage(columns, node, combined, None, is_float32, tuple(imputer_masks.items()))


def _concatenate_linear_inputs(parts: Sequence[LinearInputs]) -> LinearInputs:
    return LinearInputs(
        np.concatenate([part.columns for part in parts]),
        lambda cache: concatenate_points([Points(cache[part.node]) for part in parts], may_be_sparse=True).values,
        concat([part.function for part in parts]),
    )


def _merge_columns(columns: Array) -> Array:
    """Return the initial record (1,) of a column that depends on all `columns`."""
    merged = columns[:1].copy()
    if (columns["source"] != merged["source"]).any():
        merged["source"] = MULTIPLE_SOURCES
    merged["categorical"] = columns["categorical"].all() and merged["source"][0] != MULTIPLE_SOURCES
    is_linear = np.isin(columns["trajectory_kind"], [TrajectoryKind.STRAIGHT, TrajectoryKind.MIXED]).all()
    merged["trajectory_kind"] = columns["trajectory_kind"].max() if is_linear else TrajectoryKind.CURVED
    return merged


def _find_inputs_for_values(function: Function, outputs: Array, values: Array) -> Array:
    """Return the inputs at which monotone `outputs` reach or jump over `values`; NaN for a value out of range."""
    outputs, values, inverse = find_unique_targets(outputs, values)
    low, high, tolerance = (bound[outputs] for bound in compute_limits(function))
    preimages = compute_directions(function)[outputs] * find_preimage(function, outputs, np.maximum(values, low))
    attained = (low - tolerance <= values) & (values <= high + tolerance) & (np.abs(preimages) < SEARCH_BOUND / 2)
    return np.where(attained, preimages, np.nan)[inverse]
