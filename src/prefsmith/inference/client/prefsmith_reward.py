"""Reward functions for TRL, verl and slime that call a running `prefsmith serve`.

This file is standalone: it needs Python 3.10 or later and no package. Copy it to the trainer's environment.

TRL:  GRPOTrainer(policy, reward_funcs=RewardFunction("http://127.0.0.1:8000"), ...)
verl: reward.custom_reward_function.path=prefsmith_reward.py
      +reward.custom_reward_function.reward_kwargs.url=http://127.0.0.1:8000
slime, for a server with --judge:
      --group-rm --custom-rm-path prefsmith_reward.compute_group_rewards --rm-url http://127.0.0.1:8000

If the server needs a key, set PREFSMITH_API_KEY.
"""

# verl runs this file without adding it to sys.modules, and Ray then pickles its functions by value. So it has
# no dataclasses, and no global that cannot be pickled.
from __future__ import annotations

import asyncio
import base64
import ipaddress
import json
import logging
import math
import os
import random
import re
import ssl
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from difflib import get_close_matches
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

if TYPE_CHECKING or __name__.startswith("prefsmith."):
    from prefsmith.core.errors import PrefsmithError
else:

    class PrefsmithError(Exception):
        """An invalid argument or a failed request."""


class GroupsRequiredError(PrefsmithError):
    """The server has judges, and needs all rollouts of a prompt in one request."""


log = logging.getLogger("prefsmith")

GROUPS_REQUIRED_STATUS_CODE = 409
_TIMEOUT_SECONDS = 600
_RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)
_MAX_RETRY_AFTER_SECONDS = 120
_RETRYABLE_STATUS_CODES = (429, 500, 502, 503, 504)
_CONVERSATIONS_PER_REQUEST = 512
_PROMPT_KEYS = ("prompt", "raw_prompt", "question")
_SERVER_SETTINGS = (
    *("model", "dtype", "device", "max_tokens", "pack_tokens", "trust_remote_code", "reasoning", "normalize"),
    *("policy", "host", "port", "open_access", "max_body_mb", "max_queue", "cache_gb"),
    *("judge", "prompts", "max_cost", "guideline", "examples", "measure_on", "sure", "embedder", "gold"),
    *("replies", "opponents"),
)
# Fields with such names are sent in abbreviated form, and the server rejects those that hold media.
_POSSIBLE_MEDIA_FIELD = re.compile(
    r"image|img|screen.?shot|photo|picture|video|audio|file|media|attachment", re.IGNORECASE
)
_MAX_FIELD_LENGTH = 1000


class Response(NamedTuple):
    status_code: int
    text: str
    retry_after: str


class Scores(NamedTuple):
    rewards: list[Any]
    unscorable_reasons: dict[int, str]  # By index, for the conversations that could not be scored.
    abstention_counts: Counter[str]  # By reason, the judges' comparisons without a verdict.


class Connection:
    """Posts JSON to the server at `url` over keep-alive connections, with retries. It is thread-safe."""

    def __init__(self, url: str) -> None:
        self._idle_connections: dict[int, list[HTTPConnection]] = {}  # By process id, in case of a fork.
        self._has_responded = False
        try:
            self._url = parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            HTTPConnection(parts.hostname, parts.port or 80)
        except (ValueError, HTTPException):
            raise PrefsmithError("The server's URL is invalid. Give it as http://HOST:PORT.") from None
        # `address` appears in reports, so it omits the user info and the query, which may hold credentials.
        self._origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.address = self._origin + parts.path
        self._headers = {"Content-Type": "application/json"}
        if api_key := get_api_key():
            if not (api_key.isascii() and api_key.isprintable()):
                raise PrefsmithError("PREFSMITH_API_KEY must contain only printable ASCII characters.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._headers.update(_build_basic_auth("Authorization", parts))
        self._ssl_context = ssl.create_default_context() if parts.scheme == "https" else None
        self._proxy = _find_proxy(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url.geturl(),)

    def __del__(self) -> None:
        for connections in self._idle_connections.values():
            for connection in connections:
                connection.close()

    def post_json(self, route: str, body: Any) -> Response:
        """Post `body` to `route`, and return the last attempt's response, which may have an error status.

        Raises:
            PrefsmithError: `body` cannot be serialized, or the server is unreachable.
        """
        path = self._url.path.rstrip("/").removesuffix(route).removesuffix("/v1") + route
        target = quote(f"{path}?{self._url.query}" if self._url.query else path, safe="/?&=%+:,;@")
        content = encode_json(body)
        failure_count = 0
        while True:
            # If the server has never responded, a wrong URL is more likely than a transient failure.
            is_last_attempt = failure_count >= (len(_RETRY_DELAYS_SECONDS) if self._has_responded else 1)
            retry_after = 0.0
            try:
                response = self._send_request(target, content)
                self._has_responded |= response.status_code in (200, 429)
                if response.status_code not in _RETRYABLE_STATUS_CODES or is_last_attempt:
                    return response
                with suppress(ValueError):
                    retry_after = min(float(response.retry_after), _MAX_RETRY_AFTER_SECONDS)
            except (OSError, HTTPException) as error:
                if is_last_attempt:
                    raise PrefsmithError(
                        f"Cannot reach {self.address}: {error}. Check that the server is running."
                    ) from None
            time.sleep(max(_RETRY_DELAYS_SECONDS[failure_count] * random.uniform(0.75, 1.25), retry_after))
            failure_count += 1

    def _send_request(self, target: str, content: bytes) -> Response:
        headers = self._headers
        if self._proxy and not self._ssl_context:
            target = self._origin + target
            headers = headers | _build_basic_auth("Proxy-Authorization", self._proxy)
        idle_connections = self._idle_connections.setdefault(os.getpid(), [])
        while True:
            try:
                connection, is_reused = idle_connections.pop(), True
            except IndexError:
                connection, is_reused = self._open_connection(), False
            try:
                # A server that rejects a request may close the connection before it has read the body.
                with suppress(ConnectionError):
                    connection.request("POST", target, content, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            except BaseException as error:
                connection.close()
                # The server closes idle connections, which is not a failure.
                if is_reused and isinstance(error, (ConnectionError, ssl.SSLError)):
                    continue
                raise
            if not response.will_close:
                idle_connections.append(connection)
            return Response(response.status, text, response.getheader("Retry-After", ""))

    def _open_connection(self) -> HTTPConnection:
        host, port = self._url.hostname or "", self._url.port or (443 if self._ssl_context else 80)
        peer = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else (host, port)
        connection: HTTPConnection
        if self._ssl_context:
            connection = HTTPSConnection(*peer, timeout=_TIMEOUT_SECONDS, context=self._ssl_context)
            if self._proxy:
                connection.set_tunnel(host, port, _build_basic_auth("Proxy-Authorization", self._proxy))
        else:
            connection = HTTPConnection(*peer, timeout=_TIMEOUT_SECONDS)
        connection.connect()
        return connection


class RewardFunction:
    """A picklable callable for `reward_funcs` of TRL's GRPOTrainer and RLOOTrainer.

    Args:
        url: The URL of a `prefsmith serve` server.
        name: The name under which TRL logs the reward.
        tools: Tool definitions to pass to the chat template.
        unscorable: For a rollout that cannot be scored, such as an overlong one: "raise", "skip" to return
            None, or a number to return as its reward. The default is the server's `--unscorable`.

    Attributes:
        unscorable_counts: The number of rollouts that were skipped or given the floor, by reason.
        abstention_counts: The number of the judges' comparisons without a verdict, by reason.
    """

    def __init__(
        self, url: str, name: str = "prefsmith", tools: Any = None, unscorable: str | float | None = None
    ) -> None:
        self.__name__ = name
        self.unscorable_counts: Counter[str] = Counter()
        self.abstention_counts: Counter[str] = Counter()
        self._has_judges = False  # For a server, this is known after the first request.
        self._tools = tools
        self._unscorable = None if unscorable is None else parse_unscorable_policy(unscorable)
        self._create_connection(url)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[Any]:
        """Return one reward per (prompt, completion). Of TRL's `columns`, only media are checked."""
        media_columns = {
            name: values if isinstance(values, (list, tuple)) else [values] * len(prompts)
            for name, values in columns.items()
            if _POSSIBLE_MEDIA_FIELD.search(name)
        }
        rollouts = [
            _build_rollout(
                prompt, completion, {name: values[index] for name, values in media_columns.items()}
            )
            for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        # A trainer that passes its state calls this function on every process.
        scores = self.score_rollouts(rollouts, is_collective="trainer_state" in columns)
        # TRL gathers each metric from all processes, so every call must log it.
        if callable(log_metric := columns.get("log_metric")) and rollouts:
            log_metric(f"rewards/{self.__name__}/unscorable", len(scores.unscorable_reasons) / len(rollouts))
        return scores.rewards

    def score_rollouts(
        self, rollouts: list[dict[str, Any]], has_complete_groups: bool = True, is_collective: bool = False
    ) -> Scores:
        """Score dicts of `prompt` and `response`, and count and log those that cannot be scored.

        Judges require `has_complete_groups`: that `rollouts` has all rollouts of each of its prompts. With
        `is_collective`, they may instead be spread over the processes of torch.distributed.
        """
        if not (self._has_judges and has_complete_groups):
            try:
                scores = self._compute_scores(rollouts, keeps_groups=False)
            except GroupsRequiredError:
                if not has_complete_groups:
                    raise
                self._has_judges = True
            else:
                return self._record_scores(scores)
        distributed = sys.modules.get("torch.distributed")
        if is_collective and distributed and distributed.is_available() and distributed.is_initialized():
            return self._record_scores(self._compute_scores_on_first_rank(rollouts, distributed))
        return self._record_scores(self._compute_scores(rollouts, keeps_groups=True))

    def _compute_scores_on_first_rank(self, rollouts: list[dict[str, Any]], distributed: Any) -> Scores:
        """Gather the rollouts of all ranks, because TRL splits a prompt's rollouts over them."""
        rollouts_by_rank: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(rollouts_by_rank, rollouts)
        rank = distributed.get_rank()
        results: list[Any] = [None]
        if rank == 0:
            try:
                results = [tuple(self._compute_scores(list(chain(*rollouts_by_rank)), keeps_groups=True))]
            except Exception as error:  # The other ranks would wait until their timeout.
                distributed.broadcast_object_list([f"Rank 0 could not score the rollouts: {error}"], 0)
                raise
        distributed.broadcast_object_list(results, 0)
        if isinstance(results[0], str):
            raise PrefsmithError(results[0])
        rewards, reasons, abstention_counts = results[0]
        start = sum(map(len, rollouts_by_rank[:rank]))
        end = start + len(rollouts)
        rank_reasons = {index - start: reason for index, reason in reasons.items() if start <= index < end}
        return Scores(rewards[start:end], rank_reasons, abstention_counts)

    def _record_scores(self, scores: Scores) -> Scores:
        self.abstention_counts.update(scores.abstention_counts)
        if scores.unscorable_reasons:
            self.unscorable_counts.update(scores.unscorable_reasons.values())
            log.warning(
                "%d of %d rollouts could not be scored, and got %s. Totals by reason: %s",
                len(scores.unscorable_reasons),
                len(scores.rewards),
                "None" if None in scores.rewards else "the floor",
                dict(self.unscorable_counts),
            )
        return scores

    def _create_connection(self, url: str) -> None:
        self._connection = Connection(url)

    def _compute_scores(self, rollouts: list[dict[str, Any]], keeps_groups: bool) -> Scores:
        return request_scores(self._connection, rollouts, self._tools, self._unscorable, keeps_groups)


_shared_functions: dict[tuple[str, str | float | None], RewardFunction] = {}


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    url: str | None = None,
    unscorable: str | float | None = None,
    **keywords: Any,
) -> float:
    """Score one rollout on a reward server. This is a custom reward function for verl.

    Args:
        data_source: Passed by verl, and ignored.
        solution_str: The response to score.
        ground_truth: Passed by verl, and ignored.
        extra_info: Must hold the prompt under `prompt`, `raw_prompt` or `question`.
        url: The URL of a `prefsmith serve` server. Defaults to the environment variable PREFSMITH_URL.
        unscorable: For a rollout that cannot be scored: "raise", or a number to return as its reward. The
            default is the server's `--unscorable`.
        **keywords: Passed by verl, and ignored.

    Returns:
        The reward.

    Raises:
        PrefsmithError: The URL or the prompt is missing, the request fails, or one of `keywords` is a
            setting of the server or a misspelled parameter.
    """
    _check_keywords(keywords)
    return compute_scores(
        solution_strs=[solution_str], extra_infos=[extra_info], url=url, unscorable=unscorable
    )[0]


def compute_scores(
    *,
    solution_strs: Sequence[str],
    extra_infos: Iterable[Mapping[str, Any] | None],
    url: str | None = None,
    unscorable: str | float | None = None,
    **keywords: Any,
) -> list[float]:
    """Like `compute_score`, for a whole batch. Only verl's legacy `batch` reward manager calls this."""
    _check_keywords(keywords)
    if not (url := url or os.environ.get("PREFSMITH_URL")):
        raise PrefsmithError(
            "The reward server's URL is missing. Set reward_kwargs.url=URL or PREFSMITH_URL."
        )
    rollouts = []
    for response, extra_info in zip(solution_strs, extra_infos, strict=True):
        fields = extra_info or {}
        prompts = [fields[key] for key in _PROMPT_KEYS if fields.get(key) is not None]
        if not prompts:
            raise PrefsmithError('verl does not pass the prompt. Put it in each row\'s extra_info["prompt"].')
        rollouts.append(_build_rollout(prompts[0], response, fields))
    # A single rollout comes from a reward manager that does not keep a prompt's rollouts together.
    rewards = _get_function(url, unscorable).score_rollouts(rollouts, len(rollouts) > 1).rewards
    if unscorable == "skip" or None in rewards:
        raise PrefsmithError("verl cannot skip a rollout. Set reward_kwargs.unscorable to a number or raise.")
    return rewards


async def compute_group_rewards(args: Any, samples: Any, **keywords: Any) -> list[float]:
    """Score the samples of one prompt on the server at `args.rm_url`. This is a custom reward for slime."""
    if not (isinstance(samples, list) and args.group_rm and args.rm_url):
        raise PrefsmithError("`compute_group_rewards` needs slime's --group-rm and --rm-url.")
    rollouts = [
        _build_rollout(sample.prompt, sample.response, getattr(sample, "multimodal_inputs", None) or {})
        for sample in samples
    ]
    scores = await asyncio.to_thread(_get_function(args.rm_url, None).score_rollouts, rollouts)
    if None in scores.rewards:
        raise PrefsmithError("slime cannot skip a rollout. Set serve's --unscorable to a number or raise.")
    return scores.rewards


def request_scores(
    connection: Connection,
    conversations: list[Any],
    tools: Any,
    unscorable: str | float | None,
    keeps_groups: bool = False,
) -> Scores:
    """Score `conversations` on /score, in as many requests as the server's limits require.

    With `keeps_groups`, they are dicts, and all that have the same `prompt` are sent in one request.
    """
    indices_by_group: dict[bytes | int, list[int]] = {}
    for index, conversation in enumerate(conversations):
        group_key = encode_json(conversation["prompt"]) if keeps_groups else index
        indices_by_group.setdefault(group_key, []).append(index)
    groups = list(indices_by_group.values())
    fields = {"tools": tools, "unscorable": unscorable, **({"complete_groups": True} if keeps_groups else {})}
    scores = Scores([None] * len(conversations), {}, Counter())
    offset = 0
    group_count = max(1, _CONVERSATIONS_PER_REQUEST // max(map(len, groups), default=1))
    while batch := groups[offset : offset + group_count]:
        indices = sorted(chain(*batch))
        body = {"conversations": [conversations[index] for index in indices], **fields}
        response = connection.post_json("/score", body)
        if response.status_code == 413 and len(batch) > 1:
            group_count = len(batch) // 2
            continue
        try:
            reply = json.loads(response.text)
            if response.status_code == 200 and len(reply["rewards"]) == len(indices):
                for index, reward in zip(indices, reply["rewards"], strict=True):
                    scores.rewards[index] = reward
                for item in reply.get("unscorable", ()):
                    scores.unscorable_reasons[indices[item["index"]]] = item["reason"]
                scores.abstention_counts.update(reply.get("abstentions"))
                offset += len(batch)
                continue
            cause = reply["error"]["message"]
            if response.status_code == 413 and len(indices) > 1:
                cause += " Judges need a prompt's rollouts in one request, so raise the server's limit."
            elif offset:
                cause += f" Conversation 1 of this request is number {indices[0] + 1} of `conversations`."
        except (ValueError, LookupError, TypeError):
            cause = f"{response.text[:200]!r}. Check that the server is `prefsmith serve`."
        needs_groups = response.status_code == GROUPS_REQUIRED_STATUS_CODE
        error_type = GroupsRequiredError if needs_groups else PrefsmithError
        raise error_type(f"{connection.address} answered {response.status_code}: {cause}")
    return scores


def parse_unscorable_policy(policy: Any) -> str | float:
    """Return "raise", "skip" or a finite number."""
    if policy in ("raise", "skip"):
        return str(policy)
    with suppress(TypeError, ValueError):
        if not isinstance(policy, bool) and math.isfinite(floor := float(policy)):
            return floor
    raise PrefsmithError(f'`unscorable` must be "raise", "skip" or a finite number, not {policy!r}.')


def get_api_key() -> str:
    """Return the value of PREFSMITH_API_KEY, or an empty string if it is not set."""
    return os.environ.get("PREFSMITH_API_KEY", "").strip()


def encode_json(value: Any) -> bytes:
    """Serialize `value`, which may hold NumPy arrays: data set libraries return list columns as arrays."""

    def convert_value(item: Any) -> Any:
        if isinstance(item, date):
            return item.isoformat()
        return dict(item) if isinstance(item, Mapping) else item.tolist()

    try:
        # A lone surrogate becomes a JSON escape.
        return json.dumps(value, ensure_ascii=False, default=convert_value).encode(errors="backslashreplace")
    except (ValueError, TypeError, AttributeError) as error:
        raise PrefsmithError(f"The conversations and tools must be plain JSON: {error}.") from None


def _get_function(url: str, unscorable: str | float | None) -> RewardFunction:
    """Return the same function for the same arguments, so that calls share its connections and counts."""
    if (key := (url, unscorable)) not in _shared_functions:
        _shared_functions.setdefault(key, RewardFunction(url, unscorable=unscorable))
    return _shared_functions[key]


def _check_keywords(names: Iterable[str]) -> None:
    """Raise if one of `names` is meant for prefsmith. verl's own keywords vary with its version."""
    advice_by_name = {
        **{name: f"Pass `{name}` to `prefsmith serve`." for name in _SERVER_SETTINGS},
        **{name: f"Did you mean `{name}`?" for name in ("url", "unscorable")},
        "api_key": "Set PREFSMITH_API_KEY.",
        "tools": "Only `RewardFunction` takes `tools`.",
    }
    for name in names:
        spelling = re.sub(r"^((server|base|api|reward|prefsmith)_)?ur[il]$", "url", name.lower())
        if matches := get_close_matches(spelling, advice_by_name, 1, 0.75):
            raise PrefsmithError(
                f"The reward function has no parameter `{name}`. {advice_by_name[matches[0]]}"
            )


def _build_rollout(prompt: Any, response: Any, fields: Mapping[Any, Any]) -> dict[str, Any]:
    media_fields = {
        str(name): _abbreviate_value(value)
        for name, value in fields.items()
        if _POSSIBLE_MEDIA_FIELD.search(str(name))
    }
    return media_fields | {"prompt": prompt, "response": response}


def _abbreviate_value(value: Any) -> Any:
    """Return a small JSON value that is empty, or names a media file, if `value` is or does."""
    if isinstance(value, Mapping):
        return {str(key): _abbreviate_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", None):
        return [_abbreviate_value(item) for item in islice((item for item in value if item is not None), 2)]
    if isinstance(value, str):
        return value[:_MAX_FIELD_LENGTH]
    return value if value is None or isinstance(value, (int, float)) else f"<{type(value).__name__} object>"


def _build_basic_auth(header_name: str, url: SplitResult) -> dict[str, str]:
    if not (url.username or url.password):
        return {}
    credentials = unquote(f"{url.username or ''}:{url.password or ''}").encode()
    return {header_name: f"Basic {base64.b64encode(credentials).decode()}"}


def _find_proxy(url: SplitResult) -> SplitResult | None:
    """Return the proxy that the environment sets for `url`. It never applies to loopback."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or _is_loopback(url.hostname or "") or proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
