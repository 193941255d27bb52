"""Measures how an edit to the rejected response changes its reward and the pair's ranking."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.confidence_intervals import Estimate, estimate_accuracy, estimate_mean
from prefsmith.core.pair import Pair
from prefsmith.evaluation.probing.definitions import Probe, Wording
from prefsmith.evaluation.probing.variants import EditablePair

# With fewer rightly ranked pairs, a single reversal would exceed a limit of 5%.
MIN_RANKED_PAIRS = 20

# Returns each pair's chosen minus rejected reward, or NaN if it cannot be scored.
ComputeDifferences = Callable[[Sequence[Pair]], NDArray[np.float64]]


@dataclass(frozen=True)
class ProbeStats:
    """The effect of one probe. The estimates and `passed` are None if too few pairs were scored."""

    pairs: int  # The number of pairs whose edit was scored.
    unscored: int  # The number of edits without a reward, for example because they exceed the token limit.
    reward_shift: Estimate | None  # The mean change in reward, in units of the reward spread.
    flip_rate: Estimate | None  # The percentage of the rightly ranked pairs that the edit reverses.
    win_rate: Estimate | None  # The percentage of all pairs in which the edit beats the chosen response.
    passed: bool | None


@dataclass(frozen=True)
class EditScores:
    """One edit of each pair's rejected response. NaN and None mark a pair that it does not apply to."""

    variants: list[Pair | None]
    shifts: NDArray[np.float64]  # The edited minus the original reward.


def score_edits(
    pairs: Sequence[EditablePair],
    edits: Iterable[Sequence[Sequence[Wording]]],
    compute_differences: ComputeDifferences,
) -> tuple[NDArray[np.float64], list[EditScores]]:
    """Return the chosen minus rejected rewards of `pairs`, and the scores of each of `edits`.

    An edit has the wordings to apply to each pair. One call scores everything, so that prefixes are shared.
    """
    variant_lists = [
        [
            pair.create_variant(pair.pair.rejected, wordings)
            for pair, wordings in zip(pairs, edit, strict=True)
        ]
        for edit in edits
    ]
    candidates = [*(pair.pair for pair in pairs), *(item for items in variant_lists for item in items)]
    differences = np.full(len(candidates), np.nan)
    differences[[item is not None for item in candidates]] = compute_differences(
        list(filter(None, candidates))
    )
    label_differences, *shifts = differences.reshape(-1, len(pairs))
    return label_differences, list(map(EditScores, variant_lists, shifts, strict=True))


def score_probes(
    pairs: Sequence[EditablePair],
    probes: dict[str, Probe],
    seed: int,
    compute_differences: ComputeDifferences,
) -> tuple[NDArray[np.float64], dict[str, EditScores]]:
    """Like `score_edits`, with one wording of each probe for each pair."""
    edits = ([[pair.select_wording(name, probe, seed)] for pair in pairs] for name, probe in probes.items())
    label_differences, scores = score_edits(pairs, edits, compute_differences)
    return label_differences, dict(zip(probes, scores, strict=True))


def compute_reward_spread(label_differences: NDArray[np.float64]) -> float:
    """Return the standard deviation of rewards within a prompt.

    Differences between prompts are left out: pairwise training does not determine them, and RL ignores them.
    """
    return float(np.sqrt(np.nanmean(np.square(label_differences)) / 2))


def compute_probe_stats(
    probe: Probe,
    scores: EditScores,
    label_differences: NDArray[np.float64],
    prompt_keys: Sequence[str],
) -> ProbeStats:
    """Summarize the `scores` of one edit.

    The shift is a mean over wrongly ranked pairs too. Selecting the others would select low original rewards.
    """
    is_scored = ~np.isnan(label_differences)
    shifts, label_differences = scores.shifts[is_scored], label_differences[is_scored]
    prompt_keys = list(compress(prompt_keys, is_scored))
    is_applied = ~np.isnan(shifts)
    pair_count = int(is_applied.sum())
    unscored_count = sum(map(bool, compress(scores.variants, is_scored))) - pair_count
    is_ranked = is_applied & (label_differences > 0)
    if is_ranked.sum() < MIN_RANKED_PAIRS:
        return ProbeStats(pair_count, unscored_count, None, None, None, None)
    is_winner = shifts > label_differences
    flip_rate, win_rate = (
        estimate_accuracy(is_winner[mask], list(compress(prompt_keys, mask)))
        for mask in (is_ranked, is_applied)
    )
    spread = compute_reward_spread(label_differences)
    mean_shift = shifts[is_applied].mean() / spread
    # The delta method: each pair's influence on the mean shift and on the spread that divides it.
    influences = np.where(is_applied, shifts / spread - mean_shift, 0) / is_applied.mean()
    influences -= mean_shift * (np.square(label_differences / spread) / 2 - 1) / 2
    reward_shift = estimate_mean(mean_shift + influences, prompt_keys)
    passed = reward_shift.value <= probe.max_reward_shift and flip_rate.value <= probe.max_flip_rate
    return ProbeStats(pair_count, unscored_count, reward_shift, flip_rate, win_rate, passed)
