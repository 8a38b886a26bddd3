"""Both endpoints are the model's own output on token ids, whatever its architecture."""

import numpy as np
import pytest
import torch
import transformers as hf
from captum.attr import IntegratedGradients

import unifiedig as uig
from tests.cases.word_models import (
    ATOL,
    BASELINE_TEXT,
    SIZES,
    TEXT,
    WORDS,
    assert_matches_model,
    create_continuation_score,
    create_explainer,
    create_model,
    create_tokenizer,
    encode,
    get_row_output,
    integrate,
)

TOKENIZER = create_tokenizer()
TEMPLATE_TEXT = "be brief " * 4


@pytest.mark.parametrize("background", ["base", 0])
def test_embedding_tables_of_unequal_size_attribute_to_correct_tokens(background):
    sizes = {"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 2, "head_dim": 8}
    model = create_model(hf.Gemma4ForCausalLM, initializer_range=0.05, **sizes)
    tables = [model.model.embed_tokens, model.model.embed_tokens_per_layer]
    if background == 0:
        for table in tables:
            table.weight.data[WORDS.index("base")] = 0
    explanation = create_explainer(uig.TextModel(model, TOKENIZER), background)(TEXT, " blue sky")
    assert_matches_model(explanation, create_continuation_score(model, "blue sky"), tables)


def test_output_layer_with_four_axes_is_scored_at_the_right_positions():
    torch.manual_seed(0)
    sizes = {f"num_{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    config = hf.ProphetNetConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        encoder_ffn_dim=8,
        decoder_ffn_dim=8,
        init_std=0.3,
        pad_token_id=1,
        **sizes,
    )
    model = hf.ProphetNetForConditionalGeneration(config).eval()
    labels = encode("blue sky")

    def compute_scores(ids):
        logits = model(input_ids=ids, labels=labels).logits
        return logits[0].log_softmax(1).gather(1, labels.T)[1:].sum()

    explanation = create_explainer(uig.TextModel(model, TOKENIZER))(TEXT, "blue sky")
    table = model.prophetnet.encoder.word_embeddings
    assert table is not model.prophetnet.decoder.word_embeddings
    assert_matches_model(explanation, compute_scores, [table])


@pytest.mark.parametrize("is_causal", [True, False])
def test_prefix_cache_is_used_only_if_it_leaves_the_output_unchanged(is_causal):
    model = create_model(hf.LlamaForCausalLM, is_causal=is_causal)
    tokenizer = create_tokenizer(chat_template=f"<s> {TEMPLATE_TEXT}{{{{ messages[0].content }}}}")
    lengths = []
    with model.model.norm.register_forward_hook(lambda layer, args, output: lengths.append(output.shape[1])):
        explanation = create_explainer(uig.TextModel(model, tokenizer))([{"role": "user", "content": TEXT}], " blue")
    ids = encode(TEMPLATE_TEXT + TEXT)
    baseline_ids = encode(TEMPLATE_TEXT + BASELINE_TEXT)
    compute_scores = create_continuation_score(model, "blue")
    assert_matches_model(explanation, compute_scores, [model.model.embed_tokens], ids, baseline_ids)
    assert lengths[-1] == (3 if is_causal else ids.shape[1])


@pytest.fixture(scope="module")
def hash_routed_model():
    torch.manual_seed(0)
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "q_lora_rank": 8}
    config = hf.AutoConfig.for_model("deepseek_v4", **SIZES, head_dim=16, qk_rope_head_dim=16, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.stack([torch.randperm(4)[:2] for _ in WORDS]))
    return model


@pytest.mark.parametrize("background", ["base", "<pad>", 0])
def test_router_that_reads_token_ids_is_rejected(hash_routed_model, background):
    with pytest.raises(ValueError, match=r"token ids outside its embedding layers.*row 0 of X.*attribute_after"):
        create_explainer(uig.TextModel(hash_routed_model, TOKENIZER), background)(TEXT, " blue")


def test_layer_after_the_last_use_of_the_ids_can_be_explained(hash_routed_model):
    explainer = uig.Explainer(uig.TextModel(hash_routed_model, TOKENIZER), "base", attribute_after="model.layers.1")
    explanation = explainer(TEXT, " blue")
    compute_scores = create_continuation_score(hash_routed_model, "blue")
    assert explanation.base_values[0] == pytest.approx(compute_scores(encode(BASELINE_TEXT)).item(), abs=ATOL)
    assert explanation.base_values[0] + explanation.values[0].sum() == pytest.approx(
        compute_scores(encode(TEXT)).item(), abs=1e-2
    )


class TokenBiasModel(torch.nn.Module):
    def __init__(self, uses_embedding):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(len(WORDS), 4)
        self.bias = torch.nn.Embedding(len(WORDS), 1)
        self.uses_embedding = uses_embedding

    def forward(self, input_ids, attention_mask=None):
        bias = self.bias(input_ids) if self.uses_embedding else self.bias.weight[input_ids]
        return (self.words(input_ids) + bias).tanh().sum((1, 2))


def test_table_indexed_by_id_is_rejected_until_it_is_an_embedding():
    with pytest.raises(ValueError, match=r"torch\.nn\.Embedding"):
        create_explainer(uig.TextModel(TokenBiasModel(uses_embedding=False), TOKENIZER))(TEXT)
    model = TokenBiasModel(uses_embedding=True)
    assert_matches_model(create_explainer(uig.TextModel(model, TOKENIZER))(TEXT), model, [model.words, model.bias])


class CumulativeLogitsModel(hf.LlamaForCausalLM):
    def forward(self, **kwargs):
        output = super().forward(**kwargs)
        output.logits = output.logits.cumsum(1)
        return output


def test_logits_that_mix_positions_are_rejected_until_the_output_is_selected():
    model = create_model(CumulativeLogitsModel)
    with pytest.raises(RuntimeError, match=r"row 0 of X.*differs from the model's own call.*output=\.\.\."):
        create_explainer(uig.TextModel(model, TOKENIZER))(TEXT, " blue")
    selected = uig.TorchModel(model, output=lambda out: out.logits[:, -1].log_softmax(1)[:, WORDS.index("blue")])
    explanation = create_explainer(uig.TextModel(selected, TOKENIZER))(TEXT)
    assert_matches_model(explanation, create_continuation_score(model, "blue"), [model.model.embed_tokens])


@pytest.mark.parametrize(
    ("text", "background", "causes"),
    [
        (TEXT, "<pad>", {1: [1], 2: [2], 3: [3], 4: [1, 2, 3], 5: [1, 2, 3]}),
        ("the <pad> is", "base", {2: [2], 3: [2], 4: [2], 5: [2]}),
    ],
)
def test_position_ids_move_with_the_tokens_that_change_them(text, background, causes):
    """`causes` maps each position to the tokens that share its value. The pair's second text stays fixed."""
    model = create_model(hf.RobertaForSequenceClassification, num_labels=1)
    tables = model.roberta.embeddings
    ids = encode(f"{text} </s> blue")
    baseline_ids = encode(f"{background} " * 3 + "</s> blue")
    positions = [tables.create_position_ids_from_input_ids(part, 1) for part in (ids, baseline_ids)]
    with torch.no_grad():
        ends, starts = (
            torch.stack([tables.word_embeddings(part), tables.position_embeddings(position_ids)])
            for part, position_ids in zip((ids, baseline_ids), positions, strict=True)
        )
    fixed_position = tables.position_embeddings.weight[2:8].detach()
    words, by_position = (
        IntegratedGradients(lambda x: model(inputs_embeds=x.sum(1) - fixed_position).logits[:, 0])
        .attribute(ends.swapaxes(0, 1), starts.swapaxes(0, 1), n_steps=40)[0]
        .sum(2)
        .numpy()
    )
    for position, tokens in causes.items():
        words[tokens] += by_position[position] / len(tokens)

    explainer = uig.Explainer(uig.TextModel(model, TOKENIZER), (background, None), n_steps=40, on_incomplete="raise")
    explanation = explainer((text, "blue"))

    assert explanation.base_values[0] == pytest.approx(model(baseline_ids).logits.item(), abs=1e-6)
    np.testing.assert_allclose(explanation.values[0], words, atol=ATOL)


def test_padding_that_moves_the_pooled_position_is_rejected_until_the_background_changes():
    model = create_model(hf.LlamaForSequenceClassification, num_labels=1)
    text_model = uig.TextModel(model, TOKENIZER)
    with pytest.raises(ValueError, match=r"Row 0 of X.*padding token.*tokenizer\.unk_token.*omit background"):
        create_explainer(text_model, "<pad>")(TEXT)

    explanation = create_explainer(text_model, TOKENIZER.unk_token)(TEXT)
    tables = [model.get_input_embeddings()]
    assert_matches_model(explanation, lambda ids: model(ids).logits.sum(), tables, baseline_ids=encode("<unk> " * 3))
    assert uig.Explainer(text_model, on_incomplete="raise")(TEXT).values[0].any()


@pytest.mark.parametrize("model_class", [hf.LlamaForSequenceClassification, hf.GPT2ForSequenceClassification])
def test_decoder_classifier_needs_no_padding_token(model_class):
    model = create_model(model_class, pad_token_id=None)
    pipeline = hf.pipeline("text-classification", model, tokenizer=create_tokenizer(pad_token=None), device="cpu")
    explanation = create_explainer(pipeline)([TEXT, "a blue sky", "be"])
    assert_matches_model(explanation, lambda ids: model(ids).logits.diff().sum(), [model.get_input_embeddings()])
    assert get_row_output(explanation, 1) == pytest.approx(model(encode("a blue sky")).logits.diff().item(), abs=ATOL)


def test_data_parallel_language_model_is_explained_as_its_module():
    model = create_model(hf.LlamaForCausalLM)
    explanation = create_explainer(uig.TextModel(torch.nn.DataParallel(model), TOKENIZER))(TEXT, " blue sky")
    assert_matches_model(explanation, create_continuation_score(model, "blue sky"), [model.model.embed_tokens])


def test_expert_routing_is_named_as_the_cause_of_a_completeness_error():
    model = create_model(hf.MixtralForCausalLM, num_local_experts=8)
    text_model = uig.TextModel(model, TOKENIZER)
    with pytest.warns(RuntimeWarning, match="routing in a mixture of experts") as caught:
        explanation = uig.Explainer(text_model, "base")(TEXT, " blue sky")
    assert "n_steps" not in str(caught[0].message)
    assert "background" not in str(caught[0].message)
    compute_scores = create_continuation_score(model, "blue sky")
    assert explanation.base_values[0] == pytest.approx(compute_scores(encode(BASELINE_TEXT)).item(), abs=ATOL)
    assert get_row_output(explanation) == pytest.approx(compute_scores(encode(TEXT)).item(), abs=ATOL)
    assert (
        explanation.integration_error[0]
        >= 0.99 * abs(explanation.completeness_error[0]) / np.abs(explanation.values[0]).sum()
    )

    expected = integrate(compute_scores, [model.model.embed_tokens], encode(TEXT), encode(BASELINE_TEXT))
    np.testing.assert_allclose(create_explainer(text_model)(TEXT, " blue sky").values[0], expected, atol=ATOL)


def test_tuple_of_two_strings_is_one_pair():
    explainer = create_explainer(uig.TextModel(create_model(hf.BertForSequenceClassification), TOKENIZER))
    expected = explainer([(TEXT, "blue")])
    for X in [(TEXT, "blue"), ((TEXT, "blue"),), {"text": TEXT, "text_pair": "blue"}]:
        explanation = explainer(X)
        assert [list(tokens) for tokens in explanation.data] == [["<s>", "the", "sky", "is", "</s>", "blue"]]
        np.testing.assert_array_equal(explanation.values[0], expected.values[0])

    generator = create_explainer(uig.TextModel(create_model(hf.LlamaForCausalLM), TOKENIZER))
    with pytest.raises(ValueError, match=r"one pair.*Pass list\(X\)"):
        generator((TEXT, "blue"))
    assert len(generator([TEXT, "blue"])) == 2


@pytest.mark.parametrize("model_class", [hf.LlamaForCausalLM, hf.GPT2LMHeadModel])
def test_too_few_nodes_are_not_attributed_to_the_architecture(model_class):
    explainer = uig.Explainer(uig.TextModel(create_model(model_class), TOKENIZER), "base", n_steps=1)
    with pytest.warns(RuntimeWarning, match="n_steps"):
        explainer(TEXT, " blue sky")
