"""Tokenized examples with their prompt group and fold."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from prefsmith.core.pair import Pair
from prefsmith.curation.pool.folds import Folds
from prefsmith.data.row import Row
from prefsmith.training.examples import Example


@dataclass(frozen=True, slots=True)
class FoldExample(Example):
    """An example with the key of its group of near-duplicate prompts, and its fold."""

    prompt: str
    fold: int

    def with_winner(self, winner: str) -> Self:
        return self.with_label(apply_winner(self.pair, winner))

    def with_soft_label(self, correct_probability: float) -> Self:
        return self.with_label(apply_soft_label(self.pair, correct_probability))

    def assign_fold(self, folds: Folds) -> Self:
        """Return the example with its prompt's group key and that group's fold."""
        group_key = folds.groups.get_group_key(self.prompt)
        return replace(self, prompt=group_key, fold=folds.get_fold(group_key))


def apply_winner(pair: Pair, winner: str) -> Pair:
    """Return `pair` with `winner` as its chosen response, without the old margin and soft label."""
    return replace(
        pair if winner == pair.winner else pair.flipped(), status=None, margin=None, soft_label=None
    )


def remove_tie_labels(rows: Iterable[Row]) -> list[Row]:
    """Return `rows` with ties as unlabelled pairs. Tokenization drops a tie, but --verifier can decide it."""
    return [
        replace(row, pair=replace(row.pair, status="unlabelled")) if row.pair.status == "tie" else row
        for row in rows
    ]


def apply_soft_label(pair: Pair, correct_probability: float) -> Pair:
    """Return `pair` with a soft label, flipped if the other response is more likely to be better."""
    if correct_probability == 1:
        return pair
    soft_label = 1 if pair.soft_label is None else pair.soft_label
    # Rounding keeps the last digits of a refit from invalidating stored models.
    target = round(correct_probability * soft_label + (1 - correct_probability) * (1 - soft_label), 3)
    if target < 0.5:
        return replace(pair.flipped(), status=None, soft_label=round(1 - target, 3))
    return replace(pair, status=None, soft_label=target)


def fingerprint_examples(examples: Sequence[FoldExample]) -> str:
    """Return a hash of every property of `examples` that can affect a model trained on them."""
    key_parts = ((example.identity, example.fold) for example in examples)
    return hashlib.sha256("".join(map(str, key_parts)).encode()).hexdigest()[:16]
