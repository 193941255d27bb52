"""The signals, the paper's rule and the ablations, tested through `curate`."""

import json
import math
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from mock_judges import PERFECT_JUDGE, score_text, serve_judge
from support import compute_stock_scores, generate_learnable_pairs, run_cli

from prefsmith import PrefsmithError, budget, curate, read_pairs
from prefsmith.curation.evidence import signal_set
from prefsmith.inference.reward_model import RewardModel

TRUE_PAIRS = generate_learnable_pairs(400, prompts=200)
GOLD = TRUE_PAIRS[::4]
TEST = generate_learnable_pairs(30, seed=2)
WINNERS = {pair.id: pair.winner for pair in TRUE_PAIRS}


def make_noisy_pair(number, true_pair):
    rng = random.Random(number)
    pair = true_pair.flipped() if rng.random() < (0.4 if number % 8 < 4 else 0.05) else true_pair
    scores = {"score_chosen": score_text(pair.texts[1]), "score_rejected": score_text(pair.texts[2])}
    meta = scores | {"junk_a": rng.random(), "junk_b": rng.random(), "category": f"<b>{number % 3}"}
    return replace(pair, source="noisy" if number % 8 < 4 else "sound", meta=meta)


SETTINGS = {"test": TEST, "tune": "head", "folds": 3, "examples": 0}
SCORE_COLUMNS = "score_chosen,score_rejected"
POOL = [make_noisy_pair(number, true_pair) for number, true_pair in enumerate(TRUE_PAIRS)]


def read_decided_rows(result):
    return [row for row in pq.read_table(result.decisions).to_pylist() if row["p_right"] is not None]


def is_label_correct(row):
    return score_text(row["chosen"][0]["content"]) > score_text(row["rejected"][0]["content"])


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_base):
    workspace = tmp_path_factory.mktemp("two") / "workspace"
    result = curate(POOL, tiny_base, workspace, gold=GOLD, **SETTINGS)
    return SimpleNamespace(result=result, workspace=workspace)


@pytest.fixture
def workspace(finished_run, tmp_path):
    return shutil.copytree(finished_run.workspace, tmp_path / "workspace")


def test_diagnostics_match_ground_truth(finished_run):
    findings, rows = finished_run.result.findings, read_decided_rows(finished_run.result)
    for name, source in findings.sources.items():
        wrong = [not is_label_correct(row) for row in rows if row["source"] == name]
        audit = [pair.winner != WINNERS[pair.id] for pair in POOL[::4] if pair.source == name]
        assert (source.pairs, source.audited, source.audited_wrong) == (len(wrong), len(audit), sum(audit))
        assert source.wrong.low <= 100 * sum(wrong) / len(wrong) <= source.wrong.high
    kept = [is_label_correct(row) for row in rows if row["decision"] == "keep"]
    assert findings.kept_right.low <= 100 * sum(kept) / len(kept) <= findings.kept_right.high
    curated = [pair for pair in read_pairs(finished_run.result.curated) if pair.meta["curation"] != "gold"]
    leads = [pair.lengths[0] > pair.lengths[1] for pair in curated if pair.lengths[0] != pair.lengths[1]]
    assert findings.styles["curated"].longer_wins == pytest.approx(100 * sum(leads) / len(leads))
    fraction = sum(pair.meta["category"] == "<b>0" for pair in curated) / len(curated)
    assert findings.styles["curated"].categories["<b>0"] == pytest.approx(100 * fraction)
    assert "<th>&lt;b&gt;0" in finished_run.result.report.read_text()


def test_corrections_file_is_not_audit_and_is_never_overruled(workspace, caplog):
    corrections = [
        true_pair for true_pair, pair in zip(TRUE_PAIRS, POOL, strict=True) if true_pair.winner != pair.winner
    ][:50]
    contradicting_pair = next(pair.flipped() for pair in POOL if pair.winner == WINNERS[pair.id])
    result = curate(workspace, gold=[*corrections, contradicting_pair], preset="paper", recycle=True)
    assert "not an audit" in caplog.text and not any(
        source.audited for source in result.findings.sources.values()
    )
    curated = {pair.id: pair.winner for pair in read_pairs(result.curated)}
    assert all(curated[pair.id] == pair.winner for pair in (*corrections, contradicting_pair))


def test_pool_label_is_dropped_when_gold_has_no_winner(workspace):
    tie = replace(TRUE_PAIRS[1], status="tie")
    result = curate(workspace, add_gold=[tie, GOLD[0].flipped(), replace(TRUE_PAIRS[2], status="unlabelled")])
    reasons = {row["id"]: row["reason"] for row in pq.read_table(result.decisions).to_pylist()}
    assert reasons[tie.id] == reasons[GOLD[0].id] == "in_gold" != reasons[TRUE_PAIRS[2].id]
    assert not {tie.id, GOLD[0].id} & {pair.id for pair in read_pairs(result.curated)}


def test_gold_scores_are_used_when_pool_copy_has_none(workspace, tiny_base):
    in_gold = {pair.id for pair in GOLD}
    pool = [replace(pair, meta={}) if pair.id in in_gold else pair for pair in POOL]
    gold = [pair if pair.winner == WINNERS[pair.id] else pair.flipped() for pair in POOL[::4]]
    result = curate(pool, tiny_base, workspace, gold=gold, **SETTINGS, filter_scores=SCORE_COLUMNS)
    assert result.findings.evidence[SCORE_COLUMNS].accuracy.value == 100


def test_paid_verdicts_are_reused_when_priorities_change(workspace):
    def get_judged_ids(result):
        return {row["id"] for row in read_decided_rows(result) if row["judges_p"] is not None}

    with serve_judge(PERFECT_JUDGE) as server:
        first_ids = get_judged_ids(
            curate(workspace, judge=server.format_spec("samples=1"), rounds=0, judged_pairs=10)
        )
        call_count = len(server.verdict_calls)
        assert (
            get_judged_ids(curate(workspace, filter_scores=SCORE_COLUMNS)) == first_ids
            and len(first_ids) == 10
        )
        assert len(server.verdict_calls) == call_count


def test_score_columns_are_weighted_by_accuracy_on_gold(finished_run, workspace):
    result = curate(workspace, filter_scores=["Score Chosen, score_rejected", "junk_a,junk_b"])
    assert not [step for step in result.steps_run if step.startswith("filters")]
    good, junk = (result.findings.evidence[name] for name in ("Score Chosen,score_rejected", "junk_a,junk_b"))
    assert good.accuracy.value == 100 and good.weight > 0.5 and (junk.weight, junk.pairs) == (0, 0)
    decided = [row for row in read_decided_rows(result) if row["decision"] != "drop"]
    assert len(decided) > 290 and all((row["decision"] == "keep") == is_label_correct(row) for row in decided)
    assert result.pool.flipped > finished_run.result.pool.flipped
    for pair in (pair for pair in read_pairs(result.curated) if pair.meta["curation"] == "flip"):
        assert pair.meta["p_right"] > 0.8
        original_meta = next(original.meta for original in POOL if original.id == pair.id)
        assert (pair.meta["score_chosen"], pair.meta["junk_a"]) == (
            score_text(pair.texts[1]),
            original_meta["junk_b"],
        )
    assert "no pair of the pool has numbers" in run_cli("curate", workspace, "--filter-scores", "a,b").error
    assert "name two columns" in run_cli("curate", workspace, "--filter-scores", "a").error


def test_filter_model_scores_only_uncertain_rows_and_only_once(
    finished_run, workspace, tmp_path, monkeypatch
):
    model = shutil.copytree(finished_run.result.model, tmp_path / "model")
    scored = []
    score_groups = RewardModel.score_groups
    monkeypatch.setattr(
        RewardModel,
        "score_groups",
        lambda *arguments: scored.extend(arguments[1]) or score_groups(*arguments),
    )
    monkeypatch.setattr(signal_set, "_SAMPLE_SIZE", 100)
    monkeypatch.setattr(signal_set, "_MAX_SOURCE_SAMPLE_SIZE", 10)
    # The model trained on this gold, so it is better than chance on it.
    result = curate(workspace, filter_model=model, filter_scores=SCORE_COLUMNS)
    stats = result.findings.evidence[str(model)]
    assert stats.skipped > 50 and stats.pairs + len(GOLD) == 400 - stats.skipped
    assert len(scored) == 2 * (stats.pairs + len(GOLD) + result.test.pairs)
    row = next(row for row in read_decided_rows(result) if row[f"gap:{model}"] is not None)
    ((chosen, rejected),) = compute_stock_scores(model, [next(pair for pair in POOL if pair.id == row["id"])])
    assert row[f"gap:{model}"] == pytest.approx(float(chosen - rejected), abs=0.1)
    scored.clear()
    assert curate(workspace).steps_run == [] and not scored


def test_paper_rule_queries_judges_only_when_models_disagree(workspace):
    with serve_judge(PERFECT_JUDGE) as server:
        result = curate(workspace, preset="paper", judge=server.format_spec("samples=1"), rounds=0)
        recycled = curate(shutil.copytree(workspace, workspace.with_name("again")), recycle=True)
    rows = read_decided_rows(result)
    for row, recycled_row in zip(rows, read_decided_rows(recycled), strict=True):
        gold, best = row["gold_model_gap"] > 0, row["best_model_gap"] > 0
        assert (row["judges_p"] is not None) == (gold and not best)
        is_kept = gold and (best or is_label_correct(row))
        assert (row["decision"], recycled_row["decision"]) == (("keep",) * 2 if is_kept else ("drop", "flip"))
    judges = result.findings.evidence["judges"]
    assert 0 < judges.pairs == len(rows) - judges.skipped and result.trained_on["curated"] == result.pool.kept
    with pytest.raises(PrefsmithError, match="--recycle belongs"):
        curate(workspace, rule="calibrated", recycle=True)


def test_judges_get_most_uncertain_pairs_and_ablations_cover_rounds(workspace, tmp_path):
    (guideline := tmp_path / "guideline.txt").write_text("A person's guideline.")
    with serve_judge(PERFECT_JUDGE) as server:
        settings = {
            "judge": server.format_spec("samples=1"),
            "guideline": guideline,
            "wait": False,
            "round_size": 20,
        }
        result = curate(workspace, rounds=1, judged_pairs=15, ablate=True, **settings)
    judged = [row for row in read_decided_rows(result) if row["judges_p"] is not None]
    assert len(judged) == 20 + 15 and all((row["p_right"] > 0.5) == is_label_correct(row) for row in judged)
    unguided = [call for call in server.verdict_calls if "A person's guideline." not in call.prompt]
    assert len(unguided) == 2 * 35

    by_round, by_share, counts = result.ablations.by_round, result.ablations.by_share, result.pool
    assert {name: points[1].pairs for name, points in by_round.items()} == {
        "gold only": 0,
        "original": 300,
        "filtered": counts.kept,
        "filtered with flips": counts.kept + counts.flipped,
        "curated": 300,
        "unguided judges": 35,
    }
    assert [point.at for point in by_round["filtered"]] == [0, 1]
    assert [point.pairs for point in by_share["curated"]] == [0, 19, 75, 150, 300]
    for name, model in (("gold only", "gold_only"), ("original", "raw_plus_gold"), ("curated", "curated")):
        assert by_round[name][1].accuracy == result.test.accuracy[model]
    page = result.report.read_text()
    assert 'aria-label="Round"' in page and 'aria-label="Share of the pool' in page
    assert budget(workspace, stop_below=1e9).stop_at_pairs == 0
    # The tiny model's measured curve may be flat, so it is replaced with a rising curve.
    results = json.loads((results_path := workspace / "results.json").read_text())
    for point in results["ablations"]["by_share"]["curated"]:
        point["accuracy"]["value"] = 50 + 5 * math.log1p(point["pairs"])
    results_path.write_text(json.dumps(results))
    assert "Go on: up to 300 pool pairs" in budget(workspace).notes[-1]


def test_budget_uses_workspace_learning_curve(finished_run):
    low_target_plan, high_target_plan = (budget(finished_run.workspace, target=target) for target in (55, 99))
    assert (
        low_target_plan.gold_for_target == 0
        and high_target_plan.gold_for_target > 0
        and "--ablate" in low_target_plan.notes[-1]
    )
    assert high_target_plan.stages["gold"].cost == high_target_plan.gold_for_target / 2
    plan = run_cli("budget", finished_run.workspace, "--total", 1000, "--gold-pairs", 10, "--json").json
    assert [stage["pairs"] for stage in plan["stages"].values()] == [10, 50, 240]
