"""Real tokenizers, with DistilBERT's real weights and small random models of other families."""

import html
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
import torch
import transformers as hf
from captum.attr import LayerIntegratedGradients

import unifiedig as uig
from tests.cases.networks import assert_close

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["Not bad at all.", "", "Très bien, 很好 😀", "Far too long"]


@pytest.fixture(scope="module")
def sentiment_pipeline():
    return hf.pipeline("text-classification", SST2)


def build_small_model(config, tokenizer, **settings):
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 40}
    labels = dict(enumerate(["<no>", "maybe", "yes"]))
    config = config(vocab_size=len(tokenizer), initializer_range=0.3, id2label=labels, **sizes, **settings)
    return uig.TextModel(hf.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer)


@pytest.fixture(scope="module")
def families():
    return {
        "[PAD]": build_small_model(hf.BertConfig, SST2, intermediate_size=16),
        "<pad>": build_small_model(hf.RobertaConfig, "FacebookAI/roberta-base", intermediate_size=16),
        "<|endoftext|>": build_small_model(hf.GPT2Config, "distilbert/distilgpt2", pad_token_id=50256),
    }


@pytest.fixture(scope="module")
def bert(families):
    return families["[PAD]"]


def compute_captum_values(text_model, text, token, weights, n_steps):
    """Return each token's attribution for ``logits @ weights``. The model gets the row's ids, which its masks need."""
    model = text_model.model
    tokenizer = text_model.tokenizer
    encoded = tokenizer(*text, return_tensors="pt", return_special_tokens_mask=True)
    ids = encoded.pop("input_ids")
    special = encoded.pop("special_tokens_mask").bool()
    baseline = torch.where(special, ids, tokenizer.convert_tokens_to_ids(token))

    def compute_scores(ids):
        fixed_inputs = {name: part.expand_as(ids) for name, part in encoded.items()}
        return model(ids, **fixed_inputs).logits @ torch.tensor(weights)

    method = LayerIntegratedGradients(compute_scores, model.get_input_embeddings())
    return method.attribute(ids, baseline, n_steps=n_steps).sum(-1)[0].detach().numpy()


def test_distilbert_matches_captum_and_pipeline_scores(sentiment_pipeline):
    explanation = uig.Explainer(sentiment_pipeline, "[PAD]")(TEXTS)
    assert explanation.output_names == ["POSITIVE"]
    assert list(explanation.data[0]) == ["[CLS]", "not", "bad", "at", "all", ".", "[SEP]"]
    assert_close(
        explanation.values[0], compute_captum_values(sentiment_pipeline, TEXTS[:1], "[PAD]", [-1.0, 1.0], 150), 0.03
    )
    scores = [{entry["label"]: entry["score"] for entry in row} for row in sentiment_pipeline(TEXTS, top_k=None)]
    margins = [np.log(row["POSITIVE"] / row["NEGATIVE"]) for row in scores]
    totals = explanation.base_values + [row.sum() for row in explanation.values]
    np.testing.assert_allclose(totals + explanation.completeness_error, margins, atol=1e-3)
    assert not explanation.values[1].any()


def test_distilbert_matches_captum_to_rounding_at_equal_nodes(sentiment_pipeline):
    explainer = uig.Explainer(sentiment_pipeline, "[PAD]", n_steps=6, check_completeness=False)
    assert_close(
        explainer(TEXTS[3]).values[0],
        compute_captum_values(sentiment_pipeline, TEXTS[3:], "[PAD]", [-1.0, 1.0], 6),
        1e-3,
    )


# The padding token would move RoBERTa's positions and GPT-2's pooled token, which Captum's layer method keeps fixed.
@pytest.mark.parametrize(("family", "token"), [("[PAD]", "[PAD]"), ("<pad>", "<mask>"), ("<|endoftext|>", "!")])
@pytest.mark.parametrize("text", [(TEXTS[0],), (TEXTS[2],), ("Is it good?", "It is  not"), ("", "No")])
def test_each_tokenizer_family_matches_captum_and_keeps_the_text(families, family, token, text):
    explanation = uig.Explainer(families[family], token)([text] if len(text) > 1 else text[0])
    assert explanation.output_names == ["<no>", "maybe", "yes"]
    assert_close(
        explanation.values[0][:, 2],
        compute_captum_values(families[family], text, token, [-1 / 3, -1 / 3, 2 / 3], 200),
        2e-3,
    )
    assert "".join(explanation.feature_names[0]) == " ".join(text)


def test_row_is_independent_of_batch_and_tokenizer_padding(bert):
    texts = [*TEXTS, "Far too short", TEXTS[0]]
    explainer = uig.Explainer(bert, "[PAD]")
    unbatched = [explainer(text).values[0] for text in texts]
    bert.tokenizer(texts, padding="max_length", max_length=30, truncation=True)
    for values, expected in zip(explainer(texts).values, unbatched, strict=True):
        np.testing.assert_allclose(values, expected, atol=1e-4)


def test_list_of_tokens_is_a_distribution_and_zero_is_the_zero_embedding(bert):
    pad, mask = (uig.Explainer(bert, token)(TEXTS[0]).values[0] for token in ("[PAD]", "[MASK]"))
    mixed = uig.Explainer(bert, ["[PAD]", "[MASK]", "[PAD]"], baseline_weights=[1, 1, 2])(TEXTS[0])
    assert_close(mixed.values[0], 0.75 * pad + 0.25 * mask, 1e-4)
    assert not bert.model.get_input_embeddings().weight[bert.tokenizer.pad_token_id].any()
    assert_close(uig.Explainer(bert, 0)(TEXTS[0]).values[0], pad, 1e-4)


@pytest.mark.parametrize("column", [np.array, tuple, pd.Series, pl.Series, lambda texts: pd.DataFrame({"text": texts})])
def test_any_string_column_type_is_accepted(bert, column):
    explainer = pickle.loads(pickle.dumps(uig.Explainer(bert, "[PAD]")))
    assert_close(np.vstack(explainer(column(TEXTS[1:])).values), np.vstack(explainer(TEXTS[1:]).values), 1e-12)


def test_targets_losses_and_layers_apply_to_text(bert):
    all_outputs = uig.Explainer(bert, "[PAD]")(TEXTS[0])
    assert_close(uig.Explainer(bert, "[PAD]")(TEXTS[0], target="yes").values[0], all_outputs.values[0][:, 2], 1e-3)
    inner = uig.Explainer(bert, "[PAD]", attribute_after="bert.encoder.layer.0")(TEXTS[0])
    np.testing.assert_allclose(
        inner.values[0][0], all_outputs.values[0].sum(axis=0), atol=1e-3
    )  # The head reads [CLS].
    loss = uig.LossExplainer(bert, "[PAD]", loss="log_loss")(TEXTS[:1], ["maybe"])
    logits = bert.model(**bert.tokenizer(TEXTS[0], return_tensors="pt")).logits[0].detach()
    np.testing.assert_allclose(loss.base_values + loss.values[0].sum(), -logits.log_softmax(0)[1], atol=1e-3)


@pytest.mark.parametrize(
    ("background", "layer", "message"),
    [(0, "bert.embeddings", "must be a token such as"), ("[PAD]", "bert.pooler", "name an earlier one")],
)
def test_layer_needs_a_token_as_background_and_an_output_for_each_token(bert, background, layer, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(bert, background, attribute_after=layer)(TEXTS[0])
    explanation = uig.Explainer(bert, "[PAD]", attribute_after="bert.embeddings.word_embeddings")(TEXTS[0])
    assert_close(
        explanation.values[0][:, 2], compute_captum_values(bert, TEXTS[:1], "[PAD]", [-1 / 3, -1 / 3, 2 / 3], 200), 2e-3
    )
    assert sorted(explanation.held) == ["attention_mask", "token_type_ids"]


def test_tokenizers_padded_batch_needs_no_wrapper(families):
    roberta = families["<pad>"]
    texts = [TEXTS[0], TEXTS[3]]
    batch = roberta.tokenizer(texts, padding=True, return_tensors="pt")
    explainer = uig.Explainer(roberta.model, roberta.tokenizer.pad_token_id)
    padded = explainer(batch).values
    unbatched = explainer(roberta.tokenizer(texts[1:], return_tensors="pt")).values["input_ids"][0]
    assert_close(padded["input_ids"][1, : len(unbatched)], unbatched, 1e-3)
    assert not padded["input_ids"][1, len(unbatched) :].any()
    assert not padded["attention_mask"].any()


@pytest.mark.parametrize(
    ("token", "background", "texts", "message"),
    [
        ("[PAD]", "[PAD]", ["a", "a " * 39], "Row 1 of X has 41 tokens but the model takes 40"),
        ("<pad>", "<pad>", ["a" + " a" * 36], "Row 0 of X has 39 tokens but the model takes 38"),
        ("<|endoftext|>", 0, [""], "Row 0 of X has no tokens"),
        ("<pad>", "[PAD]", ["a"], "not a token of this tokenizer.*'<pad>'"),
        ("[PAD]", 1.5, ["a"], "background must be a token"),
        ("[PAD]", "[PAD]", ["a", None], "but row 1 is (None|nan)"),
        ("[PAD]", "[PAD]", pd.DataFrame({"text": ["a"], "label": ["b"]}), "has 2 columns"),
        ("[PAD]", "[PAD]", [], "X is empty"),
    ],
)
def test_invalid_text_error_names_cause(families, token, background, texts, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(families[token], background)(texts)


def test_unsupported_pipeline_is_rejected(bert):
    pipeline = hf.pipeline("feature-extraction", bert.model, tokenizer=bert.tokenizer)
    with pytest.raises(TypeError, match=r"only pipelines that classify.*Pass pipeline.model"):
        uig.Explainer(pipeline, "[PAD]")
    explanation = uig.Explainer(pipeline.model, 0)(bert.tokenizer(TEXTS[:1], return_tensors="pt"))
    totals = explanation.base_values + explanation.values["input_ids"].sum(axis=1)
    logits = bert.model(**bert.tokenizer(TEXTS[:1], return_tensors="pt")).logits.detach().numpy()
    assert_close(totals, logits - logits.mean(), 1e-2)
    assert sorted(explanation.held) == ["attention_mask", "token_type_ids"]


def test_encoder_decoder_is_explained_on_its_ids(families):
    torch.manual_seed(0)
    tokenizer = families["<pad>"].tokenizer
    sizes = {
        f"{half}_{size}": 1 for half in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    model = hf.BartForSequenceClassification(hf.BartConfig(d_model=8, init_std=0.3, **sizes)).eval()
    ids = tokenizer(TEXTS[3:], return_tensors="pt").input_ids
    padding = torch.where(ids <= 2, ids, tokenizer.pad_token_id)
    explanation = uig.Explainer(model, padding, output_kind="regression")(ids, target=0)
    change = (model(ids).logits - model(padding).logits)[:, 0].detach().numpy()
    assert_close(explanation.values.sum(axis=1), change, 1e-2)


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_problem_type_determines_output_kind(problem):
    model = build_small_model(hf.BertConfig, SST2, intermediate_size=16, problem_type=problem)
    explanation = uig.Explainer(model, "[PAD]")(TEXTS[0], target="yes")
    assert_close(explanation.values[0], compute_captum_values(model, TEXTS[:1], "[PAD]", [0.0, 0.0, 1.0], 200), 2e-3)
    assert explanation.output_scale == ("prediction" if problem == "regression" else "margin")


def test_headless_encoder_error_suggests_pooling(bert):
    encoder = uig.TorchModel(bert.model.bert, output=lambda out: out[0])
    with pytest.raises(ValueError, match=r"output=lambda out: out\[0\].mean\(1\)"):
        uig.Explainer(uig.TextModel(encoder, bert.tokenizer), 0)(TEXTS[0])
    pooled = uig.TextModel(uig.TorchModel(bert.model.bert, output=lambda out: out[0].mean(1)), bert.tokenizer)
    assert uig.Explainer(pooled, 0)(TEXTS[0]).values[0].shape == (7, 16)


def test_output_selector_overrides_language_model_head(families):
    torch.manual_seed(0)
    gpt = families["<|endoftext|>"]
    model = hf.GPT2LMHeadModel(gpt.model.config).eval()
    word = 7
    last = uig.TextModel(uig.TorchModel(model, output=lambda out: out.logits[:, -1]), gpt.tokenizer)
    values = uig.Explainer(last, "<|endoftext|>")(TEXTS[0], target=word).values[0]

    def compute_scores(ids):
        return model(ids).logits[:, -1, word]

    ids = gpt.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    expected = LayerIntegratedGradients(compute_scores, model.get_input_embeddings()).attribute(ids, 50256, n_steps=100)
    assert_close(values, expected.sum(-1)[0].detach().numpy(), 5e-3)


def test_length_dependent_output_count_is_rejected(bert):
    config = hf.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    model = hf.BertForQuestionAnswering(config).eval()
    starts = uig.TextModel(uig.TorchModel(model, output=lambda out: out.start_logits), bert.tokenizer)
    with pytest.raises(ValueError, match="as many for every row"):
        uig.Explainer(starts, "[PAD]")([TEXTS[0], TEXTS[3]], target=1)


@pytest.mark.parametrize("target", [None, "predicted"])
def test_markup_is_escaped_in_shap_plots(families, target):
    text = "<script>x</script> &lt; $a$"
    explanation = uig.Explainer(families["<pad>"], "<pad>")([text, "", "<i>"], target=target).to_shap()
    page = shap.plots.text(explanation, display=False)
    assert not re.search("<script>x|<i>|<no>|np.float", page)
    assert text in html.unescape("".join(re.findall(r">([^<>\n]*)</div></div>", page)))
    axes = shap.plots.bar(explanation if target else explanation[:, :, 2], max_display=30, show=False)
    axes.figure.canvas.draw()
    assert {"script", "lt"} <= {label.get_text() for label in axes.get_yticklabels()}
