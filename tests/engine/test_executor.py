import io
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from threading import Event, RLock
from time import monotonic

import numpy as np
import pytest
from joblib import Parallel, delayed
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPRegressor

import unifiedig as uig
from tests.cases.data import make_table
from unifiedig import extend
from unifiedig._engine import progress
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._solvers.trees.solver import create_step_solver

FRAME, Y = make_table(3000)
X = FRAME.to_numpy()
MODELS = {
    "trees": HistGradientBoostingRegressor(max_iter=30),
    "linked trees": HistGradientBoostingRegressor(max_iter=10, loss="gamma"),
    "closed form": MLPRegressor(hidden_layer_sizes=(30,), max_iter=5, random_state=0),
    "kinks": MLPRegressor(hidden_layer_sizes=(12, 12), max_iter=5, random_state=0),
    "quadrature": MLPRegressor(hidden_layer_sizes=(8, 8), activation="tanh", max_iter=5, random_state=0),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param].fit(X, np.exp(Y / 5))


def test_values_do_not_depend_on_other_rows_or_threads(model):
    expected = uig.Explainer(model, X[:50], n_jobs=3)(X[:900]).values
    explainer = uig.Explainer(model, X[:50], n_jobs=1)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(explainer, np.split(X[:900], [1, 18, 500])))
    np.testing.assert_allclose(np.concatenate([part.values for part in parts]), expected, atol=1e-12)


def test_explainers_and_results_pickle(model):
    for explainer, extra in [(uig.Explainer(model, X[:9]), ()), (uig.LossExplainer(model, X[:9]), (Y[:5],))]:
        copied = pickle.loads(pickle.dumps(explainer))(X[:5], *extra)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(copied)).values, explainer(X[:5], *extra).values)


def test_joblib_and_spawned_processes_give_the_local_values():
    explainer = uig.Explainer(MODELS["trees"].fit(X, Y), X[:20], baseline_weights=np.arange(20))
    expected, parts = explainer(X[:40]).values, np.split(X[:40], 2)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        spawned = list(pool.map(explainer, parts))
    for results in (spawned, Parallel(2)(delayed(explainer)(part) for part in parts)):
        np.testing.assert_allclose(np.concatenate([result.values for result in results]), expected, atol=1e-12)


def measure_interrupt_latency(explainer, rows, after):
    """Time Ctrl-C. A background job ignores SIGINT, so SIGALRM raises the same exception."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    # It repeats, since Python drops an exception that is raised while some object is being deleted.
    signal.setitimer(signal.ITIMER_REAL, after, 5)
    start = monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            explainer(rows)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return monotonic() - start - after


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_stops_a_job_and_leaves_the_explainer_usable(model, n_jobs):
    explainer = uig.Explainer(model, X, n_jobs=n_jobs)
    before, rows = explainer(X[:1]).values, np.tile(X, (300, 1))  # Minutes of work.
    for after in np.linspace(0.05, 0.15, 6):
        measure_interrupt_latency(explainer, rows, after)
    np.testing.assert_array_equal(explainer(X[:1]).values, before)


def test_ctrl_c_that_breaks_a_lock_is_still_a_keyboard_interrupt():
    def wait_is_interrupted_after_releasing():
        lock = RLock()
        with lock:
            lock.release()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), BlockExecutor(2):
        wait_is_interrupted_after_releasing()


def test_ctrl_c_does_not_wait_for_running_blocks():
    class Stuck:
        release = Event()

        def gradient(self, x):
            self.release.wait(60)
            return np.ones_like(x)

    def describe(model):
        return extend.Gradient(model.gradient, predict=lambda x: x.sum(axis=1), n_features=X.shape[1])

    extend.register(Stuck, describe)
    waited = measure_interrupt_latency(uig.Explainer(Stuck(), X, n_jobs=2), X, 1.0)
    Stuck.release.set()
    assert waited < 30


def join_worker_threads():
    """Wait for the blocks that interrupted calls left running, whose allocations tracemalloc would count."""
    for thread in threading.enumerate():
        if thread.name.startswith("unifiedig"):
            thread.join(timeout=30)


def test_working_memory_does_not_grow_with_the_rows():
    join_worker_threads()
    explainer = uig.Explainer(MODELS["trees"].fit(X, Y), X[:16])

    def measure_working_memory(rows):
        tracemalloc.start()
        result = explainer(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        parts = result.values, result.data, result.base_values, result.completeness_error, result.integration_error
        return peak - sum(part.nbytes for part in parts)

    measure_working_memory(X[:1])
    assert measure_working_memory(np.tile(X, (80, 1))) < measure_working_memory(np.tile(X, (10, 1))) + 4e6


def test_result_too_large_for_memory_is_rejected():
    model = LogisticRegression().fit(np.eye(2), [0, 1])
    model.coef_, model.intercept_, model.classes_ = np.ones((3000, 2000)), np.ones(3000), np.arange(3000)
    model.n_features_in_ = 2000
    explainer = uig.Explainer(model, 0)
    rows = np.zeros((50_000, 2000), np.int8)
    tracemalloc.start()
    with pytest.raises(MemoryError, match="target="):
        explainer(rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 100


@pytest.mark.parametrize("option", ["n_steps", "tree_grid_size", "tree_max_refine"])
def test_excessive_resolution_is_rejected_before_translation(option):
    with pytest.raises(ValueError, match=f"{option} must be an integer from . to .*, but got 1000000000"):
        uig.Explainer(None, 0, **{option: 10**9})


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "option", "delay", "shown"),
    [
        (Terminal, None, 0, True),
        (Terminal, None, 999, False),
        (Terminal, False, 0, False),
        (io.StringIO, None, 0, False),
        (io.StringIO, True, 999, True),
    ],
)
def test_progress_bar_appears_after_delay_only_in_terminal(monkeypatch, stream, option, delay, shown):
    explainer = uig.Explainer(MODELS["trees"].fit(X, Y), X[:50], progress=option)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    explainer(X)
    assert ("3000/3000" in sys.stderr.getvalue()) if shown else not sys.stderr.getvalue()


def test_importing_loads_no_model_library():
    script = "import sys, unifiedig; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"sklearn", "xgboost", "lightgbm", "catboost", "torch", "jax", "keras", "shap", "dask"}


def test_single_row_is_split_over_threads_and_reports_progress(monkeypatch):
    model, background = MODELS["trees"].fit(X, Y), np.tile(X, (300, 1))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1e-9)
    monkeypatch.setattr(sys, "stderr", Terminal())
    steps, advance = [], progress.Progress.advance
    monkeypatch.setattr(progress.Progress, "advance", lambda bar, rows: advance(bar, steps.append(rows) or rows))
    result = uig.Explainer(model, background, n_jobs=2)(X[:1])
    assert max(steps) < 1
    assert "1/1" in sys.stderr.getvalue()
    np.testing.assert_allclose(result.values, uig.Explainer(model, X, n_jobs=1)(X[:1]).values, atol=1e-10)


def test_blocks_are_shorter_where_ties_send_paths_down_both_sides_of_deep_trees(monkeypatch):
    # Blocks of the traversal kernel. A forest of binary columns alone would run in the pattern kernel.
    monkeypatch.setattr("unifiedig._solvers.trees.forest.Forest.uses_pattern_kernel", False)
    normal = np.random.default_rng(0).normal(size=(len(Y), 20))

    def get_block_size(rows):
        forest = RandomForestRegressor(2, max_features=1, random_state=0).fit(rows, Y)
        return create_step_solver(uig.Explainer(forest, rows[:1])._binding.bound_model.function).max_block_paths

    assert get_block_size(normal > 0) < get_block_size(normal) / 1.5
