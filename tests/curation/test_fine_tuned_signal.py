"""The choice between heads and a fine-tuned filter, and the token count of a fine-tuning job."""

import logging
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import (
    BAD,
    GOOD,
    compute_stock_scores,
    generate_learnable_pairs,
    load_small_tokenizer,
    save_tiny_model,
    write_jsonl,
)
from transformers import AutoModel

from prefsmith import curate, train
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation import trainers
from prefsmith.curation.context import open_run_context
from prefsmith.curation.decisions.features import GOLD_MODEL, NO_LABEL, Evidence
from prefsmith.curation.evidence import fine_tuned_signal, signal_set
from prefsmith.curation.evidence.fine_tuned_signal import FINE_TUNED_MODEL, compute_log_likelihood_gain
from prefsmith.curation.evidence.stage import compute_evidence
from prefsmith.curation.inputs import prepare_inputs
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.stage import collect_labels
from prefsmith.curation.pool.row_metadata import ROW_METADATA_DTYPE
from prefsmith.training.distributed import DistributedContext
from prefsmith.workspace.directory import Workspace

TRUE_PAIRS = generate_learnable_pairs(1600)
GOLD = TRUE_PAIRS[::16]
POOL = [
    pair.flipped() if random.Random(index).random() < 0.2 else pair for index, pair in enumerate(TRUE_PAIRS)
]
WRONG_IDS = {pair.id for pair, true_pair in zip(POOL, TRUE_PAIRS, strict=True) if pair is not true_pair}
TRAINING_SETTINGS = {"tune": "full", "epochs": 2, "batch_size": 16, "learning_rate": 0.01, "dtype": "float32"}
COLUMN = f"gap:{FINE_TUNED_MODEL}"


@pytest.fixture(scope="module", autouse=True)
def _lower_size_limits():
    """Scale the limits to a pool of 1,600 pairs."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in (trainers, fine_tuned_signal):
            monkeypatch.setattr(module, "MIN_UPDATE_COUNT", 10)
        monkeypatch.setattr(signal_set, "_SAMPLE_SIZE", 500)
        yield


def save_model_with_weak_features(directory):
    """After a space, all `GOOD` and `BAD` words have one embedding, until fine-tuning separates them."""
    model = AutoModel.from_pretrained(save_tiny_model(directory, head=False, num_hidden_layers=1))
    token_ids = load_small_tokenizer().encode(" " + " ".join([*GOOD, *BAD]))
    embeddings = model.embed_tokens.weight.data
    embeddings[token_ids] = 0.1 * embeddings[token_ids[0]]
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fine-tuned")
    model = save_model_with_weak_features(directory / "base")
    pool = write_jsonl(directory / "pool.jsonl", POOL)
    settings = {"gold": GOLD, "test": generate_learnable_pairs(20, seed=2), "folds": 3, **TRAINING_SETTINGS}
    seen_pairs, save_filter = [], trainers.FineTuningTrainer.save_filter

    def record_filter(trainer, pool, gold, *arguments):
        seen_pairs.append([*pool, *gold])
        save_filter(trainer, pool, gold, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(trainers.FineTuningTrainer, "save_filter", record_filter)
        monkeypatch.syspath_prepend(Path(__file__).parents[2])
        from benchmarks.token_counts import count_tokens

        with count_tokens() as curate_tokens:
            result = curate(pool, model, directory / "workspace", **settings)
    with count_tokens() as train_tokens:
        train(pool, model, directory / "model", **TRAINING_SETTINGS)
    return SimpleNamespace(
        result=result,
        workspace=directory / "workspace",
        rows=[row for row in pq.read_table(result.decisions).to_pylist() if row["p_right"] is not None],
        seen_pairs=seen_pairs,
        curate_tokens=curate_tokens,
        train_tokens=train_tokens,
    )


@pytest.fixture
def workspace(finished_run, tmp_path):
    return shutil.copytree(finished_run.workspace, tmp_path / "workspace")


def recompute_evidence(directory, **settings):
    """Return the evidence of the workspace's job under changed `settings`, and the steps that ran."""
    with Workspace.open(directory) as workspace:
        job = Job(**workspace.read_job())
        job.settings = CurateSettings.from_values(job.settings.model_dump() | settings)
        with open_run_context(workspace, job, DistributedContext()) as context:
            inputs = prepare_inputs(context)
            return compute_evidence(context, inputs, collect_labels(context, inputs)), workspace.steps_run


def test_job_costs_at_most_three_times_the_tokens_of_train(finished_run):
    curate_tokens, train_tokens = finished_run.curate_tokens, finished_run.train_tokens
    assert finished_run.result.findings.evidence[FINE_TUNED_MODEL].pairs > 0
    assert 2.5 < curate_tokens.total / train_tokens.total <= 3
    assert curate_tokens.weighted_total / train_tokens.weighted_total <= 3


def test_signal_that_improves_gold_likelihood_is_used(finished_run):
    evidence = finished_run.result.findings.evidence
    stats, scored_rows = evidence[FINE_TUNED_MODEL], [row for row in finished_run.rows if row[COLUMN]]
    assert stats.accuracy.value > evidence[GOLD_MODEL].accuracy.value and stats.weight > 0.3
    assert stats.pairs == len(scored_rows) == len(finished_run.rows) - stats.skipped
    assert np.mean([(row[COLUMN] < 0) == (row["id"] in WRONG_IDS) for row in scored_rows]) > 0.85


def test_gold_remains_an_audit_when_only_part_of_the_pool_has_the_signal(finished_run):
    (source_stats,) = finished_run.result.findings.sources.values()
    assert finished_run.result.findings.evidence[FINE_TUNED_MODEL].skipped > 300
    assert source_stats.validated and source_stats.audited == len(GOLD)
    is_flip_correct = [row["id"] in WRONG_IDS for row in finished_run.rows if row["decision"] == "flip"]
    assert len(is_flip_correct) > 100 and np.mean(is_flip_correct) > 0.9


def test_no_model_scores_a_prompt_that_it_trained_or_validated_on(finished_run):
    fold_by_id = {row["id"]: row["fold"] for row in finished_run.rows}
    for half, examples in enumerate(finished_run.seen_pairs):
        assert {fold_by_id[example.pair.id] % 2 for example in examples if example.pair.id in fold_by_id} == {
            1 - half
        }
    first_prompts, second_prompts = ({example.prompt for example in part} for part in finished_run.seen_pairs)
    assert not first_prompts & second_prompts
    for half in range(2):
        rows = [row for row in finished_run.rows if row[COLUMN] and row["fold"] % 2 == half][:3]
        pairs = [next(pair for pair in POOL if pair.id == row["id"]) for row in rows]
        chosen, rejected = compute_stock_scores(
            finished_run.workspace / f"filters/fine-tuned-{half}", pairs
        ).T
        assert [row[COLUMN] for row in rows] == pytest.approx((chosen - rejected).tolist(), abs=1e-3)


def test_calibration_sample_is_scored_as_often_as_the_other_rows(workspace):
    calibrated, steps_run = recompute_evidence(workspace)
    sample_fraction = np.isfinite(calibrated.policy.noise_model.sample.signals[FINE_TUNED_MODEL]).mean()
    stats = calibrated.signal_stats[FINE_TUNED_MODEL]
    assert not steps_run and sample_fraction < 0.8
    assert sample_fraction == pytest.approx(stats.pairs / (stats.pairs + stats.skipped), abs=0.1)


def test_unchanged_job_reruns_no_step(workspace):
    assert curate(workspace).steps_run == []


def test_signal_that_adds_nothing_is_ignored_and_scores_no_pool_row(workspace, caplog):
    caplog.set_level(logging.INFO, "prefsmith")
    stored_paths = set(workspace.glob("measures/filter-*/*/*.npz"))
    calibrated, steps_run = recompute_evidence(workspace, learning_rate=1e-9)
    stats = calibrated.signal_stats[FINE_TUNED_MODEL]
    assert "filters/fine-tuned-1" in steps_run and f"Ignoring signal {FINE_TUNED_MODEL}" in caplog.text
    assert stats.accuracy and (stats.weight, stats.pairs) == (0, 0)
    assert FINE_TUNED_MODEL not in calibrated.evidence.signals
    assert stored_paths and set(workspace.glob("measures/filter-*/*/*.npz")) == stored_paths


@pytest.mark.parametrize(
    ("settings", "min_gold_pairs", "expected_message"),
    [
        ({"batch_size": 96}, 100, "left within 3 times"),
        ({"filter_pairs": 100}, 100, "up to --filter-pairs"),
        ({}, 101, "needs 101 gold pairs"),
    ],
)
def test_trial_is_skipped_without_enough_tokens_pool_or_gold(
    workspace, caplog, monkeypatch, settings, min_gold_pairs, expected_message
):
    caplog.set_level(logging.INFO, "prefsmith")
    monkeypatch.setattr(fine_tuned_signal, "_MIN_GOLD_PAIRS", min_gold_pairs)
    calibrated, steps_run = recompute_evidence(workspace, **settings)
    assert expected_message in caplog.text and FINE_TUNED_MODEL not in calibrated.signal_stats
    assert not any("fine-tuned" in name for name in steps_run)


def test_likelihood_test_accepts_new_information_and_rarely_noise():
    def count_accepted(create_signal):
        accepted_count = 0
        for seed in range(100):
            rng = np.random.default_rng(seed)
            head_values = rng.normal(0.6, 1, 200).astype(np.float32)
            gold = Evidence(
                np.zeros(200, ROW_METADATA_DTYPE), np.full(200, NO_LABEL), {GOLD_MODEL: head_values}
            )
            gain = compute_log_likelihood_gain(gold, create_signal(rng, head_values))
            accepted_count += gain > fine_tuned_signal._MIN_LOG_LIKELIHOOD_GAIN
        return accepted_count

    assert count_accepted(lambda rng, _: rng.normal(0.4, 1, 200)) > 90
    # These are a noisy copy of the head's signal, and a signal that favours the wrong response.
    assert count_accepted(lambda rng, head_values: 50 * (head_values + rng.normal(0, 0.5, 200))) <= 10
    assert count_accepted(lambda rng, _: rng.normal(-0.6, 1, 200)) == 0
