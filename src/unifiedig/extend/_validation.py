"""Validation of the fields of a description."""

from numbers import Integral
from typing import Any

import numpy as np

from unifiedig._ir import (
    Array,
)


def is_positive_integer(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def to_float_array(user_input: Any, name: str) -> Array:
    try:
        return np.asarray(user_input).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise _make_description_error(f"{name} must be an array of real numbers") from None


def to_output_columns(user_input: Any, name: str) -> Array:
    """Convert `user_input` to a float array with a column for each output."""
    array = to_float_array(user_input, name)
    require(
        array.ndim in (1, 2) and array.size,
        f"{name} must have one or two axes and not be empty, but has shape {array.shape}",
    )
    return array.reshape(len(array), -1)


def parse_bias(user_input: Any, n_outputs: int) -> Array:
    bias = to_float_array(user_input, "bias").ravel()
    require(
        len(bias) in (1, n_outputs) and np.isfinite(bias).all(),
        f"bias must be finite, with one entry or one for each of {n_outputs} outputs, but is {bias}",
    )
    return np.zeros(n_outputs) + bias


def _make_description_error(problem: str) -> ValueError:
    return ValueError(f"The adapter's description of the model is wrong: {problem}.")


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise _make_description_error(problem)
