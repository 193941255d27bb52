"""Tests of the summaries and tables of results, and of `score`, `rank` and `eval` on objects in memory."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic_core import to_json
from support import generate_learnable_pairs, make_pair, read_jsonl, write_jsonl

import prefsmith
from prefsmith.core.confidence_intervals import Estimate, Slice
from prefsmith.data.results import Result

PAIRS = generate_learnable_pairs(8)


@dataclass(frozen=True)
class ExampleResult(Result):
    accuracy: Estimate
    dropped: dict[str, int]
    slices: dict[str, dict[str, Slice]]
    output: Path | None = None


@pytest.fixture(scope="module")
def reward_model(tiny_reward_model):
    return prefsmith.RewardModel(tiny_reward_model, dtype="float32", max_tokens=100)


def test_summary_is_brief_and_escaped():
    counts = {"<img src=x>\x1b[2J": 1} | {f"reason {index}": index for index in range(10_000)}
    result = ExampleResult(Estimate(81.26, 75, 90), counts, {})
    assert repr(result).startswith(
        "ExampleResult\n  accuracy: 81.3 (75.0 to 90.0)\n  dropped: <img src=x>\\x1b"
    )
    assert len(str(result)) < 500
    assert "<img" not in result._repr_html_() and "&lt;img src=x&gt;" in result._repr_html_()


def test_nested_fields_become_tables():
    estimate = Estimate(80, 70, 90)
    result = ExampleResult(estimate, {}, {"source": {"web": Slice(5, estimate)}})
    assert result.table_names == ["dropped", "slices"]
    assert result.to_pandas("slices").to_dict("records") == [
        {"name": "source", "key": "web", "pairs": 5, "accuracy": 80, "accuracy.low": 70, "accuracy.high": 90}
    ]
    assert result.to_pandas("dropped")["value"].sum() == 0
    with pytest.raises(prefsmith.PrefsmithError, match="did you mean `slices`"):
        result.to_arrow("slice")


@pytest.mark.parametrize("name", ["out.jsonl", "out.json", "out.jsonl.gz", "out.parquet"])
def test_output_table_reads_back_as_the_same_pairs(tmp_path, name):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    tool_pair = prefsmith.Pair(PAIRS[0].prompt, [call], PAIRS[1].rejected, meta={"a": [1]})
    output = prefsmith.clean([make_pair(meta={"a": "text"}), tool_pair], tmp_path / name).output
    result = ExampleResult(Estimate(1, 0, 2), {}, {}, output)
    for table in (result.to_arrow(), result.to_pandas()):
        assert list(prefsmith.read_pairs(table)) == list(prefsmith.read_pairs(output))


def test_score_in_memory_matches_the_file(tmp_path, monkeypatch, reward_model, tiny_reward_model):
    monkeypatch.chdir(tmp_path)
    pairs = [make_pair(chosen="long " * 200), *PAIRS]
    result = prefsmith.score(reward_model, pairs)
    assert result.output is None and not list(tmp_path.iterdir())
    expected = prefsmith.score(tiny_reward_model, pairs, "out.jsonl", dtype="float32", max_tokens=100)
    assert result.to_arrow() == expected.to_arrow() and result.accuracy == expected.accuracy
    assert result.to_arrow()["score_chosen"].to_pylist() == [
        row["score_chosen"] for row in read_jsonl(expected.output)
    ]
    assert result.to_pandas("dropped_rows")["reason"].tolist() == ["too_long"]
    assert json.loads(to_json(result)).keys() == json.loads(to_json(expected)).keys()
    with pytest.raises(prefsmith.PrefsmithError, match="`max_tokens` cannot change a loaded model"):
        prefsmith.score(reward_model, pairs, max_tokens=50)


def test_result_is_an_input(tmp_path, reward_model):
    expected_ids = [pair.id for pair in PAIRS]
    for cleaned in (prefsmith.clean(PAIRS), prefsmith.clean(PAIRS, tmp_path / "out.jsonl")):
        assert [
            pair.id for pair in prefsmith.read_pairs([prefsmith.score(reward_model, cleaned)])
        ] == expected_ids
    for value in (ExampleResult(Estimate(1, 0, 2), {}, {}), reward_model):
        with pytest.raises(prefsmith.PrefsmithError, match=type(value).__name__):
            prefsmith.clean(value)


def test_rank_in_memory_matches_direct_scores(reward_model):
    responses = ["great", "awful", "table"]
    [row] = prefsmith.rank(reward_model, [{"prompt": "Why?", "responses": responses}]).to_arrow().to_pylist()
    assert row["scores"] == pytest.approx(reward_model.score_responses("Why?", responses), abs=1e-5)
    assert row["best"] == row["scores"].index(max(row["scores"]))


def test_eval_takes_loaded_models_with_their_own_settings(tmp_path, monkeypatch, tiny_reward_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_reward_model, "model")
    write_jsonl(Path("mine.jsonl"), [*PAIRS, make_pair(chosen="long " * 200)])
    model, short_model = prefsmith.RewardModel("model"), prefsmith.RewardModel("model", max_tokens=100)
    with monkeypatch.context() as patch:
        patch.delattr(prefsmith.RewardModel, "_load_model")
        result = prefsmith.eval([model, short_model], "mine.jsonl")
        assert prefsmith.eval(model, "mine.jsonl").scored == 0
    scores = result.to_pandas()
    assert scores[["model", "rows"]].values.tolist() == [["model", 9], ["model (2)", 8]]
    assert "model (2) on mine (partial)" in repr(result)
    assert all(result.to_pandas(name) is not None for name in result.table_names)
    assert prefsmith.eval("model", "mine.jsonl", output="other").benchmarks == result.benchmarks
    with pytest.raises(prefsmith.PrefsmithError, match="`normalize` cannot change a loaded model"):
        prefsmith.eval(model, "mine.jsonl", normalize=True)
    Path("model/model.safetensors").touch()
    with pytest.raises(prefsmith.PrefsmithError, match="changed after it was loaded"):
        prefsmith.eval(model, "mine.jsonl")
