"""The training loop: resumption, multiple processes, presets, metric logging and parity with TRL."""

import os
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import (
    PREFSMITH,
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    needs_gpu,
    read_jsonl,
    run_cli,
    run_cli_process,
    run_in_two_processes,
    save_tiny_model,
    write_jsonl,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from prefsmith import PrefsmithError, RewardModel, train
from prefsmith.core.settings.training import TrainSettings
from prefsmith.model.packed_backbone import PackedBackbone
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training import trainer

PAIRS = generate_learnable_pairs(101, prompts=50)
FLAGS = ["--batch-size", 10, "--learning-rate", 1e-3, "--dtype", "float32", "--json"]


@pytest.fixture
def data_path(tmp_path):
    return write_jsonl(tmp_path / "train.jsonl", PAIRS)


def load_weights(model_directory):
    return load_file(model_directory / "model.safetensors")


def read_losses(model_directory):
    return [entry["loss"] for entry in read_jsonl(model_directory / "metrics.jsonl")]


@pytest.mark.parametrize("tune", ["full", "lora"])
def test_killed_run_resumes_to_same_weights_as_uninterrupted_run(tmp_path, data_path, tiny_base, tune):
    # A GPU's backward pass adds in a varying order, so the weights are exactly equal only on a CPU.
    flags = [*FLAGS, "--device", "cpu", "--epochs", 6, "--tune", tune]
    arguments = ["train", data_path, "--model", tiny_base, *flags, "-o"]
    command = map(str, [*PREFSMITH, *arguments, tmp_path / "killed", "--checkpoint-minutes", 0])
    with subprocess.Popen(list(command), stdout=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("killed.checkpoints/*/step-00000001?")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed").exists()
    assert "Resuming after update" in run_cli(*arguments, tmp_path / "killed").stderr
    assert run_cli(*arguments, tmp_path / "uninterrupted").status == 0
    torch.testing.assert_close(
        load_weights(tmp_path / "killed"), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    assert read_losses(tmp_path / "killed") == read_losses(tmp_path / "uninterrupted")
    assert not list(tmp_path.glob("*.checkpoints")) and not list(tmp_path.glob(".unfinished*/*/model.*"))


@pytest.mark.usefixtures("deterministic_gpu")
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_non_finite_loss_preserves_last_valid_checkpoint(
    tmp_path, data_path, tiny_base, monkeypatch, optimizer
):
    settings = {"batch_size": 10, "checkpoint_minutes": 0, "optimizer": optimizer}
    compute_factor = trainer.compute_learning_rate_factor

    def compute_diverging_factor(step, *arguments):
        return 1e40 if step == 5 else compute_factor(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(PrefsmithError, match="not finite at step 6"):
        patch.setattr(trainer, "compute_learning_rate_factor", compute_diverging_factor)
        train(data_path, tiny_base, tmp_path / "out", **settings)
    assert [path.name for path in tmp_path.glob("out.checkpoints/*/step-*")] == ["step-000000004"]
    resumed, uninterrupted = (
        train(data_path, tiny_base, tmp_path / name, **settings).output for name in ("out", "uninterrupted")
    )
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)


@pytest.mark.parametrize(
    "extra_flags",
    [[], ["--shard"], ["--shard", "--tune", "lora"], ["--shard", "--optimizer", "adafactor"]],
    ids=["ddp", "fsdp", "lora", "adafactor"],
)
def test_two_process_training_matches_single_process(tmp_path, data_path, tiny_base, extra_flags):
    arguments = [
        "train",
        data_path,
        "--model",
        tiny_base,
        *FLAGS,
        *extra_flags,
        "--checkpoint-minutes",
        0,
        "-o",
    ]
    main_outcome, other_outcome = run_in_two_processes(
        *arguments, tmp_path / "distributed", "--pack-tokens", 400
    )
    single_process_result = run_cli(*arguments, tmp_path / "single").json
    assert (other_outcome.status, other_outcome.stdout) == (0, "")
    assert main_outcome.json["chosen_settings"] == single_process_result["chosen_settings"]
    assert read_losses(tmp_path / "distributed") == pytest.approx(read_losses(tmp_path / "single"), abs=1e-5)
    torch.testing.assert_close(
        load_weights(tmp_path / "distributed"), load_weights(tmp_path / "single"), atol=2e-4, rtol=0
    )


def test_sharded_training_in_bfloat16_matches_single_process(tmp_path, data_path, tiny_base):
    arguments = ["train", data_path, "--model", tiny_base, *FLAGS, "--dtype", "bfloat16", "--shard", "-o"]
    main_outcome, _ = run_in_two_processes(*arguments, tmp_path / "distributed", "--pack-tokens", 100)
    assert main_outcome.json["pairs"] == run_cli(*arguments, tmp_path / "single").json["pairs"]
    assert read_losses(tmp_path / "distributed") == pytest.approx(read_losses(tmp_path / "single"), abs=0.01)


@needs_gpu
def test_two_processes_on_one_gpu_are_rejected(tmp_path, data_path, tiny_base):
    arguments = ["train", data_path, "--model", tiny_base, "-o", tmp_path / "out"]
    for outcome in run_in_two_processes(*arguments, share_gpu=True):
        assert "Ranks 0 and 1 use the same GPU" in outcome.error


def test_loss_matches_trl_at_every_step(tmp_path, tiny_reward_model, monkeypatch):
    from trl import RewardConfig, RewardTrainer

    pairs = [replace(pair, margin=index % 3 / 2) for index, pair in enumerate(PAIRS[:48])]
    sequential_batches = [range(start, start + 8) for start in range(0, 48, 8)]
    monkeypatch.setattr(trainer, "build_shuffled_batches", lambda *_: sequential_batches)
    shared_settings = {"learning_rate": 1e-3, "weight_decay": 0.0}
    result = train(
        pairs,
        tiny_reward_model,
        tmp_path / "prefsmith",
        dtype="float32",
        validation_share=0,
        centring=0.01,
        **shared_settings,
    )
    config = RewardConfig(
        tmp_path / "trl",
        per_device_train_batch_size=8,
        num_train_epochs=1,
        center_rewards_coefficient=0.01,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **shared_settings,
    )
    rows = [
        {"chosen": pair.prompt + pair.chosen, "rejected": pair.prompt + pair.rejected, "margin": pair.margin}
        for pair in pairs
    ]
    trl_trainer = RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(tiny_reward_model),
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(tiny_reward_model, pad_token="<|endoftext|>"),
    )
    trl_trainer.train()
    trl_losses = [entry["loss"] for entry in trl_trainer.state.log_history if "loss" in entry]
    assert read_losses(result.output) == pytest.approx(trl_losses, abs=2e-4)


def test_ranked_list_has_weight_of_one_pair_and_shares_one_forward_pass(
    tmp_path, tiny_reward_model, monkeypatch
):
    rows = [{"prompt": "Q", "responses": ["a", "b", "c"], "ranks": [1, 2, 3]}, make_pair().to_record()]
    recorded_batches = []
    compute_pooled_states = PackedBackbone.compute_pooled_states

    def record_batch(backbone, pack):
        recorded_batches.append(pack)
        return compute_pooled_states(backbone, pack)

    monkeypatch.setattr(PackedBackbone, "compute_pooled_states", record_batch)
    output = train(rows, tiny_reward_model, tmp_path / "out", dtype="float32", validation_share=0).output
    pairs = [*(make_pair("Q", *responses) for responses in ("ab", "ac", "bc")), make_pair()]
    chosen, rejected = compute_stock_scores(tiny_reward_model, pairs).T
    pair_losses = -(chosen - rejected).sigmoid().log()
    assert read_losses(output) == pytest.approx(
        [float(pair_losses[:3].mean() + pair_losses[3]) / 2], abs=1e-5
    )
    # The first batch is that of the load-time check.
    assert (len(recorded_batches[1].branch_indices), recorded_batches[1].branch_count) == (8, 5)


def test_explicit_settings_override_preset(tmp_path, data_path, tiny_base):
    assert TrainSettings(preset="v2-final").batch_size == 10_240
    output = train(data_path, tiny_base, tmp_path / "out", preset="skywork-v1", batch_size=50).output
    learning_rates = [entry["learning_rate"] for entry in read_jsonl(output / "metrics.jsonl")]
    assert learning_rates == pytest.approx([2e-6, 1.7071e-6, 1e-6, 0.2929e-6], rel=1e-3)
    outcome = run_cli("train", data_path, "--model", "m", "-o", "o", "--tune", "head", "--loss", "hinge")
    assert "Use --tune full" in outcome.error


def test_v2_presets_limit_length_to_16384_tokens(tmp_path, tiny_base):
    long_context_model = save_tiny_model(tmp_path, max_position_embeddings=40_960)

    def get_token_limit(model, **settings):
        return PretrainedModelLoader(model, TrainSettings(**settings)).renderer.max_tokens

    assert get_token_limit(long_context_model) == 40_960
    assert get_token_limit(long_context_model, preset="v2-dev") == 16_384
    assert get_token_limit(tiny_base, preset="v2-dev") == 1024
    assert get_token_limit(long_context_model, preset="v2-dev", max_tokens=20_000) == 20_000


def test_validation_slices_appear_in_result_and_model_card(tmp_path, tiny_base):
    # The second source has flipped labels.
    pairs = [replace(pair, source="good", meta={"topic": "t"}) for pair in generate_learnable_pairs(300)]
    pairs += [replace(pair.flipped(), source="bad <b>") for pair in generate_learnable_pairs(60, seed=1)]
    result = train(pairs, tiny_base, tmp_path / "out", learning_rate=3e-3, epochs=2, validation_share=0.3)
    slices = result.validation_slices
    assert slices["source"]["good"].accuracy.value > 85 and slices["source"]["bad <b>"].accuracy.value < 15
    assert slices["category"]["t"] == slices["source"]["good"]
    assert slices["tokens"]["up to 256"].pairs == result.validation_pairs
    assert slices["difficulty"]["easy"].pairs + slices["difficulty"]["hard"].pairs == result.validation_pairs
    card = ModelCard.load(result.output / "README.md")
    assert card.data.pipeline_tag == "text-classification" and r"source: bad \<b\>" in card.text
    assert str(tmp_path.parent) not in card.content


def test_normalize_to_stores_reference_mean_and_std(tmp_path, data_path, tiny_base):
    output = train(data_path, tiny_base, tmp_path / "out", normalize_to=data_path, dtype="float32").output
    conversations = [pair.prompt + side for pair in PAIRS for side in (pair.chosen, pair.rejected)]
    rewards = torch.tensor(RewardModel(output, normalize=True, dtype="float32").score(conversations))
    assert (rewards.mean(), rewards.std()) == pytest.approx((0, 1), abs=1e-3)
    with pytest.raises(PrefsmithError, match="has no reference"):
        RewardModel(train(data_path, output, tmp_path / "continued").output, normalize=True)


def test_metrics_are_logged_to_tensorboard(tmp_path, data_path, tiny_base):
    output = train(data_path, tiny_base, tmp_path / "out", report_to="tensorboard").output
    events = EventAccumulator(str(tmp_path / "out.logs")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(read_losses(output))


def test_metrics_are_logged_to_wandb(tmp_path, data_path, tiny_base):
    arguments = ["train", data_path, "--model", tiny_base, "-o", tmp_path / "out", "--report-to", "wandb"]
    offline_environment = {
        "WANDB_MODE": "offline",
        "WANDB_CACHE_DIR": str(tmp_path),
        "WANDB_CONFIG_DIR": str(tmp_path),
    }
    assert run_cli_process(*arguments, env=os.environ | offline_environment).status == 0
    (log_path,) = tmp_path.glob("out.logs/wandb/offline-run-*/*.wandb")
    assert repr(read_losses(tmp_path / "out")[-1]).encode() in log_path.read_bytes()
