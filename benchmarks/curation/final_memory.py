"""Measure the peak memory of `curate` while its final models train on every pair of a generated pool.

The backbone is a one-layer GPT-2 with random weights, and the pairs are a few words long. Each job runs
in a new process without workers. Later --tunes reuse the workspace, and so the filters' stored features.
To halve their time, `full` and `lora` train the raw plus gold baseline without the pool.
It needs Linux, which can reset a process's peak resident memory.
"""

import argparse
import logging
import random
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from time import process_time
from unittest.mock import patch

import prefsmith
from benchmarks.common import DEFAULT_MODEL, RUNS_DIRECTORY, describe_machine, print_table

HIDDEN_SIZE = 64
ROWS_PER_FILE = 50_000
GOLD_COUNT = 400
NOISE_RATE = 0.2
GOOD_WORDS = ("clear", "kind", "right", "true", "safe", "useful", "calm", "fair")
BAD_WORDS = ("vague", "rude", "wrong", "false", "risky", "useless", "angry", "unfair")
SETTINGS = {
    "filter_tune": "head",
    "gold_is_random": True,
    "workers": 1,
    "batch_size": 512,
    "dtype": "float32",
}


def generate_lines(row_count, seed, noise_rate):
    """Yield JSON lines. Numbers keep the prompts and the responses from being near duplicates."""
    rng = random.Random(seed)
    for index in range(row_count):
        sides = [f"{rng.randrange(1000)} {rng.choice(words)}" for words in (GOOD_WORDS, BAD_WORDS)]
        chosen, rejected = sides[::-1] if rng.random() < noise_rate else sides
        yield f'{{"prompt":"{seed}{index}","chosen":"{chosen}","rejected":"{rejected}"}}\n'


def read_peak_memory():
    """Return this process's peak resident bytes since `reset_peak_memory`."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def measure_job(directory, tune):
    """Run `curate`. Return the curated model's pair count, the two peaks in bytes, and the CPU seconds."""
    from prefsmith.curation import pipeline
    from prefsmith.curation.comparison.training_sets import TrainingSets
    from prefsmith.model.hardware import release_freed_memory

    train_final_models, peaks = pipeline.train_final_models, {}

    def train_and_measure(*arguments):
        peaks["earlier stages"] = read_peak_memory()
        release_freed_memory()  # The stage also does this, before its first model.
        reset_peak_memory()
        models = train_final_models(*arguments)
        peaks["final models"] = read_peak_memory()
        logging.getLogger("prefsmith").info("Peak bytes: %s", peaks)
        return models

    if tune != "head":
        sample_raw = TrainingSets.sample_raw
        TrainingSets.sample_raw = lambda training_sets, fraction=1: sample_raw(training_sets, 0)
    logging.basicConfig(format="%(relativeCreated)d %(message)s")
    logging.getLogger("prefsmith").setLevel(logging.INFO)
    with patch.object(pipeline, train_final_models.__name__, train_and_measure):
        result = prefsmith.curate(
            sorted(directory.glob("pool-*")),
            directory / "base",
            directory / "workspace",
            gold=directory / "gold.jsonl",
            tune=tune,
            **SETTINGS,
        )
    job_peak = max(peaks["earlier stages"], read_peak_memory())
    return result.trained_on["curated"], peaks["final models"], job_peak, process_time()


def save_backbone(output_directory):
    """Save the model, with a chat template that adds only one token per message."""
    from transformers import AutoModel, AutoTokenizer, GPT2Config

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=HIDDEN_SIZE, n_inner=8, n_layer=1, n_head=1, **token_ids
    )
    AutoModel.from_config(config).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def write_inputs(directory, pair_count):
    run_in_new_process(save_backbone, directory / "base")
    (directory / "gold.jsonl").write_text("".join(generate_lines(GOLD_COUNT, seed=1, noise_rate=0)))
    for index, lines in enumerate(batched(generate_lines(pair_count, 2, NOISE_RATE), ROWS_PER_FILE)):
        (directory / f"pool-{index:03}.jsonl").write_text("".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tunes", nargs="+", choices=["head", "full", "lora"], default=["head", "full"])
    options = parser.parse_args()
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    table_rows = []
    for pair_count in options.pairs:
        with tempfile.TemporaryDirectory(dir=RUNS_DIRECTORY) as directory_name:
            write_inputs(Path(directory_name), pair_count)
            for tune in options.tunes:
                trained_count, *peaks, cpu_seconds = run_in_new_process(
                    measure_job, Path(directory_name), tune
                )
                peak_cells = (f"{peak / 1e6:,.0f}" for peak in peaks)
                table_rows.append(
                    [tune, f"{pair_count:,}", f"{trained_count:,}", *peak_cells, f"{cpu_seconds:.0f}"]
                )
    print(f"{describe_machine()}\n")
    header = ["Tune", "Pool", "Trained on", "Peak MB, final models", "Peak MB, whole job", "CPU seconds"]
    print_table(header, sorted(table_rows, key=lambda row: options.tunes.index(row[0])))


if __name__ == "__main__":
    main()
