"""The interface of a backend for judges and policies: an HTTP server, Batch API files, or a local model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from prefsmith.judging.response_schemas import ResponseSchema

# Reason codes of a request without a reply.
TOO_LONG = "too_long"
REFUSED = "refused"
FAILED = "failed"
PENDING = "pending"
OVER_BUDGET = "over_budget"
# These requests may get a reply in a later run.
UNFINISHED = (FAILED, PENDING, OVER_BUDGET)
# These requests will get a reply in a later run, so nothing that depends on them is decided yet.
PENDING_REASONS = (PENDING, OVER_BUDGET)

DEFAULT_MAX_REPLY_TOKENS = 1024
# For requests with `is_sampled`, so that samples differ. Other requests are decoded greedily.
SAMPLING_TEMPERATURE = 0.7

# Receives the key of each finished request, and whether it has a reply. It may raise to stop the run.
ProgressCallback = Callable[[str, bool], object]


@dataclass(frozen=True, slots=True)
class Request:
    """A rendered prompt, with the key under which its reply is stored."""

    key: str
    prompt: str  # For a policy, the text of the conversation, which is used only to estimate its size.
    schema: type[ResponseSchema] | None  # None for a policy, whose reply is free text.
    is_sampled: bool
    sample_count: int = 1
    # For a policy, the fields of the request body: the messages, the tools and the sampling parameters.
    body_fields: Mapping[str, Any] = field(default_factory=dict)


class Backend(Protocol):
    """Sends requests to one model, and writes the replies to a `ReplyStore`."""

    @property
    def identity(self) -> str:
        """The part of a request key that identifies the model."""

    def get_reply_limit(self, prompt: str) -> int:
        """Return the current maximum number of tokens in the reply to `prompt`."""

    def can_fit_prompt(self, prompt: str) -> bool:
        """Return whether `prompt` and a reply fit in the context window. True if its size is unknown."""

    def complete_requests(self, requests: Iterable[Request], on_progress: ProgressCallback) -> dict[str, str]:
        """Store each reply as it arrives. Return the reason code, by key, of each request without a reply."""

    def unload_model(self) -> None:
        """Free the model's memory until the next request."""
