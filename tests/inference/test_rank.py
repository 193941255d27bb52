"""The `rank` command."""

import pytest
from support import compute_stock_scores, make_pair, read_jsonl, read_pair_texts, run_cli, write_jsonl

from prefsmith import PrefsmithError, rank

RESPONSES = ["Yes.", "No, never.", "Perhaps so.", "Yes."]


def test_rank_writes_best_response_and_best_worst_pairs(tmp_path, tiny_reward_model):
    pairs = [make_pair("Well?", response) for response in RESPONSES]
    expected_rewards = compute_stock_scores(tiny_reward_model, pairs)[:, 0].tolist()
    rows = [
        {"prompt": "Long?", "responses": ["a", "word " * 200]},
        {"prompt": "Well?", "responses": RESPONSES, "scores": "theirs"},
        {"question": "Same?", "answers": [{"answer": "a"}, {"answer": "a"}]},
    ]
    input_path = write_jsonl(tmp_path / "in.jsonl", rows)
    pairs_path = tmp_path / "pairs.parquet"
    flags = ["--pairs-output", pairs_path, "--dtype", "float32", "--max-tokens", 100, "--json"]
    result = run_cli("rank", tiny_reward_model, input_path, "-o", tmp_path / "out.jsonl", *flags).json
    assert (result["prompts"], result["responses"], result["pairs"]) == (3, 8, 1)
    assert result["unscored"] == {"too_long": 1}

    overlong_row, ranked_row, _ = read_jsonl(tmp_path / "out.jsonl")
    assert (overlong_row["scores"], overlong_row["best"]) == (None, None)
    assert ranked_row["meta"] == {"scores": "theirs"}
    assert ranked_row["scores"] == pytest.approx(expected_rewards, abs=1e-4)
    assert ranked_row["best"] == expected_rewards.index(max(expected_rewards))
    worst_index = expected_rewards.index(min(expected_rewards))
    assert read_pair_texts(pairs_path) == [("Well?", RESPONSES[ranked_row["best"]], RESPONSES[worst_index])]

    ranking_path = rank(tiny_reward_model, input_path, tmp_path / "out.parquet", max_tokens=100).output
    assert read_pair_texts(ranking_path, pairing="best-worst") == read_pair_texts(pairs_path)


def test_rank_keeps_reasoning_and_tools(tmp_path, tiny_reward_model):
    responses = [{"content": text, "reasoning_content": f"So {text}"} for text in RESPONSES[:2]]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    rows = [{"prompt": "Well?", "responses": responses, "tools": tools}]
    result = rank(tiny_reward_model, rows, tmp_path / "out.jsonl", pairs_output=tmp_path / "pairs.jsonl")
    (row,), (pair,) = read_jsonl(result.output), read_jsonl(result.pairs_output)
    assert row["response_meta"] == [{"reasoning_content": f"So {text}"} for text in row["responses"]]
    assert pair["chosen"] == [{"role": "assistant", **responses[row["best"]]}] and not pair["meta"]
    assert row["tools"] == tools


def test_rank_rejects_rows_without_responses(tmp_path, tiny_reward_model):
    with pytest.raises(PrefsmithError, match="row 1: it needs a prompt and a list of responses"):
        rank(tiny_reward_model, [{"prompt": "Q", "samples": ["a"]}], tmp_path / "out.jsonl")


def test_rank_keeps_response_fields_and_skips_cut_off_responses(tmp_path, tiny_reward_model):
    rewards = compute_stock_scores(tiny_reward_model, [make_pair("Well?", text) for text in RESPONSES[:3]])[
        :, 0
    ]
    responses = [
        {"content": RESPONSES[index], "model": f"policy-{position}", "count": 1, "cut_off": position == 0}
        for position, index in enumerate(rewards.argsort(descending=True).tolist())
    ]
    rows = [{"prompt": make_pair("Well?").prompt, "responses": items} for items in (responses, responses[:1])]
    result = rank(tiny_reward_model, rows, tmp_path / "out.parquet", pairs_output=tmp_path / "pairs.jsonl")
    assert [row["best"] for row in result.to_arrow().to_pylist()] == [1, 0]
    assert "policy-2" in str(result.to_arrow()["response_meta"][0])
    (pair,) = read_jsonl(tmp_path / "pairs.jsonl")
    assert (pair["meta"]["model_chosen"], pair["meta"]["model_rejected"]) == ("policy-1", "policy-2")
