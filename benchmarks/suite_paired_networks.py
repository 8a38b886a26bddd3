"""Networks with one baseline per row, compared with Captum."""

import copy

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import nn

import unifiedig as uig
from benchmarks.data import make_synthetic_data
from benchmarks.harness import ResultRow, measure
from benchmarks.suite_networks import Residual, build_normalized_network, build_sequential_network, train_network

#: The errors are measured on this many rows, against this many nodes in float64.
CHECKED_ROWS = 4
REFERENCE_STEPS = 1500
#: Captum gets the best of three sizes of pass: all points, one for each row, and this many.
CAPTUM_POINTS = 2048


def compare_methods(case, model, baselines, X):
    """Compare both methods at their defaults on the first output, including explainer construction."""
    method = IntegratedGradients(model)
    options = {"paired": True, "output_kind": "regression", "n_jobs": 1}
    uig_result = measure(lambda: uig.Explainer(model, baselines, **options)(X, target=0).values)

    def run_captum(points):
        return measure(lambda: method.attribute(X, baselines, target=0, internal_batch_size=points).numpy())

    peer_result = min(
        run_captum(None), run_captum(max(len(X), CAPTUM_POINTS)), run_captum(len(X)), key=lambda timing: timing.seconds
    )
    endpoints = X[:CHECKED_ROWS].double(), baselines[:CHECKED_ROWS].double()
    reference = (
        IntegratedGradients(copy.deepcopy(model).double())
        .attribute(*endpoints, target=0, n_steps=REFERENCE_STEPS)
        .numpy()
    )
    errors = [
        np.abs(timing.result[:CHECKED_ROWS] - reference).sum() / np.abs(reference).sum()
        for timing in (uig_result, peer_result)
    ]
    return ResultRow(
        case, uig_result.seconds, {"Captum": peer_result.seconds}, f"error {errors[0]:.0e}; Captum's {errors[1]:.0e}"
    )


def benchmark_blurred_images():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(2048, 10)).eval()
    images = torch.randn(32, 3, 32, 32)
    return compare_methods("Small CNN; 32 images against their blurs", model, nn.AvgPool2d(5, 1, 2)(images), images)


def run_suite():
    torch.set_num_threads(1)
    X, y = make_synthetic_data(2000)
    X = X.astype(np.float32)
    current_rows = torch.tensor(X)
    previous_rows = torch.tensor(make_synthetic_data(2000, seed=1)[0]).float()
    for name, make_model in {
        "Sequential": build_sequential_network,
        "residual module": Residual,
        "with LayerNorm": build_normalized_network,
    }.items():
        for activation in (nn.ReLU, nn.Tanh):
            model = train_network(make_model, activation, 1, X, y)
            yield compare_methods(f"{activation.__name__}, {name}; 2,000 rows", model, previous_rows, current_rows)
    yield benchmark_blurred_images()
