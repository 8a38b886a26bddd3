import os
import subprocess
import sys

import pytest

EVERY_MASK = """
import numpy as np
from numba import njit
from unifiedig._numba.simd import LANES, load, store_compressed

@njit
def compress(values, mask, kept):
    store_compressed(kept, 0, load(values, 0), load(mask, 0) > 0)

values = np.arange(10, 10 + LANES, dtype=np.int32)
for number in range(1 << LANES):
    mask = (number >> np.arange(LANES) & 1).astype(np.int32)
    kept = np.zeros(LANES, np.int32)
    compress(values, mask, kept)
    assert kept.tolist() == [*values[mask == 1], *values[mask == 0]]
"""


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this one", "one without AVX2"])
def test_store_compressed_on_any_processor(processor):
    subprocess.run([sys.executable, "-c", EVERY_MASK], env=os.environ | processor, check=True)
