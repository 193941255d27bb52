"""The input and the result of checking one response."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefsmith.core.pair import Message

# Abstention reasons.
ERROR, TIMEOUT, BAD_REFERENCE = "error", "timeout", "bad_reference"
NO_REFERENCE, CUT_OFF, AMBIGUOUS, DECLINED = "no_reference", "cut_off", "ambiguous", "declined"
FAILURE_REASONS = (ERROR, TIMEOUT, BAD_REFERENCE)
ABSTENTION_REASONS = (*FAILURE_REASONS, NO_REFERENCE, CUT_OFF, AMBIGUOUS, DECLINED)


@dataclass(frozen=True, slots=True)
class VerifierInput:
    """One response to check."""

    response: str
    reference: Any = None  # From `Verifier.get_reference`.
    prompt: Sequence[Message] = ()
    row: Mapping[str, Any] = field(default_factory=dict)  # The input row's other columns.
    is_cut_off: bool = False  # Whether generation stopped at the token limit.
    index_base: int | None = (
        0  # The first option's number. With None, a numeric reference is an option's text.
    )


@dataclass(frozen=True, slots=True)
class Abstention:
    """Why a response is neither correct nor incorrect."""

    reason: str
    detail: str = ""


Outcome = bool | Abstention


@dataclass(frozen=True)
class CheckInfo:
    """What a worker reports once it has loaded the verifier."""

    needs_reference: bool
    source_hash: str = ""  # Of the file that defines a user's function.
    accepts_reference: bool = True
