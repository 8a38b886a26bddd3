"""Quadrature over the gates of a vision transformer's patches, against an autograd loop with many nodes."""

from functools import partial

import numpy as np
import torch
from scipy.integrate import simpson

import unifiedig as uig
from tests.adapters.torch.test_heat_maps import SIDE, build_log_gate_mask, center_logits, make_timm_vit

_IMAGE_COUNT = 8
_PATCH_SIDE = 8
_GRID_SIDE = SIDE // _PATCH_SIDE
#: The oracle's node count and lowest log gate, which both grow with the square of the attention scale, as scores do.
_ORACLE_NODE_COUNT = 150
_ORACLE_MIN_LOG_GATE = -20


def integrate_patch_gates(model, image, attention_scale):
    """Return the values of class 0 for each pixel, (height, width), by Simpson's rule in the log gate."""
    score_scale = attention_scale**2
    nodes = _ORACLE_MIN_LOG_GATE * score_scale * np.linspace(1, 0, _ORACLE_NODE_COUNT * score_scale) ** 2
    log_gates = torch.tensor(nodes).float()[:, None].repeat(1, _GRID_SIDE**2).requires_grad_()
    mask = build_log_gate_mask(log_gates, model.num_prefix_tokens)
    outputs = center_logits(model(image.expand(len(log_gates), -1, -1, -1), attn_mask=mask))
    (gradients,) = torch.autograd.grad(outputs[:, 0].sum(), log_gates)
    patch_values = simpson(gradients.numpy(), x=nodes, axis=0)
    return np.kron(patch_values.reshape(_GRID_SIDE, _GRID_SIDE), np.full((_PATCH_SIDE, _PATCH_SIDE), _PATCH_SIDE**-2))


def generate_patches(attention_scale, seed, baseline_count):
    """Gates have one baseline, so `baseline_count` only selects another model."""
    torch.manual_seed(100 * baseline_count + seed)
    model = make_timm_vit()
    for block in model.blocks:
        block.attn.qkv.weight.data *= attention_scale
    images = torch.randn(_IMAGE_COUNT, 3, SIDE, SIDE)
    expected = [integrate_patch_gates(model, image, attention_scale) for image in images]
    return uig.Explainer(model, check_completeness=False)(images, target=0), expected


GENERATORS = {"patch gates": partial(generate_patches, 1), "sharp patch gates": partial(generate_patches, 3)}
