"""Infers whether the outputs of an opaque model are predictions, class scores or probabilities."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from unifiedig._adapters.fallbacks.predictor import FUNCTION_METHOD, Predictor, get_final_estimator, is_regressor
from unifiedig._adapters.sklearn.fitted import is_multilabel
from unifiedig._inputs.columns import NUMERIC_KINDS
from unifiedig._ir import (
    EPS32,
    EPS64,
    Array,
    Outputs,
    RejectedModelError,
)
from unifiedig._ir.normalization import PROBE_DISTANCES, are_probabilities
from unifiedig._ir.outputs import OutputKind

#: What each `output_kind` declares a plain function's outputs to be.
_DECLARED_KINDS: dict[str, OutputKind] = {"classification": "scores", "multilabel": "label_scores"}
#: Absolute tolerance for rounding errors in probabilities.
_PROBABILITY_TOLERANCE = 1e-4


def infer_outputs(predictor: Predictor, results: Array, probe: Callable[[], Array]) -> Outputs:
    """Return the description of the outputs of `predictor`.

    Parameters
    ----------
    predictor
        The model's method.
    results : (rows,) or (rows, outputs)
        The result of a first call, on floats if the model accepts them.
    probe : callable
        Returns the outputs at points that do not depend on X; see `probe_outputs`.
    """
    subject = (
        "This function" if predictor.method == FUNCTION_METHOD else f"The {predictor.method} of this {predictor.name}"
    )
    if results.ndim > 2:
        raise RejectedModelError(
            f"{subject} returns shape {results.shape[1:]} for a row; pass a function that will flatten that to one "
            "axis."
        )
    if results.dtype.kind not in NUMERIC_KINDS:
        raise RejectedModelError(
            f"{subject} returns {results.dtype}, not numbers; explain a score in place of a label."
        )

    output_count = results[0].size
    eps = EPS32 if results.dtype == np.float32 else EPS64
    kind = _infer_output_kind(predictor)
    _reject_labels(predictor, subject, results, kind)
    if kind == "scores" and predictor.method == FUNCTION_METHOD and _is_normalized(results) and _is_normalized(probe()):
        kind = "probabilities"
    if kind == "probabilities" and (np.abs(results - 0.5) > 0.5 + _PROBABILITY_TOLERANCE).any():
        raise RejectedModelError(f"{subject} returns values outside [0, 1]; pass that method as the model.")
    if kind == "regression" or predictor.classes is None:
        return Outputs(kind, output_count, eps=eps)
    final = get_final_estimator(predictor.model)
    if getattr(final, "multilabel_", False) or (hasattr(final, "classes_") and is_multilabel(final)):
        return Outputs("label_scores" if kind == "scores" else "label_probabilities", output_count, eps=eps)
    labels = tuple(np.asarray(predictor.classes).tolist())
    if len(labels) != (max(output_count, 2) if kind == "scores" else output_count):
        raise RejectedModelError(
            f"{subject} has {output_count} columns for {len(labels)} classes; one column per class is needed."
        )
    is_one_vs_all = kind == "probabilities" and output_count > 1 and not _is_normalized(results)
    return Outputs(kind, output_count, labels, eps, is_one_vs_all=is_one_vs_all)


def _reject_labels(predictor: Predictor, subject: str, results: Array, kind: OutputKind) -> None:
    """Raise if integer or boolean `results` are not declared to be quantities."""
    is_undeclared = predictor.method == FUNCTION_METHOD or (predictor.method == "predict" and kind == "regression")
    is_quantity = predictor.options.resolved_output_kind == "regression" or is_regressor(predictor.owner)
    if results.dtype.kind in "biu" and is_undeclared and not is_quantity:
        raise RejectedModelError(
            f"{subject} returns dtype {results.dtype}, and integer or boolean outputs are class labels; expected "
            "floats. Pass a function that returns scores or probabilities, with output_kind='classification'. "
            "If the outputs are quantities, such as counts, pass output_kind='regression'."
        )


def _infer_output_kind(predictor: Predictor) -> OutputKind:
    if predictor.method == "predict_proba" or (predictor.method == "predict" and predictor.classes is not None):
        return "probabilities"
    if predictor.method == "decision_function":
        is_outlier_detector = hasattr(predictor.model, "offset_") and predictor.classes is None
        return "regression" if is_outlier_detector else "scores"
    return (
        _DECLARED_KINDS.get(predictor.options.resolved_output_kind, "regression")
        if predictor.method == FUNCTION_METHOD
        else "regression"
    )


def probe_outputs(predict: Callable[[Array], Array], baselines: Array, is_movable: Array) -> Array:
    """Return `predict` at random points around `baselines`, (rows, columns), moving the columns in `is_movable`.

    Rows may sum to one by their own nature, so only such points show that the model normalizes its outputs.
    """
    steps = np.random.default_rng(0).random(baselines.shape) * (1 + np.abs(baselines))
    outputs = []
    for distance in PROBE_DISTANCES:
        # The model may reject points outside its domain with any exception.
        with suppress(Exception), np.errstate(all="ignore"):
            outputs.append(predict(np.where(is_movable, baselines + distance * steps, baselines)))
    return np.concatenate(outputs) if outputs else predict(baselines)


def _is_normalized(outputs: Array) -> bool:
    return are_probabilities(outputs, _PROBABILITY_TOLERANCE)
