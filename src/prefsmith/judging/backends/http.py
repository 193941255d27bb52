"""A backend for OpenAI-compatible servers: concurrent requests, retries, rate limits and the cost limit."""

import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, as_completed
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from prefsmith.core import retries
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.judging.backends.base import FAILED, OVER_BUDGET, REFUSED, TOO_LONG, ProgressCallback, Request
from prefsmith.judging.backends.chat_completions import ChatCompletionsAdapter
from prefsmith.judging.backends.completion_parser import (
    Completion,
    estimate_token_count,
    is_billing_error,
    is_context_length_error,
    is_prompt_truncated,
)
from prefsmith.judging.backends.request_sender import HttpOutcome, RequestSender
from prefsmith.judging.backends.scheduling import RequestTask, run_tasks
from prefsmith.judging.response_cache import ReplyStore
from prefsmith.judging.response_schemas import BareVerdict
from prefsmith.judging.spec import ModelSpec

# Status 429 is retried `MAX_RETRY_COUNT` times, and other transient errors this many times.
_MAX_ERROR_RETRY_COUNT = 5
_MAX_BILLED_RETRY_COUNT = 2  # For a failed or empty reply with status 200.
_MAX_CONSECUTIVE_FAILURES = 32
# A refusal or an empty reply may be caused by a flagged prompt, or by an expired API key or a broken model.
# After this many consecutive ones, a harmless probe request distinguishes the two.
_MAX_CONSECUTIVE_REFUSALS = 4
_PROBE_REQUEST = Request("probe", 'Reply with {"better": "Candidate 1"}.', BareVerdict, is_sampled=False)
_RETRYABLE_CLIENT_STATUS_CODES = (408, 409, 429)
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout)
_REPLY_LIMIT_ERROR = re.compile(r"max.?(completion|output|new)?.?tokens", re.IGNORECASE)


@dataclass
class _Call:
    """A request, with the state of its latest attempt."""

    request: Request
    retry_count: int = 0
    retry_delay: float = 0.0
    body: Any = None
    reservation_id: int | None = None
    admitted_at: float = 0.0
    reply_limit: int = 0
    full_reply_limit: int = 0  # `reply_limit` before `max_reply_limit` is applied.
    max_reply_limit: int = sys.maxsize  # Lowered when the server refuses `reply_limit`.
    cut_at: int = 0  # The limit at which an earlier attempt's reply was cut off.


class HttpBackend(ChatCompletionsAdapter):
    """Sends requests concurrently. Only the calling thread uses the `ReplyStore`."""

    def __init__(self, spec: ModelSpec, store: ReplyStore) -> None:
        super().__init__(spec, store)
        self._api_key = spec.get_api_key()
        # Both counts restart at each successful reply.
        self._failure_count = 0
        self._refusal_count = 0
        self._last_error_message = ""
        self._has_warned = False
        # Halved when the server is overloaded, and increased additively after each reply.
        self._concurrency_limit = float(spec.concurrency)
        self._halved_at = 0.0
        self._next_send_time = 0.0
        self._unreachable_since: float | None = None  # The first connection error since the last response.

    @property
    def _has_replied(self) -> bool:
        """Whether the model has ever replied, in this run or an earlier one."""
        return self._longest_reply_tokens > 0

    def complete_requests(self, requests: Iterable[Request], on_progress: ProgressCallback) -> dict[str, str]:
        return run_tasks([self.create_task(requests, on_progress)])[0]

    def create_task(
        self, requests: Iterable[Request], on_progress: ProgressCallback
    ) -> RequestTask[dict[str, str]]:
        """Return `complete_requests` as a task, which can run concurrently with those of other servers."""
        self._unreachable_since = None
        has_other_requests = True  # Unknown until the first `yield`.
        new_calls = map(_Call, requests)
        retry_queue = deque[_Call]()
        reserved_calls = deque[_Call]()
        in_flight: dict[Future[HttpOutcome], _Call] = {}
        error_reasons: dict[str, str] = {}
        with RequestSender(self._spec, self._api_key) as sender:
            try:
                while True:
                    self._reserve_calls(
                        reserved_calls,
                        retry_queue,
                        new_calls,
                        len(in_flight),
                        has_other_requests,
                        error_reasons,
                    )
                    self._store.commit()
                    while reserved_calls:
                        call = reserved_calls.popleft()
                        in_flight[sender.submit_request(call.body, self._schedule_call(call))] = call
                    if not in_flight and not retry_queue:
                        break
                    has_other_requests = yield list(in_flight)
                    for future in [future for future in in_flight if future.done()]:
                        call = in_flight.pop(future)
                        if self._handle_outcome(call, future.result(), error_reasons):
                            if call.request is not _PROBE_REQUEST:
                                on_progress(call.request.key, call.request.key not in error_reasons)
                        else:
                            retry_queue.append(call)
                    if self._refusal_count >= _MAX_CONSECUTIVE_REFUSALS:
                        self._refusal_count = 0
                        retry_queue.appendleft(_Call(_PROBE_REQUEST))
            except KeyboardInterrupt:
                sender.abort_requests()
                raise
            finally:
                # Requests in flight are billed, so their replies are stored even if the job is stopping.
                sender.cancel_unsent()
                for call in reserved_calls:
                    self._store.release_reservation(call.reservation_id)
                self._store.commit()
                for future in as_completed(in_flight):
                    self._store_outcome(in_flight[future], future.result())
                    self._store.commit()
        if self._failure_count and not self._has_replied:
            raise self._create_abort_error()
        return error_reasons

    def _reserve_calls(
        self,
        calls: deque[_Call],
        retry_queue: deque[_Call],
        new_calls: Iterator[_Call],
        in_flight_count: int,
        has_other_requests: bool,
        error_reasons: dict[str, str],
    ) -> None:
        """Append to `calls` those that the concurrency and cost limits allow, and reserve their cost."""
        max_in_flight = self._concurrency_limit
        if max_in_flight == self._spec.concurrency:
            # Extra queued calls let an idle sender thread continue without waiting for this thread.
            max_in_flight *= 1.5
        if self._store.max_cost is not None and self._spec.price and not self._has_replied:
            # Only a reply shows whether the server obeys the token limit that `compute_max_cost` assumes.
            max_in_flight = 1
        while in_flight_count + len(calls) < int(max_in_flight):
            call = retry_queue.popleft() if retry_queue else next(new_calls, None)
            if call is None:
                break
            call.full_reply_limit = self.get_reply_limit(call.request.prompt)
            call.reply_limit = self._get_next_reply_limit(call)
            call.body = self.build_body(call.request, call.reply_limit)
            call.admitted_at = time.monotonic()
            if self._store.can_afford(max_cost := self.compute_max_cost(call.body)):
                call.reservation_id = self._store.reserve_cost(self._spec.name, max_cost)
                calls.append(call)
            elif in_flight_count or calls or has_other_requests:
                # The calls in flight will cost less than their reservations, which frees budget.
                retry_queue.appendleft(call)
                break
            else:
                self._store.record_withheld_request(max_cost)
                error_reasons[call.request.key] = OVER_BUDGET

    def _get_next_reply_limit(self, call: _Call) -> int:
        return min(self.get_reply_limit(call.request.prompt), call.max_reply_limit)

    def _schedule_call(self, call: _Call) -> float:
        """Return the monotonic time at which to send `call`, given `rpm`, `tpm` and its retry delay."""
        send_time = max(time.monotonic(), self._next_send_time)
        interval_minutes = 1 / self._spec.rpm if self._spec.rpm else 0
        if self._spec.tpm:
            # Hosts count the maximum reply length against `tpm` when they receive the request.
            token_count = estimate_token_count(call.request.prompt) + call.reply_limit * call.body.get("n", 1)
            interval_minutes = max(interval_minutes, token_count / self._spec.tpm)
        self._next_send_time = send_time + 60 * interval_minutes
        return send_time + call.retry_delay

    def _store_outcome(self, call: _Call, outcome: HttpOutcome) -> Completion | None:
        """Store and return the completion in `outcome`, if it has one, and release the reservation."""
        completion = None
        prompt = call.request.prompt
        if isinstance(outcome, httpx.Response) and outcome.is_success:
            # A sample that is cut off at the server's highest limit must not be requested again.
            reply_limit = call.reply_limit if call.request.schema else call.full_reply_limit
            with suppress(ValueError, RecursionError):
                completion = self.parse_response(outcome.json(), call.body, prompt, reply_limit)
        if completion:
            if is_prompt_truncated(prompt, completion.reply):
                completion = Completion(completion.reply, TOO_LONG)
            self.store_completion(call.request.key, completion)
        # A request that timed out or got a malformed reply may be billed, so it keeps its reservation.
        has_error_status = isinstance(outcome, httpx.Response) and not outcome.is_success
        if completion or has_error_status or outcome is None or isinstance(outcome, _CONNECT_ERRORS):
            self._store.release_reservation(call.reservation_id)
        return completion

    def _handle_outcome(self, call: _Call, outcome: HttpOutcome, error_reasons: dict[str, str]) -> bool:
        """Return True if `call` now has a reply or an error reason, and False if it must be retried."""
        completion = self._store_outcome(call, outcome)
        if isinstance(outcome, httpx.Response):
            self._unreachable_since = None
        if completion and not completion.error_reason:
            self._failure_count = self._refusal_count = 0
            increased_limit = self._concurrency_limit + 1 / self._concurrency_limit
            self._concurrency_limit = min(self._spec.concurrency, increased_limit)
            call.cut_at = completion.reply.cut_at or 0
            return not 0 < call.cut_at < self._get_next_reply_limit(call)

        status, text = _get_status_and_text(outcome, completion)
        message = self._format_error(status, text or repr(outcome))
        is_refusal = 400 <= status < 500 and status not in _RETRYABLE_CLIENT_STATUS_CODES
        # OpenAI refuses `logprobs` with status 403.
        if is_refusal and status != 401 and self.disable_unsupported_fields(text, call.body):
            return False
        # OpenRouter's 402 with Retry-After means that too much of the credit is reserved for other requests.
        is_rate_limited = (
            status == 402 and isinstance(outcome, httpx.Response) and "retry-after" in outcome.headers
        )
        if is_rate_limited:
            status, is_refusal = 429, False
        else:
            self._raise_if_fatal(status, text, message)

        is_too_long = status == 413 or (status in (400, 422, 500) and is_context_length_error(text))
        is_limit_refused = is_too_long or (is_refusal and _REPLY_LIMIT_ERROR.search(text))
        if is_limit_refused and call.reply_limit > self._min_reply_limit:
            call.max_reply_limit = max(call.reply_limit // 2, self._min_reply_limit)
            return call.max_reply_limit <= call.cut_at
        error_reason = completion.error_reason if completion else None
        if is_too_long or error_reason == TOO_LONG:
            error_reasons[call.request.key] = TOO_LONG
            return True
        if is_refusal or error_reason == REFUSED:
            self._record_failure(call, REFUSED, message, error_reasons, may_be_prompt_specific=True)
            return True

        is_overloaded = status in (429, 503) or isinstance(outcome, httpx.ReadTimeout)
        if is_overloaded and call.admitted_at > self._halved_at:
            self._concurrency_limit = max(1, self._concurrency_limit / 2)
            self._halved_at = time.monotonic()
        call.retry_count += 1
        max_retry_count = self._get_max_retry_count(status, outcome)
        if isinstance(outcome, _CONNECT_ERRORS):
            self._raise_if_unreachable(max_retry_count, message)
        if call.retry_count > max_retry_count:
            self._record_failure(call, FAILED, message, error_reasons, may_be_prompt_specific=status == 200)
            return True
        call.retry_delay = retries.compute_retry_delay(call.retry_count, outcome)
        return False

    def _get_max_retry_count(self, status: int, outcome: HttpOutcome) -> int:
        if status == 429:
            return retries.MAX_RETRY_COUNT
        # If the server has never replied, a wrong URL is more likely than an outage.
        if isinstance(outcome, _CONNECT_ERRORS) and not self._has_replied:
            return 1
        return _MAX_BILLED_RETRY_COUNT if status == 200 else _MAX_ERROR_RETRY_COUNT

    def _raise_if_unreachable(self, max_retry_count: int, message: str) -> None:
        """Raise `PrefsmithError` if connecting has failed for the duration of one request's retries."""
        self._unreachable_since = self._unreachable_since or time.monotonic()
        if time.monotonic() - self._unreachable_since > sum(retries.RETRY_DELAYS_SECONDS[:max_retry_count]):
            self._last_error_message = message
            raise self._create_abort_error()

    def _format_error(self, status: int, text: str) -> str:
        """Return a short message without the API key. `status` is 0 if there was no response."""
        excerpt = (text.replace(self._api_key, "[key]") if self._api_key else text)[:200]
        if status:
            return f"{self._spec.name} returned status {status}: {excerpt!r}"
        return f"{self._spec.name}: {excerpt}"

    def _raise_if_fatal(self, status: int, text: str, message: str) -> None:
        """Raise `PrefsmithError` if every other request would fail in the same way."""
        if status == 402 or (status >= 400 and is_billing_error(text)):
            advice = "The account is out of funds. Add credit"
        # Some hosts also return 403 for a flagged prompt.
        elif status == 401 or (status == 403 and not self._has_replied):
            advice = f"Set {self._spec.key_variable} to a valid key"
        elif 300 <= status < 400 or status in (404, 405):
            advice = "Check the model's name and the URL, which usually ends in /v1"
        else:
            return
        raise PrefsmithError(f"{message}. {advice}, and run the command again. Stored replies are reused.")

    def _record_failure(
        self,
        call: _Call,
        reason: str,
        message: str,
        error_reasons: dict[str, str],
        may_be_prompt_specific: bool,
    ) -> None:
        """Record that `call` gets no reply. Raise `PrefsmithError` if the server appears to be unusable."""
        if self._has_replied and not self._has_warned:
            self._has_warned = True
            log.warning("A request got no reply. %s", message)
        error_reasons[call.request.key] = reason
        self._last_error_message = message
        if not (may_be_prompt_specific and self._has_replied):
            self._failure_count += 1
        if may_be_prompt_specific:
            self._refusal_count += 1
        is_probe_refused = may_be_prompt_specific and call.request is _PROBE_REQUEST
        if self._failure_count >= _MAX_CONSECUTIVE_FAILURES or is_probe_refused:
            raise self._create_abort_error()

    def _create_abort_error(self) -> PrefsmithError:
        return PrefsmithError(
            f"{self._last_error_message}. Check the server and the API key, and run the command again."
        )


def _get_status_and_text(outcome: HttpOutcome, completion: Completion | None) -> tuple[int, str]:
    """Return the status and the text of an error. The status is 0 if there was no response."""
    if completion:
        return completion.error_status or 200, completion.error_text
    return (outcome.status_code, outcome.text) if isinstance(outcome, httpx.Response) else (0, "")
