"""Compares heads trained on unpaired ratings with heads trained on pairs of the same responses.

Run: python -m benchmarks.generation.unpaired POOL_DIRECTORY

The loss was designed on the first half of each data set's prompts, so only the second half is scored. Each
seed holds out half of those prompts and trains on all others.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from itertools import permutations
from pathlib import Path
from statistics import fmean

import numpy as np

import prefsmith
from benchmarks.common import FEATURE_CACHE, print_table
from benchmarks.generation.data import DATASET_NAMES, SMALL_MODEL, read_recorded_responses
from prefsmith.core.confidence_intervals import estimate_mean
from prefsmith.core.pair import Pair
from prefsmith.core.settings.training import TrainSettings
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import tokenize_pairs
from prefsmith.training.feature_cache import FeatureCache
from prefsmith.training.head_trainer import Head

# Each arm, and the arm with pairs of equally many responses that it is compared with.
BASELINE_BY_ARM = {"unpaired": "pairs", "default reading": "pairs", "one response": "two responses"}


def list_pairs(responses_by_prompt):
    return [
        Pair(
            [{"role": "user", "content": prompt}],
            *([{"role": "assistant", "content": response.text}] for response in (better, worse)),
        )
        for prompt, responses in responses_by_prompt.items()
        for better, worse in permutations(responses, 2)
        if better.score > worse.score
    ]


def list_rated_rows(responses_by_prompt):
    return [
        {"prompt": prompt, "response": response.text, "score": response.score}
        for prompt, responses in responses_by_prompt.items()
        for response in responses
    ]


def iter_arms(responses_by_prompt, rng):
    """Yield each arm's name, training data and --pairing."""
    yield "pairs", list_pairs(responses_by_prompt), "all"
    yield "unpaired", list_rated_rows(responses_by_prompt), "none"
    # The reader pairs the responses to a prompt unless their scores are equal, so binary scores give a mix.
    if all(response.score in (0, 1) for responses in responses_by_prompt.values() for response in responses):
        yield "default reading", list_rated_rows(responses_by_prompt), "all"
    samples = {prompt: rng.sample(responses, 2) for prompt, responses in responses_by_prompt.items()}
    yield "one response", list_rated_rows({prompt: sample[:1] for prompt, sample in samples.items()}), "none"
    yield "two responses", list_pairs(dict(rng.sample(list(samples.items()), len(samples) // 2))), "all"


def train_head(data, pairing, seed):
    with tempfile.TemporaryDirectory() as directory:
        result = prefsmith.train(
            data, SMALL_MODEL, directory, tune="head", cache=FEATURE_CACHE, pairing=pairing, seed=seed
        )
        assert pairing != "none" or result.pairs == result.validation_pairs == 0
        model_loader = PretrainedModelLoader(result.output, TrainSettings())
        return Head.from_exported_model(model_loader, result.chosen_settings)


def measure_accuracies(responses_by_prompt, seed_count):
    """Return the accuracy in percent by arm and test prompt, averaged over the seeds that held it out."""
    model_loader = PretrainedModelLoader(SMALL_MODEL, TrainSettings())
    test_prompts = list(responses_by_prompt)[len(responses_by_prompt) // 2 :]
    test_pairs = list_pairs({prompt: responses_by_prompt[prompt] for prompt in test_prompts})
    examples = tokenize_pairs(test_pairs, model_loader.renderer)
    features = FeatureCache(model_loader, TrainSettings(), FEATURE_CACHE).get_features(examples)
    outcomes = defaultdict(lambda: defaultdict(list))
    for seed in range(seed_count):
        held_out = set(random.Random(seed // 2).sample(test_prompts, len(test_prompts))[seed % 2 :: 2])
        training_data = {
            prompt: items for prompt, items in responses_by_prompt.items() if prompt not in held_out
        }
        for arm, data, pairing in iter_arms(training_data, random.Random(seed)):
            head = train_head(data, pairing, seed)
            differences = features.differences[:, features.exit_depths.index(head.depth)] @ head.weights
            for example, difference in zip(examples, differences.tolist(), strict=True):
                if (prompt := example.pair.texts[0]) in held_out:
                    outcomes[arm][prompt].append(difference > 0)
    return {
        arm: {prompt: 100 * fmean(values) for prompt, values in by_prompt.items()}
        for arm, by_prompt in outcomes.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--dataset", choices=DATASET_NAMES, action="append")
    arguments = parser.parse_args()
    for name in arguments.dataset or DATASET_NAMES:
        accuracies = measure_accuracies(
            read_recorded_responses(arguments.pool_directory, name), arguments.seeds
        )
        rows = []
        for arm, baseline in BASELINE_BY_ARM.items():
            if prompts := list(accuracies.get(arm, ())):
                values, baseline_values = (
                    np.array([accuracies[key][prompt] for prompt in prompts]) for key in (arm, baseline)
                )
                gain = estimate_mean(values - baseline_values, prompts)
                gain_text = f"{gain.value:+.1f} ({gain.low:+.1f} to {gain.high:+.1f})"
                rows.append(
                    (
                        name,
                        arm,
                        len(prompts),
                        f"{values.mean():.1f}",
                        f"{baseline_values.mean():.1f}",
                        gain_text,
                    )
                )
        print_table(["Data", "Training", "Test prompts", "Accuracy", "On pairs", "Difference"], rows)


if __name__ == "__main__":
    main()
