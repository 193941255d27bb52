"""Judging through Batch API files."""

import pytest
from mock_judges import (
    PERFECT_JUDGE,
    build_completion,
    build_error_response,
    build_result_line,
    create_reasoning_judge,
    process_batches,
)
from support import generate_learnable_pairs, read_jsonl, write_jsonl

from prefsmith import PrefsmithError, judge

PAIRS = generate_learnable_pairs(10)
GOLD = generate_learnable_pairs(20, seed=1)
# With --batch, no connection is made to this URL.
JUDGE_NAME = "model@http://127.0.0.1:1/v1"
JUDGE_SPEC = f"{JUDGE_NAME},price=1/1"


def test_job_with_gold_completes_through_files_without_repeated_requests(tmp_path):
    batch_directory = tmp_path / "batch"
    batch_sizes = []

    def run_judge():
        return judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", gold=GOLD, batch=batch_directory, examples=0)

    while (result := run_judge()).next_step:
        assert result.abstained == {"pending": 10} and "requests-model-" in result.next_step
        assert run_judge().next_step == result.next_step
        batch_sizes.append(process_batches(batch_directory))
    assert result.verdicts["chosen"] == 10
    assert batch_sizes == [20, 80, 10, 40] and result.spent[JUDGE_NAME].calls == 150


def test_expired_and_refused_requests_are_written_again(tmp_path):
    def reject_max_tokens(call):
        if "max_tokens" in call.body:
            return build_error_response(400, "Use 'max_completion_tokens'")
        return PERFECT_JUDGE(call)

    for handler in (lambda call: None, reject_max_tokens, reject_max_tokens):
        assert judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=tmp_path / "batch").next_step
        assert process_batches(tmp_path / "batch", handler) == 40
    assert judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=tmp_path / "batch").verdicts["chosen"] == 10


def test_vllm_error_is_parsed_and_logged_once(tmp_path, caplog):
    batch_directory = tmp_path / "batch"
    judge(PAIRS[:1], JUDGE_SPEC, tmp_path / "out.jsonl", batch=batch_directory)
    error_fields = {
        "response": {"status_code": 400, "body": None},
        "error": {"message": "maximum context length"},
    }
    results = [
        {"custom_id": line["custom_id"]} | error_fields for line in read_jsonl(*batch_directory.iterdir())
    ]
    write_jsonl(batch_directory / "OUT.JSONL", results)
    assert judge(PAIRS[:1], JUDGE_SPEC, tmp_path / "out.jsonl", batch=batch_directory).abstained == {
        "too_long": 1
    }
    assert caplog.text.count("maximum context length") == 1


def test_duplicate_error_file_causes_no_second_retry(tmp_path):
    batch_directory = tmp_path / "batch"
    judge(PAIRS[:1], JUDGE_SPEC, tmp_path / "out.jsonl", batch=batch_directory)
    lines = read_jsonl(*batch_directory.iterdir())
    expired = [
        build_result_line(line, lambda call: None) | {"id": f"r{index}"} for index, line in enumerate(lines)
    ]
    for name in ("errors.jsonl", "errors (1).jsonl"):
        write_jsonl(batch_directory / name, expired)
        judge(PAIRS[:1], JUDGE_SPEC, tmp_path / "out.jsonl", batch=batch_directory)
    assert len(list(batch_directory.glob("requests-*"))) == 2


@pytest.mark.parametrize(("limit", "value"), [("MAX_BATCH_REQUESTS", 15), ("MAX_BATCH_BYTES", 30_000)])
def test_request_files_respect_count_and_size_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(f"prefsmith.judging.backends.batch_api.{limit}", value)
    judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=tmp_path / "batch")
    files = list((tmp_path / "batch").iterdir())
    sizes = [
        len(read_jsonl(path)) if limit == "MAX_BATCH_REQUESTS" else path.stat().st_size for path in files
    ]
    assert len(files) > 1 and max(sizes) <= value and process_batches(tmp_path / "batch") == 40


def test_request_files_respect_max_cost(tmp_path):
    for _ in range(2):
        result = judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=tmp_path / "batch", max_cost=0.03)
    assert "Raise --max-cost" in result.next_step and 8 <= process_batches(tmp_path / "batch") <= 12


def test_malformed_result_file_error_names_file_and_line(tmp_path):
    (tmp_path / "batch").mkdir()
    (tmp_path / "batch/results.jsonl").write_text(
        '{"custom_id": "x", "response": {}}\n{"custom_id": "y", "resp'
    )
    with pytest.raises(PrefsmithError, match=r"results\.jsonl, line 2"):
        judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=tmp_path / "batch")


def test_obsolete_pending_requests_count_against_max_cost(tmp_path):
    batch_directory = tmp_path / "batch"
    guideline = tmp_path / "guideline.txt"
    for revision in range(3):
        guideline.write_text(f"Edit {revision}")
        result = judge(
            PAIRS,
            JUDGE_SPEC,
            tmp_path / "out.jsonl",
            batch=batch_directory,
            guideline=guideline,
            max_cost=0.12,
        )
    sent_count = process_batches(batch_directory)
    assert 40 <= sent_count < 60 and "Raise --max-cost" in result.next_step
    result = judge(PAIRS, JUDGE_SPEC, tmp_path / "out.jsonl", batch=batch_directory)
    assert result.spent[JUDGE_NAME].calls == sent_count


def test_reasoning_model_gets_higher_limit_without_duplicating_pending_requests(tmp_path):
    batch_directory = tmp_path / "batch"
    arguments = (f"{JUDGE_SPEC},samples=1", tmp_path / "out.jsonl")
    judge(PAIRS[:1], *arguments, batch=batch_directory)
    process_batches(batch_directory, create_reasoning_judge(2000))
    result = judge(PAIRS[:2], *arguments, batch=batch_directory)
    assert result.abstained == {"pending": 2}
    # One result raises the limit again while the three other requests are pending.
    line, *other_lines = read_jsonl(sorted(batch_directory.glob("requests-*"))[-1])
    write_jsonl(batch_directory / "first.jsonl", [build_result_line(line, create_reasoning_judge(9000))])
    judge(PAIRS[:2], *arguments, batch=batch_directory)
    (retry_line,) = read_jsonl(sorted(batch_directory.glob("requests-*"))[-1])
    results = [build_result_line(line, create_reasoning_judge(2000)) for line in (*other_lines, retry_line)]
    write_jsonl(batch_directory / "others.jsonl", results)
    assert judge(PAIRS[:2], *arguments, batch=batch_directory).verdicts["chosen"] == 2


@pytest.mark.parametrize(
    ("finish_reason", "attempt_count", "reason"), [("stop", 3, "failed"), ("content_filter", 1, "refused")]
)
def test_empty_results_have_limited_attempts_and_are_billed_once(
    tmp_path, finish_reason, attempt_count, reason
):
    for _ in range(5):
        result = judge(PAIRS[:1], f"{JUDGE_SPEC},samples=1", tmp_path / "out.jsonl", batch=tmp_path / "batch")
        process_batches(tmp_path / "batch", lambda call: build_completion("", finish_reason))
    assert result.abstained == {reason: 1}
    assert result.spent[JUDGE_NAME].cost == pytest.approx(2 * attempt_count * 110e-6)
