"""Quadrature of torch networks and of text, against a plain autograd loop with many nodes."""

from functools import partial

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import unifiedig as uig

WORDS = [f"w{index}" for index in range(40)]


def integrate_autograd(compute_scores, row, baselines, node_count):
    """Return the mean over `baselines` of the midpoint rule's attributions. Each path's grid has a random phase."""
    generator = torch.Generator().manual_seed(0)
    times = (torch.arange(node_count)[:, None] + torch.rand(len(baselines), generator=generator)) / node_count
    changes = row - baselines
    points = (baselines + times.reshape(*times.shape, *[1] * row.ndim) * changes).requires_grad_()
    (gradients,) = torch.autograd.grad(compute_scores(points.flatten(0, 1)).sum(), points)
    return (gradients.mean(dim=0) * changes).mean(dim=0).numpy()


def generate_network(activation, feature_count, row_counts, node_counts, seed, baseline_count):
    """`row_counts` and the oracle's `node_counts` are keyed by the number of baselines."""
    torch.manual_seed(seed)
    hidden = [nn.Linear(feature_count, 12), activation(), nn.LayerNorm(12), nn.Linear(12, 12), activation()]
    network = nn.Sequential(*hidden, nn.Linear(12, 1)).eval().requires_grad_(False)
    rows = 2 * torch.randn(row_counts[baseline_count], feature_count)
    background = 2 * torch.randn(baseline_count, feature_count)
    explanation = uig.Explainer(network, background.numpy(), check_completeness=False)(rows.numpy())
    assert "bisection" in explanation.method
    node_count = node_counts[baseline_count]
    return explanation, np.array([integrate_autograd(network, row, background, node_count) for row in rows])


def generate_tokens(seed, baseline_count):
    """Explain a continuation of a language model that is wide enough to get the loose default tolerance."""
    torch.manual_seed(seed)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=WORDS[0])
    sizes = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.15, head_dim=4, **sizes)
    model = hf.LlamaForCausalLM(config).eval().requires_grad_(False)

    ids = torch.randint(21, len(WORDS), (30 if baseline_count == 1 else 3, 3))
    texts = [" ".join(WORDS[index] for index in row) for row in ids]
    explainer = uig.Explainer(uig.TextModel(model, tokenizer), WORDS[1 : 1 + baseline_count], check_completeness=False)
    explanation = explainer(texts, target=" " + WORDS[-1])
    assert "bisection" in explanation.method

    def compute_scores(embeddings):
        return model(inputs_embeds=embeddings, logits_to_keep=1, use_cache=False).logits[:, 0].log_softmax(dim=1)[:, -1]

    table = model.get_input_embeddings().weight
    baselines = table[1 : 1 + baseline_count, None].expand(-1, ids.shape[1], -1)
    node_count = 400 if baseline_count == 1 else 100
    expected = [integrate_autograd(compute_scores, table[row], baselines, node_count).sum(axis=1) for row in ids]
    return explanation, np.array(expected)


GENERATORS = {
    # The slopes of Hardtanh cannot be averaged over cells. With 20 baselines, the grids are staggered.
    "bisection": partial(generate_network, nn.Hardtanh, 5, {1: 150, 20: 20}, {1: 2000, 20: 500}),
    "cells": partial(generate_network, nn.ReLU, 5, {1: 150, 20: 20}, {1: 2000, 20: 500}),
    # Over 2,048 inputs get the tolerance of image models.
    "wide bisection": partial(generate_network, nn.Hardtanh, 2050, {1: 30, 20: 2}, {1: 400, 20: 100}),
    "wide cells": partial(generate_network, nn.ReLU, 2050, {1: 30, 20: 2}, {1: 400, 20: 100}),
    "wide smooth": partial(generate_network, nn.GELU, 2050, {1: 30, 20: 2}, {1: 400, 20: 100}),
    "tokens": generate_tokens,
}
