"""Converts cell values to lists of chat messages."""

import re
from collections.abc import Iterable
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import STANDARD_ROLES, Message
from prefsmith.data.cells import RowError, decode_literal, to_text
from prefsmith.data.media import attach_media, find_media_columns, take_media
from prefsmith.data.transcripts import TRANSCRIPT_START, is_rendered, parse_turns

_ROLE_ALIASES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "observation": "tool",
    "tool_response": "tool",
    "tool_call": "function_call",
}
_CONTENT_KEYS = ("content", "value", "parts", "text")
# A message with one of these needs no content.
_BODY_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_JSON_MESSAGES = re.compile(r"""\s*+\[?\s*\{\s*['"](role|content|from|value|messages|tools)['"]\s*:""")
_HELPSTEER_TURN = re.compile(r"\r?\n<extra_id_1>(Assistant|User)\r?\n")


def to_messages(value: Any, role: str) -> list[Message]:
    """Convert a list of messages, one message, or the text of a message from `role` to a message list."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, list):
        return [_normalize_message(item) for item in value]
    if isinstance(value, dict):
        return [_normalize_message(value)]
    return [{"role": role, "content": to_text(value)}]


def to_history(prompt: Any) -> list[Message]:
    """Convert `prompt` to messages. A transcript in one string is split into its turns."""
    if isinstance(prompt, str):
        turns = parse_transcript(prompt)
        if has_empty_last_reply(turns):
            return turns[:-1]
        if turns and is_rendered(prompt):
            return turns
        if "<extra_id_1>" in prompt:
            turns = _build_messages(["user", *_HELPSTEER_TURN.split(prompt)])
            return turns[:-1] if has_empty_last_reply(turns) else turns
    return [] if prompt is None else to_messages(prompt, "user")


def build_rollouts(prompt: Any, responses: Iterable[Any]) -> list[dict[str, Any]]:
    """Return a {"prompt", "response"} dict for each of `responses`."""
    if isinstance(responses, str):
        raise PrefsmithError("`responses` is a single string. Give a list of responses.")
    prompt = prompt if isinstance(prompt, str) else list(prompt)
    return [
        {"prompt": prompt, "response": [response] if isinstance(response, dict) else response}
        for response in responses
    ]


def decode_messages(value: Any) -> Any:
    """Decode a string that serializes messages or a {"messages": ...} object. Return other values as is."""
    if isinstance(value, str) and _JSON_MESSAGES.match(value):
        data = decode_literal(value.strip())
        items = data if isinstance(data, list) else [data]
        # {"from": "USD", "value": 5} has the keys of a message, but no role.
        if all(map(_has_message_keys, items)) and any(
            "messages" in item or get_role(item) in (*STANDARD_ROLES, "function_call") for item in items
        ):
            return data
    return value


def _has_message_keys(item: Any) -> bool:
    return isinstance(item, dict) and (
        isinstance(item.get("messages"), list)
        or any(map(set(item).issuperset, ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})))
    )


def get_role(item: Any) -> str | None:
    """Return the standard role of an unvalidated message."""
    return _normalize_role(str(item.get("role", item.get("from")))) if isinstance(item, dict) else None


def can_contain_turns(text: str) -> bool:
    """A fast test that is false for text that cannot be a transcript."""
    return "<extra_id_1>" in text or TRANSCRIPT_START.match(text) is not None


def has_empty_last_reply(turns: list[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip()


def parse_transcript(value: object) -> list[Message]:
    """Return the messages of a dialogue in one string, or an empty list for any other value."""
    turns = parse_turns(value) if isinstance(value, str) else []
    return [{"role": _normalize_role(speaker), "content": content} for speaker, content in turns]


def _build_messages(pieces: list[str]) -> list[Message]:
    """Build messages from `pieces`, in which speakers and contents alternate."""
    return [
        {"role": _normalize_role(speaker), "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def _normalize_message(item: Any) -> Message:
    """Convert a message in any supported format to `role`, `content` and its other non-null fields."""
    if not isinstance(item, dict):
        raise RowError("bad_message", 'a list holds something other than messages. Use {"role", "content"}')
    if len(item) == 2 and item.get("role") in STANDARD_ROLES and isinstance(item.get("content"), str):
        return {"role": item["role"], "content": item["content"]}
    # In Parquet, each message has the keys of all other messages, with null values.
    fields = {key.strip().lower(): value for key, value in item.items() if value is not None}
    role_key, content_key = ("role", "content") if "role" in fields else ("from", "value")
    if content_key not in fields:
        content_key = next((key for key in _CONTENT_KEYS if key in fields), content_key)
    role = fields.pop(role_key, None)
    has_body = content_key in item or not fields or fields.keys() & {content_key, *_BODY_KEYS}
    if not isinstance(role, str) or not has_body:
        raise RowError("bad_message", 'a message lacks its role or content. Use {"role", "content"}')
    content = fields.pop(content_key, None)
    # `loss_weight` is one trainer's loss mask. Keeping it would give equal pairs different ids.
    fields.pop("loss_weight", None)
    role = _normalize_role(role)
    if role == "function_call":
        fields["tool_calls"] = content
        role = "assistant"
        content = None
    if isinstance(content, list):
        content = _normalize_content_parts(content, fields)
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = list(map(_normalize_tool_call, _to_call_list(calls)))
    media = take_media(fields, find_media_columns(list(fields))) if fields else None
    message = {"role": role, "content": content if isinstance(content, list) else to_text(content), **fields}
    return attach_media([message], media)[0] if media else message


def _normalize_content_parts(parts: list[Any], fields: Message) -> str | list[Any]:
    """Return `parts` as one string, or as a list if they include media.

    Tool calls and reasoning are moved to the message's `fields`.
    """
    content_parts = []
    for part in parts:
        if not isinstance(part, dict):
            raise RowError("bad_message", 'a content part is not an object. Use {"type": "text", "text"}')
        payload = part.get("text") or part.get("value")
        # In Gemini's and Bedrock's formats, a part has no `type`, and its key tells what it holds.
        other_keys = (key for key, value in part.items() if value and not payload)
        part_type = part.get("type") or ("reasoning" if part.get("thought") else next(other_keys, "text"))
        if part_type == "tool_call":
            fields["tool_calls"] = [*_to_call_list(fields.get("tool_calls") or []), payload]
        elif part_type == "reasoning":
            fields["reasoning_content"] = to_text(payload)
        elif part_type in ("text", "input_text", "output_text"):
            content_parts.append({"type": "text", "text": to_text(payload)})
        else:
            non_null_fields = {key: value for key, value in part.items() if value is not None}
            content_parts.append(non_null_fields | {"type": part_type})
    if all(part["type"] == "text" for part in content_parts):
        return "".join(part["text"] for part in content_parts)
    return content_parts


def _to_call_list(value: Any) -> list[Any]:
    calls = decode_literal(value)
    return calls if isinstance(calls, list) else [calls]


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    """Return `call` in the format of chat templates, in which the arguments are an object, not JSON text."""
    call = decode_literal(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("bad_message", 'a tool call has no name. Use {"function": {"name", "arguments"}}')
    arguments = decode_literal(function.get("arguments") or {})
    id_field = {"id": call["id"]} if call.get("id") else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _normalize_role(spelling: str) -> str:
    role = spelling.strip().lower()
    return _ROLE_ALIASES.get(role, role)
