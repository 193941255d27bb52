"""Rendering of chat messages for the labelling app and the reports, with the text that a judge receives."""

import json
import re
from typing import Any

from prefsmith.core.display.json_format import format_json
from prefsmith.core.display.markup import render_markdown, render_plain_text
from prefsmith.core.pair import Message, Pair
from prefsmith.judging.prompt_templates import format_message, get_history, list_tool_calls

_INDENTED_LINE = re.compile(r"\n(?:    |\t)")
# A stricter pattern for assistant messages, because models also indent list items.
_INDENTED_CODE = re.compile(r"[:{]\n(?:    |\t)\s{0,16}[a-z_]")
# The roles of tool definitions and tool results, which are data and not Markdown.
DATA_ROLES = ("tools", "tool", "function", "observation", "ipython")
_MAX_EXCERPT_TURNS = 4
_MAX_EXCERPT_LENGTH = 3000  # Characters per turn.


def render_messages(messages: list[Message]) -> list[dict[str, str]]:
    """Return the `role`, the plain `text` and the sanitized `html` of each message."""
    return list(map(_render_message, messages))


def render_excerpt(pair: Pair) -> dict[str, Any]:
    """Render the last turns of the conversation and of each response, cut to a size that suits a report."""
    return {
        "conversation": _render_last_turns(get_history(pair)),
        "sides": [_render_last_turns(pair.chosen), _render_last_turns(pair.rejected)],
    }


def list_displayed_texts(message: Message) -> list[str]:
    """Return the plain text of the content of `message`, followed by that of each tool call."""
    content = format_message({"role": message["role"], "content": message["content"]})
    if message["role"] in DATA_ROLES:
        content = format_json(content)
    return [content, *map(_format_tool_call, list_tool_calls(message))]


def _render_last_turns(messages: list[Message]) -> dict[str, Any]:
    turns = [_render_message(message, _MAX_EXCERPT_LENGTH) for message in messages[-_MAX_EXCERPT_TURNS:]]
    return {
        "turns": [turn | {"cut_length": max(0, len(turn["text"]) - _MAX_EXCERPT_LENGTH)} for turn in turns],
        "omitted_count": len(messages) - len(turns),
    }


def _render_message(message: Message, max_length: int | None = None) -> dict[str, str]:
    role = message["role"]
    content, *calls = list_displayed_texts(message)
    text = "\n".join(filter(None, [content, *calls]))
    if max_length and len(text) > max_length:
        calls = list(filter(None, [text[len(content) : max_length].lstrip("\n")]))
        content = content[:max_length]
    html = _render_content(role, content) + "".join(map(render_plain_text, calls))
    return {"role": role, "text": text, "html": html}


def _render_content(role: str, text: str) -> str:
    # Markdown would strip the indentation of unfenced code.
    code_pattern = _INDENTED_CODE if role == "assistant" else _INDENTED_LINE
    has_unfenced_code = "```" not in text and code_pattern.search(text)
    return render_plain_text(text) if has_unfenced_code or role in DATA_ROLES else render_markdown(text)


def _format_tool_call(call: Any) -> str:
    """Format `call`, whose arguments are an object or JSON text. Any other structure is shown whole."""
    if not isinstance(call, dict) or call.keys() != {"name", "arguments"}:
        return f"Calls {format_json(json.dumps(call, default=str))}"
    arguments = call["arguments"]
    arguments_text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    return f"Calls {call['name']}({format_json(arguments_text)})"
