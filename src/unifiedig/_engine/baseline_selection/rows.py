"""Counts and selects the rows of a background before any X is known."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unifiedig._inputs.containers import create_parts_row_selector, create_row_selector, get_input_shape
from unifiedig._ir import Array, BoundModel, CallArguments
from unifiedig._ir.adapter import TranslatedModel
from unifiedig._networks.audio import AudioNetwork, list_clips
from unifiedig._networks.tensors import NetworkModel
from unifiedig._networks.text import TextNetwork
from unifiedig._networks.text_spans import split_pair_background

_TEXT_MODEL_ERROR = (
    "n_baselines chooses by explaining rows of the background, and a text model's background holds tokens, not "
    "texts. Omit n_baselines, and pass fewer tokens if the call is too slow."
)
_AUDIO_MODEL_ERROR = "n_baselines does not apply to an audio pipeline. Omit it, and pass fewer clips as background."
_INCOMPLETE_INPUTS_ERROR = (
    "n_baselines chooses by explaining rows of the background, so every input needs all its rows there, not None, a "
    "number or one row. Give each input its rows. To hold one afterwards, pass the other inputs of "
    "explainer.background.rows to a new explainer, with baseline_weights=explainer.background.weights."
)


class BackgroundRows(NamedTuple):
    row_count: int
    #: Maps indices to rows in the original container. None if they cannot be explained; see `error_message`.
    take_rows: Callable[[Array], Any] | None = None
    error_message: str = ""


def inspect_background(background: Any, model: TranslatedModel, bind: Callable[[Any], BoundModel]) -> BackgroundRows:
    if isinstance(model, NetworkModel):
        return _inspect_network_background(background, model, bind)
    if isinstance(model, AudioNetwork):
        return BackgroundRows(len(list_clips(background)), error_message=_AUDIO_MODEL_ERROR)
    if isinstance(background, Mapping):
        lengths = {get_input_shape(column)[:1] or (1,) for column in background.values()}
        # Columns of several lengths are rejected when they are bound.
        return BackgroundRows(lengths.pop()[0] if len(lengths) == 1 else 1, create_parts_row_selector(background))
    if isinstance(model, TextNetwork):
        shape = get_input_shape(split_pair_background(background)[1])
        return BackgroundRows(shape[0] if shape else 1, error_message=_TEXT_MODEL_ERROR)
    shape = get_input_shape(background)
    reads_text = getattr(model, "takes_documents", False) or getattr(model, "reads_text", False)
    return (
        BackgroundRows(shape[0], create_row_selector(background))
        if len(shape) > (0 if reads_text else 1)
        else BackgroundRows(1)
    )


def _inspect_network_background(
    background: Any, model: NetworkModel, bind: Callable[[Any], BoundModel]
) -> BackgroundRows:
    is_sequence = isinstance(background, list | tuple)
    has_parts = isinstance(background, Mapping) or (
        is_sequence and (isinstance(background, tuple) or len(background) == model.open_network().n_inputs > 1)
    )
    parts = [background] if not has_parts else background if is_sequence else background.values()
    shapes = [get_input_shape(part) for part in parts]
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) != 1 or () in lengths:
        row_count = max((shape[0] for shape in shapes if len(shape) > 1), default=1)
        is_one_row = () not in lengths and _count_rows(background, bind) == 1
        return BackgroundRows(1) if is_one_row else BackgroundRows(row_count, error_message=_INCOMPLETE_INPUTS_ERROR)

    # The leading axis may belong to a single row, such as an image's channels. Only the model can tell.
    row_count = shapes[0][0]
    take_rows = create_parts_row_selector(background) if has_parts else create_row_selector(background)
    is_one_row = row_count < 2 or (
        _count_rows(take_rows(np.arange(2)), bind) != 2 and _count_rows(background, bind) == 1
    )
    return BackgroundRows(1) if is_one_row else BackgroundRows(row_count, take_rows)


def _count_rows(rows: Any, bind: Callable[[Any], BoundModel]) -> int | None:
    """Return the number of rows that the model sees in `rows` as X, or None if it rejects them."""
    try:
        return bind(rows).create_request(rows, CallArguments()).n_rows
    except ValueError:
        return None
