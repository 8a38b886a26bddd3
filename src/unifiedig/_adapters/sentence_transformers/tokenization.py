"""Locates, in the user's strings, the tokens that a model's own preprocessing produces."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from unifiedig._adapters.sentence_transformers.public_calls import Features, ModelInput, PublicCall, record_model_input
from unifiedig._adapters.transformers.tokenization import Tokenizer, replace_surrogates, select_tokens
from unifiedig._ir import Array
from unifiedig._networks.contract import Inputs
from unifiedig._networks.text import EncodedText
from unifiedig._networks.text_spans import TextSource
from unifiedig._networks.tokens import INPUT_IDS

#: They replace a row's strings while the chat template is located. Lowercase letters survive encoding and decoding.
_PLACEHOLDERS = "zqxjaqzx", "zqxjbqzx"


def encode_row(
    model: Any, call: PublicCall, tokenizer: Tokenizer, row: int, strings: tuple[str, ...]
) -> tuple[EncodedText, ModelInput]:
    """Tokenize row `row` of X as `call` does. The tokens of the prompt and of the template are fixed."""
    strings = tuple(map(replace_surrogates, strings))
    model_input = record_model_input(model, call, strings)
    inputs = _get_token_inputs(model_input.features)
    ids = inputs[INPUT_IDS]
    if not len(ids):
        raise ValueError(f"Row {row} of X has no tokens, so the model cannot run on it; leave it out.")

    if model_input.features.get("modality") == "message":
        template = _render_template(model, model_input, len(strings))
        candidates = [_truncate_like(text, ids) for text in _encode_in_template(tokenizer, template, strings)]
    else:
        text_kwargs = (getattr(model[0], "processing_kwargs", None) or {}).get("text", {})
        kwargs = {"truncation": "longest_first", **text_kwargs, "padding": False, "max_length": len(ids)}
        candidates = [tokenizer.encode_with_prefix(model_input.prompt, *strings, **kwargs)]

    for encoded in candidates:
        if np.array_equal(encoded.inputs[INPUT_IDS], ids):
            return encoded._replace(inputs=inputs, source=TextSource(strings, is_pair=len(strings) > 1)), model_input
    raise ValueError(
        f"For row {row} of X, the model's preprocess returns other token ids than its tokenizer does, so the tokens "
        "cannot be located in the text. Explain TorchModel(model, output=...) on the tensors from model.preprocess."
    )


def _get_token_inputs(features: Features) -> Inputs:
    """Return the network's inputs without padding, each of shape (tokens,)."""
    mask = features.get("attention_mask", torch.ones_like(features[INPUT_IDS]))
    tensors = {key: features[key] for key in (INPUT_IDS, "token_type_ids") if key in features}
    return {key: part[mask != 0].numpy() for key, part in (tensors | {"attention_mask": mask}).items()}


def _render_template(model: Any, model_input: ModelInput, string_count: int) -> str:
    """Return the text that a model with a chat template reads for a row of placeholders."""
    features = model.preprocess(
        [_PLACEHOLDERS if string_count > 1 else _PLACEHOLDERS[0]],
        prompt=model_input.prompt,
        processing_kwargs={"text": {"truncation": False}},
        **model_input.forward_kwargs,
    )
    return model.tokenizer.decode(_get_token_inputs(features)[INPUT_IDS], clean_up_tokenization_spaces=False)


def _encode_in_template(tokenizer: Tokenizer, template: str, strings: tuple[str, ...]) -> Iterator[EncodedText]:
    """Yield `template` with `strings` inserted: first unchanged, then stripped, as some templates do."""
    for contents in (strings, tuple(string.strip() for string in strings)):
        rendered = ""
        regions = [(0, 0, 0)] * len(strings)
        for part in re.split(f"({'|'.join(_PLACEHOLDERS)})", template):
            if part in _PLACEHOLDERS:
                segment = _PLACEHOLDERS.index(part)
                content = contents[segment]
                regions[segment] = len(rendered), len(rendered) + len(content), strings[segment].find(content)
                rendered += content
            else:
                rendered += part
        yield tokenizer.fix_tokens_outside(tokenizer.encode(rendered, add_special_tokens=False), regions)


def _truncate_like(encoded: EncodedText, ids: Array) -> EncodedText:
    """Shorten `encoded` to the length of `ids` where they first differ. The library keeps the template's suffix."""
    all_ids = encoded.inputs[INPUT_IDS]
    excess_count = len(all_ids) - len(ids)
    if excess_count <= 0:
        return encoded
    first_dropped = np.argmax(np.r_[all_ids[: len(ids)] != ids, True])
    positions = np.arange(len(all_ids))
    return select_tokens(encoded, (positions < first_dropped) | (positions >= first_dropped + excess_count))
