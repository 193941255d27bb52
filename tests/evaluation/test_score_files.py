"""The `eval` command with precomputed rewards (`--scores`)."""

import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from benchmark_rows import make_judgebench_row, make_rm_bench_row
from support import generate_learnable_pairs, generate_text, make_pair, run_cli, write_jsonl

import prefsmith


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_score_output_is_reordered_when_the_second_response_wins(tmp_path, tiny_reward_model):
    rows = [make_judgebench_row("livecodebench", ("A>B", "B>A")[index % 2], index) for index in range(9)]
    data_path = write_jsonl(tmp_path / "data.jsonl", [*rows, rows[0] | {"question": "word " * 2000}])
    score_result = prefsmith.score(tiny_reward_model, data_path, tmp_path / "scored.jsonl")
    result = prefsmith.eval((), f"judgebench={data_path}", scores=score_result.output).benchmarks[
        "judgebench"
    ]
    assert result.score == pytest.approx(score_result.accuracy)
    assert result.unscored == {"null_scores": 1}


def test_unknown_subset_makes_the_score_partial(tmp_path):
    data_path = write_jsonl(tmp_path / "data.jsonl", [make_rm_bench_row("poetry")])
    score_path = write_jsonl(tmp_path / "scores.jsonl", [{"scores": [0] * 6}])
    result = prefsmith.eval((), f"rm-bench={data_path}", scores=score_path).benchmarks["rm-bench"]
    assert result.missing[-1] == "unnamed domain is no part of it"


@pytest.mark.parametrize("extension", ["csv", "parquet", "xlsx", "json"])
def test_benchmark_score_is_independent_of_file_format(tmp_path, extension):
    rows = [make_rm_bench_row(domain, index) for domain in ("chat", "code") for index in range(2)]
    score_path = write_jsonl(
        tmp_path / "scores.jsonl", [{"scores": [index, 2, 3, 1, 2, 0]} for index in range(4)]
    )
    jsonl_path = write_jsonl(tmp_path / "plain.jsonl", rows)
    frame = pd.DataFrame(rows).rename(columns=str.title)
    writers = {
        "csv": frame.to_csv,
        "parquet": frame.to_parquet,
        "xlsx": frame.to_excel,
        "json": lambda path: frame.to_json(path, orient="records"),
    }
    copy_path = tmp_path / f"copy.{extension}"
    writers[extension](copy_path)
    expected = prefsmith.eval((), f"RM_Bench={jsonl_path}", scores=score_path)
    assert prefsmith.eval((), f"RM_Bench={copy_path}", scores=score_path).benchmarks == expected.benchmarks


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"scores": [1, 0]}'], "has 1 rows, and JudgeBench has 2"),
        (['{"scores": [1, 0]}'] * 3, "has 3 rows"),
        (['{"scores": [1, 0]}', '{"scores": [1, 0, 2]}'], "row 2: it has 3 scores"),
        *[
            (['{"scores": [1, 0]}', f'{{"scores": [1, {invalid_score}]}}'], "row 2: .* not all finite")
            for invalid_score in ("NaN", "-Infinity", "null", '"x"', "1e999")
        ],
        (['{"scores": [1, 0]}', '{"rewards": [1, 0]}'], "row 2: it has no 'scores'"),
        (
            [f'{{"pair_id": "livecodebench{index}", "scores": [1, 0]}}' for index in (1, 0)],
            "row 1 is not for",
        ),
    ],
)
def test_invalid_score_file_is_rejected_before_any_output(tmp_path, lines, message):
    rows = [make_judgebench_row("livecodebench", index=index) for index in range(2)]
    data_path = write_jsonl(tmp_path / "data.jsonl", rows)
    (tmp_path / "scores.jsonl").write_text("\n".join(lines))
    error = run_cli("eval", "--benchmark", f"judgebench={data_path}", "--scores", "scores.jsonl").error
    assert re.search(message, error)
    assert not (tmp_path / "prefsmith-eval").exists()


def test_one_score_file_per_benchmark_is_read_as_a_single_model(tmp_path):
    pairs = generate_learnable_pairs(12, prompts=6)
    benchmarks = [
        write_jsonl(tmp_path / "large.jsonl", pairs),
        write_jsonl(tmp_path / "small.jsonl", pairs[:2]),
    ]
    score_paths = [
        write_jsonl(tmp_path / "correct.jsonl", [{"scores": [12, 5]}] * 12),
        write_jsonl(tmp_path / "incorrect.jsonl", [{"scores": [2, 5]}] * 2),
    ]
    evaluation = prefsmith.eval((), benchmarks, scores=score_paths)
    assert len(evaluation.contenders) == 1
    assert [result.score for result in evaluation.benchmarks.values()] == [100, 0]


def test_report_escapes_markup_and_score_files_do_not_import_torch(tmp_path):
    markup = "<script>alert(1)</script> {{ 7*7 }} $x$"
    pairs = [make_pair(markup, markup, "No.", meta={"category": markup}), make_pair()]
    data_path = write_jsonl(tmp_path / "<b>.jsonl", pairs)
    score_path = write_jsonl(tmp_path / "<i>.jsonl", [{"scores": [0, 1]}] * 2)
    program = (
        "import sys, prefsmith\n"
        "prefsmith.eval((), sys.argv[1], scores=sys.argv[2])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, data_path, score_path], check=True)
    report_html = (tmp_path / "prefsmith-eval/report.html").read_text()
    assert "&lt;script&gt;" in report_html
    assert "{{ 7*7 }}" in report_html
    assert not re.search(r"<script>alert|<i>|<b>\.|href=\"[^#]", report_html)
    results = json.loads((tmp_path / "prefsmith-eval/results.json").read_text())
    assert results["benchmarks"]["<b>"]["score"] == 0


def test_score_files_exclude_the_pairs_that_their_model_was_trained_on(tmp_path, tiny_base):
    pairs = [make_pair(*(generate_text(9, f"{index}{part}") for part in "abc")) for index in range(30)]
    model = prefsmith.train(pairs[:20], tiny_base, tmp_path / "model", tune="head", validation_share=0).output
    data_path = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    score_result = prefsmith.score(model, data_path, tmp_path / "scored.parquet")
    prefsmith.eval(model, data_path, output=tmp_path / "first")
    unmarked_path = write_jsonl(tmp_path / "unmarked.jsonl", [{"scores": [1, 0]}] * 30)
    for path in (score_result.output, next((tmp_path / "first/scores").iterdir())):
        result = prefsmith.eval((), data_path, scores=[path, unmarked_path])
        assert result.benchmarks["pairs"].score == pytest.approx(score_result.accuracy)
        for evaluation in result.contenders.values():
            assert (evaluation.benchmarks["pairs"].trained_on, evaluation.benchmarks["pairs"].rows) == (
                20,
                10,
            )
