"""`Question`: one row of any benchmark."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from prefsmith.core.pair import Conversation, Message
from prefsmith.data.messages import to_messages
from prefsmith.data.splitting import get_first_question


@dataclass(frozen=True, slots=True)
class Question:
    """A prompt with its responses, in the benchmark's order. A tie has no incorrect response."""

    prompt: list[Message]
    responses: list[list[Message]]
    is_correct: list[bool]  # One value per response.
    subset: str
    id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    sampled_pairs: list[tuple[int, int]] | None = None  # If set, only these responses are compared.
    tools: list[dict[str, Any]] | None = None
    location: str = ""  # The file and row number.
    rating: float | None = None  # Of the only response of an unpaired row, from 0 (bad) to 1 (good).

    @classmethod
    def from_responses(
        cls, prompt: Any, correct: Sequence[str], incorrect: Sequence[str], subset: str, **fields: Any
    ) -> Question:
        """Return a question whose responses are `correct` followed by `incorrect`."""
        is_correct = [True] * len(correct) + [False] * len(incorrect)
        responses = to_responses([*correct, *incorrect])
        return cls(to_messages(prompt, "user"), responses, is_correct, subset, **fields)

    @property
    def conversations(self) -> list[Conversation]:
        return [(self.prompt + response, self.tools) for response in self.responses]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The indices of the better and the worse response in each comparison. Empty for a tie."""
        if self.sampled_pairs is not None:
            return [
                (first, second) if self.is_correct[first] else (second, first)
                for first, second in self.sampled_pairs
            ]
        indices = range(len(self.responses))
        return [
            (better, worse)
            for better in indices
            for worse in indices
            if self.is_correct[better] and not self.is_correct[worse]
        ]

    @property
    def is_unpaired(self) -> bool:
        return self.rating is not None

    @property
    def is_labelled(self) -> bool:
        """Whether the question has a rating or a comparison, and therefore needs rewards."""
        return self.is_unpaired or bool(self.pairs)

    @property
    def cluster_key(self) -> str:
        """Questions with the same key get the same weight in each bootstrap resample."""
        return self.metadata.get("cluster_key") or get_first_question(self.prompt + self.responses[0])


# Questions, each with one reward per response.
ScoredQuestions = Sequence[tuple[Question, list[float]]]


def to_responses(texts: Iterable[str]) -> list[list[Message]]:
    """Convert each text to a response with a single assistant message."""
    return [[{"role": "assistant", "content": text}] for text in texts]


def compute_win_fraction(question: Question, rewards: list[float]) -> float:
    """Return the fraction of `question.pairs` in which the better response has a strictly higher reward."""
    return fmean(rewards[better] > rewards[worse] for better, worse in question.pairs)
