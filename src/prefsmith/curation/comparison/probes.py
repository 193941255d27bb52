"""Probes the final models on the test split, as `probe` does, but without its search."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.hashing import hash_texts
from prefsmith.core.pair import Pair
from prefsmith.core.progress import create_progress_bar
from prefsmith.curation.comparison.final_models import FinalModel
from prefsmith.curation.context import RunContext
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.evaluation.probing.measurement import (
    MIN_RANKED_PAIRS,
    ProbeStats,
    compute_probe_stats,
    score_probes,
)
from prefsmith.evaluation.probing.sampling import sample_editable_pairs
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.training.examples import tokenize_pairs
from prefsmith.training.head_trainer import Head


def probe_models(
    context: RunContext, models: dict[str, FinalModel], test: Sequence[FoldExample]
) -> dict[str, dict[str, ProbeStats]]:
    """Return each model's probes, by name. There are none if the test split is too small for a flip rate."""
    settings = context.job.settings
    pairs = sample_editable_pairs((example.pair for example in test), settings.probe_pairs, settings.seed)
    if len(pairs) < 2 * MIN_RANKED_PAIRS:
        return {}
    prompt_keys = [pair.prompt_key for pair in pairs]
    stats_by_data: dict[str, dict[str, ProbeStats]] = {}
    for name, model in models.items():
        if model.data_fingerprint not in stats_by_data:
            compute_differences = partial(_get_or_compute_differences, context, name, model)
            label_differences, scores = score_probes(
                pairs, context.probes, settings.seed, compute_differences
            )
            stats_by_data[model.data_fingerprint] = {
                probe_name: compute_probe_stats(probe, scores[probe_name], label_differences, prompt_keys)
                for probe_name, probe in context.probes.items()
            }
    return {name: stats_by_data[model.data_fingerprint] for name, model in models.items()}


def _get_or_compute_differences(
    context: RunContext, name: str, model: FinalModel, pairs: Sequence[Pair]
) -> NDArray[np.float64]:
    def save_differences(directory: Path) -> None:
        np.save(directory / DIFFERENCES_FILE, _compute_differences(context, name, model, pairs))

    key_parts = [model.step.key, hash_texts([pair.id + pair.winner for pair in pairs])]
    step = context.workspace.run_step(f"tests/{name}_probes", key_parts, save_differences)
    return np.load(step.path / DIFFERENCES_FILE)


def _compute_differences(
    context: RunContext, name: str, model: FinalModel, pairs: Sequence[Pair]
) -> NDArray[np.float64]:
    """Return the reward differences of `pairs`. Heads share one pass of their backbone."""
    settings = context.job.settings
    examples = tokenize_pairs(pairs, context.model_loader.renderer)
    model_loader = PretrainedModelLoader(model.step.path, settings)
    if settings.tune == "head":
        head = Head.from_exported_model(model_loader, model.step.result)
        values = context.trainers.heads.predict_with_head(head, examples)
    else:
        with create_progress_bar(f"Probing {name}", len(examples)) as progress_bar:
            scorer = Scorer.from_pretrained(model_loader, settings)
            values = scorer.compute_reward_differences(
                [example.tokens for example in examples], progress_bar.update
            )
    differences = np.full(len(pairs), np.nan)
    differences[[example.row.number for example in examples]] = values.numpy()
    return differences
