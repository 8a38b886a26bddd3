"""Runs one call: plans, integrates and verifies each batch of rows, and assembles the result chunk by chunk."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from unifiedig._engine.baseline_selection.replicate import (
    ReplicateRequest,
    RowSample,
    estimate_background_error,
    warn_of_background_error,
)
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._engine.plans import PlanCache
from unifiedig._engine.progress import Progress
from unifiedig._engine.result_size import check_result_size
from unifiedig._engine.scales import Scale
from unifiedig._engine.standard_errors import add_moments, compute_standard_error
from unifiedig._engine.verification import CompletenessCheck
from unifiedig._explanation import ExplanationRecord, create_layout
from unifiedig._explanation.per_token import apply_resolved_outputs
from unifiedig._ir import Array, Batch, Paths, Request, ResultChunk, Solver


class OutputSpec(NamedTuple):
    """The output scale that a call explains."""

    scale: Scale
    #: Returns the scale of one batch. Set if the scale depends on the model's predictions for the rows.
    get_batch_scale: Callable[[Batch], Scale] | None = None


def explain_request(
    request: Request, output_spec: OutputSpec, plans: PlanCache, replicate: ReplicateRequest | None = None
) -> tuple[ExplanationRecord, Array]:
    """Explain all rows of `request`, and estimate the background error from `replicate` if there is one.

    Return the result and each row's entry of `Scale.variant_ids`, of shape (rows,).
    """
    options = plans.options
    output_count = output_spec.scale.function.n_outputs
    check_result_size(request.n_values * (1 + options.standard_error), output_count)
    shape = output_spec.scale.shape
    with (
        Progress(request.n_rows, options.progress) as progress,
        BlockExecutor(options.n_jobs, progress.advance) as executor,
    ):
        producer = _ChunkProducer(request, output_spec, plans, executor)
        if replicate is None:
            features = request.assemble_result(producer.iter_chunks(), shape)
            background_error = None
        else:
            sample = RowSample(request.n_rows)
            features = request.assemble_result(map(sample.record_chunk, producer.iter_chunks()), shape)
            replicated = _explain_sample(replicate.request, output_spec, plans, executor)
            background_error = estimate_background_error(sample.values, replicated.values, replicate)
            warn_of_background_error(background_error, options.n_baselines)
    check = producer.check
    check.report_failures()
    method = "; ".join(producer.methods)
    standard_errors = (
        request.assemble_result(producer.standard_errors, shape).values if options.standard_error else None
    )
    record = ExplanationRecord(
        layout=create_layout(features, shape, standard_errors),
        base_values=check.base_values.reshape(-1, *shape),
        completeness_error=check.completeness_error.reshape(-1, *shape),
        integration_error=check.integration_error,
        background_error=background_error,
        output_names=list(output_spec.scale.output_names),
        output_labels=output_spec.scale.labels,
        output_scale=output_spec.scale.name,
        method=method if check.is_exact else method.replace("exact ", ""),
        attribute_after=getattr(request, "attribute_after", options.attribute_after),
        held_inputs=tuple(part.name for part in features.inputs.values() if part.is_held),
        index=features.index,
    )
    if request.outputs.resolved:
        record = apply_resolved_outputs(record, request.outputs.resolved)
    return record, producer.variant_ids


def _explain_sample(request: Request, output_spec: OutputSpec, plans: PlanCache, executor: BlockExecutor) -> RowSample:
    """Return the sampled rows of `request` with their attributions."""
    sample = RowSample(request.n_rows)
    for batch in request.iter_batches():
        row_indices = sample.find_rows(batch.paths.row_ids)
        if not len(row_indices):
            continue
        scale = output_spec.scale if output_spec.get_batch_scale is None else output_spec.get_batch_scale(batch)
        solver = plans.get_plan(batch, scale).solver
        paths = batch.paths.select_block(row_indices)
        output_count = max(scale.function.n_outputs, solver.inner_output_count)
        for span, estimate in executor.submit_paths(solver, paths, output_count, counted=False):
            sample.record_chunk(ResultChunk(paths.row_ids[span], estimate.values, batch.feature_indices))
    return sample


class _ChunkProducer:
    """Produces the chunks of a result, and collects the checks, method names and standard errors as it does."""

    def __init__(self, request: Request, output_spec: OutputSpec, plans: PlanCache, executor: BlockExecutor) -> None:
        self._request = request
        self._output_spec = output_spec
        self._plans = plans
        self._options = options = plans.options
        self._executor = executor
        self.check = CompletenessCheck(request.n_rows, output_spec.scale.function.n_outputs, request.outputs, options)
        self.methods: dict[str, None] = {}
        # Zeros take no memory until they are written, which happens only for a scale with variants.
        self.variant_ids = np.zeros(request.n_rows, int)
        self.standard_errors: list[ResultChunk] = []

    def iter_chunks(self) -> Iterator[ResultChunk]:
        """Yield the chunks of every batch. Rows that fail are yielded again from the batch's fallback, if any."""
        for batch in self._request.iter_batches():
            scale = self._output_spec.scale
            if self._output_spec.get_batch_scale is not None:
                batch = replace(batch, predict=cache(batch.predict))
                scale = self._output_spec.get_batch_scale(batch)
            yield from self._iter_batch_chunks(batch, scale)
            if batch.fallback and len(failed_rows := self.check.retract_failures(batch.paths.row_ids)):
                yield from self._iter_batch_chunks(batch.fallback(failed_rows), scale)

    def _iter_batch_chunks(self, batch: Batch, scale: Scale) -> Iterator[ResultChunk]:
        paths = batch.paths
        if scale.variant_ids is not None:
            self.variant_ids[paths.row_ids] = scale.variant_ids[paths.row_ids]
        solver, baseline_cache = self._plans.get_plan(batch, scale)
        output_count = max(scale.function.n_outputs, solver.inner_output_count)
        shared_errors = None
        if self._options.standard_error:
            _require_multiple_baselines(paths)
            if solver.max_block_paths is None:
                shared_errors = self._compute_additive_errors(solver, paths, output_count)
            else:
                solver = add_moments(solver)

        estimates = self._executor.submit_paths(solver, paths, output_count)
        raw_outputs = np.asarray(batch.predict(), float)
        is_sampled = False
        for span, estimate in estimates:
            self.check.check_estimate(batch, scale, solver, raw_outputs, span, estimate, baseline_cache)
            chunk = ResultChunk(paths.row_ids[span], estimate.values, batch.feature_indices)
            is_sampled |= not solver.rtol and estimate.variance is not None and bool(estimate.variance.any())
            if self._options.standard_error:
                errors = (
                    compute_standard_error(estimate, paths.weights) if shared_errors is None else shared_errors(span)
                )
                self.standard_errors.append(chunk._replace(values=errors))
            yield chunk
        self.methods[solver.method] = None
        if is_sampled:
            self.methods["large ties by permutation sampling"] = None

    def _compute_additive_errors(self, solver: Solver, paths: Paths, output_count: int) -> Callable[[slice], Array]:
        """Return a function from a row span to its standard errors, for a model without interactions.

        The errors of such a model depend only on the selected output, so one row per variant is evaluated.
        """
        _, first_indices, inverse = np.unique(self.variant_ids[paths.row_ids], return_index=True, return_inverse=True)
        order = np.argsort(first_indices)
        estimates = self._executor.submit_paths(
            add_moments(solver), paths.select_block(first_indices[order]), output_count, counted=False
        )
        errors = np.concatenate([compute_standard_error(estimate, paths.weights) for _, estimate in estimates])
        return lambda span: errors[np.argsort(order)[inverse[span]]]


def _require_multiple_baselines(paths: Paths) -> None:
    if paths.baselines_per_row < 2:
        raise ValueError(
            "standard_error=True needs a background of several rows, sampled at random, but got one baseline. "
            "Pass more rows, or omit standard_error."
        )
