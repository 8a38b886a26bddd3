"""Models whose plain gradients miss part of the computation, and wrappers that are used in training."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import unifiedig as uig
from tests.cases.networks import BACKGROUND, Custom, X, assert_close, build_mlp, compute_oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:Please use quant_min")
IDS = np.array([[1, 4], [3, 2]])


def build_table():
    """Return an embedding that squares its ids."""
    return nn.Embedding.from_pretrained(torch.arange(5.0)[:, None] ** 2)


@pytest.mark.parametrize("detach", [torch.Tensor.detach, torch.detach, lambda x: x.data, lambda x: x.clone().detach_()])
def test_detach_is_the_identity(detach):
    def build_model(detach):
        return Custom(lambda x, inner: detach(inner(x - detach(x[:, -1:])) * detach(x[:, :1])), build_mlp())

    assert_close(uig.Explainer(build_model(detach), BACKGROUND)(X).values, compute_oracle(build_model(torch.clone)))


def test_detached_tensors_can_be_logged_and_stored():
    class Normalizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last_mean", torch.zeros((), dtype=torch.float64))

        def forward(self, x):
            self.mean = x.mean(1).detach()
            self.log = x.detach().numpy().copy(), float(x.sum().detach())
            self.last_mean.copy_(x.mean().detach())
            return self.mean**2

    model = Normalizer()
    assert_close(uig.Explainer(model, 0)(X).values, X * X.mean(axis=1, keepdims=True) / 4)
    assert not model.mean.requires_grad
    assert not model.last_mean.requires_grad


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_layers_with_skip_connection(dtype):
    model = Custom(lambda x, inner: 5 * inner(x) + 0.1 * x.sum(1, keepdim=True), build_mlp().float())
    quantized = quantization.quantize_dynamic(model, {nn.Linear}, dtype=dtype)
    explanation = uig.Explainer(quantized, BACKGROUND)(X)
    assert_close(explanation.values, compute_oracle(model), 0.03)
    expected_base = quantized(torch.tensor(BACKGROUND).float()).mean().item()
    np.testing.assert_allclose(explanation.base_values, expected_base, atol=1e-6)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_dynamically_quantized_recurrent_layer(layer):
    torch.manual_seed(0)
    model = Custom(lambda x, rnn: rnn(x.reshape(-1, 2, 2))[0][:, -1, :1], layer(2, 8, 2, batch_first=True))
    quantized = quantization.quantize_dynamic(model, {layer})
    assert_close(uig.Explainer(quantized, BACKGROUND, completeness_atol=0.01)(X).values, compute_oracle(model), 0.03)


def test_statically_quantized_network():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(20, 1)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    quantized = quantization.fuse_modules(model, [["2", "3"]])
    quantized.qconfig = quantization.default_qconfig
    quantized = quantization.prepare(quantized)
    quantized(torch.tensor(np.concatenate([X, BACKGROUND])).float() * 1.2)
    quantized = quantization.convert(quantized)
    values = uig.Explainer(quantized, BACKGROUND, completeness_atol=0.02)(X).values
    assert_close(values, compute_oracle(model, panels=100), 0.03)


def test_quantized_sums_products_and_concatenations():
    def forward(x, quantize, dequantize, add, multiply, join):
        x = quantize(x)
        return dequantize(join.cat([add.add(x, x), multiply.mul(x, x)], dim=1)).sum(1)

    operations = [torch.ao.nn.quantized.FloatFunctional() for _ in range(3)]
    model = Custom(forward, quantization.QuantStub(), quantization.DeQuantStub(), *operations).eval()
    model.qconfig = quantization.default_qconfig
    quantized = quantization.prepare(model)
    quantized(torch.tensor(X).float() * 1.2)
    values = uig.Explainer(quantization.convert(quantized), 0, completeness_atol=0.3)(X).values
    assert_close(values, 2 * X + X**2, 1e-3)


def test_exported_quantize_dequantize_pair_only_clamps():
    import torch.ao.quantization.fx._decomposed  # Registers the operators.

    def forward(x):
        parameters = 0.01, 0, -100, 100, torch.int8
        levels = torch.ops.quantized_decomposed.quantize_per_tensor.default(x, *parameters)
        return torch.ops.quantized_decomposed.dequantize_per_tensor.default(levels, *parameters).sum(1)

    rows = np.float32([[0.5, -0.25, 2.0]])
    assert_close(uig.Explainer(Custom(forward), 0)(rows).values, rows.clip(-1, 1), 0.03)


@pytest.mark.parametrize("config", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])
def test_torchao_layers(config):
    model = build_mlp().float()
    quantized = copy.deepcopy(model)
    quantize_(quantized, config())
    for layer, quantized_layer in zip(model[::2], quantized[::2], strict=True):
        layer.weight.data = quantized_layer.weight.dequantize().detach()
    assert_close(uig.Explainer(quantized, BACKGROUND)(X).values, compute_oracle(model), 1e-3)


def cube_without_grad(x):
    with torch.no_grad():
        return x[:, 0] ** 3


OBSTACLES = [
    (cube_without_grad, "no_grad"),
    (lambda x: torch.from_numpy(x.detach().numpy()[:, 0] ** 3), "NumPy"),
    (lambda x: x[:, 0].round(), "rounds"),
    (lambda x: x[:, 0].long(), "rounds"),
    (lambda x: torch.tensor([0.0, 3.0])[torch.stack([x[:, 0] * 0 + 1, x[:, 0]], 1).topk(1).indices[:, 0]], "top-k"),
]


@pytest.mark.parametrize(("blocked", "cause"), OBSTACLES)
def test_warning_names_the_cause_and_black_box_resolves_it(blocked, cause):
    model = Custom(lambda x: blocked(x) + x[:, 1])
    rows = torch.tensor([[0.0, 1.0], [2.2, 3.0]])
    with pytest.warns(RuntimeWarning, match=f"1 of 2 rows.*{cause}.*fallback='black_box'") as caught:
        uig.Explainer(model, 0)(rows)
    assert "n_steps" not in str(caught[0].message)

    values = uig.Explainer(model, 0, fallback="black_box")(rows).values
    np.testing.assert_allclose(values, np.column_stack([blocked(rows) - blocked(0 * rows), rows[:, 1]]), atol=1e-4)


def test_model_without_any_gradient_names_the_cause():
    model = Custom(cube_without_grad)
    with pytest.raises(ValueError, match=r"No gradient leads.*no_grad.*fallback='black_box'"):
        uig.Explainer(model, 0)(X)
    assert_close(uig.Explainer(model, 0, fallback="black_box")(X).values, X**3 * np.eye(1, 4))


def test_black_box_is_not_used_where_gradients_suffice():
    expected = uig.Explainer(build_mlp(), BACKGROUND)(X)
    actual = uig.Explainer(build_mlp(), BACKGROUND, fallback="black_box")(X)
    assert actual.method == expected.method
    np.testing.assert_array_equal(actual.values, expected.values)


def test_black_box_keeps_held_inputs_paired_baselines_and_targets():
    def forward(x, scale):
        return (torch.stack([x.round().sum(1), x.sum(1)], 1) * scale + x[:, :1]).unflatten(1, (2, 1)).repeat(1, 1, 2)

    scale = np.array([[1.0], [2.0], [3.0]])
    explainer = uig.Explainer(uig.TorchModel(forward), (BACKGROUND, None), paired=True, fallback="black_box")
    expected = scale * (X.round() - BACKGROUND.round()) + (X - BACKGROUND) * np.eye(1, 4)
    assert_close(explainer((X, scale), target=(0, 1)).values[0], expected)


def test_black_box_after_a_layer():
    model = nn.Sequential(Custom(lambda x: 2 * x), Custom(lambda x: x.round().sum(1)))
    values = uig.Explainer(model, 0, attribute_after="0", fallback="black_box")(X).values
    assert_close(values, (2 * X).round())


def test_ids_that_also_index_a_table_are_rejected_or_switched():
    model = Custom(lambda ids, table: table(ids).sum((1, 2)) + torch.arange(5.0)[ids].sum(1), build_table())
    with pytest.raises(ValueError, match=r"outside its embedding layers.*fallback='black_box'"):
        uig.Explainer(model, 0)(IDS)
    assert_close(uig.Explainer(model, 0, fallback="black_box")(IDS).values, IDS**2 + IDS)


def test_position_ids_that_count_tokens_reach_the_baseline():
    def forward(ids, words, positions):
        is_token = ids > 0
        return (words(ids) + 10 * positions(is_token.cumsum(1) * is_token)).sum(1)

    explanation = uig.Explainer(Custom(forward, build_table(), build_table()), 0)(IDS)
    assert_close(explanation.values, IDS**2 + np.array([10, 40]))
    assert not explanation.base_values.any()


@pytest.mark.parametrize("compile_submodule", [False, True])
def test_compiled_module_with_embedding(compile_submodule):
    model = nn.Sequential(nn.Sequential(build_table(), nn.Flatten()), nn.AdaptiveAvgPool1d(1))
    if compile_submodule:
        model[0] = torch.compile(model[0], backend="eager")
    else:
        model.compile(backend="eager")
    with torch.no_grad():
        model(torch.tensor(IDS))
        model(torch.tensor(IDS[:1]))
    assert_close(uig.Explainer(model, 0)(IDS).values, IDS**2 / 2)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model = Custom(lambda x, inner: checkpoint(inner, x, use_reentrant=use_reentrant), build_mlp())
    assert_close(uig.Explainer(model, BACKGROUND)(X).values, compute_oracle(build_mlp()))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "apply" not in vars(CheckpointFunction)


def test_adapter_on_embedding_is_integrated():
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = Custom(lambda ids, table: table(ids).sum((1, 2)), build_table())
    model = get_peft_model(model, LoraConfig(target_modules=["layers.0"], init_lora_weights=False))
    by_id = model(torch.arange(5)[:, None]).detach().numpy()
    assert_close(uig.Explainer(model, 0)(IDS).values, by_id[IDS] - by_id[0], 1e-5)
