"""Chooses `n_baselines` rows of a background, at a bounded cost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unifiedig._engine.baseline_selection import pilots
from unifiedig._engine.baseline_selection.candidates import CandidatePool, RowProfile, draw_candidates
from unifiedig._engine.baseline_selection.subset import select_subset
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._inputs.background import Background
from unifiedig._ir import Array, Batch, BoundModel, CallArguments, Options, Request, iter_chunks
from unifiedig._ir.errors import warn_user
from unifiedig._ir.memory import BATCH_ELEMENTS

#: The budget of one selection, in paths, attribution values, solver blocks and network passes.
_MAX_PATHS = 150_000
_MAX_VALUES = 1 << 27
_MAX_BLOCKS = 64
_MAX_PASSES = 512
_MIN_PATHS = 2048
#: A single-threaded solver that calls user code is about 100 times slower than one for a translated model.
_MAX_OPAQUE_PATHS = 8192
#: More pilots reduce overfitting, and more candidates reduce sampling error. These constants balance the two.
_CANDIDATES_PER_PILOT = 24
_CANDIDATES_PER_BASELINE_RANGE = 4, 24
_SUFFICIENT_CANDIDATES = 1400
_PILOT_COUNT_RANGE = 6, 160
#: One pilot in this many is held out to estimate the error, under `_PERTURBATION_COUNT` weight perturbations.
_PILOTS_PER_VALIDATION_PILOT = 6
_PERTURBATION_COUNT = 8
#: Without interactions one pilot is as good as any number, so the paths go to the candidates and the estimate.
_MAX_ADDITIVE_CANDIDATES = 4096
_ADDITIVE_PILOT_COUNT_RANGE = 8, 32
#: The number of rows used to measure the cost of a path and the ranges of inputs and outputs.
_PROBE_ROW_COUNT = 128
#: The background is predicted in chunks of this many elements, within this range of row counts.
_CHUNK_ELEMENTS = BATCH_ELEMENTS
_CHUNK_ROWS_RANGE = 256, 1 << 16
#: Input columns calibrate the candidates' weights only if there are at most this many.
_MAX_CALIBRATION_COLUMNS = 256
#: Base values may miss the background's mean by this fraction of the largest deviation without a warning.
_BASE_VALUE_RTOL = 1e-6
#: A smaller pool cannot supply two good disjoint selections, and serves as the replicate itself.
_MIN_CANDIDATES_PER_REPLICATED_BASELINE = 3
#: The difference of two independent errors of equal size is sqrt(2) times as large as either.
_INDEPENDENT_ERROR_FACTOR = 0.5**0.5


class Selection(NamedTuple):
    """The selected baselines, and what estimates their error on other rows (see `ReplicateRequest`)."""

    background: Background
    replicate_background: Background
    error_factor: float


class _Budget(NamedTuple):
    candidate_count: int
    pilot_count: int
    validation_count: int


def select_baselines(
    weights: Array, take_rows: Callable[[Array], Any], bind: Callable[[Any], BoundModel], options: Options
) -> Selection:
    """Select `options.n_baselines` weighted rows, and a replicate of the selection.

    Parameters
    ----------
    weights : (background rows,)
        Normalized to sum to one.
    take_rows : callable
        Maps indices to rows of the background.
    bind : callable
        Binds the model to rows as its background.
    """
    assert options.n_baselines
    rng = np.random.default_rng(0)
    weighted = np.flatnonzero(weights)
    pilot_indices = rng.choice(len(weights), min(len(weighted), _PILOT_COUNT_RANGE[1]), replace=False, p=weights)
    probe = _ModelProbe(pilot_indices[:_PROBE_ROW_COUNT], take_rows, bind, options)
    budget = probe.compute_budget(options.n_baselines, len(weighted))
    index_chunks = (weighted[span] for span in iter_chunks(len(weighted), probe.chunk_rows))
    pool = draw_candidates(
        weights,
        budget.candidate_count,
        index_chunks,
        probe.compute_profile,
        probe.outputs.eps,
        _PERTURBATION_COUNT,
        rng,
    )
    bound_model = bind(take_rows(pool.row_indices))

    def create_pool_request(row_indices: Array) -> Request:
        return bound_model.create_request(take_rows(row_indices), CallArguments())

    with BlockExecutor(options.n_jobs) as executor:
        deviations = pilots.compute_deviations(
            create_pool_request(pilot_indices[: budget.pilot_count]), pool.weights, options, executor
        )
        selected = _select_weights(deviations, pool, np.arange(len(deviations)), options.n_baselines)
        validation_request = create_pool_request(pilot_indices[-budget.validation_count :])
        error = pilots.compute_relative_error(
            validation_request, selected, pool.weights + pool.weight_perturbations, options, executor
        )
    _warn_of_mean_mismatch(pool, selected, options.n_baselines)
    replicated, error_factor = _select_replicate(deviations, pool, selected, options.n_baselines)

    def take_baselines(pool_weights: Array) -> Background:
        is_used = pool_weights > 0
        return Background(take_rows(pool.row_indices[is_used]), pool_weights[is_used], error)

    return Selection(take_baselines(selected), take_baselines(replicated), error_factor)


def _select_weights(deviations: Array, pool: CandidatePool, eligible: Array, size: int) -> Array:
    """Return a weight for each candidate; at most `size` of them, all at the indices `eligible`, are positive."""
    indices, weights = select_subset(deviations[eligible], pool.whitened_outputs[eligible], min(size, len(eligible)))
    return np.bincount(eligible[indices], weights, len(deviations))


def _select_replicate(deviations: Array, pool: CandidatePool, selected: Array, size: int) -> tuple[Array, float]:
    """Return the weights of a selection independent of `selected`, and its `ReplicateRequest.error_factor`."""
    if len(deviations) < _MIN_CANDIDATES_PER_REPLICATED_BASELINE * size:
        return pool.weights.clip(min=0), 1.0
    # No selection can match the whole background without the rows that dominate its weight or its mean output.
    is_indispensable = pool.is_extreme | (pool.weights * size >= 1)
    eligible = np.flatnonzero((selected == 0) | is_indispensable)
    return _select_weights(deviations, pool, eligible, size), _INDEPENDENT_ERROR_FACTOR


class _ModelProbe:
    """Measures the model's cost and input ranges on the background rows at `row_indices`."""

    def __init__(
        self, row_indices: Array, take_rows: Callable[[Array], Any], bind: Callable[[Any], BoundModel], options: Options
    ) -> None:
        self._rows_at = take_rows
        self._bind = bind
        self._options = options
        request = bind(take_rows(row_indices)).create_request(take_rows(row_indices[:2]), CallArguments())
        batch = next(request.iter_batches())
        self.outputs = request.outputs
        self._center = batch.baseline_outputs.mean(axis=(0, 1))
        self._solver, self._output_count = pilots.plan_pilot_solver(request, batch, options)
        self._network = pilots.get_network_stage(batch)
        self._n_columns = batch.paths.rows.shape[1]
        self._is_additive = self._solver.max_block_paths is None and self._output_count >= self.outputs.output_count
        self.chunk_rows = int(
            np.clip(_CHUNK_ELEMENTS // max(self._n_columns, self.outputs.output_count), *_CHUNK_ROWS_RANGE)
        )

        self._limits = np.zeros((2, 0))
        if _has_few_columns(batch):
            columns = np.nan_to_num(self._mask_codes(batch.paths.baselines, batch.paths.baselines_missing))
            value_range = np.ptp(columns, axis=0)
            self._limits = np.array([columns.min(axis=0) - value_range, columns.max(axis=0) + value_range])
        self._bound_model = bind(take_rows(row_indices[:1]))

    def compute_budget(self, size: int, n_rows: int) -> _Budget:
        """Divide the path budget between candidates and pilots, to select `size` of `n_rows` rows."""
        solver = self._solver
        paths = min(_MAX_PATHS, _MAX_VALUES // (self._output_count * self._n_columns))
        if solver.rtol and self._network:
            paths = min(paths, _MAX_PASSES * self._network.batch_size // pilots.PILOT_NODE_COUNT)
        elif solver.rtol and solver.max_block_paths:
            paths = min(paths, _MAX_BLOCKS * solver.max_block_paths if solver.is_thread_safe else _MAX_OPAQUE_PATHS)
        paths = max(paths, _MIN_PATHS)

        min_candidates, sufficient_candidates = (size * factor for factor in _CANDIDATES_PER_BASELINE_RANGE)
        if self._is_additive:
            candidate_count = max(
                min_candidates, min(_MAX_ADDITIVE_CANDIDATES, paths // _ADDITIVE_PILOT_COUNT_RANGE[0])
            )
            return _Budget(
                candidate_count, 1, min(n_rows - 1, np.clip(paths // candidate_count, *_ADDITIVE_PILOT_COUNT_RANGE))
            )
        balanced = int((paths * _CANDIDATES_PER_PILOT) ** 0.5)
        candidate_count = min(
            n_rows, max(min_candidates, min(balanced, max(sufficient_candidates, _SUFFICIENT_CANDIDATES)))
        )
        count = min(n_rows, np.clip(paths // candidate_count, *_PILOT_COUNT_RANGE))
        validation_count = -(-count // _PILOTS_PER_VALIDATION_PILOT)
        return _Budget(candidate_count, count - validation_count, validation_count)

    def compute_profile(self, row_indices: Array) -> RowProfile:
        rows = self._rows_at(row_indices)
        try:
            return self._compute_request_profile(self._bound_model.create_request(rows, CallArguments()))
        except ValueError:
            self._bind(rows)  # If the rows are invalid, this raises an error that names background, not X.
            raise

    def _mask_codes(self, points: Array, is_missing: Array | None) -> Array:
        """Return `points` with NaN for the codes of `missing_values`, so that the selection does not depend on them."""
        if self._options.missing_values is None or is_missing is None:
            return points
        return np.where(is_missing, np.nan, points)

    def _compute_request_profile(self, request: Request) -> RowProfile:
        raw = np.empty((request.n_rows, self.outputs.output_count))
        columns = np.empty((request.n_rows, self._limits.shape[1]))
        for batch in request.iter_batches():
            paths = batch.paths
            raw[paths.row_ids] = batch.predict()
            if _has_few_columns(batch) and paths.rows.shape[1] == columns.shape[1]:
                # Clip, or an outlier that is not a candidate would distort all weights. NaN maps to the lower limit.
                clipped = np.fmax(self._mask_codes(paths.rows, paths.rows_missing), self._limits[0])
                columns[paths.row_ids] = np.minimum(clipped, self._limits[1], out=clipped)
            else:
                columns = columns[:, :0]
        if not np.isfinite(raw).all():
            raise ValueError("The model's output is not finite for a row of background; remove that row.")
        return RowProfile(pilots.compute_base_quantities(raw, self.outputs, self._options, self._center), columns)


def _has_few_columns(batch: Batch) -> bool:
    rows = batch.paths.rows
    return (
        isinstance(rows, np.ndarray)
        and isinstance(batch.paths.baselines, np.ndarray)
        and rows.shape[1] <= _MAX_CALIBRATION_COLUMNS
    )


def _warn_of_mean_mismatch(pool: CandidatePool, weights: Array, size: int) -> None:
    mismatch = np.abs(weights @ pool.outputs)
    if (mismatch > _BASE_VALUE_RTOL * np.abs(pool.outputs).max(axis=0)).any():
        warn_user(
            f"n_baselines={size} is too few rows to have the whole background's mean output, so base_values are those "
            f"of the chosen rows, up to {mismatch.max():.2g} from it. The values still add up. To keep the whole "
            f"background's mean, pass n_baselines={max(2 * pool.whitened_outputs.shape[1], 2 * size)} or more."
        )
