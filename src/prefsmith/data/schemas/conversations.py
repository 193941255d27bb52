"""Splits a prompt and two responses, in any supported format, into a shared history and two sides.

A side is the list of messages that follows the shared history in one conversation of a pair.
"""

import re
from typing import Any

from prefsmith.core.pair import Message, get_message_text
from prefsmith.data.cells import RowError
from prefsmith.data.messages import (
    can_contain_turns,
    decode_messages,
    get_role,
    has_empty_last_reply,
    parse_transcript,
    to_history,
    to_messages,
)
from prefsmith.data.transcripts import SPECIAL_TOKEN, is_rendered

_JSON_START = re.compile(r"""\s*+\[?\s*\{\s*['"]""")
_UP_TO_LAST_SPACE = re.compile(r"(.*\S)\s", re.DOTALL)
_UP_TO_LAST_REPLY_LABEL = re.compile(
    r".*(?:\n[#* ]{0,5}(?i:assistant|response|answer|output|bot|ai)| ASSISTANT)(?::\*\*|\*\*:|:)", re.DOTALL
)

_UNKNOWN_TEMPLATE_ERROR = (
    "the text has a chat template's special tokens, but cannot be parsed into turns. "
    'Give it as a list of {"role", "content"}'
)

# The shared history, the first side and the second side.
SplitConversations = tuple[list[Message], list[Message], list[Message]]


def split_sides(
    prompt: Any, first: Any, second: Any, allow_implicit_prompt: bool
) -> tuple[SplitConversations, bool]:
    """Split `prompt` and the responses `first` and `second` into a shared history and two sides.

    Args:
        allow_implicit_prompt: If `prompt` is None, use the common prefix of two strings as the prompt.

    Returns:
        The split, and whether it contains `prompt`. Next to complete conversations, `prompt` may be only a
        title.

    Raises:
        RowError: There is no prompt, or a value cannot be parsed into messages.
    """
    if (
        type(prompt) is type(first) is type(second) is str
        and not can_contain_turns(prompt)
        and not can_contain_turns(first)
    ):
        replies = [{"role": "assistant", "content": first}], [{"role": "assistant", "content": second}]
        return ([{"role": "user", "content": prompt}], *replies), True
    prompt, first, second = _parse_transcripts(prompt, first, second)
    history = to_history(prompt)
    first_side = to_messages(first, "assistant")
    second_side = to_messages(second, "assistant")
    has_conversation = _is_conversation(first_side) or _is_conversation(second_side)
    if has_conversation and not history:
        first_side, second_side = (
            _complete_side(first_side, second_side),
            _complete_side(second_side, first_side),
        )
    if has_conversation and not _are_continuations(prompt, history, first_side, second_side):
        has_common_start = bool(first_side) and first_side[:1] == second_side[:1]
        if has_common_start and first_side[0] in history[1:] and history[0] != first_side[0]:
            # The sides repeat only the end of the prompt.
            earlier_turns = history[: history.index(first_side[0])]
            first_side = earlier_turns + first_side
            second_side = earlier_turns + second_side
        return _split_messages(first_side, second_side), all(message in first_side for message in history)
    if prompt is not None:
        if len(first_side) == 1 or len(second_side) == 1:
            return (history, first_side, second_side), True
        return _split_messages(history + first_side, history + second_side, shared_count=len(history)), True
    if _has_prompt_message(first_side) and first_side[:1] == second_side[:1]:
        return _split_messages(first_side, second_side), True
    if allow_implicit_prompt and isinstance(first, str) and isinstance(second, str):
        return _split_texts(first, second), True
    raise RowError(
        "empty_prompt", "the row has no prompt. Give one, or name its column: --columns prompt=NAME"
    )


def can_be_json(side: Any) -> bool:
    """A fast test that is false for sides that `decode_sides` would not change, such as ordinary text."""
    return side.lstrip().startswith(("{", "[")) if type(side) is str else type(side) is dict


def decode_sides(prompt: Any, first: Any, second: Any) -> tuple[Any, Any, Any]:
    """Decode sides that are serialized messages or {"messages", "tools"} objects. Also return the tools."""
    sides = decode_messages(first), decode_messages(second)
    if isinstance(sides[0], str) and isinstance(sides[1], str):
        return first, second, None
    is_serialized = isinstance(first, str) and isinstance(second, str)
    if is_serialized and prompt and not all(_is_response_to(prompt, side) for side in sides):
        # The prompt asks for such JSON, so the JSON is the text of the response.
        return first, second, None
    first_side, first_tools = _unwrap_messages(sides[0])
    second_side, second_tools = _unwrap_messages(sides[1])
    if first_tools != second_tools and not isinstance(first_side, str) and not isinstance(second_side, str):
        raise RowError("bad_message", "the two conversations have different 'tools'. Give both the same")
    return first_side, second_side, first_tools or second_tools


def get_embedded_prompt(response: Any) -> list[Any]:
    """Return the tools and all but the last message, if `response` is a complete conversation."""
    value, tools = _unwrap_messages(decode_messages(response))
    messages = parse_transcript(value) or to_messages(value, "assistant")
    return [tools, *messages[:-1]] if _is_conversation(messages) or _has_prompt_message(messages) else []


def _is_response_to(prompt: Any, side: Any) -> bool:
    """Whether `side` is messages that start with the assistant's, or that repeat the prompt's last turn."""
    messages = side.get("messages", side) if isinstance(side, dict) else side
    messages = messages if isinstance(messages, list) else [messages]
    if messages and get_role(messages[0]) in ("assistant", "function_call"):
        return True
    contents = [item.get("content", item.get("value")) for item in messages if isinstance(item, dict)]
    return any(get_message_text(message) in contents for message in to_history(prompt)[-1:])


def _unwrap_messages(side: Any) -> tuple[Any, Any]:
    """Return the messages and tools of a {"messages", "tools"} object, or any other `side` and None."""
    if not isinstance(side, dict) or "messages" not in side:
        return side, None
    if unknown_keys := [key for key, value in side.items() if value and key not in ("messages", "tools")]:
        raise RowError(
            "bad_message",
            f"a response has the key {unknown_keys[0]!r} in addition to 'messages'. Move it to a column, or "
            "give --columns chosen=NAME.messages,rejected=NAME.messages",
        )
    return side["messages"], side.get("tools") or None


def _parse_transcripts(prompt: Any, first: Any, second: Any) -> tuple[Any, Any, Any]:
    """Replace sides that are transcripts with messages, and remove a transcript's markers from others."""
    if not isinstance(first, str) or not isinstance(second, str):
        if is_rendered(prompt):
            _parse_rendered(prompt)  # Raises if the template is unknown.
        return prompt, first, second
    if is_rendered(prompt):
        # The assistant's header may be at the end of the prompt or at the start of the response.
        texts = [side if side.startswith(prompt.rstrip()) else prompt + side for side in (first, second)]
        return None, _parse_rendered(texts[0]), _parse_rendered(texts[1])
    if is_rendered(first) and is_rendered(second):
        return prompt, _parse_rendered(first), _parse_rendered(second)
    if prompt is None or str(prompt).strip() in first:
        first_messages, second_messages = parse_transcript(first), parse_transcript(second)
        if first_messages and second_messages:
            return prompt, first_messages, second_messages
    if has_empty_last_reply(parse_transcript(prompt)):
        # The space after "Assistant:" belongs to the transcript.
        return prompt, first.removeprefix(" "), second.removeprefix(" ")
    if isinstance(prompt, str) and "<extra_id_1>" in prompt:
        return prompt, first.removesuffix("\n<extra_id_1>"), second.removesuffix("\n<extra_id_1>")
    return prompt, first, second


def _parse_rendered(text: str) -> list[Message]:
    if messages := parse_transcript(text):
        return messages
    raise RowError("bad_message", _UNKNOWN_TEMPLATE_ERROR)


def _is_conversation(side: list[Message]) -> bool:
    """Whether `side` starts with a prompt message, as opposed to a reply."""
    return bool(side) and side[0]["role"] in ("system", "developer", "user")


def _has_prompt_message(side: list[Message]) -> bool:
    """Whether `side` has a prompt before its last message, as a chat that opens with a greeting does."""
    return any(message["role"] not in ("assistant", "tool", "function", "ipython") for message in side[:-1])


def _complete_side(side: list[Message], other_side: list[Message]) -> list[Message]:
    """If `side` is only a reply, prepend the conversation `other_side` up to its last user turn."""
    if not side or _is_conversation(side) or other_side[-1]["role"] == "user":
        return side
    user_turn_ends = [end for end, message in enumerate(other_side, 1) if message["role"] == "user"]
    return other_side[: max(user_turn_ends, default=0)] + side


def _are_continuations(
    prompt: Any, history: list[Message], first: list[Message], second: list[Message]
) -> bool:
    """Whether `prompt` is a list of messages, and neither side repeats its last message."""
    return (
        isinstance(prompt, list) and bool(history) and history[-1] not in first and history[-1] not in second
    )


def _split_messages(first: list[Message], second: list[Message], shared_count: int = 0) -> SplitConversations:
    """Split two complete conversations where they diverge. Each side keeps at least its last message."""
    max_shared_count = min(len(first), len(second)) - 1
    while shared_count < max_shared_count and first[shared_count] == second[shared_count]:
        shared_count += 1
    return first[:shared_count], first[shared_count:], second[shared_count:]


def _split_texts(first: str, second: str) -> SplitConversations:
    """Split two strings into the prompt that both start with, and two responses."""
    mismatch_indices = (
        index
        for index, (first_character, second_character) in enumerate(zip(first, second, strict=False))
        if first_character != second_character
    )
    prompt = first[: next(mismatch_indices, len(second))]
    if SPECIAL_TOKEN.search(prompt):
        raise RowError("bad_message", _UNKNOWN_TEMPLATE_ERROR)
    if parse_transcript(first) or parse_transcript(second):
        raise RowError("bad_message", "only one side is a transcript. Give both in the same format")
    if _JSON_START.match(prompt):
        raise RowError(
            "bad_message",
            "the row has no prompt, and its responses are JSON that does not decode to messages. "
            "Correct the JSON, or name the prompt's column: --columns prompt=NAME",
        )
    if labelled_prompt := _UP_TO_LAST_REPLY_LABEL.match(prompt):
        # Common text after the label belongs to the responses.
        prompt = labelled_prompt[0]
    elif any(text[len(prompt) :][:1].strip() for text in (first, second)):
        # The texts diverge inside a word. A prompt can end there only in a script without spaces.
        if complete_words := _UP_TO_LAST_SPACE.match(prompt):
            prompt = complete_words[1]
        elif prompt.isascii():
            prompt = ""
    if not prompt.strip():
        raise RowError(
            "empty_prompt",
            "the responses do not start with a common prompt. Name its column: --columns prompt=NAME",
        )
    return (
        to_messages(prompt, "user"),
        to_messages(first[len(prompt) :], "assistant"),
        to_messages(second[len(prompt) :], "assistant"),
    )
