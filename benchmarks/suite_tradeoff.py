"""Time against error, for 10,000 rows and 10,000 baselines.

Each method is compared with its own values against the whole background, since SHAP and woodelf compute Shapley values
and we Integrated Gradients. Times include building the explainer. It also draws docs/images/tradeoff.png.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter
from woodelf import WoodelfExplainer
from xgboost import DMatrix, XGBRegressor

import unifiedig as uig
from benchmarks.harness import ResultRow, build_shap_explainer, measure_call
from benchmarks.suite_baseline_selection import load_dataset

SIZE = 10_000
#: Errors are measured on this many rows. A method that would take minutes is timed on them too, and scaled up.
CHECKED_ROW_COUNT = 100
FIGURE_PATH = Path(__file__).parents[1] / "docs/images/tradeoff.png"
SELECTED = "Unified IG, n_baselines"
RANDOM = "Unified IG, random sample"
SHAP = "SHAP (experimental), random sample"
WOODELF = "woodelf"
BUILT_IN = "XGBoost's pred_contribs"
COLORS = {SELECTED: "#0b6fb8", RANDOM: "#7fb8de", SHAP: "#d1495b", WOODELF: "#2a9d5c", BUILT_IN: "#777777"}


class Point(NamedTuple):
    method: str
    baselines: int | None
    seconds: float
    error: float


def compute_distance(values, reference_values):
    return (
        np.abs(values[:CHECKED_ROW_COUNT] - reference_values[:CHECKED_ROW_COUNT]).sum()
        / np.abs(reference_values[:CHECKED_ROW_COUNT]).sum()
    )


def measure_points(model, background, X):
    def explain(baselines, rows, size=None):
        return uig.Explainer(model, baselines, n_baselines=size, n_jobs=1)(rows).values

    def run_woodelf(baselines, rows):
        return np.asarray(WoodelfExplainer(model, baselines).shap_values(rows, verbose=False))

    def measure_extrapolated(explain):
        seconds, values = measure_call(explain, X[:CHECKED_ROW_COUNT])
        return seconds * len(X) / CHECKED_ROW_COUNT, values

    explain(background[:200], X[:2], 4)  # The first call loads the compiled code.
    run_woodelf(background[:2], X[:2])
    reference_seconds, reference_values = measure_extrapolated(lambda rows: explain(background, rows))
    for size in 4, 16, 100:
        seconds, values = measure_call(explain, background, X, size)
        yield Point(SELECTED, size, seconds, compute_distance(values, reference_values))
    for size in 16, 100:
        seconds, values = measure_call(explain, background[:size], X)
        yield Point(RANDOM, size, seconds, compute_distance(values, reference_values))
    seconds, values = measure_extrapolated(uig.Explainer(model, background[:1000], n_jobs=1))
    yield Point(RANDOM, 1000, seconds, compute_distance(values.values, reference_values))
    yield Point(RANDOM, SIZE, reference_seconds, 0.0)

    seconds, shapley = measure_call(run_woodelf, background, X)
    yield Point(WOODELF, SIZE, seconds, 0.0)
    for size in 16, 100, 1000, SIZE:
        seconds, values = measure_call(lambda size: build_shap_explainer(model, background[:size])(X), size)
        yield Point(SHAP, size, seconds, compute_distance(values, shapley))
    seconds, values = measure_call(lambda: model.get_booster().predict(DMatrix(X), pred_contribs=True))
    yield Point(BUILT_IN, None, seconds, compute_distance(values[:, :-1], shapley))


def draw_figure(results):
    figure = Figure((9, 3.9), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for panel, (title, case_points) in zip(panels, results.items(), strict=True):
        for method, color in COLORS.items():
            method_points = [point for point in case_points if point.method == method]
            panel.plot(
                [p.seconds for p in method_points],
                [p.error for p in method_points],
                "o-",
                color=color,
                label=method,
                clip_on=False,
            )
            for point in filter(lambda point: point.baselines, method_points):
                label = "all" if point.baselines == SIZE else f"{point.baselines:,}"
                label_position = point.seconds, point.error
                panel.annotate(label, label_position, (5, 4), textcoords="offset points", color=color, fontsize=8)
        panel.set(title=title, xscale="log", xlabel="Seconds for 10,000 rows, on one core")
        panel.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:,g}"))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    panels[0].set(ylabel="Distance from the method's values\nagainst all 10,000 baselines", ylim=(0, None))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    figure.savefig(FIGURE_PATH, dpi=110)


def run_suite():
    frame, price = load_dataset("ggplot2", "diamonds", "price")
    codes = {name: frame[name].cat.codes for name in frame.select_dtypes("category")}
    frame = pd.DataFrame(frame.assign(**codes), dtype=np.float32)
    background = frame[:SIZE]
    results = {}
    for depth in 6, 9:
        model = XGBRegressor(max_depth=depth, n_jobs=1).fit(background, np.log(price[:SIZE]))
        title = f"XGBoost of depth {depth}, diamonds"
        results[title] = case_points = list(measure_points(model, background, frame[SIZE:]))
        for point in case_points:
            case = f"{title}; {point.baselines or 'no'} baselines"
            if point.method in (SELECTED, RANDOM):
                yield ResultRow(case, point.seconds, note=f"{point.method}: error {point.error:.1%}")
            else:
                sixteen = next(
                    other.seconds for other in case_points if (other.method, other.baselines) == (SELECTED, 16)
                )
                note = f"their error {point.error:.1%}; ours is the time with 16 chosen"
                yield ResultRow(case, sixteen, {point.method: point.seconds}, note)
    draw_figure(results)
