"""Converts tables, images and tokens to the arguments that SHAP's plots require."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._ir import Array

#: The channel counts of RGB and RGBA images.
_COLOR_CHANNEL_COUNTS = (3, 4)
_CHANNEL_COUNTS = (1, *_COLOR_CHANNEL_COUNTS)
#: The angle bracket that opens an HTML tag or comment.
_TAG_START = re.compile(r"<(?=[/!]|[a-zA-Z][^<]*>)")
_WORD_JOINER = "\N{WORD JOINER}"
#: The results of `pandas.api.types.infer_dtype` for values that convert to floats.
_NUMERIC_TYPES = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_MISSING_LABEL = "missing"


def escape_label(text: str, adjacent_text: str = "") -> str:
    """Escape `text` so that SHAP's plots show it literally, even in one label with `adjacent_text`.

    A force plot writes labels into a script element, which an HTML tag would end. It does not decode entities, so a
    zero-width character breaks the tag instead. Matplotlib parses the text between two dollar signs as mathtext.
    """
    text = _TAG_START.sub("<" + _WORD_JOINER, text)
    return text.replace("$", r"\$") if (text + adjacent_text).count("$") > 1 else text


def format_table(
    values: Array, data: pd.DataFrame, names: Sequence[str], group_indices: tuple[int, ...]
) -> dict[str, Any]:
    """Return the arguments of `shap.Explanation` for a table.

    Strings in SHAP's `data` break its scatter and violin plots. So `data` has the numbers that determine colors and
    positions, and `display_data` has the labels.

    Parameters
    ----------
    values : ndarray of shape (rows, features) or (rows, features, outputs)
    data : DataFrame of shape (rows, features)
    names : sequence of str
        One for each feature.
    group_indices : tuple of int
        The features that are sums. They have no single value, so they get NaN, which SHAP draws in gray.
    """
    arguments = {"values": values.copy(), "feature_names": [escape_label(str(name)) for name in names]}
    if not group_indices and all(dtype.kind in "biuf" for dtype in set(data.dtypes)):
        return arguments | {"data": data.to_numpy(float, copy=True, na_value=np.nan)}

    numbers = np.empty(data.shape)
    labels = np.empty(data.shape, object)
    for index, name in enumerate(names):
        numbers[:, index], labels[:, index] = _encode_column(data.iloc[:, index], str(name))
    numbers[:, list(group_indices)] = np.nan
    return arguments | {"data": numbers, "display_data": labels}


def _encode_column(column: pd.Series, name: str) -> tuple[Array, Array]:
    """Return the numbers that order the values of `column`, and the labels to show; both have shape (rows,)."""
    is_missing = column.isna().to_numpy()
    is_ordered = column.dtype.ordered if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype.kind in "mM"
    objects = column.to_numpy(object)
    if not is_ordered and pd.api.types.infer_dtype(objects[~is_missing]) in _NUMERIC_TYPES:
        numbers = np.where(is_missing, np.nan, objects)
        return numbers.astype(float), numbers

    # Objects of different types cannot be sorted. A categorical is sorted in the order of its categories.
    codes, categories = pd.factorize(column.astype("str") if column.dtype == object else column, sort=True)
    # The scatter plot labels its axis only if a random row holds a string, so missing values need a label too.
    labels = np.array([*(escape_label(str(category), name) for category in categories), _MISSING_LABEL], object)
    # A missing value is neither low nor high in an order. Without an order, it is one more category.
    missing_code = np.nan if is_ordered else len(categories)
    return np.where(is_missing, missing_code, codes), labels[codes]


def format_tokens(tokens: Array, substrings: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Return `data`, which the text plot joins into the text, and `feature_names`, by which the bar plot groups.

    `tokens` has each row's token strings, and `substrings` the parts of the text that they cover.
    """
    # SHAP escapes angle brackets but not ampersands, so a browser would decode "&lt" in the text.
    data = tuple(np.array([substring.replace("&", "&amp;") for substring in row], object) for row in substrings)
    names = [
        [escape_label(substring.strip() or token, substring) for token, substring in zip(*row, strict=True)]
        for row in zip(tokens, substrings, strict=True)
    ]
    return {"data": data, "feature_names": names}


def has_channel_axis(row_shape: tuple[int, ...]) -> bool:
    """Return whether rows of this shape are images. Rows with two axes could also be time series, so they are not."""
    return len(row_shape) == 3 and (row_shape[0] in _CHANNEL_COUNTS or row_shape[-1] in _CHANNEL_COUNTS)


def format_images(values: Array, data: Array) -> dict[str, Any]:
    """Return `values` and `data` with the channel axis last, and with color pixels in the range [0, 1].

    `data` has shape (rows, height, width), with or without a channel axis first or last. `values` has the same shape,
    optionally followed by an output axis.
    """
    if data.ndim not in (3, 4):
        raise ValueError(
            f"image=True needs one input whose rows have two or three axes, but a row has shape {data.shape[1:]}; "
            "omit it."
        )
    data = data.astype(float)
    if data.ndim == 3:
        values = values[:, :, :, None]
        data = data[..., None]
    elif _is_channels_first(*data.shape[1:]):
        values = np.moveaxis(values, 1, 3)
        data = np.moveaxis(data, 1, 3)

    _rescale_colors(data)
    return {"values": values.copy(), "data": data}


def format_heat_maps(values: Array, images: Array) -> dict[str, Any]:
    """Return `values` (rows, height, width, *outputs) divided among the channels of `images`, which SHAP sums again.

    `images` has shape (rows, height, width, channels). Unless they are grayscale or color, their mean is shown.
    """
    data = images.astype(float) if images.shape[3] in _CHANNEL_COUNTS else images.mean(3, float, keepdims=True)
    _rescale_colors(data)
    channel_count = data.shape[3]
    return {"values": (values[:, :, :, None] / channel_count).repeat(channel_count, axis=3), "data": data}


def _rescale_colors(images: Array) -> None:
    """Rescale each color image in `images` (rows, height, width, channels) to [0, 1] in place, if it exceeds that."""
    if images.shape[3] not in _COLOR_CHANNEL_COUNTS:
        return
    for pixels in images:
        # The model's normalization is unknown, so min-max scaling replaces its inverse.
        minimum = pixels.min()
        maximum = pixels.max()
        if minimum < 0 or maximum > 1:
            pixels[...] = (pixels - minimum) / ((maximum - minimum) or 1)


def _is_channels_first(first: int, middle: int, last: int) -> bool:
    """Return whether the first of an image's three axes, which have these lengths, is the channel axis."""
    if (first in _CHANNEL_COUNTS) != (last in _CHANNEL_COUNTS):
        return first in _CHANNEL_COUNTS
    return middle == last != first or (first != middle and first < last)
