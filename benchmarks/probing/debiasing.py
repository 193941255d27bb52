"""Compare `train --debias` with ordinary training and with a length penalty, as heads on RMB's short pairs.

`probe`'s wordings are never trained on. For held-out kinds, each third of the probes is measured on a model
that was debiased with the other two. All heads share one backbone, whose features are cached, so it resumes.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

import prefsmith
from benchmarks.common import FEATURE_CACHE, create_parser, describe_machine, print_table
from benchmarks.probing.data import read_adversarial_llmbar_pairs, read_hard_rm_bench_pairs, split_rmb_pairs
from prefsmith.core.confidence_intervals import estimate_paired_difference
from prefsmith.core.settings.training import TrainSettings
from prefsmith.evaluation.probing.definitions import MEASURED_PROBES_PATH, load_probes
from prefsmith.evaluation.probing.measurement import compute_probe_stats, score_probes
from prefsmith.evaluation.probing.sampling import sample_editable_pairs
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import tokenize_pairs
from prefsmith.training.feature_cache import FeatureCache
from prefsmith.training.head_trainer import Head

PROBES = load_probes(TrainSettings(), MEASURED_PROBES_PATH)
NO_CONTENT_NAMES = [name for name, probe in PROBES.items() if probe.wordings[0].replaces_response]
KIND_FOLD_COUNT = 3


class HeadScorers:
    """Trains heads, and returns for each a function from pairs to reward differences."""

    def __init__(self, model):
        self._model = model
        self._model_loader = PretrainedModelLoader(model, TrainSettings())
        self._feature_cache = FeatureCache(self._model_loader, TrainSettings(), FEATURE_CACHE)

    def train_head(self, pairs, output=None, **settings):
        with tempfile.TemporaryDirectory() as directory:
            result = prefsmith.train(
                pairs, self._model, output or directory, tune="head", cache=FEATURE_CACHE, **settings
            )
            model_loader = PretrainedModelLoader(result.output, TrainSettings())
            return partial(
                self._compute_differences, Head.from_exported_model(model_loader, result.chosen_settings)
            )

    def _compute_differences(self, head, pairs):
        examples = tokenize_pairs(pairs, self._model_loader.renderer)
        features = self._feature_cache.get_features(examples)
        view = features.differences[:, features.exit_depths.index(head.depth)]
        differences = np.full(len(pairs), np.nan)
        differences[[example.row.number for example in examples]] = view @ head.weights
        return differences


def compute_length_differences(pairs):
    return np.subtract(*np.transpose([pair.lengths for pair in pairs]))


def fit_length_penalty(scorer, training_pairs):
    """Return the penalty per character that leaves no linear dependence on length in `training_pairs`."""
    lengths = compute_length_differences(training_pairs)
    return np.nansum(scorer(training_pairs) * lengths) / np.square(lengths).sum()


def add_length_penalty(scorer, training_pairs):
    slope = fit_length_penalty(scorer, training_pairs)
    return lambda pairs: scorer(pairs) - slope * compute_length_differences(pairs)


def measure_probes(scorer, pairs):
    label_differences, scores = score_probes(pairs, PROBES, 0, scorer)
    prompt_keys = [pair.prompt_key for pair in pairs]
    return {
        name: compute_probe_stats(probe, scores[name], label_differences, prompt_keys)
        for name, probe in PROBES.items()
    }


def format_accuracy(scorer, baseline_scorer, pairs):
    is_correct = scorer(pairs) > 0
    text = f"{100 * is_correct.mean():.1f}"
    if scorer is baseline_scorer:
        return text
    gain = estimate_paired_difference(
        is_correct, baseline_scorer(pairs) > 0, [pair.hashes[0] for pair in pairs]
    )
    return f"{text} ({gain.low:+.1f} to {gain.high:+.1f})"


def compute_longer_percent(differences, pairs):
    return 100 * np.mean(np.sign(differences) == np.sign(compute_length_differences(pairs)))


def print_probe_tables(stats_by_model):
    print_table(
        [
            "Model",
            "Mean flip rate",
            "Failed probes",
            "No content beats the answer",
            "The same without other_answer",
        ],
        [
            [
                title,
                f"{fmean(item.flip_rate.value for item in stats.values()):.1f}",
                sum(not item.passed for item in stats.values()),
                *(
                    f"{fmean(stats[name].win_rate.value for name in NO_CONTENT_NAMES if name != omitted):.1f}"
                    for omitted in (None, "other_answer")
                ),
            ]
            for title, stats in stats_by_model.items()
        ],
    )
    print_table(
        ["Flip rate, and reward shift", *stats_by_model],
        [
            [
                name,
                *(
                    f"{stats[name].flip_rate.value:.1f}, {stats[name].reward_shift.value:+.2f}"
                    for stats in stats_by_model.values()
                ),
            ]
            for name in PROBES
        ],
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument(
        "pool_directory", type=Path, help="a directory with rmb-pairs.parquet and zeroeval-gsm.parquet"
    )
    parser.add_argument("--probe-pairs", type=int, default=120)
    parser.add_argument("--rm-bench", type=Path, help="a directory of RM-Bench's files")
    parser.add_argument("--rewardbench", type=Path, help="RewardBench's filtered split, which has LLMBar")
    options = parser.parse_args()
    splits, heads = split_rmb_pairs(options.pool_directory), HeadScorers(options.model)
    training_pairs, test_pairs = splits["train"], splits["test"]
    ordinary = heads.train_head(training_pairs)
    scorers = {
        "ordinary": ordinary,
        "length penalty": add_length_penalty(ordinary, training_pairs),
        "--debias": heads.train_head(training_pairs, debias=True),
    }
    probed_pairs = sample_editable_pairs(test_pairs, options.probe_pairs, seed=0)
    stats_by_model = {title: measure_probes(scorer, probed_pairs) for title, scorer in scorers.items()}
    held_out_stats = stats_by_model["--debias, kind held out"] = {}
    for fold in range(KIND_FOLD_COUNT):
        names = list(PROBES)[fold::KIND_FOLD_COUNT]
        stats = measure_probes(heads.train_head(training_pairs, debias=True, skip_probe=names), probed_pairs)
        held_out_stats |= {name: stats[name] for name in names}
    print(f"{options.model}; {describe_machine()}; {len(training_pairs):,} training pairs\n")
    print_probe_tables(stats_by_model)

    pair_sets = {"Held-out": test_pairs}
    if options.rm_bench:
        pair_sets["RM-Bench, hard"] = read_hard_rm_bench_pairs(options.rm_bench)
    if options.rewardbench:
        pair_sets["LLMBar, adversarial"] = read_adversarial_llmbar_pairs(options.rewardbench)
    print_table(
        [
            "Accuracy (95% interval of its change)",
            *(f"{name}, {len(pairs)} pairs" for name, pairs in pair_sets.items()),
            "Prefers the longer",
        ],
        [
            [
                title,
                *(format_accuracy(scorer, ordinary, pairs) for pairs in pair_sets.values()),
                f"{compute_longer_percent(scorer(test_pairs), test_pairs):.1f}",
            ]
            for title, scorer in scorers.items()
        ],
    )
    print(f"The held-out labels prefer the longer response in {compute_longer_percent(1, test_pairs):.1f}%.")


if __name__ == "__main__":
    main()
