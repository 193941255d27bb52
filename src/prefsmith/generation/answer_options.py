"""Adds the options of a multiple-choice row to its prompt."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from prefsmith.core.pair import Message, join_message_texts
from prefsmith.verifiers.choice import read_option_texts

# A letter, a number or a bullet, in case-folded text.
_ITEM_MARKER = re.compile(r"(?:(?<!\w)(?:[a-z]|\d{1,3})[.):\]]|^ ?[-*\u2022])[*_]{0,2} ?", re.MULTILINE)


def add_options(messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
    """Return `messages` with the options of `row` after the last user message, unless they list them."""
    options = _remove_letters([text.strip() for text in read_option_texts(row)])
    if len(options) < 2 or _has_option_list(join_message_texts(messages), options):
        return messages
    has_letters = len(options) <= len(ascii_uppercase)
    lines = [
        f"{ascii_uppercase[index]}. {text}" if has_letters else f"- {text}"
        for index, text in enumerate(options)
    ]
    index = max(index for index, message in enumerate(messages) if message["role"] == "user")
    content = "\n".join([messages[index]["content"].rstrip(), "", *lines])
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _remove_letters(options: list[str]) -> list[str]:
    """Remove prefixes such as "A)" and "(B)" if every option starts with its own letter."""
    matches = [
        re.fullmatch(rf"\(?{letter}\s?[.):]\s*(.+)", text, re.IGNORECASE | re.DOTALL)
        for letter, text in zip(ascii_uppercase, options, strict=False)
    ]
    texts = [match[1] for match in matches if match]
    return texts if len(texts) == len(options) else options


def _has_option_list(prompt: str, options: list[str]) -> bool:
    """Whether each option starts a list item. A mere mention, as of "2" in "2 + 3", is not enough."""
    prompt = _normalize_text(prompt)
    offsets = [match.end() for match in _ITEM_MARKER.finditer(prompt)]
    return all(
        any(prompt.startswith(text, offset) for offset in offsets) for text in map(_normalize_text, options)
    )


def _normalize_text(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", text).casefold()
