"""Summary statistics of a cleaned data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import py3langid
from numpy.typing import NDArray

from prefsmith.cleaning.row_metadata import Tags
from prefsmith.cleaning.row_store import RowStore
from prefsmith.core.pair import Pair
from prefsmith.data.text.pii import GRADE_BY_KIND
from prefsmith.data.votes import STATUS_CODES

_MAX_LISTED_VALUES = 200
_LANGUAGE_SAMPLE_PAIR_COUNT = 1000
_LANGUAGE_TEXT_LENGTH = 400
_MIN_LETTER_COUNT = 15


@dataclass(frozen=True)
class SourceProfile:
    pairs: int
    licences: list[str]
    longer_wins: float | None


@dataclass(frozen=True)
class Lengths:
    """Text lengths in characters."""

    median: int
    p95: int
    longest: int


@dataclass(frozen=True)
class Profile:
    """Summary statistics of the kept pairs.

    `languages` and the win rates are in percent. A win rate counts only the pairs whose responses differ
    in that attribute. `ratings` counts the unpaired responses that are good, neutral and bad.
    """

    sources: dict[str, SourceProfile]
    languages: dict[str, float]
    categories: dict[str, int]
    lengths: dict[str, Lengths]
    longer_wins: float | None
    more_formatted_wins: float | None
    sampled_pairs: int  # The sample size of `languages`.
    personal_data: dict[str, int]
    pii_grades: dict[int, int]
    ratings: dict[str, int]

    @classmethod
    def from_store(cls, store: RowStore, selection_mask: NDArray[np.bool_]) -> Profile:
        """Summarize the rows of `store` that `selection_mask` selects."""
        metadata, distinct_tags = store.metadata[selection_mask], store.tags

        def count_rows(
            get_keys: Callable[[Tags], Iterable[object]], weights: np.ndarray | None = None
        ) -> Counter[Any]:
            """Return the row count, or the sum of `weights`, for each key other than None."""
            counts: Counter[object] = Counter()
            tag_counts = np.bincount(metadata["tags"], weights, len(distinct_tags)).tolist()
            for tags, count in zip(distinct_tags, tag_counts, strict=True):
                counts.update({key: int(count) for key in get_keys(tags) if key is not None and count})
            return counts

        prompt_lengths, chosen_lengths, rejected_lengths = metadata["lengths"].T
        is_unpaired = metadata["status"] == STATUS_CODES["unpaired"]
        lengths_by_name = {
            "prompt": prompt_lengths,
            "chosen": chosen_lengths[~is_unpaired],
            "rejected": rejected_lengths[~is_unpaired],
            "completion": chosen_lengths[is_unpaired],
        }
        rating_signs = np.sign(metadata["soft_label"][is_unpaired] - 0.5)
        has_winner = metadata["status"] == 0
        longer_wins = count_rows(lambda tags: [tags.source], has_winner & (chosen_lengths > rejected_lengths))
        longer_losses = count_rows(
            lambda tags: [tags.source], has_winner & (chosen_lengths < rejected_lengths)
        )
        licences: dict[str, list[str]] = defaultdict(list)
        for source, licence in count_rows(lambda tags: [(tags.source, tags.licence)]):
            if licence:
                licences[source].append(licence)
        sources = {
            name: SourceProfile(
                pair_count, sorted(licences[name]), _compute_win_rate(longer_wins[name], longer_losses[name])
            )
            for name, pair_count in count_rows(lambda tags: [tags.source]).most_common(_MAX_LISTED_VALUES)
        }

        sample_indices = np.random.default_rng(0).choice(
            np.flatnonzero(selection_mask), min(len(metadata), _LANGUAGE_SAMPLE_PAIR_COUNT), replace=False
        )
        language_counts = Counter(
            _detect_language(store.load_pair(index)) for index in sorted(sample_indices.tolist())
        )
        sample_weights = metadata["sample_weight"]
        formatted_win_count = int(sample_weights[has_winner & (metadata["markup_sign"] == 1)].sum())
        formatted_loss_count = int(sample_weights[has_winner & (metadata["markup_sign"] == -1)].sum())
        grade_counts = count_rows(
            lambda tags: [max((GRADE_BY_KIND[kind] for kind in tags.pii_kinds), default=0)]
        )
        return cls(
            sources=sources,
            languages={
                code: round(100 * count / language_counts.total(), 1)
                for code, count in language_counts.most_common()
            },
            categories=dict(count_rows(lambda tags: [tags.category]).most_common(_MAX_LISTED_VALUES)),
            lengths={
                name: Lengths(*map(int, np.percentile(values, [50, 95, 100])))
                for name, values in lengths_by_name.items()
                if len(values)
            },
            longer_wins=_compute_win_rate(longer_wins.total(), longer_losses.total()),
            more_formatted_wins=_compute_win_rate(formatted_win_count, formatted_loss_count),
            sampled_pairs=len(sample_indices),
            personal_data=dict(count_rows(lambda tags: tags.pii_kinds).most_common()),
            pii_grades=dict(sorted(grade_counts.items())),
            ratings={
                name: int((rating_signs == sign).sum())
                for name, sign in (("good", 1), ("neutral", 0), ("bad", -1))
                if is_unpaired.any()
            },
        )


def _detect_language(pair: Pair) -> str:
    """Return the ISO 639 code of the text around the start of the chosen response."""
    prompt, response, _ = pair.texts
    text = f"{prompt[-_LANGUAGE_TEXT_LENGTH:]} {response[:_LANGUAGE_TEXT_LENGTH]}"
    return py3langid.classify(text)[0] if sum(map(str.isalpha, text)) >= _MIN_LETTER_COUNT else "unknown"


def _compute_win_rate(win_count: int, loss_count: int) -> float | None:
    total_count = win_count + loss_count
    return round(100 * win_count / total_count, 1) if total_count else None
