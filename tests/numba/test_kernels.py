"""The kernels' cache, their results and numba's settings."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numba import njit

import unifiedig as uig
from unifiedig._numba.signatures import share_signatures

#: Log loss runs the smallest kernel. The last number counts the times that it came from the cache.
SCRIPT = """
import unifiedig as uig
from sklearn.linear_model import LogisticRegression
from unifiedig._ir.functions.loss import _compute_margins

model = LogisticRegression().fit([[0], [1]], [0, 1])
print(uig.LossExplainer(model, 0, loss="log_loss")([2], [1]).values.item(), len(_compute_margins.stats.cache_hits))
"""


def run_script(script, **variables):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)


def corrupt_machine_code(data):
    """Flip one byte in the machine code, which leaves the file a valid pickle."""
    at = data.index(b"\x7fELF" if sys.platform == "linux" else b"_compute_margins") + 100
    return data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]


def test_corrupt_cache_is_recompiled_and_repaired(tmp_path):
    def explain():
        done = run_script(SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    value, _ = explain()
    for pattern, damage in ("*.nbc", corrupt_machine_code), ("*.nbi", lambda index: index[:40]):
        for file in tmp_path.rglob(pattern):
            file.write_bytes(damage(file.read_bytes()))
        assert explain() == [value, "0"]
    assert explain() == [value, "1"]

    other_release = run_script("import unifiedig; unifiedig.__version__ = '0'" + SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
    assert other_release.stdout.split() == [value, "0"], other_release.stderr


#: Permissions do not restrict the root user, so Numba's probe for a writable directory fails here as well.
DENY_WRITES = """
import tempfile

def deny_write(*arguments, **keywords):
    raise PermissionError

tempfile.TemporaryFile = deny_write
"""


def test_read_only_cache_serves_only_its_own_processor(tmp_path):
    value, _ = run_script(SCRIPT, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split()
    paths = sorted(tmp_path.rglob("*"))
    for path in paths:
        path.chmod(0o555)
    try:
        same = run_script(DENY_WRITES + SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
        other = run_script(DENY_WRITES + SCRIPT, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    finally:
        for path in paths:
            path.chmod(0o755)
    assert same.stdout.split() == [value, "1"], same.stderr
    assert other.stdout.split() == [value, "0"], other.stderr
    assert sorted(tmp_path.rglob("*")) == paths


def test_layouts_and_read_only_arrays_share_one_signature():
    def add_rows(matrix, totals):
        for i in range(len(matrix)):
            for j in range(len(totals)):
                totals[j] += matrix[i, j]

    compiled = njit(add_rows)
    share_signatures(compiled, ["matrix"])
    matrix = np.arange(24.0).reshape(4, 6)
    for view in 2 * [matrix, matrix.T, matrix[::2, ::-3], np.broadcast_to(matrix[0], (3, 6))]:
        totals = np.zeros(view.shape[1])
        compiled(view, totals)
        np.testing.assert_array_equal(totals, view.sum(axis=0))
    assert len(compiled.signatures) == 1


def test_no_kernel_returns_named_tuple_to_python():
    """Ctrl-C would then crash the process, though too seldom for a test to count on."""
    trees = [ast.parse(path.read_text()) for path in Path(uig.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in tree.body]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    named = {node.name for node in classes if "NamedTuple" in map(ast.unparse, node.bases)}
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.decorator_list]
    kernels = [node for node in functions if ast.unparse(node.decorator_list[0]).startswith("kernel(")]
    returning = {node.name for node in kernels if named & set(re.findall(r"\w+", ast.unparse(node.returns)))}
    assert not returning


def test_disabled_jit_error_names_variable():
    assert "NUMBA_DISABLE_JIT is set" in run_script("import unifiedig", NUMBA_DISABLE_JIT="1").stderr
    assert run_script("import unifiedig", NUMBA_DISABLE_JIT="0").returncode == 0
