"""The `exact` verifier."""

import re
import unicodedata

from prefsmith.data.cells import decode_literal, truncate_repr
from prefsmith.verifiers.extraction import (
    check_marked_answers,
    list_reference_answers,
    remove_markup,
    split_sentences,
)
from prefsmith.verifiers.math_values import convert_number_words
from prefsmith.verifiers.outcomes import AMBIGUOUS, BAD_REFERENCE, Abstention, Outcome, VerifierInput

_NUMBER = re.compile(r"(?<![\w.,])(?:[1-9]\d{0,2}(?:,\d{3})++|[1-9]\d*+|0)(?:\.\d++)?(?![.,]?\d)")
# A space beside punctuation, unless it separates two numbers.
_OPTIONAL_SPACE = re.compile(r"(?<=\W)(?<!\d[.,]) | (?=\W)|(?<=\W) (?!\d)")
_SPELLING_VARIATION = re.compile(r"[\u0300-\u036f]|(?<=[^\W\d])[-.,' ]++(?!\d)")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")


def check_exact_match(item: VerifierInput) -> Outcome:
    """Compare the final answer with the reference, ignoring case, spacing, markup and number formats."""
    aliases = decode_literal(item.reference)
    is_alias_list = isinstance(aliases, list) and all(isinstance(alias, str) for alias in aliases)
    references = list_reference_answers(aliases if is_alias_list else item.reference)
    if not (expected_answers := set(filter(None, map(normalize_answer, references)))):
        return Abstention(BAD_REFERENCE, f"the reference {truncate_repr(item.reference)} is not a text")
    if normalize_answer(item.response) in expected_answers:
        return True
    outcome = check_marked_answers(
        item.response, lambda answer: _compare_text(answer.text, expected_answers, is_marked=True)
    )
    return _compare_text(item.response, expected_answers, is_marked=False) if outcome is None else outcome


def _compare_text(text: str, expected_answers: set[str], is_marked: bool) -> Outcome:
    answer, sentences = normalize_answer(text), split_sentences(text)
    if _remove_optional_spaces(answer) in map(_remove_optional_spaces, expected_answers):
        return True
    if _remove_spelling_variation(answer) in map(_remove_spelling_variation, expected_answers):
        return Abstention(AMBIGUOUS)
    alternatives = "|".join(
        " ?".join(map(re.escape, _remove_optional_spaces(expected))) for expected in expected_answers
    )
    mention = rf"(?<![\w-])(?<!\d[.,/])(?:{alternatives})(?!\w|[.,/]\d)"
    if not re.search(mention, answer):
        return False
    if (is_marked or len(sentences) == 1) and re.search(rf"{mention},? or\b|\b(?:or|not) {mention}", answer):
        return False
    if is_marked and normalize_answer(sentences[0]) in expected_answers:
        return True
    # A longer text that contains the reference, such as "It is Paris", can assert it or only mention it.
    return Abstention(AMBIGUOUS)


def _remove_optional_spaces(text: str) -> str:
    return _OPTIONAL_SPACE.sub("", text)


def _remove_spelling_variation(text: str) -> str:
    """Remove accents and the separators between words, and unify number words and truth values."""
    text = {"yes": "true", "no": "false"}.get(text) or convert_number_words(text)
    return _SPELLING_VARIATION.sub("", unicodedata.normalize("NFD", text))


def normalize_answer(text: str) -> str:
    text = remove_markup(unicodedata.normalize("NFKC", text).translate(_QUOTES)).casefold()
    text = _NUMBER.sub(_format_number, " ".join(text.split()))
    return re.sub(r"^(?:the|an?) (?=[a-z]{3})", "", text.rstrip(".!。\"' ").lstrip("\"' "))


def _format_number(match: re.Match[str]) -> str:
    digits = match[0].replace(",", "")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
