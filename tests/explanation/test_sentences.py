"""Sentence boundaries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unifiedig._explanation.sentences import find_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid $3.50, i.e. too much.", "Why?!", "So did I.", "It's over"],
        ["J. K. Rowling left the U.S. Army in May.", "She lives in the U.K.", "We do not."],
        ['"Why?" he said.', '"Go home."', "She did... and stayed."],
        ["good film .", "bad acting.", "see example.com now"],
        ["He said no.", "3 days later, No. 5 won in 1999.", "The end."],
    ],
)
def test_sentences_separated_by_spaces(sentences):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in find_sentences(text)] == sentences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Steps:\n1. Boil it\n2. Serve\n\nthen eat", ["Steps:", "1. Boil it", "2. Serve", "then eat"]),
        ("A line that is\nwrapped. Next", ["A line that is\nwrapped.", "Next"]),
        ("今日は晴れ。「明日は？」雨", ["今日は晴れ。", "「明日は？」", "雨"]),
        (" ", [" "]),
    ],
)
def test_line_breaks_and_unspaced_scripts(text, expected):
    assert [text[start:end] for start, end in find_sentences(text)] == expected


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text('aB1.!" \n。', max_size=20))
def test_sentences_contain_each_visible_character_once(text):
    joined = "".join(text[start:end] for start, end in find_sentences(text))
    assert "".join(joined.split()) == "".join(text.split())
