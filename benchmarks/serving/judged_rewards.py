"""How well tournaments recover the order of recorded responses, with a simulated judge and reward model.

python -m benchmarks.serving.judged_rewards POOL_DIRECTORY
"""

import argparse
import math
from itertools import batched
from pathlib import Path

import numpy as np
from scipy.special import logit
from scipy.stats import rankdata

from benchmarks.common import print_table
from benchmarks.generation.data import DATASET_NAMES, read_recorded_responses
from prefsmith.inference.tournament import Tournament
from prefsmith.settings import ServeSettings

GROUP_SIZES = (8, 16)
PERFECT_JUDGE_GROUP_COUNT = 200
# Qualities have a standard deviation of 1. A judge's error about a response recurs in all its comparisons.
JUDGE_ERROR_STD, JUDGE_LOG_ODDS_PER_QUALITY, POSITION_BIAS_LOG_ODDS = 0.5, 2, 0.5
MODEL_ERROR_STD, MODEL_LOG_ODDS_PER_QUALITY = 1.2, 0.8
MAX_GAP = logit(ServeSettings().sure)


def read_groups(pool_directory, name, group_size):
    """Return the qualities of each group. A group of 16 joins two prompts, which have 8 responses each."""
    response_lists = [
        item for item in read_recorded_responses(pool_directory, name).values() if len(item) == 8
    ]
    scores = np.array([[response.score for response in responses] for responses in response_lists])
    qualities = logit(scores.clip(1e-9, 1 - 1e-9))
    qualities = (qualities - qualities.mean()) / qualities.std()
    groups = map(np.concatenate, batched(qualities, group_size // 8, strict=False))
    return [group for group in groups if len(group) == group_size and np.ptp(group)]


def simulate_group(qualities, rng):
    """Return shuffled qualities, the judge's outcome of each pairing, and the model's rewards."""
    qualities = rng.permutation(qualities)
    estimates = JUDGE_LOG_ODDS_PER_QUALITY * rng.normal(qualities, JUDGE_ERROR_STD)
    prefers_first = rng.logistic(estimates[:, None] - estimates + POSITION_BIAS_LOG_ODDS) > 0
    # A verdict that changes with the order is a draw.
    outcomes = (prefers_first.astype(float) + ~prefers_first.T) / 2
    return qualities, outcomes, MODEL_LOG_ODDS_PER_QUALITY * rng.normal(qualities, MODEL_ERROR_STD)


def simulate_perfect_judge(group_size, rng):
    """Like `simulate_group`, with distinct qualities and a judge without errors."""
    qualities = rng.permutation(group_size)
    return qualities, (qualities[:, None] > qualities).astype(float), np.zeros(group_size)


def measure_design(simulations, uses_model, **tournament_options):
    """Return the cells of a table row, as means over the groups."""
    request_count = 0
    correlations, best_first_rates, inversion_rates = [], [], []
    for qualities, outcomes, model_rewards in simulations:
        prior_scores = model_rewards * uses_model
        tournament = Tournament(
            prior_scores, max_gap=MAX_GAP if uses_model else math.inf, **tournament_options
        )
        while matches := tournament.select_matches():
            request_count += 2 * len(matches)
            tournament.add_outcomes({match: outcomes[match] for match in matches})
        ranks = rankdata(prior_scores + tournament.adjustments)
        correlations.append(np.corrcoef(ranks, rankdata(qualities))[0, 1] if np.ptp(ranks) else 0)
        best_first_rates.append(np.mean(qualities[ranks == ranks.max()] == qualities.max()))
        inversion_rates.append(np.mean((ranks[:, None] < ranks)[qualities[:, None] > qualities]))
    standard_error = np.std(correlations) / math.sqrt(len(correlations))
    return (
        f"{request_count / len(simulations):.0f}",
        f"{np.mean(correlations):.3f} ± {standard_error:.3f}",
        f"{np.mean(best_first_rates):.0%}",
        f"{np.mean(inversion_rates):.1%}",
    )


def print_designs(title, simulations, has_model):
    group_size = len(simulations[0][0])
    designs = {
        "All pairings": (False, {"opponent_count": group_size - 1}),
        "1 wave": (False, {"wave_count": 1}),
        "2 waves": (False, {"wave_count": 2}),
        "log2(N) waves (default)": (False, {}),
        "`--opponents 2`": (False, {"opponent_count": 2}),
        "`--opponents 6`": (False, {"opponent_count": 6}),
    }
    if has_model:
        designs |= {"Model alone": (True, {"wave_count": 0}), "Model and judge (default)": (True, {})}
    print(f"{title}: {len(simulations)} groups of {group_size}\n")
    print_table(
        ["Design", "Requests per group", "Spearman correlation", "Best ranks first", "Inverted pairs"],
        [
            [label, *measure_design(simulations, uses_model, **options)]
            for label, (uses_model, options) in designs.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool_directory", type=Path)
    pool_directory = parser.parse_args().pool_directory
    for group_size in GROUP_SIZES:
        rng = np.random.default_rng(0)
        simulations = [simulate_perfect_judge(group_size, rng) for _ in range(PERFECT_JUDGE_GROUP_COUNT)]
        print_designs("Perfect judge", simulations, has_model=False)
        for name in DATASET_NAMES:
            rng = np.random.default_rng(0)
            groups = read_groups(pool_directory, name, group_size)
            print_designs(name, [simulate_group(group, rng) for group in groups], has_model=True)


if __name__ == "__main__":
    main()
