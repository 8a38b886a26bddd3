"""Compares the integrated function with the library's own outputs at the endpoints of the paths."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unifiedig._engine.scales import Scale
from unifiedig._ir import Array, Batch, Matrix, Outputs, iter_chunks, to_dense
from unifiedig._ir.device import DeviceFunction
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size

#: A library's rounding error may exceed its machine epsilon by this factor.
ROUNDING_FACTOR = 16
#: Baselines that are compared for an exact solver. Evaluating all could cost more than the attribution itself.
_SAMPLED_BASELINES = 4
#: The bound on rounding considers this many baselines, those with the largest weights.
_BOUNDED_BASELINES = 64
#: Sparse points with more columns than this are passed to smooth functions without densifying.
_MAX_DENSE_COLUMNS = 4096


class BaselineSummary(NamedTuple):
    """Weighted means over the baselines, on the explained scale. Each is (rows, outputs), or (1, outputs) if shared."""

    mean: Array
    #: Mean absolute deviation from `mean`.
    spread: Array
    #: Mean absolute value.
    magnitude: Array


@dataclass
class BaselineCache:
    """What `Endpoints` computes from the baselines alone, for batches that share them and their function and scale."""

    summary: BaselineSummary | None = None
    #: (outputs,) The largest difference from the library at the baselines that were compared.
    max_difference: Array | None = None


def pool_outputs(values: Array, outputs: Outputs) -> Array:
    """Return `values` (rows, outputs), or each row's maximum for a classifier, since centering mixes its outputs."""
    return values if outputs.kind == "regression" else values.max(axis=1, keepdims=True)


class Endpoints:
    """The rows `span` of a batch and their baselines."""

    def __init__(
        self, batch: Batch, scale: Scale, outputs: Outputs, span: slice, cache: BaselineCache | None = None
    ) -> None:
        self._cache = cache or BaselineCache()
        self._batch = batch
        self._scale = scale
        self._outputs = outputs
        self._span = span
        self.row_ids = batch.paths.row_ids[span]
        #: Whether the baselines, or their outputs, differ from row to row.
        self._is_per_row = len(batch.baseline_outputs) > 1 or batch.paths.paired

    def summarize_baselines(self) -> BaselineSummary:
        """Summarize the library's outputs at the baselines."""
        if self._cache.summary is None:
            self._cache.summary = self._compute_baseline_summary()
        return self._cache.summary

    def _compute_baseline_summary(self) -> BaselineSummary:
        paths = self._batch.paths
        raw = self._batch.baseline_outputs
        variant = self._scale.variant_ids
        if not np.isfinite(raw).all():
            raise ValueError("The model's output is not finite for a row of background; remove that row.")
        weights = paths.group_by_row(paths.weights)
        if self._is_per_row:
            return self._summarize_outputs(
                raw[self._span], self.row_ids, weights[self._span] if paths.paired else weights
            )
        if variant is None or len(self.row_ids) == 1:
            return self._summarize_outputs(raw, self.row_ids[:1], weights)

        # Rows with the same target or label share one summary.
        _, first_indices, inverse = np.unique(variant[self.row_ids], return_index=True, return_inverse=True)
        distinct = self._summarize_outputs(raw, self.row_ids[first_indices], weights)
        return BaselineSummary(*(field[inverse] for field in distinct))

    def _summarize_outputs(self, raw: Array, row_ids: Array, weights: Array) -> BaselineSummary:
        """`raw` is (rows, baselines, raw outputs) and `weights` (rows, baselines). Either may have one shared row."""
        summaries = []
        for chunk in iter_chunks(len(row_ids), compute_batch_size(raw[0].size, CACHE_ELEMENTS)):
            ids = row_ids[chunk]
            chunk_raw = raw[chunk] if len(raw) > 1 else raw.repeat(len(ids), axis=0)
            scaled = self._scale.function(chunk_raw.reshape(-1, raw.shape[2]), ids.repeat(raw.shape[1]))
            scaled = scaled.reshape(len(ids), raw.shape[1], -1)
            chunk_weights = (weights[chunk] if len(weights) > 1 else weights)[:, None]
            mean = chunk_weights @ scaled
            spread = chunk_weights @ np.abs(scaled - mean)
            summaries.append(np.stack([mean, spread, chunk_weights @ np.abs(scaled)])[:, :, 0])
        return BaselineSummary(*np.concatenate(summaries, axis=1))

    def evaluate_rows(self) -> Array:
        """Return the integrated function at the rows, (rows, outputs)."""
        return chain(self._batch.function, self._scale.function)(self._batch.paths.rows[self._span], self.row_ids)

    def verify_baselines(self, tolerance: Array, *, is_exact: bool) -> None:
        """Raise unless the integrated function equals the library's output at the baselines.

        Parameters
        ----------
        tolerance : (rows, outputs) or (rows, 1)
            The tolerance at each row. A baseline's own rounding is added to it.
        is_exact : bool
            An exact solver's residual already shows any difference that the two endpoints do not have in common, so a
            sample of the batch's baselines suffices. Otherwise all are compared.
        """
        if self._span.start and (is_exact or not self._is_per_row):
            return
        if self._cache.max_difference is not None and (self._cache.max_difference <= tolerance).all():
            return

        paths = self._batch.paths
        function = self._batch.function
        count = paths.baselines_per_row * (len(self.row_ids) if self._is_per_row else 1)
        count = min(count, _SAMPLED_BASELINES) if is_exact else count
        size = function.batch_size if isinstance(function, DeviceFunction) else compute_batch_size(function.n_inputs)
        max_differences = []
        for chunk in iter_chunks(count, size):
            row, position = np.divmod(np.arange(chunk.start, chunk.stop), paths.baselines_per_row)
            batch_row = self._span.start + row
            raw = self._batch.baseline_outputs[batch_row, position]
            points = paths.baselines[batch_row * paths.stride + position]
            max_differences.append(self._verify_points(points, row, raw, tolerance[row]).max(axis=0))
        self._cache.max_difference = np.max(max_differences, axis=0)

    def _verify_points(self, points: Matrix, row: Array, raw: Array, tolerance: Array) -> Array:
        """Compare with `raw`, the library's outputs at the baselines `points` of the span's rows `row`.

        Return the absolute differences, (points, outputs).
        """
        row_ids = self.row_ids[row]
        points = self._densify_points(points)
        expected = self._scale.function(raw, row_ids)
        difference = np.abs(chain(self._batch.function, self._scale.function)(points, row_ids) - expected)
        if (difference <= tolerance).all():
            return difference
        rounding = self._bound_rounding_at(points, row_ids) + self._outputs.eps * np.abs(expected)
        tolerance = tolerance + ROUNDING_FACTOR * pool_outputs(rounding, self._outputs)
        require_agreement(difference, tolerance, row_ids, "a baseline of row")
        return difference

    def bound_rounding(self) -> Array:
        """Bound the rounding error of each row's change in output, (rows, outputs), through cancellation and links."""
        paths = self._batch.paths.select_block(self._span)
        at_rows = self._bound_rounding_at(paths.rows, paths.row_ids)
        heaviest = np.argsort(paths.group_by_row(paths.weights), axis=1)[:, -_BOUNDED_BASELINES:]
        row = np.arange(len(heaviest))
        baselines = paths.baselines[(heaviest + row[:, None] * paths.stride).ravel()]
        at_baselines = self._bound_rounding_at(baselines, paths.row_ids[row].repeat(heaviest.shape[1]))
        return at_rows + at_baselines.reshape(*heaviest.shape, -1).max(axis=1)

    def _bound_rounding_at(self, points: Matrix, row_ids: Array) -> Array:
        function = self._batch.function
        eps = self._outputs.eps
        points = self._densify_points(points)
        noise = function.bound_rounding_error(points, eps * abs(points), eps, row_ids)
        if self._outputs.kind == "probabilities":
            # Libraries often compute one class's probability as one minus the other's.
            noise = noise + eps
        return self._scale.function.bound_rounding_error(function(points, row_ids), noise, eps, row_ids)

    def _densify_points(self, points: Matrix) -> Matrix:
        function = self._batch.function
        return to_dense(points) if function.n_inputs <= _MAX_DENSE_COLUMNS or function.has_steps else points


def require_agreement(difference: Array, tolerance: Array, row_ids: Array, location: str = "row") -> None:
    """Raise if `difference` (points, outputs), between the integrated function and the library, exceeds `tolerance`."""
    is_wrong = ~(difference <= tolerance).all(axis=1)
    if is_wrong.any():
        raise RuntimeError(
            "The function that Unified IG integrates differs from the model's own prediction by "
            f"{difference[is_wrong].max():.3g} (first at {location} {row_ids[is_wrong][0]} of X), so the attributions "
            "would be wrong. If the model was changed after the explainer was built, build a new explainer. Otherwise "
            "one of its settings is translated incorrectly; please report it."
        )
