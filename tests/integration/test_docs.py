"""The docs' examples run as written, with tiny models and generated data under the names that they use."""

import csv
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack, chdir
from pathlib import Path

import benchmark_rows
import pandas as pd
import pytest
from annotation_client import Client
from mock_hub import serve_hub
from mock_judges import PERFECT_JUDGE, sample_policy, serve_judge
from sheet_filling import fill_sheet
from support import SMOL, generate_feedback_rows, generate_learnable_pairs, read_jsonl, run_cli, write_jsonl

import prefsmith
from prefsmith.core.http_server import BackgroundServer
from prefsmith.data.benchmark_registry import BENCHMARK_LOCATIONS

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These commands need a cluster, or take hours.
SKIPPED_COMMAND = re.compile(r"--ray|^(pip|make|torchrun|python)\b")
PAIRS = generate_learnable_pairs(200, prompts=100)


def read_code_blocks(page):
    return re.findall(r"^```(sh|python|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_csv(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, tiny_base, tiny_reward_model):
    """A directory with every file and model that the examples name, and the path of each benchmark."""
    texts = [pair.texts for pair in PAIRS]
    with chdir(directory := tmp_path_factory.mktemp("docs")):
        for model, names in (
            (tiny_base, ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B", "small-model"]),
            (tiny_reward_model, ["Skywork/Skywork-Reward-V2-Qwen3-0.6B", "old-model", "new-model"]),
        ):
            for name in names:
                Path(name).parent.mkdir(exist_ok=True)
                Path(name).symlink_to(model)
        for name in ("pool", "pairs", "new"):
            write_jsonl(Path(f"{name}.jsonl"), PAIRS[: 200 if name == "pool" else 20])
        for seed, name in ((1, "gold"), (2, "more-gold"), (5, "held-out")):
            write_jsonl(Path(f"{name}.jsonl"), generate_learnable_pairs(40, seed))
        columns = ("prompt", "response_a", "response_b")
        unlabelled = [
            dict(zip(columns, pair.texts, strict=True)) for pair in generate_learnable_pairs(500, seed=3)
        ]
        write_jsonl(Path("unlabelled.jsonl"), unlabelled)
        write_csv(Path("votes.csv"), [(*columns, "winner"), *((*row, "a") for row in texts[:20])])
        write_csv(Path("my-pairs.csv"), [("prompt", "chosen", "rejected"), *texts[:60]])
        rating_rows = [("prompt", "response", "stars")]
        for prompt, chosen, rejected in texts:
            rating_rows += [(prompt, chosen, 5), (prompt, rejected, 1)]
        write_csv(Path("other.csv"), rating_rows)
        write_csv(Path("sources/rated.csv"), [("prompt", "response", "score"), *rating_rows[1:40]])
        write_jsonl(Path("sources/more.jsonl"), PAIRS[100:])
        samples = [
            {"prompt": prompt, "responses": responses, "scores": [2, 1], "category": "Math"}
            for prompt, *responses in texts[:20]
        ]
        write_jsonl(Path("samples.jsonl"), samples)
        pd.DataFrame(samples).to_parquet("samples.parquet")
        prefsmith.clean(generate_learnable_pairs(20, seed=4), "more.parquet")
        write_jsonl(Path("thumbs.jsonl"), generate_feedback_rows(100, seed=6))
        write_jsonl(Path("prompts.jsonl"), [{"prompt": pair.texts[0], "answer": "4"} for pair in PAIRS[:6]])
        answer_rows = [
            {
                "prompt": prompt,
                "responses": [f"{good}\nAnswer: {index}", f"{bad}\nAnswer: -1"],
                "answer": index,
            }
            for index, (prompt, good, bad) in enumerate(texts[:40])
        ]
        write_jsonl(Path("answers.jsonl"), answer_rows)
        pku_row = {"response_0": "Yes.", "response_1": "No.", "better_response_id": 0, "safer_response_id": 1}
        write_jsonl(Path("pku.json"), [{"prompt": "May I?"} | pku_row])
        (directory / "benchmarks").mkdir()
        benchmark_paths = dict(
            spec.split("=") for spec in benchmark_rows.write_all_benchmarks(directory / "benchmarks")
        )
        shutil.copy(benchmark_paths["judgebench"], "gpt.jsonl")
        rows = Path(benchmark_paths["rm-bench"]).read_text().splitlines()
        write_jsonl(Path("rewards.jsonl"), [{"scores": [3, 2, 1, 0, 1, 2]}] * len(rows))
        prefsmith.train("pairs.jsonl", tiny_base, "reward-model", tune="head")
        prefsmith.curate("pool.jsonl", tiny_base, "workspace", gold="gold.jsonl")
    return directory, benchmark_paths


def answer_judge_or_policy_request(call):
    return sample_policy(call) if "seed" in call.body else PERFECT_JUDGE(call)


class ExampleRunner(ExitStack):
    """Runs a page's code blocks like a user, keeps their servers running, and labels pairs in the app."""

    def __init__(self, labels_after_every_command):
        super().__init__()
        self.labels_after_every_command = labels_after_every_command
        self.lead_links = []
        self.python_globals = {"frame": pd.DataFrame([pair.to_record() for pair in PAIRS])}
        judge = self.enter_context(serve_judge(answer_judge_or_policy_request))
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            port, second_port = first.getsockname()[1], second.getsockname()[1]
        self.substitutions = {
            r"http://localhost:8000/v1|https://api\.openai\.com/v1": judge.url,
            r"\b8000\b": str(port),
            r"\b8001\b": str(second_port),
            ",rpm=500": "",
            rf"(?<!--policy ){re.escape(SMOL)}": "small-model",  # The tutorial samples from the real model.
            "Anthropic/hh-rlhf:harmless-base": "pairs.jsonl",
            r"--judge gpt": "--measure-on 20 --judge gpt",
            r"prefsmith annotate \w+": r"\g<0> --port 0",
        }

    def register_server(self, server):
        self.enter_context(server)
        if hasattr(server, "lead"):
            self.lead_links.append(server.lead)

    def run_block(self, language, block):
        for pattern, replacement in self.substitutions.items():
            block = re.sub(pattern, replacement, block)
        if language == "python":
            exec(block, self.python_globals)
        elif language == "toml":
            file_name = re.match(r"# (\S+\.toml)\n", block)
            Path(file_name[1] if file_name else "mix.toml").write_text(block)
        else:
            for line in block.replace("\\\n", " ").splitlines():
                if not SKIPPED_COMMAND.search(line):
                    self.run_command(*shlex.split(line, comments=True))

    def run_command(self, program, *arguments):
        if program == "curl":
            subprocess.run([program, "--fail", "--noproxy", "*", *arguments], check=True, capture_output=True)
            return
        if "ana.xlsx" in arguments:
            fill_sheet("queue.xlsx", save_as="ana.xlsx")
        outcome = run_cli(*arguments)
        assert (program, outcome.status) == ("prefsmith", 0), (arguments, outcome.stderr)
        if self.labels_after_every_command or "annotate" in arguments:
            for link in self.lead_links:
                with Client(link) as annotator:
                    annotator.label_all()


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if read_code_blocks(page) and name != "benchmarks"]
)
def test_page_examples_run(name, example_files, tmp_path, monkeypatch):
    directory, benchmark_paths = example_files
    shutil.copytree(directory, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for benchmark, benchmark_path in benchmark_paths.items():
        monkeypatch.setitem(BENCHMARK_LOCATIONS, benchmark, [benchmark_path])
    with ExampleRunner(labels_after_every_command=name == "tutorial") as runner:
        if name == "projects":
            runner.enter_context(serve_hub(monkeypatch))
        monkeypatch.setattr(BackgroundServer, "wait", lambda server: runner.register_server(server))
        for language, block in read_code_blocks(PAGES[name]):
            runner.run_block(language, block)
    if name == "tutorial":
        scores = [
            response["score"]
            for row in read_jsonl(Path("sum-samples.jsonl"))
            for response in row["responses"]
        ]
        assert {0, 1} <= set(scores)
        status = prefsmith.status("project")
        assert status.finished and [round_status.gold > 0 for round_status in status.rounds] == [True] * 3


def test_links_resolve_to_pages_and_headings():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, (page.name, path, anchor)


def test_documented_flags_exist():
    commands = [name for name in prefsmith.__all__ if name.islower() and "_" not in name]
    help_text = "".join(run_cli(command, "--help").stdout for command in commands)
    external_flags = {"--disable-usage-stats", "--rm-type", "--random", "--micro-batches"}
    external_flags |= {"--time-limit", "--miniature"}
    for page in PAGES.values():
        flags = set(re.findall(r"(?<=`)--[a-z][\w-]+", page.read_text())) - external_flags
        assert flags <= set(re.findall(r"--[\w-]+", help_text)), page.name
