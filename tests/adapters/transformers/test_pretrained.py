"""Real weights, whose paths are far steeper than random ones. A warning would fail these tests."""

import numpy as np
import pytest
import torch
import transformers as hf

import unifiedig as uig
from tests.cases.language import (
    CHAT,
    GPT2,
    T5,
    build_log_probability_function,
    compute_captum_values,
    encode_text,
    load_tokenizer,
)
from tests.oracle import compute_relative_error


def compute_reference(model, ids, is_moving, token, answer, n_steps, decoder_start_ids=None):
    score = build_log_probability_function(
        model.model, encode_text(model, answer, add_special_tokens=False), decoder_start_ids
    )
    return compute_captum_values(model, ids, is_moving, token, lambda vectors: score(vectors).sum(1), n_steps)


def test_distilgpt2_matches_captum():
    pipeline = hf.pipeline("text-generation", GPT2, device="cpu")
    values = uig.Explainer(pipeline, " ")("New York", target=" City").values[0]
    assert (
        compute_relative_error(
            values, compute_reference(pipeline, encode_text(pipeline, "New York"), [True, True], "Ġ", " City", 150)
        )
        < 0.02
    )


def test_t5_matches_captum():
    model = uig.TextModel(hf.AutoModelForSeq2SeqLM.from_pretrained(T5), load_tokenizer(T5))
    prompt = "Thank you"
    values = uig.Explainer(model, "<pad>")(prompt, target="Danke").values[0]
    ids = encode_text(model, prompt)
    assert compute_relative_error(values, compute_reference(model, ids, ids[0] != 1, "<pad>", "Danke", 300, [0])) < 0.03


def test_chat_model_matches_captum():
    pipeline = hf.pipeline("text-generation", CHAT, device="cpu")
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": "Hi!"}]
    explanation = uig.Explainer(pipeline, " ")(chat, target="Hello")
    ids = pipeline.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    pipeline.model.float()
    is_moving = np.isin(explanation.data[0], ["Hi", "!"])
    assert (
        compute_relative_error(explanation.values[0], compute_reference(pipeline, ids, is_moving, "Ġ", "Hello", 80))
        < 0.04
    )


def test_distilbert_finds_its_answer():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = uig.TextModel(hf.AutoModelForQuestionAnswering.from_pretrained(name), load_tokenizer(name))
    pair = "Who?", "Bob did"
    explanation = uig.Explainer(model, "[PAD]")([pair])
    assert explanation.output_names == ["Bob"]
    with torch.no_grad():
        out = model.model(**model.tokenizer(*pair, return_tensors="pt"))
    change = (out.start_logits + out.end_logits)[0, 4].item() - explanation.base_values[0]
    assert explanation.values[0].sum() == pytest.approx(change, rel=0.04)
