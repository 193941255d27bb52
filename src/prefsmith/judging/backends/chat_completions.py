"""Chat Completions requests, adapted to the fields and token limits that a server and its model need."""

import re
from typing import Any

from pydantic_core import to_json

from prefsmith.core.progress import log
from prefsmith.judging.backends.base import DEFAULT_MAX_REPLY_TOKENS, SAMPLING_TEMPERATURE, Request
from prefsmith.judging.backends.completion_parser import (
    Completion,
    estimate_token_count,
    is_context_length_error,
    is_cut_off_by_reasoning,
    parse_completion,
)
from prefsmith.judging.response_cache import Reply, ReplyStore, get_sample_key
from prefsmith.judging.response_schemas import BareVerdict
from prefsmith.judging.spec import ModelSpec

# The successive reply limits of a model whose reasoning counts against the limit.
_REASONING_REPLY_LIMITS = (8192, 32_768)
_CHAT_TEMPLATE_TOKENS = 100
# For each optional request field, a pattern in the error of a server that does not support it.
_OPTIONAL_FIELD_PATTERNS = {
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
    "logprobs": "logprobs",
    "response_format": "response_format|json_schema|structured output",
    "top_p": "top_p",
    "seed": "seed",
    "n": r"(?<![\w\\])n\b|candidate|choices|completion choice",
}


class ChatCompletionsAdapter:
    """Base class of the backends for OpenAI-compatible servers.

    It sends every useful optional field, and omits a field once the server has refused it.
    """

    def __init__(self, spec: ModelSpec, store: ReplyStore) -> None:
        self._spec = spec
        self._store = store
        self._longest_reply_tokens = store.get_longest_reply_tokens(spec.name)
        if spec.price:
            store.backfill_costs(spec.name, spec.compute_cost(1, 0), spec.compute_cost(0, 1))
        self._unsupported_fields: set[str] = set()
        self._min_reply_limit, self._reply_limit = self._choose_reply_limits()
        for reply in store.iter_cut_off_replies(spec.name):
            self._adapt_reply_limit(reply)

    @property
    def identity(self) -> str:
        return self._spec.name

    def get_reply_limit(self, prompt: str) -> int:
        if not self._spec.context:
            return self._reply_limit
        return min(self._reply_limit, self._spec.context - estimate_token_count(prompt))

    def can_fit_prompt(self, prompt: str) -> bool:
        # A raised limit must not change the number of examples, and with it the keys of stored replies.
        context_tokens = self._spec.context
        return not context_tokens or estimate_token_count(prompt) + self._min_reply_limit <= context_tokens

    def unload_model(self) -> None:
        pass

    def build_body(self, request: Request, max_tokens: int) -> dict[str, Any]:
        """Return the JSON body of `request`, without the fields that the server has refused."""
        fields = self._build_body_fields(request)
        limit_field = "max_completion_tokens" if "max_tokens" in self._unsupported_fields else "max_tokens"
        return {
            "model": self._spec.model,
            # Some chat templates have no system turn.
            "messages": [{"role": "user", "content": request.prompt}],
            limit_field: max_tokens,
        } | {name: value for name, value in fields.items() if name not in self._unsupported_fields}

    def parse_response(
        self, response_body: Any, request_body: dict[str, Any], prompt: str, max_tokens: int
    ) -> Completion | None:
        """Return None if `response_body` is malformed. `request_body` is empty if it is unknown."""
        return parse_completion(response_body, prompt, max_tokens)

    def disable_unsupported_fields(self, error_text: str, body: dict[str, Any]) -> bool:
        """Stop sending the optional fields of `body` that `error_text` names. Return whether it names any."""
        if is_context_length_error(error_text):
            return False
        named_fields = {
            name
            for name, pattern in _OPTIONAL_FIELD_PATTERNS.items()
            if name in body and re.search(pattern, error_text.lower())
        }
        self._unsupported_fields |= named_fields
        if "max_tokens" in named_fields:
            # Models that require `max_completion_tokens` count their reasoning tokens against it.
            self._raise_reply_limit(DEFAULT_MAX_REPLY_TOKENS)
        return bool(named_fields)

    def compute_max_cost(self, body: dict[str, Any]) -> float:
        """Return an upper bound on the cost of `body`, counting one input token per byte."""
        # Some servers let reasoning tokens exceed the limit, which only their earlier replies reveal.
        max_output_tokens = max(get_token_limit(body), self._longest_reply_tokens) * body.get("n", 1)
        return self._spec.compute_cost(len(to_json(body)) + _CHAT_TEMPLATE_TOKENS, max_output_tokens)

    def store_completion(self, request_key: str, completion: Completion) -> None:
        """Store the reply, or only its cost and text if it failed."""
        if completion.error_reason:
            reply = completion.reply
            self._store.add_failure(self._spec.name, request_key, reply, self._compute_cost(reply))
        elif completion.samples:
            for offset, sample in enumerate(completion.samples):
                self._store_reply(get_sample_key(request_key, offset), sample)
        else:
            self._store_reply(request_key, completion.reply)

    def _choose_reply_limits(self) -> tuple[int, int]:
        """Return the lowest reply limit that is worth a request, and the initial limit."""
        default_limit = DEFAULT_MAX_REPLY_TOKENS
        limit = self._spec.reply or min(default_limit, (self._spec.context or 4 * default_limit) // 4)
        return limit, limit

    def _build_body_fields(self, request: Request) -> dict[str, Any]:
        """Return the fields that depend on the kind of request. They override the default `messages`."""
        fields: dict[str, Any] = {"temperature": SAMPLING_TEMPERATURE if request.is_sampled else 0}
        if schema := request.schema:
            json_schema = {"name": schema.__name__, "strict": True, "schema": schema.get_json_schema()}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if schema is BareVerdict and "logprobs" not in self._unsupported_fields:
            fields |= {"logprobs": True, "top_logprobs": 5}
        return fields

    def _is_cut_off_by_reasoning(self, reply: Reply) -> bool:
        return is_cut_off_by_reasoning(reply)

    def _compute_cost(self, reply: Reply) -> float:
        return self._spec.compute_cost(reply.tokens_in, reply.tokens_out)

    def _store_reply(self, request_key: str, reply: Reply) -> None:
        self._store.add_reply(self._spec.name, request_key, reply, self._compute_cost(reply))
        self._longest_reply_tokens = max(self._longest_reply_tokens, reply.tokens_out, 1)
        if self._adapt_reply_limit(reply):
            log.warning(
                "%s used its %d reply tokens for reasoning, so the limit is now %d. "
                "The cost estimate does not include reasoning tokens.",
                self._spec.model,
                reply.cut_at,
                self._reply_limit,
            )

    def _adapt_reply_limit(self, reply: Reply) -> bool:
        """Raise the limit if reasoning used it up in `reply`. Return whether the limit changed."""
        cut_at = reply.cut_at or 0
        return (
            cut_at >= self._reply_limit
            and self._is_cut_off_by_reasoning(reply)
            and self._raise_reply_limit(cut_at)
        )

    def _raise_reply_limit(self, insufficient_limit: int) -> bool:
        """Use the next limit above `insufficient_limit`, unless `reply` is set. Return whether it changed."""
        next_limit = next((limit for limit in _REASONING_REPLY_LIMITS if limit > insufficient_limit), 0)
        if self._spec.reply or next_limit <= self._reply_limit:
            return False
        self._reply_limit = next_limit
        return True


def get_token_limit(body: dict[str, Any]) -> int:
    return body.get("max_tokens") or body.get("max_completion_tokens") or DEFAULT_MAX_REPLY_TOKENS
