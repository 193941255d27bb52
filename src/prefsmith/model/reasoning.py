"""Separates a message's thinking from its answer, for `--reasoning keep` and `--reasoning strip`.

Thinking is a message field, or else one closed block at the start of the content. All other text is the
answer, so that a policy cannot hide a part of its answer from the reward model with an extra or missing tag.
"""

import re
from collections.abc import Callable
from typing import Any

from prefsmith.core.pair import Message

OPENING_TAG, CLOSING_TAG = "<think>", "</think>"
ZERO_WIDTH_SPACE = "\u200b"
# The fields that chat templates read.
_TEMPLATE_FIELDS = ("reasoning_content", "reasoning", "thinking")
REASONING_FIELDS = (*_TEMPLATE_FIELDS, "reasoning_details", "thought")

_THINKING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")
_PLACEHOLDER = "THINKING7f3a"


def _compile_block_pattern(opener: str, closer: str, answer_header: str = "") -> re.Pattern[str]:
    """Return a pattern for `opener` and the text up to the first `closer`, or to the end if there is none."""
    opener, closer, answer_header = map(re.escape, (opener, closer, answer_header))
    return re.compile(
        rf"(?:\A\s*+)?{opener}(?P<thinking>.*?)(?:(?P<closer>{closer})(?:{answer_header})?|\Z)", re.DOTALL
    )


_THINK_BLOCK = _compile_block_pattern(OPENING_TAG, CLOSING_TAG)
_ANALYSIS_CHANNEL = _compile_block_pattern(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"
)
# Other families' thinking blocks, by a text that only their chat templates contain.
_BLOCK_PATTERNS_BY_TEMPLATE_MARKER = {
    "<|channel|>analysis": [
        _ANALYSIS_CHANNEL,
        # The same channels, decoded with `skip_special_tokens`.
        re.compile(r"\Aanalysis(?P<thinking>.*?)(?P<closer>assistantfinal)", re.DOTALL),
    ],
    "<channel|>": [_compile_block_pattern("<|channel>thought\n", "<channel|>")],
    "[THINK]": [_compile_block_pattern("[THINK]", "[/THINK]")],
    "to=self": [
        _compile_block_pattern("to=self<|message|>", "<|eom|>", "<|start|>assistant to=user<|message|>")
    ],
    "<|content_thinking|>": [
        _compile_block_pattern("<|content_thinking|>", "<|end_message|>", "<|message_model|><|content_text|>")
    ],
}


def list_block_patterns(chat_template: str) -> list[re.Pattern[str]]:
    """Return the patterns of the thinking blocks, other than `<think>`, that `chat_template` uses."""
    return [
        pattern
        for marker, patterns in _BLOCK_PATTERNS_BY_TEMPLATE_MARKER.items()
        if marker in chat_template
        for pattern in patterns
    ]


def convert_to_think_block(text: str, block_patterns: list[re.Pattern[str]]) -> str | None:
    """Rewrite the block at the start of `text` with `<think>` tags. Return None if no pattern matches."""
    for pattern in block_patterns:
        if match := pattern.match(text):
            closing_tag = CLOSING_TAG if match["closer"] else ""
            return OPENING_TAG + _escape_tags(match["thinking"]) + closing_tag + text[match.end() :]
    return None


def split_think_block(text: str) -> tuple[str | None, str]:
    """Return the thinking and the answer in `text`. The thinking is None without a closed leading block."""
    match = _THINK_BLOCK.match(text) or _ANALYSIS_CHANNEL.match(text)
    if match and match["closer"]:
        return match["thinking"].strip(), text[match.end() :].lstrip()
    return None, text


def contains_thinking(text: str, block_patterns: list[re.Pattern[str]]) -> bool:
    """Whether `text` has a non-empty `<think>` block, or one of `block_patterns`, at any position."""
    matches = (match for pattern in (_THINK_BLOCK, *block_patterns) for match in pattern.finditer(text))
    return any(match["thinking"].strip() for match in matches)


def has_unopened_block(message: Message) -> bool:
    """Whether a result of `strip_thinking` is a reply with a closing tag and no opening tag."""
    closing_tag, opening_tag = map(_escape_tags, (CLOSING_TAG, OPENING_TAG))
    content = message["content"]
    return message["role"] == "assistant" and closing_tag in content and opening_tag not in content


def has_thinking_field(message: Message) -> bool:
    return any(message.get(name) for name in REASONING_FIELDS)


def move_thinking_parts(message: Message) -> Message:
    """If the content is a list of thinking parts and text parts, move the thinking to `reasoning_content`."""
    if not isinstance(parts := message["content"], list):
        return message
    thinking_parts = [part for part in parts if part.get("type") in _THINKING_PART_TYPES]
    other_parts = [part for part in parts if part.get("type") not in _THINKING_PART_TYPES]
    if not thinking_parts or any(part.get("type") != "text" for part in other_parts):
        return message
    content = "".join(part["text"] for part in other_parts)
    return message | {"content": content, "reasoning_content": _extract_text(thinking_parts)}


def strip_thinking(messages: list[Message]) -> list[Message]:
    """Return `messages` without the thinking of any assistant message."""
    return [_split_message(message)[1] for message in messages]


def keep_thinking(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Return `messages` with the response's thinking in a form that the chat template `render` outputs.

    Raises:
        ValueError: The template omits the thinking in every form.
    """
    start = find_response_start(messages)
    response = [_split_message(message) for message in messages[start:]]
    thinking_count = sum(bool(thinking) for thinking, _ in response)

    def build_messages(attach: Callable[[Message, str], Message], placeholder: str = "") -> list[Message]:
        return messages[:start] + [
            attach(message, placeholder or _escape_tags(thinking)) if thinking else message
            for thinking, message in response
        ]

    for attach in (_attach_as_fields, _attach_as_block, _attach_as_escaped_block):
        if (
            not thinking_count
            or render(build_messages(attach, _PLACEHOLDER)).count(_PLACEHOLDER) >= thinking_count
        ):
            return build_messages(attach)
    raise ValueError("it omits the thinking of a tool call, which --reasoning keep requires")


def find_response_start(messages: list[Message]) -> int:
    """Return the index after the last user message."""
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def move_think_block(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Move the last message's `<think>` block to the field from which the template reads thinking, if any."""
    *history, reply = messages
    thinking, answer = split_think_block(reply["content"])
    reply = reply | {"content": answer}
    if thinking and _PLACEHOLDER in render([*history, _attach_as_fields(reply, _PLACEHOLDER)]):
        return [*history, _attach_as_fields(reply, thinking)]
    return messages


def _attach_as_fields(message: Message, thinking: str) -> Message:
    return message | dict.fromkeys(_TEMPLATE_FIELDS, thinking)


def _attach_as_block(message: Message, thinking: str) -> Message:
    return message | {"content": f"{OPENING_TAG}\n{thinking}\n{CLOSING_TAG}\n\n{message['content']}"}


def _attach_as_escaped_block(message: Message, thinking: str) -> Message:
    """For the templates that delete everything before a closing tag."""
    return message | {"content": _escape_tags(_attach_as_block(message, thinking)["content"])}


def _split_message(message: Message) -> tuple[str, Message]:
    """Return the thinking of `message`, and `message` without it. Tags in the answer are escaped."""
    if message["role"] != "assistant":
        return "", message
    thinking: str | None
    answer = message["content"]
    if has_thinking_field(message):
        thinking = next(filter(None, (_extract_text(message.get(name)) for name in REASONING_FIELDS)), "")
    else:
        thinking, answer = split_think_block(answer)
    other_fields = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return (thinking or "").strip(), other_fields | {"content": _escape_tags(answer)}


def _extract_text(value: Any) -> str:
    """Return the text in a reasoning field: a string, a content part, or a list of those."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_extract_text, value)))
    if isinstance(value, dict):
        return _extract_text(value.get("thinking") or value.get("text") or value.get("summary"))
    return value if isinstance(value, str) else ""


def _escape_tags(text: str) -> str:
    """Insert a zero-width space into each think tag, because many templates delete the text around one."""
    return re.sub(r"<(?=/?think>)", f"<{ZERO_WIDTH_SPACE}", text)
