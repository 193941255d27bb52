"""The files that describe a trained model: its card, `training.json` and `metrics.jsonl`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from prefsmith.core.auc import AucSlice
from prefsmith.core.confidence_intervals import Estimate, Slice
from prefsmith.core.reports.cards import render_card
from prefsmith.data.results import Result
from prefsmith.data.writing import write_records
from prefsmith.evaluation.results import BenchmarkResult
from prefsmith.training.metrics_logger import Metrics

MANIFEST_FILE = "training.json"
DROPPED_FILE = "dropped.jsonl"


@dataclass(frozen=True)
class TrainResult(Result):
    """The result of `train`.

    Attributes:
        read: The number of pairs and unpaired rows read: those trained on, held out or dropped.
        pairs: The number of pairs trained on.
        validation_pairs: The number of pairs held out for validation.
        dropped: The number of dropped pairs, by reason code.
        validation_accuracy: Accuracy in percent with a 95% interval, or None without validation pairs.
        validation_slices: Validation accuracy by source, category, length and difficulty.
        chosen_settings: What validation selected: the checkpoint, or the head's depth and penalty.
        train_seconds: The time for preparing the data and training.
        export_difference: The largest reward difference between prefsmith and the reloaded export.
        output: The model directory.
        benchmarks: The result of each benchmark in the `benchmark` setting, by name.
        benchmark_report: The path of the benchmark report, if any benchmark was run.
        counterfactual_pairs: The number of pairs that `debias` added to `pairs`.
        unpaired_rows: The number of unpaired rows trained on.
        validation_unpaired_rows: The number of unpaired rows held out for validation.
        validation_auc: Their ROC AUC in percent with a 95% interval, or None if they have one rating.
        validation_auc_slices: Their AUC by source, category and length.
    """

    read: int
    pairs: int
    validation_pairs: int
    dropped: dict[str, int]
    validation_accuracy: Estimate | None
    validation_slices: dict[str, dict[str, Slice]]
    chosen_settings: dict[str, Any]
    train_seconds: float
    export_difference: float
    output: Path
    benchmarks: dict[str, BenchmarkResult] = field(default_factory=dict)
    benchmark_report: Path | None = None
    counterfactual_pairs: int = 0
    unpaired_rows: int = 0
    validation_unpaired_rows: int = 0
    validation_auc: Estimate | None = None
    validation_auc_slices: dict[str, dict[str, AucSlice]] = field(default_factory=dict)


@dataclass(frozen=True)
class RunMetadata:
    """The content of `training.json`, without the package versions and the list of files."""

    base_model: str
    data: list[str]  # The names of the inputs.
    settings: dict[str, Any]
    result: TrainResult

    @classmethod
    def from_directory(cls, model_directory: Path) -> RunMetadata:
        return TypeAdapter(cls).validate_json((model_directory / MANIFEST_FILE).read_bytes())


def write_metrics(metrics: Sequence[Metrics], model_directory: Path) -> None:
    write_records(metrics, model_directory / "metrics.jsonl")


def write_run_metadata(metadata: RunMetadata, model_directory: Path) -> None:
    """Write the model card and `training.json`, which lists the files already in `model_directory`."""
    is_local = Path(metadata.base_model).exists()
    model_card = render_card(
        "model_card.md",
        result=metadata.result,
        settings=metadata.settings,
        dataset_names=metadata.data,
        base_model=Path(metadata.base_model).resolve().name if is_local else metadata.base_model,
        is_local=is_local,
        config=json.loads((model_directory / "config.json").read_bytes()),
    )
    (model_directory / "README.md").write_text(model_card, "utf-8")
    manifest = vars(metadata) | {
        "versions": {package: version(package) for package in ("prefsmith", "torch", "transformers")},
        "files": sorted({MANIFEST_FILE, *(path.name for path in model_directory.iterdir())}),
    }
    (model_directory / MANIFEST_FILE).write_bytes(to_json(manifest, indent=2))
