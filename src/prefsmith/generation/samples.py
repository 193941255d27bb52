"""One sample of a policy, and its form in the reply store."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.judging.backends.base import REFUSED
from prefsmith.judging.response_cache import Reply
from prefsmith.model.reasoning import OPENING_TAG, split_think_block

# Reason codes of a sample without a response.
EMPTY = "empty"
CUT_OFF_IN_REASONING = "cut_off_in_reasoning"


@dataclass(frozen=True, slots=True)
class Sample:
    """An assistant message. Its JSON is the text of a stored `Reply`."""

    content: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    is_cut_off: bool = False
    is_filtered: bool = False  # By the server's content filter.
    is_context_full: bool = False  # Whether a higher reply limit would not fit in the context window.

    @classmethod
    def from_text(cls, text: str, reasoning: str = "", **fields: Any) -> Sample:
        """Return the sample, with a leading thinking block of `text` moved to `reasoning`."""
        if not reasoning:
            thinking, text = split_think_block(text)
            if thinking is None and fields.get("is_cut_off") and text.lstrip().startswith(OPENING_TAG):
                thinking, text = text.lstrip().removeprefix(OPENING_TAG), ""
            reasoning = thinking or ""
        # Servers leave the blank line between the reasoning and the answer in the answer.
        return cls(text.lstrip("\n") if reasoning else text, reasoning.strip(), **fields)

    @classmethod
    def from_reply(cls, reply: Reply) -> Sample:
        return cls(**from_json(reply.text))

    def to_reply(self, reply_limit: int, tokens_in: int, tokens_out: int) -> Reply:
        cut_at = reply_limit if self.is_cut_off else None
        return Reply(to_json(self).decode(), None, cut_at, tokens_in, tokens_out)

    @property
    def error_reason(self) -> str | None:
        """Why the sample is not a response, or None if it is one."""
        if self.is_filtered:
            return REFUSED
        if self.content.strip() or self.tool_calls:
            return None
        return CUT_OFF_IN_REASONING if self.is_cut_off else EMPTY

    @property
    def merge_key(self) -> tuple[object, ...]:
        """Equal for identical samples, apart from surrounding whitespace and the ids of tool calls."""
        calls = [to_canonical_json(call["function"]) for call in self.tool_calls]
        return self.content.strip(), self.reasoning, self.is_cut_off, *calls

    def to_message_fields(self) -> dict[str, Any]:
        optional_fields = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"content": self.content} | {name: value for name, value in optional_fields.items() if value}


def derive_seed(sample_key: str) -> int:
    """Return a seed of 30 bits. Some servers parse it as an int32, and add the index of each choice."""
    return int(hash_texts([sample_key])[:8], 16) >> 2
