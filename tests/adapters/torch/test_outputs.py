"""Inference of a torch model's output kind, and `TorchModel`."""

import pickle
import tracemalloc
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from torch import nn

import unifiedig as uig
from tests.cases.networks import (
    BACKGROUND,
    Custom,
    X,
    assert_close,
    build_mlp,
    compute_oracle,
    export_module,
    make_opaque,
)
from tests.oracle import center_scores

LABELS = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]])


def compute_logits():
    return compute_oracle(build_mlp(outputs=3), then=np.asarray)


@pytest.mark.parametrize(
    "last",
    [
        torch.sigmoid,
        lambda z: z.clone().sigmoid_().squeeze(),
        lambda z: torch.cat([z[:, :1].sigmoid(), z[:, 1:].sigmoid()], dim=1),
        lambda z: torch.stack([part.sigmoid() for part in z.unbind(1)], dim=1).float(),
        lambda z: z.repeat(1, 2).sigmoid()[:, 3:],
    ],
)
def test_independent_sigmoids_are_explained_each_on_its_own_logit(last):
    steep = Custom(lambda x, inner: last(100 * inner(x)), build_mlp(outputs=3))
    explanation = uig.Explainer(steep, BACKGROUND)(X)
    assert_close(explanation.values, 100 * compute_logits(), 1e-4)
    assert (explanation.output_scale, explanation.output_names) == ("margin", ["0", "1", "2"])


@pytest.mark.parametrize("wrap", [lambda model: model, export_module, lambda model: make_opaque(export_module(model))])
def test_two_labels_are_not_one_margin(wrap):
    explanation = uig.Explainer(wrap(build_mlp(nn.Sigmoid(), outputs=2)), BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(build_mlp(outputs=2), then=np.asarray))


def test_sigmoid_that_is_changed_afterwards_is_not_dropped():
    model = Custom(lambda x, inner: inner(x).sigmoid().clone().mul_(5), build_mlp())
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(model))


def test_labels_have_names_targets_and_contrasts():
    model = uig.TorchModel(build_mlp(outputs=3), output_names=["red", "round", "ripe"])
    explainer, truth = uig.Explainer(model, BACKGROUND, output_kind="multilabel"), compute_logits()
    assert_close(explainer(X, target="ripe").values, truth[..., 2])
    assert_close(explainer(X, target=["round", "red", "red"]).values, truth[range(3), :, [1, 0, 0]])
    likeliest = build_mlp(outputs=3)(torch.tensor(X)).argmax(1).numpy()
    assert_close(explainer(X, target="predicted").values, truth[range(3), :, likeliest])
    assert_close(explainer(X).contrast("red", "ripe").values, truth[..., 0] - truth[..., 2])


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y.tolist(),
        lambda y: torch.tensor(y, dtype=torch.bool),
        lambda y: pd.DataFrame(y, columns=list("abc"))[list("cab")],
        lambda y: pl.DataFrame(y, schema=list("abc")).select(list("bca")),
    ],
)
def test_log_loss_of_labels_is_summed_over_them(form):
    model = uig.TorchModel(build_mlp(nn.Sigmoid(), outputs=3), output_names=list("abc"))
    explanation = uig.LossExplainer(model, BACKGROUND, loss="log_loss")(X, form(LABELS))
    for k, y in enumerate(LABELS):
        truth = compute_oracle(
            build_mlp(outputs=3), X[[k]], then=lambda z, y=y: (np.logaddexp(0, z) - y * z).sum(axis=1)
        )
        assert_close(explanation.values[[k]], truth)


@pytest.mark.parametrize(
    ("y", "message"), [([0, 1, 2], r"needs \(3, 3\)"), (2 * LABELS, "0 or 1"), (np.full((3, 3), np.nan), "0 or 1")]
)
def test_multilabel_targets_must_be_binary(y, message):
    with pytest.raises(ValueError, match=message):
        uig.LossExplainer(build_mlp(nn.Sigmoid(), outputs=3), BACKGROUND, loss="log_loss")(X, y)


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
def test_output_of_several_axes_is_not_classes(shape, cap):
    model = build_mlp(nn.Unflatten(1, shape), outputs=4)
    explanation = uig.Explainer(model, BACKGROUND, gradient_batch_size=cap)(X)
    assert_close(explanation.values, compute_oracle(build_mlp(outputs=4), then=np.asarray).reshape(*X.shape, *shape))
    assert explanation.output_scale == "prediction"


def test_outputs_that_sum_to_one_only_on_these_rows_are_scores():
    probabilities, background = np.array([[0.2, 0.3, 0.5], [0.6, 0.2, 0.2]]), np.full(3, 1 / 3)
    values = uig.Explainer(Custom(lambda x: x.flip(1).flip(1)), background)(probabilities).values
    assert_close(values, (probabilities - background)[..., None] * center_scores(np.eye(3)))


@pytest.mark.parametrize(
    "last",
    [lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, lambda z: torch.cat([1 - (p := z[:, :1].sigmoid()), p], 1)],
)
def test_outputs_that_always_sum_to_one_are_probabilities(last):
    model = Custom(lambda x, inner: last(inner(x)), build_mlp(outputs=3))
    values, truth = (
        uig.Explainer(model, BACKGROUND)(X).values,
        compute_oracle(model, then=lambda p: center_scores(np.log(p))),
    )
    assert_close(values, truth if values.ndim == 3 else 2 * truth[..., 1])


@dataclass
class Forecast:
    spread: torch.Tensor
    mean: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "names", "output"),
    [
        (lambda x, y: (x, y), r"out\[0\], out\[1\]", lambda out: out[1]),
        (lambda x, y: {"a": [x], "b": y}, r"out\['a'\]\[0\], out\['b'\]", lambda out: out["b"]),
        (Forecast, "out.spread, out.mean", lambda out: out.mean),
    ],
)
def test_multiple_outputs_require_selection(pack, names, output):
    model = Custom(lambda x, inner: pack(x, inner(x)), build_mlp())
    with pytest.raises(
        ValueError, match=rf"^The model returns several outputs \({names}\).*TorchModel\(model, output="
    ):
        uig.Explainer(model, BACKGROUND)(X)
    assert_close(uig.Explainer(uig.TorchModel(model, output=output), BACKGROUND)(X).values, compute_oracle(build_mlp()))


def test_scalar_loss_output_is_ignored():
    model = Custom(lambda x, inner: {"loss": x.sum(), "predictions": inner(x)}, build_mlp())
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(build_mlp()))


def test_function_uses_evaluation_mode_and_module_dtype_without_mutation():
    first, second = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), build_mlp().float()
    model = uig.TorchModel(lambda x: nn.Tanh()(second(first(x))))
    values = uig.Explainer(model, BACKGROUND)(X).values
    assert_close(values, compute_oracle(nn.Sequential(first, second, nn.Tanh())), 1e-4)
    assert all(module.training for module in first.modules())
    assert not first[0].num_batches_tracked
    assert not nn.modules.module._global_forward_pre_hooks


def test_function_may_look_up_ids():
    table, ids = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None] ** 2), np.array([[1, 4], [3, 0]])
    values = uig.Explainer(uig.TorchModel(lambda ids: table(ids).sum(1)), 0)(ids).values
    np.testing.assert_allclose(values, ids**2, rtol=1e-6)


def test_function_dtype_is_inferred_or_explicit():
    weights, seen = torch.arange(4.0), set()
    assert_close(uig.Explainer(uig.TorchModel(lambda x: x @ weights), 0)(X).values, X * np.arange(4))
    for dtype in ("float64", np.float64, torch.float64):
        model = uig.TorchModel(lambda x: seen.add(x.dtype) or x.sum(1), dtype=dtype)
        uig.Explainer(model, 0)(X.astype(np.float32))
    assert seen == {torch.float64}


def test_method_has_its_modules_layers():
    model = build_mlp()
    by_method = uig.Explainer(uig.TorchModel(model.forward), BACKGROUND, attribute_after="1")(X)
    hidden_rows, hidden_background = (model[:2](torch.tensor(part)).detach().numpy() for part in (X, BACKGROUND))
    assert_close(by_method.values, compute_oracle(model[2:], hidden_rows, hidden_background))


def test_fixed_arguments_reach_a_function_that_pickles():
    model = uig.TorchModel(partial(torch.sum), call_kwargs={"dim": 1})
    assert_close(pickle.loads(pickle.dumps(uig.Explainer(model, 0)))(X).values, X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": 0}, r"lambda out: out\[0\]"),
        ({"dtype": "int64"}, "floating-point"),
        ({"output_names": ["a", "b"]}, "2 output names for 3"),
        ({"output": lambda out: None}, "NoneType with no tensor"),
    ],
)
def test_invalid_argument_error_names_parameter(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uig.Explainer(uig.TorchModel(build_mlp(outputs=3), **arguments), BACKGROUND)(X)


@pytest.mark.parametrize("wrap", [lambda model: model, make_opaque])
def test_one_target_in_a_vocabulary_takes_little_memory(wrap):
    model, targets = build_mlp(outputs=50_257, depth=1), [7, 50_000, 7]
    truth = compute_oracle(model, then=lambda z: center_scores(z)[:, targets], panels=2)[range(3), :, range(3)]
    tracemalloc.start()
    values = uig.Explainer(wrap(model), BACKGROUND, output_kind="classification")(X, target=targets).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(values, truth, 1e-5)
    assert peak < 200e6


def test_each_of_several_hundred_classes_is_explained():
    model = build_mlp(outputs=300)
    assert_close(
        uig.Explainer(make_opaque(model), BACKGROUND[:1], output_kind="classification")(X).values,
        compute_oracle(model, X, BACKGROUND[:1], center_scores),
    )


def test_multilabel_loss_takes_sparse_labels():
    explainer = uig.LossExplainer(build_mlp(nn.Sigmoid(), outputs=3), BACKGROUND, loss="log_loss")
    assert_close(explainer(X, sparse.csr_array(LABELS)).values, explainer(X, LABELS).values)
