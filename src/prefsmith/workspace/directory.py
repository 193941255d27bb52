"""The workspace directory, and its cached steps, which rerun only when their inputs change."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import (
    acquire_exclusive_lock,
    check_output_ownership,
    is_unfinished,
    write_bytes_atomically,
    write_path_atomically,
)

FORMAT_VERSION = 1

REPLIES_FILE = "replies.sqlite"
QUEUE_DIRECTORY = "queue"

_MANIFEST_FILE = "workspace.json"
_LOCK_FILE = ".lock"
# The leading dot makes readers of Parquet directories skip this file.
_STEP_RECORD_FILE = ".step.json"


@dataclass(frozen=True)
class Step:
    """A finished step. Dependent steps include its `key` in their inputs."""

    path: Path
    key: str
    result: Any


def compute_step_key(name: str, inputs: object) -> str:
    serialized = json.dumps([name, to_jsonable_python(inputs)], sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:16]


def is_workspace(path: Path) -> bool:
    return (path / _MANIFEST_FILE).is_file()


class Workspace:
    """The output directory of `curate`: a manifest with the job, and one subdirectory for each step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.steps_run: list[str] = []

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Workspace]:
        """Open or create the workspace under an exclusive lock, and delete stale temporary directories."""
        if not is_workspace(path):
            advice = "It is not a workspace, so give -o a new or empty directory"
            check_output_ownership(path, lambda entry: entry.name == _LOCK_FILE, advice)
        path.mkdir(parents=True, exist_ok=True)
        with acquire_exclusive_lock(path / _LOCK_FILE, f"Another process is working in {path}"):
            workspace = cls(path)
            if not is_workspace(path):
                workspace.save_job(None)
            workspace.read_job()  # Validates the manifest.
            for temporary_directory in filter(is_unfinished, [*path.glob("*"), *path.glob("*/*")]):
                shutil.rmtree(temporary_directory, ignore_errors=True)
            yield workspace

    @classmethod
    def open_existing(cls, path: Path) -> Workspace:
        """Open the workspace without a lock, to read results or add labels while `curate` is running."""
        if not is_workspace(path):
            raise PrefsmithError(f"{path} is not a workspace. Give the output directory (-o) of curate.")
        workspace = cls(path)
        workspace.read_job()  # Validates the manifest.
        return workspace

    def read_job(self) -> dict[str, Any] | None:
        """Return the inputs and settings of the last run that passed validation, or None if there was none.

        Raises:
            PrefsmithError: The manifest is corrupt, or has a newer format version.
        """
        try:
            manifest = json.loads((self.path / _MANIFEST_FILE).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise PrefsmithError(f"{self.path} was made by a newer prefsmith. Upgrade to open it.")
            return manifest["job"]
        except ValueError, KeyError, TypeError:
            raise PrefsmithError(
                f"{self.path / _MANIFEST_FILE} is not a valid manifest. Restore it, or use another directory."
            ) from None

    def save_job(self, job: dict[str, Any] | None) -> None:
        self.write_file(_MANIFEST_FILE, to_json({"format_version": FORMAT_VERSION, "job": job}, indent=2))

    def write_file(self, name: str, content: bytes) -> Path:
        write_bytes_atomically(self.path / name, content)
        return self.path / name

    def run_step(self, name: str, inputs: object, build: Callable[[Path], object]) -> Step:
        """Return the step `name`, and run `build` first unless the step was built from the same `inputs`.

        `build` writes into the empty directory that it is given. Its return value is stored as JSON.
        """
        inputs = to_jsonable_python(inputs)
        key = compute_step_key(name, inputs)
        finished_step = self.get_finished_step(name)
        if finished_step and finished_step.key == key:
            return finished_step
        self._check_no_untracked_files(self.path / name)
        with write_path_atomically(self.path / name) as temporary_path:
            temporary_path.mkdir()
            result = to_jsonable_python(build(temporary_path))
            file_sizes = {file.name: file.stat().st_size for file in temporary_path.iterdir()}
            record = {"key": key, "inputs": inputs, "result": result, "files": file_sizes}
            (temporary_path / _STEP_RECORD_FILE).write_bytes(to_json(record, indent=2))
        self.steps_run.append(name)
        return Step(self.path / name, key, result)

    def update_step_file(self, step: Step, file_name: str, content: bytes) -> None:
        """Replace a file of `step` whose content its key does not determine. The step remains finished."""
        path, record_path = step.path / file_name, step.path / _STEP_RECORD_FILE
        record = json.loads(record_path.read_bytes())
        if record["files"].pop(file_name, None) == len(content) and path.read_bytes() == content:
            return
        # The record omits the file until it is replaced, so that a kill does not cause a rebuild.
        unlisted_record = to_json(record, indent=2)
        record["files"][file_name] = len(content)
        writes = [(record_path, unlisted_record), (path, content), (record_path, to_json(record, indent=2))]
        for target, data in writes:
            self.write_file(str(target.relative_to(self.path)), data)

    def has_step_record(self, name: str) -> bool:
        """Return whether a step created the directory `name`, even if some of its files are missing."""
        return (self.path / name / _STEP_RECORD_FILE).is_file()

    def read_step_inputs(self, step: Step) -> Any:
        """Return the `inputs` that `step` was built from, as JSON values."""
        return json.loads((step.path / _STEP_RECORD_FILE).read_bytes())["inputs"]

    def invalidate_step(self, step: Step) -> None:
        """Make `run_step` rebuild `step`, for example if an output outside its directory is missing."""
        (step.path / _STEP_RECORD_FILE).unlink()

    def remove_step(self, name: str) -> None:
        """Delete a step that the job no longer has, unless its directory contains a file of the user's."""
        if self.has_step_record(name):
            with suppress(PrefsmithError):
                self._check_no_untracked_files(self.path / name)
                shutil.rmtree(self.path / name)

    def _check_no_untracked_files(self, directory: Path) -> None:
        """Raise `PrefsmithError` if a rebuild would delete a file that is not in the step's record."""
        try:
            tracked_names = json.loads((directory / _STEP_RECORD_FILE).read_bytes())["files"]
        except FileNotFoundError, ValueError:
            return
        check_output_ownership(
            directory, lambda path: path.name in tracked_names or path.name.startswith("."), "Move it out"
        )

    def get_finished_step(self, name: str) -> Step | None:
        """Return the step as it was last built, or None unless all of its files have their recorded sizes."""
        directory = self.path / name
        try:
            record = json.loads((directory / _STEP_RECORD_FILE).read_bytes())
            is_complete = all(
                (directory / file).stat().st_size == size for file, size in record["files"].items()
            )
        except FileNotFoundError, ValueError:
            return None
        return Step(directory, record["key"], record["result"]) if is_complete else None
