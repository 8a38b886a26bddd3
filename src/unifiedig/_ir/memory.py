"""The memory budget from which every batch size is derived, and the limit on the size of a result."""

import numpy as np
import psutil

#: Size of the largest array that one batch may allocate. Peak memory per thread is a small multiple of it.
MEMORY_BUDGET_BYTES = 8 << 20
_FLOAT64_BYTES = np.dtype(np.float64).itemsize

#: Float64 elements in an array that fills the budget. The default for batches, blocks and model calls.
BATCH_ELEMENTS = MEMORY_BUDGET_BYTES // _FLOAT64_BYTES
#: Elements in a tile that is read repeatedly and must stay in the L2 cache.
CACHE_ELEMENTS = BATCH_ELEMENTS // 16
#: Elements in state that lasts for a whole block, or in the activations of a network's forward pass.
STATE_ELEMENTS = BATCH_ELEMENTS * 16
#: Limit on the rows in one call of opaque code, which may be far wider inside than its input and its output.
MAX_CALL_ROWS = 1 << 14

#: Smaller results are allocated without querying the available memory, which takes time.
_MIN_CHECKED_BYTES = 1 << 26
#: A result may take this fraction of the available memory.
_MAX_MEMORY_FRACTION = 0.5
_BYTES_PER_GIGABYTE = 1e9


def compute_batch_size(elements_per_item: float, budget: int = BATCH_ELEMENTS) -> int:
    """Return how many items of `elements_per_item` elements fit in `budget` elements; at least 1."""
    return max(1, int(budget // max(elements_per_item, 1)))


def require_memory(value_count: int, hint: str) -> None:
    """Raise `MemoryError`, with the suggested fix `hint`, unless a result of `value_count` float64 values fits."""
    byte_count = value_count * _FLOAT64_BYTES
    if byte_count <= _MIN_CHECKED_BYTES:
        return
    available_bytes = psutil.virtual_memory().available
    if byte_count > _MAX_MEMORY_FRACTION * available_bytes:
        raise MemoryError(
            f"The result for X would take {byte_count / _BYTES_PER_GIGABYTE:.1f} GB, more than "
            f"{_MAX_MEMORY_FRACTION:.0%} of the {available_bytes / _BYTES_PER_GIGABYTE:.1f} GB of available memory. "
            f"{hint}"
        )
