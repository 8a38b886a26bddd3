"""Tensor operations on batches whose texts are padded on the right, so that each sample has its own positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unifiedig._networks.gated_text import ATTENTION_MASK
from unifiedig._networks.tokens import INPUT_IDS

#: Shape (k,) for all samples, or (n, k).
type Indices = Sequence[int] | torch.Tensor


def count_tokens(inputs: Mapping[Any, Any]) -> torch.Tensor:
    """Return each sample's number of tokens without padding, shape (n, 1)."""
    mask = inputs[ATTENTION_MASK] if ATTENTION_MASK in inputs else torch.ones_like(inputs[INPUT_IDS])
    return (mask > 0).sum(1, keepdim=True)


def append_tokens(inputs: Mapping[str, Any], suffix: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """Insert `suffix`, with arrays of shape (k,) or (n, k), between each sample's text and its padding."""
    suffix_length = suffix[INPUT_IDS].shape[-1]
    token_counts = count_tokens(inputs)
    positions = token_counts + torch.arange(suffix_length, device=token_counts.device)
    appended = {}
    for key, part in inputs.items():
        # The last column is padding, unless the suffix overwrites all of its copies.
        extended = torch.cat([part, part[:, -1:].expand(-1, suffix_length)], dim=1)
        appended[key] = extended.scatter(1, positions, torch.as_tensor(suffix[key]).to(part).expand_as(positions))
    return appended


def select_positions(states: torch.Tensor, positions: Indices) -> torch.Tensor:
    """Return shape (n, ..., k, size) from `states` (n, ..., positions, size). Negative positions count from the end."""
    indices = torch.atleast_2d(torch.as_tensor(positions, device=states.device)) % states.shape[-2]
    indices = indices.reshape(len(indices), *[1] * (states.ndim - 3), -1, 1)
    return states.take_along_dim(indices, dim=-2)
