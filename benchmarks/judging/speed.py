"""Measure requests per second against a server with 200 ms of latency and a concurrency limit of 64.

The baseline is openai's async client under a semaphore, which sends the same prompts and stores nothing.
With --model, the in-process judge is compared with a padded transformers loop instead.
"""

import argparse
import asyncio
import subprocess
import tempfile
from itertools import batched
from pathlib import Path
from time import perf_counter

import prefsmith
from benchmarks.common import PREFSMITH_COMMAND, describe_machine, print_table, write_pairs
from benchmarks.judging.mock_server import serve_mock_judge
from prefsmith.judging.example_retriever import FewShotRetriever
from prefsmith.judging.prompt_templates import Case, PromptTemplates, append_format_instruction
from prefsmith.judging.response_schemas import BareVerdict, Verdict
from prefsmith.model.embeddings import Embedder

LATENCY_SECONDS = 0.2
MAX_CONCURRENCY = 64
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLE_COUNT = 8
# Too few for `judge` to measure the judge's accuracy on, so that only the judging is timed.
GOLD_PAIR_COUNT = 19


def render_prompts(pairs, schema, examples_by_pair):
    """Return the prompts that `judge` would send: one for each response order of each pair."""
    templates = PromptTemplates()
    cases = [
        Case(pair, None, list(map(Case, examples)))
        for pair, examples in zip(pairs, examples_by_pair, strict=True)
    ]
    return [
        append_format_instruction(templates.render_verdict(case, is_swapped, EXAMPLE_COUNT), schema)
        for case in cases
        for is_swapped in (False, True)
    ]


async def time_openai_client(url, prompts, **request_fields):
    from openai import AsyncOpenAI

    semaphore = asyncio.Semaphore(MAX_CONCURRENCY)
    async with AsyncOpenAI(base_url=url, api_key="none") as client:

        async def send_request(prompt):
            async with semaphore:
                await client.chat.completions.create(
                    model="m", messages=[{"role": "user", "content": prompt}], **request_fields
                )

        start = perf_counter()
        await asyncio.gather(*map(send_request, prompts))
        return perf_counter() - start


def compare_http_clients(pairs, directory):
    table_rows = []

    def add_row(name, request_count, seconds):
        rate, max_rate = request_count / seconds, MAX_CONCURRENCY / LATENCY_SECONDS
        table_rows.append([name, f"{request_count:,}", f"{rate:.0f}", f"{rate / max_rate:.1%}"])

    data = directory / "pairs.jsonl"
    write_pairs(pairs, data)
    with serve_mock_judge(
        lambda model, turn, first, second: first < second, LATENCY_SECONDS, MAX_CONCURRENCY
    ) as url:
        for name, spec_options, max_cost in (
            ("Python", "", None),
            ("Python, --max-cost", ",price=1/4", 1000),
        ):
            output = directory / f"{max_cost}.jsonl"
            result = prefsmith.judge(data, f"m@{url}{spec_options}", output, max_cost=max_cost)
            request_count = sum(spending.calls for spending in result.spent.values())
            add_row(name, request_count, result.judge_seconds)
        command = [*PREFSMITH_COMMAND, "judge", data, "--judge", f"m@{url}", "-o", directory / "out.jsonl"]
        start = perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        add_row("Command line, from start to exit", request_count, perf_counter() - start)
        prompts = 2 * render_prompts(pairs, Verdict, [[]] * len(pairs))
        add_row("openai's async client", len(prompts), asyncio.run(time_openai_client(url, prompts)))
    print_table(["Client", "Requests", "Requests/s", "Of the maximum"], table_rows)


def time_transformers(model_name, prompts, batch_size):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start = perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    conversations = ([{"role": "user", "content": prompt}] for prompt in sorted(prompts, key=len))
    texts = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        for messages in conversations
    )
    for batch in batched(texts, batch_size):
        inputs = tokenizer(
            [text + '{"better": "Candidate ' for text in batch], padding=True, return_tensors="pt"
        )
        with torch.no_grad():
            model(**inputs, logits_to_keep=1, use_cache=False)
    return perf_counter() - start


def compare_in_process(pairs, gold_pairs, model, directory):
    table_rows = []
    for example_count, gold in ((0, None), (EXAMPLE_COUNT, gold_pairs)):
        output = directory / f"{example_count}.jsonl"
        embedder = Embedder(EMBEDDER, directory / f"{output.name}.replies.sqlite")
        examples_by_pair = [[]] * len(pairs)
        if gold:
            examples_by_pair = FewShotRetriever(gold, embedder, example_count).retrieve_examples(pairs)
        prompts = render_prompts(pairs, BareVerdict, examples_by_pair)
        result = prefsmith.judge(
            pairs, model, output, gold=gold, attributes=False, dtype="float32", device="cpu"
        )
        baseline_seconds = min(time_transformers(model, prompts, batch_size) for batch_size in (1, 4))
        rates = [f"{len(pairs) / seconds:.2f}" for seconds in (result.judge_seconds, baseline_seconds)]
        table_rows.append([example_count, *rates, f"{baseline_seconds / result.judge_seconds:.2f}x"])
    print(describe_machine(), "\n")
    print_table(["Examples", "prefsmith (pairs/s)", "transformers", "Speedup"], table_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--model")
    options = parser.parse_args()
    pairs_by_id = {pair.id: pair for pair in prefsmith.read_pairs(options.data)}
    pairs = [pairs_by_id[pair_id] for pair_id in sorted(pairs_by_id)]
    with tempfile.TemporaryDirectory() as directory:
        if options.model:
            compare_in_process(
                pairs[: options.pairs], pairs[-GOLD_PAIR_COUNT:], options.model, Path(directory)
            )
        else:
            compare_http_clients(pairs[: options.pairs], Path(directory))


if __name__ == "__main__":
    main()
