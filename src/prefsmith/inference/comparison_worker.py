"""The thread that owns the judges and their reply store, and runs the comparisons of concurrent jobs."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.serving import JudgedRewardSettings
from prefsmith.data.reading import Reader
from prefsmith.inference.judge_health import (
    CostLimitError,
    JudgeMonitor,
    JudgeUnavailableError,
    create_unfinished_error,
    is_usable,
)
from prefsmith.judging.ensemble import MIN_MEASURED_PAIRS, JudgeEnsemble, Judgement
from prefsmith.judging.gold import read_gold_pairs
from prefsmith.judging.session import JudgeSession
from prefsmith.model.embeddings import Embedder

# Yields the pairs of each wave, and receives their judgements.
type Waves[Result] = Generator[list[Pair], list[Judgement], Result]


@dataclass
class _Job:
    waves: Waves[Any]
    future: Future[Any] = field(default_factory=Future)
    pairs: list[Pair] = field(default_factory=list)  # Of the next wave.
    unanswered_ids: set[str] = field(default_factory=set)  # Of the pairs that no judge answered.

    def advance_wave(self, judgements: list[Judgement] | None) -> None:
        """Pass `judgements` to `waves`, and store its next pairs or resolve `future`."""
        for pair, judgement in zip(self.pairs, judgements or [], strict=True):
            if not is_usable(judgement):
                self.unanswered_ids.add(pair.id)
        with suppress(InvalidStateError):  # The future was cancelled.
            try:
                self.pairs = next(self.waves) if judgements is None else self.waves.send(judgements)
            except StopIteration as stop:
                self.future.set_result(stop.value)
            except Exception as error:
                self.future.set_exception(error)

    def set_error(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class ComparisonWorker:
    """Joins the next waves of all jobs into one, so that they share the judges' concurrency and rate limits.

    The constructor returns once the judges are weighted on gold.

    Raises:
        PrefsmithError: A judge or a gold file is invalid, or no judge is better than chance on gold.
    """

    def __init__(self, settings: JudgedRewardSettings) -> None:
        self._submitted_jobs: SimpleQueue[_Job | None] = SimpleQueue()
        ensemble_future: Future[JudgeEnsemble] = Future()
        self._thread = threading.Thread(
            target=self._run_thread, args=(settings, ensemble_future), name="judging", daemon=True
        )
        self._thread.start()
        try:
            self._ensemble = ensemble_future.result()
        except BaseException:
            self._submitted_jobs.put(None)
            raise
        self.session = self._ensemble.session

    def submit_job[Result](self, waves: Waves[Result]) -> Future[Result]:
        """Run `waves` on the thread. Cancelling the future drops its remaining waves."""
        job = _Job(waves)
        self._submitted_jobs.put(job)
        return job.future

    def close(self) -> None:
        """Finish the current wave, whose replies are billed, and release the reply store."""
        self._submitted_jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run_thread(self, settings: JudgedRewardSettings, ensemble_future: Future[JudgeEnsemble]) -> None:
        with ExitStack() as resources:
            try:
                ensemble_future.set_result(ensemble := resources.enter_context(_open_ensemble(settings)))
            except Exception as error:
                ensemble_future.set_exception(error)
                return
            monitor = JudgeMonitor(ensemble)
            jobs: list[_Job] = []
            while True:
                while not (jobs and self._submitted_jobs.empty()):
                    if not (job := self._submitted_jobs.get()):
                        for job in jobs:
                            job.future.cancel()
                        return
                    job.advance_wave(None)
                    jobs.append(job)
                _run_wave(ensemble, monitor, [job for job in jobs if not job.future.done()])
                jobs = [job for job in jobs if not job.future.done()]


def _run_wave(ensemble: JudgeEnsemble, monitor: JudgeMonitor, jobs: list[_Job]) -> None:
    if not jobs:
        return
    for judge in ensemble.session.judges:
        judge.decay_reply_counts()
    pairs = [pair for job in jobs for pair in job.pairs]
    try:
        judgements = _judge_wave(ensemble, jobs)
        monitor.check_judges(pairs, judgements)
    except Exception as error:
        is_judge_error = isinstance(error, PrefsmithError) and not isinstance(error, CostLimitError)
        for job in jobs:
            job.set_error(JudgeUnavailableError(error) if is_judge_error else error)
        return
    finally:
        for judge in ensemble.session.judges:
            judge.discard_unusable_replies()
        ensemble.session.store.commit()
    remaining_judgements = iter(judgements)
    for job in jobs:
        job_judgements = list(islice(remaining_judgements, len(job.pairs)))
        # Another judge's vote must not hide that one judge is unavailable.
        reasons = {opinion.why_not for item in job_judgements for opinion in item.opinions.values()}
        if unfinished_error := create_unfinished_error(ensemble, reasons):
            job.set_error(unfinished_error)
        else:
            job.advance_wave(job_judgements)


def _judge_wave(ensemble: JudgeEnsemble, jobs: list[_Job]) -> list[Judgement]:
    """Return the judgement of each pair of `jobs`, in order.

    Retries and self-comparisons fail far more often than other pairs, so they do not count against a judge.
    """
    pairs: list[Pair] = []
    diagnostic_pairs: list[Pair] = []
    diagnostic_flags = []
    for job in jobs:
        for pair in job.pairs:
            is_diagnostic = pair.chosen == pair.rejected or pair.id in job.unanswered_ids
            diagnostic_flags.append(is_diagnostic)
            (diagnostic_pairs if is_diagnostic else pairs).append(pair)
    judgements = iter(ensemble.judge_pairs(pairs) if pairs else [])
    with ExitStack() as suspensions:
        for judge in ensemble.session.judges:
            suspensions.enter_context(judge.suspend_reply_counts())
        diagnostic_judgements = iter(ensemble.judge_pairs(diagnostic_pairs) if diagnostic_pairs else [])
    return [next(diagnostic_judgements if flag else judgements) for flag in diagnostic_flags]


@contextmanager
def _open_ensemble(settings: JudgedRewardSettings) -> Iterator[JudgeEnsemble]:
    gold_pairs = []
    if settings.gold:
        Reader.check_mapping(reader := Reader(settings.gold, settings))
        gold_pairs = read_gold_pairs(reader.reject_decision_rows())
    with JudgeSession.open(settings, settings.replies) as session:
        embedder = Embedder(settings.embedder, settings.replies.with_suffix(".embeddings"), settings.device)
        # Attributes would add a sequential request to every wave.
        ensemble = JudgeEnsemble(session, settings, embedder, uses_attributes=False, caches_unreadable=False)
        if gold_pairs and not ensemble.select_measured_pairs(gold_pairs):
            log.warning("With fewer than %d gold pairs, all judges have equal weight.", MIN_MEASURED_PAIRS)
        ensemble.fit_to_gold(gold_pairs)
        if error := create_unfinished_error(ensemble, set(ensemble.unfinished_counts)):
            raise error
        if not ensemble.weights.order:
            raise PrefsmithError(
                "No --judge is better than chance on --gold. Use another judge or guideline."
            )
        yield ensemble
