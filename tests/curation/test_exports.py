"""The exported data is what was measured, and inputs that were added to a workspace stay in it."""

import json
import shutil
from dataclasses import replace

import pytest
from support import generate_learnable_pairs, make_pair, run_cli, write_jsonl

import prefsmith
from prefsmith import curate, read_pairs
from prefsmith.curation import head_fitting, trainers
from prefsmith.data.splitting import compute_prompt_key

TRUE_PAIRS = [
    replace(pair, weight=1 + index % 2)
    for index, pair in enumerate(generate_learnable_pairs(240, prompts=120))
]
POOL = [pair.flipped() if index % 7 < 2 else pair for index, pair in enumerate(TRUE_PAIRS)]


@pytest.fixture(scope="module")
def first_command(tmp_path_factory, tiny_base):
    """Run the command once, and return its arguments, which end in the workspace."""
    directory = tmp_path_factory.mktemp("exports")
    pool = write_jsonl(directory / "pool.jsonl", POOL)
    gold = write_jsonl(directory / "gold.jsonl", TRUE_PAIRS[:90])
    options = ["--gold", gold, "--model", tiny_base, "--tune", "head", "--folds", 3, "--json"]
    arguments = ["curate", pool, *options, "-o", directory / "workspace"]
    assert run_cli(*arguments).json["finished"]
    return arguments


@pytest.fixture
def workspace(first_command, tmp_path):
    return shutil.copytree(first_command[-1], tmp_path / "workspace")


def test_training_set_has_the_labels_and_weights_of_the_fitted_head(workspace, monkeypatch):
    calls, fit_head = [], head_fitting.fit_head
    monkeypatch.setattr(
        head_fitting, "fit_head", lambda *arguments: calls.append(arguments) or fit_head(*arguments)
    )
    monkeypatch.setattr(trainers, "GOLD_WEIGHTS", (3.0,))
    shutil.rmtree(workspace / "model")
    result = curate(workspace)
    ((_, targets, weights, *_),) = calls
    exported = list(read_pairs(result.training_set))
    assert [pair.weight for pair in exported] == weights.tolist() and set(weights.tolist()) == {1, 2, 3, 6}
    assert [pair.soft_label or 1 for pair in exported] == pytest.approx(targets[:, 1].tolist())
    assert len(exported) == result.trained_on["curated"] + result.gold_pairs and targets[:, 1].min() < 0.9


def test_training_set_of_a_fine_tuned_model_omits_its_validation_fold(workspace, monkeypatch):
    calls, train_backbone = [], trainers.train_backbone
    monkeypatch.setattr(
        trainers,
        "train_backbone",
        lambda *args, **kwargs: calls.append(list(args[1])) or train_backbone(*args, **kwargs),
    )
    monkeypatch.setattr(trainers, "MIN_UPDATE_COUNT", 1)
    result = curate(workspace, tune="full", filter_tune="head")
    exported = list(read_pairs(result.training_set))
    trained = [example.pair for example in calls[-1]]
    assert len(exported) < result.trained_on["curated"] + result.gold_pairs
    assert sorted((pair.id, pair.winner, pair.soft_label or 1, pair.weight) for pair in exported) == sorted(
        (pair.id, pair.winner, pair.soft_label or 1, pair.weight) for pair in trained
    )


def test_exported_test_split_reproduces_the_reported_accuracy(workspace, tmp_path):
    result = curate(workspace)
    scored = prefsmith.score(result.model, result.test_split, tmp_path / "scored.jsonl")
    assert scored.pairs == result.test.pairs
    assert scored.accuracy == pytest.approx(result.test.accuracy["curated"].value)
    test_prompts = set(map(compute_prompt_key, read_pairs(result.test_split)))
    assert not test_prompts & set(map(compute_prompt_key, read_pairs(result.training_set)))


@pytest.mark.parametrize("name", ["test.parquet", "training_set/notes.txt"])
def test_exports_do_not_replace_user_files(workspace, name):
    (workspace / "test.parquet").unlink()
    shutil.rmtree(workspace / "training_set")
    (path := workspace / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert "prefsmith did not write" in run_cli("curate", workspace).error and path.read_text() == "mine"


@pytest.mark.parametrize("additions_are_recorded", [True, False])
def test_repeating_the_first_command_keeps_added_inputs(first_command, workspace, additions_are_recorded):
    added_pool = [make_pair(f"Added {index}", "kind", "rude") for index in range(5)]
    expected = curate(workspace, add_pool=added_pool, add_gold=TRUE_PAIRS[90:100])
    if not additions_are_recorded:
        manifest = json.loads((workspace / "workspace.json").read_bytes())
        del manifest["job"]["added"]
        (workspace / "workspace.json").write_text(json.dumps(manifest))
        curate(workspace)
    for _ in range(2):
        result = run_cli(*first_command[:-1], workspace).json
        assert (result["pool"]["read"], result["gold_pairs"]) == (245, expected.gold_pairs)
        assert result["steps_run"] == []
    if additions_are_recorded:
        result = run_cli("curate", workspace, "--add-pool", "", "--json").json
        assert (result["pool"]["read"], result["gold_pairs"]) == (240, expected.gold_pairs)
