"""`demo`: run `curate` on synthetic data, and compare its labels with the ground truth."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import cast

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.progress import log
from prefsmith.core.settings.training import DEFAULT_DEMO_DIRECTORY, CurateSettings
from prefsmith.curation.demo.synthetic import LENGTH_BIAS_RATE, generate_dataset
from prefsmith.curation.job import Job
from prefsmith.curation.pipeline import run_job
from prefsmith.curation.results import CurateResult
from prefsmith.data.reading import read_pairs
from prefsmith.data.writing import write_records
from prefsmith.training.distributed import DistributedContext
from prefsmith.workspace.directory import Workspace

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPLIT_SIZES = {"pool_size": 1500, "gold_size": 100, "test_size": 400}
_NOTE = (
    f"This data is synthetic. A program wrote the pairs, and for {LENGTH_BIAS_RATE:.0%} of the pool a "
    "simulated labeller picked the longer response, whatever the truth. It shows how curation works, not "
    "how much it will gain on real data."
)


@dataclass(frozen=True)
class DemoResult(CurateResult):
    """A `CurateResult` with the percentage of correct labels in the pool and in the curated pairs."""

    note: str
    labels_right_before: float
    labels_right_after: float


def demo(output: StrPath = DEFAULT_DEMO_DIRECTORY) -> DemoResult:
    """Curate a generated pool whose labels are biased towards the longer response.

    Args:
        output: The workspace directory.

    Returns:
        The result of `curate`, with the label accuracy before and after curation.

    Raises:
        PrefsmithError: `output` is a workspace that contains another job.
    """
    log.info(_NOTE)
    dataset = generate_dataset(**_SPLIT_SIZES, seed=0)
    splits = {"pool": dataset.pool, "gold": dataset.gold, "test": dataset.test, "truth": dataset.truth}

    def write_splits(directory: Path) -> None:
        for name, pairs in splits.items():
            write_records((pair.to_record() for pair in pairs), directory / f"{name}.jsonl")

    with Workspace.open(Path(output).expanduser()) as workspace:
        # Only a demo job has a note.
        if (stored_job := workspace.read_job()) and not stored_job["note"]:
            raise PrefsmithError(f"{output} is a workspace with other work in it. Give -o a new directory.")
        labels = [pair.id + pair.winner for pairs in splits.values() for pair in pairs]
        labels_digest = hashlib.sha256("".join(labels).encode()).hexdigest()
        data_directory = workspace.run_step("synthetic", labels_digest, write_splits).path.resolve()
        job = Job(
            pool=[str(data_directory / "pool.jsonl")],
            gold=[str(data_directory / "gold.jsonl")],
            test=[str(data_directory / "test.jsonl")],
            model=DEMO_MODEL,
            # The generator draws gold and the pool from one distribution.
            settings=CurateSettings(tune="head", gold_is_random=True, probe_pairs=0),
            note=_NOTE,
        )
        result = cast(CurateResult, run_job(workspace, job, DistributedContext()))

    true_winners = {pair.id: pair.winner for pair in dataset.truth}
    curated_pairs = [pair for pair in read_pairs(result.curated) if pair.id in true_winners]
    return DemoResult(
        **vars(result),
        note=_NOTE,
        labels_right_before=100 * fmean(true_winners[pair.id] == pair.winner for pair in dataset.pool),
        labels_right_after=100 * fmean(true_winners[pair.id] == pair.winner for pair in curated_pairs),
    )
