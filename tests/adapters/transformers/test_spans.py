"""`spans`, pair backgrounds, and grouping by sentence, message and span."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import unifiedig as uig
from tests.cases.language import build_log_probability_function, build_tiny_model, compute_captum_values, encode_text

TEXT = "The plot drags. The cast is wonderful!  See it."
PAIR = "Who sings?", "Orla sings. Tom does not."
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "It is red.\nIt is old. Why?"},
]


def build_scorer():
    return build_tiny_model("bert", "SequenceClassification", labels=("score",))


def explain_scores(X, background="[PAD]", **arguments):
    return uig.Explainer(build_scorer(), background, n_steps=40)(X, **arguments)


def compute_expected_scores(strings, moving_positions):
    model = build_scorer()
    inputs = model.tokenizer(*strings, return_tensors="pt")
    is_moving = np.isin(np.arange(inputs.input_ids.shape[1]), moving_positions)
    types = inputs.get("token_type_ids")

    def compute_score(vectors):
        return model.model(inputs_embeds=vectors, token_type_ids=types).logits[:, 0]

    return compute_captum_values(model, inputs.input_ids, is_moving, "[PAD]", compute_score)


@pytest.mark.parametrize(
    "spans", [["cast is", "plot"], [(20, 27), (4, 8)], [["cast is ", (0, 4, 8)]], np.array([[20, 27], [5, 7]])]
)
def test_spans_match_captum_with_other_tokens_fixed(spans):
    explanation = explain_scores(TEXT, spans=spans)
    assert list(explanation.data[0][[2, 7, 8]]) == ["plot", "cast", "is"]
    expected = compute_expected_scores([TEXT], [2, 7, 8])
    assert_allclose(explanation.values[0], expected, atol=1e-4)
    assert_allclose(explanation.group("spans").values[0], [expected[7:9].sum(), expected[2]], atol=1e-4)


def test_row_spans_are_matched_by_label_and_independent_of_other_rows():
    X = pd.Series([TEXT, "A dull plot.", "No passage."], index=[5, 9, 2])
    spans = pd.Series([[], "dull", ["plot", "See it."]], index=[2, 9, 5])
    grouped = explain_scores(X, spans=spans).group("spans")
    assert [list(row) for row in grouped.data] == [["plot", "See it."], ["dull"], []]
    assert_allclose(grouped.values[1], explain_scores(X[9], spans=["dull"]).group("spans").values[0], atol=1e-6)
    assert list(grouped.to_frame().index) == [5, 5, 9]
    assert len(grouped.top(1)) == 2
    assert len(grouped.importance()) == 3


@pytest.mark.parametrize(("background", "moving"), [((None, "[PAD]"), range(5, 13)), (("[PAD]", None), range(1, 4))])
def test_pair_background_keeps_one_text_fixed(background, moving):
    explainer = uig.Explainer(build_scorer(), background, n_steps=40)
    expected = compute_expected_scores(PAIR, list(moving))
    assert len(expected) == 14
    assert_allclose(explainer(PAIR).values[0], expected, atol=1e-4)
    assert "['[PAD]']" in repr(explainer)
    assert len(explainer.background.weights) == 1
    for copy in (
        pickle.loads(pickle.dumps(explainer)),
        uig.Explainer(build_scorer(), explainer.background, n_steps=40),
    ):
        assert_allclose(copy(PAIR).values[0], expected, atol=1e-4)


def test_pair_background_keeps_question_fixed():
    explanation = uig.Explainer(build_tiny_model("bert", "QuestionAnswering"), (None, "[PAD]"))(PAIR, target="Orla")
    question, context = explanation.group("messages").values[0]
    assert question == 0
    assert context == pytest.approx(explanation.values[0].sum())
    assert context != 0


def test_chat_spans_match_captum():
    model = build_tiny_model("llama", "CausalLM")
    explanation = uig.Explainer(model, " ", n_steps=40)(CHAT, target="Rust", spans=["It is old.", (1, 0, 10)])
    ids = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt").input_ids
    first = list(explanation.data[0]).index("It")
    red, old = np.arange(first, first + 4), np.arange(first + 5, first + 9)
    score = build_log_probability_function(model.model, encode_text(model, "Rust"))
    is_moving = np.isin(np.arange(ids.shape[1]), [red, old])
    expected = compute_captum_values(model, ids, is_moving, "Ġ", lambda vectors: score(vectors).sum(1))
    assert_allclose(explanation.values[0], expected, atol=1e-3)

    frame = explanation.group("spans").to_frame()
    assert_allclose(frame["attribution"], [expected[old].sum(), expected[red].sum()], atol=1e-3)
    assert frame[["segment", "start", "end", "data"]].values.tolist() == [
        [1, 11, 21, "It is old."],
        [1, 0, 10, "It is red."],
    ]


def test_chat_groups_by_message_and_sentence_for_each_output_token():
    explainer = uig.Explainer(build_tiny_model("llama", "CausalLM"), " ", n_steps=20, check_completeness=False)
    explanation = explainer(CHAT, target="Old rust", per_token=True)
    tokens = list(explanation.data[0])
    values = explanation.values[0]
    system, user = tokens.index("Be"), tokens.index("It")

    messages = explanation.group("messages")
    assert list(messages.data[0]) == [message["content"] for message in CHAT]
    assert_allclose(messages.values[0], [values[:user].sum(0), values[user:].sum(0)])
    sentences = explanation.group("sentences")
    assert list(sentences.data[0]) == ["Be brief.", "It is red.", "It is old.", "Why?"]
    assert_allclose(sentences.values[0], np.add.reduceat(values, [system, user, user + 5, user + 9]))
    assert len(sentences.to_frame()) == 4 * values.shape[1]


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
def test_sentences_include_every_token_of_the_text(family):
    model = build_tiny_model(family, "Seq2SeqLM" if family == "t5" else "SequenceClassification")
    text = "  Café 😀 is   open.\n\n Go  there! "
    target = "ja" if family == "t5" else "PER"
    explainer = uig.Explainer(model, model.tokenizer.pad_token, n_steps=8, check_completeness=False)
    explanation = explainer([text, ""] if family != "t5" else [text], target)
    grouped = explanation.group("sentences")
    assert list(grouped.data[0]) == ["Café 😀 is   open.", "Go  there!"]
    boundary = [token.lstrip("Ġ▁").lower() for token in explanation.data[0]].index("go")
    assert_allclose(grouped.values[0], np.add.reduceat(explanation.values[0], [0, boundary]))


def test_zero_shot_spans_point_into_the_text():
    model = build_tiny_model("bert", "SequenceClassification", labels=("contradiction", "neutral", "entailment"))
    pipeline = hf.pipeline(
        "zero-shot-classification",
        model.model,
        tokenizer=model.tokenizer,
        candidate_labels=["plot", "cast"],
        multi_label=True,
        device="cpu",
    )
    explanation = uig.Explainer(pipeline, "[PAD]")(TEXT, target="plot", spans=["plot"])
    assert list(np.flatnonzero(explanation.values[0])) == [2]


def test_loss_explainer_takes_spans():
    explainer = uig.LossExplainer(build_tiny_model("bert", "SequenceClassification"), "[PAD]", loss="log_loss")
    assert list(np.flatnonzero(explainer(TEXT, ["PER"], spans=["plot"]).values[0])) == [2]


def test_units_after_attribute_after_keep_the_sum():
    explanation = uig.Explainer(build_scorer(), "[PAD]", attribute_after="bert.encoder.layer.0.attention.output")(TEXT)
    grouped = explanation.group("sentences")
    assert grouped.data[0][-1] == "(other tokens)"
    assert grouped.values[0][-1] == pytest.approx(explanation.values[0][[0, -1]].sum())
    assert grouped.values[0].sum() == pytest.approx(explanation.values[0].sum())


@pytest.mark.parametrize("unit", ["sentences", "messages", "spans"])
def test_units_survive_storage_selection_and_concatenation(unit, tmp_path):
    pairs = [PAIR, ("What drags?", TEXT)]
    explanation = explain_scores(pairs, spans=[["Tom", "Who"], ["cast"]])
    expected = explanation.group(unit).to_frame()
    for row, record in expected.iterrows():
        assert pairs[row][record["segment"]][record["start"] : record["end"]] == record["data"]

    for result in (explanation, explanation.group(unit)):
        result.save(tmp_path / "result.uig")
        loaded = uig.load_explanation(tmp_path / "result.uig")
        pd.testing.assert_frame_equal(loaded.group(unit).to_frame(), expected)
        pd.testing.assert_frame_equal(loaded[1].group(unit).to_frame(), expected.loc[[1]])
        joined = uig.concat([loaded[0], result[1]])
        pd.testing.assert_frame_equal(joined.group(unit).to_frame(), expected, check_index_type=False)


@pytest.mark.parametrize(
    ("X", "spans", "message"),
    [
        (TEXT, ["music"], "'music', which does not occur in row 0"),
        (TEXT, ["The"], r"more than once in row 0 .* such as \(0, 3\) or \(16, 19\)"),
        ("aaa", ["aa"], "more than once"),
        (PAIR, ["sings"], r"such as \(0, 4, 9\) or \(1, 5, 10\)"),
        (PAIR, [(0, 3)], r"Pass \(segment, start, end\)"),
        (PAIR, [(2, 0, 3)], "0 <= segment < 2"),
        (TEXT, [(4, 400)], "0 <= start < end <= 47"),
        (TEXT, ["plot drags", "drags."], "overlap"),
        (TEXT, ["wonder", "ful"], "'ful' lies within a token of another span"),
        (TEXT, [""], "empty string"),
        (TEXT, [], "Omit it"),
        (TEXT, "plot", "Put a single span in a list"),
        (TEXT, [None], "Entry 0 of spans is None"),
        (TEXT, ["plot", ["cast"]], "mixes"),
        (TEXT, [["plot"], ["cast"]], "2 lists but X has 1 rows"),
    ],
)
def test_invalid_spans_raise(X, spans, message):
    with pytest.raises(ValueError, match=message):
        explain_scores(X, spans=spans)


def test_invalid_pair_backgrounds_raise():
    with pytest.raises(ValueError, match="row 0 of X is not a pair"):
        explain_scores(TEXT, (None, "[PAD]"))
    with pytest.raises(ValueError, match="which background keeps fixed"):
        explain_scores(PAIR, (None, "[PAD]"), spans=["Who"])
    with pytest.raises(ValueError, match=r"expected \(None, token\)"):
        explain_scores(PAIR, (None, "[PAD]", "[MASK]"))


def test_invalid_groupings_raise():
    explanation = explain_scores(TEXT)
    with pytest.raises(ValueError, match=r"pass them as explainer\(X, spans"):
        explanation.group("spans")
    with pytest.raises(ValueError, match="already grouped by 'sentences'"):
        explanation.group("sentences").group("words")
    with pytest.raises(ValueError, match="values for tokens and sentences"):
        uig.concat([explanation, explanation.group("sentences")])


def test_table_model_rejects_spans_and_text_units():
    explainer = uig.Explainer(LinearRegression().fit([[0], [1]], [0, 1]), 0)
    with pytest.raises(ValueError, match="omit spans"):
        explainer([[1]], spans=["a"])
    with pytest.raises(ValueError, match="requires an explanation of texts"):
        explainer([[1]]).group("sentences")


def test_gated_spans_in_a_chat_start_from_the_masked_passages():
    model = build_tiny_model("llama", "CausalLM")
    explanation = uig.Explainer(model)([CHAT, CHAT], target="Rust", spans=[["It is old.", "It is red."], []])
    ids = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt").input_ids
    answer = encode_text(model, "Rust")
    first = list(explanation.data[0]).index("It")
    inputs = torch.cat([ids, answer[:, :-1]], dim=1).repeat(2, 1)
    mask = torch.ones_like(inputs)
    mask[0, np.r_[first : first + 4, first + 5 : first + 9]] = 0
    scores = model.model(inputs, attention_mask=mask).logits[:, -answer.shape[1] :].log_softmax(2).detach()
    masked, unmasked = scores[:, range(answer.shape[1]), answer[0]].sum(1).tolist()

    grouped = explanation.group("spans")
    assert_allclose(grouped.base_values, [masked, unmasked], rtol=1e-5)
    assert grouped.values[0].sum() == pytest.approx(unmasked - masked, rel=0.04)
    assert not explanation.values[1].any()
