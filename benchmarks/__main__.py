"""``python -m benchmarks suite ...`` prints a table for each suite.

A suite is a module ``suite_<name>.py`` with a ``run_suite()`` generator; its title is the first line of its docstring.
"""

import os
import sys
from importlib import import_module
from itertools import groupby

# One thread for every library; this must precede their imports.
for variable in ("OMP", "OPENBLAS", "MKL", "NUMBA", "TF_NUM_INTRAOP", "TF_NUM_INTEROP"):
    os.environ[variable + ("_THREADS" if variable.startswith("TF") else "_NUM_THREADS")] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"


def _format_time(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _format_ratio(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def _print_list(rows):
    print("| Case | Unified IG | Others (their time over ours) | Note |\n|---|---|---|---|")
    for row in rows:
        others = "; ".join(
            f"{peer} {_format_time(seconds)} (**{_format_ratio(seconds / row.seconds)}**)"
            for peer, seconds in row.others.items()
        )
        print(f"| {row.case} | {_format_time(row.seconds)} | {others} | {row.note} |", flush=True)


def _print_grid(rows, columns):
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for case, group in groupby(rows, lambda row: row.case):
        cells = dict.fromkeys(columns, "")
        for row in group:
            peer_seconds = min(row.others.values(), default=None)
            speedup = f" **{_format_ratio(peer_seconds / row.seconds)}**" if peer_seconds else ""
            cells[row.column] = _format_time(row.seconds) + speedup
        print(f"| {case} | {' | '.join(cells.values())} |", flush=True)


for name in sys.argv[1:]:
    suite = import_module(f"benchmarks.suite_{name}")
    print(f"\n### {suite.__doc__.splitlines()[0].rstrip('.')}\n")
    if hasattr(suite, "COLUMNS"):
        _print_grid(suite.run_suite(), suite.COLUMNS)
    else:
        _print_list(suite.run_suite())
