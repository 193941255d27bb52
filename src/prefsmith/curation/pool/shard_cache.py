"""A disk cache of per-row results, stored by shard so that no row is computed twice."""

import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic_core import from_json, to_json

from prefsmith.core.files import write_path_atomically
from prefsmith.core.progress import create_progress_bar
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shards import Shard, get_hashed_path


@dataclass(frozen=True)
class ShardResult:
    values: np.ndarray  # A number or a vector per row. NaN for an excluded row.
    exclusions: RowExclusions

    @classmethod
    def from_values(cls, values: np.ndarray) -> ShardResult:
        return cls(values, RowExclusions.create_empty(len(values)))

    def set_rows(self, indices: Any, part: ShardResult) -> None:
        self.values[indices] = part.values
        self.exclusions.merge_exclusions(indices, part.exclusions)


class ShardTask(Protocol):
    """A picklable function that computes a value for some rows of a shard."""

    @property
    def key(self) -> str:
        """The name of the task's cache directory. It must change with every input of the values."""

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult: ...


class ShardCache:
    """Stores the results of each `ShardTask` in a subdirectory of `directory`."""

    def __init__(self, pool: Pool, directory: Path) -> None:
        self.directory = directory.resolve()
        self._pool = pool
        self._used_keys: set[str] = set()

    def get_directory(self, task: ShardTask) -> Path:
        """Return the task's cache directory, and mark it as used by this run."""
        self._used_keys.add(task.key)
        return self.directory / task.key

    def find_missing(self, task: ShardTask, row_indices: IndexArray) -> IndexArray:
        """Return those of the sorted `row_indices` for which no result of `task` is stored."""
        directory = self.get_directory(task)
        parts = (
            start + np.setdiff1d(local_indices, _read_stored_indices(directory, shard))
            for shard, start, local_indices in self._pool.group_by_shard(row_indices)
        )
        return np.concatenate([np.empty(0, np.intp), *parts])

    def compute_missing(
        self,
        task: ShardTask,
        row_indices: IndexArray,
        progress_label: str,
        map_tasks: Callable[..., Iterator[int]],
    ) -> None:
        """Run `task` on those of the sorted `row_indices` that are not stored, and store the results.

        Args:
            map_tasks: `Executor.map_tasks` or `Executor.map_with_model`.
        """
        missing_indices = self.find_missing(task, row_indices)
        if not len(missing_indices):
            return
        arguments = [(shard, indices) for shard, _, indices in self._pool.group_by_shard(missing_indices)]
        with create_progress_bar(progress_label, len(missing_indices)) as bar:
            for count in map_tasks(_CachingTask(task, self.get_directory(task)), arguments):
                bar.update(count)

    def get_or_compute(
        self,
        task: ShardTask,
        row_indices: IndexArray,
        progress_label: str,
        map_tasks: Callable[..., Iterator[int]],
    ) -> ShardResult:
        """Return the results of `task` for the sorted `row_indices`, after `compute_missing`."""
        self.compute_missing(task, row_indices, progress_label, map_tasks)
        parts, offset = [], 0
        exclusions = RowExclusions.create_empty(len(row_indices))
        for shard, _, local_indices in self._pool.group_by_shard(row_indices):
            part = read_shard_result(self.directory / task.key, shard, local_indices)
            parts.append(part.values)
            exclusions.merge_exclusions(slice(offset, offset + len(local_indices)), part.exclusions)
            offset += len(local_indices)
        return ShardResult(np.concatenate(parts) if parts else np.empty(0, np.float32), exclusions)

    def discard_stale(self, key_prefixes: Collection[str]) -> None:
        """Delete the unused directories whose key has one of `key_prefixes`, and results of removed shards.

        Other directories are kept, because a later run may need them.
        """
        content_hashes = {shard.content for shard in self._pool.shards}
        for directory in self.directory.glob("[!.]*"):
            if directory.name.partition("-")[0] in key_prefixes and directory.name not in self._used_keys:
                shutil.rmtree(directory)
        for path in self.directory.glob("*/*/*.npz"):
            if path.stem not in content_hashes:
                path.unlink()


def read_shard_result(directory: Path, shard: Shard, row_indices: IndexArray) -> ShardResult:
    """Return the stored results for the shard's `row_indices`, all of which must be stored."""
    with np.load(get_hashed_path(directory, shard.content, ".npz")) as file:
        positions = np.searchsorted(file["places"], row_indices)
        notes = from_json(file["notes"].tobytes())
        exclusions = RowExclusions(
            file["faults"][positions], {tuple(note): code for code, note in enumerate(notes)}
        )
        return ShardResult(file["values"][positions], exclusions)


def store_shard_result(directory: Path, shard: Shard, row_indices: IndexArray, part: ShardResult) -> None:
    """Merge the results `part` for the shard's sorted `row_indices` into its cache file."""
    result, all_indices = part, row_indices
    if len(stored_indices := _read_stored_indices(directory, shard)):
        all_indices = np.union1d(stored_indices, row_indices)
        result = ShardResult.from_values(
            np.empty((len(all_indices), *part.values.shape[1:]), part.values.dtype)
        )
        result.set_rows(np.searchsorted(all_indices, row_indices), part)
        result.set_rows(
            np.searchsorted(all_indices, stored_indices), read_shard_result(directory, shard, stored_indices)
        )
    with write_path_atomically(get_hashed_path(directory, shard.content, ".npz")) as temporary_path:
        np.savez(
            temporary_path,
            places=all_indices.astype(np.uint32),
            values=result.values,
            faults=result.exclusions.codes,
            notes=to_json(list(result.exclusions.notes)),
        )


def _read_stored_indices(directory: Path, shard: Shard) -> IndexArray:
    if not (path := get_hashed_path(directory, shard.content, ".npz")).is_file():
        return np.empty(0, np.intp)
    with np.load(path) as file:
        return file["places"].astype(np.intp)


@dataclass(frozen=True)
class _CachingTask:
    """Runs `task` in a worker, and merges its results into the shard's cache file."""

    task: ShardTask
    directory: Path

    def __call__(self, shard: Shard, requested_indices: IndexArray) -> int:
        # A task that is retried after a crash may find its rows already stored.
        stored_indices = _read_stored_indices(self.directory, shard)
        if len(new_indices := np.setdiff1d(requested_indices, stored_indices)):
            store_shard_result(self.directory, shard, new_indices, self.task(shard, new_indices))
        return len(requested_indices)
