"""The final models of `curate` train on every pair from disk, and each has a model card."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import compute_stock_scores, generate_learnable_pairs, make_pair, read_jsonl, write_jsonl

from prefsmith import curate, read_pairs
from prefsmith.curation import example_loader, head_fitting, trainers
from prefsmith.curation.comparison import final_trainers, pool_features
from prefsmith.curation.comparison.training_sets import TrainingSets
from prefsmith.curation.pool import shards
from prefsmith.data.text.sketches import compute_pair_sketches
from prefsmith.training.feature_cache import FeatureExtractor

TRUE_PAIRS = [
    replace(pair, soft_label=0.8) if index % 5 == 0 else pair
    for index, pair in enumerate(generate_learnable_pairs(300))
]
POOL = [pair.flipped() if index % 7 < 2 else pair for index, pair in enumerate(TRUE_PAIRS)]
GOLD = TRUE_PAIRS[::3]
SETTINGS = {"tune": "head", "dtype": "float32", "folds": 3, "filter_pairs": 40, "workers": 1}


def read_head(model_directory):
    return load_file(model_directory / "model.safetensors")["score.weight"]


def read_manifest(model_directory):
    return json.loads((model_directory / "training.json").read_bytes())


def list_sketches(sketches):
    return sorted(sketch.tobytes() for sketch in sketches)


def assert_sketches_match_training_set(result):
    (path,) = result.model.glob("trained_pairs.*.npy")
    expected = compute_pair_sketches(read_pairs(result.training_set), "first-turn")
    assert list_sketches(np.load(path)) == list_sketches(expected)


def record_backbone_passes(monkeypatch):
    """Return a counter of the forward passes that compute features, by pair id and side."""
    pass_counts, iter_feature_batches = Counter(), FeatureExtractor.iter_feature_batches

    def iter_recorded_batches(extractor, examples, side_indices):
        for index in side_indices:
            example = examples[index // 2]
            pass_counts[example.pair.id, example.pair.hashes[1 + index % 2]] += 1
        return iter_feature_batches(extractor, examples, side_indices)

    monkeypatch.setattr(FeatureExtractor, "iter_feature_batches", iter_recorded_batches)
    return pass_counts


def record_fits(monkeypatch):
    """Return a list that receives the arguments of each final `fit_head` call."""
    calls, fit_head = [], head_fitting.fit_head
    monkeypatch.setattr(
        head_fitting, "fit_head", lambda *arguments: calls.append(arguments) or fit_head(*arguments)
    )
    return calls


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_base):
    """A job with three shards, most of whose rows are outside the filters' sample."""
    directory = tmp_path_factory.mktemp("final")
    files = [write_jsonl(directory / f"pool-{index}.jsonl", POOL[index::2]) for index in range(2)]
    files.append(write_jsonl(directory / "long.jsonl", [make_pair("word " * 2000)]))
    gold = write_jsonl(directory / "gold.jsonl", GOLD)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(shards, "_ROW_BATCH_SIZE", 32)
        pass_counts = record_backbone_passes(monkeypatch)
        result = curate(files, tiny_base, directory / "workspace", gold=gold, **SETTINGS)
    return SimpleNamespace(result=result, workspace=directory / "workspace", pass_counts=pass_counts)


@pytest.fixture
def workspace(finished_run, tmp_path):
    return shutil.copytree(finished_run.workspace, tmp_path / "workspace")


def test_final_heads_use_every_pair_without_a_second_backbone_pass(finished_run):
    result = finished_run.result
    assert result.trained_on["raw_plus_gold"] == len(POOL) - len(GOLD)
    assert len(finished_run.pass_counts) == 2 * (len(POOL) - result.test.pairs)
    assert set(finished_run.pass_counts.values()) == {1}
    assert_sketches_match_training_set(result)


def test_head_from_shard_features_equals_head_from_features_in_memory(finished_run, workspace, monkeypatch):
    for directory in [workspace / "model", *workspace.glob("measures/exits-*")]:
        shutil.rmtree(directory)
    result = curate(workspace)
    assert not list(workspace.glob("measures/exits-*"))
    assert result.chosen_settings == finished_run.result.chosen_settings
    assert torch.cosine_similarity(read_head(result.model), read_head(finished_run.result.model)) > 0.9999


def test_missing_features_of_a_large_set_are_computed_by_shard(finished_run, workspace, monkeypatch):
    for directory in [workspace / "model", *workspace.glob("measures/exits-*")]:
        shutil.rmtree(directory)
    monkeypatch.setattr(pool_features, "MAX_SELECTION_PAIRS", 10)
    pass_counts = record_backbone_passes(monkeypatch)
    result = curate(workspace)
    assert len(list(workspace.glob("measures/exits-*/*/*.npz"))) == 2
    assert 0 < len(pass_counts) < 2 * result.trained_on["curated"]
    assert torch.cosine_similarity(read_head(result.model), read_head(finished_run.result.model)) > 0.9999


def test_head_fitted_from_disk_equals_head_fitted_in_memory(workspace, monkeypatch):
    # With one candidate for each hyperparameter, the sample cannot select other values than the whole set.
    monkeypatch.setattr(trainers, "GOLD_WEIGHTS", (3.0,))
    monkeypatch.setattr("prefsmith.training.linear_head._DEPTH_PRIOR_STD", 1e-3)
    shutil.rmtree(workspace / "model")
    expected = curate(workspace)
    expected_head = read_head(expected.model).clone()
    candidates = iter([[3.0], [expected.chosen_settings["curated"]["penalty"]]])
    monkeypatch.setattr(final_trainers, "list_rescaled_values", lambda *_: next(candidates))
    monkeypatch.setattr(final_trainers, "MAX_SELECTION_PAIRS", 50)
    monkeypatch.setattr("prefsmith.training.feature_store._CHUNK_ROW_COUNT", 64)
    fits = record_fits(monkeypatch)
    shutil.rmtree(workspace / "model")
    result = curate(workspace)
    assert [len(features) - result.gold_pairs for features, *_ in fits] == [50, result.trained_on["curated"]]
    assert result.chosen_settings == expected.chosen_settings
    tolerance = 2e-3 * float(expected_head.abs().max())
    torch.testing.assert_close(read_head(result.model), expected_head, atol=tolerance, rtol=0)


def test_training_set_has_the_gold_weight_that_was_selected_on_all_pairs(workspace, monkeypatch):
    monkeypatch.setattr(final_trainers, "MAX_SELECTION_PAIRS", 50)
    monkeypatch.setattr(final_trainers, "list_rescaled_values", lambda value, factor: [value * factor])
    fits = record_fits(monkeypatch)
    shutil.rmtree(workspace / "model")
    result = curate(workspace)
    (_, _, sample_weights, sample_penalty, _), (_, _, weights, penalty, _) = fits
    growth = result.trained_on["curated"] / 50
    assert float(weights[-1] / sample_weights[-1]) == pytest.approx(growth)
    assert sample_penalty / penalty == pytest.approx(growth)
    assert [pair.weight for pair in read_pairs(result.training_set)] == pytest.approx(weights.tolist())


def test_small_train_pairs_limit_stores_no_exit_features(workspace, monkeypatch):
    for directory in [*workspace.glob("measures/exits-*"), *workspace.glob("measures/features-*")]:
        shutil.rmtree(directory)
    assert curate(workspace, train_pairs=30).trained_on["curated"] == 30
    assert list(workspace.glob("measures/features-*")) and not list(workspace.glob("measures/exits-*"))


def test_hard_label_model_trains_on_curated_directory_as_written(workspace, monkeypatch):
    fits = record_fits(monkeypatch)
    shutil.rmtree(workspace / "baselines/curated_hard")
    result = curate(workspace)
    curated = list(read_pairs(result.curated))
    ((features, targets, *_),) = fits
    assert any(pair.soft_label for pair in curated) and targets[:, 1].tolist() == [1] * len(curated)
    assert result.pool.flipped and result.trained_on["curated_hard"] == result.pool.kept + result.pool.flipped
    # The fitted features must give the exported model's reward differences for the pairs as written.
    model_directory = workspace / "baselines/curated_hard"
    scores = compute_stock_scores(model_directory, curated, "right")
    torch.testing.assert_close(
        features @ read_head(model_directory)[0], scores[:, 0] - scores[:, 1], atol=0.02, rtol=0
    )


@pytest.mark.parametrize("settings", [{"labels": "hard"}, {"rule": "paper"}])
def test_hard_label_model_is_removed_when_the_curated_model_is_one(workspace, settings):
    result = curate(workspace, **settings)
    assert "curated_hard" not in result.test.accuracy and not (workspace / "baselines/curated_hard").exists()


def test_each_model_has_a_card_and_a_manifest(finished_run):
    result = finished_run.result
    for name, pool_pair_count in result.trained_on.items():
        directory = finished_run.workspace / ("model" if name == "curated" else f"baselines/{name}")
        manifest, pair_count = read_manifest(directory), pool_pair_count + result.gold_pairs
        assert manifest["result"]["pairs"] == pair_count and "judge" not in manifest["settings"]
        assert manifest["result"]["chosen_settings"] == result.chosen_settings[name]
        assert manifest["files"] == sorted(path.name for path in directory.glob("[!.]*"))
        assert ("pool-0.jsonl" in manifest["data"]) == (name != "gold_only")
        card = (directory / "README.md").read_text()
        assert f"# {directory.name}\n" in card and f"on {pair_count} preference pairs" in card


def test_copied_model_has_its_own_card(workspace, monkeypatch):
    monkeypatch.setattr(TrainingSets, "sample_curated", TrainingSets.sample_raw)
    fits = record_fits(monkeypatch)
    result = curate(workspace)
    assert "model" in result.steps_run and not fits
    assert "# model\n" in (result.model / "README.md").read_text()
    assert read_manifest(result.model)["result"]["output"] == str(result.model)


def test_fine_tuned_model_records_its_validation_and_the_pairs_that_it_dropped(workspace, monkeypatch):
    to_examples = example_loader.to_examples

    def reject_first_pair(rows, renderer, on_drop, keep_unlabelled):
        for example in to_examples(rows, renderer, on_drop, keep_unlabelled):
            if example.pair.id == POOL[1].id and not keep_unlabelled:
                on_drop(example.row.to_dropped("identical_responses", "the same tokens"))
            else:
                yield example

    monkeypatch.setattr(example_loader, "to_examples", reject_first_pair)
    monkeypatch.setattr(trainers, "MIN_UPDATE_COUNT", 10)
    result = curate(workspace, tune="full", filter_tune="head")
    manifest, trained_ids = read_manifest(result.model), [pair.id for pair in read_pairs(result.training_set)]
    assert [row["pair"]["id"] for row in read_jsonl(result.model / "dropped.jsonl")] == [POOL[1].id]
    assert POOL[1].id not in trained_ids and manifest["result"]["pairs"] == len(trained_ids)
    assert manifest["result"]["validation_pairs"] == result.gold_pairs + result.trained_on["curated"] - len(
        trained_ids
    )
    assert len(read_jsonl(result.model / "metrics.jsonl")) == manifest["settings"]["epochs"] * -(
        -len(trained_ids) // 32
    )
    assert manifest["settings"]["epochs"] == 2 and "## Validation" in (result.model / "README.md").read_text()
    assert "curated_hard" not in result.trained_on and not (workspace / "checkpoints").exists()
    assert_sketches_match_training_set(result)
    assert curate(workspace).steps_run == []
