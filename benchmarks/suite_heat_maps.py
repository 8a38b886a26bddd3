"""Heat maps of timm's image models on 20 photos of 224 px.

A map's score is insertion minus deletion: the mean probability of the predicted class as pixels are restored to a
blurred copy in the map's order, minus its mean as they are blurred. Captum's default `IntegratedGradients` gives both
the time to compare with and the pixel attributions, summed over the channels.

The peers' scores do not depend on Unified IG, so ``HEAT_MAP_CACHE`` may name a directory that keeps them between runs.
"""

import os
from functools import cache

import joblib
import numpy as np
import timm
import torch
from captum.attr import IntegratedGradients
from matplotlib import cbook
from PIL import Image
from scipy.stats import sem
from skimage import data
from sklearn.datasets import load_sample_images
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

import unifiedig as uig
from benchmarks.harness import ResultRow, measure_call

#: The methods whose scores each model is compared with.
PEERS = {
    "resnet18.a1_in1k": ["Grad-CAM"],
    "resnet50.a1_in1k": ["Grad-CAM"],
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": ["attention rollout", "pixel IG"],
}
SIDE = 224
CURVE_POINTS = 13
BLUR_KERNEL_SIZE = 61
BLUR_SIGMA = 20.0
#: The number of photos that are also timed alone, alternating with Captum, whose time is the same for every photo.
TIMED_PHOTO_COUNT = 3
#: Captum's 50 nodes in one pass would take over 4 GB on ResNet-50.
CAPTUM_BATCH_SIZE = 10
SKIMAGE_PHOTOS = (
    "chelsea", "coffee", "rocket", "astronaut", "camera", "clock", "coins", "retina", "hubble_deep_field", "brick",
    "grass", "gravel", "moon", "immunohistochemistry", "page", "text",
)  # fmt: skip


def load_photos(config):
    """Return normalized center crops of the photos that scikit-image, scikit-learn and Matplotlib install."""
    arrays = [*load_sample_images().images, data.stereo_motorcycle()[0]]
    arrays += [np.array(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))]
    arrays += [getattr(data, name)() for name in SKIMAGE_PHOTOS]
    transform = timm.data.create_transform(SIDE, mean=config["mean"], std=config["std"], crop_pct=1.0)
    return torch.stack([transform(Image.fromarray(array).convert("RGB")) for array in arrays])


@torch.no_grad()
def score_map(model, photo, target, heat_map):
    blurred = gaussian_blur(photo, BLUR_KERNEL_SIZE, BLUR_SIGMA)
    heat_map = functional.interpolate(torch.as_tensor(heat_map).float()[None, None], SIDE, mode="bilinear")
    ranks = heat_map.flatten().argsort(descending=True, stable=True).argsort().view(1, 1, SIDE, SIDE) / SIDE**2
    # Both curves have the same two endpoints, which cancel.
    is_top = ranks < torch.linspace(0, 1, CURVE_POINTS)[1:-1].view(-1, 1, 1, 1)
    insertion = model(torch.where(is_top, photo, blurred)).softmax(1)[:, target]
    deletion = model(torch.where(is_top, blurred, photo)).softmax(1)[:, target]
    return (insertion - deletion).sum().item() / CURVE_POINTS


def compute_grad_cam(model, photo, target):
    features = model.forward_features(photo[None]).requires_grad_()
    gradients = torch.autograd.grad(model.forward_head(features)[0, target], features)[0]
    return (gradients.mean((2, 3), keepdim=True) * features).sum(1)[0].relu().detach()


@torch.no_grad()
def compute_attention_rollout(model, photo, target):
    """Multiply the layers' mean attention matrices, each averaged with the identity (Abnar and Zuidema, 2020)."""
    tokens = model.norm_pre(model._pos_embed(model.patch_embed(photo[None])))
    identity = torch.eye(tokens.shape[1])
    rollout = identity
    for block in model.blocks:
        attention = block.attn
        query, key, _ = attention.qkv(block.norm1(tokens))[0].unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        weights = (torch.einsum("qhd,khd->hqk", query, key) * attention.scale).softmax(-1)
        rollout = (weights.mean(0) + identity) / 2 @ rollout
        tokens = block(tokens)
    return rollout[0, model.num_prefix_tokens :].view(model.patch_embed.grid_size)


def compute_pixel_map(model, photo, target):
    values = IntegratedGradients(model).attribute(photo[None], target=target, internal_batch_size=CAPTUM_BATCH_SIZE)
    return values[0].sum(0)


PEER_METHODS = {
    "Grad-CAM": compute_grad_cam,
    "attention rollout": compute_attention_rollout,
    "pixel IG": compute_pixel_map,
}


@cache
def load_case(name):
    """Return the model `name`, the photos, and the class that it predicts for each."""
    model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
    photos = load_photos(model.pretrained_cfg)
    return model, photos, [model(photo[None]).argmax().item() for photo in photos]


@joblib.Memory(os.environ.get("HEAT_MAP_CACHE"), verbose=0).cache
def score_peer(name, peer):
    model, photos, targets = load_case(name)
    return [score_map(model, *row, PEER_METHODS[peer](model, *row)) for row in zip(photos, targets, strict=True)]


def format_comparison(peer, scores, peer_scores):
    """Format the peer's mean score, and the mean and standard error of the paired differences from it."""
    differences = np.subtract(scores, peer_scores)
    return f"{peer} {np.mean(peer_scores):.3f} (difference {differences.mean():+.3f} ± {sem(differences):.3f})"


def benchmark_model(name):
    model, photos, targets = load_case(name)

    def explain_photos(photos):
        return uig.Explainer(model)(photos)

    explain_photos(photos[0])
    timings = [
        (measure_call(explain_photos, photo)[0], measure_call(compute_pixel_map, model, photo, target)[0])
        for photo, target in zip(photos[:TIMED_PHOTO_COUNT], targets, strict=False)
    ]
    single_seconds, captum_seconds = np.mean(timings, axis=0)
    seconds, explanation = measure_call(explain_photos, photos)

    scores = [score_map(model, *row) for row in zip(photos, targets, explanation.values, strict=True)]
    comparisons = [format_comparison(peer, scores, score_peer(name, peer)) for peer in PEERS[name]]
    note = "; ".join([f"score {np.mean(scores):.3f}", *comparisons])
    yield ResultRow(f"{name}; per photo, of {len(photos)}", seconds / len(photos), {"Captum": captum_seconds}, note)
    yield ResultRow(f"{name}; one photo", single_seconds, {"Captum": captum_seconds})


def run_suite():
    torch.set_num_threads(1)
    for name in PEERS:
        yield from benchmark_model(name)
