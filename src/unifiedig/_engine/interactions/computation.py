"""Runs a call of `compute_interactions`: the attributions, their interactions and the estimates of their errors."""

from dataclasses import replace
from typing import Any

import numpy as np

from unifiedig._engine.baseline_selection.replicate import ReplicateRequest, RowSample, warn_of_background_error
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._engine.call import ExplanationCall
from unifiedig._engine.endpoints import ROUNDING_FACTOR
from unifiedig._engine.interactions.accumulator import InteractionAccumulator, count_features
from unifiedig._engine.progress import Progress
from unifiedig._engine.verification import report_interaction_errors
from unifiedig._explanation.interactions import InteractionRecord, find_feature_indices, list_features
from unifiedig._inputs.request import TableRequest
from unifiedig._ir import TINY, Array
from unifiedig._ir.memory import require_memory
from unifiedig._networks.tensor_request import TensorRequest

#: Interactions count as at least this fraction of the attributions, so that rounding has no large relative error.
_MIN_NORM_FRACTION = 1e-3
_SIZE_HINT = "Pass features=[...] to compute the interactions with only those features, or pass fewer rows."


def compute_interactions(call: ExplanationCall, features: Any) -> InteractionRecord:
    """Compute the interactions of all features with `features`, as passed by the user; None means all."""
    request = call.request
    if not isinstance(request, TableRequest | TensorRequest):
        raise TypeError(
            "compute_interactions needs a model of tables or arrays, but X holds texts or media, whose features "
            "differ from row to row. Call the explainer for their attributions."
        )
    features = list_features(features)
    feature_count = count_features(request)
    held_count = feature_count if features is None else min(len(features), feature_count)
    output_count = call.output_spec.scale.function.n_outputs
    require_memory(request.n_rows * feature_count * held_count * output_count, _SIZE_HINT)

    explanation = call.explain()
    held_features = find_feature_indices(features, explanation)
    with Progress(request.n_rows, call.options.progress) as progress, BlockExecutor(call.options.n_jobs) as executor:
        accumulator = InteractionAccumulator(call, request, held_features, executor, progress.advance)
        for batch in request.iter_batches():
            accumulator.add_batch(batch, np.arange(batch.paths.n_rows))
        record = InteractionRecord(
            explanation=explanation,
            held_features=held_features,
            off_diagonal=accumulator.values.reshape(*accumulator.values.shape[:3], *call.output_spec.scale.shape),
            integration_error=explanation.integration_error,
            method=explanation.method if accumulator.check.is_exact else explanation.method.replace("exact ", ""),
        )
        if call.replicate is not None:
            background_error = _estimate_background_error(call, call.replicate, record, executor)
            warn_of_background_error(background_error, call.options.n_baselines, "interactions")
            record = replace(record, background_error=background_error)

    if accumulator.check.is_exact and not explanation.integration_error.any():
        return record
    return replace(record, integration_error=_check_integration_error(call, accumulator, record))


def _check_integration_error(
    call: ExplanationCall, accumulator: InteractionAccumulator, record: InteractionRecord
) -> Array:
    """Report inaccurate rows, and return the estimated relative L1 error of each row's matrix."""
    explanation = record.explanation
    norm = record.compute_row_norms()
    column_errors = np.sqrt(accumulator.variance)
    output_magnitude = np.abs(explanation.base_values).reshape(len(norm), -1).sum(axis=1) + norm
    excess = np.maximum(column_errors.max(axis=1) - ROUNDING_FACTOR * call.request.outputs.eps * output_magnitude, 0)
    report_interaction_errors(excess, norm, accumulator.path_norm, call.options, accumulator.hint)

    # Each off-diagonal error enters the diagonal too, as does the error of the attributions.
    attribution_error = explanation.integration_error * explanation.layout.compute_row_norms()
    error = 2 * column_errors.sum(axis=1) + attribution_error
    return np.divide(error, norm, out=(excess > 0).astype(float), where=norm > 0)


def _estimate_background_error(
    call: ExplanationCall, replicate: ReplicateRequest, record: InteractionRecord, executor: BlockExecutor
) -> float:
    """Return the relative L1 error of the off-diagonal entries that results from selecting baselines.

    The selection matches the attributions of the whole background, so their error understates this one.
    """
    sample = RowSample(replicate.request.n_rows)
    accumulator = InteractionAccumulator(call, replicate.request, record.held_features, executor)
    for batch in replicate.request.iter_batches():
        if len(row_indices := sample.find_rows(batch.paths.row_ids)):
            accumulator.add_batch(batch, row_indices)

    row_ids = sample.find_rows(np.arange(replicate.request.n_rows))
    selected = record.off_diagonal[row_ids].ravel()
    replicated = accumulator.values[row_ids].ravel()
    attribution_norm = record.explanation.layout.compute_row_norms()[row_ids].sum()
    norm = max(np.abs(selected + replicated).sum() / 2, _MIN_NORM_FRACTION * attribution_norm, TINY)
    return float(replicate.error_factor * np.abs(selected - replicated).sum() / norm)
