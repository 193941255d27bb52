"""The workspace's cleaned copies of the pool, gold and test inputs. A copy replaces a missing input."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from prefsmith.cleaning.command import iter_distinct_rows
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import check_no_input_overwritten, hash_file
from prefsmith.core.progress import log
from prefsmith.core.settings.data import ReadSettings
from prefsmith.curation.job import Job
from prefsmith.curation.pool import shards
from prefsmith.data.dropped import Dropped, DroppedLog, to_json_line
from prefsmith.data.readers.discovery import is_input_missing
from prefsmith.data.reading import Reader
from prefsmith.data.row import Row
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.writing import write_shards
from prefsmith.evaluation.training_benchmarks import TrainingBenchmarks
from prefsmith.workspace.directory import Step, Workspace

# Readers of a Parquet directory skip files whose name starts with an underscore.
_DROPPED_FILE = "_dropped.jsonl"
_PARSED_ROWS_FILE = "_as-read.json"

MissingInputs = dict[str, Any]  # By the name of a missing input: its entry in the previous step's result.


def clean_inputs(
    workspace: Workspace,
    job: Job,
    step_directories: list[Path],
    benchmarks: TrainingBenchmarks,
    executor: Executor,
) -> dict[str, Step]:
    """Run the step `inputs/ROLE` for each role that `job` has inputs for, and return the steps by role.

    Raises:
        PrefsmithError: An input is inside one of `step_directories`.
    """
    names_by_role = {role: names for role in ("gold", "test", "pool") if (names := getattr(job, role))}
    missing_inputs = {
        role: _find_missing_inputs(workspace, role, names) for role, names in names_by_role.items()
    }
    # The rounds label at most N pairs of an unlabelled list of N, so the pool need not store them all.
    pairing = "sparse" if job.settings.pairing == "all" else job.settings.pairing
    pool_settings = job.settings.model_copy(update={"pairing": pairing})
    readers = {
        role: Reader(present_names, pool_settings if role == "pool" else job.settings).reject_decision_rows()
        for role, names in names_by_role.items()
        if (present_names := [name for name in names if name not in missing_inputs[role]])
    }
    check_no_input_overwritten(
        [path for reader in readers.values() for path in reader.paths], *step_directories
    )
    if not any(missing_inputs.values()):
        Reader.check_mapping(*readers.values())

    def clean_role(role: str) -> Step:
        if role == "pool":
            writer = shards.ShardWriter(job.settings.split_by, benchmarks.index)
            return _read_pool(workspace, job, readers.get(role), missing_inputs[role], writer, executor)
        return _clean_labelled_inputs(workspace, job, role, readers.get(role), missing_inputs[role])

    return {role: clean_role(role) for role in names_by_role}


def read_dropped_rows(step: Step) -> Iterator[Dropped]:
    with (step.path / _DROPPED_FILE).open("rb") as file:
        yield from (Dropped(**from_json(line)) for line in file)


def _find_missing_inputs(workspace: Workspace, role: str, names: list[str]) -> MissingInputs:
    copies = step.result if (step := workspace.get_finished_step(f"inputs/{role}")) else {}
    missing_inputs = {
        name: copies[name]
        for name in names
        if name in copies and is_input_missing(name) and _has_all_shards(workspace, copies[name])
    }
    for name in missing_inputs:
        log.warning("Input %s is missing, so the workspace's copy is used.", name)
    return missing_inputs


def _has_all_shards(workspace: Workspace, *copies: dict[str, Any]) -> bool:
    keys = {key for copy in copies for key in copy.get("shards", ())}
    return all(shards.load_shard(workspace.path / shards.SHARD_DIRECTORY, key) for key in keys)


def _collect_versions(
    names: list[str], reader: Reader | None, table_versions: list[Any], missing_inputs: MissingInputs
) -> dict[str, Any]:
    versions: dict[str, Any] = {
        name: missing_inputs[name]["versions"] if name in missing_inputs else [] for name in names
    }
    for table, version in zip(reader.tables if reader else (), table_versions, strict=True):
        versions[table.input].append(version)
    return versions


def _read_pool(
    workspace: Workspace,
    job: Job,
    reader: Reader | None,
    missing_inputs: MissingInputs,
    writer: shards.ShardWriter,
    executor: Executor,
) -> Step:
    keys = shards.compute_table_keys(reader, job.settings, writer) if reader else []
    versions = _collect_versions(job.pool, reader, keys, missing_inputs)
    previous_step = workspace.get_finished_step("inputs/pool")
    if previous_step and not _has_all_shards(workspace, *previous_step.result.values()):
        workspace.invalidate_step(previous_step)

    def build_step(_: Path) -> object:
        directory = workspace.path.resolve() / shards.SHARD_DIRECTORY
        shard_keys = shards.write_shards(reader, keys, writer, directory, executor) if reader else {}
        for name, copy in missing_inputs.items():
            shard_keys[name] = [
                shards.isolate_missing_input(directory, key, name, missing_inputs) for key in copy["shards"]
            ]
        _check_usable_rows(directory, set(chain(*shard_keys.values())), job.settings)
        return {name: {"versions": versions[name], "shards": shard_keys.get(name, [])} for name in job.pool}

    return workspace.run_step("inputs/pool", [shards.READING_VERSION, *versions.items()], build_step)


def _check_usable_rows(directory: Path, shard_keys: set[str], settings: ReadSettings) -> None:
    """Raise `MostlyUnusableError` if few rows are pairs. `Pool` rejects mostly unreadable files."""
    reason_counts, fault_count = Counter[str](), 0
    for shard in filter(None, (shards.load_shard(directory, key) for key in sorted(shard_keys))):
        counts = np.bincount(shard.load_metadata()["refusal"], minlength=len(shard.refusals))
        reason_counts.update(dict(zip(shard.refusals, counts.tolist(), strict=True)))
        fault_count += shard.tally.faults
    if fault_count <= reason_counts.total() / 2:
        pair_count = reason_counts.pop("", 0)
        check_usable_fraction(pair_count, +reason_counts, settings)


def _clean_labelled_inputs(
    workspace: Workspace, job: Job, role: str, reader: Reader | None, missing_inputs: MissingInputs
) -> Step:
    tables = reader.tables if reader else []
    table_versions = [
        (table.name, hash_file(table.path) if table.path else table.version, job.get_reading_settings())
        for table in tables
    ]
    versions = _collect_versions(getattr(job, role), reader, table_versions, missing_inputs)

    def build_step(directory: Path) -> object:
        previous_path = workspace.path / "inputs" / role / _PARSED_ROWS_FILE
        previous_records = from_json(previous_path.read_bytes()) if missing_inputs else {}
        batches_by_input: dict[str, list[list[Row | Dropped]]] = {name: [] for name in versions}
        for name in missing_inputs:
            batches_by_input[name] = [list(map(_from_record, rows)) for rows in previous_records[name]]
        for table, batches in zip(tables, reader.iter_batches_by_table() if reader else (), strict=True):
            batches_by_input[table.input] += [list(batch()) for batch in batches]
        records = {
            name: [list(map(_to_record, rows)) for rows in batches]
            for name, batches in batches_by_input.items()
        }
        (directory / _PARSED_ROWS_FILE).write_bytes(to_json_line(records))
        with (directory / _DROPPED_FILE).open("wb") as file:
            all_batches = (partial(iter, rows) for rows in chain.from_iterable(batches_by_input.values()))
            rows = iter_distinct_rows(all_batches, DroppedLog(file), directory.parent)
            write_shards((row.to_record() for row in rows), directory)
        return {name: {"versions": input_versions} for name, input_versions in versions.items()}

    return workspace.run_step(f"inputs/{role}", [shards.READING_VERSION, *versions.items()], build_step)


def _to_record(row: Row | Dropped) -> object:
    return row.to_record() | {"vote_counts": row.pair.vote_counts} if isinstance(row, Row) else row


def _from_record(record: dict[str, Any]) -> Row | Dropped:
    return Dropped(**record) if "reason" in record else Row.from_record(record)
