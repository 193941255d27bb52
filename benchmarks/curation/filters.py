"""Compare heads on frozen features with fine-tuned filter models, under `--tune full`.

The pool is real pairs, of which 30% have their label reversed, and gold is a random sample of it. Finished
runs are cached, so the script resumes.
"""

import json
import random
import tempfile
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.common import RUNS_DIRECTORY, create_parser, describe_machine, print_table
from benchmarks.curation import noise
from benchmarks.curation.topics import get_topic
from benchmarks.token_counts import count_tokens
from prefsmith.core.settings.model import ModelSettings
from prefsmith.curation.decisions.features import BEST_MODEL, GOLD_MODEL
from prefsmith.curation.decisions.policy import FLIP, KEEP
from prefsmith.curation.evidence import fine_tuned_signal
from prefsmith.curation.evidence.fine_tuned_signal import FINE_TUNED_MODEL
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.rendering import EncodedPair

# The value of --filter-tune in each variant. "forced trial" is the default without its limits on a trial.
VARIANTS = {"heads": "head", "default": None, "forced trial": None, "fine-tuned": "full"}
SIGNALS = (GOLD_MODEL, BEST_MODEL, FINE_TUNED_MODEL)
COMBINED = "all signals"
# Pools of a few thousand pairs need small batches to get enough updates. Small packs reduce the padding.
SETTINGS = {"tune": "full", "folds": 3, "batch_size": 4, "pack_tokens": 400, "gold_is_random": True}
TEST_PAIR_COUNT = 20
TRIAL_FORCED = patch.multiple(fine_tuned_signal, MIN_UPDATE_COUNT=1, estimate_spare_tokens=lambda *_: 1e12)


def select_short_pairs(pairs, model, max_tokens):
    encodings = PretrainedModelLoader(model, ModelSettings()).renderer.encode_pairs(pairs)
    return [
        pair
        for pair, tokens in zip(pairs, encodings, strict=True)
        if isinstance(tokens, EncodedPair) and max(len(tokens.chosen), len(tokens.rejected)) <= max_tokens
    ]


def build_dataset(pairs, gold_count, seed):
    """The test split is minimal, because no final model is trained."""
    rng = random.Random(seed)
    topics = sorted(set(map(get_topic, pairs)))
    ranks = {topic: rank for rank, topic in enumerate(rng.sample(topics, len(topics)))}
    test = sorted(pairs, key=lambda pair: ranks[get_topic(pair)])[:TEST_PAIR_COUNT]
    test_topics = set(map(get_topic, test))
    true_pool = [pair for pair in pairs if get_topic(pair) not in test_topics]
    gold = rng.sample(true_pool, gold_count)
    wrong_ids = {pair.id for pair in true_pool if noise.NOISE_MODELS["random"](pair, rng)}
    pool = [pair.flipped() if pair.id in wrong_ids else pair for pair in true_pool]
    return noise.NoisyDataset(pool, gold, test, wrong_ids)


def measure_run(dataset, variant, options, directory):
    """Return the decision counts, each signal's accuracy on the pool's true labels, and the token counts."""
    noise.write_dataset(dataset, directory)
    settings = SETTINGS | {"filter_tune": VARIANTS[variant], "filter_pairs": options.filter_pairs}
    with (
        # A feature cache that the runs share would hide the tokens of the feature pass.
        patch.object(noise, "FEATURE_CACHE", None),
        TRIAL_FORCED if variant == "forced trial" else nullcontext(),
        count_tokens() as token_counts,
        noise.open_decision_run(dataset, directory, options.model, settings) as run,
    ):
        decisions, calibrated, is_wrong = run.result.decisions, run.result.evidence, run.is_wrong
    signals = {name: calibrated.evidence.get_signal(name) for name in SIGNALS}
    signals[COMBINED] = np.full(len(is_wrong), np.nan)
    signals[COMBINED][decisions.is_decided] = calibrated.policy.noise_model.compute_log_odds(
        calibrated.evidence[decisions.is_decided]
    ).by_evidence.mean(1)
    is_kept, is_flipped = (decisions.decisions == code for code in (KEEP, FLIP))
    masks = {
        "pair_count": decisions.is_decided,
        "wrong_count": decisions.is_decided & is_wrong,
        "kept_count": is_kept,
        "kept_correct_count": is_kept & ~is_wrong,
        "flip_count": is_flipped,
        "corrected_count": is_flipped & is_wrong,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()} | {
        "accuracies": {
            name: 100 * float(((values > 0) != is_wrong)[is_scored].mean())
            for name, values in signals.items()
            if (is_scored := decisions.is_decided & np.isfinite(values)).any()
        },
        "signal_stats": {name: asdict(stats) for name, stats in calibrated.signal_stats.items()},
        "tokens": asdict(token_counts),
    }


def format_percentage(count, total):
    return f"{100 * count / total:.1f}" if total else ""


def format_cells(run):
    accuracies = {name: f"{value:.1f}" for name, value in run["accuracies"].items()}
    if stats := run["signal_stats"].get(FINE_TUNED_MODEL):
        accuracy = accuracies.get(FINE_TUNED_MODEL)
        accuracies[FINE_TUNED_MODEL] = f"{accuracy} on {stats['pairs']:,} pairs" if accuracy else "ignored"
    return [
        *(accuracies.get(name, "") for name in (*SIGNALS, COMBINED)),
        run["flip_count"],
        format_percentage(run["corrected_count"], run["flip_count"]),
        format_percentage(run["corrected_count"], run["wrong_count"]),
        format_percentage(run["kept_count"], run["pair_count"]),
        format_percentage(run["kept_correct_count"], run["kept_count"]),
        *(f"{count:,}" for count in run["tokens"].values()),
    ]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="a file of pairs whose labels count as the truth")
    parser.add_argument("--max-tokens", type=int, default=96, help="omit pairs with a longer conversation")
    parser.add_argument("--gold-pairs", type=int, default=noise.GOLD_PAIR_COUNT)
    parser.add_argument("--filter-pairs", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_args()
    pairs = select_short_pairs(noise.read_true_pairs(options.data), options.model, options.max_tokens)
    sizes = f"{options.max_tokens} {options.gold_pairs} {options.filter_pairs}"
    cache_directory = RUNS_DIRECTORY / "filters" / f"{Path(options.model).name} {options.data.name} {sizes}"
    cache_directory.mkdir(parents=True, exist_ok=True)
    table_rows = []
    for seed in options.seeds:
        dataset = build_dataset(pairs, options.gold_pairs, seed)
        for variant in options.variants:
            cache_path = cache_directory / f"{variant} {seed}.json"
            if not cache_path.exists():
                with tempfile.TemporaryDirectory() as directory:
                    cache_path.write_text(json.dumps(measure_run(dataset, variant, options, Path(directory))))
            run = json.loads(cache_path.read_text())
            table_rows.append([seed, f"{run['pair_count']:,}", variant, *format_cells(run)])
    print(f"{options.model}; {describe_machine()}\n")
    header = ["Seed", "Pairs", "Filters", *(name.capitalize() for name in (*SIGNALS, COMBINED))]
    header += ["Flips", "Flip precision", "Corrected", "Kept", "Keep precision"]
    print_table([*header, "Trained tokens", "Forward-only tokens"], table_rows)


if __name__ == "__main__":
    main()
