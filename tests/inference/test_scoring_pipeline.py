"""The path that a GPU takes, simulated on a CPU: small parts, and worker processes that encode them."""

import asyncio
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
from support import generate_learnable_pairs, make_assistant_message, make_pair, read_jsonl, write_jsonl

from prefsmith import Pair, PrefsmithError, RewardModel, rank, score
from prefsmith.data.readers import json_files
from prefsmith.inference import ranking, reward_model, row_tasks, scoring
from prefsmith.inference.encoder_pool import EncoderPool, choose_worker_count
from prefsmith.inference.server import encoding
from prefsmith.model.rendering import Renderer

# Has no `__main__` guard. Its worker waits for an encoder until it is stopped.
SCRIPT = """
import time
from prefsmith.inference.encoder_pool import EncoderPool

pool = EncoderPool()
try:
    pool.start_workers(1)
    print(flush=True)
    # A signal that arrives just before a sleep begins is handled only after it.
    for _ in range(600):
        time.sleep(0.1)
except KeyboardInterrupt:
    time.sleep(0.3)
finally:
    pool.stop_workers()
"""


def load_model(directory, worker_count):
    model = RewardModel(directory, dtype="float32", pack_tokens=20, max_tokens=100)
    model.scorer.is_asynchronous = True
    model.encoder_pool.start_workers(worker_count)
    if worker_count:
        model.encoder_pool.first_response.result(120)
    return model


@pytest.fixture(scope="module")
def local_model(tiny_reward_model):
    return load_model(tiny_reward_model, 0)


@pytest.fixture(scope="module")
def pooled_model(tiny_reward_model):
    model = load_model(tiny_reward_model, 2)
    yield model
    model.encoder_pool.stop_workers()


def generate_pairs():
    """Return pairs with scattered shared prompts and duplicates. Indices 9 and 10 cannot be scored."""
    pairs = generate_learnable_pairs(21, prompts=7) * 2
    pairs[9] = make_pair("word " * 200)
    sides = ([make_assistant_message("Yes.") | {"reasoning_content": text}] for text in "ab")
    pairs[10] = Pair(make_pair().prompt, *sides)
    return pairs


def test_parts_preserve_order_ties_and_errors(local_model, monkeypatch):
    groups = [pair.conversations for pair in generate_pairs()]
    progress_updates = []
    results = local_model.score_groups(groups, progress_updates.append)
    assert sum(progress_updates) == len(groups)
    assert results[:9] == results[21:30]
    assert [result.reason for result in results[9:11]] == ["too_long", "template_refused"]
    monkeypatch.setattr(local_model.scorer, "is_asynchronous", False)
    assert results[11:] == [pytest.approx(row, abs=1e-5) for row in local_model.score_groups(groups)[11:]]
    assert local_model.score_groups([]) == []


def test_part_keeps_a_question_together_up_to_the_memory_limit(monkeypatch):
    groups = [make_pair(prompt, "b", "c").conversations for prompt in "aabcdaeaaa"]

    def split_groups():
        return [part.row_indices for part in row_tasks.split_into_parts(groups, [4, 8])]

    assert split_groups() == [[0, 1, 5, 7, 8, 9], [2, 3], [4, 6]]
    monkeypatch.setattr(row_tasks, "_MAX_PART_CHARACTERS", 16)
    assert split_groups() == [[0, 1, 5, 7], [8, 9], [2, 3], [4, 6]]


@pytest.mark.parametrize("command", [score, rank])
def test_workers_do_all_encoding_and_change_no_output(
    command, local_model, pooled_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 2000)
    module = scoring if command is score else ranking
    monkeypatch.setattr(module, "Executor", partial(module.Executor, 1))
    rows = generate_pairs()
    if command is rank:
        rows = [{"prompt": pair.prompt, "responses": [pair.chosen, pair.rejected]} for pair in rows]
    input_path = write_jsonl(tmp_path / "in.jsonl", rows)

    def run_command(model, name):
        settings = {"pairs_output": tmp_path / f"{name}-pairs.jsonl"} if command is rank else {}
        result = command(model, input_path, tmp_path / f"{name}.jsonl", **settings)
        assert result.unscored == {"too_long": 1, "template_refused": 1}
        return [read_jsonl(path) for path in sorted(tmp_path.glob(f"{name}*"))]

    expected_files = run_command(local_model, "local")
    monkeypatch.delattr(Renderer, "tokenize_texts")
    assert run_command(pooled_model, "pooled") == expected_files


def test_pipeline_reads_a_bounded_number_of_batches_ahead(pooled_model):
    batch = partial(iter, [("row", make_pair().conversations)])
    batches = iter([batch] * 100)
    progress_updates = []
    assert next(pooled_model.pipeline.iter_scored_rows(batches, progress_updates.append))[0] == "row"
    # The second chunk is on the device before the caller gets the first.
    assert sum(progress_updates) == 2
    assert 90 < len(list(batches)) < 96


def test_score_method_reports_errors_and_warnings_of_workers(local_model, pooled_model, monkeypatch, caplog):
    monkeypatch.setattr(reward_model, "_CONVERSATIONS_PER_TASK", 4)
    conversations = [pair.prompt + pair.chosen for pair in generate_learnable_pairs(10)]
    expected_rewards = local_model.score(conversations)
    for conversation in conversations:
        conversation[-1]["thought"] = "Hm."
    assert pooled_model.score(conversations) == expected_rewards
    assert caplog.text.count("omits the message field `thought`") == 1
    with pytest.raises(PrefsmithError, match="Conversation 11: it does not end with"):
        pooled_model.score([*conversations, make_pair().prompt])
    unpicklable_rollout = {"prompt": "Why?", "response": "So.", "stream": (item for item in ())}
    assert pooled_model.score([*conversations, unpicklable_rollout])[:10] == pytest.approx(
        expected_rewards, abs=1e-5
    )


def test_server_joins_and_splits_requests_and_fails_only_the_invalid_one(pooled_model, monkeypatch):
    encoder, pool = pooled_model.encoder, pooled_model.encoder_pool
    conversations = [pair.prompt + pair.chosen for pair in generate_learnable_pairs(11)]
    expected_ids = [tokens.tolist() for tokens in encoder.encode_conversations(conversations)]
    prompt = encoder.renderer.apply_template(conversations[2][:1], add_generation_prompt=True)
    requests = [
        (conversations[:1], None, None),
        ([make_pair().prompt], None, None),
        ([expected_ids[1]], None, encoding.parse_text_or_token_ids),
        ([(prompt + conversations[2][1]["content"], prompt)], None, encoding.parse_query_and_prompt),
        (conversations, None, None),
        ([*conversations, make_pair().prompt], None, None),
    ]
    slice_counts = []

    def run_task(function, slices):
        slice_counts.append(len(slices))
        return EncoderPool.run_task(pool, function, slices)

    async def encode_requests():
        with encoding.RequestEncoder(pool) as request_encoder:
            calls = (request_encoder.encode_inputs(*request) for request in requests)
            return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(encoding, "_CONVERSATIONS_PER_TASK", 4)
    monkeypatch.setattr(pool, "run_task", run_task)
    monkeypatch.delattr(Renderer, "tokenize_texts")
    results = asyncio.run(encode_requests())
    assert str(results.pop()).startswith("Conversation 12:")
    assert str(results.pop(1)).startswith("Conversation 1:")
    assert [tokens.tolist() for result in results for tokens, _ in result] == expected_ids[:3] + expected_ids
    assert max(slice_counts) == 4


def test_job_continues_in_process_after_a_worker_is_killed(local_model, tiny_reward_model, caplog):
    groups = [pair.conversations for pair in generate_pairs()]
    model = load_model(tiny_reward_model, 1)
    (worker_pid,) = model.encoder_pool.map_tasks(lambda encoder: os.getpid(), [()])
    os.kill(worker_pid, signal.SIGKILL)
    assert model.score_groups(groups) == local_model.score_groups(groups)
    assert caplog.text.count("Continuing without workers") == 1


def test_workers_are_used_only_with_a_gpu_and_a_spare_core(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 12)
    assert [choose_worker_count(gpu_count) for gpu_count in (0, 1, 2)] == [0, 8, 11]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert choose_worker_count(8) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_or_killed_script(signal_number, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "script.py"]
    with psutil.Popen(command, start_new_session=True, env=environment, **pipes) as process:
        process.stdout.readline()
        assert process.children()
        # A terminal sends Ctrl-C to every process of the group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        # Each child holds the pipes open until it exits.
        _, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr
