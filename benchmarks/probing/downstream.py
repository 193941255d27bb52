"""Optimize a policy against reward models with and without --debias, on the demo's synthetic task.

The policy, the data and GRPO are those of `benchmarks.curation.downstream`. The heads learn from the pool,
whose labels favour length, and from gold. Finished runs are cached, so the script resumes.
"""

from functools import partial
from pathlib import Path

import numpy as np

import prefsmith
from benchmarks.common import create_parser, describe_machine, print_table
from benchmarks.curation.downstream import format_cell, load_or_measure, measure_grpo
from benchmarks.probing.debiasing import HeadScorers, fit_length_penalty
from prefsmith.curation.demo.synthetic import generate_dataset

METHODS = ("ordinary", "length penalty", "--debias")


def measure_method(options, method, seed, output_directory):
    """Return [quality, length] before and after GRPO."""
    data = generate_dataset(1500, 100, 400, seed)
    pairs = data.pool + data.gold
    scorer = HeadScorers(options.model).train_head(pairs, output_directory, debias=method == "--debias")
    penalty = fit_length_penalty(scorer, pairs) if method == "length penalty" else 0
    reward_function, reward_by_rollout = prefsmith.RewardFunction(output_directory), {}

    def compute_rewards(prompts, completions, **_):
        rollouts = list(zip(prompts, completions, strict=True))
        if new_rollouts := sorted({*rollouts} - reward_by_rollout.keys()):
            rewards = reward_function(*zip(*new_rollouts, strict=True))
            reward_by_rollout.update(zip(new_rollouts, rewards, strict=True))
        return [reward_by_rollout[rollout] - penalty * len(rollout[1]) for rollout in rollouts]

    return measure_grpo(compute_rewards, data, options.steps, seed)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    runs = [
        [
            load_or_measure(
                f"{Path(options.model).name} {method} {options.steps} {seed}",
                partial(measure_method, options, method, seed),
            )
            for method in METHODS
        ]
        for seed in range(options.seeds)
    ]
    print(f"{options.model}; {describe_machine('trl')}\n")
    print_table(
        ["Reward model", "Before GRPO", "After", "After, by seed"],
        [
            [method, *map(format_cell, (before, after)), ", ".join(f"{value:.1f}" for value in after[:, 0])]
            for method, (before, after) in zip(METHODS, np.transpose(runs, (1, 2, 0, 3)), strict=True)
        ],
    )


if __name__ == "__main__":
    main()
