"""Decide on labels whose noise is real, and compare with the paper's rule and with cleanlab.

cleanlab gets the same features and score columns, combined and calibrated on gold. Seeds below 100 and the
labeller glm-4-9b were used for development. Finished runs are cached. It needs `pip install cleanlab`.
"""

import argparse
import json
import logging
import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import RUNS_DIRECTORY, describe_machine, print_table
from benchmarks.curation import real_noise_data as data
from benchmarks.curation.cleanlab_peer import rank_with_cleanlab
from benchmarks.curation.noise import open_decision_run, write_dataset
from benchmarks.curation.review import (
    count_outcomes,
    format_coverage,
    format_percent,
    list_estimated_intervals,
    simulate_verification,
)
from prefsmith.curation.decisions.policy import FLIP, KEEP
from prefsmith.curation.labelling.suspects import compute_review_log_odds

# Each case has a reader, and says whether to add a simulated scorer that is 85% accurate.
CASES = {
    **{
        f"ReIFE, {labeller}": (partial(data.read_reife, labeller=labeller), False)
        for labeller in ("glm-4-9b", "llama-3-8b", "yi-1.5-34b", "llama-3-70b")
    },
    **{
        name + ", 85% scorer" * has_scorer: (reader, has_scorer)
        for name, reader in (
            ("HumanEval", data.read_humaneval),
            ("MT-Bench", data.read_mtbench),
            ("UKP", data.read_ukp),
            ("PKU", data.read_pku),
        )
        for has_scorer in (False, True)
    },
}
REVIEW_SIZE = 100


def measure_run(case, data_directory, model, seed, directory):
    reader, has_scorer = CASES[case]
    dataset, score_columns = data.sample_dataset(
        reader(data_directory, random.Random(-seed - 1)), has_scorer, seed
    )
    write_dataset(dataset, directory)
    with open_decision_run(
        dataset, directory, model, {"tune": "head", "filter_scores": score_columns}
    ) as run:
        decisions, evidence, pool = run.result.decisions, run.result.evidence, run.inputs.pool
        is_wrong, is_decided = run.is_wrong, decisions.is_decided
        row_indices = np.flatnonzero(is_decided)
        log_odds = compute_review_log_odds(evidence.policy.noise_model, evidence.evidence, row_indices)
        cleanlab_codes, cleanlab_order = rank_with_cleanlab(run)
        verified_decisions, verified_intervals, _ = simulate_verification(
            pool,
            evidence.evidence,
            evidence.exclusions,
            evidence.policy,
            evidence.sample_weights,
            is_wrong,
            seed,
        )
        record = {
            "default": count_outcomes(decisions.decisions, is_wrong, is_decided),
            "verified": count_outcomes(verified_decisions.decisions, is_wrong, is_decided),
            "cleanlab": count_outcomes(cleanlab_codes, is_wrong, is_decided),
            "intervals": list_estimated_intervals(pool, decisions, run.result.diagnostics, is_wrong),
            "verified intervals": verified_intervals,
            # Whether each label is wrong, from the most to the least suspect.
            "ranking": is_wrong[row_indices[np.argsort(log_odds)]].tolist(),
            "cleanlab ranking": is_wrong[cleanlab_order].tolist(),
        }
    with open_decision_run(dataset, directory, model, {"tune": "head", "rule": "paper"}) as run:
        codes = np.where(run.result.decisions.decisions == KEEP, KEEP, FLIP)
        return record | {"paper": count_outcomes(codes, is_wrong, is_decided)}


def count_corrected_at_precision(rankings, precision):
    """Return the most labels that flipping one top fraction of all rankings corrects at `precision`."""
    corrected_counts = [0]
    for fraction in np.arange(1, 500) / 1000:
        flips = np.concatenate([ranking[: round(fraction * len(ranking))] for ranking in rankings])
        if len(flips) and flips.mean() >= precision:
            corrected_counts.append(int(flips.sum()))
    return max(corrected_counts)


def format_decision_cells(runs):
    default, paper, cleanlab = ([run[name] for run in runs] for name in ("default", "paper", "cleanlab"))
    wrong_count, flip_count, corrected_count = (
        sum(counts[name] for counts in default) for name in ("wrong", "flipped", "corrected")
    )
    precision = corrected_count / flip_count if flip_count else 0.92
    cleanlab_count = count_corrected_at_precision([run["cleanlab ranking"] for run in runs], precision)
    return [
        format_percent(default, "wrong", "pairs"),
        f"{flip_count:,}",
        *(
            format_percent(counts, "corrected", total)
            for counts in (default, paper, cleanlab)
            for total in ("flipped", "wrong")
        ),
        f"{100 * cleanlab_count / wrong_count:.1f}",
        *(
            format_coverage([item for run in runs for item in run[name]])
            for name in ("intervals", "verified intervals")
        ),
    ]


def format_review_cells(runs):
    wrong_rate = np.mean([np.mean(run["ranking"]) for run in runs])
    rates = [np.mean([run[name][:REVIEW_SIZE] for run in runs]) for name in ("ranking", "cleanlab ranking")]
    return [*(f"{100 * rate:.1f}" for rate in (wrong_rate, *rates)), f"{rates[0] / wrong_rate:.1f}x"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="a directory with noisy/ and pairs/")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 103))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[1:])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    cache_directory = RUNS_DIRECTORY / "real_noise"
    cache_directory.mkdir(parents=True, exist_ok=True)
    results = {case: [] for case in options.cases}
    for case, runs in results.items():
        for seed in options.seeds:
            cache_path = cache_directory / f"{Path(options.model).name} {case} {seed}.json"
            if not cache_path.exists():
                with tempfile.TemporaryDirectory() as directory:
                    run = measure_run(case, options.data_directory, options.model, seed, Path(directory))
                cache_path.write_text(json.dumps(run))
            runs.append(json.loads(cache_path.read_text()))
    print(f"{options.model}; {describe_machine('cleanlab')}\n")
    header = ["Data", "Wrong", "Flips", "Flip precision", "Corrected", "Paper: precision", "Corrected"]
    header += [
        "cleanlab: precision",
        "Corrected",
        "Corrected at our precision",
        "Estimates that hold",
        "Bounds that hold",
    ]
    print_table(header, [[case, *format_decision_cells(runs)] for case, runs in results.items()])
    header = ["Data", "Random review", "--select suspects", "cleanlab's ranking", "Over random"]
    print_table(header, [[case, *format_review_cells(runs)] for case, runs in results.items()])


if __name__ == "__main__":
    main()
