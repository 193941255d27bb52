"""Parses text in a chat template back into messages.

A template is a program, so its source is not analysed. Rendering placeholder messages reveals its delimiters.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from rapidfuzz.distance import Prefix

from prefsmith.core.pair import Message
from prefsmith.model.chat_templates import get_control_tokens
from prefsmith.model.reasoning import (
    CLOSING_TAG,
    OPENING_TAG,
    contains_thinking,
    convert_to_think_block,
    list_block_patterns,
    split_think_block,
)
from prefsmith.model.rendering import Renderer

_PLACEHOLDER = "CONTENT7f3a"
_THINK_TAG = re.compile(r"</?think>")
# The formats in which templates write the date into a system prompt.
_DATE_PATTERN = r"(?:\d\d? [A-Z][a-z]+ \d{4}|\d{4}-\d\d-\d\d)"
# The template arguments with which a trainer selects a thinking mode. They change the delimiters.
_THINKING_OPTION_VALUES: dict[str, tuple[object, ...]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("none", "minimal", "low", "medium", "high", "xhigh", "max"),
}


@dataclass(frozen=True)
class _Delimiters:
    """The text that a template puts around messages in one thinking mode."""

    user_prefix: str  # Before a first message from the user.
    system_delimiters: list[str]  # Before and after a system message. Empty if the template has none.
    reply_header: str  # From the end of a user message to where the assistant's thinking would start.
    reply_prefixes: list[str]  # After the header: in a generation prompt, the last reply and an earlier one.
    user_header: str  # Between a reply and the next user message.
    suffix: str

    @classmethod
    def from_renderer(cls, renderer: Renderer, **options: Any) -> _Delimiters:
        def extract_delimiters(*roles: str, add_generation_prompt: bool = False) -> list[str]:
            # Some multimodal templates render only lists of content parts.
            for content in (_PLACEHOLDER, [{"type": "text", "text": _PLACEHOLDER}]):
                messages = [{"role": role, "content": content} for role in roles]
                with suppress(TemplateError, TypeError):
                    text = renderer.render_template(messages, None, add_generation_prompt, **options)
                    if text.count(_PLACEHOLDER) == len(roles):
                        return text.split(_PLACEHOLDER)
            raise ValueError(f"the template does not render each of the roles {roles} once")

        user_prefix, final_delimiter, suffix = extract_delimiters("user", "assistant")
        _, history_delimiter, user_header, *_ = extract_delimiters("user", "assistant", "user", "assistant")
        generation_prompt = extract_delimiters("user", add_generation_prompt=True)[1]
        reply_delimiters = [generation_prompt, final_delimiter, history_delimiter]
        # A template that ignores `add_generation_prompt` does not show where a reply starts.
        if not generation_prompt.strip() or generation_prompt == suffix:
            reply_delimiters[0] = final_delimiter
        header = _THINK_TAG.split(final_delimiter)[0]
        header = header[: min(Prefix.similarity(header, delimiter) for delimiter in reply_delimiters)]
        system_delimiters = []
        with suppress(ValueError):
            system_delimiters = extract_delimiters("system", "user", "assistant")[:2]
        reply_prefixes = [delimiter.removeprefix(header) for delimiter in reply_delimiters]
        return cls(user_prefix, system_delimiters, header, reply_prefixes, user_header, suffix)


class ChatTemplateParser:
    """Recognizes the turns of text that the chat template of `renderer` produced, in any thinking mode.

    In a parsed reply, thinking is a leading `<think>` block, whatever markup the template uses.

    Raises:
        ValueError: The template does not render user and assistant messages.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        tokenizer = renderer.tokenizer
        modes = list(_iter_thinking_modes(renderer))
        default_mode = modes[0]
        self._suffix = default_mode.suffix
        self._block_patterns = list_block_patterns(tokenizer.get_chat_template())
        self._reply_start_pattern = self._compile_pattern(*(mode.reply_header for mode in modes))
        self._user_start_pattern = self._compile_pattern(*(mode.user_header for mode in modes))
        reply_prefixes = {prefix for mode in modes for prefix in mode.reply_prefixes}
        self._answer_prefix_pattern = self._compile_pattern(
            *(prefix for prefix in reply_prefixes if not _has_open_think_block(prefix))
        )
        generation_prefix = default_mode.reply_prefixes[0]
        self._opened_block = generation_prefix if _has_open_think_block(generation_prefix) else ""

        # For each way to start a conversation, the pattern that ends its system message, if it has one.
        system_end_by_prefix: dict[str, re.Pattern[str] | None] = {mode.user_prefix: None for mode in modes}
        system_delimiters = [mode.system_delimiters for mode in modes if mode.system_delimiters]
        system_end_pattern = self._compile_pattern(*(end for _, end in system_delimiters))
        for prefix, _ in system_delimiters:
            system_end_by_prefix.setdefault(prefix, system_end_pattern)
        bos_pattern = re.compile(rf"\A(?: |{re.escape(tokenizer.bos_token or '')})*+")
        # A trainer can pad with any control token that does not start a conversation.
        prefixes = [bos_pattern.sub("", prefix) for prefix in system_end_by_prefix]
        padding_tokens = [
            token
            for token in get_control_tokens(tokenizer)
            if not any(prefix.startswith(token) for prefix in prefixes)
        ]
        padding_alternatives = map(re.escape, [" ", *padding_tokens, tokenizer.bos_token or " "])
        self._padding_pattern = re.compile(rf"\A(?:{'|'.join(padding_alternatives)})*+")
        user_prefix = default_mode.user_prefix
        self._bos_prefix = user_prefix.removesuffix(self._strip_padding(user_prefix))
        # Longest first, so that the template's default system prompt is not parsed as a system message.
        self._prefix_patterns = [
            (self._compile_pattern(self._strip_padding(prefix)), system_end_by_prefix[prefix])
            for prefix in sorted(system_end_by_prefix, key=len)[::-1]
        ]
        self._first_line_pattern = self._compile_pattern(*(prefix.partition("\n")[0] for prefix in prefixes))

    def matches_start(self, text: str) -> bool:
        """Whether `text` starts with the template's first line. Tools change the later lines."""
        return self._first_line_pattern.match(self._strip_padding(text)) is not None

    def iter_reply_starts(self, text: str) -> Iterator[int]:
        """Yield the offset in `text` at which each assistant message starts, before any thinking."""
        return (match.end() for match in self._reply_start_pattern.finditer(text))

    def contains_reply(self, text: str) -> bool:
        """Whether `text` contains the delimiter between a user message and an assistant message."""
        return self._reply_start_pattern.search(text) is not None

    def contains_thinking(self, text: str) -> bool:
        """Whether any assistant message in `text` may have thinking."""
        return contains_thinking(text, self._block_patterns)

    def parse_messages(self, text: str, response: str = "") -> list[Message] | None:
        """Return the messages of `text`, or None if some turn cannot be parsed.

        `response` continues `text`, and is never searched for the start of a turn.
        """
        text = self._strip_padding(text)
        if not (first_turn := self._find_first_turn(text)):
            return None
        role, offset, end_pattern = first_turn
        messages: list[Message] = []
        # GLM's stop token is the one that starts a user message.
        stop_offset = len(self._renderer.strip_stop_tokens(text))
        while match := end_pattern.search(text, offset):
            if role == "assistant" and not response and match.start() >= stop_offset:
                break
            content = text[offset : match.start()]
            messages.append(
                {"role": role, "content": self._parse_reply(content) if role == "assistant" else content}
            )
            if role == "user":
                role, end_pattern = "assistant", self._user_start_pattern
            else:
                role, end_pattern = "user", self._reply_start_pattern
            offset = match.end()
        contents = [message["content"] for message in messages]
        contents.append(self._strip_suffix(self._parse_reply(text[offset:])))
        if role != "assistant" or any(map(self._contains_control_token, contents)):
            return None
        reply = self._strip_suffix(self._parse_reply(text[offset:] + response))
        return [*messages, {"role": role, "content": reply}]

    def parse_completion(self, completion: str) -> str:
        """Return the reply in text that the model generated after its default generation prompt."""
        is_opened_by_prompt = CLOSING_TAG in completion and not completion.lstrip().startswith(OPENING_TAG)
        if self._opened_block and is_opened_by_prompt:
            return self._opened_block + completion
        return convert_to_think_block(completion, self._block_patterns) or completion

    def complete_text(self, text: str, response: str = "") -> str:
        """Return `text` followed by `response`, with the template's BOS token and suffix."""
        if response:
            body = text + self._renderer.escape_control_tokens(self._strip_suffix(response))
        else:
            body = self._strip_suffix(text)
        return self._bos_prefix + self._strip_padding(body) + self._suffix

    def has_final_reply(self, text: str) -> bool:
        """Whether the last turn of `text` is an assistant message."""
        last_reply_offset, last_user_offset = (
            max((match.start() for match in pattern.finditer(text)), default=-1)
            for pattern in (self._reply_start_pattern, self._user_start_pattern)
        )
        return last_reply_offset > last_user_offset

    def _find_first_turn(self, text: str) -> tuple[str, int, re.Pattern[str]] | None:
        """Return the first message's role, its start offset, and the pattern that ends it."""
        for prefix_pattern, system_end_pattern in self._prefix_patterns:
            if match := prefix_pattern.match(text):
                if system_end_pattern:
                    return "system", match.end(), system_end_pattern
                return "user", match.end(), self._reply_start_pattern
        return None

    def _parse_reply(self, text: str) -> str:
        """Return the content of the assistant message whose text after the header is `text`."""
        prefix = match[0] if (match := self._answer_prefix_pattern.match(text)) else ""
        answer = text.removeprefix(prefix)
        if not prefix.strip():
            reply = convert_to_think_block(text, self._block_patterns) or answer
            thinking, answer = split_think_block(reply)
            if thinking != "":
                return reply
        # Thinking has ended, so a block at the start of the answer must not be the leading one.
        return answer if split_think_block(answer)[0] is None else OPENING_TAG + CLOSING_TAG + answer

    def _contains_control_token(self, content: str) -> bool:
        return self._renderer.control_token_pattern.search(_THINK_TAG.sub(" ", content)) is not None

    def _strip_padding(self, text: str) -> str:
        """Remove left padding and BOS tokens."""
        return self._padding_pattern.sub("", text)

    def _strip_suffix(self, reply: str) -> str:
        """A rollout ends with the template's suffix, with any stop token of the policy, or is truncated."""
        if self._suffix and reply.endswith(self._suffix):
            reply = reply.removesuffix(self._suffix)
        elif ending := self._renderer.strip_stop_tokens(self._suffix).rstrip():
            unpadded_reply = self._renderer.strip_stop_tokens(reply).rstrip()
            reply = unpadded_reply.removesuffix(ending) if unpadded_reply.endswith(ending) else reply
        return self._renderer.strip_stop_tokens(reply)

    def _compile_pattern(self, *delimiters: str) -> re.Pattern[str]:
        """Return a pattern that matches any of `delimiters`, longest first, with any date in them."""

        def escape_except_dates(text: str) -> str:
            return _DATE_PATTERN.join(map(re.escape, re.split(_DATE_PATTERN, text)))

        def build_alternative(delimiter: str) -> str:
            segments = re.split(rf"({self._renderer.control_token_pattern.pattern})(?!\Z)", delimiter)
            # Segments at odd indices are control tokens, after which some tokenizers decode a space.
            return "".join(
                escape_except_dates(segment) + (" ?" if index % 2 else "")
                for index, segment in enumerate(segments)
            )

        longest_first = filter(None, sorted(set(delimiters), key=len)[::-1])
        return re.compile("|".join(map(build_alternative, longest_first)) or r"\A")


def _iter_thinking_modes(renderer: Renderer) -> Iterator[_Delimiters]:
    """Yield the delimiters of the template's default mode, then those of each option that it accepts."""
    yield _Delimiters.from_renderer(renderer)
    for name, values in _THINKING_OPTION_VALUES.items():
        if name in renderer.tokenizer.get_chat_template():
            for value in values:
                with suppress(ValueError):
                    yield _Delimiters.from_renderer(renderer, **{name: value})


def _has_open_think_block(reply_prefix: str) -> bool:
    return reply_prefix.rstrip().endswith(OPENING_TAG)
