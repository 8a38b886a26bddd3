"""Pipelines with opaque steps, for the calibration of `integration_error`."""

from functools import partial

import numpy as np

import unifiedig as uig
from tests.cases.opaque_pipelines import KINDS, fit_opaque_pipeline, sample_rows

ROW_COUNT = 40


def generate_case(kind, seed, baseline_count):
    rng = np.random.default_rng(seed)
    pipeline = fit_opaque_pipeline(kind, rng)
    X = sample_rows(rng, ROW_COUNT)
    background = sample_rows(rng, baseline_count)
    return uig.Explainer(pipeline.model, background)(X), pipeline.compute_expected(X, background)


GENERATORS = {f"opaque steps: {kind}": partial(generate_case, kind) for kind in KINDS}
