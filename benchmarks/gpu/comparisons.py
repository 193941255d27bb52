"""The sections that compare `score`, `train` and `serve` with their baselines.

The method is that of `benchmarks.model.speed`, except that a section's implementations share one process, and
that each runs on the tuning rows before it is timed. Kernel compilation is therefore excluded.
"""

import math
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch

from benchmarks.common import print_table
from benchmarks.model.speed import REFERENCE_SCORER, create_workload, print_reward_errors
from benchmarks.model.speed_jobs import compute_flops_utilization, measure_implementation, rank_settings
from benchmarks.serving.throughput import compare_servers, read_rollout_groups
from prefsmith.training import command, trainer

REFERENCE_ROW_COUNT = 16
SERVING_ROUND_COUNT = 2


def write_empty_config(classifier, model_loader, directory, *_):
    """Stand in for `export_classifier`. The model card reads the config."""
    (directory / "config.json").write_text("{}")
    return 0.0


def measure_without_export(name, workload, settings):
    """Like `measure_implementation`, but `train` exports nothing. The export is not part of the time."""
    with (
        patch.object(trainer, "_finalize_classifier"),
        patch.object(command, "export_classifier", write_empty_config),
    ):
        return measure_implementation(name, workload, settings)


def measure_tuned_baseline(name, workload, sample, candidates):
    """Return the settings that are fastest on `sample` and fit in memory, and their run on `workload`."""
    for settings in rank_settings(name, sample, candidates):
        with suppress(torch.OutOfMemoryError):
            return settings, measure_implementation(name, workload, settings)
    return "out of memory", (math.inf, None, math.nan)


def compare_with_baselines(rows, size, setup, names, setting_name):
    """Time the implementations `names`, of which the first is prefsmith's. Return their rewards by name."""
    prefsmith_name, *baseline_names = names
    sample = create_workload(rows, size.tuning_row_count, setup)
    workload = create_workload(rows, size.row_count, setup)
    measure_without_export(prefsmith_name, sample, {})
    results = {prefsmith_name: ("defaults", measure_without_export(prefsmith_name, workload, {}))}
    candidates = [{setting_name: batch_size} for batch_size in size.batch_sizes]
    for name in baseline_names:
        results[name] = measure_tuned_baseline(name, workload, sample, candidates)
    _, (prefsmith_seconds, _, _) = results[prefsmith_name]
    print_table(
        ["Implementation", "Settings", "Rows/s", "Speedup"],
        [
            [name, settings, f"{size.row_count / seconds:.1f}", f"{seconds / prefsmith_seconds:.2f}x"]
            for name, (settings, (seconds, _, _)) in results.items()
        ],
    )
    utilization = compute_flops_utilization(workload, prefsmith_seconds, prefsmith_name.startswith("train"))
    print(f"{size.row_count:,} rows. prefsmith's FLOP utilization is {utilization:.0%}.\n")
    return {name: rewards for name, (_, (_, rewards, _)) in results.items() if rewards}


def compare_scoring(model_spec, inputs):
    spec, setup = inputs.prepare_model(model_spec)
    names = ["score_with_prefsmith", REFERENCE_SCORER, "score_packed"]
    for data_set, size in spec.scoring_sizes.items():
        data_name, rows = inputs.load_rows(data_set)
        print(f"{spec.name}, {setup.dtype}, {data_name}\n")
        rewards = compare_with_baselines(rows, size, setup, names, "batch_size")
        # Only a model that is tuned in full is small enough to load in float32 as well.
        if spec.tune == "full":
            sample = create_workload(rows, REFERENCE_ROW_COUNT, replace(setup, dtype="float32"))
            print_reward_errors(
                rewards, measure_implementation(REFERENCE_SCORER, sample, {"batch_size": 2})[1]
            )


def compare_training(model_spec, inputs):
    spec, setup = inputs.prepare_model(model_spec)
    names = ["train_with_prefsmith", "train_with_trl", "train_packed"]
    for data_set, size in spec.training_sizes.items():
        data_name, rows = inputs.load_rows(data_set)
        print(f"{spec.name}, {setup.dtype}, --tune {spec.tune}, {data_name}\n")
        compare_with_baselines(rows, size, setup, names, "micro_batch_size")


def compare_serving(model_spec, inputs):
    spec, setup = inputs.prepare_model(model_spec)
    data_name, rows = inputs.load_rows("short")
    print(f"{spec.name}, {setup.dtype}, {data_name}\n")
    groups = read_rollout_groups(rows, seed=0)
    options = SimpleNamespace(prompts=spec.served_prompt_count, rounds=SERVING_ROUND_COUNT)
    compare_servers(setup.model, setup.dtype, groups, options, setup.scratch_directory)
