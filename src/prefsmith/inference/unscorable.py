"""The policy for rollouts that cannot be scored. Worker processes import this module, and have no torch."""

from collections.abc import Iterable, Sequence
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.model.packing import Tokens

Encoding = Tokens | Unscorable
Reward = float | Unscorable


def check_scorable(items: Iterable[object], policy: str | float) -> None:
    """If `policy` is "raise", raise `PrefsmithError` for the first `Unscorable` in `items`."""
    for position, item in enumerate(items, 1):
        if policy == "raise" and isinstance(item, Unscorable):
            raise PrefsmithError(
                f"Conversation {position} cannot be scored: {item.detail}. "
                "To continue an RL run, set `unscorable` or serve's --unscorable."
            )


def select_scorable(encodings: Sequence[Encoding]) -> list[Tokens]:
    return [encoding for encoding in encodings if not isinstance(encoding, Unscorable)]


def insert_unscorable(encodings: Sequence[Encoding], rewards: Iterable[float]) -> list[Reward]:
    """Return `encodings` with each token sequence replaced by the next of `rewards`."""
    reward_iterator = iter(rewards)
    return [item if isinstance(item, Unscorable) else next(reward_iterator) for item in encodings]


def apply_policy(rewards: Sequence[Reward], policy: str | float) -> list[Any]:
    """Return `rewards` with the floor, or None for "skip", in place of each `Unscorable`."""
    check_scorable(rewards, policy)
    substitute = None if isinstance(policy, str) else policy
    return [substitute if isinstance(reward, Unscorable) else reward for reward in rewards]


def find_unscorable(items: Iterable[object]) -> dict[int, str]:
    """Return the reason code of each `Unscorable`, by index."""
    return {index: item.reason for index, item in enumerate(items) if isinstance(item, Unscorable)}
