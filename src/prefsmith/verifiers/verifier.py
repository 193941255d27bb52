"""Checks batches of responses with --verifier, and counts the outcomes."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.extras import import_extra
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.progress import log
from prefsmith.core.settings.verifiers import VerifierSettings, format_verifier_name
from prefsmith.data.dropped import format_name_list
from prefsmith.verifiers.extraction import remove_thinking
from prefsmith.verifiers.outcomes import (
    CUT_OFF,
    FAILURE_REASONS,
    NO_REFERENCE,
    Abstention,
    Outcome,
    VerifierInput,
)
from prefsmith.verifiers.references import (
    IndexBaseDetector,
    check_references_agree,
    find_references,
    has_value,
)
from prefsmith.verifiers.worker_pool import WorkerPool

# `generate` stores a logged assistant reply in this column. That reply can be incorrect.
_LOGGED_REPLY_COLUMN = "reference_response"
# Increment when a built-in verifier gives other outcomes, so that workspaces check their pools again.
_VERSION = 2
_MAX_FAILURE_RATE = 0.9
# A run stops early only after failures on this many prompts, since one bad row fails all its responses.
_MIN_FAILED_PROMPTS = 10


class Verifier:
    """Runs `settings.verifier` in worker processes. Use it as a context manager, from any thread.

    Raises:
        PrefsmithError: The verifier cannot be loaded. Later, and on exit: it fails on nearly all responses.
    """

    def __init__(self, settings: VerifierSettings, max_workers: int | None = None) -> None:
        assert settings.verifier
        self.name = format_verifier_name(settings.verifier)
        self.correct_count = self.incorrect_count = 0
        self.abstention_counts: Counter[str] = Counter()  # Responses by reason.
        self._column = settings.reference
        self._index_base: int | None = 0
        self._failed_prompts: set[str] = set()
        self._first_failure: Abstention | None = None
        self._lock = threading.Lock()
        if settings.verifier == "math" and not find_spec("math_verify"):
            import_extra("math_verify", "--verifier math")
        source = (
            settings.verifier
            if isinstance(settings.verifier, str)
            else self._serialize_function(settings.verifier)
        )
        self._pool = WorkerPool(source, self.name, settings.verifier_timeout, max_workers)
        self._needs_reference = self._pool.info.needs_reference or bool(self._column)
        key_parts = [_VERSION, source, self._pool.info.source_hash, self._column, settings.verifier_timeout]
        self.fingerprint = hash_texts(list(map(str, key_parts)))  # For cache keys.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._pool.close()
        if error_type is None and self._first_failure:
            self.check_failure_rate()
            log.warning(
                "--verifier %s failed on %d responses, and abstained. First cause: %s.",
                *(self.name, self._count_failures(), self._first_failure.detail),
            )
        if error_type is None and self.incorrect_count and not self.correct_count:
            log.warning(
                "--verifier %s found no correct response, and %d incorrect ones. Check that the "
                "reference column (--reference) has the answers, in a format that the verifier reads.",
                *(self.name, self.incorrect_count),
            )

    def get_reference(self, row: Mapping[str, Any]) -> Any:
        """Return the reference answer among the columns `row`, or None."""
        return next(iter(find_references(row, self._column).values()), None)

    def check_references(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Read all `rows` before any response is checked. Log the reference column, and set the index base.

        Raises:
            PrefsmithError: The reference is ambiguous, or it is needed and none of `rows` has one.
        """
        if not self._pool.info.accepts_reference and not self._column:
            return
        column_names: dict[str, None] = {}
        reference_columns: dict[str, None] = {}
        detector = IndexBaseDetector()
        for row in rows:
            if references := find_references(row, self._column):
                check_references_agree(references)
                column = next(iter(references))
                reference_columns[column] = None
                if self.name == "choice":
                    detector.add_row(references[column], row)
            elif not reference_columns:
                column_names |= dict.fromkeys(row)
        self._index_base = detector.get_index_base()
        if reference_columns:
            log.info(
                "--verifier %s reads the reference answer from %s%s.",
                self.name,
                " or ".join(f"`{column}`" for column in reference_columns),
                ", and numbers the options from 1" if self._index_base == 1 else "",
            )
        elif self._needs_reference:
            column = f"`{self._column}`" if self._column else "`reference` or `answer`"
            fix = "Name the column with --reference NAME."
            if _LOGGED_REPLY_COLUMN in column_names:
                fix += f" If the logged replies are correct, give --reference {_LOGGED_REPLY_COLUMN}."
            raise PrefsmithError(
                f"--verifier {self.name} needs a reference answer, and no row has one in a column {column}. "
                f"The other columns are: {format_name_list(column_names)}. {fix}"
            )

    def verify_responses(self, items: Sequence[VerifierInput]) -> list[bool | None]:
        """Return whether each of `items` is correct, or None for an abstention."""
        return [outcome if isinstance(outcome, bool) else None for outcome in self.compute_outcomes(items)]

    def compute_outcomes(self, items: Sequence[VerifierInput]) -> list[Outcome]:
        """Like `verify_responses`, with the reason of each abstention."""
        outcomes: dict[int, Outcome] = {}
        tasks: dict[int, VerifierInput] = {}
        with self._lock:
            for index, item in enumerate(items):
                if self._needs_reference and not has_value(item.reference):
                    outcomes[index] = self._count_outcome(item, Abstention(NO_REFERENCE))
                elif item.is_cut_off or (response := remove_thinking(item.response)) is None:
                    outcomes[index] = self._count_outcome(item, Abstention(CUT_OFF))
                else:
                    tasks[index] = replace(
                        item,
                        response=response,
                        prompt=list(item.prompt),
                        row=dict(item.row),
                        index_base=self._index_base,
                    )
            indices = list(tasks)
            with closing(self._pool.iter_outcomes(list(tasks.values()))) as results:
                for task_index, outcome in results:
                    outcomes[indices[task_index]] = self._count_outcome(items[indices[task_index]], outcome)
        return [outcomes[index] for index in range(len(items))]

    def _count_outcome(self, item: VerifierInput, outcome: Outcome) -> Outcome:
        if isinstance(outcome, bool):
            self.correct_count += outcome
            self.incorrect_count += not outcome
            return outcome
        self.abstention_counts[outcome.reason] += 1
        if outcome.reason in FAILURE_REASONS:
            self._first_failure = self._first_failure or outcome
            if len(self._failed_prompts) < _MIN_FAILED_PROMPTS:
                self._failed_prompts.add(to_canonical_json([item.prompt, item.reference]))
            else:
                self.check_failure_rate()
        return outcome

    def _count_failures(self) -> int:
        return sum(self.abstention_counts[reason] for reason in FAILURE_REASONS)

    def check_failure_rate(self) -> None:
        """Raise `PrefsmithError` if nearly all checks so far have failed."""
        skipped_count = self.abstention_counts[NO_REFERENCE] + self.abstention_counts[CUT_OFF]
        checked_count = (
            self.correct_count + self.incorrect_count + self.abstention_counts.total() - skipped_count
        )
        if self._first_failure and self._count_failures() >= _MAX_FAILURE_RATE * checked_count:
            raise PrefsmithError(
                f"--verifier {self.name} failed on {self._count_failures():,} of {checked_count:,} "
                f"responses. First cause: {self._first_failure.detail}. Check the verifier and --reference."
            )

    def _serialize_function(self, function: object) -> bytes:
        from loky.backend.reduction import dumps  # Unlike `pickle`, it handles lambdas and `__main__`.

        try:
            return bytes(dumps(function))
        except Exception as error:
            raise PrefsmithError(
                f"The verifier {self.name} cannot be sent to a worker process ({error}). Define it in a "
                "module, and create locks and connections inside the function."
            ) from None
