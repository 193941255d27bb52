"""Requests raw rewards in the protocol of vLLM, SGLang or OpenRLHF."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.settings.evaluation import RewardProtocol
from prefsmith.inference.client.prefsmith_reward import GROUPS_REQUIRED_STATUS_CODE, Connection

REFUSED = "refused"

_MAX_CONCURRENT_REQUESTS = 32
_REFUSAL_STATUS_CODES = (400, 413, 422)
# For each protocol, the keys that lead from the response body to a list with a single reward.
_REWARD_JSON_PATHS: dict[str, tuple[str | int, ...]] = {
    "vllm": ("data", 0, "probs"),
    "sglang": (0, "embedding"),
    "openrlhf": ("rewards",),
}


class ProtocolClient:
    """Sends one request per conversation to a reward server.

    `render_text` converts messages and tools to a string, for the protocols that do not accept messages.
    """

    def __init__(
        self, url: str, model: str | None, protocol: RewardProtocol, render_text: Callable[[Any, Any], str]
    ) -> None:
        self._connection = Connection(url)
        self.address = self._connection.address
        self._route = "/get_reward" if protocol == "openrlhf" else "/classify"
        self.server_reasoning: str | None = None  # The server's --reasoning, known after the first reply.
        self._model = model
        self._protocol = protocol
        self._render_text = render_text

    def request_rewards(
        self, conversations: Sequence[tuple[Any, Any]], on_progress: Callable[[int], object]
    ) -> list[float | Unscorable]:
        """Return one result per (messages, tools), in order. The requests run concurrently."""
        rewards = []
        # Unlike ThreadPoolExecutor, it does not wait for stalled requests after Ctrl-C.
        with ThreadPool(_MAX_CONCURRENT_REQUESTS) as pool:
            for reward in pool.imap(lambda conversation: self.request_reward(*conversation), conversations):
                rewards.append(reward)
                on_progress(1)
        return rewards

    def request_reward(self, messages: Any, tools: Any, allow_refusal: bool = True) -> float | Unscorable:
        """Return the reward, or `Unscorable` if the server refuses the conversation, for example as too long.

        Raises:
            PrefsmithError: The request fails, is refused while `allow_refusal` is false, or does not return
                exactly one finite reward.
        """
        response = self._connection.post_json(self._route, self._build_request_body(messages, tools))
        status_code = response.status_code
        if allow_refusal and status_code in _REFUSAL_STATUS_CODES:
            return Unscorable(REFUSED, f"the server answered {status_code}")
        if status_code == GROUPS_REQUIRED_STATUS_CODE and "--judge" in response.text:
            raise PrefsmithError(
                f"{self.address} has --judge, so its rewards compare only the rollouts of one request. "
                "Use a server without --judge. To evaluate the judges, run `prefsmith eval --judge`."
            )
        if not 200 <= status_code < 300:
            hint = "Set PREFSMITH_API_KEY." if status_code in (401, 403) else "Check --protocol."
            raise PrefsmithError(f"{self.address} answered {status_code}: {response.text[:200]!r}. {hint}")
        with suppress(ValueError, LookupError, TypeError):
            node = json.loads(response.text)
            # Only prefsmith's server has these fields. With `unscorable`, the reward is its floor.
            fields = dict(node[0] if self._protocol == "sglang" else node)
            self.server_reasoning = fields.get("reasoning")
            if fields.get("unscorable"):
                return Unscorable(REFUSED, "the server could not score it")
            for key in _REWARD_JSON_PATHS[self._protocol]:
                node = node[key]
            if len(node) == 1 and math.isfinite(node[0]):
                return float(node[0])
        raise PrefsmithError(
            f"{self.address} returned {response.text[:200]!r} instead of one finite reward. Check --protocol."
        )

    def _build_request_body(self, messages: Any, tools: Any) -> dict[str, Any]:
        if self._protocol == "openrlhf":
            return {"query": [self._render_text(messages, tools)], "prompts": [""], "labels": [""]}
        body: dict[str, Any] = {"model": self._model} if self._model else {}
        if self._protocol == "sglang":
            return body | {"text": [self._render_text(messages, tools)]}
        # By default, vLLM returns the sigmoid of the reward.
        body |= {"use_activation": False, "messages": messages}
        if tools:
            body["chat_template_kwargs"] = {"tools": tools}
        return body
