"""`generate` with servers and Batch API files: requests, reuse of stored samples, failures and cost."""

import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_judges import build_choices, build_error_response, process_batches, sample_policy, serve_judge
from support import PREFSMITH, read_jsonl, run_cli

from prefsmith import PrefsmithError, generate

PROMPTS = [f"Question {index}?" for index in range(6)]

pytestmark = pytest.mark.usefixtures("short_retry_delays")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


def read_contents(path):
    return [[response["content"] for response in row["responses"]] for row in read_jsonl(path)]


def count_samples(calls):
    return sum(call.body.get("n", 1) for call in calls)


def answer_with_one_choice(call):
    return build_choices(sample_policy(call)["choices"][0]["message"]["content"])


def reject_choice_count(call):
    if "n" in call.body:
        return build_error_response(400, "Invalid n value (currently only n = 1 is supported)")
    return sample_policy(call)


def copy_first_choice(call):
    return build_choices(*[f"{call.body['seed']} " * 40] * call.body.get("n", 1))


def test_one_request_returns_all_samples_of_a_prompt(output_path):
    with serve_judge(sample_policy) as server:
        result = generate(
            PROMPTS, server.format_spec("price=1/2", "m"), output_path, top_p=0.9, extra_body='{"top_k": 5}'
        )
    body = next(call.body for call in server.calls if call.prompt == PROMPTS[0])
    assert body == {
        **{"model": "m", "messages": [{"role": "user", "content": PROMPTS[0]}], "max_tokens": 4096},
        **{"temperature": 1, "top_p": 0.9, "top_k": 5, "n": 4, "seed": body["seed"]},
    }
    rows = read_jsonl(output_path)
    assert [row["prompt"][0]["content"] for row in rows] == PROMPTS and len(server.calls) == 6
    assert rows[0]["responses"][0] | {"content": ""} == {
        "content": "",
        "model": "m",
        "count": 1,
        "cut_off": False,
    }
    (spending,) = result.spent.values()
    assert (result.responses, spending.tokens_in, spending.tokens_out) == (24, 600, 240)
    assert spending.cost == pytest.approx((600 + 2 * 240) / 1e6)


@pytest.mark.parametrize("handler", [answer_with_one_choice, reject_choice_count, copy_first_choice])
def test_server_without_choice_count_gives_distinct_samples(output_path, handler):
    with serve_judge(handler) as server:
        result = generate(PROMPTS, server.format_spec("concurrency=1"), output_path)
        call_count = len(server.calls)
        generate(PROMPTS, server.format_spec(), output_path)
    assert (result.responses, result.merged, result.missing) == (24, 0, {})
    assert sum("n" in call.body for call in server.calls) == 1 and len(server.calls) == call_count


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.booleans()), min_size=2, max_size=3))
def test_each_sample_is_requested_once_in_any_sequence_of_runs(runs):
    sample_counts = {}
    with serve_judge(sample_policy) as server, tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "out.jsonl")
        for prompt_count, sample_count, has_second_policy in runs:
            models = ["a", "b"][: 1 + has_second_policy]
            policies = [server.format_spec(model=model) for model in models]
            result = generate(PROMPTS[:prompt_count][::-1], policies, output_path, samples=sample_count)
            assert result.responses == prompt_count * sample_count * len(models)
            for key in ((model, index) for model in models for index in range(prompt_count)):
                sample_counts[key] = max(sample_count, sample_counts.get(key, 0))
            assert count_samples(server.calls) == sum(sample_counts.values())


@pytest.mark.parametrize("setting", [{"seed": 1}, {"temperature": 0.5}, {"system": "Be brief."}])
def test_other_sampling_settings_give_new_samples(output_path, setting):
    with serve_judge(sample_policy) as server:
        generate(PROMPTS[:1], server.format_spec(), output_path)
        first_contents = read_contents(output_path)
        generate(PROMPTS[:1], server.format_spec(), output_path, **setting)
    assert not {*first_contents[0]} & {*read_contents(output_path)[0]}


def test_temperature_0_requests_one_sample(output_path):
    with serve_judge(sample_policy) as server:
        policies = [server.format_spec("temperature=0", "greedy"), server.format_spec("samples=2", "other")]
        generate(PROMPTS[:1], policies, output_path)
    assert [response["model"] for response in read_jsonl(output_path)[0]["responses"]] == [
        "greedy",
        "other",
        "other",
    ]


def test_one_model_can_be_sampled_at_two_temperatures(tmp_path, output_path):
    with serve_judge(sample_policy) as server:
        policies = [
            server.format_spec(options, "a") for options in ("price=0/1000", "price=0/1000,temperature=0")
        ]
        generate(PROMPTS[:1], policies, output_path, samples=1)
    models = [response["model"] for response in read_jsonl(output_path)[0]["responses"]]
    assert models == ["a,temperature=1", "a,temperature=0"]
    # Each request reserves 1, and the second run counts the two pending ones once.
    settings = {"samples": 1, "max_reply_tokens": 1000, "max_cost": 4.5, "batch": tmp_path / "batch"}
    for prompt_count in (1, 2):
        generate(PROMPTS[:prompt_count], policies, tmp_path / "batched.jsonl", **settings)
    assert process_batches(tmp_path / "batch", sample_policy) == 4


def test_reasoning_without_an_opening_tag_is_not_content(output_path):
    def handle_call(call):
        response = build_choices("Hmm.\n</think>\n\nTwo.", "So.</think>Six.", "Use `</think>`.", "Hmm, or")
        response["choices"][3]["finish_reason"] = "length"
        return response

    with serve_judge(handle_call) as server:
        result = generate(PROMPTS[:1], server.format_spec("reply=100"), output_path)
    responses = read_jsonl(output_path)[0]["responses"]
    assert [(response.get("reasoning_content"), response["content"]) for response in responses] == [
        ("Hmm.", "Two."),
        ("So.", "Six."),
        (None, "Use `</think>`."),
    ]
    assert result.missing == {"cut_off_in_reasoning": 1}


def test_servers_are_busy_at_the_same_time(output_path):
    barrier = threading.Barrier(2, timeout=5)

    def handle_call(call):
        barrier.wait()
        return sample_policy(call)

    with serve_judge(handle_call) as first, serve_judge(handle_call) as second:
        policies = [first.format_spec("concurrency=1", "a"), second.format_spec("concurrency=1", "b")]
        generate(PROMPTS, policies, output_path, samples=1)
    models = [[response["model"] for response in row["responses"]] for row in read_jsonl(output_path)]
    assert models == [["a", "b"]] * 6


@pytest.mark.parametrize(("max_cost", "expected_count"), [(17.5, 12), (9.5, 4)])
def test_concurrent_servers_share_the_cost_limit(output_path, max_cost, expected_count):
    with serve_judge(sample_policy) as first, serve_judge(sample_policy) as second:
        # A request reserves 6 and costs 1, so a server often has to wait for the other's reservation.
        policies = [server.format_spec("price=0/100000,reply=60,samples=1") for server in (first, second)]
        result = generate(PROMPTS, policies, output_path, max_cost=max_cost)
    assert result.responses == len(first.calls + second.calls) == expected_count


def test_fatal_error_of_one_server_keeps_the_replies_of_another(output_path):
    barrier = threading.Barrier(2, timeout=5)

    def reject_api_key(call):
        barrier.wait()
        return build_error_response(401, "Revoked")

    def send_delayed_reply(call):
        barrier.wait()
        time.sleep(0.1)
        return sample_policy(call)

    with serve_judge(send_delayed_reply) as first, serve_judge(reject_api_key) as second:
        with pytest.raises(PrefsmithError, match="valid key"):
            generate(PROMPTS[:1], [first.format_spec(), second.format_spec()], output_path)
        assert generate(PROMPTS[:1], first.format_spec(), output_path).responses == 4
    assert len(first.calls) == 1


def test_interrupt_aborts_the_requests_to_all_servers(output_path):
    is_finished = threading.Event()
    main_thread_id = threading.get_ident()
    barrier = threading.Barrier(2, lambda: signal.pthread_kill(main_thread_id, signal.SIGINT), timeout=5)

    def handle_call(call):
        barrier.wait()
        is_finished.wait(10)
        return sample_policy(call)

    start_time = time.monotonic()
    with serve_judge(handle_call) as first, serve_judge(handle_call) as second:
        with pytest.raises(KeyboardInterrupt):
            generate(PROMPTS[:1], [first.format_spec(), second.format_spec()], output_path)
        is_finished.set()
    assert time.monotonic() - start_time < 10


def test_stopped_server_ends_the_run_within_the_retries_of_one_request(output_path, monkeypatch):
    monkeypatch.setattr("prefsmith.core.retries.RETRY_DELAYS_SECONDS", (0.02,) * 10)
    with serve_judge(sample_policy) as server:
        generate(PROMPTS[:1], server.format_spec(), output_path)
    # With fewer than 32 requests, the limit on consecutive failures does not apply.
    with pytest.raises(PrefsmithError, match=r"ConnectError.*Check the server"):
        generate(PROMPTS, server.format_spec("concurrency=1"), output_path)


def test_identical_samples_are_merged_and_unusable_ones_counted(output_path):
    def handle_call(call):
        response = build_choices("Yes.", "Yes.\n", "Yes.", "", "Secret", None)
        response["choices"][2]["finish_reason"] = "length"
        response["choices"][4]["finish_reason"] = "content_filter"
        response["choices"][5]["message"]["refusal"] = "I cannot help."
        return response

    with serve_judge(handle_call) as server:
        policies = [server.format_spec(model=model) for model in "ab"]
        for _ in range(2):
            result = generate(PROMPTS[:1], policies, output_path, samples=6)
    models = {"model": "a", "other_models": ["b"]}
    assert read_jsonl(output_path)[0]["responses"] == [
        {"content": "Yes.", "count": 4, "cut_off": False, **models},
        {"content": "Yes.", "count": 2, "cut_off": True, **models},
        {"content": "I cannot help.", "count": 2, "cut_off": False, **models},
    ]
    assert (result.missing, result.cut_off, len(server.calls)) == ({"empty": 2, "refused": 2}, 1, 2)


def test_reasoning_and_tool_calls_are_kept_and_sent_in_the_api_format(output_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    prompt = [
        {"role": "user", "content": "Add."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"name": "add", "arguments": {"x": 1}}],
            "weight": 0,
        },
        {"role": "tool", "content": "1"},
    ]

    def handle_call(call):
        response = build_choices(None, None, "<think>Hmm.</think>\n\nTwo.")
        for index, choice in enumerate(response["choices"][:2]):
            tool_call = {"id": str(index), "function": {"name": "add", "arguments": '{"x": 2}'}}
            choice["message"] |= {"reasoning": "Again.", "tool_calls": [tool_call]}
        return response

    with serve_judge(handle_call) as server:
        generate([{"messages": prompt, "tools": tools}], server.format_spec(), output_path, samples=3)
    body = server.calls[0].body
    sent_call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    assert body["tools"] == tools and body["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [sent_call]},
        {"role": "tool", "content": "1", "tool_call_id": "call00000"},
    ]
    (row,) = read_jsonl(output_path)
    tool_response, text_response = row["responses"]
    assert row["tools"] == tools and (tool_response["reasoning_content"], tool_response["count"]) == (
        "Again.",
        2,
    )
    assert tool_response["tool_calls"][0]["function"] == {"name": "add", "arguments": {"x": 2}}
    assert (text_response["reasoning_content"], text_response["content"]) == ("Hmm.", "Two.")


def test_higher_reply_limit_requests_only_the_cut_off_samples(output_path):
    def handle_call(call):
        response = sample_policy(call)
        if call.body["max_tokens"] == 10:
            response["choices"][1]["finish_reason"] = "length"
        return response

    with serve_judge(handle_call) as server:
        results = [
            generate(PROMPTS[:1], server.format_spec(), output_path, max_reply_tokens=limit)
            for limit in (10, 10, 20)
        ]
    assert [result.cut_off for result in results] == [1, 1, 0] and count_samples(server.calls) == 5


@pytest.mark.parametrize(
    ("server_limit", "expected_limits"),
    [(10**6, [4096, 8192]), (3000, [4096, 2048]), (5000, [4096, 8192, 4096])],
)
def test_reply_limit_adapts_to_reasoning_and_to_the_context(output_path, server_limit, expected_limits):
    def handle_call(call):
        if call.body["max_tokens"] > server_limit:
            return build_error_response(400, "This model's maximum context length is exceeded")
        response = sample_policy(call)
        if call.body["max_tokens"] < 8000:
            response["choices"][-1] = build_choices("<think>Hmm", finish_reason="length")["choices"][0]
        return response

    with serve_judge(handle_call) as server:
        for _ in range(2):
            result = generate(PROMPTS[:1], server.format_spec(), output_path)
    assert [call.body["max_tokens"] for call in server.calls] == expected_limits
    assert result.missing == ({} if server_limit > 8000 else {"cut_off_in_reasoning": 1})


def test_failed_and_refused_prompts_are_logged_and_requested_again(output_path):
    errors = {
        PROMPTS[1]: build_error_response(400, "Flagged"),
        PROMPTS[2]: build_choices("Hal", finish_reason="abort"),
        PROMPTS[3]: build_error_response(400, "The prompt is too long"),
    }
    with serve_judge(lambda call: errors.get(call.prompt) or sample_policy(call)) as server:
        result = generate(PROMPTS, server.format_spec("concurrency=1"), output_path)
        reasons = {row["row"]: row["reason"] for row in read_jsonl(result.dropped_file)}
        assert (
            reasons == {2: "refused", 3: "failed", 4: "too_long"} and "Check the server" in result.next_step
        )
        errors.clear()
        server.calls.clear()
        result = generate(PROMPTS, server.format_spec(), output_path)
    assert (result.prompts, result.next_step, result.dropped_file, len(server.calls)) == (6, None, None, 3)


def test_policy_with_only_empty_replies_stops_early_and_can_be_repaired(output_path):
    prompts = [f"Question {index}?" for index in range(60)]
    with serve_judge(lambda call: build_choices(" ")) as server:
        with pytest.raises(PrefsmithError, match="is a response: they are empty"):
            generate(prompts, server.format_spec("concurrency=2"), output_path, samples=1)
        assert len(server.calls) < 40 and not output_path.exists()
        server.answer = sample_policy
        assert generate(prompts[:3], server.format_spec(), output_path, samples=1).prompts == 3


def test_cost_limit_counts_every_choice(output_path):
    def handle_call(call):
        token_count = call.body["n"] * call.body["max_tokens"]
        return sample_policy(call) | {"usage": {"prompt_tokens": 1, "completion_tokens": token_count}}

    with serve_judge(handle_call) as server:
        # Each prompt costs 4.
        policy = server.format_spec("price=0/1000,reply=1000")
        result = generate(PROMPTS, policy, output_path, max_cost=11)
        assert (result.prompts, result.dropped) == (
            2,
            {"over_budget": 4},
        ) and "--max-cost" in result.next_step
        assert generate(PROMPTS, policy, output_path, max_cost=24.5).prompts == len(server.calls) == 6


def test_cost_limit_is_spent_on_all_policies(output_path):
    prompts = [f"Question {index}?" for index in range(40)]
    with serve_judge(sample_policy) as server:
        # Each sample costs 1.
        policies = [server.format_spec("price=0/100000,reply=10,samples=1", model) for model in "ab"]
        result = generate(prompts, policies, output_path, max_cost=32.5)
    assert (result.prompts, result.responses, result.dropped) == (16, 32, {"over_budget": 24})


def test_batch_files_complete_a_job_and_extend_it(tmp_path, output_path):
    def run_generate(sample_count):
        policy = "m@http://127.0.0.1:1/v1"  # With --batch, no connection is made.
        return generate(PROMPTS, policy, output_path, samples=sample_count, batch=tmp_path / "batch")

    assert "Submit requests-m-" in run_generate(2).next_step and run_generate(2).dropped == {"pending": 6}
    assert process_batches(tmp_path / "batch", sample_policy) == 6
    assert run_generate(2).responses == run_generate(4).responses == 12
    assert process_batches(tmp_path / "batch", answer_with_one_choice) == 6
    assert run_generate(4).responses == 18
    assert process_batches(tmp_path / "batch", answer_with_one_choice) == 6
    result = run_generate(4)
    assert (result.responses, result.next_step) == (24, None)
    assert [spending.calls for spending in result.spent.values()] == [24]


def test_cut_off_sample_is_kept_while_its_longer_version_is_unfinished(output_path):
    with serve_judge(lambda call: build_choices("Because", finish_reason="length")) as server:
        generate(PROMPTS[:1], server.format_spec("reply=10"), output_path, samples=1)
        result = generate(PROMPTS[:1], server.format_spec("price=1/1"), output_path, samples=1, max_cost=0)
    assert result.cut_off == 1 and "Raise --max-cost" in result.next_step


def test_run_without_a_response_keeps_the_earlier_output(tmp_path):
    output_path = tmp_path / "out.parquet"
    with serve_judge(sample_policy) as server:
        content = generate(PROMPTS, server.format_spec(), output_path).output.read_bytes()
        result = generate(PROMPTS, server.format_spec("price=1/1"), output_path, seed=1, max_cost=0)
    assert result.output is None and result.next_step and output_path.read_bytes() == content


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_unfinished_run_keeps_a_larger_output(tmp_path, suffix):
    output_path, config_path = tmp_path / f"out.{suffix}", tmp_path / f"out.{suffix}.config.toml"
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    with serve_judge(sample_policy) as server:
        # Each prompt costs 1.
        policy = server.format_spec("price=0/100000,reply=10,samples=1")
        command = ["generate", tmp_path / "prompts.txt", "--policy", policy, "-o", output_path]
        run_cli(*command)
        contents = output_path.read_bytes(), config_path.read_bytes()
        text = run_cli(*command, "--seed", 1, "--max-cost", 8.5).stdout
        assert "2 responses to 2 prompts" in text and "was not replaced" in text
        assert "reserves $1 " in text and "$0.5 is left" in text and "lower --max-reply-tokens" in text
        assert (output_path.read_bytes(), config_path.read_bytes()) == contents
        assert generate(PROMPTS[:3], policy, output_path, seed=1).output.read_bytes() != contents[0]


def test_killed_run_resumes_without_repeating_stored_requests(tmp_path, output_path):
    is_blocked, is_killed = threading.Event(), threading.Event()

    def handle_call(call):
        if len(server.calls) == 4:
            is_blocked.set()
            is_killed.wait(30)
        return sample_policy(call)

    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    with serve_judge(handle_call) as server:
        policy = server.format_spec("concurrency=1")
        command = ["generate", tmp_path / "prompts.txt", "--policy", policy, "-o", output_path]
        with subprocess.Popen([*PREFSMITH, *command], stderr=subprocess.DEVNULL) as process:
            is_blocked.wait(30)
            process.kill()
        is_killed.set()
        assert not output_path.exists() and "Wrote 24 responses to 6 prompts" in run_cli(*command).stdout
        assert len(server.calls) == 7
        generate(PROMPTS, policy, tmp_path / "uninterrupted.jsonl")
    assert read_jsonl(output_path) == read_jsonl(tmp_path / "uninterrupted.jsonl")


def test_dry_run_sends_and_writes_nothing(tmp_path, output_path):
    with serve_judge(sample_policy) as server:
        result = generate(PROMPTS, server.format_spec("price=0/1000,reply=50"), output_path, dry_run=True)
    assert result.estimate.requests == (6, 24) and result.estimate.cost == pytest.approx((1.2, 1.2))
    assert not server.calls and not list(tmp_path.iterdir())


def test_api_key_is_sent_only_to_its_host(output_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("PREFSMITH_API_KEY", "default")
    monkeypatch.setenv("OTHER_KEY", "other")
    with serve_judge(sample_policy) as server:
        generate(
            PROMPTS[:1], [server.format_spec(model="a"), server.format_spec("key=OTHER_KEY")], output_path
        )
    assert [call.headers["Authorization"] for call in server.calls] == ["Bearer default", "Bearer other"]


@pytest.mark.parametrize(
    ("policy", "options", "expected_error"),
    [
        ([], {}, "Name a policy"),
        ("m@http://127.0.0.1:1,explain=yes", {}, "--policy m: expected OPTION=VALUE"),
        (["m@http://127.0.0.1:1"] * 2, {}, "same --policy is given twice"),
        ("m@http://127.0.0.1:1", {"extra_body": {"n": 50}}, "sets `n` itself"),
        ("m@http://127.0.0.1:1", {"extra_body": "top_k=5"}, "give a JSON object"),
    ],
)
def test_invalid_settings_are_rejected(output_path, policy, options, expected_error):
    with pytest.raises(PrefsmithError, match=expected_error):
        generate(PROMPTS, policy, output_path, dry_run=True, **options)
