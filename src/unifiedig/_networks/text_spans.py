"""Restricts the tokens that move along the path: to the `spans` of a call, or to one text of a pair."""

from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from unifiedig._inputs.alignment import align_rows
from unifiedig._ir import Array
from unifiedig._ir.text_ranges import NO_RANGE, TEXT_RANGE_DTYPE, count_overlaps, find_range_indices

if TYPE_CHECKING:
    from unifiedig._networks.text import EncodedText

SPANS_ERROR = "spans selects parts of a text, but this model has no tokenizer; omit spans."
_SPAN_FORMS = "a list of substrings or of (start, end) offsets, or one such list for each row"
#: The lengths of ``(start, end)`` and ``(segment, start, end)``.
_OFFSET_LENGTHS = 2, 3


class TextSource(NamedTuple):
    """What the user passed for one row."""

    #: One text, the two texts of a pair, or the contents of a chat's messages. A token's ``segment`` indexes them.
    strings: tuple[str, ...] = ()
    is_pair: bool = False
    #: A `TEXT_RANGE_DTYPE` for each of the row's `spans`, in the user's order; None if the call has no `spans`.
    selected_ranges: Array | None = None


def align_spans(spans: Any, row_labels: pd.Index | None) -> Any:
    """Return a Series of `spans` as one list for each of `row_labels`, matched by label; other `spans` unchanged."""
    if row_labels is None or not isinstance(spans, pd.Series):
        return spans
    return [[entry] if _is_span(entry) else entry for entry in align_rows(spans, row_labels, "spans", "X")]


def select_spans(texts: list["EncodedText"], spans: Any) -> list["EncodedText"]:
    """Fix the tokens outside `spans`, the argument of the public call. None leaves `texts` unchanged."""
    if spans is None:
        return texts
    row_spans = _read_row_spans(spans, len(texts))
    return [_select_row_spans(row, text, row_spans[row]) for row, text in enumerate(texts)]


def get_span_indices(text: "EncodedText") -> Array:
    """Return the index of each token's span, or `NO_RANGE`, for a result of `select_spans`."""
    assert text.spans is not None
    assert text.source.selected_ranges is not None
    return find_range_indices(text.source.strings, text.spans, text.source.selected_ranges)


def split_pair_background(background: Any) -> tuple[int | None, Any]:
    """Return the index of the pair's text that `background` keeps fixed, or None, and the other text's background."""
    if not isinstance(background, tuple) or not any(part is None for part in background):
        return None, background
    if len(background) != 2 or all(part is None for part in background):
        raise ValueError(
            f"background is {background!r:.60}; expected (None, token) to keep the first text of each pair fixed, or "
            "(token, None) for the second."
        )
    fixed_segment = 0 if background[0] is None else 1
    return fixed_segment, background[1 - fixed_segment]


def join_pair_background(fixed_segment: int | None, background: Any) -> Any:
    """Invert `split_pair_background`."""
    if fixed_segment is None:
        return background
    return (None, background) if fixed_segment == 0 else (background, None)


def fix_pair_segment(texts: list["EncodedText"], segment: int | None) -> list["EncodedText"]:
    """Fix text `segment` of each pair, as a background from `split_pair_background` requires."""
    if segment is None:
        return texts
    for row, text in enumerate(texts):
        if not text.source.is_pair:
            raise ValueError(
                f"background contains None, which keeps one text of a pair fixed, but row {row} of X is not a pair. "
                "Pass the token alone as background, and select the parts that move with spans."
            )
        ranges = text.source.selected_ranges
        if ranges is not None and (ranges["segment"] == segment).any():
            raise ValueError(
                f"For row {row} of X, spans selects part of text {segment} of the pair, which background keeps fixed. "
                "Remove that span, or pass the token alone as background."
            )
    return [_fix_segment(text, segment) for text in texts]


def fix_first_text(text: "EncodedText") -> "EncodedText":
    """Fix the first text of a pair, unless `spans` selects what moves. Other rows are returned unchanged."""
    return _fix_segment(text, 0) if text.source.is_pair and text.source.selected_ranges is None else text


def collect_text_fields(texts: list["EncodedText"]) -> dict[str, Any]:
    """Return the fields of `AssembledResult` that locate the tokens in the user's strings."""
    if texts[0].spans is None:
        return {}
    fields = {
        "spans": np.fromiter((text.spans for text in texts), object),
        "strings": np.fromiter((np.array(text.source.strings, object) for text in texts), object),
    }
    if texts[0].source.selected_ranges is not None:
        fields["selected_ranges"] = np.fromiter((text.source.selected_ranges for text in texts), object)
    return fields


def _fix_segment(text: "EncodedText", segment: int) -> "EncodedText":
    return text._replace(is_fixed=text.is_fixed | (_get_token_spans(text)["segment"] == segment))


def _get_token_spans(text: "EncodedText") -> Array:
    if text.spans is None:
        raise TypeError(
            "Keeping part of a text fixed requires character offsets, which this tokenizer does not give; load a fast "
            "tokenizer."
        )
    return text.spans


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _is_span(value: Any) -> bool:
    if not _is_collection(value):
        return isinstance(value, str)
    return len(value) in _OFFSET_LENGTHS and all(isinstance(offset, Integral) for offset in value)


def _read_row_spans(spans: Any, row_count: int) -> list[list[Any]]:
    """Return one list of spans for each row."""
    if _is_span(spans):
        raise ValueError(f"spans is {spans!r:.60}; expected {_SPAN_FORMS}. Put a single span in a list.")
    if not _is_collection(spans) or not len(spans):
        raise ValueError(f"spans is {spans!r:.60}; expected {_SPAN_FORMS}. Omit it to explain the whole text.")
    if all(map(_is_span, spans)):
        return [list(spans)] * row_count

    for index, entry in enumerate(spans):
        is_span_list = _is_collection(entry) and all(map(_is_span, entry))
        if not is_span_list and not _is_span(entry):
            raise ValueError(f"Entry {index} of spans is {entry!r:.60}; expected spans to be {_SPAN_FORMS}.")
    if any(map(_is_span, spans)):
        raise ValueError(f"spans mixes single spans with lists of spans; expected {_SPAN_FORMS}.")
    if len(spans) != row_count:
        raise ValueError(f"spans has {len(spans)} lists but X has {row_count} rows; pass one list for each row.")
    return [list(entry) for entry in spans]


def _select_row_spans(row: int, text: "EncodedText", spans: list[Any]) -> "EncodedText":
    strings = text.source.strings
    located = [
        _find_substring(row, strings, str(span)) if isinstance(span, str) else _read_offsets(row, strings, span)
        for span in spans
    ]
    ranges = np.array(located, TEXT_RANGE_DTYPE)
    _require_disjoint_ranges(row, ranges, spans)

    has_tokens = count_overlaps(strings, _get_token_spans(text), ranges).any(axis=0)
    text = text._replace(source=text.source._replace(selected_ranges=ranges))
    span_indices = get_span_indices(text)
    # A span without any token was truncated, and correctly gets 0.
    if len(absorbed := np.setdiff1d(np.flatnonzero(has_tokens), span_indices)):
        raise ValueError(
            f"In row {row} of X, the span {spans[absorbed[0]]!r:.60} lies within a token of another span, so it cannot "
            "get a separate value; merge the two spans."
        )
    return text._replace(is_fixed=text.is_fixed | (span_indices == NO_RANGE))


def _find_substring(row: int, strings: tuple[str, ...], substring: str) -> tuple[int, int, int]:
    """Return the segment, start and end of the only occurrence of `substring` in `strings`."""
    if not substring:
        raise ValueError(f"spans contains an empty string for row {row} of X; remove it.")
    occurrences = sorted({
        (segment, start, start + len(substring))
        for segment, string in enumerate(strings)
        for start in (string.find(substring), string.rfind(substring))
        if start >= 0
    })  # fmt: skip
    if not occurrences:
        raise ValueError(
            f"spans contains {substring!r:.60}, which does not occur in row {row} of X. Copy it from the text exactly; "
            "if the rows have different spans, pass one list for each row."
        )
    if len(occurrences) > 1:
        first, second = (offsets if len(strings) > 1 else offsets[1:] for offsets in occurrences[:2])
        raise ValueError(
            f"spans contains {substring!r:.60}, which occurs more than once in row {row} of X. Pass a longer "
            f"substring, or the offsets of one occurrence, such as {first} or {second}."
        )
    return occurrences[0]


def _read_offsets(row: int, strings: tuple[str, ...], span: Any) -> tuple[int, int, int]:
    """Validate ``(start, end)`` or ``(segment, start, end)``, and return the latter."""
    offsets = tuple(map(int, span))
    *segments, start, end = offsets
    if not segments and len(strings) > 1:
        raise ValueError(
            f"spans contains {offsets}, but row {row} of X has {len(strings)} texts. Pass (segment, start, end), where "
            "segment is the index of the text in the pair or of the message in the chat."
        )
    (segment,) = segments or [0]
    if not 0 <= segment < len(strings):
        raise ValueError(f"spans contains {offsets} for row {row} of X; expected 0 <= segment < {len(strings)}.")
    if not 0 <= start < end <= len(strings[segment]):
        raise ValueError(
            f"spans contains {offsets} for row {row} of X; expected character offsets with 0 <= start < end <= "
            f"{len(strings[segment])}."
        )
    return segment, start, end


def _require_disjoint_ranges(row: int, ranges: Array, spans: list[Any]) -> None:
    order = np.argsort(ranges)
    earlier, later = ranges[order[:-1]], ranges[order[1:]]
    is_overlapping = (earlier["segment"] == later["segment"]) & (later["start"] < earlier["end"])
    if is_overlapping.any():
        index = is_overlapping.argmax()
        raise ValueError(
            f"In row {row} of X, the spans {spans[order[index]]!r:.60} and {spans[order[index + 1]]!r:.60} overlap; "
            "merge or shorten them."
        )
