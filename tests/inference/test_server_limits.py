"""The reward server's handling of invalid requests, full queues, disconnects, API keys and shutdown."""

import json
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from mock_judges import PERFECT_JUDGE, serve_judge
from safetensors.torch import load_file, save_file
from support import PREFSMITH, make_assistant_message, make_user_message, run_cli, save_tiny_model

import prefsmith
from prefsmith import PrefsmithError, RewardClient, RewardModel

TOOL_CALL_MESSAGE = make_assistant_message("") | {
    "tool_calls": [{"function": {"name": "f", "arguments": {}}}]
}
EXTRA_FIELD_BODY_TEMPLATE = (
    b'{"conversations": [[{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "x": %b}]]}'
)
TOOL_CALL_CONTENT = [{"type": "tool_call", "value": "{}"}]


def make_conversation(response="Yes."):
    return [make_user_message("Well?"), make_assistant_message(response)]


def post_score(server, *conversations, **request_options):
    return httpx.post(
        f"{server.url}/score", json={"conversations": conversations}, timeout=60, **request_options
    )


def read_metric(url, name):
    match = re.search(rf"^prefsmith_{re.escape(name)} (\S+)", httpx.get(f"{url}/metrics").text, re.MULTILINE)
    return float(match[1]) if match else 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def server(tiny_reward_model):
    with prefsmith.serve(
        tiny_reward_model, port=0, dtype="float32", max_queue=6, max_body_mb=0.1
    ) as running_server:
        yield running_server


@contextmanager
def pause_scoring(server, monkeypatch):
    """Keep the model busy with one request until the block ends. Yield a thread pool and the batch sizes."""
    release_event = threading.Event()
    batch_sizes = []
    original_score_tokens = RewardModel.score_tokens

    def score_tokens(model, sequences):
        batch_sizes.append(len(sequences))
        release_event.wait(60)
        return original_score_tokens(model, sequences)

    monkeypatch.setattr(RewardModel, "score_tokens", score_tokens)
    with ThreadPoolExecutor(10) as executor:
        executor.submit(post_score, server, make_conversation())
        wait_until(lambda: batch_sizes)
        try:
            yield executor, batch_sizes
        finally:
            release_event.set()


@pytest.mark.parametrize(
    ("route", "body", "status_code", "expected_text"),
    [
        (
            "score",
            {"conversations": [make_conversation(), make_conversation("word " * 2000)]},
            422,
            "Conversation 2 cannot be scored",
        ),
        ("score", {"conversations": [make_conversation()[:1]]}, 422, "does not end with the assistant"),
        ("score", {"conversations": [[{"content": "secret"}]]}, 422, "lacks its role"),
        ("score", {"conversations": [make_conversation("\ud83d")]}, 422, "surrogate"),
        ("score", {"conversations": [make_conversation()] * 7}, 413, "6 conversations"),
        ("score", {"conversations": [make_conversation("secret" * 20_000)]}, 413, "100,000 bytes"),
        ("score", b'{"conversations": secret', 422, "JSON"),
        ("score", b'{"conversations": "secret\xff"}', 422, "UTF-8"),
        ("score", b"", 422, "JSON"),
        ("slime", b'["secret"]', 422, "dictionary"),
        ("slime", {"prompt": {"secret": 1}, "response": [[]]}, 422, "lacks its role"),
        ("score", b"[" * 50_000, 422, "JSON"),
        ("score", b"[" * 99_000, 422, "JSON"),
        ("score", EXTRA_FIELD_BODY_TEMPLATE % (b"[" * 9000 + b"]" * 9000), 422, "nested"),
        ("rank", {"prompt": "secret", "responses": []}, 422, "responses"),
        ("classify", {"input": [1, 10**6]}, 422, "token id"),
        ("classify", {"input": [-1]}, 422, "token id"),
        ("classify", {"input": [300, 301]}, 422, "--policy"),
        ("classify", {"input": "system\n\ud83d<|im_end|>\n<|im_start|>assistant\n"}, 422, "surrogate"),
        ("score", {"conversations": [[{}] * 20_000]}, 422, "lacks its role"),
        (
            "score",
            {"conversations": [{"prompt": make_conversation(), "response": []}]},
            422,
            "does not end with the",
        ),
        ("score", {"conversations": [{"prompt": [], "response": "Yes."}]}, 422, "prompt has no message"),
        (
            "score",
            {"conversations": [[make_user_message("Go."), TOOL_CALL_MESSAGE]]},
            422,
            "leaves out tool calls",
        ),
        (
            "score",
            {"conversations": [[TOOL_CALL_MESSAGE | {"tool_calls": 5, "content": TOOL_CALL_CONTENT}]]},
            422,
            "no name",
        ),
        ("classify", {"model": "\ud83d", "messages": make_conversation()}, 422, "model"),
        ("classify", {"input": "ell?<|im_end|>\n<|im_start|>assistant\nYes."}, 422, "start is cut off"),
        ("classify", {"model": "m"}, 422, "give one of"),
        (
            "classify",
            {"messages": make_conversation(), "truncate_prompt_tokens": 5},
            422,
            "truncate_prompt_tokens",
        ),
        ("pooling", {"messages": make_conversation(), "task": "token_classify"}, 422, "task"),
        ("get_reward", {"query": ["secret"], "prompts": ["sec"]}, 422, "--policy"),
        ("nowhere", {}, 404, "/docs"),
    ],
    ids=lambda value: str(value)[:20] if not isinstance(value, dict | bytes) else "",
)
def test_invalid_request_returns_its_cause_without_echoing_text(
    server, route, body, status_code, expected_text
):
    response = httpx.post(
        f"{server.url}/{route}", content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert (response.status_code, list(response.json())) == (status_code, ["error"])
    assert expected_text in response.json()["error"]["message"]
    assert "secret" not in response.text


def test_size_limit_applies_to_a_body_without_content_length(server):
    assert httpx.post(f"{server.url}/score", content=(b" " * 10_000 for _ in range(11))).status_code == 413


def test_unfinished_headers_are_limited_in_size(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(b"POST /score HTTP/1.1\r\nHost: ".ljust(2**16 + 1, b"h"))
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_client_splits_a_request_that_exceeds_the_queue(server):
    conversations = [make_conversation(str(index)) for index in range(20)]
    assert len(set(RewardClient(server.url).score(conversations))) == 20


def test_client_ignores_proxy_for_loopback_and_rejects_non_json_values(server, monkeypatch):
    with serve_judge(PERFECT_JUDGE) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert RewardClient(server.url).score([make_conversation()])
        assert not proxy.calls
    with pytest.raises(PrefsmithError, match="plain JSON"):
        RewardClient(server.url).score([make_conversation()], tools=[print])


def test_queued_requests_share_a_batch_and_a_full_queue_returns_429(server, monkeypatch):
    unbatched_rewards = [
        post_score(server, make_conversation(str(index))).json()["rewards"][0] for index in range(6)
    ]
    with pause_scoring(server, monkeypatch) as (executor, batch_sizes):
        futures = [executor.submit(post_score, server, make_conversation(str(index))) for index in range(6)]
        wait_until(lambda: read_metric(server.url, "waiting_conversations") == 6)
        rejected_response = post_score(server, make_conversation())
        assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (429, "1")
        assert httpx.get(f"{server.url}/health").status_code == 200
    batched_rewards = [future.result().json()["rewards"][0] for future in futures]
    assert batched_rewards == pytest.approx(unbatched_rewards, abs=1e-4)
    assert batch_sizes == [1, 6]
    assert read_metric(server.url, "waiting_conversations") == 0


def test_disconnected_client_is_removed_from_the_queue(server, monkeypatch):
    body = json.dumps({"conversations": [make_conversation()] * 6})
    url = httpx.URL(server.url)
    with pause_scoring(server, monkeypatch) as (_, batch_sizes):
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(
                f"POST /score HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            wait_until(lambda: read_metric(server.url, "waiting_conversations") == 6)
        wait_until(lambda: read_metric(server.url, 'requests_total{route="/score",status="499"}') == 1)
        assert read_metric(server.url, "waiting_conversations") == 0
    assert post_score(server, make_conversation()).is_success
    assert batch_sizes == [1, 1]


def test_non_finite_reward_fails_only_its_request(tmp_path, monkeypatch, caplog):
    weights_path = save_tiny_model(tmp_path) / "model.safetensors"
    weights = load_file(weights_path)
    poison_token_id = RewardModel(tmp_path).encoder.renderer.tokenizer("poison").input_ids[-1]
    weights["model.embed_tokens.weight"][poison_token_id] = float("nan")
    save_file(weights, weights_path.with_name("new"), {"format": "pt"})
    weights_path.with_name("new").replace(weights_path)
    with prefsmith.serve(tmp_path, port=0) as server, pause_scoring(server, monkeypatch) as (executor, _):
        futures = [
            executor.submit(post_score, server, [make_user_message("New."), make_assistant_message(response)])
            for response in ("a", "poison", "z")
        ]
        wait_until(lambda: read_metric(server.url, "waiting_conversations") == 3)
    assert [future.result().status_code for future in futures] == [200, 500, 200]
    assert "poison" not in caplog.text


def test_api_key_is_required_for_public_hosts_and_browser_origins(server, tiny_reward_model, monkeypatch):
    assert "PREFSMITH_API_KEY" in run_cli("serve", tiny_reward_model, "--host", "0.0.0.0").error
    browser_response = post_score(server, make_conversation(), headers={"Origin": "http://page.invalid"})
    assert browser_response.status_code == 403
    monkeypatch.setenv("PREFSMITH_API_KEY", "k3y")
    with prefsmith.serve(tiny_reward_model, port=0) as protected_server:
        assert RewardClient(protected_server.url).score([make_conversation()])
        assert post_score(protected_server, make_conversation(), auth=("", "k3y")).is_success
        assert httpx.get(f"{protected_server.url}/health").status_code == 200
        assert httpx.get(f"{protected_server.url}/metrics").status_code == 401
        monkeypatch.setenv("PREFSMITH_API_KEY", "other")
        with pytest.raises(PrefsmithError, match="401"):
            RewardClient(protected_server.url).score([make_conversation()])


def test_sigterm_finishes_in_flight_requests(tiny_reward_model):
    command = [*PREFSMITH, "serve", tiny_reward_model, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            conversations = [make_conversation(f"{index} secret" * 100) for index in range(400)]
            with ThreadPoolExecutor(1) as executor:
                future = executor.submit(RewardClient(url).score, conversations)
                wait_until(lambda: read_metric(url, "waiting_conversations") > 0)
                process.send_signal(signal.SIGTERM)
            assert len(future.result()) == 400
            assert process.wait(60) == 0
            assert process.stdout.read() + process.stderr.read() == ""
        finally:
            process.kill()
