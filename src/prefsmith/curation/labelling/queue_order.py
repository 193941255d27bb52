"""The order in which pairs are queued for annotators."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from prefsmith.core.pair import Pair
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.labelling.response_lists import get_sampling_group
from prefsmith.data.splitting import compute_sort_key
from prefsmith.judging.response_schemas import Attributes

_CONTROVERSY_LEVELS = ("low", "medium", "high")


def shuffle_by_hash(examples: Sequence[FoldExample], salt: str, seed: int) -> list[FoldExample]:
    """Return `examples` in a random order that is stable when pairs are added or removed."""
    return sorted(examples, key=lambda example: compute_sort_key(salt + example.pair.id, seed))


def order_for_audit(pool: Sequence[FoldExample], audit_counts: Counter[str], seed: int) -> list[FoldExample]:
    """Return the labelled pairs in random order, round-robin by source, continuing from `audit_counts`."""
    labelled = [example for example in shuffle_by_hash(pool, "audit", seed) if not example.pair.status]
    return _order_round_robin(labelled, lambda example: example.pair.source, audit_counts)


def order_for_seed_sample(
    pool: Sequence[FoldExample], queued: Iterable[Pair], seed: int
) -> list[FoldExample]:
    """Return `pool` in random order, round-robin by response list, continuing from the `queued` pairs."""
    return _order_round_robin(
        shuffle_by_hash(pool, "audit", seed),
        lambda example: get_sampling_group(example.pair),
        Counter(map(get_sampling_group, queued)),
    )


def order_for_annotators(
    selected: Sequence[FoldExample], attributes: Mapping[str, Attributes | None]
) -> list[FoldExample]:
    """Stably sort objective and uncontroversial pairs first, round-robin by category."""

    def get_priority(example: FoldExample) -> tuple[bool, int]:
        pair_attributes = attributes.get(example.pair.id)
        if not pair_attributes:
            return True, len(_CONTROVERSY_LEVELS)
        return pair_attributes.objectivity != "objective", _CONTROVERSY_LEVELS.index(
            pair_attributes.controversiality
        )

    def get_group(example: FoldExample) -> Hashable:
        pair_attributes = attributes.get(example.pair.id)
        return get_priority(example), pair_attributes and pair_attributes.category

    return sorted(_order_round_robin(selected, get_group, Counter()), key=get_priority)


def merge_audit_evenly(selected: Sequence[FoldExample], audit: Sequence[FoldExample]) -> list[FoldExample]:
    """Interleave both lists evenly, so that a half-finished queue contains half of the audit."""
    positioned = [
        ((index + 0.5) / len(examples), example)
        for examples in (selected, audit)
        for index, example in enumerate(examples)
    ]
    return [example for _, example in sorted(positioned, key=lambda item: item[0])]


def _order_round_robin(
    examples: Sequence[FoldExample],
    get_group: Callable[[FoldExample], Hashable],
    initial_counts: Mapping[str, int],
) -> list[FoldExample]:
    """Sort `examples` by their rank within their group. Ranks start after `initial_counts`."""
    counts: Counter[Hashable] = Counter(initial_counts)
    ranks = []
    for group in map(get_group, examples):
        counts[group] += 1
        ranks.append(counts[group])
    return [examples[index] for index in sorted(range(len(examples)), key=ranks.__getitem__)]
