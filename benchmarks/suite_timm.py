"""timm's image models. Errors are relative L1 distances from a run with many more nodes.

It needs ``pip install timm``, which brings torchvision, so `make bench` runs it only when SUITES names it.
"""

import timm
import torch
from captum.attr import IntegratedGradients
from skimage import data, transform

import unifiedig as uig
from benchmarks.harness import ResultRow
from benchmarks.suite_pretrained import compute_error, measure_once

MODELS = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SIDE = 224
REFERENCE_STEPS = 300


def benchmark_model(name):
    model = timm.create_model(name, pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    photos = [torch.tensor(transform.resize(photo, (SIDE, SIDE))) for photo in (data.chelsea(), data.coffee())]
    images = (torch.stack(photos).float().permute(0, 3, 1, 2).contiguous() - mean) / std
    black = (-mean / std).expand(3, SIDE, SIDE)

    def compute_centered_logits(x):
        logits = model(x)
        return logits - logits.mean(1, keepdim=True)

    def run_captum(images):
        method = IntegratedGradients(compute_centered_logits)
        return [
            method.attribute(x, black[None], compute_centered_logits(x).argmax()).numpy()[0] for x in images.split(1)
        ]

    uig_result = measure_once(lambda images: uig.Explainer(model, black)(images, target="predicted").values, images)
    peer_result = measure_once(run_captum, images)
    reference = uig.Explainer(model, black, n_steps=REFERENCE_STEPS)(images, target="predicted").values
    uig_error = compute_error(uig_result.result, reference)
    note = f"error {uig_error:.1%}, Captum's {compute_error(peer_result.result, reference):.1%}"
    return ResultRow(
        f"{name}; 2 photos of {SIDE} px, black baseline", uig_result.seconds, {"Captum": peer_result.seconds}, note
    )


def run_suite():
    torch.set_num_threads(1)
    yield from map(benchmark_model, MODELS)
