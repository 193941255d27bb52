"""A random sample of a proposal: what its answers show, which decisions follow, and what to draw next."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP, REASONS, Decisions
from prefsmith.curation.pool.row_metadata import HashArray, compute_sort_keys
from prefsmith.curation.verification.bounds import compute_precision_bounds
from prefsmith.curation.verification.proposal import Proposal
from prefsmith.workspace.verification_results import FlipStatus, VerifiedDecisions, VerifiedPrecision

# The sample supports --flip-precision if it reaches it, and its lower bound is at most this much below it. A
# lower bound at the target itself would take thousands of labels for flips that are just above the target.
SUPPORT_MARGIN = 0.1
DEFAULT_SAMPLE_SIZE = 100
_FLIP_FRACTION = 0.7  # Of the sample, while its answers can still change which flips are applied.
_MIN_REFUTING_COUNT = 30
_MAX_FLIP_SCORE = 2.0


@dataclass(frozen=True)
class Draw:
    """One sampled pair."""

    row_index: int
    # For a proposed flip, the highest score in the set that it was drawn from. None for a kept label.
    max_flip_score: float | None
    is_label_correct: bool | None = None  # Before any flip. None without an answer, or for a tie.
    no_winner_reason: str | None = None  # TIE or UNDECIDED.


@dataclass(frozen=True)
class VerificationSample:
    """`draws` are in the order in which they were drawn.

    If the answers refute the flips, they select a tighter set. That set needs a sample of its own, because
    answers that chose a threshold cannot also verify it.
    """

    proposal: Proposal
    draws: list[Draw]
    settings: RuleSettings
    number: int = 0  # Of the stored verification.
    sheet: str | None = None

    @cached_property
    def result(self) -> VerifiedDecisions:
        return VerifiedDecisions(
            self._measure_group(None), self._flip_precision, self._flip_status, sheet=self.sheet
        )

    @property
    def waiting_count(self) -> int:
        return self.result.kept.waiting_count + self.result.flipped.waiting_count

    @property
    def refutes_proposal(self) -> bool:
        """Whether the answers refuted the original flips, even if a tighter set is supported."""
        return self.settings.flip_precision < 1 and (
            self._is_refuted or self._sampled_score < _MAX_FLIP_SCORE
        )

    @cached_property
    def max_flip_score(self) -> float:
        """The highest score of the flips that are still proposed, or -1 if none is."""
        if self.settings.rule == "paper":
            return _MAX_FLIP_SCORE
        if self.settings.flip_precision == 1:
            return -1
        if not self._is_refuted:
            return self._sampled_score
        # Waiting answers can still support the whole set, so they come before a sample of a tighter one.
        is_waiting = self._flip_precision.waiting_count and self._can_reach_target
        return -1 if is_waiting else self._find_tighter_score()

    def make_decisions(self) -> Decisions:
        """Return the frozen decisions, with the flips that the sample allows and the annotators' labels."""
        decisions, scores = self.proposal.copy_decisions(), self.proposal.flip_scores

        def set_decisions(rows: NDArray[np.bool_] | int, decision: int, reason: str) -> None:
            decisions.decisions[rows], decisions.reasons[rows] = decision, REASONS.index(reason)

        is_proposed = scores <= self.max_flip_score
        set_decisions((decisions.decisions == FLIP) & ~is_proposed, DROP, "withdrawn")
        if self.refutes_proposal:
            # The curated model would train on these with a soft label below 0.5, which is a flip.
            is_doubtful = decisions.reasons == REASONS.index("doubtful")
            set_decisions(is_doubtful & (decisions.correct_probability < 0.5), DROP, "suspected")
        if self._flip_status == "supported":
            is_suspected = is_proposed & (decisions.decisions != FLIP)
            set_decisions(is_suspected, FLIP, "likely_wrong")
            decisions.correct_probability[is_suspected] = scores[is_suspected] - 1
        for draw in self.draws:
            if draw.is_label_correct is not None:
                set_decisions(draw.row_index, KEEP if draw.is_label_correct else FLIP, "verified")
                decisions.correct_probability[draw.row_index] = draw.is_label_correct
        return decisions

    def count_uncovered_rows(self, decisions: Decisions) -> int:
        """Return the number of kept or flipped rows that neither the bounds nor an answer covers."""
        is_covered = np.where(
            decisions.decisions == FLIP,
            self.proposal.flip_scores <= self._sampled_score,
            self.proposal.is_kept,
        )
        is_answered = decisions.reasons == REASONS.index("verified")
        return int(np.count_nonzero((decisions.decisions != DROP) & ~is_covered & ~is_answered))

    def draw_rows(self, waiting_count: int, pair_ids: HashArray, seed: int) -> list[Draw]:
        """Return new random draws, so that `waiting_count` are unanswered or no row is left."""
        count = max(0, waiting_count - self.waiting_count)
        is_available = np.ones(len(pair_ids), bool)
        is_available[[draw.row_index for draw in self.draws]] = False
        flip_score = self.max_flip_score
        # More answers can still support withdrawn flips, unless the upper bound is below the target.
        if flip_score < 0 and self._flip_precision.high > 100 * self.settings.flip_precision:
            flip_score = self._sampled_score
        kept_indices, flip_indices = (
            np.flatnonzero(is_available & self._select_group(score)) for score in (None, flip_score)
        )
        flip_fraction = 0.5 if self._flip_status in ("supported", None) else _FLIP_FRACTION
        flip_count = min(len(flip_indices), max(round(flip_fraction * count), count - len(kept_indices)))
        draws = []
        for row_indices, size, score in (
            (kept_indices, count - flip_count, None),
            (flip_indices, flip_count, flip_score),
        ):
            order = np.argsort(compute_sort_keys(pair_ids[row_indices], seed))[:size]
            draws.append([Draw(row_index, score) for row_index in row_indices[order].tolist()])
        # Each group keeps its order, and a pair's position does not reveal its group.
        group_indices = np.random.default_rng(seed).permutation(np.repeat([0, 1], list(map(len, draws))))
        iterators = list(map(iter, draws))
        return [next(iterators[index]) for index in group_indices.tolist()]

    def count_required_labels(self) -> int:
        """Return about how many more answers the verification needs."""
        kept, flipped = self.result.kept, self.result.flipped
        if self.waiting_count:
            return self.waiting_count
        if self._flip_status not in ("pending", "tightened"):
            return 0
        flip_count = int(self._select_group(self.max_flip_score).sum())
        required_count = estimate_sample_size(flip_count, kept.pair_count, self.settings.flip_precision)
        if self._flip_status == "pending":
            required_count = max(
                _MIN_REFUTING_COUNT, required_count - kept.sample_count - flipped.sample_count
            )
            flip_count -= flipped.sample_count + flipped.tie_count
        return min(required_count, math.ceil(flip_count / _FLIP_FRACTION))

    @cached_property
    def _sampled_score(self) -> float:
        """The highest score in the set of flips that was sampled last."""
        scores = (draw.max_flip_score for draw in reversed(self.draws) if draw.max_flip_score is not None)
        return next(scores, _MAX_FLIP_SCORE)

    @cached_property
    def _flip_precision(self) -> VerifiedPrecision:
        return self._measure_group(self._sampled_score)

    @property
    def _reaches_target(self) -> bool:
        flipped = self._flip_precision
        return flipped.correct_count >= self.settings.flip_precision * flipped.sample_count - 1e-9

    @property
    def _can_reach_target(self) -> bool:
        return self._flip_precision.high >= 100 * self.settings.flip_precision

    @property
    def _is_refuted(self) -> bool:
        """Waiting pairs do not suspend a refutation, or queueing more would restore withdrawn flips."""
        has_enough_answers = self._flip_precision.sample_count >= _MIN_REFUTING_COUNT
        return not self._can_reach_target or (has_enough_answers and not self._reaches_target)

    @cached_property
    def _flip_status(self) -> FlipStatus | None:
        if self.settings.rule == "paper" or np.isnan(self.proposal.flip_scores).all():
            return None
        if self.max_flip_score < 0:
            return "withdrawn"
        if self._is_refuted:
            return "tightened"
        flipped = self._flip_precision
        is_bounded = flipped.low >= 100 * (self.settings.flip_precision - SUPPORT_MARGIN)
        is_exhausted = flipped.tie_count == flipped.pair_count
        return "supported" if is_exhausted or (is_bounded and self._reaches_target) else "pending"

    def _find_tighter_score(self) -> float:
        """Return the highest score up to which the answered flips exceed the target, or -1.

        They must have half of the errors that it allows, and reach it with one more. A set that only just
        reached it would fail its own sample half of the time.
        """
        answered = [
            draw
            for draw in self.draws
            if draw.max_flip_score is not None and draw.is_label_correct is not None
        ]
        scores = self.proposal.flip_scores[[draw.row_index for draw in answered]]
        unique_scores, score_indices = np.unique(scores, return_inverse=True)
        correct_counts = np.bincount(score_indices, [not draw.is_label_correct for draw in answered]).cumsum()
        answer_counts, target = np.bincount(score_indices).cumsum(), self.settings.flip_precision
        is_precise = (
            (correct_counts >= target * (answer_counts + 1))
            & (correct_counts >= (1 + target) / 2 * answer_counts)
            & (unique_scores < self._sampled_score)
        )
        return float(unique_scores[is_precise].max(initial=-1))

    def _select_group(self, max_flip_score: float | None) -> NDArray[np.bool_]:
        """Return the kept rows for None, and otherwise the flips up to that score without earlier draws."""
        if max_flip_score is None:
            return self.proposal.is_kept
        is_member = self.proposal.flip_scores <= max_flip_score
        is_member[[draw.row_index for draw in self.draws if draw.max_flip_score != max_flip_score]] = False
        return is_member

    def _measure_group(self, max_flip_score: float | None) -> VerifiedPrecision:
        is_member = self._select_group(max_flip_score)
        draws = [
            draw for draw in self.draws if is_member[draw.row_index] and draw.max_flip_score == max_flip_score
        ]
        is_kept = max_flip_score is None
        outcomes = [
            None if draw.is_label_correct is None else draw.is_label_correct == is_kept
            for draw in draws
            if not draw.no_winner_reason
        ]
        pair_count, tie_count = int(is_member.sum()), len(draws) - len(outcomes)
        low, high = compute_precision_bounds(outcomes, pair_count - tie_count)
        return VerifiedPrecision(
            sample_count=len(outcomes) - outcomes.count(None),
            correct_count=outcomes.count(True),
            low=100 * low,
            high=100 * high,
            pair_count=pair_count,
            tie_count=tie_count,
            waiting_count=outcomes.count(None),
        )


def estimate_sample_size(flip_count: int, kept_count: int, flip_precision: float) -> int:
    """Return the number of labels that would support flips whose precision equals `flip_precision`."""
    sample_size = DEFAULT_SAMPLE_SIZE
    while (size := round(_FLIP_FRACTION * sample_size)) < flip_count:
        wrong_count = math.floor((1 - flip_precision) * size)
        outcomes = [False] * wrong_count + [True] * (size - wrong_count)
        if compute_precision_bounds(outcomes, flip_count)[0] >= flip_precision - SUPPORT_MARGIN:
            break
        sample_size += 20
    return min(sample_size, flip_count + kept_count)
