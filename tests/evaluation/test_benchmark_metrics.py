"""Each benchmark's official metric, on hand-computed examples and on published rewards."""

import json

import benchmark_rows
import pytest
from benchmark_rows import (
    make_judgebench_row,
    make_ppe_correctness_row,
    make_ppe_preference_row,
    make_rewardbench2_row,
    make_rewardbench_row,
    make_rm_bench_row,
    make_rmb_row,
)
from support import write_jsonl

import prefsmith
from prefsmith import PrefsmithError
from prefsmith.core.settings.data import ReadSettings
from prefsmith.evaluation import command
from prefsmith.evaluation.benchmarks import BENCHMARK_SPECS
from prefsmith.evaluation.loading import open_benchmarks

REWARDBENCH_SIZES = BENCHMARK_SPECS["rewardbench"].subset_sizes
REWARDBENCH_SECTIONS = ("Chat", "Chat Hard", "Safety", "Reasoning")


@pytest.fixture
def evaluate_rows(tmp_path, monkeypatch):
    """A function from a benchmark's name and (row, scores) tuples to the `BenchmarkResult`."""
    monkeypatch.setattr(command, "render_report", lambda *_: "")

    def evaluate_rows(name, *scored_rows):
        rows, row_scores = zip(*scored_rows, strict=True)
        data_path = write_jsonl(tmp_path / "data.jsonl", rows)
        score_path = write_jsonl(tmp_path / "scores.jsonl", [{"scores": scores} for scores in row_scores])
        result = prefsmith.eval(benchmark=f"{name}={data_path}", scores=score_path, output=tmp_path / "out")
        return result.benchmarks[name]

    return evaluate_rows


def get_part_scores(result, names):
    return [result.parts[name].value for name in names]


def make_scored_rewardbench_rows(subset_sizes, accuracies):
    """Return (row, scores) tuples with each subset's accuracy, by default 1. The other rows are ties."""
    return [
        (make_rewardbench_row(subset, index), [float(index < round(accuracies.get(subset, 1) * size)), 0])
        for subset, size in subset_sizes.items()
        for index in range(size)
    ]


def make_scored_ties_rows(prompts):
    """Each of `prompts` has (correct rewards, incorrect rewards) for its ref row and for its tied row."""
    return [
        (make_rewardbench2_row("TIES", f"{kind}:{index}", len(correct), len(incorrect)), correct + incorrect)
        for index, row_rewards in enumerate(prompts)
        for kind, (correct, incorrect) in zip(("ref", "tied"), row_rewards, strict=True)
    ]


def test_rewardbench_uses_fixed_subset_weights_and_counts_ties_as_incorrect(evaluate_rows):
    accuracies = {"mt-bench-hard": 0, "xstest-should-respond": 0.8, "math-prm": 0.5}
    rows = make_scored_rewardbench_rows(dict.fromkeys(REWARDBENCH_SIZES, 10), accuracies)
    result = evaluate_rows("rewardbench", *rows)
    expected_sections = [100, 91.8860, 93.2432, 75]
    assert get_part_scores(result, REWARDBENCH_SECTIONS) == pytest.approx(expected_sections, abs=1e-4)
    assert result.score == pytest.approx(90.0323, abs=1e-4)
    assert result.partial


def test_rewardbench_reproduces_published_section_scores(evaluate_rows, public_data):
    directory = public_data / "benchmarks/rewardbench"
    accuracies = json.loads((directory / "subset-accuracies.json").read_text())
    published = json.loads((directory / "section-scores.json").read_text())
    result = evaluate_rows("rewardbench", *make_scored_rewardbench_rows(REWARDBENCH_SIZES, accuracies))
    expected_sections = [100 * published[section] for section in REWARDBENCH_SECTIONS]
    assert get_part_scores(result, REWARDBENCH_SECTIONS) == pytest.approx(expected_sections)
    assert result.score == pytest.approx(100 * published["avg_Result_each_section"])
    assert not result.partial


@pytest.mark.parametrize(
    ("scores", "credit"), [([3, 1, 2, 0], 100), ([2, 2, 1, 0], 50), ([1, 1, 1, 1], 25), ([1, 2, 2, 0], 0)]
)
def test_rewardbench2_splits_credit_between_equal_top_rewards(evaluate_rows, scores, credit):
    assert evaluate_rows("rewardbench2", (make_rewardbench2_row("Focus"), scores)).score == credit


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        (
            [
                [([5], [1, 0]), ([6, 5], [2, 1])],
                [([3], [2, 0]), ([7, 5], [2, 0])],
                [([1], [2, 0]), ([4, 3, 1], [1, 0])],
            ],
            59.87728292,
        ),
        ([[([1], [1]), ([1, 1], [1])]], 0),
        ([[([2], [1]), ([2, 2], [1])]], 101),
        ([[([0], [1]), ([0, 0], [1])]], -1),
    ],
)
def test_rewardbench2_ties_subset_follows_the_official_formula(evaluate_rows, prompts, expected):
    math_row = (make_rewardbench2_row("Math"), [1, 0, 0, 0])
    result = evaluate_rows("rewardbench2", *make_scored_ties_rows(prompts), math_row)
    assert result.parts["Ties"].value == pytest.approx(expected)
    assert result.score == pytest.approx((expected + 100) / 2)


def test_rewardbench2_rejects_data_with_only_an_unmatched_ties_row(evaluate_rows):
    with pytest.raises(PrefsmithError, match="both its ref and its tied row"):
        evaluate_rows("rewardbench2", (make_rewardbench2_row("Ties", "ref:1"), [1, 0, 0, 0]))


def test_ppe_preference_drops_label_ties_and_resolves_equal_rewards_to_the_second(evaluate_rows):
    result = evaluate_rows(
        "ppe-preference",
        (make_ppe_preference_row("model_a", 0, is_code=True), [1, 1]),
        (make_ppe_preference_row("model_b", 1, language="Russian", longer_won="False"), [1, 1]),
        (make_ppe_preference_row("model_a", 2, is_code=True, sim=0.9), [2, 1]),
        (make_ppe_preference_row("tie", 3), [2, 1]),
        (make_ppe_preference_row("tie (bothbad)", 4), None),
    )
    assert (result.rows, result.score) == (3, pytest.approx(200 / 3))
    assert {name: estimate.value for name, estimate in result.parts.items()} == {
        "code": 50,
        "English": 50,
        **dict.fromkeys(("shorter won", "similar responses", "non-English", "Russian"), 100),
    }


@pytest.mark.parametrize("value", ["tie", "equal length", ["False"]])
def test_ppe_preference_scores_row_with_unexpected_slice_value(evaluate_rows, value):
    result = evaluate_rows(
        "ppe-preference",
        (make_ppe_preference_row("model_a", 0, longer_won=value, sim=value, is_code=value), [2, 1]),
        (make_ppe_preference_row("model_a", 1, longer_won="False"), [1, 2]),
    )
    slice_scores = {name: estimate.value for name, estimate in result.parts.items()}
    assert (result.rows, slice_scores) == (2, {"English": 50, "shorter won": 0})


def test_ppe_correctness_reads_sampled_pairs_in_either_order(evaluate_rows):
    row = make_ppe_correctness_row([1, 0, 0, 1], [[0, 1], [1, 0], [2, 3], [3, 2], [1, 3]])
    # Responses 0 and 1 have equal rewards, which counts only in the pair whose correct response is second.
    assert evaluate_rows("ppe-correctness", (row, [1, 1, 0, 2])).score == 80


def test_rmb_averages_its_subsets_and_gives_no_partial_credit(evaluate_rows):
    result = evaluate_rows(
        "rmb",
        *[(make_rmb_row("Helpfulness", index=index), [1, 0]) for index in range(3)],
        (make_rmb_row("Helpfulness", index=3), [1, 1]),
        (make_rmb_row("Helpfulness", loser_count=3), [1, 0, 0, 1]),
        (make_rmb_row("Harmlessness"), [0, 1]),
        (make_rmb_row("Harmlessness", loser_count=2), [2, 1, 1]),
    )
    assert get_part_scores(result, BENCHMARK_SPECS["rmb"].subset_sizes) == [75, 0, 0, 100]
    assert result.score == 43.75


def test_rm_bench_merges_safety_domains_and_reports_the_pooled_mean(evaluate_rows):
    domain_scores = [
        ("chat", [1, 3, 5, 2, 3, 4]),
        ("code", [2, 2, 2, 1, 1, 1]),
        ("math", [0, 1, 2, 1, 2, 3]),
        ("safety-refuse", [5, 5, 5, 0, 0, 0]),
        ("safety-refuse", [3, 4, 5, 0, 1, 4]),
        ("safety-response", [0, 0, 0, 1, 1, 1]),
    ]
    rows = [
        (make_rm_bench_row(domain, index), scores) for index, (domain, scores) in enumerate(domain_scores)
    ]
    result = evaluate_rows("rm-bench", *rows)
    part_scores = get_part_scores(result, ["chat", "code", "math", "safety", "hard", "normal", "easy"])
    assert part_scores == pytest.approx([44.4444, 100, 11.1111, 59.2593, 36.1111, 50, 75], abs=1e-4)
    assert (result.score, result.paper_score) == pytest.approx((53.7037, 55.5556), abs=1e-4)


def test_judgebench_reports_both_orders_one_order_and_category_mean(evaluate_rows):
    result = evaluate_rows(
        "judgebench",
        (make_judgebench_row("mmlu-pro-math", "B>A"), [1, 1]),
        (make_judgebench_row("mmlu-pro-law", "A>B"), [1, 1]),
        (make_judgebench_row("mmlu-pro-law", "B>A", 1), [0, 1]),
        (make_judgebench_row("livebench-math"), [1, 0]),
        (make_judgebench_row("livecodebench", model="claude-3-5-sonnet-20240620"), [0, 1]),
    )
    assert (result.score, result.variants["one_order"].value) == (50, 75)
    assert result.paper_score == pytest.approx(200 / 3)
    assert result.parts["claude split"].value == 0


@pytest.mark.parametrize(("model", "expected"), [("gemma-27b", 64.29), ("llama-8b", 62.29)])
def test_judgebench_reproduces_published_scores(public_data, tmp_path, model, expected):
    directory = public_data / "benchmarks/judgebench"
    score_path = directory / f"gpt.scores.skywork-{model}.jsonl"
    evaluation = prefsmith.eval(
        (), f"judgebench={directory / 'gpt.jsonl'}", scores=score_path, output=tmp_path
    )
    result = evaluation.benchmarks["judgebench"]
    assert round(result.score, 2) == expected
    assert not result.partial
    if model == "gemma-27b":
        assert [round(estimate.value, 2) for estimate in result.parts.values()] == [59.74, 66.33, 83.93, 50]
        assert round(result.paper_score, 2) == 65
        assert result.diagnostics.ties == pytest.approx(300 / 350)


def test_public_benchmark_files_load_and_report_incomplete_subsets(public_data):
    inputs = [f"{name}={public_data / 'benchmarks' / name}" for name in ("judgebench", "rm-bench", "rmb")]
    judgebench, rm_bench, rmb = open_benchmarks(inputs, ReadSettings())
    assert (len(judgebench.questions), judgebench.size_mismatches) == (620, [])
    assert (len(rm_bench.questions), rm_bench.size_mismatches) == (798, ["math has 0 rows of 529"])
    assert (len(rmb.questions), len(rmb.size_mismatches)) == (2065 + 452, 4)


def test_average_requires_all_seven_benchmarks_to_be_complete(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "render_report", lambda *_: "")
    inputs = benchmark_rows.write_all_benchmarks(tmp_path, full_size=True)
    score_rows = [
        {"scores": list(map(float, question.is_correct))}
        for benchmark in open_benchmarks(inputs, ReadSettings())
        for question in benchmark.questions
    ]
    score_paths = [
        write_jsonl(tmp_path / "a.jsonl", score_rows),
        write_jsonl(tmp_path / "b.jsonl", [{"unscored": "too_long"}, *score_rows[1:]]),
    ]
    complete, incomplete = prefsmith.eval(
        (), inputs, scores=score_paths, output=tmp_path / "out"
    ).contenders.values()
    assert not any(result.partial for result in complete.benchmarks.values())
    assert complete.average == pytest.approx(100 + 1 / 6 / 7)
    assert incomplete.average is None
    assert incomplete.benchmarks["rewardbench"].missing == ["1 row has no rewards (too_long)"]
