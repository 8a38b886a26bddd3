"""Times one case for every method, in one run.

A case holds a fitted model and its data. The PyPI `unifiedig` shares our import name, so it runs in a process of its
own environment, which `make bench` builds and names in ``PEER_PYTHON``; the case reaches it by pickle.
"""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle


class Timing(NamedTuple):
    seconds: float
    result: Any = None


@dataclass
class ResultRow:
    """One row of a table in docs/performance.md."""

    case: str
    seconds: float
    #: The time of each competing method, in seconds.
    others: dict[str, float] = field(default_factory=dict)
    note: str = ""
    #: Results with the same `case` and different columns share a table row.
    column: str = ""


def measure_call(call: Callable[..., Any], *arguments: Any) -> Timing:
    """Return the CPU time and the result of one call, without a warm-up."""
    start = time.process_time()
    result = call(*arguments)
    return Timing(time.process_time() - start, result)


def measure(call: Callable[[], Any], budget: float = 1.0) -> Timing:
    """Return the minimum CPU time of `call` after a warm-up, repeating it for about `budget` seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result, times = call(), []
        while not times or (sum(times) < budget and len(times) < 200):
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
    return Timing(min(times), result)


def measure_interleaved(calls: dict[Any, Callable[[Any], Any]], X: Any, budget: float = 0.6) -> dict[Any, float]:
    """Return the minimum CPU time of each call on X. Calls are interleaved so that system load affects all equally."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    with warnings.catch_warnings(action="ignore"):
        for call in calls.values():
            call(X[:2])
        while pending := [name for name in calls if sum(times[name]) < budget]:
            for name in pending:
                start = time.process_time()
                calls[name](X)
                times[name].append(time.process_time() - start)
    return {name: min(samples) for name, samples in times.items()}


def run_in_peer_environment(work: Callable[..., Any], *arguments: Any) -> Any:
    """Run ``work(*arguments)`` in the peer environment, where ``import unifiedig`` finds the PyPI package."""
    for module in {work.__module__, __name__}:
        cloudpickle.register_pickle_by_value(sys.modules[module])
    script = (
        "import pickle, sys, cloudpickle; work, arguments = pickle.load(sys.stdin.buffer);"
        "out, sys.stdout = sys.stdout.buffer, sys.stderr; out.write(cloudpickle.dumps(work(*arguments)))"
    )
    process = subprocess.run(
        [os.environ["PEER_PYTHON"], "-c", script],
        input=cloudpickle.dumps((work, arguments)),
        env=os.environ | {"PYTHONPATH": ""},  # An inherited PYTHONPATH could import this repository's package.
        capture_output=True,
        check=False,
    )
    if process.returncode:
        raise RuntimeError(process.stderr.decode()[-3000:])
    return cloudpickle.loads(process.stdout)


def measure_uig(model: Any, background: Any, X: Any, **options: Any) -> Timing:
    import unifiedig as uig

    explainer = uig.Explainer(model, background, n_jobs=1, **options)
    return measure(lambda: explainer(X).values)


def measure_pypi(model: Any, background: Any, X: Any, **options: Any) -> Timing:
    def work(model, background, X, options):
        import unifiedig as uig

        explainer = uig.Explainer(model, background, **options)
        timing = measure(lambda: explainer(X).values)
        return timing.seconds, timing.result

    return Timing(*run_in_peer_environment(work, model, background, X, options))


def build_shap_explainer(model: Any, background: Any) -> Callable[[Any], Any]:
    """Build SHAP's linear or interventional tree explainer on the full background, without its additivity check."""
    import shap

    masker = shap.maskers.Independent(background, max_samples=len(background))
    if hasattr(model, "coef_"):
        return shap.LinearExplainer(model, masker)
    explainer = shap.TreeExplainer(model, masker, feature_perturbation="interventional", enable_experimental=True)
    return lambda X: explainer.shap_values(X, check_additivity=False)


def measure_tree_shap(model: Any, background: Any, X: Any) -> Timing:
    call = build_shap_explainer(model, background)
    return measure(lambda: call(X))
