"""An opaque piecewise constant model, whose jumps are found by a grid search along each path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unifiedig._ir import EPS64, TIME_STEPS, Array, Estimate, Jumps, Matrix, Paths, StepFunction, Ties, iter_chunks
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.memory import BATCH_ELEMENTS, compute_batch_size
from unifiedig._ir.paths import BINARY_CODE, SWITCH_CODE
from unifiedig._solvers.opaque.binary_features import has_single_threshold, measure_changes
from unifiedig._solvers.opaque.coordinate_paths.ties import contains_simple_fraction
from unifiedig._solvers.opaque.scan.checks import require_thresholds
from unifiedig._solvers.opaque.scan.lines import PathEvaluator, Spans
from unifiedig._solvers.opaque.scan.probes import SEVERAL_FEATURES, Attributions, identify_features, solve_ties
from unifiedig._solvers.trees.crossing_time import TIME_ROUNDING_OFFSET, to_time_index

#: Elements in the grid points of the paths that are scanned together. They are built one model call at a time.
_SCAN_ELEMENTS = 4 * BATCH_ELEMENTS
#: Up to this many consecutive intervals without a change are probed together for jumps that cancel.
_MERGED_INTERVALS = 4
#: Each refinement shortens a span by this factor, down to a length that exceeds the rounding of float32 thresholds.
_REFINEMENT_FACTOR = 4
_MIN_SPAN_LENGTH = 1e-5
#: The relative rounding of a sum whose order may vary from call to call.
_ROUNDING_RTOL = 32 * EPS64
#: Inner grid points are moved by this fraction of an interval, so that none is at a simple ratio and splits a tie.
_GRID_SHIFT = 0.1373
#: Approximate element count that each grid point needs for its times and outputs.
_MIN_POINT_ELEMENTS = 16
#: A tie at an arbitrary time may be distinct jumps, or true, as between duplicate columns. Such ties count as errors
#: up to this fraction of a row's values.
_MAX_TIE_ERROR = 0.04


@dataclass(frozen=True, eq=False)
class ScannedFunction(StepFunction):
    #: Maps points (n, n_inputs) to outputs (n, n_outputs).
    predict: Callable[[Array], Array]
    n_inputs: int
    n_outputs: int
    grid_size: int
    #: The maximum number of refinements of an interval with several acting features before it is a tie.
    max_refinements: int
    #: Set by `group_columns`.
    source: Array | None = None
    categorical: Array | None = None

    method = "numerical search for jumps"
    hint = "Raise tree_grid_size and compare the values."
    is_exact = is_thread_safe = False

    @property
    def cost(self) -> float:  # type: ignore[override]
        return float(self.grid_size)

    @property
    def resolution(self) -> float:  # type: ignore[override]
        """Half an interval of the grid."""
        return 0.5 / self.grid_size

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self.predict(x)

    def group_columns(self, source: Array, categorical: Array) -> Self:
        return replace(self, source=source, categorical=categorical)

    def attribute(self, paths: Paths) -> Array:
        return self.estimate(paths).values

    def estimate(self, paths: Paths) -> Estimate:
        values = np.zeros((len(paths.result_ids), self.n_outputs, self.n_inputs))
        variance = np.zeros(len(values))
        tie_errors = np.zeros(len(values))
        for jumps, jump_variance in self._iter_jumps(paths):
            row, baseline = paths.get_endpoint_indices(jumps.path)
            entry = jumps.path if paths.per_path else row
            weights = np.ones(len(row)) if paths.per_path else paths.weights[baseline]
            np.add.at(values.swapaxes(1, 2), (entry, jumps.column), jumps.amount * weights[:, None])
            variance += np.bincount(entry, weights**2 * jump_variance, len(values))
            tie_errors += np.bincount(entry, weights * _measure_ambiguous_ties(jumps), len(values))
        norms = np.abs(values).sum(axis=(1, 2))
        variance += (self.resolution * norms) ** 2 + np.minimum(tie_errors, _MAX_TIE_ERROR * norms) ** 2
        return Estimate(values, variance=variance)

    def compute_jumps(self, paths: Paths) -> Jumps:
        fields = zip(*(jumps for jumps, _ in self._iter_jumps(paths)), strict=True)
        return Jumps(*(np.concatenate(parts) for parts in fields if parts[0] is not None))

    def compute_coalition_values(self, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions) -> Array:
        members = coalitions.members
        evaluator = self._create_evaluator(paths, ties.path)
        tie_count = len(ties.path)
        times = np.tile(ties.time_index / TIME_STEPS, (2, 1))
        crossed = np.zeros((len(members), tie_count, evaluator.is_moving.shape[1]), bool)
        for tie, (first, last) in enumerate(zip(ties.first, ties.last, strict=True)):
            if first < last:
                start, end, feature = jumps.node_index[ties.jump[first:last]].T
                times[:, tie] = start.min(), end.max()
                crossed[:, tie, feature.astype(int)] = members[:, ties.player_index[first:last]]
        placeholder = np.empty((tie_count, self.n_outputs))
        spans = Spans(np.arange(tie_count), times[0], times[1], placeholder, placeholder, placeholder)
        return evaluator.evaluate_coalitions(spans, crossed).swapaxes(0, 1)

    def _iter_jumps(self, paths: Paths) -> Iterator[tuple[Jumps, Array]]:
        """Yield batches of jumps, and the variance of each jump's amount."""
        batch_size = compute_batch_size(
            self.grid_size * max(self.n_inputs, 4 * self.n_outputs, _MIN_POINT_ELEMENTS), _SCAN_ELEMENTS
        )
        for part in iter_chunks(paths.path_count, batch_size):
            evaluator = self._create_evaluator(paths, np.arange(part.start, part.stop))
            for spans, feature, amount, variance in self._iter_attributions(evaluator):
                scaled_time = (
                    np.where(spans.contains_midpoint, 0.5, (spans.start + spans.end) / 2) * TIME_STEPS
                    + TIME_ROUNDING_OFFSET
                )
                jumps = Jumps(
                    (part.start + spans.line).astype(np.int32),
                    to_time_index(scaled_time),
                    evaluator.first_column[feature].astype(np.int32),
                    np.zeros(len(feature), np.int32),
                    amount,
                    np.column_stack([spans.start, spans.end, feature]),
                )
                yield jumps, variance

    def _create_evaluator(self, paths: Paths, path_indices: Array) -> PathEvaluator:
        row, baseline = paths.get_endpoint_indices(path_indices)
        start_points = paths.baselines[baseline]
        end_points = paths.rows[row]
        categorical = np.zeros(self.n_inputs, bool) if self.categorical is None else self.categorical
        row_codes, baseline_codes = paths.compute_switch_codes(categorical, split_once=np.ones(self.n_inputs, bool))
        is_discrete = (row_codes[row] == SWITCH_CODE) | (baseline_codes[baseline] == SWITCH_CODE)
        is_binary = (
            (row_codes[row] == BINARY_CODE) & (baseline_codes[baseline] == BINARY_CODE) & (start_points != end_points)
        )
        if is_binary.any():
            is_discrete |= self._find_binary_switches(start_points, end_points, is_binary)
        source = np.arange(self.n_inputs) if self.source is None else self.source
        return PathEvaluator(self.predict, start_points, end_points, is_discrete, source, paths.weights[baseline])

    def _find_binary_switches(self, start: Array, end: Array, is_probed: Array) -> Array:
        """Apply the binary-feature rule to the entries in `is_probed`, with the other columns at either endpoint."""
        changes = measure_changes(self.predict, start, end, start, is_probed)
        changes += measure_changes(self.predict, start, end, end, is_probed)
        magnitude = np.abs(self.predict(start)).sum(axis=1) + np.abs(self.predict(end)).sum(axis=1)
        noise = _ROUNDING_RTOL * (magnitude[:, None] + changes.sum(axis=2))
        return is_probed & has_single_threshold(changes, noise)

    def _iter_attributions(self, evaluator: PathEvaluator) -> Iterator[Attributions]:
        """Bisect the spans in which several features act until each acts alone, or they count as tied."""
        spans = self._scan_grid(evaluator)
        require_thresholds(evaluator, spans.select(spans.has_changed))
        # The first interval of the grid is the longest.
        interval_length = (1 + 2 * _GRID_SHIFT) / self.grid_size
        tie_length = max(interval_length * (1 / _REFINEMENT_FACTOR) ** self.max_refinements, _MIN_SPAN_LENGTH)
        has_discrete_pair = evaluator.is_discrete.sum(axis=1) > 1
        while len(spans.line):
            # Three or more discrete features can cancel at the midpoint in a way that no probe shows.
            is_likely_tie = spans.contains_midpoint & has_discrete_pair[spans.line]
            feature = np.where(is_likely_tie, SEVERAL_FEATURES, identify_features(evaluator, spans))
            solved = spans.select(feature >= 0)
            yield Attributions(solved, feature[feature >= 0], solved.after - solved.before, np.zeros(len(solved.line)))

            spans = spans.select(feature == SEVERAL_FEATURES)
            is_tie = spans.end - spans.start <= tie_length
            for batch in iter_chunks(int(is_tie.sum()), compute_batch_size(self.n_inputs * self.n_outputs)):
                yield solve_ties(evaluator, spans.select(np.flatnonzero(is_tie)[batch]))
            spans = _bisect_spans(evaluator, spans.select(~is_tie))

    def _scan_grid(self, evaluator: PathEvaluator) -> Spans:
        """Return spans that cover each line: the grid's intervals, merged where the output does not change."""
        times = np.r_[0, (np.arange(1, self.grid_size) + _GRID_SHIFT) / self.grid_size, 1]
        outputs = evaluator.evaluate_grid(times)
        noise = _ROUNDING_RTOL * np.abs(outputs).max(axis=1)
        is_separate = (np.abs(np.diff(outputs, axis=1)) > noise[:, None]).any(axis=2)
        is_separate[:, times.searchsorted(0.5) - 1] = True
        is_first = is_separate | (np.arange(self.grid_size) % _MERGED_INTERVALS == 0)
        is_first[:, 1:] |= is_separate[:, :-1]
        line, first = np.nonzero(is_first)
        following = np.roll(first, -1)
        last = np.where(following == 0, self.grid_size, following)
        return Spans(line, times[first], times[last], outputs[line, first], outputs[line, last], noise[line])


def _measure_ambiguous_ties(jumps: Jumps) -> Array:
    """Return the L1 size of each jump that is part of a tie at a time other than a simple fraction, else zero."""
    start, end, _ = jumps.node_index.T
    is_acting = jumps.amount.any(axis=1)
    _, span = np.unique(jumps.path + 1j * start, return_inverse=True)
    is_ambiguous = (np.bincount(span, is_acting)[span] > 1) & ~contains_simple_fraction(start, end)
    return np.abs(jumps.amount).sum(axis=1) * is_ambiguous


def _bisect_spans(evaluator: PathEvaluator, spans: Spans) -> Spans:
    middle = (spans.start + spans.end) / 2
    midpoint_outputs = evaluator.evaluate_points(spans.line, middle).reshape(spans.before.shape)
    halves = spans._replace(end=middle, after=midpoint_outputs).concatenate(
        spans._replace(start=middle, before=midpoint_outputs)
    )
    return halves.select(np.lexsort((halves.start, halves.line)))
