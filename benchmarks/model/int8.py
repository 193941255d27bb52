"""Measure the speed of `score` and `rank` with `--dtype int8`, and the agreement of its rewards with float32.

The baselines are length-sorted transformers in float32, and with torch's dynamic int8 quantization. Times are
measured as in `benchmarks.model.speed`. Each finished measurement is saved, so a rerun does only the rest.
"""

import argparse
import json
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import median

import numpy as np

import prefsmith
from benchmarks.common import RUNS_DIRECTORY, print_table
from benchmarks.model.speed import create_workload, get_fork_context, read_rows, run_in_new_process
from benchmarks.model.workload import ModelSetup, to_conversations
from prefsmith.core.confidence_intervals import estimate_paired_difference
from prefsmith.core.files import write_path_atomically
from prefsmith.inference.float32_agreement import Float32Agreement

CHUNK_ROW_COUNT = 20
AGREEMENT_HEADER = ["Correlation", "Changed decisions", "Float32 accuracy, and its change (95% interval)"]
# The suffixes of the linear layers that each transformers baseline keeps in float32.
BASELINES = {
    "transformers float32": None,
    "transformers int8": (),
    "transformers int8, but float32 down_proj": ("down_proj",),
}


def time_prefsmith(workload):
    from benchmarks.model.speed_jobs import score_with_prefsmith

    return score_with_prefsmith(workload)


def time_baseline(workload, name, batch_size):
    import torch

    from benchmarks.model import baselines

    if (float32_suffixes := BASELINES[name]) is not None:
        # This quantizes the model that `score_with_transformers` then finds in the cache.
        model, _ = baselines.load_frozen_model(workload.model, workload.dtype, is_packed=False)
        quantization = torch.ao.quantization
        layer_configs = {
            layer_name: quantization.per_channel_dynamic_qconfig
            for layer_name, layer in model.base_model.named_modules()
            if isinstance(layer, torch.nn.Linear) and not layer_name.endswith(float32_suffixes)
        }
        quantization.quantize_dynamic(model.base_model, layer_configs, inplace=True)
    return baselines.score_with_transformers(workload, batch_size)


def get_or_compute(path, compute):
    """Return the JSON value in `path`. If there is none, save the result of `compute` there first."""
    if not path.exists():
        with write_path_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def format_agreement(rows, rewards, float32_rewards):
    """Return the table cells that compare two flat lists of the rewards of `rows`."""
    rewards, float32_rewards = (np.reshape(values, (len(rows), -1)) for values in (rewards, float32_rewards))
    agreement = Float32Agreement.from_rewards(rewards, float32_rewards)
    # The first half of a row's responses is chosen. Each is compared with each of the rejected half.
    is_correct, is_float32_correct = (
        (chosen[:, :, None] > rejected[:, None]).ravel()
        for chosen, rejected in (np.hsplit(values, 2) for values in (rewards, float32_rewards))
    )
    prompts = np.repeat([str(row["prompt"]) for row in rows], len(is_correct) // len(rows)).tolist()
    gain = estimate_paired_difference(is_correct, is_float32_correct, prompts)
    return [
        f"{agreement.correlation:.4f}",
        f"{(is_correct != is_float32_correct).sum()} of {len(is_correct):,}",
        f"{is_float32_correct.mean():.1%} {gain.value:+.1f} ({gain.low:+.1f} to {gain.high:+.1f})",
    ]


def compare_speed(rows, setup, options):
    def measure_job(label, function, workload, *arguments):
        def run_function():
            with ProcessPoolExecutor(1, get_fork_context()) as executor:
                return executor.submit(function, workload, *arguments).result()

        file_name = "-".join(map(str, [label, workload.row_count, workload.dtype, *arguments]))
        return get_or_compute(setup.scratch_directory / f"{file_name}.json", run_function)

    sample = create_workload(rows, options.tuning_rows, setup)
    workload = create_workload(rows, options.timing_rows, setup)
    jobs = {"prefsmith int8": (time_prefsmith, replace(workload, dtype="int8"))}
    jobs["prefsmith float32"] = (time_prefsmith, workload)
    for name in BASELINES:
        batch_sizes = options.batch_sizes
        if len(batch_sizes) > 1:
            batch_sizes = sorted(
                batch_sizes, key=lambda size: measure_job("tuning", time_baseline, sample, name, size)
            )
        jobs[f"{name}, batch size {batch_sizes[0]}"] = (time_baseline, workload, name, batch_sizes[0])
    # Interleaving spreads any drift in the machine's speed over all implementations.
    repeats = [
        [measure_job(f"time{repeat}", *job) for job in jobs.values()] for repeat in range(options.repeats)
    ]
    seconds = [median(seconds for seconds, _ in results) for results in zip(*repeats, strict=True)]
    rewards = [rewards for _, rewards in repeats[0]]
    # The third job is transformers in float32.
    table_rows = [
        [
            *(name, f"{workload.row_count / job_seconds:.2f}", f"{seconds[2] / job_seconds:.2f}x"),
            *format_agreement(workload.read_rows(), job_rewards, rewards[2]),
        ]
        for name, job_seconds, job_rewards in zip(jobs, seconds, rewards, strict=True)
    ]
    print_table(["Implementation", "Rows/s", "Speedup", *AGREEMENT_HEADER], table_rows)


def compare_rewards(rows, setup):
    rewards = {}
    for dtype in ("int8", "float32"):
        reward_model = prefsmith.RewardModel(setup.model, dtype=dtype, device="cpu")
        rewards[dtype] = []
        for index, chunk in enumerate(batched(rows, CHUNK_ROW_COUNT)):
            path = setup.scratch_directory / f"rewards-{dtype}-{index}-{len(chunk)}.json"
            rewards[dtype] += get_or_compute(path, partial(reward_model.score, to_conversations(chunk)))
    print_table(["Rows", *AGREEMENT_HEADER], [[len(rows), *format_agreement(rows, *rewards.values())]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the directory of a trained reward model")
    parser.add_argument("data", type=Path, help="a file of pairs, or a directory of RM-Bench's files")
    parser.add_argument("--timing-rows", type=int, default=32, help="0 skips the timing")
    parser.add_argument("--agreement-rows", type=int, default=400, help="0 skips this larger comparison")
    parser.add_argument("--tuning-rows", type=int, default=8, help="rows on which the baselines are tuned")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, default=RUNS_DIRECTORY / "int8", help="use one per model")
    options = parser.parse_args()
    rows = read_rows(options.data)
    random.Random(options.seed).shuffle(rows)
    directory = options.output / f"{options.data.name}-{options.seed}"
    directory.mkdir(parents=True, exist_ok=True)
    setup = ModelSetup(options.model, "float32", directory, tune="full")
    print(f"{options.data.name}, {options.model}; {run_in_new_process('describe_environment')}\n", flush=True)
    if options.timing_rows:
        compare_speed(rows, setup, options)
    if options.agreement_rows:
        compare_rewards(rows[: options.agreement_rows], setup)


if __name__ == "__main__":
    main()
