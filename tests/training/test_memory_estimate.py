"""The memory estimate, and the rejection of jobs that cannot fit."""

import math
import re

import pytest
import torch
from support import build_word_tokenizer, generate_learnable_pairs, needs_gpu, save_tiny_model
from torch.profiler import ProfilerActivity, profile
from transformers import Qwen3Config

from prefsmith import PrefsmithError, curate, train
from prefsmith.core.memory_limit import get_host_memory_limit
from prefsmith.core.settings.training import TrainSettings
from prefsmith.data.row import Row
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training import memory_estimate
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import to_examples
from prefsmith.training.memory_estimate import ModelSize, check_training_memory, estimate_training_bytes
from prefsmith.training.trainer import train_backbone

PAIRS = generate_learnable_pairs(40)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """The config of Qwen3-8B, without weights."""
    directory = tmp_path_factory.mktemp("large")
    shape = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(dtype="bfloat16", **shape).save_pretrained(directory)
    build_word_tokenizer().save_pretrained(directory)
    return directory


def simulate_gpu(monkeypatch, free_bytes):
    monkeypatch.setattr(memory_estimate, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(memory_estimate, "get_free_memory", lambda _: free_bytes)
    monkeypatch.setattr(memory_estimate, "get_host_memory_limit", lambda: 128e9)


@pytest.mark.parametrize(
    ("free_bytes", "expected_alternatives"),
    [
        (84e9, ["--shard under torchrun with 2 GPUs", "--optimizer adafactor", "--tune lora", "--tune head"]),
        (24e9, ["--shard under torchrun with 7 GPUs", "--tune lora", "--tune head"]),
        (3e9, []),
    ],
)
def test_rejection_lists_the_alternatives_that_fit(
    large_model, monkeypatch, free_bytes, expected_alternatives
):
    simulate_gpu(monkeypatch, free_bytes)
    # 16 bytes for each of 7.57 billion parameters.
    with pytest.raises(PrefsmithError, match=r"7\.57B parameters\) needs at least 121\.1 GB") as error:
        check_training_memory(PretrainedModelLoader(large_model), TrainSettings(dtype="bfloat16"), 1)
    assert re.findall(r"(--[\w ]+) \([\d.]+ GB", str(error.value)) == expected_alternatives


@pytest.mark.parametrize(
    ("settings", "world_size"), [({"shard": True}, 2), ({"optimizer": "adafactor"}, 1), ({"tune": "lora"}, 1)]
)
def test_suggested_alternatives_are_accepted(large_model, monkeypatch, settings, world_size):
    simulate_gpu(monkeypatch, 84e9)
    settings = TrainSettings(dtype="bfloat16", **settings)
    check_training_memory(PretrainedModelLoader(large_model), settings, world_size)


def test_train_and_curate_reject_a_job_before_other_work(tmp_path, large_model, monkeypatch):
    monkeypatch.setattr(memory_estimate, "get_host_memory_limit", lambda: 64e9)
    with pytest.raises(PrefsmithError, match=r"^--tune full .* 64\.0 GB is available on cpu.* --tune lora"):
        train(PAIRS, large_model, tmp_path / "model", device="cpu")
    with pytest.raises(PrefsmithError, match=r"^--filter-tune full .* --filter-tune head"):
        curate(PAIRS, large_model, tmp_path / "run", gold=PAIRS, device="cpu", filter_tune="full")
    assert not (tmp_path / "model").exists() and not (tmp_path / "run" / "inputs").exists()
    monkeypatch.setattr(memory_estimate, "get_host_memory_limit", lambda: 24e9)
    with pytest.raises(PrefsmithError, match=r"Exporting .* 30\.3 GB of host memory.* full needs 121"):
        train(PAIRS, large_model, tmp_path / "model")
    with pytest.raises(PrefsmithError, match=r"Exporting .* 30\.3 GB of host memory"):
        train(PAIRS, large_model, tmp_path / "model", tune="head")


def measure_peak_tensor_bytes(device, function):
    if device == "cuda":
        function()  # The first run allocates the libraries' workspaces.
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(
        torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("overrides", [{}, {"optimizer": "adafactor"}, {"tune": "lora"}], ids=str)
def test_estimate_is_close_below_the_measured_peak(tmp_path, device, overrides):
    shape = {"hidden_size": 256, "intermediate_size": 2048, "head_dim": 64}
    directory = save_tiny_model(tmp_path / "base", tokenizer=build_word_tokenizer(), **shape)
    settings = TrainSettings(device=device, dtype="float32", batch_size=2, **overrides)
    model_loader = PretrainedModelLoader(directory, settings)
    examples = list(to_examples([Row("", 1, pair) for pair in PAIRS[:4]], model_loader.renderer, print))
    size = ModelSize.from_model_loader(model_loader)
    peak_bytes = measure_peak_tensor_bytes(
        device, lambda: train_backbone(model_loader, examples, [], settings, tmp_path, DistributedContext())
    )
    assert 0.7 * peak_bytes < estimate_training_bytes(size, settings.tune, settings, 1) <= peak_bytes


@pytest.mark.parametrize(
    ("cgroup_entry", "limit_files", "expected_bytes"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "max"}, 8192),
        ("4:memory:/docker/id\n3:cpu:/", {"memory/memory.limit_in_bytes": "2048"}, 2048),
    ],
)
def test_host_memory_limit_is_the_lowest_limit_plus_swap(tmp_path, cgroup_entry, limit_files, expected_bytes):
    assert get_host_memory_limit(tmp_path) == math.inf
    files = {"proc/meminfo": "MemTotal:    8 kB\nSwapTotal:   1 kB", "proc/self/cgroup": cgroup_entry}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_host_memory_limit(tmp_path) == expected_bytes + 1024
