"""Text and image models have the same values on the GPU as on the CPU."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import unifiedig as uig
from tests.cases.gated_models import build_model, build_tokenizer
from tests.oracle import compute_relative_error

#: The relative L1 distance between two adaptive integrations in float32 or TensorFloat-32.
RTOL = 0.03
TEXTS = ["a b c d e", "f g h", "i j k l m n o p"]


def explain_on_device_and_cpu(device, model, explain):
    return [explain(copy.deepcopy(model).to(name)) for name in (device, "cpu")]


@pytest.mark.parametrize("background", [None, "[MASK]"])
@pytest.mark.parametrize(
    ("model_type", "head", "arguments"),
    [
        ("bert", "SequenceClassification", {}),
        ("deberta-v2", "SequenceClassification", {}),
        ("llama", "CausalLM", {"target": (7, 8), "spans": [["c d"], ["g"], ["m n"]]}),
        ("mistral", "CausalLM", {"target": (7, 8), "per_token": True}),
        ("t5", "Seq2SeqLM", {"target": (7, 8)}),
    ],
)
def test_text(model_type, head, arguments, background, device):
    def explain(model):
        explanation = uig.Explainer(uig.TextModel(model, build_tokenizer()), background)(TEXTS, **arguments)
        return np.concatenate(list(explanation.values))

    assert compute_relative_error(*explain_on_device_and_cpu(device, build_model(model_type, head), explain)) < RTOL


def test_long_prompt(device):
    def explain(model):
        return uig.Explainer(uig.TextModel(model, build_tokenizer()))("a b c d e f " * 100, target=(7,)).values[0]

    assert compute_relative_error(*explain_on_device_and_cpu(device, build_model("llama", "CausalLM"), explain)) < RTOL


@pytest.mark.parametrize(
    "config",
    [
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1]),
        hf.ViTConfig(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8),
    ],
    ids=["resnet", "vit"],
)
def test_heat_maps_and_deletion_curves(config, device):
    torch.manual_seed(0)
    classifier = hf.AutoModelForImageClassification.from_config(config).eval()
    images = torch.randn(2, 3, 32, 32)

    def explain(model):
        explainer = uig.Explainer(model)
        explanation = explainer(images.to(model.device))
        curve = explainer.compute_deletion_curve(images.to(model.device), explanation, fractions=[0, 1])
        return explanation.values, curve.output.to_numpy()

    for actual, expected in zip(*explain_on_device_and_cpu(device, classifier, explain), strict=True):
        assert compute_relative_error(actual, expected) < RTOL
