"""How attributions are stored: one `Layout` subclass for each kind of input."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from unifiedig._explanation.layouts.audio import AudioLayout
from unifiedig._explanation.layouts.base import Layout
from unifiedig._explanation.layouts.dense import DenseLayout
from unifiedig._explanation.layouts.image_chat import ImageChatLayout
from unifiedig._explanation.layouts.multi_input import MultiInputLayout
from unifiedig._explanation.layouts.ragged import RaggedLayout
from unifiedig._explanation.layouts.sparse import SparseLayout
from unifiedig._ir.request import AssembledResult

__all__ = [
    "AudioLayout",
    "DenseLayout",
    "ImageChatLayout",
    "Layout",
    "MultiInputLayout",
    "RaggedLayout",
    "SparseLayout",
    "create_layout",
]


def create_layout(features: AssembledResult, output_shape: tuple[int, ...], standard_error: Any = None) -> Layout:
    """Create the layout that corresponds to the type of `features.values`.

    Parameters
    ----------
    features : Features
        The attributions, with the data and names that describe them.
    output_shape : tuple of int
        The trailing axes of the attributions; empty for a single output.
    standard_error : optional
        With the type and shape of `features.values`.
    """
    values = features.values
    fields = values, features.data, features.names, output_shape, standard_error
    if isinstance(values, tuple | dict):
        return MultiInputLayout(*fields, inputs=features.inputs)
    if issparse(values):
        return SparseLayout(*fields)
    if features.times is not None:
        return AudioLayout(*fields, times=features.times)
    text_fields = features.spans, features.strings, features.selected_ranges
    if features.image_token is not None:
        return ImageChatLayout(*fields, *text_fields, image_token=features.image_token)
    if values.dtype == np.dtype(object):
        return RaggedLayout(*fields, *text_fields)
    return DenseLayout(*fields, images=features.images)
