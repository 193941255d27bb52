"""Earlier results stay comparable after a rerun."""

import json
import os
import shutil

import numpy as np
import pytest
from support import compute_stock_scores, generate_learnable_pairs, run_cli, write_jsonl

from prefsmith import curate
from prefsmith.curation.comparison.run_history import compare_runs
from prefsmith.curation.comparison.run_records import import_unrecorded_run, load_run_records
from prefsmith.curation.results import Change
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.run_state import update_run_state

POOL, GOLD = generate_learnable_pairs(80, seed=1), generate_learnable_pairs(24, seed=2)
TEST = generate_learnable_pairs(60, seed=3)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny_base):
    directory = tmp_path_factory.mktemp("history")
    splits = {"pool": POOL, "gold": GOLD, "test": TEST}
    inputs = {role: write_jsonl(directory / f"{role}.jsonl", pairs) for role, pairs in splits.items()}
    settings = {"tune": "head", "dtype": "float32", "folds": 3, "probe_pairs": 0}
    return curate(**inputs, model=tiny_base, output=directory / "out", **settings)


@pytest.fixture
def workspace(first_run, tmp_path):
    return shutil.copytree(first_run.report.parent, tmp_path / "workspace")


@pytest.fixture
def flipped_gold(tmp_path):
    """Gold that gives a different curated model."""
    return write_jsonl(tmp_path / "flipped.jsonl", [pair.flipped() for pair in GOLD])


def read_history_files(workspace):
    return {path.name: path.read_bytes() for path in (workspace / "history").iterdir()}


def count_correct_pairs(model, pairs):
    scores = compute_stock_scores(model, pairs, "right")
    return int((scores[:, 0] > scores[:, 1]).sum())


def remove_history(workspace):
    """Leave what a workspace has if its last run was not recorded."""
    shutil.rmtree(workspace / "history")
    results = json.loads((workspace / "results.json").read_bytes())
    del results["run"]
    (workspace / "results.json").write_text(json.dumps(results))


def test_rerun_without_changes_adds_no_entry(workspace):
    files = read_history_files(workspace)
    result = curate(workspace, workers=1)
    assert (result.run, result.earlier_runs) == (1, []) and read_history_files(workspace) == files


def test_rerun_with_other_settings_is_compared_with_earlier_run(first_run, workspace, flipped_gold):
    result = curate(workspace, gold=flipped_gold, train_pairs=20)
    (earlier,) = result.earlier_runs
    assert (result.run, earlier.run, list(earlier.changes)) == (2, 1, ["gold", "train_pairs"])
    assert earlier.changes["train_pairs"] == Change(None, 20)
    assert (earlier.pool, earlier.accuracy) == (first_run.pool, first_run.test.accuracy)
    assert (earlier.shared_test_pairs, earlier.test_changed) == (60, False)
    expected_gain = result.test.accuracy["curated"].value - first_run.test.accuracy["curated"].value
    assert expected_gain and earlier.gain.value == pytest.approx(expected_gain)
    summary = run_cli("curate", workspace).stdout
    for text in (summary, result.report.read_text()):
        assert "train_pairs unset (now 20)" in text and "test split changed" not in text
        assert f"{earlier.gain.low:+.1f} to {earlier.gain.high:+.1f}" in text
    assert len(read_history_files(workspace)) == 2


def test_changed_test_split_is_compared_on_pairs_with_same_label(
    first_run, workspace, flipped_gold, tmp_path
):
    shared, new_pairs = TEST[:19:-1], generate_learnable_pairs(10, seed=4)
    test_path = write_jsonl(tmp_path / "<i>test.jsonl", [TEST[0].flipped(), *shared, *new_pairs])
    result = curate(workspace, test=test_path, gold=flipped_gold)
    (earlier,) = result.earlier_runs
    assert (earlier.shared_test_pairs, earlier.test_changed) == (40, True)
    count_gain = count_correct_pairs(result.model, shared) - count_correct_pairs(first_run.model, shared)
    assert count_gain and earlier.gain.value == pytest.approx(100 * count_gain / 40)
    page = result.report.read_text()
    assert "the test split changed, and 40 of its 60 pairs are shared" in page
    assert "test test.jsonl (now &lt;i&gt;test.jsonl)" in page

    write_jsonl(test_path, new_pairs)
    first, second = curate(workspace).earlier_runs
    assert (first.shared_test_pairs, first.gain) == (0, None)
    assert list(second.changes) == ["test_content"] and second.shared_test_pairs == 10


def test_benchmark_change_is_not_reported_as_other_pool_content(workspace):
    (earlier,) = load_run_records(Workspace(workspace))
    current = earlier.model_copy(deep=True)
    current.content_hashes["pool"] = "other"
    prompts = current.test_keys
    assert list(compare_runs([earlier], current, prompts)[0].changes) == ["pool_content"]
    current.configuration["benchmark"] = ["rewardbench"]
    assert list(compare_runs([earlier], current, prompts)[0].changes) == ["benchmark"]


def test_user_files_are_never_overwritten(workspace):
    (workspace / "history/run-0002.json").write_text('{"number": 2}')
    files = read_history_files(workspace)
    result = curate(workspace, keep_precision=0.8)
    assert result.run == 3 and [run.run for run in result.earlier_runs] == [1]
    assert files.items() < read_history_files(workspace).items()
    shutil.rmtree(workspace / "history")
    (workspace / "history").write_text("mine")
    assert "a file has that name" in run_cli("curate", workspace).error
    assert (workspace / "history").read_text() == "mine"


def test_unrecorded_run_is_not_duplicated_by_unchanged_rerun(workspace):
    files = read_history_files(workspace)
    remove_history(workspace)
    assert curate(workspace).earlier_runs == [] and read_history_files(workspace) == files


def test_unrecorded_run_has_no_outcomes_or_settings_of_later_unfinished_run(first_run, workspace):
    remove_history(workspace)
    update_run_state(Workspace(workspace), finished=False)
    differences_path = workspace / "tests/curated/gaps.npy"
    np.save(differences_path, np.load(differences_path)[::-1])
    os.utime(workspace / "results.json", (0, 0))
    import_unrecorded_run(Workspace(workspace))
    assert load_run_records(Workspace(workspace))[0].accuracy == first_run.test.accuracy
    result = curate(workspace, train_pairs=20)
    (earlier,) = result.earlier_runs
    assert (earlier.changes, earlier.shared_test_pairs, earlier.gain) == (None, None, None)
    assert "its test pairs are unknown" in result.report.read_text()
