import json
import subprocess
import sys
from pathlib import Path

#: Only kernels call these, so they are part of their callers' cache entries.
NESTED_KERNELS = {
    "compute_crossing_times",
    "precompute_bin_offsets",
    "_process_packet",
    "_add_packet",
    "_compute_excess",
}


def test_requests_compile_nothing_and_every_kernel_is_precompiled(tmp_path):
    """If this fails for a new kernel or signature, add a workload to `unifiedig._serving.workloads`."""
    command = [sys.executable, Path(__file__).with_name("first_requests.py"), tmp_path / "explainer.uig"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-3000:]
    report = json.loads(process.stdout)
    assert report["compiled_by_requests"] == []
    assert set(report["unused"]) <= NESTED_KERNELS
