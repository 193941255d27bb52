"""A pool of many shards, mostly not in memory: incremental updates, interruptions and Ray."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest
from support import (
    PREFSMITH,
    generate_learnable_pairs,
    make_assistant_message,
    make_pair,
    run_cli,
    run_cli_process,
    write_jsonl,
)

from prefsmith import PrefsmithError, curate, read_pairs
from prefsmith.core.executors.process_pool import Executor
from prefsmith.curation.decisions import writer
from prefsmith.curation.evidence.model_tasks import FilterFeatureTask
from prefsmith.curation.pool import shards
from prefsmith.curation.pool.row_metadata import CategoryEncoder

TRUE_PAIRS = generate_learnable_pairs(500, prompts=250)
GOLD = generate_learnable_pairs(100, seed=1)
POOL = [
    pair.flipped() if random.Random(index).random() < 0.25 else pair for index, pair in enumerate(TRUE_PAIRS)
]
TOOL_CALL = make_assistant_message("") | {
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]
}
EDGE_CASES = [
    POOL[0],
    POOL[1].flipped(),
    make_pair("word " * 2000),
    replace(
        POOL[2], prompt=[*POOL[2].prompt, TOOL_CALL, {"role": "tool", "content": "3"}], id="", weight=2.0
    ),
]
SETTINGS = {"tune": "head", "dtype": "float32", "folds": 3, "filter_pairs": 150, "train_pairs": 150}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
# Ray's head node queries cloud metadata addresses, unless its home directory has a cluster config file.
CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster
cluster, node = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
cluster.add_node(**node, gcs_server_port=int(sys.argv[1]), include_dashboard=False)
cluster.add_node(**node)
print("ready", flush=True)
sys.stdin.read()
"""


def require_ray():
    if not find_spec("ray"):
        pytest.skip("Ray has no build for this Python")


def read_decision_rows(workspace):
    return pq.read_table(workspace / "decisions").to_pylist()


def assert_same_decisions(workspace, expected_workspace):
    for row, expected in zip(
        read_decision_rows(workspace), read_decision_rows(expected_workspace), strict=True
    ):
        assert all(row[name] == expected[name] for name in ("id", "decision", "reason", "file", "row"))
        assert row["p_right"] == pytest.approx(expected["p_right"], abs=0.01)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_base):
    directory = tmp_path_factory.mktemp("shards")
    files = [
        write_jsonl(directory / f"{index}.jsonl", POOL[100 * index : 100 * (index + 1)]) for index in range(5)
    ]
    files.append(write_jsonl(directory / "odd.jsonl", EDGE_CASES))
    gold = write_jsonl(directory / "gold.jsonl", GOLD)
    result = curate(files, tiny_base, directory / "workspace", gold=gold, workers=2, **SETTINGS)
    command = [*PREFSMITH, "curate", *files, "--gold", gold, "--model", tiny_base, *FLAGS]
    return SimpleNamespace(
        result=result, workspace=directory / "workspace", files=files, gold=gold, command=command
    )


@pytest.fixture
def workspace(finished_run, tmp_path):
    return shutil.copytree(finished_run.workspace, tmp_path / "workspace")


def test_duplicates_are_merged_across_shards(finished_run):
    rows = read_decision_rows(finished_run.workspace)
    assert len(list(finished_run.result.decisions.glob("*.parquet"))) == 6 and len(rows) == 504
    assert [rows[index]["reason"] for index in (1, 500, 501, 502)] == ["tie", "duplicate", "vote", "too_long"]
    assert rows[500]["detail"] == f"it repeats {rows[0]['file']}, row 1"
    curated = {pair.id: pair for pair in read_pairs(finished_run.result.curated)}
    assert pq.read_table(finished_run.result.curated).num_rows == len(curated)
    is_correct = [curated[pair.id].winner == pair.winner for pair in TRUE_PAIRS if pair.id in curated]
    assert len(is_correct) > 250 and sum(is_correct) / len(is_correct) > 0.88
    assert (
        finished_run.result.trained_on["curated"] == 150
        and "raise --train-pairs" in finished_run.result.status.next_step
    )


def test_shard_reward_differences_match_in_memory_values(finished_run, workspace, monkeypatch):
    result = curate(workspace, filter_pairs=1000, workers=1)
    assert not [step for step in result.steps_run if step.startswith("filters/gold")]
    differences = [
        [row["gold_model_gap"] for row in read_decision_rows(path)]
        for path in (workspace, finished_run.workspace)
    ]
    assert differences[0] == pytest.approx(differences[1], abs=0.02)


def test_added_inputs_compute_only_new_shards(workspace, tmp_path, monkeypatch):
    shard_writes, featurized_indices = [], []
    write_shard = shards.ShardWriter.__call__
    compute_features = FilterFeatureTask.__call__
    monkeypatch.setattr(
        shards.ShardWriter, "__call__", lambda *arguments: shard_writes.append(1) or write_shard(*arguments)
    )
    monkeypatch.setattr(
        FilterFeatureTask,
        "__call__",
        lambda *arguments: featurized_indices.extend(arguments[2]) or compute_features(*arguments),
    )
    added_pool = write_jsonl(tmp_path / "more.jsonl", generate_learnable_pairs(40, seed=3))
    result = run_cli("curate", workspace, "--add-pool", added_pool, "--workers", 1, "--json").json
    assert (len(shard_writes), len(featurized_indices), result["pool"]["read"]) == (1, 40, 544)
    assert not [step for step in result["steps_run"] if step.startswith("filters")]
    result = curate(workspace, add_gold=generate_learnable_pairs(40, seed=4))
    assert (len(shard_writes), len(featurized_indices), result.gold_pairs) == (1, 40, 105)
    assert "filters/gold-0" in result.steps_run and len(list(workspace.glob("measures/filter-*"))) == 2


def test_new_features_version_invalidates_stored_shard_features(workspace, monkeypatch):
    monkeypatch.setattr("prefsmith.training.feature_cache._FEATURES_VERSIONS", {"llama": 2})
    curate(workspace, workers=1)
    assert len(list(workspace.glob("measures/features-*"))) == 2


def test_moved_workspace_accepts_additions_with_missing_inputs(tmp_path, tiny_base, monkeypatch):
    def assert_rows_name_their_files(workspace):
        locations = [(row["file"], row["row"], row["id"]) for row in read_decision_rows(workspace)[:200]]
        assert locations == [
            (str(pool[index // 100]), index % 100 + 1, POOL[index].id) for index in range(200)
        ]

    # The two files share a shard, which is split when one is missing and the other is read again.
    monkeypatch.setattr(shards, "_MIN_SMALL_FILE_COUNT", 2)
    monkeypatch.setattr(shards, "_MEAN_FILES_PER_SHARD", 2**64)
    pool = [
        write_jsonl(tmp_path / "gone.jsonl", POOL[:100]),
        write_jsonl(tmp_path / "here.jsonl", POOL[100:200]),
    ]
    curate(pool, tiny_base, tmp_path / "old", gold=[*GOLD[:80], replace(POOL[5], status="tie")], **SETTINGS)
    assert len(list((tmp_path / "old/decisions").glob("*.parquet"))) == 1
    assert_rows_name_their_files(tmp_path / "old")
    pool[0].unlink()
    workspace = (tmp_path / "old").rename(tmp_path / "new")
    assert curate(workspace).steps_run == []
    result = curate(workspace, add_pool=POOL[200:250], add_gold=GOLD[80:])
    assert result.pool.read == 250 and result.gold_pairs + result.test.pairs == 100
    assert_rows_name_their_files(workspace)
    assert result.gold_dropped == {"tie": 1} and curate(workspace).steps_run == []


def test_pool_with_no_readable_pair_is_rejected(tmp_path, tiny_base):
    pool = [make_pair(f"{index} " + "word " * 2000) for index in range(30)]
    with pytest.raises(PrefsmithError, match="30 too_long"):
        curate(pool, tiny_base, tmp_path / "workspace", gold=GOLD, **SETTINGS)


def test_category_encoder_limits_code_count():
    encoder = CategoryEncoder()
    assert (
        max(encoder.encode_name(str(index)) for index in range(5000)) == 1000
        and encoder.encode_name("7") == 7
    )


def test_interrupted_run_reuses_finished_shards(finished_run, tmp_path, tiny_base, monkeypatch):
    calls = []

    def raise_on_third_call(task_class):
        def call_task(*arguments, original=task_class.__call__):
            calls.append(task_class)
            if calls.count(task_class) == 3:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(task_class, "__call__", call_task)

    task_classes = shards.ShardWriter, FilterFeatureTask, writer._DecisionWriter, writer._CuratedWriter
    for task_class in task_classes:
        raise_on_third_call(task_class)
    for _ in range(len(task_classes) + 1):
        with suppress(KeyboardInterrupt):
            result = curate(
                finished_run.files, tiny_base, tmp_path / "out", gold=finished_run.gold, workers=1, **SETTINGS
            )
    shard_file_count = len(list(result.curated.glob("*.parquet"))) - 1
    assert [calls.count(task_class) for task_class in task_classes] == [7, 7, 7, shard_file_count + 1]
    assert read_decision_rows(tmp_path / "out") == read_decision_rows(finished_run.workspace)


@pytest.fixture
def cluster(tmp_path):
    require_ray()
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    ray_environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HOME": str(tmp_path),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(
        [sys.executable, "-c", CLUSTER_SCRIPT, str(port)], env=os.environ | ray_environment, **pipes
    ) as head:
        try:
            assert "ready\n" in head.stdout
            yield SimpleNamespace(address=f"127.0.0.1:{port}", head=head, env=os.environ | ray_environment)
        finally:
            for process in (*head.children(recursive=True), head):
                with suppress(psutil.Error):
                    process.kill()


def test_ray_matches_local_decisions_after_worker_is_killed(finished_run, cluster, tmp_path):
    killed, hosts = None, set()
    command = [*finished_run.command, "-o", tmp_path / "out", "--ray", cluster.address]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, env=cluster.env, stderr=log) as run:
        while not killed and run.poll() is None:
            time.sleep(0.1)
            for process in cluster.head.children(recursive=True):
                with suppress(psutil.Error):
                    if not killed and "_TaskRunner)).submit" in " ".join(process.cmdline()):
                        process.kill()
                        killed = process
        for process in cluster.head.children(recursive=True):
            with suppress(psutil.Error):
                hosts |= {
                    address.ip
                    for connection in process.net_connections()
                    for address in (connection.laddr, connection.raddr)
                    if address
                }
    assert run.returncode == 0 and killed, (tmp_path / "log").read_text()
    assert {host.removeprefix("::ffff:") for host in hosts} <= {"127.0.0.1", "::1"}
    assert_same_decisions(tmp_path / "out", finished_run.workspace)

    files = [tmp_path / name for name in ("ray.jsonl", "local.jsonl")]
    ray_result = run_cli_process(
        "clean", *finished_run.files, "-o", files[0], "--ray", cluster.address, "--json", env=cluster.env
    )
    assert (
        ray_result.json["dropped"]
        == run_cli("clean", *finished_run.files, "-o", files[1], "--json").json["dropped"]
    )
    assert files[0].read_bytes() == files[1].read_bytes()


def test_killed_worker_raises_actionable_error():
    with Executor(2) as executor, pytest.raises(PrefsmithError, match="fewer --workers"):
        list(executor.map_tasks(os._exit, [(1,)] * 8))


@pytest.mark.parametrize("method", ["map_tasks", "map_with_model"])
def test_task_that_always_kills_its_worker_ends_on_ray(cluster, tmp_path, method):
    program = f"""
import os
from prefsmith.core.executors import ray_data
ray_data._MAX_TASK_RETRIES = 1
with ray_data.RayExecutor({cluster.address!r}, 1, {str(tmp_path)!r}) as executor:
    list(executor.{method}(os._exit, [(1,)]))
"""
    run = subprocess.run(
        [sys.executable, "-c", program], env=cluster.env, capture_output=True, text=True, timeout=300
    )
    assert "PrefsmithError: A worker was killed" in run.stderr


def test_ray_option_requires_running_cluster(workspace):
    require_ray()
    assert "running cluster" in run_cli("curate", workspace, "--ray", "local").error
