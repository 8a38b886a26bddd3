"""Verifies on a sample that a model's output changes only by jumps at thresholds of single features."""

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.opaque.scan.lines import PathEvaluator, Spans

#: The number of spans that are tested, and the fraction of them that may fail by coincidence.
_SAMPLE_SIZE = 48
_MAX_FAILURE_FRACTION = 1 / 8
#: Distances from a jump, as fractions of the path. The first exceeds the spread of a tie due to rounding.
_NEAR_DISTANCE = 1e-5
_FAR_DISTANCE = 16e-5
_SUBDIVISION_COUNT = 16


def require_thresholds(evaluator: PathEvaluator, changed_spans: Spans) -> None:
    """Raise `ValueError` if the output in `changed_spans` is continuous, random or jumps at oblique boundaries."""
    if not len(changed_spans.line):
        return
    spans = _refine_spans(
        evaluator, changed_spans.select(np.unique(np.arange(_SAMPLE_SIZE) * len(changed_spans.line) // _SAMPLE_SIZE))
    )
    times = np.stack(
        [
            spans.start - _FAR_DISTANCE,
            spans.start - _NEAR_DISTANCE,
            spans.end + _NEAR_DISTANCE,
            spans.end + _FAR_DISTANCE,
        ]
    ).clip(0, 1)
    outputs = evaluator.evaluate_points(np.tile(spans.line, 4), times.ravel()).reshape(4, *spans.before.shape)
    output_sequence = np.stack([*outputs[:2], spans.before, spans.after, *outputs[2:]])
    changes = ~spans.are_equal(output_sequence[:-1], output_sequence[1:])
    if changes.all(axis=0).mean() > _MAX_FAILURE_FRACTION:
        raise ValueError(
            "The model's output changes continuously along a path, or at random, so fallback='tree_numeric' cannot "
            "find its jumps. If the model is smooth, use fallback='finite_difference'."
        )
    is_isolated = changes.sum(axis=0) == 1
    # One failure may be two thresholds that happen to be met close together.
    if _is_oblique(evaluator, spans.select(is_isolated), times[:, is_isolated]).sum() > max(
        _MAX_FAILURE_FRACTION * is_isolated.sum(), 1
    ):
        raise ValueError(
            "The model jumps at boundaries that mix several features, so fallback='tree_numeric' cannot attribute "
            "the jumps. If a pipeline step does the mixing, pass attribute_after to attribute to its outputs."
        )


def _refine_spans(evaluator: PathEvaluator, spans: Spans) -> Spans:
    """Return a subinterval of each span, no longer than `_NEAR_DISTANCE`, in which the output changes."""
    span_indices = np.arange(len(spans.line))
    while (spans.end - spans.start).max() > _NEAR_DISTANCE:
        times = np.linspace(spans.start, spans.end, _SUBDIVISION_COUNT + 1)
        outputs = evaluator.evaluate_points(np.tile(spans.line, _SUBDIVISION_COUNT + 1), times.ravel()).reshape(
            -1, *spans.before.shape
        )
        # Prefer central subintervals, since a jump at an endpoint of the path cannot be probed on both sides.
        center_distance = np.abs(np.arange(_SUBDIVISION_COUNT) - _SUBDIVISION_COUNT // 2)
        has_changed = ~spans.are_equal(outputs[:-1], outputs[1:])
        selected = (has_changed / (1 + center_distance)[:, None]).argmax(axis=0)
        spans = Spans(
            spans.line,
            times[selected, span_indices],
            times[selected + 1, span_indices],
            outputs[selected, span_indices],
            outputs[selected + 1, span_indices],
            spans.noise,
        )
    return spans


def _is_oblique(evaluator: PathEvaluator, spans: Spans, times: Array) -> Array:
    """Return whether each span's jump is at an oblique boundary. `times`, (4, spans), has two times on each side.

    With axis-aligned thresholds, the output depends only on each feature's side of the jump, not on its distance.
    """
    random_coalition = np.random.default_rng(0).random((len(spans.line), evaluator.is_moving.shape[1])) < 0.5
    windows = [spans._replace(start=times[start], end=times[end]) for start, end in [(0, 1), (2, 3), (0, 2), (1, 3)]]
    outputs = evaluator.evaluate_coalitions(
        windows[0].concatenate(*windows[1:]), np.tile([random_coalition, ~random_coalition], (1, 4, 1))
    )
    both_before, both_after, early, late = np.split(outputs, 4, axis=1)
    is_invariant = (
        spans.are_equal(both_before, spans.before)
        & spans.are_equal(both_after, spans.after)
        & spans.are_equal(early, late)
    )
    return ~(is_invariant[0] & is_invariant[1])
