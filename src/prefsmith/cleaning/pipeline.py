"""Two-pass cleaning: inspect each batch and spool it to disk, then deduplicate all rows together."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from prefsmith.cleaning.batch_inspector import BatchInspector
from prefsmith.cleaning.duplicates import CYCLE, DROP_NOTES, DuplicateDetector
from prefsmith.cleaning.minhash import BandIndex
from prefsmith.cleaning.row_metadata import ROW_METADATA_DTYPE, Tags
from prefsmith.cleaning.row_store import RowStore, get_batch_path
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.data.dropped import Dropped, DroppedLog
from prefsmith.data.reading import ParseErrorMonitor, RowBatch

# Formatting is measured on every row of the first batches, then on one row per interval.
_FULLY_PROFILED_BATCH_COUNT = 4
_SAMPLE_INTERVAL = 32
# Bounds memory when a column has a different value in every row.
_MAX_DISTINCT_TAGS = 100_000


@dataclass(frozen=True)
class CleanedRows:
    """The rows that passed inspection, and a mask of those that also passed deduplication."""

    store: RowStore
    is_kept: NDArray[np.bool_]
    cycle_pair_count: int


def run_cleaning_pipeline(
    batches: Iterable[RowBatch], inspector: BatchInspector, dropped_log: DroppedLog, scratch_directory: Path
) -> CleanedRows:
    """Inspect and deduplicate `batches`, and add every dropped row to `dropped_log`.

    The result reads its rows from `scratch_directory`, which must exist for as long as it is used.

    Raises:
        PrefsmithError: No usable pair is left.
    """
    settings = inspector.settings
    band_index = BandIndex(scratch_directory)
    store = _inspect_batches(batches, inspector, dropped_log, band_index, scratch_directory.resolve())
    if not len(store.metadata):
        raise dropped_log.build_empty_result_error()

    detector = DuplicateDetector(store.metadata, keep_ties=settings.format == "ab")
    store.set_labels(detector.votes.statuses, detector.votes.soft_labels, detector.is_relabelled)
    if settings.dedup == "near" and detector.is_kept.any():
        with create_progress_bar("Comparing near duplicates", unit="rows") as progress_bar:
            progress_bar.iterable = band_index.iter_candidates(detector.is_kept)
            detector.mark_near_duplicates(progress_bar, store.load_pair, settings.similarity)
        store.set_labels(detector.votes.statuses, detector.votes.soft_labels, detector.is_relabelled)
    cycle_indices = detector.find_cycle_rows()
    if settings.cycles == "drop":
        detector.reason_codes[cycle_indices] = CYCLE
    if settings.format == "kto":
        detector.mark_neutral_ratings()
    elif settings.unpaired == "auto" and (tied_count := detector.mark_residual_ties(store.list_file_codes())):
        log.info(
            "%s responses have the same rating as all others to their prompt, and are dropped as ties so "
            "that the output has only pairs. --unpaired keep keeps them as unpaired feedback.",
            f"{tied_count:,}",
        )

    _log_dropped_rows(store, detector, dropped_log)
    if not detector.is_kept.any():
        raise dropped_log.build_empty_result_error()
    return CleanedRows(store, detector.is_kept, len(cycle_indices))


def _inspect_batches(
    batches: Iterable[RowBatch],
    inspector: BatchInspector,
    dropped_log: DroppedLog,
    band_index: BandIndex,
    directory: Path,
) -> RowStore:
    """Spool the rows that pass inspection to `directory`, and add their keys to `band_index`."""
    tasks = (
        (batch, get_batch_path(directory, index), _get_sample_interval(index))
        for index, batch in enumerate(batches)
    )
    error_monitor = ParseErrorMonitor()
    metadata_bytes = bytearray()
    input_files: list[str] = []
    tag_codes: dict[Tags, int] = {}
    # A judge's reply store and connections cannot be sent to another process.
    executor = Executor(1) if inspector.reviewer else Executor.open(inspector.settings, directory)
    with executor, create_progress_bar("Reading") as progress_bar:
        for batch_index, inspection in enumerate(executor.map_tasks(inspector.inspect_batch, tasks)):
            error_monitor.add_stats(inspection.read_stats)
            for dropped_row in inspection.dropped_rows:
                dropped_log.add_row(dropped_row)
            input_files.append(inspection.read_stats.file)
            metadata = inspection.metadata
            metadata["batch"] = batch_index
            global_codes = [_encode_tags(tags, tag_codes) for tags in inspection.tags]
            metadata["tags"] = np.array(global_codes, np.uint32)[metadata["tags"]]
            metadata_bytes += metadata.tobytes()
            if inspection.band_keys is not None:
                band_index.add_keys(inspection.band_keys)
            progress_bar.update(inspection.read_stats.rows)
    error_monitor.finish_table()
    return RowStore(
        directory, input_files, np.frombuffer(metadata_bytes, ROW_METADATA_DTYPE), list(tag_codes)
    )


def _get_sample_interval(batch_index: int) -> int:
    return 1 if batch_index < _FULLY_PROFILED_BATCH_COUNT else _SAMPLE_INTERVAL


def _encode_tags(tags: Tags, tag_codes: dict[Tags, int]) -> int:
    """Return the code of `tags`, which is added to `tag_codes` if it is new."""
    if tags not in tag_codes and len(tag_codes) >= _MAX_DISTINCT_TAGS:
        tags = tags._replace(source="other", category=tags.category and "other")
    return tag_codes.setdefault(tags, len(tag_codes))


def _log_dropped_rows(store: RowStore, detector: DuplicateDetector, dropped_log: DroppedLog) -> None:
    for index, line in store.iter_indexed_lines(~detector.is_kept):
        reason, detail_template = DROP_NOTES[int(detector.reason_codes[index])]
        cause_file, cause_row_number = store.get_location(int(detector.cause_indices[index]))
        detail = detail_template.format(f"{cause_file}, row {cause_row_number}")
        dropped_log.add_row(Dropped(*store.get_location(index), reason, detail, from_json(line)))
