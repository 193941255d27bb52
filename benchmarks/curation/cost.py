"""Count the tokens of a whole `curate --tune full`, as a multiple of those of one `train` on its pool.

The backbone is tiny and the pairs are generated, since the counts do not depend on the model's size. Each
word has a hidden value, and the response with the larger sum is better. A fifth of the labels are reversed.
"""

import argparse
import random
import tempfile
from pathlib import Path

import prefsmith
from benchmarks.common import print_table, save_tiny_model
from benchmarks.curation.noise import GOLD_PAIR_COUNT
from benchmarks.token_counts import count_tokens
from prefsmith.curation.evidence.fine_tuned_signal import FINE_TUNED_MODEL

VOCABULARY = (
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work government number night point"
)
WORDS = VOCABULARY.split()
NOISE_RATE = 0.2


def generate_rows(row_count):
    """Return the rows with their true labels, and with noisy labels."""
    rng = random.Random(0)
    word_values = {word: rng.gauss(0, 1) for word in WORDS}
    true_rows, noisy_rows = [], []
    for index in range(row_count):
        responses = [rng.sample(WORDS, rng.randint(3, 8)) for _ in range(2)]
        rejected, chosen = map(
            " ".join, sorted(responses, key=lambda words: sum(map(word_values.get, words)))
        )
        row = {"prompt": f"Question {index}", "chosen": chosen, "rejected": rejected}
        true_rows.append(row)
        noisy_rows.append(
            row | {"chosen": rejected, "rejected": chosen} if rng.random() < NOISE_RATE else row
        )
    return true_rows, noisy_rows


def measure_cost(row_count, filter_tune, model, directory):
    true_rows, pool = generate_rows(row_count)
    gold = random.Random(0).sample(true_rows, GOLD_PAIR_COUNT)
    with count_tokens() as train_tokens:
        prefsmith.train(pool, model, directory / "model")
    with count_tokens() as curate_tokens:
        result = prefsmith.curate(
            pool, model, directory / "workspace", gold=gold, tune="full", filter_tune=filter_tune
        )
    outcome = "not tried"
    if stats := result.findings.evidence.get(FINE_TUNED_MODEL):
        outcome = f"scored {stats.pairs:,} pairs" if stats.pairs else "ignored"
    return [
        outcome,
        f"{curate_tokens.total / train_tokens.total:.2f}",
        f"{curate_tokens.weighted_total / train_tokens.weighted_total:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[2000, 10_000, 40_000])
    parser.add_argument("--filter-tune", choices=("head", "full", "lora"))
    options = parser.parse_args()
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        save_tiny_model(model := Path(directory, "base"))
        for row_count in options.pairs:
            cells = measure_cost(row_count, options.filter_tune, model, Path(directory, str(row_count)))
            table_rows.append([f"{row_count:,}", options.filter_tune or "default", *cells])
    header = ["Pool pairs", "Filters", "Fine-tuned signal", "All tokens equal", "Forward-only tokens at 1/3"]
    print_table(header, table_rows)


if __name__ == "__main__":
    main()
