"""Converts between the labels by which users name classes and outputs, and output indices."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._ir.arrays import Array, to_host
from unifiedig._ir.errors import format_names


def find_label_indices(keys: Any, labels: Sequence[Any], argument: str, *, by_position: bool = True) -> Array:
    """Return the index in `labels` of each key.

    Parameters
    ----------
    keys : array-like of shape (n,)
        Labels, their string forms, or indices.
    labels : sequence
    argument : str
        The name of `keys` in error messages.
    by_position : bool, default True
        Whether an integer that is not a label may be an index. It never is if all labels are integers.

    Returns
    -------
    ndarray of shape (n,)
    """
    index_by_key: dict[Any, int] = {str(label): index for index, label in enumerate(labels)}
    if by_position and not all(map(_has_integer_value, labels)):
        index_by_key |= {index: index for index in range(len(labels))}
    index_by_key |= {label: index for index, label in enumerate(labels)}

    key_array = np.asarray(to_host(keys), dtype=object)
    if isinstance(keys, list):
        # NumPy does not unwrap zero-dimensional arrays inside a list, and they are not hashable.
        scalars = [key.item() if isinstance(key, np.ndarray) and not key.ndim else key for key in key_array]
        key_array = np.array(scalars, object)

    codes, unique_keys = pd.factorize(key_array, use_na_sentinel=False)
    for key in unique_keys:
        if key not in index_by_key:
            raise ValueError(
                f"{argument} holds {key!r}, which the model does not know; use one of {format_names(labels)}."
            )
    return np.array([index_by_key[key] for key in unique_keys])[codes]


def is_shared_target(target: Any) -> bool:
    """Return whether `target` applies to all rows, as a scalar or tuple does. A list or array has one per row."""
    return isinstance(target, tuple) or (not isinstance(target, list) and np.ndim(target) == 0)


def flatten_index(index: Any, shape: tuple[int, ...], argument: str) -> int:
    """Convert a multi-dimensional `index` into outputs of `shape` to a flat index.

    Negative entries count from the end of their axis. `argument` is the name of `index` in error messages.
    """
    index = tuple(np.asarray(to_host(entry)).tolist() for entry in index)
    is_valid = len(index) == len(shape) and all(
        isinstance(entry, Integral) and -length <= int(entry) < length
        for entry, length in zip(index, shape, strict=True)
    )
    if not is_valid:
        raise ValueError(
            f"{argument} holds {index!r}, which is not an index into a row's outputs, of shape {shape}. Pass a "
            f"tuple such as {(0,) * len(shape)} for all rows, or a list with one entry for each row."
        )
    return int(np.ravel_multi_index(index, shape, mode="wrap"))


def format_output_name(index: Sequence[int]) -> str:
    """Return the default name of the output at a multi-dimensional `index`, such as ``output_2_1``."""
    return "_".join(["output", *map(str, index)])


def format_time_ranges(times: Array) -> list[str]:
    """Name each row of `times`, (frames, 2) in seconds."""
    return [f"{start:.2f}-{end:.2f} s" for start, end in times]


def _has_integer_value(label: Any) -> bool:
    return isinstance(label, Integral) or (isinstance(label, float) and label.is_integer())
