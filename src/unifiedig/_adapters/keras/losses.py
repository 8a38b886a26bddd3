"""Infers the kind of a Keras model's outputs from the loss that it was compiled with."""

from typing import Any

import keras

from unifiedig._ir.outputs import OutputKind

_BINARY_LOSSES = frozenset({"binary_crossentropy", "binary_focal_crossentropy"})
_CLASSIFICATION_LOSSES = frozenset({
    "categorical_crossentropy", "categorical_focal_crossentropy", "categorical_generalized_cross_entropy",
    "categorical_hinge", "hinge", "sparse_categorical_crossentropy", "squared_hinge",
})  # fmt: skip
_REGRESSION_LOSSES = frozenset({
    "cosine_similarity", "huber", "log_cosh", "mean_absolute_error", "mean_absolute_percentage_error",
    "mean_squared_error", "mean_squared_logarithmic_error", "poisson",
})  # fmt: skip


def get_declared_kind(model: keras.Layer) -> OutputKind | None:
    """Return the output kind, or None if unknown. Of several losses, that of ``logits`` decides, or all must agree."""
    losses = getattr(model, "loss", None)
    if isinstance(losses, dict):
        losses = losses.get("logits", losses)
    kinds = {_infer_output_kind(keras.losses.get(loss)) for loss in keras.tree.flatten(losses) if loss is not None}
    return kinds.pop() if len(kinds) == 1 else None


def _infer_output_kind(loss: Any) -> OutputKind | None:
    function = getattr(loss, "fn", loss)
    name = getattr(function, "__name__", "") if getattr(function, "__module__", "").startswith("keras.") else ""
    if name in _BINARY_LOSSES:
        return "label_scores" if getattr(loss, "from_logits", False) else "label_probabilities"
    if name in _CLASSIFICATION_LOSSES:
        return "scores"
    return "regression" if name in _REGRESSION_LOSSES else None
