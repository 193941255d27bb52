"""Flips and intervals require evidence that a random sample of the source confirms."""

import random
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sheet_filling import fill_sheet
from support import generate_learnable_pairs, generate_text, make_pair, run_cli

from prefsmith import curate, read_pairs

SETTINGS = {"test": generate_learnable_pairs(30, seed=2), "tune": "head", "folds": 3}
SCORE_COLUMNS = "score_chosen,score_rejected"
TRUE_PAIRS = generate_learnable_pairs(400)
SEPARATE_GOLD = generate_learnable_pairs(100, seed=1)
WINNERS = {pair.id: pair.winner for pair in TRUE_PAIRS}


def add_scores(pairs, mean, seed=0):
    """Add a scorer whose reward difference has the given mean, in standard deviations."""
    rng = random.Random(seed)
    return [replace(pair, meta={"score_chosen": rng.gauss(mean, 1), "score_rejected": 0}) for pair in pairs]


def flip_random_labels(pairs, rate):
    rng = random.Random(0)
    return [pair.flipped() if rng.random() < rate else pair for pair in pairs]


def generate_unlearnable_pairs(count, name):
    return [
        make_pair(
            f"{name} {index}",
            generate_text(3, f"a{name}{index}"),
            generate_text(3, f"b{name}{index}"),
            source=name,
        )
        for index in range(count)
    ]


def shuffle_pairs(pairs):
    return random.Random(0).sample(pairs, len(pairs))


def read_flipped_ids(result):
    return [row["id"] for row in pq.read_table(result.decisions).to_pylist() if row["decision"] == "flip"]


@pytest.fixture(scope="module")
def separate_gold_result(tmp_path_factory, tiny_base):
    workspace = tmp_path_factory.mktemp("separate") / "workspace"
    pool = flip_random_labels(add_scores(TRUE_PAIRS, 2.5), 0.3)
    gold = add_scores(SEPARATE_GOLD, 2.5, seed=1)
    return curate(pool, tiny_base, workspace, gold=gold, filter_scores=SCORE_COLUMNS, **SETTINGS)


@pytest.fixture
def workspace(separate_gold_result, tmp_path):
    return shutil.copytree(separate_gold_result.model.parent, tmp_path / "workspace")


def test_separate_gold_gives_no_flips_no_intervals_and_no_inverted_training_labels(separate_gold_result):
    result, findings = separate_gold_result, separate_gold_result.findings
    assert result.pool.flipped == 0 and result.pool.dropped["suspected"] > 80
    assert findings.kept_right is findings.flipped_right is findings.more_gold is None
    assert [(source.wrong, source.validated) for source in findings.sources.values()] == [(None, False)]
    pool_winners = {pair.id: pair.winner for pair in flip_random_labels(TRUE_PAIRS, 0.3)}
    trained = [pair for pair in read_pairs(result.training_set) if pair.id in pool_winners]
    assert len(trained) == result.trained_on["curated"] == 400 - result.pool.dropped["suspected"]
    assert all(pair.winner == pool_winners[pair.id] for pair in trained)
    assert "have annotators label random pairs from there" in result.report.read_text()


def test_suggested_command_collects_an_audit_that_enables_flips(workspace):
    command = re.search(r"`prefsmith (curate .*?)`", curate(workspace).status.next_step)[1]
    assert not run_cli(*shlex.split(command), "--json").json["finished"]
    fill_sheet(workspace / "queue/round-1.xlsx")
    result = curate(workspace)
    flipped_ids = read_flipped_ids(result)
    wrong_ids = {pair.id for pair in flip_random_labels(TRUE_PAIRS, 0.3) if pair.winner != WINNERS[pair.id]}
    assert len(flipped_ids) > 40 and np.mean([pair_id in wrong_ids for pair_id in flipped_ids]) >= 0.9
    assert [(source.audited, source.validated) for source in result.findings.sources.values()] == [
        (100, True)
    ]
    assert "random pairs" not in result.status.next_step


def test_gold_is_random_validates_gold_that_was_removed_from_the_pool(workspace):
    result = curate(workspace, gold_is_random=True)
    assert result.pool.flipped > 80 and result.findings.flipped_right.low > 85


def test_noisy_siblings_are_not_calibrated_on_clean_siblings(tmp_path, tiny_base):
    """Each prompt has two good and two bad responses, which only siblings can distinguish."""
    pairs = [
        make_pair(f"Question {index}", generate_text(3, f"{index}{good}"), generate_text(3, f"{index}{bad}"))
        for index in range(160)
        for good in "ab"
        for bad in "cd"
    ]
    pool = flip_random_labels(pairs, 0.25)
    winners = {pair.id: pair.winner for pair in pairs}
    wrong_ids = {pair.id for pair in pool if pair.winner != winners[pair.id]}
    for gold_is_in_pool in (False, True):
        result = curate(
            shuffle_pairs(pool[0 if gold_is_in_pool else 160 :]),
            tiny_base,
            tmp_path / "workspace",
            gold=pairs[:160],
            **SETTINGS,
        )
        flipped_ids = read_flipped_ids(result)
        assert sum(pair_id in wrong_ids for pair_id in flipped_ids) >= 0.9 * len(flipped_ids)
        (source,) = result.findings.sources.values()
        assert source.validated == gold_is_in_pool == ("siblings" in result.findings.evidence)
    assert source.wrong.low < 25 < source.wrong.high


def test_scorer_that_memorized_gold_is_ignored(tmp_path, tiny_base, caplog):
    pairs = generate_unlearnable_pairs(400, "pool")
    gold = add_scores(pairs[:100], 3)
    pool = shuffle_pairs([*gold, *add_scores(pairs[100:], 0.5)])
    result = curate(
        pool, tiny_base, tmp_path / "workspace", gold=gold, filter_scores=SCORE_COLUMNS, **SETTINGS
    )
    assert "behaves differently on gold" in caplog.text
    assert result.findings.evidence[SCORE_COLUMNS].weight == 0 and result.pool.kept == 300


def test_only_sources_whose_audit_confirms_the_evidence_are_flipped(tmp_path, tiny_base):
    """The scorer is accurate on `noisy`, and confident but random on the two sources with correct labels."""
    noisy = add_scores(generate_unlearnable_pairs(400, "noisy"), 2.5)
    audited, unaudited = (
        [
            replace(pair, meta={"score_chosen": 2.5 * (-1) ** index, "score_rejected": 0})
            for index, pair in enumerate(generate_unlearnable_pairs(400, name))
        ]
        for name in ("audited", "unaudited")
    )
    pool = [*flip_random_labels(noisy, 0.3), *audited, *unaudited]
    gold = [*noisy[::2], *audited[::4], *audited[1::4]]
    result = curate(
        pool, tiny_base, tmp_path / "workspace", gold=gold, filter_scores=SCORE_COLUMNS, **SETTINGS
    )
    sources = result.findings.sources
    assert {name: source.validated for name, source in sources.items()} == {
        "noisy": True,
        "audited": False,
        "unaudited": False,
    }
    assert sources["audited"].flipped == sources["unaudited"].flipped == 0
    assert (sources["audited"].kept, sources["unaudited"].kept) == (200, 400)
    assert sources["noisy"].flipped > 40 and sources["noisy"].wrong.low < 30 < sources["noisy"].wrong.high
    assert "The audit of audited contradicts the signals" in result.status.next_step
    assert sources["audited"].wrong.low == 0 and sources["unaudited"].wrong is None


@pytest.mark.parametrize("partition", ["file", "category", "position"])
def test_part_of_a_source_without_gold_is_kept_unchanged(tmp_path, tiny_base, partition):
    """The scorer is accurate on the sampled part, and confident but random on the other, correct part."""
    pairs = generate_unlearnable_pairs(700, "vendor")
    sampled = add_scores(pairs[:500], 2.5)
    category = {"category": "math"} if partition == "category" else {}
    unsampled = [
        replace(pair, meta={"score_chosen": 2.5 * (-1) ** index, "score_rejected": 0} | category)
        for index, pair in enumerate(pairs[500:])
    ]
    noisy = flip_random_labels(sampled, 0.3)
    pool = {"file": noisy, "category": shuffle_pairs(noisy + unsampled), "position": noisy + unsampled}[
        partition
    ]
    added_pool = unsampled if partition == "file" else None
    result = curate(
        pool,
        tiny_base,
        tmp_path / "workspace",
        gold=sampled[::3],
        add_pool=added_pool,
        filter_scores=SCORE_COLUMNS,
        **SETTINGS,
    )
    flipped_ids, unsampled_ids = read_flipped_ids(result), {pair.id for pair in unsampled}
    assert len(flipped_ids) > 60 and sum(pair_id in unsampled_ids for pair_id in flipped_ids) < 0.1 * len(
        flipped_ids
    )
    source = result.findings.sources["vendor (not sampled)"]
    assert source.pairs == source.kept >= 200 and not source.validated and source.wrong is None


@pytest.mark.parametrize("has_scorer", [False, True])
def test_gold_of_confirmed_labels_gives_no_error_rate(tmp_path, tiny_base, has_scorer):
    truth = add_scores(generate_unlearnable_pairs(400, "vendor"), 1.5)
    pool = flip_random_labels(truth, 0.3)
    gold = [pair for pair, pool_pair in zip(truth, pool, strict=True) if pair == pool_pair][::2]
    scores = [SCORE_COLUMNS] if has_scorer else []
    result = curate(pool, tiny_base, tmp_path / "workspace", gold=gold, filter_scores=scores, **SETTINGS)
    assert [(source.wrong, source.validated) for source in result.findings.sources.values()] == [
        (None, False)
    ]


def test_audit_represents_the_rows_that_remain_after_copies_of_gold_are_removed(tmp_path, tiny_base):
    """Half of the pool is 15 correct pairs in 20 near copies each. The other half has 40% wrong labels."""
    repeated = [
        make_pair(
            f"{generate_text(30, index)} {'!' * copy_index}",
            *(generate_text(9, f"{side}{index}") for side in "ab"),
        )
        for index in range(15)
        for copy_index in range(20)
    ]
    distinct = [make_pair(*(generate_text(9, f"{part}{index}") for part in "pqr")) for index in range(300)]
    gold = add_scores(shuffle_pairs([*repeated, *distinct])[:200], 1.5)
    pool = [*add_scores(repeated, 1.5), *flip_random_labels(add_scores(distinct, 1.5), 0.4)]
    random.Random(1).shuffle(pool)
    result = curate(
        pool, tiny_base, tmp_path / "workspace", gold=gold, filter_scores=SCORE_COLUMNS, **SETTINGS
    )
    (source,) = result.findings.sources.values()
    assert result.pool.dropped["in_gold"] > 380 and source.audited < 120
    assert source.wrong.low < 40 < source.wrong.high
