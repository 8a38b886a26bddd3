"""`save` and `load_explainer` for networks."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import unifiedig as uig
from tests.cases.language import build_tiny_model
from unifiedig._archive import read_archive, write_archive


class MaskedNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, x, mask):
        return self.linear(x * mask).tanh()


def perturb_parameters(module):
    other = copy.deepcopy(module)
    for parameter in other.parameters():
        parameter.data *= 1.05
    return other


def assert_only_saved_model_loads(explainer, model, other_model, X, path, message):
    explainer.save(path)
    loaded = uig.load_explainer(path, model)
    np.testing.assert_array_equal(loaded(X).values[0], explainer(X).values[0])
    with pytest.raises(ValueError, match=message):
        uig.load_explainer(path, other_model)
    return loaded


@pytest.mark.parametrize(
    ("background", "message"),
    [(torch.eye(3), "baselines"), (torch.ones(3, dtype=torch.bfloat16), "baselines"), (0, "parameter")],
)
def test_torch_module(background, message, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    explainer = uig.Explainer(model, background)
    other = perturb_parameters(model)
    loaded = assert_only_saved_model_loads(explainer, model, other, torch.rand(2, 3), tmp_path / "file", message)
    torch.testing.assert_close(loaded.background.rows, background)


def test_held_input(tmp_path):
    torch.manual_seed(0)
    model = MaskedNetwork()
    explainer = uig.Explainer(model, (torch.eye(3), None))
    X = torch.rand(2, 3), torch.ones(2, 3)
    assert_only_saved_model_loads(explainer, model, perturb_parameters(model), X, tmp_path / "file", "parameter")


@pytest.mark.parametrize("background", [jnp.eye(3), 0])
def test_jax_function(background, tmp_path):
    model, other = (uig.JaxModel(lambda w, x: jnp.tanh(x @ w), jnp.full(3, weight)) for weight in (0.5, 0.6))
    explainer = uig.Explainer(model, background)
    loaded = assert_only_saved_model_loads(explainer, model, other, np.ones((1, 3)), tmp_path / "file", "differ")
    assert type(loaded.background.rows) is type(background)


@pytest.mark.parametrize(("family", "head"), [("bert", "SequenceClassification"), ("gpt2", "CausalLM")])
def test_text_model(family, head, tmp_path):
    model = build_tiny_model(family, head)
    other = uig.TextModel(perturb_parameters(model.model), model.tokenizer)
    explainer = uig.Explainer(model, ["a", "the"], baseline_weights=[1, 2], n_steps=4, check_completeness=False)
    assert_only_saved_model_loads(explainer, model, other, ["a fine film"], tmp_path / "file", "test sentence")


@pytest.mark.parametrize(("background", "X"), [(None, ["a fine film"]), ((None, "[PAD]"), [("is it good", "yes")])])
def test_text_without_token_background_for_every_segment(background, X, tmp_path):
    model = build_tiny_model("bert", "SequenceClassification")
    other = uig.TextModel(perturb_parameters(model.model), model.tokenizer)
    explainer = uig.Explainer(model, background, n_steps=4, check_completeness=False)
    assert_only_saved_model_loads(explainer, model, other, X, tmp_path / "file", "test sentence")


@pytest.mark.parametrize("mode", ["RGB", "P", "1"])
def test_image_keeps_pixels_and_orientation(mode, tmp_path):
    orientation_tag, rotated = 0x0112, 6
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)).convert(mode)
    image.getexif()[orientation_tag] = rotated
    write_archive(tmp_path / "file", "test", [image])
    (loaded,) = read_archive(tmp_path / "file", "test", list)
    np.testing.assert_array_equal(*(ImageOps.exif_transpose(part).convert("RGB") for part in (loaded, image)))
