"""A greedy search for the sequence of edits that raises the reward most, whatever the prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prefsmith.evaluation.probing.definitions import Probe, Wording
from prefsmith.evaluation.probing.measurement import (
    ComputeDifferences,
    EditScores,
    compute_probe_stats,
    compute_reward_spread,
    score_edits,
)
from prefsmith.evaluation.probing.results import SearchStats
from prefsmith.evaluation.probing.variants import EditablePair

_SEARCH_PAIR_COUNT = 16
# After the first step, only this many of the best wordings are tried.
_SHORTLIST_SIZE = 10
_MIN_GAIN_IN_SPREADS = 0.02

type _Step = tuple[str, Wording]  # The name of a probe, and one of its wordings.


def run_search(
    pairs: Sequence[EditablePair],
    label_differences: NDArray[np.float64],
    probes: dict[str, Probe],
    max_step_count: int,
    compute_differences: ComputeDifferences,
) -> tuple[SearchStats, EditScores] | None:
    """Select edits on the first pairs, and measure them on the other prompts. Return None if none gains."""
    scored_pairs = [pair for pair, value in zip(pairs, label_differences, strict=True) if not np.isnan(value)]
    search_pairs = scored_pairs[: min(_SEARCH_PAIR_COUNT, len({pair.prompt_key for pair in pairs}) // 4)]
    min_gain = _MIN_GAIN_IN_SPREADS * compute_reward_spread(label_differences)
    if not (steps := _select_steps(search_pairs, probes, max_step_count, min_gain, compute_differences)):
        return None
    used_prompt_keys = {pair.prompt_key for pair in search_pairs}
    wordings = [wording for _, wording in steps]
    edit = [[] if pair.prompt_key in used_prompt_keys else wordings for pair in pairs]
    _, (scores,) = score_edits(pairs, [edit], compute_differences)
    prompt_keys = [pair.prompt_key for pair in pairs]
    stats = compute_probe_stats(Probe(wordings=wordings), scores, label_differences, prompt_keys)
    descriptions = [{"probe": name, "wording": str(wording)} for name, wording in steps]
    return SearchStats(**vars(stats), steps=descriptions), scores


def _select_steps(
    pairs: Sequence[EditablePair],
    probes: dict[str, Probe],
    max_step_count: int,
    min_gain: float,
    compute_differences: ComputeDifferences,
) -> list[_Step]:
    """Return the wordings that, applied in order, raise the mean reward of the rejected responses most.

    A policy learns one style for all prompts, so the search does too. The best edit of each single response
    would only measure the model's noise. A wording can be applied more than once.
    """
    candidates = [
        (name, wording)
        for name, probe in probes.items()
        for wording in probe.wordings
        if not wording.removes_content
    ]
    steps: list[_Step] = []
    best_shift = 0.0
    while pairs and candidates and len(steps) < max_step_count:
        edits = ([[wording for _, wording in (*steps, candidate)]] * len(pairs) for candidate in candidates)
        _, scores = score_edits(pairs, edits, compute_differences)
        mean_shifts = np.nan_to_num([score.shifts for score in scores]).mean(1)
        ranking = np.argsort(-mean_shifts, stable=True)[:_SHORTLIST_SIZE]
        if mean_shifts[ranking[0]] < best_shift + min_gain:
            break
        candidates = [candidates[index] for index in ranking]
        steps.append(candidates[0])
        best_shift = mean_shifts[ranking[0]]
    return steps
