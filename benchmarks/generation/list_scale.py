"""Measure the time, memory and disk that `curate` takes to queue round 1 for lists of unlabelled responses.

The model is tiny, so its forward passes are negligible. Each response has 60 random words.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter

import psutil

from benchmarks.common import PREFSMITH_COMMAND, measure_peak_memory, print_table, save_tiny_model
from prefsmith.data.writing import write_records

WORD_COUNT, GOLD_COUNT = 60, 100


def generate_text(rng):
    return " ".join("".join(rng.choices("aeioulnrst", k=4)) for _ in range(WORD_COUNT))


def measure_run(directory, prompt_count, response_count):
    rng, workspace = random.Random(0), directory / f"workspace-{response_count}"
    pool_path, gold_path = directory / "pool.jsonl", directory / "gold.jsonl"
    lists = (
        {"prompt": generate_text(rng), "responses": [generate_text(rng) for _ in range(response_count)]}
        for _ in range(prompt_count)
    )
    gold = (
        {name: generate_text(rng) for name in ("prompt", "chosen", "rejected")} for _ in range(GOLD_COUNT)
    )
    write_records(lists, pool_path)
    write_records(gold, gold_path)
    arguments = [pool_path, "--gold", gold_path, "--model", directory / "model", "-o", workspace, "--json"]
    start = perf_counter()
    with (directory / "result.json").open("w") as output:
        process = psutil.Popen(
            [*PREFSMITH_COMMAND, "curate", *arguments, "--tune", "head", "--rounds", "1"], stdout=output
        )
        peak_bytes = measure_peak_memory(process, 0.2)
    seconds = perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    queued_count = json.loads((directory / "result.json").read_text())["waiting"]
    disk_bytes = sum(path.stat().st_size for path in workspace.rglob("*") if path.is_file())
    megabytes = (f"{size / 1e6:,.1f}" for size in (pool_path.stat().st_size, disk_bytes, peak_bytes))
    return [response_count, queued_count, f"{seconds:.0f}", *megabytes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--responses", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_tiny_model(Path(directory) / "model")
        table_rows = [measure_run(Path(directory), options.prompts, count) for count in options.responses]
    print_table(
        ["Responses", "Queued", "Seconds", "Input (MB)", "Workspace (MB)", "Peak memory (MB)"], table_rows
    )


if __name__ == "__main__":
    main()
