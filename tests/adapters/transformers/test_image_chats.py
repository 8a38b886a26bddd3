import json
from copy import deepcopy
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from PIL import Image

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches
from tests.cases.language import CHAT
from tests.manual import read_code_blocks

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LAYERS = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
PHOTOS = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), "uint8")]
QUESTION = " Which user sees a 🦒? Tell me."
ANSWER = "A tall giraffe"
ORACLE_NODE_COUNT = 24


@cache
def build_pipeline(family="llava", text_model_type="llama", side=8):
    names = {"image_token": "<image>", "video_token": "<video>"}
    tokenizer = hf.AutoTokenizer.from_pretrained(CHAT, extra_special_tokens=names)
    text = LAYERS | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.15}
    template = TEMPLATE.replace("IMAGE", "<image>" if family == "llava" else "<|im_start|><image>")
    torch.manual_seed(0)
    if family == "llava":
        layer_types = {"layer_types": ["conv", "full_attention"]} if text_model_type == "lfm2" else {}
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**LAYERS, image_size=side, patch_size=4),
            text_config=hf.AutoConfig.for_model(text_model_type, **text, **layer_types),
            image_token_index=tokenizer.image_token_id,
        )
        images = hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
        sizes = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        processor = hf.LlavaProcessor(images, tokenizer, chat_template=template, **sizes)
    else:
        config = hf.Qwen2VLConfig(
            text_config=text | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
            image_token_id=tokenizer.image_token_id,
        )
        images = hf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 64, "longest_edge": 64})
        processor = hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    return hf.pipeline("image-text-to-text", model, processor=processor)


def create_chat(photos=PHOTOS[:1], question=QUESTION):
    content = [*({"type": "image", "image": photo} for photo in photos), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


class Oracle:
    """Scores `answer` with the model's language model under an explicit attention mask."""

    def __init__(self, pipeline, chat, answer=ANSWER):
        self.model = pipeline.model
        processor = pipeline.processor
        photos = [part["image"] for part in chat[0]["content"][:-1]]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(images=photos, text=prompt + answer, return_tensors="pt")
        self.ids = inputs.input_ids[0]
        self.answer_length = len(processor.tokenizer.encode(answer))
        self.is_image = (self.ids == processor.tokenizer.image_token_id).numpy()
        last_image = np.flatnonzero(self.is_image)[-1]
        end = self.ids.tolist().index(processor.tokenizer.convert_tokens_to_ids("<|im_end|>"))
        self.moving = np.r_[np.flatnonzero(self.is_image), last_image + 1 : end]

        self.decoder = self.model.model.language_model
        self.arguments = {}
        with (
            torch.no_grad(),
            self.decoder.register_forward_pre_hook(lambda *call: self.arguments.update(call[2]), with_kwargs=True),
        ):
            self.plain_scores = self.select_scores(self.model(**inputs, use_cache=False).logits[0, :-1])

    def select_scores(self, logits):
        length = self.answer_length
        return logits[-length:].log_softmax(1).gather(1, self.ids[-length:, None])[:, 0]

    def compute_scores(self, moving_gates):
        count = len(self.ids)
        gates = torch.ones(count).index_put((torch.tensor(self.moving),), moving_gates)
        weights = torch.where(torch.eye(count, dtype=bool), 1.0, gates)
        mask = weights.log().masked_fill(~torch.ones(count, count, dtype=bool).tril(), -torch.inf)
        states = self.decoder(**self.arguments | {"attention_mask": mask[None, None]}).last_hidden_state
        return self.select_scores(self.model.lm_head(states[0, -self.answer_length - 1 : -1]))

    def integrate(self):
        """Substitute gate = t ** 2, since the integrand is steepest near 0."""
        values = 0
        for node, weight in zip(*np.polynomial.legendre.leggauss(ORACLE_NODE_COUNT), strict=True):
            time = (node + 1) / 2
            gates = torch.full((len(self.moving),), time**2, requires_grad=True)
            values += weight * time * torch.autograd.grad(self.compute_scores(gates).sum(), gates)[0].numpy()
        return values


def get_moving_values(explanation, oracle, row=0):
    frame = explanation[row].to_frame()
    assert not frame.attribution[~frame.position.isin(oracle.moving)].any()
    return frame.attribution.to_numpy()[oracle.moving]


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_values_match_an_explicit_mask(family):
    pipeline = build_pipeline(family)
    chats = [create_chat(), create_chat(PHOTOS, "Compare them")]
    original = deepcopy(chats)
    explanation = uig.Explainer(pipeline, on_incomplete="raise")(chats, target=ANSWER)
    assert chats == original
    assert [len(values) for values in explanation.values["images"]] == [4, 8]

    for row, chat in enumerate(chats):
        oracle = Oracle(pipeline, chat)
        expected = oracle.integrate()
        assert np.abs(get_moving_values(explanation, oracle, row) - expected).sum() < 0.01 * np.abs(expected).sum()
        images = explanation.values["images"][row]
        np.testing.assert_allclose(images, expected[: len(images)], atol=0.01 * np.abs(expected).max())
        total = explanation.base_values[row] + images.sum() + explanation.values["text"][row].sum()
        assert total + explanation.completeness_error[row] == pytest.approx(oracle.plain_scores.sum().item(), abs=1e-4)
        closed_score = oracle.compute_scores(torch.zeros(len(expected))).sum().item()
        assert explanation.base_values[row] == pytest.approx(closed_score, abs=1e-4)


def test_vision_encoder_does_not_run_for_each_node():
    pipeline = build_pipeline()
    calls = []
    counts = []
    with pipeline.model.model.vision_tower.register_forward_hook(lambda *_: calls.append(None)):
        for node_count in 4, 12:
            calls.clear()
            uig.Explainer(pipeline, n_steps=node_count, check_completeness=False)(create_chat(), target="A")
            counts.append(len(calls))
    assert counts[0] == counts[1]
    assert "get_image_features" not in vars(pipeline.model.model)


def test_default_target_is_the_generated_token():
    pipeline = build_pipeline()
    (reply,) = pipeline(
        text=create_chat(), max_new_tokens=1, return_full_text=False, generate_kwargs={"do_sample": False}
    )
    explanation = uig.Explainer(pipeline)(create_chat())
    assert explanation.output_names[0].strip() == reply["generated_text"].strip()


def test_tokens_sum_to_the_whole_answer_and_results_round_trip(tmp_path):
    explainer = uig.Explainer(build_pipeline(), n_steps=6, check_completeness=False)
    chats = pd.Series([create_chat(), create_chat(PHOTOS, "Compare")], index=["one", "two"])
    whole = explainer(chats, target=[ANSWER, "No"])
    per_token = explainer(chats, target=[ANSWER, "No"], per_token=True)
    for row in range(2):
        np.testing.assert_allclose(per_token.values["images"][row].sum(1), whole.values["images"][row], atol=1e-5)

    whole.save(tmp_path / "chat.uig")
    loaded = uig.load_explanation(tmp_path / "chat.uig")
    assert loaded.to_dict() == json.loads(json.dumps(uig.concat([whole[0], whole[1]]).to_dict()))
    assert loaded.data["images"][0].tolist() == ["<image>"] * 4
    assert len(loaded.feature_names["text"][0]) == len(loaded.values["text"][0])

    words = whole[0].group("words").to_frame().query("segment == 0")
    assert words.data.tolist() == QUESTION.split()
    assert [QUESTION[start:end].strip() for start, end in zip(words.start, words.end, strict=True)] == QUESTION.split()
    sentences = whole[0].group("sentences")
    assert sentences.data["text"][0].tolist() == ["Which user sees a 🦒?", "Tell me."]
    assert sentences.values["images"][0] == pytest.approx([whole.values["images"][0].sum()])


def test_spans_keep_the_images_fixed():
    explanation = uig.Explainer(build_pipeline())(create_chat(), target="A", spans=["sees"])
    assert not explanation.values["images"][0].any()
    assert explanation.data["text"][0][explanation.values["text"][0] != 0].tolist() == ["Ġsees"]


def test_deletion_curve_ranks_words_and_patches_together():
    pipeline = build_pipeline()
    explainer = uig.Explainer(pipeline, n_steps=4, check_completeness=False)
    explanation = explainer(create_chat(), target=ANSWER)
    oracle = Oracle(pipeline, create_chat())

    def predict_deleted(row, indices):
        gates = torch.ones(len(oracle.moving))
        gates[indices] = 0
        return oracle.compute_scores(gates).sum().item()

    curve = explainer.compute_deletion_curve(create_chat(), explanation, FRACTIONS)
    assert_curve_matches(curve, [get_moving_values(explanation, oracle)], predict_deleted, atol=1e-4)


def test_convolutional_language_model_is_rejected():
    with pytest.raises(ValueError, match="by other means"):
        uig.Explainer(build_pipeline(text_model_type="lfm2"))(create_chat(), target="A")


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="omit background"):
        uig.Explainer(build_pipeline(), 0)
    for X in "What is this?", [], PHOTOS[0], [create_chat(), [{"role": "user"}]]:
        with pytest.raises(ValueError, match="expected a chat"):
            uig.Explainer(build_pipeline())(X)


def test_manual_page_runs_on_a_small_model(monkeypatch):
    pipeline = build_pipeline(side=32)
    monkeypatch.setattr("transformers.pipeline", lambda *_, **__: pipeline)
    names = {}
    exec("\n".join(read_code_blocks("docs/image-chats.md", "py")), names)
    assert names["plt"].gci().get_array().shape == (8, 8)
    names["plt"].close()
