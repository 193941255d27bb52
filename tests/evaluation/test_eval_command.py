"""The `eval` command with local models, and benchmarks in `train` and `curate`."""

import shutil
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import benchmark_rows
import pytest
from benchmark_rows import make_judgebench_row, make_rmb_row
from support import (
    PREFSMITH,
    compute_stock_scores,
    generate_learnable_pairs,
    make_pair,
    make_user_message,
    read_jsonl,
    run_cli,
    save_tiny_model,
    write_jsonl,
)

import prefsmith
from prefsmith import PrefsmithError
from prefsmith.data.benchmark_registry import BENCHMARK_LOCATIONS
from prefsmith.evaluation.benchmarks import BENCHMARK_SPECS
from prefsmith.model.packing import PackPlanner

PAIRS = generate_learnable_pairs(12, prompts=6)
END_OF_TURN_TOKEN_ID = 2


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pairs_path(tmp_path):
    return write_jsonl(tmp_path / "custom.jsonl", PAIRS)


def test_eval_compares_models_and_score_files_on_all_benchmarks(tmp_path, tiny_base, tiny_reward_model):
    benchmarks = benchmark_rows.write_all_benchmarks(tmp_path)
    train_path = write_jsonl(tmp_path / "train.jsonl", generate_learnable_pairs(200))
    trained_model = prefsmith.train(
        train_path, tiny_base, tmp_path / "trained", learning_rate=3e-3, epochs=4
    ).output
    flags = [argument for benchmark in benchmarks for argument in ("--benchmark", benchmark)]
    output = run_cli("eval", tiny_reward_model, trained_model, *flags, "--json").json
    assert list(output["benchmarks"]) == list(BENCHMARK_SPECS)
    assert all(result["partial"] for result in output["benchmarks"].values())

    trained_evaluation = output["contenders"][str(trained_model)]
    trained_scores = [result["score"] for result in trained_evaluation["benchmarks"].values()]
    assert all(score > 85 for score in trained_scores)
    assert trained_evaluation["average"] is None
    baseline_score, trained_score = (
        evaluation["benchmarks"]["rewardbench"]["score"] for evaluation in output["contenders"].values()
    )
    assert trained_score > baseline_score
    assert trained_evaluation["gain"]["rewardbench"]["value"] == pytest.approx(trained_score - baseline_score)
    assert len(trained_evaluation["benchmarks"]["ppe-correctness"]["best_of_n"]["MBPP-Plus"]["model"]) == 32

    # The trained model's file sorts first.
    score_paths = sorted(
        (tmp_path / "prefsmith-eval/scores").iterdir(), key=lambda path: "trained" not in path.name
    )
    rerun = prefsmith.eval([tiny_reward_model], benchmarks, scores=score_paths)
    assert rerun.scored == 0
    assert rerun.correlations[0].spearman == pytest.approx(1)
    file_results = rerun.contenders[str(score_paths[0])].benchmarks
    assert [result.score for result in file_results.values()] == trained_scores
    report_html = rerun.report.read_text()
    for expected_text in ("Correlation between benchmarks", "Partial: ", "The worst mistakes"):
        assert expected_text in report_html


def test_benchmark_all_loads_from_the_registered_locations(tmp_path, tiny_reward_model, monkeypatch):
    benchmarks = benchmark_rows.write_all_benchmarks(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name, path in (benchmark.split("=") for benchmark in benchmarks):
        locations = []
        for file in sorted(Path(path).glob("*")) or [Path(path)]:
            repository = tmp_path / "repositories" / file.stem
            repository.mkdir(parents=True)
            shutil.copy(file, repository)
            locations.append(f"hf:{repository}")
        monkeypatch.setitem(BENCHMARK_LOCATIONS, name, locations)
    local_result = prefsmith.eval(tiny_reward_model, benchmarks)
    fetched_result = prefsmith.eval(tiny_reward_model, "all")
    assert fetched_result.benchmarks == local_result.benchmarks
    assert fetched_result.scored == 0


def test_rewards_on_custom_pairs_match_transformers_and_score(tmp_path, pairs_path, tiny_reward_model):
    result = prefsmith.eval(tiny_reward_model, pairs_path, output=tmp_path / "out", dtype="float32")
    (score_path,) = (tmp_path / "out/scores").iterdir()
    expected_rewards = compute_stock_scores(tiny_reward_model, PAIRS).tolist()
    stored_rewards = [row["scores"] for row in read_jsonl(score_path)]
    assert stored_rewards == [pytest.approx(rewards, abs=1e-4) for rewards in expected_rewards]
    score_result = prefsmith.score(tiny_reward_model, pairs_path, tmp_path / "scored.jsonl", dtype="float32")
    file_result = prefsmith.eval(benchmark=PAIRS, scores=score_result.output).benchmarks["pairs"]
    assert result.benchmarks["custom"].score == pytest.approx(score_result.accuracy) == file_result.score


def test_prompt_shared_across_subsets_is_computed_once(tmp_path, tiny_reward_model, monkeypatch):
    rows = [make_rmb_row("Helpfulness", loser_count, index) for loser_count in (0, 4) for index in range(60)]
    batches = []
    prepare_batch = PackPlanner.prepare_batch

    def record_batch(planner, batch):
        batches.append(batch)
        return prepare_batch(planner, batch)

    def get_prompt_bytes(token_ids):
        # The first turn is the system prompt, so the second one ends the user's prompt.
        prompt_end = (token_ids == END_OF_TURN_TOKEN_ID).nonzero()[0][1]
        return token_ids[:prompt_end].tobytes()

    monkeypatch.setattr(PackPlanner, "prepare_batch", record_batch)
    data_path = write_jsonl(tmp_path / "rmb.jsonl", rows)
    result = prefsmith.eval(tiny_reward_model, f"rmb={data_path}", pack_tokens=10_000)
    prompts_per_batch = [set(map(get_prompt_bytes, batch)) for batch in batches]
    assert len(batches) > 1
    assert sum(map(len, prompts_per_batch)) == len(set().union(*prompts_per_batch)) == 60
    assert result.scored == sum(map(len, batches)) <= 60 * 5


def test_cached_rewards_are_reused_only_for_the_same_model_and_settings(tmp_path, pairs_path):
    model = save_tiny_model(tmp_path / "model")
    assert [prefsmith.eval(model, pairs_path, dtype="float32").scored for _ in range(2)] == [24, 0]
    assert prefsmith.eval(model, pairs_path, dtype="bfloat16").scored == 24
    save_tiny_model(model, num_hidden_layers=2)
    assert prefsmith.eval(model, pairs_path, dtype="float32").scored == 24


def test_killed_eval_resumes_from_cached_rewards(tmp_path, tiny_reward_model):
    pairs = [
        replace(pair, prompt=[make_user_message(f"{index} " * 200)])
        for index, pair in enumerate(generate_learnable_pairs(300))
    ]
    data_path = write_jsonl(tmp_path / "long.jsonl", pairs)

    def count_cached_rewards():
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect("file:prefsmith-eval/rewards.sqlite?mode=ro", uri=True)) as database,
        ):
            return database.execute("SELECT count(*) FROM rewards").fetchone()[0]
        return 0

    command = [*PREFSMITH, "eval", tiny_reward_model, "--benchmark", data_path, "--device", "cpu"]
    with subprocess.Popen(command) as process:
        while not count_cached_rewards():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    resumed = prefsmith.eval(tiny_reward_model, data_path, output="prefsmith-eval", device="cpu")
    uninterrupted = prefsmith.eval(tiny_reward_model, data_path, output="uninterrupted", device="cpu")
    assert 0 < resumed.scored < uninterrupted.scored
    assert resumed.benchmarks == uninterrupted.benchmarks


def test_overlong_conversation_is_counted_and_makes_the_score_partial(tmp_path, tiny_reward_model):
    data_path = write_jsonl(tmp_path / "custom.jsonl", [*PAIRS, make_pair(rejected="word " * 2000)])
    result = prefsmith.eval(tiny_reward_model, data_path).benchmarks["custom"]
    assert (result.rows, result.unscored, result.partial) == (12, {"too_long": 1}, True)
    arguments = ["eval", tiny_reward_model, "--benchmark", data_path]
    assert "PARTIAL" in run_cli(*arguments).stdout
    assert "could score no row of custom (too_long)" in run_cli(*arguments, "--max-tokens", 5).error


def test_benchmark_without_scorable_rows_is_skipped(tiny_reward_model):
    overlong_pairs = [make_pair("word " * 2000)]
    result = prefsmith.eval(tiny_reward_model, [overlong_pairs, [*PAIRS, make_pair(status="tie")]])
    assert list(result.left_out) == ["pairs"]
    assert list(result.benchmarks) == ["pairs-2"]
    assert result.benchmarks["pairs-2"].without_winner == 1


def test_redaction_effect_equals_the_accuracy_change_on_redacted_data(tiny_reward_model):
    def evaluate_with_address(address):
        pairs = [make_pair(f"Who is {index}?", f"Write to {address}", f"Ask {index}") for index in range(20)]
        return prefsmith.eval(tiny_reward_model, [*pairs, *PAIRS], dtype="float32").benchmarks["pairs"]

    original = evaluate_with_address("jane.roe@gmail.com")
    redacted = evaluate_with_address("[EMAIL]")
    assert original.redaction.pairs == 20
    assert redacted.redaction is None
    assert original.score != redacted.score
    assert original.redaction.change.value == pytest.approx((redacted.score - original.score) * 32 / 20)


def test_schema_error_names_the_benchmark_that_the_file_matches(tmp_path):
    path_by_name = dict(benchmark.split("=") for benchmark in benchmark_rows.write_all_benchmarks(tmp_path))
    for name in BENCHMARK_SPECS:
        for actual_name in BENCHMARK_SPECS.keys() - {name}:
            with pytest.raises(
                PrefsmithError, match=f"row 1 is not a valid .* give --benchmark {actual_name}=PATH"
            ):
                prefsmith.eval("unopened", f"{name}={path_by_name[actual_name]}")


def test_eval_rejects_missing_or_invalid_arguments(tmp_path, pairs_path, tiny_reward_model):
    assert "Give a MODEL" in run_cli("eval", "--benchmark", pairs_path).error
    assert "Give a --benchmark" in run_cli("eval", tiny_reward_model).error
    assert "nor one of all" in run_cli("eval", tiny_reward_model, "--benchmark", "rewardbnech").error
    assert (
        "did not write" in run_cli("eval", tiny_reward_model, "--benchmark", pairs_path, "-o", tmp_path).error
    )


def test_train_drops_benchmark_prompts_and_evaluates_its_model(tmp_path, pairs_path, tiny_base):
    rows = [make_judgebench_row("livecodebench", index=index) for index in range(4)]
    benchmark = f"judgebench={write_jsonl(tmp_path / 'judgebench.jsonl', rows)}"
    contaminated_pairs = [make_pair(rows[0]["question"].upper()), PAIRS[0]]
    train_path = write_jsonl(
        tmp_path / "train.jsonl", [*generate_learnable_pairs(40, seed=1), *contaminated_pairs]
    )
    flags = ["--model", tiny_base, "-o", "out", "--benchmark", benchmark, "--against", pairs_path, "--json"]
    output = run_cli("train", train_path, *flags).json
    assert output["dropped"] == {"contaminated": 2}
    rerun = prefsmith.eval("out", benchmark, output="out.eval")
    assert rerun.scored == 0
    assert rerun.benchmarks["judgebench"].score == output["benchmarks"]["judgebench"]["score"]


def test_curate_drops_benchmark_prompts_and_evaluates_every_model(
    tmp_path, pairs_path, tiny_base, monkeypatch
):
    pool = write_jsonl(tmp_path / "pool.jsonl", [*generate_learnable_pairs(100, seed=1), *PAIRS[:3]])
    gold = write_jsonl(tmp_path / "gold.jsonl", [*generate_learnable_pairs(60, seed=2), PAIRS[3]])
    result = prefsmith.curate(pool, tiny_base, "work", gold=gold, tune="head", benchmark=pairs_path.name)
    assert (result.pool.dropped["contaminated"], result.gold_dropped) == (3, {"contaminated": 1})
    assert list(result.benchmarks) == ["raw_plus_gold", "gold_only", "curated", "curated_hard"]
    assert "eval/report.html" in result.report.read_text()
    monkeypatch.chdir(tmp_path / "work")
    assert "over raw plus gold" in run_cli("curate", ".").stdout
