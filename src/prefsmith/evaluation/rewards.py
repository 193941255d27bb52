"""One model's rewards on one benchmark."""

from dataclasses import dataclass

from prefsmith.core.errors import Unscorable
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import Question, ScoredQuestions

# One reward per response of a question, or the reason why the question has none.
QuestionRewards = list[float] | Unscorable

TIE = Unscorable("tie")
TRAINED_ON = Unscorable("trained_on")
NEEDS_TWO_RESPONSES = Unscorable("judge_needs_two_responses")


@dataclass(frozen=True)
class BenchmarkRewards:
    """The rewards from one model, server, judge ensemble or score file."""

    original: list[QuestionRewards]  # One element per question.
    redacted: dict[int, QuestionRewards]  # For `Benchmark.redacted_questions`, by question index.

    def get_trained_indices(self) -> set[int]:
        return {index for index, rewards in enumerate(self.original) if rewards == TRAINED_ON}

    def exclude_trained(self, trained_indices: set[int]) -> BenchmarkRewards:
        """Return a copy in which the questions at `trained_indices` have no rewards."""
        original = [
            TRAINED_ON if index in trained_indices else rewards for index, rewards in enumerate(self.original)
        ]
        return BenchmarkRewards(original, self.redacted)

    def exclude_unpaired(self, benchmark: Benchmark) -> BenchmarkRewards:
        """Return a copy in which the unpaired questions of `benchmark` have no rewards."""
        rows = zip(benchmark.questions, self.original, strict=True)
        original = [NEEDS_TWO_RESPONSES if question.is_unpaired else rewards for question, rewards in rows]
        return BenchmarkRewards(original, self.redacted)


def list_scorable_questions(benchmarks: list[Benchmark]) -> list[Question]:
    """Return the original and the redacted questions of `benchmarks`, except ties."""
    return [
        question
        for benchmark in benchmarks
        for question in (*benchmark.questions, *benchmark.redacted_questions.values())
        if question.is_labelled
    ]


def group_by_benchmark(
    benchmarks: list[Benchmark], question_rewards: list[QuestionRewards]
) -> list[BenchmarkRewards]:
    """Split `question_rewards`, which is aligned with `list_scorable_questions`, and fill in the ties."""
    remaining_rewards = iter(question_rewards)
    return [
        BenchmarkRewards(
            [next(remaining_rewards) if question.is_labelled else TIE for question in benchmark.questions],
            {index: next(remaining_rewards) for index in benchmark.redacted_questions},
        )
        for benchmark in benchmarks
    ]


def select_common_questions(
    benchmark: Benchmark, model_rewards: list[BenchmarkRewards], unpaired: bool = False
) -> list[ScoredQuestions]:
    """Return, for each model, its rewards on the questions that every model scored.

    Those are the questions with comparisons, or with `unpaired` those with a rating.
    """
    common_questions: list[list[tuple[Question, list[float]]]] = [[] for _ in model_rewards]
    reward_columns = [rewards.original for rewards in model_rewards]
    for question, *results in zip(benchmark.questions, *reward_columns, strict=True):
        rewards_per_model = [result for result in results if not isinstance(result, Unscorable)]
        if (question.is_unpaired if unpaired else question.pairs) and len(rewards_per_model) == len(results):
            for scored_questions, rewards in zip(common_questions, rewards_per_model, strict=True):
                scored_questions.append((question, rewards))
    return list(common_questions)
