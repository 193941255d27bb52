"""The word-level diff of two responses."""

import re
from itertools import chain, groupby

from rapidfuzz.distance import Indel

# Longer responses are not compared, which bounds the time that one pair can take.
_MAX_DIFF_WORDS = 30_000
# Any two texts share isolated words and spaces, so shorter matches are ignored.
_MIN_MATCH_CHARACTERS = 6
_WORD = re.compile(r"[\u3040-\u9fff]|\w+|\s+|.", re.DOTALL)

Segments = list[tuple[str, bool]]


def diff_turns(first: list[str], second: list[str]) -> list[list[Segments]]:
    """Split each turn's text into (segment, is_different) tuples, by a diff against the other response."""
    first_turns, second_turns = ([_WORD.findall(text) for text in texts] for texts in (first, second))
    first_words, second_words = list(chain(*first_turns)), list(chain(*second_turns))
    is_compared = max(len(first_words), len(second_words)) <= _MAX_DIFF_WORDS
    first_mask, second_mask = [is_compared] * len(first_words), [is_compared] * len(second_words)
    for block in Indel.opcodes(first_words, second_words).as_matching_blocks() if is_compared else ():
        if len("".join(first_words[block.a : block.a + block.size]).strip()) >= _MIN_MATCH_CHARACTERS:
            first_mask[block.a : block.a + block.size] = [False] * block.size
            second_mask[block.b : block.b + block.size] = [False] * block.size
    return [_split_segments(first_turns, first_mask), _split_segments(second_turns, second_mask)]


def _split_segments(turns: list[list[str]], difference_mask: list[bool]) -> list[Segments]:
    """Join the adjacent words of each turn that have the same value in `difference_mask`."""
    flags = iter(difference_mask)
    return [
        [("".join(group), is_different) for is_different, group in groupby(words, lambda _: next(flags))]
        for words in turns
    ]
