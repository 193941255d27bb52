"""The checks that need only one batch of rows, and so run in parallel."""

from dataclasses import dataclass, replace
from itertools import batched, chain, compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from prefsmith.cleaning.minhash import compute_band_keys
from prefsmith.cleaning.row_metadata import Tags, build_row_metadata
from prefsmith.cleaning.validation import find_structural_error
from prefsmith.core.settings.cleaning import CleanSettings
from prefsmith.data.dropped import Dropped, to_json_line
from prefsmith.data.formats import describe_format_mismatch
from prefsmith.data.reading import ReadStats, RowBatch
from prefsmith.data.row import Row
from prefsmith.data.text import pii
from prefsmith.data.text.contamination import BenchmarkIndex, mark_contaminated_rows
from prefsmith.data.text.sketches import compute_pair_sketches
from prefsmith.data.text.word_hashes import Hashes

if TYPE_CHECKING:
    from prefsmith.cleaning.llm_review import LlmReviewer, PiiGrading

# The word arrays of this many pairs fit in the CPU cache.
_MINHASH_CHUNK_SIZE = 128


@dataclass(frozen=True)
class BatchInspection:
    """The result of inspecting one batch."""

    read_stats: ReadStats
    dropped_rows: list[Dropped]
    metadata: np.ndarray  # One `ROW_METADATA_DTYPE` record per line of the batch file.
    tags: list[Tags]  # Indexed by `metadata["tags"]`.
    band_keys: Hashes | None  # None unless near duplicates are searched for.


@dataclass(frozen=True)
class BatchInspector:
    """Validates, decontaminates and scans rows for personally identifiable information (PII)."""

    settings: CleanSettings
    benchmark_index: BenchmarkIndex | None
    reviewer: LlmReviewer | None = None

    def inspect_batch(self, batch: RowBatch, batch_path: Path, sample_interval: int) -> BatchInspection:
        """Check the rows of `batch`, and write those that pass to `batch_path` as JSON lines.

        Formatting is measured on one row in `sample_interval`.
        """
        all_rows = list(batch())
        rows: list[Row] = []
        dropped_rows: list[Dropped] = []
        for row in all_rows:
            if isinstance(row, Dropped):
                dropped_rows.append(row)
            elif dropped_row := self._validate_row(row):
                dropped_rows.append(dropped_row)
            else:
                rows.append(row)
        if self.benchmark_index:
            rows = self._drop_contaminated_rows(rows, self.benchmark_index, dropped_rows)
        pii_kinds: list[tuple[str, ...]] = [()] * len(rows)
        if self.settings.pii != "off":
            rows, pii_kinds = self._scan_for_pii(rows, dropped_rows)

        lines = [to_json_line(row.pair.to_record()) for row in rows]
        batch_path.write_bytes(b"".join(lines))
        pair_texts = [row.pair.texts for row in rows]
        metadata, tags = build_row_metadata(rows, pair_texts, pii_kinds, sample_interval)
        metadata["size"] = list(map(len, lines))
        metadata["offset"] = np.cumsum(metadata["size"]) - metadata["size"]
        if self.settings.test_output:
            sketches = compute_pair_sketches((row.pair for row in rows), self.settings.split_by)
            np.save(batch_path.with_suffix(".npy"), sketches)
        band_keys = None
        if self.settings.dedup == "near" and rows:
            chunks = batched(pair_texts, _MINHASH_CHUNK_SIZE)
            band_keys = np.hstack([compute_band_keys(list(chain.from_iterable(chunk))) for chunk in chunks])

        read_stats = ReadStats.from_rows(all_rows)
        if read_stats.faults and self.settings.pii in ("redact", "drop"):
            # The first read error is printed as a warning, so it is redacted too.
            first_error = next(row for row in dropped_rows if row.is_read_error)
            redacted_error = pii.redact_dropped_row(first_error, self.settings.pii_grade)
            read_stats = replace(read_stats, first_fault=str(redacted_error))
        dropped_rows.sort(key=lambda row: row.row)
        return BatchInspection(read_stats, dropped_rows, metadata, tags, band_keys)

    def _validate_row(self, row: Row) -> Dropped | None:
        """Return the drop record of an invalid row, or None.

        A well-formed tie passes in every format, since it may be one of several votes on its pair.
        """
        error = find_structural_error(row.pair)
        if not error and (mismatch := describe_format_mismatch(row.pair, self.settings.format)):
            error = "not_in_format", mismatch
        status = row.pair.status
        if self.settings.format != "ab" and (status == "unlabelled" or (status == "tie" and error)):
            return row.to_undecided_dropped()
        return row.to_dropped(*error) if error else None

    def _drop_contaminated_rows(
        self, rows: list[Row], benchmark_index: BenchmarkIndex, dropped_rows: list[Dropped]
    ) -> list[Row]:
        """Return the rows that overlap no benchmark, and append the others to `dropped_rows`."""
        marked_rows = list(mark_contaminated_rows(rows, benchmark_index))
        if self.reviewer and self.settings.review != "pii":
            matched_indices = [index for index, row in enumerate(marked_rows) if isinstance(row, Dropped)]
            matched_pairs = [rows[index].pair for index in matched_indices]
            is_false_positive = self.reviewer.find_false_positives(matched_pairs, benchmark_index)
            for index in compress(matched_indices, is_false_positive):
                row = marked_rows[index] = rows[index]
                row.pair = replace(row.pair, meta=row.pair.meta | {"overlap_cleared": True})
        dropped_rows += [row for row in marked_rows if isinstance(row, Dropped)]
        return [row for row in marked_rows if isinstance(row, Row)]

    def _scan_for_pii(
        self, rows: list[Row], dropped_rows: list[Dropped]
    ) -> tuple[list[Row], list[tuple[str, ...]]]:
        """Return the kept rows and their PII kinds, and append the other rows to `dropped_rows`."""
        gradings = None
        if self.reviewer and self.settings.review != "contamination":
            gradings = self.reviewer.grade_pairs([row.pair for row in rows])
        kept_rows: list[Row] = []
        kept_row_kinds: list[tuple[str, ...]] = []
        for index, row in enumerate(rows):
            kinds = pii.find_pii_kinds(pii.extract_texts(row.pair))
            grading = gradings[index] if gradings else None
            if gradings and not grading:
                if self.settings.pii != "flag":
                    detail = "the judge gave no grade for its personal data"
                    dropped_rows.append(row.to_dropped("ungraded", detail))
                    continue
                row.pair = replace(row.pair, meta=row.pair.meta | {"pii_ungraded": True})
            if grading and grading.grade:
                kinds.add(pii.JUDGE_KIND_BY_GRADE[grading.grade])
            processed_row = self._apply_pii_action(row, sorted(kinds), grading) if kinds else row
            if isinstance(processed_row, Dropped):
                dropped_rows.append(processed_row)
            else:
                kept_rows.append(processed_row)
                kept_row_kinds.append(tuple(sorted(kinds)))
        return kept_rows, kept_row_kinds

    def _apply_pii_action(self, row: Row, kinds: list[str], grading: PiiGrading | None) -> Row | Dropped:
        """Flag, redact or drop a row that contains PII, according to `settings.pii`."""
        lowest_grade = self.settings.pii_grade
        grade = max(pii.GRADE_BY_KIND[kind] for kind in kinds)
        detail = f"it holds {', '.join(kinds)} (grade {grade})"
        if self.settings.pii == "drop" and grade >= lowest_grade:
            return row.to_dropped("personal_data", detail)
        pair = row.pair
        should_redact = self.settings.pii == "redact" and grade >= lowest_grade
        if should_redact:
            pair = pii.redact_pair(pair, lambda value: pii.redact_pii(value, lowest_grade))
            if grading and grading.grade >= lowest_grade:
                if not grading.is_fully_quoted(pair):
                    detail += ", and the judge did not quote it exactly"
                    return row.to_dropped("personal_data", detail)
                pair = pii.redact_pair(pair, grading.redact_quotes)
        pii_meta = {"pii_grade": grade, "pii_kinds": kinds, "pii_redacted": should_redact}
        row = replace(row, pair=replace(pair, meta=pair.meta | pii_meta))
        if should_redact and (dropped_row := self._validate_row(row)):
            return replace(dropped_row, detail=f"once redacted, {dropped_row.detail}")
        return row
