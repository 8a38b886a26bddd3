import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches
from tests.cases.language import load_tokenizer
from tests.manual import read_code_blocks

RATE = 16000
NODE_COUNT = 8
FIXED_RULE = {"n_steps": NODE_COUNT, "check_completeness": False}
RNG = np.random.default_rng(0)
CLIPS = [(np.sin(np.arange(count) / 9) * RNG.random(count)).astype("float32") for count in (4000, 2500)]
LABELS = {"id2label": {0: "dog", 1: "rain", 2: "bell"}}
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WAVEFORM_SIZES = LAYERS | {
    "conv_dim": (4, 4),
    "conv_stride": (20, 16),
    "conv_kernel": (20, 16),
    "conv_bias": True,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 4,
    "initializer_range": 0.4,
}
WHISPER_SIZES = {
    **{f"{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")},
    **{"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8, "max_source_positions": 50},
    "init_std": 0.4,
}
#: For each family: the model, its configuration, its extractor, the samples per frame and the time axis of a clip.
FAMILIES = {
    "whisper": ("WhisperForAudioClassification", WHISPER_SIZES, "Whisper", 160, 1),
    "ast": ("ASTForAudioClassification", LAYERS | {"num_mel_bins": 16, "max_length": 36}, "AST", 160, 0),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", WAVEFORM_SIZES, "Wav2Vec2", 320, 0),
    "hubert": ("HubertForSequenceClassification", WAVEFORM_SIZES, "Wav2Vec2", 320, 0),
    "sew": ("SEWForSequenceClassification", WAVEFORM_SIZES, "Wav2Vec2", 320, 0),
    "wav2vec2-bert": (
        "Wav2Vec2BertForSequenceClassification",
        LAYERS | {"output_hidden_size": 8, "initializer_range": 0.2},
        "SeamlessM4T",
        320,
        0,
    ),
}
EXTRACTOR_OPTIONS = {"Whisper": {"feature_size": 8, "chunk_length": 1}, "AST": {"num_mel_bins": 16, "max_length": 36}}
PROMPT = ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def create_extractor(name):
    return getattr(hf, f"{name}FeatureExtractor")(**EXTRACTOR_OPTIONS.get(name, {}))


@cache
def build_classifier(family, **options):
    class_name, sizes, extractor, _, _ = FAMILIES[family]
    model_class = getattr(hf, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes, **LABELS)).eval()
    return hf.pipeline("audio-classification", model, feature_extractor=create_extractor(extractor), **options)


@cache
def build_whisper():
    tokenizer = load_tokenizer("openai/whisper-tiny")
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER_SIZES, decoder_start_token_id=50258)).eval()
    model.generation_config = hf.GenerationConfig.from_pretrained("openai/whisper-tiny")
    settings = {"language": "german", "max_new_tokens": 2, "num_beams": 1}
    task = "automatic-speech-recognition"
    return hf.pipeline(
        task, model, tokenizer=tokenizer, feature_extractor=create_extractor("Whisper"), generate_kwargs=settings
    )


def get_score(pipeline, clip, label):
    return next(entry["score"] for entry in pipeline(clip) if entry["label"] == label)


def get_total(explanation, row=0):
    return explanation.base_values[row] + explanation.values[row].sum(axis=0) + explanation.completeness_error[row]


def open_frames(pipeline, clip, compute_score=None):
    """Return the frames of `clip`, and the function from frames to ``compute_score(inputs)`` or the logits."""
    model = pipeline.model
    inputs = dict(pipeline.feature_extractor(clip, sampling_rate=RATE, return_tensors="pt"))
    compute_score = compute_score or (lambda inputs: model(**inputs).logits[0])
    if not hasattr(model.config, "conv_stride"):
        name = next(name for name in inputs if name.startswith("input_"))
        return inputs[name], lambda frames: compute_score(inputs | {name: frames})

    layer = model.sew.layer_norm if hasattr(model, "sew") else model.base_model.feature_projection.projection
    recorded = []
    with torch.no_grad(), layer.register_forward_hook(lambda *call: recorded.append(call[2].clone())):
        model(**inputs)

    def compute_from_frames(frames):
        with layer.register_forward_hook(lambda *_: frames.clone()):
            return compute_score(inputs)

    return recorded[0], compute_from_frames


def integrate_frames(compute_score, start, end, time_axis, feature_count):
    """Return the values of an autograd loop, with all frames from the last feature on summed."""
    total = torch.zeros_like(end)
    for node, weight in zip(*np.polynomial.legendre.leggauss(NODE_COUNT), strict=True):
        point = (start + (node + 1) / 2 * (end - start)).requires_grad_()
        total += weight / 2 * torch.autograd.grad(compute_score(point), point)[0]
    values = (total * (end - start))[0].sum(1 - time_axis).numpy()
    return np.append(values[: feature_count - 1], values[feature_count - 1 :].sum())


def assert_close(values, expected):
    assert np.abs(expected).sum() > 0
    assert np.abs(values - expected).sum() < 2e-3 * np.abs(expected).sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_classifier_matches_its_pipeline_and_autograd(family):
    pipeline = build_classifier(family)
    *_, hop_length, time_axis = FAMILIES[family]
    explanation = uig.Explainer(pipeline, output_scale="probability", **FIXED_RULE)(CLIPS, target=["rain", "bell"])

    for row, (clip, label) in enumerate(zip(CLIPS, ["rain", "bell"], strict=True)):
        assert get_total(explanation, row) == pytest.approx(get_score(pipeline, clip, label), abs=1e-5)
        assert explanation.base_values[row] == pytest.approx(get_score(pipeline, 0 * clip, label), abs=1e-5)
        end, compute_logits = open_frames(pipeline, clip)
        start, _ = open_frames(pipeline, 0 * clip)
        values = explanation.values[row]

        def compute_probability(frames, compute_logits=compute_logits, index=row + 1):
            return compute_logits(frames).double().softmax(0)[index]

        assert_close(values, integrate_frames(compute_probability, start, end, time_axis, len(values)))
        frame = explanation[row].to_frame()
        np.testing.assert_allclose(frame.start[:5], np.arange(5) * hop_length / RATE)
        np.testing.assert_allclose(frame.start[1:], frame.end[:-1])
        assert frame.end.iloc[-1] == pytest.approx(end.shape[1 + time_axis] * hop_length / RATE, abs=0.02)


def test_default_call_is_complete_and_has_every_class():
    pipeline = build_classifier("whisper")
    explanation = uig.Explainer(pipeline, on_incomplete="raise")({"array": CLIPS[0], "sampling_rate": RATE})
    assert explanation.output_names == ["dog", "rain", "bell"]
    assert explanation.values[0].shape == (26, 3)
    frame = explanation.to_frame()
    assert frame[["start", "end"]].iloc[-1].tolist() == [0.25, 1.0]
    np.testing.assert_allclose(explanation.data[0][:25], np.sqrt((CLIPS[0].reshape(25, -1) ** 2).mean(1)), rtol=1e-5)


def test_sigmoid_pipeline_with_weighted_background_clips():
    pipeline = build_classifier("wav2vec2", function_to_apply="sigmoid")
    background = [CLIPS[1][:1000], CLIPS[0][::-1].repeat(2)]
    explainer = uig.Explainer(pipeline, background, baseline_weights=[1, 3], output_scale="probability", **FIXED_RULE)
    explanation = explainer(torch.tensor(CLIPS[0]), target="dog")
    scores = [get_score(pipeline, clip, "dog") for clip in (np.tile(background[0], 4), background[1][:4000])]
    assert explanation.base_values[0] == pytest.approx(np.average(scores, weights=[1, 3]), abs=1e-5)
    assert explainer.background.weights.tolist() == [0.25, 0.75]
    assert "background" in repr(explainer)


def compute_whisper_scores(pipeline, text, inputs):
    tokenizer = pipeline.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)
    labels = torch.tensor([tokenizer.convert_tokens_to_ids(PROMPT[1:]) + ids])
    scores = pipeline.model(**inputs, labels=labels).logits[0].log_softmax(1)
    return scores.gather(1, labels.T)[-len(ids) :, 0]


def encode_clip(pipeline, clip):
    features = pipeline.feature_extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
    return features, pipeline.model.model.encoder(features).last_hidden_state.detach()


def test_whisper_transcripts_per_token():
    pipeline = build_whisper()
    texts = [" Guten Tag", " ja"]
    clip = {"raw": CLIPS[1], "sampling_rate": RATE}
    explanation = uig.Explainer(pipeline, **FIXED_RULE)([CLIPS[0], clip], target=texts, per_token=True)
    assert clip.keys() == {"raw", "sampling_rate"}
    assert explanation.output_names == [[" Guten", " Tag"], [" ja"]]

    for row, text in enumerate(texts):
        features, end = encode_clip(pipeline, CLIPS[row])
        silence, start = encode_clip(pipeline, 0 * CLIPS[row])
        for actual, inputs in (get_total(explanation, row), features), (explanation.base_values[row], silence):
            expected = compute_whisper_scores(pipeline, text, {"input_features": inputs})
            np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)

        def compute_last_score(states, text=text):
            return compute_whisper_scores(pipeline, text, {"encoder_outputs": (states,)})[-1]

        values = explanation.values[row][:, -1]
        assert_close(values, integrate_frames(compute_last_score, start, end, 0, len(values)))
    assert explanation[0].to_frame().end.unique()[[0, -2, -1]].tolist() == [0.02, 0.25, 1.0]


def test_whisper_explains_its_own_transcript_by_default():
    pipeline = build_whisper()
    text = pipeline(CLIPS[0])["text"]
    explanation = uig.Explainer(pipeline, **FIXED_RULE)(CLIPS[0])
    loss = uig.LossExplainer(pipeline, loss="log_loss", **FIXED_RULE)(CLIPS[0], text)
    assert explanation.output_names == [text]
    assert explanation.output_scale == "log_probability"
    np.testing.assert_allclose(loss.values[0], -explanation.values[0], atol=1e-5)


def test_deletion_curve_silences_frames():
    pipeline = build_whisper()
    explainer = uig.Explainer(pipeline, **FIXED_RULE)
    explanation = explainer(CLIPS[0], target=" ja", versus=" nein")
    _, end = encode_clip(pipeline, CLIPS[0])
    _, start = encode_clip(pipeline, 0 * CLIPS[0])

    def predict_deleted(row, indices):
        is_deleted = torch.tensor(np.isin(np.minimum(np.arange(50), 13), indices))
        inputs = {"encoder_outputs": (torch.where(is_deleted[:, None], start, end),)}
        first, second = (compute_whisper_scores(pipeline, text, inputs).sum().item() for text in (" ja", " nein"))
        return first - second

    curve = explainer.compute_deletion_curve(CLIPS[0], explanation, FRACTIONS)
    assert_curve_matches(curve, explanation.values, predict_deleted, atol=1e-4)


def test_ctc_transcript(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    torch.manual_seed(0)
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**WAVEFORM_SIZES, vocab_size=len(vocabulary))).eval()
    extractor = create_extractor("Wav2Vec2")
    pipeline = hf.pipeline("automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor)
    explainer = uig.Explainer(pipeline, **FIXED_RULE)
    explanation = explainer(CLIPS[0], target="ABB A")

    labels = torch.tensor([[5, 6, 6, 4, 5]])
    end, compute = open_frames(pipeline, CLIPS[0], lambda inputs: -model(**inputs, labels=labels).loss)
    start, _ = open_frames(pipeline, 0 * CLIPS[0])
    assert get_total(explanation) == pytest.approx(compute(end).item(), abs=1e-4)
    assert_close(explanation.values[0], integrate_frames(compute, start, end, 0, 12))
    for target, message in ("AC", "outside the tokenizer's vocabulary"), ("A" * 7, "too long for the 12 frames"):
        with pytest.raises(ValueError, match=message):
            explainer(CLIPS[0], target=target)


def test_result_operations_keep_the_times(tmp_path):
    clips = pd.Series(CLIPS, index=["long", "short"])
    explanation = uig.Explainer(build_classifier("wav2vec2"), **FIXED_RULE)(clips, target="predicted")
    frame = explanation.to_frame()
    assert frame.index.value_counts().to_dict() == {"long": 12, "short": 7}

    explanation.save(tmp_path / "audio.uig")
    pd.testing.assert_frame_equal(uig.load_explanation(tmp_path / "audio.uig").to_frame(), frame)
    pd.testing.assert_frame_equal(uig.concat([explanation[0], explanation[1]]).to_frame(), frame)
    np.testing.assert_allclose((explanation + explanation).to_frame().attribution, 2 * frame.attribution)
    assert json.loads(json.dumps(explanation.to_dict()))["feature_names"][1][0] == "0.00-0.02 s"
    assert explanation.top(1).feature.iloc[0] == explanation.feature_names[0][np.abs(explanation.values[0]).argmax()]
    assert len(explanation.importance()) == 12
    assert "Explanation" in repr(explanation)
    assert "0.0" in explanation._repr_html_()

    grouped = explanation[0].group(np.arange(12) // 6).to_frame()
    np.testing.assert_allclose(grouped[["start", "end"]], [[0, 0.12], [0.12, 0.24]])
    np.testing.assert_allclose(grouped.attribution, explanation.values[0].reshape(2, 6).sum(1))
    with pytest.raises(ValueError, match="group one at a time"):
        explanation.group(np.arange(12))


def test_saved_explainer_gives_equal_values(tmp_path):
    pipeline = build_classifier("whisper")
    explainer = uig.Explainer(pipeline, CLIPS[1], **FIXED_RULE)
    explainer.save(tmp_path / "explainer.uig")
    loaded = uig.load_explainer(tmp_path / "explainer.uig", pipeline)
    np.testing.assert_array_equal(loaded(CLIPS[0]).values[0], explainer(CLIPS[0]).values[0])


@pytest.mark.parametrize(
    ("clips", "arguments", "message"),
    [
        ([], {}, "X is empty"),
        ([CLIPS[0], 0.5], {}, "Row 1 of X cannot be read"),
        (np.full(4000, np.nan), {}, "0 are finite"),
        (np.zeros(2 * RATE), {"target": " ja"}, "Whisper reads 1 s at a time"),
        (CLIPS, {"target": [" ja"]}, "target has 1 entries but X has 2 rows"),
        (CLIPS[0], {"target": 3}, "expected a string"),
        (CLIPS[0], {"target": " ja" * 500}, "has 500 tokens"),
    ],
)
def test_invalid_input_is_rejected(clips, arguments, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(build_whisper())(clips, **arguments)


def test_manual_page_runs_on_a_small_model(monkeypatch):
    pipeline = build_whisper()
    monkeypatch.setattr("transformers.pipeline", lambda *_, **__: pipeline)
    monkeypatch.setattr(pipeline.model, "name_or_path", "openai/whisper-tiny")
    names = {"clip": CLIPS[0]}
    exec("\n".join(read_code_blocks("docs/audio.md", "py")), names)
    assert len(names["plt"].gca().patches) == 13
    assert names["frame_values"].shape == (50,)
    names["plt"].close()
