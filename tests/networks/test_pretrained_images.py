"""ResNet-50 on a real photo, reduced in size."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from scipy.ndimage import gaussian_filter
from skimage import data, transform
from transformers import AutoModelForImageClassification

import unifiedig as uig
from tests.cases.networks import assert_close

MEAN, SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PHOTO = np.moveaxis((transform.resize(data.chelsea()[:, 75:375], (64, 64)) - MEAN) / SPREAD, 2, 0)[None]


@pytest.fixture(scope="module")
def resnet():
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def test_default_call_is_silent_and_near_a_long_run_of_captum(resnet):
    blurred = gaussian_filter(PHOTO, (0, 0, 4, 4))
    explanation = uig.Explainer(resnet, blurred[0])(PHOTO, target="predicted")
    photo, baseline = (torch.tensor(image, dtype=torch.float32) for image in (PHOTO, blurred))
    best = int(resnet(photo).logits.argmax())
    assert explanation.output_names == [resnet.config.id2label[best]]

    def centered_score(x):
        logits = resnet(x).logits
        return logits[:, best] - logits.mean(1)

    truth = IntegratedGradients(centered_score).attribute(photo, baseline, n_steps=160, internal_batch_size=32)
    assert_close(explanation.values, truth.numpy(), 0.08)


def test_oversized_result_error_suggests_target(resnet):
    with pytest.raises(MemoryError, match="target='predicted'"):
        uig.Explainer(resnet, 0)(np.broadcast_to(PHOTO.astype(np.float32), (5000, 3, 64, 64)))
