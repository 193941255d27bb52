"""`training_set/` and `test.parquet`: exactly what the curated model was trained and tested on."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefsmith.core.files import check_output_ownership
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair
from prefsmith.curation.job import Job
from prefsmith.data.tables import OPTIONAL_COLUMNS, apply_shard_schema, build_pairs_table, write_table
from prefsmith.data.writing import write_shards
from prefsmith.workspace.directory import Workspace

TRAINING_SET_DIRECTORY = "training_set"
TEST_SPLIT_FILE = "test.parquet"
# Parquet metadata that distinguishes the exported test split from a user's file of the same name.
_TEST_SPLIT_METADATA = {b"prefsmith": b"test split"}


def check_export_paths(workspace: Workspace, job: Job) -> None:
    """Raise `PrefsmithError` if an export would replace a file or directory that the user created."""
    has_step_record = workspace.has_step_record(TRAINING_SET_DIRECTORY)
    check_output_ownership(workspace.path / TRAINING_SET_DIRECTORY, lambda _: has_step_record, "Move it out")
    if not _is_test_input(workspace, job):
        check_output_ownership(workspace.path / TEST_SPLIT_FILE, _is_exported_test_split, "Move it out")


def _is_exported_test_split(path: Path) -> bool:
    try:
        return _TEST_SPLIT_METADATA.items() <= (pq.read_schema(path).metadata or {}).items()
    except OSError, pa.ArrowInvalid:
        return False


def export_training_set(
    workspace: Workspace, pool_pairs: Iterable[Pair], pool_key_parts: object, gold_pairs: Sequence[Pair]
) -> Path:
    """Stream `pool_pairs` and `gold_pairs` to `training_set/` unless it is current, and return its path.

    `pool_key_parts` must change whenever `pool_pairs` would. They are read only if the directory is stale.
    """
    gold_hash = hash_texts([to_canonical_json(pair.to_record()) for pair in gold_pairs])
    records = (pair.to_record() for pair in chain(pool_pairs, gold_pairs))
    step = workspace.run_step(
        TRAINING_SET_DIRECTORY, [pool_key_parts, gold_hash], partial(write_shards, records)
    )
    return step.path


def export_test_split(workspace: Workspace, job: Job, pairs: Sequence[Pair]) -> Path:
    """Write `pairs` to `test.parquet` unless that file is the job's test input, and return its path."""
    if not _is_test_input(workspace, job):
        table = build_pairs_table([pair.to_record() for pair in pairs])
        used_columns = [name for name in OPTIONAL_COLUMNS if table[name].null_count < len(table)]
        table = apply_shard_schema(table, has_plain_messages=True, optional_columns=used_columns)
        write_table(table.replace_schema_metadata(_TEST_SPLIT_METADATA), workspace.path / TEST_SPLIT_FILE)
    return workspace.path / TEST_SPLIT_FILE


def _is_test_input(workspace: Workspace, job: Job) -> bool:
    return str((workspace.path / TEST_SPLIT_FILE).resolve()) in job.test
