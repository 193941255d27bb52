"""Measure flip precision and interval coverage on a grid of simulated regimes.

Seeds below 200 were used for development. Intervals are compared with the labels that gold labelling would
give, which is what they describe. Flips are always compared with the true labels.
"""

import argparse
import json
import logging
from dataclasses import astuple
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.curation.review import (
    count_outcomes,
    format_coverage,
    format_percent,
    list_estimated_intervals,
    simulate_verification,
)
from benchmarks.curation.simulation import Regime, decide_simulated_pool, simulate_pool
from prefsmith.curation.decisions.features import BEST_MODEL, GOLD_MODEL
from prefsmith.curation.decisions.policy import FLIP, KEEP, REASONS

REGIMES = [
    *(Regime(noise=noise) for noise in ("none", "random", "source", "length", "response", "scorer")),
    *(Regime("pool", noise, "strong", 6) for noise in ("none", "random", "length", "response", "scorer")),
    Regime("pool", "none", "weak", 6),
    Regime("pool", "random", "weak", 1),
    Regime("pool", "source", "weak", 6),
    Regime("pool", "response", "medium", 6),
    Regime("other prompts", "none", "medium", 1),
    Regime("other prompts", "random", "strong", 1),
    Regime("other prompts", "length", "medium", 6),
    Regime("one source", "source", "medium", 6),
    Regime("one source", "source", "strong", 1),
    Regime("one source", "response", "strong", 1),
    Regime("easier pairs", "none", "medium", 1),
    Regime("easier pairs", "random", "medium", 1),
    Regime("easier pairs", "random", "strong", 6),
    Regime("easier pairs", "length", "weak", 1),
    Regime("10% wrong", "none", "strong", 1),
    Regime("10% wrong", "random", "strong", 1),
    Regime("10% wrong", "source", "medium", 6),
]


def measure_run(regime, seed):
    simulated = simulate_pool(regime, seed)
    run = decide_simulated_pool(simulated)
    signals, rows = run.signals, slice(simulated.pool_size)
    is_wrong, is_decided = simulated.is_wrong[rows], run.decisions.is_decided
    disagrees_with_gold = is_wrong != simulated.is_gold_wrong[rows]
    verified_decisions, verified_intervals, flip_status = simulate_verification(
        run.pool,
        signals.evidence,
        signals.exclusions,
        run.policy,
        signals.sample.weights,
        disagrees_with_gold,
        seed,
    )
    is_answered = verified_decisions.reasons == REASONS.index("verified")
    models_agree = (signals.evidence.signals[GOLD_MODEL] > 0) & (signals.evidence.signals[BEST_MODEL] > 0)
    return {
        "default": count_outcomes(run.decisions.decisions, is_wrong, is_decided),
        "verified": count_outcomes(verified_decisions.decisions, is_wrong, is_decided),
        "unanswered": count_outcomes(verified_decisions.decisions, is_wrong, is_decided & ~is_answered),
        "paper": count_outcomes(np.where(models_agree, KEEP, FLIP), is_wrong, is_decided),
        "intervals": list_estimated_intervals(run.pool, run.decisions, run.diagnostics, disagrees_with_gold),
        "verified intervals": verified_intervals,
        "flip status": flip_status,
    }


def format_cells(runs):
    default, verified, paper = ([run[name] for run in runs] for name in ("default", "verified", "paper"))
    intervals = [interval for run in runs for interval in run["intervals"]]
    return [
        format_percent(default, "flipped", "pairs"),
        format_percent(default, "corrected", "flipped"),
        format_percent(default, "corrected", "wrong"),
        *(
            format_coverage([item for item in intervals if item[0] == name])
            for name in ("kept", "flipped", "source")
        ),
        format_percent([run["unanswered"] for run in runs], "corrected", "flipped"),
        format_percent(verified, "corrected", "wrong"),
        format_coverage([interval for run in runs for interval in run["verified intervals"]]),
        format_percent(paper, "corrected", "flipped"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--regimes", type=int, nargs="+", default=range(len(REGIMES)), help="indices into REGIMES"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the counts of every run")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    # Each regime has its own seeds, so that the regimes' errors are independent.
    results = {
        index: [measure_run(REGIMES[index], 100 * seed + index) for seed in seeds]
        for index in options.regimes
    }
    if options.output:
        options.output.write_text(json.dumps(results))
    header = ["Gold", "Noise", "Signals", "Pairs per prompt", "Flipped", "Flip precision", "Corrected"]
    header += ["Kept intervals", "Flipped intervals", "Source intervals"]
    header += ["Verified: flip precision", "Corrected", "Bounds", "Paper: flip precision"]
    print_table(header, [[*astuple(REGIMES[index]), *format_cells(runs)] for index, runs in results.items()])


if __name__ == "__main__":
    main()
