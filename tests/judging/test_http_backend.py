"""The HTTP backend under server errors, rate limits, the cost limit and a killed process."""

import json
import signal
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from mock_judges import PERFECT_JUDGE, build_completion, build_error_response, serve_judge
from support import PREFSMITH, generate_learnable_pairs, make_pair, read_jsonl, run_cli, write_jsonl

from prefsmith import PrefsmithError, judge

PAIRS = generate_learnable_pairs(40)

pytestmark = pytest.mark.usefixtures("short_retry_delays")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


def count_verdicts(path):
    return Counter(row["verdict"] for row in read_jsonl(path))


def count_stored_replies(output_path):
    with closing(sqlite3.connect(f"{output_path}.replies.sqlite", timeout=30)) as database:
        return database.execute("SELECT count(*) FROM calls WHERE request NOT LIKE 'failed %'").fetchone()[0]


def handle_call_slowly(call):
    """Reply after 0.6 seconds, which exceeds these tests' timeouts."""
    time.sleep(0.6)
    return build_completion("Candidate 2")


@pytest.mark.parametrize(
    "error_handler",
    [
        lambda call: build_error_response(429, "Rate limit reached", "rate_limit_exceeded", retry_after=0.01),
        lambda call: build_error_response(
            429, "Too many tokens", retry_after="Wed, 21 Oct 2015 07:28:00 GMT"
        ),
        lambda call: build_error_response(500, "Oops"),
        lambda call: (200, b"<html>Gateway</html>", {}),
        lambda call: {"choices": []},
        lambda call: {"error": {"message": "Upstream failed"}},
        lambda call: build_error_response(402, "Insufficient credits for in-flight requests", retry_after=0),
        lambda call: {"error": {"message": "Rate-limited upstream", "code": 429}},
        lambda call: build_completion('{"reason": "Well', "error", error={"code": 502, "message": "Lost"}),
        lambda call: build_completion("Candidate 1", "insufficient_system_resource"),
        lambda call: build_completion(None),
        lambda call: build_completion(" \n"),
        handle_call_slowly,
    ],
)
def test_transient_errors_are_retried(output_path, error_handler):
    seen_prompts = set()

    def handle_call(call):
        is_new = call.prompt not in seen_prompts
        seen_prompts.add(call.prompt)
        return error_handler(call) if is_new else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        result = judge(PAIRS[:8], server.format_spec("timeout=0.4,samples=1"), output_path)
    assert (
        count_verdicts(output_path) == {"chosen": 8}
        and count_stored_replies(output_path) == 16
        and not result.next_step
    )


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (build_completion("\x00\ud800 garbage {"), "unreadable"),
        (build_completion("Candidate 1 is wrong, so Candidate 2"), "unreadable"),
        (build_completion("Candidate 1"), "order"),
        (build_completion({"better": "Candidate 2"}), "order"),
        (build_completion({"better": "tie"}), "tie"),
        (build_completion({"better": "Candidate 1"}, "length"), "cut_off"),
    ],
)
def test_invalid_or_inconsistent_reply_causes_abstention(output_path, reply, reason):
    with serve_judge(lambda call: reply) as server:
        assert judge(PAIRS[:1], server.format_spec(), output_path).abstained == {reason: 1}
    assert count_verdicts(output_path) == {"abstain": 1}


def test_silently_truncated_prompt_abstains_as_too_long(output_path):
    with serve_judge(lambda call: PERFECT_JUDGE(call) | {"usage": {"prompt_tokens": 2048}}) as server:
        result = judge([make_pair("word " * 3000), PAIRS[0]], server.format_spec(), output_path)
    assert result.abstained == {"too_long": 1} and result.verdicts["chosen"] == 1


def test_reply_without_usage_is_not_taken_for_a_truncated_prompt(output_path):
    with serve_judge(lambda call: PERFECT_JUDGE(call) | {"usage": None}) as server:
        assert "too_long" not in judge([make_pair("1 " * 9000)], server.format_spec(), output_path).abstained


def test_truncated_reply_is_retried_only_with_higher_token_limit(output_path):
    def handle_call(call):
        is_long = "Question 0-0" in call.prompt and call.body["max_tokens"] < 100
        return build_completion('{"reason": "Well', "length") if is_long else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        for max_tokens, chosen_count, call_count in ((50, 2, 6), (50, 2, 6), (100, 3, 8)):
            judge(PAIRS[:3], server.format_spec(f"samples=1,reply={max_tokens}"), output_path)
            assert (count_verdicts(output_path)["chosen"], len(server.calls)) == (chosen_count, call_count)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (build_error_response(500, "No"), "failed"),
        (build_error_response(400, "No"), "refused"),
        (build_completion('{"reason": "Well', "error"), "failed"),
        (build_completion(""), "failed"),
        (build_completion({"better": "Candidate 1"}, "content_filter"), "refused"),
    ],
)
def test_failed_request_is_not_cached_and_does_not_affect_other_pairs(output_path, failure, reason):
    def handle_call(call):
        return failure if "0-1<" in call.prompt else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        result = judge(PAIRS[:3], server.format_spec("samples=1"), output_path)
        assert result.abstained == {reason: 1} and bool(result.next_step) == (reason == "failed")
        server.answer = PERFECT_JUDGE
        server.calls.clear()
        judge(PAIRS[:3], server.format_spec("samples=1"), output_path)
    assert count_verdicts(output_path) == {"chosen": 3} and len(server.calls) == 2


@pytest.mark.parametrize(
    ("error_response", "advice"),
    [
        (build_error_response(429, "You exceeded your quota", "insufficient_quota"), "out of funds"),
        (build_error_response(402, "Pay"), "out of funds"),
        ((200, {"error": {"message": "Pay", "code": 402}}, {}), "out of funds"),
        (build_error_response(401, "Revoked"), "valid key"),
        (build_error_response(404, "No such model"), "Check the model's name"),
        (build_error_response(502, "Down"), "Check the server"),
    ],
)
def test_fatal_error_stops_cleanly_and_run_resumes(tmp_path, output_path, error_response, advice):
    data_path = write_jsonl(tmp_path / "data.jsonl", PAIRS)
    answered_calls = []

    def handle_call(call):
        if len(answered_calls) >= 10:
            return error_response
        answered_calls.append(call)
        return PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        command = [
            "judge",
            data_path,
            "--judge",
            server.format_spec("samples=1,concurrency=4"),
            "-o",
            output_path,
        ]
        assert advice in run_cli(*command).error
        assert not output_path.exists() and count_stored_replies(output_path) == len(answered_calls)
        assert len(server.calls) < (25 if error_response[0] < 500 else 300)
        server.answer = PERFECT_JUDGE
        server.calls.clear()
        run_cli(*command)
    assert count_verdicts(output_path) == {"chosen": 40} and len(server.calls) == 80 - len(answered_calls)


def test_unreachable_or_always_refusing_server_raises(output_path):
    with (
        serve_judge(lambda call: build_error_response(400, "Unknown model")) as server,
        pytest.raises(PrefsmithError, match="Unknown model"),
    ):
        judge(PAIRS[:1], server.format_spec(), output_path)
    with pytest.raises(PrefsmithError, match=r"ConnectError.*Check the server"):
        judge(PAIRS, server.format_spec(), output_path)


def test_unsupported_request_fields_are_omitted(output_path):
    errors_by_field = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0",
        "logprobs": "You are not allowed to request logprobs from this model",
        "response_format": "This response_format type is unavailable",
    }

    def handle_call(call):
        for field_name, message in errors_by_field.items():
            if field_name in call.body:
                return build_error_response(403 if field_name == "logprobs" else 400, message)
        return PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        judge(PAIRS, server.format_spec("explain=no"), output_path)
    assert count_verdicts(output_path) == {"chosen": 40}
    assert set(server.calls[-1].body) == {"model", "messages", "max_completion_tokens"}


def test_max_cost_is_never_exceeded_and_raising_it_resumes(output_path):
    def report_max_usage(call):
        return PERFECT_JUDGE(call) | {"usage": {"prompt_tokens": len(call.prompt), "completion_tokens": 1024}}

    with serve_judge(report_max_usage) as server:
        spec = server.format_spec("price=100/100,samples=1")
        for max_cost in (0, 5, 5):
            result = judge(PAIRS, spec, output_path, max_cost=max_cost)
            billed_cost = sum(len(call.prompt) + 1024 for call in server.calls) / 1e4
            assert max_cost - 0.3 < billed_cost <= max_cost and "Raise --max-cost" in result.next_step
            assert count_verdicts(output_path) == Counter(
                chosen=len(server.calls) // 2, abstain=result.abstained["over_budget"]
            )
        assert not judge(PAIRS, spec, output_path, max_cost=100).next_step
    assert count_verdicts(output_path) == {"chosen": 40} and len(server.calls) == 80


def test_timed_out_request_counts_against_max_cost(output_path):
    with serve_judge(handle_call_slowly) as server:
        result = judge(
            PAIRS, server.format_spec("price=0/1000,reply=1000,timeout=0.1"), output_path, max_cost=3.5
        )
    assert len(server.calls) == 3 and result.spent[server.format_spec()].cost == 3


def send_keep_alive_bytes(call):
    """Send blank lines for 30 seconds before the reply, as a busy DeepSeek server does."""

    def iter_chunks():
        for _ in range(1500):
            time.sleep(0.02)
            yield b"\n"
        yield json.dumps(PERFECT_JUDGE(call)).encode()

    return iter_chunks()


def test_timeout_is_a_deadline_for_the_whole_response(output_path):
    with serve_judge(send_keep_alive_bytes) as server, pytest.raises(PrefsmithError, match=r"timeout=0\.1"):
        judge(PAIRS[:1], server.format_spec("samples=1,timeout=0.1"), output_path)


def test_interrupt_aborts_stalled_requests_and_keeps_received_replies(output_path):
    def handle_call(call):
        if "0-0<" in call.prompt:
            return send_keep_alive_bytes(call)
        if "0-3<" in call.prompt:
            while count_stored_replies(output_path) < 4:
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return send_keep_alive_bytes(call)
        return PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        spec = server.format_spec("samples=1,concurrency=3")
        with pytest.raises(KeyboardInterrupt):
            judge(PAIRS[:5], spec, output_path)
        assert count_stored_replies(output_path) == 4
        server.answer = PERFECT_JUDGE
        server.calls.clear()
        assert judge(PAIRS[:5], spec, output_path).verdicts["chosen"] == 5
    assert len(server.calls) == 6


def test_failed_replies_count_against_max_cost(output_path):
    def handle_call(call):
        is_first = len(server.calls) == 1
        return PERFECT_JUDGE(call) if is_first else build_completion("", token_counts=(100, 900))

    with serve_judge(handle_call) as server:
        result = judge(PAIRS, server.format_spec("price=0/1000,reply=1000"), output_path, max_cost=3.5)
    assert len(server.calls) == 4 and result.spent[server.format_spec()].cost == pytest.approx(2.71)


def test_overloaded_server_completes_all_requests(output_path):
    capacity = threading.Semaphore(2)

    def handle_call(call):
        if not capacity.acquire(blocking=False):
            return build_error_response(429, "Busy")
        time.sleep(0.01)
        capacity.release()
        return PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        judge(PAIRS, server.format_spec(), output_path)
    assert count_verdicts(output_path) == {"chosen": 40}


@pytest.mark.parametrize("limit", ["rpm=1200", "tpm=1200000,reply=1000"])
def test_requests_respect_rate_limit(output_path, limit):
    with serve_judge(PERFECT_JUDGE) as server:
        start_time = time.monotonic()
        judge(PAIRS[:3], server.format_spec(limit), output_path)
    assert time.monotonic() - start_time >= (len(server.calls) - 1) / 20


def test_killed_run_resumes_without_repeating_stored_requests(tmp_path, output_path):
    killed = threading.Event()

    def handle_call(call):
        if len(server.calls) > 30:
            killed.wait(30)
        return PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        spec = server.format_spec("samples=1,concurrency=1")
        command = ["judge", write_jsonl(tmp_path / "data.jsonl", PAIRS), "--judge", spec, "-o", output_path]
        with subprocess.Popen([*PREFSMITH, *command], stderr=subprocess.DEVNULL) as process:
            while len(server.calls) <= 30 and process.poll() is None:
                time.sleep(0.01)
            assert "Another process" in run_cli(*command).error
            process.kill()
        killed.set()
        assert count_stored_replies(output_path) == 30 and not output_path.exists()
        assert run_cli(*command).status == 0
    assert count_verdicts(output_path) == {"chosen": 40} and len(server.calls) == 81


@pytest.mark.parametrize("status", [400, 403])
def test_expired_key_is_distinguished_from_flagged_prompts(output_path, status):
    def handle_call(call):
        return build_error_response(status, "Flagged") if "0-1" in call.prompt else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        spec = server.format_spec("concurrency=1")
        assert judge(PAIRS[:20], spec, output_path).abstained == {"refused": 11}
        server.answer = lambda call: build_error_response(status, "Key expired")
        with pytest.raises(PrefsmithError, match="Key expired"):
            judge(PAIRS, spec, output_path)
        server.answer = PERFECT_JUDGE
        assert judge(PAIRS, spec, output_path).verdicts["chosen"] == 40


def test_gateway_timeout_is_not_a_context_length_error(output_path):
    def handle_call(call):
        return build_error_response(504, "Took too long") if len(server.calls) < 3 else PERFECT_JUDGE(call)

    with serve_judge(handle_call) as server:
        assert judge(PAIRS[:1], server.format_spec("concurrency=1"), output_path).verdicts["chosen"] == 1


def test_retried_attribute_request_does_not_repeat_verdict_requests(output_path):
    def handle_call(call):
        if "1-0<" in call.prompt and not call.is_verdict:
            return build_error_response(500, "No")
        return PERFECT_JUDGE(call)

    gold = generate_learnable_pairs(8, seed=1)
    with serve_judge(handle_call) as server:
        assert judge(PAIRS[:4], server.format_spec(), output_path, gold=gold).next_step
        server.answer = PERFECT_JUDGE
        server.calls.clear()
        assert not judge(PAIRS[:4], server.format_spec(), output_path, gold=gold).next_step
    assert not server.verdict_calls


def test_max_cost_counts_reasoning_tokens_and_previously_unpriced_calls(output_path):
    def report_reasoning_usage(call):
        return PERFECT_JUDGE(call) | {
            "usage": {"prompt_tokens": 1, "completion_tokens": 10, "total_tokens": 5001}
        }

    with serve_judge(report_reasoning_usage) as server:
        judge(PAIRS, server.format_spec("price=0/10"), output_path.with_name("new.jsonl"), max_cost=1.01)
        assert len(server.calls) == 20
        judge(PAIRS[:3], server.format_spec(), output_path)
        judge(PAIRS, server.format_spec("price=0/10"), output_path, max_cost=1.01)
    assert len(server.calls) == 40


def test_low_max_cost_is_spent_on_complete_verdicts(output_path):
    with serve_judge(PERFECT_JUDGE) as server:
        result = judge(
            generate_learnable_pairs(300),
            server.format_spec("price=10/10"),
            output_path,
            attributes=True,
            max_cost=0.3,
        )
    # A complete verdict takes 5 requests: 1 for attributes, and 2 samples in both orders.
    assert result.verdicts["chosen"] > 0.8 * len(server.calls) / 5 > 30
