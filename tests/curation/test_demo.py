"""The `demo` command, run with a pretrained model."""

import json
from statistics import fmean

from support import run_cli

from prefsmith import read_pairs


def test_demo_corrects_length_biased_labels_with_real_model(tmp_path, monkeypatch):
    sizes = {"pool_size": 300, "gold_size": 100, "test_size": 80}
    monkeypatch.setattr("prefsmith.curation.demo.command._SPLIT_SIZES", sizes)
    monkeypatch.chdir(tmp_path)
    outcome = run_cli("demo")
    workspace = tmp_path / "prefsmith-demo"
    assert outcome.status == 0, outcome.stderr
    assert "Reading features" in outcome.stderr
    assert json.loads((workspace / "results.json").read_text())["test"]["verdict"] in outcome.stdout
    assert outcome.stdout.split()[-1] == "prefsmith-demo/report.html"
    assert "This data is synthetic" in (workspace / "report.html").read_text()

    true_winners = {pair.id: pair.winner for pair in read_pairs(workspace / "synthetic/truth.jsonl")}

    def compute_label_accuracy(path):
        pairs = [pair for pair in read_pairs(path) if pair.id in true_winners]
        return 100 * fmean(true_winners[pair.id] == pair.winner for pair in pairs)

    pool_accuracy = compute_label_accuracy(workspace / "synthetic/pool.jsonl")
    curated_accuracy = compute_label_accuracy(workspace / "curated")
    assert curated_accuracy > pool_accuracy + 10
    assert f"{curated_accuracy:.1f}% of the curated ones" in outcome.stdout
    assert json.loads((workspace / "results.json").read_text())["test"]["accuracy"]["curated"]["low"] > 60
