"""torch networks."""

import copy

import numpy as np
import torch
from captum.attr import GradientShap, IntegratedGradients
from torch import nn

import unifiedig as uig
from benchmarks.data import make_class_labels, make_synthetic_data
from benchmarks.harness import ResultRow, measure, measure_pypi, measure_uig
from benchmarks.suite_smooth import compute_errors

SAMPLES = 2000


class Residual(nn.Module):
    def __init__(self, activation, outputs, norm=nn.Identity):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(20, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
        self.activation, self.norm = activation(), norm(64)

    def forward(self, x):
        hidden = self.activation(self.first(x))
        return self.last(hidden + self.activation(self.second(self.norm(hidden))))


def build_normalized_network(activation, outputs):
    """Build a module that the adapter cannot parse into dense layers."""
    return Residual(activation, outputs, nn.LayerNorm)


def build_sequential_network(activation, outputs):
    return nn.Sequential(nn.Linear(20, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, outputs))


def train_network(make_model, activation, outputs, X, y):
    torch.manual_seed(0)
    model = make_model(activation, outputs)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    target = torch.tensor(y[:, None]).float() if outputs == 1 else torch.tensor(make_class_labels(y, outputs))
    for _ in range(60):
        optimizer.zero_grad()
        (nn.MSELoss() if outputs == 1 else nn.CrossEntropyLoss())(model(torch.tensor(X)), target).backward()
        optimizer.step()
    return model.eval()


def compare_methods(case, model, background, X):
    uig_result, peer_result = measure_uig(model, background, X), measure_pypi(model, background, X)
    reference = uig.Explainer(copy.deepcopy(model).double(), background, n_steps=1500)(X[:4]).values
    return ResultRow(
        case, uig_result.seconds, {"PyPI": peer_result.seconds}, compute_errors(reference, uig_result, peer_result)
    )


def benchmark_small_cnn():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(2048, 10)).eval()
    images = torch.randn(32, 3, 32, 32)
    explainer, method = uig.Explainer(model, 0, n_steps=50, output_kind="regression"), IntegratedGradients(model)
    uig_result = measure(lambda: explainer(images, target=3).values)
    peer_result = measure(lambda: method.attribute(images, target=3).numpy())
    difference = np.abs(uig_result.result - peer_result.result).sum() / np.abs(peer_result.result).sum()
    return ResultRow(
        "Small CNN; 32 images, 50 nodes",
        uig_result.seconds,
        {"Captum": peer_result.seconds},
        f"differ by {difference:.0e}",
    )


def benchmark_gradient_shap(model, background, X):
    """Extrapolate GradientShap's time at equal error from one run; its error is proportional to 1/sqrt(samples)."""
    reference = uig.Explainer(model, background, n_steps=500)(X[:10]).values
    uig_result = measure_uig(model, background, X)
    single = measure_uig(model, background[:1], X)
    rows, baselines = torch.tensor(X[:10]), torch.tensor(background)
    np.random.seed(0)  # noqa: NPY002 Captum draws from this generator.
    peer_result = measure(lambda: GradientShap(model).attribute(rows, baselines, n_samples=SAMPLES).detach().numpy())
    uig_error, peer_error = (
        np.abs(t.result[:10] - reference).sum() / np.abs(reference).sum() for t in (uig_result, peer_result)
    )
    seconds = peer_result.seconds * len(X) / len(rows)
    others = {f"GradientShap, {SAMPLES:,} samples": seconds, "at our error": seconds * (peer_error / uig_error) ** 2}
    note = (
        f"error {uig_error:.0e}, theirs {peer_error:.0e}; {uig_result.seconds / single.seconds:.0f} times one baseline"
    )
    return ResultRow("ReLU with LayerNorm, scalar; 100 × 100", uig_result.seconds, others, note)


def run_suite():
    torch.set_num_threads(1)
    X, y = make_synthetic_data(2200)
    X = X.astype(np.float32)
    for name, make_model in {
        "Sequential": build_sequential_network,
        "residual module": Residual,
        "with LayerNorm": build_normalized_network,
    }.items():
        for activation in (nn.ReLU, nn.Tanh):
            for outputs, task in ((1, "scalar"), (10, "10 classes")):
                model = train_network(make_model, activation, outputs, X[200:], y[200:])
                yield compare_methods(f"{activation.__name__} {name}, {task}; 100 × 50", model, X[:50], X[50:150])
    yield compare_methods(
        "ReLU Sequential, scalar; 1 × 1",
        train_network(build_sequential_network, nn.ReLU, 1, X[200:], y[200:]),
        X[:1],
        X[1:2],
    )
    yield benchmark_gradient_shap(
        train_network(build_normalized_network, nn.ReLU, 1, X[200:], y[200:]), X[:100], X[100:200]
    )
    yield benchmark_small_cnn()
