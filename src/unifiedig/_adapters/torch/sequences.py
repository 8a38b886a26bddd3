"""Handling of padded sequences, where torch's behavior depends on the batch or on gradient mode."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from unifiedig._adapters.torch.device import to_numpy
from unifiedig._networks.contract import UnsortedBatchError

FAST_PATH_MISMATCH = (
    "Under torch.no_grad() this model gives another output than with gradients, because its TransformerEncoder then "
    "takes a batch-dependent fast path that skips padding. Set use_nested_tensor = False on the encoder, so "
    "that inference matches training."
)


def check_packing_arguments(sequences: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[Any, ...]:
    """Return the arguments for ``pack_padded_sequence``, which requires sorted `lengths` on the CPU."""
    lengths = lengths.cpu()
    if (lengths.diff() > 0).any():
        raise UnsortedBatchError(to_numpy(lengths.argsort(descending=True, stable=True)))
    return sequences, lengths, batch_first


def find_encoders(modules: Iterable[nn.Module]) -> list[nn.TransformerEncoder]:
    return [module for module in modules if isinstance(module, nn.TransformerEncoder)]


def zero_padded_outputs(encoder: nn.TransformerEncoder, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Zero the outputs at trailing padding, as the encoder's inference fast path does. This is a forward hook."""
    if type(encoder).forward is not nn.TransformerEncoder.forward:
        return None
    arguments = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
    padding = arguments.get("src_key_padding_mask")
    has_fast_path = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    applies = arguments.get("mask") is None and output.ndim == 3
    if padding is None or not has_fast_path or not applies or torch.is_autocast_enabled():
        return None
    is_padding = padding.bool()
    only_at_end = (is_padding[:, 1:] >= is_padding[:, :-1]).all(dim=1, keepdim=True)
    zeros = torch.zeros_like(output)
    return torch.where((is_padding & only_at_end)[..., None], encoder.norm(zeros) if encoder.norm else zeros, output)
