"""The combinators `Chain` and `Concat`. Build them with `chain` and `concat`, which simplify the result."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Differentiable, Function, Matrix, Pullback, StepFunction, as_differentiable, to_dense
from unifiedig._ir.functions.affine import Affine, Centering, Identity


def make_slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices with the lengths `sizes`."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


class Chain(Differentiable):
    """Functions applied one after another, the first to the input."""

    def __init__(self, stages: Sequence[Function]) -> None:
        self.stages = tuple(stages)
        self.n_inputs = stages[0].n_inputs
        self.n_outputs = stages[-1].n_outputs
        self.has_kinks = any(stage.has_kinks for stage in stages)
        self.has_steps = stages[0].has_steps

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        for stage in self.stages:
            x = stage(x, row)
        return x

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        pullbacks = []
        for stage in self.stages:
            x, stage_pullback = as_differentiable(stage).pullback(x, row)
            pullbacks.append(stage_pullback)

        def pull_back(seeds: Array) -> Array:
            for stage_pullback in reversed(pullbacks):
                seeds = stage_pullback(seeds)
            return seeds

        return x, pull_back

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        for stage in self.stages:
            input_error = stage.bound_rounding_error(x, input_error, eps, row)
            x = stage(x, row)
        return input_error


class Concat(Differentiable):
    """Concatenated functions: each reads one slice of the inputs and writes one slice of the outputs."""

    def __init__(self, parts: Sequence[Function]) -> None:
        self.parts = tuple(parts)
        self.input_slices = make_slices([part.n_inputs for part in parts])
        self.output_slices = make_slices([part.n_outputs for part in parts])
        self.n_inputs = self.input_slices[-1].stop
        self.n_outputs = self.output_slices[-1].stop
        self.has_kinks = any(part.has_kinks for part in parts)
        self.has_steps = any(part.has_steps for part in parts)

    def _split_inputs(self, x: Matrix) -> list[Matrix]:
        entries = zip(self.parts, self.input_slices, strict=True)
        return [x[:, columns] if isinstance(part, Affine) else to_dense(x[:, columns]) for part, columns in entries]

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        entries = zip(self.parts, self._split_inputs(x), strict=True)
        return np.hstack([part(part_input, row) for part, part_input in entries])

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        results = [
            as_differentiable(part).pullback(part_input, row)
            for part, part_input in zip(self.parts, self._split_inputs(x), strict=True)
        ]

        def pull_back(seeds: Array) -> Array:
            pairs = zip(results, self.output_slices, strict=True)
            return np.concatenate(
                [part_pullback(seeds[..., columns]) for (_, part_pullback), columns in pairs], axis=-1
            )

        return np.hstack([outputs for outputs, _ in results]), pull_back

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        entries = zip(self.parts, self._split_inputs(x), self._split_inputs(input_error), strict=True)
        return np.hstack(
            [part.bound_rounding_error(part_input, part_error, eps, row) for part, part_input, part_error in entries]
        )


def get_stages(function: Function) -> tuple[Function, ...]:
    return function.stages if isinstance(function, Chain) else (function,)


def get_leaves(function: Function) -> list[Function]:
    """Return the functions inside all nested combinators."""
    if not isinstance(function, Chain | Concat):
        return [function]
    children = function.parts if isinstance(function, Concat) else function.stages
    return [leaf for child in children for leaf in get_leaves(child)]


def has_discontinuity(function: Function) -> bool:
    """Return whether `function` contains jumps, or too many kinks for its derivative to be sampled."""
    return any(leaf.is_discontinuous for leaf in get_leaves(function))


def get_max_size(function: Function) -> int:
    """Return the maximum number of array elements per point at any stage of `function`."""
    return max(max(leaf.n_inputs, leaf.n_outputs, leaf.max_inner_size) for leaf in get_leaves(function))


def chain(*functions: Function) -> Function:
    """Compose `functions`, so that ``chain(f, g)(x) == g(f(x))``.

    Nested chains are flattened, and adjacent affine maps are merged.
    """
    merged: list[Function] = []
    for stage in (stage for function in functions for stage in get_stages(function)):
        if isinstance(stage, Identity):
            continue
        previous = merged[-1] if merged else None
        if previous and stage.has_steps:
            raise ValueError("A step function must read the paths' columns directly.")
        if previous and stage.is_inverse_of(previous):
            merged.pop()
        elif isinstance(previous, Affine) and isinstance(stage, Affine) and not _would_densify(previous, stage):
            merged[-1] = previous.compose_with_outer(stage)
        else:
            merged.append(stage)
    if len(merged) > 1:
        return Chain(merged)
    return merged[0] if merged else functions[0]


def _would_densify(inner: Affine, outer: Affine) -> bool:
    """Return whether merging the maps would make sparse weights with many outputs dense, as centering does."""
    return isinstance(outer, Centering) and sparse.issparse(inner.weights)


def concat(functions: Sequence[Function]) -> Function:
    """Concatenate the inputs and outputs of `functions`. If all are affine, the result is one affine map."""
    if len(functions) == 1:
        return functions[0]
    if all(isinstance(function, Identity) for function in functions):
        return Identity(sum(function.n_inputs for function in functions))
    maps = [function for function in functions if isinstance(function, Affine)]
    if len(maps) < len(functions):
        return Concat(functions)
    weights = sparse.block_diag([sparse.csr_array(part.weights) for part in maps], format="csr")
    return Affine(weights, np.concatenate([part.bias for part in maps]))


def map_input_stages(function: Function, transform: Callable[[Function, slice], Function], start: int = 0) -> Function:
    """Replace each input stage, in column order, by ``transform(stage, column_slice)``.

    An input stage is a step function, or a maximal part without step functions that reads the input directly. `start`
    is the index of the first column that `function` reads.
    """
    if isinstance(function, StepFunction) or not function.has_steps:
        return transform(function, slice(start, start + function.n_inputs))
    if isinstance(function, Concat):
        entries = zip(function.parts, function.input_slices, strict=True)
        return concat([map_input_stages(part, transform, start + columns.start) for part, columns in entries])
    first, *rest = get_stages(function)
    return chain(map_input_stages(first, transform, start), *rest)


def list_input_stages(function: Function) -> list[tuple[Function, slice]]:
    """Return each input stage of `function` with the columns that it reads."""
    stages = []

    def record_stage(stage: Function, columns: slice) -> Function:
        stages.append((stage, columns))
        return stage

    map_input_stages(function, record_stage)
    return stages


def find_step_columns(function: Function) -> Array:
    """Return the mask (n_inputs,) of the columns that step functions read."""
    return np.concatenate([np.full(stage.n_inputs, stage.has_steps) for stage, _ in list_input_stages(function)])
