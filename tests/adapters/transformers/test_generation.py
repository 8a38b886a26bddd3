"""Continuations of causal and encoder-decoder models."""

import html
import pickle
import re
from copy import deepcopy
from functools import cache

import numpy as np
import pandas as pd
import pytest
import shap
import torch
import transformers as hf

import unifiedig as uig
from tests.cases.language import build_log_probability_function, build_tiny_model, compute_captum_values, encode_text
from tests.cases.networks import assert_close

PROMPT = "The sky is"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour"}]
#: Each family's head, baseline, and decoder start token ids.
FAMILIES = {
    "gpt2": ("CausalLM", 0, None),
    "llama": ("CausalLM", "<|endoftext|>", None),
    "t5": ("Seq2SeqLM", "<pad>", [0]),
    "pegasus": ("Seq2SeqLM", "<unk>", [0]),
    "bart": ("Seq2SeqLM", "<mask>", [2, 0]),
}


def create_explainer(family="gpt2", **options):
    head, token, _ = FAMILIES[family]
    return uig.Explainer(build_tiny_model(family, head), token, **options)


def create_scorer(family, answer):
    head, _, decoder_start_ids = FAMILIES[family]
    model = build_tiny_model(family, head)
    return build_log_probability_function(
        model.model, encode_text(model, answer, add_special_tokens=False), decoder_start_ids
    )


def compute_reference(family, compute_scores, prompt=PROMPT):
    head, token, _ = FAMILIES[family]
    model = build_tiny_model(family, head)
    is_moving = ~np.array(model.tokenizer(prompt, return_special_tokens_mask=True).special_tokens_mask, bool)
    return compute_captum_values(model, encode_text(model, prompt), is_moving, token, compute_scores)


@cache
def compute_total_reference(family, answer, prompt=PROMPT):
    return compute_reference(family, lambda vectors: create_scorer(family, answer)(vectors).sum(1), prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_continuation_matches_captum_and_sums_to_log_probability(family):
    explanation = create_explainer(family)(PROMPT, target=" very blue")
    assert_close(explanation.values[0], compute_total_reference(family, " very blue"), 2e-3)
    assert (explanation.output_scale, explanation.output_names) == ("log_probability", [" very blue"])
    model = build_tiny_model(family, FAMILIES[family][0])
    model_score = (
        create_scorer(family, " very blue")(model.model.get_input_embeddings()(encode_text(model, PROMPT))).sum().item()
    )
    assert explanation.base_values[0] + explanation.values[0].sum() == pytest.approx(model_score, abs=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("pair", [(" blue", " red"), (" very blue", " red")])
def test_versus_is_the_difference_of_two_continuations(family, pair):
    explanation = create_explainer(family)(PROMPT, target=pair[0], versus=pair[1])
    assert_close(
        explanation.values[0], compute_total_reference(family, pair[0]) - compute_total_reference(family, pair[1]), 3e-3
    )
    assert explanation.output_names == [" - ".join(pair)]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_default_target_is_greedy_next_token(family):
    model = build_tiny_model(family, FAMILIES[family][0])
    generated = model.model.generate(encode_text(model, PROMPT), max_new_tokens=1, do_sample=False)[0, -1].item()
    explanation = create_explainer(family)(PROMPT)
    assert explanation.output_names == [model.tokenizer.decode([generated])]
    compute_scores = build_log_probability_function(model.model, torch.tensor([[generated]]), FAMILIES[family][2])
    assert_close(explanation.values[0], compute_reference(family, lambda vectors: compute_scores(vectors)[:, 0]), 2e-3)
    assert_close(create_explainer(family)(PROMPT, target=(generated,)).values[0], explanation.values[0])


def test_answer_that_repeats_the_prompt_stays_fixed():
    assert_close(
        create_explainer("t5")(PROMPT, target=PROMPT + " it").values[0],
        compute_total_reference("t5", PROMPT + " it"),
        2e-3,
    )


@pytest.fixture(scope="module")
def by_token():
    prompts = pd.Series([PROMPT, "Go"], index=["a", "b"])
    return create_explainer()(prompts, target=[" so so <b>", " on"], per_token=True)


def test_per_token_gives_each_pair_of_tokens_a_value(by_token):
    assert by_token.output_names == [[" so", " so", " <", "b", ">"], [" on"]]
    assert [row.shape for row in by_token.values] == [(3, 5), (1, 1)]
    assert [row.shape for row in by_token.base_values] == [(5,), (1,)]
    assert_close(
        by_token.values[0][:, 1],
        compute_reference("gpt2", lambda vectors: create_scorer("gpt2", " so so")(vectors)[:, 1]),
        2e-3,
    )
    assert_close(by_token.values[1][:, 0], compute_total_reference("gpt2", " on", "Go"), 2e-3)
    assert_close(by_token.values[0].sum(axis=1), create_explainer()(PROMPT, target=" so so <b>").values[0], 2e-3)


def test_per_token_result_supports_all_methods(by_token):
    values = by_token.values[0]
    frame = by_token.to_frame().loc["a"]
    assert_close(frame.pivot(index="position", columns="target_position", values="attribution").to_numpy(), values)
    record = frame.iloc[7]
    assert (record.target, PROMPT[record.start : record.end], record.base_value) == (
        " <",
        " sky",
        by_token.base_values[0][2],
    )
    assert_close(by_token.top(1).loc["a"].attribution.abs().to_numpy(), np.abs(values).max(axis=0))
    assert by_token.top(1).output.tolist() == [" so", " so", " <", "b", ">", " on"]
    assert by_token.importance()["The"] == pytest.approx(abs(values[0].sum()))
    assert_close((by_token - 3 * by_token)[0].group("words").values[0], -2 * values)
    assert by_token.max_abs_completeness_error < 1e-2
    assert "<b>" not in by_token._repr_html_()
    with pytest.raises(ValueError, match=r"take one, as in explanation\[0\]"):
        by_token.to_shap()


@pytest.mark.parametrize("has_shared_target", [False, True])
def test_shap_text_plot_shows_prompt_by_answer(by_token, has_shared_target):
    explanation = (
        create_explainer()([PROMPT, "Go"], target=" so so <b>", per_token=True) if has_shared_target else by_token
    )
    for shap_explanation in [
        explanation[0].to_shap(),
        (explanation if has_shared_target else explanation[:1]).to_shap()[0],
    ]:
        page = shap.plots.text(shap_explanation, display=False)
        assert html.unescape("".join(re.findall(r'this\);">([^<]*)</div>', page)[:5])) == " so so <b>"
        assert all(f">{value:.3f}".rstrip("0") in page for value in explanation.values[0][:, 1])


def test_only_chat_message_tokens_are_attributed():
    model = build_tiny_model("llama", "CausalLM")
    explanation = create_explainer("llama")(CHAT, target="Dark red")
    ids = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt").input_ids
    is_moving = np.isin(explanation.data[0], ["Be", "Ġbrief", ".", "Name", "Ġa", "Ġcolour"])
    assert is_moving.sum() == 6
    compute_scores = create_scorer("llama", "Dark red")
    expected = compute_captum_values(
        model, ids, is_moving, "<|endoftext|>", lambda vectors: compute_scores(vectors).sum(1)
    )
    assert_close(explanation.values[0], expected, 2e-3)
    assert not explanation.values[0][~is_moving].any()
    words = explanation.group("words").to_frame().query("segment >= 0")
    span_texts = [CHAT[record.segment]["content"][record.start : record.end].strip() for record in words.itertuples()]
    assert span_texts == words.data.tolist() == ["Be", "brief", ".", "Name", "a", "colour"]
    assert_close(create_explainer("llama")([CHAT[1:], CHAT], target="Dark red").values[1], explanation.values[0], 1e-4)


def test_template_prefix_is_cached():
    model = build_tiny_model("llama", "CausalLM")
    ids = model.tokenizer.apply_chat_template(CHAT[1:], add_generation_prompt=True, return_tensors="pt").input_ids
    lengths = []
    with model.model.model.norm.register_forward_hook(lambda layer, args, output: lengths.append(output.shape[1])):
        explanation = create_explainer("llama")(CHAT[1:], target="Dark red", versus="Blue")
    is_moving = np.isin(explanation.data[0], ["Name", "Ġa", "Ġcolour"]) & (np.arange(ids.shape[1]) > 20)
    assert np.median(lengths) <= ids.shape[1] - is_moving.argmax() + 1

    def compute_scores(vectors):
        return create_scorer("llama", "Dark red")(vectors).sum(1) - create_scorer("llama", "Blue")(vectors).sum(1)

    assert_close(
        explanation.values[0], compute_captum_values(model, ids, is_moving, "<|endoftext|>", compute_scores), 2e-3
    )


def test_pipeline_takes_every_scale_and_option():
    model = build_tiny_model("gpt2", "CausalLM")
    pipeline = hf.pipeline("text-generation", model.model, tokenizer=model.tokenizer, device="cpu")
    expected = compute_total_reference("gpt2", " very blue")
    copy = pickle.loads(pickle.dumps(uig.Explainer(pipeline, 0, gradient_batch_size=1, n_steps=40)))
    assert_close(copy(PROMPT, " very blue").values[0], expected, 1e-4)
    loss = uig.LossExplainer(pipeline, 0, loss="log_loss")([PROMPT], [" very blue"])
    assert_close(loss.values[0], -expected, 2e-3)
    probability = uig.Explainer(pipeline, 0, output_scale="probability")(PROMPT, " blue")
    assert_close(
        probability.values[0],
        compute_reference("gpt2", lambda vectors: create_scorer("gpt2", " blue")(vectors)[:, 0].exp()),
        2e-3,
    )
    assert (loss.output_scale, probability.output_scale) == ("loss", "probability")


def test_several_baselines_give_a_mean_and_its_standard_error():
    model = build_tiny_model("gpt2", "CausalLM")
    one, other = (uig.Explainer(model, token)(PROMPT, " blue").values[0] for token in (" ", "."))
    both = uig.Explainer(model, [" ", "."], standard_error=True)(PROMPT, " blue", per_token=True)
    assert_close(both.values[0][:, 0], (one + other) / 2, 1e-3)
    assert_close(both.standard_error[0][:, 0], np.abs(one - other) / 2, 1e-3)


def test_half_precision_cpu_model_is_explained_as_float32_copy():
    model = build_tiny_model("llama", "CausalLM")
    half = deepcopy(model.model).bfloat16()
    values = uig.Explainer(uig.TextModel(half, model.tokenizer), " ")(PROMPT, " blue").values[0]
    assert half.lm_head.weight.dtype == torch.bfloat16
    assert_close(values, uig.Explainer(uig.TextModel(half.float(), model.tokenizer), " ")(PROMPT, " blue").values[0])


def test_encoder_layer_may_be_the_attribution_point():
    inner = create_explainer("t5", attribute_after="encoder.final_layer_norm")(PROMPT, " blue")
    assert inner.values[0].sum() == pytest.approx(compute_total_reference("t5", " blue").sum(), abs=1e-3)


def test_output_layer_receives_only_continuation_and_hook_is_removed():
    layer = build_tiny_model("gpt2", "CausalLM").model.lm_head
    lengths = set()
    with layer.register_forward_hook(lambda layer, args, output: lengths.add(output.shape[1])):
        create_explainer()(PROMPT * 10, " very blue")
    assert lengths == {2}
    assert not layer._forward_pre_hooks
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("family", "X", "arguments", "message"),
    [
        ("gpt2", ["It is", "It is "], {"target": "late"}, "row 1 of X, 'late', cannot be tokenized as given"),
        ("gpt2", ["a", "b"], {"target": [" a", ""]}, "row 1 of X is '', which has no tokens"),
        ("gpt2", ["a", "b"], {"target": [" a"]}, "has 1 entries but X has 2 rows"),
        ("gpt2", ["a", "b"], {"target": [" a", None]}, "is None for row 1"),
        ("gpt2", ["a"], {"target": 10**6}, "pass a string or token ids"),
        ("gpt2", ["a", " a" * 63], {"target": " b c d"}, "Row 1 of X has 65 tokens with its continuation"),
        ("gpt2", ["a"], {"target": " a", "versus": " b", "per_token": True}, "omit per_token or versus"),
        ("gpt2", CHAT, {}, "no chat template"),
        ("llama", [CHAT, [{"role": "user"}]], {}, "Row 1 of X is not a chat"),
        ("t5", ["a", "b"], {"target": ["a", "很"]}, "row 1 of X, '很', has characters"),
    ],
)
def test_invalid_arguments_error_names_row(family, X, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_explainer(family)(X, **arguments)
