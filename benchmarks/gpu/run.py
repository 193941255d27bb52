"""Test and time prefsmith on one GPU, with random Qwen3 models and without downloading anything.

Each section runs in its own process, so a failure or a timeout loses no other section. It writes its results
to SECTION.md and its log to SECTION.log as it goes.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from time import monotonic

from benchmarks.common import RUNS_DIRECTORY
from benchmarks.gpu.specs import LARGE_MODEL, SMALL_MODEL
from benchmarks.model.speed import get_fork_context, run_in_new_process

# Each section's module, function and leading arguments. Only the section's process imports the module.
SECTIONS = {
    "tests": ("standalone", "run_device_tests"),
    "score-0.6b": ("comparisons", "compare_scoring", SMALL_MODEL),
    "train-0.6b": ("comparisons", "compare_training", SMALL_MODEL),
    "serve-0.6b": ("comparisons", "compare_serving", SMALL_MODEL),
    "profile": ("standalone", "profile_commands"),
    "long-sequences": ("standalone", "train_on_long_sequences"),
    "curate": ("standalone", "run_curate"),
    "score-8b": ("comparisons", "compare_scoring", LARGE_MODEL),
    "train-8b": ("comparisons", "compare_training", LARGE_MODEL),
    "serve-8b": ("comparisons", "compare_serving", LARGE_MODEL),
}
SECTION_TIMEOUT_SECONDS = 120


def execute_section(name, options, scratch_directory):
    """Run section `name` in this process, which leads a new process group."""
    os.setpgid(0, 0)
    for stream, suffix in ((sys.stdout, "md"), (sys.stderr, "log")):
        with (options.output / f"{name}.{suffix}").open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    from benchmarks.gpu.inputs import Inputs

    data_paths = {"short": options.short_data, "long": options.long_data}
    inputs = Inputs(scratch_directory, data_paths, options.tokenizer, options.miniature)
    module_name, function_name, *arguments = SECTIONS[name]
    getattr(import_module(f"benchmarks.gpu.{module_name}"), function_name)(*arguments, inputs)


def run_section(name, options, scratch_directory, timeout_seconds):
    """Run section `name` in a new process, and return its status."""
    if timeout_seconds <= 0:
        return "skipped, because --time-limit has passed"
    process = get_fork_context().Process(target=execute_section, args=(name, options, scratch_directory))
    start = monotonic()
    process.start()
    try:
        process.join(timeout_seconds)
        status = {0: "finished", None: "timed out"}.get(process.exitcode, "failed")
    finally:
        # The group includes any servers that the section started.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    return f"{status} after {monotonic() - start:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--output", type=Path, default=RUNS_DIRECTORY / "gpu")
    parser.add_argument("--time-limit", type=float, default=470, help="seconds for all sections together")
    parser.add_argument("--short-data", type=Path, help="multi-turn pairs to use instead of generated ones")
    parser.add_argument("--long-data", type=Path, help="long responses to use instead of generated ones")
    parser.add_argument("--tokenizer", help="a directory or Hub id to use instead of a generated tokenizer")
    parser.add_argument("--miniature", action="store_true", help="tiny models and few rows, for a CPU")
    options = parser.parse_args()
    deadline = monotonic() + options.time_limit
    if not (options.miniature or run_in_new_process("is_gpu_available")):
        parser.error("torch finds no GPU. Use --miniature to check the benchmark on a CPU.")
    print(run_in_new_process("describe_environment"), end="\n\n", flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    unfinished_names = []
    with tempfile.TemporaryDirectory() as directory:
        for name in options.sections:
            result_path = options.output / f"{name}.md"
            result_path.write_text("")
            (options.output / f"{name}.log").write_text("")
            timeout_seconds = min(SECTION_TIMEOUT_SECONDS, deadline - monotonic())
            status = run_section(name, options, Path(directory), timeout_seconds)
            print(f"## {name}: {status}\n\n{result_path.read_text()}", end="", flush=True)
            if not status.startswith("finished"):
                unfinished_names.append(name)
    if unfinished_names:
        sys.exit(f"Unfinished sections: {', '.join(unfinished_names)}. Their logs are in {options.output}.")


if __name__ == "__main__":
    main()
