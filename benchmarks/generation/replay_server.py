"""An OpenAI-compatible server on loopback that replays recorded responses as a policy's samples."""

import json
import math
from itertools import cycle, islice

import prefsmith
from benchmarks.generation.data import RESPONSE_COUNT
from benchmarks.judging.mock_server import serve_completions


def serve_recorded_responses(
    responses_by_prompt, latency_seconds=0.0, max_concurrency=math.inf, supports_n=True
):
    """Return a context manager that runs the server, and yields its base URL.

    Successive samples of one conversation cycle through the responses to its last message.

    Args:
        responses_by_prompt: A result of `read_recorded_responses`.
        supports_n: If false, a response has one choice, as in Ollama.
    """
    iterators = {}

    def build_completion(request):
        prompt = request["messages"][-1]["content"]
        key = json.dumps([request["model"], request["messages"]])
        if key not in iterators:
            iterators[key] = cycle(responses_by_prompt[prompt])
        texts = [
            response.text for response in islice(iterators[key], request.get("n", 1) if supports_n else 1)
        ]
        return {
            "choices": [
                {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
                for index, text in enumerate(texts)
            ],
            "usage": {"prompt_tokens": len(prompt) // 4, "completion_tokens": sum(map(len, texts)) // 4},
        }

    return serve_completions(build_completion, latency_seconds, max_concurrency)


def generate_recorded_responses(responses_by_prompt, output):
    """Run `generate`, so that `output` has each prompt's recorded responses, and return its result."""
    with serve_recorded_responses(responses_by_prompt) as url:
        return prefsmith.generate(list(responses_by_prompt), f"replay@{url}", output, samples=RESPONSE_COUNT)
