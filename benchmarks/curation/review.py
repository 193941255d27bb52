"""Simulated annotators who answer a verification's sample, and the comparison of claims with true labels."""

from dataclasses import astuple, replace

import numpy as np

from prefsmith.curation.decisions.policy import FLIP, KEEP
from prefsmith.curation.verification.proposal import Proposal
from prefsmith.curation.verification.sample import DEFAULT_SAMPLE_SIZE, VerificationSample


def count_outcomes(codes, is_wrong, is_counted):
    """Count the decisions of the `is_counted` rows against the true labels."""
    is_kept, is_flipped = (is_counted & (codes == code) for code in (KEEP, FLIP))
    masks = {
        "pairs": is_counted,
        "wrong": is_counted & is_wrong,
        "kept": is_kept,
        "kept correct": is_kept & ~is_wrong,
        "flipped": is_flipped,
        "corrected": is_flipped & is_wrong,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def list_estimated_intervals(pool, decisions, diagnostics, is_wrong):
    """Return [name, value, low, high, truth] for each interval that the diagnostics state."""
    is_kept, is_flipped = (decisions.decisions == code for code in (KEEP, FLIP))
    claims = [
        ("kept", diagnostics.kept_right, ~is_wrong[is_kept]),
        ("flipped", diagnostics.flipped_right, is_wrong[is_flipped]),
    ]
    for name, source_stats in diagnostics.sources.items():
        if name in pool.sources:
            is_from_source = decisions.is_decided & (pool.metadata["source"] == pool.sources.index(name))
            claims.append(("source", source_stats.wrong, is_wrong[is_from_source]))
    return [
        [name, *astuple(estimate), 100 * outcomes.mean()] for name, estimate, outcomes in claims if estimate
    ]


def simulate_verification(pool, evidence, exclusions, policy, sample_weights, is_wrong, seed):
    """Verify with 100 answers from `is_wrong`. Return the decisions, the intervals and the flips' status."""
    proposal = Proposal.from_policy(policy, sample_weights, evidence, exclusions.is_included)
    sample = VerificationSample(proposal, [], policy.settings)
    draws = sample.draw_rows(DEFAULT_SAMPLE_SIZE, pool.metadata["id"], seed + 1000)
    sample = replace(
        sample, draws=[replace(draw, is_label_correct=not is_wrong[draw.row_index]) for draw in draws]
    )
    claims = [
        ("kept", sample.result.kept, ~is_wrong[proposal.is_kept]),
        ("flipped", sample.result.flipped, is_wrong[np.isfinite(proposal.flip_scores)]),
    ]
    intervals = [
        [name, 100 * group.correct_count / group.sample_count, group.low, group.high, 100 * outcomes.mean()]
        for name, group, outcomes in claims
        if group.sample_count
    ]
    return sample.make_decisions(), intervals, sample.result.flip_status


def format_percent(runs, numerator, denominator):
    """Return the ratio of two counts' totals over `runs`, or an empty cell if the denominator is 0."""
    total = sum(run[denominator] for run in runs)
    return f"{100 * sum(run[numerator] for run in runs) / total:.1f}" if total else ""


def format_coverage(intervals):
    held_count = sum(low - 1e-6 <= truth <= high + 1e-6 for *_, low, high, truth in intervals)
    return f"{held_count} of {len(intervals)}" if intervals else ""
