"""Curate a mixed pool with biased sources, and evaluate the models on held-out prompts and RewardBench.

The pool is decontaminated against RewardBench. All heads share one backbone, so RewardBench's features are
computed once, and checked against each exported model on a few pairs. Features are cached, so it resumes.
"""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

import prefsmith
from benchmarks.common import FEATURE_CACHE, RUNS_DIRECTORY, create_parser, describe_machine, print_table
from benchmarks.curation.mixed_pool import build_mixed_dataset
from benchmarks.curation.noise import write_dataset
from benchmarks.curation.review import count_outcomes, format_percent
from prefsmith.core.confidence_intervals import estimate_paired_difference
from prefsmith.core.settings.model import ModelSettings
from prefsmith.curation.decisions.writer import read_decisions
from prefsmith.curation.results import MODEL_TITLES
from prefsmith.data.row import Row
from prefsmith.data.writing import write_records
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.training.examples import to_examples
from prefsmith.training.feature_cache import FeatureCache

CHECKED_PAIR_COUNT = 6


def compute_benchmark_differences(model, pairs, result):
    """Return each exported model's chosen minus rejected rewards on `pairs`, or 0 for an unreadable pair."""
    settings = ModelSettings()
    model_loader = PretrainedModelLoader(model, settings)
    rows = (Row("benchmark", index, pair) for index, pair in enumerate(pairs))
    examples = list(to_examples(rows, model_loader.renderer, print))
    features = FeatureCache(model_loader, settings, FEATURE_CACHE).get_features(examples)
    differences = {}
    for name, hyperparameters in result.chosen_settings.items():
        directory = result.model if name == "curated" else result.model.parent / "baselines" / name
        depth = None if hyperparameters["layers"] == "all" else hyperparameters["layers"]
        head_weights = load_file(directory / "model.safetensors")["score.weight"][0]
        values = features.differences[:, features.exit_depths.index(depth)] @ head_weights
        scorer = Scorer.from_pretrained(PretrainedModelLoader(directory, settings), settings)
        tokens = [example.tokens for example in examples[:CHECKED_PAIR_COUNT]]
        exported_differences = torch.as_tensor(scorer.compute_reward_differences(tokens, lambda _: None))
        torch.testing.assert_close(
            values[:CHECKED_PAIR_COUNT], exported_differences.float(), atol=0.01, rtol=0.01
        )
        differences[name] = torch.zeros(len(pairs))
        differences[name][[example.row.number for example in examples]] = values
    return differences


def format_estimate(estimate, sign=""):
    return f"{estimate.value:{sign}.1f} ({estimate.low:.1f} to {estimate.high:.1f})"


def print_decisions(result, wrong_ids):
    decisions = read_decisions(result.decisions)
    is_wrong = np.isin(pq.read_table(result.decisions, columns=["id"])["id"].to_numpy(), list(wrong_ids))
    counts = count_outcomes(decisions.decisions, is_wrong, decisions.is_decided)
    ratios = {
        "Wrong": ("wrong", "pairs"),
        "Flip precision": ("corrected", "flipped"),
        "Corrected": ("corrected", "wrong"),
        "Kept": ("kept", "pairs"),
        "Keep precision": ("kept correct", "kept"),
    }
    print(
        result.pool, result.findings.kept_right, result.findings.flipped_right, result.test.verdict, sep="\n"
    )
    print_table(
        ["Pairs", *ratios],
        [[counts["pairs"], *(format_percent([counts], *names) for names in ratios.values())]],
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument(
        "pool_directory", type=Path, help="a directory with rmb-pairs.parquet and zeroeval-gsm.parquet"
    )
    parser.add_argument("rewardbench", type=Path, help="RewardBench's filtered split")
    parser.add_argument("--rule", choices=["calibrated", "paper"], default="calibrated")
    options = parser.parse_args()
    directory = RUNS_DIRECTORY / "realistic"
    dataset, benchmark = build_mixed_dataset(options.pool_directory), f"rewardbench={options.rewardbench}"
    directory.mkdir(parents=True, exist_ok=True)
    write_dataset(dataset, directory)
    result = prefsmith.curate(
        directory / "pool.jsonl",
        options.model,
        directory / "workspace",
        gold=directory / "gold.jsonl",
        test=directory / "test.jsonl",
        against=benchmark,
        tune="head",
        cache=FEATURE_CACHE,
        rule=options.rule,
    )
    print(f"{options.model}; {describe_machine()}\n")
    print_decisions(result, dataset.wrong_ids)

    pairs = list(prefsmith.read_pairs(options.rewardbench))
    differences = compute_benchmark_differences(options.model, pairs, result)
    table_rows = []
    for name, values in differences.items():
        scores_path = directory / f"{name}.scores.jsonl"
        write_records(({"scores": [value, 0]} for value in values.tolist()), scores_path)
        scores = prefsmith.eval(
            scores=scores_path, benchmark=benchmark, output=directory / "eval"
        ).benchmarks["rewardbench"]
        gain = estimate_paired_difference(
            differences["curated"] > 0, values > 0, [pair.hashes[0] for pair in pairs]
        )
        table_rows.append(
            [
                MODEL_TITLES[name],
                format_estimate(result.test.accuracy[name]),
                f"{scores.score:.1f} ({scores.low:.1f} to {scores.high:.1f})",
                f"{100 * (values > 0).float().mean():.1f}",
                format_estimate(gain, "+") if name != "curated" else "",
            ]
        )
    print_table(
        ["Model", "Held-out prompts", "RewardBench", "Its pair accuracy", "The curated model's gain in that"],
        table_rows,
    )


if __name__ == "__main__":
    main()
