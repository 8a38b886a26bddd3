"""Output scales: functions from a model's raw outputs to a prediction, margin, centered score or loss."""

from dataclasses import dataclass
from math import prod
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from unifiedig._ir import Array, Function, Options, Outputs, to_dense
from unifiedig._ir.functions.affine import Affine, Identity, OutputSelector, make_centering, make_scaling
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.loss import BinaryCrossEntropy, CrossEntropy, SquaredError
from unifiedig._ir.functions.probability import (
    build_binary_margins,
    build_class_logits,
    build_label_logits,
    build_probability_function,
    build_score_function,
    select_last_output,
)
from unifiedig._ir.labels import find_label_indices, format_output_name


@dataclass(frozen=True)
class Scale:
    """A function of the raw outputs that is explained, with the names and shape of its outputs."""

    name: str
    function: Function
    output_names: list[str]
    #: The labels that `Explanation.contrast` accepts.
    labels: tuple[Any, ...] = ()
    #: An ID for each row, equal for rows with the same function. None if all rows have the same function.
    variant_ids: Array | None = None
    #: The shape of a multidimensional output.
    axes: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        output_count = self.function.n_outputs
        return self.axes or (() if output_count == 1 else (output_count,))


def get_output_labels(outputs: Outputs) -> tuple[Any, ...]:
    """Return the model's class labels or output names, or default ones if it declares none."""
    if outputs.labels is not None:
        return outputs.labels
    if outputs.shape is not None:
        return tuple(map(format_output_name, np.ndindex(outputs.shape)))
    if outputs.kind != "regression":
        return tuple(range(max(outputs.output_count, 2)))
    return ("prediction",) if outputs.output_count == 1 else tuple(f"output_{k}" for k in range(outputs.output_count))


def build_output_scale(outputs: Outputs, options: Options) -> Scale:
    """Build the scale of all outputs. A binary classifier keeps only class 1, which determines class 0."""
    if resolved := outputs.resolved:
        return Scale(
            resolved.scale,
            Identity(outputs.output_count),
            [],
            axes=(outputs.output_count,) if resolved.per_token else None,
        )
    labels = get_output_labels(outputs)
    names = [str(label) for label in labels]
    name, first_stage, linear = _build_scale_stages(outputs, options)
    function = chain(first_stage, linear)
    if outputs.kind == "regression" or outputs.is_multilabel or len(labels) > 2:
        return Scale(name, function, names, labels, axes=outputs.shape)
    # A contrast needs the first class's output to follow linearly from the second's.
    is_linear = name != "log_probability" and not (name == "probability" and outputs.is_one_vs_all)
    return Scale(name, select_last_output(function), names[1:], labels if is_linear else ())


def _build_scale_stages(outputs: Outputs, options: Options) -> tuple[str, Function, Affine]:
    """Return the scale's name and the two stages from raw outputs to one value per class, label or output.

    The second stage is linear, so that target selection can be merged into it.
    """
    require_scale(outputs, options)
    output_count = outputs.output_count
    if outputs.kind == "regression":
        if options.output_scale == "margin" and outputs.link_inverse:
            return "margin", outputs.link_inverse, Identity(output_count)
        return "prediction", Identity(output_count), Identity(output_count)
    if options.explains_probability:
        function = build_probability_function(
            outputs, options.probability_floor, logarithm=options.output_scale != "probability"
        )
        return options.output_scale, function, Identity(function.n_outputs)
    score_function = build_score_function(outputs, options.probability_floor)
    if outputs.is_multilabel:
        return "margin", score_function, Identity(output_count)
    return (
        ("centered_score", score_function, make_centering(output_count))
        if output_count > 2
        else ("margin", score_function, build_binary_margins(output_count))
    )


def require_scale(outputs: Outputs, options: Options) -> None:
    """Raise `ValueError` if the model does not support `options.output_scale`."""
    if outputs.kind != "regression" or options.output_scale == "auto":
        return
    if options.output_scale != "margin":
        raise ValueError(
            f"output_scale={options.output_scale!r} needs a classifier, but this model's outputs are predictions. "
            "Omit it. If a network, a function or a native booster with a custom objective returns class scores, "
            "also pass output_kind='classification'."
        )
    if outputs.link_inverse is None:
        raise ValueError(
            "output_scale='margin' needs the score before a regressor's link, and this model does not expose one. "
            "Omit it to explain the prediction, or explain a model that returns the score."
        )


def build_target_scale(outputs: Outputs, options: Options, target_indices: Array, versus: Array | None) -> Scale:
    """Build the scale of one output per row. `target_indices` and `versus` are output indices of shape (rows,).

    On the score scale, a binary classifier gives the margin in favor of the target class.
    """
    name, first_stage, linear = _build_scale_stages(outputs, options)
    if versus is not None and name in ("margin", "centered_score"):
        name = "margin"
        is_one_margin = outputs.kind != "regression" and outputs.output_count == 1
        linear = Affine([[0, 1]]) if is_one_margin else Identity(outputs.output_count)
    selector = OutputSelector(linear, target_indices, versus)
    return Scale(name, chain(first_stage, selector), [], variant_ids=selector.keys)


def check_loss(loss: str, outputs: Outputs) -> None:
    """Raise `ValueError` if `loss` does not apply to this kind of model."""
    expected_loss = "squared_error" if outputs.kind == "regression" else "log_loss"
    if loss != expected_loss:
        kind = "regressor" if outputs.kind == "regression" else "classifier"
        raise ValueError(f"loss={loss!r} does not apply to a {kind}; use loss={expected_loss!r}.")


def build_loss_scale(loss: str, outputs: Outputs, options: Options, y: Any, n_rows: int) -> Scale:
    """Build the scale of each row's `loss` against `y`, the targets or labels of the `n_rows` rows of X."""
    if outputs.resolved:
        return build_output_scale(outputs, options)
    check_loss(loss, outputs)
    if outputs.shape is not None:
        _require_shape(y, outputs.shape)
    if outputs.is_multilabel:
        entropy = chain(
            build_label_logits(outputs, options.probability_floor),
            BinaryCrossEntropy(_parse_label_indicators(y, outputs, n_rows)),
        )
        return Scale("loss", entropy, [loss], variant_ids=np.arange(n_rows))
    y = flatten_per_row(
        [y] if np.ndim(y) == 0 else y, n_rows, "y", outputs.output_count if loss == "squared_error" else 1
    )
    if loss == "log_loss":
        labels = get_output_labels(outputs)
        class_indices = find_label_indices(y, labels, "y", by_position=False)
        # The logits of one-vs-all classes are their log probabilities, which must not be renormalized.
        from_logits = (
            OutputSelector(make_scaling(-1.0, 0.0, len(labels)), class_indices)
            if outputs.is_one_vs_all
            else CrossEntropy(class_indices, len(labels))
        )
        entropy = chain(build_class_logits(outputs, options.probability_floor), from_logits)
        return Scale("loss", entropy, [loss], variant_ids=class_indices)
    values = pd.to_numeric(y, errors="coerce")
    if y.dtype.kind in "mM" or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise ValueError("y must hold finite real numbers for squared_error; drop the rows without one.")
    return Scale("loss", SquaredError(values.astype(float).reshape(n_rows, -1)), [loss], variant_ids=np.arange(n_rows))


def _require_shape(y: Any, shape: tuple[int, ...]) -> None:
    """Reject a `y` with permuted axes, which has the right size but would be compared with the wrong outputs."""
    actual_shape = [length for length in np.shape(y) if length > 1]
    expected_shape = [length for length in shape if length > 1]
    is_flat = actual_shape[-1:] == [prod(shape)]
    if not is_flat and actual_shape[-len(expected_shape) :] != expected_shape:
        raise ValueError(
            f"y has shape {np.shape(y)}, but a row's outputs have shape {shape}; "
            "transpose or reshape to give y those axes."
        )


def _parse_label_indicators(y: Any, outputs: Outputs, n_rows: int) -> Array:
    """Convert `y` to a boolean array (rows, labels). Data frame columns are matched to named labels by name."""
    y = to_dense(y)
    frame = nw.from_native(y, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        y = frame.to_numpy()
        if outputs.labels is not None and len(frame.columns) == outputs.output_count:
            y = y[:, np.argsort(find_label_indices(frame.columns, outputs.labels, "The header of y"))]
    indicators = pd.Series(flatten_per_row(y, n_rows, "y", outputs.output_count))
    if not indicators.isin([0, 1]).all():
        raise ValueError("y must hold 0 or 1 for each label of a multilabel model; drop the rows without one.")
    return indicators.to_numpy(bool).reshape(n_rows, -1)


def flatten_per_row(user_input: Any, n_rows: int, argument: str, output_count: int = 1) -> Array:
    """Flatten `user_input`, the argument called `argument`, after checking that it has one entry per row."""
    array = np.asarray(user_input, dtype=object if isinstance(user_input, list | tuple) else None)
    if array.size != n_rows * output_count or (n_rows > 1 and len(array) != n_rows):
        expected_shape = (n_rows,) if output_count == 1 else (n_rows, output_count)
        raise ValueError(f"{argument} has shape {array.shape} but needs {expected_shape}: one entry for each row of X.")
    return array.ravel()
