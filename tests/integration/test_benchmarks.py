"""The benchmark scripts are too slow for CI, so this checks their imports, and runs one in miniature."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
MODULE_NAMES = [
    ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
    for pattern in ("benchmarks/*.py", "benchmarks/*/*.py")
    for path in sorted(REPOSITORY_ROOT.glob(pattern))
    if path.stem != "__init__" and path.parent.name != "runs"
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_benchmark_module_imports(module_name, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    try:
        import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] in ("prefsmith", "benchmarks"):
            raise
        pytest.skip(f"{error.name} is not installed")


def run_miniature_gpu_benchmark(directory, *arguments):
    """Run the benchmark on the CPU, without access to the Hub or to its cache."""
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(directory / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu.run", "--miniature", "--output", directory, *arguments],
        cwd=REPOSITORY_ROOT,
        env=os.environ | offline_env,
        capture_output=True,
        text=True,
    )


def test_gpu_benchmark_continues_after_a_section_fails(tmp_path):
    arguments = ["--long-data", tmp_path / "missing.jsonl", "--sections", "score-0.6b", "train-8b"]
    result = run_miniature_gpu_benchmark(tmp_path, *arguments)
    assert result.returncode == 1 and "Unfinished sections: score-0.6b. " in result.stderr
    # The first data set's result was written before the second one failed.
    assert "| score_packed |" in (tmp_path / "score-0.6b.md").read_text()
    assert "missing.jsonl" in (tmp_path / "score-0.6b.log").read_text()
    assert "## train-8b: finished" in result.stdout and "| train_with_trl |" in result.stdout


def test_gpu_benchmark_finishes_every_section(tmp_path):
    result = run_miniature_gpu_benchmark(tmp_path)
    assert result.returncode == 0, result.stdout
    result_texts = [path.read_text() for path in tmp_path.glob("*.md")]
    assert len(result_texts) == 10 and all(result_texts)
