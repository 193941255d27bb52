"""A mock OpenAI-compatible server on loopback, in a separate process, and a judge for it."""

import asyncio
import json
import math
import multiprocessing
import re
import socket
from contextlib import contextmanager

ATTRIBUTES = {
    "category": "other",
    "objectivity": "subjective",
    "controversiality": "low",
    "qualities": "helpful",
    "guideline": "Prefer the better response.",
}


def _extract_texts(prompt):
    """Return the last turn and the two candidates of the pair to judge."""
    target = prompt.rpartition("<to_judge>")[2]
    last_turn = re.findall(r"<turn \w+>(.*?)</turn>", target, re.DOTALL)[-1]
    return last_turn, *re.findall(r"<candidate_\d>\n(.*?)\n</candidate_\d>", target, re.DOTALL)


def _build_completion(request, predict_first_wins):
    prompt = request["messages"][0]["content"]
    choice = {"finish_reason": "stop"}
    content = ATTRIBUTES
    if "<to_judge>" in prompt:
        probability = predict_first_wins(request["model"], *_extract_texts(prompt))
        probability = min(max(probability, 1e-12), 1 - 1e-12)
        winner = "1" if probability > 0.5 else "2"
        content = {"better": f"Candidate {winner}"}
        if request.get("logprobs"):
            top_logprobs = [
                {"token": "1", "logprob": math.log(probability)},
                {"token": "2", "logprob": math.log(1 - probability)},
            ]
            choice["logprobs"] = {"content": [{"token": winner, "top_logprobs": top_logprobs}]}
    choice["message"] = {"role": "assistant", "content": json.dumps(content)}
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt) // 4, "completion_tokens": 8}}


def _run_server(listener, build_completion, latency_seconds, max_concurrency):
    import uvicorn

    active_count = 0

    async def handle_request(scope, receive, send):
        nonlocal active_count
        loop = asyncio.get_running_loop()
        reply_time = loop.time() + latency_seconds
        body = b""
        while True:
            message = await receive()
            body += message.get("body", b"")
            if not message.get("more_body"):
                break
        if active_count < max_concurrency:
            active_count += 1
            status, reply = 200, build_completion(json.loads(body))
            await asyncio.sleep(reply_time - loop.time())
            active_count -= 1
        else:
            status, reply = 429, {"error": {"message": "Too many concurrent requests"}}
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    uvicorn.Server(uvicorn.Config(handle_request, log_level="error", lifespan="off")).run([listener])


def serve_mock_judge(predict_first_wins, latency_seconds=0.0, max_concurrency=math.inf):
    """Like `serve_completions`, for a judge.

    Args:
        predict_first_wins: Takes the model's name, the last turn and the two candidates, and returns the
            probability that the first candidate is better.
    """
    return serve_completions(
        lambda request: _build_completion(request, predict_first_wins), latency_seconds, max_concurrency
    )


@contextmanager
def serve_completions(build_completion, latency_seconds=0.0, max_concurrency=math.inf):
    """Run the server for the duration of the block, and yield its base URL.

    Args:
        build_completion: Takes the body of a request, and returns the body of its response.
        max_concurrency: Requests beyond this number get HTTP 429.
    """
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments = (listener, build_completion, latency_seconds, max_concurrency)
        process = multiprocessing.get_context("fork").Process(target=_run_server, args=arguments, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()
