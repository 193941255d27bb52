"""Validation of a single pair."""

from typing import Any

from prefsmith.core.pair import Message, Pair, get_message_text
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row

EMPTY_CHOSEN, EMPTY_REJECTED = 1, 2
EMPTY_NOTE = "empty_response", "a response is empty, and is not labelled as the rejected one"

ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}


def validate_row(row: Row) -> Dropped | None:
    """Return the drop record of an unusable row, or None. The votes on `row` must already be merged."""
    if row.pair.status in ("tie", "unlabelled"):
        return row.to_undecided_dropped()
    error = find_structural_error(row.pair)
    if not error and has_unusable_empty_side(find_empty_side(row.pair), is_undecided=False):
        error = EMPTY_NOTE
    return row.to_dropped(*error) if error else None


def find_structural_error(pair: Pair) -> tuple[str, str] | None:
    """Return the reason code and detail of an error that does not depend on the label, or None."""
    for message in pair.prompt + pair.chosen + pair.rejected:
        if message["role"] not in ROLES:
            return "unknown_role", f"no chat template knows the role {message['role'][:40]!r}"
    if not any(map(_has_content, pair.prompt)):
        if pair.status == "unpaired":
            return "empty_prompt", "the response has no prompt"
        return "empty_prompt", "the two conversations have no prompt in common"
    if pair.status == "unpaired":
        if pair.chosen and pair.chosen[-1]["role"] != "assistant":
            return "no_response", "the conversation does not end with the assistant"
        has_content = pair.chosen and _has_content(pair.chosen[-1])
        return None if has_content else ("empty_response", "the response is empty")
    for name, messages in (("chosen", pair.chosen), ("rejected", pair.rejected)):
        if not messages:
            return "empty_response", f"the {name} response has no message"
        if messages[-1]["role"] != "assistant":
            return "no_response", f"the {name} conversation does not end with the assistant"
    if not _has_content(pair.chosen[-1]) and not _has_content(pair.rejected[-1]):
        return "empty_response", "both responses are empty"
    chosen_text, rejected_text = get_message_text(pair.chosen[-1]), get_message_text(pair.rejected[-1])
    has_same_ending = chosen_text.strip() == rejected_text.strip()
    if has_same_ending and _strip_contents(pair.chosen) == _strip_contents(pair.rejected):
        return "identical_responses", "the two responses are the same"
    return None


def find_empty_side(pair: Pair) -> int:
    """Return EMPTY_CHOSEN, EMPTY_REJECTED or 0, for a `pair` without a structural error."""
    if not _has_content(pair.chosen[-1]):
        return EMPTY_CHOSEN
    return 0 if not pair.rejected or _has_content(pair.rejected[-1]) else EMPTY_REJECTED


def has_unusable_empty_side(empty_side: Any, is_undecided: Any) -> Any:
    """Return whether a response is empty and not labelled as rejected. Takes scalars or arrays."""
    return (empty_side == EMPTY_CHOSEN) | ((empty_side == EMPTY_REJECTED) & is_undecided)


def _has_content(message: Message) -> bool:
    content = message["content"]
    is_nonempty = content.strip() if isinstance(content, str) else content
    return bool(is_nonempty or message.get("tool_calls") or message.get("function_call"))


def _strip_contents(messages: list[Message]) -> list[Message]:
    return [
        message | {"content": message["content"].strip()} if isinstance(message["content"], str) else message
        for message in messages
    ]
