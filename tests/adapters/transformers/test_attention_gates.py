"""The gate mechanism against a dense additive mask in eager attention."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import transformers as hf
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unifiedig._adapters.transformers import attention_gates
from unifiedig._adapters.transformers.attention_gates import gate_attention

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 8}
IDS = torch.tensor([[3, 7, 5, 11, 2, 9], [4, 4, 8, 13, 6, 2]])


def build_model(model_type, implementation, **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, initializer_range=0.4, **SIZES, **settings)
    return hf.AutoModel.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize(
    ("model_type", "implementation", "settings"),
    [
        ("bert", "sdpa", {}),
        ("bert", "eager", {}),
        ("llama", "sdpa", {"num_key_value_heads": 2}),
        ("llama", "eager", {"num_key_value_heads": 2}),
        ("mpnet", "eager", {}),
    ],
)
def test_outputs_and_gradients_match_dense_mask(model_type, implementation, settings, monkeypatch):
    monkeypatch.setattr(attention_gates, "_MIN_FUSED_KEY_COUNT", 0)
    model = build_model(model_type, implementation, **settings)
    log_gates = (-3 * torch.rand(IDS.shape)).requires_grad_()
    mask = torch.where(torch.eye(6, dtype=torch.bool), 0.0, log_gates[:, None, None])
    if model_type == "llama":
        mask = mask + torch.full((6, 6), -1e30).triu(1)
    expected = build_model(model_type, "eager", **settings)(IDS, attention_mask=mask).last_hidden_state

    with gate_attention(model, log_gates) as gates:
        actual = model(IDS).last_hidden_state

    assert gates.call_count == 2
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    seeds = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, log_gates, seeds)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_other_threads_and_later_calls_are_not_gated():
    model = build_model("bert", "sdpa")
    expected = model(IDS).last_hidden_state
    with suppress(KeyError), gate_attention(model, -torch.rand(IDS.shape)), ThreadPoolExecutor(1) as pool:
        concurrent = pool.submit(model, IDS).result().last_hidden_state
        raise KeyError

    assert torch.equal(concurrent, expected)
    assert torch.equal(model(IDS).last_hidden_state, expected)
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)
