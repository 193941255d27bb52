"""Converts output records to the formats of other trainers."""

from itertools import count
from typing import Any

from prefsmith.core.hashing import to_canonical_json
from prefsmith.core.pair import Message, Pair
from prefsmith.core.settings.cleaning import Format

Record = dict[str, Any]

_SHAREGPT_ROLES = {"user": "human", "assistant": "gpt", "tool": "observation", "function": "observation"}
# The message fields that each format holds. ShareGPT links a tool result to its call by position.
_SHAREGPT_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
_OPENAI_FIELDS = _SHAREGPT_FIELDS | {"name", "function_call", "refusal"}


def describe_format_mismatch(pair: Pair, output_format: Format) -> str | None:
    """Return why `output_format` cannot represent `pair` without loss, or None if it can."""
    if output_format in ("trl", "ab", "kto"):
        return None
    if len(pair.chosen) > 1 or len(pair.rejected) > 1:
        return (
            f"{output_format} holds one reply per side, and these conversations diverge before the last "
            "turn. Use --format trl"
        )
    messages = (*pair.prompt, *pair.chosen, *pair.rejected)
    if not all(isinstance(message["content"], str) for message in messages):
        return f"{output_format} cannot hold images or other media. Use --format trl"
    for message in messages:
        can_be_named = output_format == "openai" or _SHAREGPT_ROLES.get(message["role"]) == "observation"
        for name in sorted(message.keys() - (_OPENAI_FIELDS if can_be_named else _SHAREGPT_FIELDS)):
            if message[name] not in ("", [], {}):
                return f"{output_format} cannot hold the message field {name[:40]!r}. Use --format trl"
    if output_format == "sharegpt":
        turns = pair.prompt[1:] if pair.prompt[0]["role"] == "system" else pair.prompt
        is_reply = [message["role"] == "assistant" for message in (*turns, *pair.chosen)]
        is_alternating = is_reply == [False, True] * (len(is_reply) // 2)
        if not is_alternating or any(message["role"] not in _SHAREGPT_ROLES for message in turns):
            return "sharegpt needs turns that alternate. Use --format trl"
        for message in messages:
            if message["content"] and "tool_calls" in message:
                return "sharegpt cannot hold text and a tool call in one message. Use --format trl"
    return None


def convert_record(record: Record, output_format: Format) -> Record:
    """Convert a result of `Pair.to_record` to `output_format`, which must not be kto."""
    converters = {
        "trl": _to_trl_record,
        "ab": _to_ab_record,
        "sharegpt": _to_sharegpt_record,
        "openai": _to_openai_record,
    }
    return converters[output_format](record)


def to_kto_record(record: Record, side: str, label: bool) -> Record:
    """Return the row of TRL's unpaired preference format for the response `side` of `record`."""
    converted = {"prompt": record["prompt"], "completion": record[side], "label": label}
    return converted | {name: record[name] for name in ("source", "tools", "licence") if name in record}


def _to_trl_record(record: Record) -> Record:
    """Rename the response of unpaired feedback, so that a trainer cannot mistake it for a winner."""
    if record.get("status") != "unpaired":
        return record
    return {
        "completion" if name == "chosen" else name: value
        for name, value in record.items()
        if name != "rejected"
    }


def _to_ab_record(record: Record) -> Record:
    """Rename `chosen` and `rejected`, so that a trainer cannot mistake a tie for a win."""
    new_names = {"chosen": "response_a", "rejected": "response_b"}
    converted = {new_names.get(name, name): value for name, value in record.items() if name != "status"}
    converted["winner"] = {None: "a", "tie": "tie", "unlabelled": None}[record.get("status")]
    return converted


def _to_sharegpt_record(record: Record) -> Record:
    prompt = record["prompt"]
    has_system_message = prompt[0]["role"] == "system"
    turns = prompt[1:] if has_system_message else prompt
    tools = [tool.get("function", tool) for tool in record.get("tools", ())]
    # Every row has every column, since LLaMA-Factory declares them for the whole file.
    return {
        "conversations": [_to_sharegpt_turn(message) for message in turns],
        "chosen": _to_sharegpt_turn(record["chosen"][0]),
        "rejected": _to_sharegpt_turn(record["rejected"][0]),
        "system": prompt[0]["content"] if has_system_message else "",
        "tools": to_canonical_json(tools) if tools else "",
        "source": record["source"],
    }


def _to_sharegpt_turn(message: Message) -> dict[str, str]:
    if calls := [call["function"] for call in message.get("tool_calls", ())]:
        return {"from": "function_call", "value": to_canonical_json(calls[0] if len(calls) == 1 else calls)}
    return {"from": _SHAREGPT_ROLES[message["role"]], "value": message["content"]}


def _to_openai_record(record: Record) -> Record:
    """OpenAI's API requires arguments as JSON text, and the id of its call in every tool result."""
    call_numbers = count(1)
    pending_call_ids: list[str] = []

    def convert_tool_call(call: dict[str, Any]) -> dict[str, Any]:
        call_id = call.get("id") or f"call_{next(call_numbers)}"
        pending_call_ids.append(call_id)
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = to_canonical_json(arguments)
        return call | {"id": call_id, "function": call["function"] | {"arguments": arguments}}

    def convert_message(message: Message) -> Message:
        if "tool_calls" in message:
            pending_call_ids.clear()
            return message | {"tool_calls": [convert_tool_call(call) for call in message["tool_calls"]]}
        if message["role"] == "tool" and pending_call_ids:
            return {"tool_call_id": pending_call_ids.pop(0)} | message
        return message

    request = {"messages": [convert_message(message) for message in record["prompt"]]}
    if "tools" in record:
        request["tools"] = record["tools"]
    if "parallel_tool_calls" in record["meta"]:
        request["parallel_tool_calls"] = record["meta"]["parallel_tool_calls"]
    return {
        "input": request,
        "preferred_output": [convert_message(record["chosen"][0])],
        "non_preferred_output": [convert_message(record["rejected"][0])],
    }
