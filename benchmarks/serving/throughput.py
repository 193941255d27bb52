"""Compare `serve` under an RL trainer's load with a plain server and with `score`.

A prompt's rollouts are its two real responses and responses of other rows. As in OpenRLHF, the clients send
one rollout per request, each on a new connection. They share the machine with the server.
"""

import asyncio
import json
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched, islice, product
from pathlib import Path
from statistics import fmean, median

import httpx
import psutil
from transformers import AutoTokenizer

import prefsmith
from benchmarks.common import PREFSMITH_COMMAND, create_parser, describe_machine, print_table, write_pairs
from benchmarks.model.speed_jobs import save_reward_model
from prefsmith.data.splitting import compute_prompt_key

CLIENT_COUNT = 32
ROLLOUTS_PER_PROMPT = 8
SERVER_NAMES = ("serve", "plain")


def read_rollout_groups(data, seed):
    """Return (prompt, responses) for each distinct prompt, in random order."""
    rng = random.Random(seed)
    pairs_by_prompt = {compute_prompt_key(pair): pair for pair in prefsmith.read_pairs(data)}
    pairs = [pair for pair in pairs_by_prompt.values() if len(pair.chosen) == len(pair.rejected) == 1]
    rng.shuffle(pairs)
    responses = [pair.chosen for pair in pairs]
    return [
        (pair.prompt, [pair.chosen, pair.rejected, *rng.sample(responses, ROLLOUTS_PER_PROMPT - 2)])
        for pair in pairs
    ]


def build_request_bodies(groups, tokenizer):
    return [
        {
            "query": [tokenizer.apply_chat_template(prompt + response, tokenize=False)],
            "prompts": [tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)],
            "labels": [""],
        }
        for prompt, responses in groups
        for response in responses
    ]


@contextmanager
def start_server(name, model, dtype, *flags):
    """Start one of `SERVER_NAMES`, and yield its port and process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    if name == "plain":
        command = [sys.executable, "-m", "benchmarks.serving.plain_server", model, str(port), dtype]
    else:
        command = [*PREFSMITH_COMMAND, "serve", model, f"--port={port}", f"--dtype={dtype}", *flags]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield port, process
        finally:
            process.kill()


def wait_for_server(port, process):
    while process.poll() is None:
        with suppress(httpx.HTTPError):
            httpx.get(f"http://127.0.0.1:{port}/health")
            return
        time.sleep(0.2)
    raise RuntimeError(f"The server exited with status {process.returncode}.")


async def request_reward(port, body):
    """Return the status and reply. A raw socket takes less CPU from the server than an HTTP library."""
    content = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    request_head = (
        f"POST /get_reward HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    writer.write(request_head.encode() + content)
    response_head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    return int(response_head.split()[1]), json.loads(reply)


async def run_closed_loop(port, bodies, client_count=CLIENT_COUNT):
    """Send `bodies` from clients that each wait for their reply. Return the seconds and the rewards."""
    pending_requests = enumerate(bodies)
    rewards = [None] * len(bodies)

    async def run_client():
        for index, body in pending_requests:
            _, reply = await request_reward(port, body)
            (rewards[index],) = reply["rewards"]

    start = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return time.perf_counter() - start, rewards


def measure_score_command(model, dtype, groups, directory):
    """Return the seconds that `score` takes, and its rewards."""
    pairs = [
        prefsmith.Pair(prompt, *two_responses)
        for prompt, responses in groups
        for two_responses in batched(responses, 2)
    ]
    data, output = directory / "pairs.jsonl", directory / "out.jsonl"
    write_pairs(pairs, data)
    result = prefsmith.score(model, data, output, dtype=dtype)
    rows = map(json.loads, output.read_bytes().splitlines())
    return result.score_seconds, [row[name] for row in rows for name in ("score_chosen", "score_rejected")]


def compare_servers(model, dtype, groups, options, directory):
    """Interleave the servers and `score` in each round, because a machine's speed drifts."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    unused_groups = iter(groups)
    round_seconds, latencies, reward_errors = defaultdict(list), defaultdict(list), defaultdict(list)

    def take_groups(group_count):
        return list(islice(unused_groups, group_count))

    with ExitStack() as stack:
        servers = {name: stack.enter_context(start_server(name, model, dtype)) for name in SERVER_NAMES}
        ports = {name: port for name, (port, _) in servers.items()}
        warmup_bodies = build_request_bodies(take_groups(4), tokenizer)
        measure_score_command(model, dtype, take_groups(4), directory)
        for port, process in servers.values():
            wait_for_server(port, process)
            asyncio.run(run_closed_loop(port, warmup_bodies))
        for _ in range(options.rounds):
            latency_groups, ordered_groups, shuffled_groups = (take_groups(options.prompts) for _ in range(3))
            seconds, expected_rewards = measure_score_command(model, dtype, ordered_groups, directory)
            round_seconds["score"].append(seconds)
            bodies = build_request_bodies(ordered_groups, tokenizer)
            for name, port in ports.items():
                seconds, rewards = asyncio.run(run_closed_loop(port, bodies))
                round_seconds[name].append(seconds)
                reward_errors[name] += [
                    abs(actual - expected) for actual, expected in zip(rewards, expected_rewards, strict=True)
                ]

            shuffled_bodies = build_request_bodies(shuffled_groups, tokenizer)
            random.Random(0).shuffle(shuffled_bodies)
            seconds, _ = asyncio.run(run_closed_loop(ports["serve"], shuffled_bodies))
            round_seconds["serve, shuffled"].append(seconds)

            latency_bodies = build_request_bodies(latency_groups, tokenizer)[::ROLLOUTS_PER_PROMPT]
            for body, name in product(latency_bodies, SERVER_NAMES):
                seconds, _ = asyncio.run(run_closed_loop(ports[name], [body], client_count=1))
                latencies[name].append(seconds)
    print_comparison(round_seconds, latencies, reward_errors, ROLLOUTS_PER_PROMPT * options.prompts)


def print_comparison(round_seconds, latencies, reward_errors, rollouts_per_round):
    table_rows = []
    for name, times in round_seconds.items():
        rates = [rollouts_per_round / seconds for seconds in (fmean(times), max(times), min(times))]
        table_rows.append(
            [
                name,
                "{:.1f} ({:.1f} to {:.1f})".format(*rates),
                f"{sum(round_seconds['score']) / sum(times):.0%}",
                f"{1000 * median(latencies[name]):.0f}" if name in SERVER_NAMES else "",
                f"{max(reward_errors[name]):.1g}" if name in SERVER_NAMES else "",
            ]
        )
    print_table(["", "Rollouts/s", "Of score", "Single request (ms)", "Max reward difference"], table_rows)


async def measure_overload(port, process, bodies, minutes):
    """Send requests at twice the server's capacity, without waiting for replies."""
    sample = bodies[: 32 * CLIENT_COUNT]
    sample_seconds, _ = await run_closed_loop(port, sample)
    request_rate = 2 * len(sample) / sample_seconds
    status_counts = Counter()
    rejection_latencies, table_rows = [], []
    tasks = set()

    async def send_request(body):
        sent_time = time.perf_counter()
        try:
            status, _ = await request_reward(port, body)
        except OSError, IndexError:
            status = "lost"
        status_counts[status] += 1
        if status == 429:
            rejection_latencies.append(time.perf_counter() - sent_time)

    def add_row(label):
        megabytes = process.memory_info().rss // 10**6
        table_rows.append([label, *(status_counts[status] for status in (200, 429, "lost")), megabytes])

    start, sent_count = time.perf_counter(), 0
    while len(table_rows) < minutes:
        await asyncio.sleep(start + sent_count / request_rate - time.perf_counter())
        task = asyncio.create_task(send_request(bodies[sent_count % len(bodies)]))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        sent_count += 1
        minute = len(table_rows) + 1
        if time.perf_counter() - start >= 60 * minute:
            add_row(minute)
    await asyncio.gather(*tasks)
    add_row("drained")
    rejection_milliseconds = 1000 * median(rejection_latencies or [0])
    print(f"{sent_count:,} requests at {request_rate:.0f} a second; 429 in {rejection_milliseconds:.1f} ms\n")
    print_table(["Minute", "Answered", "Rejected", "Lost", "MB"], table_rows)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=16, help="prompts per round")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--random", choices=["qwen3"], help="random weights in Qwen3-0.6B shape")
    parser.add_argument("--overload", type=int, metavar="MINUTES", help="run an overload test instead")
    options = parser.parse_args()
    groups = read_rollout_groups(options.data, options.seed)
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "model")
        dtype = save_reward_model(options.model, options.random, options.dtype, model)
        print(f"{options.model}, {dtype}; {describe_machine('fastapi')}\n")
        if not options.overload:
            compare_servers(model, dtype, groups, options, Path(directory))
            return
        _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
        # On a CPU, the default queue would not fill before the run ends.
        with start_server("serve", model, dtype, "--max-queue=500") as (port, process):
            wait_for_server(port, process)
            bodies = build_request_bodies(groups, AutoTokenizer.from_pretrained(model))
            asyncio.run(measure_overload(port, process, bodies, options.overload))


if __name__ == "__main__":
    main()
