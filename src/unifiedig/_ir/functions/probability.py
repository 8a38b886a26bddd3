"""Conversions between scores and probabilities."""

import numpy as np
from scipy.special import log_softmax, softmax

from unifiedig._ir import Array, Differentiable, Function, Matrix, Outputs, Pullback
from unifiedig._ir.functions.affine import Affine, Identity, make_selection
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.elementwise import LOG_SIGMOID, SIGMOID, Elementwise, ScalarFunction

#: Maps the scores of two classes to the margin of the second.
SCORE_DIFFERENCE = Affine([[-1], [1]])


class Softmax(Differentiable):
    def __init__(self, output_count: int) -> None:
        self.n_inputs = self.n_outputs = output_count

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        p = softmax(x, axis=1)
        return p, lambda seeds: p[:, None] * (seeds - seeds @ p[:, :, None])

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        p = self(x)
        from_others = (p * input_error).sum(axis=1, keepdims=True) - p * input_error
        return p * ((1 - p) * input_error + from_others + eps)


class LogSoftmax(Differentiable):
    def __init__(self, output_count: int) -> None:
        self.n_inputs = self.n_outputs = output_count

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        logs = log_softmax(x, axis=1)
        return logs, lambda seeds: seeds - seeds.sum(axis=2, keepdims=True) * np.exp(logs)[:, None]

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        return input_error + input_error.max(axis=1, keepdims=True) + eps * (np.abs(self(x)) + 1)


def _compute_checked_log(p: Array) -> Array:
    if (p <= 0).any():
        raise ValueError(
            "The model gives a class zero probability on a path from the background to X, where its log-odds are "
            "infinite. With Explainer, pass output_scale='probability' to explain the probability itself, which "
            "needs no floor. Or pass probability_floor to set the minimum probability, such as "
            "probability_floor=1e-3; a smaller floor gives the jumps to and from zero more weight."
        )
    return np.log(p)


def _build_log(floor: float | None) -> ScalarFunction:
    if floor is None:
        return ScalarFunction("log", _compute_checked_log, lambda p, y: 1 / p, length_scale=0.0)
    return ScalarFunction(
        "log",
        lambda p: np.log(np.maximum(p, floor)),
        lambda p, y: (p > floor) * np.exp(-y),
        length_scale=0.0,
        has_kinks=True,
    )


def build_floored_log(output_count: int, floor: float | None) -> Function:
    """Build the map from class probabilities to logits, ``log(max(p, floor))``.

    Renormalizing after the floor would shift all logits equally, which affects no output scale.
    """
    return Elementwise(_build_log(floor), output_count)


def build_log_odds(output_count: int, floor: float | None) -> Function:
    """Build the map from independent probabilities to logits. `floor` applies to both p and 1 - p."""
    log = _build_log(floor)

    def compute_value(p: Array) -> Array:
        return log.value(p) - log.value(1 - p)

    def compute_derivative(p: Array, y: Array) -> Array:
        return log.derivative(p, log.value(p)) + log.derivative(1 - p, log.value(1 - p))

    return Elementwise(
        ScalarFunction("log-odds", compute_value, compute_derivative, length_scale=0.0, has_kinks=log.has_kinks),
        output_count,
    )


def build_score_function(outputs: Outputs, floor: float | None) -> Function:
    """Build the map from raw outputs to the explained scores, before any centering."""
    if outputs.kind == "probabilities":
        return build_floored_log(outputs.output_count, floor)
    if outputs.kind == "label_probabilities":
        return build_log_odds(outputs.output_count, floor)
    return Identity(outputs.output_count)


def build_label_logits(outputs: Outputs, floor: float | None) -> Function:
    """Build the map from a multilabel classifier's raw outputs to the logit of each label."""
    if outputs.probabilities:
        return chain(outputs.probabilities, build_log_odds(outputs.output_count, floor))
    return outputs.logits or build_score_function(outputs, floor)


def build_class_logits(outputs: Outputs, floor: float | None) -> Function:
    """Build the map from a classifier's raw outputs to one logit per class."""
    if outputs.is_one_vs_all:
        return build_probability_function(outputs, floor, logarithm=True)
    if outputs.kind == "probabilities" or outputs.probabilities:
        to_probabilities = build_class_probabilities(outputs)
        return chain(to_probabilities, build_floored_log(to_probabilities.n_outputs, floor))
    logits = outputs.logits or build_score_function(outputs, floor)
    return chain(logits, Affine([[0.0, 1.0]])) if logits.n_outputs == 1 else logits


def build_class_probabilities(outputs: Outputs) -> Function:
    """Build the map from a classifier's raw outputs to its `predict_proba`."""
    if outputs.kind == "probabilities" or outputs.probabilities:
        return outputs.probabilities or Identity(outputs.output_count)
    if outputs.is_one_vs_all:
        return build_probability_function(outputs, None, logarithm=False)
    logits = build_class_logits(outputs, None)
    return chain(logits, Softmax(logits.n_outputs))


def build_probability_function(outputs: Outputs, floor: float | None, *, logarithm: bool) -> Function:
    """Build the map from a classifier's raw outputs to each class's or label's probability, or its `logarithm`."""
    if outputs.kind in ("probabilities", "label_probabilities") or outputs.probabilities:
        probabilities = outputs.probabilities or Identity(outputs.output_count)
        if probabilities.n_outputs == 1:
            probabilities = chain(probabilities, Affine([[-1, 1]], [1, 0]))
        return chain(probabilities, build_floored_log(probabilities.n_outputs, floor)) if logarithm else probabilities

    logits = outputs.logits or Identity(outputs.output_count)
    if not (outputs.is_multilabel or outputs.is_one_vs_all):
        if logits.n_outputs > 2:
            return chain(logits, (LogSoftmax if logarithm else Softmax)(logits.n_outputs))
        logits = chain(logits, build_binary_margins(logits.n_outputs))
    return chain(logits, Elementwise(LOG_SIGMOID if logarithm else SIGMOID, logits.n_outputs))


def build_binary_margins(output_count: int) -> Affine:
    """Build the map from a binary classifier's one or two scores to the margin of each class."""
    return Affine([[-1, 1]] if output_count == 1 else [[1, -1], [-1, 1]])


def select_last_output(function: Function) -> Function:
    """Select the last output of `function`. A final elementwise link moves after the selection, so it is scalar."""
    *inner, last = get_stages(function)
    if isinstance(last, Elementwise):
        link_input = chain(*inner or [Identity(last.n_inputs)])
        return chain(_select_last_column(link_input), Elementwise(last.scalar_function, 1))
    return _select_last_column(function)


def _select_last_column(function: Function) -> Function:
    *inner, last = get_stages(function)
    if type(last) is Affine and isinstance(last.weights, np.ndarray):
        # A product with a sparse selection takes a third as long as explaining one row.
        return chain(*inner, Affine(last.weights[:, -1:], last.bias[-1:]))
    return chain(function, make_selection([function.n_outputs - 1], function.n_outputs))
