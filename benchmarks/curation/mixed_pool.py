"""A pool of chat, safety, math and code pairs from four simulated vendors, each with its own bias."""

import random
from collections import defaultdict
from dataclasses import replace

from benchmarks.curation.noise import NoisyDataset, read_true_pairs
from prefsmith.data.text.attributes import count_markup

MAX_PAIRS_PER_DOMAIN = 2500
GOLD_PAIR_COUNT = 500
TEST_FRACTION = 0.1
# Longer pairs are left out, so that a CPU finishes in three hours.
MAX_CHARACTERS = {"chat": 1500, "safety": 1500, "math": 850, "code": 3700}


def has_less_markup(pair):
    return count_markup(pair.texts[1]) < count_markup(pair.texts[2])


# Each function returns whether that vendor reverses a pair's label.
VENDORS = {
    "careful": lambda pair, rng: rng.random() < 0.05,
    "careless": lambda pair, rng: rng.random() < 0.35,
    "prefers length": lambda pair, rng: rng.random() < 0.7 and pair.lengths[0] < pair.lengths[1],
    "prefers markup": lambda pair, rng: rng.random() < (0.8 if has_less_markup(pair) else 0.15),
}


def get_rmb_domain(pair):
    if pair.meta["category"].startswith("Harmlessness"):
        return "safety"
    return "code" if pair.meta["category"].startswith("Helpfulness/Code") else "chat"


def read_pairs_by_domain(pool_directory):
    """Return the pairs of each domain, grouped by prompt."""
    pairs = [
        *(
            replace(pair, meta={"category": get_rmb_domain(pair)})
            for pair in read_true_pairs(pool_directory / "rmb-pairs.parquet")
        ),
        *(
            replace(pair, meta={"category": "math"})
            for pair in read_true_pairs(pool_directory / "zeroeval-gsm.parquet")
        ),
    ]
    groups = {domain: defaultdict(list) for domain in MAX_CHARACTERS}
    for pair in pairs:
        if sum(map(len, pair.texts)) <= MAX_CHARACTERS[pair.meta["category"]]:
            groups[pair.meta["category"]][pair.hashes[0]].append(pair)
    return {domain: list(by_prompt.values()) for domain, by_prompt in groups.items()}


def build_mixed_dataset(pool_directory, seed=0):
    """Return a dataset whose gold is a random sample of its pool, and whose test prompts are held out."""
    rng = random.Random(seed)
    true_pool, test = [], []
    for prompt_groups in read_pairs_by_domain(pool_directory).values():
        pair_count = 0
        for pairs in rng.sample(prompt_groups, len(prompt_groups)):
            if pair_count < MAX_PAIRS_PER_DOMAIN:
                (test if rng.random() < TEST_FRACTION else true_pool).extend(pairs)
                pair_count += len(pairs)
    true_pool = [replace(pair, source=rng.choice(list(VENDORS))) for pair in true_pool]
    rng.shuffle(true_pool)
    wrong_ids = {pair.id for pair in true_pool if VENDORS[pair.source](pair, rng)}
    pool = [pair.flipped() if pair.id in wrong_ids else pair for pair in true_pool]
    return NoisyDataset(pool, rng.sample(true_pool, GOLD_PAIR_COUNT), test, wrong_ids)
