"""Shared fixtures, the Hypothesis profile, and the marking of slow tests."""

import gc
import logging
import os
import re
import signal
from pathlib import Path

import torch

# Without a GPU, Triton runs its kernels in NumPy.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings
from support import save_tiny_model

# A shell's background job ignores SIGINT, and so would its children. Several tests send that signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Patterns of the node ids that only `make test-all` runs.
SLOW = (
    r"test_crash_safety\.py.*\[(curate|train|head|eval)\]",
    r"real_judge_at_chance_changes_no_label_in_two_rounds",
    r"two_process_training_matches_single_process\[(lora|adafactor)\]",
    r"killed_run_resumes_to_same_weights_as_uninterrupted_run\[lora\]",
    r"bfloat16_error_is_comparable_to_transformers\[(gemma3_text|mistral)-cpu",
    r"always_kills_its_worker_ends_on_ray",
    r"test_gpu_benchmark_",
    r"sharded_training_in_bfloat16",
    r"one_prompt_on_two_ranks_are_ranked_together",
    r"without_a_chat_template\[(distilbert/distilgpt2-(full|lora)|.*MiniLM-L6-v2-lora)\]",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Start the longest test file first, and mark the tests that match `SLOW`."""
    items.sort(key=lambda item: item.path.name != "test_demo.py")
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _freeze_garbage_collector():
    """Each training run collects garbage. Freezing keeps it from scanning all imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), head=False)


@pytest.fixture(scope="session")
def tiny_reward_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("PREFSMITH_TEST_DATA"):
        pytest.skip("PREFSMITH_TEST_DATA does not name a directory of public data sets")
    return Path(os.environ["PREFSMITH_TEST_DATA"])


@pytest.fixture
def short_retry_delays(monkeypatch):
    monkeypatch.setattr("prefsmith.core.retries.RETRY_DELAYS_SECONDS", (0.001,) * 10)


@pytest.fixture
def deterministic_gpu():
    """Make training on a GPU reproducible bit for bit. On a CPU it must be so without this setting."""
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _reset_logger():
    """Remove the CLI's log handler, whose stream is closed at the end of the test."""
    yield
    logger = logging.getLogger("prefsmith")
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
