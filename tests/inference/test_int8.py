"""`--dtype int8` in every command that accepts it."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
from support import compute_stock_scores, generate_learnable_pairs, read_jsonl, run_cli, save_tiny_model
from transformers import AutoModelForSequenceClassification

import prefsmith
from prefsmith import PrefsmithError, RewardModel
from prefsmith.core.settings.training import CurateSettings, TrainSettings
from prefsmith.data.writing import write_records
from prefsmith.inference.float32_agreement import AgreementSample, Float32Agreement
from prefsmith.model import hardware, int8_linear

PAIRS = generate_learnable_pairs(10)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}


@pytest.fixture
def pairs_path(tmp_path):
    write_records((pair.to_record() for pair in PAIRS), tmp_path / "pairs.jsonl")
    return tmp_path / "pairs.jsonl"


def score_pairs(reward_model):
    return np.array(reward_model.score_groups([pair.conversations for pair in PAIRS]))


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("gemma3_text", {}),
        ("phi3", {}),
        ("qwen3_moe", EXPERTS),
        ("bert", {"max_position_embeddings": 128}),
        ("modernbert", {}),
    ],
)
def test_rewards_are_close_to_stock_float32_and_exact_without_quantization(tmp_path, model_type, config):
    model = save_tiny_model(tmp_path, model_type, **config)
    expected = compute_stock_scores(model, PAIRS).numpy()
    reward_model = RewardModel(model, dtype="int8", device="cpu")
    rewards = score_pairs(reward_model)
    assert 1e-4 < (rewards - expected).std() < 0.2 * expected.std()
    with reward_model.scorer.disable_quantization():
        assert score_pairs(reward_model) == pytest.approx(expected, abs=1e-4)
    assert (score_pairs(reward_model) == rewards).all()


def test_bfloat16_checkpoint_is_compared_in_float32(tmp_path):
    model = save_tiny_model(tmp_path)
    AutoModelForSequenceClassification.from_pretrained(model).bfloat16().save_pretrained(model)
    expected = score_pairs(RewardModel(model, dtype="float32"))
    reward_model = RewardModel(model, dtype="int8", device="cpu")
    assert (score_pairs(reward_model) - expected).std() < 0.1 * expected.std()
    with reward_model.scorer.disable_quantization():
        assert score_pairs(reward_model) == pytest.approx(expected, abs=1e-4)


def test_rewards_do_not_depend_on_max_tokens(tiny_reward_model):
    limited, unlimited = (
        score_pairs(RewardModel(tiny_reward_model, dtype="int8", device="cpu", max_tokens=max_tokens))
        for max_tokens in (120, None)
    )
    assert (limited == unlimited).all()


def test_eval_reports_the_agreement_also_for_cached_rewards(tmp_path, tiny_reward_model, pairs_path):
    evaluate = partial(prefsmith.eval, tiny_reward_model, pairs_path, output=tmp_path / "eval", device="cpu")
    assert evaluate(dtype="float32").float32_agreement == {}
    for expected_count in (20, 0):
        result = evaluate(dtype="int8")
        assert result.scored == expected_count
        assert result.float32_agreement[str(tiny_reward_model)].reward_error > 1e-4


def test_score_and_rank_report_the_agreement(tmp_path, tiny_reward_model, pairs_path):
    output = tmp_path / "out.jsonl"
    arguments = [tiny_reward_model, pairs_path, "--dtype", "int8", "--device", "cpu"]
    result = run_cli("score", *arguments, "-o", output, "--json").json
    rewards = [[row["score_chosen"], row["score_rejected"]] for row in read_jsonl(output)]
    expected = Float32Agreement.from_rewards(rewards, compute_stock_scores(tiny_reward_model, PAIRS).tolist())
    assert result["dtype"] == "int8"
    assert result["float32_agreement"] == pytest.approx(asdict(expected), rel=0.01)

    write_records([{"prompt": "Well?", "responses": ["Yes.", "No.", "Perhaps."]}], pairs_path)
    assert " of 3 decisions changed, correlation " in run_cli("rank", *arguments, "-o", output).stdout


def test_low_agreement_is_a_warning(tmp_path, tiny_reward_model, pairs_path, monkeypatch):
    monkeypatch.setattr(int8_linear, "_MAX_INTEGER", 3)
    flags = ["-o", tmp_path / "out.jsonl", "--dtype", "int8", "--device", "cpu"]
    assert "Use --dtype auto" in run_cli("score", tiny_reward_model, pairs_path, *flags).stderr


def test_agreement_has_known_values():
    agreement = Float32Agreement.from_rewards([[3, 0], [0, 4], [7]], [[4, 0], [3, 0], [7]])
    assert agreement == Float32Agreement(3, 2, 1, 0.0, pytest.approx((26 / 5) ** 0.5))
    assert Float32Agreement.from_rewards([[1.0]], [[1.0]]) == Float32Agreement(1, 0, 0, None, 0.0)


@pytest.mark.parametrize(("row_count", "sample_size"), [(3, 3), (100, 10), (2000, 40), (50_000, 200)])
def test_sample_is_bounded_and_spans_the_rows(tiny_reward_model, monkeypatch, row_count, sample_size):
    sampled_rows = []
    reward_model = RewardModel(tiny_reward_model)
    monkeypatch.setattr(reward_model, "score_groups", lambda groups, _: sampled_rows.extend(groups) or groups)
    agreement_sample = AgreementSample("int8")
    for index in range(row_count):
        agreement_sample.add_row(index, [index])
    agreement = agreement_sample.measure_agreement(reward_model, ([index] for index in range(row_count)))
    assert (agreement.rows, agreement.reward_error) == (sample_size, 0)
    assert np.mean(sampled_rows) / row_count == pytest.approx(0.5, abs=0.2)


def test_head_is_trained_on_int8_features_that_are_cached_separately(tmp_path, tiny_base, pairs_path):
    for dtype in ("float32", "int8"):
        settings = {"tune": "head", "dtype": dtype, "device": "cpu", "cache": tmp_path / "cache"}
        prefsmith.train(
            generate_learnable_pairs(60), tiny_base, tmp_path / dtype, normalize_to=pairs_path, **settings
        )
    assert len(list((tmp_path / "cache").glob("*.sqlite"))) == 2
    expected, actual = (compute_stock_scores(tmp_path / dtype, PAIRS) for dtype in ("float32", "int8"))
    assert 0.95 < np.corrcoef(expected.flatten(), actual.flatten())[0, 1] < 1 - 1e-7


def test_int8_is_rejected_where_it_cannot_run(tmp_path, monkeypatch):
    with pytest.raises(PrefsmithError, match=r"cannot fine-tune\. Use --tune head"):
        TrainSettings.from_values({"dtype": "int8"})
    with pytest.raises(PrefsmithError, match=r"cannot fine-tune\. Use --filter-tune head"):
        CurateSettings.from_values({"dtype": "int8", "filter_tune": "lora"})
    with pytest.raises(PrefsmithError, match="only on a CPU"):
        hardware.choose_dtype("int8", torch.device("cuda"))
    # GPT-2's projections are not `nn.Linear`.
    with pytest.raises(PrefsmithError, match="no layer to quantize in GPT2"):
        RewardModel(save_tiny_model(tmp_path, "gpt2"), dtype="int8", device="cpu")
    monkeypatch.setattr(hardware, "has_cpu_feature", lambda _: False)
    with pytest.raises(PrefsmithError, match="needs an x86 CPU with AVX2"):
        hardware.choose_dtype("int8", torch.device("cpu"))
