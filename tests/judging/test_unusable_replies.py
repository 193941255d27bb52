"""Replies without an answer: reasoning that reaches the token limit, unusable judges, and stored failures."""

import sqlite3
from contextlib import closing

import pytest
from mock_judges import (
    PERFECT_JUDGE,
    build_completion,
    build_error_response,
    create_reasoning_judge,
    serve_judge,
)
from support import generate_learnable_pairs

from prefsmith import PrefsmithError, judge

PAIRS = generate_learnable_pairs(100)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


def create_limited_judge(token_count, error_text):
    """Return a reasoning judge whose server refuses a `max_tokens` above 5,000."""

    def handle_call(call):
        if call.body["max_tokens"] > 5000:
            return build_error_response(400, error_text)
        return create_reasoning_judge(token_count)(call)

    return handle_call


def list_reply_limits(server):
    return [call.body["max_tokens"] for call in server.calls]


@pytest.mark.parametrize(
    ("token_count", "cut_off_text", "final_limit"),
    [(3000, None, 8192), (1030, '{"reason": "The', 8192), (9000, "<think>" + "Well. " * 2000, 32_768)],
    ids=["hidden", "answer started", "in content"],
)
def test_reasoning_model_gets_higher_limit_which_later_runs_reuse(
    output_path, token_count, cut_off_text, final_limit
):
    with serve_judge(create_reasoning_judge(token_count, cut_off_text)) as server:
        spec = server.format_spec("samples=1,concurrency=1")
        assert judge(PAIRS[:5], spec, output_path).verdicts["chosen"] == 5
        limits = list_reply_limits(server)
        assert limits[-10:] == [final_limit] * 10 and len(set(limits[:-10])) == len(limits) - 10
        server.calls.clear()
        assert judge(PAIRS[:6], spec, output_path).verdicts["chosen"] == 6
    assert list_reply_limits(server) == [final_limit] * 2


def test_reasoning_model_spends_max_cost_on_complete_verdicts(output_path):
    with serve_judge(create_reasoning_judge(3000)) as server:
        spec = server.format_spec("price=0/10,samples=1")
        result = judge(PAIRS, spec, output_path, attributes=True, max_cost=2)
    billed_cost = sum(min(limit, 3000) for limit in list_reply_limits(server)) / 1e5
    assert result.spent[server.format_spec()].cost == pytest.approx(billed_cost) and billed_cost <= 2
    # A verdict takes 3 requests of 0.03 each.
    assert result.verdicts["chosen"] >= 16


def test_repetitive_answer_does_not_raise_limit(output_path):
    with serve_judge(create_reasoning_judge(10**6, '{"reason": "' + "so " * 1000)) as server:
        assert judge(PAIRS[:1], server.format_spec(), output_path).abstained == {"cut_off": 1}
    assert set(list_reply_limits(server)) == {1024}


@pytest.mark.parametrize(
    "error_text", ["This model's maximum context length is 6000", "The range of max_tokens is [1, 5000]"]
)
@pytest.mark.parametrize(("token_count", "abstained"), [(3000, {}), (7000, {"cut_off": 1})])
def test_refused_limit_is_halved(output_path, error_text, token_count, abstained):
    with serve_judge(create_limited_judge(token_count, error_text)) as server:
        assert judge(PAIRS[:1], server.format_spec("samples=1"), output_path).abstained == abstained
    assert list_reply_limits(server).count(4096) == 2


def test_raised_limit_fits_in_context(output_path):
    with serve_judge(create_reasoning_judge(2000)) as server:
        assert judge(PAIRS[:1], server.format_spec("context=3000"), output_path).verdicts["chosen"] == 1
    assert all(len(call.prompt) / 3 + call.body["max_tokens"] <= 3000 for call in server.calls)


@pytest.mark.parametrize(
    ("handler", "options", "advice"),
    [
        (lambda call: build_completion("I like both."), "", "JSON format, such as 'I like both.'"),
        (create_reasoning_judge(3000), ",reply=500", "cut off at 500 tokens"),
        (create_reasoning_judge(10**6), "", "cut off at 32,768 tokens"),
        (create_limited_judge(10**6, "max_tokens is too large"), "", "cut off at 4,096 tokens"),
    ],
)
@pytest.mark.parametrize("pair_count", [2, 100])
def test_unusable_judge_fails_early(output_path, handler, options, advice, pair_count):
    with serve_judge(handler) as server, pytest.raises(PrefsmithError, match=advice):
        judge(PAIRS[:pair_count], server.format_spec(f"concurrency=2{options}"), output_path)
    assert sum(limit != 8192 for limit in list_reply_limits(server)) < 80 and not output_path.exists()


def test_run_succeeds_after_unusable_server_is_repaired(output_path):
    with serve_judge(lambda call: build_completion("I like both.")) as server:
        spec = server.format_spec("samples=1,concurrency=4")
        with pytest.raises(PrefsmithError, match="64 of 64 replies"):
            judge(PAIRS[:40], spec, output_path)
        server.answer = PERFECT_JUDGE
        assert judge(PAIRS[:40], spec, output_path).verdicts["chosen"] == 40


def test_rerun_does_not_fail_on_the_minority_that_was_cut_off(output_path):
    def handle_call(call):
        return create_reasoning_judge(3000 if "0-1" in call.prompt else 10)(call)

    with serve_judge(handle_call) as server:
        for _ in range(2):
            result = judge(PAIRS[:20], server.format_spec("samples=1,reply=500"), output_path)
            assert result.abstained == {"cut_off": 11}
    assert len(server.calls) == 40


@pytest.mark.parametrize("failure_text", ["", '{"reason": "Well'])
def test_failures_in_version_0_store_are_requested_again_once(output_path, failure_text):
    def handle_call(call):
        if "0-0<" in call.prompt:
            return build_completion("Placeholder")
        text = PERFECT_JUDGE(call)["choices"][0]["message"]["content"]
        return build_completion(f"```json\n{text}\n```")

    with serve_judge(handle_call) as server:
        spec = server.format_spec("samples=1,price=1/1")
        assert judge(PAIRS[:3], spec, output_path).abstained == {"unreadable": 1}
        with closing(sqlite3.connect(f"{output_path}.replies.sqlite", autocommit=True)) as database:
            database.execute("UPDATE calls SET text = ? WHERE text = 'Placeholder'", [failure_text])
            database.execute("PRAGMA user_version = 0")
        server.answer = PERFECT_JUDGE
        for _ in range(2):
            result = judge(PAIRS[:3], spec, output_path)
            assert result.verdicts["chosen"] == 3 and len(server.calls) == 8
    assert result.spent[server.format_spec()].cost == pytest.approx(8 * 110e-6)


def test_empty_replies_stop_the_run_unless_they_depend_on_the_prompt(output_path, monkeypatch):
    monkeypatch.setattr("prefsmith.core.retries.RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr("prefsmith.judging.backends.http._MAX_CONSECUTIVE_FAILURES", 8)

    def handle_call(call):
        return build_completion("") if "0-1" in call.prompt else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        spec = server.format_spec("samples=1,concurrency=1")
        for _ in range(2):
            assert judge(PAIRS[:14], spec, output_path).abstained == {"failed": 5}
        server.answer = lambda call: build_completion("")
        server.calls.clear()
        with pytest.raises(PrefsmithError, match="an empty or incomplete reply"):
            judge(PAIRS, spec, output_path)
    assert len(server.calls) == 3 * (4 + 1)


def test_empty_reply_that_used_the_whole_limit_is_cut_off(output_path):
    def handle_call(call):
        is_limit_low = call.body["max_tokens"] == 1024
        return build_completion("", "stop", (100, 1024)) if is_limit_low else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        assert judge(PAIRS[:1], server.format_spec(), output_path).verdicts["chosen"] == 1
