"""`RewardClient`: the client of `prefsmith serve`."""

from collections.abc import Iterable, Sequence
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Message
from prefsmith.data.messages import build_rollouts
from prefsmith.inference.client.prefsmith_reward import Connection, GroupsRequiredError, request_scores
from prefsmith.inference.rollout_checks import check_responses_distinguishable, find_media_error


class RewardClient:
    """Scores conversations on a `prefsmith serve` server, with the interface of `RewardModel`.

    The client sends PREFSMITH_API_KEY as a bearer token, and retries while the server's queue is full.

    Args:
        url: The server's base URL.

    Raises:
        PrefsmithError: `url` is invalid.
    """

    def __init__(self, url: str) -> None:
        self._connection = Connection(url)

    def score(self, conversations: Iterable[Any], tools: Any = None) -> list[float]:
        """Score complete conversations, in as many requests as necessary.

        Args:
            conversations: Each is a list of messages that ends with an assistant message, a string in a chat
                template, or a dict with the keys `prompt` and `response`.
            tools: Tool definitions to pass to the chat template.

        Returns:
            One reward per conversation, in order.

        Raises:
            PrefsmithError: The server is unreachable or rejects a conversation, or it has judges.
        """
        if isinstance(conversations, str):
            raise PrefsmithError("`conversations` is a single string. Pass a list of conversations.")
        return self._request_rewards(list(conversations), tools, has_complete_groups=False)

    def score_responses(
        self, prompt: str | Sequence[Message], responses: Iterable[Any], tools: Any = None
    ) -> list[float]:
        """Score several responses to one prompt.

        Args:
            prompt: A string or a list of messages.
            responses: Each is a string or a list of messages.
            tools: Tool definitions to pass to the chat template.

        Returns:
            One reward per response, in order.

        Raises:
            PrefsmithError: The server is unreachable or rejects a conversation, or the responses
                differ only in a field that the chat template omits.
        """
        rollouts = build_rollouts(prompt, responses)
        rewards = self._request_rewards(rollouts, tools, has_complete_groups=True)
        check_responses_distinguishable(rollouts, rewards)
        return rewards

    def _request_rewards(
        self, conversations: list[Any], tools: Any, has_complete_groups: bool
    ) -> list[float]:
        # A decoded image cannot be serialized, so the server would never see it.
        for position, conversation in enumerate(conversations, 1):
            if isinstance(conversation, dict) and (error := find_media_error(conversation)):
                raise PrefsmithError(f"Conversation {position} cannot be scored: {error.detail}.")
        try:
            return request_scores(self._connection, conversations, tools, "raise").rewards
        except GroupsRequiredError:
            if not has_complete_groups:
                raise
        return request_scores(self._connection, conversations, tools, "raise", keeps_groups=True).rewards
