"""Times calls on a GPU. With ``DEVICE=cpu`` the GPU suites run small cases, which only checks their code."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

DEVICE = os.environ.get("DEVICE", "cuda")
IS_GPU = DEVICE == "cuda"


class DeviceTiming(NamedTuple):
    seconds: float
    result: Any
    #: The peak of torch's allocations during the call, beyond those that were live before it.
    megabytes: float


def measure_on_device(call: Callable[[], Any]) -> DeviceTiming:
    """Return the wall time of `call` after a warm-up, including the GPU work that it queued."""
    call()
    allocated_bytes = 0
    if IS_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        allocated_bytes = torch.cuda.memory_allocated()
    start = time.perf_counter()
    result = call()
    peak_bytes = 0
    if IS_GPU:
        torch.cuda.synchronize()
        peak_bytes = torch.cuda.max_memory_allocated()
    return DeviceTiming(time.perf_counter() - start, result, (peak_bytes - allocated_bytes) / 1e6)
