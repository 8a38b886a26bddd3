"""`CrossEncoder` and `SentenceTransformer`, against their public calls and Captum."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from captum.attr import IntegratedGradients
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import unifiedig as uig
from tests.cases.language import BERT, CHAT, build_tiny_model, load_tokenizer
from tests.oracle import compute_relative_error

QUERY = "a pet"
DOCUMENTS = ["The cat sleeps. It is warm.", "Rain falls on the old town today."]
PAIRS = [("Who sleeps?", DOCUMENTS[0]), ("Is it wet?", DOCUMENTS[1])]
PROMPTS = {"query": "question: ", "document": "passage: "}
POOLING_MODES = "mean", "max", "cls", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}Answer:"


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Saved tiny models by name."""
    chat_tokenizer = hf.AutoTokenizer.from_pretrained(CHAT, chat_template=TEMPLATE)
    parts = {
        "scorer": (build_tiny_model("bert", "SequenceClassification", labels=("score",)), load_tokenizer(BERT)),
        "classifier": (build_tiny_model("bert", "SequenceClassification"), load_tokenizer(BERT)),
        "chat": (build_tiny_model("llama", "CausalLM"), chat_tokenizer),
    }
    paths = {name: str(tmp_path_factory.mktemp(name)) for name in parts}
    for name, (text_model, tokenizer) in parts.items():
        text_model.model.save_pretrained(paths[name])
        tokenizer.save_pretrained(paths[name])
    return paths


@pytest.fixture(scope="module")
def transformer(directories):
    return modules.Transformer(directories["scorer"])


def build_embedder(transformer, mode="mean", include_prompt=True, **settings):
    torch.manual_seed(0)
    pooling = modules.Pooling(8, mode, include_prompt)
    dense = modules.Dense(pooling.get_embedding_dimension(), 6)
    return SentenceTransformer(modules=[transformer, pooling, dense], prompts=PROMPTS, device="cpu", **settings)


def compute_similarities(model, queries, documents):
    return model.similarity(model.encode_query(queries), model.encode_document(documents)).diagonal()


def compute_outputs(explanation):
    return explanation.base_values + np.array([row.sum(axis=0) for row in explanation.values])


def compute_captum_values(model, features, is_moving, compute_score):
    """Integrate ``compute_score(model(features))`` from the padding token's embedding."""
    embed = model.transformers_model.get_input_embeddings()
    ids = features.pop("input_ids")

    def run_model(vectors):
        batch = {
            key: part.expand(len(vectors), -1) if torch.is_tensor(part) else part for key, part in features.items()
        }
        return compute_score(model.eval()(batch | {"inputs_embeds": vectors}))

    baseline = embed(torch.where(torch.as_tensor(is_moving), model.tokenizer.pad_token_id, ids))
    return IntegratedGradients(run_model).attribute(embed(ids), baseline, n_steps=40).sum(2)[0].detach()


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()])
def test_cross_encoder_matches_predict_and_captum(directories, activation):
    model = CrossEncoder(
        directories["scorer"], activation_fn=activation, prompts=PROMPTS, default_prompt_name="query", max_length=14
    )
    explanation = uig.Explainer(model, (None, "[PAD]"), n_steps=40)(PAIRS)
    assert_allclose(compute_outputs(explanation), model.predict(PAIRS), atol=1e-5)
    assert " ".join(explanation.data[0]) == "[CLS] question : who sleeps ? [SEP] the cat sleeps . it is [SEP]"
    assert_allclose(explanation.base_values[0], model.predict((PAIRS[0][0], "[PAD]" * 6)), atol=1e-5)

    features = model.preprocess(PAIRS[:1], prompt=PROMPTS["query"])
    is_moving = np.isin(np.arange(14), range(7, 13))
    expected = compute_captum_values(model, features, is_moving, lambda output: activation(output["scores"])[:, 0])
    assert_allclose(explanation.values[0], expected, atol=1e-5)
    frame = explanation[0].group("words").to_frame().query("segment >= 0")
    assert [PAIRS[0][row.segment][row.start : row.end] for row in frame.itertuples()] == list(frame["data"])


def test_cross_encoder_with_several_labels(directories):
    model = CrossEncoder(directories["classifier"], activation_fn=torch.nn.Softmax(dim=1))
    explainer = uig.Explainer(model, "[PAD]")
    assert_allclose(compute_outputs(explainer(PAIRS)), model.predict(PAIRS), atol=1e-3)
    assert_allclose(compute_outputs(explainer(PAIRS, target="LOC")), model.predict(PAIRS)[:, 2], atol=1e-3)


@pytest.mark.parametrize(("max_length", "background"), [(64, " "), (31, None)])
def test_cross_encoder_with_chat_template(directories, max_length, background):
    model = CrossEncoder(directories["chat"], max_length=max_length, prompts=PROMPTS, default_prompt_name="query")
    pair = PAIRS[0][0], " " + DOCUMENTS[0]
    explanation = uig.Explainer(model, background, n_steps=60)(pair, spans=["sleeps?", "cat"])
    assert_allclose(compute_outputs(explanation), model.predict([pair]), atol=1e-4)
    assert list(explanation.data[0][explanation.values[0] != 0]) == ["Ġsleep", "s", "?", "Ġcat"]


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity_matches_public_calls_and_captum(transformer, similarity):
    model = build_embedder(transformer, include_prompt=False, similarity_fn_name=similarity, truncate_dim=5)
    explanation = uig.Explainer(model, "[PAD]", n_steps=40)(DOCUMENTS[0], target=QUERY)
    assert explanation.output_names == [QUERY]
    endpoints = compute_similarities(model, [QUERY] * 2, ["[PAD]" * 8, DOCUMENTS[0]])
    assert_allclose([explanation.base_values[0], compute_outputs(explanation)[0]], endpoints, atol=1e-3)

    query = torch.tensor(model.encode_query(QUERY))
    features = model.preprocess(DOCUMENTS[:1], prompt=PROMPTS["document"])
    expected = compute_captum_values(
        model,
        features,
        np.isin(np.arange(12), range(3, 11)),
        lambda output: model.similarity(query, output["sentence_embedding"][:, :5])[0],
    )
    assert_allclose(explanation.values[0], expected, atol=1e-4)


def test_queries_for_each_row_are_matched_by_label(transformer):
    model = build_embedder(transformer)
    explainer = uig.Explainer(model, "[PAD]")
    X = pd.Series(DOCUMENTS, index=["a", "b"])
    explanation = explainer(X, target=pd.Series({"b": "weather", "a": QUERY}))
    assert explanation.output_names == [QUERY, "weather"]
    expected = compute_similarities(model, [QUERY, "weather"], DOCUMENTS)
    assert_allclose(compute_outputs(explanation), expected, atol=1e-3)
    difference = expected[1] - compute_similarities(model, [QUERY], DOCUMENTS[1:])
    assert_allclose(compute_outputs(explainer(DOCUMENTS[1], target="weather", versus=QUERY)), difference, atol=1e-3)


def test_model_is_unchanged(transformer):
    model = build_embedder(deepcopy(transformer)).train()
    attributes = dict(vars(model))
    uig.Explainer(model, "[PAD]")(DOCUMENTS, target=QUERY)
    assert vars(model) == attributes
    assert all(module.training for module in model.modules())


def test_overridden_public_call_is_detected(directories):
    class ShiftedCrossEncoder(CrossEncoder):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs) + 1

    with pytest.raises(RuntimeError, match="differs from the model's own call by 1"):
        uig.Explainer(ShiftedCrossEncoder(directories["scorer"]), "[PAD]")(PAIRS)


def test_text_model_with_selected_output(transformer):
    model = build_embedder(transformer)
    selected = uig.TorchModel(model, output=lambda output: output["sentence_embedding"][:, 0])
    explanation = uig.Explainer(uig.TextModel(selected, model.tokenizer), "[PAD]")(DOCUMENTS)
    assert_allclose(compute_outputs(explanation), model.encode(DOCUMENTS)[:, 0], atol=1e-3)


def test_invalid_arguments_raise(directories, transformer):
    embedder = build_embedder(transformer)
    with pytest.raises(ValueError, match=r"target holds None; expected the query"):
        uig.Explainer(embedder, "[PAD]")(DOCUMENTS)
    with pytest.raises(ValueError, match="target has 1 entries but X has 2 rows"):
        uig.Explainer(embedder, "[PAD]")(DOCUMENTS, target=[QUERY])
    with pytest.raises(ValueError, match="no loss"):
        uig.LossExplainer(embedder, "[PAD]")
    cross_encoder = CrossEncoder(directories["scorer"])
    with pytest.raises(ValueError, match="Write one pair as a tuple"):
        uig.Explainer(cross_encoder, "[PAD]")(list(PAIRS[0]))
    with pytest.raises(ValueError, match="activation_fn"):
        uig.Explainer(cross_encoder, "[PAD]", output_scale="probability")
    static = SentenceTransformer(
        modules=[modules.StaticEmbedding(hf.AutoTokenizer.from_pretrained(BERT), embedding_dim=4)]
    )
    with pytest.raises(TypeError, match="starts with a StaticEmbedding"):
        uig.Explainer(static, "[PAD]")


def run_with_mask(model, rows, is_absent, **settings):
    features = model.preprocess(rows, **settings)
    features["attention_mask"] = features["attention_mask"] * ~torch.as_tensor(is_absent)
    with torch.no_grad():
        return model.eval()(features)


def integrate_gates(compute_score, is_moving, node_count=40):
    """Integrate ``compute_score(gates, additive_mask)`` with an autograd loop, substituting ``gate = u ** 2``."""
    values = 0
    is_self = torch.eye(len(is_moving), dtype=torch.bool)
    for node, weight in zip(*np.polynomial.legendre.leggauss(node_count), strict=True):
        u = (node + 1) / 2
        gates = torch.tensor(np.where(is_moving, u**2, 1.0), dtype=torch.float32, requires_grad=True)
        score = compute_score(gates, torch.where(is_self, 0.0, gates.log())[None, None])
        values += weight * u * torch.autograd.grad(score.sum(), gates)[0].numpy()
    return values * is_moving


def test_gated_cross_encoder_keeps_query_fixed(directories):
    model = CrossEncoder(directories["scorer"])
    explanation = uig.Explainer(model)(PAIRS)
    assert_allclose(compute_outputs(explanation), model.predict(PAIRS), atol=1e-3)
    is_moving = np.isin(np.arange(14), range(5, 13))
    assert_allclose(
        explanation.base_values[0], run_with_mask(model, PAIRS[:1], is_moving)["scores"].sigmoid()[0, 0], 1e-5
    )

    inputs = dict(model.tokenizer(*PAIRS[0], return_tensors="pt"))
    expected = integrate_gates(
        lambda _, mask: model.model(**inputs | {"attention_mask": mask}).logits.sigmoid(), is_moving
    )
    assert compute_relative_error(explanation.values[0], expected) < 0.01


@pytest.mark.parametrize("include_prompt", [True, False])
def test_gates_apply_in_every_pooling_mode(transformer, include_prompt):
    model = build_embedder(transformer, POOLING_MODES, include_prompt)
    documents = [DOCUMENTS[0], DOCUMENTS[0] + "!"]  # Of similar lengths, so that one is padded.
    explanation = uig.Explainer(model)(documents, target=QUERY, spans=["cat sleeps.", "warm"])
    assert_allclose(compute_outputs(explanation), compute_similarities(model, [QUERY] * 2, documents), atol=2e-3)

    is_absent = np.isin(np.arange(12), [4, 5, 6, 9])
    masked = run_with_mask(model, documents[:1], is_absent, prompt=PROMPTS["document"])["sentence_embedding"]
    assert_allclose(explanation.base_values[0], model.similarity(model.encode_query(QUERY), masked)[0, 0], atol=1e-5)
    assert list(np.flatnonzero(explanation.values[0])) == [4, 5, 6, 9]


def test_gated_mean_pooling_matches_autograd_loop(transformer):
    model = build_embedder(transformer).eval()
    explanation = uig.Explainer(model)(DOCUMENTS[0], target=QUERY)
    inputs = dict(model.tokenizer(PROMPTS["document"] + DOCUMENTS[0], return_tensors="pt"))
    query = torch.tensor(model.encode_query(QUERY))

    def compute_score(gates, mask):
        pooled = gates @ transformer.model(**inputs | {"attention_mask": mask}).last_hidden_state[0] / gates.sum()
        return torch.cosine_similarity(model[2].linear(pooled).tanh(), query, dim=0)

    expected = integrate_gates(compute_score, np.isin(np.arange(12), range(3, 11)))
    assert compute_relative_error(explanation.values[0], expected) < 0.01


def test_gated_base_value_is_verified_against_the_masked_public_call(transformer):
    class LengthOffset(torch.nn.Module):
        def forward(self, features):
            token_counts = (features["attention_mask"] > 0).sum(1, keepdim=True)
            return features | {"sentence_embedding": features["sentence_embedding"] + token_counts}

    model = build_embedder(transformer, similarity_fn_name="dot").append(LengthOffset())
    with pytest.raises(ValueError, match=r"row 0 of X.*own output with that attention_mask.*token as background"):
        uig.Explainer(model)(DOCUMENTS, target=QUERY)
    explanation = uig.Explainer(model, "[MASK]")(DOCUMENTS, target=QUERY)
    assert_allclose(compute_outputs(explanation), compute_similarities(model, [QUERY] * 2, DOCUMENTS), rtol=1e-4)


def test_pooling_without_fixed_tokens_needs_background_or_spans(directories):
    decoder = modules.Transformer(directories["chat"], processor_kwargs={"chat_template": None})
    model = SentenceTransformer(modules=[decoder, modules.Pooling(8, "weightedmean")], device="cpu")
    with pytest.raises(ValueError, match="pools no special token"):
        uig.Explainer(model)(DOCUMENTS[:1], target=QUERY)

    expected = compute_similarities(model, [QUERY], DOCUMENTS[:1])
    assert_allclose(compute_outputs(uig.Explainer(model, " ")(DOCUMENTS[:1], target=QUERY)), expected, atol=0.01)
    assert_allclose(compute_outputs(uig.Explainer(model)(DOCUMENTS[:1], QUERY, spans=["cat"])), expected, atol=0.01)


def test_half_precision_model_runs_in_float32(transformer):
    model = build_embedder(deepcopy(transformer)).bfloat16()
    actual = uig.Explainer(model)(DOCUMENTS[0], target=QUERY).values[0]
    assert next(model.parameters()).dtype == torch.bfloat16
    assert_allclose(actual, uig.Explainer(model.float())(DOCUMENTS[0], target=QUERY).values[0], atol=1e-6)


def test_router_embeds_queries_and_documents_by_their_own_routes(transformer):
    routes = [[deepcopy(transformer), modules.Pooling(8, mode)] for mode in ("cls", "mean")]
    model = SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], device="cpu")
    explanation = uig.Explainer(model)(DOCUMENTS, target=QUERY)
    assert_allclose(compute_outputs(explanation), compute_similarities(model, [QUERY] * 2, DOCUMENTS), atol=2e-3)
