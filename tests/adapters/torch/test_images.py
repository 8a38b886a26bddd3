"""Convolutions and named layers."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import unifiedig as uig
from tests.cases.networks import Custom, X, assert_close


def build_cnn():
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2)]
    model = nn.Sequential(*features, Custom(lambda x: x.view(len(x), -1)), nn.Linear(16, 3))
    model(torch.randn(8, 3, 8, 8))
    return model.eval()


IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_images_match_captum_for_every_form_of_background():
    model = build_cnn()
    expected = IntegratedGradients(model)
    for background in (0, IMAGES.mean(0), IMAGES[0, :, :1, :1], IMAGES.flip(3)):
        baselines = (background + 0 * IMAGES)[: 2 if np.ndim(background) == 4 else 1]
        truth = np.mean([expected.attribute(IMAGES, b[None], 1, n_steps=600).detach() for b in baselines], axis=0)
        assert_close(uig.Explainer(model, background)(IMAGES, target=1).values, truth, 1e-2)
    assert_close(
        uig.Explainer(model, IMAGES.flip(3), output_kind="regression")(IMAGES[0]).values[..., 1], truth[:1], 1e-2
    )
    assert uig.Explainer(model, 0, output_kind="classification")(IMAGES[0]).values.shape == (1, 3, 8, 8, 3)


@pytest.mark.parametrize("layer", ["0", "1", "4"])
def test_attribute_after_matches_captums_layer_attribution(layer):
    model, plain = build_cnn(), build_cnn()
    plain[2].inplace = False
    expected = LayerIntegratedGradients(plain, plain[int(layer)]).attribute(IMAGES, 0, 2, n_steps=9)
    explanation = uig.Explainer(model, 0, attribute_after=layer, n_steps=9, check_completeness=False)(IMAGES, target=2)
    assert_close(explanation.values, expected.detach().numpy(), 1e-5)
    assert_close(explanation.data, plain[: int(layer) + 1](IMAGES).detach().numpy(), 1e-5)


def test_skip_connection_around_layer_is_in_base_values():
    model = Custom(lambda x, inner: (inner(x) ** 2 + x).sum(1), nn.Tanh())
    explanation = uig.Explainer(model, 0, attribute_after="layers.0")(X)
    assert_close(explanation.values, np.tanh(X) ** 2)
    assert_close(explanation.base_values, X.sum(axis=1))


def test_attribute_after_must_name_a_layer_that_runs_once():
    with pytest.raises(ValueError, match=r"'conv' is not in.*'0', '1'"):
        uig.Explainer(build_cnn(), 0, attribute_after="conv")
    with pytest.raises(ValueError, match="runs 2 times"):
        uig.Explainer(Custom(lambda x, a: a(a(x)), nn.Linear(4, 4)), 0, attribute_after="layers.0")(X)


def test_result_too_large_for_memory_points_to_target():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3000))
    with pytest.raises(MemoryError, match="target"):
        uig.Explainer(model, 0, output_kind="classification")(np.ones((400, 3, 224, 224), np.uint8))


def build_wide_network(forward):
    torch.manual_seed(0)
    return Custom(forward, nn.Conv2d(3, 128, 3, stride=2), nn.Conv2d(128, 128, 1), nn.Linear(1152, 64)).eval()


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, a, b, c: c(b(a(x).relu_()).tanh_().view(len(x), -1)).mul_(2).relu().sum(1),
        lambda x, a, b, c: c(b(a(x)).sin().view_as(x.new_empty(len(x), 1152))).tanh().sum(1),
        lambda x, a, b, c: nn.functional.conv2d(a(x.repeat(1, 1, 2, 2)), b.weight, None, (2, 3), (0, 0))[:, 0, -1, -1],
        lambda x, a, b, c: checkpoint(lambda x: c(b(a(x)).sin().flatten(1)), x, use_reentrant=False).sum(1),
        lambda x, a, b, c: nn.functional.linear(x.flatten(1).repeat(1, 6), c.weight * 2).tanh().sum(1),
    ],
)
def test_views_writes_in_place_and_checkpoints_match_captum(forward):
    model = build_wide_network(forward)
    expected = IntegratedGradients(model).attribute(IMAGES, n_steps=9).numpy()
    assert_close(uig.Explainer(model, 0, n_steps=9, check_completeness=False)(IMAGES).values, expected, 1e-5)
    assert all(weight.grad is None and weight.is_contiguous() for weight in model.parameters())


def test_channels_may_come_last():
    model = build_cnn()
    first = uig.Explainer(model, 0)(IMAGES, target=0).values
    turned = Custom(lambda x, inner: inner(x.permute(0, 3, 1, 2).contiguous()), model)
    last = uig.Explainer(turned, 0)(IMAGES.permute(0, 2, 3, 1), target=0).values
    assert_close(last, first.transpose(0, 2, 3, 1), 5e-3)


def test_write_through_a_view_of_a_convolution_is_kept():
    def forward(x, convolve):
        maps = convolve(x)
        maps.view(len(x), -1)[:, :100] = 0
        return maps.tanh().sum((1, 2, 3))

    model = Custom(forward, nn.Conv2d(3, 4, 3))
    assert_close(uig.Explainer(model, 0)(IMAGES).values, IntegratedGradients(model).attribute(IMAGES).numpy(), 1e-4)
