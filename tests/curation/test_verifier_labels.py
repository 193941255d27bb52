"""`curate --verifier`."""

import random
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from mock_judges import PERFECT_JUDGE, score_text, serve_judge
from support import generate_learnable_pairs, run_cli, write_jsonl

from prefsmith import PrefsmithError, curate, read_pairs, status
from prefsmith.curation import verifier_sample
from prefsmith.workspace.label_store import LabelStore

SETTINGS = {"tune": "head", "probe_pairs": 0, "folds": 3}
TRUE_PAIRS = generate_learnable_pairs(180, prompts=60)
CHECKS = """
def verify(response, reference):
    return response in reference
"""


def build_pool():
    """Return pairs with a correct, a wrong, a tied and no label. The last 30 have two correct responses."""
    rng, pool = random.Random(0), []
    for index, pair in enumerate(TRUE_PAIRS):
        pair = replace(pair, meta={"reference": pair.texts[1 : 2 if index < 150 else 3]})
        pair = pair.flipped() if rng.random() < 0.4 else pair
        pair_status = rng.choice([None, None, "tie", "unlabelled"]) if index < 150 else None
        pool.append(replace(pair, status=pair_status, soft_label=None if pair_status else 0.7))
    return pool


POOL = build_pool()
DECIDED_IDS = {pair.id for pair in POOL[:150]}


def is_ordered_correctly(pair):
    return score_text(pair.texts[1]) > score_text(pair.texts[2])


def test_verifier_labels_alone_give_a_tested_model(tmp_path, tiny_base, monkeypatch):
    monkeypatch.setattr(verifier_sample, "_MAX_PAIR_COUNT", 60)
    (tmp_path / "checks.py").write_text(CHECKS)
    workspace, pool = tmp_path / "workspace", write_jsonl(tmp_path / "pool.jsonl", POOL)
    # The job waits for annotators, until it is given the verifier.
    assert curate(pool, tiny_base, workspace, queue_size=20, **SETTINGS).waiting == 20
    result = curate(workspace, verifier=tmp_path / "checks.py")
    assert result.finished and result.gold_pairs == 0 and result.test.accuracy["curated"].low > 50
    with LabelStore.open(workspace) as store:
        assert not store.list_labels() and not DECIDED_IDS & {*store.list_pending_ids()}

    trained, test = list(read_pairs(result.training_set)), list(read_pairs(result.test_split))
    assert len(test) == 15 and all(map(is_ordered_correctly, test))
    assert not {pair.texts[0] for pair in test} & {pair.texts[0] for pair in trained}
    assert len(trained) == len({pair.id for pair in trained}) == result.pool.kept + result.pool.flipped
    curated = list(read_pairs(result.curated))
    assert Counter(pair.meta["curation"] for pair in curated).keys() == {"verifier", "keep"}
    pool_winners = {pair.id: pair.winner for pair in POOL}
    for pair in [*trained, *curated]:
        if pair.id in DECIDED_IDS:
            assert is_ordered_correctly(pair) and pair.soft_label in (None, 1)
        else:
            assert pair.winner == pool_winners[pair.id]
    rows = pq.read_table(result.decisions).to_pylist()
    assert {row["reason"] for row in rows} == {"verifier", "unvalidated", "test_prompt"}
    assert {row["labelled_by"] for row in rows if row["decision"] == "flip"} == {"pool"}
    assert result.pool.dropped.keys() == {"test_prompt"}

    summary = status(workspace).verifier
    assert (summary.labelled, summary.undecided, summary.sample_pairs) == (150, {"both_correct": 30}, 45)
    assert summary.overruled == sum(not (pair.status or is_ordered_correctly(pair)) for pair in POOL[:150])
    resumed = run_cli("curate", workspace).stdout
    for text in (resumed, result.report.read_text(), run_cli("status", workspace).stdout):
        assert "The test split has verifier labels" in text and "gold only" not in text

    (tmp_path / "checks.py").write_text(CHECKS.replace("response in reference", "True"))
    with pytest.raises(PrefsmithError, match="The verifier labelled too few pairs"):
        curate(workspace)


def test_decided_pairs_reach_neither_annotators_nor_judges(tmp_path, tiny_base):
    gold = generate_learnable_pairs(40, seed=1)
    human_override = TRUE_PAIRS[0].flipped()
    with serve_judge(PERFECT_JUDGE) as server:
        result = curate(
            POOL,
            tiny_base,
            tmp_path / "workspace",
            gold=[*gold, human_override],
            test=generate_learnable_pairs(20, seed=2),
            verifier=lambda response, reference: response in reference,
            judge=server.format_spec("samples=1"),
            **SETTINGS | {"examples": 0, "rounds": 1, "queue_size": 10, "wait": False, "select": "random"},
        )
    judged_texts = {frozenset(call.candidates) for call in server.verdict_calls}
    judged_ids = {pair.id for pair in POOL if frozenset(pair.texts[1:]) in judged_texts}
    with LabelStore.open(tmp_path / "workspace") as store:
        selected_ids = {selection.pair_id for selection in store.list_selections()}
    assert selected_ids and judged_ids and (judged_ids | selected_ids) & DECIDED_IDS <= {human_override.id}
    assert result.gold_pairs == 41 and not result.status.has_verifier_sample
    curated = {pair.id: pair for pair in read_pairs(result.curated)}
    assert curated.pop(human_override.id).winner == human_override.winner
    assert all(is_ordered_correctly(curated[pair_id]) for pair_id in DECIDED_IDS - {human_override.id})
