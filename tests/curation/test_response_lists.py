"""Selection of pairs from unlabelled response lists."""

import random
from collections import Counter
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from mock_judges import PERFECT_JUDGE, score_text, serve_judge
from sheet_filling import choose_by_score, fill_sheet
from support import BAD, GOOD, make_pair

from prefsmith import PrefsmithError, curate, read_pairs
from prefsmith.cli.curation_formatters import format_curate_result
from prefsmith.curation.labelling.acquisition import select_informative_pairs
from prefsmith.curation.labelling.queue_order import order_for_seed_sample, shuffle_by_hash
from prefsmith.curation.labelling.response_lists import ResponseCounts, SelectionQuota
from prefsmith.workspace.label_store import SEED, LabelStore

SETTINGS = {"tune": "head", "dtype": "float32", "folds": 3}


def make_list_pairs(prompt, response_count):
    return [
        replace(
            make_pair(prompt, f"response {first}", f"response {second}"), status="unlabelled", list_id=prompt
        )
        for first, second in combinations(range(response_count), 2)
    ]


def generate_list_rows(prompt_count, response_count):
    """Return rows in the format of `generate`. Each response of a list has a different `score_text`."""
    rng = random.Random(0)
    scores = range(-response_count // 2, response_count // 2)
    return [
        {
            "prompt": f"Question {index}",
            "responses": [
                {
                    "content": " ".join(["So", *rng.choices(GOOD if score > 0 else BAD, k=abs(score))]),
                    "model": "m",
                }
                for score in rng.sample(scores, response_count)
            ],
        }
        for index in range(prompt_count)
    ]


def count_responses(pairs):
    return Counter((pair.texts[0], text) for pair in pairs for text in pair.texts[1:])


def load_selections(workspace):
    with LabelStore.open(workspace) as store:
        return store.list_selections()


@pytest.mark.parametrize("seed", range(8))
def test_selection_respects_quota_until_capacity_is_exhausted(monkeypatch, seed):
    monkeypatch.setattr("prefsmith.curation.labelling.acquisition._BLOCK_SIZE", 10_000 if seed % 2 else 60)
    rng = np.random.default_rng(seed)
    ordinary_pairs = [make_pair("shared prompt", "shared response", str(index)) for index in range(seed)]
    list_pairs = [pair for index in range(12) for pair in make_list_pairs(f"p{index}", rng.integers(3, 9))]
    pairs = list(rng.permutation(np.array(ordinary_pairs + list_pairs, object)))
    # Without a quota, the large features of one list would get it every selection.
    features = {pair.id: rng.normal(size=8) * (30 if pair.list_id == "p0" else 1) for pair in pairs}
    selected, capacity = [], ResponseCounts().compute_capacity(pairs)
    while True:
        counts = ResponseCounts.from_pairs(selected * 2)
        candidates = [pair for pair in pairs if pair not in selected and counts.is_selectable(pair)]
        if not candidates:
            break
        rows = [make_pair("gold"), *candidates]
        matrix = np.array([np.ones(8), *(features[pair.id] for pair in candidates)], np.float32)
        quota, label_weights = SelectionQuota.from_pairs(rows, counts), np.eye(len(rows))[0]
        batch = [
            rows[index] for index in select_informative_pairs(matrix, matrix[:, 0], label_weights, 9, quota)
        ]
        assert 0 < len(batch) <= 9
        if not selected:
            assert len({pair.list_id or pair.id for pair in batch}) == 9
        selected += batch
    assert len({pair.id for pair in selected}) == len(selected) and 0.8 * capacity < len(selected) <= capacity
    assert all(pair in selected for pair in ordinary_pairs)
    assert max(count_responses(pair for pair in selected if pair.list_id).values()) == 2


def test_selection_from_lists_prefers_large_feature_differences():
    rng = np.random.default_rng(0)
    pairs = [make_pair("gold"), *(pair for index in range(40) for pair in make_list_pairs(f"p{index}", 3))]
    features = rng.normal(size=(121, 200))
    features[1::3] *= 1.5
    quota = SelectionQuota.from_pairs(pairs, ResponseCounts())
    selected = select_informative_pairs(features, np.zeros(121), np.eye(121)[0], 40, quota)
    assert sum(index % 3 == 1 for index in selected) >= 38


def test_seed_sample_is_uniform_within_lists_and_round_robin_across_them():
    lists = [make_list_pairs("large", 20), *(make_list_pairs(f"small {index}", 3) for index in range(4))]
    pool = [SimpleNamespace(pair=pair) for pairs in lists for pair in pairs]
    samples = [order_for_seed_sample(pool, [], seed)[:5] for seed in range(60)]
    assert all(len({example.pair.list_id for example in sample}) == 5 for sample in samples)
    counts = Counter(example.pair.id for sample in samples for example in sample)
    assert all(10 <= counts[pair.id] <= 30 for pair in lists[1])
    assert "large" not in {
        example.pair.list_id for example in order_for_seed_sample(pool, lists[0][:1], 0)[:4]
    }


def test_seed_sample_of_labelled_lists_is_uniform_over_pairs():
    pairs = [replace(pair, status=None) for pair in make_list_pairs("large", 8) + make_list_pairs("small", 3)]
    pool = [SimpleNamespace(pair=pair) for pair in pairs]
    assert order_for_seed_sample(pool, [], 0) == shuffle_by_hash(pool, "audit", 0)


def test_curate_labels_a_linear_number_of_pairs_and_reports_the_rest(tmp_path, tiny_base):
    rows, workspace = generate_list_rows(30, 4), tmp_path / "workspace"
    curate(rows, tiny_base, workspace, queue_size=30, examples=0, **SETTINGS)
    assert len({selection.queued.pair.list_id for selection in load_selections(workspace)}) == 30
    fill_sheet(workspace / "queue/start-30.xlsx", choose_by_score)
    with serve_judge(PERFECT_JUDGE) as server:
        result = curate(
            workspace, judge=server.format_spec("samples=1"), wait=False, queue_size=0, probe_pairs=0
        )
    pair_by_id = {pair.id: pair for pair in read_pairs(rows, undecided=True)}
    selections = load_selections(workspace)
    assert max(count_responses(pair_by_id[selection.pair_id] for selection in selections).values()) == 2
    picked_count = sum(selection.sampling != SEED for selection in selections)
    assert result.finished and 2 * result.gold_pairs <= picked_count <= 3 * result.gold_pairs
    unselected_count = 5 * result.gold_pairs - picked_count
    assert result.pool.dropped["unselected"] == unselected_count and "unlabelled" not in result.pool.dropped
    assert all(score_text(pair.texts[1]) > score_text(pair.texts[2]) for pair in read_pairs(result.curated))
    summary, report = format_curate_result(result), result.report.read_text()
    assert f"not selected for labelling {unselected_count}," in summary and "unselected" not in summary
    assert f"{unselected_count} not selected for labelling" in report and "have no label" not in report
    assert f"| Not selected for labelling | {unselected_count} |" in (result.model / "README.md").read_text()


def test_pool_grows_linearly_with_list_length(tmp_path, tiny_base):
    status = curate(generate_list_rows(6, 16), tiny_base, tmp_path / "workspace", queue_size=999, **SETTINGS)
    queued_pairs = [selection.queued.pair for selection in load_selections(tmp_path / "workspace")]
    assert status.waiting == 6 * 4 * 16 and set(count_responses(queued_pairs).values()) == {8}


def test_mostly_unpaired_pool_is_rejected(tmp_path, tiny_base):
    rows = generate_list_rows(100, 2)
    for row in rows[8:]:
        row["responses"].pop()
    with pytest.raises(PrefsmithError, match=r"Only 8 of 100 rows are usable \(92 unpaired\)"):
        curate(rows, tiny_base, tmp_path / "workspace", **SETTINGS)
    assert curate(rows, tiny_base, tmp_path / "workspace", min_usable=0, **SETTINGS).waiting == 8
