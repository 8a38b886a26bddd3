"""Locates the user's texts among the tokens of a chat with images, for which a processor gives no offsets."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from tokenizers.decoders import DecodeStream

from unifiedig._adapters.transformers.pipelines import PipelineOptions
from unifiedig._adapters.transformers.tokenization import Tokenizer, create_spans
from unifiedig._networks.text import EncodedText
from unifiedig._networks.text_spans import TextSource
from unifiedig._networks.tokens import INPUT_IDS

#: Replaces the text with this index, to show what the template adds. Any tokenizer can represent it.
_PLACEHOLDER = "qzxtext{}qzx"
_PLACEHOLDER_PATTERN = re.compile(_PLACEHOLDER.format(r"(\d+)"))

type Chat = list[Mapping[str, Any]]


def read_chats(X: Any) -> list[Chat]:
    """Return X, which is one chat or several, as a list of chats."""
    rows = list(X) if isinstance(X, list | tuple | pd.Series) and len(X) else [X]
    rows = [rows] if isinstance(rows[0], Mapping) else rows
    for row, chat in enumerate(rows):
        if not isinstance(chat, list | tuple) or not chat or not all(map(_is_message, chat)):
            raise ValueError(
                f"Row {row} of X is {chat!r:.60}; expected a chat, such as [{{'role': 'user', 'content': "
                "[{'type': 'image', 'image': photo}, {'type': 'text', 'text': question}]}]."
            )
    return [list(chat) for chat in rows]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or "role" not in message:
        return False
    content = message.get("content")
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(p, Mapping) for p in content))


def _list_texts(chat: Chat) -> list[str]:
    contents = [message["content"] for message in chat]
    parts = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return [part["text"] for content in parts for part in content if part.get("type") == "text"]


def preprocess_chat(pipeline: Any, chat: Chat, texts: Iterator[str] | None = None) -> dict[str, Any]:
    """Return the pipeline's model inputs for a copy of `chat`, with its texts replaced by `texts` if there are any."""
    from transformers.pipelines.image_text_to_text import Chat as PipelineChat

    replacements = iter(_list_texts(chat)) if texts is None else texts

    def copy_content(content: Any) -> Any:
        if isinstance(content, str):
            return next(replacements)
        return [{**part, "text": next(replacements)} if part.get("type") == "text" else dict(part) for part in content]

    messages = [{**message, "content": copy_content(message["content"])} for message in chat]
    inputs = pipeline.preprocess(PipelineChat(messages), **pipeline._preprocess_params).to(pipeline.device)
    return {name: value for name, value in inputs.items() if name != "text"}


def locate_texts(pipeline: Any, row: int, chat: Chat, ids: list[int]) -> EncodedText:
    """Describe the tokens `ids` of `chat`. Those outside its texts are fixed; each text is one segment."""
    backend = pipeline.processor.tokenizer
    pieces = _decode_pieces(backend, ids)
    rendered = "".join(pieces)
    marked_ids = preprocess_chat(pipeline, chat, map(_PLACEHOLDER.format, count()))[INPUT_IDS][0].tolist()
    parts = _PLACEHOLDER_PATTERN.split("".join(_decode_pieces(backend, marked_ids)))
    match = re.fullmatch("(.*?)".join(map(re.escape, parts[::2])), rendered, re.DOTALL)
    segments = list(map(int, parts[1::2]))
    if match is None or len(set(segments)) < len(segments):
        raise ValueError(
            f"The chat template rewrites or repeats a text in row {row} of X, so its tokens cannot be located. Remove "
            "any empty text, and any whitespace around a text."
        )

    # A template may omit or trim a text, and a tokenizer may normalize it.
    strings = _list_texts(chat)
    regions = [(0, 0, 0)] * len(strings)
    for group, segment in enumerate(segments, start=1):
        if match[group] not in strings[segment]:
            strings[segment] = match[group]
        regions[segment] = *match.span(group), strings[segment].find(match[group])

    # A token that holds part of a character has an empty piece, and shares the first character of the next piece.
    lengths = np.array([len(piece) for piece in pieces])
    starts = lengths.cumsum() - lengths
    offsets = list(zip(starts.tolist(), (starts + lengths.clip(min=1)).tolist(), strict=True))
    is_text = [any(start < last and first < end for first, last, _ in regions) for start, end in offsets]
    spans = create_spans([rendered], [0 if flag else None for flag in is_text], offsets, [None] * len(ids))
    tokens = backend.convert_ids_to_tokens(ids)
    encoded = EncodedText(
        {INPUT_IDS: np.array(ids)}, ~np.array(is_text), tokens, pieces, spans, TextSource((*strings,))
    )
    tokenizer = Tokenizer(backend, pipeline.model, PipelineOptions())
    return tokenizer.fix_special_tokens(tokenizer.fix_tokens_outside(encoded, regions))


def _decode_pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """Return the text that each token adds to the decoded string."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(f"A {type(tokenizer).__name__} cannot decode token by token; load a fast tokenizer.")
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token_id) or "" for token_id in ids]
