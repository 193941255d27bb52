"""Tests of the word-level diff."""

from hypothesis import given
from hypothesis import strategies as st

from prefsmith.annotation.word_diff import diff_turns


def test_diff_marks_words_missing_from_other_text():
    sides = diff_turns(["The capital is Paris, of course."], ["The capital is Lyon, of course."])
    assert [[text for text, is_different in turn if is_different] for (turn,) in sides] == [
        ["Paris"],
        ["Lyon"],
    ]


@given(st.lists(st.text()), st.lists(st.text()))
def test_diff_segments_concatenate_to_original_turns(first, second):
    sides = diff_turns(first, second)
    assert [["".join(text for text, _ in turn) for turn in side] for side in sides] == [first, second]
