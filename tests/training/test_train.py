"""The `train` command: accuracy, the exported model, and protection of the output directory."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import (
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    read_jsonl,
    run_cli,
    save_tiny_model,
    write_jsonl,
)

from prefsmith import PrefsmithError, score, train
from prefsmith.data.text.clustering import split_by_prompt
from prefsmith.model.packed_backbone import PackedBackbone
from prefsmith.training import head_trainer

PAIRS = generate_learnable_pairs(200, prompts=50)
TEST_PAIRS = generate_learnable_pairs(40, seed=1)


@pytest.fixture
def data_path(tmp_path):
    return write_jsonl(tmp_path / "train.jsonl", PAIRS)


def compute_prefsmith_scores(model, pairs, tmp_path):
    score(model, write_jsonl(tmp_path / "pairs.jsonl", pairs), tmp_path / "scored.jsonl", dtype="float32")
    rows = read_jsonl(tmp_path / "scored.jsonl")
    return torch.tensor([[row["score_chosen"], row["score_rejected"]] for row in rows])


def compute_accuracy(scores):
    return int((scores[:, 0] > scores[:, 1]).sum()) / len(scores)


@pytest.mark.parametrize(("tune", "min_accuracy"), [("full", 0.95), ("lora", 0.9), ("head", 0.75)])
def test_exported_model_is_accurate_and_loads_in_transformers(
    tmp_path, data_path, tiny_base, tune, min_accuracy
):
    output = tmp_path / "out"
    flags = ["--tune", tune, "--epochs", 3, "--learning-rate", 3e-3, "--json"]
    result = run_cli("train", data_path, "--model", tiny_base, "-o", output, *flags).json
    assert (result["read"], result["pairs"], result["validation_pairs"]) == (200, 180, 20)
    scores = compute_prefsmith_scores(output, TEST_PAIRS, tmp_path)
    assert compute_accuracy(scores) >= min_accuracy
    for padding_side in (None, "left", "right"):
        torch.testing.assert_close(
            compute_stock_scores(output, TEST_PAIRS, padding_side), scores, atol=1e-4, rtol=0
        )
    base_weights, trained_weights = (
        load_file(tiny_base / "model.safetensors"),
        load_file(output / "model.safetensors"),
    )
    name = "layers.0.mlp.up_proj.weight"
    assert torch.equal(base_weights[name], trained_weights[f"model.{name}"]) == (tune == "head")


@pytest.mark.parametrize("tune", ["full", "lora", "head"])
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"])
def test_trains_pretrained_models_without_a_chat_template(tmp_path, model, tune):
    data_path = write_jsonl(tmp_path / "train.jsonl", PAIRS[:48])
    settings = {"learning_rate": 1e-3, "epochs": 2} if tune == "lora" else {"learning_rate": 1e-4}
    train(data_path, model, tmp_path / "out", tune=tune, batch_size=8, **settings)
    scores = compute_prefsmith_scores(tmp_path / "out", TEST_PAIRS[:10], tmp_path)
    assert compute_accuracy(scores) >= 0.9
    torch.testing.assert_close(
        compute_stock_scores(tmp_path / "out", TEST_PAIRS[:10], "right"), scores, atol=1e-4, rtol=1e-4
    )


def test_best_checkpoint_is_exported_instead_of_last(tmp_path, tiny_base):
    # The validation pairs have flipped labels, so training lowers the validation accuracy.
    validation_mask = split_by_prompt(PAIRS, 0.1, "first-turn", seed=0)
    pairs = [
        pair.flipped() if is_validation else pair
        for pair, is_validation in zip(PAIRS, validation_mask, strict=True)
    ]
    data_path = write_jsonl(tmp_path / "train.jsonl", pairs)
    result = train(data_path, tiny_base, tmp_path / "out", epochs=4, learning_rate=1e-3, dtype="float32")
    validations = [
        entry for entry in read_jsonl(result.output / "metrics.jsonl") if "validation_loss" in entry
    ]
    (best_entry,) = (entry for entry in validations if entry["step"] == result.chosen_settings["kept_update"])
    accuracies = [entry["validation_accuracy"] for entry in validations]
    assert best_entry["validation_accuracy"] == max(accuracies) > accuracies[-1]
    validation_pairs = [
        pair for pair, is_validation in zip(pairs, validation_mask, strict=True) if is_validation
    ]
    scores = compute_stock_scores(result.output, validation_pairs)
    validation_loss = -(scores[:, 0] - scores[:, 1]).sigmoid().log().mean()
    assert validation_loss == pytest.approx(best_entry["validation_loss"], abs=1e-4)
    assert 100 * compute_accuracy(scores) == pytest.approx(result.validation_accuracy.value)


@pytest.mark.usefixtures("deterministic_gpu")
def test_seed_determines_weights(tmp_path, data_path, tiny_base):
    def train_and_read_weights(name, seed):
        return (
            train(data_path, tiny_base, tmp_path / name, seed=seed).output / "model.safetensors"
        ).read_bytes()

    assert train_and_read_weights("a", 1) == train_and_read_weights("b", 1) != train_and_read_weights("a", 2)


def test_fine_tuning_starts_from_trained_head(tmp_path, data_path, tiny_reward_model):
    train(data_path, tiny_reward_model, tmp_path / "out", learning_rate=1e-9, validation_share=0)
    expected = compute_stock_scores(tiny_reward_model, TEST_PAIRS[:5])
    torch.testing.assert_close(
        compute_stock_scores(tmp_path / "out", TEST_PAIRS[:5]), expected, atol=1e-4, rtol=0
    )


def test_head_tuning_starts_from_a_trained_head(tmp_path, tiny_reward_model):
    # This margin is already met, so the gradient is zero.
    pairs = [replace(pair, margin=-50.0) for pair in PAIRS[:20]]
    output = train(pairs, tiny_reward_model, tmp_path / "out", tune="head", validation_share=0).output
    torch.testing.assert_close(
        compute_stock_scores(output, TEST_PAIRS[:5]), compute_stock_scores(tiny_reward_model, TEST_PAIRS[:5])
    )


@pytest.mark.parametrize("tune", ["full", "head"])
def test_pair_weights_resolve_conflicting_labels(tmp_path, tiny_base, tune):
    pairs = [*(replace(pair, weight=0.1) for pair in PAIRS), *(pair.flipped() for pair in PAIRS[:100])]
    data_path = write_jsonl(tmp_path / "train.jsonl", pairs)
    train(data_path, tiny_base, tmp_path / "out", tune=tune, epochs=2, learning_rate=3e-3, validation_share=0)
    assert compute_accuracy(compute_stock_scores(tmp_path / "out", TEST_PAIRS, "right")) < 0.35


def test_feature_cache_is_reused_for_reordered_and_flipped_pairs(tmp_path, data_path, tiny_base, monkeypatch):
    train(data_path, tiny_base, tmp_path / "first", tune="head", cache=tmp_path / "cache")
    monkeypatch.setattr(PackedBackbone, "compute_features", lambda *_: pytest.fail("computed again"))
    flipped_path = write_jsonl(tmp_path / "flipped.jsonl", [pair.flipped() for pair in PAIRS[::-1]])
    train(flipped_path, tiny_base, tmp_path / "second", tune="head", cache=tmp_path / "cache")
    first, second = (
        load_file(tmp_path / name / "model.safetensors")["score.weight"] for name in ("first", "second")
    )
    assert torch.cosine_similarity(first, -second) > 0.999
    with pytest.raises(pytest.fail.Exception):
        other_base_model = save_tiny_model(tmp_path / "other_base_model", initializer_range=0.1)
        train(data_path, other_base_model, tmp_path / "third", tune="head", cache=tmp_path / "cache")


@pytest.mark.parametrize("validation_share", [0, 0.1])
def test_head_on_more_pairs_than_the_selection_sample_equals_head_in_memory(
    tmp_path, tiny_reward_model, monkeypatch, validation_share
):
    def train_and_read_head(name):
        settings = {"tune": "head", "cache": tmp_path / "cache", "validation_share": validation_share}
        result = train(PAIRS, tiny_reward_model, tmp_path / name, **settings)
        return result, load_file(result.output / "model.safetensors")["score.weight"]

    expected, expected_head = train_and_read_head("in-memory")
    monkeypatch.setattr(head_trainer, "MAX_SELECTION_PAIRS", 80)
    monkeypatch.setattr(
        head_trainer, "list_rescaled_values", lambda *_: [expected.chosen_settings["penalty"]]
    )
    result, head = train_and_read_head("stored")
    assert (result.pairs, result.validation_accuracy) == (expected.pairs, expected.validation_accuracy)
    torch.testing.assert_close(head, expected_head, atol=2e-3 * float(expected_head.abs().max()), rtol=0)


def test_unusable_pairs_are_counted_and_written_to_dropped_file(tmp_path, tiny_base):
    data_path = write_jsonl(
        tmp_path / "train.jsonl", [make_pair("word " * 200), make_pair("q", "same", "same"), make_pair()]
    )
    result = train(data_path, tiny_base, tmp_path / "out", max_tokens=100)
    assert (result.pairs, result.dropped) == (1, {"too_long": 1, "identical_responses": 1})
    assert result.validation_accuracy is None
    assert [row["row"] for row in read_jsonl(tmp_path / "out/dropped.jsonl")] == [1, 2]


def test_failed_run_preserves_previous_output(tmp_path, data_path, tiny_base, monkeypatch):
    output = train(data_path, tiny_base, tmp_path / "out", tune="head").output
    original_files = {path: path.read_bytes() for path in output.iterdir()}
    with pytest.raises(PrefsmithError, match="not finite"):
        train(data_path, tiny_base, output, learning_rate=1e30)
    compute_states = PackedBackbone.compute_pooled_states
    # The load-time check passes a list of sequences, so it does not detect this error.
    monkeypatch.setattr(
        PackedBackbone,
        "compute_pooled_states",
        lambda backbone, batch: compute_states(backbone, batch) + (not isinstance(batch, list)),
    )
    with pytest.raises(PrefsmithError, match="reloaded in transformers"):
        train(data_path, tiny_base, output, tune="head")
    assert {path: path.read_bytes() for path in output.iterdir()} == original_files


def test_output_directory_with_untracked_files_is_not_replaced(tmp_path, data_path, tiny_base):
    output = train(data_path, tiny_base, tmp_path / "out", tune="head").output
    assert "would replace the input" in run_cli("train", data_path, "--model", output, "-o", output).error
    (output / "notes.txt").write_text("mine")
    assert "notes.txt" in run_cli("train", data_path, "--model", tiny_base, "-o", output).error
    assert (output / "notes.txt").read_text() == "mine"


def test_model_tuned_in_float32_defaults_to_float32_scoring(tmp_path, tiny_base, monkeypatch):
    train(PAIRS[:8], tiny_base, tmp_path / "tuned", dtype="float32")
    monkeypatch.setattr("prefsmith.model.hardware.has_cpu_feature", lambda feature: True)
    assert score(tmp_path / "tuned", PAIRS[:2], tmp_path / "out.jsonl", device="cpu").dtype == "float32"
