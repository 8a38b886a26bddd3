"""From strings and chats to tokens, with each token's offsets in the text."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from unifiedig._adapters.transformers.architecture import get_max_length
from unifiedig._adapters.transformers.pipelines import PipelineOptions
from unifiedig._ir import Array
from unifiedig._ir.request import TOKEN_SPAN_DTYPE
from unifiedig._networks.text import EncodedText
from unifiedig._networks.text_spans import TextSource
from unifiedig._networks.tokens import INPUT_IDS

Chat = Sequence[Mapping[str, Any]]

#: Replaces a message's content while the template around it is located. It is a private-use character.
_PLACEHOLDER = "\U000f0000"


class Tokenizer:
    """A transformers tokenizer, with the length limit of `model` and the `options` of its pipeline.

    The `row` parameters are positions in X, for error messages.
    """

    def __init__(self, tokenizer: Any, model: Any, options: PipelineOptions) -> None:
        self.backend = tokenizer
        self.options = options
        self._max_length = get_max_length(model, tokenizer)
        self._special_ids = list(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id})

    def get_token_id(self, token: str) -> int:
        """Return the id of a token of the vocabulary, or of a text that is one token."""
        backend = self.backend
        token_id = backend.convert_tokens_to_ids(token)
        if token_id is not None and (token_id != backend.unk_token_id or token == backend.unk_token):
            return token_id
        ids = backend.encode(token, add_special_tokens=False)
        if len(ids) == 1 and backend.decode(ids) == token:
            return ids[0]
        raise ValueError(
            f"background contains {token!r}, which is not a token of this tokenizer. Pass one token such as "
            f"{backend.pad_token or backend.unk_token!r}, a list of tokens, or 0 for the zero embedding."
        )

    def check_length(self, row: int, length: int, qualifier: str = "") -> None:
        if length > self._max_length:
            raise ValueError(
                f"Row {row} of X has {length} tokens{qualifier} but the model takes {self._max_length}; shorten or "
                "split it."
            )

    def encode_row(self, row: int, *strings: str) -> EncodedText:
        """Tokenize one text or a pair as the pipeline does."""
        strings = tuple(map(replace_surrogates, strings))
        encoded = self.encode_with_prefix(self.options.prefix, *strings, **self.options.tokenizer_kwargs)
        encoded = encoded._replace(source=TextSource(strings, is_pair=len(strings) > 1))
        return self._match_pipeline(row, encoded, strings if len(strings) > 1 else strings[0])

    def encode_with_prefix(self, prefix: str, *strings: str, **kwargs: Any) -> EncodedText:
        """Tokenize one text or a pair, with the fixed text `prefix` before the first string."""
        encoded = self.encode(prefix + strings[0], *strings[1:], **kwargs)
        if not prefix:
            return encoded
        regions = [(len(prefix), len(prefix) + len(strings[0]), 0), *((0, len(string), 0) for string in strings[1:])]
        return self.fix_tokens_outside(encoded, regions, is_pair=len(strings) > 1)

    def encode_chat(self, row: int, chat: Chat) -> EncodedText:
        """Tokenize a chat. Only the messages' contents move, and the spans point into them."""
        if self.backend.chat_template is None:
            raise ValueError(f"Row {row} of X is a chat, but the tokenizer has no chat template; pass a string.")
        rendered = self.render_chat(chat)
        encoded = self.encode(rendered, add_special_tokens=False, **self.options.chat_tokenizer_kwargs)
        regions = []
        for index, message in enumerate(chat):
            start, end = self._locate_content(row, chat, index, rendered)
            regions.append((start, end, max(message["content"].find(rendered[start:end]), 0)))
        encoded = encoded._replace(source=TextSource(tuple(replace_surrogates(message["content"]) for message in chat)))
        return self._match_pipeline(row, self.fix_tokens_outside(encoded, regions), chat)

    def encode(self, *strings: str, is_target: bool = False, **kwargs: Any) -> EncodedText:
        """Tokenize one text or a pair, or with `is_target` a decoder's text. `kwargs` go to the tokenizer."""
        texts = list(map(replace_surrogates, strings))
        arguments = dict(zip(["text_target"] if is_target else ["text", "text_pair"], texts, strict=False))
        requested = {"return_special_tokens_mask": True, "return_offsets_mapping": self.backend.is_fast}
        result = self.backend(**arguments, **kwargs | requested | {"verbose": False})
        is_fixed = np.array(result.pop("special_tokens_mask"), bool)
        offsets = result.pop("offset_mapping", None)
        tokens = self.backend.convert_ids_to_tokens(result[INPUT_IDS])
        inputs = {key: np.array(part, int) for key, part in result.items()}
        if offsets is None:
            pieces = ["" if is_added else token + " " for token, is_added in zip(tokens, is_fixed, strict=True)]
            return EncodedText(inputs, is_fixed, tokens, pieces, None)

        spans = create_spans(texts, result.sequence_ids(), offsets, result.word_ids())
        may_truncate = bool(kwargs.get("truncation") or kwargs.get("max_length"))
        return EncodedText(inputs, is_fixed, tokens, _split_at_tokens(texts, spans, trims=may_truncate), spans)

    def render_chat(self, chat: Chat) -> str:
        """Apply the chat template as a text-generation pipeline does: an assistant's last message is continued."""
        kwargs = {"continue_final_message": chat[-1]["role"] == "assistant", **self.options.template_kwargs}
        kwargs["add_generation_prompt"] = not kwargs["continue_final_message"]
        return self.backend.apply_chat_template(list(chat), tokenize=False, **kwargs)

    def fix_special_tokens(self, encoded: EncodedText) -> EncodedText:
        """Also fix the special tokens that the text itself contains, such as a mask."""
        return encoded._replace(is_fixed=encoded.is_fixed | np.isin(encoded.inputs[INPUT_IDS], self._special_ids))

    def get_spans(self, encoded: EncodedText) -> Array:
        if encoded.spans is None:
            raise TypeError(
                f"A {type(self.backend).__name__} does not return the offsets of its tokens; load a fast tokenizer."
            )
        return encoded.spans

    def _match_pipeline(self, row: int, encoded: EncodedText, user_input: Any) -> EncodedText:
        """Drop the tokens that the pipeline drops, and require the rest to be the ids of its own `preprocess`."""
        options = self.options
        if options.drops_padding and "attention_mask" in encoded.inputs:
            encoded = select_tokens(encoded, encoded.inputs["attention_mask"] != 0)
        if not encoded.tokens:
            raise ValueError(f"Row {row} of X has no tokens, so the model cannot run on it; leave it out.")

        expected = encoded.inputs[INPUT_IDS] if options.preprocess is None else options.preprocess(user_input)
        if options.drops_leading_tokens:
            token_count = len(encoded.tokens)
            encoded = select_tokens(encoded, np.arange(token_count) >= token_count - len(expected))
        self.check_length(row, len(encoded.tokens))
        if not np.array_equal(encoded.inputs[INPUT_IDS], expected):
            raise ValueError(
                f"For row {row} of X, the pipeline's preprocess returns other token ids than its tokenizer does with "
                "the pipeline's options. Preprocess the text yourself, and explain TextModel(pipeline.model, "
                "pipeline.tokenizer)."
            )
        return encoded

    def fix_tokens_outside(
        self, encoded: EncodedText, regions: Sequence[tuple[int, int, int]], *, is_pair: bool = False
    ) -> EncodedText:
        """Fix the tokens outside `regions`, and make the spans of the others point into the user's strings.

        Region k is ``(start, end, offset)``: characters `start:end` of the tokenized text are those of the user's
        string k from `offset` on. With `is_pair`, region k lies in text k of the tokenized pair.
        """
        original = self.get_spans(encoded)
        spans = original.copy()
        spans[["segment", "start", "end"]] = -1, 0, 0
        for segment, (start, end, offset) in enumerate(regions):
            is_inside = (original["end"] > start) & (original["start"] < end) & (start < end)
            is_inside &= original["segment"] == (segment if is_pair else 0)
            spans["segment"][is_inside] = segment
            for edge in ("start", "end"):
                spans[edge][is_inside] = original[edge][is_inside].clip(start, end) - start + offset
        return encoded._replace(is_fixed=spans["segment"] < 0, spans=spans)

    def _locate_content(self, row: int, chat: Chat, index: int, rendered: str) -> tuple[int, int]:
        """Return the offsets of message `index` in the `rendered` chat. A template may trim or omit a message."""
        marked = [{**message, "content": _PLACEHOLDER} if k == index else message for k, message in enumerate(chat)]
        before, placeholder, after = self.render_chat(marked).partition(_PLACEHOLDER)
        if not placeholder or not chat[index]["content"].strip():
            return 0, 0
        if not (rendered.startswith(before) and rendered.endswith(after)):
            raise ValueError(
                f"The chat template rewrites message {index} in row {row} of X, so the message's tokens cannot be "
                "located. Pass the string from tokenizer.apply_chat_template(chat, tokenize=False, ...)."
            )
        return len(before), len(rendered) - len(after)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, as from a file read with errors="surrogateescape", which a fast tokenizer rejects."""
    return text.encode(errors="replace").decode()


def select_tokens(encoded: EncodedText, is_kept: Array) -> EncodedText:
    return EncodedText(
        {key: part[is_kept] for key, part in encoded.inputs.items()},
        encoded.is_fixed[is_kept],
        list(compress(encoded.tokens, is_kept)),
        list(compress(encoded.pieces, is_kept)),
        None if encoded.spans is None else encoded.spans[is_kept],
        encoded.source,
    )


def create_spans(
    texts: list[str], segments: list[int | None], offsets: list[tuple[int, int]], word_ids: list[int | None]
) -> Array:
    """Return one `TOKEN_SPAN_DTYPE` per token, from the tokenizer's `segments`, `offsets` and `word_ids`.

    A word also ends at whitespace, since some tokenizers take a whole text for one word.
    """
    word_ends = [[match.end() for match in re.finditer(r"\S+", text)] for text in texts]
    spans = np.zeros(len(offsets), TOKEN_SPAN_DTYPE)
    word = -1
    previous = None
    for position, (segment, (start, end), word_id) in enumerate(zip(segments, offsets, word_ids, strict=True)):
        key = position if segment is None else (segment, word_id, bisect_right(word_ends[segment], start))
        word += key != previous
        previous = key
        spans[position] = (-1, 0, 0, word) if segment is None else (segment, start, end, word)
    return spans


def _split_at_tokens(texts: list[str], spans: Array, *, trims: bool = False) -> list[str]:
    """Return each token's part of `texts`. With `trims`, text before the first token and after the last is dropped."""
    pieces = np.full(len(spans), "", object)
    for segment, text in enumerate(texts):
        positions = np.flatnonzero(spans["segment"] == segment)
        if not len(positions):
            continue
        first, last = (spans["start"][positions[0]], spans["end"][positions].max()) if trims else (0, len(text))
        starts = np.maximum.accumulate(spans["start"][positions[1:]])
        pieces[positions] = [text[start:end] for start, end in pairwise([first, *starts, last])]
        # A space separates the texts of a pair.
        pieces[positions[0]] = " " * segment + pieces[positions[0]]
    return list(pieces)
