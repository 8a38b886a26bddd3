import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from captum.attr import IntegratedGradients
from torch import nn
from torch.nn import functional as F

import unifiedig as uig
from tests.cases.networks import BACKGROUND, Custom, X, assert_close, build_mlp, compute_oracle, make_opaque
from tests.oracle import center_scores


def compute_margin(scores):
    return scores[:, 1] - scores[:, 0]


@pytest.mark.parametrize("wrap", [lambda model: model, make_opaque])
@pytest.mark.parametrize(
    ("outputs", "last", "options", "then", "scale"),
    [
        (1, [], {}, lambda y: y[:, 0], "prediction"),
        (1, [], {"output_kind": "classification"}, lambda y: y[:, 0], "margin"),
        (1, [nn.Sigmoid()], {}, lambda y: y[:, 0], "margin"),
        (1, [nn.Sigmoid()], {"output_kind": "regression"}, lambda y: 1 / (1 + np.exp(-y[:, 0])), "prediction"),
        (2, [], {}, compute_margin, "margin"),
        (2, [nn.Softmax(1)], {}, compute_margin, "margin"),
        (3, [], {}, center_scores, "centered_score"),
        (3, [nn.Softmax(1)], {}, center_scores, "centered_score"),
        (3, [nn.LogSoftmax(1)], {}, center_scores, "centered_score"),
        (3, [Custom(lambda z: z.exp() / z.exp().sum(1, keepdim=True))], {}, center_scores, "centered_score"),
        (3, [], {"output_kind": "regression"}, lambda y: y, "prediction"),
    ],
)
def test_each_kind_of_output_is_explained_on_its_scale(wrap, outputs, last, options, then, scale):
    explainer = uig.Explainer(
        wrap(build_mlp(*last, outputs=outputs)), BACKGROUND, baseline_weights=[1, 0, 3], **options
    )
    explanation = explainer(torch.tensor(X))
    assert_close(explanation.values, compute_oracle(build_mlp(outputs=outputs), then=then, weights=[1, 0, 3]))
    assert explanation.output_scale == scale


def test_softmax_that_underflows_is_still_explained_on_its_logits():
    model = Custom(lambda x: F.softmax(1e3 * x[:, :2], dim=1).squeeze())
    np.testing.assert_allclose(uig.Explainer(model, 0)([1.0, 3.0, 5.0]).values, [[-1e3, 3e3, 0]])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.GELU])
@pytest.mark.parametrize("wrap", [lambda model: model, make_opaque])
def test_deep_smooth_networks_are_right_to_single_precision(activation, wrap):
    model, rows = (
        build_mlp(activation=activation, depth=3, outputs=3),
        4 * np.random.default_rng(1).normal(size=(300, 4)),
    )
    truth = compute_oracle(model, rows[:3], then=center_scores)
    explainer = uig.Explainer(wrap(model.float()), BACKGROUND, output_kind="classification")
    assert_close(explainer(rows).values[:3], truth, 1e-5)
    assert_close(explainer(rows, target=1).values[:3], truth[..., 1], 1e-5)


def test_hook_is_part_of_the_model():
    model = build_mlp(depth=1)
    model[0].register_forward_hook(lambda layer, args, output: output**2)
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(model))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardswish, nn.PReLU, nn.SELU, nn.ELU])
def test_kinked_networks_are_accurate_and_silent(activation):
    model = make_opaque(build_mlp(activation=activation, depth=3)).float()
    rows = 3 * np.random.default_rng(0).normal(size=(400, 4))
    assert_close(uig.Explainer(model, 0)(rows).values[:3], compute_oracle(model, rows[:3], 0 * X[:1], panels=100), 5e-3)


def test_n_steps_is_captums_rule():
    model, rows = build_mlp(activation=nn.ReLU), torch.tensor(X)
    expected = IntegratedGradients(model).attribute(rows, 0.5, n_steps=7)
    assert_close(uig.Explainer(model, 0.5, n_steps=7, check_completeness=False)(rows).values, expected.detach().numpy())
    with pytest.warns(RuntimeWarning, match="Raise n_steps"):
        uig.Explainer(model, 0.5, n_steps=1)(10 * rows)


def test_tighter_tolerances_drive_refinement():
    explainer = uig.Explainer(
        make_opaque(build_mlp(activation=nn.ReLU)), BACKGROUND, completeness_atol=1e-7, completeness_rtol=0
    )
    explanation = explainer(X)
    assert explanation.max_abs_completeness_error < 1e-7
    assert_close(explanation.values, uig.Explainer(build_mlp(activation=nn.ReLU), BACKGROUND)(X).values, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_canceling_or_offset_steps_are_detected(dtype):
    ones = torch.ones(1, 2, dtype=dtype)
    for center in (0.5, 0.37, 0.445, 0.555):
        model = Custom(lambda x, c=center: torch.tanh(200 * (x[:, 0] - c)) - torch.tanh(200 * (x[:, 1] - c)))
        np.testing.assert_allclose(uig.Explainer(model, 0)(ones).values, [[2, -2]], rtol=1e-4)
    model = Custom(lambda x: 1e5 + 5 * torch.sigmoid(1e3 * (x[:, 0] - 0.37)))
    np.testing.assert_allclose(uig.Explainer(model, 0)(ones).values, [[5, 0]], rtol=1e-4)


@pytest.mark.parametrize("forward", [lambda x: x.square().sum(1).sqrt(), lambda x: x.relu().square().sum(1).sqrt()])
def test_gradient_undefined_at_the_baseline_does_no_harm(forward):
    np.testing.assert_allclose(uig.Explainer(Custom(forward), 0)([3.0, 4.0]).values, [[1.8, 3.2]])


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_normalization_near_zero_baseline_is_resolved(activation):
    model = Custom(lambda x: activation(x / (x.square().sum(1, keepdim=True) + 1e-14).sqrt()).sum(1))
    np.testing.assert_allclose(
        uig.Explainer(model, 0)(torch.tensor([2.0, 0])).values, [[activation(torch.ones(())), 0]], 1e-2
    )


def test_final_activation_must_not_depend_on_input():
    model = Custom(lambda x: x[:, 0].sigmoid() if len(x) < 3 else x[:, 0])
    with pytest.raises(ValueError, match="for some inputs and not for others"):
        uig.Explainer(model, 0)(X)


def test_weights_may_be_made_in_inference_mode_or_be_plain_tensors():
    with torch.inference_mode():
        model = nn.Sequential(nn.BatchNorm1d(4), make_opaque(build_mlp())).double()
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(model))
    plain = Custom(lambda x: (x @ torch.ones(4)) ** 2)
    assert_close(uig.Explainer(plain, 0)(X.astype(np.float32)).values, X * X.sum(axis=1, keepdims=True))


def test_jump_in_the_model_is_a_warning():
    with pytest.warns(RuntimeWarning, match="1 of 2 rows.*may jump"):
        uig.Explainer(Custom(lambda x: x[:, 0] + (x[:, 1] > 1)), 0)([[1, 0.5], [1, 1.5]])


def test_target_costs_one_backward_pass_for_each_forward_pass():
    passes = {"forward": 0, "backward": 0}

    def forward(x, inner):
        scores = inner(x)
        if scores.requires_grad:
            passes["forward"] += 1
            scores.register_hook(lambda _: passes.update(backward=passes["backward"] + 1))
        return scores

    model = build_mlp(outputs=9)
    explanation = uig.Explainer(Custom(forward, model), BACKGROUND)(X, target="predicted")
    best = model(torch.tensor(X)).argmax(1).numpy()
    assert_close(explanation.values, compute_oracle(model, then=center_scores)[np.arange(3), :, best])
    assert 0 < passes["backward"] <= passes["forward"]


def test_losses_are_explained():
    model, y = build_mlp(outputs=3), [2, 0, 1]
    explanation = uig.LossExplainer(make_opaque(build_mlp(nn.Softmax(1), outputs=3)), BACKGROUND, loss="log_loss")(X, y)
    losses = compute_oracle(model, then=lambda z: np.logaddexp.reduce(z, axis=1, keepdims=True) - z)
    assert_close(explanation.values, losses[np.arange(3), :, y])
    squared = uig.LossExplainer(model, BACKGROUND)(X, np.ones((3, 3)))
    assert_close(squared.values, compute_oracle(model, then=lambda z: ((z - 1) ** 2).sum(axis=1)))


def build_mixed_mode_model():
    model = make_opaque(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), build_mlp(), nn.Dropout())).double()
    model(torch.tensor(X)).sum().backward()
    model.layers[0][3].eval()
    return model


def get_state(model):
    tensors = [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]
    return [(m.training, len(m._forward_hooks)) for m in model.modules()], [tensor.tolist() for tensor in tensors]


def test_threads_get_evaluation_values_and_leave_the_model_as_it_was():
    model = build_mixed_mode_model()
    before, truth = get_state(model), compute_oracle(model)
    with ThreadPoolExecutor(4) as pool:
        for explanation in pool.map(lambda _: uig.Explainer(model, BACKGROUND)(X), range(12)):
            assert_close(explanation.values, truth)
    assert get_state(model) == before


def test_interrupt_leaves_the_model_and_the_explainer_usable():
    model, calls = build_mixed_mode_model(), iter(range(1000))

    def interrupt(*_):
        if next(calls) == 5:
            raise KeyboardInterrupt

    model.layers[0][2].register_forward_hook(interrupt)
    before, explainer = get_state(model), uig.Explainer(model, BACKGROUND, attribute_after="layers.0.0")
    with pytest.raises(KeyboardInterrupt):
        explainer(X)
    assert get_state(model) == before
    assert explainer(X).max_abs_completeness_error < 1e-6


def test_ctrl_c_stops_a_long_call_at_the_next_pass():
    passes = []

    def forward(x, inner):
        passes.append(len(x))
        if len(passes) == 10:
            raise KeyboardInterrupt  # What SIGINT does, but a job in the background ignores that signal.
        return inner(x)

    with pytest.raises(KeyboardInterrupt):
        uig.Explainer(Custom(forward, make_opaque(build_mlp(activation=nn.ReLU).float())), BACKGROUND)(
            np.tile(X, (10_000, 1))
        )
    assert len(passes) == 10


@pytest.mark.parametrize(("activation", "n_steps"), [(nn.LeakyReLU, None), (nn.Tanh, None), (nn.Tanh, 10)])
def test_host_memory_is_constant_in_rows_baselines_and_steps(activation, n_steps):
    model, rows = make_opaque(build_mlp(activation=activation)), np.random.default_rng(0).normal(size=(512, 4))

    def measure_peak(n_rows, n_baselines, n_steps):
        tracemalloc.start()
        uig.Explainer(model, rows[-n_baselines:], n_steps=n_steps, check_completeness=False)(rows[:n_rows])
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak(1, 1, n_steps)
    assert measure_peak(128, 128, n_steps and 3 * n_steps) < 1.3 * measure_peak(64, 64, n_steps) + 500_000


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_gradients_need_not_be_enabled(context, activation):
    model = make_opaque(build_mlp(activation=activation)).requires_grad_(False)
    with context():
        values = uig.Explainer(model, torch.tensor(BACKGROUND))(torch.tensor(X)).values
    np.testing.assert_array_equal(values, uig.Explainer(model, BACKGROUND)(X).values)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, inner: inner(x.mul_(2).div_(2).add_(1) - 1),
        lambda x, inner: (inner(x), None, x.argmax(1)),
        lambda x, inner: {"hidden": x, "logits": inner(x)},
        lambda x, inner: {"price": inner(x)},
        lambda x, inner: SimpleNamespace(logits=inner(x)),
        lambda x, inner: inner(x).squeeze(),
    ],
)
def test_forward_may_overwrite_its_input_and_pack_its_output(forward):
    rows = torch.tensor(X[:1])
    assert_close(
        uig.Explainer(Custom(forward, build_mlp()), BACKGROUND)(rows).values, compute_oracle(build_mlp(), X[:1])
    )
    np.testing.assert_array_equal(rows, X[:1])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
def test_half_precision_gets_its_own_tolerance(dtype, rtol, activation):
    model = make_opaque(build_mlp(activation=activation))
    truth = compute_oracle(model, panels=100)
    with torch.autocast("cpu", dtype):
        assert_close(uig.Explainer(model.float(), BACKGROUND)(X).values, truth, rtol)
    assert_close(uig.Explainer(model.to(dtype), BACKGROUND)(torch.tensor(X).to(dtype)).values, truth, rtol)


def test_module_without_parameters_keeps_double_precision():
    values = uig.Explainer(Custom(lambda x: x.prod(1)), [1.7e9, 1.0])([1.7e9 + 2, 1.0]).values
    np.testing.assert_allclose(values, [[2, 0]], rtol=1e-12)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_work(layer):
    torch.manual_seed(0)
    model = Custom(lambda x, rnn: rnn(x.reshape(-1, 2, 2))[0][:, -1].sum(1), layer(2, 3, batch_first=True))
    values = uig.Explainer(model, BACKGROUND.reshape(3, 2, 2))(X.reshape(3, 2, 2)).values
    assert_close(values, compute_oracle(model, then=np.asarray).reshape(3, 2, 2), 1e-4)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_are_unwrapped(wrap):
    explanation = uig.Explainer(wrap(build_mlp()), BACKGROUND, attribute_after="0")(X)
    assert_close(explanation.values, uig.Explainer(build_mlp(), BACKGROUND, attribute_after="0")(X).values, 1e-12)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Custom(lambda x: F.dropout(x.repeat(1, 9)).sum(1)), "is random"),
        (nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 1)), "other rows in the batch"),
        (Custom(lambda x: (x - x.mean(0)).sum(1)), "other rows in the batch"),
        (Custom(lambda x: x.softmax(0)), "other rows in the batch"),
        (Custom(lambda x: (x > 0).float().sum(1)), "No gradient leads"),
        (Custom(lambda x: x.argmax(1)), "No gradient leads"),
        (Custom(lambda x: x.sum()), "one entry per row"),
        (nn.Linear(5, 1), r"failed on rows of X with shape \(4,\)"),
        (nn.LazyLinear(1), "train it first"),
    ],
)
def test_unsupported_model_error_names_cause(model, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(model, BACKGROUND)(X)


@pytest.mark.parametrize("activation", [torch.square, torch.abs])
@pytest.mark.parametrize("options", [{}, {"n_steps": 9}])
def test_undefined_path_error_names_row(activation, options):
    with pytest.raises(ValueError, match="not finite on a path to row 1"):
        uig.Explainer(Custom(lambda x: (activation(x[:, 0]) - 1).sqrt()), 2, **options)([[3.0], [-2.0]])


@pytest.mark.parametrize("cap", [1, 32])
@pytest.mark.parametrize(("activation", "options"), [(nn.Tanh, {}), (nn.LeakyReLU, {}), (nn.Tanh, {"n_steps": 300})])
def test_no_pass_exceeds_gradient_batch_size(cap, activation, options):
    sizes, model = [], build_mlp(activation=activation)
    watched = Custom(lambda x, inner: sizes.append(len(x)) or inner(x), make_opaque(model))
    rows = np.random.default_rng(0).normal(size=(2 * cap + 1, 4))
    values = uig.Explainer(watched, 0, gradient_batch_size=cap, **options)(rows).values
    assert max(sizes) <= cap
    assert_close(values, uig.Explainer(make_opaque(model), 0, **options)(rows).values, 1e-12)


@pytest.mark.parametrize("depth", [1, 2])
def test_retrained_weights_are_picked_up_and_explainers_pickle(depth):
    model = build_mlp(depth=depth)
    explainer = uig.Explainer(model, BACKGROUND)
    explainer(X)
    with torch.no_grad():
        model[0].weight.mul_(-2)
    assert_close(explainer(X).values, compute_oracle(model))
    assert_close(pickle.loads(pickle.dumps(explainer))(X).values, compute_oracle(model))


@pytest.mark.parametrize("frame", [lambda table: table, pl.from_pandas])
@pytest.mark.parametrize("depth", [1, 2])
def test_frames_are_matched_to_the_backgrounds_columns(frame, depth):
    background, rows = (pd.DataFrame(part, columns=list("abcd")) for part in (BACKGROUND, X))
    explainer = uig.Explainer(build_mlp(depth=depth), frame(background))
    explanation = explainer(frame(rows[list("cabd")]))
    assert_close(explanation.values, compute_oracle(build_mlp(depth=depth))[:, [2, 0, 1, 3]])
    assert explanation.feature_names == list("cabd")
    np.testing.assert_array_equal(explanation.data, X[:, [2, 0, 1, 3]])
    assert_close(explainer(rows.iloc[1][::-1]).values, compute_oracle(build_mlp(depth=depth))[1:2, ::-1])
    with pytest.raises(ValueError, match="missing: 'a'; extra: 'z'"):
        explainer(frame(rows.rename(columns={"a": "z"})))


@pytest.mark.parametrize(
    "row", [[1, 0, 2, 3], (1, 0, 2, 3), np.uint8([[1, 0, 2, 3]]), torch.tensor([1, 0, 2, 3]), pd.Series([1, 0, 2, 3])]
)
def test_integers_in_any_container_are_one_row(row):
    assert_close(uig.Explainer(build_mlp(), BACKGROUND)(row).values, compute_oracle(build_mlp(), [[1, 0, 2, 3]]))


@pytest.mark.parametrize(
    ("background", "rows", "message"),
    [
        (0, [[1, np.nan, 0, 0]], r"X holds nan at \(0, 1\)"),
        (0, pd.DataFrame(X, columns=list("abcd")).assign(c=np.inf), "Column 'c' of X holds an infinite"),
        (0, np.empty((0, 4)), "X is empty"),
        (0, X + 1j, "X must hold real numbers"),
        (0, ["a sentence"], "TextModel"),
        (0, [[1, 2], [3]], "different shapes"),
        (np.zeros((2, 3)), X, r"background has shape \(2, 3\) but a row of X has shape \(4,\)"),
        (None, X, "background is None"),
        ((X, X), X, "X is one array but background is a tuple of 2"),
    ],
)
def test_invalid_input_error_names_argument(background, rows, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(build_mlp(), background)(rows)
