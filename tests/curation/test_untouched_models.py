"""Trained reward models that the user gives are baselines for the curated model."""

import shutil

import numpy as np
import pytest
from mock_reward_server import serve_rewards
from support import (
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    run_cli,
    save_tiny_model,
    write_jsonl,
)

from prefsmith import curate
from prefsmith.curation.comparison.untouched_models import compare_on_common_pairs, create_titles
from prefsmith.curation.results import UntouchedBaseline
from prefsmith.data.text.sketches import iter_pair_sketches
from prefsmith.inference.trained_pairs import save_trained_pairs

POOL, GOLD = generate_learnable_pairs(60, seed=1), generate_learnable_pairs(40, seed=2)
TEST = [*generate_learnable_pairs(39, seed=3), make_pair("word " * 150, "kind", "rude")]
SETTINGS = {"gold": GOLD, "test": TEST, "tune": "head", "dtype": "float32", "folds": 3}


def compute_stock_accuracy(model, pairs):
    scores = compute_stock_scores(model, pairs)
    return pytest.approx(100 * (scores[:, 0] > scores[:, 1]).float().mean().item())


def test_base_and_filter_models_are_compared_on_common_pairs(tmp_path):
    base_model = save_tiny_model(tmp_path / "a/curated")
    save_trained_pairs(iter_pair_sketches(TEST[:10], "first-turn"), "first-turn", base_model, base_model)
    short_model = save_tiny_model(tmp_path / "b/curated", max_position_embeddings=128, num_hidden_layers=1)
    benchmark = write_jsonl(tmp_path / "mine.jsonl", generate_learnable_pairs(20, seed=4))
    workspace = tmp_path / "workspace"
    filter_models = [str(short_model), str(base_model)]
    result = curate(
        POOL, base_model, workspace, filter_model=filter_models, benchmark=str(benchmark), **SETTINGS
    )

    base, short = result.test.untouched
    assert (base.title, short.title) == (f"untouched {base_model}", f"untouched {short_model}")
    assert (base.pairs, base.trained_on, base.unscored) == (30, 10, 0)
    assert (short.pairs, short.trained_on, short.unscored) == (39, 0, 1)
    for baseline, pairs in ((base, TEST[10:]), (short, TEST[:39])):
        assert baseline.accuracy.value == compute_stock_accuracy(baseline.model, pairs)
        assert baseline.curated_accuracy.value == compute_stock_accuracy(result.model, pairs)
        assert baseline.gain.value == pytest.approx(baseline.curated_accuracy.value - baseline.accuracy.value)
        ((name, scores),) = baseline.benchmarks.items()
        assert scores.curated_score == result.benchmarks["curated"].benchmarks[name].score
        assert scores.gain.value == pytest.approx(scores.curated_score - scores.score)
    assert "was trained on 10, so 30 are compared. Every final model starts from it" in base.verdict
    assert "cannot score 1, so 39 are compared" in short.verdict and "starts from" not in short.verdict
    assert "raw_plus_gold" in (workspace / "eval/results.json").read_text()
    assert base.verdict in result.report.read_text()

    rerun = curate(workspace)
    assert rerun.steps_run == [] and rerun.test == result.test
    assert short.verdict in run_cli("curate", workspace).stdout


def test_served_model_is_scored_once_and_backbone_is_no_baseline(tmp_path, tiny_base):
    rewards = {pair.chosen[0]["content"]: 1 for pair in (*POOL, *GOLD, *TEST)}
    with serve_rewards(rewards) as server:
        result = curate(POOL, tiny_base, tmp_path, filter_model=server.url, **SETTINGS)
        (baseline,) = result.test.untouched
        assert baseline.accuracy.value == 100 and baseline.verdict.startswith(f"Keep untouched {server.url}")
        server.scored_responses.clear()
        assert curate(tmp_path).steps_run == [] and not rewards.keys() & set(server.scored_responses)
        # The same URL now serves another model, which the rewards of the probe requests reveal.
        rewards.clear()
        rewards["4"] = 5
        (baseline,) = curate(tmp_path).test.untouched
    assert baseline.accuracy.value == 0 and baseline.verdict.startswith("Replace untouched")


def test_base_model_with_unknown_input_format_is_reported_without_comparison(tmp_path, tiny_reward_model):
    model = shutil.copytree(tiny_reward_model, tmp_path / "<b>model")
    (model / "chat_template.jinja").unlink()
    result = curate(POOL, model, tmp_path / "workspace", **SETTINGS)
    (baseline,) = result.test.untouched
    assert baseline.gain is None and "could not be evaluated: The input format" in baseline.verdict
    page = result.report.read_text()
    assert "untouched &lt;b&gt;model could not" in page and "<b>model" not in page


@pytest.mark.parametrize(
    ("pair_count", "correct_count", "trained_count", "expected_prefix"),
    [
        (200, 120, 0, "Replace it: the curated model is 15.0 points above it."),
        (200, 180, 0, "Keep it: the curated model is 15.0 points below it."),
        (1000, 751, 0, "Keep it: the curated model is within 2 points of it."),
        (40, 29, 0, "Keep it for now: the curated model is 2.5 points above it (within chance). About "),
        (40, 40, 40, "No test pair is left to compare the curated model with it. Of the 40 test pairs"),
    ],
)
def test_verdict_says_whether_to_replace_model(pair_count, correct_count, trained_count, expected_prefix):
    indices = np.arange(pair_count)
    baseline = compare_on_common_pairs(
        UntouchedBaseline("model", "it", is_base_model=False),
        np.where(indices < correct_count, 1.0, -1.0),
        indices < trained_count,
        indices < 0.75 * pair_count,
        list(map(str, indices)),
    )
    assert baseline.verdict.startswith(expected_prefix)


def test_titles_are_short_and_unique():
    assert create_titles(["/a/model", "/b/model", "/a/other", "org/other", "/a/other"]) == {
        "/a/model": "untouched /a/model",
        "/b/model": "untouched /b/model",
        "/a/other": "untouched other",
        "org/other": "untouched org/other",
    }
