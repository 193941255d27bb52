"""Backward compatibility with the workspace of each format version that `make_fixture.py` generated."""

import json
import socket
import sqlite3
import tarfile
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
from annotation_client import Client, read_checked_cards
from mock_judges import PERFECT_JUDGE, serve_judge
from mock_reward_server import serve_rewards

import prefsmith
from prefsmith.workspace.label_store import LabelStore

ARCHIVE_PATHS = sorted(Path(__file__).parent.glob("workspace-*.tar.xz"))

# The steps whose cache keys changed on purpose after the fixture's release. Each costs upgrading users
# a recomputation, so add one only if its stored result is wrong.
INVALIDATED_STEPS = {
    # The readers changed.
    *("inputs/gold", "inputs/test", "inputs/pool"),
    # The decision rule and the columns of `curated/` changed.
    *("decisions", "curated"),
    # Exported models now include `trained_pairs.*.npy`, a model card and `training.json`.
    *("model", "baselines/raw_plus_gold", "baselines/gold_only"),
    *("tests/curated", "tests/raw_plus_gold", "tests/gold_only"),
}
# These shard results in `measures/` need no model pass.
# Their keys include the reader version or the near-duplicate groups.
INVALIDATED_MEASURE_KINDS = {"scores", "filter"}
# The fixture's release did not store these.
NEW_STEPS = {"training_set", "baselines/curated_hard", "tests/curated_hard"}
NEW_MEASURE_KINDS = {"containment", "sketches"}
# Each client sends these to identify the model behind a reward server's URL.
PROBE_REQUEST_COUNT = 3
TEST_PAIR_COUNT = 20


@pytest.fixture(params=ARCHIVE_PATHS, ids=lambda path: path.name.partition(".")[0])
def workspace(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


@pytest.fixture
def expected(workspace):
    return read_json(workspace.parent / "expected.json")


@pytest.fixture
def judge(expected, monkeypatch):
    with serve_judge(PERFECT_JUDGE) as server:
        patch_server_port(monkeypatch, expected["judge_url"], server.url)
        yield server


@pytest.fixture
def reward_server(expected, monkeypatch):
    with serve_rewards({}) as server:
        patch_server_port(monkeypatch, expected["reward_server_url"], server.url)
        yield server


def patch_server_port(monkeypatch, stored_url, server_url):
    """Connect to `server_url` instead of `stored_url`, which is in cache keys but may be a port in use."""
    ports = {urlsplit(stored_url).port: urlsplit(server_url).port}
    get_address_info = socket.getaddrinfo

    def get_redirected_address_info(host, port, *args, **kwargs):
        return get_address_info(host, ports.get(port, port), *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", get_redirected_address_info)


def resume_job(workspace, **settings):
    return prefsmith.curate(workspace, workspace.parent / "base", **settings)


def read_json(path):
    return json.loads(path.read_bytes())


def read_tables(database_path):
    """Return the rows of each nonempty table in the SQLite file, as dictionaries in primary key order."""
    with closing(sqlite3.connect(database_path)) as database:
        database.row_factory = sqlite3.Row
        names = [
            row["name"] for row in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")
        ]
        tables = {
            name: list(map(dict, database.execute(f"SELECT * FROM {name} ORDER BY 1"))) for name in names
        }
        return {name: rows for name, rows in tables.items() if rows}


def delete_opinions(database_path):
    """Empty the per-pair cache, so that every request key is computed and looked up in the table `calls`."""
    with closing(sqlite3.connect(database_path)) as database, database:
        assert database.execute("DELETE FROM opinions").rowcount > 0


def get_modification_times(directory):
    return {
        path.relative_to(directory).as_posix(): path.stat().st_mtime_ns
        for path in directory.rglob("*")
        if path.is_file()
    }


def read_measures(workspace, kind):
    """Return the values by row index of each measure of `kind`. The fixture's pool has one shard."""
    measures = []
    for path in workspace.glob(f"measures/{kind}-*/*/*.npz"):
        with np.load(path) as arrays:
            assert not arrays["faults"].any() and json.loads(arrays["notes"].tobytes())
            measures.append(dict(zip(arrays["places"].tolist(), arrays["values"].tolist(), strict=True)))
    return measures


def test_status_outputs_and_model_are_readable(workspace, expected):
    status = prefsmith.status(workspace)
    assert status.finished and [round_status.selected for round_status in status.rounds] == [0, 22]
    assert status.labels == {"imported": 60, "people": 8, "silver": 14, "discarded": 0, "abstained": 0}
    assert [spending.calls > 28 for spending in status.spent.values()] == [True]
    assert len(status.test_accuracy) == 3
    assert pq.read_table(workspace / "decisions").num_rows == 120
    assert len(list(prefsmith.read_pairs(workspace / "curated"))) > 68
    assert prefsmith.budget(workspace, total=1000).cost <= 1000
    model = prefsmith.RewardModel(workspace / "model", dtype="float32")
    assert model.score_responses("Why?", ["So.", "No."]) == pytest.approx(expected["rewards"], abs=1e-4)


def test_every_label_is_read_with_all_columns(workspace):
    rows = read_tables(workspace / "labels.sqlite")["labels"]
    for row in rows:
        del row["number"], row["labelled_at"]  # SQLite generates these two.
        row["details"] = json.loads(row["details"])
    with LabelStore.open(workspace) as store:
        assert len(rows) == 82 and list(map(asdict, store.list_labels())) == rows


def test_decision_cards_show_every_signal_and_the_label_origin(workspace, expected):
    cards = read_checked_cards(workspace)
    assert Counter((card["group"], card["labelled_by"]) for card in cards) == {
        **{("keep", "pool"): 58, ("keep", "judges"): 6, ("flip", "pool"): 25},
        **{("gold", "pool"): 7, ("gold", None): 1, ("drop", None): 23},
    }
    signal_names = {
        signal["name"] for card in cards if card["evidence"] for signal in card["evidence"]["signals"]
    }
    external_names = {"score_chosen,score_rejected", expected["reward_server_url"]}
    assert signal_names == {"gold model", "best model", "judges", *external_names}
    assert not any(card["pending"] for card in cards)


def test_annotator_token_remains_valid(workspace, expected):
    app = prefsmith.annotate(workspace, port=0, overlap=1)
    with app, Client(f"{app.url}#{expected['token']}") as annotator:
        assert annotator.post_exchange()["pairs"]


@pytest.mark.parametrize("has_input_files", [False, True])
def test_resume_recomputes_only_invalidated_results(workspace, judge, reward_server, has_input_files):
    inputs = {role: workspace.parent / f"{role}.jsonl" for role in ("pool", "gold", "test")}
    tables = {name: read_tables(workspace / name) for name in ("labels.sqlite", "replies.sqlite")}
    measures = {kind: read_measures(workspace, kind) for kind in ("features", "filter", "scores", "model")}
    assert [len(stored_measures) for stored_measures in measures.values()] == [1, 2, 1, 1]
    stored_times = get_modification_times(workspace / "measures")
    feature_cache_times = get_modification_times(workspace / "features")
    baseline_record_path = workspace / "baselines/gold_only/.step.json"
    baseline_inputs = read_json(baseline_record_path)["inputs"]

    if has_input_files:
        settings = read_json(workspace / "workspace.json")["job"]["settings"]
        result = prefsmith.curate(**inputs, model=workspace.parent / "base", output=workspace, **settings)
    else:
        result = resume_job(workspace)

    (untouched_step,) = (name for name in result.steps_run if name.startswith("tests/untouched-"))
    assert result.finished and set(result.steps_run) == INVALIDATED_STEPS | NEW_STEPS | {untouched_step}
    # The baseline's key gained the versions of the model's files, and must not differ otherwise.
    assert read_json(baseline_record_path)["inputs"][:-1] == baseline_inputs
    # The server scores only the test split, as an untouched baseline.
    assert len(reward_server.scored_responses) == 3 * PROBE_REQUEST_COUNT + 2 * TEST_PAIR_COUNT
    assert not judge.calls
    reward_server.scored_responses.clear()
    assert {name: read_tables(workspace / name) for name in tables} == tables
    assert get_modification_times(workspace / "features") == feature_cache_times
    measure_times = get_modification_times(workspace / "measures")
    changed_kinds = {name.partition("-")[0] for name, _ in stored_times.items() - measure_times.items()}
    assert changed_kinds == INVALIDATED_MEASURE_KINDS
    added_kinds = {name.partition("-")[0] for name in measure_times.keys() - stored_times.keys()}
    # `test_resume_reuses_stored_shard_features` covers "features".
    assert added_kinds - {"features"} == INVALIDATED_MEASURE_KINDS | NEW_MEASURE_KINDS
    for kind in INVALIDATED_MEASURE_KINDS:
        recomputed_measures = read_measures(workspace, kind)
        for values in measures[kind]:
            assert pytest.approx(values, abs=1e-4) in recomputed_measures
    format_version = read_json(workspace / "workspace.json")["format_version"]
    assert Path(__file__).with_name(f"workspace-{format_version}.tar.xz") in ARCHIVE_PATHS

    assert prefsmith.curate(workspace).steps_run == []
    assert not judge.calls and len(reward_server.scored_responses) == 2 * PROBE_REQUEST_COUNT
    assert get_modification_times(workspace / "measures") == measure_times


def test_stored_result_joins_history_before_it_is_replaced(workspace, judge, reward_server):
    stored = read_json(workspace / "results.json")
    result = resume_job(workspace, keep_precision=0.8)
    (earlier,) = result.earlier_runs
    assert (
        asdict(earlier.pool) == stored["pool"] and asdict(earlier)["accuracy"] == stored["test"]["accuracy"]
    )
    assert asdict(earlier.changes["keep_precision"]) == {"earlier": 0.92, "current": 0.8}
    assert (earlier.shared_test_pairs, earlier.test_changed) == (TEST_PAIR_COUNT, False)
    accuracy_gain = result.test.accuracy["curated"].value - earlier.accuracy["curated"].value
    assert earlier.gain.value == pytest.approx(accuracy_gain)


def test_resume_reuses_stored_shard_features(workspace, judge, reward_server):
    stored_times = {path: path.stat().st_mtime_ns for path in workspace.glob("measures/features-*/*/*")}
    resume_job(workspace)
    new_times = {path: path.stat().st_mtime_ns for path in workspace.glob("measures/features-*/*/*")}
    assert new_times == stored_times


def test_new_decisions_reuse_stored_replies(workspace, judge, reward_server):
    tables = read_tables(workspace / "replies.sqlite")
    delete_opinions(workspace / "replies.sqlite")
    result = resume_job(workspace, keep_precision=0.8)
    assert result.finished and "decisions" in result.steps_run
    assert len(judge.calls) == 0
    new_tables = read_tables(workspace / "replies.sqlite")
    assert new_tables["calls"] == tables["calls"]
    # 30 gold pairs that measure the judge, 14 pairs from round 1, and 30 from stage 2.
    assert len(new_tables["opinions"]) == 74
    assert [row for row in new_tables["opinions"] if row not in tables["opinions"]] == []


def test_judge_command_reuses_stored_checks_and_bare_verdicts(workspace, expected, judge):
    output_path = workspace.parent / "judged.jsonl"
    replies_path = workspace.parent / "judged.jsonl.replies.sqlite"
    stored_output = output_path.read_text()
    tables = read_tables(replies_path)
    delete_opinions(replies_path)
    output_path.unlink()
    prefsmith.judge(workspace.parent / "judge-input.jsonl", expected["bare_judge"], output_path, check=True)
    assert len(judge.calls) == 0
    assert read_tables(replies_path) == tables
    for line, stored_line in zip(
        output_path.read_text().splitlines(), stored_output.splitlines(), strict=True
    ):
        assert json.loads(line).items() >= json.loads(stored_line).items()


def test_resume_without_inputs_or_stage_2_judging_keeps_labels_and_spending(workspace, judge, reward_server):
    rows = read_tables(workspace / "labels.sqlite")["labels"]
    spent = prefsmith.status(workspace).spent
    result = resume_job(workspace, keep_precision=0.8, judged_pairs=0)
    assert result.finished and "decisions" in result.steps_run and result.status.spent == spent
    assert {"inputs/gold", "inputs/test", "inputs/pool", "curated"} <= set(result.steps_run)
    assert not judge.calls
    with LabelStore.open(workspace) as store:
        labels = [(label.pair_id, label.winner) for label in store.list_labels()]
    assert labels == [(row["pair_id"], row["winner"]) for row in rows]
