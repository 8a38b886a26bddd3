"""Evaluates the deletion curves of an explanation."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._binding import Binding
from unifiedig._deletion.groups import describe_features, iter_deletion_groups
from unifiedig._deletion.targets import create_scaled_request, iter_candidate_arguments
from unifiedig._deletion.units import NO_UNIT, SAME_INPUT_HINT, Units, find_units
from unifiedig._engine.scales import Scale
from unifiedig._explanation import Explanation, ExplanationRecord, unwrap_explanation
from unifiedig._inputs.alignment import find_row_indices
from unifiedig._ir import EPS32, Array, CallArguments, Request, iter_chunks
from unifiedig._ir.deletion import DeletionGroup, DeletionPoints
from unifiedig._ir.memory import compute_batch_size

ORDERS = "largest", "smallest", "random"
DEFAULT_FRACTIONS = tuple(step / 10 for step in range(11))
#: An endpoint must agree with the explanation's in this fraction of the model's digits.
_DIGIT_FRACTION = 0.5
#: A product such as 0.35 * 10 may fall just below the half from which it is rounded up.
_ROUNDING_OFFSET = 0.5 + 1e-9


def compute_deletion_curve(
    binding: Binding, X: Any, explanation: Explanation, arguments: CallArguments, fractions: Any, seed: int
) -> pd.DataFrame:
    """Implement `Explainer.compute_deletion_curve`. `arguments` are in the row order of X."""
    fractions = _read_fractions(fractions)
    if not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, but got {seed!r}.")
    labels = binding.get_row_labels(X)
    record = _read_explanation(explanation, labels)

    errors = []
    for candidate in iter_candidate_arguments(record, arguments):
        try:
            request, scale = create_scaled_request(binding, X, candidate, record.output_scale)
            outputs = _compute_outputs(request, scale, record, fractions, seed)
        except ValueError as error:
            errors.append(error)
        else:
            return _build_frame(outputs, record.row_labels if labels is None else labels, fractions)
    raise errors[0]


def _read_fractions(fractions: Any) -> Array:
    values = np.asarray(fractions)
    is_valid = values.ndim == 1 and values.size and values.dtype.kind in "iuf" and ((values >= 0) & (values <= 1)).all()
    if not is_valid:
        raise ValueError(f"fractions must be a non-empty sequence of numbers from 0 to 1, but got {fractions!r:.80}.")
    return values.astype(float)


def _read_explanation(explanation: Explanation, labels: pd.Index | None) -> ExplanationRecord:
    """Return the record of `explanation`, with its rows in the order of the index `labels` of X if both have one."""
    if not isinstance(explanation, Explanation):
        raise TypeError(f"explanation must be an Explanation, but got a {type(explanation).__name__}.")
    record = unwrap_explanation(explanation)
    record.check_not_empty("compute_deletion_curve")
    if record.layout.output_shape:
        raise ValueError(
            f"explanation has outputs of shape {record.layout.output_shape}, but features are ranked by one output. "
            "Explain one, as in explainer(X, target='predicted'), and without per_token."
        )
    if labels is None or record.index is None:
        return record
    return record.take_rows(find_row_indices(record.index, labels, "explanation", "X"))


def _compute_outputs(request: Request, scale: Scale, record: ExplanationRecord, fractions: Array, seed: int) -> Array:
    """Return the explained output, (rows, orders, fractions)."""
    if record.row_count != request.n_rows:
        raise ValueError(f"explanation has {record.row_count} rows, but X has {request.n_rows}. {SAME_INPUT_HINT}")
    template = describe_features(request)
    outputs = np.empty((request.n_rows, len(ORDERS), len(fractions)))
    for group in iter_deletion_groups(request):
        for rows in _iter_row_blocks(group):
            row_ids = group.row_ids[rows]
            units = find_units(record.layout, template, group, row_ids)
            block = _RowBlock(group, rows, scale, _rank_features(units, seed))
            unit_count = units.values.shape[1]
            at_rows, at_baselines = block.compute_endpoints(unit_count)
            _verify_endpoints(record, row_ids, units, at_rows, at_baselines, request.outputs.eps)

            # Fractions that delete equally many units share one evaluation.
            counts, inverse = np.unique((fractions * unit_count + _ROUNDING_OFFSET).astype(int), return_inverse=True)
            is_interior = (counts > 0) & (counts < unit_count)
            curves = np.where(counts == 0, at_rows[:, None], at_baselines[:, None])[:, None].repeat(len(ORDERS), 1)
            curves[..., is_interior] = block.compute_means(len(ORDERS), counts[is_interior])
            outputs[row_ids] = curves[..., inverse]
    return outputs


def _iter_row_blocks(group: DeletionGroup) -> Iterator[Array]:
    """Yield indices into `group.row_ids`, in blocks whose ranks fit the memory budget."""
    for span in iter_chunks(len(group.row_ids), compute_batch_size(len(ORDERS) * group.feature_count)):
        yield np.arange(span.start, span.stop)


def _rank_features(units: Units, seed: int) -> Array:
    """Return each feature's rank, (rows, orders, features). A feature without a unit ranks after all others."""
    row_count, unit_count = units.values.shape
    if not np.isfinite(units.values).all():
        raise ValueError("explanation has values that are not finite, so they cannot be ranked; drop those rows.")
    random = [np.random.default_rng([seed, checksum]).permutation(unit_count) for checksum in units.checksums]
    largest = np.argsort(-units.values, axis=1, kind="stable")
    smallest = np.argsort(units.values, axis=1, kind="stable")
    ranks = np.full((row_count, len(ORDERS), unit_count + 1), unit_count, np.int32)
    np.put_along_axis(ranks, np.stack([largest, smallest, random], axis=1), np.arange(unit_count), axis=2)
    return ranks[..., np.where(units.unit_indices == NO_UNIT, unit_count, units.unit_indices)]


class _RowBlock:
    """The `rows` of a group, with `ranks` of shape (rows, orders, features)."""

    def __init__(self, group: DeletionGroup, rows: Array, scale: Scale, ranks: Array) -> None:
        self._group = group
        self._rows = rows
        self._scale = scale
        self._ranks = ranks.reshape(len(rows) * len(ORDERS), -1)

    def compute_endpoints(self, unit_count: int) -> tuple[Array, Array]:
        """Return the outputs with no unit deleted and with all, each of shape (rows,)."""
        at_rows = self.compute_means(1, np.array([0]), uses_baselines=False)
        return at_rows.ravel(), self.compute_means(1, np.array([unit_count])).ravel()

    def compute_means(self, order_count: int, counts: Array, *, uses_baselines: bool = True) -> Array:
        """Return the mean output over the baselines, (rows, order_count, len(counts)), one batch at a time."""
        group = self._group
        is_paired = group.weights.ndim == 2
        baseline_count = group.weights.shape[-1]
        shape = len(self._rows), order_count, len(counts), baseline_count if uses_baselines else 1
        means = np.zeros(shape[:3])
        for span in iter_chunks(means.size * shape[3], group.batch_size):
            row, order, count, baseline = np.unravel_index(np.arange(span.start, span.stop), shape)
            rows = self._rows[row]
            baselines = rows * baseline_count + baseline if is_paired else baseline
            points = DeletionPoints(rows, baselines, self._ranks, row * len(ORDERS) + order, counts[count])
            raw_outputs = np.asarray(group.evaluate(points), float)
            outputs = self._scale.function(raw_outputs, group.row_ids[rows])[:, 0]
            weights = group.weights.ravel()[baselines] if uses_baselines else 1.0
            np.add.at(means, (row, order, count), weights * outputs)
        return means


def _verify_endpoints(
    record: ExplanationRecord, row_ids: Array, units: Units, at_rows: Array, at_baselines: Array, eps: float
) -> None:
    """Raise unless the curves start and end at the outputs that `record` explains. A constructed record has none."""
    base_values = record.base_values[row_ids]
    predictions = base_values + units.values.sum(axis=1) + record.completeness_error[row_ids]
    magnitude = np.abs(base_values) + np.abs(units.values).sum(axis=1)
    # Rounding is relative to the raw outputs, which are larger than a margin or a log probability near zero.
    magnitude = np.maximum(magnitude, record.output_scale != "prediction")
    tolerance = max(eps, EPS32) ** _DIGIT_FRACTION * magnitude
    for location, actual, expected in ("at", at_rows, predictions), ("at the baselines of", at_baselines, base_values):
        is_different = (np.abs(actual - expected) > tolerance) & ~np.isnan(predictions)
        if is_different.any():
            index = is_different.argmax()
            raise ValueError(
                f"The output {location} row {row_ids[index]} of X is {actual[index]:.6g}, but explanation has "
                f"{expected[index]:.6g}. Use the explainer that computed it, with the same X and offset, and pass "
                "its target and versus if output_names does not determine them."
            )


def _build_frame(outputs: Array, labels: pd.Index, fractions: Array) -> pd.DataFrame:
    row, order, fraction = np.indices(outputs.shape).reshape(3, -1)
    return pd.DataFrame(
        {
            "row": labels.to_flat_index().take(row),
            "order": pd.array(ORDERS, dtype="str").take(order),
            "fraction": fractions[fraction],
            "output": outputs.ravel(),
        }
    )
