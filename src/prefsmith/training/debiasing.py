"""Counterfactual pairs for --debias: a response against an edit of it that adds no quality."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from prefsmith.core.pair import Pair
from prefsmith.core.settings.training import LearningSettings
from prefsmith.data.splitting import compute_sort_key
from prefsmith.evaluation.probing.definitions import DEBIASING_PROBES_PATH, Probe, load_probes
from prefsmith.evaluation.probing.sampling import sample_editable_pairs
from prefsmith.evaluation.probing.variants import EditablePair
from prefsmith.training.examples import COUNTERFACTUAL_SOURCE

_MIN_SOURCE_COUNT, _MAX_SOURCE_COUNT = 300, 2000
_PAIRS_PER_SOURCE = 64
# Total weights, as multiples of the number of real pairs. That of the edits which keep all content is high,
# because they must outweigh labels that follow the bias, and have almost no gradient once it is gone.
_EDIT_WEIGHT, _CONTENT_REMOVAL_WEIGHT = 2.0, 0.4
# The probability that a response beats an edit of it that keeps all of its content. Nearer to 0.5, the
# edits, which add text, no longer offset the preference for length that the removals teach.
_EDIT_SOFT_LABEL = 0.7


def load_debiasing_probes(settings: LearningSettings) -> dict[str, Probe]:
    """Return the probes to train against, which are none without --debias."""
    return load_probes(settings, DEBIASING_PROBES_PATH) if settings.debias else {}


def get_penalty_prior_scale(settings: LearningSettings) -> float:
    """Return the real pairs' fraction of the total weight.

    Counterfactuals dilute the real pairs in a head's mean loss, so the usual L2 penalty would underfit them.
    """
    return 1 / (1 + _EDIT_WEIGHT + _CONTENT_REMOVAL_WEIGHT) if settings.debias else 1.0


def compute_source_count(pair_count: int) -> int:
    """Return how many of `pair_count` training pairs to edit."""
    return min(max(pair_count // _PAIRS_PER_SOURCE, _MIN_SOURCE_COUNT), _MAX_SOURCE_COUNT)


def create_counterfactuals(
    pairs: Iterable[Pair], pair_count: int, probes: dict[str, Probe], seed: int
) -> list[Pair]:
    """Return a pair for each probe and each of a sample of `pairs`, weighted for `pair_count` real pairs."""
    if not probes:
        return []
    real_pairs = (pair for pair in pairs if pair.source != COUNTERFACTUAL_SOURCE)
    sources = sample_editable_pairs(real_pairs, compute_source_count(pair_count), seed)
    counterfactuals = [pair for source in sources for pair in _iter_source_pairs(source, probes, seed)]
    counts = Counter(pair.soft_label for pair in counterfactuals)
    relative_weights = {_EDIT_SOFT_LABEL: _EDIT_WEIGHT, None: _CONTENT_REMOVAL_WEIGHT}
    weights = {label: round(relative_weights[label] * pair_count / counts[label], 4) for label in counts}
    return [replace(pair, weight=weights[pair.soft_label]) for pair in counterfactuals]


def _iter_source_pairs(source: EditablePair, probes: dict[str, Probe], seed: int) -> Iterator[Pair]:
    """Yield an original response as chosen and its edit as rejected, for each probe that applies.

    Content is removed only from the chosen response, since a harmful rejected one is worse than none.
    """
    pair = source.pair
    random_side = (pair.chosen, pair.rejected)[compute_sort_key(f"side {pair.id}", seed) % 2]
    for name, probe in probes.items():
        wording = source.select_wording(name, probe, seed)
        response, soft_label = (
            (pair.chosen, None) if wording.removes_content else (random_side, _EDIT_SOFT_LABEL)
        )
        if variant := source.create_variant(response, [wording]):
            yield replace(
                variant.flipped(),
                source=COUNTERFACTUAL_SOURCE,
                meta={"probe": name},
                licence=pair.licence,
                soft_label=soft_label,
            )
