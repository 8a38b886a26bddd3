"""Describes the attention gates of a text model, without importing torch."""

from pkgutil import resolve_name
from typing import Any

from unifiedig._adapters.transformers.architecture import count_virtual_tokens, find_pretrained_model
from unifiedig._networks.contract import Network
from unifiedig._networks.gated_text import TOKEN_BACKGROUND_HINT, GateSettings, Gating


def create_gating(model: Any, tokenizer: Any, *, fills_masks: bool = False) -> Gating:
    """Return the `Gating` of the networks that run `model`, a module or a function."""
    pretrained = find_pretrained_model(model)
    has_decoder = pretrained is not None and pretrained.config.is_encoder_decoder
    # Unless it generates, an encoder-decoder passes its decoder the text, one position late.
    decoder_shift = 1 if has_decoder and (fills_masks or not pretrained.can_generate()) else None
    offset = count_virtual_tokens(model)

    def install_gates(network: Network, settings: GateSettings) -> None:
        if not hasattr(network, "call_context"):
            raise ValueError(f"background is None, but attention gates need a torch model. {TOKEN_BACKGROUND_HINT}")
        network.call_context = resolve_name(f"{__package__}.gated_call:GatedCall")(offset, decoder_shift, settings)

    # An unknown token stands for text, unless it also marks a boundary, as in GPT-2.
    text_ids = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    special_ids = sorted(set(tokenizer.all_special_ids) - text_ids)
    return Gating(install_gates, special_ids, decoder_shift or 0)
