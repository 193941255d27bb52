"""Measure the host's part of `score` and `serve`, with the network replaced by a constant.

The pipeline takes the path of a GPU. CPU times are meaningful on a busy machine, and throughput is not.
"""

import argparse
import json
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import loky
import psutil
import torch
import trl
from transformers import AutoTokenizer

import prefsmith
from benchmarks.common import describe_machine, print_table, write_pairs
from benchmarks.model.speed_jobs import save_random_model
from benchmarks.model.workload import QWEN3_SHAPE
from benchmarks.serving.load import send_requests
from benchmarks.serving.throughput import ROLLOUTS_PER_PROMPT, build_request_bodies, read_rollout_groups
from prefsmith.inference import reward_model, scoring
from prefsmith.model.network import RewardNetwork
from prefsmith.model.packing import Pack

TINY_SHAPE = QWEN3_SHAPE | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
COMMANDS = ("score", "serve")
REQUESTS_PER_ROUND = 2000
SETTINGS = {"device": "cpu", "dtype": "float32", "pack_tokens": 16_384}


def save_model(tokenizer_name, output_directory):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    if not tokenizer.chat_template:
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    save_random_model("qwen3", TINY_SHAPE, tokenizer, torch.float32, output_directory)


@contextmanager
def patch_network(worker_count):
    """Simulate a GPU that takes no time, on which a model takes as long to load as its workers to start."""
    load_model = prefsmith.RewardModel.__init__

    def load_model_and_wait(model, *arguments, **settings):
        load_model(model, *arguments, **settings)
        model.scorer.is_asynchronous = True
        if model.encoder_pool.worker_count:
            wait_for_idle_workers(model.encoder_pool)

    def compute_rewards(_, batch):
        return torch.zeros(len(batch.branch_indices if isinstance(batch, Pack) else batch))

    with (
        patch.object(prefsmith.RewardModel, "__init__", load_model_and_wait),
        patch.object(RewardNetwork, "compute_rewards", compute_rewards),
        patch.object(reward_model, "choose_worker_count", lambda gpu_count: worker_count),
    ):
        yield


def get_children_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def wait_for_idle_workers(pool):
    pool.first_response.result()
    previous_seconds = None
    while (seconds := get_children_cpu_seconds()) != previous_seconds:
        previous_seconds = seconds
        time.sleep(0.3)


def read_clocks():
    """Return the wall time, then the CPU time of this thread, of this process and of its children."""
    return time.perf_counter(), time.thread_time(), time.process_time(), get_children_cpu_seconds()


def measure_score(model, data, worker_count):
    """Return a table row for the part of `score` that `score_seconds` covers."""
    write_lines = scoring.write_lines
    clock_readings = []

    def write_and_measure(*arguments):
        clock_readings.append(read_clocks())
        write_lines(*arguments)
        clock_readings.append(read_clocks())

    with patch_network(worker_count), patch.object(scoring, "write_lines", write_and_measure):
        pair_count = prefsmith.score(model, data, data.with_name("out.jsonl"), **SETTINGS).pairs
    wall_seconds, *cpu_seconds = (stop - start for start, stop in zip(*clock_readings, strict=True))
    milliseconds = [f"{1000 * seconds / pair_count:.3f}" for seconds in cpu_seconds]
    return [worker_count, f"{pair_count / wall_seconds:,.0f}", *milliseconds]


def measure_serve(model, bodies, worker_count, round_count):
    """Yield a table row for new connections and one for persistent ones, with the medians of the rounds."""
    with (
        patch_network(worker_count),
        prefsmith.serve(model, port=0, **SETTINGS) as server,
        loky.ProcessPoolExecutor(1) as client_process,
    ):
        port = int(server.url.rpartition(":")[2])
        clock_ids = [get_thread_clock_id(name) for name in ("run_server", "scoring")]

        def measure_round(keep_alive):
            start_times = [*map(time.clock_gettime, clock_ids), time.process_time()]
            seconds = client_process.submit(send_requests, port, bodies, keep_alive).result()
            stop_times = [*map(time.clock_gettime, clock_ids), time.process_time()]
            return seconds, *(stop - start for start, stop in zip(start_times, stop_times, strict=True))

        for keep_alive in (False, True):
            rounds = [measure_round(keep_alive) for _ in range(round_count)]
            wall_seconds, loop_seconds, *cpu_seconds = map(median, zip(*rounds, strict=True))
            yield [
                worker_count,
                "persistent" if keep_alive else "one a request",
                *(f"{len(bodies) / seconds:,.0f}" for seconds in (wall_seconds, loop_seconds)),
                *(f"{1000 * seconds / len(bodies):.3f}" for seconds in cpu_seconds),
            ]


def get_thread_clock_id(name):
    (thread,) = (thread for thread in threading.enumerate() if name in thread.name)
    return time.pthread_getcpuclockid(thread.ident)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer", help="without a chat template, it gets Qwen3's")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 4, 8])
    parser.add_argument("--repeats", type=int, default=8, help="copies of the data that `score` reads")
    parser.add_argument("--rounds", type=int, default=5, help="of 2,000 requests to `serve`")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    packages = ["tokenizers", "uvicorn", "httptools"]
    print(f"{options.data.name}; {describe_machine(*packages)}; {psutil.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as directory:
        model, data = Path(directory, "model"), Path(directory, "pairs.jsonl")
        save_model(options.tokenizer, model)
        if "score" in options.commands:
            write_pairs(iter_distinct_copies(list(prefsmith.read_pairs(options.data)), options.repeats), data)
            print_table(
                ["Workers", "Pairs/s", "Device's thread (ms a pair)", "Main process", "Worker processes"],
                [measure_score(model, data, worker_count) for worker_count in options.workers],
            )
        if "serve" in options.commands:
            groups = read_rollout_groups(options.data, seed=0)[: REQUESTS_PER_ROUND // ROLLOUTS_PER_PROMPT]
            bodies = build_request_bodies(groups, AutoTokenizer.from_pretrained(model))
            bodies = [json.dumps(body).encode() for body in bodies]
            rate_headers = ["Requests/s", "Per CPU second of the event loop"]
            print_table(
                ["Workers", "Connections", *rate_headers, "Device's thread (ms a request)", "Main process"],
                [
                    row
                    for count in options.workers
                    for row in measure_serve(model, bodies, count, options.rounds)
                ],
            )


def iter_distinct_copies(pairs, copy_count):
    """Yield `pairs` repeatedly, with a number in each message so that the copies share no turn."""
    for copy_index in range(copy_count):
        for pair in pairs:
            yield prefsmith.Pair(
                *(
                    [message | {"content": f"{copy_index} {message['content']}"} for message in messages]
                    for messages in (pair.prompt, pair.chosen, pair.rejected)
                )
            )


if __name__ == "__main__":
    main()
