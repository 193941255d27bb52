"""The AUC, and `score` and `eval` on unpaired feedback."""

from itertools import permutations
from statistics import NormalDist, fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import generate_feedback_rows, generate_learnable_pairs, run_cli, write_jsonl

import prefsmith
from prefsmith import PrefsmithError
from prefsmith.core.auc import compute_auc, estimate_auc, estimate_auc_difference

ROWS = generate_feedback_rows(12)
PAIR_ROWS = [pair.to_record() for pair in generate_learnable_pairs(3, seed=1)]


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 9)), max_size=30))
def test_auc_equals_the_mean_over_all_comparisons(rows):
    outcomes = [
        (1 + np.sign(first[0] - second[0])) / 2
        for first, second in permutations(rows, 2)
        if first[1] > second[1]
    ]
    auc = compute_auc([reward for reward, _ in rows], [rating for _, rating in rows])
    assert auc == (pytest.approx(100 * fmean(outcomes)) if outcomes else None)


@pytest.mark.parametrize(("negative_count", "separation", "rows_per_prompt"), [(4, 2.5, 1), (20, 1, 5)])
def test_intervals_cover_the_true_values(negative_count, separation, rows_per_prompt):
    rng = np.random.default_rng(0)
    prompts = np.arange(100).repeat(rows_per_prompt)
    ratings = prompts >= negative_count
    true_auc = 100 * NormalDist().cdf(separation / 2**0.5)
    is_covered = []
    for rewards, other_rewards in rng.normal(size=(150, 2, 100))[..., prompts] + separation * ratings:
        auc = estimate_auc(rewards, ratings, prompts)
        gain = estimate_auc_difference(rewards, other_rewards, ratings, prompts)
        is_covered.append((auc.low <= true_auc <= auc.high, gain.low <= 0 <= gain.high))
        assert auc.high - auc.low < 60
    assert np.mean(is_covered, axis=0).min() > 0.9


def test_mixed_file_is_scored_in_order_and_its_scores_can_be_evaluated(tmp_path, tiny_reward_model):
    data_path = write_jsonl(tmp_path / "mixed.jsonl", [*ROWS[:5], *PAIR_ROWS, *ROWS[5:], ROWS[0]])
    model = prefsmith.RewardModel(tiny_reward_model, dtype="float32")
    result = prefsmith.score(model, data_path, "scored.parquet")
    assert (result.pairs, result.unpaired_rows) == (16, 13)
    rewards = model.score([row["messages"] for row in ROWS])
    scored_rows = result.to_arrow().to_pylist()
    assert [row["score_rejected"] is not None for row in scored_rows] == [False] * 5 + [True] * 3 + [
        False
    ] * 8
    del scored_rows[5:8]
    assert [row["score_chosen"] for row in scored_rows] == pytest.approx([*rewards, rewards[0]], abs=1e-4)
    evaluation = prefsmith.eval(model, data_path, scores=result.output)
    for contender in evaluation.contenders.values():
        benchmark = contender.benchmarks["mixed"]
        assert (benchmark.metric, benchmark.rows) == ("auc", 12)
        assert benchmark.score == pytest.approx(compute_auc(rewards, [row["label"] for row in ROWS]))
        assert benchmark.parts["accuracy on pairs"].value == pytest.approx(result.accuracy)


def test_responses_without_a_rating_are_scored(tiny_reward_model):
    model = prefsmith.RewardModel(tiny_reward_model, dtype="float32")
    rows = [ROWS[0] | {"label": None}, *ROWS[1:4]]
    rewards = model.score([row["messages"] for row in rows])
    result = prefsmith.score(model, rows, "scored.jsonl")
    assert result.auc == pytest.approx(compute_auc(rewards[1:], [row["label"] for row in rows[1:]]))
    assert prefsmith.eval((), rows, scores=result.output).benchmarks["pairs"].rows == 3
    for inputs in (rows, result.output, [{"messages": row["messages"]} for row in rows]):
        scored_table = prefsmith.score(model, inputs).to_arrow()
        assert scored_table["score_chosen"].to_pylist() == pytest.approx(rewards, abs=1e-4)
    rows = [{"prompt": "Q", "response": text} for text in "AB"]
    assert prefsmith.score(model, rows, pairing="none").unpaired_rows == 2


def test_majority_class_predictor_gets_an_auc_of_50(tmp_path):
    rows = generate_feedback_rows(100, negative_interval=10)
    rows[0]["messages"][1]["content"] = "<script>alert(1)</script>"
    data_path = write_jsonl(tmp_path / "thumbs.jsonl", rows)
    constant_path = write_jsonl(tmp_path / "constant.jsonl", [{"scores": [1]}] * 100)
    rewards = [2, *(row["label"] for row in rows[1:])]
    informed_path = write_jsonl(
        tmp_path / "informed.jsonl", [{"scores": [float(reward)]} for reward in rewards]
    )
    arguments = ["eval", "--benchmark", data_path, "--scores", constant_path, "--scores", informed_path]
    constant, informed = run_cli(*arguments, "--json").json["contenders"].values()
    assert (constant["benchmarks"]["thumbs"]["score"], informed["benchmarks"]["thumbs"]["score"]) == (50, 90)
    assert informed["benchmarks"]["thumbs"]["unpaired"]["mean_rating"] == 0.9
    assert 0 < informed["gain"]["thumbs"]["low"] < informed["gain"]["thumbs"]["value"] == 40
    assert "AUC on 100 unpaired rows" in run_cli(*arguments).stdout
    report = (tmp_path / "prefsmith-eval/report.html").read_text()
    assert "wins." in report and "thumbs.jsonl, row 1<" in report and "Calibration" not in report
    assert "Rated 0, from" in report and "<script>alert" not in report


def test_accuracy_is_the_score_if_most_rows_are_pairs(tiny_reward_model):
    result = prefsmith.eval(tiny_reward_model, [*PAIR_ROWS, *ROWS[:2]]).benchmarks["pairs"]
    assert (result.metric, result.rows, result.unpaired.rows) == ("accuracy", 3, 2)
    assert result.parts == {"AUC on unpaired rows": result.unpaired.auc}


def test_trained_rows_are_excluded(tiny_base):
    model = prefsmith.train(ROWS, tiny_base, "model", tune="head", validation_share=0).output
    new_rows = generate_feedback_rows(6, seed=1)
    score_result = prefsmith.score(model, ROWS + new_rows)
    result = prefsmith.eval(model, ROWS + new_rows).benchmarks["pairs"]
    assert (result.trained_on, result.rows, result.score) == (12, 6, pytest.approx(score_result.auc))
    with pytest.raises(PrefsmithError, match=r"have no AUC\. 12 other rows have no rewards \(trained_on"):
        prefsmith.eval(model, ROWS + new_rows[::2])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS[::2], {"scores": "scores.jsonl"}, "have the rating 0, .* no AUC"),
        (ROWS, {"judge": "judge@http://127.0.0.1:9/v1"}, "--judge compares two responses"),
    ],
)
def test_eval_rejects_rows_without_an_auc(rows, settings, message):
    with pytest.raises(PrefsmithError, match=message):
        prefsmith.eval((), rows, **settings)
