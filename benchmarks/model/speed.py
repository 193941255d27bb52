"""Compare the speed of `score`, `rank` and `train` with transformers, TRL, and plain sequence packing.

Every implementation gets the same weights, rows and dtype, in a new process. Times include tokenization and
compilation, and exclude start-up, loading and saving. Each baseline is tuned on the first rows, and then
compared at its fastest setting.
"""

import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from itertools import count, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import prefsmith
from benchmarks.common import PREFSMITH_COMMAND, REPOSITORY_ROOT, create_parser, print_table
from benchmarks.model.workload import RANDOM_SHAPES, ModelSetup, Workload
from prefsmith.data.writing import write_records

SMALL_JOB_ROW_COUNT = 20
REFERENCE_SCORER = "score_with_transformers"


def get_fork_context():
    """Return a multiprocessing context whose processes start with torch and transformers imported."""
    # Querying CUDA itself for a GPU would prevent forked processes from using the GPU.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = get_context("forkserver")
    context.set_forkserver_preload(
        ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"]
    )
    return context


def run_in_new_process(function_name, *arguments):
    """Call a function of `speed_jobs` in a new process, so that this one never imports torch."""
    with ProcessPoolExecutor(1, get_fork_context()) as executor:
        return executor.submit(call_job, function_name, *arguments).result()


def call_job(function_name, *arguments):
    return getattr(import_module("benchmarks.model.speed_jobs"), function_name)(*arguments)


def read_rows(path):
    """Read a file of pairs, or a directory of RM-Bench's files, whose rows become lists of six responses."""
    if not path.is_dir():
        return [
            {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
            for pair in prefsmith.read_pairs(path)
        ]
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "responses": [
                [{"role": "assistant", "content": text}] for text in row["chosen"] + row["rejected"]
            ],
        }
        for file in sorted(path.glob("*.json"))
        for row in json.loads(file.read_bytes())
    ]


def iter_repeated_rows(rows):
    """Repeat `rows` forever. Each repetition's prompts start with its number, so no prefix is shared."""
    yield from rows
    for repetition in count(2):
        for row in rows:
            first_message, *other_messages = row["prompt"]
            first_message = first_message | {"content": f"{repetition}. {first_message['content']}"}
            yield row | {"prompt": [first_message, *other_messages]}


def create_workload(rows, row_count, setup):
    data = setup.scratch_directory / f"{row_count}.jsonl"
    write_records(islice(iter_repeated_rows(rows), row_count), data)
    return Workload(**vars(setup), data=data, row_count=row_count)


def compare_implementations(workload, implementations, repeat_count):
    """Time each (name, settings) in `implementations`, of which the first is prefsmith's.

    Print the comparison, and return the rewards by name.
    """
    measurements = [[] for _ in implementations]
    # Interleaving spreads any drift in the machine's speed over all implementations.
    for _ in range(repeat_count):
        for index, (name, settings) in enumerate(implementations):
            measurements[index].append(run_in_new_process("measure_implementation", name, workload, settings))
    prefsmith_seconds = median(seconds for seconds, _, _ in measurements[0])
    table_rows, rewards_by_name = [], {}
    for (name, settings), repeats in zip(implementations, measurements, strict=True):
        times, rewards, peak_gigabytes = zip(*repeats, strict=True)
        rewards_by_name[name] = rewards[0]
        rates = [workload.row_count / seconds for seconds in (median(times), max(times), min(times))]
        table_rows.append(
            [
                name,
                settings or "defaults",
                "{:.2f} ({:.2f} to {:.2f})".format(*rates),
                f"{median(times) / prefsmith_seconds:.2f}x",
                f"{max(peak_gigabytes):.2f}",
            ]
        )
    print_table(["Implementation", "Settings", "Rows/s: median (range)", "Speedup", "Peak GB"], table_rows)
    is_training = implementations[0][0] == "train_with_prefsmith"
    utilization = run_in_new_process("compute_flops_utilization", workload, prefsmith_seconds, is_training)
    print(f"{workload.row_count:,} rows. prefsmith's FLOP utilization is {utilization:.0%}.\n", flush=True)
    return rewards_by_name


def tune_baselines(names, workload, setting_name, values):
    """Return (name, settings) for each baseline, with the value of `setting_name` that is fastest for it."""
    candidates = [{setting_name: value} for value in values]
    return [(name, run_in_new_process("rank_settings", name, workload, candidates)[0]) for name in names]


def print_reward_errors(rewards_by_name, reference_rewards):
    for name, rewards in rewards_by_name.items():
        errors = [
            abs(actual - expected) for actual, expected in zip(rewards, reference_rewards, strict=False)
        ]
        print(f"{name} against stock float32: mean error {fmean(errors):.2g}, maximum {max(errors):.2g}.")
    print(flush=True)


def compare_small_job(workload, prefsmith_arguments, baseline_name, settings):
    """Time prefsmith and one baseline as whole processes, from start to exit."""

    def time_process(command):
        start = perf_counter()
        subprocess.run(
            command, input=pickle.dumps(workload), stdout=sys.stderr, cwd=REPOSITORY_ROOT, check=True
        )
        return perf_counter() - start

    program = (
        "import pickle, sys; from benchmarks.model import baselines; "
        f"baselines.{baseline_name}(pickle.load(sys.stdin.buffer), **{settings})"
    )
    prefsmith_seconds = time_process([*PREFSMITH_COMMAND, *prefsmith_arguments, "--dtype", workload.dtype])
    baseline_seconds = time_process([sys.executable, "-c", program])
    print(
        f"{workload.row_count} rows with start-up: prefsmith {prefsmith_seconds:.1f} s, "
        f"{baseline_name} {baseline_seconds:.1f} s.\n",
        flush=True,
    )


def compare_scoring(rows, setup, options):
    sample = create_workload(rows, min(options.score_rows, options.tuning_rows), setup)
    baselines = tune_baselines(options.scorers, sample, "batch_size", options.batch_sizes)
    workload = create_workload(rows, options.score_rows, setup)
    rewards = compare_implementations(workload, [("score_with_prefsmith", {}), *baselines], options.repeats)
    reference_rewards = rewards[REFERENCE_SCORER]
    if setup.dtype != "float32":
        _, reference_rewards, _ = run_in_new_process(
            "measure_implementation", REFERENCE_SCORER, replace(sample, dtype="float32"), {"batch_size": 8}
        )
    print_reward_errors(rewards, reference_rewards)
    if options.small_jobs:
        small_job = create_workload(rows, SMALL_JOB_ROW_COUNT, setup)
        command = "rank" if "responses" in rows[0] else "score"
        arguments = [command, setup.model, small_job.data, "-o", setup.scratch_directory / "out.jsonl"]
        compare_small_job(small_job, arguments, *baselines[0])


def compare_training(rows, setup, options):
    sample = create_workload(rows, min(options.train_rows, options.tuning_rows), setup)
    baselines = tune_baselines(
        ["train_with_trl", "train_packed"], sample, "micro_batch_size", options.micro_batches
    )
    implementations = [("train_with_prefsmith", {}), *baselines]
    if options.trl_defaults:
        implementations.append(("train_with_trl", {}))
    compare_implementations(
        create_workload(rows, options.train_rows, setup), implementations, options.repeats
    )
    if options.small_jobs:
        small_job = create_workload(rows, SMALL_JOB_ROW_COUNT, setup)
        output = setup.scratch_directory / "out"
        arguments = ["train", small_job.data, "--model", setup.model, "-o", output, "--validation-share=0"]
        trl_name, trl_settings = baselines[0]
        compare_small_job(small_job, arguments, trl_name, trl_settings | {"save": True})


def add_scoring_options(parser):
    parser.add_argument("--random", choices=RANDOM_SHAPES, help="random weights, with --model's tokenizer")
    parser.add_argument("--tuning-rows", type=int, default=32, help="rows on which the baselines are tuned")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="for scoring")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)


def prepare_model(title, scratch_directory, options):
    """Save the model that every implementation loads, and print a heading with the model and hardware."""
    model = scratch_directory / "model"
    dtype = run_in_new_process("save_reward_model", options.model, options.random, options.dtype, model)
    model_name = f"a random {options.random}" if options.random else options.model
    print(f"{title}, {model_name}, {dtype}; {run_in_new_process('describe_environment')}\n", flush=True)
    return ModelSetup(model, dtype, scratch_directory, tune="full")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="a file of pairs, or a directory of RM-Bench's files")
    parser.add_argument("--score-rows", type=int, default=128, help="0 skips scoring")
    parser.add_argument("--train-rows", type=int, default=64, help="0 skips training")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="for training")
    parser.add_argument(
        "--scorers", nargs="+", default=[REFERENCE_SCORER, "score_packed"], help="the baselines in scoring"
    )
    parser.add_argument("--trl-defaults", action="store_true", help="also compare with untuned TRL")
    parser.add_argument(
        "--small-jobs", action="store_true", help=f"also time {SMALL_JOB_ROW_COUNT} rows with start-up"
    )
    add_scoring_options(parser)
    options = parser.parse_args()
    rows = read_rows(options.data)
    random.Random(options.seed).shuffle(rows)
    with tempfile.TemporaryDirectory() as directory:
        setup = prepare_model(options.data.name, Path(directory), options)
        if options.score_rows:
            compare_scoring(rows, setup, options)
        if options.train_rows and "chosen" in rows[0]:
            compare_training(rows, setup, options)


if __name__ == "__main__":
    main()
