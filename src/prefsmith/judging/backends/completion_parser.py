"""Parsing of Chat Completions responses, including the failures that servers report with status 200."""

import math
import re
from dataclasses import dataclass
from typing import Any

from prefsmith.judging.backends.base import FAILED, REFUSED
from prefsmith.judging.response_cache import Reply

MALFORMED_BODY_ERRORS = (LookupError, TypeError, AttributeError, ValueError, OverflowError)
_BYTES_PER_TOKEN = 3  # English has about 4, so token counts are overestimated.
_MIN_CONTEXT_TOKENS = 2000
# Of OpenRouter and Mistral, DeepSeek, and vLLM.
_FAILURE_FINISH_REASONS = ("error", "insufficient_system_resource", "aborted", "abort")
_CONTEXT_LENGTH_ERROR = re.compile(
    r"context.(length|size|window)|(prompt|input|message)s? (is |are )?too long|too many tokens|takes at most"
    r"|max.model.len|maximum.{0,30}(length|tokens)",
    re.IGNORECASE,
)
_BILLING_ERROR = re.compile(
    r"insufficient.(quota|credit|balance|funds)|credit balance|billing.hard.limit", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Completion:
    """A response with status 200. It may be billed even if it has an `error_reason`."""

    reply: Reply
    error_reason: str | None = None  # FAILED or REFUSED.
    error_text: str = ""
    error_status: int | None = None  # The HTTP status that a gateway received from its provider.
    samples: tuple[Reply, ...] = ()  # A policy's choices. `reply` then has the token counts of all of them.


@dataclass(frozen=True, slots=True)
class Choice:
    """An item of a response's `choices`."""

    text: str
    message: dict[str, Any]
    finish_reason: str | None
    error: Any

    @classmethod
    def from_json(cls, choice: Any) -> Choice:
        """Raises one of `MALFORMED_BODY_ERRORS` if `choice` is malformed."""
        message = choice.get("message") or {}
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        return cls(replace_surrogates(text), message, choice.get("finish_reason"), choice.get("error"))

    @property
    def has_failed(self) -> bool:
        return bool(self.error) or self.finish_reason in _FAILURE_FINISH_REASONS


def parse_completion(response_body: Any, prompt: str, max_tokens: int) -> Completion | None:
    """Return None if `response_body` is malformed. `prompt` is used if it reports no token counts."""
    try:
        error = response_body.get("error")
        raw_choice = {} if error and not response_body.get("choices") else response_body["choices"][0]
        choice = Choice.from_json(raw_choice)
        text, finish_reason, error = choice.text, choice.finish_reason, error or choice.error
        tokens_in, tokens_out = parse_token_counts(response_body, prompt, text)
        is_filtered = finish_reason == "content_filter" or choice.message.get("refusal")
        # Some gateways report `stop` even if reasoning used all the tokens.
        is_cut_off = finish_reason == "length" or (not text and tokens_out >= max_tokens)
        reply = Reply(
            text="" if is_filtered else text,
            p_first=_compute_first_probability((raw_choice.get("logprobs") or {}).get("content") or []),
            cut_at=max_tokens if is_cut_off else None,
            tokens_in=tokens_in,
            tokens_out=tokens_out,
        )
    except MALFORMED_BODY_ERRORS:
        return None
    if error:
        code = error.get("code") if isinstance(error, dict) else None
        return Completion(reply, FAILED, str(error), code if code in range(400, 600) else None)
    if is_filtered:
        return Completion(reply, REFUSED, "the content filter or the model refused the prompt")
    if choice.has_failed or not (text.strip() or reply.cut_at):
        return Completion(reply, FAILED, f"an empty or incomplete reply with finish_reason={finish_reason}")
    return Completion(reply)


def parse_token_counts(response_body: Any, prompt: str, reply_text: str) -> tuple[int, int]:
    """Return the billed input and output tokens, estimated from the texts if the server reports none."""
    usage = response_body.get("usage") or {}
    tokens_in = int(usage.get("prompt_tokens") or max(estimate_token_count(prompt), len(prompt.split())))
    # Some servers count reasoning tokens only in `total_tokens`.
    tokens_out = max(
        int(usage.get("completion_tokens") or estimate_token_count(reply_text)),
        int(usage.get("total_tokens") or 0) - tokens_in,
    )
    return tokens_in, tokens_out


def replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def is_cut_off_by_reasoning(reply: Reply) -> bool:
    """Return whether a higher token limit could complete `reply`.

    If the JSON answer itself used most of the limit, the model is repeating itself instead of reasoning.
    """
    has_answer = reply.text.lstrip().startswith(("{", "```"))
    answer_tokens = estimate_token_count(reply.text) if has_answer else 0
    return reply.cut_at is not None and answer_tokens < reply.cut_at / 2


def estimate_token_count(text: str) -> int:
    """Return a conservative estimate, which needs no tokenizer."""
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


def is_context_length_error(error_text: str) -> bool:
    return _CONTEXT_LENGTH_ERROR.search(error_text) is not None


def is_billing_error(error_text: str) -> bool:
    return _BILLING_ERROR.search(error_text) is not None


def is_prompt_truncated(prompt: str, reply: Reply) -> bool:
    """Return whether the server counted fewer prompt tokens than `prompt` has words.

    Ollama silently truncates a prompt to its context window and replies anyway.
    """
    return _MIN_CONTEXT_TOKENS <= reply.tokens_in < len(prompt.split())


def _compute_first_probability(tokens: list[dict[str, Any]]) -> float | None:
    """Return the probability of Candidate 1, from the `top_logprobs` of the last token that is 1 or 2."""
    for token in reversed(tokens):
        if _strip_token(token) in ("1", "2"):
            probabilities = {"1": 0.0, "2": 0.0}
            for alternative in token.get("top_logprobs") or ():
                if (digit := _strip_token(alternative)) in probabilities:
                    probabilities[digit] += math.exp(alternative["logprob"])
            total = sum(probabilities.values())
            return probabilities["1"] / total if total > 0 else None
    return None


def _strip_token(token: dict[str, Any]) -> str:
    return token["token"].strip(' "}\n')
