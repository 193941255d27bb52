"""Simulated pools and signals, and a run of the real calibration and decision code on them.

Every response has a latent quality. The true label compares qualities with some annotator noise, and a signal
compares them with errors of its own, which pairs that share a response have in common.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np

from prefsmith.core.pair import Pair
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.decisions.audit import restrict_to_validated_groups
from prefsmith.curation.decisions.diagnostics import DecisionDiagnostics
from prefsmith.curation.decisions.features import BEST_MODEL, group_sources
from prefsmith.curation.evidence.external_signal import add_external_signal
from prefsmith.curation.evidence.sibling_signal import add_sibling_signal
from prefsmith.curation.evidence.stage import _compute_gold_model_signal
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.overlap import PoolCopy
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import build_row_metadata
from prefsmith.curation.pool.shard_cache import ShardResult

POOL_SIZE, GOLD_SIZE = 3000, 300
ANNOTATOR_NOISE = 0.4
# The standard deviation of a model's error on one response. The accuracies are about 63%, 73% and 83%.
SIGNAL_NOISES = {"weak": 2.0, "medium": 1.0, "strong": 0.45}
GOLD_ERROR_RATE = 0.1


@dataclass(frozen=True)
class Regime:
    gold: str = "pool"  # Or "other prompts", "one source", "easier pairs" or "10% wrong".
    noise: str = "random"  # Or "none", "source", "length", "response" or "scorer".
    strength: str = "medium"
    pairs_per_prompt: int = 1  # Or 6, which are all pairs of four responses.


@dataclass(frozen=True)
class SimulatedPool:
    """Arrays have one entry per pair. Signals are positive where they prefer the truly better response."""

    true_pairs: list[Pair]
    sources: np.ndarray
    is_wrong: np.ndarray
    is_gold_wrong: np.ndarray  # Whether gold labelling would get the pair wrong.
    signals: dict[str, np.ndarray]
    gold_indices: np.ndarray
    pool_size: int  # Later pairs are only in gold.


def simulate_pool(regime, seed):
    rng = np.random.default_rng(seed)
    pair_count = POOL_SIZE + GOLD_SIZE * (regime.gold == "other prompts")
    response_count = {1: 2, 6: 4}[regime.pairs_per_prompt]
    shape = (pair_count // regime.pairs_per_prompt, response_count)
    prompts = np.repeat(np.arange(shape[0]), regime.pairs_per_prompt)
    first, second = np.tile(np.array(list(combinations(range(response_count), 2))).T, shape[0])
    quality = rng.normal(size=shape)
    log_length = 0.3 * quality + rng.normal(size=shape)
    is_swapped = quality[prompts, first] - quality[prompts, second] < ANNOTATOR_NOISE * rng.normal(
        size=pair_count
    )
    better, worse = np.where(is_swapped, second, first), np.where(is_swapped, first, second)

    def compute_differences(values):
        return values[prompts, better] - values[prompts, worse]

    def draw_errors(scale):
        return scale * rng.normal(size=shape)

    signal_noise = SIGNAL_NOISES[regime.strength]
    # Both filter models read the same features, so half of their error variance is shared.
    shared_error = draw_errors(signal_noise * 0.5**0.5)
    signals = {
        name: compute_differences(quality + shared_error + draw_errors(signal_noise * 0.5**0.5))
        for name in ("gold", "best")
    }
    sources = rng.integers(2, size=pair_count)
    uniform = rng.random(pair_count)
    if regime.noise == "scorer":
        signals["scorer"] = compute_differences(quality + draw_errors(0.8))
        is_wrong = signals["scorer"] < 0
    else:
        is_wrong = {
            "none": uniform < 0,
            "random": uniform < 0.25,
            "source": uniform < np.where(sources, 0.35, 0.1),
            "length": (uniform < 0.6) & (compute_differences(log_length) < 0),
            "response": compute_differences(quality + draw_errors(1.0)) < 0,
        }[regime.noise]
    if regime.noise == "length":
        # The best model trains on the pool, and learns some of its bias.
        signals["best"] += 0.4 * compute_differences(log_length)
    if regime.gold == "other prompts":
        # The models are more accurate on the prompts that gold has than on the pool's.
        for name in ("gold", "best"):
            signals[name][:POOL_SIZE] += compute_differences(draw_errors(0.7 * signal_noise))[:POOL_SIZE]
    # A trained head's reward differences are roughly log-odds.
    signals = {
        name: (values * 1.7 / (1 + signal_noise**2)).astype(np.float32) for name, values in signals.items()
    }

    difficulty = -np.abs(compute_differences(quality))
    candidates = {
        "other prompts": np.arange(pair_count) >= POOL_SIZE,
        "one source": sources == 1,
        "easier pairs": difficulty < np.median(difficulty),
    }.get(regime.gold, np.ones(pair_count, bool))
    lengths = np.exp(4 + 0.4 * log_length).astype(int)

    def build_response(prompt, index):
        return [{"role": "assistant", "content": f"{index}" + "x" * lengths[prompt, index]}]

    return SimulatedPool(
        true_pairs=[
            Pair(
                [{"role": "user", "content": f"{seed} {prompt}"}],
                build_response(prompt, chosen),
                build_response(prompt, rejected),
            )
            for prompt, chosen, rejected in zip(
                prompts.tolist(), better.tolist(), worse.tolist(), strict=True
            )
        ],
        sources=sources,
        is_wrong=is_wrong,
        is_gold_wrong=rng.random(pair_count) < GOLD_ERROR_RATE * (regime.gold == "10% wrong"),
        signals=signals,
        gold_indices=rng.choice(np.flatnonzero(candidates), GOLD_SIZE, replace=False),
        pool_size=POOL_SIZE,
    )


def build_pool(simulated):
    """Return a `Pool` that has metadata, and no shard on disk."""
    rows = slice(simulated.pool_size)
    pairs = [
        pair.flipped() if is_wrong else pair
        for pair, is_wrong in zip(simulated.true_pairs[rows], simulated.is_wrong, strict=False)
    ]
    pool = Pool.__new__(Pool)
    pool.metadata = build_row_metadata(pairs, "first-turn")
    pool.metadata["source"] = simulated.sources[rows]
    pool.exclusions = RowExclusions.create_empty(len(pairs))
    pool.shards, pool.starts = (
        [SimpleNamespace(list_file_stats=lambda: [SimpleNamespace(file="pool", rows=len(pairs))])],
        np.array([0, len(pairs)]),
    )
    pool.sources, pool.categories = ["0", "1"], [""]
    return pool


def build_splits(simulated, pool):
    gold, copies, exclusions = [], {}, pool.exclusions.copy()
    for index in simulated.gold_indices.tolist():
        pair = simulated.true_pairs[index]
        pair = pair.flipped() if simulated.is_gold_wrong[index] else pair
        prompt = f"{build_row_metadata([pair], 'first-turn')['prompt'][0]:016x}"
        gold.append(
            SimpleNamespace(
                pair=pair, prompt=prompt, index=index, row=SimpleNamespace(file="gold"), identity="", fold=0
            )
        )
        if index < simulated.pool_size:
            copies[pair.id] = PoolCopy(index, simulated.is_wrong[index] != simulated.is_gold_wrong[index])
            exclusions.exclude_rows(index, "in_gold", "")
    unused_fields = dict.fromkeys(DataSplits.__dataclass_fields__)
    folds = SimpleNamespace(groups=SimpleNamespace(get_group_keys=lambda keys: keys))
    return DataSplits(
        **unused_fields
        | {"exclusions": exclusions, "folds": folds, "gold": gold, "selections": {}, "pool_copies": copies}
    )


def decide_simulated_pool(simulated, **settings):
    """Return the pool, its signal set, the policy, the decisions and the diagnostics."""
    pool = build_pool(simulated)
    splits = build_splits(simulated, pool)

    def score_gold(name, gold):
        indices = [example.index for example in gold]
        return simulated.signals[name][indices] * np.where(simulated.is_gold_wrong[indices], -1, 1).astype(
            np.float32
        )

    def score_pool(name, row_indices):
        return simulated.signals[name][row_indices] * np.where(simulated.is_wrong[row_indices], -1, 1).astype(
            np.float32
        )

    signals = _compute_gold_model_signal(
        SimpleNamespace(job=Job(pool=[], model="", settings=CurateSettings(**settings))),
        SimpleNamespace(
            pool=pool,
            has_label=np.ones(len(pool), bool),
            source_groups=group_sources(pool.metadata["source"], 2)[pool.metadata["source"]],
            example_loader=SimpleNamespace(exclude_unreadable_rows=RowExclusions.copy),
        ),
        splits,
        SimpleNamespace(
            train_fold_models=lambda *_, **__: [],
            compute_reward_differences=lambda _, gold, row_indices: (
                score_gold("gold", gold),
                ShardResult.from_values(score_pool("gold", row_indices)),
            ),
        ),
    )
    signals = signals.with_signal(
        BEST_MODEL, score_gold("best", signals.gold_examples), score_pool("best", np.arange(len(pool)))
    )
    signals = add_sibling_signal(signals)
    if "scorer" in simulated.signals:
        scorer = SimpleNamespace(
            name="scorer",
            key="",
            is_expensive=False,
            score_gold=lambda gold, *_: score_gold("scorer", gold),
            score_pool=lambda row_indices: score_pool("scorer", row_indices),
        )
        signals = add_external_signal(signals, scorer)
    signals = replace(signals, noise_model=restrict_to_validated_groups(signals.noise_model))
    policy = signals.build_policy()
    decisions = policy.make_decisions(signals.evidence, signals.exclusions.is_included)
    diagnostics = DecisionDiagnostics.from_decisions(
        pool, signals.evidence, decisions, policy, signals.sample.weights, {}
    )
    return SimpleNamespace(
        pool=pool, signals=signals, policy=policy, decisions=decisions, diagnostics=diagnostics
    )
