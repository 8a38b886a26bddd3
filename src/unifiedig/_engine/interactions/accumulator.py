"""Accumulates the differences between the values of each path with and without a feature held."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from unifiedig._engine.blocks import BlockExecutor
from unifiedig._engine.call import ExplanationCall
from unifiedig._engine.interactions.forest_solver import find_forest_solver
from unifiedig._engine.interactions.held_paths import HeldColumnPaths, HeldPaths, HeldTablePaths
from unifiedig._engine.planner import plan_solver
from unifiedig._engine.scales import Scale
from unifiedig._engine.verification import CompletenessCheck
from unifiedig._inputs.request import TableRequest
from unifiedig._ir import Array, Batch, Paths, Request, Solver, iter_chunks
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.memory import compute_batch_size

#: The maximum number of paths in one call of the model's library.
_MAX_BLOCK_PATHS = 8192


def count_features(request: Request) -> int:
    """Return the number of features in each row of a table or tensor `request`."""
    return request.bound_model.n_features if isinstance(request, TableRequest) else request.n_values // request.n_rows


class _PathValues(NamedTuple):
    values: Array  # (paths, outputs, features)
    #: (paths,) The estimated absolute L1 error.
    error: Array
    #: (paths,) The L1 norm of the completeness residual of a numerical solver.
    residual: Array


class InteractionAccumulator:
    """Collects the interactions of one call.

    Attributes
    ----------
    values : (rows, features, held features, outputs)
        Zero where a feature meets itself.
    variance : (rows, held features)
        The square of the estimated absolute L1 error of each column of `values`.
    path_norm : (rows,)
        The mean L1 norm of the attributions of a row's paths, before they cancel.
    hint : str
        The fix that a numerical solver suggests for a large error.
    """

    def __init__(
        self,
        call: ExplanationCall,
        request: Request,
        features: Array,
        executor: BlockExecutor,
        advance: Callable[[float], None] = lambda row_count: None,
    ) -> None:
        """`request` is that of `call` or of its replicate. `advance` receives the work done, measured in rows."""
        feature_count = count_features(request)
        self._call = call
        self._request = request
        self._features = features
        self._feature_count = feature_count
        self._executor = executor
        self._advance = advance
        self._output_count = call.output_spec.scale.function.n_outputs
        self.check = self._create_check()
        self.values = np.zeros((request.n_rows, feature_count, len(features), self._output_count))
        self.variance = np.zeros((request.n_rows, len(features)))
        self.path_norm = np.zeros(request.n_rows)
        self.hint = ""
        self._paired_baselines = request.list_paired_baselines() if isinstance(request, TableRequest) else None

    def add_batch(self, batch: Batch, row_indices: Array) -> None:
        """Add the interactions of the rows `row_indices` of `batch`."""
        batch = replace(batch, predict=cache(batch.predict))
        spec = self._call.output_spec
        scale = spec.scale if spec.get_batch_scale is None else spec.get_batch_scale(batch)
        function = chain(batch.function, scale.function)
        can_skip_trees = batch.feature_indices is None and self._call.options.device == "cpu"
        if self._plan_solver(batch, scale).max_block_paths is None:  # Only an additive model has no cost per path.
            self._advance(len(row_indices))
        elif can_skip_trees and (solver := find_forest_solver(function, self._features)):
            self._add_forest_paths(batch.paths.select_block(row_indices), solver)
        else:
            for part, part_indices in self._split_by_fallback(batch, scale, row_indices):
                self._add_paths(part, scale, part_indices)

    def _create_check(self) -> CompletenessCheck:
        request = self._request
        return CompletenessCheck(request.n_rows, self._output_count, request.outputs, self._call.options)

    def _plan_solver(self, batch: Batch, scale: Scale) -> Solver:
        return plan_solver(chain(batch.function, scale.function), self._call.options)

    def _add_forest_paths(self, paths: Paths, solver: Solver) -> None:
        held_count = len(self._features)
        value_count = max(self._output_count, solver.inner_output_count) * held_count
        for span, estimate in self._executor.submit_paths(solver, paths, value_count):
            values = estimate.values.reshape(-1, self._output_count, held_count, self._feature_count)
            values[:, :, np.arange(held_count), self._features] = 0
            self.values[paths.row_ids[span]] = values.transpose(0, 3, 2, 1)
            self._advance(len(values))

    def _split_by_fallback(self, batch: Batch, scale: Scale, row_indices: Array) -> Iterator[tuple[Batch, Array]]:
        """Yield batches with row indices into them, so that each row has the solver of its attributions."""
        if batch.fallback:
            row_ids = batch.paths.row_ids[row_indices]
            check = self._create_check()
            self._solve_batch(batch, scale, check)
            failed_rows = check.retract_failures(row_ids)
            if len(failed_rows):
                yield batch.fallback(failed_rows), np.arange(len(failed_rows))
            row_indices = row_indices[~np.isin(row_ids, failed_rows)]
        yield batch, row_indices

    def _add_paths(self, batch: Batch, scale: Scale, row_indices: Array) -> None:
        """Add the interactions of the rows `row_indices` of `batch`, in blocks of paths."""
        paths = batch.paths
        baseline_count = paths.baselines_per_row
        elements_per_path = max(self._feature_count * self._output_count, paths.rows.shape[1])
        block_size = min(_MAX_BLOCK_PATHS, compute_batch_size(elements_per_path))
        for span in iter_chunks(len(row_indices) * baseline_count, block_size):
            positions, baseline_positions = np.divmod(np.arange(span.start, span.stop), baseline_count)
            path_indices = row_indices[positions] * baseline_count + baseline_positions
            rows, baselines = paths.get_endpoint_indices(path_indices)
            row_ids = paths.row_ids[rows]
            held_paths: HeldPaths
            if isinstance(self._request, TableRequest):
                background_indices = self._find_background_indices(row_ids, baseline_positions)
                held_paths = HeldTablePaths(self._request, row_ids, background_indices)
            else:
                held_paths = HeldColumnPaths(batch, path_indices)
            self._add_block(held_paths, scale, row_ids, paths.weights[baselines])
            self._advance(len(row_ids) / baseline_count)

    def _find_background_indices(self, row_ids: Array, positions: Array) -> Array:
        """Return the index in the background of the `positions`-th baseline of each of `row_ids`."""
        if self._paired_baselines is None:
            return positions
        return np.array([self._paired_baselines[row][index] for row, index in zip(row_ids, positions, strict=True)])

    def _add_block(self, held_paths: HeldPaths, scale: Scale, row_ids: Array, weights: Array) -> None:
        # Both terms of a difference are integrated path by path, so that a numerical solver's errors partly cancel.
        unheld = self._solve_batches(held_paths.iter_batches(np.arange(len(row_ids)), None), scale)
        np.add.at(self.path_norm, row_ids, weights * np.abs(unheld.values).sum(axis=(1, 2)))
        for held_index, feature in enumerate(self._features.tolist()):
            moving = held_paths.find_moving_paths(feature)
            if not len(moving):
                continue
            held = self._solve_batches(held_paths.iter_batches(moving, feature), scale)
            rows, starts = np.unique(row_ids[moving], return_index=True)
            difference = unheld.values[moving] - held.values
            difference[:, :, feature] = 0
            weighted_sums = np.add.reduceat(weights[moving, None, None] * difference, starts)
            self.values[rows, :, held_index] += weighted_sums.transpose(0, 2, 1)

            # Two integrals that agree share their error, which then belongs to the attribution and not to this column.
            disagreement = np.abs(difference).sum(axis=(1, 2)) + np.abs(held.residual - unheld.residual[moving])
            error = np.minimum(np.hypot(unheld.error[moving], held.error), disagreement)
            self.variance[rows, held_index] += np.add.reduceat((weights[moving] * error) ** 2, starts)

    def _solve_batches(self, batches: Iterator[Batch], scale: Scale) -> _PathValues:
        results = [self._solve_batch(batch, scale, self.check) for batch in batches]
        return _PathValues(*map(np.concatenate, zip(*results, strict=True)))

    def _solve_batch(self, batch: Batch, scale: Scale, check: CompletenessCheck) -> _PathValues:
        """Integrate `batch`, and verify it against the library's outputs with `check`."""
        paths = batch.paths
        solver = self._plan_solver(batch, scale)
        estimates = self._executor.submit_paths(solver, paths, max(self._output_count, solver.inner_output_count))
        raw_outputs = np.asarray(batch.predict(), float)
        values = np.zeros((paths.n_rows, self._output_count, self._feature_count))
        error = np.zeros(paths.n_rows)
        residual = np.zeros(paths.n_rows)
        columns = slice(None) if batch.feature_indices is None else batch.feature_indices
        for span, estimate in estimates:
            output_residuals = check.check_estimate(batch, scale, solver, raw_outputs, span, estimate)
            values[span, :, columns] = estimate.values
            if estimate.variance is not None:
                error[span] = np.sqrt(estimate.variance)
            if solver.rtol:
                residual[span] = output_residuals.sum(axis=1)
        self.hint = solver.hint or self.hint
        return _PathValues(values, np.maximum(error, residual), residual)
