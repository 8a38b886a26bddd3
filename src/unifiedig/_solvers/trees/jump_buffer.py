"""Buffer allocation for a kernel's list of jumps, whose length is not known in advance."""

from collections.abc import Callable

import numpy as np

from unifiedig._ir import Array, Jumps
from unifiedig._numba.simd import LANES

#: The rows of the `keys` array: path, time index, column, output and node index.
KEY_FIELD_COUNT = 5
#: An overflow reruns the kernel. A much larger buffer is also slow, because its new pages cause page faults.
_CAPACITY_FACTOR = 1.5
_MIN_CAPACITY = 1 << 14


class JumpBuffer:
    """Sizes each jump buffer of a step function from the jump count of the previous call."""

    def __init__(self, max_jumps_per_path: float) -> None:
        self._jumps_per_path = max_jumps_per_path

    def collect_jumps(self, fill: Callable[[Array, Array], int], n_paths: int, output_count: int) -> Jumps:
        """Call `fill` with larger buffers until all jumps fit.

        `fill` writes keys (KEY_FIELD_COUNT, capacity) and amounts (output_count, capacity), and returns the total
        jump count. It may stop writing when fewer than `LANES` elements remain.
        """
        capacity = int(_CAPACITY_FACTOR * n_paths * self._jumps_per_path) + _MIN_CAPACITY
        while True:
            # A single allocation is most of a pass's memory, so the allocator retains it for the next pass.
            block = np.empty((2 * output_count + KEY_FIELD_COUNT, capacity), np.int32)
            amounts = block[: 2 * output_count].reshape(output_count, -1).view(float)
            keys = block[2 * output_count :]
            jump_count = fill(keys, amounts)
            self._jumps_per_path = jump_count / n_paths
            if jump_count + LANES <= capacity:
                path, time_index, column, output, node_index = keys[:, :jump_count]
                return Jumps(path, time_index, column, output, amounts[:, :jump_count].T, node_index)
            capacity = jump_count + LANES
