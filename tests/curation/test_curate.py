"""`curate` from end to end: its outputs, resuming, and the protection of the workspace."""

import random
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import (
    PREFSMITH,
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    read_jsonl,
    run_cli,
    run_cli_process,
    run_in_two_processes,
    write_jsonl,
)

from prefsmith import PrefsmithError, curate, read_pairs
from prefsmith.core.pair import Pair
from prefsmith.curation.trainers import HeadTrainer
from prefsmith.data.row import Row
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.model.hardware import choose_device
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import to_examples
from prefsmith.workspace.directory import Workspace

HTML_INJECTION = '<script>document.title="run"</script><img src=x> {{ 7*7 }}'
ALL_PAIRS = generate_learnable_pairs(720, prompts=240)
TRUE_PAIRS, GOLD = ALL_PAIRS[:600], ALL_PAIRS[600:]
POOL = [
    pair.flipped() if random.Random(index).random() < 0.3 else pair for index, pair in enumerate(TRUE_PAIRS)
]
INVALID_ROWS = [POOL[0], make_pair("word " * 2000), {"prompt": "no responses"}]


def write_inputs(directory):
    pool = [replace(pair, source=HTML_INJECTION, meta={"n": index}) for index, pair in enumerate(POOL)]
    pool += [*GOLD[:10], *(pair.flipped() for pair in GOLD[10:20]), *INVALID_ROWS]
    return write_jsonl(directory / "pool.jsonl", pool), write_jsonl(directory / "gold.jsonl", GOLD)


def read_decision_rows(workspace):
    return pq.read_table(workspace / "decisions").to_pylist()


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def query_label_store(workspace, query):
    with closing(sqlite3.connect(workspace / "labels.sqlite")) as database:
        return database.execute(query).fetchall()


def load_frozen_prompts(workspace):
    return {
        key for (key,) in query_label_store(workspace, "SELECT key FROM prompts WHERE is_frozen_for_test")
    }


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_base):
    directory = tmp_path_factory.mktemp("curate")
    pool, gold = write_inputs(directory)
    result = curate(pool, tiny_base, directory / "workspace", gold=gold, tune="head", dtype="float32")
    return SimpleNamespace(result=result, workspace=directory / "workspace", pool=pool, gold=gold)


@pytest.fixture
def workspace(finished_run, tmp_path):
    return shutil.copytree(finished_run.workspace, tmp_path / "workspace")


def test_every_pool_row_has_one_decision(finished_run):
    rows = read_decision_rows(finished_run.workspace)
    counts = finished_run.result.pool
    assert [row["row"] for row in rows] == list(range(1, 624))
    assert [row["reason"] for row in rows[-3:]] == ["duplicate", "too_long", "empty_response"]
    assert {row["reason"] for row in rows[600:620]} == {"in_gold", "test_prompt"}
    assert counts.read == 623 == counts.kept + counts.flipped + sum(counts.dropped.values())
    assert finished_run.result.gold_in_pool == {
        "agreed": sum(row["reason"] == "in_gold" for row in rows[600:610]),
        "disagreed": sum(row["reason"] == "in_gold" for row in rows[610:620]),
    }
    assert finished_run.result.gold_pairs + finished_run.result.test.pairs == len(GOLD)


def test_curated_set_matches_decisions_and_has_fewer_errors(finished_run):
    curated = {pair.id: pair for pair in read_pairs(finished_run.result.curated)}
    is_correct = []
    for index, row in enumerate(read_decision_rows(finished_run.workspace)[:600]):
        assert (row["id"] in curated) == (row["decision"] != "drop")
        if curated_pair := curated.get(row["id"]):
            assert curated_pair.chosen == row["chosen" if row["decision"] == "keep" else "rejected"]
            p_right = row["p_right"] if row["decision"] == "keep" else 1 - row["p_right"]
            assert curated_pair.meta == {
                "n": index,
                "curation": row["decision"],
                "p_right": pytest.approx(p_right),
            }
            is_correct.append(curated_pair.winner == TRUE_PAIRS[index].winner)
    assert len(is_correct) > 300 and sum(is_correct) / len(is_correct) > 0.82
    gold_probabilities = [
        pair.meta["p_right"] for pair in curated.values() if pair.meta["curation"] == "gold"
    ]
    assert gold_probabilities == [1] * finished_run.result.gold_pairs


def test_reported_accuracies_match_exported_models_on_frozen_prompts(finished_run):
    frozen = load_frozen_prompts(finished_run.workspace)
    test = [pair for pair in GOLD if compute_prompt_key(pair) in frozen]
    assert len(test) == 30 and not frozen & set(
        map(compute_prompt_key, read_pairs(finished_run.result.curated))
    )
    for name, estimate in finished_run.result.test.accuracy.items():
        scores = compute_stock_scores(
            finished_run.workspace / ("model" if name == "curated" else f"baselines/{name}"), test, "right"
        )
        assert estimate.value == pytest.approx(100 * (scores[:, 0] > scores[:, 1]).float().mean())


def test_no_filter_model_scores_prompt_it_was_trained_or_selected_on(workspace, monkeypatch, tiny_base):
    save_filter = HeadTrainer.save_filter
    heads = {}

    def record_filter(self, pool, gold, learns_gold, directory):
        save_filter(self, pool, gold, learns_gold, directory)
        seen_prompts = {compute_prompt_key(example.pair) for example in (*pool, *gold)}
        assert not seen_prompts & load_frozen_prompts(workspace)
        heads[directory.name] = seen_prompts, self, np.load(directory / "head.npy")

    monkeypatch.setattr(HeadTrainer, "save_filter", record_filter)
    renderer = PretrainedModelLoader(tiny_base).renderer
    curate(workspace, seed=1)
    rows = [row for row in read_decision_rows(workspace) if row["p_right"] is not None]
    assert len(rows) > 400 and len(heads) == 10
    for row, role in product(rows, ("gold", "best")):
        seen_prompts, trainer, head = heads[f"{role}-{row['fold']}"]
        pair = Pair(row["prompt"], row["chosen"], row["rejected"])
        features = trainer.get_filter_features(list(to_examples([Row("", 1, pair)], renderer, print)))
        assert compute_prompt_key(pair) not in seen_prompts
        assert row[f"{role}_model_gap"] == pytest.approx(float(features[0].numpy() @ head), abs=1e-4)


def test_changing_test_labels_retrains_no_model(finished_run, workspace, tmp_path):
    frozen = load_frozen_prompts(workspace)
    gold = write_jsonl(
        tmp_path / "gold.jsonl",
        [pair.flipped() if compute_prompt_key(pair) in frozen else pair for pair in GOLD],
    )
    result = curate(workspace, gold=gold)
    assert not [step for step in result.steps_run if step.startswith(("filters", "model", "baselines"))]
    assert result.test.accuracy["curated"].value == pytest.approx(
        100 - finished_run.result.test.accuracy["curated"].value
    )
    assert query_label_store(workspace, "SELECT count(*) FROM labels") == [(len(GOLD) + 30,)]
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        query_label_store(workspace, "DELETE FROM labels")


def test_rerun_repeats_only_stale_steps(finished_run, workspace):
    assert run_cli("curate", workspace, "--json").json["steps_run"] == []
    page = (workspace / "report.html").read_text().replace(str(workspace), str(finished_run.workspace))
    assert page == finished_run.result.report.read_text()
    (workspace / "model/model.safetensors").unlink()
    assert curate(workspace).steps_run == ["model"]
    assert curate(workspace, keep_precision=0.97).steps_run == ["decisions", "curated"]
    assert curate(workspace, train_pairs=100).trained_on == {
        "raw_plus_gold": 100,
        "gold_only": 0,
        "curated": 100,
        "curated_hard": 100,
    }
    assert curate(workspace).steps_run == []


def test_changed_inputs_are_reread_and_missing_inputs_use_copies(
    finished_run, workspace, tmp_path, tiny_base
):
    pool, gold = write_inputs(tmp_path)
    frozen = load_frozen_prompts(workspace)
    curate(pool, tiny_base, workspace, gold=gold, tune="head", dtype="float32")
    write_jsonl(pool, TRUE_PAIRS)
    write_jsonl(gold, [*generate_learnable_pairs(40, seed=5), *GOLD])
    result = curate(workspace)
    assert result.pool.read == 600 and "baselines/gold_only" in result.steps_run
    assert frozen < load_frozen_prompts(workspace) and result.test.pairs == 40
    pool.unlink()
    assert curate(workspace).steps_run == []


def test_test_file_prompts_are_excluded_from_pool_and_gold(workspace, tmp_path):
    test = [make_pair(pair.prompt[0]["content"].upper(), "kind", "rude") for pair in GOLD[:15]]
    result = curate(workspace, test=write_jsonl(tmp_path / "test.jsonl", test))
    assert (result.test.pairs, result.gold_pairs, result.gold_dropped) == (15, 105, {"test_prompt": 15})
    assert not set(map(compute_prompt_key, test)) & set(map(compute_prompt_key, read_pairs(result.curated)))
    assert len(read_jsonl(workspace / "gold.dropped.jsonl")) == 15
    assert curate(workspace, test="").test.pairs == 30


def test_killed_run_resumes_to_uninterrupted_result(finished_run, tmp_path, tiny_base):
    workspace = tmp_path / "workspace"
    command = [
        *PREFSMITH,
        "curate",
        finished_run.pool,
        "--gold",
        finished_run.gold,
        "--model",
        tiny_base,
        "-o",
        workspace,
    ]
    # The device that "auto" selected for `finished_run`.
    device_name = choose_device("auto").type
    for log_marker in ("filters/best-2", "Training on gold only"):
        with subprocess.Popen(
            [*command, "--dtype", "float32", "--device", device_name], stderr=subprocess.PIPE, text=True
        ) as process:
            assert any(log_marker in line for line in process.stderr)
            process.kill()
    result = curate(workspace)
    assert "model" in result.steps_run and "decisions" not in result.steps_run
    assert (
        read_decision_rows(workspace) == read_decision_rows(finished_run.workspace)
        and result.test == finished_run.result.test
    )
    assert (result.model / "model.safetensors").read_bytes() == (
        finished_run.result.model / "model.safetensors"
    ).read_bytes()
    assert not list(workspace.rglob(".unfinished*"))


def test_fine_tuned_filter_models_train_in_two_processes(tmp_path, tiny_base):
    pool, gold = write_jsonl(tmp_path / "pool.jsonl", POOL[:200]), write_jsonl(tmp_path / "gold.jsonl", GOLD)
    flags = ["--tune=full", "--filter-tune=full", "--folds", 3, "--learning-rate", 3e-3, "--shard", "--json"]
    main_process, other_process = run_in_two_processes(
        "curate", pool, "--gold", gold, "--model", tiny_base, "-o", tmp_path / "out", *flags
    )
    assert (other_process.status, other_process.stdout) == (0, "") and "Training" not in other_process.stderr
    assert main_process.json["test"]["accuracy"]["curated"]["value"] > 90
    result = curate(tmp_path / "out", shard=False)
    assert not result.steps_run
    true_winners = {pair.id: pair.winner for pair in ALL_PAIRS}
    curated = [
        pair.winner == true_winners[pair.id]
        for pair in read_pairs(result.curated)
        if pair.meta["curation"] != "gold"
    ]
    assert len(curated) > 100 and sum(curated) / len(curated) > 0.9


def test_report_is_self_contained_and_escapes_text(finished_run):
    page = finished_run.result.report.read_text()
    assert finished_run.result.test.verdict in page.replace("</span>", "")
    assert "&lt;script&gt;" in page and "{{ 7*7 }}" in page
    assert not re.search(r"<script>document|<(img|link)|href=\"[^#]|url\([^#]", page)
    for estimate in finished_run.result.test.accuracy.values():
        assert f"{estimate.low:.1f} to {estimate.high:.1f}" in page


def test_invalid_input_leaves_results_unchanged(workspace, tmp_path):
    def read_result_files():
        """Omit the caches that validating an input fills."""
        return {
            path: content
            for path, content in read_all_files(workspace).items()
            if not any(part == "inputs" or part.startswith("containment-") for part in path.parts)
        }

    before, containment_caches = read_result_files(), set(workspace.glob("measures/containment-*"))
    small_gold = write_jsonl(tmp_path / "few.jsonl", generate_learnable_pairs(8, seed=9))
    assert re.search(
        "few.jsonl has too few gold pairs: 6 .*at least 20",
        run_cli("curate", workspace, "--gold", small_gold).error,
    )
    assert (
        "gone.jsonl does not exist" in run_cli("curate", workspace, "--gold", tmp_path / "gone.jsonl").error
    )
    assert "made with --folds 5" in run_cli("curate", workspace, "--folds", 4).error
    assert "would replace the input" in run_cli("curate", workspace, "--gold", workspace / "curated").error
    assert read_result_files() == before
    assert curate(workspace).steps_run == ["inputs/gold"]
    assert set(workspace.glob("measures/containment-*")) == containment_caches


def test_foreign_locked_or_newer_workspace_is_rejected(finished_run, workspace, tmp_path, tiny_base):
    arguments = ["curate", finished_run.pool, "--gold", finished_run.gold, "--model", tiny_base, "-o"]
    assert "is not a workspace" in run_cli(*arguments, tmp_path).error
    assert "needs --model MODEL and -o WORKSPACE" in run_cli("curate", finished_run.pool).error
    assert "other work in it" in run_cli("demo", "-o", workspace).error
    with Workspace.open(workspace):
        assert "Another process" in run_cli_process(*arguments, workspace).error
    (workspace / "workspace.json").write_text('{"format_version": 99}')
    with pytest.raises(PrefsmithError, match="newer prefsmith"):
        curate(workspace)


def test_rebuild_does_not_delete_user_files(workspace):
    (workspace / "decisions/notes.txt").write_text("mine")
    assert "did not write notes.txt" in run_cli("curate", workspace, "--keep-precision", 0.7).error


def test_uninformative_filter_models_drop_nothing(workspace, monkeypatch):
    monkeypatch.setattr(
        "prefsmith.curation.decisions.noise_model.compute_informed_probability", lambda _: 0.4
    )
    result = curate(workspace, keep_precision=0.95)
    assert not result.filters_informed and not result.pool.flipped and "doubtful" not in result.pool.dropped
