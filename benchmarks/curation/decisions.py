"""Inject label noise into real data, decide on the labels with 300 gold pairs, and compare with the truth.

Each cross-validation fold is the test split once. The other folds are the pool, from which gold is sampled.
Every final model is trained as in `curate`, with its hyperparameters selected on gold. cleanlab gets the
filter models' features. Finished runs are cached, so the script resumes. It needs `pip install cleanlab`.
"""

import json
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from benchmarks.common import RUNS_DIRECTORY, create_parser, describe_machine, print_table
from benchmarks.curation.cleanlab_peer import rank_with_cleanlab
from benchmarks.curation.noise import open_decision_run, read_true_pairs, sample_noisy_dataset, write_dataset
from benchmarks.curation.topics import FOLD_ENDS, assign_folds, get_topic
from prefsmith.core.confidence_intervals import estimate_paired_difference
from prefsmith.curation.comparison.training_sets import TrainingSets
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP
from prefsmith.curation.evidence import stage as evidence_stage
from prefsmith.curation.examples import fingerprint_examples

CACHE_DIRECTORY = RUNS_DIRECTORY / "decisions"
# A head gains little from more pairs, and the limit saves hours.
HEAD_SETTINGS = {"tune": "head", "train_pairs": 2500}
# At this batch size, one epoch has the 100 updates that `curate` requires.
FINE_TUNING_SETTINGS = {"tune": "full", "filter_tune": "head", "batch_size": 8}
RULES = ("default", "default without siblings", "paper", "paper, recycling", "cleanlab", "the longer wins")
BASELINES = ("raw plus gold", "gold only", "true labels")
# The key under which cached runs store the number of wrong labels that were flipped.
CORRECTED = "mended"
SIBLING_SIGNAL_DISABLED = patch.object(
    evidence_stage,
    evidence_stage.add_sibling_signal.__name__,
    lambda signals: signals.with_cache_key_parts("no siblings"),
)


def count_decisions(run, codes, noise_estimate=None):
    """Compare `codes`, which has KEEP, FLIP or DROP for each pool row, with the true labels."""
    is_decided = run.result.decisions.is_decided
    is_kept, is_flipped = (is_decided & (codes == code) for code in (KEEP, FLIP))
    masks = {
        "pairs": is_decided,
        "wrong": is_decided & run.is_wrong,
        "kept": is_kept,
        "flipped": is_flipped,
        "kept right": is_kept & ~run.is_wrong,
        CORRECTED: is_flipped & run.is_wrong,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()} | {"estimate": noise_estimate}


def summarize_decisions(run):
    """Return the counts of the run's own decisions, with its estimate of the noise rate."""
    (source_stats,) = run.result.diagnostics.sources.values()
    noise_rate = source_stats.wrong
    counts = count_decisions(run, run.result.decisions.decisions, noise_rate and noise_rate.value)
    return counts | {"interval": noise_rate and [noise_rate.low, noise_rate.high]}


def create_training_sets(run):
    signs = run.result.evidence.evidence.signs
    return TrainingSets(run.context.job, run.inputs, run.splits.folds, signs, run.result.decisions)


def assign_folds_by_hash(examples):
    return [replace(example, fold=int(example.prompt, 16) % 5) for example in examples]


def train_and_test(run, pool):
    """Train a final model on `pool` and gold. Return, for each test pair, whether it is ranked correctly."""
    job, gold, test, pool = run.context.job, run.splits.gold, run.splits.test, list(pool)
    if job.settings.tune == "head":
        name = (
            f"heads/{fingerprint_examples(pool)}{fingerprint_examples([*gold, *test])}{Path(job.model).name}"
        )
    else:
        # The fold that selects the checkpoint is assigned by hash, so these long runs depend on no workspace.
        pool, gold = assign_folds_by_hash(pool), assign_folds_by_hash(gold)
        name = f"tuned-{fingerprint_examples(pool)}-{fingerprint_examples(gold)}"
    cache_path = CACHE_DIRECTORY / f"{name}.npy"
    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, run.context.trainers.final.predict_with_final_model(pool, gold, test).numpy())
    return (np.load(cache_path) > 0).tolist()


def flip_rows(run, should_flip):
    """Return codes that flip the decided rows in `should_flip`, and keep the other decided rows."""
    return np.where(run.result.decisions.is_decided, np.where(should_flip, FLIP, KEEP), DROP)


def measure_rules(dataset, model, settings, directory):
    """Return the decision counts by rule ("labels"), the test outcomes by model ("right") and the topics."""
    write_dataset(dataset, directory)
    counts, outcomes = {}, {}
    with open_decision_run(dataset, directory, model, settings) as run:
        topics = [get_topic(example.pair) for example in run.splits.test]
        record = {"labels": counts, "right": outcomes, "topics": topics}
        training_sets = create_training_sets(run)
        counts["default"] = summarize_decisions(run)
        outcomes["default"] = train_and_test(run, training_sets.sample_curated())
        outcomes["gold only"] = train_and_test(run, [])
        outcomes["raw plus gold"] = train_and_test(run, training_sets.sample_raw())
        outcomes["true labels"] = train_and_test(
            run, training_sets.apply_decisions(flip_rows(run, run.is_wrong))
        )
        if settings["tune"] != "head":
            return record
        codes_by_rule = {
            "cleanlab": rank_with_cleanlab(run)[0],
            "the longer wins": flip_rows(run, run.inputs.pool.metadata["length_ratio"] < 0),
        }
        for rule, codes in codes_by_rule.items():
            flipped_percent = 100 * (codes[run.result.decisions.is_decided] != KEEP).mean()
            counts[rule] = count_decisions(run, codes, flipped_percent)
            outcomes[rule] = train_and_test(run, training_sets.apply_decisions(codes))
    with SIBLING_SIGNAL_DISABLED, open_decision_run(dataset, directory, model, settings) as run:
        counts["default without siblings"] = summarize_decisions(run)
    with open_decision_run(dataset, directory, model, settings | {"preset": "paper"}) as run:
        training_sets, codes = create_training_sets(run), run.result.decisions.decisions
        counts["paper"] = count_decisions(run, codes)
        counts["paper, recycling"] = count_decisions(run, np.where(codes == DROP, FLIP, codes))
        outcomes["paper"] = train_and_test(run, training_sets.sample_kept())
        outcomes["paper, recycling"] = train_and_test(run, training_sets.sample_kept_and_flipped())
    return record


def get_or_measure_run(data, noise, fold, seed, model, settings):
    name = f"{Path(model).name} {data.name} {noise} {fold} {seed} {settings['tune']}.json"
    cache_path = CACHE_DIRECTORY / name
    if not cache_path.exists():
        pairs = read_true_pairs(data)
        dataset = sample_noisy_dataset(
            pairs, assign_folds(pairs) == fold, noise, len(FOLD_ENDS) * seed + fold
        )
        # Fine-tuning is slow, so its workspace persists and an interrupted run resumes from a checkpoint.
        persistent_directory = CACHE_DIRECTORY / "tuned"
        persistent_directory.mkdir(parents=True, exist_ok=True)
        is_head = settings["tune"] == "head"
        with tempfile.TemporaryDirectory() if is_head else nullcontext(persistent_directory) as directory:
            cache_path.write_text(json.dumps(measure_rules(dataset, model, settings, Path(directory))))
    return json.loads(cache_path.read_text())


def get_noise_percent(counts):
    return 100 * counts["wrong"] / counts["pairs"]


def concatenate_outcomes(runs, model_name):
    return np.concatenate([run["right"][model_name] for run in runs])


def format_decision_cells(runs, rule):
    run_counts = [run["labels"][rule] for run in runs]

    def count_total(name):
        return sum(counts[name] for counts in run_counts)

    def format_percent(numerator, denominator):
        total = count_total(denominator)
        return f"{100 * count_total(numerator) / total:.1f}" if total else ""

    errors = [
        abs(counts["estimate"] - get_noise_percent(counts))
        for counts in run_counts
        if counts["estimate"] is not None
    ]
    return [
        f"{count_total('flipped'):,}",
        format_percent(CORRECTED, "flipped"),
        format_percent(CORRECTED, "wrong"),
        format_percent("kept", "pairs"),
        format_percent("kept right", "kept"),
        f"{fmean(errors):.1f} ({max(errors):.1f})" if errors else "",
    ]


def format_model_cells(runs, rule):
    if rule not in runs[0]["right"]:
        return [""] * 4
    is_correct = concatenate_outcomes(runs, rule)
    raw_outcomes, gold_outcomes, true_outcomes = (concatenate_outcomes(runs, name) for name in BASELINES)
    topics = [topic for run in runs for topic in run["topics"]]
    gain_over_raw = estimate_paired_difference(is_correct, raw_outcomes, topics)
    gain_over_gold = estimate_paired_difference(is_correct, gold_outcomes, topics)
    possible_gain = 100 * true_outcomes.mean() - 100 * raw_outcomes.mean()
    return [
        f"{100 * is_correct.mean():.1f}",
        *(f"{gain.value:+.1f} ± {gain.high - gain.value:.1f}" for gain in (gain_over_raw, gain_over_gold)),
        f"{100 * gain_over_raw.value / possible_gain:.0f}" if possible_gain > 1 else "",
    ]


def format_baseline_cells(runs):
    run_counts = [run["labels"]["default"] for run in runs]
    covered_count = sum(
        counts["interval"][0] <= get_noise_percent(counts) <= counts["interval"][1]
        for counts in run_counts
        if counts["interval"]
    )
    return [
        f"{fmean(map(get_noise_percent, run_counts)):.1f}",
        f"{covered_count} of {len(runs)}",
        *(f"{100 * concatenate_outcomes(runs, name).mean():.1f}" for name in BASELINES),
    ]


def print_results(results):
    """Print two tables from `results`, which maps (data name, noise) to runs."""
    print_table(
        ["Data", "Noise", "Wrong", "Interval coverage", "Raw plus gold", "Gold only", "True labels"],
        [[*case, *format_baseline_cells(runs)] for case, runs in results.items()],
    )
    decision_titles = ["Flips", "Flip precision", "Corrected", "Kept", "Keep precision", "Noise error (max)"]
    model_titles = ["Accuracy", "Over raw plus gold", "Over gold only", "Of the possible gain"]
    print_table(
        ["Data", "Noise", "Rule", *decision_titles, *model_titles],
        [
            [*case, rule, *format_decision_cells(runs, rule), *format_model_cells(runs, rule)]
            for case, runs in results.items()
            for rule in RULES
            if rule in runs[0]["labels"]
        ],
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="files of pairs whose labels count as the truth")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--folds", type=int, nargs="+", default=range(len(FOLD_ENDS)))
    parser.add_argument("--noises", nargs="+", default=["random", "length", "one vote", "none"])
    parser.add_argument("--tuned", action="store_true", help="add a fine-tuned backbone on the first file")
    options = parser.parse_args()
    results = {}
    for data in options.data:
        has_votes = "votes" in read_true_pairs(data)[0].meta
        for noise in options.noises:
            if noise == "one vote" and not has_votes:
                continue
            results[data.name.partition(".")[0], noise] = [
                get_or_measure_run(data, noise, fold, seed, options.model, HEAD_SETTINGS)
                for seed in range(options.seeds)
                for fold in options.folds
            ]
    if options.tuned:
        data = options.data[0]
        run = get_or_measure_run(data, "length", 0, 0, options.model, FINE_TUNING_SETTINGS)
        results[f"{data.name.partition('.')[0]}, fine-tuned", "length"] = [run]
    print(f"{options.model}; {describe_machine('cleanlab')}\n")
    print_results(results)


if __name__ == "__main__":
    main()
