"""A mock OpenAI-compatible server on loopback, whose replies and errors each test defines."""

import json
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import BAD, GOOD, NEUTRAL, read_jsonl, write_jsonl

ATTRIBUTES = {
    "category": "math",
    "objectivity": "objective",
    "controversiality": "low",
    "qualities": "right",
    "guideline": "Check the sum.",
}


@dataclass
class Call:
    """A request that the server received."""

    body: dict
    headers: dict

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]

    @property
    def is_verdict(self):
        return "<to_judge>" in self.prompt

    @property
    def conversation(self):
        return re.findall(r"<conversation>\n(.*?)\n</conversation>", self.prompt, re.DOTALL)[-1]

    @property
    def candidates(self):
        return re.findall(r"<candidate(?:_\d)?>\n(.*?)\n</candidate", self.prompt, re.DOTALL)[-2:]


def build_completion(content, finish_reason="stop", token_counts=(100, 10), **choice_fields):
    text = json.dumps(content) if isinstance(content, dict) else content
    return {
        "choices": [
            {
                "message": {"role": "assistant", "content": text},
                "finish_reason": finish_reason,
                **choice_fields,
            }
        ],
        "usage": {"prompt_tokens": token_counts[0], "completion_tokens": token_counts[1]},
    }


def build_error_response(status, message, code=None, **headers):
    """Underscores in header names are sent as hyphens."""
    return status, {"error": {"message": message, "code": code}}, headers


def score_text(text):
    """Return the number of `GOOD` words minus the number of `BAD` words."""
    return sum((word in GOOD) - (word in BAD) for word in text.split())


def create_judge(is_first_preferred):
    """Return a request handler whose verdict is `is_first_preferred(first_text, second_text)`."""

    def handle_call(call):
        if call.is_verdict:
            number = 1 if is_first_preferred(*call.candidates) else 2
            return build_completion({"reason": "So.", "better": f"Candidate {number}"})
        if '"outcome"' in call.prompt:
            is_good = score_text(call.candidates[-1]) > 0
            return build_completion({"reason": "Checked.", "outcome": "correct" if is_good else "incorrect"})
        return build_completion(ATTRIBUTES)

    return handle_call


def create_noisy_judge(accuracy, seed=0):
    """Return a handler that is wrong on the same pairs in both orders, so only gold reveals its errors."""

    def is_first_preferred(first, second):
        is_wrong = random.Random(f"{seed} {sorted([first, second])}").random() >= accuracy
        return (score_text(first) > score_text(second)) != is_wrong

    return create_judge(is_first_preferred)


PERFECT_JUDGE = create_noisy_judge(1)


def create_reasoning_judge(token_count, cut_off_text=None):
    """Return a perfect judge that reasons within `max_tokens`, and needs `token_count` tokens in all."""

    def handle_call(call):
        max_tokens = call.body["max_tokens"]
        if max_tokens < token_count:
            return build_completion(cut_off_text, "length", (100, max_tokens))
        return PERFECT_JUDGE(call) | {"usage": {"prompt_tokens": 100, "completion_tokens": token_count}}

    return handle_call


def build_choices(*texts, finish_reason="stop", **message_fields):
    """Return a response with a choice for each of `texts`, billed as 100 tokens in and 10 out per choice."""
    return {
        "choices": [
            {
                "message": {"role": "assistant", "content": text, **message_fields},
                "finish_reason": finish_reason,
            }
            for text in texts
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10 * len(texts)},
    }


def sample_policy(call):
    """A request handler that supports `n`. As in vLLM, a choice depends only on `seed` plus its index."""
    rngs = [random.Random(call.body["seed"] + index) for index in range(call.body.get("n", 1))]
    return build_choices(*(" ".join(rng.choices([*GOOD, *BAD, *NEUTRAL], k=8)) for rng in rngs))


def process_batches(batch_directory, handler=PERFECT_JUDGE):
    """Simulate a Batch API, which reorders the results. Return the number of requests processed."""
    request_count = 0
    for path in sorted(batch_directory.glob("requests-*")):
        results_path = batch_directory / f"out-{path.name}"
        if not results_path.exists():
            lines = read_jsonl(path)
            assert {(line["method"], line["url"]) for line in lines} == {("POST", "/v1/chat/completions")}
            assert len({line["custom_id"] for line in lines if len(line["custom_id"]) <= 64}) == len(lines)
            write_jsonl(results_path, [build_result_line(line, handler) for line in reversed(lines)])
            request_count += len(lines)
    return request_count


def build_result_line(line, handler):
    reply = handler(Call(line["body"], {}))
    if reply is None:
        return {"custom_id": line["custom_id"], "response": None, "error": {"code": "batch_expired"}}
    status, body, _ = reply if isinstance(reply, tuple) else (200, reply, {})
    return {"custom_id": line["custom_id"], "response": {"status_code": status, "body": body}, "error": None}


@dataclass
class MockJudgeServer:
    """A running server. Tests can replace its request handler, `answer`."""

    answer: object
    url: str = ""
    calls: list = field(default_factory=list)

    def format_spec(self, options="", model="judge"):
        """Return the `--judge` value for this server."""
        return f"{model}@{self.url},{options}" if options else f"{model}@{self.url}"

    @property
    def verdict_calls(self):
        return [call for call in self.calls if call.is_verdict]


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 256  # Above the client's number of concurrent connections.


@contextmanager
def serve_judge(handler):
    """Yield a `MockJudgeServer`. `handler` takes a `Call`, and returns a body or (status, body, headers)."""
    mock = MockJudgeServer(handler)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(ConnectionError, json.JSONDecodeError):
                super().handle()

        def do_POST(self):
            call = Call(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), dict(self.headers))
            mock.calls.append(call)
            if self.path == "/v1/chat/completions":
                reply = mock.answer(call)
            else:
                reply = build_error_response(404, "No route")
            status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            self.send_response(status)
            if isinstance(body, Iterator):  # Chunks of bytes.
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.writelines(body)
                return
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with _HttpServer(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
