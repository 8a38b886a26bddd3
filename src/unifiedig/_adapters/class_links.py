"""Conversions from a classifier's scores to probabilities and predicted classes."""

from dataclasses import replace

from unifiedig._ir import Array, Function, Outputs
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain

#: Maps the positive class's probability to the probabilities of both classes.
TO_BOTH_CLASSES = Affine([[-1, 1]], [1, 0])


def attach_probability_link(outputs: Outputs, link: Function) -> Outputs:
    """Return binary `outputs` with `link(margin)` as the probability, as a booster's wrapper assumes for any
    objective.
    """

    def predict_class(scores: Array) -> Array:
        return (link(scores)[:, 0] > 0.5).astype(int)

    return replace(outputs, probabilities=chain(link, TO_BOTH_CLASSES), predict_class=predict_class)


def classify_zero_as_positive(scores: Array) -> Array:
    """Return class indices for binary `scores` (rows, 1), with the decision boundary in the positive class."""
    return (scores[:, 0] >= 0).astype(int)
