"""The judges' HTTP and Batch API backends, with the requests and responses of a policy."""

import json
import re
from collections import deque
from itertools import count
from typing import Any

from prefsmith.core.pair import Message
from prefsmith.core.progress import log
from prefsmith.data.cells import RowError
from prefsmith.data.messages import to_messages
from prefsmith.generation.policy_spec import PolicySpec
from prefsmith.generation.samples import CUT_OFF_IN_REASONING, Sample, derive_seed
from prefsmith.judging.backends.base import Request
from prefsmith.judging.backends.batch_api import BatchApiBackend
from prefsmith.judging.backends.chat_completions import ChatCompletionsAdapter, get_token_limit
from prefsmith.judging.backends.completion_parser import (
    MALFORMED_BODY_ERRORS,
    Choice,
    Completion,
    parse_token_counts,
    replace_surrogates,
)
from prefsmith.judging.backends.http import HttpBackend
from prefsmith.judging.response_cache import Reply
from prefsmith.model.reasoning import CLOSING_TAG, OPENING_TAG, REASONING_FIELDS, move_thinking_parts

_MAX_CHOICE_COUNT = 128  # OpenAI's limit for `n`.
# At this temperature and length, identical choices mean that the server used one seed for all of them.
_MIN_DIVERSE_TEMPERATURE = 0.5
_MIN_DIVERSE_LENGTH = 200
# A chat template can put the opening tag into the prompt. A quoted closing tag is a part of the answer.
_UNOPENED_BLOCK = re.compile(rf"(?:(?!</?think>).)*+(?:(?<![`'\"]){CLOSING_TAG}|{CLOSING_TAG}\n)", re.DOTALL)


class PolicyAdapter(ChatCompletionsAdapter):
    """Requests a prompt's samples with `n` while the server supports it, and stores them separately."""

    _spec: PolicySpec
    _has_distinct_choices = False
    _omits_opening_tag = False

    @property
    def identity(self) -> str:
        return f"policy {self._spec.name}"

    @property
    def max_samples_per_request(self) -> int:
        return 1 if "n" in self._unsupported_fields else _MAX_CHOICE_COUNT

    def disable_unsupported_fields(self, error_text: str, body: dict[str, Any]) -> bool:
        sent_fields = {"temperature", "top_p"} - self._unsupported_fields
        has_named_fields = super().disable_unsupported_fields(error_text, body)
        for name in sorted(sent_fields & self._unsupported_fields):
            log.warning("%s refuses %s=%s, so it uses its default.", self._spec.model, name, body[name])
        return has_named_fields

    def parse_response(
        self, response_body: Any, request_body: dict[str, Any], prompt: str, max_tokens: int
    ) -> Completion | None:
        sent_limit = get_token_limit(request_body) if request_body else max_tokens
        try:
            raw_choices = [] if response_body.get("error") else response_body["choices"]
            choices = [choice for choice in map(Choice.from_json, raw_choices) if not choice.has_failed]
            if not choices:
                return super().parse_response(response_body, request_body, prompt, max_tokens)
            texts = "".join(choice.text + _get_reasoning(choice) for choice in choices)
            tokens_in, tokens_out = parse_token_counts(response_body, prompt, texts)
            # Some gateways report `stop` even if reasoning used all the tokens.
            is_limit_used = tokens_out >= sent_limit * len(raw_choices)
            self._omits_opening_tag |= any(map(_has_unopened_block, choices))
            samples = [
                _create_sample(choice, is_limit_used, sent_limit < max_tokens, self._omits_opening_tag)
                for choice in choices
            ]
        except (*MALFORMED_BODY_ERRORS, RowError):
            return None
        if request_body:
            del samples[request_body.get("n", 1) :]
        if request_body.get("n") and (len(raw_choices) == 1 or self._are_copies(samples, request_body)):
            self._unsupported_fields.add("n")
            del samples[1:]
        # Servers report only the total, so the samples get equal shares of it.
        share, remainder = divmod(tokens_out, len(samples))
        replies = tuple(
            sample.to_reply(max_tokens, 0 if index else tokens_in, share + (index < remainder))
            for index, sample in enumerate(samples)
        )
        return Completion(Reply("", None, None, tokens_in, tokens_out), samples=replies)

    def _are_copies(self, samples: list[Sample], request_body: dict[str, Any]) -> bool:
        self._has_distinct_choices |= len({sample.merge_key for sample in samples}) > 1
        return (
            len(samples) > 1
            and not self._has_distinct_choices
            and request_body.get("temperature", 1) >= _MIN_DIVERSE_TEMPERATURE
            and len(samples[0].content + samples[0].reasoning) >= _MIN_DIVERSE_LENGTH
        )

    def _choose_reply_limits(self) -> tuple[int, int]:
        return self._spec.choose_reply_limits(self._spec.context)

    def _build_body_fields(self, request: Request) -> dict[str, Any]:
        if request.schema:  # The probe of `HttpBackend`.
            return {}
        messages = _to_request_messages(request.body_fields["messages"])
        fields = {**request.body_fields, "messages": messages, "seed": derive_seed(request.key)}
        return fields | ({"n": request.sample_count} if request.sample_count > 1 else {})

    def _is_cut_off_by_reasoning(self, reply: Reply) -> bool:
        try:
            sample = Sample.from_reply(reply)
        except ValueError, TypeError:  # A failure, or a judge's reply in a shared store.
            return False
        return sample.error_reason == CUT_OFF_IN_REASONING and not sample.is_context_full


class PolicyHttpBackend(HttpBackend, PolicyAdapter):
    pass


class PolicyBatchBackend(BatchApiBackend, PolicyAdapter):
    pass


def _has_unopened_block(choice: Choice) -> bool:
    return (
        CLOSING_TAG in choice.text and bool(_UNOPENED_BLOCK.match(choice.text)) and not _get_reasoning(choice)
    )


def _create_sample(
    choice: Choice, is_limit_used: bool, is_context_full: bool, omits_opening_tag: bool
) -> Sample:
    calls = json.loads(replace_surrogates(json.dumps(choice.message.get("tool_calls"), ensure_ascii=False)))
    message = to_messages({"role": "assistant", "content": "", "tool_calls": calls}, "assistant")[0]
    # Unlike a content filter's, a model's own refusal is a response.
    text = choice.text or replace_surrogates(choice.message.get("refusal") or "")
    reasoning = _get_reasoning(choice)
    has_only_thinking = omits_opening_tag and choice.finish_reason == "length" and "think>" not in text
    if _has_unopened_block(choice) or (has_only_thinking and not reasoning):
        text = OPENING_TAG + text
    return Sample.from_text(
        text,
        reasoning,
        tool_calls=message.get("tool_calls", []),
        is_cut_off=choice.finish_reason == "length" or (is_limit_used and not text and not calls),
        is_filtered=choice.finish_reason == "content_filter",
        is_context_full=is_context_full,
    )


def _get_reasoning(choice: Choice) -> str:
    message = move_thinking_parts({"content": ""} | choice.message)
    texts = (text for name in REASONING_FIELDS if (text := message.get(name)) and isinstance(text, str))
    return replace_surrogates(next(texts, ""))


def _to_request_messages(messages: list[Message]) -> list[Message]:
    """Return `messages` in the API's format, which requires tool call ids and arguments as JSON text."""
    # Mistral requires nine alphanumeric characters.
    new_ids = (f"call{number:05}" for number in count())
    unanswered_ids = deque[str]()
    request_messages = []
    for message in messages:
        fields: Message = {name: message[name] for name in ("role", "content", "name") if name in message}
        if message.get("tool_calls"):
            fields["tool_calls"] = [_to_request_call(call, next(new_ids)) for call in message["tool_calls"]]
            unanswered_ids = deque(call["id"] for call in fields["tool_calls"])
            # DeepSeek requires the reasoning that led to a tool call.
            if "reasoning_content" in message:
                fields["reasoning_content"] = message["reasoning_content"]
        elif message["role"] == "tool":
            call_id = unanswered_ids.popleft() if unanswered_ids else next(new_ids)
            fields["tool_call_id"] = message.get("tool_call_id") or call_id
        request_messages.append(fields)
    return request_messages


def _to_request_call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": default_id} | call | {"function": call["function"] | {"arguments": text}}
