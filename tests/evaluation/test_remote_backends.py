"""`eval` with reward servers (a real model behind each protocol, and scripted errors) and with judges."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import mock_judges
import pytest
import torch
from support import (
    compute_stock_scores,
    generate_feedback_rows,
    generate_learnable_pairs,
    make_pair,
    read_jsonl,
    run_cli,
    write_jsonl,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import prefsmith
from prefsmith import PrefsmithError

PAIRS = generate_learnable_pairs(6)
PROBE_COUNT = 3  # Requests that the backend sends before it scores a benchmark.


@pytest.fixture
def server(tmp_path, tiny_reward_model, monkeypatch):
    """A server whose requests each pop a (status code, body) from `scripted_responses`. None means score."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prefsmith.inference.client.prefsmith_reward._RETRY_DELAYS_SECONDS", (0, 0))
    lock = threading.Lock()
    tokenizer = AutoTokenizer.from_pretrained(tiny_reward_model)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_reward_model)
    state = SimpleNamespace(scripted_responses=[], reward_sign=1, authorization_headers=set())

    def compute_response(path, body):
        texts = (
            body.get("query")
            or body.get("text")
            or [tokenizer.apply_chat_template(body["messages"], tokenize=False)]
        )
        token_ids = torch.tensor(tokenizer(texts)["input_ids"])
        if token_ids.numel() > 1024:
            return 400, {"error": "too long"}
        reward = state.reward_sign * model(token_ids).logits.item()
        if path == "/get_reward":
            return 200, {"rewards": [reward]}
        if "text" in body:
            return 200, [{"embedding": [reward]}]
        if body.get("use_activation", True):
            reward = 1 / (1 + math.exp(-reward))
        return 200, {"data": [{"probs": [reward]}]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                state.authorization_headers.add(self.headers["Authorization"])
                scripted_response = state.scripted_responses.pop(0) if state.scripted_responses else None
                status_code, response_body = scripted_response or compute_response(self.path, body)
            self.send_response(status_code)
            self.end_headers()
            self.wfile.write(json.dumps(response_body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        yield state
        http_server.shutdown()


@pytest.mark.parametrize("protocol", ["vllm", "sglang", "openrlhf"])
def test_each_protocol_returns_raw_rewards(server, tmp_path, tiny_reward_model, protocol):
    pairs = [*PAIRS, make_pair(rejected="word " * 2000)]
    result = prefsmith.eval(f"{tiny_reward_model}@{server.url}/v1", pairs, protocol=protocol)
    *rows, _ = read_jsonl(next((tmp_path / "prefsmith-eval/scores").iterdir()))
    assert [row["scores"] for row in rows] == [
        pytest.approx(row, abs=1e-4) for row in compute_stock_scores(tiny_reward_model, PAIRS).tolist()
    ]
    assert result.benchmarks["pairs"].unscored == {"refused" if protocol == "vllm" else "too_long": 1}


def test_cache_is_invalidated_when_the_server_changes_its_model(server):
    first, rerun = (prefsmith.eval(server.url, PAIRS) for _ in range(2))
    server.reward_sign = -1
    negated = prefsmith.eval(server.url, PAIRS)
    assert (first.scored, rerun.scored, negated.scored) == (12, 0, 12)
    assert first.benchmarks["pairs"].score + negated.benchmarks["pairs"].score == pytest.approx(100)


def test_normalize_is_rejected_for_servers_and_score_files(server):
    for reward_source in ({"model": server.url}, {"scores": "scores.jsonl"}):
        with pytest.raises(PrefsmithError, match="--normalize cannot"):
            prefsmith.eval(benchmark=PAIRS, normalize=True, **reward_source)


def test_transient_server_errors_are_retried(server):
    server.scripted_responses = [None] * PROBE_COUNT + [(429, {}), (503, {})]
    assert not prefsmith.eval(server.url, PAIRS).benchmarks["pairs"].partial


@pytest.mark.parametrize(
    ("invalid_response", "message"),
    [
        ((401, {}), "PREFSMITH_API_KEY"),
        ((404, {}), "Check --protocol"),
        ((500, {}), "answered 500"),
        *[
            ((200, {"data": [{"probs": probs}]}), "one finite reward")
            for probs in ([math.nan], [0.3, 0.7], [], ["1"])
        ],
    ],
)
def test_invalid_server_response_raises_instead_of_giving_a_reward(server, invalid_response, message):
    server.scripted_responses = [None] * PROBE_COUNT + [invalid_response] * 100
    with pytest.raises(PrefsmithError, match=message):
        prefsmith.eval(server.url, PAIRS)


def test_credentials_are_sent_to_the_server_and_never_stored(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFSMITH_API_KEY", "sesame")
    prefsmith.eval(server.url, PAIRS)
    assert server.authorization_headers == {"Bearer sesame"}
    prefsmith.eval(server.url.replace("//", "//me:sesame@") + "?key=sesame", PAIRS)
    assert not any(b"sesame" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_text_protocols_require_a_model_name(server, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(PAIRS[0].to_record()))
    assert "MODEL@URL" in run_cli("eval", server.url, "--benchmark", "a.jsonl", "--protocol", "sglang").error


def test_judge_ensemble_is_evaluated_as_a_model(tmp_path):
    rows = [
        {
            "id": index,
            "domain": "chat",
            "prompt": f"Q{index}",
            "chosen": ["kind", "kind kind", "great road"],
            "rejected": rejected,
        }
        for index, rejected in enumerate([["rude", "awful", "vague"], ["rude", "awful", "kind kind kind"]])
    ]
    data_path = write_jsonl(tmp_path / "chat.jsonl", rows)
    with mock_judges.serve_judge(mock_judges.PERFECT_JUDGE) as server:
        result = prefsmith.eval(
            benchmark=f"rm-bench={data_path}", judge=server.format_spec("samples=1"), output=tmp_path / "out"
        )
    assert list(result.contenders) == [server.format_spec()]
    assert len(server.calls) == 2 * 15 * 2
    assert result.benchmarks["rm-bench"].score == pytest.approx(100 * 15 / 18)


def test_server_scores_unpaired_rows_and_a_judge_skips_them(server, tiny_reward_model):
    rows = [*(pair.to_record() for pair in generate_learnable_pairs(4, seed=1)), *generate_feedback_rows(4)]
    with mock_judges.serve_judge(mock_judges.PERFECT_JUDGE) as judge:
        result = prefsmith.eval([tiny_reward_model, server.url], rows, judge=f"judge@{judge.url}")
    local, served, judged = (evaluation.benchmarks["pairs"] for evaluation in result.contenders.values())
    assert served.unpaired == local.unpaired and served.unpaired.rows == 4
    assert (judged.rows, judged.unpaired, judged.unscored) == (4, None, {"judge_needs_two_responses": 4})
