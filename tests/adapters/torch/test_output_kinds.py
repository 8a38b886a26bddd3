"""The kind of a torch model's outputs when it declares none, and the ways to declare one."""

import warnings

import numpy as np
import pytest
import timm
import torch
import torchvision
from captum.attr import IntegratedGradients
from torch import nn

import unifiedig as uig
from tests.cases.networks import BACKGROUND, Custom, X, assert_close, build_mlp, compute_oracle, make_opaque
from tests.oracle import center_scores

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def compute_raw_values(output_count=3):
    return compute_oracle(build_mlp(outputs=output_count), then=np.asarray)


@pytest.mark.parametrize("options", [{}, {"n_baselines": 2}])
def test_undeclared_vector_warns_once_at_the_call(options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        explanation = uig.Explainer(build_mlp(outputs=3), BACKGROUND, **options)(X)
    (warning,) = [warning for warning in caught if "output_kind" in str(warning.message)]
    assert (warning.category, warning.filename) == (UserWarning, __file__)
    assert explanation.output_scale == "centered_score"


@pytest.mark.parametrize("wrap", [lambda model: model, make_opaque])
@pytest.mark.parametrize("output_count", [2, 3])
def test_integer_target_is_explained_as_returned(wrap, output_count):
    model = build_mlp(outputs=output_count)
    explainer = uig.Explainer(wrap(model), BACKGROUND)
    explanation = explainer(X, target=1)
    assert explanation.output_scale == "prediction"
    assert_close(explanation.values, compute_raw_values(output_count)[..., 1])
    assert_close(explanation.base_values, model(torch.tensor(BACKGROUND))[:, 1].mean().detach().numpy().repeat(3))
    assert_close(explainer(X, target=[0, 1, 0]).values, compute_raw_values(output_count)[range(3), :, [0, 1, 0]])


def test_named_target_does_not_declare_the_kind():
    model = uig.TorchModel(build_mlp(outputs=3), output_names=["a", "b", "c"])
    with pytest.warns(UserWarning, match="output_kind"):
        values = uig.Explainer(model, BACKGROUND)(X, target="b").values
    assert_close(values, compute_oracle(build_mlp(outputs=3), then=center_scores)[..., 1])


def test_targets_may_be_a_tensor():
    values = uig.Explainer(build_mlp(outputs=3), BACKGROUND)(X, target=torch.tensor([2, 0, 1])).values
    assert_close(values, compute_raw_values()[range(3), :, [2, 0, 1]])


@pytest.mark.parametrize("output", [None, lambda out: out[:, :]])
def test_predicted_target_implies_classifier(output):
    model = build_mlp(outputs=3)
    predicted = model(torch.tensor(X)).argmax(1).numpy()
    explanation = uig.Explainer(uig.TorchModel(model, output=output), BACKGROUND)(X, target="predicted")
    assert_close(explanation.values, compute_oracle(model, then=center_scores)[range(3), :, predicted])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (build_mlp(nn.Softmax(1), outputs=3), {}),
        (Custom(lambda x, inner: {"logits": inner(x)}, build_mlp(outputs=3)), {}),
        (build_mlp(outputs=3), {"output_kind": "classification"}),
        (uig.TorchModel(build_mlp(outputs=3), output=torch.clone), {"output_kind": "classification"}),
    ],
)
def test_declared_classifier_is_centered_without_warning(model, options):
    explainer = uig.Explainer(model, BACKGROUND, **options)
    expected = compute_oracle(build_mlp(outputs=3), then=center_scores)
    assert_close(explainer(X).values, expected)
    assert_close(explainer(X, target=2).values, expected[..., 2])


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.clone, lambda scores: scores.softmax(1)])
def test_selected_tensor_is_explained_as_returned(activation):
    explanation = uig.Explainer(uig.TorchModel(build_mlp(outputs=3), output=activation), BACKGROUND)(X)
    assert explanation.output_scale == "prediction"
    assert_close(explanation.values, compute_oracle(build_mlp(Custom(activation), outputs=3), then=np.asarray))


@pytest.mark.parametrize("last", [[], [nn.Sigmoid()]])
def test_multilabel_declares_independent_logits(last):
    model = build_mlp(*last, outputs=2)
    explanation = uig.Explainer(model, BACKGROUND, output_kind="multilabel")(X)
    assert explanation.output_scale == "margin"
    assert_close(explanation.values, compute_raw_values(2))
    probabilities = uig.Explainer(model, BACKGROUND, output_kind="multilabel", output_scale="probability")(X)
    assert_close(probabilities.values, compute_oracle(build_mlp(nn.Sigmoid(), outputs=2), then=np.asarray))


def test_multilabel_rejects_a_final_softmax():
    with pytest.raises(ValueError, match=r"output_kind='multilabel'.*ends in a softmax"):
        uig.Explainer(build_mlp(nn.Softmax(1), outputs=3), BACKGROUND, output_kind="multilabel")(X)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: timm.create_model("test_vit", img_size=16, patch_size=8, depth=1, num_classes=3),
        lambda: torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8, num_classes=3),
    ],
    ids=["timm", "torchvision"],
)
def test_image_classifiers_are_declared_by_type(build_model):
    torch.manual_seed(0)
    model = build_model().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    images, baseline = torch.randn(2, 1, 3, 16, 16)

    def compute_centered_score(images):
        scores = model(images)
        return scores[:, 1] - scores.mean(1)

    expected = IntegratedGradients(compute_centered_score).attribute(images, baseline).detach().numpy()
    explainer = uig.Explainer(model, baseline)
    assert explainer(images).output_scale == "centered_score"
    assert_close(explainer(images, target=1).values, expected, 1e-3)


def test_detector_hint_explains_the_best_score():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.Tanh())
    backbone.out_channels = [4]
    anchors = torchvision.models.detection.anchor_utils.DefaultBoxGenerator([[2]])
    model = torchvision.models.detection.ssd.SSD(backbone, anchors, (16, 16), num_classes=3).eval()
    images = torch.rand(2, 3, 16, 16)
    with pytest.raises(ValueError, match="list of detections") as error:
        uig.Explainer(model, 0.5)(images)

    hint = str(error.value).partition(" pass ")[2].rstrip(".")
    explanation = uig.Explainer(eval(hint, {"unifiedig": uig, "torch": torch, "model": model}), 0.5)(images)
    expected = [detections["scores"].max().item() for detections in model(images)]
    np.testing.assert_allclose(explanation.base_values + explanation.values.sum(axis=(1, 2, 3)), expected, atol=0.02)
