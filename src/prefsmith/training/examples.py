"""Tokenized preference pairs and unpaired rows, and their training targets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from typing import Self

import numpy as np
import torch

from prefsmith.core.errors import Unscorable
from prefsmith.core.pair import Pair
from prefsmith.core.progress import create_progress_bar
from prefsmith.core.settings.training import LossSettings
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row
from prefsmith.model.packing import Tokens
from prefsmith.model.rendering import EncodedPair, Renderer
from prefsmith.training.pointwise import PointwiseTargets

_TOKENIZATION_CHUNK_SIZE = 1024
# The `source` of the pairs that --debias generates.
COUNTERFACTUAL_SOURCE = "prefsmith-debias"


@dataclass(frozen=True, slots=True)
class Example:
    """An input row and the token ids of its pair. Both sides of an unpaired row are its one conversation."""

    row: Row
    tokens: EncodedPair

    @property
    def pair(self) -> Pair:
        return self.row.pair

    @property
    def sides(self) -> tuple[Tokens, Tokens]:
        """The chosen and the rejected token sequence."""
        return self.tokens.chosen, self.tokens.rejected

    @property
    def is_unpaired(self) -> bool:
        return self.pair.status == "unpaired"

    @property
    def identity(self) -> str:
        """A cache key made of every field of the pair that affects training."""
        pair = self.pair
        return str((pair.id, pair.winner, pair.weight, pair.margin, pair.soft_label, pair.list_id))

    def flip_label(self) -> Self:
        """Return a copy with chosen and rejected swapped."""
        return self.with_label(self.pair.flipped())

    def with_label(self, pair: Pair) -> Self:
        """Return a copy that has `pair`, which must have this example's two responses in either order."""
        is_flipped = pair.chosen != self.pair.chosen
        tokens = EncodedPair(self.tokens.rejected, self.tokens.chosen) if is_flipped else self.tokens
        return replace(self, row=replace(self.row, pair=pair), tokens=tokens)


def to_examples(
    rows: Iterable[Row], renderer: Renderer, on_drop: Callable[[Dropped], None], keep_unlabelled: bool = False
) -> Iterator[Example]:
    """Tokenize `rows` and yield those that can be trained on.

    Args:
        on_drop: Called for each row that has no winner, cannot be rendered, or has two identical sides.
        keep_unlabelled: Also yield rows without a winner, except ties.
    """
    rows = iter(rows)
    with create_progress_bar("Tokenizing") as progress_bar:
        for chunk in batched(rows, _TOKENIZATION_CHUNK_SIZE):
            for row, tokens in zip(chunk, renderer.encode_pairs([row.pair for row in chunk]), strict=True):
                status = row.pair.status
                if status == "tie" or (status == "unlabelled" and not keep_unlabelled):
                    on_drop(row.to_undecided_dropped())
                elif isinstance(tokens, Unscorable):
                    on_drop(row.to_dropped(tokens.reason, tokens.detail))
                elif status != "unpaired" and np.array_equal(tokens.chosen, tokens.rejected):
                    detail = "the model sees the same tokens on both sides"
                    on_drop(row.to_dropped("identical_responses", detail))
                else:
                    yield Example(row, tokens)
            progress_bar.update(len(chunk))


def tokenize_pairs(pairs: Iterable[Pair], renderer: Renderer) -> list[Example]:
    """Return the examples of the generated `pairs` that can be trained on. Row numbers index `pairs`."""
    rows = (Row("", index, pair) for index, pair in enumerate(pairs))
    return list(to_examples(rows, renderer, lambda _: None))


def get_pair_weights(pairs: Iterable[Pair]) -> torch.Tensor:
    """Return each pair's loss weight, which defaults to 1: [pairs]."""
    weights = (1.0 if pair.weight is None else pair.weight for pair in pairs)
    return torch.from_numpy(np.fromiter(weights, np.float32))


def get_pair_targets(
    pairs: Iterable[Pair], settings: LossSettings, pointwise: PointwiseTargets | None = None
) -> torch.Tensor:
    """Return each pair's margin and soft label: [pairs, 2]. Counterfactuals ignore --labels hard.

    `pointwise` has the targets of the unpaired rows, if there are any.
    """

    def get_target(pair: Pair) -> tuple[float, float]:
        if pointwise and pair.status == "unpaired":
            return pointwise.get_target(pair)
        is_soft = settings.labels == "soft" or pair.source == COUNTERFACTUAL_SOURCE
        return pair.margin or 0.0, pair.soft_label if is_soft and pair.soft_label is not None else 1.0

    return torch.from_numpy(np.fromiter(map(get_target, pairs), np.dtype((np.float32, 2))))
