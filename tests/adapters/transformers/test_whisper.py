"""A Whisper model without a pipeline, against its own loss and Captum."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients

import unifiedig as uig
from tests.adapters.transformers.test_audio import CLIPS, FIXED_RULE, NODE_COUNT, RATE, assert_close, build_whisper

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture(scope="module")
def model():
    model = deepcopy(build_whisper().model)
    model.generation_config.update(allow_custom_entries=True, language="german", task="transcribe", max_length=3)
    model.name_or_path = "openai/whisper-tiny"
    return model


@pytest.fixture(scope="module")
def features():
    return build_whisper().feature_extractor(CLIPS, sampling_rate=RATE, return_tensors="pt").input_features


def encode_text(text):
    return tuple(build_whisper().tokenizer.encode(text, add_special_tokens=False))


def score_tokens(model, features, ids):
    prompt = build_whisper().tokenizer.convert_tokens_to_ids(["<|de|>", "<|transcribe|>", "<|notimestamps|>"])
    labels = torch.tensor([[*prompt, *ids]]).expand(len(features), -1).contiguous()
    scores = model(features, labels=labels).logits.log_softmax(2).gather(2, labels[..., None])
    return scores[:, -len(ids) :, 0]


def test_transcripts_of_different_lengths_match_captum(model, features):
    targets = [" Guten Tag", encode_text(" ja")]
    explanation = uig.Explainer(model, 0, **FIXED_RULE)(features, target=targets, versus=" nein")
    assert explanation.output_names == [" Guten Tag -  nein", " ja -  nein"]
    assert explanation.output_scale == "log_probability"

    for row, ids in enumerate([encode_text(" Guten Tag"), encode_text(" ja")]):

        def compute_log_odds(x, ids=ids):
            return score_tokens(model, x, ids).sum(1) - score_tokens(model, x, encode_text(" nein")).sum(1)

        expected = IntegratedGradients(compute_log_odds).attribute(features[[row]], n_steps=NODE_COUNT)
        assert_close(explanation.values[row], expected[0].numpy())
        assert explanation.base_values[row] == pytest.approx(compute_log_odds(0 * features[:1]).item(), abs=1e-4)


def test_each_token_is_attributed_at_the_encoder_output(model, features):
    explainer = uig.Explainer(model, 0, attribute_after="model.encoder.layer_norm", **FIXED_RULE)
    explanation = explainer({"input_features": features}, target=" Guten Tag", per_token=True)
    assert explanation.output_names == [" Guten", " Tag"]

    method = LayerIntegratedGradients(
        lambda x: score_tokens(model, x, encode_text(" Guten Tag")), model.model.encoder.layer_norm
    )
    assert_close(explanation.values[..., 1], method.attribute(features, target=1, n_steps=NODE_COUNT).detach().numpy())


def test_default_target_is_the_generated_transcript(model, features):
    explainer = uig.Explainer(model, 0, **FIXED_RULE)
    explanation = explainer(features[:1])
    ids = model.generate(features[:1])[0].tolist()
    total = explanation.base_values + explanation.values.sum() + explanation.completeness_error
    assert total.item() == pytest.approx(score_tokens(model, features[:1], ids).sum().item(), abs=1e-4)

    curve = explainer.compute_deletion_curve(features[:1], explanation, fractions=[0.25])
    deleted = features[:1] * torch.tensor(explanation.values <= np.quantile(explanation.values, 0.75))
    expected = score_tokens(model, deleted, ids).sum().item()
    assert curve.loc[curve["order"] == "largest", "output"].item() == pytest.approx(expected, abs=1e-4)


def test_decoder_ids_are_a_fixed_argument_or_a_held_input(model, features):
    ids = torch.tensor([[50258, 5]])
    wrapped = uig.TorchModel(model, call_kwargs={"decoder_input_ids": ids}, output=lambda out: out.logits[:, -1, 7])
    method = IntegratedGradients(lambda x: model(x, decoder_input_ids=ids.expand(len(x), -1)).logits[:, -1, 7])
    expected = method.attribute(features, n_steps=NODE_COUNT).numpy()
    assert_close(uig.Explainer(wrapped, 0, **FIXED_RULE)(features).values, expected)

    explainer = uig.Explainer(model, {"input_features": 0, "decoder_input_ids": None}, **FIXED_RULE)
    explanation = explainer({"input_features": features, "decoder_input_ids": ids.expand(2, -1)}, target=(1, 7))
    assert_close(explanation.values["input_features"], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": (50258, 5)}, "without the prompt"),
        ({"target": (5, 60000)}, "token ids below 51865"),
        ({"target": 5}, "a tuple of token ids"),
        ({"target": (5,) * 500}, "has 500 tokens"),
        ({"target": [(5,), (6, 7)], "per_token": True}, "one target for all rows"),
    ],
)
def test_invalid_target_is_rejected(model, features, arguments, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(model, 0)(features, **arguments)


def test_missing_tokenizer_background_or_spectrogram_is_rejected(model, features):
    with pytest.raises(ValueError, match="has no tokenizer"):
        uig.Explainer(build_whisper().model, 0)(features, target=" ja")
    with pytest.raises(ValueError, match="spectrogram of silence"):
        uig.Explainer(model)
    with pytest.raises(ValueError, match=r"X has shape \(4000,\).*\(rows, 8, 100\)"):
        uig.Explainer(model, 0)(CLIPS[0])
