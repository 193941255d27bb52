"""A backend for Batch APIs, which writes request files and reads the user's downloaded result files."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import write_path_atomically
from prefsmith.core.hashing import hash_texts
from prefsmith.core.progress import log
from prefsmith.data.dropped import to_json_line
from prefsmith.judging.backends.base import (
    FAILED,
    OVER_BUDGET,
    PENDING,
    REFUSED,
    TOO_LONG,
    ProgressCallback,
    Request,
)
from prefsmith.judging.backends.chat_completions import ChatCompletionsAdapter
from prefsmith.judging.backends.completion_parser import is_context_length_error
from prefsmith.judging.response_cache import ReplyStore
from prefsmith.judging.spec import ModelSpec

MAX_BATCH_REQUESTS = 50_000
MAX_BATCH_BYTES = 200 * 10**6
# Failed and empty replies may be billed, so a request is not written again after this many.
_MAX_FAILED_REPLY_COUNT = 3


class _BatchResponse(BaseModel):
    status_code: int = 0
    body: Any = None


class _BatchLine(BaseModel):
    """A line of a batch file: a request if it has a `body`, and otherwise a result."""

    custom_id: str
    id: Any = None
    body: dict[str, Any] | None = None
    response: _BatchResponse | None = None
    error: Any = None

    @property
    def is_refusal(self) -> bool:
        return self.response is not None and self.response.status_code in (400, 413, 422)

    @property
    def response_body(self) -> Any:
        """The body of a response that does not have an error status."""
        return self.response.body if self.response and self.response.status_code < 400 else None

    @property
    def error_text(self) -> str:
        """vLLM reports an error in `error`, and OpenAI in `response.body`."""
        return str(self.error or (self.response and self.response.body))


class BatchDirectory:
    """The request files that prefsmith wrote and the result files that the user saved beside them.

    `requests` and `results` are indexed by `custom_id`, with one entry for each attempt.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.requests: dict[str, list[tuple[Path, Any]]] = {}
        self.results: dict[str, list[tuple[Path, int]]] = {}  # The file and the byte offset of each line.
        self.pending_paths: set[Path] = set()  # Request files whose results this run needs.
        self.reserved_ids: set[str] = set()  # Pending requests whose cost this run has counted.
        for file_path in sorted(entry for entry in path.glob("[!.]*") if entry.suffix.lower() == ".jsonl"):
            for offset, line in _iter_batch_lines(file_path):
                if line.body:
                    # Only the size of the messages is needed, for the maximum cost.
                    body = line.body | {"messages": None, "tools": None, "size": len(to_json_line(line.body))}
                    self.requests.setdefault(line.custom_id, []).append((file_path, body))
                # An error that was downloaded twice must not count as the result of the second attempt.
                elif not (line.id and line in self.read_results(line.custom_id)):
                    self.results.setdefault(line.custom_id, []).append((file_path, offset))

    def read_results(self, custom_id: str) -> list[_BatchLine]:
        """Read the results from their files, which together can be larger than memory."""
        return [next(_iter_batch_lines(path, offset))[1] for path, offset in self.results.get(custom_id, ())]

    def write_requests(self, prefix: str, lines: list[bytes]) -> None:
        """Write `lines` to new files `PREFIX-N.jsonl`. An existing file may already be uploaded."""
        while lines:
            line_count = _count_lines_within_limits(lines)
            candidate_paths = (self.path / f"{prefix}-{number}.jsonl" for number in count(1))
            path = next(candidate for candidate in candidate_paths if not candidate.exists())
            with write_path_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(lines[:line_count])
            self.pending_paths.add(path)
            lines = lines[line_count:]


class BatchApiBackend(ChatCompletionsAdapter):
    """Exchanges requests and replies through a `BatchDirectory`.

    On creation it stores all of this model's results and counts all of its pending requests against the
    cost limit, including those that the current run does not need.
    """

    def __init__(self, spec: ModelSpec, store: ReplyStore, directory: BatchDirectory) -> None:
        super().__init__(spec, store)
        self._directory = directory
        self._judge_hash = hash_texts([self.identity])[:6]
        # By request key, because a request's id changes with the reply limit and the unsupported fields.
        self._pending_paths: dict[str, list[Path]] = {}
        self._final_reasons: dict[str, str] = {}  # By id, for the requests that are not written again.
        self._has_warned = False
        for custom_id in directory.requests | directory.results:
            if match := re.fullmatch(rf"{self._judge_hash}-(\w+)-(\d+)-\d", custom_id):
                self._import_results(custom_id, request_key=match[1], max_tokens=int(match[2]))
        store.commit()

    def complete_requests(self, requests: Iterable[Request], on_progress: ProgressCallback) -> dict[str, str]:
        error_reasons: dict[str, str] = {}
        new_lines = []
        for request in requests:
            max_tokens = self.get_reply_limit(request.prompt)
            # A request that was refused for an unsupported field gets a new id once that field is omitted.
            custom_id = f"{self._judge_hash}-{request.key}-{max_tokens}-{len(self._unsupported_fields)}"
            body = self.build_body(request, max_tokens)
            results = self._directory.read_results(custom_id)
            if results and request.key not in self._pending_paths and not self._has_warned:
                self._has_warned = True
                log.warning("A Batch API request returned no reply: %r", results[-1].error_text[:200])
            error_reasons[request.key] = PENDING
            if custom_id in self._final_reasons:
                error_reasons[request.key] = self._final_reasons[custom_id]
            elif request.key in self._pending_paths:
                self._directory.pending_paths.update(self._pending_paths[request.key])
            elif self._store.can_afford(max_cost := self.compute_max_cost(body)):
                self._store.add_pending_cost(max_cost)
                self._pending_paths[request.key] = []
                line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
                new_lines.append(to_json_line(line))
            else:
                self._store.record_withheld_request(max_cost)
                error_reasons[request.key] = OVER_BUDGET
            on_progress(request.key, False)
        model_slug = re.sub(r"[^\w.]+", "-", self._spec.model).strip("-.")[-40:]
        self._directory.write_requests(f"requests-{model_slug}-{self._judge_hash}", new_lines)
        return error_reasons

    def _import_results(self, custom_id: str, request_key: str, max_tokens: int) -> None:
        """Store the reply to `custom_id`, or count its maximum cost if an attempt is still pending."""
        attempts = self._directory.requests.get(custom_id, [])
        results = self._directory.read_results(custom_id)
        request_body = attempts[0][1] if attempts else {}
        imported_failures = self._store.list_failures(request_key)
        failed_reply_count = 0
        for result in results:
            if result.is_refusal:
                is_too_long = is_context_length_error(result.error_text)
                self._final_reasons[custom_id] = TOO_LONG if is_too_long else REFUSED
                self.disable_unsupported_fields(result.error_text, request_body)
            elif completion := self.parse_response(result.response_body, request_body, "", max_tokens):
                failed_reply_count += bool(completion.error_reason)
                if completion.error_reason == REFUSED or failed_reply_count >= _MAX_FAILED_REPLY_COUNT:
                    self._final_reasons[custom_id] = completion.error_reason or FAILED
                if completion.reply in imported_failures:
                    imported_failures.remove(completion.reply)
                elif not self._store.has_reply(request_key, max_tokens):
                    self.store_completion(request_key, completion)
        # The store has the reply if the result file was imported and then deleted.
        if len(attempts) > len(results) and not self._store.has_reply(request_key, max_tokens):
            self._pending_paths.setdefault(request_key, []).extend(
                path for path, _ in attempts[len(results) :]
            )
            _, body = attempts[-1]
            # Two policies can have the same model, and then import the same requests.
            if custom_id not in self._directory.reserved_ids:
                self._directory.reserved_ids.add(custom_id)
                self._store.add_pending_cost(
                    self.compute_max_cost(body) + self._spec.compute_cost(body["size"], 0)
                )


def format_next_step(
    unfinished_reasons: Collection[str],
    store: ReplyStore,
    batch_directory: BatchDirectory | None,
    budget_advice: str = "Raise --max-cost",
) -> str | None:
    """Return instructions for completing the requests with these reason codes, if there are any."""
    steps = []
    if batch_directory and PENDING in unfinished_reasons:
        file_names = ", ".join(sorted(path.name for path in batch_directory.pending_paths))
        steps.append(
            f"Submit {file_names} to the Batch API, and save the results as .jsonl in {batch_directory.path}"
        )
    if OVER_BUDGET in unfinished_reasons:
        steps.append(
            f"The next request could exceed the ${store.max_cost:g} limit: it reserves "
            f"${store.withheld_cost:.3g} for replies of the maximum length, and "
            f"${max(0, store.remaining_budget):.3g} is left. {budget_advice}"
        )
    if FAILED in unfinished_reasons:
        steps.append("Some requests kept failing. Check the server")
    # `curate` replaces the phrase "the command again" with its resume command.
    return f"{'. '.join(steps)}, then run the command again." if steps else None


def _count_lines_within_limits(lines: list[bytes]) -> int:
    """Return how many leading `lines` fit in one batch file, and at least 1."""
    byte_count = 0
    for line_count, line in enumerate(lines):
        byte_count += len(line)
        if line_count >= MAX_BATCH_REQUESTS or byte_count > MAX_BATCH_BYTES:
            return max(line_count, 1)
    return len(lines)


def _iter_batch_lines(path: Path, offset: int = 0) -> Iterator[tuple[int, _BatchLine]]:
    """Yield each line from the byte `offset` on, with its own offset."""
    with path.open("rb") as file:
        file.seek(offset)
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield offset, _BatchLine.model_validate_json(line.decode("utf-8-sig"))
            except ValueError:
                raise PrefsmithError(
                    f"{path}, line {line_number} is not a Batch API request or result. "
                    "Download the file again, or move it out of the --batch directory."
                ) from None
            offset += len(line)
