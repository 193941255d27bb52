"""Labelling rounds with annotators and judges."""

import json
import shutil
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from mock_judges import (
    ATTRIBUTES,
    PERFECT_JUDGE,
    build_completion,
    build_error_response,
    create_noisy_judge,
    serve_judge,
)
from sheet_filling import choose_by_score, fill_sheet, read_sheet_rows
from support import PREFSMITH, generate_learnable_pairs, make_pair, run_cli, write_jsonl

from prefsmith import PrefsmithError, curate, labels, read_pairs, status
from prefsmith.curation.labelling import splits
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.judging.prompt_templates import is_order_swapped
from prefsmith.workspace.label_store import LabelStore

ALL_PAIRS = generate_learnable_pairs(460, prompts=230)
TRUE_PAIRS = ALL_PAIRS[:400]
GOLD = generate_learnable_pairs(60, seed=1)
WINNERS = {pair.id: pair.winner for pair in ALL_PAIRS}
UNLABELLED = [
    replace(pair.flipped() if is_order_swapped(pair) else pair, status="unlabelled") for pair in TRUE_PAIRS
]
# One source has only correct labels, and the other only wrong labels.
NOISY = [
    replace(pair, source="sound") if index % 4 else replace(pair.flipped(), source="broken")
    for index, pair in enumerate(TRUE_PAIRS)
]
FAST_SETTINGS = {
    "tune": "head",
    "dtype": "float32",
    "folds": 3,
    "examples": 2,
    "queue_size": 10,
    "round_size": 40,
}


def load_selections(workspace):
    with LabelStore.open(workspace) as store:
        return store.list_selections()


def load_labels(workspace):
    with LabelStore.open(workspace) as store:
        return list(store.list_labels())


@pytest.fixture(scope="module")
def feature_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture
def run_curate(tmp_path, tiny_base, feature_cache):
    def run_in_workspace(pool, gold=GOLD, **settings):
        return curate(
            pool,
            tiny_base,
            tmp_path / "workspace",
            gold=gold,
            cache=feature_cache,
            **FAST_SETTINGS | settings,
        )

    run_in_workspace.workspace = tmp_path / "workspace"
    return run_in_workspace


@pytest.fixture(scope="module")
def judged_run(tmp_path_factory, tiny_base, feature_cache):
    workspace = tmp_path_factory.mktemp("rounds") / "workspace"
    with serve_judge(create_noisy_judge(0.9)) as server:
        settings = FAST_SETTINGS | {
            "judge": server.format_spec("samples=1,price=1/1"),
            "rounds": 2,
            "wait": False,
        }
        result = curate(UNLABELLED, tiny_base, workspace, gold=GOLD, cache=feature_cache, **settings)
        yield SimpleNamespace(result=result, workspace=workspace, server=server, calls=list(server.calls))


def test_judges_label_unlabelled_pool(judged_run):
    run_status = judged_run.result.status
    selections = load_selections(judged_run.workspace)
    counts_by_round = [(entry.number, entry.selected, entry.silver) for entry in run_status.rounds]
    assert counts_by_round == [(0, 0, 0), (1, 40, 40), (2, 40, 40)]
    assert (
        len({selection.pair_id for selection in selections}) == 80
        and run_status.finished
        and run_status.waiting == 10
    )
    curated = list(read_pairs(judged_run.result.curated))
    silver = [pair for pair in curated if pair.meta["curation"] != "gold"]
    assert {pair.meta["curation"] for pair in silver} == {"silver"}
    assert {pair.id for pair in silver} <= {selection.pair_id for selection in selections}
    assert len(silver) > 60 and sum(pair.winner == WINNERS[pair.id] for pair in silver) / len(silver) > 0.85
    counts = judged_run.result.pool
    assert (
        counts.dropped["unlabelled"] == 320
        and counts.kept + counts.flipped + sum(counts.dropped.values()) == 400
    )
    assert "Rounds" in judged_run.result.report.read_text()


def test_gold_and_silver_labels_are_stored_separately(judged_run):
    stored = load_labels(judged_run.workspace)
    assert Counter((label.kind, label.sampling) for label in stored) == {
        ("gold", "imported"): 60,
        ("silver", "informative"): 80,
    }
    silver = stored[-1]
    (opinion,) = silver.details["opinions"].values()
    assert silver.labeller == judged_run.server.format_spec() and 0.5 < silver.confidence < 1
    with closing(sqlite3.connect(judged_run.workspace / "replies.sqlite")) as database:
        replies = [
            database.execute("SELECT text FROM calls WHERE request = ?", [key]).fetchone()
            for key in opinion["requests"]
        ]
    assert {json.loads(text)["better"] for (text,) in replies} == {"Candidate 1", "Candidate 2"}
    examples = [part for call in judged_run.calls for part in call.prompt.split("<solved_example>")[1:]]
    assert examples and all(part.startswith("\n<conversation>\n<turn user>Question 1-") for part in examples)


def test_no_judge_sees_test_pair(judged_run):
    with closing(sqlite3.connect(judged_run.workspace / "labels.sqlite")) as database:
        frozen = {key for (key,) in database.execute("SELECT key FROM prompts WHERE is_frozen_for_test")}
    test_prompts = [f"{pair.texts[0]}<" for pair in GOLD if compute_prompt_key(pair) in frozen]
    assert len(test_prompts) == 15 and not any(
        text in call.prompt for call in judged_run.calls for text in test_prompts
    )


def test_rerun_repeats_no_work_and_raising_rounds_continues(judged_run, tmp_path):
    workspace = shutil.copytree(judged_run.workspace, tmp_path / "workspace")
    call_count = len(judged_run.server.calls)
    assert str(workspace / "report.html") in status(workspace).next_step
    assert curate(workspace).steps_run == [] and len(judged_run.server.calls) == call_count
    status_text = run_cli("status", workspace).stdout
    assert (
        "Silver: 80" in status_text
        and "Weight 1.00" in status_text
        and "$0.0" in status_text
        and "curated" in status_text
    )
    spending = run_cli("status", workspace, "--json").json["spent"]
    assert spending[judged_run.server.format_spec()]["calls"] == len(judged_run.calls)
    result = curate(workspace, rounds=8, min_gain=50, patience=3)
    assert [entry.number for entry in result.status.rounds] == [0, 1, 2, 3]
    assert len({json.dumps(call.body) for call in judged_run.server.calls}) == len(judged_run.server.calls)


def test_killed_run_resumes_to_same_labels(judged_run, tmp_path, tiny_base, feature_cache):
    workspace = tmp_path / "workspace"
    killed = threading.Event()
    pool, gold = write_jsonl(tmp_path / "pool.jsonl", UNLABELLED), write_jsonl(tmp_path / "gold.jsonl", GOLD)
    calls_before_kill = len(judged_run.calls) - 40

    def handle_request(call):
        if len(server.calls) > calls_before_kill:
            killed.wait(60)
        return create_noisy_judge(0.9)(call)

    with serve_judge(handle_request) as server:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in FAST_SETTINGS.items()]
        flags += [
            "--judge",
            server.format_spec("samples=1,concurrency=1"),
            "--rounds=2",
            "--no-wait",
            "--cache",
            feature_cache,
        ]
        command = [*PREFSMITH, "curate", pool, "--gold", gold, "--model", tiny_base, "-o", workspace, *flags]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while len(server.calls) <= calls_before_kill and process.poll() is None:
                time.sleep(0.05)
            assert "is running, or was stopped" in status(workspace).next_step
            process.kill()
        killed.set()
        result = curate(workspace)
    assert len(server.calls) == len(judged_run.calls) + 1 and result.test == judged_run.result.test
    resumed, uninterrupted = (
        [(label.pair_id, label.winner) for label in load_labels(path)]
        for path in (workspace, judged_run.workspace)
    )
    assert resumed == uninterrupted


def test_chance_level_judge_changes_no_label(run_curate, tmp_path, tiny_base, feature_cache):
    with serve_judge(create_noisy_judge(0.5)) as server:
        result = run_curate(NOISY, judge=server.format_spec("samples=1"), wait=False)
    baseline = curate(NOISY, tiny_base, tmp_path / "plain", gold=GOLD, cache=feature_cache, **FAST_SETTINGS)
    assert result.status.judges[0].weight == 0 and not result.status.labels["silver"]
    assert pq.read_table(result.curated) == pq.read_table(baseline.curated)
    assert not any("Question 0-" in call.prompt for call in server.calls)


def test_judge_verdicts_are_evidence_for_labelled_pairs(run_curate):
    with serve_judge(PERFECT_JUDGE) as server:
        result = run_curate(
            NOISY,
            judge=server.format_spec("samples=1"),
            wait=False,
            rounds=1,
            select="random",
            queue_size=0,
            judged_pairs=0,
            gold_is_random=True,
        )
    rows = [row for row in pq.read_table(result.decisions).to_pylist() if row["judges_p"] is not None]
    assert len(rows) == 40
    assert all(row["decision"] == {"sound": "keep", "broken": "flip"}[row["source"]] for row in rows)


def test_job_without_gold_waits_for_annotators(run_curate):
    pending_status = run_curate(NOISY, None, queue_size=50, rounds=1)
    sheet = run_curate.workspace / "queue/start-50.xlsx"
    assert (
        not pending_status.finished
        and str(sheet) in pending_status.next_step
        and pending_status.waiting == 50
    )
    assert curate(run_curate.workspace) == pending_status
    moved = shutil.copytree(run_curate.workspace, run_curate.workspace.with_name("moved"))
    assert status(moved).next_step == pending_status.next_step.replace(str(run_curate.workspace), str(moved))
    fill_sheet(sheet, count=10)
    assert "too little gold" in curate(run_curate.workspace).next_step
    fill_sheet(sheet)
    outcome = run_cli("curate", run_curate.workspace)
    assert outcome.status == 0 and "Round 1 has 50 pairs for annotators" in outcome.stdout
    assert "--no-wait" in curate(run_curate.workspace).next_step
    selections = [selection for selection in load_selections(run_curate.workspace) if selection.round == 1]
    assert Counter(selection.sampling for selection in selections) == {"informative": 40, "audit": 10}

    answers = iter(["tie", "Cannot decide"])
    fill_sheet(
        run_curate.workspace / "queue/round-1.xlsx", lambda row: next(answers, None) or choose_by_score(row)
    )
    result = curate(run_curate.workspace)
    assert result.finished and result.gold_pairs + result.test.pairs == 98
    assert (result.pool.dropped["tie"], result.pool.dropped["undecided"]) == (1, 1)
    gold = [pair for pair in read_pairs(result.curated) if pair.meta["curation"] == "gold"]
    assert len(gold) == result.gold_pairs and all(pair.winner == WINNERS[pair.id] for pair in gold)
    audits = result.status.audits
    assert (audits["sound"].agreement.value, audits["broken"].agreement.value) == (100, 0)
    assert audits["sound"].pairs + audits["broken"].pairs == 60


def test_no_wait_without_gold_names_the_queue_and_keeps_the_status(run_curate):
    next_step = run_curate(UNLABELLED[:40], None, rounds=2).next_step
    with pytest.raises(PrefsmithError, match=r"--no-wait needs gold.* 10 pairs are queued.*start-10\.xlsx"):
        curate(run_curate.workspace, wait=False)
    assert status(run_curate.workspace).next_step == curate(run_curate.workspace).next_step == next_step


def test_annotator_labels_survive_replacing_pool(run_curate, tmp_path):
    pool = write_jsonl(tmp_path / "pool.jsonl", UNLABELLED)
    with pytest.raises(PrefsmithError, match="Give --rounds above 0"):
        run_curate(pool)
    with pytest.raises(PrefsmithError, match=r"no gold yet.*label first: --wait\.$"):
        run_curate(pool, None, wait=False)
    run_curate(pool, rounds=1)
    fill_sheet(run_curate.workspace / "queue/round-1.xlsx")
    write_jsonl(pool, generate_learnable_pairs(30, seed=7))
    assert curate(run_curate.workspace).gold_pairs == 45 + 10
    write_jsonl(pool, UNLABELLED)
    assert curate(run_curate.workspace).pool.dropped == {"unlabelled": 390, "in_gold": 10}


def test_queue_is_ordered_has_guidance_and_is_not_sent_to_judges(run_curate):
    attribute_values = [
        ("subjective", "high", "other"),
        ("objective", "low", "math"),
        ("objective", "low", "editing"),
    ]

    def handle_request(call):
        if '"category"' not in call.prompt:
            return PERFECT_JUDGE(call)
        values = attribute_values[int(call.conversation.split("-")[1].removesuffix("</turn>")) % 3]
        return build_completion(
            ATTRIBUTES | dict(zip(("objectivity", "controversiality", "category"), values, strict=True))
        )

    with serve_judge(handle_request) as server:
        pending_status = run_curate(
            UNLABELLED, judge=server.format_spec("samples=1"), rounds=1, select="paper"
        )
        rows = read_sheet_rows(sheet := run_curate.workspace / "queue/round-1.xlsx")
        assert [{row["category"] for row in rows[index : index + 2]} for index in range(0, 10, 2)] == [
            {"math", "editing"}
        ] * 5
        assert all(row[f"model_check_{choose_by_score(row)}"] == "correct: Checked." for row in rows)
        assert all("may help, but the decision is yours" in row["protocol"] for row in rows)
        attribute_calls = [
            call for call in server.calls if '"category"' in call.prompt and "Question 0-" in call.prompt
        ]
        assert 40 < len(attribute_calls) <= 3 * 40 and pending_status.labels["silver"] == 30

        fill_sheet(sheet, lambda row: {"winner": choose_by_score(row), "guideline": "A person's own words."})
        server.calls.clear()
        assert not curate(run_curate.workspace, rounds=2).finished
    assert any("A person's own words." in call.prompt for call in server.verdict_calls)
    queued = {selection.pair_id for selection in load_selections(run_curate.workspace) if selection.queued}
    assert not queued & {
        label.pair_id for label in load_labels(run_curate.workspace) if label.kind == "silver"
    }


def test_judge_labels_are_withdrawn_when_later_gold_shows_chance_accuracy(run_curate, tmp_path):
    def handle_request(call):
        return (create_noisy_judge(0) if "Question 2-" in call.conversation else PERFECT_JUDGE)(call)

    with serve_judge(handle_request) as server:
        result = run_curate(UNLABELLED, judge=server.format_spec("samples=1"), wait=False, rounds=1)
        assert result.status.labels["silver"] == 40
        result = curate(run_curate.workspace, gold=[*GOLD, *generate_learnable_pairs(60, seed=2)])
    assert result.status.labels["silver"] == 0 and result.pool.kept == 0


def test_max_cost_pauses_rounds(run_curate):
    with serve_judge(PERFECT_JUDGE) as server:
        pending_status = run_curate(
            UNLABELLED, judge=server.format_spec("price=100/100,reply=20"), wait=False, rounds=1, max_cost=4
        )
        assert not pending_status.finished and "Raise --max-cost" in pending_status.next_step
        assert 3.5 < pending_status.spent[server.format_spec()].cost <= 4
        assert curate(run_curate.workspace, max_cost=100).status.labels["silver"] == 40


def test_rounds_work_with_full_fine_tuning(run_curate):
    pending_status = run_curate(NOISY[:100], rounds=1, tune="full", learning_rate=3e-3)
    assert pending_status.rounds[0].accuracy.value > 70 and pending_status.waiting == 10


def test_round_waits_for_half_of_queue_and_its_prompts_never_become_test_prompts(run_curate):
    run_curate(UNLABELLED, rounds=2)
    sheet = fill_sheet(run_curate.workspace / "queue/round-1.xlsx", count=4)
    assert "Round 1 has 6 pairs" in curate(run_curate.workspace).next_step
    fill_sheet(sheet)
    selected_prompts = {
        compute_prompt_key(selection.queued.pair) for selection in load_selections(run_curate.workspace)
    }
    added_gold = [
        replace(pair, chosen=GOLD[0].chosen, id="")
        for pair in TRUE_PAIRS
        if compute_prompt_key(pair) in selected_prompts
    ]
    pending_status = curate(run_curate.workspace, gold=[*GOLD, *added_gold])
    with closing(sqlite3.connect(run_curate.workspace / "labels.sqlite")) as database:
        frozen = {key for (key,) in database.execute("SELECT key FROM prompts WHERE is_frozen_for_test")}
    assert "Round 2" in pending_status.next_step and not frozen & selected_prompts


def test_unusable_test_file_raises_instead_of_queueing(run_curate):
    with pytest.raises(PrefsmithError, match="1 too_long"):
        run_curate(UNLABELLED, None, test=[make_pair("word " * 2000)])


def test_no_wait_sends_queue_to_judges_and_reports_failures(run_curate, monkeypatch):
    monkeypatch.setattr("prefsmith.core.retries.RETRY_DELAYS_SECONDS", (0.001,) * 10)
    with serve_judge(PERFECT_JUDGE) as server:
        assert run_curate(UNLABELLED, judge=server.format_spec("samples=1"), rounds=1).labels["silver"] == 30
        server.answer = lambda call: build_error_response(500, "No")
        assert "kept failing" in curate(run_curate.workspace, wait=False).status.next_step
        server.answer = PERFECT_JUDGE
        run_status = curate(run_curate.workspace).status
    assert run_status.labels["silver"] == 40 and "kept failing" not in run_status.next_step


def test_small_pool_is_spread_over_all_rounds(run_curate):
    with serve_judge(PERFECT_JUDGE) as server:
        pending_status = run_curate(UNLABELLED[:80], judge=server.format_spec("samples=1"), rounds=4)
    assert pending_status.rounds[1].selected == 20


def test_annotator_can_answer_while_splits_are_built(run_curate, monkeypatch):
    run_curate(UNLABELLED, None, queue_size=40)
    sheet = fill_sheet(run_curate.workspace / "queue/start-40.xlsx", count=5)
    late_sheet = fill_sheet(sheet, count=6, save_as=run_curate.workspace.with_name("late.xlsx"))
    exclude_annotated_rows = splits._exclude_annotated_rows

    def import_answer_and_exclude(*arguments):
        labels(run_curate.workspace, late_sheet)
        return exclude_annotated_rows(*arguments)

    monkeypatch.setattr(splits, "_exclude_annotated_rows", import_answer_and_exclude)
    assert curate(run_curate.workspace).labels["people"] == 6
