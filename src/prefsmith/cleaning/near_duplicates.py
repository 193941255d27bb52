"""Word-level near-duplicate test for two pairs. It is conservative, since a wrong merge loses data."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from rapidfuzz.distance import OSA, Levenshtein

from prefsmith.core.pair import Message, Pair, get_message_text
from prefsmith.data.text.word_hashes import HAN_AND_KANA, THAI_LIKE_SCRIPTS, normalize_typography

# The distance between a pair's two responses must exceed this multiple of the distance to its duplicate.
_MIN_CONTRAST_RATIO = 3
# Short, generic responses fit many prompts. Below this word count, any changed word makes a distinct pair.
_MIN_SPECIFIC_RESPONSE_WORDS = 25
_MAX_SPAN_DISTANCE = 40
_TYPO_COST = 0.25
_MIN_TYPO_WORD_LENGTH = 5

_UNSPACED_RANGES = "".join(f"{chr(low)}-{chr(high)}" for low, high in (*HAN_AND_KANA, *THAI_LIKE_SCRIPTS))
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED_RANGES}]")
_LINE_MARKS = re.compile(r"^[ \t]*(?:[-*+>\u2022]|#+)[ \t]", re.MULTILINE)
_PLAIN_WORDS = re.compile(r"[^\W\d_]+(?:[-'.,][^\W\d_]+)*")
_OPENING_MARKS = "*_`\"'(["
_CLOSING_MARKS = "*_`\"')].,;:!?"
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "non", "dis", "a")
_NEGATIONS = """
no not never none nor neither nothing nobody cannot without unless yes true false incorrect
nicht kein keine nein non pas sin não nunca не нет 不 没 沒 无 無 非 未 否
"""
# Replacing one of these words with another changes the meaning.
_ALTERNATIVES = """
and or right wrong correct left always sometimes all some only must may more less fewer most least high low
higher lower large small larger smaller greater better worse best worst good bad increase increases increased
decrease decreases decreased before after above below up down positive negative safe dangerous maximum minimum
max min first second third last odd even ascending descending faster slower north south east west
zero one two three four five six seven eight nine ten eleven twelve twenty hundred thousand million billion
half twice seconds minutes hours days weeks months years mg kg ml cm mm km 是 对 错 大 小 多 少
零 一 二 三 四 五 六 七 八 九 十 百 千 万
"""
_NEGATION_WORDS = frozenset(_NEGATIONS.split())
_ALTERNATIVE_WORDS = frozenset(_ALTERNATIVES.split())


class _TokenizedText:
    """A text and its lowercase words. In a script without spaces, each character is a word."""

    def __init__(self, text: str) -> None:
        self.raw = text
        if not text.isascii():
            text = normalize_typography(text)
            text = _UNSPACED_CHARACTER.sub(r" \g<0> ", text)
        self._normalized = _LINE_MARKS.sub("", text)
        self.words = self._normalized.lower().split()

    @cached_property
    def cased_words(self) -> list[str]:
        return self._normalized.split()

    @property
    def code_lines(self) -> list[str]:
        blocks = _CODE_BLOCK.findall(self.raw) if "```" in self.raw else []
        return [line.rstrip() for block in blocks for line in block.splitlines() if line.strip()]

    def has_capitalized_word(self, start: int, stop: int) -> bool:
        return any(word.lstrip(_OPENING_MARKS)[:1].isupper() for word in self.cased_words[start:stop])


@dataclass(frozen=True)
class _TokenizedMessages:
    """A prompt or a response."""

    structure: list[Message]  # The messages without their text.
    texts: list[_TokenizedText]

    @classmethod
    def from_messages(cls, messages: list[Message]) -> _TokenizedMessages:
        structure = [
            message | {"content": None} if isinstance(message["content"], str) else message
            for message in messages
        ]
        return cls(structure, [_TokenizedText(get_message_text(message)) for message in messages])

    @property
    def words(self) -> list[str]:
        return [word for text in self.texts for word in text.words]


def compute_duplicate_orientation(first: Pair, second: Pair, similarity: float) -> int:
    """Return 1 for near duplicates, -1 for near duplicates with opposite labels, and 0 for distinct pairs.

    `similarity` is the minimum fraction of words that must be unchanged in each message.
    """
    is_unpaired = first.status == "unpaired"
    # A small edit may be the reason for another rating.
    if first.tools != second.tools or (is_unpaired and first.soft_label != second.soft_label):
        return 0
    tokenize = _TokenizedMessages.from_messages
    first_prompt, second_prompt = tokenize(first.prompt), tokenize(second.prompt)
    prompt_distance = _compute_messages_distance(first_prompt, second_prompt, similarity)
    if prompt_distance == math.inf:
        return 0
    # A changed word or mark in the prompt may be the reason for an opposite label, including a future label.
    if all(map(_have_same_wording, first_prompt.texts, second_prompt.texts, strict=True)):
        orientations = [1, -1]
    elif not is_unpaired and (first.status or second.status):
        return 0
    else:
        orientations = [1]
    chosen, rejected = tokenize(first.chosen), tokenize(first.rejected)
    second_responses = [tokenize(second.chosen), tokenize(second.rejected)]
    for orientation in orientations:
        distance = prompt_distance
        for response, counterpart in zip((chosen, rejected), second_responses[::orientation], strict=True):
            if distance < math.inf:
                distance += _compute_messages_distance(response, counterpart, similarity)
        if distance < math.inf and _is_minor_edit(distance, chosen.words, rejected.words):
            return orientation
    return 0


def _have_same_wording(first: _TokenizedText, second: _TokenizedText) -> bool:
    """Return whether the texts differ only in case, spacing and omitted final punctuation."""
    shorter, longer = sorted((" ".join(first.words), " ".join(second.words)), key=len)
    return longer.startswith(shorter) and not longer.removeprefix(shorter).strip(" .?!")


def _is_minor_edit(distance: float, chosen_words: list[str], rejected_words: list[str]) -> bool:
    """Return whether `distance` is small relative to the difference between the pair's two responses."""
    if distance >= 1 and len(chosen_words) + len(rejected_words) < _MIN_SPECIFIC_RESPONSE_WORDS:
        return False
    cutoff = math.floor(_MIN_CONTRAST_RATIO * distance)
    if Levenshtein.distance(chosen_words, rejected_words, score_cutoff=cutoff) <= cutoff:
        return False
    # If the responses differ only in formatting, the label is about formatting, so no such edit is minor.
    # Their first words usually differ already, which avoids processing the rest.
    if _strip_formatting(chosen_words[:50]) != _strip_formatting(rejected_words[:50]):
        return True
    return _strip_formatting(chosen_words) != _strip_formatting(rejected_words)


def _compute_messages_distance(
    first: _TokenizedMessages, second: _TokenizedMessages, similarity: float
) -> float:
    """Return the sum of the messages' word distances, or infinity if their structure differs."""
    if first.structure != second.structure:
        return math.inf
    return sum(
        _compute_word_distance(first_text, second_text, similarity)
        for first_text, second_text in zip(first.texts, second.texts, strict=True)
    )


def _compute_word_distance(first: _TokenizedText, second: _TokenizedText, similarity: float) -> float:
    """Return the word edit distance, or infinity if it is too large or an edit may change the meaning."""
    if first.raw == second.raw:
        return 0
    if first.code_lines != second.code_lines:
        return math.inf
    max_distance = (1 - similarity) * max(len(first.words), len(second.words)) + 1e-9
    total_distance = 0.0
    for old_start, old_stop, new_start, new_stop in _find_differing_spans(first.words, second.words):
        old_words, new_words = first.words[old_start:old_stop], second.words[new_start:new_stop]
        old_tokens, new_tokens = _strip_formatting(old_words), _strip_formatting(new_words)
        if old_tokens == new_tokens:
            continue
        # Checked first, because the comparisons below are quadratic in the length of the span.
        span_distance = Levenshtein.distance(old_tokens, new_tokens)
        if span_distance > _MAX_SPAN_DISTANCE:
            return math.inf
        if list(filter(_is_decisive_token, old_tokens)) != list(filter(_is_decisive_token, new_tokens)):
            return math.inf
        removed = list((Counter(old_tokens) - Counter(new_tokens)).elements())
        added = list((Counter(new_tokens) - Counter(old_tokens)).elements())
        if any(_are_opposites(old, new) for old in removed for new in added):
            return math.inf
        if removed and added:
            had_name = first.has_capitalized_word(old_start, old_stop)
            replaces_name = had_name and second.has_capitalized_word(new_start, new_stop)
            replaces_code = "`" in "".join(old_words) and "`" in "".join(new_words)
            # The last word of a text is often its final answer.
            replaces_last_word = (
                old_stop == len(first.words)
                and old_tokens[-1] != new_tokens[-1]
                and len(removed) == len(added)
            )
            if replaces_name or replaces_code or replaces_last_word:
                return math.inf
        is_typo = len(removed) == len(added) == 1 and _is_typo(removed[0], added[0])
        total_distance += _TYPO_COST if is_typo else span_distance
        if total_distance > max_distance:
            return math.inf
    return total_distance


def _find_differing_spans(old_words: list[str], new_words: list[str]) -> list[tuple[int, int, int, int]]:
    """Return (old start, old stop, new start, new stop) for each span between two matching blocks."""
    spans = []
    old_start = new_start = 0
    for block in Levenshtein.editops(old_words, new_words, score_hint=64).as_matching_blocks():
        if (old_start, new_start) != (block.a, block.b):
            spans.append((old_start, block.a, new_start, block.b))
        old_start, new_start = block.a + block.size, block.b + block.size
    return spans


def _strip_formatting(words: list[str]) -> list[str]:
    """Remove the punctuation and Markdown around words. Numbers, formulas and symbols are not split."""
    tokens = []
    for word in words:
        token = word if word == "*" else word.lstrip(_OPENING_MARKS).rstrip(_CLOSING_MARKS)
        if token.isalpha():
            tokens.append(token)
        elif _PLAIN_WORDS.fullmatch(token):
            tokens += re.split("[-.,]", token)
        elif token.strip("-") or token == "-":
            tokens.append(token)
    return tokens


def _is_decisive_token(token: str) -> bool:
    """Return whether adding, removing or replacing `token` is likely to change the meaning."""
    is_option_or_variable = len(token) == 1 and token.isascii() and token not in "ai"
    is_word = token.replace("'", "").isalpha()
    return token in _NEGATION_WORDS or token.endswith("n't") or is_option_or_variable or not is_word


def _are_opposites(first: str, second: str) -> bool:
    if first in _ALTERNATIVE_WORDS and second in _ALTERNATIVE_WORDS:
        return True
    shorter, longer = sorted((first, second), key=len)
    return (
        len(shorter) > 3 and longer.endswith(shorter) and longer.removesuffix(shorter) in _NEGATING_PREFIXES
    )


def _is_typo(first: str, second: str) -> bool:
    return max(len(first), len(second)) >= _MIN_TYPO_WORD_LENGTH and OSA.distance(first, second) == 1
