"""`train` on unpaired feedback, alone and mixed with pairs."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import (
    compute_stock_scores,
    generate_feedback_rows,
    generate_learnable_pairs,
    make_assistant_message,
    make_user_message,
    read_jsonl,
    run_in_two_processes,
    write_jsonl,
)

from prefsmith import Pair, PrefsmithError, RewardModel, train
from prefsmith.core.settings.training import LossSettings, TrainSettings
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training import feature_cache, head_trainer, trainer
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import tokenize_pairs
from prefsmith.training.forward_backward import accumulate_gradients, prepare_training_batch
from prefsmith.training.pointwise import PointwiseTargets
from prefsmith.training.schedule import build_shuffled_batches
from prefsmith.training.validation import ValidationLabels, find_best_step

TEST_PAIRS = generate_learnable_pairs(40, seed=9)
MIXED_ROWS = [
    *generate_feedback_rows(40),
    *(pair.to_record() for pair in generate_learnable_pairs(12, seed=1)),
]


def make_unpaired(prompt, rating, response="Yes.", **fields):
    messages = [make_user_message(prompt)], [make_assistant_message(response)], []
    return Pair(*messages, status="unpaired", soft_label=rating, **fields)


def load_weights(result):
    return load_file(result.output / "model.safetensors")


@pytest.mark.parametrize("tune", ["full", pytest.param("lora", marks=pytest.mark.slow), "head"])
def test_imbalanced_thumbs_teach_the_order_of_unseen_pairs(tmp_path, tiny_base, tune):
    rows = generate_feedback_rows(200, negative_interval=5)
    result = train(
        rows, tiny_base, tmp_path / "out", tune=tune, learning_rate=2e-3, batch_size=16, validation_share=0.25
    )
    assert (result.pairs, result.unpaired_rows, result.validation_unpaired_rows) == (0, 150, 50)
    assert result.validation_accuracy is None and result.validation_auc.value > 75
    chosen, rejected = compute_stock_scores(result.output, TEST_PAIRS).T
    assert (chosen > rejected).float().mean() > 0.7
    model_card = (result.output / "README.md").read_text()
    assert "on 150 rated responses from" in model_card and "| all | 50 |" in model_card


def test_mixed_batch_loss_matches_stock_rewards(tiny_reward_model):
    pairs = generate_learnable_pairs(2)
    unpaired = [make_unpaired("A?", 1.0), make_unpaired("B?", 0.0, weight=2), make_unpaired("C?", 1.0, "No.")]
    settings = TrainSettings(dtype="float32", device="cpu")
    model_loader = PretrainedModelLoader(tiny_reward_model, settings)
    network = RewardNetwork(model_loader.load_classifier(torch.float32, 0), settings)
    examples = tokenize_pairs([unpaired[0], *pairs, *unpaired[1:]], model_loader.renderer)
    pointwise = PointwiseTargets.from_pairs(unpaired)
    batch = prepare_training_batch(network, examples, LossSettings(), DistributedContext(), {}, pointwise)
    loss, accuracy = accumulate_gradients(network, batch, LossSettings(), DistributedContext()).tolist()

    self_pairs = [Pair(row.prompt, row.chosen, row.chosen) for row in unpaired]
    chosen, rejected = compute_stock_scores(tiny_reward_model, pairs + self_pairs).T
    # The weighted base rate is 1/2, so the offset is 0.
    logits = torch.cat([(chosen - rejected)[:2], chosen[2:] * torch.tensor([1, -1, 1])])
    assert loss == pytest.approx(
        float(-logits.sigmoid().log() @ torch.tensor([1.0, 1, 1, 2, 1]) / 6), abs=1e-4
    )
    assert accuracy == 100 * float((chosen > rejected)[:2].float().mean())


def test_offset_is_the_baseline_of_a_repeated_prompt():
    rows = [
        *(make_unpaired("Easy?", 1.0) for _ in range(7)),
        make_unpaired("A?", 1.0),
        make_unpaired("B?", 0.0),
    ]
    pointwise = PointwiseTargets.from_pairs(rows)
    assert pointwise.get_target(rows[-1]) == pytest.approx((-math.log(0.85 / 0.15), 0))
    assert pointwise.get_advantage(rows[-2]) == pytest.approx(0.15)
    assert pointwise.get_advantage(rows[0]) == pytest.approx(0.15 / 8)
    assert pointwise.fit_intercept(rows, torch.full([9], 12.0)).intercept == pytest.approx(-12)


@given(
    st.lists(
        st.tuples(st.sampled_from("abcd"), st.integers(0, 4), st.sampled_from([0, 0.5, 1, 30])), min_size=1
    )
)
def test_targets_are_finite_and_depend_only_on_the_order_of_ratings(values):
    def compute_targets(exponent):
        rows = [
            make_unpaired(prompt, (level / 4) ** exponent, weight=weight) for prompt, level, weight in values
        ]
        return np.array(list(map(PointwiseTargets.from_pairs(rows).get_target, rows)))

    targets = compute_targets(1)
    assert np.isfinite(targets).all() and (targets == compute_targets(3)).all()
    soft_labels = targets[np.argsort([level for _, level, _ in values]), 1]
    assert (np.diff(soft_labels) >= -1e-12).all() and soft_labels[0] == 0 and soft_labels[-1] <= 1


def test_batches_have_equal_class_proportions():
    advantages = np.array([0.1] * 288 + [-0.9] * 32 + [math.nan] * 3)
    batches = build_shuffled_batches([None] * len(advantages), TrainSettings(batch_size=40), advantages)
    assert sorted(np.concatenate(batches)) == list(range(len(advantages)))
    assert {(advantages[batch] < 0).sum() for batch in batches[:-1]} <= {3, 4, 5}


def test_checkpoint_that_only_recognizes_easy_prompts_is_not_selected():
    ratings_by_prompt = {"Easy?": [1.0, 1.0, 1.0, 0.0], "Hard?": [1.0, 0.0, 0.0, 0.0]}
    rows = [
        make_unpaired(prompt, rating) for prompt, ratings in ratings_by_prompt.items() for rating in ratings
    ]
    labels = ValidationLabels.from_pairs(rows, PointwiseTargets.from_pairs(rows))
    by_response = labels.compute_metrics(torch.tensor([1.0, 1, 1, 0, 3, 2, 2, 2]))
    by_prompt = labels.compute_metrics(torch.tensor([1.0, 1, 1, 1, 0, 0, 0, 0]))
    assert by_prompt["validation_auc"] == 75 > by_response["validation_auc"]
    assert find_best_step([by_response | {"step": 1}, by_prompt | {"step": 2}]) == 1


def test_streamed_head_matches_in_memory_head(tmp_path, tiny_reward_model, monkeypatch):
    settings = {"tune": "head", "cache": tmp_path / "cache"}
    expected = train(MIXED_ROWS, tiny_reward_model, tmp_path / "in-memory", **settings)
    monkeypatch.setattr(head_trainer, "MAX_SELECTION_PAIRS", 12)
    monkeypatch.setattr(feature_cache, "_BATCH_PAIR_COUNT", 15)
    monkeypatch.setattr(
        head_trainer, "list_rescaled_values", lambda *_: [expected.chosen_settings["penalty"]]
    )
    result = train(MIXED_ROWS, tiny_reward_model, tmp_path / "streamed", **settings)
    heads = [load_weights(item)["score.weight"][0] for item in (expected, result)]
    assert torch.cosine_similarity(*heads, dim=0) > 0.9999


def test_interrupted_mixed_run_resumes_to_the_same_weights(tmp_path, tiny_base, monkeypatch):
    settings = {"batch_size": 10, "checkpoint_minutes": 0, "device": "cpu"}
    compute_factor = trainer.compute_learning_rate_factor

    def compute_factor_or_interrupt(step, *arguments):
        if step == 4:
            raise KeyboardInterrupt
        return compute_factor(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "compute_learning_rate_factor", compute_factor_or_interrupt)
        train(MIXED_ROWS, tiny_base, tmp_path / "resumed", **settings)
    assert list(tmp_path.glob("resumed.checkpoints/*/step-*"))
    resumed = train(MIXED_ROWS, tiny_base, tmp_path / "resumed", **settings)
    expected = train(MIXED_ROWS, tiny_base, tmp_path / "uninterrupted", device="cpu", batch_size=10)
    torch.testing.assert_close(load_weights(resumed), load_weights(expected), atol=0, rtol=0)


@pytest.mark.slow
def test_sharded_mixed_run_matches_single_process(tmp_path, tiny_base):
    data_path = write_jsonl(tmp_path / "mixed.jsonl", MIXED_ROWS)
    flags = ["--batch-size", 5, "--dtype", "float32", "--shard", "--json", "-o", tmp_path / "two"]
    outcome, _ = run_in_two_processes("train", data_path, "--model", tiny_base, *flags)
    expected = train(data_path, tiny_base, tmp_path / "one", batch_size=5, dtype="float32")
    assert outcome.json["unpaired_rows"] == expected.unpaired_rows
    metrics, expected_metrics = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("two", "one"))
    assert metrics == [pytest.approx(entry, rel=1e-3) for entry in expected_metrics]


def test_decontamination_debiasing_and_normalization_take_unpaired_rows(tmp_path, tiny_base):
    rows = generate_feedback_rows(8)
    benchmark_rows = [*generate_feedback_rows(4, seed=5), rows[0]]
    result = train(
        rows,
        tiny_base,
        tmp_path / "out",
        tune="head",
        debias=True,
        benchmark=str(write_jsonl(tmp_path / "test.jsonl", benchmark_rows)),
        against=str(write_jsonl(tmp_path / "against.jsonl", rows[1:2])),
        normalize_to=str(write_jsonl(tmp_path / "reference.jsonl", [*rows[:3], TEST_PAIRS[0]])),
    )
    assert result.dropped == {"contaminated": 2} and result.counterfactual_pairs
    assert (result.benchmarks["test"].metric, result.benchmarks["test"].rows) == ("auc", 5)
    conversations = [row["messages"] for row in rows[:3]] + [chat for chat, _ in TEST_PAIRS[0].conversations]
    rewards = RewardModel(result.output).score(conversations)
    config = json.loads((result.output / "config.json").read_text())
    assert (config["mean"], config["std"]) == pytest.approx(
        (np.mean(rewards), np.std(rewards, ddof=1)), rel=0.05, abs=0.02
    )


POSITIVE_ROWS = [row for row in generate_feedback_rows(40) if row["label"]]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (POSITIVE_ROWS, {}, "one class: all 20 usable unpaired rows have the rating 1"),
        ([*POSITIVE_ROWS, TEST_PAIRS[0].to_record()], {}, r"Only 1 of 21 rows are usable \(20 single_class"),
        (generate_feedback_rows(2), {}, "--validation-share 0"),
        (generate_feedback_rows(20), {"loss": "hinge"}, "apply only to pairs"),
    ],
)
def test_run_that_cannot_learn_writes_no_model(tmp_path, tiny_base, rows, settings, message):
    with pytest.raises(PrefsmithError, match=message):
        train(rows, tiny_base, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
