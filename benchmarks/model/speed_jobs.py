"""The parts of the speed benchmark that need torch. The driver runs each in a new process."""

import gc
import json
import math
import resource
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import batched
from pathlib import Path
from time import perf_counter

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import prefsmith
from benchmarks.common import describe_machine
from benchmarks.model import baselines
from benchmarks.model.baselines import DEVICE, LEARNING_RATE, PAIRS_PER_BATCH
from benchmarks.model.workload import RANDOM_SHAPES, to_conversations
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.evaluation.benchmarks.pairs import METRIC
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import Question
from prefsmith.evaluation.scoring import score_benchmarks
from prefsmith.inference.reward_backends import LocalRewardBackend
from prefsmith.model.hardware import choose_device, choose_dtype
from prefsmith.model.packing import Pack
from prefsmith.model.pretrained import PretrainedModelLoader


def describe_environment():
    return describe_machine("trl")


def is_gpu_available():
    return DEVICE == "cuda"


def save_reward_model(model_name, random_model_type, dtype_name, output_directory):
    """Save a reward model with a random head. Return its dtype's name, with "auto" resolved."""
    model_loader = PretrainedModelLoader(model_name)
    dtype = choose_dtype(dtype_name, choose_device("auto"))
    tokenizer = model_loader.renderer.tokenizer
    if random_model_type:
        save_random_model(
            random_model_type, RANDOM_SHAPES[random_model_type], tokenizer, dtype, output_directory
        )
    else:
        model_loader.load_classifier("float32", head_seed=0).to(dtype).save_pretrained(output_directory)
        tokenizer.save_pretrained(output_directory)
    return str(dtype).removeprefix("torch.")


def save_random_model(model_type, shape, tokenizer, dtype, output_directory):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, num_labels=1, pad_token_id=tokenizer.pad_token_id, **shape)
    with torch.device(DEVICE):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=dtype)
    classifier.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def score_with_prefsmith(workload):
    command = prefsmith.rank if "responses" in workload.read_rows()[0] else prefsmith.score
    output = workload.scratch_directory / "out.jsonl"
    result = command(workload.model, workload.data, output, dtype=workload.dtype)
    rewards = []
    for row in map(json.loads, result.output.read_bytes().splitlines()):
        rewards += row.get("scores") or (row["score_chosen"], row["score_rejected"])
    return result.score_seconds, rewards


def evaluate_with_prefsmith(workload):
    questions = [Question(**row, subset="all") for row in workload.read_rows()]
    benchmark = Benchmark("sample", "sample", questions, METRIC, [], [])
    backend = LocalRewardBackend(workload.model, EvalSettings(dtype=workload.dtype))
    with tempfile.TemporaryDirectory() as directory:
        output = score_benchmarks(backend, [benchmark], Path(directory))
    return output.compute_seconds, [reward for row in output.rewards[0].original for reward in row]


def train_with_prefsmith(workload):
    result = prefsmith.train(
        workload.data,
        workload.model,
        workload.scratch_directory / "out",
        dtype=workload.dtype,
        tune=workload.tune,
        batch_size=PAIRS_PER_BATCH,
        learning_rate=LEARNING_RATE,
        validation_share=0,
    )
    return result.train_seconds, None


IMPLEMENTATIONS = {
    function.__name__: function
    for function in (
        score_with_prefsmith,
        evaluate_with_prefsmith,
        train_with_prefsmith,
        baselines.score_with_transformers,
        baselines.score_packed,
        baselines.train_packed,
        baselines.train_with_trl,
    )
}


def measure_implementation(name, workload, settings):
    """Return the seconds, the rewards, and the peak gigabytes on the device that was used."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with redirect_stdout(sys.stderr):
        seconds, rewards = IMPLEMENTATIONS[name](workload, **settings)
    if DEVICE == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    peak_gigabytes = peak_bytes / 2**30
    print(f"{name} {settings}: {seconds:.2f} s, {peak_gigabytes:.1f} GB", file=sys.stderr, flush=True)
    return seconds, rewards, peak_gigabytes


def rank_settings(name, workload, candidates):
    """Return the `candidates` for the settings of implementation `name`, fastest first."""

    def measure_seconds(settings):
        try:
            return measure_implementation(name, workload, settings)[0]
        except torch.OutOfMemoryError:
            return math.inf

    if len(candidates) == 1:
        return candidates
    # The first pass on a GPU loads its kernels, which must not count against a candidate.
    if DEVICE == "cuda":
        measure_seconds(candidates[0])
    return sorted(candidates, key=measure_seconds)


def compute_flops_utilization(workload, seconds, is_training):
    """Return the FLOP rate of prefsmith's layers as a fraction of the peak. A shared token counts once."""
    model_loader = PretrainedModelLoader(workload.model)
    conversations = to_conversations(workload.read_rows())
    sequences = model_loader.renderer.encode_conversations([(messages, None) for messages in conversations])
    batch_size = 2 * PAIRS_PER_BATCH if is_training else len(sequences)
    token_count = sum(len(Pack.from_sequences(batch).token_ids) for batch in batched(sequences, batch_size))
    with torch.device("meta"):
        layers = AutoModelForSequenceClassification.from_config(model_loader.config).base_model.layers
    # The last layer is omitted, because it runs at only a few positions.
    # A token uses only some of the experts, whose weights are the only ones with three dimensions.
    config = model_loader.config
    active_fraction = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    parameter_count = sum(
        parameter.numel() * (active_fraction if parameter.ndim == 3 else 1)
        for parameter in layers[:-1].parameters()
    )
    flop_count = (6 if is_training else 2) * parameter_count * token_count
    # The second limit applies only to miniature models.
    matrix_size = min(8192 if DEVICE == "cuda" else 2048, 16 * model_loader.config.hidden_size)
    peak_flops = measure_peak_flops(getattr(torch, workload.dtype), matrix_size)
    print(f"{token_count:,} tokens; the peak is {peak_flops / 1e12:.3g} TFLOP/s", file=sys.stderr)
    return flop_count / seconds / peak_flops


def measure_peak_flops(dtype, size):
    """Return the FLOP rate of multiplying two square matrices of `size` rows."""
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)

    def time_multiplication():
        start = perf_counter()
        products = [torch.nn.functional.linear(matrix, matrix) for _ in range(4)]
        products[-1][0, 0].item()  # Waits for the device.
        return (perf_counter() - start) / len(products)

    return 2 * size**3 / min(time_multiplication() for _ in range(5))
