"""Character ranges in the strings of one row, and the tokens that belong to them."""

from collections.abc import Sequence

import numpy as np

from unifiedig._ir.arrays import Array

#: The characters `start:end` of string `segment`, which is a text of a pair or a message of a chat.
TEXT_RANGE_DTYPE = np.dtype([("segment", int), ("start", int), ("end", int)])
#: The range index of a token that belongs to no range.
NO_RANGE = -1


def count_overlaps(strings: Sequence[str], token_spans: Array, ranges: Array) -> Array:
    """Return the number of characters that each token shares with each range, shape (tokens, ranges).

    Whitespace around a token does not count, since tokenizers attach the space before a word to the word.
    """
    starts, ends = strip_token_spans(strings, token_spans)
    overlaps = np.minimum(ends[:, None], ranges["end"]) - np.maximum(starts[:, None], ranges["start"])
    return np.where(token_spans["segment"][:, None] == ranges["segment"], overlaps.clip(min=0), 0)


def find_range_indices(strings: Sequence[str], token_spans: Array, ranges: Array) -> Array:
    """Return, for each token, the index of the range that it overlaps most, or `NO_RANGE`."""
    overlaps = count_overlaps(strings, token_spans, ranges)
    if not len(ranges):
        return np.full(len(token_spans), NO_RANGE)
    return np.where(overlaps.any(axis=1), overlaps.argmax(axis=1), NO_RANGE)


def strip_token_spans(strings: Sequence[str], token_spans: Array) -> tuple[Array, Array]:
    """Return each token's start and end without surrounding whitespace. A token of whitespace keeps its offsets."""
    starts = token_spans["start"].copy()
    ends = token_spans["end"].copy()
    for index in np.flatnonzero(token_spans["segment"] >= 0):
        substring = strings[token_spans["segment"][index]][starts[index] : ends[index]]
        if substring.strip():
            starts[index] += len(substring) - len(substring.lstrip())
            ends[index] = starts[index] + len(substring.strip())
        elif not substring:
            # RoBERTa's tokenizer trims a token of spaces to the empty range that follows it.
            starts[index] -= 1
    return starts, ends
