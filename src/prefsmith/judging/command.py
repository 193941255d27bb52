"""The `judge` command, which labels pairs with a verifier and with LLM judges."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import batched, repeat
from pathlib import Path
from time import perf_counter
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath, check_no_input_overwritten
from prefsmith.core.pair import Pair
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.settings.labelling import JudgeSettings
from prefsmith.data.dropped import Dropped, get_dropped_path
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.reading import Reader
from prefsmith.data.results import Result
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.writing import check_output_path, open_output_with_log, write_records
from prefsmith.judging.cost_estimation import CostEstimate, estimate_cost, iter_affordable_chunks
from prefsmith.judging.ensemble import MIN_MEASURED_PAIRS, JudgeEnsemble, JudgeReport
from prefsmith.judging.gold import read_gold_pairs
from prefsmith.judging.list_pairs import mark_selected_rows
from prefsmith.judging.response_cache import Spending
from prefsmith.judging.session import JudgeSession
from prefsmith.judging.verdict_writer import PendingRow, VerdictWriter
from prefsmith.model.embeddings import Embedder
from prefsmith.verifiers.pairs import DECIDED_OUTCOMES, PAIR_OUTCOMES, get_row_columns, verify_pairs
from prefsmith.verifiers.verifier import Verifier

_MAX_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class JudgeResult(Result):
    """The result of `judge`."""

    pairs: int  # The number of pairs read.
    estimate: CostEstimate
    verdicts: dict[str, int] = field(default_factory=dict)  # For the input's order of the responses.
    abstained: dict[str, int] = field(default_factory=dict)  # Pair counts by abstention reason.
    agreement: float | None = None  # Percent of verdicts on labelled pairs that match the label.
    judges: list[JudgeReport] = field(default_factory=list)
    spent: dict[str, Spending] = field(default_factory=dict)  # By judge, including earlier runs.
    judge_seconds: float = 0.0
    next_step: str | None = None  # If set, some abstentions are temporary, and this says how to resume.
    output: Path | None = None
    replies: Path | None = None
    written: int = 0  # The pairs in `output`: those that have a label.
    dropped_file: Path | None = None  # The other pairs, if there are any.
    verifier: dict[str, int] = field(default_factory=dict)  # Pair counts: "decided", and else by reason.


def judge(
    data: Inputs,
    judge: StrPath | Sequence[StrPath] = (),
    output: StrPath | None = None,
    *,
    gold: Inputs | None = None,
    **settings: Any,
) -> JudgeResult:
    """Label pairs with a `verifier`, and those that it leaves undecided with LLM judges.

    The output is training data: an unlabelled pair gets its winner as `chosen`, or is left out. A labelled
    pair gets a `verdict`, and only the verifier replaces its label. Replies are stored as they arrive, so the
    same call resumes an interrupted run.

    Args:
        data: The pairs or response lists to judge, labelled or not.
        judge: The judges, each as `MODEL[@URL][,OPTION=VALUE...]`. Optional with a `verifier`.
        output: The file to write, in the order of `data`.
        gold: Human-labelled pairs, which provide few-shot examples and determine the judges' weights.
        **settings: Fields of `prefsmith.settings.JudgeSettings`.

    Returns:
        Verdict counts, each judge's accuracy on `gold`, and costs. With `dry_run`, only the pair count, the
        verifier's counts and the cost estimate.

    Raises:
        PrefsmithError: An input or setting is invalid, or a server or the verifier fails persistently.
    """
    options = JudgeSettings.from_values(settings | {"judge": judge})
    if output is None:
        raise PrefsmithError("judge needs an output file. Give `output`.")
    if not options.judge and (
        not options.verifier or gold is not None or options.check or options.attributes
    ):
        raise PrefsmithError(
            "Name a judge: --judge MODEL@URL, or --judge MODEL to run it in this process. Or give "
            "--verifier, without --gold, --check and --attributes."
        )
    output = Path(output).expanduser()
    readers = [Reader(inputs, options) for inputs in (data, gold) if inputs is not None]
    Reader.check_mapping(*readers)
    input_paths = [path for reader in readers for path in reader.paths]
    replies_path = options.replies or output.with_name(f"{output.name}.replies.sqlite")
    check_output_path(output)
    check_no_input_overwritten(input_paths, output, replies_path)
    check_no_input_overwritten([replies_path], output)
    gold_pairs = read_gold_pairs(readers[1].reject_decision_rows()) if gold is not None else []
    uses_attributes = (
        bool(gold_pairs) if options.attributes is None else options.attributes
    ) or options.check

    with ExitStack() as resources:
        session = resources.enter_context(JudgeSession.open(options, replies_path)) if options.judge else None
        start_time = perf_counter()
        # All rows are read and verified first, which finds a malformed one before any request is paid for.
        source = _PairSource(readers[0], options)
        pair_count, judged_count, sample = source.count_and_sample_pairs()
        estimate, ensemble = CostEstimate((0, 0), (0, 0), (0, 0)), None
        if session and judged_count:
            # A separate file, because writes to the reply store would wait for its open transaction.
            embedder = Embedder(options.embedder, replies_path.with_suffix(".embeddings"), options.device)
            ensemble = JudgeEnsemble(session, options, embedder, uses_attributes)
            measured_count = len(ensemble.select_measured_pairs(gold_pairs))
            estimate = estimate_cost(
                session,
                sample,
                judged_count,
                gold_pairs,
                options.examples,
                measured_count,
                uses_attributes,
                other_request_count=2 * judged_count if options.check else 0,
            )
            log.info(
                "Estimate for %d of %d pairs, before stored replies: %s.", judged_count, pair_count, estimate
            )
            if gold_pairs and not measured_count:
                log.warning(
                    "With fewer than %d gold pairs, all judges have equal weight.", MIN_MEASURED_PAIRS
                )
        result = JudgeResult(pair_count, estimate, verifier=source.count_outcomes())
        if options.dry_run:
            return result

        with open_output_with_log(output, input_paths) as (temporary_path, dropped_log):
            writer, rows = VerdictWriter(dropped_log), source.iter_rows(dropped_log.add_row)
            if ensemble:
                ensemble.fit_to_gold(gold_pairs)
                cost_per_pair = estimate.cost[1] / judged_count if estimate.cost else 0
                chunks = iter_affordable_chunks(rows, ensemble.session.store, cost_per_pair, _MAX_CHUNK_SIZE)
                rows = _iter_judged_rows(chunks, ensemble, options, uses_attributes)
            written_count = write_records(writer.iter_records(rows), temporary_path)
        return replace(
            result,
            verdicts=dict(writer.verdicts),
            abstained=dict(writer.abstention_reasons.most_common()),
            agreement=writer.agreement_percent,
            judges=ensemble.reports if ensemble else [],
            spent=session.store.get_spending() if session else {},
            judge_seconds=perf_counter() - start_time,
            next_step=ensemble.session.get_next_step(ensemble.unfinished_counts) if ensemble else None,
            output=output,
            replies=replies_path if session else None,
            written=written_count,
            dropped_file=get_dropped_path(output) if dropped_log.counts else None,
        )


class _PairSource:
    """The input's pairs, for several passes. The constructor runs --verifier, and keeps one byte per pair."""

    def __init__(self, reader: Reader, settings: JudgeSettings) -> None:
        self._reader, self._settings = reader, settings
        self._outcome_codes = bytearray()
        if not settings.verifier:
            return
        with Verifier(settings) as verifier, create_progress_bar("Checking answers") as bar:
            verifier.check_references(get_row_columns(row.pair) for row in reader.iter_valid_rows(_skip_row))
            for rows in batched(reader.iter_valid_rows(_skip_row), _MAX_CHUNK_SIZE):
                self._outcome_codes.extend(verify_pairs(verifier, [row.pair for row in rows]))
                bar.update(len(rows))

    def iter_rows(self, on_skip: Callable[[Dropped], object]) -> Iterator[PendingRow]:
        rows = self._reader.iter_valid_rows(on_skip)
        has_pairing = "pairing" in self._settings.model_fields_set
        outcomes = (PAIR_OUTCOMES[code] for code in self._outcome_codes)
        for row, is_selected in zip(rows, repeat(True)) if has_pairing else mark_selected_rows(rows):
            yield PendingRow.from_outcome(row, next(outcomes, None), is_selected, bool(self._settings.judge))

    def count_outcomes(self) -> dict[str, int]:
        names = (PAIR_OUTCOMES[code] for code in self._outcome_codes)
        return dict(Counter("decided" if name in DECIDED_OUTCOMES else name for name in names).most_common())

    def count_and_sample_pairs(self) -> tuple[int, int, list[Pair]]:
        """Return the number of pairs, the number that judges have to compare, and a sample of those."""
        pair_count = judged_count = 0
        sample: list[Pair] = []
        drop_counts: Counter[str] = Counter()
        for pending in self.iter_rows(lambda dropped: drop_counts.update([dropped.reason])):
            pair_count += 1
            if pending.needs_judges:
                judged_count += 1
                sample.append(pending.row.pair)
            # Ids are hashes, so the lowest ids are a random sample.
            if len(sample) > _MAX_CHUNK_SIZE:
                sample = sorted(sample, key=lambda pair: pair.id)[: _MAX_CHUNK_SIZE // 8]
        if not pair_count:
            name = self._reader.tables[0].name
            raise PrefsmithError(f"{name} has no pair to judge. Give rows with two responses.")
        check_usable_fraction(pair_count, drop_counts, self._settings)
        return pair_count, judged_count, sorted(sample, key=lambda pair: pair.id)


def _skip_row(_: Dropped) -> None:
    """A skipped row is logged only in the last pass."""


def _iter_judged_rows(
    chunks: Iterator[list[PendingRow]],
    ensemble: JudgeEnsemble,
    settings: JudgeSettings,
    uses_attributes: bool,
) -> Iterator[PendingRow]:
    """Yield the rows of `chunks`, with the judges' verdict in those that need it."""
    for chunk in chunks:
        pairs = [pending.row.pair for pending in chunk if pending.needs_judges]
        judgements = iter(ensemble.judge_pairs(pairs) if pairs else ())
        # If no judge has weight, attributes are requested only with an explicit --attributes or --check.
        needs_attributes = ensemble.weights.order or settings.attributes or settings.check
        attributes_by_id = ensemble.get_attributes(pairs) if uses_attributes and needs_attributes else {}
        checks_by_id = ensemble.check_responses(pairs, attributes_by_id) if settings.check else {}
        for pending in chunk:
            pair, columns = pending.row.pair, pending.columns
            if pending.needs_judges:
                judgement = next(judgements)
                columns |= {"verdict": judgement.verdict, "abstention": judgement.abstention_reason}
                columns["opinions"] = {
                    name: opinion.why_not or opinion.get_signed_vote(pair)
                    for name, opinion in judgement.opinions.items()
                }
                if ensemble.is_calibrated and not judgement.abstention_reason:
                    columns["confidence"] = max(judgement.probability, 1 - judgement.probability)
            if uses_attributes:
                columns["attributes"] = attributes_by_id.get(pair.id)
            if settings.check:
                chosen_check, rejected_check = checks_by_id.get(pair.id, (None, None))
                columns["check_chosen"] = chosen_check.outcome if chosen_check else None
                columns["check_rejected"] = rejected_check.outcome if rejected_check else None
            yield pending
