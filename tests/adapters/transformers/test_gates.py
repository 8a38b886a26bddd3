"""Text without a background, against an autograd loop over a dense mask and against the model's own masking."""

from copy import deepcopy
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from torch import nn

import unifiedig as uig
from tests.cases.gated_models import (
    DECODERS,
    ENCODER_DECODERS,
    ENCODERS,
    WORDS,
    build_model,
    build_tokenizer,
    encode,
    integrate_autograd,
)
from unifiedig._adapters.transformers import attention_gates, gated_call

TEXT = "a b c d e f"
ANSWER = " g h"
PRECISE = {"completeness_rtol": 2e-3}


def explain(model, X, *arguments, adds_tokens=True, options=None, **keywords):
    text_model = uig.TextModel(model, build_tokenizer(adds_tokens))
    return uig.Explainer(text_model, on_incomplete="raise", **options or PRECISE)(X, *arguments, **keywords)


def assert_matches_loop(explanation, expected):
    assert np.abs(expected).sum() > 1e-3
    assert np.abs(explanation.values[0] - expected[: len(explanation.values[0])]).sum() < 0.01 * np.abs(expected).sum()


@pytest.mark.parametrize("model_type", ENCODERS)
def test_encoder_matches_autograd_loop_and_masked_model(model_type):
    eager = build_model(model_type, "SequenceClassification", "eager")
    ids = encode(TEXT)
    is_moving = ids[0] > 2

    def compute_scores(gates):
        if model_type != "modernbert":
            return eager(ids.expand(len(gates), -1)).logits
        states = eager.model(ids.expand(len(gates), -1)).last_hidden_state
        return eager.classifier(eager.head((states * gates[..., None]).sum(1) / gates.sum(1, keepdim=True)))

    explanation = explain(build_model(model_type, "SequenceClassification"), TEXT)

    assert_matches_loop(explanation, integrate_autograd(compute_scores, is_moving))
    masked = eager(ids, attention_mask=(~is_moving).long()[None]).logits.item()
    assert explanation.base_values[0] == pytest.approx(masked, abs=1e-5)
    assert explanation.method == "adaptive quadrature over attention gates"


def score_answer(model, ids, sample_count=1, **arguments):
    """Return the log-probability of `ANSWER`, whose first token ends `ids`."""
    logits = model(input_ids=ids.expand(sample_count, -1), **arguments).logits
    return logits[:, -2:].log_softmax(2)[:, [0, 1], encode(ANSWER, adds_tokens=False)[0]].sum(1)


@pytest.mark.parametrize("model_type", DECODERS)
def test_decoder_matches_autograd_loop_and_masked_model(model_type):
    eager = build_model(model_type, "CausalLM", "eager")
    ids = encode(TEXT + " g", adds_tokens=False)
    is_moving = np.arange(7) < 5

    explanation = explain(build_model(model_type, "CausalLM"), TEXT, ANSWER, adds_tokens=False, spans=["a b c d e"])

    assert_matches_loop(explanation, integrate_autograd(lambda gates: score_answer(eager, ids, len(gates)), is_moving))
    masked = score_answer(eager, ids, attention_mask=torch.tensor(~is_moving).long()[None]).item()
    assert explanation.base_values[0] == pytest.approx(masked, abs=1e-4)


@pytest.mark.parametrize("model_type", ENCODER_DECODERS)
def test_encoder_decoder_matches_autograd_loop_and_masked_model(model_type):
    eager = build_model(model_type, "Seq2SeqLM", "eager")
    ids = encode(TEXT)
    labels = encode(ANSWER)

    def compute_scores(gates, **arguments):
        logits = eager(ids.expand(len(gates), -1), labels=labels.repeat(len(gates), 1), **arguments).logits
        return logits.log_softmax(2)[:, [1, 2], labels[0, 1:3]].sum(1)

    text_model = uig.TextModel(build_model(model_type, "Seq2SeqLM"), build_tokenizer())
    explanation = uig.Explainer(text_model, **PRECISE)(TEXT, ANSWER)

    assert_matches_loop(explanation, integrate_autograd(compute_scores, ids[0] > 2))
    masked = compute_scores([None], attention_mask=(ids <= 2).long()).item()
    assert explanation.base_values[0] == pytest.approx(masked, abs=1e-4)


def test_classifier_whose_decoder_reads_the_text_depends_only_on_the_last_word_at_the_baseline():
    texts = [TEXT, "k l m n o f", "a b c d e g"]
    base_values = explain(build_model("bart", "SequenceClassification"), texts).base_values
    assert base_values[0] == pytest.approx(base_values[1], abs=1e-6)
    assert base_values[0] != pytest.approx(base_values[2], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "head"), [("modernbert", "SequenceClassification"), ("mistral", "CausalLM"), ("llama", "CausalLM")]
)
def test_long_texts_have_the_values_of_eager_attention(model_type, head):
    """Long texts take the fused form: here with padding, a sliding window, grouped heads and a cached prefix."""
    texts = [" ".join([*WORDS[5:] * 7, ending]) for ending in ("a a b b", "c a a b b")]
    options = {"n_steps": 6, "check_completeness": False}
    actual, expected = (
        explain(build_model(model_type, head, implementation), texts, options=options, spans=["a a b b"]).values
        for implementation in ("sdpa", "eager")
    )
    assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile", "ignore:_compile flag")
@pytest.mark.parametrize(
    ("model_type", "head"), [("bert", "SequenceClassification"), ("mistral", "CausalLM"), ("gemma2", "CausalLM")]
)
def test_flex_attention_has_the_values_of_eager_attention(model_type, head, monkeypatch):
    """With padding, a sliding window and soft-capped scores. Flash attention is replaced in the same way."""
    monkeypatch.setattr(attention_gates, "_MIN_FUSED_KEY_COUNT", 0)
    models = [build_model(model_type, head, implementation) for implementation in ("flex_attention", "eager")]
    actual, expected = (explain(model, [TEXT, "a b c d e"]).values for model in models)
    assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-4)
    assert models[0].config._attn_implementation == "flex_attention"


def test_recomputed_feed_forward_blocks_give_the_same_values(monkeypatch):
    model = deepcopy(build_model("llama", "CausalLM"))
    call_counts = []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: call_counts.append(call_counts.pop() + 1))
    values = []
    for min_token_count in (1024, 1):
        monkeypatch.setattr(gated_call, "_MIN_RECOMPUTED_TOKEN_COUNT", min_token_count)
        call_counts.append(0)
        values.append(
            explain(model, TEXT, ANSWER, per_token=True, options={"n_steps": 7, "check_completeness": False}).values[0]
        )

    assert_allclose(*values, atol=1e-5)
    assert call_counts[1] > call_counts[0]


def test_cached_prefix_and_per_token_match_autograd_loop():
    prompt = "i j k l m n o p i " + TEXT
    ids = encode(prompt + " g", adds_tokens=False)
    eager = build_model("llama", "CausalLM", "eager")
    is_moving = np.isin(np.arange(16), [9, 10, 11, 13, 14])
    expected = integrate_autograd(lambda gates: score_answer(eager, ids, len(gates)), is_moving)
    model = deepcopy(build_model("llama", "CausalLM"))
    lengths = []
    model.model.norm.register_forward_hook(lambda _, __, out: lengths.extend([out.shape[1]] * out.requires_grad))

    explanation = explain(model, prompt, ANSWER, adds_tokens=False, spans=["a b c", "e f"], per_token=True)

    assert_allclose(explanation.values[0].sum(1), expected[:15], atol=0.01 * np.abs(expected).sum())
    assert set(lengths) == {7}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: type(config).__name__,
)
def test_peft_adapter_matches_masked_model(config):
    model = peft.get_peft_model(deepcopy(build_model("llama", "CausalLM")), config).eval()
    ids = encode(TEXT + " g", adds_tokens=False)

    explanation = explain(model, TEXT, ANSWER, adds_tokens=False, spans=["b c d"])

    masked = score_answer(model, ids, attention_mask=torch.tensor([[1, 0, 0, 0, 1, 1, 1]])).item()
    assert explanation.base_values[0] == pytest.approx(masked, abs=1e-4)
    change = score_answer(model, ids, attention_mask=torch.ones_like(ids)).item() - masked
    assert explanation.values[0].sum() == pytest.approx(change, rel=0.03)


@pytest.mark.parametrize(
    ("head", "X", "target", "select_score"),
    [
        ("MaskedLM", "a b [MASK] c d", "e", lambda out: out.logits[:, 3].log_softmax(1)[:, WORDS.index("e")]),
        ("TokenClassification", TEXT, (2, "LABEL_1"), lambda out: out.logits[:, 3].diff()[:, 0] / 2),
        ("QuestionAnswering", ("a b", "c d e f"), "d e", lambda out: out.start_logits[:, 5] + out.end_logits[:, 6]),
    ],
)
def test_position_head_matches_autograd_loop(head, X, target, select_score):
    eager = build_model("bert", head, "eager", label_count=2)
    ids = encode(*X) if isinstance(X, tuple) else encode(X)
    is_moving = ids[0] > 3
    is_moving[:3] &= head != "QuestionAnswering"
    expected = integrate_autograd(lambda gates: select_score(eager(ids.expand(len(gates), -1))), is_moving)

    explanation = explain(build_model("bert", head, label_count=2), [X], [target])

    assert_matches_loop(explanation, expected)


@pytest.mark.parametrize(("label_count", "moves_first_text"), [(1, False), (3, True)])
def test_first_text_of_pair_is_fixed_only_for_one_score(label_count, moves_first_text):
    model = build_model("bert", "SequenceClassification", label_count=label_count)
    values = explain(model, ("a b", "c d")).values[0]
    assert values[1:3].any() == moves_first_text
    assert values[4:6].all()


def test_start_token_that_is_also_the_unknown_token_stays_fixed():
    tokenizer = deepcopy(build_tokenizer(adds_tokens=False))
    tokenizer.bos_token = tokenizer.unk_token
    values = uig.Explainer(uig.TextModel(build_model("gpt2", "CausalLM"), tokenizer))("[UNK] a b c", ANSWER).values[0]
    assert values[0] == 0
    assert values[1:].all()


def build_zero_shot_pipeline(model_type, labels):
    model = deepcopy(build_model(model_type, "SequenceClassification", label_count=2))
    model.config.label2id = {"contradiction": 0, "entailment": 1}
    settings = {"candidate_labels": labels, "hypothesis_template": "n {}"}
    return hf.pipeline("zero-shot-classification", model, tokenizer=build_tokenizer(), **settings)


def test_zero_shot_hypothesis_stays_visible():
    pipeline = build_zero_shot_pipeline("bert", ["m"])
    model = pipeline.model

    explanation = uig.Explainer(pipeline, on_incomplete="raise")("a b c")

    logits = model(encode("a b c", "n m"), attention_mask=torch.tensor([[1, 0, 0, 0, 1, 1, 1, 1]])).logits
    assert explanation.base_values.item() == pytest.approx(logits.diff().item(), abs=1e-5)


@pytest.mark.parametrize("model_type", ["roberta", "modernbert", "llama"])
def test_unequal_lengths_share_passes_and_keep_their_values(model_type):
    model = deepcopy(build_model(model_type, "SequenceClassification"))
    texts = [" ".join(WORDS[5 + start :]) for start in (1, 0, 2)]
    expected = [explain(model, text, options={"n_steps": 7, "check_completeness": False}).values[0] for text in texts]
    shapes = []
    model.register_forward_hook(lambda _, __, out: shapes.extend([len(out.logits)] * out.logits.requires_grad))

    explanation = explain(model, texts, options={"n_steps": 7, "check_completeness": False})

    for actual, alone in zip(explanation.values, expected, strict=True):
        assert_allclose(actual, alone, atol=1e-5)
    assert shapes == [1, 21]  # The trial pass, and one for all nodes of all texts.


_PROMPTS = ["a b c d e f g", "h i j k l", "m n o p a b"]
_ANSWERS = [" g h i", " a", " c d"]
_PREFIX = "p o n m l k j i "


@pytest.mark.parametrize(
    ("model_type", "head", "X", "arguments", "options"),
    [
        ("gpt2", "CausalLM", _PROMPTS, {}, {}),
        ("mistral", "CausalLM", _PROMPTS, {"target": _ANSWERS, "versus": [" k", " l m n", " b"]}, {}),
        ("llama", "CausalLM", _PROMPTS, {"target": [" a b", " c d", " e f"], "per_token": True}, {}),
        (
            "llama",
            "CausalLM",
            [_PREFIX + prompt for prompt in _PROMPTS],
            {"target": [" g h", " a", " c d"], "spans": [[(len(_PREFIX), len(_PREFIX) + 5)]] * 3},
            {},
        ),
        ("t5", "Seq2SeqLM", _PROMPTS, {"target": _ANSWERS}, {}),
        ("bart", "Seq2SeqLM", _PROMPTS, {"target": _ANSWERS}, {}),
        ("bert", "MaskedLM", ["a [MASK] b c d", "e f [MASK]", "[MASK] g h i"], {"target": ["a", "b", "c"]}, {}),
        ("bert", "TokenClassification", _PROMPTS, {"target": [(0, "LABEL_0"), (-1, "LABEL_1"), (2, "LABEL_1")]}, {}),
        ("bert", "QuestionAnswering", [("a", prompt) for prompt in _PROMPTS], {}, {"output_scale": "log_probability"}),
    ],
)
def test_rows_with_different_targets_and_lengths_share_passes(model_type, head, X, arguments, options):
    model = deepcopy(build_model(model_type, head, label_count=2))
    options = options | {"n_steps": 7, "check_completeness": False}
    explain_rows = partial(explain, model, options=options, adds_tokens=head != "CausalLM")
    expected = [
        explain_rows([text], **{key: value if key == "per_token" else [value[row]] for key, value in arguments.items()})
        for row, text in enumerate(X)
    ]
    sample_counts = set()
    model.register_forward_hook(
        lambda _, __, out: sample_counts.update([len(part) for part in out.values() if part.requires_grad])
    )

    explanation = explain_rows(X, **arguments)

    for row, alone in enumerate(expected):
        assert_allclose(explanation.values[row], alone.values[0], atol=1e-4)
        assert_allclose(explanation.base_values[row], alone.base_values[0], atol=1e-4)
    assert sample_counts == {1, 21}  # The trial pass, and one for all nodes of all texts.


@pytest.mark.parametrize("labels", [["x", "y"], ["x", "y", "z"]])
def test_zero_shot_labels_with_equal_scores_are_complete(labels):
    """The labels are all the unknown token, so only rounding errors remain of their scores' differences."""
    pipeline = build_zero_shot_pipeline("bert", labels)
    sample_counts = []
    pipeline.model.register_forward_hook(lambda _, __, out: sample_counts.append(len(out.logits)))

    explanation = uig.Explainer(pipeline, on_incomplete="raise")("a b c")

    assert_allclose(explanation.values[0], 0, atol=1e-6)
    assert sum(sample_counts) < 30 * len(labels)


def test_zero_shot_texts_of_unequal_lengths_keep_their_values():
    pipeline = build_zero_shot_pipeline("bert", ["m", "o p"])
    explainer = uig.Explainer(pipeline, n_steps=7, check_completeness=False)
    expected = [explainer(text).values[0] for text in _PROMPTS]
    sample_counts = set()
    pipeline.model.register_forward_hook(lambda _, __, out: sample_counts.add(len(out.logits)))

    assert_allclose(np.concatenate(explainer(_PROMPTS).values), np.concatenate(expected), atol=1e-4)
    assert max(sample_counts) == 21


@pytest.mark.parametrize(("model_type", "is_pruned"), [("bert", True), ("llama", True), ("modernbert", False)])
def test_last_layer_skips_the_tokens_that_the_head_does_not_read(model_type, is_pruned):
    """ModernBERT's head reads the mean of all tokens."""
    model = deepcopy(build_model(model_type, "SequenceClassification"))
    layers = [layer for name, layer in model.named_modules() if ".1." in name and isinstance(layer, nn.Linear)]
    token_counts = []
    layers[-1].register_forward_hook(lambda _, __, out: token_counts.append(out[0].any(1).sum().item()))

    explain(model, TEXT)

    assert token_counts[-1] == (2 if is_pruned else 8)


class MarkedTokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = build_model("bert", "SequenceClassification").bert

    def forward(self, input_ids, attention_mask):
        states = self.backbone(input_ids, attention_mask).last_hidden_state
        return states[range(len(states)), (input_ids == WORDS.index("[MASK]")).int().argmax(1), 0]


def test_row_in_which_the_head_reads_another_token_is_not_pruned():
    texts = ["a b", "a b [MASK] c d"]
    together = explain(MarkedTokenModel(), texts)
    assert_allclose(together.values[1], explain(MarkedTokenModel(), texts[1]).values[0], atol=1e-5)


class PaddingSensitiveModel(nn.Module):
    def __init__(self, pools_without_mask=False):
        super().__init__()
        self.backbone = build_model("bert", "SequenceClassification").bert
        self.pools_without_mask = pools_without_mask

    def forward(self, input_ids, attention_mask):
        states = self.backbone(input_ids, attention_mask).last_hidden_state[..., 0]
        return states.mean(1) if self.pools_without_mask else states[:, -1]


def test_model_that_padding_changes_gets_separate_passes():
    texts = [" ".join(WORDS[5 + start :]) for start in (0, 1)]
    together = explain(PaddingSensitiveModel(), texts)
    assert_allclose(together.values[1], explain(PaddingSensitiveModel(), texts[1]).values[0], atol=1e-5)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: build_model("mamba", "CausalLM"), "no attention layer"),
        (lambda: build_model("lfm2", "CausalLM"), "by other means"),
        (lambda: PaddingSensitiveModel(pools_without_mask=True), "by other means"),
    ],
)
def test_model_that_bypasses_attention_asks_for_a_token(create_model, message):
    text_model = uig.TextModel(create_model(), build_tokenizer(adds_tokens=False))
    with pytest.raises(ValueError, match=f"{message}.*Pass a token as background"):
        uig.Explainer(text_model)(TEXT)
    assert uig.Explainer(text_model, "p", check_completeness=False, n_steps=6)(TEXT).values[0].any()


def test_model_is_unchanged_after_an_exception():
    model = deepcopy(build_model("bert", "SequenceClassification")).train()
    config = model.config.to_dict()

    def fail_with_gradients(module, arguments):
        if torch.is_grad_enabled():
            raise KeyError("failure")

    with model.classifier.register_forward_pre_hook(fail_with_gradients), pytest.raises(KeyError):
        explain(model, TEXT)

    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert model.config.to_dict() == config


def test_progress_advances_within_one_row(capsys, monkeypatch):
    updates = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda bar, rows: updates.append(rows))
    explain(build_model("bert", "SequenceClassification"), TEXT, options={"progress": True, "gradient_batch_size": 1})
    assert sum(0 < rows < 1 for rows in updates) >= 4
    assert "Explaining" in capsys.readouterr().err


def test_background_of_explainer_is_reusable():
    text_model = uig.TextModel(build_model("bert", "SequenceClassification"), build_tokenizer())
    explainer = uig.Explainer(text_model)
    assert_allclose(uig.Explainer(text_model, explainer.background)(TEXT).values[0], explainer(TEXT).values[0])


@pytest.mark.parametrize("options", [{"attribute_after": "bert"}, {"baseline_weights": [1]}, {"standard_error": True}])
def test_option_that_needs_a_background_is_rejected(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} needs a background"):
        explain(build_model("bert", "SequenceClassification"), TEXT, options=options)


def test_table_model_has_no_default_background():
    with pytest.raises(ValueError, match="LinearRegression has no default background"):
        uig.Explainer(LinearRegression().fit([[0], [1]], [0, 1]))
