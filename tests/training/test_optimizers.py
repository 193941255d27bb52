"""Optimizers, gradient clipping, and steps that do not wait for the device."""

import threading

import pytest
import torch
from support import (
    build_word_tokenizer,
    generate_learnable_pairs,
    make_pair,
    needs_gpu,
    read_jsonl,
    save_tiny_model,
)

from prefsmith import PrefsmithError, train
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.job import Job
from prefsmith.training import trainer
from prefsmith.training.optimizers import clip_gradients

PAIRS = generate_learnable_pairs(60)


def test_adafactor_learns_at_the_default_learning_rate(tmp_path, tiny_base):
    settings = {"optimizer": "adafactor", "batch_size": 8, "validation_share": 0.2}
    result = train(generate_learnable_pairs(300), tiny_base, tmp_path / "out", **settings)
    assert result.validation_accuracy.value > 90
    assert read_jsonl(result.output / "metrics.jsonl")[-1]["validation_loss"] < 0.6


def test_only_a_non_default_optimizer_is_in_the_cache_key():
    def get_key_settings(**settings):
        return Job(
            pool=[], model="m", settings=CurateSettings(tune="full", **settings)
        ).get_learning_settings()

    assert "optimizer" not in get_key_settings(optimizer="adamw")
    assert get_key_settings(optimizer="adafactor") == get_key_settings() | {"optimizer": "adafactor"}


@pytest.mark.parametrize(("scale", "expected"), [(0.125, [0.375, 0.5]), (2.0, [0.6, 0.8])])
def test_gradients_are_clipped_to_a_global_norm_of_one(scale, expected):
    parameters = [torch.zeros(()) for _ in range(3)]
    parameters[0].grad, parameters[1].grad = torch.tensor(3 * scale), torch.tensor(4 * scale)
    assert clip_gradients([parameters[:1], [], parameters[1:]]) == 5 * scale
    assert [float(parameter.grad) for parameter in parameters[:2]] == pytest.approx(expected)


@pytest.mark.parametrize("failing_step", [3, 6])
def test_non_finite_loss_stops_a_run_without_checkpoints_or_validation(
    tmp_path, tiny_base, monkeypatch, failing_step
):
    monkeypatch.setattr(
        trainer, "compute_learning_rate_factor", lambda step, *_: 1e40 if step == failing_step - 1 else 1
    )
    with pytest.raises(PrefsmithError, match=f"not finite at step {failing_step}"):
        train(PAIRS, tiny_base, tmp_path / "out", batch_size=10, validation_share=0)
    (metrics_path,) = tmp_path.glob("out.checkpoints/*/metrics.jsonl")
    assert [entry["step"] for entry in read_jsonl(metrics_path)] == list(range(1, failing_step))


def test_next_batch_is_prepared_during_a_step(tmp_path, tiny_base, monkeypatch):
    prepare_batch, accumulate_gradients = trainer.prepare_training_batch, trainer.accumulate_gradients
    prepared_batches, remaining_wait_counts = threading.Semaphore(0), [1, 2]

    def prepare_and_signal(*arguments):
        batch = prepare_batch(*arguments)
        prepared_batches.release()
        return batch

    def accumulate_after_next_batch(*arguments):
        for _ in range(remaining_wait_counts.pop() if remaining_wait_counts else 0):
            assert prepared_batches.acquire(timeout=30)
        return accumulate_gradients(*arguments)

    monkeypatch.setattr(trainer, "prepare_training_batch", prepare_and_signal)
    monkeypatch.setattr(trainer, "accumulate_gradients", accumulate_after_next_batch)
    train(PAIRS, tiny_base, tmp_path / "out", batch_size=20, validation_share=0)
    assert not remaining_wait_counts


@needs_gpu
@pytest.mark.parametrize("overrides", [{}, {"optimizer": "adafactor"}, {"tune": "lora"}], ids=str)
def test_training_steps_do_not_synchronize_the_gpu(tmp_path, monkeypatch, overrides):
    def set_debug_mode(step, step_count, _):
        # The first steps compile kernels, and the last one is followed by the export.
        torch.cuda.set_sync_debug_mode("error" if 3 <= step < step_count else "default")
        return 1.0

    monkeypatch.setattr(trainer, "compute_learning_rate_factor", set_debug_mode)
    model = save_tiny_model(tmp_path / "base", tokenizer=build_word_tokenizer(), head_dim=64)
    pairs = [make_pair(f"{index} 1 2", "3 4 5", "6 7") for index in range(64)]
    try:
        result = train(pairs, model, tmp_path / "out", batch_size=8, validation_share=0, **overrides)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(read_jsonl(result.output / "metrics.jsonl")) == 8
