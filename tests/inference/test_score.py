"""The `score` command."""

import shutil

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    SMOL,
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    read_jsonl,
    run_cli,
    save_tiny_model,
    write_jsonl,
)

from prefsmith import PrefsmithError, score
from prefsmith.data.readers import json_files


@pytest.fixture
def input_path(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", generate_learnable_pairs(3))


def test_scores_match_transformers_in_input_order(tmp_path, tiny_reward_model, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 2000)
    pairs = [
        *generate_learnable_pairs(20, prompts=5),
        make_pair(),
        make_pair(),
        make_pair().flipped(),
        make_pair("q", "same", "same"),
    ]
    input_path = write_jsonl(
        tmp_path / "in.jsonl", [pair.to_record() | {"score_chosen": 9} for pair in pairs]
    )
    flags = ["-o", tmp_path / "out.jsonl", "--dtype", "float32", "--json"]
    result = run_cli("score", tiny_reward_model, input_path, *flags).json
    rows = read_jsonl(tmp_path / "out.jsonl")
    expected_rewards = compute_stock_scores(tiny_reward_model, pairs)
    actual_rewards = torch.tensor([[row["score_chosen"], row["score_rejected"]] for row in rows])
    torch.testing.assert_close(actual_rewards, expected_rewards, atol=1e-4, rtol=0)
    assert [(row["id"], row["meta"]) for row in rows] == [(pair.id, {"score_chosen": 9}) for pair in pairs]
    assert result["pairs"] == 24
    assert result["score_seconds"] > 0
    assert result["accuracy"] == pytest.approx(
        100 * int((expected_rewards[:, 0] > expected_rewards[:, 1]).sum()) / 24
    )


def test_overlong_pair_keeps_its_row_and_is_counted(tmp_path, tiny_reward_model):
    input_path = write_jsonl(tmp_path / "in.jsonl", [make_pair("word " * 2000), make_pair()])
    result = score(tiny_reward_model, input_path, tmp_path / "out.parquet")
    overlong_score, short_score = pq.read_table(result.output)["score_chosen"].to_pylist()
    assert overlong_score is None
    assert isinstance(short_score, float)
    assert (result.pairs, result.unscored) == (2, {"too_long": 1})
    assert read_jsonl(tmp_path / "out.parquet.dropped.jsonl")[0]["row"] == 1


def test_malformed_line_fails_before_the_model_loads(tmp_path, input_path):
    input_path.write_text(input_path.read_text() + "{oops\n")
    error = run_cli("score", "./no-model-needed", input_path, "-o", tmp_path / "out.jsonl").error
    assert f"{input_path}, row 4" in error
    assert "prefsmith clean" in error


def test_model_without_trained_head_is_rejected(tmp_path, input_path, tiny_base):
    output = tmp_path / "out.jsonl"
    output.write_text("earlier")
    for model in (SMOL, tiny_base, save_tiny_model(tmp_path / "two-labels", num_labels=2)):
        error = run_cli("score", model, input_path, "-o", output).error
        assert f"{model} has no trained one-label reward head" in error
        assert "prefsmith train" in error
    assert output.read_text() == "earlier"


@pytest.mark.parametrize(
    ("missing_pattern", "message"),
    [
        ("directory", "does not exist"),
        ("config.json", "no config.json"),
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "Cannot load"),
    ],
)
def test_error_names_the_missing_model_file(
    tmp_path, input_path, tiny_reward_model, missing_pattern, message
):
    model = tmp_path / "model"
    if missing_pattern != "directory":
        for file in shutil.copytree(tiny_reward_model, model).glob(missing_pattern):
            file.unlink()
    with pytest.raises(PrefsmithError, match=message):
        score(model, input_path, tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"score.weight": torch.full((1, 32), torch.nan)}, "not finite"),
        ({"model.norm.weight": None}, "lacks weights"),
    ],
)
def test_non_finite_or_missing_weights_are_rejected(
    tmp_path, input_path, tiny_reward_model, overrides, message
):
    weights_path = shutil.copytree(tiny_reward_model, tmp_path / "model") / "model.safetensors"
    weights = load_file(weights_path) | overrides
    weights = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(weights, weights_path, {"format": "pt"})
    with pytest.raises(PrefsmithError, match=message):
        score(weights_path.parent, input_path, tmp_path / "out.jsonl")
