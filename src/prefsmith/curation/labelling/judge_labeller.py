"""Requests labels and annotator guidance from the judges, and stores the labels."""

import math
from collections.abc import Sequence
from typing import Any

from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.labelling import RoundSettings
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.labelling.acquisition import SHORTLIST_FACTOR
from prefsmith.curation.labelling.types import DataSplits, JudgeLabels
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.judging.cost_estimation import estimate_cost
from prefsmith.judging.ensemble import JudgeEnsemble, Judgement
from prefsmith.judging.response_schemas import Attributes
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import AUDIT, SEED, LabelStore, Selection
from prefsmith.workspace.run_state import RESUME_COMMAND, update_run_state
from prefsmith.workspace.votes import ABSTAIN, Label, Votes

_JUDGE_BATCH_SIZE = 20_000


class LabelsPending(Exception):
    """The job needs answers from annotators or judges. The message is the user's next step."""


class JudgeLabeller:
    """The judges of one run. Without an `ensemble`, every method returns an empty result.

    Opinions are stored per judge and combined again as gold grows. If later gold shows that a judge is no
    better than chance, its labels are withdrawn. A method that sends requests raises `LabelsPending` if some
    remain unanswered, because of the cost limit or a Batch API.
    """

    def __init__(self, workspace: Workspace, settings: RoundSettings, ensemble: JudgeEnsemble | None) -> None:
        self.ensemble = ensemble
        self._workspace = workspace
        self._settings = settings

    @property
    def has_judges(self) -> bool:
        """Whether any judge has a positive weight."""
        return bool(self.ensemble and self.ensemble.weights.order)

    def label_selected_pairs(
        self, splits: DataSplits, pool_sample: Sequence[FoldExample], selections: Sequence[Selection]
    ) -> JudgeLabels:
        """Weight the judges on gold, and label the examples of `pool_sample` that were selected for them."""
        if not (ensemble := self.ensemble):
            return JudgeLabels()
        gold = [example.pair for example in splits.unbiased_gold]
        with LabelStore.open(self._workspace.path) as store:
            votes = Votes(store.list_answers())
            judged_ids = {label.pair_id for label in store.list_labels("silver")}
        # With --no-wait, judges also label the queued pairs, which are the most informative ones.
        sampling_by_id = {
            selection.pair_id: selection.sampling
            for selection in selections
            if not selection.queued
            or selection.pair_id in judged_ids
            or not (self._settings.wait or selection.round is None or selection.sampling in (SEED, AUDIT))
        }
        ensemble.unfinished_counts.clear()
        corrections = votes.get_corrected_attributes()
        ensemble.fit_to_gold(gold, {pair_id: Attributes(**values) for pair_id, values in corrections.items()})
        self._raise_if_pending()
        update_run_state(self._workspace, judges=ensemble.reports)
        examples = [example for example in pool_sample if example.pair.id in sampling_by_id]
        if removed_count := len(sampling_by_id.keys() - votes.get_outcomes().keys()) - len(examples):
            log.warning(
                "Ignoring the judges' labels of %d pairs that are no longer in the pool.", removed_count
            )
        pairs = [*(example.pair for example in examples), *ensemble.select_measured_pairs(gold)]
        judgements = list(zip(pairs, ensemble.judge_pairs(pairs), strict=True))
        with LabelStore.open(self._workspace.path) as store:
            store.record_labels(
                _build_label(pair, judgement, sampling_by_id[pair.id])
                for pair, judgement in judgements[: len(examples)]
                if not judgement.is_unfinished
            )
            store.set_verdicts({pair.id: _get_winner(pair, judgement) for pair, judgement in judgements})
        ensemble.session.unload_models()
        self._raise_if_pending()
        probabilities = {
            pair.id: judgement.probability
            for pair, judgement in judgements
            if not judgement.abstention_reason
        }
        return JudgeLabels(
            probabilities,
            examples=[
                example.with_winner(example.pair.winner).with_soft_label(probabilities[example.pair.id])
                for example in examples
                if example.pair.id in probabilities
            ],
            unlabelled_ids=frozenset(example.pair.id for example in examples if example.pair.status),
        )

    def judge_pool_rows(
        self, pool: Pool, gold: Sequence[FoldExample], row_indices: IndexArray
    ) -> list[float]:
        """Return the probability that each row's label is correct, or NaN where the judges abstain."""
        probabilities: list[float] = []
        if not (ensemble := self.ensemble):
            return probabilities
        for start in range(0, len(row_indices), _JUDGE_BATCH_SIZE):
            pairs = [row.pair for row in pool.load_rows(row_indices[start : start + _JUDGE_BATCH_SIZE])]
            if not start:
                gold_pairs = [example.pair for example in gold]
                estimate = estimate_cost(
                    ensemble.session,
                    pairs,
                    len(row_indices),
                    gold_pairs,
                    self._settings.examples,
                    uses_attributes=True,
                )
                log.info(
                    "Sending %d uncertain pairs to the judges. Before stored replies: %s.",
                    len(row_indices),
                    estimate,
                )
            probabilities += [
                math.nan if judgement.abstention_reason else judgement.probability
                for judgement in ensemble.judge_pairs(pairs)
            ]
        ensemble.session.unload_models()
        self._raise_if_pending(" Or send fewer pairs to the judges, with --judged-pairs.")
        return probabilities

    def label_without_guidance(self, examples: Sequence[FoldExample]) -> list[FoldExample]:
        """Return `examples` as the judges label them with no guideline, few-shot examples or weights."""
        if not self.ensemble or not examples:
            return []
        with self.ensemble.disable_guidance() as ensemble:
            judgements = ensemble.judge_pairs([example.pair for example in examples])
        self.ensemble.session.unload_models()
        self._raise_if_pending()
        return [
            example.with_winner(_get_winner(example.pair, judgement))
            for example, judgement in zip(examples, judgements, strict=True)
            if not judgement.abstention_reason
        ]

    def get_attributes(self, examples: Sequence[FoldExample]) -> dict[str, Attributes | None]:
        """Return the attributes by pair id. Unanswered requests are omitted, and do not raise."""
        return self.ensemble.get_attributes([example.pair for example in examples]) if self.ensemble else {}

    def build_guidance(self, examples: Sequence[FoldExample]) -> dict[str, dict[str, Any]]:
        """Return what an annotator is shown beside each pair, by pair id."""
        pairs, attributes_by_id = [example.pair for example in examples], self.get_attributes(examples)
        guidance: dict[str, dict[str, Any]] = {pair.id: {} for pair in pairs}
        if not self.ensemble:
            return guidance
        checks = self.ensemble.check_responses(pairs, attributes_by_id)
        self._raise_if_pending()
        for pair in pairs:
            if attributes := attributes_by_id.get(pair.id):
                guidance[pair.id] = {
                    "attributes": attributes,
                    "protocol": self.ensemble.session.prompts.render_protocol(attributes, has_tools=True),
                    "checks": dict(zip(pair.hashes[1:], checks.get(pair.id, ()), strict=False)),
                }
        return guidance

    def get_next_step(self) -> str:
        """Return what the user has to do to get the missing replies, or "" if none is missing."""
        return (self.ensemble and self.ensemble.session.get_next_step(self.ensemble.unfinished_counts)) or ""

    def log_cost_estimate(
        self,
        splits: DataSplits,
        has_gold: bool,
        pool_sample: Sequence[FoldExample],
        selected_count: int,
        remaining_rounds: int,
    ) -> None:
        """Log the estimated cost of all rounds. Without `has_gold`, pool pairs stand in for gold."""
        if not self.ensemble or not pool_sample:
            return
        settings, remaining_rounds = self._settings, max(0, remaining_rounds)
        sample = sorted((example.pair for example in pool_sample), key=lambda pair: pair.id)
        gold = [example.pair for example in splits.gold] if has_gold else sample[: settings.queue_size]
        queued_count = remaining_rounds * settings.queue_size * settings.wait
        # For a model that is 67% accurate, the paper's formula selects about five pairs per gold pair.
        round_size = settings.round_size or 5 * (len(gold) + queued_count // 2)
        pool_count = int(splits.exclusions.is_included.sum())
        judged_count = min(pool_count, selected_count + remaining_rounds * round_size)
        other_request_count = 2 * (queued_count + settings.queue_size)
        if settings.select == "paper":
            other_request_count += min(pool_count, SHORTLIST_FACTOR * judged_count)
        measured_count = min(settings.measure_on, len(gold) + queued_count)
        estimate = estimate_cost(
            self.ensemble.session,
            sample,
            judged_count,
            gold,
            settings.examples,
            measured_count,
            True,
            other_request_count,
        )
        log.info("Estimate for all rounds, before stored replies: %s.", estimate)

    def _raise_if_pending(self, advice: str = "") -> None:
        if self.ensemble and self.ensemble.pending_reason:
            raise LabelsPending(
                self.get_next_step().replace("the command again", f"`{RESUME_COMMAND}`") + advice
            )


def _get_winner(pair: Pair, judgement: Judgement) -> str:
    return {"chosen": pair.hashes[1], "rejected": pair.hashes[2], "abstain": ABSTAIN}[judgement.verdict]


def _build_label(pair: Pair, judgement: Judgement, sampling: str) -> Label:
    confidence = (
        None if judgement.abstention_reason else max(judgement.probability, 1 - judgement.probability)
    )
    return Label(
        pair.id,
        _get_winner(pair, judgement),
        "silver",
        labeller=" ".join(judgement.opinions) or "no judge with weight",
        sampling=sampling,
        confidence=confidence,
        details={"abstention": judgement.abstention_reason, "opinions": judgement.opinions},
    )
