"""A pipeline is explained with the options that it was built with."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import unifiedig as uig
from tests.cases.word_models import (
    ATOL,
    BASELINE_TEXT,
    TEXT,
    WORDS,
    assert_matches_model,
    create_continuation_score,
    create_explainer,
    create_model,
    create_tokenizer,
    encode,
    get_row_output,
)

CHAT = [{"role": "user", "content": TEXT}]
TEMPLATE = (
    "<s> {% if tools %}be {% endif %}{% if documents %}brief {% endif %}{% if polite %}blue {% endif %}"
    "{{ messages[0].content }}{% if add_generation_prompt %} a{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "search", "parameters": {}}}


def create_pipeline(task, model, tokenizer=None, **options):
    return hf.pipeline(task, model, tokenizer=tokenizer or create_tokenizer(), device="cpu", **options)


def get_scores(entries):
    return [entry["score"] for entry in sorted(entries, key=lambda entry: entry["label"])]


@pytest.mark.parametrize(
    ("X", "options", "tokens"),
    [
        (TEXT, {"prefix": "be brief "}, "<s> be brief THE SKY IS"),
        (TEXT, {"add_special_tokens": False}, "THE SKY IS"),
        (TEXT, {"tokenizer_encode_kwargs": {"truncation": True, "max_length": 3}}, "<s> THE SKY"),
        (TEXT, {"tokenizer_encode_kwargs": {"padding": "max_length", "max_length": 7}}, "<s> THE SKY IS"),
        (TEXT, {"handle_long_generation": "hole", "max_new_tokens": 6}, "SKY IS"),
        (CHAT, {"prefix": "be "}, "<s> THE SKY IS a"),
        (CHAT, {"tools": [TOOL], "documents": [{"text": "a"}]}, "<s> be brief THE SKY IS a"),
        (CHAT, {"tokenizer_encode_kwargs": {"polite": True}}, "<s> blue THE SKY IS a"),
        (CHAT, {"continue_final_message": True}, "<s> THE SKY IS"),
    ],
)
def test_generation_pipeline_is_explained_on_the_tokens_that_it_reads(X, options, tokens):
    """In `tokens`, upper case marks those that move."""
    model = create_model(hf.GPT2LMHeadModel)
    tokenizer = create_tokenizer(chat_template=TEMPLATE, model_max_length=8)
    pipeline = create_pipeline("text-generation", model, tokenizer, **options)
    explanation = create_explainer(pipeline)(X, " blue")

    ids = encode(tokens.lower())[:, 1:]
    is_moving = torch.tensor([token.isupper() for token in tokens.split()])
    score = create_continuation_score(model, "blue")
    assert_matches_model(explanation, score, [model.transformer.wte], ids, ids.where(~is_moving, WORDS.index("base")))
    lines = explanation.to_frame().query("segment == 0")
    assert [TEXT[line.start : line.end] for line in lines.itertuples()] == [WORDS[k] for k in ids[0, is_moving]]

    with model.lm_head.register_forward_hook(lambda layer, args, output: logits.append(output[0, -1])):
        logits = []
        pipeline(X)
    assert get_row_output(explanation) == pytest.approx(logits[0].log_softmax(0)[WORDS.index("blue")].item(), abs=ATOL)


@pytest.mark.parametrize(
    ("config", "options", "scale"),
    [
        ({"num_labels": 1}, {}, "probability"),
        ({"num_labels": 3}, {"function_to_apply": "sigmoid"}, "probability"),
        (
            {"num_labels": 3, "problem_type": "multi_label_classification"},
            {"function_to_apply": "softmax"},
            "probability",
        ),
        ({"num_labels": 3, "problem_type": "regression"}, {"function_to_apply": "sigmoid"}, "probability"),
        ({"num_labels": 3}, {"function_to_apply": "none"}, "auto"),
        ({"num_labels": 3}, {"truncation": True, "max_length": 3}, "probability"),
        ({"num_labels": 3}, {"padding": "max_length", "max_length": 6}, "probability"),
        ({"num_labels": 3}, {"add_special_tokens": False}, "probability"),
    ],
)
def test_classification_pipeline_gives_both_endpoints(config, options, scale):
    model = create_model(hf.BertForSequenceClassification, **config)
    pipeline = create_pipeline("text-classification", model, top_k=None, **options)
    explanation = uig.Explainer(pipeline, "base", output_scale=scale)(TEXT)
    at_row, at_baseline = map(get_scores, pipeline([TEXT, BASELINE_TEXT]))
    np.testing.assert_allclose(explanation.base_values[0], at_baseline, atol=ATOL)
    np.testing.assert_allclose(explanation.base_values[0] + explanation.values[0].sum(axis=0), at_row, atol=ATOL)
    assert "".join(explanation.feature_names[0]) == ("the sky" if "truncation" in options else TEXT)


def test_image_pipeline_keeps_its_activation():
    sizes = {"image_size": 4, "patch_size": 2, "num_labels": 3}
    model = create_model(hf.ViTForImageClassification, **sizes)
    processor = hf.ViTImageProcessor(size={"height": 4, "width": 4})
    pipeline = hf.pipeline(
        "image-classification", model, image_processor=processor, function_to_apply="sigmoid", device="cpu"
    )
    image, baseline = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    explanation = uig.Explainer(pipeline, baseline, output_scale="probability")(image)
    np.testing.assert_allclose(explanation.base_values[0], get_scores(pipeline(baseline)), atol=ATOL)
    total = explanation.base_values[0] + explanation.values[0].sum(axis=(0, 1, 2))
    np.testing.assert_allclose(total, get_scores(pipeline(image)), atol=ATOL)


class ReversingPipeline(hf.TextClassificationPipeline):
    def preprocess(self, inputs, **kwargs):
        return super().preprocess(" ".join(inputs.split()[::-1]), **kwargs)


class TemperaturePipeline(hf.TextClassificationPipeline):
    def postprocess(self, model_outputs, **kwargs):
        return super().postprocess({"logits": model_outputs["logits"] / 2}, **kwargs)


@pytest.mark.parametrize(
    ("pipeline_class", "message"), [(ReversingPipeline, "other token ids"), (TemperaturePipeline, "not its logits")]
)
def test_subclass_that_changes_the_input_or_the_scores_is_rejected(pipeline_class, message):
    pipeline = pipeline_class(
        model=create_model(hf.BertForSequenceClassification), tokenizer=create_tokenizer(), device="cpu"
    )
    with pytest.raises(ValueError, match=f"{message}.*TextModel"):
        create_explainer(pipeline)(TEXT)


def test_fill_mask_pipeline_keeps_its_targets_and_tokenizer_options():
    model = create_model(hf.BertForMaskedLM)
    text = "the <mask> is"
    options = {"tokenizer_kwargs": {"add_special_tokens": False}}
    unlikely = [
        entry["token_str"] for entry in create_pipeline("fill-mask", model, top_k=len(WORDS), **options)(text)[-2:]
    ]
    pipeline = create_pipeline("fill-mask", model, targets=unlikely, **options)
    explainer = create_explainer(pipeline, output_scale="probability")
    explanation, expected = explainer(text), pipeline(text)[0]
    assert explanation.output_names == [expected["token_str"]]
    assert get_row_output(explanation) == pytest.approx(expected["score"], rel=1e-4)
    assert get_row_output(explainer(text, "sky")) == pytest.approx(pipeline(text, targets="sky")[0]["score"], rel=1e-4)


@pytest.mark.parametrize("strategy", ["first", "max", "average"])
def test_words_label_follows_the_aggregation_strategy(strategy):
    model = create_model(hf.BertForTokenClassification, num_labels=3)
    pipeline = create_pipeline("token-classification", model, aggregation_strategy=strategy)
    (expected,) = pipeline("skyyyy")
    explanation = uig.Explainer(pipeline, "base", output_scale="probability")("skyyyy", (0, "predicted"))
    assert explanation.output_names == [f"skyyyy: {expected['entity_group']}"]
    assert explanation.base_values[0] + explanation.values[0].sum() == pytest.approx(expected["score"], abs=ATOL)
