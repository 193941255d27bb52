"""The `choice` verifier, for multiple-choice questions."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from prefsmith.core.pair import get_message_text, normalize_name
from prefsmith.data.cells import decode_literal, truncate_repr
from prefsmith.verifiers.exact import normalize_answer
from prefsmith.verifiers.extraction import (
    MarkedAnswer,
    check_marked_answers,
    list_reference_answers,
    remove_markup,
    split_sentences,
)
from prefsmith.verifiers.outcomes import AMBIGUOUS, BAD_REFERENCE, Abstention, Outcome, VerifierInput

_PROMPT_OPTION = re.compile(
    r"(?:^[ \t]*+\(?|(?<=\s)\(|(?<=\s)(?=[A-Z]\)))([A-Za-z])[.):][ \t]++", re.MULTILINE
)
_LETTER = r"(?:(?i:option|choice)\s)?[(\[\"']?(?P<letter>[A-Z])(?P=letter){0,5}(?![\w'\u2019-])[)\]\"']?"
# "A" and "I" are also words.
_LEADING_LETTER = re.compile(rf"(?![AI] (?!or\b|and\b|is\b|because\b)[a-z]){_LETTER}")
_NEXT_LETTER = re.compile(
    rf"\s?(?:[,/&;]\s?|(?:or|and|maybe|possibly|perhaps)\s|\((?=or))++(?!I [a-z]){_LETTER}"
)
_LOWERCASE_LETTER = re.compile(r"\(?([a-z])(?:\)|\.?$)")
_MENTION = re.compile(
    r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b"
    r"|(?:\b(?:is|be|choose|select|pick|think|say|with|or)|(?i:\bit['\u2019]s)) (?![AI] [a-z]{3}|I')([A-Z])\b"
)
_REPEATED_LETTER = re.compile(r"\b([A-Z])\1{3,5}\b")
# A token that can refer to an option: a number, an ordinal, or a letter that is not a word.
_OPTION_TOKEN = re.compile(
    r"(?<![\w'\u2019])(?:(?![ai] [a-z]|i['\u2019])[a-z]|\d++|first|second|third|fourth|last)(?!\w)",
    re.IGNORECASE | re.ASCII,
)
_NEGATION = re.compile(
    r"\b(?:not|incorrect|wrong|false|tempting|mistake|eliminate|rule out)\b|n't", re.IGNORECASE
)


def check_choice(item: VerifierInput) -> Outcome:
    """Compare the letters of the selected options with those of the reference."""
    column_options = _read_column_options(item.row)
    options = column_options or _read_prompt_options(item)
    if not (expected_letters := _parse_reference(item, options, bool(column_options))):
        return Abstention(
            BAD_REFERENCE,
            f"the reference {truncate_repr(item.reference)} is not an option's letter or text, or an index "
            "into a `choices` column",
        )

    def check_answer(answer: MarkedAnswer) -> Outcome | None:
        text = remove_markup(answer.text)
        letters = _parse_answer(text, options) or _find_mentions(text)
        # In "B. Rome", the letter and the text can name different options.
        quoted_letters = _match_option_text(text.partition(" ")[2], options) if len(letters) == 1 else None
        if quoted_letters and _parse_leading_letters(text) and not letters & quoted_letters:
            return Abstention(AMBIGUOUS)
        if len(letters) > 1 and re.search(r"[,;] \(?[A-Z]\)? is\b", text):  # As in "B, C is wrong".
            return Abstention(AMBIGUOUS)
        return letters == expected_letters if letters else None

    # Some benchmarks ask for the letter five times.
    if repeated_letters := _REPEATED_LETTER.findall(remove_markup(item.response).rpartition("\n")[2]):
        return set(repeated_letters) == expected_letters
    if (outcome := check_marked_answers(item.response, check_answer)) is not None:
        return outcome
    letters = _find_unmarked_letters(item.response, options)
    return Abstention(AMBIGUOUS) if letters is None else letters == expected_letters


def resolve_option_numbers(reference: Any, row: Mapping[str, Any]) -> dict[int | None, set[str]]:
    """Return the letters that a numeric `reference` selects, for each `index_base` with which it is valid."""
    numbers = list(map(remove_markup, list_reference_answers(decode_literal(reference))))
    if not numbers or not all(map(str.isdecimal, numbers)):
        return {}
    options = _read_column_options(row)
    selections = {
        base: [_resolve_option_number(number, options, base) for number in numbers] for base in (0, 1, None)
    }
    return {base: set().union(*letters) for base, letters in selections.items() if all(letters)}


def _resolve_option_number(number: str, options: dict[str, str], index_base: int | None) -> set[str]:
    if index_base is None:
        return _match_option_text(number, options)
    return {letter for index, letter in enumerate(options, index_base) if index == int(number)}


def read_option_texts(row: Mapping[str, Any]) -> list[str]:
    """Return the options in a column such as `choices`, in order. The list is empty if there is none."""
    for name, value in row.items():
        if normalize_name(name) in ("choices", "options", "endings"):
            texts = decode_literal(value)
            texts = texts.get("text") if isinstance(texts, dict) else texts
            # The `choices` of a logged API response are objects, and are not options.
            if isinstance(texts, list) and not any(isinstance(text, dict | list) for text in texts):
                return list(map(str, texts))
    return []


def _read_column_options(row: Mapping[str, Any]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, map(normalize_answer, read_option_texts(row)), strict=False))


def _read_prompt_options(item: VerifierInput) -> dict[str, str]:
    """Return the last run of options that starts at A. Earlier runs belong to few-shot examples."""
    parts = _PROMPT_OPTION.split(get_message_text(item.prompt[-1]) if item.prompt else "")
    options: dict[str, str] = {}
    for letter, text in zip(map(str.upper, parts[1::2]), parts[2::2], strict=True):
        options = {} if letter == "A" else options
        if ascii_uppercase.index(letter) == len(options):
            options[letter] = normalize_answer(text.partition("\n")[0])
    return options


def _parse_reference(item: VerifierInput, options: dict[str, str], allows_index: bool) -> set[str]:
    letters: set[str] = set()
    for text in map(remove_markup, list_reference_answers(decode_literal(item.reference))):
        if allows_index and text.isdecimal():
            letters |= _resolve_option_number(text, options, item.index_base)
        elif re.fullmatch(r"[A-Za-z]", text):
            letters.add(text.upper())
        elif matching_letters := _match_option_text(text, options) or _parse_leading_letters(text):
            letters |= matching_letters
        elif re.fullmatch("[A-H]{2,5}", text):
            letters.update(text)
    return letters


def _match_option_text(text: str, options: dict[str, str]) -> set[str]:
    answer = normalize_answer(text)
    return {letter for letter, option in options.items() if option and option == answer}


def _parse_leading_letters(text: str) -> set[str]:
    """Return the letters of a list at the start of `text`, such as "(B)" or "A or C"."""
    if lowercase_letter := _LOWERCASE_LETTER.match(text):
        return {lowercase_letter[1].upper()}
    letters = set()
    match = _LEADING_LETTER.match(text)
    while match:
        letters.add(match["letter"])
        match = _NEXT_LETTER.match(text, match.end())
    return letters


def _parse_answer(text: str, options: dict[str, str]) -> set[str]:
    """Return the options that `text` starts with or quotes, with any that it offers as an alternative."""
    text = remove_markup(text)
    letters = _parse_leading_letters(text)
    if len(text) > 3 and (quoted_letters := _match_option_text(text, options)):
        return quoted_letters
    if letters:
        return letters | set(re.findall(r"\bor \(?([A-Z])\)", text))
    return set(text) if re.fullmatch("[A-H]{2,5}", text) else _match_option_text(text, options)


def _find_unmarked_letters(response: str, options: dict[str, str]) -> set[str] | None:
    """Return the selected letters, which can be none. Return None if `response` is unclear."""
    lines = [line for line in map(remove_markup, response.splitlines()) if line] or [""]
    line_letters = [_parse_answer(line, options) for line in lines]
    # Several lines that start with a letter discuss the options.
    is_single_selection = len({frozenset(letters) for letters in line_letters if letters}) == 1
    if is_single_selection and line_letters[-1] and not _NEGATION.search(lines[-1][:30]):
        return line_letters[-1]
    sentences = split_sentences("\n".join(lines))
    is_in_list = line_letters[-1] and not is_single_selection
    if len(lines[-1]) <= 4 and line_letters[-1]:
        return line_letters[-1]
    has_opening_selection = is_single_selection and line_letters[0] and not _NEGATION.search(sentences[0])
    if sentences and not is_in_list and (letters := _find_mentions(sentences[-1])):
        return None if has_opening_selection and letters != line_letters[0] else letters
    if has_opening_selection:
        return line_letters[0]
    text = normalize_answer(response)
    mentions_option = any(line_letters) or _OPTION_TOKEN.search(response) or _REPEATED_LETTER.search(response)
    return None if mentions_option or not options or any(map(text.__contains__, options.values())) else set()


def _find_mentions(sentence: str) -> set[str]:
    """Return the one option that `sentence` asserts, or the several that it offers as alternatives."""
    letters = {"".join(groups) for groups in _MENTION.findall(sentence)}
    is_clear = len(letters) == 1 or re.search(r"\bor (?:option )?\(?[A-Z]\b", sentence)
    return letters if is_clear and not _NEGATION.search(sentence) else set()
