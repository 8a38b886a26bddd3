"""Splits a text into sentences by its punctuation and line breaks."""

import re
from itertools import pairwise

_CLOSING_MARKS = "\"'”’»)\\]」』）"
#: A possible end of a sentence. Chinese and Japanese terminators need no whitespace after them.
_CANDIDATE = re.compile(
    rf"(?<![.!?…])(?P<terminator>[.!?…।؟]++)(?P<closing>[{_CLOSING_MARKS}]*+)\s+"
    rf"|[。！？]+[{_CLOSING_MARKS}]*\s*"
    r"|(?P<line_break>\n\s*)"
)
#: Matches the text before a period that belongs to a word: an abbreviation, an initial, or a list item's number.
_BEFORE_ABBREVIATION_PERIOD = re.compile(
    r"(\b(?i:mr|mrs|ms|dr|prof|st|mt|vs|cf|fig|eq|vol|pp|approx|et al)"
    r"|(?<![\w'’°.])[A-HJ-Z]|\be\.g|\bi\.e|^ *\d{1,3})\Z",
    re.MULTILINE,
)
#: The same for abbreviations that may also end a sentence, which they do only before a `_SENTENCE_OPENER`.
_BEFORE_AMBIGUOUS_PERIOD = re.compile(
    r"(\b(?i:etc|inc|ltd|co|corp|jr|sr|jan|feb|aug|sept?|oct|nov|dec)|\bNo|\b[^\W\d]\.[^\W\d])\Z"
)
_SENTENCE_OPENER = re.compile(r"(A|An|The|This|That|These|There|I|It|He|She|We|You|They|In|On|At|But|And|However)\b")
#: The number of characters before a period that are searched for an abbreviation.
_LOOKBEHIND_LENGTH = 16


def find_sentences(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each sentence, without surrounding whitespace. A blank text is one sentence."""
    boundaries = [match.end() for match in _CANDIDATE.finditer(text) if _is_boundary(text, match)]
    sentences = []
    for start, end in pairwise([0, *boundaries, len(text)]):
        if sentence := text[start:end].strip():
            sentence_start = text.index(sentence, start)
            sentences.append((sentence_start, sentence_start + len(sentence)))
    return sentences or [(0, len(text))]


def _is_boundary(text: str, match: re.Match[str]) -> bool:
    next_character = text[match.end() : match.end() + 1]
    line_break_count = match[0].count("\n")
    if line_break_count > 1 or (line_break_count and not next_character.islower()):
        return True
    if match["line_break"]:
        return False  # A wrapped line.
    if match["terminator"] is None:
        return True
    if match["closing"] or match["terminator"].endswith(("..", "…")):
        return not next_character.islower()
    if match["terminator"] != ".":
        return True

    window = max(match.start() - _LOOKBEHIND_LENGTH, 0), match.start()
    if _BEFORE_ABBREVIATION_PERIOD.search(text, *window):
        return False
    return not _BEFORE_AMBIGUOUS_PERIOD.search(text, *window) or bool(_SENTENCE_OPENER.match(text, match.end()))
