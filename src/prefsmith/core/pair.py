"""The preference pair, which is the record type of every stage, and helpers for its messages."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from prefsmith.core.hashing import hash_texts, to_canonical_json

Message = dict[str, Any]
Conversation = tuple[list[Message], list[dict[str, Any]] | None]

Status = Literal["tie", "unlabelled", "unpaired"]

STANDARD_ROLES = ("user", "assistant", "system")

_OPTIONAL_FIELDS = ("tools", "weight", "margin", "soft_label", "list_id", "licence", "status")


@dataclass(frozen=True, slots=True)
class Pair:
    """Two responses to one prompt. `chosen` is labelled better than `rejected`, unless `status` is set.

    Unpaired feedback is one rated response: `status` is "unpaired", the response is in `chosen` whether it
    is good or bad, `rejected` is empty, and `soft_label` is the rating.

    Args:
        prompt: The conversation before the responses, as messages with a `role` and a `content`.
        chosen: The messages of the preferred response.
        rejected: The messages of the other response.
        source: The name of the data set or file that the pair came from.
        meta: The input row's other columns.
        tools: Definitions of the tools that the assistant can call.
        weight: The pair's weight in the training loss.
        margin: The strength of the preference for `chosen`.
        soft_label: The fraction of the votes that went to `chosen`, or the rating of an unpaired response
            from 0 (worst) to 1 (best).
        list_id: An id shared by the pairs made from one list of three or more responses.
        licence: The licence of the pair's data.
        status: "tie" or "unlabelled" if neither response is labelled better, or "unpaired".
        id: By default, a hash of the prompt, the tools and both responses regardless of their order. It is
            computed once, so flipping or editing the pair does not change it.
        vote_counts: The input row's votes for `chosen`, for `rejected` and for a tie, if it has a list of
            votes. They are used to merge the rows of one pair, and are not part of the output record.
    """

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    source: str = ""
    meta: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    weight: float | None = None
    margin: float | None = None
    soft_label: float | None = None
    list_id: str | None = None
    licence: str | None = None
    status: Status | None = None
    id: str = ""
    vote_counts: Sequence[int] = field(default=(0, 0, 0), repr=False, compare=False)
    _hashes: tuple[str, str, str] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.id:
            prompt_hash, *response_hashes = self.hashes
            object.__setattr__(self, "id", hash_texts([prompt_hash, *sorted(response_hashes)]))

    @property
    def hashes(self) -> tuple[str, str, str]:
        """Hashes of the current prompt with its tools, the chosen response and the rejected response."""
        if (hashes := self._hashes) is None:
            prompt_hash = hash_messages(self.prompt)
            if self.tools:
                prompt_hash = hash_texts([prompt_hash, to_canonical_json(self.tools)])
            hashes = prompt_hash, hash_messages(self.chosen), hash_messages(self.rejected)
            object.__setattr__(self, "_hashes", hashes)
        return hashes

    @property
    def winner(self) -> str:
        """The label, as the hash of the chosen response."""
        return self.hashes[1]

    @property
    def texts(self) -> tuple[str, str, str]:
        """The text of the prompt, of the chosen response and of the rejected one."""
        return (
            join_message_texts(self.prompt),
            join_message_texts(self.chosen),
            join_message_texts(self.rejected),
        )

    @property
    def lengths(self) -> tuple[int, int]:
        """The character counts of the chosen and the rejected response."""
        return len(join_message_texts(self.chosen)), len(join_message_texts(self.rejected))

    @property
    def conversations(self) -> list[Conversation]:
        """The whole chosen and the whole rejected conversation, each with the tools.

        Unpaired feedback has only the first.
        """
        sides = [self.chosen] if self.status == "unpaired" else [self.chosen, self.rejected]
        return [(self.prompt + side, self.tools) for side in sides]

    def flipped(self) -> Pair:
        """Return the pair with its responses swapped.

        `margin`, `soft_label` and `vote_counts` are cleared, because they describe the old label.
        """
        sides: dict[str, Any] = {"chosen": self.rejected, "rejected": self.chosen, "vote_counts": (0, 0, 0)}
        return replace(self, **sides, meta=swap_meta_sides(self.meta), margin=None, soft_label=None)

    def to_record(self) -> dict[str, Any]:
        """Return the pair as a row of TRL's conversational format."""
        record = {
            "id": self.id,
            "prompt": self.prompt,
            "chosen": self.chosen,
            "rejected": self.rejected,
            "source": self.source,
            "meta": self.meta,
        }
        for name in _OPTIONAL_FIELDS:
            if (value := getattr(self, name)) is not None:
                record[name] = value
        return record


def swap_meta_sides(meta: dict[str, Any], column_pairs: Iterable[Sequence[str]] = ()) -> dict[str, Any]:
    """Return a copy of `meta` for the flipped pair.

    Values are swapped between columns such as `score_chosen` and `score_rejected`, and between the two
    columns of each of `column_pairs`.
    """
    columns = {normalize_name(name): name for name in meta}
    inferred_pairs = [(name, name.replace("chosen", "rejected")) for name in columns if "chosen" in name]
    swapped = dict(meta)
    for first, second in (*inferred_pairs, *(map(normalize_name, names) for names in column_pairs)):
        if first in columns and second in columns:
            swapped[columns[first]] = meta[columns[second]]
            swapped[columns[second]] = meta[columns[first]]
    # The `judge` command writes `verdict` and `opinions` relative to the chosen response.
    if (verdict := meta.get("verdict")) in ("chosen", "rejected"):
        swapped["verdict"] = "rejected" if verdict == "chosen" else "chosen"
    if verdict and isinstance(signed_votes := meta.get("opinions"), dict):
        swapped["opinions"] = {
            judge: -vote if isinstance(vote, int | float) else vote for judge, vote in signed_votes.items()
        }
    return swapped


def get_message_text(message: Message) -> str:
    """Return the text of a message whose content is a string or a list of multimodal parts."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if isinstance(part.get("text"), str))


def join_message_texts(messages: list[Message]) -> str:
    return get_message_text(messages[0]) if len(messages) == 1 else "\n".join(map(get_message_text, messages))


def is_plain(message: Message) -> bool:
    """Return whether `message` has only a role and a string content."""
    return len(message) == 2 and isinstance(message["content"], str)


def hash_messages(messages: list[Message]) -> str:
    parts: list[str] = []
    for message in messages:
        if is_plain(message):
            parts += message["role"], message["content"], ""
        else:
            parts += message["role"], "", to_canonical_json(message)
    return hash_texts(parts)


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` without case or separators, so that `Response A` equals `response_a`."""
    return re.sub(r"[\W_]+", "", name.casefold())
