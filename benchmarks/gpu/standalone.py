"""The sections without a baseline: the device tests, a profile, long sequences and `curate`."""

import logging
import random
import subprocess
import sys
from collections import Counter
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

import prefsmith
from benchmarks.common import REPOSITORY_ROOT, print_table
from benchmarks.gpu.comparisons import measure_without_export
from benchmarks.gpu.inputs import generate_message
from benchmarks.gpu.specs import SMALL_MODEL
from benchmarks.model.speed import create_workload
from prefsmith.curation.demo.synthetic import generate_dataset
from prefsmith.model.pretrained import PretrainedModelLoader

DEVICE_TEST_PATHS = ("tests/model/test_devices.py", "tests/model/test_kernels.py")
# A substring of a kernel's name, and its category. The first match applies.
KERNEL_CATEGORIES = {
    "attention": "Attention",
    "flash": "Attention",
    "nvjet": "Matrix multiplication",
    "gemm": "Matrix multiplication",
    "_run_norm": "Norms and rotary embeddings",
    "_run_gated": "Gated activation",
    "multi_tensor": "Optimizer",
}
MAX_SEQUENCE_TOKENS = 16_384


def run_device_tests(inputs):
    selection = ["-k", "placement"] if inputs.is_miniature else ["--numprocesses=auto", "--maxprocesses=12"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *selection, *DEVICE_TEST_PATHS],
        cwd=REPOSITORY_ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(result.stdout, file=sys.stderr)
    print(result.stdout.strip().rpartition("\n")[2], end="\n\n")
    result.check_returncode()


def profile_commands(inputs):
    """Print each kernel category's percentage of the time. The remainder is the time that the GPU is idle."""
    spec, setup = inputs.prepare_model(SMALL_MODEL)
    runs = [("score", data_set, size) for data_set, size in spec.scoring_sizes.items()]
    for command, data_set, size in [*runs, ("train", "short", spec.training_sizes["short"])]:
        data_name, rows = inputs.load_rows(data_set)
        name = f"{command}_with_prefsmith"
        measure_without_export(name, create_workload(rows, size.tuning_row_count, setup), {})
        row_count = 3 * size.row_count if command == "score" else size.tuning_row_count
        seconds, kernel_seconds = profile_kernels(name, create_workload(rows, row_count, setup))
        category_seconds = Counter()
        for kernel_name, duration in kernel_seconds.most_common():
            print(f"{duration:.4f} s {kernel_name[:200]}", file=sys.stderr)
            categories = (category for text, category in KERNEL_CATEGORIES.items() if text in kernel_name)
            category_seconds[next(categories, "Other kernels")] += duration
        category_seconds["Idle"] = seconds - kernel_seconds.total()
        print(
            f"{command}, {spec.name}, {data_name}: {row_count:,} rows, {row_count / seconds:.1f} a second\n"
        )
        print_table(
            ["Category", "Time"],
            [[category, f"{duration / seconds:.0%}"] for category, duration in category_seconds.items()],
        )


def profile_kernels(name, workload):
    """Return the seconds that the implementation `name` takes, and the seconds in each GPU kernel."""
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        seconds, _, _ = measure_without_export(name, workload, {})
    kernel_seconds = Counter()
    # The raw events are read directly, because `key_averages` takes longer than the run.
    for event in profiler.profiler.kineto_results.events():
        # Nearly all copies from the host load the model, which is not part of the time.
        if event.device_type() == torch.autograd.DeviceType.CUDA and "HtoD" not in event.name():
            kernel_seconds[event.name()] += event.duration_ns() / 1e9
    return seconds, kernel_seconds


def train_on_long_sequences(inputs):
    spec, setup = inputs.prepare_model(SMALL_MODEL)
    token_count = 256 if inputs.is_miniature else MAX_SEQUENCE_TOKENS
    renderer = PretrainedModelLoader(setup.model).renderer
    rng = random.Random(0)

    def generate_response(prompt):
        """Return a response that makes the conversation `token_count` tokens long, within a few tokens."""
        response = generate_message("assistant", token_count, rng)
        while (
            excess := len(renderer.tokenizer.encode(renderer.apply_template([*prompt, response])))
            - token_count
        ) > 0:
            response["content"] = response["content"][:-excess]
        return [response]

    prompts = [[generate_message("user", 32, rng)] for _ in range(4)]
    rows = [
        {"prompt": prompt, "chosen": generate_response(prompt), "rejected": generate_response(prompt)}
        for prompt in prompts
    ]
    measure_without_export("train_with_prefsmith", create_workload(rows, 1, setup), {})
    seconds, _, peak_gigabytes = measure_without_export(
        "train_with_prefsmith", create_workload(rows, len(rows), setup), {}
    )
    print(
        f"{spec.name}, --tune {spec.tune}, {len(rows)} pairs of {token_count:,}-token conversations: "
        f"{2 * len(rows) * token_count / seconds:,.0f} tokens a second, peak {peak_gigabytes:.1f} GB.\n"
    )


def run_curate(inputs):
    """Time `curate` with its defaults on the demo's generated task, including all loading and saving."""
    spec, setup = inputs.prepare_model(SMALL_MODEL)
    pool_size, gold_size = (100, 40) if inputs.is_miniature else (1000, 200)
    data = generate_dataset(pool_size, gold_size, test_size=gold_size, seed=0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("prefsmith").setLevel(logging.INFO)
    start = perf_counter()
    result = prefsmith.curate(
        data.pool, setup.model, setup.scratch_directory / "workspace", gold=data.gold, test=data.test
    )
    print(
        f"{spec.name}, --tune {result.tune}, {pool_size:,} pool pairs and {gold_size} gold pairs: "
        f"{perf_counter() - start:.0f} s.\n"
    )
