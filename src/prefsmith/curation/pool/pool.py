"""All shards as one indexed pool, in which the duplicates of a pair are merged as votes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prefsmith.cleaning.validation import EMPTY_NOTE, has_unusable_empty_side
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.progress import create_progress_bar
from prefsmith.curation.pool.exclusions import RowExclusions, format_reason_counts
from prefsmith.curation.pool.row_metadata import (
    ROW_METADATA_DTYPE,
    CategoryEncoder,
    HashArray,
    IndexArray,
    compute_membership_mask,
    compute_sort_keys,
)
from prefsmith.curation.pool.shards import SHARD_DIRECTORY, Shard, load_shard
from prefsmith.data.reading import ParseErrorMonitor
from prefsmith.data.row import NO_WINNER_DETAILS, Row
from prefsmith.data.votes import DUPLICATE_NOTE, LABEL_DTYPE, STATUS_CODES, VOTE_NOTE, count_votes
from prefsmith.workspace.directory import Step, Workspace


class Pool:
    """The pool's shards and per-row metadata. A row index is an index into `metadata`."""

    def __init__(self, shards: list[Shard], key: str, executor: Executor) -> None:
        self.shards = list(shards)
        self.key = key
        self.executor = executor
        self.starts = np.cumsum([0, *(shard.tally.rows for shard in shards)])
        self.metadata = np.empty(self.starts[-1], ROW_METADATA_DTYPE)
        self.exclusions = RowExclusions.create_empty(self.starts[-1])
        sources, categories = CategoryEncoder(), CategoryEncoder({"": 0})
        error_monitor = ParseErrorMonitor()
        for shard, start in zip(shards, self.starts.tolist(), strict=False):
            for stats in shard.list_file_stats():
                error_monitor.add_stats(stats)
            metadata = shard.load_metadata()
            # Translate the shard's own codes to pool-wide codes.
            for field, shard_names, encoder in (
                ("source", shard.sources, sources),
                ("category", shard.categories, categories),
            ):
                metadata[field] = np.take(list(map(encoder.encode_name, shard_names)) or [0], metadata[field])
            self.metadata[start : start + len(metadata)] = metadata
            for code, reason in enumerate(shard.refusals):
                if reason:
                    self.exclusions.exclude_rows(
                        start + np.flatnonzero(metadata["refusal"] == code), reason, ""
                    )
        error_monitor.finish_table()
        self.sources, self.categories = list(sources), list(categories)
        self._merged_indices, self._original_indices = self._merge_duplicates()
        self.exclusions.exclude_rows(
            self.metadata["status"] == STATUS_CODES["tie"], "tie", NO_WINNER_DETAILS["tie"]
        )
        is_undecided = self.metadata["status"] != STATUS_CODES[None]
        self.exclusions.exclude_rows(
            has_unusable_empty_side(self.metadata["empty_side"], is_undecided), *EMPTY_NOTE
        )

    @classmethod
    def from_step(cls, workspace: Workspace, step: Step, executor: Executor) -> Pool:
        """Load the pool from `step`, whose result lists the shard keys of each input.

        Raises:
            PrefsmithError: Every row is excluded.
        """
        keys = dict.fromkeys(key for record in step.result.values() for key in record["shards"])
        shards = [load_shard(workspace.path.resolve() / SHARD_DIRECTORY, key) for key in keys]
        pool = cls([shard for shard in shards if shard and shard.tally.rows], step.key, executor)
        if not pool.exclusions.is_included.any():
            reasons = format_reason_counts(pool.exclusions.count_reasons())
            raise PrefsmithError(
                f"No usable pair is left of {next(iter(step.result))} ({reasons}). "
                "Run `prefsmith clean` to see the reason for each row."
            )
        return pool

    def __len__(self) -> int:
        return len(self.metadata)

    def find_indices(self, ids: HashArray) -> IndexArray:
        """Return the row index of each id, or -1. Among duplicates, the included row is preferred."""
        row_indices = np.flatnonzero(compute_membership_mask(self.metadata["id"], ids))
        row_indices = row_indices[np.argsort(self.exclusions.codes[row_indices] == 0, kind="stable")]
        index_by_id = dict(zip(self.metadata["id"][row_indices].tolist(), row_indices.tolist(), strict=True))
        return np.array([index_by_id.get(pair_id, -1) for pair_id in ids.tolist()], np.intp)

    def sample_rows(self, selection_mask: NDArray[np.bool_], count: int, seed: int) -> IndexArray:
        """Return the sorted indices of `count` random rows of `selection_mask`.

        A larger sample contains a smaller one, and most of a sample is unchanged when the pool changes.
        """
        row_indices = np.flatnonzero(selection_mask)
        if len(row_indices) <= count:
            return row_indices
        return np.sort(
            row_indices[
                np.argpartition(compute_sort_keys(self.metadata["id"][row_indices], seed), count)[:count]
            ]
        )

    def sample_rows_per_group(
        self, selection_mask: NDArray[np.bool_], groups: np.ndarray, count: int, seed: int
    ) -> IndexArray:
        """Return the sorted indices of `count` rows per value of `groups`, drawn as in `sample_rows`."""
        row_indices = np.flatnonzero(selection_mask)
        groups, sort_keys = groups[row_indices], compute_sort_keys(self.metadata["id"][row_indices], seed)
        # A threshold on the sort key removes nearly all rows, so that only the rest is sorted.
        is_candidate = sort_keys < (2.0**64 * (2 * count + 50) / np.maximum(1, np.bincount(groups)))[groups]
        row_indices, groups, sort_keys = (
            row_indices[is_candidate],
            groups[is_candidate],
            sort_keys[is_candidate],
        )
        order = np.lexsort((sort_keys, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return np.sort(row_indices[order[ranks < count]])

    def group_by_shard(self, row_indices: IndexArray) -> Iterator[tuple[Shard, int, IndexArray]]:
        """Yield (shard, start index, local indices) for each shard with any of the sorted `row_indices`."""
        parts = np.split(row_indices, np.searchsorted(row_indices, self.starts[1:-1]))
        for shard, start, part in zip(self.shards, self.starts.tolist(), parts, strict=False):
            if len(part):
                yield shard, start, part - start

    def load_rows(self, row_indices: Sequence[int] | IndexArray) -> list[Row]:
        """Return the rows at `row_indices`, which may be unsorted and repeated."""
        unique_indices, order = np.unique(np.asarray(row_indices, np.intp), return_inverse=True)
        rows: list[Row] = []
        with create_progress_bar("Fetching", len(unique_indices)) as bar:
            for shard_rows in self.executor.map_tasks(
                Shard.load_rows,
                ((shard, local_indices) for shard, _, local_indices in self.group_by_shard(unique_indices)),
            ):
                rows += shard_rows
                bar.update(len(shard_rows))
        return [rows[index] for index in order.tolist()]

    def get_duplicate_origins(self, start: int, stop: int) -> dict[int, str]:
        """Return the file and row that each duplicate or vote in `start:stop` was merged into.

        The keys are row indices relative to `start`.
        """
        window = slice(*np.searchsorted(self._merged_indices, [start, stop]))
        original_indices = self._original_indices[window]
        files, file_starts = self._file_ranges
        file_indices = np.searchsorted(file_starts, original_indices, "right") - 1
        row_numbers = self.metadata["number"][original_indices].tolist()
        locations = (
            f"{files[file_index]}, row {row_number}"
            for file_index, row_number in zip(file_indices.tolist(), row_numbers, strict=True)
        )
        return dict(zip((self._merged_indices[window] - start).tolist(), locations, strict=True))

    def compute_file_codes(self) -> IndexArray:
        """Return one code per row, which is equal for the rows of one input file."""
        files, file_starts = self._file_ranges
        return np.repeat(np.unique(files, return_inverse=True)[1], np.diff(file_starts))

    def discard_other_shards(self) -> None:
        """Delete the shard files that this pool does not use."""
        current_keys = {shard.path.stem for shard in self.shards}
        for path in self.shards[0].path.parents[1].glob("*/[!.]*"):
            if path.stem not in current_keys:
                path.unlink()

    @cached_property
    def _file_ranges(self) -> tuple[list[str], IndexArray]:
        """The file of each run of rows in a shard, and the runs' start indices followed by the row count."""
        file_stats = [stats for shard in self.shards for stats in shard.list_file_stats()]
        return [stats.file for stats in file_stats], np.cumsum([0, *(stats.rows for stats in file_stats)])

    def _merge_duplicates(self) -> tuple[IndexArray, IndexArray]:
        """Exclude duplicates and merge their votes. Return their indices and those of the kept rows."""
        row_indices = np.flatnonzero(self.exclusions.is_included)
        shard_hashes = [shard.load_labels()["vote_keys"].sum(axis=1) for shard in self.shards]
        pair_hashes = np.concatenate([np.empty(0, np.uint64), *shard_hashes])[row_indices]
        sorted_hashes = np.sort(pair_hashes)
        repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        row_indices = row_indices[compute_membership_mask(pair_hashes, repeated_hashes)]
        soft_labels, weights = (
            self._read_float_column(name, row_indices) for name in ("soft_label", "weight")
        )
        shard_labels = [
            shard.load_labels()[indices] for shard, _, indices in self.group_by_shard(row_indices)
        ]
        votes = count_votes(np.concatenate([np.empty(0, LABEL_DTYPE), *shard_labels]), soft_labels, weights)
        representatives = row_indices[votes.representative_indices]
        is_merged = representatives != row_indices
        self.exclusions.exclude_rows(row_indices[is_merged & votes.is_contested], *VOTE_NOTE)
        self.exclusions.exclude_rows(row_indices[is_merged], *DUPLICATE_NOTE)
        self.metadata["status"][row_indices] = votes.statuses
        is_relabelled = votes.is_contested & ~is_merged & (votes.statuses == STATUS_CODES[None])
        self._set_soft_labels(row_indices[is_relabelled], votes.soft_labels[is_relabelled])
        return row_indices[is_merged], representatives[is_merged]

    def _read_float_column(self, column: str, indices: IndexArray) -> NDArray[np.float32]:
        """Return `column` at the sorted `indices`, with NaN for missing values."""
        parts = [
            shard.load_table([column])[column].to_numpy()[local_indices]
            if column in shard.columns
            else np.full(len(local_indices), np.nan)
            for shard, _, local_indices in self.group_by_shard(indices)
        ]
        return np.concatenate([np.empty(0), *parts], dtype=np.float32)

    def _set_soft_labels(self, indices: IndexArray, soft_labels: NDArray[np.float32]) -> None:
        for shard, start, local_indices in list(self.group_by_shard(indices)):
            values = soft_labels[np.searchsorted(indices, start + local_indices)]
            self.shards[np.searchsorted(self.starts, start)] = replace(
                shard,
                columns=sorted({*shard.columns, "soft_label"}),
                merged_soft_labels=(local_indices, values),
            )
