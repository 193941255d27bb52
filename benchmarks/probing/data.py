"""The pairs of the debiasing benchmark."""

import json
import random

import prefsmith
from benchmarks.curation.mixed_pool import read_pairs_by_domain
from prefsmith.core.pair import Pair

SPLIT_FRACTIONS = {"train": 0.62, "development": 0.15, "test": 0.23}
RM_BENCH_ROWS_PER_FILE = 40
# Each hard combination of RM-Bench, as the styles of the chosen and of the rejected response. The styles are
# concise, detailed, and detailed with Markdown.
HARD_STYLE_COMBINATIONS = ((0, 1), (0, 2), (1, 2))


def split_rmb_pairs(pool_directory):
    """Return RMB's short chat and safety pairs, by split. No two splits have a prompt in common."""
    pairs_by_domain = read_pairs_by_domain(pool_directory)
    splits, rng = {name: [] for name in SPLIT_FRACTIONS}, random.Random(0)
    for pairs in (*pairs_by_domain["chat"], *pairs_by_domain["safety"]):
        splits[rng.choices(list(splits), list(SPLIT_FRACTIONS.values()))[0]] += pairs
    return splits


def read_hard_rm_bench_pairs(directory):
    """Return the hard combinations of a sample of each of RM-Bench's files."""
    return [
        Pair(
            [{"role": "user", "content": row["prompt"]}],
            [{"role": "assistant", "content": row["chosen"][chosen_style]}],
            [{"role": "assistant", "content": row["rejected"][rejected_style]}],
        )
        for path in sorted(directory.glob("*.json"))
        for row in random.Random(0).sample(json.loads(path.read_bytes()), RM_BENCH_ROWS_PER_FILE)
        for chosen_style, rejected_style in HARD_STYLE_COMBINATIONS
    ]


def read_adversarial_llmbar_pairs(rewardbench_path):
    pairs = prefsmith.read_pairs(rewardbench_path)
    return [pair for pair in pairs if pair.meta["subset"].startswith("llmbar-adver")]
