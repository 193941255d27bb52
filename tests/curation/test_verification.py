"""`curate --verify` and `--select suspects`, with answers from spreadsheets and the app."""

import random
import re
import shlex
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from annotation_client import Client, read_checked_cards
from mock_judges import create_noisy_judge, serve_judge
from sheet_filling import choose_by_score, fill_sheet, read_sheet_rows
from support import generate_learnable_pairs, run_cli

from prefsmith import PrefsmithError, annotate, curate, read_pairs, status

TRUE_PAIRS = generate_learnable_pairs(500)
WINNERS = {pair.id: pair.winner for pair in TRUE_PAIRS}
SETTINGS = {"test": generate_learnable_pairs(30, seed=2), "tune": "head", "folds": 3}


def add_scores(pairs, seed):
    rng = random.Random(seed)
    return [replace(pair, meta={"score_chosen": rng.gauss(2.5, 1), "score_rejected": 0}) for pair in pairs]


POOL = [pair if index % 10 > 2 else pair.flipped() for index, pair in enumerate(add_scores(TRUE_PAIRS, 0))]
WRONG_IDS = {pair.id for pair in POOL if pair.winner != WINNERS[pair.id]}
SEPARATE_GOLD = add_scores(generate_learnable_pairs(100, seed=1), seed=1)


@pytest.fixture(scope="module")
def unverified_result(tmp_path_factory, tiny_base):
    workspace = tmp_path_factory.mktemp("unverified") / "workspace"
    return curate(
        POOL,
        tiny_base,
        workspace,
        gold=SEPARATE_GOLD,
        filter_scores="score_chosen,score_rejected",
        **SETTINGS,
    )


@pytest.fixture
def workspace(unverified_result, tmp_path):
    return shutil.copytree(unverified_result.model.parent, tmp_path / "workspace")


def read_decisions(result):
    return {
        row["id"]: (row["decision"], row["reason"]) for row in pq.read_table(result.decisions).to_pylist()
    }


def list_flipped_ids(result):
    return {pair_id for pair_id, (decision, _) in read_decisions(result).items() if decision == "flip"}


def test_suggested_verification_applies_suspected_flips(workspace, unverified_result):
    assert unverified_result.findings.verified is None and unverified_result.pool.flipped == 0
    assert "No precision is verified" in unverified_result.report.read_text()
    command = re.search(r"`prefsmith (curate \S+ --verify 100)`", curate(workspace).status.next_step)[1]
    queued = run_cli(*shlex.split(command), "--json").json
    assert queued["pool"]["flipped"] == 0 and queued["status"]["waiting"] == 100
    assert curate(workspace, verify=100).status.waiting == 100
    sheet = workspace / queued["findings"]["verified"]["sheet"]
    assert str(sheet) in status(workspace).next_step
    assert {name for row in read_sheet_rows(sheet) for name, cell in row.items() if cell} == {
        *("id", "conversation", "response_a", "response_b")
    }

    fill_sheet(sheet)
    result = curate(workspace)
    verified, flipped_ids = result.findings.verified, list_flipped_ids(result)
    assert (verified.kept.sample_count, verified.flipped.sample_count, result.status.waiting) == (30, 70, 0)
    assert verified.flip_status == "supported" and len(flipped_ids) > 100
    assert 83 <= verified.flipped.low <= 100 * len(flipped_ids & WRONG_IDS) / len(flipped_ids)
    # The answers are withheld from the evidence, and the curated files have the flips.
    assert result.gold_pairs == 100 and not any(step.startswith("filters") for step in result.steps_run)
    for path in (result.curated, result.training_set):
        winners = {pair.id: pair.winner for pair in read_pairs(path)}
        assert all(winners[pair_id] == WINNERS[pair_id] for pair_id in flipped_ids & WRONG_IDS)
    summary = run_cli("curate", workspace).stdout
    sentence = f"Verified: {verified.flipped.low:.1f}% to {verified.flipped.high:.1f}% of the"
    assert sentence in summary and sentence in result.report.read_text()
    assert "No precision is verified" not in summary
    assert status(workspace).verified == result.status.verified == verified
    assert sentence in run_cli("status", workspace).stdout
    card = (result.model / "README.md").read_text()
    assert sentence in card and f"| Flipped | {result.pool.flipped} |" in card
    assert "## Curation" not in (workspace / "baselines/raw_plus_gold/README.md").read_text()

    assert curate(workspace, verify=40).findings.verified.flipped.low == verified.flipped.low
    fill_sheet(workspace / "queue/verification-140.xlsx")
    kept = curate(workspace).findings.verified.kept
    assert kept.sample_count == 50 and kept.low > verified.kept.low


def test_card_is_updated_without_training_the_model_again(workspace):
    card_path = workspace / "model/README.md"
    assert "neither verified nor estimated" in card_path.read_text()
    result = curate(workspace, verify=10, labels="hard")
    kept_ids = {pair_id for pair_id, (decision, _) in read_decisions(result).items() if decision == "keep"}
    fill_sheet(
        workspace / result.findings.verified.sheet,
        lambda row: choose_by_score(row) if row["id"].removeprefix("pair-") in kept_ids else None,
    )
    assert "model" not in curate(workspace).steps_run
    card = card_path.read_text()
    assert "annotators confirmed 3 of 3" in card and card.count("## Curation") == 1
    assert not curate(workspace).steps_run and card_path.read_text() == card


def test_answers_that_contradict_the_flips_withdraw_them(workspace):
    assert curate(workspace, gold_is_random=True, verify=100).pool.flipped > 100
    assert "Of the flipped labels, an estimated" in (workspace / "model/README.md").read_text()
    pool_winners = {f"pair-{pair.id}": pair.winner for pair in POOL}

    def confirm_pool_label(row):
        is_pool_correct = pool_winners[row["id"]] == WINNERS[row["id"].removeprefix("pair-")]
        return "a" if (choose_by_score(row) == "a") == is_pool_correct else "b"

    fill_sheet(workspace / "queue/verification-100.xlsx", confirm_pool_label)
    result = curate(workspace)
    assert (result.findings.verified.flip_status, result.findings.verified.flipped.correct_count) == (
        "withdrawn",
        0,
    )
    assert result.pool.flipped == 0 and result.pool.dropped["withdrawn"] > 30
    assert result.findings.flipped_right is None and "withdrawn" in result.status.next_step
    trained = [pair for pair in read_pairs(result.training_set) if pair.id in WINNERS]
    withdrawn_ids = {
        pair_id for pair_id, (_, reason) in read_decisions(result).items() if reason == "withdrawn"
    }
    assert not withdrawn_ids & {pair.id for pair in trained}

    for settings in ({"keep_precision": 0.93}, {"verify": 0}):
        later = curate(workspace, **settings)
        assert later.findings.flips_refuted and later.findings.verified is None
        assert (later.pool.flipped, later.findings.kept_right) == (0, None)
        assert "refuted the earlier flips" in later.status.next_step

    # After a round, --ablate decides round 0 again.
    curate(workspace, rounds=1, queue_size=4, select="random")
    fill_sheet(workspace / "queue/round-1.xlsx")
    points = curate(workspace, ablate=True).ablations.by_round
    pair_counts = [[point.pairs for point in points[name]] for name in ("filtered", "filtered with flips")]
    assert len(pair_counts[0]) == 2 and pair_counts[0] == pair_counts[1]


def test_lower_count_and_release_cancel_waiting_pairs_and_keep_their_answers(workspace):
    curate(workspace, verify=100)
    first_sheet = workspace / "queue/verification-100.xlsx"
    assert curate(workspace, verify=20).status.waiting == 20
    assert curate(workspace, verify=0).status.waiting == 0
    result = curate(workspace, verify=90)
    sheet = workspace / result.findings.verified.sheet
    assert result.status.waiting == len(read_sheet_rows(sheet)) == 90
    old_ids, new_ids = ({row["id"] for row in read_sheet_rows(path)} for path in (first_sheet, sheet))
    fill_sheet(first_sheet)
    assert old_ids & new_ids and curate(workspace).gold_pairs == 100 + len(old_ids - new_ids)


def test_replacing_the_pool_starts_a_new_verification(workspace, tiny_base):
    curate(workspace, verify=10)
    pool = add_scores(generate_learnable_pairs(80, seed=5), seed=5)
    scores = "score_chosen,score_rejected"
    result = curate(
        pool, tiny_base, workspace, gold=SEPARATE_GOLD, filter_scores=scores, verify=20, **SETTINGS
    )
    assert result.status.waiting == result.findings.verified.kept.waiting_count == 20


def test_decisions_stay_frozen_until_released_or_other_settings_are_given(workspace):
    curate(workspace, verify=100)
    answers = iter(["tie", "cannot decide"])
    fill_sheet(workspace / "queue/verification-100.xlsx", lambda row: next(answers, choose_by_score(row)))
    frozen = curate(workspace)
    verified = frozen.findings.verified
    assert verified.kept.tie_count + verified.flipped.tie_count == 2
    assert (frozen.pool.dropped["tie"], frozen.pool.dropped["undecided"]) == (1, 1)
    cards = read_checked_cards(workspace)
    assert {card["evidence"]["is_frozen"] for card in cards if card["evidence"]} == {True}
    assert all(card["can_overrule"] and not card["pending"] for card in cards)

    added_pool = add_scores(generate_learnable_pairs(50, seed=4), seed=4)
    extended = curate(
        workspace, add_gold=add_scores(generate_learnable_pairs(40, seed=3), seed=3), add_pool=added_pool
    )
    assert read_decisions(frozen).items() <= read_decisions(extended).items()
    assert replace(extended.findings.verified, uncovered_count=0) == verified
    assert 40 <= extended.findings.verified.uncovered_count <= 50

    other = curate(workspace, keep_precision=0.99)
    assert other.findings.verified is None and other.gold_pairs == 140 + 98
    assert curate(workspace, keep_precision=0.92).findings.verified == extended.findings.verified
    assert curate(workspace, verify=0).findings.verified is None
    assert curate(workspace).gold_pairs == 140 + 98


def test_missing_frozen_decisions_give_an_error_whose_advice_works(workspace):
    curate(workspace, verify=10)
    shutil.rmtree(workspace / "verification")
    with pytest.raises(PrefsmithError, match="--verify 0"):
        curate(workspace)
    assert curate(workspace, verify=0).findings.verified is None


def test_running_app_serves_a_sample_of_pairs_that_judges_labelled(tmp_path, tiny_base):
    workspace = tmp_path / "workspace"
    pool = [replace(pair, status="unlabelled") for pair in POOL[:150]]
    with serve_judge(create_noisy_judge(0.9)) as server:
        rounds = {"judge": f"judge@{server.url}", "rounds": 1, "queue_size": 0, "examples": 0}
        curate(pool, tiny_base, workspace, gold=SEPARATE_GOLD[:60], **SETTINGS | rounds)
        with annotate(workspace, port=0, overlap=0) as app, Client(app.lead) as client:
            assert not client.post_exchange()["pairs"]
            assert curate(workspace, verify=60, queue_size=10).finished
            assert client.post_exchange()["progress"]["waiting"] == 60
            assert curate(workspace, verify=40).status.waiting == 40
            client.label_all()
            overview = client.get("lead/overview").json()
            assert overview["queue"] == [{"round": None, "pairs": 40, "answered": 40}]
            assert overview["status"]["rounds"][1]["gold"] == 0
        result = curate(workspace)
    verified = result.findings.verified
    assert verified.kept.sample_count + verified.flipped.sample_count == 40 and verified.kept.low > 60
    verified_ids = {
        pair_id for pair_id, (_, reason) in read_decisions(result).items() if reason == "verified"
    }
    pairs = [pair for pair in read_pairs(result.curated) if pair.id in verified_ids]
    assert len(pairs) == 40 and all(pair.winner == WINNERS[pair.id] and not pair.soft_label for pair in pairs)
    with annotate(workspace, port=0) as app, Client(app.lead) as client:
        client.post_exchange(answer={"submission": "1", "id": pairs[0].id, "choice": "undo"})
    cards = read_checked_cards(workspace)
    assert {card["labelled_by"] for card in cards if card["winner"]} == {"judges"}
    assert [(card["id"], "undone" in card["pending"]) for card in cards if card["pending"]] == [
        (pairs[0].id, True)
    ]


def test_select_suspects_queues_wrong_labels(workspace):
    assert not curate(workspace, select="suspects", queue_size=50, audit_share=0).finished
    sheet = workspace / "queue/round-1.xlsx"
    queued_ids = {row["id"].removeprefix("pair-") for row in read_sheet_rows(sheet)}
    assert len(queued_ids) == 50 and len(queued_ids & WRONG_IDS) >= 48
    fill_sheet(sheet)
    result = curate(workspace, rounds=1)
    assert result.gold_in_pool["disagreed"] >= 48 and result.gold_pairs == 150
    # Pairs that were selected for being wrong are not an audit.
    assert [(source.audited, source.wrong) for source in result.findings.sources.values()] == [(0, None)]
