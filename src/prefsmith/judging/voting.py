"""One judge's opinion of a pair: a majority vote over samples, each with both orders of the responses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from prefsmith.core.pair import Pair
from prefsmith.judging.backends.base import FAILED, PENDING_REASONS, REFUSED, TOO_LONG, UNFINISHED
from prefsmith.judging.judge_client import CUT_OFF, Answer, JudgeClient, Question
from prefsmith.judging.prompt_templates import Case, PromptTemplates, get_source_texts
from prefsmith.judging.response_schemas import FIRST, SECOND, BareVerdict, ResponseSchema, Verdict
from prefsmith.judging.spec import JudgeSpec

# The answer with the chosen response shown first, and the answer with it shown second.
Sample = tuple[Answer, Answer]

_VERDICT_SIGNS = {FIRST: 1, SECOND: -1, "tie": 0}
# A later run or other settings may fix these, so they take precedence as abstention reasons, in this order.
_RECOVERABLE_REASONS = (*PENDING_REASONS, FAILED, REFUSED, TOO_LONG, CUT_OFF)


@dataclass(frozen=True)
class Opinion:
    """One judge's result for one pair. It is stored as JSON, so its field names must not change."""

    winner: str | None  # A response hash, or None if the judge abstains.
    strength: float  # From 0 to 1.
    why_not: str | None  # The abstention reason.
    picks: tuple[int, int]  # The numbers of replies that prefer Candidate 1 and Candidate 2.
    cost: float
    requests: list[str]  # The request keys of the replies.

    def get_signed_vote(self, pair: Pair) -> float:
        """Return `strength`, positive for the chosen response of `pair` and negative for the rejected."""
        return self.strength if self.winner == pair.winner else -self.strength


def get_verdict_schema(spec: JudgeSpec) -> type[ResponseSchema]:
    return Verdict if spec.explain else BareVerdict


def collect_opinions(judge: JudgeClient, prompts: PromptTemplates, cases: Sequence[Case]) -> list[Opinion]:
    """Return the judge's opinion of each case, requesting samples until the majority cannot change."""
    spec = judge.spec
    samples_by_case: list[list[Sample]] = [[] for _ in cases]
    while missing_samples := [
        (case_index, len(samples) + offset)
        for case_index, samples in enumerate(samples_by_case)
        for offset in range(_count_missing_samples(samples, spec.max_sample_count))
    ]:
        questions = [
            Question(
                schema=get_verdict_schema(spec),
                render_prompt=partial(prompts.render_verdict, cases[case_index], is_swapped),
                source_texts=get_source_texts(cases[case_index].pair),
                max_example_count=len(cases[case_index].examples),
                sample_index=sample_index if spec.max_sample_count > 1 else None,
            )
            for case_index, sample_index in missing_samples
            for is_swapped in (False, True)
        ]
        answers = judge.request_answers(questions, "Judging")
        new_samples = zip(answers[::2], answers[1::2], strict=True)
        for (case_index, _), sample in zip(missing_samples, new_samples, strict=True):
            samples_by_case[case_index].append(sample)
    return [
        _build_opinion(judge, case.pair, samples)
        for case, samples in zip(cases, samples_by_case, strict=True)
    ]


def _count_missing_samples(samples: list[Sample], max_sample_count: int) -> int:
    """Return the minimum number of further samples that could give a majority, or 0 to stop sampling."""
    if any(answer.error_reason in (*UNFINISHED, TOO_LONG) for sample in samples for answer in sample):
        return 0
    vote_counts = Counter(vote for vote, _ in map(_compute_vote, samples))
    missing_count = max_sample_count // 2 + 1 - max(vote_counts[1], vote_counts[-1])
    return missing_count if 0 < missing_count <= max_sample_count - len(samples) else 0


def _compute_vote(sample: Sample) -> tuple[int, str | None]:
    """Return 1 for the chosen response, -1 for the rejected, or 0 with the abstention reason."""
    if error_reason := sample[0].error_reason or sample[1].error_reason:
        return 0, error_reason
    sign, swapped_sign = (_VERDICT_SIGNS[answer.value.better] for answer in sample)
    if sign != -swapped_sign:
        return 0, "order"
    return sign, None if sign else "tie"


def _build_opinion(judge: JudgeClient, pair: Pair, samples: list[Sample]) -> Opinion:
    answers = [answer for sample in samples for answer in sample]
    replies = [answer.reply for answer in answers if answer.reply]
    votes, vote_reasons = zip(*map(_compute_vote, samples), strict=True)
    majority = next((sign for sign in (1, -1) if votes.count(sign) > judge.spec.max_sample_count / 2), 0)
    winner = abstention_reason = None
    strength = 0.0
    if majority:
        winner = pair.hashes[1 if majority > 0 else 2]
        strength = abs(fmean(votes))
        # For a single sample with probabilities, their difference between the orders is more informative.
        probabilities = [reply.p_first for reply in replies if reply.p_first is not None]
        if len(probabilities) == len(answers) == 2 and majority * (probabilities[0] - probabilities[1]) > 0:
            strength = abs(probabilities[0] - probabilities[1])
    else:
        error_reasons = {answer.error_reason for answer in answers}
        recoverable_reasons = [reason for reason in _RECOVERABLE_REASONS if reason in error_reasons]
        abstention_reason = next(filter(None, [*recoverable_reasons, *vote_reasons]), "split")
    verdict_counts = Counter(answer.value.better for answer in answers if answer.value)
    return Opinion(
        winner=winner,
        strength=strength,
        why_not=abstention_reason,
        picks=(verdict_counts[FIRST], verdict_counts[SECOND]),
        cost=sum(judge.spec.compute_cost(reply.tokens_in, reply.tokens_out) for reply in replies),
        requests=[answer.request_key for answer in answers if answer.request_key],
    )
