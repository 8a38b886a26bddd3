"""Each network error includes a hint. These tests apply the hint and verify the attributions."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import unifiedig as uig
from tests.cases.networks import BACKGROUND, Custom, X, assert_close, build_mlp, compute_oracle
from tests.oracle import center_scores

IDS = np.array([[1, 4], [3, 0]])


def assert_rejected(message, model, background, rows, target=None, **options):
    with pytest.raises((TypeError, ValueError), match=message):
        uig.Explainer(model, background, **options)(rows, target)


def build_square_embedding():
    return nn.Embedding.from_pretrained(torch.arange(5.0)[:, None] ** 2)


@pytest.mark.parametrize("pick", [lambda steps: steps[-1], lambda steps: steps[..., 0]])
def test_model_that_takes_time_first_is_wrapped(pick):
    torch.manual_seed(0)
    model, x = Custom(lambda x, rnn: pick(rnn(x)[0]), nn.LSTM(3, 1)), torch.randn(6, 4, 3)
    assert_rejected(r"TorchModel\(lambda x: model\(x.transpose\(0, 1\)\)\).*output is time first", model, 0, x)
    is_time_first = len(model(x)) == 6
    wrapped = uig.TorchModel(lambda x: model(x.transpose(0, 1)), output=torch.t if is_time_first else None)
    values = uig.Explainer(wrapped, 0, output_kind="regression")(x.transpose(0, 1), target=5 * is_time_first).values
    truth = IntegratedGradients(lambda x: model.layers[0](x.transpose(0, 1))[0][-1]).attribute(x.transpose(0, 1))
    assert_close(values, truth.detach().numpy(), 1e-4)


class Tempered(nn.Module):
    def forward(self, x, temperature=1.0):
        return x.sum(1) / temperature


def test_argument_that_all_rows_share_goes_in_call_kwargs():
    assert_rejected("call_kwargs", Tempered(), {"x": 0, "temperature": None}, {"x": X, "temperature": 2.0})
    assert_close(uig.Explainer(uig.TorchModel(Tempered(), call_kwargs={"temperature": 2.0}), 0)(X).values, X / 2)


class NeighborNetwork(nn.Module):
    def forward(self, x, edges):
        return x[edges[0]].mul(x[edges[1]]).sum()


def test_model_of_one_graph_is_looped_over_the_rows():
    model, edges = NeighborNetwork(), torch.tensor([[0, 1], [1, 2]])
    assert_rejected("such as a graph.*torch.stack", model, (0, None), (X, edges))
    looped = uig.TorchModel(lambda rows: torch.stack([model(x, edges) for x in rows]))
    truth = X * np.array([X[1], X[0] + X[2], X[1]]) / 2
    assert_close(uig.Explainer(looped, 0)(X[None]).values[0], truth)


def test_data_loader_is_joined_into_one_tensor():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.arange(3)), batch_size=2)
    assert_rejected(r"torch.cat\(\[batch\[0\] for batch in loader\]\)", build_mlp(), BACKGROUND, loader)
    assert_close(
        uig.Explainer(build_mlp(), BACKGROUND)(torch.cat([batch[0] for batch in loader])).values,
        compute_oracle(build_mlp()),
    )


def test_dropout_is_made_to_follow_the_mode():
    class Dropping(nn.Module):
        follows = False

        def forward(self, x):
            return F.dropout(x.repeat(1, 9), training=self.training or not self.follows).sum(1)

    model = Dropping()
    assert_rejected("training=self.training", model, 0, X)
    model.follows = True
    assert_close(uig.Explainer(model, 0)(X).values, 9 * X)


def test_batch_normalization_requires_running_statistics():
    assert_rejected("running statistics", nn.BatchNorm1d(4, track_running_stats=False), 0, X)
    model = nn.Sequential(nn.BatchNorm1d(4), build_mlp()).double()
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(model))


def test_lazy_layers_are_run_first():
    model = nn.LazyLinear(1)
    assert_rejected("train it first", model, 0, X)
    model(torch.ones(1, 4))
    assert_close(uig.Explainer(model, 0)(X).values, X * model.weight.detach().numpy())


def test_inconsistent_final_activation_requires_regression():
    model = Custom(lambda x: x[:, 0].sigmoid() if len(x) < 3 else x[:, 0].sigmoid() + 0)
    assert_rejected("output_kind='regression'", model, 0, X)
    values = uig.Explainer(model, 0, output_kind="regression")(X).values
    assert_close(values[:, 0], 1 / (1 + np.exp(-X[:, 0])) - 0.5)


def test_classes_in_several_axes_are_picked_or_explained_as_they_are():
    model = build_mlp(nn.Unflatten(1, (2, 3)), outputs=6)
    truth = compute_oracle(build_mlp(outputs=6), then=np.asarray)
    assert_rejected("output=.*output_kind='regression'", model, BACKGROUND, X, output_kind="classification")
    assert_close(uig.Explainer(model, BACKGROUND, output_kind="regression")(X).values, truth.reshape(*X.shape, 2, 3))
    last = uig.Explainer(
        uig.TorchModel(model, output=lambda out: out[:, -1]), BACKGROUND, output_kind="classification"
    )(X)
    assert_close(last.values, truth[..., 3:] - truth[..., 3:].mean(axis=2, keepdims=True))


def test_column_of_scores_requires_classification_kind():
    model = build_mlp(nn.Unflatten(1, (3, 1)), outputs=3)
    assert_rejected("output_kind='classification'", model, BACKGROUND, X, "predicted")
    values = uig.Explainer(model, BACKGROUND, output_kind="classification")(X, "predicted").values
    best = build_mlp(outputs=3)(torch.tensor(X)).argmax(1).numpy()
    assert_close(values, compute_oracle(build_mlp(outputs=3), then=center_scores)[range(3), :, best])


def test_later_layer_is_named_where_no_gradient_leads_to_the_input():
    model = nn.Sequential(Custom(lambda x: x.long().double()), nn.Identity(), build_mlp())
    assert_rejected("name a later layer", model, 0, X)
    assert_close(
        uig.Explainer(model, 0, attribute_after="1")(X).values, compute_oracle(build_mlp(), np.trunc(X), 0 * X[:1])
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layers.0", "runs 2 times"),
        ("layers.1", "no sample axis"),
        ("layers.2", "returns a dict"),
        ("layers.3", "No gradient leads"),
        ("last", "'layers.4'"),
    ],
)
def test_invalid_attribute_after_is_resolved_by_another_layer(name, message):
    def forward(x, twice, constant, packing, idle, last):
        idle(x)
        return last(packing(twice(twice(x)))["x"] + constant(torch.zeros(4))).sum(1)

    model = Custom(forward, nn.Identity(), nn.Identity(), Custom(lambda x: {"x": x}), nn.Identity(), nn.Identity())
    assert_rejected(message, model, 0, X, attribute_after=name)
    assert_close(uig.Explainer(model, 0, attribute_after="layers.4")(X).values, X)


def test_attribute_after_requires_module():
    model = nn.Sequential(nn.Identity())
    assert_rejected("Pass the module as fn", uig.TorchModel(lambda x: model(x).sum(1)), 0, X, attribute_after="0")
    assert_close(uig.Explainer(uig.TorchModel(model, output=lambda y: y.sum(1)), 0, attribute_after="0")(X).values, X)


def test_weighted_bag_is_named_as_the_layer():
    bag = nn.EmbeddingBag.from_pretrained(build_square_embedding().weight, mode="sum")
    model = Custom(lambda ids, bag: bag(ids, per_sample_weights=torch.full(ids.shape, 2.0)), bag)
    assert_rejected("name it in attribute_after", model, 0, IDS)
    values = uig.Explainer(model, 0, attribute_after="layers.0")(IDS).values
    np.testing.assert_allclose(values[:, 0], 2 * (IDS**2).sum(axis=1), rtol=1e-6)


def test_crossed_ids_are_computed_outside_or_their_layer_is_named():
    def forward(ids, single, crossed):
        return 0 * single(ids).sum(1) + crossed((ids[:, 0] + ids[:, 1]) % 5)

    model = Custom(forward, build_square_embedding(), build_square_embedding())
    assert_rejected("Compute the ids outside the model, or pass attribute_after", model, 0, IDS)
    np.testing.assert_allclose(uig.Explainer(model, 0, attribute_after="layers.1")(IDS).values, [[0], [9]], 1e-6)
    np.testing.assert_allclose(
        uig.Explainer(build_square_embedding(), 0)(IDS.sum(axis=1, keepdims=True) % 5).values, [[0], [9]], 1e-6
    )


def test_ids_get_a_background_of_ids():
    model = nn.Sequential(build_square_embedding(), nn.Flatten(), nn.AdaptiveAvgPool1d(1))
    assert_rejected("Pass ids, such as the padding id", model, 0.5, IDS)
    assert_rejected("pass ids that the model knows", model, 7, IDS)
    assert_rejected("as ids", model, 0, IDS, categorical_features=[0])
    np.testing.assert_allclose(uig.Explainer(model, 0)(IDS).values, IDS**2 / 2, rtol=1e-6)


def test_background_must_match_structure_of_x():
    model, rows = uig.TorchModel(lambda x, y=None: (x + 2 * y).sum(1)), (X, X)
    assert_rejected("same structure", model, {"x": 0, "y": 1}, rows)
    assert_rejected("Give a background to an input", model, {"mask": 0}, {"x": X, "mask": IDS[:1].repeat(3, axis=0)})
    assert_close(uig.Explainer(model, (0, 1))(rows).values[1], 2 * (X - 1))


def test_oversized_result_is_resolved_by_target():
    model, rows = Custom(lambda x: x[:, :1] * torch.arange(1e6)), np.ones((100, 5000), np.float32)
    with pytest.raises(MemoryError, match="Pass target"):
        uig.Explainer(model, 0, output_kind="regression")(rows)
    values = uig.Explainer(model, 0, output_kind="regression")(rows[:1], target=3).values
    np.testing.assert_allclose(values, 3 * np.eye(1, 5000), atol=1e-5)
