"""Runs a solver on a thread pool, in blocks of bounded time and memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, pairwise, product, starmap
from typing import Self

from joblib import cpu_count

from unifiedig._ir import Array, Estimate, Paths, Solver, iter_chunks
from unifiedig._ir.memory import BATCH_ELEMENTS

#: The maximum number of values (rows × outputs × columns) that one block returns.
_MAX_BLOCK_ELEMENTS = BATCH_ELEMENTS // 2
#: The number of blocks per thread that are submitted ahead of the one being collected.
_PENDING_BLOCKS_PER_THREAD = 8
#: Spans of rows start at a multiple of this where they can, so that kernels fill their SIMD vectors.
_ROW_ALIGNMENT = 32
#: A call of one block is shared among threads, in parts of at least the maximum block size divided by this.
_MAX_BLOCK_DIVISOR = 8
_CPU_COUNT: int = cpu_count()


class BlockExecutor:
    """The thread pool of one call. Exiting the context, as on Ctrl-C, stops each thread after its current block."""

    def __init__(self, n_jobs: int | None, advance: Callable[[float], None] = lambda rows: None) -> None:
        """`advance` is called on the calling thread after each block, with the work done measured in rows."""
        self._n_jobs = _CPU_COUNT if n_jobs in (None, -1) else n_jobs
        #: Created for the first call with several blocks.
        self._pool: ThreadPoolExecutor | None = None
        self._advance = advance

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # A running block writes only to arrays that it allocated, so after an error it need not be awaited.
        if self._pool is not None:
            self._pool.shutdown(wait=error is None, cancel_futures=True)
        # KeyboardInterrupt is wrapped in SystemError when a kernel returns, and in RuntimeError during a lock wait.
        while isinstance(error, SystemError | RuntimeError):
            error = error.__cause__ or error.__context__
            if isinstance(error, KeyboardInterrupt):
                raise error from None

    def submit_paths(
        self, solver: Solver, paths: Paths, n_outputs: int, *, counted: bool = True
    ) -> Iterator[tuple[slice, Estimate]]:
        """Start the worker threads and return an iterator over (row span, estimate), in row order.

        The caller can do other work before iterating. With ``counted=False`` the progress bar does not advance.
        """
        spans, parts, estimates = self._submit_blocks(solver, paths, n_outputs)
        return self._iter_span_totals(estimates, spans, len(parts), counted)

    def iter_path_values(self, solver: Solver, paths: Paths, n_outputs: int) -> Iterator[tuple[slice, slice, Array]]:
        """Yield a row span, a baseline span and their per-path values (rows, baselines, outputs * features)."""
        per_path_solver = replace(solver, stores_path_values=True)
        spans, parts, estimates = self._submit_blocks(per_path_solver, replace(paths, per_path=True), n_outputs)
        for (span, part), estimate in zip(product(spans, parts), estimates, strict=True):
            yield span, part, estimate.values.reshape(span.stop - span.start, part.stop - part.start, -1)

    def _submit_blocks(
        self, solver: Solver, paths: Paths, n_outputs: int
    ) -> tuple[list[slice], list[slice], Iterator[Estimate]]:
        """Return the row spans, the baseline spans, and an iterator over the estimates of their Cartesian product."""
        block_size = _compute_block_size(solver, paths, n_outputs)
        spans = self._split_rows(solver, paths, block_size, n_outputs)
        parts = list(iter_chunks(paths.baselines_per_row, block_size or paths.baselines_per_row))
        if len(spans) * len(parts) == 1:
            return spans, parts, map(solver.attribute, [paths])
        blocks = starmap(paths.select_block, product(spans, parts))
        if self._n_jobs == 1 or not solver.is_thread_safe:
            return spans, parts, map(solver.attribute, blocks)
        pool = self._pool = self._pool or ThreadPoolExecutor(self._n_jobs, "unifiedig")
        futures = (pool.submit(solver.attribute, block) for block in blocks)
        running = deque(islice(futures, _PENDING_BLOCKS_PER_THREAD * self._n_jobs))
        return spans, parts, _iter_results(running, futures)

    def _split_rows(self, solver: Solver, paths: Paths, block_size: int | None, n_outputs: int) -> list[slice]:
        """Split the rows into near-equal spans of at most `block_size` paths, balanced over the threads."""
        n_rows = paths.n_rows
        max_entries = _compute_max_entries(paths, n_outputs)
        if block_size is not None:
            max_entries = min(max_entries, block_size // paths.baselines_per_row)
        thread_count = self._n_jobs if solver.is_thread_safe else 1
        unit_rows = _ROW_ALIGNMENT if min(max_entries, n_rows // thread_count) >= _ROW_ALIGNMENT else 1
        unit_count = -(-n_rows // unit_rows)
        count = -(-unit_count // max(max_entries // unit_rows, 1))
        if count > 1:
            count = min(unit_count, count + -count % thread_count)
        elif block_size is not None:
            count = max(count, min(unit_count, thread_count, _MAX_BLOCK_DIVISOR * paths.path_count // block_size))
        bounds = [min(unit_count * k // count * unit_rows, n_rows) for k in range(1, count + 1)]
        return list(starmap(slice, pairwise([0, *bounds])))

    def _iter_span_totals(
        self, parts: Iterator[Estimate], spans: list[slice], count: int, counted: bool
    ) -> Iterator[tuple[slice, Estimate]]:
        """Yield each row span with the sum of its `count` consecutive estimates, one per baseline span."""
        for span in spans:
            total = None
            for part in islice(parts, count):
                total = part if total is None else total.add_estimate(part)
                self._advance(counted * (span.stop - span.start) / count)
            assert total is not None
            yield span, total


def _compute_max_entries(paths: Paths, n_outputs: int) -> int:
    """Return the maximum number of rows, or paths, whose values fit in one block."""
    return max(1, _MAX_BLOCK_ELEMENTS // (n_outputs * max(paths.rows.shape[1], paths.n_features)))


def _compute_block_size(solver: Solver, paths: Paths, n_outputs: int) -> int | None:
    """Return the maximum number of paths in a block, or None if there is no limit."""
    if not (solver.stores_path_values or (paths.paired and solver.max_block_paths is None)):
        return solver.max_block_paths
    max_entries = _compute_max_entries(paths, n_outputs)
    return min(solver.max_block_paths or max_entries, max_entries)


def _iter_results(running: deque[Future[Estimate]], unsubmitted: Iterator[Future[Estimate]]) -> Iterator[Estimate]:
    """Yield results in order, submitting one more block for each that finishes."""
    while running:
        estimate = running.popleft().result()
        running.extend(islice(unsubmitted, 1))
        yield estimate
