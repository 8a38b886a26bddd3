"""Pads batches to a few fixed sizes, so that a model is compiled only a few times."""

from typing import Any

import numpy as np

from unifiedig._ir.device import HOST, Device
from unifiedig._networks.contract import Inputs

BATCH_SIZES = (2, 8, 32, 128, 512, 2048)


def compute_padded_size(max_size: int, row_count: int) -> int:
    """Return the first of `BATCH_SIZES` that holds `row_count` rows. No batch is padded beyond `max_size`."""
    size = next((size for size in BATCH_SIZES if size >= row_count), row_count)
    return max(row_count, min(size, max_size))


def resize_inputs(inputs: Inputs, size: int) -> Inputs:
    return {key: resize_batch(part, 0, len(part), size) for key, part in inputs.items()}


def resize_batch(array: Any, axis: int | None, old_size: int, new_size: int, device: Device = HOST) -> Any:
    """Truncate or tile `array` along `axis` from `old_size` samples to `new_size`.

    The axis may hold several entries for each sample. An array whose `axis` is None has no samples and is unchanged.
    """
    if axis is None or old_size == new_size:
        return array
    length = array.shape[axis] * new_size // old_size
    if new_size < old_size:
        return array[(slice(None),) * axis + (slice(length),)]
    return (HOST if isinstance(array, np.ndarray) else device).take(array, np.arange(length) % array.shape[axis], axis)
