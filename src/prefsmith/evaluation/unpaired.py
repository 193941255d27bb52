"""ROC AUC on the unpaired rows of a user's data."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from prefsmith.core.auc import AucSlice, compute_auc, estimate_auc, estimate_slice_aucs
from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.pair import join_message_texts
from prefsmith.evaluation.diagnostics import LENGTH_BIN_EDGES, LENGTH_BIN_NAMES
from prefsmith.evaluation.question import ScoredQuestions


@dataclass(frozen=True)
class UnpairedResult:
    """One model's result on rows that have one response and its rating. AUCs are in percent."""

    rows: int
    mean_rating: float  # From 0 to 1. With binary ratings, the fraction of positive rows.
    auc: Estimate
    length_auc: float | None  # A baseline: the AUC of the response's character count as the reward.
    by_source: dict[str, AucSlice]
    by_category: dict[str, AucSlice]
    by_length: dict[str, AucSlice]  # By the character count of the response.


def to_auc_columns(scored_questions: ScoredQuestions) -> tuple[list[float], list[Any], list[int]]:
    """Return the reward, the rating and the index of the prompt of each unpaired question."""
    index_by_key: dict[str, int] = {}
    return (
        [rewards[0] for _, rewards in scored_questions],
        [question.rating for question, _ in scored_questions],
        [
            index_by_key.setdefault(question.cluster_key, len(index_by_key))
            for question, _ in scored_questions
        ],
    )


def compute_unpaired_result(scored_questions: ScoredQuestions) -> UnpairedResult | None:
    """Return None if `scored_questions` has fewer than two distinct ratings."""
    _, ratings, _ = columns = to_auc_columns(scored_questions)
    if not (auc := estimate_auc(*columns)):
        return None
    questions = [question for question, _ in scored_questions]
    lengths = [len(join_message_texts(question.responses[0])) for question in questions]
    length_bins = [LENGTH_BIN_NAMES[bisect_left(LENGTH_BIN_EDGES, length)] for length in lengths]
    length_slices = estimate_slice_aucs(*columns, length_bins)
    return UnpairedResult(
        rows=len(questions),
        mean_rating=sum(ratings) / len(ratings),
        auc=auc,
        length_auc=compute_auc(lengths, ratings),
        by_source=estimate_slice_aucs(*columns, [question.subset for question in questions]),
        by_category=estimate_slice_aucs(*columns, [question.metadata["category"] for question in questions]),
        by_length={name: length_slices[name] for name in LENGTH_BIN_NAMES if name in length_slices},
    )
