"""Default boosters on real tables, for 1,000 rows of a frame.

Baselines are selected with ``n_baselines`` from 3,000 other rows. An error is the relative L1 distance from the same
method's values against all 3,000, on the first rows. SHAP gets a random 100 of them, as an array of category codes.
"""

import warnings

import numpy as np

import unifiedig as uig
from benchmarks.data import BOOSTERS, TABLES, fit_booster
from benchmarks.harness import ResultRow, build_shap_explainer, measure_interleaved
from benchmarks.suite_trees import get_built_in_shap

ROW_COUNT = 1000
BACKGROUND_SIZE = 3000
CHECKED_ROW_COUNT = 50
BASELINE_COUNTS = 100, 16
SHAP_BASELINE_COUNT = 100
MAX_COMPLETENESS_ERROR = 1e-3
BUILT_IN = "built-in"
SHAP = "SHAP at 100"
SHAPLEY = "Shapley"


def compute_error(values, expected):
    return np.abs(values[: len(expected)] - expected).sum() / np.abs(expected).sum()


def convert_to_codes(frame):
    codes = {name: column.cat.codes.mask(column.isna()) for name, column in frame.select_dtypes("category").items()}
    return frame.assign(**codes).to_numpy(float)


def build_shap_call(model, background, rows, output_changes):
    """Return SHAP's call on the first ``len(X)`` of `rows`, and its error.

    Return None if it rejects the model, or if its values do not sum to the checked rows' `output_changes`.
    """
    background, rows = convert_to_codes(background), convert_to_codes(rows)
    try:
        explain = build_shap_explainer(model, background[:SHAP_BASELINE_COUNT])
        values = explain(rows[:CHECKED_ROW_COUNT])
    except NotImplementedError:
        return None
    expected = build_shap_explainer(model, background)(rows[:CHECKED_ROW_COUNT])
    if compute_error(expected.sum(axis=1), output_changes) > MAX_COMPLETENESS_ERROR:
        return None
    return lambda X: explain(rows[: len(X)]), compute_error(values, expected)


def compare_methods(case, model, frame):
    rows, background = frame[:ROW_COUNT], frame[-BACKGROUND_SIZE:]
    checked_rows = rows[:CHECKED_ROW_COUNT]
    expected = uig.Explainer(model, background, n_jobs=1)(checked_rows).values
    explainers = {count: uig.Explainer(model, background, n_baselines=count, n_jobs=1) for count in BASELINE_COUNTS}
    calls = {**explainers, BUILT_IN: get_built_in_shap(model)}
    shap_call = build_shap_call(model, background, rows, expected.sum(axis=1))
    if shap_call is not None:
        calls[SHAP], shap_error = shap_call
        calls[SHAPLEY] = uig.Explainer(model, background[:SHAP_BASELINE_COUNT], categorical_features="all", n_jobs=1)

    seconds = measure_interleaved(calls, rows)
    peers = {name: seconds[name] for name in (BUILT_IN, SHAP) if name in seconds}
    for count, explainer in explainers.items():
        error = compute_error(explainer(checked_rows).values, expected)
        yield ResultRow(f"{case}; {count} baselines", seconds[count], peers, f"error {error:.1%}")
    if shap_call is not None:
        difference = compute_error(calls[SHAPLEY](checked_rows).values, calls[SHAP](checked_rows))
        note = f"SHAP's error {shap_error:.1%}; we differ from it by {difference:.0e}"
        yield ResultRow(f'{case}; 100 random baselines, "all"', seconds[SHAPLEY], {SHAP: seconds[SHAP]}, note)


def run_suite():
    for name, load_table in TABLES.items():
        table = load_table()
        for library in BOOSTERS:
            with warnings.catch_warnings(action="ignore"):
                results = list(compare_methods(f"{library}; {name}", *fit_booster(library, table)))
            yield from results
