"""`clean`: write the valid, distinct pairs of any inputs, with a data set card."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path
from pydantic_core import from_json

from prefsmith.cleaning.batch_inspector import BatchInspector
from prefsmith.cleaning.kto import iter_kto_lines
from prefsmith.cleaning.pipeline import CleanedRows, run_cleaning_pipeline
from prefsmith.cleaning.profile import Profile
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath, check_no_input_overwritten, write_path_atomically
from prefsmith.core.hashing import hash_texts
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.reports.cards import render_card
from prefsmith.core.settings.cleaning import CleanSettings, Format
from prefsmith.data.benchmark_registry import open_benchmark_tables
from prefsmith.data.dropped import Dropped, DroppedLog, EmptyResultError, get_dropped_path, to_json_line
from prefsmith.data.formats import convert_record
from prefsmith.data.readers.discovery import Inputs, get_local_paths
from prefsmith.data.readers.table import Table
from prefsmith.data.reading import Reader, RowBatch
from prefsmith.data.results import Result
from prefsmith.data.row import Row
from prefsmith.data.text.clustering import split_sketches
from prefsmith.data.text.contamination import index_benchmarks
from prefsmith.data.text.pii import redact_dropped_row, redact_pii
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.writing import check_output_path, find_neutral_fields, open_output_with_log, write_lines

if TYPE_CHECKING:
    from prefsmith.cleaning.llm_review import LlmReviewer


@dataclass(frozen=True)
class CleanResult(Result):
    """The row counts and output paths of `clean`.

    `dropped` has a count per reason, and `read` is `kept` plus their sum. `unpaired` of the kept rows are
    single rated responses, and `test_pairs` of them were written to `test_output`. If `clean` was given no
    output, then the paths are None, and `pairs` and `dropped_rows` hold what it would have written.
    """

    read: int
    kept: int
    unpaired: int
    dropped: dict[str, int]
    pairs_in_cycles: int
    test_pairs: int
    profile: Profile
    output: Path | None
    test_output: Path | None
    dropped_file: Path | None
    card: Path | None
    pairs: list[Pair] | None = field(default=None, repr=False, kw_only=True)
    dropped_rows: list[Dropped] | None = field(default=None, repr=False, kw_only=True)


def clean(
    inputs: Inputs, output: StrPath | None = None, against: Inputs | None = None, **settings: Any
) -> CleanResult:
    """Validate, deduplicate and decontaminate pairs and unpaired feedback, and scan for personal data.

    Args:
        inputs: Files, directories, Hub data sets or in-memory rows.
        output: The file for the kept pairs. The dropped rows with their reasons, and a data set card,
            are written next to it. If None, the result holds the pairs and the dropped rows.
        against: Benchmark names, or other inputs with prompts. Pairs that overlap them are dropped.
        **settings: Fields of `prefsmith.settings.CleanSettings`.

    Returns:
        The row counts, a profile of the kept pairs, and the paths that were written.

    Raises:
        PrefsmithError: A setting or an input is invalid, an output would overwrite an input, or less
            than `min_usable` of the rows are usable. Existing outputs are then unchanged.
    """
    options = CleanSettings.from_values(settings)
    _reject_ineffective_settings(options, against)
    if output is None and (options.test_output or options.format in ("sharegpt", "openai", "kto")):
        raise PrefsmithError("`test_output` and the formats sharegpt, openai and kto need an `output` file.")
    reader = open_cleaning_reader(inputs, options)
    benchmark_tables = [] if against is None else open_benchmark_tables(against)
    input_paths = [*reader.paths, *get_local_paths(benchmark_tables)]
    with CleaningRun(None if output is None else Path(output).expanduser(), options, input_paths) as run:
        if run.reviewer and options.review != "contamination" and options.pii != "off":
            run.reviewer.log_cost_estimate(row.pair for row in reader.iter_rows() if isinstance(row, Row))
        try:
            result = run.write_outputs(
                reader.iter_batches(), benchmark_tables, rating_scales=reader.describe_rating_scales()
            )
        except EmptyResultError as error:
            advice = reader.suggest_label_flags()
            if run.dropped_log.counts["unpaired"] and options.format not in ("trl", "kto"):
                advice = (
                    f" --format {options.format} holds only pairs. For single rated responses, give "
                    f"--format kto or trl.{advice}"
                )
            raise PrefsmithError(f"{error}{advice}") from None
        drop_counts = run.dropped_log.counts.copy()
        if options.unpaired == "drop":
            del drop_counts["unpaired"]
        check_usable_fraction(result.kept, drop_counts, options, run.dropped_log.first_rows)
    if output is not None and options.format == "trl" and 0 < result.unpaired < result.kept:
        log.warning(
            "%s has both pairs and unpaired feedback, which `prefsmith train` reads and TRL's trainers do "
            "not. For those, give --unpaired drop or --format kto.",
            output,
        )
    return result


def open_cleaning_reader(inputs: Inputs, settings: CleanSettings) -> Reader:
    """Return a reader that yields unpaired feedback if the output can hold it."""
    keep_unpaired = settings.format in ("trl", "kto") and settings.unpaired != "drop"
    if settings.unpaired == "keep" and not keep_unpaired:
        raise PrefsmithError(
            f"--format {settings.format} holds only pairs. With --unpaired keep, use trl or kto."
        )
    if keep_unpaired and settings.format == "kto" and settings.pairing == "all":
        # A rating says whether a response is good. A pair does not: 4 of 5 loses to 5 of 5.
        settings = settings.model_copy(update={"pairing": "none"})
    return Reader(inputs, settings, keep_unpaired).reject_decision_rows().check_mapping()


def _reject_ineffective_settings(settings: CleanSettings, against: Inputs | None) -> None:
    """Ignoring such a setting would let the user assume the data was split, decontaminated or redacted."""
    for name, required_flag, is_satisfied in (
        ("test_share", "--test-output", settings.test_output),
        ("ngram", "--against", against is not None),
        ("match", "--against", against is not None),
        ("pii_grade", "--pii redact or --pii drop", settings.pii in ("redact", "drop")),
        ("review", "--judge", settings.judge),
    ):
        if not is_satisfied and getattr(settings, name) != CleanSettings.model_fields[name].default:
            flag = f"--{name.replace('_', '-')}"
            raise PrefsmithError(f"{flag} does nothing without {required_flag}. Add that, or remove {flag}.")


class CleaningRun(ExitStack):
    """A context manager for the output files. They all appear if the block succeeds, and otherwise none.

    If `output_path` is None, only scratch files are written, and the result holds the rows.
    """

    def __init__(self, output_path: Path | None, settings: CleanSettings, input_paths: list[Path]) -> None:
        super().__init__()
        self._output_path = output_path
        self._settings = settings
        self._dropped_lines = io.BytesIO()
        if output_path:
            _check_output_paths(output_path, settings, input_paths)
            self._temporary_output_path, self.dropped_log = self.enter_context(
                open_output_with_log(output_path, input_paths)
            )
        else:
            self.dropped_log = DroppedLog(self._dropped_lines)
        if settings.pii in ("redact", "drop"):
            # The file of dropped rows is often shared together with the output.
            self.dropped_log.redactor = partial(redact_dropped_row, lowest_grade=settings.pii_grade)
        self.reviewer = self._open_reviewer() if settings.judge else None
        scratch_parent = self._temporary_output_path.parent if output_path else None
        self.scratch_directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=scratch_parent)))

    def write_outputs(
        self,
        batches: Iterable[RowBatch],
        benchmark_tables: list[Table],
        earlier_steps: Sequence[str] = (),
        rating_scales: Iterable[str] = (),
    ) -> CleanResult:
        """Clean `batches`, and write the pairs and the card.

        `earlier_steps` describe the processing that preceded cleaning. The card lists them,
        and the descriptions in `rating_scales`.
        """
        settings = self._settings
        benchmark_index = index_benchmarks(benchmark_tables, settings, settings) if benchmark_tables else None
        inspector = BatchInspector(settings, benchmark_index, self.reviewer)
        cleaned = run_cleaning_pipeline(batches, inspector, self.dropped_log, self.scratch_directory)
        test_pair_count = self._write_splits(cleaned) if self._output_path else 0

        kept_count = int(cleaned.is_kept.sum())
        drop_counts = self.dropped_log.counts
        profile = Profile.from_store(cleaned.store, cleaned.is_kept)
        result = CleanResult(
            read=kept_count + drop_counts.total(),
            kept=kept_count,
            unpaired=sum(profile.ratings.values()),
            dropped=dict(drop_counts.most_common()),
            pairs_in_cycles=cleaned.cycle_pair_count,
            test_pairs=test_pair_count,
            profile=replace(profile, pii_grades={}) if settings.pii == "off" else profile,
            output=self._output_path,
            test_output=settings.test_output,
            dropped_file=None,
            card=None,
        )
        if not self._output_path:
            return replace(
                result,
                pairs=[row.pair for row in cleaned.store.iter_rows(cleaned.is_kept)],
                dropped_rows=[
                    Dropped(**from_json(line)) for line in self._dropped_lines.getvalue().splitlines()
                ],
            )
        card_path = self._output_path.with_name(f"{self._output_path.name}.card.md")
        dropped_path = get_dropped_path(self._output_path) if drop_counts else None
        result = replace(result, dropped_file=dropped_path, card=card_path)
        card_context = {
            "against": [table.source for table in benchmark_tables],
            "steps": list(earlier_steps),
            "rating_scales": list(rating_scales),
        }
        if self.dropped_log.redactor:
            card_context = redact_pii(card_context, settings.pii_grade)
        card = render_card("data_card.md", result=result, settings=settings, **card_context)
        self.enter_context(write_path_atomically(card_path)).write_text(card, "utf-8")
        return result

    def _write_splits(self, cleaned: CleanedRows) -> int:
        """Write the kept pairs to the output and to the test output, if any. Return the test pair count."""
        settings = self._settings
        is_kept = cleaned.is_kept

        def iter_output_lines(selection_mask: NDArray[np.bool_]) -> Iterator[bytes]:
            if settings.format == "kto":
                return iter_kto_lines(cleaned.store, selection_mask)
            lines = (line for _, line in cleaned.store.iter_indexed_lines(selection_mask))
            return _convert_lines(lines, settings.format)

        is_test = np.zeros_like(is_kept)
        shared_fields: list[str] = []
        if settings.test_output:
            is_test[is_kept] = split_sketches(
                cleaned.store.load_sketches(), is_kept, settings.test_share, settings.seed
            )
            if not is_test.any():
                raise PrefsmithError(
                    "All pairs have the same prompt, so they cannot be split. Try --split-by history."
                )
            temporary_test_path = self.enter_context(write_path_atomically(settings.test_output))
            # `datasets` loads both splits with one schema.
            shared_fields = find_neutral_fields(iter_output_lines(is_kept))
            write_lines(iter_output_lines(is_test), temporary_test_path, shared_fields)
        write_lines(iter_output_lines(is_kept & ~is_test), self._temporary_output_path, shared_fields)
        return int(is_test.sum())

    def _open_reviewer(self) -> LlmReviewer:
        from prefsmith.cleaning.llm_review import LlmReviewer, strip_row_text
        from prefsmith.judging.session import JudgeSession

        if (redact_row := self.dropped_log.redactor) and self._settings.review != "contamination":
            self.dropped_log.redactor = lambda row: strip_row_text(redact_row(row))
        # The replies quote personal data, so they are not stored next to the output, which is often shared.
        replies_directory = user_cache_path("prefsmith") / "replies"
        replies_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        run_name = str(self._output_path.resolve()) if self._output_path else "in memory"
        replies_path = replies_directory / f"{hash_texts([run_name])}.sqlite"
        log.info("The judge's replies are cached in %s", replies_path)
        return LlmReviewer(self.enter_context(JudgeSession.open(self._settings, replies_path)))


def iter_distinct_rows(
    batches: Iterable[RowBatch], dropped_log: DroppedLog, scratch_directory: Path
) -> Iterator[Row]:
    """Yield the valid rows that have a winner, with the votes on each pair merged into one row."""
    inspector = BatchInspector(CleanSettings(dedup="exact", cycles="keep", pii="off"), None)
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        cleaned = run_cleaning_pipeline(batches, inspector, dropped_log, Path(directory))
        yield from cleaned.store.iter_rows(cleaned.is_kept)


def _check_output_paths(output_path: Path, settings: CleanSettings, input_paths: list[Path]) -> None:
    for path in filter(None, (output_path, settings.test_output)):
        check_output_path(path)
        check_no_input_overwritten(input_paths, path)
        if path.suffix.lower() == ".parquet" and settings.format in ("sharegpt", "openai"):
            raise PrefsmithError(f"--format {settings.format} requires JSON. Name a .jsonl file, not {path}.")
    if settings.test_output and settings.test_output.resolve() == output_path.resolve():
        raise PrefsmithError(f"--test-output and -o are both {output_path}. Name two different files.")


def _convert_lines(lines: Iterator[bytes], output_format: Format) -> Iterator[bytes]:
    for line in lines:
        # The substring test avoids parsing a pair that is already in the output format.
        is_unchanged = output_format == "trl" and b'"rejected":[]' not in line
        yield line if is_unchanged else to_json_line(convert_record(from_json(line), output_format))
