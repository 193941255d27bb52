"""Scores benchmarks with a reward backend, through the reward cache."""

from dataclasses import dataclass
from pathlib import Path

from prefsmith.core.errors import Unscorable
from prefsmith.data.extra_fields import find_ignored_fields
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import Question
from prefsmith.evaluation.rewards import (
    BenchmarkRewards,
    QuestionRewards,
    group_by_benchmark,
    list_scorable_questions,
)
from prefsmith.inference.float32_agreement import Float32Agreement
from prefsmith.inference.reward_backends import LocalRewardBackend, RewardBackend
from prefsmith.inference.reward_cache import get_or_compute_rewards


@dataclass(frozen=True)
class ScoringOutput:
    """The result of `score_benchmarks`."""

    rewards: list[BenchmarkRewards]
    computed_count: int  # Conversations whose rewards were not cached.
    compute_seconds: float
    float32_agreement: Float32Agreement | None


def score_benchmarks(
    backend: RewardBackend, benchmarks: list[Benchmark], cache_directory: Path
) -> ScoringOutput:
    """Return the rewards for each of `benchmarks`. Each distinct conversation is scored at most once."""
    questions = list_scorable_questions(benchmarks)
    conversations = [conversation for question in questions for conversation in question.conversations]
    cached = get_or_compute_rewards(backend, conversations, cache_directory)
    remaining_results = iter(cached.rewards)
    question_rewards = [
        _combine_results(question, [next(remaining_results) for _ in question.responses])
        for question in questions
    ]
    benchmark_rewards = group_by_benchmark(benchmarks, question_rewards)
    agreement = None
    if isinstance(backend, LocalRewardBackend):
        groups = (question.conversations for question in questions)
        agreement = backend.measure_agreement(groups, question_rewards)
    return ScoringOutput(benchmark_rewards, cached.computed_count, cached.compute_seconds, agreement)


def _combine_results(question: Question, results: list[float | Unscorable]) -> QuestionRewards:
    """Return the rewards of the question's responses, or the first failure among them."""
    rewards = []
    for result in results:
        if isinstance(result, Unscorable):
            return result
        rewards.append(result)
    if find_ignored_fields(question.conversations, rewards):
        return Unscorable("template_refused")
    return rewards
