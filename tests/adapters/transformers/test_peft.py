"""Every peft method, against the adapted model's own call."""

import warnings
from dataclasses import fields

import peft
import pytest
import torch
import transformers as hf

import unifiedig as uig
from tests.cases.word_models import (
    TEXT,
    WORDS,
    assert_matches_model,
    create_continuation_score,
    create_explainer,
    create_model,
    create_tokenizer,
    encode,
)

TOKENIZER = create_tokenizer()
#: What a method's configuration needs beyond its defaults, to fit a small model.
SETTINGS = {
    "ADALORA": {"total_step": 1},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 8},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 8},
    "PSOFT": {"r": 4},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [6, 9]},
    "VBLORA": {"vector_length": 8, "num_vectors": 4},
    "WAVEFT": {"n_frequency": 8},
}
PROMPT_METHODS = ["PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"]


def apply_adapter(model, method, task_type, **kwargs):
    """Return `model` with an adapter whose weights are random, so that it changes the output."""
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    defaults = {"target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 3}
    settings = {field.name: defaults[field.name] for field in fields(config_class) if field.name in defaults}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            model, config_class(task_type=task_type, **settings | SETTINGS.get(method, {}) | kwargs)
        )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("method", sorted(method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING))
def test_causal_model_matches_direct_call(method, tmp_path):
    settings = {}
    if method == "XLORA":
        for name in "01":
            apply_adapter(create_model(hf.LlamaForCausalLM), "LORA", "CAUSAL_LM").save_pretrained(tmp_path / name)
        settings = {"hidden_size": 16, "xlora_size": 8, "adapters": {name: str(tmp_path / name) for name in "01"}}
    base = create_model(hf.LlamaForCausalLM, use_cache=False)
    model = apply_adapter(base, method, "CAUSAL_LM", **settings)
    kwargs = {"task_ids": torch.tensor([0])} if method in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    text_model = uig.TextModel(uig.TorchModel(model, call_kwargs=kwargs), TOKENIZER)
    explanation = create_explainer(text_model)([TEXT, "a blue sky"], " blue sky")
    compute_scores = create_continuation_score(model, "blue sky", **kwargs)
    assert_matches_model(explanation, compute_scores, [base.get_input_embeddings()])


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"trainable_token_indices": [6, 9]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_embedding_adapter_is_included_in_path(settings):
    model = apply_adapter(create_model(hf.LlamaForCausalLM), "LORA", "CAUSAL_LM", **settings)
    explanation = create_explainer(uig.TextModel(model, TOKENIZER))(TEXT, " blue sky")
    assert_matches_model(explanation, create_continuation_score(model, "blue sky"), [model.get_input_embeddings()])


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", [*PROMPT_METHODS, "LORA"])
def test_chat_with_long_template_matches_direct_call(method):
    base = create_model(hf.LlamaForCausalLM)
    model = apply_adapter(base, method, "CAUSAL_LM")
    template = "be brief " * 4
    tokenizer = create_tokenizer(chat_template=f"<s> {template}{{{{ messages[0].content }}}}")
    explanation = create_explainer(uig.TextModel(model, tokenizer))([{"role": "user", "content": "sky"}], " is blue")
    compute_scores = create_continuation_score(model, "is blue")
    assert_matches_model(
        explanation, compute_scores, [base.model.embed_tokens], encode(template + "sky"), encode(template + "base")
    )


@pytest.mark.parametrize("method", PROMPT_METHODS)
@pytest.mark.parametrize(
    ("model_class", "task_type", "target", "select"),
    [
        (hf.BertForSequenceClassification, "SEQ_CLS", None, lambda out: out.logits.diff().sum()),
        (hf.BertForTokenClassification, "TOKEN_CLS", (1, "LABEL_1"), lambda out: out.logits[0, -2].diff().sum() / 2),
    ],
)
def test_virtual_tokens_do_not_shift_a_classifiers_positions(method, model_class, task_type, target, select):
    base = create_model(model_class)
    model = apply_adapter(base, method, task_type)
    explanation = create_explainer(uig.TextModel(model, TOKENIZER))(TEXT, target)

    def compute_scores(ids):
        return select(model(input_ids=ids, attention_mask=torch.ones_like(ids)))

    assert_matches_model(explanation, compute_scores, [base.get_input_embeddings()])


def test_virtual_tokens_do_not_shift_an_answer():
    base = create_model(hf.BertForQuestionAnswering)
    model = apply_adapter(base, "PROMPT_TUNING", "QUESTION_ANS")
    explainer = create_explainer(uig.TextModel(model, TOKENIZER))

    def compute_scores(ids, first=-2, last=-1):
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids))
        return output.start_logits[0, first] + output.end_logits[0, last]

    ids = encode("sky </s> is a blue")
    explanation = explainer(("sky", "is a blue"), "a blue")
    assert_matches_model(
        explanation, compute_scores, [base.get_input_embeddings()], ids, encode("base </s> base base base")
    )
    first, last = max(((a, b) for a in range(-3, 0) for b in range(a, 0)), key=lambda span: compute_scores(ids, *span))
    assert explainer(("sky", "is a blue")).output_names == [
        " ".join(WORDS[k] for k in ids[0, first:][: last - first + 1])
    ]


def test_virtual_tokens_count_against_the_maximum_length():
    model = apply_adapter(create_model(hf.GPT2LMHeadModel, max_position_embeddings=6), "PROMPT_TUNING", "CAUSAL_LM")
    with pytest.raises(ValueError, match="has 4 tokens but the model takes 3"):
        create_explainer(uig.TextModel(model, TOKENIZER))(TEXT)


def test_merged_c3a_adapter_is_complete():
    model = apply_adapter(create_model(hf.LlamaForCausalLM), "C3A", "CAUSAL_LM")
    expected = create_continuation_score(model, "blue")(encode(TEXT)).item()
    explanation = uig.Explainer(uig.TextModel(model.merge_and_unload(), TOKENIZER), "base")(TEXT, " blue")
    assert explanation.base_values[0] + explanation.values[0].sum() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", PROMPT_METHODS)
def test_virtual_tokens_do_not_shift_a_decoders_output(method):
    base = create_model(hf.T5ForConditionalGeneration, d_kv=8, d_ff=16, num_decoder_layers=2, decoder_start_token_id=1)
    model = apply_adapter(base, method, "SEQ_2_SEQ_LM")
    explanation = create_explainer(uig.TextModel(model, TOKENIZER))(TEXT, "blue sky")
    labels = encode("blue sky")

    def compute_scores(ids):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).logits
        return logits[0].log_softmax(1).gather(1, labels.T)[1:].sum()

    table = base.encoder.embed_tokens if method == "PREFIX_TUNING" else model.word_embeddings
    assert_matches_model(explanation, compute_scores, [table])
