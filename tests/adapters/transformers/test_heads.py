"""Answers, word labels, masks, zero-shot labels and images."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import transformers as hf
from captum.attr import IntegratedGradients
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import unifiedig as uig
from tests.cases.language import build_tiny_model, compute_captum_values, encode_text
from tests.cases.networks import assert_close

PAIRS = [("Who wrote it?", "Jane Austen did, not Janet."), ("Who?", "Bob met Bob.")]
ENTITY_TEXT = "Ada Lovelace unbelievably left London."


def compute_reference(model, texts, compute_scores, token="[PAD]"):
    """Return Captum's attributions of ``score(model_output)``."""
    encoded = model.tokenizer(*texts, return_tensors="pt")
    ids = encoded.pop("input_ids")
    is_moving = ~np.isin(ids[0], model.tokenizer.all_special_ids)

    def compute_score(vectors):
        fixed_inputs = {name: part.expand(len(vectors), -1) for name, part in encoded.items()}
        return compute_scores(model.model(inputs_embeds=vectors, **fixed_inputs))

    return compute_captum_values(model, ids, is_moving, token, compute_score)


def create_span_scorer(first, last):
    return lambda out: out.start_logits[:, first] + out.end_logits[:, last]


@pytest.fixture(scope="module")
def qa_model():
    return build_tiny_model("bert", "QuestionAnswering")


def test_answer_is_its_start_and_end_logits(qa_model):
    explanation = uig.Explainer(qa_model, "[PAD]")(PAIRS, target=["Jane Austen", "met"], versus=["Janet", "."])
    assert list(explanation.data[0][6:8]) == ["jane", "austen"]
    expected = compute_reference(
        qa_model, PAIRS[0], lambda out: create_span_scorer(6, 7)(out) - create_span_scorer(11, 11)(out)
    )
    assert_close(explanation.values[0], expected, 2e-3)
    assert explanation.output_names == ["Jane Austen - Janet", "met - ."]
    record = explanation.to_frame().loc[0].iloc[7]
    assert PAIRS[0][record.segment][record.start : record.end] == "Austen"


def test_predicted_answer_and_a_repeated_one_are_the_best_spans(qa_model):
    out = qa_model.model(**qa_model.tokenizer(*PAIRS[1], return_tensors="pt"))
    best = max(
        ((a, b) for a in range(4, 8) for b in range(a, 8)), key=lambda endpoints: create_span_scorer(*endpoints)(out)
    )
    bob = max([(4, 4), (6, 6)], key=lambda endpoints: create_span_scorer(*endpoints)(out))
    explainer = uig.Explainer(qa_model, "[PAD]")
    assert_close(
        explainer(PAIRS, "predicted").values[1], compute_reference(qa_model, PAIRS[1], create_span_scorer(*best)), 2e-3
    )
    assert_close(
        explainer(PAIRS[1:], "Bob").values[0], compute_reference(qa_model, PAIRS[1], create_span_scorer(*bob)), 2e-3
    )


@pytest.mark.parametrize("container", [dict, pd.DataFrame, pl.DataFrame, lambda X: pd.DataFrame(X).to_dict("records")])
def test_questions_and_contexts_are_read_by_name(qa_model, container):
    X = container({"id": [7], "context": [PAIRS[1][1]], "question": [PAIRS[1][0]]})
    explainer = uig.Explainer(qa_model, "[PAD]")
    assert_close(explainer(X, "met").values[0], explainer(PAIRS[1:], "met").values[0])


def test_answer_loss_matches_model_loss(qa_model):
    loss = uig.LossExplainer(qa_model, "[PAD]", loss="log_loss")(PAIRS[:1], ["Jane Austen"])
    endpoints = {"start_positions": torch.tensor([6]), "end_positions": torch.tensor([7])}
    mean = qa_model.model(**qa_model.tokenizer(*PAIRS[0], return_tensors="pt"), **endpoints).loss.item()
    assert loss.base_values[0] + loss.values[0].sum() == pytest.approx(2 * mean, abs=1e-3)


def test_word_label_is_centered_score_of_first_token():
    model = build_tiny_model("bert", "TokenClassification")
    pipeline = hf.pipeline("token-classification", model.model, tokenizer=model.tokenizer, device="cpu")
    explainer = uig.Explainer(pipeline, "[PAD]")
    explanation = explainer(ENTITY_TEXT, target=(4, "LOC"))
    token_index = list(explanation.data[0]).index("london")
    expected = compute_reference(
        model, [ENTITY_TEXT], lambda out: out.logits[:, token_index, 2] - out.logits[:, token_index].mean(1)
    )
    assert_close(explanation.values[0], expected, 2e-3)
    assert (explanation.output_names, explanation.output_scale) == (["London: LOC"], "centered_score")
    assert explanation.group("words").data[0][1 + 4] == "London"
    predicted = {entity["word"]: entity["entity"] for entity in pipeline(ENTITY_TEXT, ignore_labels=[])}
    names = explainer([ENTITY_TEXT, ENTITY_TEXT], target=[(1, "predicted"), (-2, "predicted")]).output_names
    assert names == [f"Lovelace: {predicted['love']}", f"London: {predicted['london']}"]


def test_fill_mask_pipeline_makes_a_generator_fill_masks():
    model = build_tiny_model("bart", "Seq2SeqLM")
    pipeline = hf.pipeline("fill-mask", model.model, tokenizer=model.tokenizer, device="cpu")
    top_prediction = pipeline("The <mask> is")[0]
    explanation = uig.Explainer(pipeline, "<unk>")("The <mask> is")
    assert np.exp(explanation.base_values + explanation.values[0].sum()) == pytest.approx(
        top_prediction["score"], rel=1e-3
    )


@pytest.mark.parametrize(("family", "token"), [("bert", "[PAD]"), ("roberta", "<unk>")])
def test_masked_word_is_its_log_probability(family, token):
    model = build_tiny_model(family, "MaskedLM")
    pipeline = hf.pipeline("fill-mask", model.model, tokenizer=model.tokenizer, device="cpu")
    text = f"The {model.tokenizer.mask_token} is blue"
    explainer = uig.Explainer(pipeline, token)
    word = encode_text(model, "The sky is blue")[0, 2]
    expected = compute_reference(model, [text], lambda out: out.logits[:, 2].log_softmax(1)[:, word], token)
    assert_close(explainer(text, "sky").values[0], expected, 2e-3)
    top_prediction = pipeline(text)[0]
    predicted = explainer(text)
    assert predicted.output_names == [top_prediction["token_str"].strip()]
    assert np.exp(predicted.base_values[0] + predicted.values[0].sum()) == pytest.approx(
        top_prediction["score"], rel=1e-3
    )


def build_zero_shot_pipeline(family, **settings):
    model = build_tiny_model(family, "SequenceClassification", ("contradiction", "neutral", "entailment"))
    return hf.pipeline("zero-shot-classification", model.model, tokenizer=model.tokenizer, device="cpu", **settings)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("family", "token"), [("bert", "[PAD]"), ("bart", "<mask>")])
def test_zero_shot_labels_add_up_to_the_pipelines_scores(family, token, multi_label):
    labels = ["sport", "fine art", "food"]
    pipeline = build_zero_shot_pipeline(
        family, candidate_labels=labels, multi_label=multi_label, hypothesis_template="On {}"
    )
    explanation = uig.Explainer(pipeline, token, output_scale="probability")("A late goal")
    pipeline_output = pipeline("A late goal")
    scores = [pipeline_output["scores"][pipeline_output["labels"].index(label)] for label in labels]
    assert explanation.output_names == labels
    np.testing.assert_allclose(explanation.base_values[0] + explanation.values[0].sum(axis=0), scores, atol=1e-4)


def test_zero_shot_hypothesis_stays_fixed():
    pipeline = build_zero_shot_pipeline("bert", candidate_labels=["sport", "fine art"])
    values = uig.Explainer(pipeline, "[PAD]")("A late goal").values[0]

    def compute_entailment_values(label):
        encoded = pipeline.tokenizer("A late goal", f"This example is {label}.", return_tensors="pt")
        ids = encoded.pop("input_ids")

        def compute_score(vectors):
            fixed_inputs = {name: part.expand(len(vectors), -1) for name, part in encoded.items()}
            return pipeline.model(inputs_embeds=vectors, **fixed_inputs).logits[:, 2]

        return compute_captum_values(pipeline, ids, np.isin(range(ids.shape[1]), [1, 2, 3]), "[PAD]", compute_score)[:5]

    assert_close(values, compute_entailment_values("fine art") - compute_entailment_values("sport"), 2e-3)
    with pytest.raises(ValueError, match="candidate_labels"):
        uig.Explainer(build_zero_shot_pipeline("bert"), "[PAD]")


def test_encoder_decoder_classifier_attributes_both_embedding_lookups():
    model = build_tiny_model("bart", "SequenceClassification")
    values = uig.Explainer(model, "<mask>", output_kind="regression")("Far too long", target="PER").values[0]
    ids = encode_text(model, "Far too long")

    def compute_scores(vectors):
        start = model.model.get_input_embeddings()(torch.full((len(vectors), 1), 2))
        decoded = torch.cat([start, vectors[:, :-1]], dim=1)
        states = model.model.model(inputs_embeds=vectors, decoder_inputs_embeds=decoded).last_hidden_state
        return model.model.classification_head(states[:, -1])[:, 1]

    assert_close(values, compute_captum_values(model, ids, ids[0] > 2, "<mask>", compute_scores), 2e-3)


@pytest.mark.parametrize(("family", "token"), [("bert", "[PAD]"), ("roberta", "<pad>"), ("t5", "<pad>")])
@settings(max_examples=8)
@given(words=st.lists(st.sampled_from(["unbelievably", "a", "Lovelace", "naïve", "xyzzy"]), min_size=1, max_size=3))
def test_words_sum_their_tokens_and_point_into_the_text(family, token, words):
    text = " ".join(words)
    model = build_tiny_model(family, "TokenClassification")
    explanation = uig.Explainer(model, token, n_steps=1, check_completeness=False)(text, (0, "O"))
    tokens = explanation.to_frame().query("segment == 0")
    grouped = explanation.group("words").to_frame().query("segment == 0")
    assert (
        grouped.data.tolist() == [text[record.start : record.end].strip() for record in grouped.itertuples()] == words
    )
    word_index = np.searchsorted(grouped.end, tokens.start, side="right")
    np.testing.assert_allclose(grouped.attribution, np.bincount(word_index, tokens.attribution), atol=1e-12)


@pytest.mark.parametrize(
    ("head", "X", "target", "message"),
    [
        ("QuestionAnswering", PAIRS, "Jane", "row 1 of X does not hold target 'Jane'"),
        ("QuestionAnswering", PAIRS[:1], "Aus", "row 0 of X does not hold target 'Aus' as whole tokens"),
        ("QuestionAnswering", [PAIRS[0], ("Who?", "a " * 70)], None, "Row 1 of X has 75 tokens"),
        ("QuestionAnswering", ["Who?"], None, "pairs"),
        ("TokenClassification", ["a"], None, "needs a word's index and a label"),
        ("TokenClassification", ["a b", "a"], (1, "O"), "word 1, but row 1 of X has 1 words"),
        ("TokenClassification", ["a"], (0, "ORG"), "use one of 'O', 'PER', 'LOC'"),
        ("MaskedLM", ["a [MASK]", "a"], None, "Row 1 of X has 0 masks"),
        ("MaskedLM", ["a [MASK]"], "unbelievably", "row 0 of X, 'unbelievably', is not one token"),
    ],
)
def test_invalid_arguments_error_names_row(head, X, target, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(build_tiny_model("bert", head), "[PAD]")(X, target)


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
def test_per_token_needs_a_continuation(head):
    with pytest.raises(ValueError, match="generates text"):
        uig.Explainer(build_tiny_model("bert", head), "[PAD]")("a [MASK]", per_token=True)


def test_image_pipeline_takes_pil_images():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    labels = dict(enumerate(["cat", "dog", "eel"]))
    config = hf.ViTConfig(image_size=8, patch_size=4, initializer_range=0.2, id2label=labels, **sizes)
    processor = hf.AutoImageProcessor.from_pretrained("google/vit-base-patch16-224", size={"height": 8, "width": 8})
    model = hf.ViTForImageClassification(config).eval()
    pipeline = hf.pipeline("image-classification", model, image_processor=processor, device="cpu")
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)) for shape in [(20, 30, 3), (9, 9)]]
    black = Image.new("RGB", (5, 5))

    explanation = uig.Explainer(pipeline, black)(photos, target="predicted")
    assert explanation.output_names == [ranked[0]["label"] for ranked in pipeline(photos)]
    pixels, start = (processor(image, return_tensors="pt").pixel_values for image in (photos[0], black))
    method = IntegratedGradients(lambda x: model(x).logits - model(x).logits.mean(1, keepdim=True))
    expected = method.attribute(pixels, start, model(pixels).logits.argmax().item(), n_steps=100)
    assert_close(explanation.values[:1], expected.detach().numpy(), 2e-3)
    multi_baseline = uig.Explainer(pipeline, [black, black.resize((3, 3))])
    restored = uig.Explainer(pipeline, pickle.loads(pickle.dumps(multi_baseline)).background)
    assert_close(restored(photos, target="predicted").values, explanation.values, 1e-4)
    assert len(uig.Explainer(pipeline, [black, photos[1]], n_baselines=1).background.weights) == 1
    paired = uig.Explainer(pipeline, [black, photos[1]], paired=True)(photos, target="predicted")
    assert_close(paired.values, explanation.values * np.array([1, 0])[:, None, None, None], 1e-4)
    assert uig.Explainer(pipeline, 0)(photos[0], target="dog").to_shap().values.shape == (1, 8, 8, 3)
    with pytest.raises(TypeError, match=r"Row 1 of X is a str; pass PIL.Image.open"):
        uig.Explainer(pipeline, 0)([photos[0], "cat.png"])
