"""Measure `generate` against a server with 200 ms of latency and a concurrency limit of 64.

The server replays recorded responses. The baseline is openai's async client under a semaphore, which sends
the same prompts and stores nothing. With --model, a local policy is compared with `generate` of transformers.
"""

import argparse
import asyncio
import subprocess
import tempfile
from itertools import batched, cycle, islice
from pathlib import Path
from time import perf_counter

import prefsmith
from benchmarks.common import PREFSMITH_COMMAND, describe_machine, print_table
from benchmarks.generation.data import DATASET_NAMES, read_recorded_responses
from benchmarks.generation.replay_server import serve_recorded_responses
from benchmarks.judging.speed import LATENCY_SECONDS, MAX_CONCURRENCY, time_openai_client
from prefsmith.data.writing import write_records

SAMPLE_COUNT = 4
LOCAL_PROMPT_COUNT, LOCAL_REPLY_TOKENS = 16, 128


def compare_http_clients(responses_by_prompt, request_count, directory):
    table_rows = []

    def add_row(name, seconds):
        rate, ideal_rate = request_count / seconds, MAX_CONCURRENCY / LATENCY_SECONDS
        table_rows.append([name, f"{request_count:,}", f"{rate:.0f}", f"{rate / ideal_rate:.1%}"])

    def write_prompts(prompt_count):
        # The system prompt makes repeated prompts distinct.
        rows = (
            {"system": f"Session {index}.", "prompt": text}
            for index, text in enumerate(prompts[:prompt_count])
        )
        write_records(rows, path := directory / f"prompts-{prompt_count}.jsonl")
        return path

    def time_generate(url, prompt_count, spec_options="", **settings):
        path, output = write_prompts(prompt_count), directory / f"out-{len(table_rows)}.jsonl"
        start = perf_counter()
        result = prefsmith.generate(path, f"m@{url}{spec_options}", output, samples=SAMPLE_COUNT, **settings)
        seconds = perf_counter() - start
        assert result.responses == SAMPLE_COUNT * prompt_count, result
        return seconds

    prompts = list(islice(cycle(responses_by_prompt), request_count))
    with serve_recorded_responses(responses_by_prompt, LATENCY_SECONDS, MAX_CONCURRENCY) as url:
        add_row("Python", time_generate(url, request_count))
        add_row("Python, --max-cost", time_generate(url, request_count, ",price=1/4", max_cost=10_000))
        command = [*PREFSMITH_COMMAND, "generate", write_prompts(request_count), "--policy", f"m@{url}"]
        start = perf_counter()
        subprocess.run([*command, "-o", directory / "cli.jsonl"], check=True, capture_output=True)
        add_row("Command line, from start to exit", perf_counter() - start)
        add_row("openai's async client", asyncio.run(time_openai_client(url, prompts, n=SAMPLE_COUNT)))
    with serve_recorded_responses(
        responses_by_prompt, LATENCY_SECONDS, MAX_CONCURRENCY, supports_n=False
    ) as url:
        add_row("Python, server without `n`", time_generate(url, request_count // SAMPLE_COUNT))
    print_table(["Client", "Requests", "Requests/s", "Of the ideal rate"], table_rows)


def measure_transformers_rate(model_name, prompts, batch_size):
    """Return the sampled tokens per second, including the time to load the model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start = perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    options = {
        "do_sample": True,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "num_return_sequences": SAMPLE_COUNT,
    }
    torch.manual_seed(0)
    token_count = 0
    for batch in batched(sorted(prompts, key=len), batch_size):
        chats = [[{"role": "user", "content": prompt}] for prompt in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        outputs = model.generate(**inputs, max_new_tokens=LOCAL_REPLY_TOKENS, **options)[
            :, inputs.input_ids.shape[1] :
        ]
        token_count += int(((outputs != tokenizer.pad_token_id) & (outputs != tokenizer.eos_token_id)).sum())
    return token_count / (perf_counter() - start)


def compare_in_process(prompts, model, directory):
    measure_transformers_rate(model, prompts[:1], 1)  # Warms up the imports and the page cache.
    options = {
        "samples": SAMPLE_COUNT,
        "max_reply_tokens": LOCAL_REPLY_TOKENS,
        "dtype": "float32",
        "device": "cpu",
    }
    result = prefsmith.generate(prompts, model, directory / "out.jsonl", **options)
    rate = sum(spending.tokens_out for spending in result.spent.values()) / result.generate_seconds
    baseline_rate = max(measure_transformers_rate(model, prompts, batch_size) for batch_size in (4, 16))
    print(describe_machine(), "\n")
    table_row = [f"{rate:.0f}", f"{baseline_rate:.0f}", f"{rate / baseline_rate:.2f}x"]
    print_table(["prefsmith (tokens/s)", "transformers", "Speedup"], [table_row])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool_directory", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--requests", type=int, default=6400, help=f"A multiple of {SAMPLE_COUNT}.")
    parser.add_argument("--model")
    options = parser.parse_args()
    for name in options.datasets:
        print(name, "\n")
        responses_by_prompt = read_recorded_responses(options.pool_directory, name)
        with tempfile.TemporaryDirectory() as directory:
            if options.model:
                compare_in_process(
                    list(responses_by_prompt)[:LOCAL_PROMPT_COUNT], options.model, Path(directory)
                )
            else:
                compare_http_clients(responses_by_prompt, options.requests, Path(directory))


if __name__ == "__main__":
    main()
