"""Quadrature over attention gates, against an autograd loop with many nodes."""

from copy import deepcopy

import numpy as np

import unifiedig as uig
from tests.cases.gated_models import WORDS, build_model, build_tokenizer, encode, integrate_autograd

_MODEL_TYPES = "bert", "distilbert", "gpt2"
#: Larger weights make attention sharper and the path steeper.
_WEIGHT_SCALES = {1: 1.0, 20: 1.5}
_TEXT_COUNT = 12
_ORACLE_NODE_COUNT = 1500


def generate_gates(seed, baseline_count):
    """Gates have one baseline, so `baseline_count` only selects other texts and another scale of the weights."""
    rng = np.random.default_rng([seed, baseline_count])
    texts = [" ".join(rng.choice(WORDS[5:], 6)) for _ in range(_TEXT_COUNT)]
    model = deepcopy(build_model(_MODEL_TYPES[seed], "SequenceClassification", "eager")).requires_grad_(False)
    for weight in model.parameters():
        weight *= _WEIGHT_SCALES[baseline_count]
    expected = [
        integrate_autograd(
            lambda gates, ids=ids: model(ids.expand(len(gates), -1)).logits, ids[0] > 2, _ORACLE_NODE_COUNT
        )
        for ids in map(encode, texts)
    ]
    return uig.Explainer(uig.TextModel(model, build_tokenizer()), check_completeness=False)(texts), expected


GENERATORS = {"attention gates": generate_gates}
