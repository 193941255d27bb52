"""Measure the change in accuracy from `--dtype int8`, with heads that have learned the data set's task.

The prompts are split in two. A head is trained on each half in float32, and scores the other in both dtypes.
"""

import tempfile
from pathlib import Path

import prefsmith
from benchmarks.common import FEATURE_CACHE, create_parser, describe_machine, print_table
from benchmarks.curation.noise import read_true_pairs
from benchmarks.model.int8 import AGREEMENT_HEADER, format_agreement


def score_pairs(model, dtype, pairs):
    """Return the rewards of `pairs`, in one call, so that a repeated response is computed once."""
    reward_model = prefsmith.RewardModel(model, dtype=dtype, device="cpu")
    return reward_model.score(messages for pair in pairs for messages, _ in pair.conversations)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="a file of pairs")
    options = parser.parse_args()
    pairs = read_true_pairs(options.data)
    # Sorting keeps related prompts, such as the two sides of a debate, in the same half.
    prompts = sorted({pair.texts[0] for pair in pairs})
    first_prompts = set(prompts[: len(prompts) // 2])
    halves = [[pair for pair in pairs if (pair.texts[0] in first_prompts) == side] for side in (True, False)]
    rewards = {"int8": [], "float32": []}
    for test_pairs, training_pairs in (halves, halves[::-1]):
        with tempfile.TemporaryDirectory() as directory:
            prefsmith.train(training_pairs, options.model, directory, tune="head", cache=FEATURE_CACHE)
            for dtype, values in rewards.items():
                values += score_pairs(directory, dtype, test_pairs)
    rows = [{"prompt": pair.prompt} for half in halves for pair in half]
    print(f"{options.data.name}, {options.model}; {describe_machine()}\n")
    print_table(["Pairs", *AGREEMENT_HEADER], [[len(rows), *format_agreement(rows, *rewards.values())]])


if __name__ == "__main__":
    main()
