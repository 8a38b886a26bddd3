"""Heat maps of image models without a background, against autograd loops and Captum."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from captum.attr import LayerIntegratedGradients
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import nn

import unifiedig as uig

CLASS_COUNT = 5
SIDE = 32


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_images(height=SIDE, width=SIDE, count=2):
    return torch.randn(count, 3, height, width, generator=torch.Generator().manual_seed(1))


def blur_images(images):
    sigma = min(images.shape[2:]) / 4
    return torch.tensor(gaussian_filter(images.numpy(), (0, 0, sigma, sigma), truncate=8))


def center_logits(outputs):
    logits = getattr(outputs, "logits", outputs)
    return logits - logits.mean(1, keepdim=True)


def sum_cells(values, height, width):
    return values.reshape(len(values), height, -1, width, values.shape[2] // width).sum(axis=(2, 4))


def spread_over_pixels(cells, images):
    """Divide each of `cells` (rows, height, width) in proportion to its bilinear interpolation weights."""
    units = torch.eye(cells[0].size).view(1, -1, *cells.shape[1:])
    fractions = nn.functional.interpolate(units, images.shape[2:], mode="bilinear").numpy()
    fractions /= fractions.sum(axis=(2, 3), keepdims=True)
    return np.einsum("rc,chw->rhw", cells.reshape(len(cells), -1), fractions[0])


def assert_close(actual, expected, rtol):
    assert np.abs(actual - expected).sum() <= rtol * np.abs(expected).sum()


def make_transformers_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], num_labels=CLASS_COUNT)
    return transformers.ResNetForImageClassification(config).eval()


def make_transformers_swin():
    config = transformers.SwinConfig(
        image_size=SIDE, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4, num_labels=CLASS_COUNT
    )
    return transformers.SwinForImageClassification(config).eval()


def make_transformers_vit(attention="sdpa"):
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16, image_size=SIDE, patch_size=8,
        num_labels=CLASS_COUNT, initializer_range=0.3, attn_implementation=attention,
    )  # fmt: skip
    return transformers.ViTForImageClassification(config).eval()


def make_timm_vit(**options):
    model = timm.models.VisionTransformer(
        SIDE, 8, num_classes=CLASS_COUNT, embed_dim=16, depth=2, num_heads=2, **options
    )
    return randomize_weights(model)


def make_torchvision_vit():
    return randomize_weights(torchvision.models.VisionTransformer(SIDE, 8, 2, 2, 16, 16, num_classes=CLASS_COUNT))


def randomize_weights(model):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.3)
    return model.eval()


class MeanAndClassHead(nn.Module):
    """Reads the patches as well as the class token, as DINOv2's classifier does."""

    def forward(self, tokens):
        return tokens[:, 0, :CLASS_COUNT] + 4 * tokens[:, 1:, CLASS_COUNT : 2 * CLASS_COUNT].mean(1)


def make_vit_that_reads_patches():
    model = make_timm_vit(global_pool="")
    model.head = MeanAndClassHead()
    return model


def make_timm_swin():
    # The last feature map has shape (4, 4, 4), so the shape alone does not identify its channel axis.
    options = {"embed_dim": 2, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}
    return randomize_weights(timm.models.SwinTransformer(SIDE, num_classes=CLASS_COUNT, **options))


def make_torchvision_swin():
    return randomize_weights(
        torchvision.models.SwinTransformer([4, 4], 2, [1, 1], [1, 2], [4, 4], num_classes=CLASS_COUNT)
    )


def make_timm_convnext():
    return randomize_weights(timm.models.ConvNeXt(num_classes=CLASS_COUNT, depths=(1, 1, 1, 1), dims=(4, 4, 4, 8)))


def make_timm_resnet():
    blocks = timm.models.resnet.BasicBlock
    return timm.models.ResNet(blocks, (1, 1, 1, 1), CLASS_COUNT, channels=(4, 4, 8, 8), zero_init_last=False).eval()


def make_torchvision_mobilenet():
    settings = [[1, 8, 1, 2], [1, 8, 1, 2]]
    return randomize_weights(torchvision.models.MobileNetV2(CLASS_COUNT, inverted_residual_setting=settings))


#: A model, its last feature map, that map's channel axis, its grid, and the image size.
FEATURE_MAP_CASES = [
    (make_transformers_resnet, "resnet.encoder.stages.1", 1, (4, 6), (32, 48)),
    (make_timm_resnet, "layer4", 1, (3, 2), (96, 64)),
    (make_timm_convnext, "stages", 1, (2, 3), (64, 96)),
    (make_torchvision_mobilenet, "features", 1, (4, 4), (SIDE, SIDE)),
    (make_transformers_swin, "swin.layernorm", -1, (4, 4), (SIDE, SIDE)),
    (make_timm_swin, "norm", -1, (4, 4), (SIDE, SIDE)),
    (make_torchvision_swin, "norm", -1, (4, 4), (SIDE, SIDE)),
    (lambda: make_timm_vit(global_pool="avg"), "blocks", -1, (4, 4), (SIDE, SIDE)),
]


@pytest.mark.parametrize(("make_model", "layer", "channel_axis", "grid", "size"), FEATURE_MAP_CASES)
def test_last_feature_map_matches_captum(make_model, layer, channel_axis, grid, size):
    model = make_model()
    images = make_images(*size)
    explanation = uig.Explainer(model)(images, target=1)

    method = LayerIntegratedGradients(lambda x: center_logits(model(x)), model.get_submodule(layer))
    by_position = (
        method.attribute(images, blur_images(images), target=1, n_steps=16).detach().sum(channel_axis).flatten(1)
    )
    expected = by_position[:, -grid[0] * grid[1] :].reshape(-1, *grid).numpy()
    assert explanation.values.shape == (2, *size)
    assert_close(explanation.values, spread_over_pixels(expected, images), 0.01)
    with torch.no_grad():
        assert_close(explanation.base_values, center_logits(model(blur_images(images)))[:, 1].numpy(), 1e-4)
        totals = explanation.base_values + explanation.values.sum(axis=(1, 2))
        assert_close(totals, center_logits(model(images))[:, 1].numpy(), 0.01)


def build_gate_mask(gates, prefix_count):
    return build_log_gate_mask(gates.log(), prefix_count)


def build_log_gate_mask(log_gates, prefix_count):
    log_gates = nn.functional.pad(log_gates, (prefix_count, 0))
    return torch.where(torch.eye(log_gates.shape[1], dtype=torch.bool), 0.0, log_gates[:, None, None, :])


def run_timm_with_gates(model, images, gates):
    return model(images, attn_mask=build_gate_mask(gates, model.num_prefix_tokens))


def run_transformers_with_gates(model, images, gates):
    return model(images, attention_mask=build_gate_mask(gates, 1))


def run_torchvision_with_gates(model, images, gates):
    mask = build_gate_mask(gates, 1)[:, 0].repeat_interleave(2, 0)
    handles = [
        layer.self_attention.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attn_mask": mask}), with_kwargs=True
        )
        for layer in model.encoder.layers
    ]
    outputs = model(images)
    for handle in handles:
        handle.remove()
    return outputs


@pytest.mark.parametrize(
    ("make_model", "run_with_gates"),
    [
        (make_timm_vit, run_timm_with_gates),
        (lambda: make_timm_vit(reg_tokens=2), run_timm_with_gates),
        (make_vit_that_reads_patches, run_timm_with_gates),
        (make_transformers_vit, run_transformers_with_gates),
        (lambda: make_transformers_vit("eager"), run_transformers_with_gates),
        (make_torchvision_vit, run_torchvision_with_gates),
    ],
)
def test_gated_patches_match_an_autograd_loop(make_model, run_with_gates):
    model = make_model()
    images = make_images()
    explanation = uig.Explainer(model)(images, target=[1, 3])
    assert "attention gates" in explanation.method

    nodes, weights = np.polynomial.legendre.leggauss(96)
    times = torch.tensor((nodes + 1) / 2).float()
    for row, target in enumerate([1, 3]):
        gates = (times**3)[:, None].repeat(1, 16).requires_grad_()
        outputs = center_logits(run_with_gates(model, images[row].expand(len(gates), -1, -1, -1), gates))
        (gradients,) = torch.autograd.grad(outputs[:, target].sum(), gates)
        expected = (weights / 2 * 3 * times.numpy() ** 2) @ gradients.numpy()
        assert_close(sum_cells(explanation.values, 4, 4)[row].ravel(), expected, 0.03)
        closed = center_logits(run_with_gates(model, images[[row]], torch.full((1, 16), 1e-30)))[0, target].item()
        assert explanation.base_values[row] == pytest.approx(closed, abs=1e-4)
    totals = explanation.base_values + explanation.values.sum(axis=(1, 2)) + explanation.completeness_error
    np.testing.assert_allclose(totals, center_logits(model(images))[[0, 1], [1, 3]].detach(), atol=1e-4)


def test_last_block_runs_only_at_the_class_token_on_the_path():
    model = make_timm_vit()
    outputs = []
    model.blocks[-1].mlp.register_forward_hook(lambda *call: outputs.append(call[2]))
    uig.Explainer(model)(make_images(count=1))
    assert outputs[-1][:, 0].all()
    assert not outputs[-1][:, 1:].any()


def test_layers_before_the_feature_map_run_only_in_trial_passes_and_the_check():
    model = make_timm_resnet()
    batch_sizes = []
    model.conv1.register_forward_hook(lambda *call: batch_sizes.append(len(call[2])))
    uig.Explainer(model)(make_images(64, 64, count=1))
    assert sum(batch_sizes) == 5  # Finding the layer, the trial passes on one row and two, and the plain call.


def test_pixels_outside_all_patches_get_zero():
    model = randomize_weights(timm.models.VisionTransformer(35, 8, num_classes=3, embed_dim=8, depth=1, num_heads=1))
    values = uig.Explainer(model)(make_images(35, 35)).values
    assert values[:, :32, :32].all()
    assert not values[:, 32:].any()
    assert not values[:, :, 32:].any()


@pytest.mark.parametrize("make_model", [make_timm_resnet, make_timm_vit])
def test_rows_are_independent_and_default_to_the_predicted_class(make_model):
    model = make_model()
    images = make_images(*[64 if make_model is make_timm_resnet else SIDE] * 2, count=3)
    explainer = uig.Explainer(model)
    explanation = explainer(images)
    predicted = model(images).argmax(1).tolist()
    assert explanation.output_names == list(map(str, predicted))
    assert_close(explainer(images[2], target=predicted[2]).values[0], explanation.values[2], 1e-3)
    assert not any("_call_impl" in vars(module) for module in model.modules())


@pytest.mark.parametrize("make_model", [make_transformers_resnet, make_transformers_vit])
def test_pipeline_explains_its_probability_and_overlays_the_photo(make_model, tmp_path):
    processor = transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE})
    classifier = transformers.pipeline("image-classification", make_model(), image_processor=processor, device="cpu")
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)) for _ in range(2)]
    explanation = uig.Explainer(classifier, output_scale="probability")(photos)

    best = [predictions[0] for predictions in classifier(photos)]
    assert explanation.output_names == [prediction["label"] for prediction in best]
    totals = explanation.base_values + explanation.values.sum(axis=(1, 2)) + explanation.completeness_error
    np.testing.assert_allclose(totals, [prediction["score"] for prediction in best], atol=1e-5)

    uig.concat([explanation[1:], explanation[:1]]).save(tmp_path / "maps.uig")
    converted = uig.load_explanation(tmp_path / "maps.uig").to_shap()
    np.testing.assert_allclose(converted.data[::-1], np.array(photos) / 255, atol=1e-6)
    np.testing.assert_allclose(converted.values.sum(axis=-1)[::-1], explanation.values, atol=1e-12)


def make_plain_network():
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Conv2d(4, 6, 3, 2, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 1))


def test_attribute_after_selects_the_layer_of_any_module():
    model = make_plain_network()
    images = make_images()
    explanation = uig.Explainer(model, attribute_after="1")(images)
    expected = LayerIntegratedGradients(model, model[1]).attribute(images, blur_images(images)).detach().sum(1).numpy()
    assert explanation.attribute_after == "1"
    assert_close(explanation.values, spread_over_pixels(expected, images), 1e-3)


def test_class_token_at_a_named_layer_is_spread_over_the_image():
    model = make_timm_vit()
    images = make_images()
    explanation = uig.Explainer(model, attribute_after="blocks.0", n_steps=32)(images, target=0)
    method = LayerIntegratedGradients(lambda x: center_logits(model(x)), model.blocks[0])
    tokens = method.attribute(images, blur_images(images), target=0, n_steps=32).detach().sum(-1).numpy()
    expected = spread_over_pixels(tokens[:, 1:].reshape(2, 4, 4), images) + tokens[:, :1, None] / SIDE**2
    assert_close(explanation.values, expected, 1e-3)


def test_constant_image_gets_zeros():
    values = uig.Explainer(make_timm_resnet())(torch.zeros(1, 3, 64, 64)).values
    np.testing.assert_array_equal(values, 0)


def test_text_attention_of_equal_length_is_not_gated():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 8},
        vision_config=sizes | {"image_size": SIDE, "patch_size": 16},
    )
    model = transformers.CLIPModel(config).eval()
    ids = torch.tensor([[0, 3, 4, 5, 8]])
    wrapped = uig.TorchModel(model, call_kwargs={"input_ids": ids}, output=lambda out: out.logits_per_image)
    images = make_images()
    explanation = uig.Explainer(wrapped)({"pixel_values": images})

    def mask_patches(_, args, kwargs):
        return args, kwargs | {"attention_mask": build_gate_mask(torch.full((2, 4), 1e-30), 1)}

    model.vision_model.encoder.layers[0].self_attn.register_forward_pre_hook(mask_patches, with_kwargs=True)
    np.testing.assert_allclose(explanation.base_values, model(ids, images).logits_per_image[:, 0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("make_model", "options", "X", "message"),
    [
        (make_plain_network, {}, make_images(), "background is None.*attribute_after"),
        (make_plain_network, {"attribute_after": "5"}, make_images(), "attribute_after='5'.*no feature map"),
        (make_plain_network, {"attribute_after": "1"}, np.zeros((2, 3)), r"X has shape \(2, 3\)"),
        (make_timm_resnet, {}, make_images().permute(0, 2, 3, 1), r"expected \(channels, height, width\)"),
        (make_timm_resnet, {"paired": True}, make_images(), "paired requires a background"),
    ],
)
def test_invalid_input_raises(make_model, options, X, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(make_model(), **options)(X)


@pytest.mark.parametrize("make_model", [make_transformers_resnet, make_timm_vit])
def test_deletion_curve_blurs_pixels_or_closes_gates(make_model):
    model = make_model()
    image = make_images(count=1)
    explainer = uig.Explainer(model)
    explanation = explainer(image)
    curve = explainer.compute_deletion_curve(image, explanation, fractions=[0.25])

    # The pixels of a patch have equal values, and ties are deleted in index order.
    ranks = (-explanation.values).ravel().argsort(kind="stable").argsort()
    is_deleted = torch.tensor(ranks < SIDE**2 / 4).view(1, SIDE, SIDE)
    if make_model is make_timm_vit:
        outputs = run_timm_with_gates(model, image, torch.where(is_deleted[:, ::8, ::8].flatten(1), 1e-30, 1.0))
    else:
        outputs = model(torch.where(is_deleted, blur_images(image), image))
    expected = center_logits(outputs)[0, center_logits(model(image)).argmax()].item()
    assert curve.loc[curve["order"] == "largest", "output"].item() == pytest.approx(expected, abs=1e-4)


def test_result_names_the_selected_layer():
    assert uig.Explainer(make_timm_resnet())(make_images(64, 64)).attribute_after == "layer4"
    assert uig.Explainer(make_timm_vit())(make_images()).attribute_after is None
