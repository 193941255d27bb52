"""The client of one judge, which fits prompts to its context, reuses stored replies and parses them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import hash_texts
from prefsmith.core.progress import create_progress_bar
from prefsmith.judging.backends.base import TOO_LONG, Backend, Request
from prefsmith.judging.prompt_templates import append_format_instruction, to_key_text
from prefsmith.judging.response_cache import Reply, ReplyStore
from prefsmith.judging.response_schemas import Attributes, ResponseSchema
from prefsmith.judging.spec import JudgeSpec

# Reason codes of a reply without a valid answer.
UNREADABLE = "unreadable"
CUT_OFF = "cut_off"

# A run stops once this fraction of a judge's replies for one schema have no valid answer.
_MAX_UNUSABLE_FRACTION = 0.9
# The replies needed for that decision, while more are to come and after the last. Several belong to one pair.
_MIN_EARLY_REPLY_COUNT = 64
_MIN_FINAL_REPLY_COUNT = 8


@dataclass(frozen=True, slots=True)
class Question:
    """A request whose number of few-shot examples is still to be fitted to the judge's context."""

    schema: type[ResponseSchema]
    render_prompt: Callable[[int], str]  # Takes the number of examples.
    source_texts: Sequence[str]  # The data in the prompt. An answer that only quotes it is invalid.
    max_example_count: int = 0
    sample_index: int | None = None  # None for greedy decoding.


@dataclass(frozen=True, slots=True)
class Answer:
    """Either `value`, an instance of the question's schema, or an `error_reason`."""

    value: Any
    error_reason: str | None
    reply: Reply | None = None
    request_key: str | None = None


class _UnusableJudgeError(PrefsmithError):
    """Nearly all of a judge's replies have no valid answer."""


class JudgeClient:
    """Answers questions from `store`, and sends `backend` the requests that have no stored reply."""

    def __init__(self, spec: JudgeSpec, backend: Backend, store: ReplyStore) -> None:
        self.spec = spec
        self.backend = backend
        self.request_count = 0  # Requests without a stored reply. Retries are not counted.
        self._store = store
        # The reasons of this run's replies, by schema. None stands for a valid answer.
        self._reason_counts: defaultdict[type[ResponseSchema], Counter[str | None]] = defaultdict(Counter)
        self._unusable_replies: dict[str, Reply] = {}  # By request key.
        self._counts_replies = True

    def count_valid_replies(self, schema: type[ResponseSchema], reply_count: int) -> None:
        """Count replies that the caller has cached, so that a rerun is not judged by its retries alone."""
        self._reason_counts[schema][None] += reply_count

    def decay_reply_counts(self) -> None:
        """Reduce the weight of earlier replies, so that a server notices a judge that becomes unusable."""
        for counts in self._reason_counts.values():
            if (total := counts.total()) > _MIN_FINAL_REPLY_COUNT:
                for reason in counts:
                    counts[reason] = round(counts[reason] * _MIN_FINAL_REPLY_COUNT / total)
        # `_check_replies` quotes the last reply of each kind.
        last_items = {bool(reply.cut_at): (key, reply) for key, reply in self._unusable_replies.items()}
        self._unusable_replies = dict(last_items.values())

    @contextmanager
    def suspend_reply_counts(self) -> Iterator[None]:
        """Exclude the block's replies from the unusable fraction, for requests that are expected to fail."""
        self._counts_replies = False
        try:
            yield
        finally:
            self._counts_replies = True

    def discard_unusable_replies(self) -> None:
        """Make the store forget this run's unreadable and cut-off replies, so that they are sent again."""
        for key, reply in self._unusable_replies.items():
            if self._store.get_reply(key) == reply:  # A valid reply may have replaced it.
                self._store.discard_reply(key)

    def request_answers(self, questions: Sequence[Question], progress_label: str) -> list[Answer]:
        """Return one answer for each question, in order.

        Raises:
            PrefsmithError: The server fails persistently, or nearly every reply is unusable.
        """
        questions_by_key: dict[str, Question] = {}
        try:
            answers = self._collect_answers(questions, questions_by_key, progress_label)
            # Verdicts do not depend on having attributes.
            for schema in {question.schema for question in questions} - {Attributes}:
                self._check_replies(schema, _MIN_FINAL_REPLY_COUNT)
        except _UnusableJudgeError:
            # This includes the replies that arrived while the backend was stopping.
            for key, question in questions_by_key.items():
                self._load_answer(question, key)
            # The next run may reach a repaired server, so it must not fail on these replies.
            for key, reply in self._unusable_replies.items():
                if not reply.cut_at:
                    self._store.discard_reply(key)
            raise
        return answers

    def _collect_answers(
        self, questions: Sequence[Question], questions_by_key: dict[str, Question], progress_label: str
    ) -> list[Answer]:
        """Return the answers to `questions`, and add each to `questions_by_key` once it is rendered."""
        # The questions that are still to be sent, by index.
        example_counts = {index: question.max_example_count for index, question in enumerate(questions)}
        request_keys = [""] * len(questions)  # Empty if the prompt does not fit.
        answers: dict[str, Answer] = {}
        error_reasons: dict[str, str] = {}
        description = f"{progress_label} with {self.spec.model}"
        with create_progress_bar(description, len(questions), "requests") as progress_bar:

            def finish_request(key: str, has_reply: bool) -> None:
                progress_bar.update()
                if has_reply and (answer := self._load_answer(questions_by_key[key], key)):
                    answers[key] = answer
                    self._check_replies(questions_by_key[key].schema, _MIN_EARLY_REPLY_COUNT)

            def iter_uncached_requests() -> Iterator[Request]:
                """Render lazily, so that rendering overlaps with the backend's work."""
                for index, max_count in example_counts.items():
                    request, example_counts[index] = self._fit_request(questions[index], max_count)
                    request_keys[index] = request.key if request else ""
                    if not request or request.key in questions_by_key:
                        progress_bar.update()
                        continue
                    questions_by_key[request.key] = questions[index]
                    if self._store.has_reply(request.key, self.backend.get_reply_limit(request.prompt)):
                        finish_request(request.key, has_reply=True)
                    else:
                        self.request_count += 1
                        yield request

            while example_counts:
                error_reasons |= self.backend.complete_requests(iter_uncached_requests(), finish_request)
                # Without `context=`, only the server's error shows that a prompt is too long.
                example_counts = {
                    index: count // 2
                    for index, count in example_counts.items()
                    if count and error_reasons.get(request_keys[index]) == TOO_LONG
                }
                progress_bar.total += len(example_counts)
        return [answers.get(key) or Answer(None, error_reasons.get(key, TOO_LONG)) for key in request_keys]

    def _fit_request(self, question: Question, max_example_count: int) -> tuple[Request | None, int]:
        """Return the request with the most examples that fit, and their count. The pair is never cut."""
        for example_count in range(max_example_count, -1, -1):
            prompt = append_format_instruction(question.render_prompt(example_count), question.schema)
            if self.backend.can_fit_prompt(prompt):
                key = hash_texts([self.backend.identity, to_key_text(prompt), str(question.sample_index)])
                return Request(key, prompt, question.schema, question.sample_index is not None), example_count
        return None, 0

    def _load_answer(self, question: Question, key: str) -> Answer | None:
        """Parse and count the stored reply with `key`, if there is one."""
        if not (reply := self._store.get_reply(key)):
            return None
        value = None if reply.cut_at else question.schema.parse_reply(reply.text, question.source_texts)
        error_reason = None
        if not value:
            error_reason = CUT_OFF if reply.cut_at else UNREADABLE
            self._unusable_replies[key] = reply
        if self._counts_replies:
            self._reason_counts[question.schema][error_reason] += 1
        return Answer(value, error_reason, reply, key)

    def _check_replies(self, schema: type[ResponseSchema], min_reply_count: int) -> None:
        """Raise if `schema` has `min_reply_count` replies, and nearly all are unusable."""
        counts = self._reason_counts[schema]
        unusable_count = counts.total() - counts[None]
        if counts.total() < min_reply_count or unusable_count < _MAX_UNUSABLE_FRACTION * counts.total():
            return
        replies = self._unusable_replies
        if counts[CUT_OFF] > counts[UNREADABLE]:
            limit = max(reply.cut_at or 0 for reply in replies.values())
            advice = f"Most were cut off at {limit:,} tokens. Add a higher ,reply=TOKENS to --judge"
        else:
            excerpt = next(reply.text for reply in reversed(replies.values()) if not reply.cut_at)[:200]
            advice = (
                f"Most are not in the requested JSON format, such as {excerpt!r}. Enable structured output"
            )
        raise _UnusableJudgeError(
            f"{unusable_count} of {counts.total()} replies from {self.spec.name} have no valid answer. "
            f"{advice}, or use another model."
        )
