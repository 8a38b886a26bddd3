"""Random transformers over a vocabulary of a few words, and an autograd loop as their oracle."""

from contextlib import ExitStack

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import unifiedig as uig

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "the", "sky", "is", "blue", "base", "be", "brief", "a", "##y"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.25,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
TEXT = "the sky is"
BASELINE_TEXT = "base base base"
#: The oracle and the explainer use the same Gauss-Legendre nodes, so they agree to rounding.
NODE_COUNT = 3
ATOL = 2e-4


def create_tokenizer(**kwargs):
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special_tokens = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token", "mask_token"], WORDS, strict=False))
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special_tokens | kwargs)


def create_model(model_class, **kwargs):
    torch.manual_seed(0)
    return model_class(model_class.config_class(**SIZES | kwargs)).eval()


def encode(text):
    """Return the ids of `text` after the start token, shape (1, tokens)."""
    return torch.tensor([[0, *map(WORDS.index, text.split())]])


def create_explainer(model, background="base", **options):
    return uig.Explainer(model, background, n_steps=NODE_COUNT, check_completeness=False, **options)


def get_row_output(explanation, row=0):
    return explanation.base_values[row] + explanation.values[row].sum(axis=0) + explanation.completeness_error[row]


def integrate(compute_scores, tables, ids, baseline_ids):
    """Return each token's value for ``score(ids)``, moving the outputs of the embedding modules `tables`."""
    token_count = ids.shape[1]
    with torch.no_grad():
        starts = [table(baseline_ids) for table in tables]
        steps = [table(ids) - start for table, start in zip(tables, starts, strict=True)]

    def create_hook(point):
        return lambda module, args, output: torch.cat([point, output[:, token_count:]], dim=1)

    values = np.zeros(token_count)
    for node, weight in zip(*np.polynomial.legendre.leggauss(NODE_COUNT), strict=True):
        points = [(start + (node + 1) / 2 * step).requires_grad_() for start, step in zip(starts, steps, strict=True)]
        with ExitStack() as stack:
            for table, point in zip(tables, points, strict=True):
                stack.enter_context(table.register_forward_hook(create_hook(point)))
            gradients = torch.autograd.grad(compute_scores(ids), points)
        for gradient, step in zip(gradients, steps, strict=True):
            values += weight / 2 * (gradient * step).sum(2)[0].numpy()
    return values


def assert_matches_model(explanation, compute_scores, tables, ids=None, baseline_ids=None):
    """Check both endpoints against the plain call `compute_scores`, and each token's value against `integrate`."""
    ids = encode(TEXT) if ids is None else ids
    baseline_ids = encode(BASELINE_TEXT) if baseline_ids is None else baseline_ids
    np.testing.assert_allclose(explanation.base_values[0], compute_scores(baseline_ids).item(), atol=ATOL)
    np.testing.assert_allclose(get_row_output(explanation), compute_scores(ids).item(), atol=ATOL)
    np.testing.assert_allclose(
        explanation.values[0], integrate(compute_scores, tables, ids, baseline_ids), atol=ATOL, rtol=1e-3
    )


def create_continuation_score(model, continuation, **kwargs):
    """Return the function from a prompt's ids to a causal model's log-probability of `continuation`."""
    labels = encode(continuation)[:, 1:]

    def compute_scores(ids):
        ids = torch.cat([ids, labels[:, :-1]], dim=1)
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **kwargs).logits
        return logits[0, -labels.shape[1] :].log_softmax(1).gather(1, labels.T).sum()

    return compute_scores
