"""The files in `history/`, each of which records one finished run."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.curation.comparison.outcomes import Outcome, classify_gains
from prefsmith.curation.results import PoolCounts
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.run_state import read_run_state

HISTORY_DIRECTORY = "history"

# These determine only where and how the work runs, or what else is reported.
_UNRECORDED_SETTINGS = {
    *("device", "pack_tokens", "shard", "checkpoint_minutes", "cache", "workers", "ray", "ablate", "verify"),
}


class RunRecord(BaseModel):
    """A finished run. In a record from `import_unrecorded_run`, the fields with defaults can be empty."""

    format: Literal["prefsmith run 1"]  # Distinguishes a record from a user's file.
    number: int
    configuration: dict[str, Any]  # See `describe_configuration`.
    content_hashes: dict[str, str] = {}  # By input: "pool", "gold", "test" and "model".
    pool: PoolCounts
    gold_pairs: int
    test_pairs: int
    accuracy: dict[str, Estimate]
    outcome: Outcome
    test_keys: list[str] = []  # Each test pair's id and label.
    correct_flags: dict[str, str] = {}  # By model: "1" or "0" for each test pair.


def describe_configuration(job: dict[str, Any], label_counts: dict[str, int]) -> dict[str, Any]:
    """Return the input names and settings of the serialized `job`, and the counts of collected labels."""
    return {
        **{name: job[name] for name in ("pool", "gold", "test", "model")},
        **{name: value for name, value in job["settings"].items() if name not in _UNRECORDED_SETTINGS},
        "annotator_labels": label_counts["people"],
        "judge_labels": label_counts["silver"],
    }


def encode_flags(is_correct: NDArray[np.bool_]) -> str:
    return "".join(np.where(is_correct, "1", "0"))


def check_history_directory(workspace: Workspace) -> None:
    """Raise `PrefsmithError` if a user's file has the name of the history directory."""
    if (path := workspace.path / HISTORY_DIRECTORY).exists() and not path.is_dir():
        raise PrefsmithError(f"Cannot create the directory {path}: a file has that name. Move it out.")


def load_run_records(workspace: Workspace) -> list[RunRecord]:
    """Return the records in the order of their runs. Other files are skipped."""
    records = []
    for path in workspace.path.glob(f"{HISTORY_DIRECTORY}/run-*.json"):
        try:
            record = RunRecord.model_validate_json(path.read_bytes())
        except OSError, ValueError:
            log.warning("Skipping %s: it is not a valid run record.", path)
            continue
        if path == _get_record_path(workspace, record.number):
            records.append(record)
    return sorted(records, key=lambda record: record.number)


def find_unused_number(workspace: Workspace, records: list[RunRecord]) -> int:
    """Return the first run number after `records` whose file name is free."""
    number = records[-1].number + 1 if records else 1
    while _get_record_path(workspace, number).exists(follow_symlinks=False):
        number += 1
    return number


def save_run_record(workspace: Workspace, record: RunRecord) -> None:
    name = _get_record_path(workspace, record.number).relative_to(workspace.path)
    workspace.write_file(str(name), record.model_dump_json().encode())


def import_unrecorded_run(workspace: Workspace) -> None:
    """Record the run in a `results.json` that has no run number, before a new run replaces its files."""
    try:
        state, results = read_run_state(workspace.path)
        if not results or "run" in results or load_run_records(workspace):
            return
        test, job = results["test"], workspace.read_job()
        record = RunRecord(
            format="prefsmith run 1",
            number=find_unused_number(workspace, []),
            # An unfinished run may have replaced the stored job.
            configuration=describe_configuration(job, results["status"]["labels"])
            if job and state.get("finished")
            else {},
            pool=results["pool"],
            gold_pairs=results["gold_pairs"],
            test_pairs=test["pairs"],
            accuracy=test["accuracy"],
            outcome=classify_gains(Estimate(**gain) for gain in test["gain"].values()),
        )
    except KeyError, TypeError, ValueError:
        log.warning(
            "The run in %s is not added to the history: it is not valid.", workspace.path / "results.json"
        )
        return
    save_run_record(workspace, _add_stored_test_outcomes(workspace, record, bool(state.get("finished"))))


def _add_stored_test_outcomes(workspace: Workspace, record: RunRecord, is_finished: bool) -> RunRecord:
    """Add the curated model's outcomes, unless a later, unfinished run has replaced them.

    The step does not list its pairs. Its last input is their fingerprint, which a later run can match.
    """
    if not (step := workspace.get_finished_step("tests/curated")):
        return record
    path = step.path / DIFFERENCES_FILE
    if not is_finished and path.stat().st_mtime > (workspace.path / "results.json").stat().st_mtime:
        return record
    is_correct = np.load(path) > 0
    accuracy = record.accuracy["curated"].value
    if len(is_correct) != record.test_pairs or not np.isclose(100 * is_correct.mean(), accuracy):
        return record
    return record.model_copy(
        update={
            "content_hashes": {"test": workspace.read_step_inputs(step)[-1]},
            "correct_flags": {"curated": encode_flags(is_correct)},
        }
    )


def _get_record_path(workspace: Workspace, number: int) -> Path:
    return workspace.path / HISTORY_DIRECTORY / f"run-{number:04}.json"
