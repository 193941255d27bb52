"""Curate noisy preference data with a few human labels, and train reward models on it."""

import os
from importlib import import_module
from typing import Any

from prefsmith.core.gc_control import pause_garbage_collection

# huggingface_hub reads this variable once, when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Exports are imported lazily, so that `--help` and `clean` do not import torch. Type checkers read
# `__init__.pyi` instead of this file: regenerate it with `make stubs`.
_EXPORT_MODULES = {
    "Pair": "core.pair",
    "PrefsmithError": "core.errors",
    "RewardClient": "inference.client.reward_client",
    "RewardFunction": "inference.reward_functions",
    "RewardModel": "inference.reward_model",
    "annotate": "annotation.command",
    "budget": "curation.budgeting.command",
    "clean": "cleaning.command",
    "compute_score": "inference.reward_functions",
    "curate": "curation.command",
    "demo": "curation.demo.command",
    "eval": "evaluation.command",
    "generate": "generation.command",
    "judge": "judging.command",
    "labels": "annotation.spreadsheets.command",
    "preview": "cleaning.preview",
    "probe": "evaluation.probing.command",
    "prompts": "judging.prompt_templates",
    "push": "curation.publishing.command",
    "rank": "inference.ranking",
    "read_pairs": "data.reading",
    "recipe": "curation.recipes.command",
    "score": "inference.scoring",
    "serve": "inference.server.command",
    "status": "annotation.status_report",
    "to_dataset": "data.conversion",
    "train": "training.command",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("prefsmith")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'prefsmith' has no attribute {name!r}")
    with pause_garbage_collection():
        return getattr(import_module(f"prefsmith.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
