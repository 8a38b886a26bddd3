"""Outputs with several axes, the tuples that index them, the uses of `output`, and loaders."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unifiedig as uig
from tests.cases.networks import Custom, assert_close

WINDOWS = torch.randn(3, 4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build_seeded(build):
    torch.manual_seed(0)
    return build().double()


def build_forecaster(*last):
    """Return a forecaster whose layer norm rules out the exact solvers."""
    layers = nn.Flatten(), nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 6), nn.Unflatten(1, (3, 2))
    for seed, layer in enumerate(layers):
        torch.manual_seed(seed)
        getattr(layer, "reset_parameters", int)()
    return nn.Sequential(*layers, *last).double()


def compute_captum_values(function, X, target=None):
    return IntegratedGradients(function).attribute(X, 0.0, target, n_steps=200).detach().numpy()


@pytest.fixture(scope="module")
def full_explanation():
    return uig.Explainer(build_forecaster(), 0)(WINDOWS)


def test_forecast_keeps_its_shape(full_explanation):
    assert (full_explanation.values.shape, full_explanation.base_values.shape) == ((3, 4, 2, 3, 2), (3, 3, 2))
    assert full_explanation.output_names[:3] == ["output_0_0", "output_0_1", "output_1_0"]
    assert_close(full_explanation.values[..., 2, 1], compute_captum_values(build_forecaster(), WINDOWS, (2, 1)), 1e-5)


@given(st.lists(st.tuples(st.integers(-3, 2), st.integers(-2, 1)), min_size=4, max_size=4))
def test_tuple_target_is_shared_and_list_is_per_row(full_explanation, indices):
    other, *targets = indices
    explanation = uig.Explainer(build_forecaster(), 0)(WINDOWS, target=targets, versus=other)
    truth = (
        np.array([full_explanation.values[row, :, :, a, b] for row, (a, b) in enumerate(targets)])
        - full_explanation.values[..., *other]
    )
    np.testing.assert_allclose(explanation.values, truth, atol=1e-4)
    assert (
        explanation.output_names[0]
        == f"output_{targets[0][0] % 3}_{targets[0][1] % 2} - output_{other[0] % 3}_{other[1] % 2}"
    )


@pytest.mark.parametrize(
    "target", [(2, 1), (torch.tensor(2), 1), 5, torch.tensor(5), "output_2_1", [5, 5, 5], torch.tensor([[2, 1]] * 3)]
)
def test_entry_has_several_names(full_explanation, target):
    explanation = pickle.loads(pickle.dumps(uig.Explainer(build_forecaster(), 0)))(WINDOWS, target=target)
    assert_close(explanation.values, full_explanation.values[..., 2, 1], 1e-5)
    assert_close(explanation.base_values, full_explanation.base_values[:, 2, 1])
    assert set(explanation.output_names) == {"output_2_1"}


def test_exact_solver_supports_tuple_target():
    model = build_seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 6), nn.Unflatten(1, (3, 2))))
    explanation = uig.Explainer(model, 0)(WINDOWS, target=(1, 0))
    assert_close(explanation.values, (WINDOWS * model[1].weight[2].reshape(4, 2)).detach().numpy(), 1e-12)


@pytest.mark.parametrize(("scale", "then"), [("auto", nn.Identity()), ("probability", nn.Sigmoid())])
def test_mask_of_sigmoids_is_picked_on_each_scale(scale, then):
    explainer = uig.Explainer(build_forecaster(nn.Sigmoid()), 0, output_scale=scale)
    one, other = (compute_captum_values(build_forecaster(then), WINDOWS, index) for index in [(2, 1), (0, 0)])
    assert_close(explainer(WINDOWS, target=(2, 1)).values, one, 1e-5)
    assert_close(explainer(WINDOWS, target=(2, 1), versus=(0, 0)).values, one - other, 1e-5)
    assert_close(explainer(WINDOWS).values[..., 2, 1], one, 1e-5)


@pytest.mark.parametrize("option", ["paired", "standard_error"])
def test_tuple_works_with_each_kind_of_background(option):
    explainer = uig.Explainer(build_forecaster(), WINDOWS.flip(1), **{option: True})
    picked, everything = explainer(WINDOWS, target=(1, 1)), explainer(WINDOWS)
    assert_close(picked.values, everything.values[..., 1, 1], 1e-5)
    if option == "standard_error":
        assert_close(picked.standard_error, everything.standard_error[..., 1, 1], 1e-4)


@pytest.mark.parametrize("target", [(3, 0), (0,), (0, 1, 0), (0.5, 1), [(0, 0), (1, 1), (2,)]])
def test_invalid_tuple_target_is_rejected(target):
    with pytest.raises(ValueError, match=r"not an index into a row's outputs, of shape \(3, 2\)"):
        uig.Explainer(build_forecaster(), 0)(WINDOWS, target=target)


def test_result_of_a_shaped_output_has_every_method(full_explanation):
    entry = full_explanation.values[..., 2, 1]
    assert_close(full_explanation.to_frame()["x3_0[output_2_1]"].to_numpy(), entry[:, 3, 0])
    assert_close(full_explanation.contrast((2, 1), (0, 0)).values, entry - full_explanation.values[..., 0, 0])
    assert_close(full_explanation.importance().loc["x3_0", "output_2_1"], np.abs(entry[:, 3, 0]).mean())
    assert_close(
        full_explanation.top(1).query("output == 'output_2_1'").attribution.abs(), np.abs(entry).max(axis=(1, 2))
    )
    assert_close(full_explanation.group({"first": ["x0_0", "x0_1"]}).values[:, 0, 2, 1], entry[:, 0].sum(axis=1))
    assert_close((full_explanation + full_explanation)[1].values[0], 2 * full_explanation.values[1])
    assert_close(full_explanation.to_shap().values[..., 5], entry)
    stored = uig.Explanation(
        values=full_explanation.values, base_values=full_explanation.base_values, data=full_explanation.data
    )
    assert stored.output_names == full_explanation.output_names
    assert "output_0_1" in full_explanation._repr_html_()


def test_loss_takes_y_in_the_outputs_shape():
    model, y = build_forecaster(), torch.arange(18.0).reshape(3, 3, 2)
    explainer = uig.LossExplainer(model, 0)
    truth = compute_captum_values(lambda x: ((model(x) - y[1]) ** 2).sum((1, 2)), WINDOWS[1:2])
    assert_close(explainer(WINDOWS, y).values[1:2], truth, 1e-5)
    with pytest.raises(ValueError, match="give y those axes"):
        explainer(WINDOWS, y.transpose(1, 2))


def build_segmenter():
    return build_seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 50, 1)))


def test_other_pixels_of_a_segmentation_stay_on_the_device():
    model, image = build_segmenter(), torch.rand(1, 1, 64, 64, dtype=torch.float64)
    explainer = uig.Explainer(model, 0)
    explainer(image[..., :4, :4], target=(7, 1, 2))
    tracemalloc.start()
    values = explainer(image, target=(7, 30, 31)).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * model(image).numel() * 8
    assert_close(values[..., 28:34, 28:34], compute_captum_values(model, image[..., 28:34, 28:34], (7, 2, 3)), 1e-5)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.read = nn.Linear(2, 3), nn.Linear(3, 2)

    def forward(self, x, edge_index):
        """For one graph, or for a batch that shares its edges."""
        messages = self.message(x).tanh()
        return self.read(messages.index_add(-2, edge_index[1], messages.index_select(-2, edge_index[0])))


def list_output_cases():
    edges = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 1]])
    region = torch.rand(4, 2, generator=torch.Generator().manual_seed(0)) > 0.5
    coder = build_seeded(lambda: nn.Sequential(nn.Linear(2, 1), nn.Tanh(), nn.Linear(1, 2)))
    recurrent, pixels, graph = build_seeded(lambda: nn.GRU(2, 3)), build_segmenter(), build_seeded(GraphNet)
    return {
        "region": uig.TorchModel(lambda x: pixels(x[:, None]), output=lambda out: out[:, 7, region].sum(1)),
        "reconstruction": uig.TorchModel(
            lambda x: coder(x) - x, output=lambda residual: residual.square().mean((1, 2))
        ),
        "similarity": uig.TorchModel(coder, output=lambda out: torch.cosine_similarity(out.mean(1), WINDOWS[:1, 0])),
        "graph": uig.TorchModel(graph, call_kwargs={"edge_index": edges}, output=lambda out: out[:, 1, 0]),
        "time first": uig.TorchModel(lambda x: recurrent(x.transpose(0, 1)), output=lambda out: out[0][-1, :, 0]),
    }


@pytest.mark.parametrize("use", list_output_cases())
def test_output_callable_selects_explained_value(use):
    model = list_output_cases()[use]
    truth = compute_captum_values(lambda x: model.output(model.fn(x, **model.call_kwargs)), WINDOWS)
    assert_close(uig.Explainer(model, 0)(WINDOWS).values, truth, 1e-5)


@pytest.mark.parametrize("dataset", [WINDOWS, TensorDataset(WINDOWS)])
def test_data_loader_matches_tensor_input(dataset):
    loader = DataLoader(dataset, batch_size=2)
    truth = uig.Explainer(build_forecaster(), WINDOWS)(WINDOWS, target=(0, 1)).values
    assert_close(uig.Explainer(build_forecaster(), WINDOWS)(loader, target=(0, 1)).values, truth)


def test_loader_may_hold_several_inputs():
    def compute_output(a, b):
        return (a * b).sum((1, 2))

    halves = WINDOWS.numpy() ** 3 / 2
    by_position = DataLoader(TensorDataset(WINDOWS, WINDOWS**2), batch_size=2)
    by_name = DataLoader([{"b": row**2, "a": row} for row in WINDOWS], batch_size=2)
    assert_close(uig.Explainer(uig.TorchModel(compute_output), 0)(by_position).values[1], halves)
    assert_close(uig.Explainer(uig.TorchModel(compute_output), 0)(by_name).values["a"], halves)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(WINDOWS, shuffle=True), "shuffles"),
        (DataLoader(WINDOWS, batch_size=None), "give it a batch_size"),
        (DataLoader([WINDOWS[0], WINDOWS[0, :2]]), "rows of different shapes"),
        (DataLoader([]), "empty DataLoader"),
    ],
)
def test_invalid_data_loader_is_rejected(loader, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(Custom(lambda x: x.sum((1, 2))), 0)(loader)
