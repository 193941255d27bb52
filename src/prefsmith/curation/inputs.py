"""Stage 1 of `curate`: read the pool, gold and test inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefsmith.annotation.spreadsheets.command import read_queue_sheets
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.features import group_sources
from prefsmith.curation.evidence.external_scorers import ExternalScorer, open_external_scorers
from prefsmith.curation.example_loader import ExampleLoader
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.pool.ingestion import clean_inputs, read_dropped_rows
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.shard_cache import ShardCache
from prefsmith.curation.verifier_labels import VerifierLabels, compute_verifier_labels
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row
from prefsmith.data.votes import STATUS_CODES
from prefsmith.data.writing import read_shards


@dataclass(frozen=True)
class PreparedInputs:
    """The inputs, before they are split. Each array has one entry per pool row."""

    pool: Pool
    has_label: NDArray[np.bool_]
    source_groups: NDArray[np.int16]
    imported_examples: dict[str, list[FoldExample]]  # By role, "gold" or "test". They have no fold yet.
    dropped_rows: dict[str, list[Dropped]]  # By role.
    example_loader: ExampleLoader
    shard_cache: ShardCache
    external_scorers: list[ExternalScorer]
    verifier_labels: VerifierLabels


def prepare_inputs(context: RunContext) -> PreparedInputs:
    """Clean and index the job's inputs, run --verifier, and import the answers in the spreadsheets.

    External scorers are opened here, so that a wrong name fails before any training.
    """
    job, workspace = context.job, context.workspace
    read_queue_sheets(workspace.path)
    steps = clean_inputs(workspace, job, context.step_directories, context.benchmarks, context.executor)
    pool = Pool.from_step(workspace, steps.pop("pool"), context.executor)
    example_loader = ExampleLoader(pool, context.model_loader.renderer, job.settings.split_by)
    imported_examples: dict[str, list[FoldExample]] = {"gold": [], "test": []}
    dropped_rows: dict[str, list[Dropped]] = {"gold": [], "test": []}
    for role, step in steps.items():
        dropped_rows[role] += read_dropped_rows(step)
        rows: Iterator[Row] = map(Row.from_record, read_shards(step.path))
        if role == "gold":
            rows = context.benchmarks.drop_contaminated_rows(rows, dropped_rows[role].append)
        imported_examples[role] = example_loader.tokenize_rows(rows, dropped_rows[role].append)
    sources = pool.metadata["source"]
    shard_cache = ShardCache(pool, workspace.path / "measures")
    verifier_labels = compute_verifier_labels(context.verifier, pool, shard_cache)
    return PreparedInputs(
        pool=pool,
        has_label=pool.metadata["status"] == STATUS_CODES[None],
        source_groups=group_sources(sources[pool.exclusions.is_included], len(pool.sources))[sources],
        imported_examples=imported_examples,
        dropped_rows=dropped_rows,
        example_loader=example_loader,
        shard_cache=shard_cache,
        external_scorers=open_external_scorers(job.settings, pool, shard_cache),
        verifier_labels=verifier_labels,
    )
