"""Conversion of a network's tensors, arrays and data frames to NumPy arrays with a sample axis."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS, get_dtypes, is_numeric, to_float_matrix
from unifiedig._inputs.feature_names import NO_COLUMNS_ERROR, resolve_feature_names
from unifiedig._inputs.frames import get_column_names, match_columns, to_table
from unifiedig._inputs.request import add_column_context
from unifiedig._ir import Array, to_dense
from unifiedig._ir.arrays import to_host
from unifiedig._networks.contract import Inputs, Key, Network

TEXT_HINT = (
    "For a transformers model, use unifiedig.TextModel(model, tokenizer). For a Keras model that starts with a "
    "TextVectorization or StringLookup layer, explain keras.Model(layer.output, model.outputs[0]) on the ids "
    "layer(X), with background=0."
)


def format_input_name(argument: str, key: Key) -> str:
    return argument if key is None else f"{argument}[{key!r}]"


def is_loader(data: object) -> bool:
    return hasattr(data, "dataset") and hasattr(data, "collate_fn")


def split_inputs(data: Any, argument: str, network: Network) -> Inputs:
    """Return a copy of each input in `data`, as an array, a numeric data frame or None.

    `argument` is the name of `data` in error messages.
    """
    parts: Inputs = {None: data}
    if isinstance(data, Mapping):
        parts = dict(data)
        if not parts or not all(isinstance(key, str) for key in parts):
            raise ValueError(f"{argument} must map the names of the model's inputs to arrays, but has {list(parts)}.")
    elif isinstance(data, tuple | list) and data:
        is_row = all(isinstance(part, Number) for part in data)
        if len(data) == network.n_inputs > 1 or (isinstance(data, tuple) and not is_row):
            parts = dict(enumerate(data))
    return {
        key: None if part is None else _copy_input(part, format_input_name(argument, key))
        for key, part in parts.items()
    }


def _copy_input(data: Any, argument: str) -> Any:
    is_frame = isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)
    is_named_row = isinstance(data, pd.Series) and data.index.inferred_type == "string"
    if not (is_frame or is_named_row or sparse.issparse(data)):
        return _convert_to_array(data, argument)
    table: Any = to_dense(to_table(data, argument))
    with add_column_context(argument, get_column_names(table)):
        values = to_float_matrix(table)
    has_uniform_kind = is_numeric(table) and len({dtype.kind for dtype in get_dtypes(table)}) == 1
    return table if has_uniform_kind else pd.DataFrame(values, table.index, table.columns)


def _convert_to_array(data: Any, argument: str) -> Array:
    if is_loader(data):
        raise TypeError(
            f"{argument} is a DataLoader, which only the whole of X can be. Pass its inputs as one tensor, such as "
            "torch.cat([batch[0] for batch in loader])."
        )
    try:
        array = np.array(data.astype(float).filled(np.nan) if np.ma.is_masked(data) else to_host(data))
    except ValueError as error:
        raise ValueError(f"{argument} has rows of different shapes; pad them to one shape.") from error
    if array.dtype.name in ("bfloat16", "float16"):
        array = array.astype(np.float32)
    elif array.dtype == object and all(isinstance(value, Number) for value in array.flat):
        array = np.array(array.tolist())
    if array.dtype.kind not in NUMERIC_KINDS:
        is_text = array.dtype.kind in "US" or any(isinstance(value, str | bytes) for value in array.flat[:1])
        hint = f" {TEXT_HINT}" if is_text else ""
        raise ValueError(f"{argument} must hold real numbers, but has dtype {array.dtype}.{hint}")
    if not array.size:
        raise ValueError(f"{argument} is empty, with shape {array.shape}; pass at least one row.")
    if not np.isfinite(array).all():
        index = tuple(map(int, np.argwhere(~np.isfinite(array))[0]))
        raise ValueError(f"{argument} holds {array[index]} at {index}, to which no path leads; replace it.")
    return array


def match_background_inputs(background: Inputs, X: Inputs) -> Inputs:
    """Return the background of each input of `X`. A scalar applies to all inputs, and a dict may omit some."""
    if list(background) == [None] and None not in X:
        array = background[None]
        if array.ndim == 0:
            return dict.fromkeys(X, array)
        if 0 in X and array.shape == (len(X),):  # A tuple of scalars, which `split_inputs` parsed as one row.
            return dict(enumerate(map(np.asarray, array)))
    if background.keys() == X.keys() or (0 not in X and background.keys() < X.keys()):
        return {key: background.get(key) for key in X}
    raise ValueError(
        f"X is {_describe_structure(X)} but background is {_describe_structure(background)}. "
        "Give both the same structure; None in background holds that input at each row's value."
    )


def _describe_structure(inputs: Inputs) -> str:
    if None in inputs:
        return "one array"
    return f"a tuple of {len(inputs)} inputs" if 0 in inputs else f"a dict of {list(inputs)}"


def resolve_column_names(
    X: Inputs, background: Inputs, feature_names: Sequence[str] | None
) -> dict[Key, tuple[str, ...] | None]:
    """Return each input's column names, in the model's order, from `background` or the `feature_names` option."""
    names = {key: get_column_names(part) for key, part in background.items()}
    if feature_names is None:
        return names
    if None not in X or X[None].ndim not in (1, 2):
        received = f"has shape {X[None].shape}" if None in X else f"is {_describe_structure(X)}"
        raise ValueError(NO_COLUMNS_ERROR.format(f"X {received}"))
    return {None: resolve_feature_names(feature_names, names[None], X[None].shape[-1])}


def find_column_order(part: Any, expected: tuple[str, ...] | None, key: Key) -> Array | None:
    """Return the indices of the model's columns in the data frame `part`, or None for an array.

    A network has no column names, so the `expected` ones define the order.
    """
    names = get_column_names(part)
    if names is None:
        return None
    return match_columns(names, expected or names, format_input_name("X", key), "the background's")


def have_equal_length(rows: Inputs) -> bool:
    lengths = {part.shape[:1] for part in rows.values()}
    return len(lengths) == 1 and () not in lengths


def flatten_paired_baselines(baselines: Inputs, rows: Inputs) -> tuple[Inputs, int]:
    """Reshape paired baselines from (rows, k, *sample shape) to (rows * k, *sample shape). Also return k."""
    stacked = {key: part for key, part in baselines.items() if part is not None and part.ndim == rows[key].ndim + 1}
    stacked = {key: part for key, part in stacked.items() if part.ndim > 2 or len(rows) > 1}
    per_row = max((part.shape[1] for part in stacked.values()), default=1)

    def flatten_input(key: Key, part: Array | None) -> Array | None:
        if part is None or (key not in stacked and part.ndim < rows[key].ndim):
            return part
        return part.reshape(-1, *part.shape[2:]) if key in stacked else part.repeat(per_row, axis=0)

    return {key: flatten_input(key, part) for key, part in baselines.items()} if stacked else baselines, per_row


def list_sample_axis_options(rows: Inputs, baselines: Inputs) -> list[bool]:
    """Return the possible answers to whether X has a sample axis, the more likely first."""
    shapes = [part.shape for part in rows.values()]
    if not have_equal_length(rows):
        return [False]
    rank_differences = {rows[key].ndim - part.ndim for key, part in baselines.items() if part is not None and part.ndim}
    if rank_differences & {1, -1}:
        return [1 in rank_differences]
    if len(shapes) == 1 and len(shapes[0]) == 1:
        return [False]
    shapes_match = all(part is None or part.shape in ((), rows[key].shape) for key, part in baselines.items())
    return [True, False] if shapes_match else [True]


def broadcast_baselines(baselines: Inputs, rows: Inputs) -> Inputs:
    """Broadcast each input's baselines to (m, *sample shape). Omit inputs without a background."""
    result: Inputs = {}
    for key, part in baselines.items():
        shape = rows[key].shape[1:]
        if part is not None and not _broadcasts_to_row(part.shape, shape) and part.shape[1:] != shape:
            raise ValueError(
                f"{format_input_name('background', key)} has shape {part.shape} but a row of "
                f"{format_input_name('X', key)} has shape {shape}. "
                "Pass a scalar, one row of that shape, or several along a leading axis."
            )
        if part is not None:
            result[key] = part if part.ndim > len(shape) else np.broadcast_to(part, (1, *shape))
    counts = {len(part) for part in result.values()}
    if len(counts - {1}) > 1:
        raise ValueError(f"The inputs of background have {sorted(counts)} rows; give each the same number, or one.")
    return {key: np.broadcast_to(part, (max(counts), *part.shape[1:])) for key, part in result.items()}


def _broadcasts_to_row(shape: tuple[int, ...], row_shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is a scalar, a row, or a row with axes of length 1, such as a per-channel color."""
    if shape in ((), row_shape):
        return True
    if not len(shape) == len(row_shape) > 1:
        return False
    return all(length in (1, row_length) for length, row_length in zip(shape, row_shape, strict=True))


def count_rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def take_rows(inputs: Inputs, rows: Any) -> Inputs:
    return {key: part[rows] for key, part in inputs.items()}
