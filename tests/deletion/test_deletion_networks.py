import numpy as np
import pytest
import torch
from torch import nn

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches
from tests.cases.language import build_tiny_model, encode_text

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 2, 4)).astype("float32")
#: The curve depends only on the order of the values, so a coarse rule suffices.
COARSE = {"n_steps": 4, "check_completeness": False}
TEXTS = ["the film was unwatchable, sadly", "a good plot"]


def build_network(output_count):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, output_count)).eval()


def mix_rows(row, baselines, indices):
    mixed = np.tile(row.ravel(), (len(baselines), 1))
    mixed[:, indices] = baselines.reshape(len(baselines), -1)[:, indices]
    return torch.tensor(mixed.reshape(baselines.shape))


@pytest.mark.parametrize("target", [2, "predicted"])
def test_undeclared_outputs_keep_the_scale_that_target_implied(target):
    model = build_network(3)
    explainer = uig.Explainer(model, X[2:])
    explanation = explainer(X[:2], target=target)

    def predict_deleted(row, indices):
        scores = model(mix_rows(X[row], X[2:], indices)).mean(0)
        if target == "predicted":
            return (scores - scores.mean())[model(torch.tensor(X[[row]])).argmax()].item()
        return scores[target].item()

    curve = explainer.compute_deletion_curve(X[:2], explanation, FRACTIONS)
    assert_curve_matches(curve, explanation.values.reshape(2, -1), predict_deleted)


def test_paired_baselines_and_a_shaped_output():
    model = build_network(6).append(nn.Unflatten(1, (2, 3)))
    background = np.stack([X[1:3], X[3:]])
    explainer = uig.Explainer(model, background, paired=True)
    targets = [(0, 1), (1, 2)]
    explanation = explainer(X[:2] + 1, target=targets)

    def predict_deleted(row, indices):
        return model(mix_rows(X[row] + 1, background[row], indices)).mean(0)[targets[row]].item()

    curve = explainer.compute_deletion_curve(X[:2] + 1, explanation, FRACTIONS)
    assert_curve_matches(curve, explanation.values.reshape(2, -1), predict_deleted)


def test_attribute_after_deletes_units_of_the_layer():
    model = build_network(1)
    explainer = uig.Explainer(model, X[2:], attribute_after="1")
    explanation = explainer(X[:2])
    hidden = model[:2](torch.tensor(X)).detach().numpy()
    curve = explainer.compute_deletion_curve(X[:2], explanation, FRACTIONS)
    assert_curve_matches(
        curve,
        explanation.values,
        lambda row, indices: model[2:](mix_rows(hidden[row], hidden[2:], indices)).mean().item(),
    )


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(9, 4)

    def forward(self, mask, ids, numbers):
        return ((self.embedding(ids) * mask[..., None]).sum(1) * numbers).tanh().sum(1)


def test_several_inputs_are_ranked_together_without_the_held_mask():
    model = Recommender()
    mask = np.array([[1, 1, 0], [1, 1, 1]], "float32")
    ids = np.array([[1, 2, 3], [4, 5, 6]])
    baseline_ids = np.array([[7, 8, 0], [0, 7, 7]])
    rows = {"mask": mask, "ids": ids, "numbers": X[:2, 0]}
    explainer = uig.Explainer(model, {"mask": None, "ids": baseline_ids, "numbers": X[3:, 0]}, **COARSE)
    explanation = explainer(rows)

    def predict_deleted(row, indices):
        mixed_ids = mix_rows(ids[row], baseline_ids, [index for index in indices if index < 3])
        numbers = mix_rows(X[row, 0], X[3:, 0], [index - 3 for index in indices if index >= 3])
        return model(torch.tensor(mask[[row, row]]), mixed_ids, numbers).mean().item()

    values = np.hstack([explanation.values["ids"], explanation.values["numbers"]])
    assert_curve_matches(explainer.compute_deletion_curve(rows, explanation, FRACTIONS), values, predict_deleted)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_text_tokens_become_the_background_token(is_grouped):
    text_model = build_tiny_model("bert", "SequenceClassification")
    explainer = uig.Explainer(text_model, "[MASK]", output_scale="probability", **COARSE)
    explanation = explainer(TEXTS, target="PER")
    explanation = explanation.group("words") if is_grouped else explanation

    def predict_deleted(row, indices):
        encoded = text_model.tokenizer(TEXTS[row], return_tensors="pt")
        units = encoded.word_ids()[1:-1] if is_grouped else range(encoded.input_ids.shape[1] - 2)
        encoded.input_ids[0, 1:-1][np.isin(units, indices)] = text_model.tokenizer.mask_token_id
        return text_model.model(**encoded).logits.softmax(1)[0, 1].item()

    curve = explainer.compute_deletion_curve(TEXTS, explanation, FRACTIONS)
    assert_curve_matches(curve, [values[1:-1] for values in explanation.values], predict_deleted)


@pytest.mark.parametrize(("target", "versus"), [(" so - so", None), (" yes", " no")])
def test_continuation_is_read_from_the_output_names(target, versus):
    text_model = build_tiny_model("gpt2", "CausalLM")
    explainer = uig.Explainer(text_model, " the", **COARSE)
    explanation = explainer(TEXTS[1], target=target, versus=versus)

    def compute_score(ids, continuation):
        answer = encode_text(text_model, continuation)
        scores = text_model.model(torch.hstack([ids, answer])).logits[0, ids.shape[1] - 1 : -1].log_softmax(1)
        return scores.gather(1, answer.T).sum().item()

    def predict_deleted(row, indices):
        ids = encode_text(text_model, TEXTS[1])
        ids[0, indices] = encode_text(text_model, " the").item()
        return compute_score(ids, target) - (compute_score(ids, versus) if versus else 0)

    curve = explainer.compute_deletion_curve(TEXTS[1], explanation, FRACTIONS)
    assert_curve_matches(curve, explanation.values, predict_deleted, atol=1e-4)


@pytest.mark.parametrize("unit", ["sentences", "spans"])
def test_grouped_text_is_deleted_by_unit(unit):
    text_model = build_tiny_model("bert", "SequenceClassification")
    sentences = ["The film was long.", "I liked it.", "My dog slept.", "We left."]
    selected = sentences if unit == "sentences" else sentences[:0:-1]
    text = " ".join(sentences)
    explainer = uig.Explainer(text_model, "[MASK]", output_scale="probability", **COARSE)
    explanation = explainer(text, target="PER", spans=selected if unit == "spans" else None).group(unit)

    def predict_deleted(row, indices):
        masked = text
        for index in indices:
            masked = masked.replace(selected[index], "[MASK]" * len(text_model.tokenizer.tokenize(selected[index])))
        return text_model.model(encode_text(text_model, masked)).logits.softmax(1)[0, 1].item()

    curve = explainer.compute_deletion_curve(text, explanation, FRACTIONS)
    assert_curve_matches(curve, explanation.values, predict_deleted)


def test_gated_tokens_are_masked_in_texts_of_different_lengths():
    text_model = build_tiny_model("bert", "SequenceClassification")
    texts = ["the film was long and i did not like it", "the film was long and i did like it"]
    explainer = uig.Explainer(text_model, output_scale="probability", **COARSE)
    explanation = explainer(texts, target=["PER", "O"])

    def predict_deleted(row, indices):
        encoded = text_model.tokenizer(texts[row], return_tensors="pt")
        encoded.attention_mask[0, 1:-1][indices] = 0
        return text_model.model(**encoded).logits.softmax(1)[0, 1 - row].item()

    curve = explainer.compute_deletion_curve(texts, explanation, FRACTIONS)
    assert_curve_matches(curve, [values[1:-1] for values in explanation.values], predict_deleted)
