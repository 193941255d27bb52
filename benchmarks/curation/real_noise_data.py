"""Public pairs that have both a cheap label and a trusted one."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import fmean

import pyarrow.parquet as pq

from benchmarks.curation.noise import NoisyDataset, is_sampled_vote_wrong, read_true_pairs
from prefsmith.core.pair import Pair

MAX_POOL_SIZE = 2500
TEST_PAIR_COUNT = 10  # `curate` needs a test split, which these measurements do not use.
EVIDENCE_JUDGES = ("llama-3.1-405b", "llama-3.1-70b", "qwen-2.5-72b", "qwen-2-72b")
# The mean of a unit-variance score that is positive for 85% of the pairs.
SCORER_MEAN = 1.036


@dataclass(frozen=True)
class LabelledPair:
    true_pair: Pair
    is_cheap_label_wrong: bool
    scores: dict[str, float] = field(default_factory=dict)  # Positive where they prefer the trusted label.


def build_pair(prompt, chosen, rejected):
    return Pair(
        [{"role": "user", "content": prompt}],
        *([{"role": "assistant", "content": text}] for text in (chosen, rejected)),
    )


def read_reife(data_directory, rng, labeller):
    """`labeller` gives the cheap label in one response order, and stronger judges score in both."""
    for row in pq.read_table(data_directory / "noisy/reife-judges.parquet").to_pylist():
        verdicts = [verdict for verdict in row["verdicts"] if verdict["winner"]]
        winners = [verdict["winner"] for verdict in verdicts if verdict["judge"] == labeller]
        responses = [row["response_a"], row["response_b"]][:: 1 if row["winner"] == "a" else -1]
        scores = {
            judge: fmean(
                [
                    1 if verdict["winner"] == row["winner"] else -1
                    for verdict in verdicts
                    if verdict["judge"] == judge
                ]
                or [0]
            )
            for judge in EVIDENCE_JUDGES
        }
        if winners:
            yield LabelledPair(
                build_pair(row["prompt"], *responses), rng.choice(winners) != row["winner"], scores
            )


def read_humaneval(data_directory, rng):
    for row in pq.read_table(data_directory / "noisy/humaneval-gpt35-vs-tests.parquet").to_pylist():
        if row["gpt35_chosen"] != row["gpt35_rejected"]:
            pair = build_pair(row["prompt"], row["chosen"], row["rejected"])
            yield LabelledPair(pair, row["gpt35_chosen"] < row["gpt35_rejected"])


def read_mtbench(data_directory, rng):
    """Keep the judged turn and the first 900 characters of its responses, which a small encoder can read."""
    for row in pq.read_table(data_directory / "noisy/mtbench-human-gpt4.parquet").to_pylist():
        votes = Counter(row["votes"])
        if row["gpt4"] != "tie" and max(votes["a"], votes["b"]) > votes.total() / 2:
            winner, loser = "ab" if votes["a"] > votes["b"] else "ba"
            responses = (row[f"conversation_{side}"][-1]["content"][:900] for side in (winner, loser))
            prompt = "\n".join(turn["content"][:250] for turn in row["conversation_a"][::2])
            yield LabelledPair(build_pair(prompt, *responses), row["gpt4"] != winner)


def read_ukp(data_directory, rng):
    for pair in read_true_pairs(data_directory / "pairs/ukp-votes.jsonl.gz"):
        yield LabelledPair(build_pair(*pair.texts), is_sampled_vote_wrong(pair, rng))


def read_pku(data_directory, rng):
    """This set's noise is injected, to measure review where exactly 20% of the labels are wrong."""
    for pair in read_true_pairs(data_directory / "pairs/pku-safety.jsonl.gz"):
        yield LabelledPair(build_pair(*pair.texts), rng.random() < 0.2)


def sample_dataset(labelled_pairs, has_scorer, seed):
    """Return a dataset of whole prompts whose gold is a random sample, and its --filter-scores."""
    rng = random.Random(seed)
    by_id = {labelled.true_pair.id: labelled for labelled in labelled_pairs}
    # The order of the prompts does not depend on the seed, so that all seeds share their features.
    ordered = sorted(by_id.values(), key=lambda labelled: labelled.true_pair.hashes[0])
    test, ordered = ordered[-TEST_PAIR_COUNT:], ordered[:-TEST_PAIR_COUNT][:MAX_POOL_SIZE]
    true_pool, score_columns = [], []
    for labelled in rng.sample(ordered, len(ordered)):
        scores = labelled.scores | ({"scorer": rng.gauss(SCORER_MEAN, 1)} if has_scorer else {})
        meta = {
            f"{name}_{side}": score * (side == "chosen")
            for name, score in scores.items()
            for side in ("chosen", "rejected")
        }
        true_pool.append(replace(labelled.true_pair, meta=meta))
        score_columns = [f"{name}_chosen,{name}_rejected" for name in scores]
    wrong_ids = {labelled.true_pair.id for labelled in ordered if labelled.is_cheap_label_wrong}
    pool = [pair.flipped() if pair.id in wrong_ids else pair for pair in true_pool]
    gold = rng.sample(true_pool, min(300, len(pool) // 3))
    return NoisyDataset(pool, gold, [labelled.true_pair for labelled in test], wrong_ids), score_columns
