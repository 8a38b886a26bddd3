"""Divides the tokens of one row into sentences, messages or spans."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from unifiedig._explanation.sentences import find_sentences
from unifiedig._ir import Array
from unifiedig._ir.request import TOKEN_SPAN_DTYPE
from unifiedig._ir.text_ranges import NO_RANGE, TEXT_RANGE_DTYPE, find_range_indices, strip_token_spans

TextUnit = Literal["words", "sentences", "messages", "spans"]
TEXT_UNITS = get_args(TextUnit)

#: The text of the unit that holds all tokens outside the other units.
_REMAINDER_TEXT = "(other tokens)"
_WHITESPACE = re.compile(r"\s*")


class RowUnits(NamedTuple):
    """The units of one row."""

    #: The unit of each token, or `NO_RANGE`.
    unit_indices: Array
    #: A `TOKEN_SPAN_DTYPE` for each unit.
    spans: Array
    #: Each unit's text, as an object array.
    texts: Array
    #: Each unit's text with the whitespace that separates it from its neighbors.
    substrings: list[str]

    def sum_values(self, values: Array) -> Array:
        """Reduce `values` of shape (tokens, *outputs) to shape (units, *outputs)."""
        sums = np.zeros((len(self.spans), *values.shape[1:]), values.dtype)
        is_included = self.unit_indices != NO_RANGE
        np.add.at(sums, self.unit_indices[is_included], values[is_included])
        return sums

    def merge_standard_errors(self, errors: Array) -> Array:
        """Return NaN for units of several tokens, whose standard error would require the tokens' covariances."""
        unit_errors = self.sum_values(errors)
        unit_errors[self.sum_values(np.ones(len(errors))) > 1] = np.nan
        return unit_errors


def find_units(
    unit: TextUnit, strings: Sequence[str], token_spans: Array, selected_ranges: Array | None, has_remainder: bool
) -> RowUnits:
    """Return the units of one row.

    Parameters
    ----------
    unit : {"sentences", "messages", "spans"}
    strings : sequence of str
        The row's texts or messages.
    token_spans : array of `TOKEN_SPAN_DTYPE`, shape (tokens,)
    selected_ranges : array of `TEXT_RANGE_DTYPE`, or None
        The row's `spans` argument.
    has_remainder : bool
        Whether to append a unit for the tokens outside all others, which are otherwise left out.
    """
    if unit == "spans":
        assert selected_ranges is not None
        ranges = selected_ranges
        unit_indices = find_range_indices(strings, token_spans, ranges)
    else:
        offsets = [find_sentences(string) if unit == "sentences" else [(0, len(string))] for string in strings]
        ranges = np.array(
            [(segment, *pair) for segment, pairs in enumerate(offsets) for pair in pairs], TEXT_RANGE_DTYPE
        )
        unit_indices = _find_preceding_ranges(strings, token_spans, ranges)

    locations = ranges.tolist()
    texts = [strings[segment][start:end] for segment, start, end in locations]
    substrings = [
        text + _get_separator(strings[segment], end) for text, (segment, _, end) in zip(texts, locations, strict=True)
    ]
    if has_remainder:
        unit_indices = np.where(unit_indices == NO_RANGE, len(locations), unit_indices)
        locations.append((-1, 0, 0))
        texts.append(_REMAINDER_TEXT)
        substrings.append(_REMAINDER_TEXT)
    spans = np.array([(*location, index) for index, location in enumerate(locations)], TOKEN_SPAN_DTYPE)
    return RowUnits(unit_indices, spans, np.array(texts, object), substrings)


def _find_preceding_ranges(strings: Sequence[str], token_spans: Array, ranges: Array) -> Array:
    """Return, for each token, the last of its segment's sorted `ranges` that starts no later, or else the first."""
    starts, _ = strip_token_spans(strings, token_spans)
    range_indices = np.full(len(token_spans), NO_RANGE)
    for segment in range(len(strings)):
        candidates = np.flatnonzero(ranges["segment"] == segment)
        is_in_segment = token_spans["segment"] == segment
        ranks = np.searchsorted(ranges["start"][candidates[1:]], starts[is_in_segment], side="right")
        range_indices[is_in_segment] = candidates[ranks]
    return range_indices


def _get_separator(string: str, end: int) -> str:
    """Return the whitespace from offset `end` on, or one space if there is none."""
    match = _WHITESPACE.match(string, end)
    return match[0] if match and match[0] else " "
