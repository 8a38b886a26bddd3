"""Converts any request to groups of rows in which features can be deleted."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from unifiedig._inputs.request import TableRequest
from unifiedig._ir import Array, AssembledResult, Batch, Request
from unifiedig._ir.deletion import DeletionGroup, DeletionPoints, SupportsDeletion
from unifiedig._ir.memory import compute_batch_size
from unifiedig._networks.text import TextRequest


def describe_features(request: Request) -> AssembledResult:
    """Return a result of `request` without chunks: its shapes, names, inputs and spans are valid, but no values."""
    if isinstance(request, TableRequest):
        return AssembledResult(np.broadcast_to(0.0, request.table.shape), None, request.names)
    return request.assemble_result((), ())


def iter_deletion_groups(request: Request) -> Iterator[DeletionGroup]:
    """Yield groups that together have every row of `request`."""
    if isinstance(request, SupportsDeletion):
        yield from request.iter_deletion_groups()
        return
    for batch in request.iter_batches():
        # A fallback makes the model's plain call, which also covers inputs that act outside the attribution points.
        batch = batch.fallback(batch.paths.row_ids) if batch.fallback else batch
        paths = batch.paths
        weights = paths.group_by_row(paths.weights) if paths.paired else paths.weights
        batch_size = compute_batch_size(max(paths.rows.shape[1], paths.n_sources, batch.function.n_outputs))
        group = DeletionGroup(paths.row_ids, weights, partial(_evaluate_columns, batch), batch_size, paths.n_sources)
        if isinstance(request, TextRequest) or getattr(request, "has_tokens", False):
            yield from _split_texts(batch, group)
        else:
            yield group


def _split_texts(batch: Batch, group: DeletionGroup) -> Iterator[DeletionGroup]:
    """Yield one group for each text, since the number of tokens that move differs between texts."""
    for index in range(len(group.row_ids)):
        rows = slice(index, index + 1)
        paths = batch.paths.select_block(rows)
        yield group._replace(
            row_ids=paths.row_ids,
            weights=paths.weights,
            evaluate=partial(_evaluate_columns, replace(batch, paths=paths)),
            is_moving=(paths.rows != paths.baselines).any(axis=0),
        )


def _evaluate_columns(batch: Batch, points: DeletionPoints) -> Array:
    """Evaluate the function of `batch` with the columns of the deleted features at the baseline."""
    paths = batch.paths
    columns = np.where(points.build_mask(paths.source), paths.baselines[points.baselines], paths.rows[points.rows])
    return batch.function(columns, paths.row_ids[points.rows])
